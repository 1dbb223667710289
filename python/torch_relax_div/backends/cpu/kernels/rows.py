"""Computes the passes of a softmax or a norm row by row, so that each row is read from cache."""

from collections import defaultdict
from dataclasses import dataclass, field

from tvm import tirx

from ....ir.code import buffer
from ....ir.scalar import Scalar, maximum, product
from ..graph.attention import Attention
from ..graph.convolutions import Depthwise
from ..graph.fourier import Fourier
from ..graph.nodes import Contraction, Map, Node, Reduce, Source, is_anchor
from ..graph.plan import Plan
from ..graph.recurrence import Recurrence
from ..graph.sizes import same_size
from ..graph.winograd import Magnitudes
from ..machine import Machine, is_worth_threads
from .attention import write_attention
from .border import write_border
from .depthwise import write_depthwise
from .fourier import write_fourier
from .gemm import write_contraction
from .kernel import Kernel, storage_dtype
from .loops import analyse_reduction, write_flag, write_map, write_reduction
from .nest import outer_loops
from .recurrence import write_recurrence
from .winograd import write_magnitudes, write_winograd

_LARGEST_ROW = 1 << 15  # Elements.
_LARGEST_STACK_ROW = 1 << 12
_FEWEST_ROWS = 8  # With fewer, the threads would not share the work evenly.


@dataclass
class Group:
    """The stored nodes of one kernel. Only `root` and `flags` outlive it."""

    root: Node
    # For each node, root first, its axes that run with the root's outermost ones.
    row_axes: dict[Node, list[int]] = field(default_factory=dict)
    flags: list[Reduce] = field(default_factory=list)  # Computed along with the root.

    @property
    def depth(self) -> int:
        return min(map(len, self.row_axes.values()))


@dataclass(frozen=True)
class _Read:
    reader: Node
    axes: list[Scalar]  # The reader's.
    position: list[Scalar]


def _shared_axes(group: Group, node: Node, reads: list[_Read]) -> list[int]:
    """The axes of `node` that every read indexes by the group's row, outermost first."""
    shared = []
    for level in range(group.depth):
        candidates = set(node.long_axes)
        for read in reads:
            row = read.axes[group.row_axes[read.reader][level]]
            size = read.reader.shape[group.row_axes[read.reader][level]]
            candidates &= {
                a
                for a, i in enumerate(read.position)
                if i.same_as(row) and same_size(node.shape[a], size)
            }
        if not candidates:
            break
        shared.append(min(candidates))
    return shared


def _join(group: Group, node: Node, reads: list[_Read], kernel: Kernel) -> bool:
    shared = _shared_axes(group, node, reads)
    runs_along_steps = (
        isinstance(node, Reduce) and analyse_reduction(kernel, node, node, {}).is_along_steps
    )
    is_one_to_a_row = type(node) is Map and len(node.long_axes) == len(shared) < len(
        group.root.long_axes
    )
    if (
        not (runs_along_steps or is_one_to_a_row)
        and node.long_axes
        and node.long_axes[-1] in shared
    ):
        shared = shared[: shared.index(node.long_axes[-1])]  # That axis is for the vectors.
    rows = product(node.shape[axis] for axis in shared)
    sizes = [
        product(size for axis, size in enumerate(member.shape) if axis not in axes[: len(shared)])
        for member, axes in [*list(group.row_axes.items())[1:], (node, shared)]
    ]
    work = [
        product([*member.shape, *getattr(member, "extents", [])])
        for member in (node, *group.row_axes)
    ]
    if any(isinstance(size, int) and size > _LARGEST_ROW for size in sizes):
        return False
    if isinstance(rows, int) and rows < _FEWEST_ROWS and any(map(is_worth_threads, work)):
        return False
    group.row_axes[node] = shared
    return True


