"""Sums, products, moments and extrema along axes."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tvm import relax, te

from ..ir import scalar
from ..ir.emitter import Emitter, compute
from ..ir.scalar import Scalar, Size, ceil_div, index, product, select
from ..ir.tags import AwaitsCorrection
from ..ir.values import Operand, Tensor, dtype_of, is_empty, rank_of, shape_of
from ..ir.windows import zero_outside
from .lowering import Lowering, in_float32, lowers
from .own_operators import NAMESPACE, call_own, define

R = relax.op

# TVM adds terms one by one, where torch adds them in a tree. Past this many, float32 drifts.
_LONGEST_FLOAT32_SUM = 128
_LEVELS_OF_A_DYNAMIC_SUM = 3


def count_of(x: Tensor, axes: Sequence[int]) -> Size:
    return product(shape_of(x)[axis] for axis in axes)


def _axes(call: Any) -> list[int]:
    rank, axes = rank_of(call.args[0]), call.attrs.axis
    return list(range(rank)) if axes is None else sorted(int(axis) % rank for axis in axes)


def _reduced_shape(x: Tensor, axes: list[int], keepdim: bool) -> list[Size]:
    return [1 if a in axes else n for a, n in enumerate(shape_of(x)) if keepdim or a not in axes]


def _reduce(
    e: Lowering, function: Callable[..., Any], x: Tensor, axes: list[int], keepdim: bool
) -> Tensor:
    if not axes:
        return x
    sizes = [shape_of(x)[axis] for axis in axes]
    if is_empty(sizes):
        return e.full(_reduced_shape(x, axes, keepdim), function is R.prod, dtype_of(x))
    return e.or_if_empty(e.stock(function(x, axes, keepdim)), sizes, function is R.prod)


def _is_short(count: Size) -> bool:
    return isinstance(count, int) and count <= _LONGEST_FLOAT32_SUM


def accumulator_dtype(
    dtype: torch.dtype, count: Size, has_float64: bool | None = True
) -> torch.dtype:
    if not dtype.is_floating_point:
        return torch.int64
    is_narrow = dtype is not torch.float64 and (_is_short(count) or has_float64 is False)
    return torch.float32 if is_narrow else torch.float64


def _sum_in_blocks(e: Lowering, x: Tensor, axes: list[int]) -> Tensor:
    """A tree of short sums, for a target that may lack float64."""
    kept = [axis for axis in range(rank_of(x)) if axis not in axes]
    outer, length = [shape_of(x)[axis] for axis in kept], count_of(x, axes)
    x = e.reshape(e.permute(x, [*kept, *axes]), [*outer, length])

    def term(at: list[Scalar], v: Any) -> Scalar:
        step = at[-2] * _LONGEST_FLOAT32_SUM + at[-1]
        return zero_outside(v(*at[:-2], step), [step], [length])

    for _ in range(_LEVELS_OF_A_DYNAMIC_SUM):
        if not _is_short(length):
            blocks = ceil_div(length, _LONGEST_FLOAT32_SUM)
            terms = e.generate("blocks", [*outer, blocks, _LONGEST_FLOAT32_SUM], term, x)
            x, length = _reduce(e, R.sum, terms, [len(outer) + 1], False), blocks
    return _reduce(e, R.sum, x, [len(outer)], False)


def _total(e: Lowering, x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    """A sum, still in the dtype that it was accumulated in."""
    count = count_of(x, axes)
    wide = e.cast(x, accumulator_dtype(dtype_of(x), count, bool(e.traits.has_float64)))
    if dtype_of(wide) is torch.float32 and not _is_short(count):
        return e.reshape(_sum_in_blocks(e, wide, axes), _reduced_shape(x, axes, keepdim))
    total = _reduce(e, R.sum, wide, axes, keepdim)
    return total if dtype_of(x).is_floating_point else e.wrapped(total)


@lowers("sum")
def sum_(e: Lowering, call: Any, x: Tensor) -> Tensor:
    return e.cast(_total(e, x, _axes(call), call.attrs.keepdims), dtype_of(x))


@lowers("prod")
def prod(e: Lowering, call: Any, x: Tensor) -> Tensor:
    wide = e.cast(
        x, accumulator_dtype(dtype_of(x), 0)
    )  # A wider one would not overflow as torch's.
    total = _reduce(e, R.prod, wide, _axes(call), call.attrs.keepdims)
    return e.cast(total if dtype_of(x).is_floating_point else e.wrapped(total), dtype_of(x))


def averaged(e: Lowering, total: Tensor, count: Operand) -> Tensor:
    """A sum has its rounding error already, so it needs no exact division."""
    return e.elementwise("divide", operator.truediv, total, e.scalar(count, dtype_of(total)))


def _mean(e: Lowering, x: Tensor, axes: list[int], keepdim: bool = True) -> Tensor:
    return e.cast(averaged(e, _total(e, x, axes, keepdim), count_of(x, axes)), dtype_of(x))


@lowers("mean")
@in_float32
def mean(e: Lowering, call: Any, x: Tensor) -> Tensor | None:
    return _mean(e, x, _axes(call), call.attrs.keepdims) if dtype_of(x).is_floating_point else None


def _centre(e: Lowering, x: Tensor, axes: list[int], dtype: torch.dtype) -> Tensor:
    """A mean to subtract. That of equal values is exactly theirs, or they would seem to vary."""
    wide = e.cast(x, torch.float64 if e.traits.has_float64 else dtype)
    mean = _mean(e, wide, axes)
    if dtype_of(wide) is dtype_of(x):
        error = _mean(e, e.binary(R.subtract, x, mean), axes)  # NaN if the mean is infinite.
        mean = e.pointwise("centre", lambda m, d: select(scalar.is_nan(d), m, m + d), mean, error)
    return e.cast(mean, dtype)


define("centre", FPurity=True, FInferType=lambda call, _: call.args[1].ty)


def centre(x: Tensor, mean: Tensor, axes: list[int]) -> Any:
    """`mean` again, which keeps its axes, as torch's norms and `var_mean` find it."""
    return call_own("centre", x, mean, axis=axes)


