"""LU and Cholesky factors, and triangular systems. The pivots are LAPACK's."""

from typing import Any

import torch
from tvm import tirx

from ....ir.code import Code
from ....ir.number import Number
from ....ir.scalar import index, minimum, negate, select
from ...registry import matrix_converter
from .._prelude import Refused, Scalar, Translator, Unsupported, aten, decomposition
from .numbers import Array, copy, expanded, for_each_matrix, identity_like, sizes


def whole(value: Scalar) -> Number:
    return Number(index(value).astype("int32"))


def pivot_size(x: Number) -> Scalar:
    return tirx.abs(x.real) if x.imag is None else tirx.abs(x.real) + tirx.abs(x.imag)


def note_failure(code: Code, info: Array, has_failed: Scalar, step: Scalar) -> None:
    with code.when(has_failed & info[()].real.equal(0)):
        info[()] = whole(step + 1)


@matrix_converter(aten._linalg_check_errors.default)
def check_errors(t: Translator, info: Any, name: str, _is_matrix: bool) -> None:
    cause = "not positive-definite" if "cholesky" in name else "singular"
    t.checks.fail_if_any("LinAlgError", f"{name}: the matrix is {cause}", lambda v: v > 0, info)


def _checked(info: torch.Tensor, name: str, is_wanted: bool) -> torch.Tensor:
    if is_wanted:
        aten._linalg_check_errors(info, name, is_matrix=info.ndim == 0)
    return info


@matrix_converter(aten.linalg_lu_factor_ex.default)
def lu_factor(t: Translator, matrix: Any, pivots: bool, checks: bool) -> Any:
    if not pivots:
        raise Refused("eager PyTorch raises: LU without pivoting is not implemented on the CPU")
    *batch, rows, columns = sizes(matrix)

    def write(code: Code, source: Array, a: Array, swaps: Array, info: Array) -> None:
        copy(code, a, source, rows, columns)
        info[()] = whole(0)
        with code.loop(minimum(rows, columns)) as k:
            best, largest = code.cell(k), code.cell(pivot_size(a[k, k]))
            with (
                code.loop(rows - k) as n,
                code.when((found := pivot_size(a[k + n, k])) > largest.value),
            ):
                best.set(k + n)
                largest.set(found)
            swaps[k], other = whole(best.value + 1), code.bind(best.value)
            with code.when(other > k), code.loop(columns) as j:
                a[k, j], a[other, j] = a[other, j], a[k, j]
            note_failure(code, info, largest.value <= 0, k)
            with code.when(negate(largest.value <= 0)), code.loop(rows - k - 1) as n:
                a[k + 1 + n, k] = factor = (a[k + 1 + n, k] / a[k, k]).bound(code)
                with code.loop(columns - k - 1) as j:
                    a[k + 1 + n, k + 1 + j] -= factor * a[k, k + 1 + j]

    results = for_each_matrix(t, "lu", write, batch, [matrix])
    if checks:
        check_errors(t, results[2], "torch.linalg.lu_factor_ex", not batch)
    return results


@matrix_converter(aten.linalg_cholesky_ex.default)
def cholesky(t: Translator, matrix: Any, is_upper: bool, checks: bool) -> Any:
    *batch, rows, _ = sizes(matrix)

    def at(i: Scalar, j: Scalar) -> tuple[Scalar, Scalar]:
        return (j, i) if is_upper else (i, j)

    def write(code: Code, source: Array, a: Array, info: Array) -> None:
        with code.grid([rows, rows]) as (i, j):
            a[at(i, j)] = source[at(i, j)].where(j <= i, a.number(0))
        info[()] = whole(0)
        with code.loop(rows) as j, code.loop(rows - j) as n, code.when(info[()].real.equal(0)):
            (rest := a.cell())[()] = a[at(j + n, j)]
            with code.loop(j) as k:
                rest[()] -= a[at(j + n, k)] * a[at(j, k)].conjugate()
            left = rest[()]
            note_failure(code, info, n.equal(0) & negate(left.real > 0), j)
            root = Number(select(left.real > 0, tirx.sqrt(left.real), left.real))
            a[at(j + n, j)] = root.where(n.equal(0), left / Number(a[at(j, j)].real))

    results = for_each_matrix(t, "cholesky", write, batch, [matrix])
    if checks:
        check_errors(t, results[1], "torch.linalg.cholesky_ex", not batch)
    return results


@matrix_converter(aten.linalg_solve_triangular.default)
def substitute(
    t: Translator, matrix: Any, right: Any, is_upper: bool, is_left: bool, is_unit: bool
) -> Any:
    *batch, rows, columns = sizes(right)
    if (
        not is_left
        or len(sizes(matrix)) != len(batch) + 2
        or not all(map(t.symbols.equal, sizes(matrix), batch))
    ):
        raise Unsupported("the systems cannot be broadcast")

    def write(code: Code, a: Array, b: Array, x: Array) -> None:
        copy(code, x, b, rows, columns)
        with code.loop(rows) as done:
            k = code.bind(index(rows - 1 - done if is_upper else done))
            with code.loop(0 if is_unit else columns) as j:
                x[k, j] /= a[k, k]
            with code.loop(rows - 1 - done) as n:
                factor = a[(i := n if is_upper else k + 1 + n), k]
                with code.loop(columns) as j:
                    x[i, j] -= factor * x[k, j]

    return for_each_matrix(t, "substitute", write, batch, [matrix, right])