def group_rows(nodes: list[Node], plan: Plan, machine: Machine) -> dict[Node, Group]:
    """The groups, by their roots."""
    groups: dict[Node, Group] = {}
    membership: dict[Node, Group] = {}
    reads: dict[Node, list[_Read]] = defaultdict(list)
    pinned = {*plan.exported, *plan.homes}  # Read by something that has no rows.
    for node in reversed(nodes):
        if node not in plan.stored or plan.is_whole(node):
            continue
        kernel = Kernel(plan, machine)
        is_whole = is_anchor(node) or node in plan.anchors or getattr(node, "is_flag", False)
        has_rows = isinstance(node, Map) and not is_whole
        owners = {id(membership[read.reader]): membership[read.reader] for read in reads[node]}
        group = next(iter(owners.values()), None)
        can_join = has_rows and node not in pinned and len(owners) == 1
        if (
            can_join
            and group
            and group.root.is_constant == node.is_constant
            and _join(group, node, reads[node], kernel)
        ):
            membership[node] = group
        else:
            membership[node] = groups[node] = Group(node, {node: node.long_axes})
        if has_rows:
            assert isinstance(node, Map)
            axes = [kernel.axis(size) for size in (*node.shape, *getattr(node, "extents", []))]
            kernel.reads.clear()
            kernel.value(lambda: node.element(kernel, axes))
            for operand, position in kernel.reads:
                reads[operand].append(_Read(node, axes, position))
        else:
            pinned |= memory_operands(node, plan)
    return groups


def memory_operands(root: Node, plan: Plan) -> set[Node]:
    seen, pending = {root}, [root]
    while pending:
        for access in pending.pop().accesses:
            if access.operand not in seen:
                seen.add(access.operand)
                pending += [] if access.operand in plan.stored else [access.operand]
    return {node for node in seen - {root} if node in plan.stored or isinstance(node, Source)}


def _write_node(kernel: Kernel, node: Node, fixed: dict[int, Scalar], parallel: bool) -> None:
    anchor = kernel.plan.anchors.get(node, node)
    if isinstance(anchor, Contraction):
        write_contraction(kernel, node, anchor)
    elif isinstance(anchor, Attention):
        write_attention(kernel, anchor)
    elif isinstance(anchor, Fourier):
        write_fourier(kernel, anchor)
    elif isinstance(anchor, Magnitudes):
        write_magnitudes(kernel, anchor)
    elif isinstance(anchor, Recurrence):
        write_recurrence(kernel, anchor)
    elif isinstance(anchor, Reduce) and isinstance(anchor.algorithm, Depthwise):
        write_depthwise(kernel, node, anchor)
    elif isinstance(anchor, Reduce) and anchor.algorithm:
        write_winograd(kernel, node, anchor)
    elif isinstance(anchor, Reduce):
        write_reduction(kernel, node, anchor, fixed, parallel)
    else:
        assert isinstance(node, Map)
        write_map(kernel, node, fixed, parallel)


def write_group(kernel: Kernel, group: Group) -> None:
    root, *members = group.row_axes
    if isinstance(root, Reduce) and root.is_flag and not members:
        write_flag(kernel, root)
        return
    if group.flags:
        assert isinstance(root, Map)
        write_map(kernel, root, {}, True, group.flags)
        return
    if not members:
        _write_node(kernel, root, {}, parallel=True)
        if isinstance(root, Map) and root in kernel.plan.pads:
            write_border(kernel, root, kernel.plan.pads[root])
        return
    extents = [root.shape[axis] for axis in group.row_axes[root][: group.depth]]
    work = sum(product([*node.shape, *getattr(node, "extents", [])]) for node in group.row_axes)
    with outer_loops(kernel.code, extents, kernel.takes_threads(work)) as row:
        # Plain variables keep the offsets linear.
        named = [kernel.axis(extent) for extent in extents]
        for variable, value in zip(named, row):
            kernel.code.emit(tirx.Bind(variable, value))
        for node in reversed(group.row_axes):
            axes = group.row_axes[node][: group.depth]
            if node is not root:
                size = product(n for axis, n in enumerate(node.shape) if axis not in axes)
                if isinstance(size, int) and size <= _LARGEST_STACK_ROW:
                    storage = kernel.code.scratch([size], storage_dtype(node.dtype))
                else:
                    storage = buffer([maximum(size, 1)], storage_dtype(node.dtype), "row")
                    kernel.workspaces.append(storage)
                kernel.local[node] = storage, axes
            _write_node(kernel, node, dict(zip(axes, named)), parallel=False)
