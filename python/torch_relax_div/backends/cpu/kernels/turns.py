"""Shuffles for maps whose innermost loop does not suit vectors.

An operand that lies across the result's order is read in squares, where it would be gathered. Rows
of a few elements, such as complex numbers, are computed column by column, and then interleaved.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ....ir.code import load
from ....ir.function import collect, defined_variables, rewrite, substitute
from ....ir.intrinsics import IF_THEN_ELSE
from ....ir.scalar import Scalar, ceil_div, index, kind, minimum
from ..graph.sizes import typical, variables
from ..llvm.statements import interleave, transpose
from .nest import Loop, Vector, offsets, stride

_SHORT_ROWS = 2, 3, 4


@dataclass(frozen=True)
class Turn:
    loops: list[Loop]  # With `across` counting squares.
    across: Loop  # The one along which the `loads` are contiguous.
    loads: list[Scalar]
    terms: Any
    side: int

    def write(
        self, store: Callable[..., None], vector: Vector, values: Any, is_unrolled: bool
    ) -> None:
        code, side, across = vector.code, self.side, self.across
        first = values(index(0))[across.variable] * side
        first = code.bind(minimum(first, across.extent - side))  # The last square may overlap.
        squares = {x: code.scratch([side * side], kind(x)) for x in self.loads}
        for element, square in squares.items():
            for row in range(side):
                at = values(
                    index(
                        minimum(row, (vector.width if vector.count is None else vector.count) - 1)
                    )
                )
                with Vector(code, side).lanes() as lane:
                    value = substitute(element, at | {across.variable: first + lane})
                    code.store(square, [row * side + lane], value)
            code.emit(transpose(square, side))
        own = tirx.Var("lane", "int64")
        with code.loop(side, tirx.ForKind.UNROLLED if is_unrolled else tirx.ForKind.SERIAL) as row:

            def turned(x: Scalar) -> Scalar:
                return load(squares[x], [row * side + own]) if x in squares else x

            terms = rewrite(self.terms, ir.TensorLoad, turned)
            store(
                vector, lambda lane: values(lane) | {across.variable: first + row, own: lane}, terms
            )


def find_turn(loops: list[Loop], terms: Any, side: int) -> Turn | None:
    if len(loops) < 2 or typical(loops[-1].extent) < side:
        return None
    branches = [x for x in collect(terms, ir.Call) if x.op.same_as(IF_THEN_ELSE)]
    guarded, local = set(collect(branches, ir.TensorLoad)), defined_variables(terms)
    gathered = [
        x
        for x in dict.fromkeys(collect(list(terms)[1::2], ir.TensorLoad))
        if x not in guarded
        and x.ty.dtype.bits in (16, 32)
        and not (collect(x.indices[0], ir.TensorLoad) or variables(x.indices[0]) & local)
        and stride(x.indices[0], loops[-1].variable) not in (0, 1)
    ]
    for loop in loops[:-1]:
        is_long = isinstance(loop.extent, int) and loop.extent >= side
        if is_long and (loads := [x for x in gathered if stride(x.indices[0], loop.variable) == 1]):
            squares = Loop(loop.variable, ceil_div(loop.extent, side))
            return Turn([squares if x is loop else x for x in loops], loop, loads, terms, side)
    return None


def has_short_rows(loops: list[Loop], target: Scalar, value: Scalar, lanes: int) -> bool:
    """A row of four is a vector itself, unless it is gathered, as the channels of an image are."""
    if len(loops) < 2 or not isinstance(count := loops[-1].extent, int) or count not in _SHORT_ROWS:
        return False
    strides = [stride(target.indices[0], loop.variable) for loop in loops[-2:]]
    is_dense = all(isinstance(x, int) for x in strides) and strides == [count, 1]
    steps = (stride(x, loops[-2].variable) for x in offsets(value))
    is_gathered = all(isinstance(n, int) and n in (0, 1) for n in steps)
    return is_dense and typical(loops[-2].extent) >= lanes and (count < 4 or is_gathered)


def write_interleaved(
    row: Loop, target: Scalar, value: Scalar, vector: Vector, values: Any
) -> None:
    code, count, width = vector.code, row.extent, vector.width
    columns = code.scratch([count * width], kind(value))
    for n in range(count):
        with vector.lanes() as lane:
            element = substitute(value, values(lane) | {row.variable: index(n)})
            code.store(columns, [n * width + lane], element)
    code.emit(interleave(columns, count))
    first = substitute(target.indices[0], values(index(0)) | {row.variable: index(0)})
    taken = None if vector.count is None else vector.count * count
    with Vector(code, count * width, count=taken).lanes() as lane:
        code.store(target.source, [first + lane], load(columns, [lane]))
