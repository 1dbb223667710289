"""Padding. Where a kernel makes what is padded, it writes straight into the larger tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ....ir.scalar import Scalar, Size, literal
from ....ir.windows import is_inside
from .builder import Graph
from .formula import value_dtype
from .nodes import Map, Node, Reader
from .sizes import same_size


@dataclass(frozen=True)
class Frame:
    inner: Node
    shape: list[Size]
    before: list[int]
    fill: Callable[[Reader], Scalar]

    @staticmethod
    def of_number(inner: Node, shape: list[Size], before: list[int], value: float = 0) -> "Frame":
        return Frame(inner, shape, before, lambda _: literal(value, value_dtype(inner.dtype)))

    @property
    def axes(self) -> list[int]:
        """Those that are padded."""
        return [a for a, n in enumerate(self.shape) if not same_size(n, self.inner.shape[a])]

    def holds(self, at: list[Scalar]) -> Scalar:
        places = [at[axis] - self.before[axis] for axis in self.axes]
        return is_inside(places, [self.inner.shape[axis] for axis in self.axes])

    def inside(self, reader: Reader, at: list[Scalar]) -> Scalar:
        return reader.read(self.inner, [i - n if n else i for i, n in zip(at, self.before)])

    def element(self, reader: Reader, at: list[Scalar]) -> Scalar:
        if not self.axes:
            return self.inside(reader, at)
        return reader.choose(
            self.holds(at), lambda: self.inside(reader, at), lambda: self.fill(reader)
        )

    def node(self) -> Map:
        return Map("pad", self.shape, self.inner.dtype, self.element, frame=self)

    def stored(self, order: list[int]) -> Map:
        node = self.node()
        node.order, node.is_view = order, False
        return node


def is_plain_padding(call: Any) -> bool:
    only_grows = min(map(int, call.attrs.pad_width), default=0) >= 0
    return only_grows and call.attrs.pad_mode == "constant" and str(call.ty.dtype) == "float32"


def pad(graph: Graph, x: Node, attrs: Any, shape: list[Size], _dtype: str) -> Node:
    before = list(map(int, attrs.pad_width))[::2]
    return graph.add(Frame.of_number(x, shape, before, float(attrs.pad_value)).node())
