"""Singular values and Hermitian eigenvalues, by Jacobi's rotations, and the exponential."""

import math
from typing import Any

import torch
from tvm import tirx

from ....ir.code import Code
from ....ir.number import Number
from ....ir.scalar import copy_sign, libm, like
from ...registry import matrix_converter
from .._prelude import Translator, aten, decomposition
from .numbers import Array, copy, for_each_matrix, identity_like, sizes

_MOST_SWEEPS = 60  # Ten are usual.
_TOLERANCE = 2.0**-49  # Of the cosine between two rows.
_SHORTEST_TURNED = 1e-100  # A shorter row may not be orthogonal to the others.
_TAYLOR_DEGREE = 14  # Enough for float64 at a norm of a half.

torch.library.define("torch_relax_div::rotations", "(Tensor rows) -> (Tensor, Tensor)")
_rotations = torch.ops.torch_relax_div.rotations.default


@torch.library.register_fake("torch_relax_div::rotations")
def _shapes(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a.new_empty(a.shape), a.new_empty(*a.shape[:-1], a.shape[-2])


@matrix_converter(_rotations)
def rotations(t: Translator, matrix: Any) -> Any:
    """`turn @ matrix`, whose rows are orthogonal, and the unitary `turn`."""
    *batch, rows, columns = sizes(matrix)

    def write(code: Code, source: Array, a: Array, turn: Array) -> None:
        copy(code, a, source, rows, columns)
        with code.grid([rows, rows]) as (i, j):
            turn[i, j] = a.number(1).where(i.equal(j), a.number(0))
        sweeps, wanted = code.cell(0), code.cell(1)
        with code.repeat_while(sweeps.value < tirx.min(wanted.value, _MOST_SWEEPS)):
            sweeps.set(sweeps.value + 1)
            with code.loop(rows) as p, code.loop(rows - p - 1) as n:
                q, first, second, shared = p + 1 + n, a.cell(), a.cell(), a.cell()
                with code.loop(columns) as j:
                    for total, x, y in ((first, p, p), (second, q, q), (shared, p, q)):
                        total[()] += a[x, j] * a[y, j].conjugate()
                upper, lower, size = first[()].real, second[()].real, code.bind(abs(shared[()]))
                with code.when(
                    size
                    > tirx.sqrt(upper) * tirx.sqrt(lower) * like(size, _TOLERANCE)
                    + like(size, 1e-290)
                ):
                    wanted.set(sweeps.value + 1)
                    ratio = code.bind((lower - upper) / (2 * size))
                    one = like(size, 1)
                    tangent = code.bind(
                        copy_sign(1 / (tirx.abs(ratio) + libm("hypot", ratio, one)), ratio)
                    )
                    cosine = Number(code.bind(1 / libm("hypot", tangent, one)))
                    sine = (shared[()] / Number(size) * Number(tangent) * cosine).bound(code)
                    for x, width in ((a, columns), (turn, rows)):
                        with code.loop(width) as j:
                            u, v = x[p, j], x[q, j]
                            x[p, j], x[q, j] = (
                                u * cosine - v * sine,
                                u * sine.conjugate() + v * cosine,
                            )

    return for_each_matrix(t, "rotations", write, batch, [matrix])


def _wide(a: torch.Tensor) -> torch.Tensor:
    return a.to(torch.promote_types(a.dtype, torch.float64))


def _scaled(a: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """In float64, with no element above 1; and what it was divided by."""
    torch._assert_async(a.isfinite().all(), f"{name}: the matrix holds values that are not finite")
    scale = torch.nn.functional.pad(_wide(a).abs().flatten(-2), (0, 1)).amax(-1, True)
    return _wide(a) / scale.masked_fill(scale == 0, 1)[..., None], scale


def _rows_in(order: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    return a.gather(-2, order[..., None].expand_as(a))


@decomposition(aten._linalg_svd.default)
def svd(a: Any, full_matrices: bool = False, compute_uv: bool = True, *, driver: Any = None) -> Any:
    if a.shape[-2] > a.shape[-1]:
        u, values, v = svd(a.mH, full_matrices, compute_uv)
        return (v.mH, values, u.mH) if compute_uv else (u, values, v)
    scaled, scale = _scaled(a, "linalg.svd")
    rows, turn = _rotations(scaled)
    lengths, order = torch.linalg.vector_norm(rows, dim=-1).sort(descending=True)
    values = (lengths * scale).to(a.dtype.to_real())
    if not compute_uv:
        return a.new_empty(0), values, a.new_empty(0)
    # QR scales the rows to length 1, and finds directions for those of length 0.
    rows = _rows_in(order, rows)
    q, r = torch.linalg.qr(rows.mH, "complete" if full_matrices else "reduced")
    # Its reflections leave rounding errors in the zeros of a matrix that is made of blocks.
    is_zero = (rows == 0) & (lengths[..., None] > _SHORTEST_TURNED)
    q = q.masked_fill(torch.nn.functional.pad(is_zero.mT, (0, q.shape[-1] - a.shape[-2])), 0)
    diagonal = r.diagonal(0, -2, -1)
    signs = diagonal.sgn().masked_fill(diagonal == 0, 1).conj()[..., None, :]
    return (_rows_in(order, turn).mH * signs).to(a.dtype), values, q.mH.to(a.dtype)


@decomposition(aten._linalg_eigh.default)
def eigh(a: Any, UPLO: str = "L", compute_v: bool = True) -> Any:
    """Once it is shifted to be positive, its singular vectors are its eigenvectors."""
    lower = (a if UPLO.upper() == "L" else a.mH).tril()
    diagonal = lower.diagonal(0, -2, -1).real.diag_embed()
    scaled, scale = _scaled(lower.tril(-1) + lower.tril(-1).mH + diagonal, "linalg.eigh")
    shift = 2 * torch.linalg.vector_norm(scaled, dim=(-2, -1), keepdim=True)
    _, turn = _rotations(scaled + shift * identity_like(scaled))
    values, order = (turn @ scaled * turn.conj()).real.sum(-1).sort()
    vectors = _rows_in(order, turn).mH.to(a.dtype) if compute_v else a.new_empty(0)
    return (values * scale).to(a.dtype.to_real()), vectors


@decomposition(aten.linalg_pinv.atol_rtol_tensor)
def pseudoinverse(a: Any, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    if hermitian:
        values, u = torch.linalg.eigh(a)
        v = u.mH
    else:
        u, values, v = torch.linalg.svd(a, full_matrices=False)
    atol = values.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = torch.where(
            atol > 0, 0, torch.finfo(values.dtype).eps * torch.sym_max(*a.shape[-2:])
        )
    is_kept = values.abs() > torch.maximum(atol, rtol * values.abs().amax(-1))[..., None]
    return v.mH * torch.where(is_kept, 1 / values, 0)[..., None, :] @ u.mH


@decomposition("aten.linalg_polar.default")  # Older versions of torch lack this and the next.
def polar(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    u, values, v = torch.linalg.svd(_wide(a), full_matrices=False)
    return (u @ v).to(a.dtype), _with_eigenvalues(v.mH, values).to(a.dtype)


@decomposition("aten.linalg_matrix_sqrth.default")
def square_root(a: torch.Tensor) -> torch.Tensor:
    values, vectors = torch.linalg.eigh(_wide(a))
    return _with_eigenvalues(vectors, values.clamp(min=0).sqrt()).to(a.dtype)


def _with_eigenvalues(vectors: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    matrix = vectors * values[..., None, :] @ vectors.mH
    return (matrix + matrix.mH) / 2


@decomposition(aten.linalg_matrix_exp.default)
def exponential(a: torch.Tensor) -> torch.Tensor:
    """Taylor's series of `a / 2 ** n`, squared `n` times."""
    if a.shape[-1] == 1:
        return a.exp()
    norm = _wide(a).abs().sum(-2).amax(-1, True)[..., None]
    halvings = (norm.log2().ceil() + 1).nan_to_num(0, 0, 0).clamp(min=0)
    small, power = _wide(a) * (-halvings).exp2(), identity_like(_wide(a))
    for degree in range(_TAYLOR_DEGREE, 0, -1):
        power = identity_like(small) + small @ power * (1 / degree)

    def square(x: torch.Tensor, left: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.where(left > 0, x @ x, x), left - 1

    power, _ = torch.ops.higher_order.while_loop(
        lambda _, left: (left > 0).any(), square, (power, halvings), ()
    )
    return torch.where(norm.isfinite(), power, math.nan).to(a.dtype)
