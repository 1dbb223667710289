"""Branch-free forms of the operations that a processor would do one element at a time."""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from ....ir.scalar import (
    Scalar,
    copy_sign,
    kind,
    like,
    literal,
    polynomial,
    scope,
    select,
    share,
    to_bits,
)

EVERY_LANE = "every_lane"  # Whether a condition holds in all lanes of the vector.
NATIVE = "native"  # Its argument's own instruction, with no replacement.


def _native(operation: Scalar) -> Scalar:
    return tirx.call_pure_extern(kind(operation), NATIVE, operation)


def _if_every_lane(condition: Scalar, fast: Callable[[], Scalar], otherwise: Scalar) -> Scalar:
    everywhere = tirx.call_pure_extern("bool", EVERY_LANE, condition)
    return tirx.if_then_else(everywhere, scope(fast), otherwise)


def _at_most(x: Scalar, bound: float) -> Scalar:
    """Keeps NaN."""
    return share(select(x > bound, bound, x))


# Elementary functions of float32. The polynomials are minimax fits, weighted for relative error.

_EXPM1_OVER_X = [0.00139464813, 0.00836660159, 0.0416662816, 0.166665429, 0.5, 1.0]
_LOG_ERFC_OVER_X = [
    *(9.26068786e-06, -0.000117682472, 0.000632990819, -0.00166732452, 0.00016071331),
    *(0.0191528773, -0.102777774, -0.636619389, -1.12837917),
]
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_ROUNDER_BITS = 0x4B400000


def _reduce_by_log2(x: Scalar) -> tuple[Scalar, Scalar]:
    """The integer n and `expm1(r)`, for `x = n * log(2) + r`."""
    shifted = share(x * (1 / math.log(2)) + _ROUNDER)
    n = share(shifted - _ROUNDER)
    high = 0.693359375  # So few digits of log(2) that its product with n is exact.
    rest = share(n * (high - math.log(2)) + share(n * -high + x))
    return share(to_bits(shifted) - _ROUNDER_BITS), share(polynomial(rest, _EXPM1_OVER_X) * rest)


def _power_of_two(n: Scalar) -> Scalar:
    return tirx.reinterpret("float32", (n + 127) << 23)


def _expm1(x: Scalar) -> Scalar:
    n, rest = _reduce_by_log2(share(x))
    scale = share(_power_of_two(n))
    return share(scale * rest + (scale - 1))


def _exp(x: Scalar) -> Scalar:
    # A result that underflows to zero is not computed, since subnormal products can be slow.
    is_zero = share(x < -104)
    n, rest = _reduce_by_log2(share(select(is_zero, 0, _at_most(x, 89))))
    half = share(n >> 1)  # Scaling in two steps reaches both the subnormals and inf.
    return select(is_zero, 0, share(rest + 1) * _power_of_two(half) * _power_of_two(n - half))


def softmax_weight(x: Scalar) -> Scalar:
    """`exp` of what is not positive. At the floor `scale` is 0, which spares a slow underflow."""
    lift, floor = 24, -151 * math.log(2)

    def build() -> Scalar:
        n, rest = _reduce_by_log2(share(select((own := share(x)) < floor, floor, own)))
        scale = share(_power_of_two(n + lift))
        return (scale * rest + scale) * 2.0**-lift

    return scope(build)


def _tanh(x: Scalar) -> Scalar:
    grown = _expm1(_at_most(share(tirx.abs(x)), 10) * 2)
    return copy_sign(grown / (grown + 2), x)


def _erf(x: Scalar) -> Scalar:
    """`-expm1(log(erfc))`, which keeps the digits of small results without a second polynomial."""
    size = _at_most(share(tirx.abs(x)), 4)
    return copy_sign(_expm1(polynomial(size, _LOG_ERFC_OVER_X) * size), x)


