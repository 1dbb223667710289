"""Chooses loops for expressions over index variables, and writes vector loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import ir, sym, tirx

from ....ir.code import Buffer, Code, load
from ....ir.function import collect, rewrite, substitute
from ....ir.scalar import (
    Scalar,
    Size,
    ceil_div,
    index,
    maximum,
    minimum,
    product,
    ravel,
    select,
    static,
    unravel,
)
from ..graph.sizes import is_unit, same_size, variables
from .kernel import Kernel

_LONGEST_BLOCK = 1024  # The terms that are added up in float32.
_MOST_UNROLLED_TAPS = 9


@dataclass(frozen=True)
class Loop:
    variable: Scalar
    extent: Size


def offsets(expression: Any) -> list[Scalar]:
    return [load.indices[0] for load in collect(expression, ir.TensorLoad)]


def stride(offset: Scalar, variable: Scalar) -> Size | None:
    """How far an offset moves for each step of a variable; None if that varies."""
    coefficients = sym.detect_linear_equation(offset, [variable])
    return static(coefficients[0]) if coefficients else None


def _period(expression: Any, loop: Loop) -> int | None:
    """A divisor of the loop's extent by which an offset divides the loop's variable."""
    if isinstance(loop.extent, int):
        for node in collect(offsets(expression), (tirx.FloorDiv, tirx.FloorMod)):
            divisor = static(node.b)
            if not isinstance(divisor, int) or loop.variable not in variables(node.a):
                continue
            if (
                1 < divisor < loop.extent
                and loop.extent % divisor == 0
                and stride(node.a, loop.variable) == 1
            ):
                return divisor
    return None


def split_loops(
    kernel: Kernel, extents: Sequence[Size], build: Callable[[list[Scalar]], Any]
) -> tuple[list[list[Loop]], Any]:
    """Loops for each extent, and what `build` makes of their indices.

    An index that a reshape would divide gets two loops, which leaves every offset linear.
    """
    groups = [[Loop(kernel.axis(extent), extent)] for extent in extents]
    while True:
        built = build(
            [
                ravel([x.variable for x in g], [x.extent for x in g]) if g[1:] else g[0].variable
                for g in groups
            ]
        )
        for group in groups:
            found = [
                (at, period) for at, loop in enumerate(group) if (period := _period(built, loop))
            ]
            if found:
                at, period = found[0]
                group[at : at + 1] = [
                    Loop(kernel.axis(n), n) for n in (group[at].extent // period, period)
                ]
                break
        else:
            return [
                [loop for loop in group if isinstance(loop.variable, ir.Var)] for group in groups
            ], built


def merge_loops(kernel: Kernel, loops: list[Loop], built: Any) -> tuple[list[Loop], Any]:
    """Joins the innermost loops for as long as every offset runs on from one into the next."""
    loads = collect(built, ir.TensorLoad)
    elsewhere = variables(rewrite(built, ir.TensorLoad, lambda load: tirx.Var("loaded", load.ty)))
    while len(loops) > 1:
        outer, inner = loops[-2:]
        if {outer.variable, inner.variable} & elsewhere:
            break
        strides = [[stride(load.indices[0], x.variable) for x in (outer, inner)] for load in loads]
        if not all(
            far is not None
            and near is not None
            and same_size(kernel.simplify(far - near * inner.extent), 0)
            and not variables(index(near)) & {loop.variable for loop in loops}
            for far, near in strides
        ):
            break
        extent = static(outer.extent * inner.extent)
        merged = Loop(kernel.axis(extent), extent)
        built = substitute(built, {outer.variable: index(0), inner.variable: merged.variable})
        loops, loads = [*loops[:-2], merged], collect(built, ir.TensorLoad)
    return loops, built


@contextmanager
def outer_loops(code: Code, extents: Sequence[Size], parallel: bool) -> Iterator[list[Scalar]]:
    if parallel and extents:
        with code.loop(product(extents), tirx.ForKind.PARALLEL) as task:
            long = iter(unravel(task, [extent for extent in extents if not is_unit(extent)]))
            yield [index(0) if is_unit(extent) else code.bind(next(long)) for extent in extents]
    else:
        with code.grid(extents) as position:
            yield position


@contextmanager
def summed_in_blocks(
    code: Code, totals: Buffer, lanes: int, extents: Sequence[Size], is_long: bool = True
) -> Iterator[tuple[list[Size], Callable[[list[Scalar]], list[Scalar]]]]:
    """Splits the loops of a float32 sum, which would drift if it took in many terms one by one.

    The body starts `totals` at zero, and adds up one block: it gets the extents to loop over, and
    a function from their indices to those of `extents`. The blocks are added up in float64.
    A caller may know that a sum of dynamic length never `is_long`.
    """
    cuts = [at for at in range(len(extents)) if not is_short(product(extents[at:]))]
    if not (cuts and is_long) or str(totals.ty.dtype) != "float32":
        yield list(extents), lambda steps: steps
        return
    outer, (length, *inner) = extents[: cuts[-1]], extents[cuts[-1] :]
    span = _LONGEST_BLOCK // product(inner)
    if isinstance(length, int):
        span = ceil_div(length, ceil_div(length, span))
    count, size = maximum(ceil_div(length, span), 1), static(totals.ty.shape[0])
    wide, blocks = code.scratch([size], "float64"), product([*outer, count])
    with code.loop(maximum(blocks, 1)) as block:
        *before, piece = unravel(block, [maximum(n, 1) for n in (*outer, count)])
        is_even = isinstance(length, int) and length % span == 0
        taken = span if is_even else minimum(span, length - piece * span)
        taken = taken * minimum(blocks, 1)
        yield [taken, *inner], lambda steps: [*before, piece * span + steps[0], *steps[1:]]
        with code.when(index(blocks) > 1):
            for slot in range(0, size, lanes):
                with Vector(code, lanes).lanes() as lane:
                    at = [slot + lane]
                    earlier = select(block > 0, load(wide, at), 0)
                    code.store(wide, at, earlier + load(totals, at).astype("float64"))
                    code.store(totals, at, load(wide, at).astype("float32"))


@contextmanager
def window_loops(code: Code, extents: Sequence[Size]) -> Iterator[list[Scalar]]:
    """Unrolls a small window, so that its bounds are tested once for all channels of a pixel."""
    with ExitStack() as stack:
        indices = []
        for level, extent in enumerate(extents):
            taps = product(extents[level:])
            is_small = isinstance(taps, int) and taps <= _MOST_UNROLLED_TAPS
            how = tirx.ForKind.UNROLLED if is_small else tirx.ForKind.SERIAL
            indices.append(stack.enter_context(code.loop(extent, how)))
        yield indices


def is_short(terms: Size) -> bool:
    return isinstance(terms, int) and terms <= _LONGEST_BLOCK


def vector_width(extent: Size, lanes: int) -> int:
    while isinstance(extent, int) and lanes > max(extent, 1):
        lanes //= 2
    return lanes


@dataclass(frozen=True)
class Vector:
    """Consecutive positions that are computed together. Only the first `count` exist."""

    code: Code
    width: int
    start: Size = 0
    count: Scalar | None = None

    @contextmanager
    def lanes(self) -> Iterator[Scalar]:
        with self.code.loop(self.width, tirx.ForKind.VECTORIZED) as lane:
            if self.count is None:
                yield lane
            else:
                with self.code.when(lane < self.count):
                    yield lane


def across_lanes(code: Code, vector: Buffer, combine: Callable[..., Scalar]) -> Scalar:
    while (half := static(vector.ty.shape[0]) // 2) > 0:
        halved = code.scratch([half], str(vector.ty.dtype))
        with Vector(code, half).lanes() as lane:
            code.store(halved, [lane], combine(load(vector, [lane]), load(vector, [lane + half])))
        vector = halved
    return load(vector, [0])


def cover(
    code: Code,
    extent: Size,
    lanes: int,
    body: Callable[[Vector], None],
    how: int = tirx.ForKind.SERIAL,
) -> None:
    """Calls `body` for vectors that cover `extent`. It must not matter if two of them overlap."""
    width = vector_width(extent, lanes)
    if isinstance(extent, int):
        with code.loop(ceil_div(extent, width), how) as run:
            body(
                Vector(
                    code,
                    width,
                    minimum(run * width, extent - width) if extent % width else run * width,
                )
            )
        return
    with code.loop(extent // width) as run:
        body(Vector(code, width, run * width))
    with code.when(extent % width > 0):
        body(Vector(code, width, extent // width * width, extent % width))
