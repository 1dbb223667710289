"""Elementary functions, activations and powers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tvm import relax, tirx

from ..ir.code import load
from ..ir.function import LaneCode
from ..ir.scalar import Scalar, bits_kind, kind, libm, like, literal, polynomial, select, to_bits
from ..ir.values import Tensor, dtype_of
from .arithmetic import binary
from .lowering import Lowering, as_in_tvm, in_float32, lowers

R = relax.op

_TANH_SERIES = [-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1]

lowers(
    *("ceil", "cos", "erf", "exp", "floor", "log", "round", "rsqrt", "sigmoid", "sin", "sqrt"),
    *("trunc", "nn.gelu", "nn.gelu_tanh", "nn.silu"),
)(in_float32(as_in_tvm))


def _from_libm(name: str, e: Lowering, _call: Any, *operands: Tensor) -> Tensor | None:
    """On a CPU, TVM builds these from `exp` and `log`, and so loses the digits of small results."""
    return None if e.traits.has_libm is False else e.pointwise(name, partial(libm, name), *operands)


for _name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "sinh", "tan"):
    lowers(_name)(in_float32(partial(_from_libm, _name)))


def _portable_tanh(x: Scalar) -> Scalar:
    return select(tirx.abs(x) < like(x, 0.25), x * polynomial(x * x, _TANH_SERIES), tirx.tanh(x))


@lowers("tanh")
@in_float32
def tanh(e: Lowering, call: Any, x: Tensor) -> Tensor | None:
    if e.traits.has_libm or dtype_of(x) is torch.float64:
        return _from_libm("tanh", e, call, x)
    return e.pointwise("tanh", _portable_tanh, x)


def _magnitude(v: Scalar) -> Scalar:
    return to_bits(tirx.abs(v))


def _infinity(v: Scalar) -> Scalar:
    """Its bits, since TVM's C and WGSL have no literal for it."""
    return literal(0xFF << 23 if kind(v) == "float32" else 0x7FF << 52, bits_kind(v))


def _classify(test: Callable[[Scalar], Scalar], e: Lowering, _call: Any, x: Tensor) -> Tensor:
    return e.pointwise("classify", test, e.cast(x, torch.promote_types(dtype_of(x), torch.float32)))


lowers("isnan")(partial(_classify, tirx.isnan))
lowers("isinf")(partial(_classify, lambda v: _magnitude(v).equal(_infinity(v))))
lowers("isfinite")(partial(_classify, lambda v: _magnitude(v) < _infinity(v)))


@lowers("nn.leakyrelu")
@in_float32
def leaky_relu(e: Lowering, call: Any, x: Tensor) -> Tensor:
    scaled = e.binary(R.multiply, x, call.attrs.alpha)
    return e.pointwise("leaky_relu", lambda v, low: select(v > 0, v, low), x, scaled)


@lowers("nn.softplus")
@in_float32
def softplus(e: Lowering, call: Any, x: Tensor) -> Tensor | None:
    def function(v: Scalar) -> Scalar:
        beta, threshold = like(v, call.attrs.beta), like(v, call.attrs.threshold)
        return select(v * beta > threshold, v, libm("log1p", tirx.exp(v * beta)) / beta)

    return None if e.traits.has_libm is False else e.pointwise("softplus", function, x)


def _integer_power(e: Lowering, base: Tensor, exponent: Tensor) -> Tensor:
    (base, exponent), shape = e.align(base, exponent)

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

    operands = [e.broadcast_to(x, shape) for x in (base, exponent)]
    return e.procedure("pow", write, operands, [(shape, dtype_of(base))])[0]


def _portable_power(x: Scalar, y: Scalar) -> Scalar:
    """Shading languages leave a negative base undefined."""
    magnitude, is_whole = tirx.power(tirx.abs(x), y), tirx.floor(y) >= y
    is_odd = tirx.floor(y * 0.5) < y * 0.5
    return select(
        x < 0, select(is_whole, select(is_odd, -magnitude, magnitude), tirx.sqrt(x)), magnitude
    )


@binary("power")
def power(e: Lowering, _call: Any, base: Tensor, exponent: Tensor) -> Tensor:
    dtype = dtype_of(base)
    if not dtype.is_floating_point:
        wide = torch.promote_types(dtype, torch.int32)
        return e.cast(_integer_power(e, e.cast(base, wide), e.cast(exponent, wide)), dtype)
    if e.traits.has_libm is False:
        return e.cast(e.pointwise("pow", _portable_power, e.widen(base), e.widen(exponent)), dtype)
    operands = (
        e.cast(x, torch.float64) if e.traits.has_float64 else e.widen(x) for x in (base, exponent)
    )
    return e.cast(e.pointwise("pow", partial(libm, "pow"), *operands), dtype)