@decomposition(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    a, b = expanded(*((x if left else x.mT, 2) for x in (a, b)))
    x = torch.linalg.solve_triangular(a, b, upper=upper == left, unitriangular=unitriangular)
    return x if left else x.mT


@decomposition(aten.triangular_solve.default)
def triangular_solve(
    b: Any, a: Any, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, expanded((a, 2), (b, 2))[0].clone()


torch.library.define("torch_relax_div::row_order", "(Tensor swaps, SymInt rows) -> Tensor")
torch.library.register_fake("torch_relax_div::row_order")(
    lambda x, rows: x.new_empty(*x.shape[:-1], rows)
)
_row_order = torch.ops.torch_relax_div.row_order.default


@matrix_converter(_row_order)
def row_order(t: Translator, swaps: Any, rows: Any) -> Any:
    """Which row ends up in each place."""
    *batch, count = sizes(swaps)
    text = "a pivot must be a row's number, counted from 1"
    t.checks.fail_if_any(
        "RuntimeError", text, lambda v: (v < 1) | (v > index(rows).astype("int32")), swaps
    )

    def write(code: Code, given: Array, order: Array) -> None:
        with code.loop(rows) as i:
            order[i] = whole(i)
        with code.loop(count) as i:
            other = code.bind(tirx.max(minimum(given[i].real.astype("int64"), rows) - 1, 0))
            order[i], order[other] = order[other], order[i]

    return for_each_matrix(t, "row_order", write, batch, [swaps])


@decomposition(aten.lu_unpack.default)
def lu_unpack(lu: Any, swaps: Any, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    rows, count, nothing = lu.shape[-2], torch.sym_min(*lu.shape[-2:]), lu.new_empty(0)
    steps = torch.arange(rows, device=lu.device)
    if unpack_pivots:
        order = _row_order(swaps, rows) if swaps.numel() else steps.expand(*swaps.shape[:-1], -1)
    turn = (order[..., None, :] == steps[:, None]).to(lu.dtype) if unpack_pivots else nothing
    lower = lu[..., :count].tril(-1) + identity_like(lu, count)
    return (
        (turn, lower, lu[..., :count, :].triu())
        if unpack_data
        else (turn, nothing, nothing.clone())
    )


@decomposition(aten.linalg_lu.default)
def lu(a: torch.Tensor, *, pivot: bool = True) -> Any:
    return lu_unpack(*torch.linalg.lu_factor_ex(a, pivot=pivot)[:2])


@decomposition(aten.linalg_lu_solve.default)
def lu_solve(lu: Any, swaps: Any, b: Any, *, left: bool = True, adjoint: bool = False) -> Any:
    if not left:
        return lu_solve(lu, swaps, b.mH, adjoint=not adjoint).mH
    lu, order, b = expanded((lu, 2), (_row_order(swaps, lu.shape[-1]).long(), 1), (b, 2))
    places = order[..., None].expand_as(b)
    if adjoint:
        x = solve_triangular(
            lu.mH, solve_triangular(lu.mH, b, upper=False), upper=True, unitriangular=True
        )
        return x.scatter(-2, places, x)
    x = solve_triangular(lu, b.gather(-2, places), upper=False, unitriangular=True)
    return solve_triangular(lu, x, upper=True)


@decomposition(aten._linalg_solve_ex.default)
def solve(a: Any, b: Any, *, left: bool = True, check_errors: bool = False) -> Any:
    lu, swaps, info = torch.linalg.lu_factor_ex(a)
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    x = lu_solve(lu, swaps, b[..., None] if is_vector else b, left=left)
    return (
        x[..., 0] if is_vector else x,
        lu,
        swaps,
        _checked(info, "torch.linalg.solve_ex", check_errors),
    )


@decomposition(aten.linalg_inv_ex.default)
def inverse(a: torch.Tensor, *, check_errors: bool = False) -> Any:
    lu, swaps, info = torch.linalg.lu_factor_ex(a)
    return lu_solve(lu, swaps, identity_like(a)), _checked(info, "linalg.inv_ex", check_errors)


def _diagonal_and_sign(a: torch.Tensor) -> Any:
    lu, swaps, _ = torch.linalg.lu_factor_ex(a)
    is_odd = (swaps != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1) % 2
    return lu.diagonal(0, -2, -1), 1 - 2 * is_odd, lu, swaps


@decomposition(aten._linalg_det.default)
def determinant(a: torch.Tensor) -> Any:
    diagonal, sign, *factors = _diagonal_and_sign(a)
    return diagonal.prod(-1) * sign, *factors


@decomposition(aten._linalg_slogdet.default)
def log_determinant(a: torch.Tensor) -> Any:
    diagonal, sign, *factors = _diagonal_and_sign(a)
    return diagonal.sgn().prod(-1) * sign, diagonal.abs().log().sum(-1), *factors


@decomposition("aten.cholesky.default")  # Newer versions of torch lack it.
def older_cholesky(x: torch.Tensor, upper: bool = False) -> torch.Tensor:
    return torch.linalg.cholesky(x, upper=upper)


@decomposition(aten.cholesky_solve.default)
def cholesky_solve(b: torch.Tensor, factor: torch.Tensor, upper: bool = False) -> torch.Tensor:
    lower = factor.mH if upper else factor
    return solve_triangular(lower.mH, solve_triangular(lower, b, upper=False), upper=True)


@decomposition(aten.cholesky_inverse.default)
def cholesky_inverse(factor: torch.Tensor, upper: bool = False) -> torch.Tensor:
    _checked((factor.diagonal(0, -2, -1) == 0).sum(-1).int(), "inverse of a factor", True)
    return cholesky_solve(identity_like(factor), factor, upper)
