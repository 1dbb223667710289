"""The register-tiled kernel behind matrix products and convolutions."""

from contextlib import nullcontext
from dataclasses import dataclass

from tvm import DataType, ir, tirx

from ....ir.code import Buffer, buffer, load
from ....ir.function import collect, substitute
from ....ir.intrinsics import IS_NAN
from ....ir.scalar import (
    Scalar,
    Size,
    ceil_div,
    index,
    literal,
    minimum,
    product,
    ravel,
    static,
    unravel,
)
from ..graph.nodes import Contraction, Node
from ..graph.sizes import is_unit
from ..graph.weights import UNROLLED
from ..microkernels import Dot, packed_word
from .kernel import Kernel, from_storage
from .nest import Loop, Vector, cover, merge_loops, outer_loops, split_loops
from .panels import expand_panel, pack_panel, stream_panels
from .tile import Operands, copy_tile, fetch_next_panel, multiply_tile

_FEWEST_TURNS = 6  # Of one row's streams, for the threads to share.
_MOST_STREAMED = 8  # Vectors at a time.
_SHARES = 256  # Of the panels. The threads' equal parts of them are then nearly equal in work.
_LONGEST_SHORT_PRODUCT = 256


def _has_small_panels(kernel: Kernel, node: Contraction) -> bool:
    size = product(node.packed.shape[-3:]) * DataType(node.packed.dtype).itemsize
    return not node.expands and isinstance(size, int) and size <= kernel.machine.cache_bytes // 8


def _tiles_in_a_block(kernel: Kernel, node: Contraction, tiles: Size) -> Size:
    """How many tiles of rows pass over all panels together. Their operand should stay in cache."""
    if _has_small_panels(kernel, node):
        return 1  # The panels stay in cache instead, and the result is written in order.
    depth = node.depth[-1] if node.slides else product(node.depth)
    row_bytes = (depth if isinstance(depth, int) else 512) * DataType(node.left.dtype).itemsize
    # Each block streams the whole right operand again, so a block must not be too small either.
    most = max(
        kernel.machine.cache_bytes // 3 // (row_bytes * node.tile.rows), 200 // node.tile.rows
    )
    return (
        ceil_div(tiles, ceil_div(tiles, most)) if isinstance(tiles, int) else minimum(tiles, most)
    )


def _is_streamed(kernel: Kernel, node: Contraction) -> bool:
    """Whether the right operand comes from main memory, and is used long enough to hide that."""
    height = product(node.rows)
    is_shared = isinstance(node.packed.numel, int) and product(node.packed.shape[:-3]) == 1
    is_shared |= node.packed.is_constant
    is_used_once = isinstance(height, int) and height <= node.tile.rows
    return is_shared and not is_used_once and not _has_small_panels(kernel, node)


@dataclass(frozen=True)
class _Terms:
    """A kernel's expressions, in the variables of its loops."""

    batch: list[Scalar]
    rows: list[Loop]
    steps: list[Loop]
    column: Scalar
    total: Scalar  # Stands for the finished sum in `result`.
    left: Scalar
    step: Scalar  # The position in a panel.
    target: Scalar
    result: Scalar

    def at(self, batch: list[Scalar], row: Scalar) -> dict[Scalar, Scalar]:
        position = unravel(row, [loop.extent for loop in self.rows])
        pairs = zip([*self.batch, *(loop.variable for loop in self.rows)], [*batch, *position])
        return {variable: i for variable, i in pairs if isinstance(variable, ir.Var)}


