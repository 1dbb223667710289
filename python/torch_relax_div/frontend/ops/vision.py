"""torchvision's operators. They are known by name, so torchvision need not be installed."""

from functools import reduce
from itertools import product
from typing import Any

import torch
from tvm import tirx

from ...ir.code import load
from ...ir.function import LaneCode
from ...ir.scalar import clamp, index, libm, literal, select
from ._prelude import (
    Refused,
    Scalar,
    Tensor,
    Translator,
    converter,
    decomposition,
    dtype_of,
    numel_of,
    rank_of,
    shape_of,
)

torch.library.define("torch_relax_div::survivors", "(Tensor boxes, float threshold) -> Tensor")
torch.library.register_fake("torch_relax_div::survivors")(
    lambda x, _: x.new_empty(x.shape[0], dtype=torch.int32)
)


@converter(torch.ops.torch_relax_div.survivors.default)
def survivors(t: Translator, boxes: Tensor, threshold: float) -> Tensor:
    """1 for each box that no earlier survivor overlaps too much. The fifth column is the area."""
    count = shape_of(boxes)[0]

    def write(code: LaneCode, source: Any, result: Any) -> None:
        with code.lanes([]):
            with code.loop(count) as i:
                code.store(result, [i], literal(1, "int32"))
            with (
                code.loop(count) as i,
                code.when(load(result, [i]) > 0),
                code.loop(count - i - 1) as n,
            ):
                a, b = ([load(source, [row, k]) for k in range(5)] for row in (i, i + 1 + n))
                sides = (tirx.min(a[k + 2], b[k + 2]) - tirx.max(a[k], b[k]) for k in (0, 1))
                width, height = (select(side > 0, side, 0) for side in map(code.bind, sides))
                shared = code.bind(width * height)
                share = (shared / (code.bind(a[4] + b[4]) - shared)).astype("float64")
                with code.when(share > literal(threshold, "float64")):
                    code.store(result, [i + 1 + n], literal(0, "int32"))

    return t.procedure("survivors", write, [boxes], [([count], torch.int32)])[0]


