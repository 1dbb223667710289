"""LDL factors of symmetric or Hermitian matrices, with Bunch and Kaufman's pivots, as in LAPACK.

A block of D has one row or two. Both pivots of a block of two are negative.
"""

import math
from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any

import torch
from tvm import tirx

from ....ir.code import Cell, Code
from ....ir.number import Number
from ....ir.scalar import index, like, minimum, negate, select
from ...registry import matrix_converter
from .._prelude import Scalar, Size, Translator, Unsupported, aten, decomposition
from .elimination import check_errors, note_failure, pivot_size, whole
from .numbers import Array, copy, expanded, for_each_matrix, sizes

_GROWTH = (1 + math.sqrt(17)) / 8  # The threshold that lets the elements grow least.


def _mirrored(z: Number, is_hermitian: bool) -> Number:
    return z.conjugate() if is_hermitian else z


def _each_width(code: Code, is_pair: Scalar) -> Iterator[int]:
    """Each holds while the caller writes for it."""
    for width, holds in ((1, negate(is_pair)), (2, is_pair)):
        with code.when(holds):
            yield width


def _over_block(code: Code, a: Array, k: Scalar, mirror: Any, x: list[Number]) -> list[Number]:
    """Solves the block at `k` for `x`. `mirror` gives its two corners, the upper one first."""
    if len(x) == 1:
        return [(x[0] / a[k, k]).bound(code)]
    upper, lower = mirror(a[k + 1, k])
    first, last, u, v = (
        z.bound(code)
        for z in (a[k, k] / upper, a[k + 1, k + 1] / lower, x[0] / upper, x[1] / lower)
    )
    scale = (first * last - a.number(1)).bound(code)
    return [(z / scale).bound(code) for z in (last * u - v, first * v - u)]


def _largest(
    code: Code, a: Array, line: Scalar, first: Scalar, rows: Size
) -> tuple[Scalar, Scalar]:
    """The place and the size of a column's largest element off the diagonal."""
    best, largest = code.cell(line), code.cell(a.number(0).real)
    with code.loop(rows - first) as n:
        found = pivot_size(a[first + n, line])
        with code.when((first + n != line) & (found > largest.value)):
            best.set(first + n)
            largest.set(found)
    return code.bind(best.value), code.bind(largest.value)


def _choose(code: Code, a: Array, k: Scalar, rows: Size) -> tuple[Scalar, Scalar, Scalar]:
    """The row to swap in, whether the block has two, and whether the column is zero."""
    own, (other, column) = pivot_size(a[k, k]), _largest(code, a, k, k, rows)
    row, growth = _largest(code, a, other, k, rows)[1], like(own, _GROWTH)
    moves = code.bind((own < growth * column) & (own < growth * column * (column / row)))
    is_pair = code.bind(moves & (pivot_size(a[other, other]) < growth * row))
    return code.bind(select(moves, other, k)), is_pair, code.bind(negate(own + column > 0))


def _steps(code: Code, rows: Size) -> Iterator[tuple[Scalar, Cell]]:
    done = code.cell(0)
    with code.repeat_while(done.value < index(rows)):
        yield code.bind(done.value), done


