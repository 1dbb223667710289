"""Recognises a kernel that has been written before, as those of a repeated layer have."""

from dataclasses import fields, is_dataclass
from typing import Any

import tvm_ffi
from tvm import ir

from .graph.nodes import Node, Source
from .graph.plan import Plan
from .kernels.rows import Group


class Description:
    """Groups with an equal `key` compute the same, from and to `nodes` that are laid out alike."""

    def __init__(self, group: Group, plan: Plan):
        self._plan, self._own = plan, {*group.row_axes, *group.flags}
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}
        own = self._of([*group.row_axes.items(), group.flags])
        self.key = own, *map(self._node, self.nodes)  # The list grows as operands are met.

    def _of(self, x: Any) -> Any:
        """What it does not know, such as a closure, equals only itself."""
        if isinstance(x, int | str | None):
            return x
        if isinstance(x, list | tuple):
            return tuple(map(self._of, x))
        if isinstance(x, Node):
            if x not in self._numbers:
                self._numbers[x] = len(self.nodes)
                self.nodes.append(x)
            return self._numbers[x]
        if isinstance(x, ir.Expr | float):
            return tvm_ffi.StructuralKey(x)
        return self._fields(x) if is_dataclass(x) and not isinstance(x, type) else x

    def _fields(self, x: Any) -> Any:
        parts = x.meaning() if hasattr(x, "meaning") else [getattr(x, f.name) for f in fields(x)]
        return type(x), self._of(parts)

    def _node(self, node: Node) -> Any:
        plan = self._plan
        layout = self._of(node.shape), node.dtype, tuple(node.order), node.is_constant
        if isinstance(node, Source):
            return layout, self._of(node.number)
        home = self._of(plan.homes[node][:2]) if node in plan.homes else None
        is_given = node in plan.stored and node not in self._own
        return layout, node in plan.exported, home, None if is_given else self._fields(node)
