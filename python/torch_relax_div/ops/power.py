"""`pow`, with the shortcuts that torch takes for some exponents. They differ at -inf and -0.0."""

from functools import partial
from typing import Any

import torch
from tvm import tirx

from ..tir.code import load
from ..tir.function import LaneCode
from ..tir.scalar import libm, like, select
from ..translator import arithmetic
from ..translator.division import float_division
from ._prelude import Operand, R, Tensor, Translator, aten, converter, dtype_of, prims, shape_of


def _by_squaring(t: Translator, base: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return base
    half = _by_squaring(t, base, exponent // 2)
    square = arithmetic.multiply(t, half, half)
    return arithmetic.multiply(t, square, base) if exponent % 2 else square


def _integer_power(t: Translator, base: Tensor, exponent: Tensor) -> Tensor:
    (base, exponent), shape = t.align(base, exponent)

    def write(code: LaneCode, bases: Any, exponents: Any, result: Any) -> None:
        with code.lanes(shape) as at:
            x, n = load(bases, at), load(exponents, at)
            # A negative power is 0, except of 1 and -1, where only its parity counts.
            total = code.cell(select(tirx.all(n < 0, x != 1, x != -1), like(x, 0), 1))
            square, remaining = code.cell(x), code.cell(select(n < 0, n & 1, n))
            with code.repeat_while(remaining.value > 0):
                total.set(total.value * select((remaining.value & 1) > 0, square.value, 1))
                square.set(square.value * square.value)
                remaining.set(remaining.value >> 1)
            code.store(result, at, total.value)

    operands = [t.broadcast_to(x, shape) for x in (base, exponent)]
    return t.procedure("pow", write, operands, [(shape, dtype_of(base))])[0]


@converter(aten.pow.Tensor_Tensor, aten.pow.Scalar, prims.pow.default)
def power(t: Translator, base: Operand, exponent: Operand) -> Tensor:
    base, exponent = t._promote_binary_operands(base, exponent)
    dtype = dtype_of(base)
    if dtype.is_floating_point:
        # CUDA's default `powf` is NaN for any negative base. Fast math leaves float64 alone.
        operands = (t.cast(x, torch.float64) for x in (base, exponent))
        return t.cast(t.pointwise("pow", partial(libm, "pow"), *operands), dtype)
    wide = torch.promote_types(dtype, torch.int32)
    result = _integer_power(t, t.cast(base, wide), t.cast(exponent, wide))
    return t.cast(result, dtype)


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