@matrix_converter(aten.linalg_ldl_factor_ex.default)
def factor(t: Translator, matrix: Any, is_hermitian: bool, checks: bool) -> Any:
    *batch, rows, _ = sizes(matrix)

    def transposed(z: Number) -> tuple[Number, Number]:
        return z, _mirrored(z, is_hermitian)

    def write(code: Code, source: Array, a: Array, swaps: Array, info: Array) -> None:
        def make_real(i: Scalar) -> None:
            a[i, i] = Number(a[i, i].real) if is_hermitian else a[i, i]

        with code.loop(rows) as i:  # What is left to factorise is kept whole.
            with code.loop(i + 1) as j:
                a[i, j], a[j, i] = transposed(source[i, j])
            make_real(i)
        info[()] = whole(0)
        for k, done in _steps(code, rows):
            other, is_pair, is_zero = _choose(code, a, k, rows)
            last = code.bind(select(is_pair, k + 1, k))
            note_failure(code, info, is_zero, k)
            swaps[k] = swaps[last] = whole(select(is_pair, -other - 1, other + 1))
            with code.loop(rows - k) as n:
                a[last, k + n], a[other, k + n] = a[other, k + n], a[last, k + n]
            with code.loop(rows - k) as n:
                a[k + n, last], a[k + n, other] = a[k + n, other], a[k + n, last]
            for width in _each_width(code, is_pair):
                with code.when(negate(is_zero)), code.loop(rows - last - 1) as n:
                    i, block = last + 1 + n, [k + m for m in range(width)]
                    factors = _over_block(code, a, k, transposed, [a[i, m] for m in block])
                    with code.loop(n + 1) as step:
                        j = last + 1 + step
                        taken = reduce(add, (x * a[m, j] for x, m in zip(factors, block)))
                        a[i, j], a[j, i] = transposed((a[i, j] - taken).bound(code))
                    make_real(i)
                    for m, x in zip(block, factors):
                        a[i, m] = x
            done.set(last + 1)
        with code.loop(rows) as i, code.loop(i) as j:
            a[j, i] = a.number(0)

    results = for_each_matrix(t, "ldl", write, batch, [matrix])
    if checks:
        check_errors(t, results[2], "torch.linalg.ldl_factor_ex", not batch)
    return results


@matrix_converter(aten.linalg_ldl_solve.default)
def substitute(t: Translator, matrix: Any, pivots: Any, right: Any, is_hermitian: bool) -> Any:
    *batch, rows, columns = sizes(right)
    if not all(map(t.symbols.equal, sizes(matrix), batch)) or len(sizes(matrix)) != len(batch) + 2:
        raise Unsupported("the systems cannot be broadcast")
    t.checks.fail_if_any(
        "RuntimeError",
        "a pivot must be a row's number, counted from 1, or its negative",
        lambda v: v.equal(0) | (tirx.abs(v.astype("int64")) > index(rows)),
        pivots,
    )

    def write(code: Code, a: Array, swaps: Array, b: Array, x: Array) -> None:
        def swap(i: Scalar) -> None:
            other = code.bind(
                tirx.max(minimum(tirx.abs(swaps[i].real.astype("int64")), rows) - 1, 0)
            )
            with code.loop(columns) as j:
                x[i, j], x[other, j] = x[other, j], x[i, j]

        def in_place(z: Number) -> tuple[Number, Number]:
            return _mirrored(z, is_hermitian), z

        copy(code, x, b, rows, columns)
        for k, done in _steps(code, rows):
            for width in _each_width(code, code.bind((swaps[k].real < 0) & (k + 1 < rows))):
                block = [k + m for m in range(width)]
                swap(block[-1])
                with code.loop(columns) as j:
                    known = [x[m, j] for m in block]
                    with code.loop(rows - k - width) as n:
                        i = k + width + n
                        x[i, j] -= reduce(add, (a[i, m] * y for m, y in zip(block, known)))
                    for m, y in zip(block, _over_block(code, a, k, in_place, known)):
                        x[m, j] = y
                done.set(k + width)
        for count, done in _steps(code, rows):
            last = code.bind(rows - 1 - count)
            for width in _each_width(code, code.bind((swaps[last].real < 0) & (last > 0))):
                with code.grid([width, count, columns]) as (m, n, j):
                    above = _mirrored(a[last + 1 + n, last - m], is_hermitian)
                    x[last - m, j] -= above * x[last + 1 + n, j]
                swap(last)
                done.set(count + width)

    return for_each_matrix(t, "ldl_solve", write, batch, [matrix, pivots, right])


@decomposition(aten.linalg_ldl_solve.default)
def solve(factors: Any, pivots: Any, b: Any, *, hermitian: bool = False) -> torch.Tensor:
    return torch.linalg.ldl_solve(*expanded((factors, 2), (pivots, 1), (b, 2)), hermitian=hermitian)
