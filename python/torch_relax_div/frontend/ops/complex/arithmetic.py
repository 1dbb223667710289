"""Sums, products and quotients of complex numbers, by the steps of torch's scalar kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...registry import complex_decomposition
from .._prelude import aten, prims
from .structure import parts


def promoted(a: Any, b: Any) -> list[torch.Tensor]:
    """The parts of both, as tensors."""
    dtype, device = torch.result_type(a, b), (a if torch.is_tensor(a) else b).device
    return [
        x if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=dtype.to_real(), device=device)
        for x in (*parts(a, dtype), *parts(b, dtype))
    ]


@complex_decomposition(aten.add.Tensor, aten.add.Scalar, prims.add.default)
def add(x: Any, y: Any, alpha: Any = 1) -> torch.Tensor:
    """Eager multiplies even by an `alpha` of 1, so an infinite part makes the other one NaN."""
    a, b, c, d = promoted(x, y)
    c, d = (c - d * 0, d + c * 0) if alpha == 1 else parts(torch.complex(c, d) * alpha)
    return torch.complex(a + c, b + d)


@complex_decomposition(aten.sub.Tensor, aten.sub.Scalar, prims.sub.default)
def subtract(x: Any, y: Any, alpha: Any = 1) -> torch.Tensor:
    return add(x, y, -alpha)


def _product(multiply: Callable[..., Any], a: Any, b: Any, c: Any, d: Any) -> torch.Tensor:
    return torch.complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


@complex_decomposition(aten.mul.Tensor, aten.mul.Scalar, prims.mul.default)
def multiply(x: Any, y: Any) -> torch.Tensor:
    return _product(torch.mul, *promoted(x, y))


@complex_decomposition(aten.div.Tensor, aten.div.Scalar, prims.div.default)
def divide(x: Any, y: Any) -> torch.Tensor:
    """Smith's method, which scales by the divisor's larger part, so that no square overflows."""
    a, b, c, d = promoted(x, y)
    is_flat, is_zero = c.abs() >= d.abs(), (c == 0) & (d == 0)
    large, small = torch.where(is_flat, c, d), torch.where(is_flat, d, c)
    ratio = small / large
    scale = (large + small * ratio).reciprocal()
    real = torch.where(is_flat, a + b * ratio, a * ratio + b) * scale
    imag = torch.where(is_flat, b - a * ratio, b * ratio - a) * scale
    return torch.complex(
        torch.where(is_zero, a / c.abs(), real), torch.where(is_zero, b / d.abs(), imag)
    )


complex_decomposition(aten.reciprocal.default, prims.reciprocal.default)(partial(divide, 1))


@complex_decomposition(aten.eq.Tensor, aten.eq.Scalar, prims.eq.default)
def equal(x: Any, y: Any) -> torch.Tensor:
    a, b, c, d = promoted(x, y)
    return (a == c) & (b == d)


complex_decomposition(aten.ne.Tensor, aten.ne.Scalar, prims.ne.default)(lambda x, y: ~equal(x, y))
complex_decomposition(aten.isfinite.default, prims.isfinite.default)(
    lambda z: prims.real(z).isfinite() & prims.imag(z).isfinite()
)
complex_decomposition(aten.isinf.default)(lambda z: prims.real(z).isinf() | prims.imag(z).isinf())


def _bilinear(operator: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return _product(operator, *parts(x), *parts(y))


for _operator in (aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default):
    complex_decomposition(_operator)(partial(_bilinear, _operator))
complex_decomposition(aten.vdot.default)(lambda x, y: torch.dot(x.conj(), y))


@complex_decomposition(aten.convolution.default)
def convolution(x: Any, weight: Any, bias: Any, *options: Any) -> torch.Tensor:
    sums = _bilinear(lambda a, b: aten.convolution(a, b, None, *options), x, weight)
    return sums if bias is None else sums + bias.reshape(-1, *[1] * (x.ndim - 2))


def _by_length_and_angle(multiply: Any, add: Any, z: Any, *args: Any, dtype: Any = None) -> Any:
    dtype = dtype or z.dtype
    if not dtype.is_complex:
        return multiply(z.to(dtype), *args)
    wide = z.to(dtype).to(torch.complex128)
    return torch.polar(multiply(wide.abs(), *args), add(wide.angle(), *args)).to(dtype)


complex_decomposition(aten.prod.default, aten.prod.dim_int)(
    partial(_by_length_and_angle, torch.prod, torch.sum)
)
complex_decomposition(aten.cumprod.default)(
    partial(_by_length_and_angle, torch.cumprod, torch.cumsum)
)


@complex_decomposition(aten.var.correction)
def variance(z: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.add(*(aten.var.correction(x, *args, **kwargs) for x in parts(z)))


complex_decomposition(prims.var.default)(
    lambda z, dims, correction=1: variance(z, dims, correction=correction)
)
complex_decomposition(aten.std.correction)(lambda *args, **kwargs: variance(*args, **kwargs).sqrt())
