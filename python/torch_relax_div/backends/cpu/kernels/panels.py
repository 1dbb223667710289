"""Reads a panel of a constant weight from end to end, whatever its format."""

from collections.abc import Callable
from functools import reduce

from tvm import DataType, tirx

from ....ir.code import Buffer, buffer, load
from ....ir.scalar import Scalar, index, literal
from ..graph.nodes import Contraction, Node
from ..graph.weights import FORMATS, UNROLLED, NarrowWeight
from ..llvm.statements import prefetch
from .kernel import Kernel, from_storage
from .nest import Vector, summed_in_blocks

_CACHE_LINE = 64
_AHEAD = 2048  # Bytes.
_ACCUMULATORS = 8  # Vectors, which hide the latency of two multiply-adds a cycle.
_LARGEST_STACK_PANEL = 1 << 16  # Elements.

Visit = Callable[[Scalar, int, Scalar, Scalar], None]


def _weight(node: Contraction) -> NarrowWeight:
    as_it_is = FORMATS["8 or 16 bits"], node.packed, [], node.depth[0], lambda code, _: code
    return node.narrow or NarrowWeight(*as_it_is)


def _visit_steps(
    kernel: Kernel, node: Contraction, panel: Scalar, group: Scalar, turn: Scalar, visit: Visit
) -> None:
    """Calls `visit(step, its place among these, column, weight)` for `UNROLLED` steps."""
    code, tile, weight = kernel.code, node.tile, _weight(node)
    first = group * weight.group + turn * UNROLLED

    def read(source: Node, line: Scalar, column: Scalar) -> Scalar:
        start = (panel * source.shape[1] + line) * tile.columns
        return from_storage(load(kernel.memory(source), [start + column]), source.dtype)

    steps, size = weight.format.steps, DataType(weight.words.dtype).itemsize
    line = group * (weight.group // steps) + turn * (UNROLLED // steps)
    ahead = (panel * weight.words.shape[1] + line) * tile.columns + _AHEAD // size
    for offset in range(0, UNROLLED // steps * tile.columns, _CACHE_LINE // size):
        code.emit(prefetch(kernel.memory(weight.words), ahead + offset))
    for n in range(UNROLLED):
        for start in range(0, tile.columns, tile.lanes):
            with Vector(code, tile.lanes).lanes() as lane:
                word = read(weight.words, line + n // steps, start + lane)
                given = [read(x, group, start + lane) for x in weight.parameters]
                value = weight.value(weight.format.decode(word, n % steps), given)
                visit(first + n, n, start + lane, code.bind(value.astype(node.dtype)))


def _extents(node: Contraction) -> list[int]:
    group = _weight(node).group
    return [node.depth[0] // group, group // UNROLLED]


def expand_panel(kernel: Kernel, node: Contraction, panel: Scalar) -> Buffer:
    """In the dtype of the product."""
    code, columns = kernel.code, node.tile.columns
    if (size := node.depth[0] * columns) <= _LARGEST_STACK_PANEL:
        expanded = code.scratch([size], node.dtype)
    else:
        kernel.workspaces.append(expanded := buffer([size], node.dtype, "panel"))

    def store(step: Scalar, _: int, column: Scalar, value: Scalar) -> None:
        code.store(expanded, [step * columns + column], value)

    with code.grid(_extents(node)) as (group, turn):
        _visit_steps(kernel, node, panel, group, turn, store)
    return expanded


def stream_panel(
    kernel: Kernel, node: Contraction, panel: Scalar, left: Callable[[Scalar], Scalar]
) -> Buffer:
    """The product of one row and the panel."""
    code, tile = kernel.code, node.tile
    copies = max(_ACCUMULATORS // tile.vectors // (2 if node.narrow else 1), 1)
    totals = code.scratch([copies * tile.columns], node.dtype)

    def add(step: Scalar, n: int, column: Scalar, value: Scalar) -> None:
        place = [n % copies * tile.columns + column]
        code.store(totals, place, load(totals, place) + left(step) * value)

    terms = -(-UNROLLED // copies)  # That a turn adds to one sum.
    with summed_in_blocks(code, totals, tile.lanes, [*_extents(node), terms]) as (block, locate):
        for slot in range(0, copies * tile.columns, tile.lanes):
            with Vector(code, tile.lanes).lanes() as lane:
                code.store(totals, [slot + lane], literal(0, node.dtype))
        with code.grid(block[:-1]) as steps:
            _visit_steps(kernel, node, panel, *locate([*steps, index(0)])[:2], add)
    result = code.scratch([tile.columns], node.dtype)
    for slot in range(0, tile.columns, tile.lanes):
        with Vector(code, tile.lanes).lanes() as lane:
            parts = (load(totals, [n * tile.columns + slot + lane]) for n in range(copies))
            code.store(result, [slot + lane], reduce(tirx.Add, parts))
    return result
