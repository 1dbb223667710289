"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tvm import tirx

from ..tir import scalar
from ..tir.scalar import select
from ..translator import arithmetic
from ._prelude import R, Scalar, Tensor, Translator, aten, converter, dtype_of, prims, shape_of


def in_float(t: Translator, x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a function in float32 or float64, and rounds to the recorded dtype once."""
    dtype = t.result_dtype()
    return t.cast(apply(t.widen(t.cast(x, dtype))), dtype)


def float_function(*operators: Any) -> Callable[[Callable[..., Scalar]], Callable[..., Scalar]]:
    """Registers a scalar function of a float, followed by the operator's other arguments."""

    def register(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
        name = operators[0].overloadpacket.__name__

        @converter(*operators)
        def convert(t: Translator, x: Tensor, *options: Any) -> Tensor:
            return in_float(t, x, partial(t.pointwise, name, lambda v: function(v, *options)))

        return function

    return register


def _relax_function(operator: Callable[..., Any], t: Translator, x: Tensor) -> Tensor:
    return in_float(t, x, lambda wide: t.emit(operator(wide)))


def _rounding(operator: Callable[..., Any], t: Translator, x: Tensor) -> Tensor:
    return _relax_function(operator, t, x) if dtype_of(x).is_floating_point else x


def _with_prim(name: str) -> list[Any]:
    return [getattr(space, name).default for space in (aten, prims) if hasattr(space, name)]


for _name in ("cos", "erf", "exp", "log", "rsqrt", "sigmoid", "sin", "sqrt"):
    converter(*_with_prim(_name))(partial(_relax_function, getattr(R, _name)))
for _name in ("ceil", "floor", "round", "trunc"):
    converter(*_with_prim(_name))(partial(_rounding, getattr(R, _name)))
# TVM lacks these, or builds them from `exp` and `log` and so loses the digits of small results.
for _name in (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erfc", "exp2", "expm1"),
    *("lgamma", "log10", "log1p", "log2", "sinh", "tan", "tanh"),
):
    float_function(*_with_prim(_name))(partial(scalar.libm, _name))


@float_function(aten.round.decimals)
def round_decimals(x: Scalar, decimals: int) -> Scalar:
    scale = scalar.like(x, 10.0 ** abs(decimals))
    if decimals < 0:
        return tirx.nearbyint(scalar.divide(x, scale)) * scale
    return scalar.divide(tirx.nearbyint(x * scale), scale)


@float_function(aten.angle.default)
def angle(x: Scalar) -> Scalar:
    return select(x < 0, math.pi, select(scalar.is_nan(x), x, 0))


@float_function(aten.frac.default)
def frac(x: Scalar) -> Scalar:
    return x - tirx.trunc(x)


@converter(aten.neg.default, aten.negative.default, prims.neg.default)
def neg(t: Translator, x: Tensor) -> Tensor:
    return arithmetic.negative(t, x)


@converter(aten.abs.default, prims.abs.default)
def absolute(t: Translator, x: Tensor) -> Tensor:
    dtype = dtype_of(x)
    if dtype.is_floating_point:
        return t.astype(t.emit(R.abs(t.widen(x))), dtype)
    if not dtype.is_signed:
        return x
    return t.where(t.binary(R.less, x, t.scalar(0, dtype)), arithmetic.negative(t, x), x)


@converter(aten.sign.default, aten.sgn.default, prims.sign.default)
def sign(t: Translator, x: Tensor) -> Tensor:
    if dtype_of(x) is torch.bool:
        return x

    def sign_of(v: Scalar) -> Scalar:
        return (v > 0).astype("int32") - (v < 0).astype("int32")

    return t.astype(t.pointwise("sign", sign_of, t.widen(x)), dtype_of(x))


@converter(aten.signbit.default, prims.signbit.default)
def signbit(t: Translator, x: Tensor) -> Tensor:
    if not dtype_of(x).is_signed:
        return t.full(shape_of(x), False, torch.bool)
    return t.pointwise("signbit", lambda v: scalar.to_bits(v) < 0, t.widen(x))


def _classify(
    test: Callable[[Scalar], Scalar], of_integers: bool, t: Translator, x: Tensor
) -> Tensor:
    if not dtype_of(x).is_floating_point:
        return t.full(shape_of(x), of_integers, torch.bool)
    return t.pointwise("classify", test, t.widen(x))


def _infinity(v: Scalar) -> Scalar:
    return scalar.like(v, float("inf"))


converter(aten.isnan.default)(partial(_classify, tirx.isnan, False))
converter(aten.isinf.default)(partial(_classify, lambda v: tirx.abs(v) >= _infinity(v), False))
converter(aten.isfinite.default, prims.isfinite.default)(
    partial(_classify, lambda v: tirx.abs(v) < _infinity(v), True)
)


@converter(aten.logical_not.default)
def logical_not(t: Translator, x: Tensor) -> Tensor:
    return arithmetic.logical_not(t, t.cast(x, torch.bool))


@converter(aten.bitwise_not.default, prims.bitwise_not.default)
def bitwise_not(t: Translator, x: Tensor) -> Tensor:
    return t.binary(R.bitwise_xor, x, t.scalar(-1, dtype_of(x)))


@converter(aten.frexp.Tensor)
def frexp(t: Translator, x: Tensor) -> list[Tensor]:
    wide = t.widen(x)

    def is_regular(v: Scalar) -> Scalar:
        return (tirx.abs(v) > 0) & (tirx.abs(v) < _infinity(v))

    def exponent_of(v: Scalar) -> Scalar:
        return select(is_regular(v), scalar.libm("logb", v) + 1, 0).astype("int32")

    exponent = t.pointwise("exponent", exponent_of, wide)
    mantissa = t.pointwise("mantissa", lambda v, e: scalar.libm("ldexp", v, 0 - e), wide, exponent)
    return [t.astype(mantissa, dtype_of(x)), exponent]
