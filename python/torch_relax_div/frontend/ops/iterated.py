"""Special functions that take a loop for each element. They are computed in float64."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tvm import tirx

from ...ir.code import Code, load
from ...ir.function import LaneCode
from ...ir.scalar import is_nan, libm, like, literal, negate, select
from ._prelude import Operand, Scalar, Tensor, Translator, aten, converter, decomposition, prims
from .special import BERNOULLI

_PRECISION = 2.0**-54


def _real(value: float) -> Scalar:
    return literal(value, "float64")


def _for_each_element(function: Callable[..., Scalar], t: Translator, *operands: Operand) -> Tensor:
    dtype, shape = t.result_dtype(), t.result_shape()

    def write(code: LaneCode, *buffers: Any) -> None:
        with code.lanes(shape) as at:
            code.store(
                buffers[-1], at, function(code, *(code.bind(load(x, at)) for x in buffers[:-1]))
            )

    given = [t.broadcast_to(t.cast(t.scalar(x, dtype), torch.float64), shape) for x in operands]
    return t.cast(t.procedure("special", write, given, [(shape, torch.float64)])[0], dtype)


def _register(function: Callable[..., Scalar], *operators: Any) -> None:
    converter(*operators)(partial(_for_each_element, function))


def zeta(code: Code, x: Scalar, q: Scalar) -> Scalar:
    """Hurwitz's: the first terms, and the formula of Euler and Maclaurin for the rest."""
    is_pole = code.bind((q <= 0) & (q <= tirx.floor(q)))
    count = code.bind(select(is_pole | is_nan(q), 0, 12 + tirx.ceil(tirx.max(-q, 0))))
    total = code.cell(_real(0))
    with code.loop(count.astype("int64")) as k:
        total.set(total.value + libm("pow", q + k.astype("float64"), -x))
    far = code.bind(q + count)
    term = code.bind(libm("pow", far, -x))
    total.set(total.value + term * far / (x - 1) + term * 0.5)
    term = code.bind(term * x / far)
    for k, number in enumerate(BERNOULLI, 1):
        total.set(total.value + term * _real(float(number / math.factorial(2 * k))))
        term = code.bind(term * (x + (2 * k - 1)) * (x + 2 * k) / (far * far))
    value = select(
        is_pole, _real(math.inf), select((q <= 0) & (tirx.floor(x) < x), math.nan, total.value)
    )
    return select(x <= 1, select(x < 1, math.nan, _real(math.inf)), value)


_register(
    zeta,
    aten.special_zeta.default,
    aten.special_zeta.self_scalar,
    aten.special_zeta.other_scalar,
    prims.zeta.default,
)


@decomposition(aten.polygamma.default)
def polygamma(order: int, x: torch.Tensor) -> torch.Tensor:
    if order == 0:
        return x.digamma()
    dtype, wide = x.dtype if x.is_floating_point() else torch.get_default_dtype(), x.double()
    if order > 1:
        return (
            (-1) ** (order + 1) * math.gamma(order + 1) * torch.special.zeta(order + 1, wide)
        ).to(dtype)
    # At a pole eager gives what the rounded sine leaves.
    turned = (x.to(torch.promote_types(dtype, torch.float32)) * math.pi).sin().double()
    right = torch.special.zeta(2, torch.where(wide < 0.5, 1 - wide, wide))
    return torch.where(wide < 0.5, (math.pi / turned).square() - right, right).to(dtype)


def _incomplete_gamma(is_upper: bool, code: Code, a: Scalar, x: Scalar) -> Scalar:
    """A series below the peak, and a continued fraction above it."""
    is_inside = code.bind((a > 0) & (x > 0) & (a < math.inf) & (x < math.inf))
    is_below, steps = code.bind(x < a + 1), code.cell(_real(0))
    total, term, c, d = (code.cell(_real(1)) for _ in range(4))
    with (
        code.when(is_inside & is_below),
        code.repeat_while(term.value > total.value * _real(_PRECISION)),
    ):
        steps.set(steps.value + 1)
        term.set(term.value * x / (a + steps.value))
        total.set(total.value + term.value)
    with code.when(is_inside & negate(is_below)):
        for cell, value in (
            (c, _real(math.inf)),
            (d, 1 / (x + 1 - a)),
            (total, a / (x + 1 - a)),
            (term, _real(2)),
        ):
            cell.set(value)
        with code.repeat_while(tirx.abs(term.value - 1) > _real(16 * _PRECISION)):
            steps.set(steps.value + 1)
            top, bottom = (
                code.bind(steps.value * (a - steps.value)),
                code.bind(x + 1 - a + 2 * steps.value),
            )
            d.set(1 / (top * d.value + bottom))
            c.set(bottom + top / c.value)
            term.set(c.value * d.value)
            total.set(total.value * term.value)
    part = code.bind(total.value * tirx.exp(a * tirx.log(x) - x - libm("lgamma", a + 1)))
    value = select(negate(is_below) if is_upper else is_below, part, 1 - part)
    is_whole = (a <= 0) | (x >= math.inf)
    is_defined = (a >= 0) & (x >= 0) & ((a > 0) | (x > 0)) & ((a < math.inf) | (x < math.inf))
    edge = (negate(is_whole) if is_upper else is_whole).astype("float64")
    return select(is_inside, value, select(is_defined, edge, math.nan))


