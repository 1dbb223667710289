"""Interpolation, where torch has no decomposition, or one that picks other pixels than eager."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..capture.decompose import torch_decomposition
from ._prelude import Tensor, Translator, aten, decomposition, precondition, shape_of

_LEAST_OVERLAP = 1e-3  # Of a pixel that counts towards an area.
_MOST_FRACTION_BITS = 22  # Of the weights with which eager resizes bytes.


def _require_pixels(t: Translator, x: Tensor, *_options: Any) -> None:
    for size in shape_of(x)[1:]:
        t.checks.require(size > 0, "an image to interpolate must have channels and pixels")


precondition(aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa)(_require_pixels)


def _triangle(distance: torch.Tensor) -> torch.Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(a: float, distance: torch.Tensor) -> torch.Tensor:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _lanczos(distance: torch.Tensor) -> torch.Tensor:
    return torch.where(distance < 3, distance.sinc() * (distance / 3).sinc(), 0)


def _taps(x: torch.Tensor, axis: int, places: torch.Tensor) -> torch.Tensor:
    """That axis moves to the end, and becomes those of `places`."""
    return aten._unsafe_index(x.movedim(axis, -1), [None] * (x.ndim - 1) + [places])


def _in_fixed_point(values: torch.Tensor, weights: torch.Tensor, largest: Any) -> torch.Tensor:
    """Weighs bytes. The weights get as many bits as leave the largest within an int16."""
    scales = 2 << torch.arange(_MOST_FRACTION_BITS, device=values.device)
    one = 1 << (largest * scales + 0.5 < 2**15).sum()
    whole = (weights * one + weights.sign() / 2).int()
    totals = (values.int() * whole).sum(-1, dtype=torch.int32)
    return ((totals + one // 2) // one).clamp(0, 255).to(values.dtype)


def _resized_bytes(
    radius: int,
    kernel: Callable[[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    size: list[Any],
    align_corners: bool,
    scales: list[float | None],
) -> torch.Tensor:
    """Taps outside the image are added to the edge's before they are rounded."""
    for axis in (3, 2):
        inputs, outputs, wide = x.shape[axis], size[axis - 2], torch.float64
        steps = torch.arange(outputs, dtype=wide, device=x.device)[:, None]
        if align_corners:
            source = _ratio(x, inputs - 1, torch.sym_max(outputs - 1, 1), None, wide) * steps
        else:
            source = _ratio(x, inputs, outputs, scales[axis - 2], wide) * (steps + 0.5) - 0.5
        source = source.clamp(min=0) if radius == 1 else source
        source = torch.where(x.new_full((), inputs == outputs, dtype=torch.bool), steps, source)
        low = source.float().floor().long().clamp(max=inputs - 1)
        offsets = torch.arange(1 - radius, 1 + radius, device=x.device)
        weights = kernel((offsets - (source - low).clamp(0, 1)).abs())
        places = (low + offsets).clamp(0, inputs - 1)
        is_same = places[:, :, None] == places[:, None]
        sums = (weights[:, None] * is_same.tril()).sum(-1)
        merged = sums.masked_fill(is_same.triu(1).any(-1), 0)
        x = _in_fixed_point(_taps(x, axis, places), merged, sums.amax()).movedim(-1, axis)
    return x


