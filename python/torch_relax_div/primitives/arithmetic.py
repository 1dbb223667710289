"""Arithmetic, comparisons and bitwise operators, as torch's CPU kernels do them."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tvm import relax, tirx

from ..dtypes import HALVES
from ..ir.scalar import Scalar, is_nan, like, negate, select
from ..ir.tags import AwaitsBias
from ..ir.values import Tensor, dtype_of, is_tensor
from .lowering import Lowering, Rule, as_in_tvm, in_float32, lowers

R = relax.op


def binary(*names: str) -> Callable[[Rule], Rule]:
    """Relax takes a bare number as an operand too, and some of TVM's passes give it one."""

    def register(rule: Rule) -> Rule:
        def on_tensors(e: Lowering, call: Any, *operands: Any) -> Any:
            dtype = dtype_of(next(filter(is_tensor, operands)))
            return rule(
                e,
                call,
                *(
                    e.scalar(getattr(x, "value", x), dtype) if not is_tensor(x) else x
                    for x in operands
                ),
            )

        lowers(*names)(on_tensors)
        return rule

    return register


def _integer(
    e: Lowering, name: str, function: Callable[..., Scalar], a: Tensor, b: Tensor
) -> Tensor:
    dtype = dtype_of(a)
    if dtype.itemsize >= 4:
        return e.elementwise(name, function, a, b, hidden=True)
    # CUDA would keep the carry, since C computes these in `int`.
    return e.cast(
        e.elementwise(name, function, e.cast(a, torch.int32), e.cast(b, torch.int32)), dtype
    )


@binary("add")
def add(e: Lowering, _call: Any, a: Tensor, b: Tensor) -> Tensor:
    if dtype_of(a).is_floating_point:
        terms = e.widen(e.unrounded(a, AwaitsBias) if dtype_of(a) in HALVES else a), e.widen(b)
        return e.cast(e.elementwise("add", operator.add, *terms), dtype_of(a))
    return _integer(e, "add", operator.add, a, b)


@binary("subtract")
@in_float32
def subtract(e: Lowering, _call: Any, a: Tensor, b: Tensor) -> Tensor:
    if dtype_of(a).is_floating_point:
        # The same value as `a - b`, which TVM would cancel in `(x + y) - y`, rounding and NaN too.
        return e.elementwise("subtract", lambda x, y: x + y * like(y, -1), a, b)
    return _integer(e, "subtract", operator.sub, a, b)


@binary("multiply")
@in_float32
def multiply(e: Lowering, _call: Any, a: Tensor, b: Tensor) -> Tensor:
    if dtype_of(a).is_floating_point:
        # Fused with an addition, it would make `a * a - b * b` negative for a == b.
        return e.elementwise("multiply", operator.mul, a, b, hidden=e.traits.fuses)
    return _integer(e, "multiply", operator.mul, a, b)


@lowers("negative")
@in_float32
def negative(e: Lowering, _call: Any, x: Tensor) -> Tensor | None:
    return (
        None if dtype_of(x).is_floating_point else e.binary(R.subtract, e.scalar(0, dtype_of(x)), x)
    )


@lowers("abs")
@in_float32
def absolute(e: Lowering, _call: Any, x: Tensor) -> Tensor | None:
    if dtype_of(x).is_floating_point:
        return None
    return e.where(e.binary(R.less, x, 0), e.emit(R.negative(x)), x) if dtype_of(x).is_signed else x


@lowers("sign")
@in_float32
def sign(e: Lowering, _call: Any, x: Tensor) -> Tensor:
    signs = e.pointwise("sign", lambda v: (v > 0).astype("int32") - (v < 0).astype("int32"), x)
    return e.cast(signs, dtype_of(x))


def _equal(x: Scalar, y: Scalar) -> Scalar:
    """TVM folds `x == x` to true, and its `!=` is false for NaN."""
    return (x <= y) & (y <= x) if "float" in str(x.ty.dtype) else x.equal(y)


def _compare(
    name: str, function: Callable[..., Scalar], e: Lowering, _call: Any, *operands: Tensor
) -> Tensor:
    numbers = (
        e.cast(x, torch.uint8) if dtype_of(x) is torch.bool else e.widen(x) for x in operands
    )
    return e.elementwise(name, function, *numbers)


_COMPARISONS: dict[str, Callable[..., Scalar]] = {
    "equal": _equal,
    "not_equal": lambda x, y: negate(_equal(x, y)),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
for _name, _function in _COMPARISONS.items():
    binary(_name)(partial(_compare, _name, _function))


def _bitwise(name: str, e: Lowering, _call: Any, a: Tensor, b: Tensor) -> Tensor:
    """Also the logical operators, which TVM simplifies as if comparisons could not meet NaN."""
    return e.elementwise(name, getattr(tirx, name), a, b)


for _name in ("and", "or", "xor"):
    binary(f"bitwise_{_name}", f"logical_{_name}")(partial(_bitwise, f"bitwise_{_name}"))


@lowers("bitwise_not", "logical_not")
def invert(e: Lowering, _call: Any, x: Tensor) -> Tensor:
    """TVM's `logical_not` flips a fused comparison, which is wrong for NaN."""
    return e.binary(R.bitwise_xor, x, -1)


def _shift(e: Lowering, _call: Any, a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    dtype = dtype_of(a)
    width = dtype.itemsize * 8

    def shift(x: Scalar, amount: Scalar) -> Scalar:
        # C leaves other amounts undefined; torch shifts every bit out.
        valid = (amount >= 0) & (amount < width)
        if left:
            return select(valid, x << (amount & (width - 1)), 0)
        return x >> select(valid, amount, like(amount, width - dtype.is_signed))

    wide = torch.promote_types(dtype, torch.int32)
    return e.cast(e.wrapped(e.pointwise("shift", shift, e.cast(a, wide), e.cast(b, wide))), dtype)


binary("left_shift")(partial(_shift, left=True))
binary("right_shift")(partial(_shift, left=False))


def _extremum(e: Lowering, _call: Any, a: Tensor, b: Tensor, *, largest: bool) -> Tensor:
    """NaN wins, which it does not in TVM's."""
    name = "maximum" if largest else "minimum"
    if dtype_of(a) is torch.bool:
        return e.binary(R.logical_or if largest else R.logical_and, a, b)
    if not dtype_of(a).is_floating_point:
        return e.elementwise(name, tirx.max if largest else tirx.min, a, b)

    def choose(x: Scalar, y: Scalar) -> Scalar:
        return select(((x < y) if largest else (y < x)) | is_nan(y), y, x)

    return e.pointwise(name, choose, a, b)


binary("maximum")(in_float32(partial(_extremum, largest=True)))
binary("minimum")(in_float32(partial(_extremum, largest=False)))


@lowers("nn.relu")
def relu(e: Lowering, _call: Any, x: Tensor) -> Tensor:
    return e.binary(R.maximum, x, 0)


@binary("clip")
@in_float32
def clip(e: Lowering, _call: Any, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return e.binary(R.minimum, e.binary(R.maximum, x, low), high)


lowers("where")(as_in_tvm)