_register(partial(_incomplete_gamma, False), aten.igamma.default, prims.igamma.default)
_register(partial(_incomplete_gamma, True), aten.igammac.default, prims.igammac.default)


def _scaled_bessel_k(code: Code, x: Scalar, order: float) -> Scalar:
    """`exp(x) * K(order, x)`: the integral of `exp(x - x cosh t) cosh(order t)`, by trapezoids."""
    step, count = code.bind(tirx.min(0.4 / tirx.sqrt(x), _real(0.125))), code.cell(_real(0))
    total, term = code.cell(_real(0.5)), code.cell(_real(1))
    with (
        code.when((x > 0) & (x < math.inf)),
        code.repeat_while(term.value > total.value * _real(_PRECISION)),
    ):
        count.set(count.value + 1)
        half = code.bind(libm("sinh", count.value * step * 0.5))
        term.set(tirx.exp(-2 * x * half * half) * libm("cosh", count.value * step * _real(order)))
        total.set(total.value + term.value)
    return code.bind(select(x > 0, total.value * step, select(x >= 0, _real(math.inf), math.nan)))


def _bessel_k(order: int, code: Code, x: Scalar) -> Scalar:
    return _scaled_bessel_k(code, x, order) * tirx.exp(-x)


for _order in (0, 1):
    _register(
        partial(_bessel_k, _order), getattr(aten, f"special_modified_bessel_k{_order}").default
    )
    _register(
        partial(_scaled_bessel_k, order=_order),
        getattr(aten, f"special_scaled_modified_bessel_k{_order}").default,
    )


def airy(code: Code, x: Scalar) -> Scalar:
    """Through K above 1, by its power series down to -7, and by its asymptotic one beyond."""
    root = code.bind(tirx.sqrt(tirx.abs(x)))
    phase = code.bind(root * root * root * _real(2 / 3))
    right = (
        _scaled_bessel_k(code, phase, 1 / 3)
        * tirx.exp(-phase)
        * root
        * _real(1 / (math.pi * math.sqrt(3)))
    )
    even = code.cell(_real(3 ** (-2 / 3) / math.gamma(2 / 3)))
    odd = code.cell(x * _real(-(3 ** (-1 / 3)) / math.gamma(1 / 3)))
    near, far, term = code.cell(even.value + odd.value), code.cell(_real(0)), code.cell(_real(1))
    with code.loop(40) as n:
        k = code.bind((3 * n + 3).astype("float64"))
        even.set(even.value * x * x * x / (k * (k - 1)))
        odd.set(odd.value * x * x * x / (k * (k + 1)))
        near.set(near.value + even.value + odd.value)
    with code.loop(24) as n:
        k = code.bind(n.astype("float64"))
        far.set(far.value + term.value * tirx.cos(phase - (2 * k + 1) * _real(math.pi / 4)))
        term.set(term.value * (6 * k + 1) * (6 * k + 5) / (72 * (k + 1) * phase))
    left = far.value / tirx.sqrt(root * _real(math.pi))
    return select(x > 1, right, select(x > -7, near.value, left))


_register(airy, aten.special_airy_ai.default)


def _polynomial(
    first: Any, following: Any, is_shifted: bool, code: Code, x: Scalar, degree: Scalar
) -> Scalar:
    """`following(x, k, P(k), P(k - 1))` gives `P(k + 1)`."""
    x = code.bind(2 * x - 1 if is_shifted else x)
    count = code.bind(select(tirx.abs(degree) < 2.0**62, degree, -1).astype("int64"))
    earlier, last, k = code.cell(like(x, 1)), code.cell(first(x)), code.cell(1)
    with code.repeat_while((k.value < count) & negate(is_nan(last.value))):
        value = code.bind(following(x, k.value.astype("float64"), last.value, earlier.value))
        earlier.set(last.value)
        last.set(value)
        k.set(k.value + 1)
    return select(count > 0, last.value, count.equal(0).astype("float64"))


def _chebyshev(x: Scalar, _k: Scalar, p: Scalar, q: Scalar) -> Scalar:
    return 2 * x * p - q


_POLYNOMIALS = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _chebyshev),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _chebyshev),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
    ),
}
for _name, _steps in _POLYNOMIALS.items():
    _register(partial(_polynomial, *_steps, False), getattr(aten, f"special_{_name}"))
    if _steps[1] is _chebyshev:
        _register(partial(_polynomial, *_steps, True), getattr(aten, f"special_shifted_{_name}"))
