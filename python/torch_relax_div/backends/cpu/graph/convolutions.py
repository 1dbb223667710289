"""Convolutions as graph nodes. They keep the channels of a pixel next to each other."""

from dataclasses import dataclass
from typing import Any

from ....ir.scalar import Scalar, Size, product, replaced
from ....ir.windows import tap
from . import winograd
from .builder import Graph
from .dots import DotProduct
from .nodes import Access, Contraction, Node, Reader, Reduce
from .packing import is_packed_by_tasks, pack, reordered
from .padding import Frame
from .products import ACCUMULATORS, choose_tile, sum_of_products
from .sizes import is_unit, typical

_FEW_CHANNELS = 4  # An image of so few is not worth turning.
_LONGEST_UNROLLED_LINE = 32  # Taps.
_LARGEST_WINDOW = 1024  # A longer sum is taken in blocks.


@dataclass(frozen=True)
class Depthwise:
    image: Node
    taps: Node
    before: list[int]
    strides: list[int]
    dilation: list[int]


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _padded_shape(image: Node, padding: list[int]) -> tuple[list[Size], list[int]]:
    """Also where the image starts in it."""
    sizes = image.shape[2:]
    padded = [n + a + b for n, a, b in zip(sizes, padding, padding[len(sizes) :])]
    return [*image.shape[:2], *padded], [0, 0, *padding[: len(sizes)]]


def _staged(graph: Graph, image: Node, padding: list[int], may_stay: bool = False) -> Node:
    """The image, padded, with the channels of a pixel next to each other unless it `may_stay`."""
    rank = len(image.shape)
    is_ready = image.long_axes[-1:] == [1] or is_unit(image.shape[1]) or may_stay
    if is_ready and not any(padding):
        return image
    frame = Frame.of_number(image, *_padded_shape(image, padding))
    return graph.add(frame.stored(image.order if may_stay else _channels_last(rank)))


def convolution(
    graph: Graph, image: Node, weight: Node, attrs: Any, shape: list[Size], dtype: str
) -> Node | None:
    layouts = attrs.data_layout[:2], attrs.out_layout[:2], attrs.kernel_layout[:2]
    sizes = (*image.shape, *weight.shape, *shape)
    if (
        layouts != ("NC", "NC", "OI")
        or len(attrs.data_layout) != len(shape)
        or dtype not in ACCUMULATORS
    ):
        return None
    if any(isinstance(n, int) and n == 0 for n in sizes) or len(shape) != len(attrs.strides) + 2:
        return None
    strides, dilation, padding = (
        [int(v) for v in x] for x in (attrs.strides, attrs.dilation, attrs.padding)
    )
    groups, (_, inputs, *window) = int(attrs.groups), weight.shape
    outputs = shape[1] // groups

    def source(pixel: list[Scalar], step: list[Scalar]) -> list[Scalar]:
        return list(map(tap, pixel, step, strides, dilation))

    def depthwise(image: Node, weight: Node, padding: list[int], dtype: str) -> Node:
        kept = reordered(graph, weight, [*range(1, len(shape)), 0])
        direct = _direct(image, kept, padding, source, shape, dtype)
        if window[-1] <= _LONGEST_UNROLLED_LINE and product(window) <= _LARGEST_WINDOW:
            direct.algorithm = Depthwise(image, kept, padding[: len(window)], strides, dilation)
        return graph.add(direct)

    is_depthwise, unpadded = groups > 1 and is_unit(inputs) and is_unit(outputs), [0] * len(padding)
    has_dots = is_depthwise or groups == 1
    dots = DotProduct.of(graph, image, weight, 0, dtype, any(padding)) if has_dots else None
    if is_depthwise:
        if not dots or dots.dot.total != "int32":
            return depthwise(_staged(graph, image, unpadded), weight, padding, dtype)
        codes = dots.staged(image, *_padded_shape(image, padding), _channels_last(len(shape)))
        return dots.finished(depthwise(codes, dots.weight_codes(), unpadded, "int32"), 1)
    if dots:
        return _by_dots(graph, dots, image, weight, padding, source, shape)
    suits = groups == 1 and {*strides, *dilation} == {1} and winograd.suits(weight, shape)
    if scales := suits and graph.once(
        (weight, "scales"), lambda: winograd.scales_of(graph, weight)
    ):
        image, before = _staged(graph, image, unpadded), padding[: len(window)]
        direct = _direct(image, weight, padding, source, shape, dtype)
        return graph.add(winograd.with_transforms(graph, direct, image, weight, scales, before))
    staged = graph.once(
        (image, *padding),
        lambda: _staged(graph, image, padding, typical(image.shape[1]) <= _FEW_CHANNELS),
    )
    rows = [shape[0], *shape[2:]]
    tile = choose_tile(graph, weight, dtype, product(rows), outputs)
    # A weight that is packed on every call keeps its own order, which is quickest to read.
    at = len(window) * weight.is_constant
    depth = [*window[:at], inputs, *window[at:]]

    def taps(step: list[Scalar]) -> list[Scalar]:
        return [*step[:at], *step[at + 1 :]]

    def weight_position(group: list[Scalar], step: list[Scalar], column: Scalar) -> list[Scalar]:
        return [group[0] * outputs + column, step[at], *taps(step)]

    packed = graph.once(
        (weight, groups, tile.columns),
        lambda: pack(graph, weight, [groups], depth, outputs, tile, weight_position),
    )

    def left(group: list[Scalar], row: list[Scalar], step: list[Scalar]) -> list[Scalar]:
        return [row[0], group[0] * inputs + step[at], *source(row[1:], taps(step))]

    node = Contraction(
        "conv", shape, dtype, [groups], rows, outputs, depth, tile, staged, packed, left,
        lambda group: group,
        lambda group, row, column: [row[0], group[0] * outputs + column, *row[1:]],
        slides=True, packs=is_packed_by_tasks(graph, packed),
    )  # fmt: skip
    node.order = _channels_last(len(shape))
    return graph.add(node)


