"""Special functions with no loop. They are computed in float64."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce, wraps
from typing import Any

import torch
from tvm import tirx

from ...ir.scalar import copy_sign, kind, libm, like, polynomial, select, share
from ._prelude import Scalar, aten, decomposition, prims
from .unary import float_function

# B2, B4, ...: the Bernoulli numbers of the asymptotic series of digamma.
BERNOULLI = [
    Fraction(*pair) for pair in ((1, 6), (-1, 30), (1, 42), (-1, 30), (5, 66), (-691, 2730), (7, 6))
]
_SHIFT = 12  # The series reaches float64's precision for arguments above this.


def _in_float64(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
    @wraps(function)
    def widened(x: Scalar, *options: Any) -> Scalar:
        return function(share(x.astype("float64")), *options).astype(kind(x))

    return widened


def _is_pole(x: Scalar) -> Scalar:
    return (x <= 0) & (x <= tirx.floor(x))


def _tan_pi(x: Scalar) -> Scalar:
    return libm("tan", (x - tirx.nearbyint(x)) * like(x, math.pi))


@float_function(aten.digamma.default, prims.digamma.default)
@_in_float64
def digamma(x: Scalar) -> Scalar:
    z = share(select(x < 0, 1 - x, x))
    steps = reduce(lambda total, k: total + 1 / (z + k), range(1, _SHIFT), 1 / z)
    far = share(z + _SHIFT)
    small = share(1 / (far * far))
    series = [float(b / (2 * k)) for k, b in enumerate(BERNOULLI, 1)]
    value = share(tirx.log(far) - 0.5 / far - small * polynomial(small, series[::-1]) - steps)
    reflected = select(_is_pole(x), math.nan, value - like(x, math.pi) / _tan_pi(x))
    return select(x < 0, reflected, value)


def _inverse_erfc(q: Scalar) -> Scalar:
    """For q in (0, 1]: Newton's method on log(erfc), from the first terms of the tail."""
    log_q = share(tirx.log(q))
    x = share(tirx.sqrt(-log_q) * 0.9)
    for _ in range(7):
        tail = share(libm("erfc", x))
        x = share(
            x + (tirx.log(tail) - log_q) * tail * tirx.exp(x * x) * like(q, math.sqrt(math.pi) / 2)
        )
    return select(q <= 0, select(q < 0, math.nan, like(q, math.inf)), x)


@float_function(aten.erfinv.default, prims.erf_inv.default)
@_in_float64
def erfinv(y: Scalar) -> Scalar:
    size = share(tirx.abs(y))
    x = share(_inverse_erfc(share(1 - size)))
    # `1 - size` has lost the digits of a small argument; one step on erf itself restores them.
    polished = x - (tirx.erf(x) - size) * tirx.exp(x * x) * like(y, math.sqrt(math.pi) / 2)
    return copy_sign(select(size < 0.5, polished, x), y)


@float_function(aten.special_ndtri.default, prims.ndtri.default)
@_in_float64
def ndtri(p: Scalar) -> Scalar:
    size = _inverse_erfc(share(select(p < 0.5, p, 1 - p) * 2)) * like(p, math.sqrt(2))
    return copy_sign(size, p - 0.5)


@float_function(aten.special_erfcx.default, prims.erfcx.default)
@_in_float64
def erfcx(x: Scalar) -> Scalar:
    fraction = reduce(lambda rest, k: x + (k / 2) / rest, range(12, 0, -1), x)
    return select(
        x > 10, like(x, 1 / math.sqrt(math.pi)) / fraction, tirx.exp(x * x) * libm("erfc", x)
    )


def _scaled_bessel_i(x: Scalar, order: int) -> Scalar:
    """`exp(-|x|) * I(order, x)`: the power series up to 20, and the asymptotic one beyond."""
    size = share(tirx.abs(x))
    quarter = share(size * size * 0.25)
    near = reduce(
        lambda rest, k: share(1 + rest * quarter / (k * (k + order))), range(40, 0, -1), like(x, 1)
    )
    far = reduce(
        lambda rest, k: share(1 + rest * ((2 * k - 1) ** 2 - 4 * order**2) / (size * (8 * k))),
        range(20, 0, -1),
        like(x, 1),
    )
    near = near * tirx.exp(-size) * (size * 0.5 if order else 1)
    value = select(size <= 20, near, far / tirx.sqrt(size * like(x, 2 * math.pi)))
    return copy_sign(value, x) if order else value


def _register_bessel_i(order: int, plain: list[Any], scaled: Any) -> None:
    def grown(x: Scalar) -> Scalar:
        # The exponential is taken in the input's dtype, so that it overflows where torch's does.
        return _in_float64(_scaled_bessel_i)(x, order) * tirx.exp(tirx.abs(x))

    float_function(*plain)(grown)
    float_function(scaled)(lambda x: _in_float64(_scaled_bessel_i)(x, order))


_register_bessel_i(
    0, [aten.i0.default, aten.special_modified_bessel_i0.default], aten.special_i0e.default
)
_register_bessel_i(
    1, [aten.special_i1.default, aten.special_modified_bessel_i1.default], aten.special_i1e.default
)


@decomposition(aten.special_spherical_bessel_j0.default)
def spherical_bessel_j0(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x == 0, 1.0, torch.where(x.isinf(), 0.0, x.sin() / x))


def _register_bessel(name: str) -> None:
    def bessel(x: Scalar) -> Scalar:
        return select(tirx.abs(x) < math.inf, libm(name, x), math.nan)

    spaces = (aten, f"special_bessel_{name}"), (prims, f"bessel_{name}")
    operators = (getattr(*pair).default for pair in spaces if hasattr(*pair))
    float_function(*operators)(_in_float64(bessel))


for _name in ("j0", "j1", "y0", "y1"):
    _register_bessel(_name)
