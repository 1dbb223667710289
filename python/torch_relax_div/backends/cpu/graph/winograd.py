"""3x3 convolutions by Winograd's F(2x2, 3x3), which takes 16 products where the sum takes 36.

Larger tiles would save more, but they mix in pixels from outside a result's window.

Inside the window, every value meets every tap, and leaves a rounding error of that size. The plain
sum's errors are as large only if the weights are dense and no few values outweigh the others. The
first is checked at build time, and the second at run time, for each window.
"""

import itertools
import math
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import torch
from tvm import relax, tirx

from ....ir.scalar import (
    Scalar,
    Size,
    ceil_div,
    index,
    literal,
    product,
    select,
    share,
)
from ....ir.windows import is_inside
from .builder import Graph
from .nodes import Access, Map, Node, Reader, Reduce, Source, Tile, typical
from .products import choose_tile, pack

_POINTS = [4, 4]
_FEWEST_TILES = 9  # With fewer, reading the larger weights takes longer than the products did.
_FEWEST_CHANNELS = 16  # With fewer, the transforms do.
_FEWEST_LARGE_VALUES = 8  # A window's magnitudes must add up to this many times the largest.


@dataclass(frozen=True)
class Winograd:
    """It transforms the last two axes. The taps along a volume's depth are just more channels."""

    image: Node
    before: list[int]  # The padding.
    packed: Node  # Of shape [4, 4, panels, taps * channels, tile.columns].
    tile: Tile
    uneven: Node


def suits(weight: Node, shape: list[Size]) -> bool:
    if not (isinstance(weight, Source) and weight.is_constant and weight.dtype == "float32"):
        return False
    tiles = typical(product(tiles_of(shape)[1:])) * typical(shape[0], 1) if len(shape) > 3 else 0
    is_faster = tiles >= _FEWEST_TILES and min(weight.shape[:2]) >= _FEWEST_CHANNELS
    return (
        is_faster
        and weight.shape[-2:] == [3, 3]
        and max(weight.shape[2:]) == 3
        and _is_dense(weight)
    )


def _magnitudes(weight: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of the weights, by output, input and tap, and their mean for each input channel."""
    magnitudes = torch.from_dlpack(weight.expression.value).abs().flatten(2)
    return magnitudes, magnitudes.mean((0, 2))


def _is_dense(weight: Node) -> bool:
    """Whether each output reads most of its window, and cannot ignore all that is large."""
    magnitudes, channels = _magnitudes(weight)
    sizes = (magnitudes / channels[:, None]).nan_to_num()
    is_read = sizes >= sizes.mean((1, 2), keepdim=True) / 16
    is_ignored = sizes < sizes.amax(2, keepdim=True) * 2**-16
    return bool(
        channels.isfinite().all()
        and is_read.float().mean(1).min() > 0.6
        and is_ignored.sum((1, 2)).max() < _FEWEST_LARGE_VALUES - 1
    )


def tiles_of(shape: list[Size]) -> list[Size]:
    return [shape[0], *shape[2:-2], *(ceil_div(size, 2) for size in shape[-2:])]


def _weight_points(weight: Node) -> Map:
    """Along each axis, the taps become g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2 and g2."""

    def combined(point: Scalar, taps: list[Scalar]) -> Scalar:
        first, middle, last = map(share, taps)
        inner = (first + last + select(point.equal(1), middle, -middle)) * 0.5
        return select(point.equal(0), first, select(point.equal(3), last, inner))

    def element(reader: Reader, at: list[Scalar]) -> Scalar:
        a, b, *channels = at
        taps = [
            [reader.read(weight, [*channels, index(i), index(j)]) for j in range(3)]
            for i in range(3)
        ]
        rows = [combined(b, [x.astype("float64") for x in row]) for row in taps]
        return combined(a, rows).astype("float32")

    return Map("winograd", [*_POINTS, *weight.shape[:-2]], "float32", element)


def _uneven_windows(
    graph: Graph, image: Node, weight: Node, shape: list[Size], before: list[int]
) -> Map:
    """For each pixel of the result, NaN if a few values outweigh its window, and otherwise 0."""
    scales = graph.node(relax.const(_magnitudes(weight)[1].numpy()))
    window, zero = weight.shape[2:], literal(0, "float32")
    padded = [shape[0], *(n + k - 1 for n, k in zip(shape[2:], window))]

    def magnitude(reader: Reader, at: list[Scalar]) -> Scalar:
        pixel = [i - width for i, width in zip(at[1:], before)]
        return reader.choose(
            is_inside(pixel, image.shape[2:]),
            lambda: (
                tirx.abs(reader.read(image, [at[0], at[-1], *pixel])) * reader.read(scales, at[-1:])
            ),
            lambda: zero,
        )

    sums, peaks = (
        graph.add(
            Reduce(
                "magnitude", padded, "float32", magnitude, False, image.shape[1:2], combine, zero
            )
        )
        for combine in (tirx.Add, tirx.Max)
    )

    def element(reader: Reader, at: list[Scalar]) -> Scalar:
        pixels = [
            [at[0], *map(add, at[1:], step)] for step in itertools.product(*map(range, window))
        ]
        total = reduce(tirx.Add, (reader.read(sums, x) for x in pixels))
        peak = reduce(tirx.Max, (reader.read(peaks, x) for x in pixels))
        return select(total >= peak * _FEWEST_LARGE_VALUES, zero, math.nan)

    return graph.add(Map("uneven", [shape[0], *shape[2:]], "float32", element))


def with_transforms(
    graph: Graph, direct: Reduce, image: Node, weight: Node, before: list[int]
) -> Reduce:
    """The `direct` sum is left for uneven windows, and for results that are not finite."""
    outputs, inputs, *taps = weight.shape[:-2]
    tile = choose_tile(graph, weight, "float32", product(tiles_of(direct.shape)), outputs)

    def packed() -> Node:
        right = graph.add(_weight_points(weight))
        return pack(
            graph, right, _POINTS, [*taps, inputs], outputs, tile, lambda p, k, n: [*p, n, *k[::-1]]
        )

    weights = graph.once((weight, "winograd", tile.columns), packed)
    uneven = _uneven_windows(graph, image, weight, direct.shape, before)
    direct.name, direct.algorithm = "winograd", Winograd(image, before, weights, tile, uneven)
    direct.accesses += [Access(x, needs_memory=True) for x in (weights, uneven)]
    return direct
