"""Max pooling of floats as one node, where the portable form takes three."""

import math
from typing import Any

from tvm import tirx

from ....ir.scalar import Scalar, Size, clamp, is_nan, literal, select
from ....ir.windows import tap
from .builder import Graph
from .nodes import Access, Node, Reader, Reduce


def is_plain_pooling(call: Any) -> bool:
    attrs = call.attrs
    has_torch_layout = attrs.layout == attrs.out_layout == "NC" + "DHW"[-len(attrs.strides) :]
    # Each window then holds a pixel, which may stand in for the padding.
    is_dense = set(map(int, attrs.dilation)) == {1} and max(attrs.padding) < min(attrs.pool_size)
    return has_torch_layout and is_dense and str(call.ty.dtype) in ("float32", "float64")


def _larger(best: Scalar, value: Scalar) -> Scalar:
    return select(is_nan(value), value, tirx.Max(value, best))


def max_pool(graph: Graph, image: Node, attrs: Any, shape: list[Size], dtype: str) -> Node:
    window = list(map(int, attrs.pool_size))

    def element(reader: Reader, at: list[Scalar]) -> Scalar:
        pixel = map(
            tap, at[2 : len(shape)], at[len(shape) :], attrs.strides, attrs.dilation, attrs.padding
        )
        return reader.read(
            image, [*at[:2], *(clamp(i, 0, n - 1) for i, n in zip(pixel, image.shape[2:]))]
        )

    node = Reduce(
        "max_pool", shape, dtype, element, False, window, _larger, literal(-math.inf, dtype)
    )
    node.accesses = [Access(image, needs_memory=True)]
    return graph.add(node)
