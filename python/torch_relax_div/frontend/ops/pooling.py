"""Pooling. Relax has no indices, divisor or gradients, and its ceil mode may add a window."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...ir.code import load
from ...ir.function import LaneCode
from ...ir.scalar import like
from ...primitives import pooling
from ...primitives.pooling import Window
from ._prelude import (
    R,
    Size,
    Tensor,
    Translator,
    aten,
    converter,
    decomposition,
    dtype_of,
    is_empty,
    is_static,
    rank_of,
    shape_of,
)
from .conv import per_axis


class _Sliding:
    """The options of a pooling, for each of its `rank` axes."""

    def __init__(
        self, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, counts_padding: bool
    ):
        self.rank, self.counts_padding = rank, counts_padding
        self.options = [per_axis(x, rank) for x in (kernel, stride or kernel, padding, dilation)]

    def windows(self, x: Tensor) -> list[Window]:
        axes = zip(range(rank_of(x) - self.rank, rank_of(x)), *self.options)
        return [
            pooling.sliding(a, shape_of(x)[a], k, s, d, (p, p), self.counts_padding)
            for a, k, s, p, d in axes
        ]

    def in_relax(self, t: Translator, kind: str, x: Tensor, ceil_mode: bool) -> Tensor | None:
        """None if Relax's operator could have another shape."""
        result = _batched(
            t, x, self.rank, f"{kind}_pool", *self.options, ceil_mode, self.counts_padding
        )
        return result if not ceil_mode or t.has_shape(result, t.result_shape()) else None


def _batched(t: Translator, x: Tensor, rank: int, name: str, *options: Any) -> Tensor:
    operator = getattr(R.nn, f"{name}{rank}d")
    if rank_of(x) == rank + 2:
        return t.emit(operator(x, *options))
    result = t.emit(operator(t.reshape(x, [1, *shape_of(x)]), *options))
    return t.reshape(result, shape_of(result)[1:])


def _divided(t: Translator, sums: Tensor, windows: list[Window], divisor: int | None) -> Tensor:
    sizes = pooling.window_sizes(t, shape_of(sums), windows) if divisor is None else divisor
    return t.binary(R.divide, sums, t.scalar(sizes, dtype_of(sums)))


def _average_pool(
    t: Translator, x: Tensor, windows: list[Window], divisor: int | None = None
) -> Tensor:
    sums = pooling.window_sums(t, x, t.result_shape(), windows)
    return t.cast(_divided(t, sums, windows, divisor), dtype_of(x))


def _average_pool_backward(
    t: Translator, grad: Tensor, windows: list[Window], divisor: int | None = None
) -> Tensor:
    shares = _divided(t, t.widen(grad), windows, divisor)
    shape, rank = t.result_shape(), len(windows)

    def write(code: LaneCode, source: Any, result: Any) -> None:
        with code.lanes(shape[:-rank]) as lane:
            with code.grid(shape[-rank:]) as inner:
                code.store(result, [*lane, *inner], like(load(result, [*lane, *inner]), 0))
            with (
                code.grid(shape_of(grad)[-rank:]) as outputs,
                code.grid([w.taps for w in windows]) as taps,
            ):
                target, inside = pooling.source_of(windows, [*lane, *outputs], taps)
                with code.when(inside):
                    code.store(
                        result, target, load(result, target) + load(source, [*lane, *outputs])
                    )

    return t.cast(
        t.procedure("spread_pool", write, [shares], [(shape, dtype_of(shares))])[0], dtype_of(grad)
    )


def _require_output(t: Translator, x: Tensor, rank: int) -> None:
    for size in (*shape_of(x)[-rank:], *t.result_shape()[-rank:]):
        t.checks.require(size > 0, "the input is too small for this pooling")


def _with_indices(t: Translator, x: Tensor, windows: Callable[[], list[Window]]) -> list[Tensor]:
    if is_empty(t.result_shape()):
        return [t.empty(t.result_shape(), dtype) for dtype in (dtype_of(x), torch.int64)]
    return pooling.max_pool(t, x, t.result_shape(), windows(), has_indices=True)


def max_pool(rank: int, t: Translator, x: Tensor, *options: Any) -> Any:
    _require_output(t, x, rank)
    kernel, stride, padding, dilation, ceil_mode = options
    sliding = _Sliding(rank, kernel, stride, padding, dilation, False)
    if isinstance(t.node.meta["val"], list | tuple):
        return _with_indices(t, x, partial(sliding.windows, x))
    result = sliding.in_relax(t, "max", x, ceil_mode)
    return (
        pooling.max_pool(t, x, t.result_shape(), sliding.windows(x)) if result is None else result
    )


