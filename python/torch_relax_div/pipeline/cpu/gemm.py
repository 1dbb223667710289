"""The register-tiled kernel behind matrix products and convolutions."""

from tvm import DataType, ir, tirx

from ...tir.code import Buffer, load
from ...tir.function import substitute
from ...tir.scalar import Scalar, Size, ceil_div, index, minimum, product, ravel, static, unravel
from .graph import Contraction, Node
from .kernel import Kernel, from_storage
from .llvm_kernel import free_registers, prefetch
from .loops import is_worth_threads
from .nest import Vector, cover, merge_loops, outer_loops, split_loops

_CACHE_LINE = 64


def _tiles_in_a_block(kernel: Kernel, node: Contraction, tiles: Size) -> Size:
    """How many tiles of rows pass over all panels together. Their operand should stay in cache."""
    depth = node.depth[-1] if node.name == "conv" else product(node.depth)  # Windows overlap.
    row_bytes = (depth if isinstance(depth, int) else 512) * DataType(node.left.dtype).itemsize
    # Each block streams the whole right operand again, so a block must not be too small either.
    most = max(
        kernel.machine.cache_bytes // 3 // (row_bytes * node.tile.rows), 200 // node.tile.rows
    )
    return (
        ceil_div(tiles, ceil_div(tiles, most)) if isinstance(tiles, int) else minimum(tiles, most)
    )


def _is_streamed(node: Contraction) -> bool:
    """Whether the right operand comes from main memory, and is used long enough to hide that."""
    height = product(node.rows)
    is_shared = isinstance(node.packed.numel, int) and product(node.packed.shape[:-3]) == 1
    is_shared |= node.packed.is_constant
    return is_shared and not (isinstance(height, int) and height <= node.tile.rows)


def _multiply(
    kernel: Kernel,
    node: Contraction,
    batch: list[Scalar],
    rows: list[list[Scalar]],
    panel: Scalar,
    turn: Scalar,
) -> Buffer:
    """Accumulates one tile. `turn` counts the tiles that have used this panel before."""
    code, tile = kernel.code, node.tile
    outer, row = ([kernel.axis(n) for n in sizes] for sizes in (node.batch, node.rows))
    packed, start = kernel.locate(
        node.packed, [*node.packed_batch(batch), panel, index(0), index(0)]
    )

    def build(step: list[Scalar]) -> list[Scalar]:
        left = kernel.value(lambda: kernel.read(node.left, node.left_position(outer, row, step)))
        return [left.astype(node.dtype), load(packed, [kernel.simplify(ravel(step, node.depth))])]

    groups, built = split_loops(kernel, node.depth, build)
    loops, built = merge_loops(kernel, [loop for group in groups for loop in group], built)

    code.emit(free_registers(kernel.machine))  # The epilogue's constants would crowd out the tile.
    totals = code.scratch([tile.rows * tile.columns], node.dtype)
    slots = [(r, v * tile.lanes) for r in range(tile.rows) for v in range(tile.vectors)]
    for r, column in slots:
        with Vector(code, tile.lanes).lanes() as lane:
            code.store(totals, [r * tile.columns + column + lane], tirx.const(0, node.dtype))
    with code.grid([loop.extent for loop in loops]) as steps:
        left, marker = substitute(built, {loop.variable: step for loop, step in zip(loops, steps)})
        step = marker.indices[0]
        if _is_streamed(node):
            # The first tiles to use a panel each fetch a part of the next.
            line = _CACHE_LINE // DataType(node.packed.dtype).itemsize
            depth, parts = product(node.depth), ceil_div(tile.columns, line)
            ahead = depth * tile.columns + (minimum(turn, parts - 1) * depth + step) * line
            code.emit(prefetch(packed, start + ahead))
        for r, position in enumerate(rows):
            values = {
                v: i for v, i in zip([*outer, *row], [*batch, *position]) if isinstance(v, ir.Var)
            }
            factor = code.bind(substitute(left, values))
            for column in range(0, tile.columns, tile.lanes):
                with Vector(code, tile.lanes).lanes() as lane:
                    right = load(packed, [start + step * tile.columns + column + lane])
                    term = factor * from_storage(right, node.packed.dtype).astype(node.dtype)
                    slot = [r * tile.columns + column + lane]
                    code.store(totals, slot, load(totals, slot) + term)
    # The epilogue indexes the tile in loops. A copy lets the accumulators stay in registers.
    spilled = code.scratch([tile.rows * tile.columns], node.dtype)
    for r, column in slots:
        with Vector(code, tile.lanes).lanes() as lane:
            slot = [r * tile.columns + column + lane]
            code.store(spilled, slot, load(totals, slot))
    return spilled


def write_contraction(kernel: Kernel, root: Node, node: Contraction) -> None:
    """`root` is `node`, or an epilogue of it."""
    code, tile = kernel.code, node.tile
    height, width = product(node.rows), node.columns
    tiles, panels = ceil_div(height, tile.rows), ceil_div(width, tile.columns)
    block = _tiles_in_a_block(kernel, node, tiles)
    blocks = ceil_div(tiles, block if isinstance(block, int) else tirx.max(block, 1))
    is_ragged = not isinstance(height, int) or height % tile.rows != 0
    work = product([*node.batch, height, width, *node.depth]) // 8

    outer, row = ([kernel.axis(n) for n in sizes] for sizes in (node.batch, node.rows))
    column, total = kernel.axis(width), tirx.Var("total", node.dtype)
    storage, offset, value = kernel.result(root, node, node.position(outer, row, column), total)

    with outer_loops(code, [*node.batch, blocks, panels, block], is_worth_threads(work)) as task:
        *batch, block_index, panel, turn = task
        first = (block_index * block + turn) * tile.rows
        with code.when(first < height):
            # Rows past the end repeat the last one, and are not stored.
            numbers = [
                minimum(first + r, height - 1) if is_ragged and r else first + r
                for r in range(tile.rows)
            ]
            totals = _multiply(
                kernel, node, batch, [unravel(n, node.rows) for n in numbers], panel, turn
            )
            valid = static(minimum(tile.columns, width - panel * tile.columns))
            if isinstance(width, int) and width % tile.columns == 0:
                valid = tile.columns
            with code.loop(minimum(tile.rows, height - first) if is_ragged else tile.rows) as r:
                at = dict(zip([*outer, *row], [*batch, *unravel(first + r, node.rows)]))

                def finish(vector: Vector) -> None:
                    with vector.lanes() as lane:
                        values = {**at, column: panel * tile.columns + vector.start + lane}
                        values[total] = load(totals, [r * tile.columns + vector.start + lane])
                        target, result = substitute([offset, value], values)
                        code.store(storage, [target], result)

                cover(code, valid, tile.lanes, finish)
