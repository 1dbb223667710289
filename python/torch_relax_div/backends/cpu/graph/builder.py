"""The graph of one dataflow block, as it is being built. Equal computations become one node."""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir

from ....ir.scalar import Size, product
from ....ir.values import shape_of
from ..machine import Machine
from .nodes import Map, Node, Source
from .sizes import reshaped

_LARGEST_SHARED_CONSTANT = 16  # Equal constants up to this many elements become one node.


class Graph:
    def __init__(self, machine: Machine, widths: dict[Any, int]):
        """The `widths` of packed weights are shared by a module's blocks."""
        self.machine, self.widths = machine, widths
        self.nodes: list[Node] = []  # Operands come before their readers.
        self.values: dict[Any, Node] = {}
        self.watched: dict[Any, Any] = {}  # Tensors, with the flag that is 0 if they are tame.
        self.dequantized: dict[Node, tuple[Node, Node, Node, int]] = {}  # As the tag has them.
        self._made: dict[Any, Any] = {}

    def add(self, node: Node) -> Any:
        self.nodes.append(node)
        return node

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def node(self, expression: Any) -> Node:
        if expression in self.values:
            return self.values[expression]
        shape, dtype, key = shape_of(expression), str(expression.ty.dtype), expression
        if isinstance(expression, ir.GenericConst):
            is_small = product(shape) <= _LARGEST_SHARED_CONSTANT
            key = tvm_ffi.StructuralKey(expression) if is_small else expression.value
        return self.once(key, lambda: self.add(Source("input", shape, dtype, expression)))

    def copy(self, source: Node, order: list[int] | None = None) -> Map:
        """Unlike a view, it can be stored, with its axes in that order."""
        node = Map("copy", source.shape, source.dtype, lambda reader, at: reader.read(source, at))
        node.order, node.is_view = order or node.order, False
        return self.add(node)

    def reshape(self, source: Node, shape: list[Size]) -> Node:
        while isinstance(source, Map) and source.is_reshape:
            source = source.accesses[0].operand

        def element(reader: Any, position: list[Any]) -> Any:
            return reader.read(source, reshaped(position, shape, source.shape))

        return self.add(Map("reshape", shape, source.dtype, element, is_reshape=True))
