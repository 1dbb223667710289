"""Concatenation. Where kernels make its parts, they write them into the whole."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from ....ir.scalar import Scalar, Size, replaced
from .builder import Graph
from .nodes import Access, Contraction, Map, Node, Reader, Reduce, is_anchor

MOST_JOINED = 64
_LONGEST_EPILOGUE = 16


@dataclass(frozen=True)
class Join:
    axis: int
    parts: list[Node]
    copies: list[Node]  # For the parts that cannot lie in the whole themselves.
    starts: list[Size]


def concatenation(
    graph: Graph, parts: list[Node], attrs: Any, shape: list[Size], dtype: str
) -> Node:
    axis = int(attrs.axis) % len(shape)
    starts = list(accumulate((part.shape[axis] for part in parts[:-1]), initial=0))

    def element(reader: Reader, at: list[Scalar], low: int = 0, high: int = len(parts)) -> Scalar:
        if high - low == 1:
            return reader.read(parts[low], replaced(at, axis, at[axis] - starts[low]))
        middle = (low + high) // 2
        return reader.choose(
            at[axis] < starts[middle],
            lambda: element(reader, at, low, middle),
            lambda: element(reader, at, middle, high),
        )

    node = Map("concatenate", shape, dtype, element)
    if isinstance(shape[axis], int) and not node.is_constant and len(parts) > 1:
        copies = [graph.once((part, "copy"), partial(graph.copy, part)) for part in parts]
        node.join = Join(axis, parts, copies, starts)
    return graph.add(node)


def _ends_a_kernel(node: Node) -> bool:
    nodes = {node}
    for _ in range(_LONGEST_EPILOGUE):
        if any(map(is_anchor, nodes)):
            return True
        nodes = {a.operand for x in nodes if type(x) is Map for a in x.accesses if a.is_flat}
    return False


def house_parts(nodes: list[Node], exported: set[Node]) -> dict[Node, tuple[Node, int, int]]:
    """For each node that lies in a concatenation: that, the axis, and where along it."""
    homes: dict[Node, tuple[Node, int, int]] = {}
    for node in reversed(nodes):
        if not isinstance(node, Map) or node.join is None or node in homes:
            continue
        join, taken = node.join, node.join.parts
        home, _, first = homes.get(join.parts[0], (node, 0, 0))
        places = [(home, join.axis, first + start) for start in join.starts]
        if node not in exported and list(map(homes.get, join.parts)) == places:
            homes[node] = places[0]  # It is a stretch of a longer one.
        else:
            order = sorted(node.long_axes) if node in exported else node.long_axes

            def is_free(part: Node) -> bool:
                is_own = isinstance(part, Contraction | Reduce) or (
                    type(part) is Map and not (part.is_view or part.join)
                )
                is_alike = part.long_axes == [axis for axis in order if axis in part.long_axes]
                is_single = join.parts.count(part) == 1 and part not in homes
                return (
                    is_own and is_alike and is_single and not (part.is_constant or part in exported)
                )

            taken = [x if is_free(x) else copy for x, copy in zip(join.parts, join.copies)]
            saved = sum(x.shape[join.axis] for x in join.parts if is_free(x) and _ends_a_kernel(x))
            is_spare = len(set(taken)) == len(taken) and not any(
                x in homes or x.is_constant for x in taken
            )
            if 2 * saved < node.shape[join.axis] or not is_spare:
                continue
            homes[node] = node, join.axis, 0
            homes |= {x: (node, join.axis, start) for x, start in zip(taken, join.starts)}
        node.accesses = [Access(x, needs_memory=True) for x in taken]
    return homes