@decomposition("torchvision.nms.default")
def suppress(boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
    order = scores.sort(stable=True, descending=True).indices
    areas = (boxes[:, 2:3] - boxes[:, :1]) * (boxes[:, 3:] - boxes[:, 1:2])
    return order[
        torch.ops.torch_relax_div.survivors(torch.cat([boxes, areas], 1)[order], threshold) > 0
    ]


def _regions(
    t: Translator, name: str, write: Any, x: Tensor, regions: Tensor, dtypes: list[Any]
) -> list[Tensor]:
    """`write(code, pixel, corners, row, column)` gives the results for one bin of one channel."""
    if rank_of(x) != 4:
        raise Refused(f"{name} needs images of shape [batch, channels, height, width]")
    images, shape, wide = shape_of(x)[0], t.result_shape(), t.widen(x)
    numbers = t.generate(
        "image", shape[:1], lambda at, v: v(at[0], 0).astype("int64"), t.widen(regions)
    )
    t.checks.fail_if_any(
        "IndexError",
        "a region names an image that is not there",
        lambda v: (v < 0) | (v >= images),
        numbers,
    )
    t.checks.require(
        tirx.any(index(shape[0]).equal(0), index(numel_of(x)) > 0), "a region needs an image"
    )

    def kernel(code: LaneCode, source: Any, boxes: Any, owners: Any, *results: Any) -> None:
        with code.lanes(shape) as at:
            image = code.bind(clamp(load(owners, at[:1]), 0, images - 1))
            corners = [load(boxes, [at[0], n]) for n in range(1, 5)]
            values = write(
                code, lambda *place: load(source, [image, at[1], *place]), corners, *at[2:]
            )
            for result, value in zip(results, values):
                code.store(result, at, value)

    outputs = [(shape, dtype) for dtype in (dtype_of(wide), *dtypes)]
    values, *others = t.procedure(name, kernel, [wide, t.widen(regions), numbers], outputs)
    return [t.cast(values, dtype_of(x)), *others]


def _count(x: Scalar) -> Scalar:
    """A float as an index. NaN and what no image could span count as 0."""
    return select(tirx.abs(x) < 2.0**31, x, 0).astype("int64")


@converter("torchvision.roi_align.default")
def roi_align(t: Translator, x: Tensor, regions: Tensor, scale: float, *options: Any) -> Tensor:
    *bins, samples, is_aligned = options
    sizes, real = shape_of(x)[2:], str(t.widen(x).ty.dtype)

    def write(code: LaneCode, pixel: Any, corners: list[Scalar], *place: Scalar) -> list[Scalar]:
        left, top, right, bottom = (
            code.bind(v * literal(scale, real)) - 0.5 * is_aligned for v in corners
        )
        starts, spans = (top, left), (bottom - top, right - left)
        steps = [
            code.bind((v if is_aligned else tirx.max(v, 1)) / index(n).astype(real))
            for v, n in zip(spans, bins)
        ]
        counts = [code.bind(index(samples) if samples > 0 else _count(tirx.ceil(v))) for v in steps]
        total = code.cell(literal(0, real))
        with code.grid(counts) as taps:
            axes, is_near = [], []
            for start, step, count, tap, at, size in zip(starts, steps, counts, taps, place, sizes):
                v = code.bind(
                    start
                    + at.astype(real) * step
                    + (tap.astype(real) + 0.5) * step / count.astype(real)
                )
                is_near.append((v >= -1) & (v <= index(size).astype(real)))
                low = code.bind(clamp(_count(v), 0, size - 1))
                weight = code.bind(select((v > 0) & (low < size - 1), v - low.astype(real), 0))
                axes.append([(low, 1 - weight), (tirx.min(low + 1, size - 1), weight)])
            with code.when(tirx.all(*is_near)):
                terms = (a * b * pixel(row, column) for (row, a), (column, b) in product(*axes))
                total.set(total.value + reduce(tirx.Add, terms))
        return [total.value / tirx.max(counts[0] * counts[1], 1).astype(real)]

    return _regions(t, "roi_align", write, x, regions, [])[0]


@converter("torchvision.roi_pool.default")
def roi_pool(t: Translator, x: Tensor, regions: Tensor, scale: float, *bins: Any) -> list[Tensor]:
    sizes, wide = shape_of(x)[2:], t.widen(x)
    real = str(wide.ty.dtype)

    def write(code: LaneCode, pixel: Any, corners: list[Scalar], *place: Scalar) -> list[Scalar]:
        left, top, right, bottom = (
            code.bind(_count(libm("round", v * literal(scale, real)))) for v in corners
        )
        firsts, counts = [], []
        for start, end, n, at, size in zip((top, left), (bottom, right), bins, place, sizes):
            step = code.bind(tirx.max(end - start + 1, 1).astype(real) / index(n).astype(real))
            edges = tirx.floor(at.astype(real) * step), tirx.ceil((at + 1).astype(real) * step)
            first, last = (code.bind(clamp(_count(v) + start, 0, size)) for v in edges)
            firsts.append(first)
            counts.append(last - first)
        lowest = literal(torch.finfo(dtype_of(wide)).min, real)
        best, found = code.cell(select((counts[0] > 0) & (counts[1] > 0), lowest, 0)), code.cell(-1)
        with (
            code.grid(counts) as (i, j),
            code.when(pixel(firsts[0] + i, firsts[1] + j) > best.value),
        ):
            best.set(pixel(firsts[0] + i, firsts[1] + j))
            found.set((firsts[0] + i) * sizes[1] + firsts[1] + j)
        return [best.value, found.value.astype("int32")]

    return _regions(t, "roi_pool", write, x, regions, [torch.int32])


@decomposition("torchvision.deform_conv2d.default")
def deform_conv2d(
    x: Any, weight: Any, offsets: Any, mask: Any, bias: Any, *options: Any
) -> torch.Tensor:
    """The taps are sampled into channels, and a 1x1 convolution adds them up."""
    strides, padding, dilation = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, is_masked = options[6:]
    window, sizes, results = weight.shape[2:], x.shape[2:], offsets.shape[2:]
    offsets = offsets.unflatten(1, (offset_groups, 1, *window, 2))
    axes = []
    for axis in range(2):
        taps, pixels = (torch.arange(n[axis], device=x.device) for n in (window, results))
        grid = (taps * dilation[axis]).view(-1, *[1] * (3 - axis)) + (
            pixels * strides[axis] - padding[axis]
        ).view(-1, *[1] * (1 - axis))
        place = grid + offsets[:, :, :, :, :, axis]
        low = place.floor()
        axes.append([(low, 1 - (place - low)), (low + 1, place - low)])
    flat, samples = x.flatten(2).unflatten(1, (offset_groups, -1)), x.new_zeros(())
    for (row, a), (column, b) in product(*axes):
        is_inside = (row >= 0) & (row < sizes[0]) & (column >= 0) & (column < sizes[1])
        at = torch.where(is_inside, row.long() * sizes[1] + column.long(), 0).flatten(3)
        values = flat.gather(3, at.expand(-1, -1, flat.shape[2], -1)).unflatten(
            3, (*window, *results)
        )
        samples = samples + torch.where(is_inside, a * b * values, 0)
    if is_masked:
        samples = samples * mask.unflatten(1, (offset_groups, 1, *window))
    return torch.conv2d(
        torch.flatten(samples, 1, 4), weight.flatten(1)[..., None, None], bias, groups=groups
    )
