"""The division family, bit for bit as torch's scalar CPU kernels."""

import operator
from collections.abc import Callable
from typing import Any

from tvm import relax, tirx

from ..dtypes import HALVES
from ..ir import scalar
from ..ir.scalar import Scalar, select, share
from ..ir.values import Tensor, dtype_of
from .arithmetic import binary
from .lowering import Lowering

R = relax.op


def _integer_division(e: Lowering, divide: Callable[..., Scalar], a: Tensor, b: Tensor) -> Tensor:
    """A divisor of 0, or of -1 under the smallest integer, would trap. Neither is divided by."""
    known, one, divisor = e.contents(b), e.scalar(1, dtype_of(b)), b
    if known is None or bool((known == 0).any()):
        divisor = e.where(e.binary(R.equal, b, 0), one, divisor)
    if not dtype_of(b).is_signed or (known is not None and not bool((known == -1).any())):
        return e.elementwise(divide.__name__, divide, a, divisor)
    is_minus_one = e.binary(R.equal, b, -1)
    result = e.elementwise(divide.__name__, divide, a, e.where(is_minus_one, one, divisor))
    if divide in (tirx.truncmod, tirx.floormod):
        return result
    return e.where(is_minus_one, e.emit(R.negative(a)), result)


def _wrong_sign(remainder: Scalar, divisor: Scalar) -> Scalar:
    return ((remainder < 0) & (divisor > 0)) | ((remainder > 0) & (divisor < 0))


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    b = share(b)
    remainder = share(tirx.truncmod(a, b))
    return select(_wrong_sign(remainder, b), remainder + b, remainder)


def _floor_divide(a: Any, b: Any, step: Callable[..., Any]) -> Any:
    """Python's `//`. The floor of `a / b` is not it: that makes `1 // 0.1` ten.

    `step(function, *values)` applies a scalar function and rounds its result.
    """

    def result(x: Scalar, y: Scalar, quotient: Scalar, nearest: Scalar) -> Scalar:
        plain = x / y
        return select(
            y.equal(0), plain, select(quotient.equal(0), scalar.signed_zero(plain), nearest)
        )

    remainder = step(tirx.truncmod, a, b)
    quotient = step(operator.truediv, step(operator.sub, a, remainder), b)
    quotient = step(lambda q, r, y: select(_wrong_sign(r, y), q - 1, q), quotient, remainder, b)
    floor = step(tirx.floor, quotient)
    fraction = step(operator.sub, quotient, floor)
    nearest = step(lambda whole, rest: select(rest > 0.5, whole + 1, whole), floor, fraction)
    return step(result, a, b, quotient, nearest)


def floor_divide_stepwise(a: Scalar, b: Scalar) -> Scalar:
    return _floor_divide(share(a), share(b), lambda function, *values: share(function(*values)))


@binary("divide")
def divide(e: Lowering, _call: Any, a: Tensor, b: Tensor) -> Tensor:
    if not dtype_of(a).is_floating_point:
        return _integer_division(e, tirx.truncdiv, a, b)
    return e.cast(e.elementwise("divide", operator.truediv, e.widen(a), e.widen(b)), dtype_of(a))


@binary("floor_divide")
def floor_divide(e: Lowering, _call: Any, a: Tensor, b: Tensor) -> Tensor:
    dtype = dtype_of(a)
    if not dtype.is_floating_point:
        return _integer_division(e, tirx.floordiv, a, b)
    if dtype not in HALVES:
        return e.pointwise("floor_divide", floor_divide_stepwise, a, b)

    def rounded_step(function: Callable[..., Scalar], *values: Tensor) -> Tensor:
        # `share` keeps the steps apart, where TVM would cancel terms between them.
        result = e.pointwise("floor_divide_step", lambda *x: function(*map(share, x)), *values)
        return e.widen(e.cast(result, dtype))

    return e.cast(_floor_divide(e.widen(a), e.widen(b), rounded_step), dtype)


@binary("mod")
def fmod(e: Lowering, _call: Any, a: Tensor, b: Tensor) -> Tensor:
    if not dtype_of(a).is_floating_point:
        return _integer_division(e, tirx.truncmod, a, b)
    return e.cast(e.elementwise("fmod", tirx.truncmod, e.widen(a), e.widen(b)), dtype_of(a))


@binary("floor_mod")
def remainder(e: Lowering, _call: Any, a: Tensor, b: Tensor) -> Tensor:
    if not dtype_of(a).is_floating_point:
        return _integer_division(e, tirx.floormod, a, b)
    return e.cast(e.pointwise("remainder", _remainder, e.widen(a), e.widen(b)), dtype_of(a))
