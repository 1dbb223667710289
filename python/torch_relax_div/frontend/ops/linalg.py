"""Matrix products and distances."""

import math
from functools import partial
from typing import Any

import torch
from tvm import te, tirx

from ...dtypes import computation_dtype, tvm_name
from ...ir.emitter import compute
from ...ir.scalar import index, replaced, select
from ._prelude import (
    Operand,
    R,
    Refused,
    Tensor,
    Translator,
    Unsupported,
    aten,
    converter,
    decomposition,
    dtype_of,
    rank_of,
    shape_of,
)

_POWERLESS = 0, 1, math.inf, -math.inf  # Orders of norms.


def require_one_dtype(*tensors: Tensor | None) -> None:
    """Export lets mixed dtypes through."""
    dtypes = list(dict.fromkeys(dtype_of(x) for x in tensors if x is not None))
    if len(dtypes) > 1:
        raise Refused(f"eager PyTorch raises: the operands are {dtypes[0]} and {dtypes[1]}")
    if dtypes[0] is torch.bool:
        raise Refused("eager PyTorch raises: not implemented for 'Bool'")


def _product(t: Translator, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    depth = shape_of(a)[-1]
    b = t.assume_shape(b, replaced(shape_of(b), max(rank_of(b) - 2, 0), depth))
    for axis in range(-min(rank_of(a), rank_of(b)), -2):
        if not (shape_of(a)[axis] == 1 or shape_of(b)[axis] == 1):
            b = t.assume_shape(b, replaced(shape_of(b), rank_of(b) + axis, shape_of(a)[axis]))
    return t.emit(R.matmul(a, b, out_dtype and tvm_name(out_dtype)))


@converter(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default)
@converter(aten.dot.default, aten.vdot.default)
def matmul(t: Translator, a: Tensor, b: Tensor) -> Tensor:
    require_one_dtype(a, b)
    return _product(t, a, b)


@converter(aten.linear.default)
def linear(t: Translator, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_one_dtype(x, weight, bias)
    weight = t.emit(R.permute_dims(weight)) if rank_of(weight) > 1 else weight
    if bias is None:
        return _product(t, x, weight)
    return t.binary(R.add, _product(t, x, weight, dtype_of(x)), bias)


@converter(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(
    t: Translator, base: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand
) -> Tensor:
    require_one_dtype(base, a, b)
    if alpha == 1 and beta == 1:
        return t.binary(R.add, _product(t, a, b, dtype_of(a)), base)

    def scaled(x: Tensor, factor: Operand) -> Tensor:
        return x if factor == 1 else t.binary(R.multiply, x, factor)

    result = scaled(_product(t, a, b, computation_dtype(dtype_of(a))), alpha)
    # With a beta of 0, not even a NaN in `base` counts.
    return t.cast(
        result if beta == 0 else t.binary(R.add, result, scaled(t.widen(base), beta)), dtype_of(a)
    )


@decomposition(aten._int_mm.default)
def integer_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.int() @ b.int()


@decomposition(aten._weight_int8pack_mm.default)
def int8_weight_product(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    return (x.float() @ weight.float().T * scales.float()).to(x.dtype)


@decomposition(aten.addbmm.default)
def addbmm(base: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> torch.Tensor:
    return torch.addmm(base, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@decomposition(aten.bilinear.default)
def bilinear(
    a: torch.Tensor, b: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return torch.nn.functional.linear(
        (a[..., :, None] * b[..., None, :]).flatten(-2), weight.flatten(1), bias
    )


@decomposition(aten.linalg_vector_norm.default)
def vector_norm(
    x: torch.Tensor, p: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> torch.Tensor:
    """Eager takes no powers of a single element. Torch's rewrite sees that only in fixed sizes."""
    norm = partial(torch._refs.linalg.vector_norm, x, dim=dim, keepdim=keepdim, dtype=dtype)
    sizes = [x.shape[d] for d in dim] if dim and x.ndim else x.shape
    fixed = [n for n in sizes if isinstance(n, int)]
    if p in _POWERLESS or len(fixed) == len(sizes) or math.prod(fixed) != 1:
        return norm(p)
    return torch.where(x.new_full([], math.prod(sizes), dtype=torch.int64) == 1, norm(1), norm(p))


def _distance(differences: torch.Tensor, p: float) -> torch.Tensor:
    if differences.shape[-1] == 0:
        return differences.sum(-1)
    return torch.linalg.vector_norm(differences, p, -1)


@decomposition(aten._cdist_forward.default)
def cdist(a: torch.Tensor, b: torch.Tensor, p: float, _compute_mode: int | None) -> torch.Tensor:
    return _distance(a[..., :, None, :] - b[..., None, :, :], p)


@decomposition(aten._pdist_forward.default, aten.pdist.default)
def pdist(x: torch.Tensor, p: float = 2) -> torch.Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _distance(x[first] - x[second], p)


@converter(aten._grouped_mm.default, "transformers.grouped_mm_fallback.default")
def grouped_product(t: Translator, x: Tensor, weights: Tensor, ends: Any, *options: Any) -> Tensor:
    """Each row times the matrix of its group. Rows after the last group give zeros."""
    if (rank_of(x), rank_of(weights)) != (2, 3) or ends is None or any(options):
        raise Unsupported("only rows in groups, with a matrix for each group, are multiplied")
    (rows, depth), (count, _, columns) = shape_of(x), shape_of(weights)
    is_past = t.generate(
        "past", [rows, count], lambda at, v: (v(at[1]) <= at[0]).astype("int64"), ends
    )

    def describe(left: Any, right: Any, groups: Any) -> Any:
        k = te.reduce_axis((index(0), index(depth)), "k")

        def element(at: list[Any]) -> Any:
            weight = right(tirx.min(groups(at[0]), count - 1), k.var, at[1])
            return te.sum(select(groups(at[0]) < count, left(at[0], k.var) * weight, 0), axis=k)

        return compute([rows, columns], element, "grouped_product")

    operands = t.widen(x), t.widen(weights), t.emit(R.sum(is_past, 1))
    return t.cast(t.kernel("grouped_product", describe, *operands), dtype_of(x))
