"""QR by Householder's reflections. They are LAPACK's, so the factors have eager's signs."""

from typing import Any

import torch
from tvm import tirx

from ....ir.code import Code
from ....ir.number import Number
from ....ir.scalar import copy_sign, index, libm, minimum, negate
from ...registry import matrix_converter
from .._prelude import Scalar, Size, Translator, Unsupported, aten, decomposition
from .numbers import Array, copy, for_each_matrix, identity_like, sizes


def _reflect(
    code: Code, vectors: Array, k: Scalar, scale: Number, x: Array, rows: Size, j: Scalar
) -> None:
    """Column `j` of `x`, by the vector that has a 1 in row `k`, and the rest below that."""
    (total := x.cell())[()] = x[k, j]
    with code.loop(rows - k - 1) as n:
        total[()] += vectors[k + 1 + n, k].conjugate() * x[k + 1 + n, j]
    amount = (scale * total[()]).bound(code)
    x[k, j] -= amount
    with code.loop(rows - k - 1) as n:
        x[k + 1 + n, j] -= amount * vectors[k + 1 + n, k]


@matrix_converter(aten.geqrf.default)
def reflections(t: Translator, matrix: Any) -> Any:
    *batch, rows, columns = sizes(matrix)

    def write(code: Code, source: Array, a: Array, scales: Array) -> None:
        copy(code, a, source, rows, columns)
        with code.loop(minimum(rows, columns)) as k:
            first = a[k, k]
            rest = code.cell(tirx.abs(first.parts[1]))
            with code.loop(rows - k - 1) as n:
                rest.set(libm("hypot", rest.value, abs(a[k + 1 + n, k])))
            scales[k] = a.number(0)
            with code.when(negate(rest.value <= 0)):
                length = Number(
                    code.bind(-copy_sign(libm("hypot", first.real, rest.value), first.real))
                )
                scales[k], a[k, k] = (length - first) / length, length
                with code.loop(rows - k - 1) as n:
                    a[k + 1 + n, k] /= first - length
                with code.loop(columns - k - 1) as n:
                    _reflect(code, a, k, scales[k].conjugate(), a, rows, k + 1 + n)

    return for_each_matrix(t, "reflections", write, batch, [matrix])


@matrix_converter(aten.ormqr.default)
def reflected(
    t: Translator, matrix: Any, factors: Any, other: Any, is_left: bool, is_adjoint: bool
) -> Any:
    (*batch, rows, columns), count = sizes(other), sizes(factors)[-1]
    if not is_left or count == 0:
        raise Unsupported("the product cannot be decomposed")

    def write(code: Code, vectors: Array, scales: Array, source: Array, x: Array) -> None:
        copy(code, x, source, rows, columns)
        with code.loop(count) as n, code.loop(columns) as j:
            k = index(n if is_adjoint else count - 1 - n)
            _reflect(
                code, vectors, k, scales[k].conjugate() if is_adjoint else scales[k], x, rows, j
            )

    return for_each_matrix(t, "reflect", write, batch, [matrix, factors, other])


@decomposition(aten.ormqr.default)
def from_the_right(
    vectors: Any, scales: Any, x: Any, left: bool = True, transpose: bool = False
) -> Any:
    return (
        torch.ormqr(vectors, scales, x.mH, True, not transpose).mH if scales.numel() else x.clone()
    )


@decomposition(aten.linalg_householder_product.default)
def householder_product(vectors: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return torch.ormqr(vectors, scales, identity_like(vectors, vectors.shape[-1]))


@decomposition(aten.linalg_qr.default)
def qr(a: torch.Tensor, mode: str = "reduced") -> tuple[torch.Tensor, torch.Tensor]:
    vectors, scales = torch.geqrf(a)
    width = a.shape[-2] if mode == "complete" else scales.shape[-1]
    q = a.new_empty(0) if mode == "r" else torch.ormqr(vectors, scales, identity_like(a, width))
    return q, vectors[..., :width, :].triu()


@torch.library.register_fake("aten::geqrf")
def _shapes(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a.new_empty(a.shape), a.new_empty(*a.shape[:-2], torch.sym_min(*a.shape[-2:]))