def _by_dots(
    graph: Graph, dots: DotProduct, image: Node, weight: Node, padding: list[int], source: Any,
    shape: list[Size],
) -> Node:  # fmt: skip
    (outputs, inputs, *window), order = weight.shape, _channels_last(len(shape))
    rows, channels = [shape[0], *shape[2:]], dots.whole(inputs)
    tile = choose_tile(graph, weight, dots.dot.total, product(rows), outputs, dots.dot)
    narrow = dots.weight(
        weight, [*window, inputs], outputs, tile.columns, lambda k, n: [n, k[-1], *k[:-1]]
    )
    padded, before = _padded_shape(image, padding)
    staged = dots.staged(image, replaced(padded, 1, channels), before, order)
    node = Contraction(
        "conv", shape, dots.dot.total, [], rows, outputs, [*window, channels], tile, staged,
        narrow.words, lambda _, row, step: [row[0], step[-1], *source(row[1:], step)],
        lambda _: [], lambda _, row, column: [row[0], column, *row[1:]], True, narrow, dots.dot,
    )  # fmt: skip
    node.order = order
    return dots.finished(graph.add(node), 1)


def _direct(
    image: Node, weight: Node, padding: list[int], source: Any, shape: list[Size], dtype: str
) -> Reduce:
    """A depthwise or ungrouped convolution as a sum, with vectors along the output's channels."""
    is_depthwise = is_unit(weight.shape[1])
    padded = Frame.of_number(image, *_padded_shape(image, padding))

    def factors(reader: Reader, at: list[Scalar], step: list[Scalar]) -> tuple[Scalar, Scalar]:
        channel, *window = step
        pixel = [at[0], at[1] if is_depthwise else channel, *source(at[2:], window)]
        return padded.element(reader, pixel), reader.read(weight, [at[1], *step])

    name = "depthwise_conv" if is_depthwise else "conv"
    node = sum_of_products(name, shape, dtype, weight.shape[1:], factors)
    node.order, node.slides = _channels_last(len(shape)), True
    node.accesses = [Access(a.operand, needs_memory=True) for a in node.accesses]
    return node
