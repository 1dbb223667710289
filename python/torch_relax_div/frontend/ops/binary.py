"""Arithmetic, comparisons, and logical and bitwise operators on two operands."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tvm import tirx

from ...ir import scalar
from ...ir.code import load
from ...ir.scalar import like, select
from ._prelude import (
    Operand,
    R,
    Scalar,
    Tensor,
    Translator,
    Unsupported,
    aten,
    converter,
    decomposition,
    dtype_of,
    prims,
)


def _is_one(factor: Operand) -> bool:
    return isinstance(factor, int | float) and factor == 1


def _multiply_add(t: Translator, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a * b + c` inside one of eager's kernels, where a float product is not rounded."""
    if not dtype_of(a).is_floating_point:
        return t.binary(R.add, c, t.binary(R.multiply, a, b))
    # Not TVM's `fma`, which LLVM may take apart.
    fused = t.pointwise("multiply_add", partial(scalar.libm, "fma"), *map(t.widen, (a, b, c)))
    return t.cast(fused, dtype_of(a))


def _combine(t: Translator, a: Operand, b: Operand, alpha: Operand, *, subtract: bool) -> Tensor:
    a, b = t._promote_binary_operands(a, b)
    if _is_one(alpha):
        return t.binary(R.subtract if subtract else R.add, a, b)
    return _multiply_add(t, b, t.scalar(-alpha if subtract else alpha, dtype_of(a)), a)