def _terms(kernel: Kernel, root: Node, node: Contraction, dot: Dot | None) -> _Terms:
    """With a `dot`, the steps and the left operand are its words."""
    batch, row = ([kernel.axis(n) for n in sizes] for sizes in (node.batch, node.rows))
    column, total = kernel.axis(node.columns), tirx.Var("total", node.dtype)

    depth = [*node.depth[:-1], node.depth[-1] // dot.steps] if dot else node.depth

    in_order = buffer([product(depth)], node.dtype)  # Its offset keeps loops in the panels' order.

    def left_at(step: list[Scalar]) -> Scalar:
        return kernel.value(lambda: kernel.read(node.left, node.left_position(batch, row, step)))

    def build(step: list[Scalar]) -> list[Scalar]:
        if dot:  # LLVM reads the word at once.
            parts = [left_at([*step[:-1], step[-1] * dot.steps + n]) for n in range(dot.steps)]
        left = packed_word(parts, dot.left) if dot else left_at(step).astype(node.dtype)
        return [left, load(in_order, [kernel.simplify(ravel(step, depth))])]

    groups, built = split_loops(kernel, depth, build)
    steps, built = merge_loops(kernel, [loop for group in groups for loop in group], built)
    storage, offset, result = kernel.result(root, node, node.position(batch, row, column), total)
    rows = [Loop(i, n) for i, n in zip(row, node.rows) if isinstance(i, ir.Var)]
    rows, built = merge_loops(kernel, rows, [*built, load(storage, [offset]), result])
    left, in_panel, target, result = built
    return _Terms(batch, rows, steps, column, total, left, in_panel.indices[0], target, result)


def _multiply(
    kernel: Kernel,
    node: Contraction,
    terms: _Terms,
    batch: list[Scalar],
    rows: list[Scalar],
    panel: Scalar,
    turn: Scalar,
    expanded: Buffer | None,
    source: tuple[Buffer, Scalar] | None,
) -> Buffer:
    """Accumulates one tile. `turn` counts the tiles that have used this panel before.

    `source` is where an `expanded` panel came from, if the next lies right after it.
    """
    code, tile = kernel.code, node.tile
    if expanded is None:
        at = [*node.packed_batch(batch), panel, index(0), index(0)]
        (packed, start), dtype = kernel.locate(node.packed, at), node.packed.dtype
        source = (packed, start) if _is_streamed(kernel, node) else None
    else:
        packed, start = expanded, index(0)
        dtype = node.packed.dtype if node.packs else node.dtype

    def right(place: Scalar) -> Scalar:
        stored = load(packed, [start + place])
        return stored if node.dot else from_storage(stored, dtype).astype(node.dtype)

    def operands(steps: list[Scalar]) -> Operands:
        known = {loop.variable: step for loop, step in zip(terms.steps, steps)}
        left, step = substitute([terms.left, terms.step], known)
        if source:
            fetch_next_panel(code, *source, node.packed.shape[-2:], step, turn)
        lefts = [substitute(left, terms.at(batch, row)) for row in rows]
        return lefts, lambda column: right(step * tile.columns + column)

    extents = [loop.extent for loop in terms.steps]
    totals = multiply_tile(kernel, tile, node.dtype, extents, operands, node.dot)
    spilled = code.scratch([tile.rows * tile.columns], node.dtype)  # The epilogue may have loops.
    copy_tile(code, tile, totals, spilled, 0, tile.columns)
    return spilled


def _unrolls_epilogue(node: Contraction, terms: _Terms) -> bool:
    """A short product spends much of its time on the epilogue, unless that stays in registers."""
    depth = product(node.depth)
    is_cheap = all(call.op.same_as(IS_NAN) for call in collect(terms.result, ir.Call))
    return is_cheap and isinstance(depth, int) and depth <= _LONGEST_SHORT_PRODUCT


def _finish_row(
    kernel: Kernel, node: Contraction, terms: _Terms, at: dict[Scalar, Scalar], panel: Scalar,
    totals: Buffer, line: Scalar, how: int,
) -> None:  # fmt: skip
    """Stores the epilogue of one row of a panel, whose sums are a line of `totals`."""
    code, tile, width = kernel.code, node.tile, node.columns

    def finish(vector: Vector) -> None:
        with vector.lanes() as lane:
            column = vector.start + lane
            total = load(totals, [line * tile.columns + column])
            values = {**at, terms.column: panel * tile.columns + column, terms.total: total}
            target, result = substitute([terms.target, terms.result], values)
            code.store(target.source, list(target.indices), result)

    valid = static(minimum(tile.columns, width - panel * tile.columns))
    cover(code, tile.columns if _is_even(node) else valid, tile.lanes, finish, how)


def _is_even(node: Contraction) -> bool:
    return isinstance(node.columns, int) and node.columns % node.tile.columns == 0


def _write_tiles(kernel: Kernel, node: Contraction, terms: _Terms) -> None:
    code, tile, height = kernel.code, node.tile, product(node.rows)
    tiles, panels = ceil_div(height, tile.rows), ceil_div(node.columns, tile.columns)
    block = _tiles_in_a_block(kernel, node, tiles)
    blocks = ceil_div(tiles, block if isinstance(block, int) else tirx.max(block, 1))
    is_ragged = not isinstance(height, int) or height % tile.rows != 0
    work = product([*node.batch, height, node.columns, *node.depth]) // 8
    how = tirx.ForKind.UNROLLED if _unrolls_epilogue(node, terms) else tirx.ForKind.SERIAL
    # A narrow panel is expanded once for a block of tiles, so those make one task.
    shared, own = (1, block) if node.expands else (block, 1)

    extents = [*node.batch, blocks, panels, shared]
    with outer_loops(code, extents, kernel.takes_threads(work)) as task:
        *batch, block_index, panel, task_turn = task
        expanded, source = None, None
        if node.packs:
            expanded, source = pack_panel(kernel, node, [*node.packed_batch(batch), panel])
        elif node.expands:
            expanded = expand_panel(kernel, node, panel)
        with code.loop(own) as own_turn:
            turn = task_turn + own_turn
            first = (block_index * block + turn) * tile.rows
            with code.when(first < height):
                # Rows past the end repeat the last one, and are not stored.
                rows = [
                    minimum(first + r, height - 1) if is_ragged and r else first + r
                    for r in range(tile.rows)
                ]
                totals = _multiply(kernel, node, terms, batch, rows, panel, turn, expanded, source)
                is_fixed = _is_even(node) or is_unit(panels)
                with (
                    code.loop(tile.rows, how if is_fixed else tirx.ForKind.SERIAL) as r,
                    code.when(first + r < height) if is_ragged else nullcontext(),
                ):
                    at = terms.at(batch, first + r)
                    _finish_row(kernel, node, terms, at, panel, totals, r, how)


def _write_row(kernel: Kernel, node: Contraction, terms: _Terms) -> None:
    """With one row, as for a new token, the work is to stream the weight."""
    code, panels = kernel.code, ceil_div(node.columns, node.tile.columns)
    at = terms.at([], index(0))

    def left(step: Scalar) -> Scalar:
        position = unravel(step, [loop.extent for loop in terms.steps])
        return substitute(terms.left, at | {x.variable: i for x, i in zip(terms.steps, position)})

    # A core reads several distant places of memory faster than one.
    streams = max(min(panels // _FEWEST_TURNS, _MOST_STREAMED // node.tile.vectors), 1)
    turns = ceil_div(panels, streams)
    is_shared = kernel.takes_threads(node.columns * product(node.depth) // 2)
    shares = _SHARES if is_shared else 1
    with outer_loops(code, [shares], is_shared) as (share,):
        first = code.bind(index(share * turns // shares))
        with code.loop((share + 1) * turns // shares - first) as turn:

            def panel(stream: Size) -> Scalar:
                return minimum(stream * turns + first + turn, panels - 1)

            totals = stream_panels(kernel, node, list(map(panel, range(streams))), left)
            with code.loop(streams) as stream, code.when(stream * turns + first + turn < panels):
                _finish_row(
                    kernel, node, terms, at, panel(stream), totals, stream, tirx.ForKind.SERIAL
                )


def write_contraction(kernel: Kernel, root: Node, node: Contraction) -> None:
    """`root` is `node`, or an epilogue of it."""
    depth = product(node.depth)
    is_weight = node.packed.is_constant and len(node.packed.shape) == 3 and not node.batch
    is_row = index(product(node.rows)).equal(1)
    if not (is_weight and len(node.depth) == 1 and depth % UNROLLED == 0):
        is_row = literal(False, "bool")
    for condition, write, dot in (
        (is_row, _write_row, None),
        (tirx.Not(is_row), _write_tiles, node.dot),
    ):
        with kernel.case(condition) as is_possible:
            if is_possible:
                write(kernel, node, _terms(kernel, root, node, dot))
