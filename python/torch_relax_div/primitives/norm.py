"""Normalisation layers and softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tvm import relax, te, tirx

from ..ir.emitter import Emitter, compute
from ..ir.scalar import Scalar, Size, index, like, product, replaced, select
from ..ir.values import Tensor, constant, dtype_of, rank_of, shape_of
from .lowering import Lowering, in_float32, lowers
from .reduction import averaged, half_square, moments

R = relax.op

# The terms of these sums are alike in size, so float32 holds more of them.
LONGEST_FLOAT32_ROW = 8192


def _is_short(length: Size) -> bool:
    return isinstance(length, int) and length <= LONGEST_FLOAT32_ROW


def _inverse_deviation(e: Lowering, variance: Tensor, epsilon: float) -> Tensor:
    return e.emit(R.rsqrt(e.binary(R.add, variance, epsilon)))


def _standardised(e: Lowering, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    deviation, variance, _ = moments(e, x, axes, dtype_of(x))
    return e.binary(R.multiply, deviation, _inverse_deviation(e, variance, epsilon))


def _affine(e: Lowering, attrs: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x = e.binary(R.multiply, x, weight) if attrs.scale else x
    return e.binary(R.add, x, bias) if attrs.center else x


def _along(e: Lowering, x: Tensor, axis: int, *vectors: Tensor) -> list[Tensor]:
    """Vectors that broadcast along one axis of `x`."""
    return [e.reshape(v, [*shape_of(v), *[1] * (rank_of(x) - 1 - axis)]) for v in vectors]


def _layer_norm_kernel(
    first: int, epsilon: float, has_float64: bool, x: Any, weight: Any, bias: Any
) -> Any:
    """The mean of a constant row has to be that constant, or the row is all rounding error."""
    rows, row = list(x.shape)[:first], list(x.shape)[first:]
    count = index(product(row))

    def average(name: str, term: Callable[..., Scalar]) -> Callable[..., Scalar]:
        axes = [te.reduce_axis((index(0), size), "k") for size in row]
        total = compute(rows, lambda at: te.sum(term(at, [k.var for k in axes]), axis=axes), name)
        return lambda at: total(*at) / count.astype(total.dtype)

    def deviation(at: list[Scalar], steps: list[Scalar]) -> Scalar:
        rough = mean(at).astype("float32")
        rest = (mean(at) - rough.astype("float64")).astype("float32") if has_float64 else error(at)
        return x(*at, *steps) - rough - rest

    def element(at: list[Scalar]) -> Scalar:
        half = half_variance(at[:first])
        scale = tirx.rsqrt(half + half + like(half, epsilon))
        return deviation(at[:first], at[first:]) * scale * weight(*at[first:]) + bias(*at[first:])

    mean = average("sums", lambda at, k: x(*at, *k).astype("float64" if has_float64 else "float32"))
    if not has_float64:
        error = average("errors", lambda at, k: x(*at, *k) - mean(at))
    half_variance = average("squares", lambda *at: half_square(deviation(*at)))
    return compute(list(x.shape), element, "layer_norm")


@lowers("nn.layer_norm")
@in_float32
def layer_norm(e: Lowering, call: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
    rank, attrs = rank_of(x), call.attrs
    axes, first = [int(axis) % rank for axis in attrs.axes], rank - len(attrs.axes)
    if axes != list(range(first, rank)):
        return None
    is_usual = dtype_of(x) is torch.float32 and attrs.center and attrs.scale
    if is_usual and _is_short(product(shape_of(x)[first:])):
        describe = partial(_layer_norm_kernel, first, attrs.epsilon, bool(e.traits.has_float64))
        return e.kernel("layer_norm", describe, x, weight, bias)
    return _affine(e, attrs, _standardised(e, x, axes, attrs.epsilon), weight, bias)


@lowers("nn.group_norm")
@in_float32
def group_norm(e: Lowering, call: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    attrs, shape = call.attrs, shape_of(x)
    axis, groups = int(attrs.channel_axis) % len(shape), int(attrs.num_groups)
    split = e.reshape(x, [*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]])
    axes = {a + (a >= axis) for a in (axis, *(int(a) % len(shape) for a in attrs.axes))}
    result = e.reshape(_standardised(e, split, sorted(axes), attrs.epsilon), shape)
    return _affine(e, attrs, result, *_along(e, x, axis, weight, bias))


def _scale_and_shift(e: Lowering, attrs: Any, *operands: Tensor) -> list[Tensor]:
    known: list[Any] = list(map(e.contents, operands))
    if attrs.scale and attrs.center and all(x is not None for x in known):  # Quicker to build.
        weight, bias, mean, variance = known
        scale = (variance + attrs.epsilon).sqrt().reciprocal() * weight
        return [constant(scale), constant(bias - scale * mean)]
    weight, bias, mean, variance = operands
    scale = _inverse_deviation(e, variance, attrs.epsilon)
    scale = e.binary(R.multiply, scale, weight) if attrs.scale else scale
    shift = e.binary(R.multiply, e.emit(R.negative(scale)), mean)
    return [scale, e.binary(R.add, shift, bias) if attrs.center else shift]


@lowers("nn.batch_norm")
def batch_norm(e: Lowering, call: Any, *operands: Tensor) -> Any:
    attrs, (x, weight, bias, mean, variance) = call.attrs, map(e.widen, operands)
    axis, running = int(attrs.axis) % rank_of(x), list(operands[3:])
    if attrs.training:
        others = [a for a in range(rank_of(x)) if a != axis]
        deviation, spread, centre = moments(e, x, others, dtype_of(x))
        result = e.binary(R.multiply, deviation, _inverse_deviation(e, spread, attrs.epsilon))
        result = _affine(e, attrs, result, *_along(e, x, axis, weight, bias))
        for n, (old, new) in enumerate(((mean, centre), (variance, spread))):
            step = e.binary(R.subtract, e.reshape(new, shape_of(old)), old)
            moved = e.binary(R.add, old, e.binary(R.multiply, step, attrs.momentum))
            running[n] = e.cast(moved, dtype_of(running[n]))
    else:
        # One multiplication and one addition, as in eager. They can ride on a convolution.
        scale, shift = _along(e, x, axis, *_scale_and_shift(e, attrs, weight, bias, mean, variance))
        result = e.binary(R.add, e.binary(R.multiply, x, scale), shift)
    return e.emit(relax.Tuple([e.cast(result, dtype_of(operands[0])), *running]))


def softmax_kernel(
    e: Emitter,
    x: Tensor,
    axis: int,
    *,
    log: bool = False,
    safe: bool = False,
    is_long: bool = False,
) -> Tensor:
    """Of a float32 or float64 tensor. `safe` makes a row of -inf zero instead of NaN."""
    shape, dtype = shape_of(x), str(x.ty.dtype)

    def describe(v: Any) -> Any:
        def along(name: str, reducer: Any, term: Any) -> Any:
            k = te.reduce_axis((index(0), index(shape[axis])), "k")
            return compute(
                replaced(shape, axis, 1),
                lambda at: reducer(term(replaced(at, axis, k.var)), axis=k),
                name,
            )

        def row(at: list[Scalar]) -> list[Scalar]:
            return replaced(at, axis, index(0))

        # The maximum is at least the lowest finite number, so a row of -inf sums to zero.
        top = along("top", te.max, lambda at: v(*at))
        powers = compute(shape, lambda at: tirx.exp(v(*at) - top(*row(at))), "powers")
        sums = along("sums", te.sum, lambda at: powers(*at).astype("float64" if is_long else dtype))

        def normaliser(at: list[Scalar]) -> Scalar:
            total = sums(*at).astype(dtype)
            if log:
                return tirx.log(total)
            return select(total <= 0, 0, like(total, 1) / total) if safe else like(total, 1) / total

        scale = compute(replaced(shape, axis, 1), normaliser, "scale")
        if log:
            return compute(
                shape, lambda at: v(*at) - top(*row(at)) - scale(*row(at)), "log_softmax"
            )
        return compute(shape, lambda at: powers(*at) * scale(*row(at)), "softmax")

    return e.kernel("softmax", describe, x)


def safe_softmax(e: Emitter, x: Tensor, axis: int) -> Tensor:
    """In Relax's operators. A row of -inf gives zeros."""
    is_hidden = e.binary(R.equal, e.emit(R.max(x, [axis], True)), -math.inf)
    return e.where(is_hidden, e.scalar(0, dtype_of(x)), e.emit(R.nn.softmax(x, axis)))


def _softmax(e: Lowering, call: Any, x: Tensor, *, log: bool) -> Tensor | None:
    axis = int(call.attrs.axis) % rank_of(x)
    if _is_short(shape_of(x)[axis]):
        return None
    if e.traits.has_float64:
        return softmax_kernel(e, x, axis, log=log, is_long=True)
    shifted = e.binary(R.subtract, x, e.emit(R.max(x, [axis], True)))
    powers = e.emit(R.exp(shifted))
    total = e.emit(R.sum(powers, [axis], True))
    if log:
        return e.binary(R.subtract, shifted, e.emit(R.log(total)))
    return averaged(e, powers, total)


lowers("nn.softmax")(in_float32(partial(_softmax, log=False)))
lowers("nn.log_softmax")(in_float32(partial(_softmax, log=True)))