def avg_pool(rank: int, t: Translator, x: Tensor, *options: Any) -> Tensor:
    _require_output(t, x, rank)
    kernel, stride, padding, ceil_mode, counts_padding, *rest = options
    divisor = rest[0] if rest else None  # The 1-d operator has none.
    sliding = _Sliding(rank, kernel, stride, padding, 1, counts_padding)
    result = sliding.in_relax(t, "avg", x, ceil_mode) if divisor is None else None
    return _average_pool(t, x, sliding.windows(x), divisor) if result is None else result


def avg_pool_backward(rank: int, t: Translator, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    kernel, stride, padding, _ceil_mode, counts_padding, divisor = options
    windows = _Sliding(rank, kernel, stride, padding, 1, counts_padding).windows(x)
    return _average_pool_backward(t, grad, windows, divisor)


def _adaptive_windows(rank: int, inputs: list[Size], outputs: list[Size]) -> list[Window]:
    return [
        pooling.adaptive(a, inputs[a], outputs[a]) for a in range(len(inputs) - rank, len(inputs))
    ]


def adaptive_avg_pool(rank: int, t: Translator, x: Tensor, _output_size: Any) -> Tensor:
    sizes = t.result_shape()[-rank:]
    if all(size == 1 for size in sizes):
        return t.emit(R.mean(x, list(range(-rank, 0)), True))
    _require_output(t, x, rank)
    if is_static(sizes):
        return _batched(t, x, rank, "adaptive_avg_pool", sizes)
    return _average_pool(t, x, _adaptive_windows(rank, shape_of(x), t.result_shape()))


def adaptive_avg_pool_backward(rank: int, t: Translator, grad: Tensor, x: Tensor) -> Tensor:
    return _average_pool_backward(t, grad, _adaptive_windows(rank, shape_of(x), shape_of(grad)))


def adaptive_max_pool(rank: int, t: Translator, x: Tensor, _output_size: Any) -> list[Tensor]:
    return _with_indices(t, x, partial(_adaptive_windows, rank, shape_of(x), t.result_shape()))


def _fractional_starts(samples: torch.Tensor, room: Any, count: int) -> torch.Tensor:
    """Where each window starts, in eager's own arithmetic. The last one ends with the axis."""
    steps, samples = torch.arange(count, device=samples.device), samples[..., None]
    stride = samples.new_full([], room) / samples.new_full([], max(count - 1, 1))
    starts = ((steps.to(samples.dtype) + samples) * stride).long() - (samples * stride).long()
    return torch.where(steps == count - 1, room, starts)


@decomposition(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    x: torch.Tensor, window: list[int], counts: list[int], samples: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    rank = len(counts)
    planes, sizes = x.shape[:-rank], x.shape[-rank:]
    samples = samples[: planes[0]] if len(planes) == 2 else samples[0]
    samples = samples.flip(-1) if rank == 2 else samples  # The width's comes first there.
    places = x.new_zeros([], dtype=torch.int64)
    for axis, (size, taps, count) in enumerate(zip(sizes, window, counts)):
        torch._check(count + taps - 1 <= size, lambda: "the input is too small for this pooling")
        starts = _fractional_starts(samples[..., axis], size - taps, count)
        shape = [n if a == axis else 1 for n in (count, taps) for a in range(rank)]
        line = starts[..., None] + torch.arange(taps, device=x.device)
        places = places * size + line.view(*planes, *shape)
    places = places.flatten(-rank)
    values = x.flatten(-rank).gather(-1, places.flatten(len(planes))).view(places.shape)
    order = torch.arange(places.shape[-1], device=x.device)
    last_nan = torch.where(values.isnan(), order, -1).amax(-1, True)
    best = torch.where(last_nan < 0, values.argmax(-1, True), last_nan)
    return values.gather(-1, best).squeeze(-1), places.gather(-1, best).squeeze(-1)


_NAMES: dict[Callable[..., Any], tuple[str, ...]] = {
    max_pool: ("max_pool{}d", "max_pool{}d_with_indices"),
    avg_pool: ("avg_pool{}d",),
    avg_pool_backward: ("avg_pool{}d_backward",),
    adaptive_avg_pool: ("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d"),
    adaptive_avg_pool_backward: ("_adaptive_avg_pool{}d_backward",),
    adaptive_max_pool: ("adaptive_max_pool{}d",),
}
for _convert, _names in _NAMES.items():
    for _rank in (1, 2, 3):
        _present = [name.format(_rank) for name in _names if hasattr(aten, name.format(_rank))]
        converter(*(getattr(aten, name).default for name in _present))(partial(_convert, _rank))
