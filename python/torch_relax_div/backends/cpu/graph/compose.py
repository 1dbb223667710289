"""An element of a node as one expression over the tensors that it is made from."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from ....ir.scalar import Scalar, Size, index, scope, share
from .formula import value_dtype
from .nodes import Map, Node
from .sizes import variables

_MOST_ENTERED = 48  # It reads by recursion.


class Composer:
    """A `Reader` that goes through the maps for which `enters` holds. The rest are its leaves."""

    def __init__(self, enters: Callable[[Map], bool]):
        self._enters, self._analyzer = enters, sym.Analyzer()
        self._entered = 0
        self._found: dict[Any, Scalar] = {}
        self.leaves: dict[Scalar, tuple[Node, list[Scalar]]] = {}  # By the variables for them.

    def axis(self, extent: Size) -> Scalar:
        variable = tirx.Var("axis", "int64")
        self._analyzer.bind(variable, ir.Range.from_min_extent(index(0), index(extent)))
        return variable

    def compose(self, node: Node, position: Sequence[Scalar]) -> Scalar:
        return scope(lambda: self.read(node, position))

    def read(self, node: Node, position: Sequence[Scalar]) -> Scalar:
        at = [self._analyzer.simplify(index(i)) for i in position]
        key = node, tvm_ffi.StructuralKey(at)
        if key not in self._found:
            if type(node) is Map and self._enters(node) and self._entered < _MOST_ENTERED:
                self._entered += 1
                self._found[key] = share(node.element(self, at))
            else:
                self._found[key] = leaf = tirx.Var("leaf", value_dtype(node.dtype))
                self.leaves[leaf] = node, at
        return self._found[key]

    def choose(
        self, condition: Scalar, chosen: Callable[[], Scalar], otherwise: Callable[[], Scalar]
    ) -> Scalar:
        return tirx.Select(condition, chosen(), otherwise())

    def leaves_along(self, axis: Scalar) -> list[Scalar]:
        return [leaf for leaf, (_, at) in self.leaves.items() if axis in variables(at)]
