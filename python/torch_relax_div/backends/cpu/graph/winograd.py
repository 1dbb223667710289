"""3x3 convolutions by Winograd's F(2x2, 3x3), which takes 16 products where the sum takes 36.

Larger tiles would save more, but they mix in pixels from outside a result's window.

Inside the window, every value meets every tap, and leaves a rounding error of that size. The plain
sum's errors are as large only if the weights are dense and no few values outweigh the others. The
first is checked at build time, and the second at run time, for each window.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import numpy as np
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
)
from .builder import Graph
from .nodes import Access, Map, Node, Reader, Reduce, Source, Tile
from .packing import Packed, fill_panel
from .products import choose_tile
from .sizes import typical
from .weights import tensor_of

_POINTS = [4, 4]
_CHUNK = 1 << 14  # Weights that are transformed together, in cache.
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
    plain: Node  # The weight as it came, for the direct sum.


@dataclass(eq=False)
class Magnitudes(Node):
    """Of shape [2, batch, *padded pixels]: the sum and the peak of the scaled magnitudes."""

    image: Node
    scales: Node  # By channel.
    before: list[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.accesses = [Access(x, needs_memory=True) for x in (self.image, self.scales)]
        self.is_constant = self.image.is_constant


def suits(weight: Node, shape: list[Size]) -> bool:
    if not (isinstance(weight, Source) and weight.is_constant and weight.dtype == "float32"):
        return False
    tiles = typical(product(tiles_of(shape)[1:])) * typical(shape[0], 1) if len(shape) > 3 else 0
    is_faster = tiles >= _FEWEST_TILES and min(weight.shape[:2]) >= _FEWEST_CHANNELS
    return is_faster and weight.shape[-2:] == [3, 3] and max(weight.shape[2:]) == 3


def _parts(weight: Node) -> tuple[torch.Tensor, ...]:
    """By output, input and tap. Each has so few outputs that it stays in cache."""
    return tensor_of(weight).flatten(2).split(ceil_div(1 << 18, product(weight.shape[1:])))


def scales_of(graph: Graph, weight: Node) -> Node | None:
    """Each input's mean magnitude. None unless the weight is dense."""
    totals = reduce(add, (part.abs().sum(0) for part in _parts(weight)))
    channels = totals.mean(1) / weight.shape[0]

    def is_dense(part: torch.Tensor) -> bool:
        """Whether each output reads most of its window, and cannot ignore all that is large."""
        sizes = (part.transpose(1, 2).contiguous().abs() / channels).nan_to_num()
        is_read = sizes >= sizes.mean((1, 2), keepdim=True) / 16
        is_ignored = sizes < sizes.amax(1, keepdim=True) * 2**-16
        return bool(
            is_read.float().mean(2).min() > 0.6
            and is_ignored.float().sum((1, 2)).max() < _FEWEST_LARGE_VALUES - 1
        )

    if channels.isfinite().all() and all(map(is_dense, _parts(weight))):
        return graph.node(relax.const(channels.numpy()))
    return None


def tiles_of(shape: list[Size]) -> list[Size]:
    return [shape[0], *shape[2:-2], *(ceil_div(size, 2) for size in shape[-2:])]


def _to_points(first: np.ndarray, middle: np.ndarray, last: np.ndarray) -> list[np.ndarray]:
    ends = first + last
    return [first, (ends + middle) * 0.5, (ends - middle) * 0.5, last]


def _fill_points(weights: np.ndarray, shape: list[int], memory: np.ndarray) -> None:
    *_, panels, depth, width = shape
    points = memory.view(np.float32).reshape(*_POINTS, panels, -1)
    taps = np.empty((3, 3, depth * width), np.float32)
    for panel in range(panels):
        columns = weights[panel * width : (panel + 1) * width]
        fill_panel(taps, np.moveaxis(columns, [-2, -1, 1], [1, 2, -1]))
        for part in (slice(n, n + _CHUNK) for n in range(0, depth * width, _CHUNK)):
            rows = np.stack(_to_points(*taps[..., part].astype(np.float64).swapaxes(0, 1)), 1)
            for line, values in zip(points, _to_points(*rows)):
                line[:, panel, part] = values


def _uneven_windows(
    graph: Graph, image: Node, scales: Node, window: list[int], shape: list[Size], before: list[int]
) -> Map:
    """For each pixel of the result, NaN if a few values outweigh its window, and otherwise 0."""
    padded = [2, shape[0], *(n + k - 1 for n, k in zip(shape[2:], window))]
    both = graph.add(Magnitudes("magnitudes", padded, "float32", image, scales, before))

    def element(reader: Reader, at: list[Scalar]) -> Scalar:
        pixels = [
            [at[0], *map(add, at[1:], step)] for step in itertools.product(*map(range, window))
        ]
        total = reduce(tirx.Add, (reader.read(both, [index(0), *x]) for x in pixels))
        peak = reduce(tirx.Max, (reader.read(both, [index(1), *x]) for x in pixels))
        return select(total >= peak * _FEWEST_LARGE_VALUES, literal(0, "float32"), math.nan)

    return graph.add(Map("uneven", [shape[0], *shape[2:]], "float32", element))


def with_transforms(
    graph: Graph, direct: Reduce, image: Node, weight: Node, scales: Node, before: list[int]
) -> Reduce:
    """The `direct` sum is left for uneven windows, and for results that are not finite."""
    outputs, inputs, *taps = weight.shape[:-2]
    tile = choose_tile(graph, weight, "float32", product(tiles_of(direct.shape)), outputs)

    shape = [*_POINTS, ceil_div(outputs, tile.columns), product([*taps, inputs]), tile.columns]
    fill = partial(_fill_points, tensor_of(weight).numpy(), shape)
    weights = graph.once(
        (weight, "winograd", tile.columns),
        lambda: graph.add(Packed("winograd", shape, "float32", fill)),
    )
    uneven = _uneven_windows(graph, image, scales, weight.shape[2:], direct.shape, before)
    direct.algorithm = Winograd(image, before, weights, tile, uneven, weight)
    direct.name = "winograd"
    direct.accesses += [Access(x, needs_memory=True) for x in (weights, uneven)]
    return direct