@lowers(f"{NAMESPACE}.centre")
def _own_centre(e: Lowering, call: Any, x: Tensor, _rough: Tensor) -> Tensor:
    return _centre(e, x, [int(axis) for axis in call.attrs["axis"]], dtype_of(x))


def half_square(deviation: Scalar) -> Scalar:
    """A sum of whole squares could overflow where eager's, rounded otherwise, just fits."""
    return deviation * deviation * scalar.like(deviation, 0.5)


def moments(
    e: Lowering, x: Tensor, axes: list[int], dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The deviations, variance and mean, in float32 or float64."""
    mean = _centre(e, x, axes, dtype)
    x = e.cast(x, dtype)
    # With one reader each, the two subtractions are never stored.
    half = _mean(e, e.pointwise("half_square", lambda v, m: half_square(v - m), x, mean), axes)
    return e.binary(R.subtract, x, mean), e.binary(R.add, half, half), mean


def _spread(e: Lowering, call: Any, x: Tensor, *, root: bool) -> Tensor:
    # Like torch, this works in float64, where the squares of float32 values do not overflow.
    wide = dtype_of(x) if e.traits.has_float64 is False else torch.float64
    variance = e.reshape(moments(e, x, _axes(call), wide)[1], shape_of(call))
    spread = e.emit(R.sqrt(variance)) if root else variance
    if wide is dtype_of(x):
        return spread
    return e.pointwise(
        "round", lambda v: v.astype("float32"), spread, attrs=AwaitsCorrection().attrs()
    )


lowers("variance")(in_float32(partial(_spread, root=False)))
lowers("std")(in_float32(partial(_spread, root=True)))

define("unbiased", FPurity=True, FInferType=lambda call, _: call.args[0].ty)


def unbiased(spread: Tensor, count: Tensor, correction: float, root: bool) -> Any:
    """Relax divides by the count. Torch divides by the degrees of freedom, and then rounds."""
    return call_own("unbiased", spread, count, correction=float(correction), root=root)


@lowers(f"{NAMESPACE}.unbiased")
def _unbiased(e: Lowering, call: Any, spread: Tensor, count: Tensor) -> Tensor:
    wide = e.unrounded(spread, AwaitsCorrection)
    terms = e.cast(count, dtype_of(wide))
    freedom = e.emit(R.nn.relu(e.binary(R.subtract, terms, call.attrs["correction"])))
    ratio = e.binary(R.divide, terms, freedom)
    factor = e.emit(R.sqrt(ratio)) if call.attrs["root"] else ratio
    return e.cast(e.binary(R.multiply, wide, factor), dtype_of(spread))


def order_keys(
    e: Emitter, x: Tensor, *, nan_is_largest: bool = True, merge_zeros: bool = False
) -> Tensor:
    """Integers in the order of `x`. TVM's own float maximum loses NaN and -inf."""
    if not dtype_of(x).is_floating_point:
        return e.cast(x, torch.uint8) if dtype_of(x) is torch.bool else x

    def key(value: Scalar) -> Scalar:
        ordered = scalar.order_key(value, nan_is_largest=nan_is_largest)
        return select(ordered.equal(-1), 0, ordered) if merge_zeros else ordered

    return e.pointwise("order_key", key, e.widen(x))


def from_order_keys(e: Emitter, keys: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        keys = e.pointwise("from_order_key", scalar.from_order_key, keys)
    return e.cast(keys, dtype)


def _extreme(function: Callable[..., Any], e: Lowering, call: Any, x: Tensor) -> Tensor:
    keys = order_keys(e, x, nan_is_largest=function is R.max)
    return from_order_keys(
        e, _reduce(e, function, keys, _axes(call), call.attrs.keepdims), dtype_of(x)
    )


def _first_extreme(function: Callable[..., Any], e: Lowering, call: Any, x: Tensor) -> Tensor:
    """The first position of the extreme value, or of NaN."""
    x = e.reshape(x, [product(shape_of(x))]) if call.attrs.axis is None else x
    axis = int(call.attrs.axis or 0) % rank_of(x)
    keys = order_keys(e, x, nan_is_largest=function is R.max, merge_zeros=True)
    best, length = _reduce(e, function, keys, [axis], True), index(shape_of(x)[axis])

    def describe(candidates: Any, winner: Any) -> Any:
        k = te.reduce_axis((index(0), length), "k")

        def first(at: list[Scalar]) -> Scalar:
            wins = candidates(*scalar.replaced(at, axis, k.var)).equal(winner(*at))
            return te.min(select(wins, k.var, length), axis=k)

        return compute(winner.shape, first, "first_extreme")

    return e.reshape(e.kernel("first_extreme", describe, keys, best), shape_of(call))


for _name in ("max", "min"):
    lowers(_name)(partial(_extreme, getattr(R, _name)))
    lowers(f"arg{_name}")(partial(_first_extreme, getattr(R, _name)))