@converter(aten.add.Tensor, aten.add.Scalar, prims.add.default)
def add(t: Translator, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return _combine(t, a, b, alpha, subtract=False)


@converter(aten.sub.Tensor, aten.sub.Scalar, aten.subtract.Tensor, aten.subtract.Scalar)
@converter(prims.sub.default)
def sub(t: Translator, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return _combine(t, a, b, alpha, subtract=True)


@converter(aten.addcmul.default)
def addcmul(t: Translator, base: Tensor, a: Tensor, b: Tensor, factor: Operand) -> Tensor:
    base, a, b = (t.widen(t.cast(x, t.result_dtype())) for x in (base, a, b))
    a = a if _is_one(factor) else t.binary(R.multiply, t.scalar(factor, dtype_of(a)), a)
    return t.cast(_multiply_add(t, a, b, base), t.result_dtype())


@converter(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(t: Translator, start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """From the nearer end, so that both ends are met exactly."""
    start, end = (t.widen(t.cast(x, t.result_dtype())) for x in (start, end))
    weight = t.scalar(weight, dtype_of(start))
    is_near = t.pointwise("is_near", lambda w: tirx.abs(w) < like(w, 0.5), weight)
    from_end = t.binary(R.subtract, weight, t.scalar(1, dtype_of(start)))
    step, base = t.where(is_near, weight, from_end), t.where(is_near, start, end)
    result = _multiply_add(t, step, t.binary(R.subtract, end, start), base)
    return t.cast(result, t.result_dtype())


@converter(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(t: Translator, a: Operand, b: Operand, alpha: Operand) -> Tensor:
    return sub(t, b, a, alpha)


@converter(aten.mul.Tensor, aten.mul.Scalar, aten.multiply.Tensor, aten.multiply.Scalar)
@converter(prims.mul.default)
def mul(t: Translator, a: Operand, b: Operand) -> Tensor:
    return t.scale(partial(t.binary, R.multiply), *t._promote_binary_operands(a, b), b)


def _promoted(operator: Callable[..., Any], t: Translator, a: Operand, b: Operand) -> Tensor:
    return t.binary(operator, *t._promote_binary_operands(a, b))


for _name, _operator in {
    "eq": R.equal,
    "ne": R.not_equal,
    "lt": R.less,
    "le": R.less_equal,
    "gt": R.greater,
    "ge": R.greater_equal,
}.items():
    _packet = getattr(aten, _name)
    converter(_packet.Tensor, _packet.Scalar, getattr(prims, _name))(partial(_promoted, _operator))


def _logical(operator: Callable[..., Any], t: Translator, a: Tensor, b: Tensor) -> Tensor:
    return t.binary(operator, t.cast(a, torch.bool), t.cast(b, torch.bool))


for _name, _operator in {"and": R.bitwise_and, "or": R.bitwise_or, "xor": R.bitwise_xor}.items():
    _packet, _method = getattr(aten, f"bitwise_{_name}"), getattr(aten, f"__{_name}__")
    converter(
        _packet.Tensor, _packet.Scalar, _packet.Scalar_Tensor, _method.Tensor, _method.Scalar
    )(partial(_promoted, _operator))
    converter(getattr(prims, f"bitwise_{_name}"))(partial(_promoted, _operator))
    converter(getattr(aten, f"logical_{_name}").default)(
        partial(_logical, getattr(R, f"logical_{_name}"))
    )


converter(aten.bitwise_left_shift, aten.__lshift__.Tensor, aten.__lshift__.Scalar)(
    partial(_promoted, R.left_shift)
)
converter(aten.bitwise_right_shift, aten.__rshift__.Tensor, aten.__rshift__.Scalar)(
    partial(_promoted, R.right_shift)
)


def _float_function(
    name: str, function: Callable[..., Scalar], t: Translator, a: Operand, b: Operand
) -> Tensor:
    a, b = t._true_division_operands(a, b)
    return t.cast(t.pointwise(name, function, t.widen(a), t.widen(b)), dtype_of(a))


converter(aten.atan2.default)(lambda t, a, b: t.binary(R.atan2, *t._true_division_operands(a, b)))
converter(aten.hypot.default)(partial(_float_function, "hypot", partial(scalar.libm, "hypot")))
converter(aten.copysign.Tensor, aten.copysign.Scalar)(
    partial(_float_function, "copysign", scalar.copy_sign)
)


def _next_after(x: Scalar, y: Scalar) -> Scalar:
    """By bits, since CUDA's `nextafterf` flushes subnormals."""
    bits = scalar.to_bits(x)
    step = select(tirx.bitwise_xor(x < y, bits < 0), bits + 1, bits - 1)
    moved = select(tirx.abs(x) <= 0, scalar.to_bits(scalar.signed_zero(y)) + 1, step)
    is_moved = tirx.bitwise_or(x < y, y < x)
    return select(is_moved, tirx.reinterpret(scalar.kind(x), moved), select(scalar.is_nan(x), x, y))


@converter(aten.nextafter.default)
def nextafter(t: Translator, a: Tensor, b: Tensor) -> Tensor:
    a, b = t._promote_binary_operands(a, b)
    if dtype_of(a).itemsize < 4:
        raise Unsupported("16-bit floats cannot be stepped")
    return t.pointwise("nextafter", _next_after, a, b)


@converter(aten.gcd.default, prims.gcd.default)
def gcd(t: Translator, a: Tensor, b: Tensor) -> Tensor:
    (a, b), shape = t.align(*t._promote_binary_operands(a, b))

    def write(code: Any, first: Any, second: Any, result: Any) -> None:
        with code.lanes(shape) as at:
            x, y = (code.cell(tirx.abs(load(source, at))) for source in (first, second))
            with code.repeat_while(x.value != 0):
                # The smallest integer stays negative, so -1 can turn up, and dividing by it traps.
                rest = code.bind(tirx.truncmod(y.value, select(x.value.equal(-1), 1, x.value)))
                y.set(x.value)
                x.set(rest)
            code.store(result, at, y.value)

    operands = [t.broadcast_to(a, shape), t.broadcast_to(b, shape)]
    return t.procedure("gcd", write, operands, [(shape, dtype_of(a))])[0]


@decomposition(aten.lcm.default)
def lcm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    dtype = torch.result_type(a, b)
    a, b = (x.to(dtype).to(torch.promote_types(dtype, torch.int32)) for x in (a, b))
    divisor = torch.gcd(a, b)
    return (a.div(divisor + (divisor == 0), rounding_mode="trunc") * b).abs().to(dtype)
