"""The division family on operands of one dtype, bit for bit as torch's scalar CPU kernels."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from tvm import relax, tirx

from ..dtypes import HALVES
from ..tir import scalar
from ..tir.scalar import Scalar, like, select, share
from . import arithmetic
from .emitter import Emitter
from .values import Tensor, constant_value, dtype_of

R = relax.op

_INTEGER_OPERATORS = {
    "trunc": R.divide,
    "floor": R.floor_divide,
    "fmod": R.mod,
    "remainder": R.floor_mod,
}


def integer_division(t: Emitter, a: Tensor, b: Tensor, mode: str) -> Tensor:
    """A divisor of 0, or of -1 under the smallest integer, would trap. Neither is divided by."""
    dtype, divide = dtype_of(a), _INTEGER_OPERATORS[mode]
    known = constant_value(b)
    maybe_zero = known is None or bool((known == 0).any())
    maybe_minus_one = dtype.is_signed and (known is None or bool((known == -1).any()))

    divisor, one = b, t.scalar(1, dtype)
    if maybe_zero:
        is_zero = t.binary(R.equal, b, t.scalar(0, dtype))
        divisor = t.where(is_zero, one, divisor)
        # A zero that divides nothing, because the dividend is empty, is no error.
        has_elements = scalar.product(t.align(a, b)[1]) > 0
        t.checks.fail_if_any(
            lambda: (
                is_zero
                if t.symbols.proves(has_elements)
                else t.binary(R.bitwise_and, is_zero, t.scalar(has_elements, torch.bool))
            ),
            "ZeroDivisionError",
            "integer division or modulo by zero",
        )
    if not maybe_minus_one:
        return t.binary(divide, a, divisor)
    is_minus_one = t.binary(R.equal, b, t.scalar(-1, dtype))
    result = t.binary(divide, a, t.where(is_minus_one, one, divisor))
    if mode in ("fmod", "remainder"):
        return result
    return t.where(is_minus_one, arithmetic.negative(t, a), result)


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
        plain = scalar.divide(x, y)
        return select(
            y.equal(0), plain, select(quotient.equal(0), scalar.signed_zero(plain), nearest)
        )

    remainder = step(tirx.truncmod, a, b)
    quotient = step(scalar.divide, step(operator.sub, a, remainder), b)
    quotient = step(lambda q, r, y: select(_wrong_sign(r, y), q - 1, q), quotient, remainder, b)
    floor = step(tirx.floor, quotient)
    fraction = step(operator.sub, quotient, floor)
    nearest = step(lambda whole, rest: select(rest > 0.5, whole + 1, whole), floor, fraction)
    return step(result, a, b, quotient, nearest)


def _floor_divide_in_one_kernel(a: Scalar, b: Scalar) -> Scalar:
    a, b = share(a), share(b)
    if scalar.kind(a) == "float32":
        # CUDA would flush a subnormal remainder. Scaling both operands leaves the quotient alone.
        is_tiny = (tirx.abs(b) < 2.0**-60) & (tirx.abs(a) < 2.0**60)
        scale = share(select(is_tiny, like(a, 2.0**60), 1))
        a, b = share(a * scale), share(b * scale)
    return _floor_divide(a, b, lambda function, *values: share(function(*values)))


def float_division(t: Emitter, a: Tensor, b: Tensor, mode: str | None) -> Tensor:
    """With 16-bit operands, each step is done in float32 and rounded."""
    dtype = dtype_of(a)
    a, b = t.widen(a), t.widen(b)

    def rounded_step(function: Callable[..., Scalar], *values: Tensor) -> Tensor:
        # `share` keeps the steps apart, where TVM would cancel terms between them.
        result = t.pointwise("floor_divide_step", lambda *x: function(*map(share, x)), *values)
        return t.widen(t.cast(result, dtype))

    if mode == "floor" and dtype in HALVES:
        return t.astype(_floor_divide(a, b, rounded_step), dtype)
    if mode == "floor":
        return t.pointwise("float_floor_divide", _floor_divide_in_one_kernel, a, b)
    if mode == "remainder":
        return t.cast(t.pointwise("float_remainder", _remainder, a, b), dtype)
    if mode == "fmod":
        return t.cast(t.binary(R.mod, a, b), dtype)
    if mode is None:
        return t.cast(t.binary(R.divide, a, b), dtype)
    # CUDA's default float32 quotient is approximate, and would truncate 148 / 37 to 3. The float64
    # quotient rounds to the exact float32 one.
    quotient = t.binary(R.divide, t.cast(a, torch.float64), t.cast(b, torch.float64))
    return t.cast(t.emit(R.trunc(t.widen(t.cast(quotient, dtype)))), dtype)
