"""`pow`, with the shortcuts that torch takes for some exponents. They differ at -inf and -0.0."""

from functools import partial

import torch

from ..tir.scalar import libm, like, select, share
from ..translator import arithmetic
from ..translator.division import float_division
from ._prelude import (
    Operand,
    R,
    Scalar,
    Tensor,
    Translator,
    aten,
    converter,
    dtype_of,
    prims,
    shape_of,
)


def _by_squaring(t: Translator, base: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return base
    half = _by_squaring(t, base, exponent // 2)
    square = arithmetic.multiply(t, half, half)
    return arithmetic.multiply(t, square, base) if exponent % 2 else square


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    base, exponent = share(base), share(exponent)
    result, square = like(base, 1), base
    for bit in range(exponent.ty.dtype.bits - 1):
        result = share(result * select(((exponent >> bit) & 1).equal(1), square, 1))
        square = share(square * square)
    unit = select((exponent & 1).equal(1), base, 1)
    return select(exponent < 0, select(base.equal(1) | base.equal(-1), unit, 0), result)


@converter(aten.pow.Tensor_Tensor, aten.pow.Scalar, prims.pow.default)
def power(t: Translator, base: Operand, exponent: Operand) -> Tensor:
    base, exponent = t._promote_binary_operands(base, exponent)
    dtype = dtype_of(base)
    if dtype.is_floating_point:
        return t.cast(
            t.pointwise("pow", partial(libm, "pow"), t.widen(base), t.widen(exponent)), dtype
        )
    wide = torch.promote_types(dtype, torch.int32)
    result = t.pointwise("pow", _integer_power, t.cast(base, wide), t.cast(exponent, wide))
    return t.cast(t.wrapped(result), dtype)


@converter(aten.pow.Tensor_Scalar)
def scalar_power(t: Translator, base: Tensor, exponent: Operand) -> Tensor:
    if not isinstance(exponent, int | float):
        return power(t, base, exponent)
    x, _ = t._promote_binary_operands(base, exponent)
    dtype = dtype_of(x)
    if exponent == 0:
        return t.full(shape_of(x), 1, dtype)
    if not dtype.is_floating_point or exponent == 1:
        return _by_squaring(t, x, int(exponent))
    if dtype is torch.float16 or exponent not in (2, 3, -2, -1, 0.5, -0.5):
        return power(t, x, exponent)
    if abs(exponent) == 0.5:
        return t.cast(t.emit((R.sqrt if exponent > 0 else R.rsqrt)(t.widen(x))), dtype)
    result = _by_squaring(t, x, abs(int(exponent)))
    return result if exponent > 0 else float_division(t, t.scalar(1, dtype), result, None)


@converter(aten.square.default)
def square(t: Translator, x: Tensor) -> Tensor:
    return scalar_power(t, x, 2)
