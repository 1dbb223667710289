"""Elementary functions of complex numbers. They are computed in float64, where nothing cancels."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...registry import complex_decomposition
from .._prelude import aten, prims
from .structure import parts

Parts = tuple[torch.Tensor, torch.Tensor]
_LARGEST = 1e150  # Its square is a float64.


@complex_decomposition(aten.abs.default, prims.abs.default)
def length(z: torch.Tensor) -> torch.Tensor:
    return torch.hypot(*parts(z))


@complex_decomposition(aten.angle.default)
def angle(z: torch.Tensor) -> torch.Tensor:
    return torch.atan2(*reversed(parts(z)))


@complex_decomposition(aten.polar.default)
def polar(size: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    return torch.complex(size * turn.cos(), size * turn.sin())


@complex_decomposition(aten.sgn.default)
def direction(z: torch.Tensor) -> torch.Tensor:
    return torch.complex(*(torch.where(z == 0, 0, x / z.abs()) for x in parts(z)))


def _require_moderate(name: str, *values: torch.Tensor) -> None:
    for x in values:
        torch._assert_async(
            ~(x.abs() > _LARGEST).any(),
            f"{name} of an infinite or huge complex number is not computed",
        )


def _function(*names: str, is_total: bool = False) -> Callable[[Any], Any]:
    """Registers a function of the parts. Unless it `is_total`, an infinite part is an error."""

    def register(function: Callable[..., Parts]) -> Callable[..., Parts]:
        def rule(z: torch.Tensor) -> torch.Tensor:
            x, y = parts(z, torch.complex128)
            if not is_total:
                _require_moderate(names[0], x, y)
            return torch.complex(*function(x, y)).to(z.dtype)

        spaces = (getattr(space, name, None) for name in names for space in (aten, prims))
        complex_decomposition(*(packet.default for packet in spaces if packet))(rule)
        return function

    return register


def _times(large: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """A factor of zero outweighs an overflow."""
    return torch.where((factor == 0) & large.isinf(), factor * large.sign(), large * factor)


@_function("exp", is_total=True)
def exp(x: Any, y: Any) -> Parts:
    y = torch.where((x == -math.inf) & ~y.isfinite(), 0, y)
    size = x.exp()
    real = torch.where((x == math.inf) & ~y.isfinite(), x, size * y.cos())
    return real, torch.where(y == 0, y, size * y.sin())


@_function("log", is_total=True)
def log(x: Any, y: Any) -> Parts:
    size = torch.hypot(x, y)
    near_one = ((x - 1) * (x + 1) + y * y).log1p() / 2
    return torch.where((size - 1).abs() < 0.25, near_one, size.log()), torch.atan2(y, x)


@_function("sqrt", is_total=True)
def sqrt(x: Any, y: Any) -> Parts:
    large = (x.abs() / 2 + torch.hypot(x, y) / 2).sqrt()
    small = torch.where(large == 0, 0, y.abs() / (2 * large))
    real, imag = torch.where(x < 0, small, large), torch.where(x < 0, large, small).copysign(y)
    return real.masked_fill(y.isinf(), math.inf), torch.where(y.isinf(), y, imag)


@_function("expm1")
def expm1(x: Any, y: Any) -> Parts:
    return x.expm1() * y.cos() - 2 * (y / 2).sin().square(), _times(x.exp(), y.sin())


@_function("log1p")
def log1p(x: Any, y: Any) -> Parts:
    near_zero = (x * (2 + x) + y * y).log1p() / 2
    return torch.where(x.abs() < 0.5, near_zero, torch.hypot(1 + x, y).log()), torch.atan2(y, 1 + x)


@_function("sinh")
def sinh(x: Any, y: Any) -> Parts:
    return _times(x.sinh(), y.cos()), _times(x.cosh(), y.sin())


@_function("cosh")
def cosh(x: Any, y: Any) -> Parts:
    return _times(x.cosh(), y.cos()), _times(x.sinh(), y.sin())


@_function("tanh")
def tanh(x: Any, y: Any) -> Parts:
    x = x.clamp(-300, 300)
    scale = x.sinh().square() + y.cos().square()
    return x.sinh() * x.cosh() / scale, y.sin() * y.cos() / scale


@_function("asin")
def asin(x: Any, y: Any) -> Parts:
    """This and the next two are Kahan's forms, which are right on both sides of each cut."""
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(1 + x, y)
    return torch.atan2(x, a * c - b * d), (a * d - b * c).asinh()


@_function("acos")
def acos(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(1 + x, y)
    return 2 * torch.atan2(a, c), (c * b - d * a).asinh()


@_function("acosh")
def acosh(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = sqrt(x - 1, y), sqrt(x + 1, y)
    return (a * c + b * d).asinh(), 2 * torch.atan2(b, c)


@_function("atanh")
def atanh(x: Any, y: Any) -> Parts:
    real = (4 * x.abs() / ((1 - x.abs()).square() + y * y)).log1p() / 4
    return real.copysign(x), torch.atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2


def _turned(function: Callable[..., Parts]) -> Callable[..., Parts]:
    """`f(iz) / i`."""

    def turned(x: Any, y: Any) -> Parts:
        real, imag = function(-y, x)
        return imag, -real

    return turned


def _in_base(base: float) -> Callable[..., Any]:
    return lambda x, y: tuple(part / math.log(base) for part in log(x, y))


for _name, _other in (("sin", sinh), ("tan", tanh), ("asinh", asin), ("atan", atanh)):
    _function(_name)(_turned(_other))
_function("cos")(lambda x, y: cosh(-y, x))
_function("log2", is_total=True)(_in_base(2))
_function("log10", is_total=True)(_in_base(10))
_function("exp2")(lambda x, y: exp(x * math.log(2), y * math.log(2)))
complex_decomposition(aten.rsqrt.default, prims.rsqrt.default)(lambda z: z.sqrt().reciprocal())
complex_decomposition(aten.sigmoid.default)(lambda z: (1 + (-z).exp()).reciprocal())

_POWERS: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = {
    0: torch.ones_like,
    1: torch.clone,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
    -2: lambda z: (z * z).reciprocal(),
}


@complex_decomposition(
    aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar, prims.pow.default
)
def power(base: Any, exponent: Any) -> torch.Tensor:
    dtype, like = torch.result_type(base, exponent), base if torch.is_tensor(base) else exponent
    if isinstance(exponent, int | float | complex) and exponent in _POWERS:
        return _POWERS[exponent](base.to(dtype))
    base, exponent = (
        (x.to(dtype) if torch.is_tensor(x) else like.new_full((), x, dtype=dtype)).to(
            torch.complex128
        )
        for x in (base, exponent)
    )
    _require_moderate("a power", *parts(base), *parts(exponent))
    return (exponent * base.log()).exp().to(dtype)
