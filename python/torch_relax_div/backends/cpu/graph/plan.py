"""Decides which nodes are stored in memory. The others are computed where they are read."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .joins import house_parts
from .nodes import Map, Node, Source, is_anchor
from .sizes import is_unit, same_shape, same_size, typical

_LIGHT_COST = 6  # So cheap that computing it again beats storing it.
_LARGEST_KERNEL_COST = 600  # Longer expressions take TVM too long to simplify.
_DEEPEST = 64  # A kernel is written by recursion, through the nodes that are inlined into it.
_FEWEST_TURNED = 16  # Channels.
_ALWAYS_FOLDED = 1 << 16  # A constant of up to this many elements is computed at build time.


@dataclass(frozen=True)
class _Use:
    """One evaluation of a node, on behalf of the stored node `root`."""

    root: Node
    path: Any = None  # None if every read on the way was flat; else what tells the ways apart.
    repeats: bool = False
    pad: Map | None = None  # One padding on the way counts as flat.

    def then(self, node: Node, number: int) -> "_Use":
        """The use that this one makes of an operand of `node`."""
        access = node.accesses[number]
        if access.is_flat:
            return self
        repeats = self.repeats or access.repeats
        is_pad = isinstance(node, Map) and node.frame and node.frame.inner is access.operand
        if isinstance(node, Map) and is_pad and self.path is None and self.pad is None:
            return _Use(self.root, None, repeats, node)
        return _Use(self.root, (self.path, self.pad, node, number), repeats)


class Plan:
    def __init__(self, nodes: list[Node], exported: Iterable[Node]):
        """`exported` nodes are read from outside the graph, in row-major order."""
        self.exported = set(exported)
        self.stored: set[Node] = set()
        self.anchors: dict[Node, Node] = {}  # From an epilogue to the node that it finishes.
        self.pads: dict[Node, Map] = {}  # From an epilogue to the padding within it.
        for node in nodes:
            # An exported node is computed on each call, so that the caller may write to it.
            operands = (access.operand for access in node.accesses)
            node.is_constant &= node not in self.exported and all(x.is_constant for x in operands)
        self._flat_readers: dict[Node, set[Node]] = {}  # Of the maps whose order is free.
        self.homes = house_parts(nodes, self.exported)
        self._light = self._light_nodes(nodes)
        self._place(nodes)
        for node in self.exported:
            node.order = sorted(node.order)
        for epilogue, anchor in self.anchors.items():
            if epilogue in self.pads:
                epilogue.order = anchor.order
            elif epilogue not in self.exported and _same_long_shape(epilogue, anchor):
                _copy_order(anchor, epilogue)
        for node, readers in self._flat_readers.items():
            # An epilogue runs in its anchor's order, and would gather an operand in another.
            anchors = [self.anchors[root] for root in readers if root in self.anchors]
            agree = len({tuple(anchor.long_axes) for anchor in anchors}) == 1
            if (
                agree
                and node not in self.anchors
                and all(_same_long_shape(node, x) for x in anchors)
            ):
                _copy_order(anchors[0], node)

    def is_whole(self, node: Node) -> bool:
        """Whether it is a concatenation that needs no kernel."""
        return node in self.homes and isinstance(node, Map) and node.join is not None

    @staticmethod
    def _light_nodes(nodes: list[Node]) -> set[Node]:
        costs: dict[Node, int] = {}
        for node in nodes:
            if isinstance(node, Source):
                costs[node] = 0
            elif type(node) is Map and all(a.operand in costs for a in node.accesses):
                cost = node.cost + sum(costs[a.operand] for a in node.accesses)
                if cost <= _LIGHT_COST:
                    costs[node] = cost
        return set(costs)

    def _place(self, nodes: list[Node]) -> None:
        uses: dict[Node, set[_Use]] = defaultdict(set)
        in_memory = {*self.exported, *self.homes}
        kernel_costs: dict[Node, int] = defaultdict(int)
        depths: dict[Node, int] = defaultdict(int)
        for node in reversed(nodes):
            own = uses[node]
            if isinstance(node, Source) or not (own or node in in_memory):
                continue
            is_view = isinstance(node, Map) and node.is_view
            is_too_deep = depths[node] > _DEEPEST
            if is_view and node not in self.exported and not is_too_deep:
                if node in in_memory:  # What the view shows has to be in memory, not the view.
                    in_memory.add(node.accesses[0].operand)
            elif node in in_memory or is_too_deep or not self._can_ride(node, own, kernel_costs):
                self.stored.add(node)
                if type(node) is Map and node not in in_memory:
                    self._flat_readers[node] = {use.root for use in own if use.path is None}
                own, depths[node] = {_Use(node)}, 0
            elif is_anchor(node):
                (use,) = own
                self.anchors[use.root] = node
                self.pads |= {use.root: use.pad} if use.pad else {}
            depth = depths[node] + 1 + getattr(node, "cost", 0) // 16
            for number, access in enumerate(node.accesses):
                depths[access.operand] = max(depths[access.operand], depth)
                if access.needs_memory:
                    in_memory.add(access.operand)
                    continue
                for use in own:
                    uses[access.operand].add(use.then(node, number))
                    kernel_costs[use.root] += getattr(node, "cost", 0)

    def _can_ride(self, node: Node, uses: set[_Use], kernel_costs: dict[Node, int]) -> bool:
        """Whether a node can be computed inside the kernels that use it."""
        use, *others = uses
        if (
            node.is_constant
            and not all(u.root.is_constant for u in uses)
            and _is_worth_folding(node)
        ):
            return False
        if is_anchor(node):
            is_free = type(use.root) is Map and use.root not in self.anchors
            return is_free and not others and use.path is None and self._stores_well(node, use)
        if type(node) is not Map:
            return False
        if node in self._light:
            return True
        return not others and not use.repeats and kernel_costs[use.root] < _LARGEST_KERNEL_COST

    def _stores_well(self, anchor: Node, use: _Use) -> bool:
        """Whether its vectors would be stored whole. A map turns them quicker than a scatter."""
        if use.pad is None:
            axes = anchor.long_axes
            is_turned = use.root in self.exported and axes[-1:] != sorted(axes)[-1:]
            return not (is_turned and typical(anchor.shape[axes[-1]]) >= _FEWEST_TURNED)
        root, frame = use.root, use.pad.frame
        is_alike = same_shape(anchor.shape, frame.inner.shape) and same_shape(
            root.shape, frame.shape
        )
        if not is_alike or root in self.exported or root in self.homes:
            return False
        axes = [axis for axis in anchor.order if not is_unit(root.shape[axis])]
        return len(axes) > 1 and axes[-1] not in frame.axes


def _is_worth_folding(node: Node) -> bool:
    """Not if it only spreads a few numbers over a large tensor."""
    largest_operand = max((access.operand.numel for access in node.accesses), default=0)
    return not isinstance(node, Map) or node.numel <= max(_ALWAYS_FOLDED, largest_operand)


def _long_shape(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if not is_unit(size)]


def _same_long_shape(a: Node, b: Node) -> bool:
    first, second = _long_shape(a), _long_shape(b)
    return len(first) == len(second) and all(
        same_size(a.shape[i], b.shape[j]) for i, j in zip(first, second)
    )


def _copy_order(source: Node, target: Node) -> None:
    matching = dict(zip(_long_shape(source), _long_shape(target)))
    long = [matching[axis] for axis in source.long_axes]
    target.order = [axis for axis in range(len(target.shape)) if axis not in long] + long
