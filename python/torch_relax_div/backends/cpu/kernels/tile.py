"""The block of a product that is added up in registers."""

from collections.abc import Callable, Sequence

from tvm import DataType, tirx

from ....ir.code import Buffer, Code, load
from ....ir.scalar import Scalar, Size, ceil_div, minimum
from ..graph.nodes import Tile
from ..llvm.statements import free_registers, prefetch
from ..microkernels import Dot
from .kernel import Writer
from .nest import Vector, summed_in_blocks, window_loops

_CACHE_LINE = 64

# For a step: the left operand's element in each row, and the right one's by its column.
Operands = tuple[Sequence[Scalar], Callable[[Scalar], Scalar]]


def fetch_next_panel(
    code: Code, panels: Buffer, start: Scalar, shape: Sequence[Size], step: Scalar, turn: Scalar
) -> None:
    """The first tiles to use the panel at `start`, of that shape, each fetch a part of the next."""
    (depth, columns), line = shape, _CACHE_LINE // DataType(str(panels.ty.dtype)).itemsize
    part = minimum(turn, ceil_div(columns, line) - 1)
    code.emit(prefetch(panels, start + depth * columns + (part * depth + step) * line))


def multiply_tile(
    writer: Writer,
    tile: Tile,
    dtype: str,
    extents: Sequence[Size],
    operands: Callable[[list[Scalar]], Operands],
    dot: Dot | None = None,
    is_long: bool = True,
) -> Buffer:
    """The sums over those steps, row by row. Index it by literals only, to keep it in registers."""
    code = writer.code
    code.emit(free_registers(writer.machine))  # An epilogue's constants would crowd out the tile.
    totals = code.scratch([tile.rows * tile.columns], dtype)
    with summed_in_blocks(code, totals, tile.lanes, extents, is_long) as (block, locate):
        for slot in range(0, tile.rows * tile.columns, tile.lanes):
            with Vector(code, tile.lanes).lanes() as lane:
                code.store(totals, [slot + lane], tirx.const(0, dtype))
        with window_loops(code, block) as steps:
            rows, right = operands(locate(steps))
            for row, left in enumerate(rows):
                factor = code.bind(left)
                for column in range(0, tile.columns, tile.lanes):
                    with Vector(code, tile.lanes).lanes() as lane:
                        total = load(totals, place := [row * tile.columns + column + lane])
                        terms = factor, right(column + lane)
                        total = dot.add(total, *terms) if dot else total + terms[0] * terms[1]
                        code.store(totals, place, total)
    return totals


def copy_tile(
    code: Code, tile: Tile, totals: Buffer, target: Buffer, start: Size, stride: Size
) -> None:
    for row in range(tile.rows):
        for column in range(0, tile.columns, tile.lanes):
            with Vector(code, tile.lanes).lanes() as lane:
                total = load(totals, [row * tile.columns + column + lane])
                code.store(target, [start + row * stride + column + lane], total)
