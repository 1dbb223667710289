"""Sums, products, moments and extrema along dimensions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...primitives.reduction import centre, count_of, unbiased
from ._prelude import (
    R,
    Tensor,
    Translator,
    aten,
    axis_of,
    converter,
    decomposition,
    dtype_of,
    numel_of,
    prims,
    rank_of,
)

Dims = int | Sequence[int] | None


def axes_of(x: Tensor, dims: Dims) -> list[int]:
    """The axes to reduce. No dims means all of them."""
    if isinstance(dims, int):
        dims = [dims]
    return (
        sorted(axis_of(x, dim) for dim in dims) if dims and rank_of(x) else list(range(rank_of(x)))
    )


def _reduce(
    t: Translator, operator: Callable[..., Any], x: Tensor, axes: list[int], keepdim: bool
) -> Tensor:
    return t.emit(operator(x, axes, keepdim)) if axes else x


def _fold(
    operator: Callable[..., Any],
    t: Translator,
    x: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    _dtype: torch.dtype | None = None,
) -> Tensor:
    return _reduce(t, operator, t.cast(x, t.result_dtype()), axes_of(x, dims), keepdim)


converter(aten.sum.dim_IntList)(partial(_fold, R.sum))
converter(aten.prod.dim_int)(partial(_fold, R.prod))
converter(aten.sum.default)(lambda t, x, _dtype: _fold(R.sum, t, x))
converter(aten.prod.default)(lambda t, x, _dtype: _fold(R.prod, t, x))


@converter(aten.mean.dim)
def mean(t: Translator, x: Tensor, dims: Dims, keepdim: bool, _dtype: torch.dtype | None) -> Tensor:
    dtype = t.result_dtype()
    x = x if dtype_of(x) is dtype else t.cast(x, torch.promote_types(dtype, torch.float32))
    return t.cast(_reduce(t, R.mean, x, axes_of(x, dims), keepdim), dtype)


converter(aten.mean.default)(lambda t, x, dtype: mean(t, x, None, False, dtype))


def centre_of(t: Translator, x: Tensor, axes: list[int]) -> Tensor:
    return t.emit(centre(x, t.emit(R.mean(x, axes, True)), axes))


def _spread(
    t: Translator,
    x: Tensor,
    dims: Dims,
    correction: float | None,
    keepdim: bool,
    *,
    root: bool,
    with_mean: bool,
) -> Any:
    rows, axes, shape = t.at_least_1d(x), axes_of(x, dims) or [0], t.result_shape()
    operator, correction = R.std if root else R.variance, 1 if correction is None else correction
    spread = t.emit(operator(t.widen(rows) if correction else rows, axes, keepdim))
    if correction:
        count = t.scalar(count_of(rows, axes), dtype_of(spread))
        spread = t.emit(unbiased(spread, count, correction, root))
    spread = t.reshape(t.cast(spread, dtype_of(x)), shape)
    return (
        [spread, t.reshape(t.cast(centre_of(t, t.widen(rows), axes), dtype_of(x)), shape)]
        if with_mean
        else spread
    )


converter(aten.var.correction)(partial(_spread, root=False, with_mean=False))
converter(aten.std.correction)(partial(_spread, root=True, with_mean=False))
converter(aten.var_mean.correction)(partial(_spread, root=False, with_mean=True))
converter(aten.std_mean.correction)(partial(_spread, root=True, with_mean=True))


def _quantify(
    t: Translator, x: Tensor, dims: Dims = None, keepdim: bool = False, *, every: bool
) -> Tensor:
    axes = [] if dims is not None and dims == [] else axes_of(x, dims)
    flags = t.cast(x, torch.bool)
    flags = t.emit(R.logical_not(flags)) if every else flags
    found = _reduce(t, R.max, flags, axes, keepdim)
    return t.cast(t.emit(R.logical_not(found)) if every else found, t.result_dtype())


converter(aten.any.default, aten.any.dim, aten.any.dims)(partial(_quantify, every=False))
converter(aten.all.default, aten.all.dim, aten.all.dims)(partial(_quantify, every=True))


def _require_elements(t: Translator, x: Tensor, axes: list[int]) -> None:
    t.checks.require(count_of(x, axes) > 0, "a dimension of size 0 has no extremum", "IndexError")


def extreme(
    t: Translator, x: Tensor, dims: Dims = None, keepdim: bool = False, *, largest: bool
) -> Tensor:
    axes = axes_of(x, dims)
    _require_elements(t, x, axes)
    return _reduce(t, R.max if largest else R.min, x, axes, keepdim)


def arg_extreme(
    t: Translator, x: Tensor, dim: int | None, keepdim: bool, *, largest: bool
) -> Tensor:
    """The first position of the extreme value, or of NaN."""
    result_shape = t.result_shape()
    x = t.reshape(x, [numel_of(x)]) if dim is None else t.at_least_1d(x)
    axis = axis_of(x, dim or 0)
    _require_elements(t, x, [axis])
    return t.reshape(t.emit((R.argmax if largest else R.argmin)(x, axis, keepdim)), result_shape)


def _extreme_and_position(
    t: Translator, x: Tensor, dim: int, keepdim: bool, *, largest: bool
) -> list[Tensor]:
    return [find(t, x, dim, keepdim, largest=largest) for find in (extreme, arg_extreme)]


for _name, _largest in (("max", True), ("min", False)):
    converter(getattr(aten, f"a{_name}").default, getattr(aten, _name).default)(
        partial(extreme, largest=_largest)
    )
    converter(getattr(aten, f"arg{_name}").default)(partial(arg_extreme, largest=_largest))
    converter(getattr(aten, _name).dim)(partial(_extreme_and_position, largest=_largest))


@decomposition(prims.sum.default)
def prims_sum(x: torch.Tensor, dims: list[int], *, output_dtype: None = None) -> torch.Tensor:
    return x.sum(dims, dtype=x.dtype) if dims else x.clone()
