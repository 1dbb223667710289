"""The division family on operands of one dtype, bit for bit as torch's scalar CPU kernels."""

from collections.abc import Callable
from functools import partial

import torch
from tvm import relax, tirx

from ..tir import scalar
from ..tir.scalar import Scalar, copy_sign, like, select, share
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
    """The processor traps on a divisor of 0, and of -1 under the smallest integer. Neither reaches it."""
    dtype, operator = dtype_of(a), _INTEGER_OPERATORS[mode]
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
        return t.binary(operator, a, divisor)
    is_minus_one = t.binary(R.equal, b, t.scalar(-1, dtype))
    result = t.binary(operator, a, t.where(is_minus_one, one, divisor))
    if mode in ("fmod", "remainder"):
        return result
    return t.where(is_minus_one, arithmetic.negative(t, a), result)


def _wrong_sign(remainder: Scalar, divisor: Scalar) -> Scalar:
    return ((remainder < 0) & (divisor > 0)) | ((remainder > 0) & (divisor < 0))


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    b = share(b)
    remainder = share(tirx.truncmod(a, b))
    return select(_wrong_sign(remainder, b), remainder + b, remainder)


def _floor_divide(a: Scalar, b: Scalar, rounded: Callable[[Scalar], Scalar]) -> Scalar:
    """Python's `//`. The floor of `a / b` is not it: that makes `1 // 0.1` ten."""
    a, b = share(a), share(b)
    remainder = share(tirx.truncmod(a, b))
    quotient = rounded(scalar.divide(rounded(a - remainder), b))
    quotient = share(select(_wrong_sign(remainder, b), rounded(quotient - 1), quotient))
    floor = share(tirx.floor(quotient))
    nearest = select(rounded(quotient - floor) > 0.5, rounded(floor + 1), floor)
    plain = share(scalar.divide(a, b))
    signed = select(quotient.equal(0), copy_sign(like(a, 0.0), plain), nearest)
    return select(b.equal(0), plain, signed)


_ROUNDINGS: dict[torch.dtype, Callable[[Scalar], Scalar]] = {
    torch.float16: lambda value: share(value.astype("float16").astype("float32")),
    torch.bfloat16: lambda value: share(scalar.round_to_bfloat16(share(value))),
}


def float_division(t: Emitter, a: Tensor, b: Tensor, mode: str | None) -> Tensor:
    """With 16-bit operands, each step is done in float32 and rounded."""
    dtype = dtype_of(a)
    a, b = t.widen(a), t.widen(b)
    if mode == "floor":
        kernel = partial(_floor_divide, rounded=_ROUNDINGS.get(dtype, share))
        return t.cast(t.pointwise("float_floor_divide", kernel, a, b), dtype)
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