def _antialiased(
    radius: int,
    kernel: Callable[[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    size: list[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> torch.Tensor:
    """Filters each axis in turn with a kernel that is stretched by the factor of shrinking."""
    dtype = torch.promote_types(x.dtype, torch.float32 if x.is_floating_point() else torch.float64)
    result = x.to(dtype) if x.is_floating_point() else x
    for axis, outputs, given in ((-1, size[1], scales_w), (-2, size[0], scales_h)):
        inputs = x.shape[axis]
        if statically_known_true(inputs == outputs):
            continue
        if align_corners:
            scale: Any = (
                (inputs - 1) / torch.sym_max(outputs - 1, 1) * torch.sym_min(outputs - 1, 1)
            )
        else:
            scale = 1 / given if given else inputs / outputs
        stretch = torch.sym_max(scale, 1.0)
        centres = (torch.arange(outputs, dtype=dtype, device=x.device)[:, None] + 0.5) * scale
        first = (centres - radius * stretch + 0.5).long().clamp(min=0)
        end = (centres + radius * stretch + 0.5).long().clamp(max=inputs)
        taps = first + torch.arange(2 * math.ceil(radius * stretch) + 1, device=x.device)
        weights = torch.where(taps < end, kernel(((taps - centres + 0.5) / stretch).abs()), 0)
        totals = weights.sum(1, keepdim=True)
        values, weights = _taps(result, axis, taps), weights / torch.where(totals == 0, 1, totals)
        if x.is_floating_point():
            result = torch.where(taps < end, values * weights, 0).sum(-1).movedim(-1, axis)
        else:
            result = _in_fixed_point(values, weights, weights.amax()).movedim(-1, axis)
    return result.to(x.dtype)


decomposition(aten._upsample_bilinear2d_aa.default)(partial(_antialiased, 1, _triangle))
decomposition(aten._upsample_bicubic2d_aa.default)(partial(_antialiased, 2, partial(_cubic, -0.5)))
decomposition(aten._upsample_lanczos2d_aa.default)(partial(_antialiased, 3, _lanczos))


def _ratio(
    x: torch.Tensor, inputs: Any, outputs: Any, scale: float | None, dtype: torch.dtype
) -> torch.Tensor:
    return (
        x.new_full((), 1 / scale, dtype=dtype)
        if scale
        else x.new_full((), inputs, dtype=dtype) / outputs
    )


def _area_weights(
    factor: torch.Tensor, inputs: Any, outputs: Any, shrinks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The taps, which of them are read, and their weights. If either axis grows, both blend two."""
    scale = factor.reciprocal()
    steps = torch.arange(outputs, dtype=scale.dtype, device=scale.device)[:, None]
    start, offsets = steps * scale, torch.arange(inputs // outputs + 3, device=scale.device)
    first = start.long().clamp(max=inputs - 1)
    places, width = first + offsets, torch.minimum(scale, inputs - start)
    shared = torch.minimum(start + scale, places + 1) - torch.maximum(start, places)
    is_read = torch.where(shrinks | (scale == 1), shared > _LEAST_OVERLAP, offsets < 2)
    is_read = is_read & (places < inputs)
    far = (steps + 1 - (first + 1) * factor).float().clamp(min=0).frac() * (first < inputs - 1)
    blend = torch.where(offsets == 0, 1 - far, far)
    return places, is_read, torch.where(shrinks, (shared / width).float(), blend) * is_read


@decomposition("aten._upsample_inter_area2d.default")  # Older versions of torch lack it.
def _by_area(x: torch.Tensor, size: list[Any], *given: float | None) -> torch.Tensor:
    """As OpenCV's `INTER_AREA`, whose weights are float32."""
    sizes, wide = x.shape[2:], torch.float64
    keeps = x.new_full((), abs(sizes[0] - size[0]) + abs(sizes[1] - size[1]), dtype=wide) == 0
    factors = [
        torch.where(keeps, 1, x.new_full((), f or m, dtype=wide) / (1 if f else n))
        for n, m, f in zip(sizes, size, (*given, None, None))
    ]
    shrinks = (factors[0] <= 1) & (factors[1] <= 1)
    for axis, factor, inputs, outputs in reversed(list(zip((2, 3), factors, sizes, size))):
        places, is_read, weights = _area_weights(factor, inputs, outputs, shrinks)
        values = _taps(x, axis, places.clamp(max=inputs - 1))
        if x.is_floating_point():
            x = torch.where(is_read, values * weights, 0).sum(-1).movedim(-1, axis)
        else:
            x = _in_fixed_point(values, weights.double(), weights.double().amax()).movedim(-1, axis)
    return x


def _takes_vector_kernel(x: torch.Tensor, size: list[Any]) -> Any:
    """Eager has two kernels for `nearest`, which round differently."""
    is_channels_last = x.ndim > 3 and x.movedim(1, -1).is_contiguous() and x.shape[1] > 3
    return is_channels_last or (x.ndim == 4 and sum(size) <= 128)


def _whole_factor(inputs: Any, outputs: Any, scale: float | None) -> int | None:
    """A power of two by which a length grows. Then no position is rounded, in any kernel."""
    if not (isinstance(inputs, int) and isinstance(outputs, int) and 0 < inputs <= outputs < 2**22):
        return None
    factor, rest = divmod(outputs, inputs)
    return factor if not rest and factor.bit_count() == 1 and scale in (None, factor) else None


def _nearest(
    x: torch.Tensor, size: list[Any], scales: list[float | None], *, exact: bool
) -> torch.Tensor:
    def holds(condition: Any) -> torch.Tensor:
        return x.new_full((), condition, dtype=torch.bool)

    factors = list(map(_whole_factor, x.shape[2:], size, scales))
    if all(factors):
        pairs = [n for pair in zip(x.shape[2:], factors) for n in pair]
        apart = x.reshape(*x.shape[:2], *(n for length in x.shape[2:] for n in (length, 1)))
        return apart.expand(*x.shape[:2], *pairs).reshape(*x.shape[:2], *size)
    is_vector, result = holds(_takes_vector_kernel(x, size)), x
    for axis, (inputs, outputs, scale) in enumerate(zip(x.shape[2:], size, scales), 2):
        steps = torch.arange(outputs, device=x.device)
        ratio = _ratio(x, inputs, outputs, scale, torch.promote_types(x.dtype, torch.float32))
        if exact:
            general = _centres(ratio, steps)
            vector = ((steps.double() + 0.5) * ratio.float()).float().long()
        else:
            general = ratio * steps.to(ratio.dtype)
            vector = torch.where(
                holds(outputs == 2 * inputs), steps // 2, (steps.float() * ratio.float()).long()
            )
            vector = torch.where(holds(outputs == inputs), steps, vector)
        positions = torch.where(is_vector, vector, general.float().long())
        result = aten._unsafe_index(result, [None] * axis + [positions])
    return result


def _centres(ratio: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """The source of each pixel's centre. Eager shifts it by a half, with one rounding, and back."""
    return (ratio.double() * (steps.double() + 0.5) - 0.5).to(ratio.dtype).clamp(
        min=0
    ).double() + 0.5


def _linear(
    x: torch.Tensor, size: list[Any], align_corners: bool, scales: list[float | None]
) -> torch.Tensor:
    if not x.is_floating_point():
        return _resized_bytes(1, _triangle, x, size, align_corners, scales)
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis in reversed(range(2, x.ndim)):
        inputs, outputs, dtype = x.shape[axis], size[axis - 2], result.dtype
        steps = torch.arange(outputs, dtype=dtype, device=x.device)
        if align_corners:
            source = _ratio(x, inputs - 1, torch.sym_max(outputs - 1, 1), None, dtype) * steps
        else:
            source = (
                _ratio(x, inputs, outputs, scales[axis - 2], dtype) * (steps + 0.5) - 0.5
            ).clamp(min=0)
        # Eager copies an axis that keeps its size, whatever the scale.
        is_kept = x.new_full((), inputs == outputs, dtype=torch.bool)
        source = torch.where(is_kept, steps, source)
        low = source.long().clamp(max=inputs - 1)
        weight = (source - low).clamp(0, 1).view(-1, *[1] * (x.ndim - axis - 1))
        near, far = (aten._unsafe_index(result, [None] * axis + [i]) for i in (low, low + ~is_kept))
        result = near * (1 - weight) + far * weight
    return result.to(x.dtype)


def _bicubic(
    x: torch.Tensor, size: list[Any], align_corners: bool, scales: list[float | None]
) -> torch.Tensor:
    if not x.is_floating_point():
        return _resized_bytes(2, partial(_cubic, -0.75), x, size, align_corners, scales)
    in_torch: Any = torch_decomposition(aten.upsample_bicubic2d.default)
    return in_torch(x, size, align_corners, *scales[:2])


def _register(packet: Any, resize: Callable[..., torch.Tensor], options: int) -> None:
    """`resize` takes the input, the size, that many options, and a scale or None for each axis."""
    precondition(packet)(_require_pixels)

    @decomposition(packet.default)
    def with_scales(x: torch.Tensor, size: list[Any], *rest: Any) -> torch.Tensor:
        return resize(x, size, *rest[:options], [*rest[options:], *[None] * len(size)])

    @decomposition(packet.vec)
    def with_factors(x: torch.Tensor, size: list[Any] | None, *rest: Any) -> torch.Tensor:
        factors = rest[options] or []
        size = size or [
            n * int(f) if f == int(f) else torch.sym_int(n * f)
            for n, f in zip(x.shape[2:], factors)
        ]
        return with_scales(x, size, *rest[:options], *factors)


_register(aten.upsample_bicubic2d, _bicubic, 1)
for _rank, _name in enumerate(("linear1d", "bilinear2d", "trilinear3d"), 1):
    _register(getattr(aten, f"upsample_{_name}"), _linear, 1)
    _register(getattr(aten, f"upsample_nearest{_rank}d"), partial(_nearest, exact=False), 0)
    _register(getattr(aten, f"_upsample_nearest_exact{_rank}d"), partial(_nearest, exact=True), 0)
