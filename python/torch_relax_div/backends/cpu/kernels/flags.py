"""Computes an error flag in the pass that reads the same data anyway, as a division does."""

from ..graph.nodes import Map, Node, Reduce
from ..graph.plan import Plan
from ..graph.sizes import is_unit, same_shape
from .rows import Group, memory_operands

_REACH = 64  # How many nodes on a host is looked for.


def _same_domain(flag: Reduce, host: Node) -> bool:
    a, b = ([size for size in shape if not is_unit(size)] for shape in (flag.extents, host.shape))
    return same_shape(a, b)


def attach_flags(
    nodes: list[Node], plan: Plan, groups: dict[Node, Group], first_uses: dict[Node, int]
) -> None:
    """Moves each flag into a later elementwise kernel that ends before the flag is needed.

    `first_uses` gives the position in `nodes` at which something outside the graph reads a node.
    """
    needed_at = dict(first_uses)
    for position, node in enumerate(nodes):
        for access in node.accesses:
            needed_at[access.operand] = min(position, needed_at.get(access.operand, position))

    def is_alone(node: Node) -> bool:
        return node in groups and len(groups[node].row_axes) == 1 and not node.is_constant

    for position, flag in enumerate(nodes):
        if isinstance(flag, Reduce) and flag.is_flag and is_alone(flag):
            for host in nodes[
                position + 1 : min(needed_at.get(flag, len(nodes)), position + _REACH)
            ]:
                is_elementwise = type(host) is Map and is_alone(host) and host not in plan.anchors
                is_elementwise &= host not in plan.homes
                if (
                    is_elementwise
                    and _same_domain(flag, host)
                    and memory_operands(flag, plan) <= memory_operands(host, plan)
                ):
                    groups[host].flags.append(flag)
                    del groups[flag]
                    break