FLOAT32_FUNCTIONS: dict[str, Callable[[Scalar], Scalar]] = {"exp": _exp, "tanh": _tanh, "erf": _erf}


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """While the quotient is an exact integer, one fused multiply-add gives the exact remainder."""
    top, bottom = share(tirx.abs(a)), share(tirx.abs(b))
    quotient = share(tirx.floor(top / bottom))
    largest = like(a, 2.0 ** (23 if kind(a) == "float32" else 52))

    def fast() -> Scalar:
        rest = share(tirx.call_intrin(kind(a), "tirx.fma", -quotient, bottom, top))
        return copy_sign(
            select(rest < 0, rest + bottom, rest), a
        )  # The quotient may be 1 too large.

    return _if_every_lane(
        (quotient < largest) & (bottom < like(a, math.inf)), fast, _native(tirx.Mod(a, b))
    )


def floor_quotient(a: Scalar, b: Scalar, stepwise: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """While the quotient is small, eager's `stepwise` way gives the floor of the exact one."""
    a, b = share(a), share(b)
    whole = share(tirx.floor(a / b))
    is_small = tirx.abs(whole) < like(a, 2.0 ** (21 if kind(a) == "float32" else 50))

    def fast() -> Scalar:
        rest = tirx.call_intrin(kind(a), "tirx.fma", -whole, b, a)
        return select(rest * copy_sign(like(b, 1), b) < 0, whole - 1, whole)  # If rounded up.

    otherwise = scope(lambda: stepwise(a, b))
    return _if_every_lane(is_small & (tirx.abs(b) < like(b, math.inf)), fast, otherwise)


_WIDE_ROUNDER = 1.5 * 2**52  # As `_ROUNDER`. Not every processor converts vectors of int64.
_WIDE_ROUNDER_BITS = 0x4338 << 48


def _small_to_float64(x: Scalar) -> Scalar:
    """For an int64 of up to 51 bits."""
    return tirx.reinterpret("float64", x + like(x, _WIDE_ROUNDER_BITS)) - literal(
        _WIDE_ROUNDER, "float64"
    )


def to_float(dtype: str, x: Scalar) -> Scalar:
    """Of an int64."""
    is_small = (x + like(x, 2**50)).astype("uint64") < literal(2**51, "uint64")
    wide = _if_every_lane(
        is_small, lambda: _small_to_float64(x).astype(dtype), _native(x.astype(dtype))
    )
    low = share(x.astype("int32"))
    return _if_every_lane(
        (low >> 31).equal((x >> 32).astype("int32")), lambda: low.astype(dtype), wide
    )


def to_int64(x: Scalar) -> Scalar:
    """Of a float."""
    return _if_every_lane(
        tirx.abs(x) < like(x, 2**31 - 128),
        lambda: share(x.astype("int32")).astype("int64"),
        _native(x.astype("int64")),
    )


def integer_division(operation: Any, a: Scalar, b: Scalar) -> Scalar:
    """In a float with more digits than the operands, a quotient is never rounded to an integer."""
    rounding = tirx.floor if operation in (tirx.FloorDiv, tirx.FloorMod) else tirx.trunc

    def in_floats(x: Scalar, y: Scalar) -> Scalar:
        x, y = share(x), share(y)
        quotient = rounding(x / y)
        return quotient if operation in (tirx.FloorDiv, tirx.Div) else quotient * -y + x

    if a.ty.dtype.bits < 64:
        real, whole = ("float64", kind(a)) if a.ty.dtype.bits == 32 else ("float32", "int32")
        return in_floats(a.astype(real), b.astype(real)).astype(whole).astype(kind(a))

    def fast() -> Scalar:
        result = share(in_floats(_small_to_float64(a), _small_to_float64(b)))
        return to_bits(result + literal(_WIDE_ROUNDER, "float64")) - like(a, _WIDE_ROUNDER_BITS)

    magnitudes = share((a ^ (a >> 63)) | (b ^ (b >> 63)))
    wide = _if_every_lane(magnitudes < like(a, 2**50), fast, _native(operation(a, b)))
    if not isinstance(b, tirx.IntImm) or abs(b.value) >= 2**30:
        return wide
    # Most int64 values are indices, and a narrow vector is divided by multiplying and shifting.
    narrow = operation(a.astype("int32"), b.astype("int32")).astype("int64")
    return _if_every_lane(magnitudes < like(a, 2**30), lambda: narrow, wide)
