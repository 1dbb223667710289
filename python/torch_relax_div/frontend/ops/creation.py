"""Tensors made from numbers."""

from typing import Any

import torch

from ...dtypes import HALVES
from ...ir.scalar import literal
from ._prelude import Operand, R, Size, Tensor, Translator, aten, converter, decomposition, prims


def _filled(t: Translator, value: Operand) -> Tensor:
    return t.broadcast_to(t.checked_scalar(value, t.result_dtype()), t.result_shape())


@converter(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
@converter(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
@converter(aten.empty_strided.default, aten.new_empty_strided.default, aten.empty_permuted.default)
@converter(prims.empty_strided.default, prims.empty_permuted.default)
def zeros(t: Translator, *_shape_and_dtype: Any) -> Tensor:
    """An uninitialised tensor is zero too, so that it leaks nothing."""
    return _filled(t, 0)


@converter(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(t: Translator, *_shape_and_dtype: Any) -> Tensor:
    return _filled(t, 1)


@converter(aten.full.default, aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def full(t: Translator, _shape: Any, value: Operand, _dtype: torch.dtype | None = None) -> Tensor:
    return _filled(t, value)


@converter(aten.new_full.default)
def new_full(
    t: Translator, _like: Tensor, _shape: Any, value: Operand, _dtype: torch.dtype | None
) -> Tensor:
    return _filled(t, value)


@converter(aten.scalar_tensor.default)
def scalar_tensor(t: Translator, value: Operand, _dtype: torch.dtype | None) -> Tensor:
    return _filled(t, value)


def _sequence(t: Translator, start: Operand, step: Operand) -> Tensor:
    dtype = t.result_dtype()
    if all(isinstance(x, int) for x in (start, step, *t.result_shape())):
        end = start + step * t.result_shape()[0]
        if abs(end) < 2**24:  # Then no accumulator rounds.
            return t.cast(t.emit(R.arange(start, end, step, "int64")), dtype)
    # The accumulators of torch's CPU kernel.
    wide = (
        "int64" if not dtype.is_floating_point else "float32" if dtype.itemsize == 2 else "float64"
    )
    first, stride = (
        literal(v, wide) if isinstance(v, int | float) else v.astype(wide) for v in (start, step)
    )
    values = t.generate("arange", t.result_shape(), lambda at: first + at[0].astype(wide) * stride)
    return t.cast(values, dtype)


@converter(aten.arange.default)
def arange(t: Translator, _end: Operand, _dtype: torch.dtype | None) -> Tensor:
    return _sequence(t, 0, 1)


@converter(aten.arange.start)
def arange_from(t: Translator, start: Operand, _end: Operand, _dtype: torch.dtype | None) -> Tensor:
    return _sequence(t, start, 1)


@converter(aten.arange.start_step, aten.range.step)
def arange_by(
    t: Translator, start: Operand, _end: Operand, step: Operand, _dtype: torch.dtype | None
) -> Tensor:
    return _sequence(t, start, step)


@converter(prims.iota.default)
def iota(t: Translator, _length: Size, start: Size, step: Size, *_dtype_and_grad: Any) -> Tensor:
    return _sequence(t, start, step)


@converter(aten.hann_window, aten.hamming_window, aten.blackman_window, aten.bartlett_window)
@converter(aten.kaiser_window, aten.fft_fftfreq, aten.fft_rfftfreq)
def from_eager(t: Translator, *arguments: Any) -> Tensor:
    """Export fixes their lengths, so they are constants."""
    make: Any = t.node.target
    return t.weight(make(*arguments[:-1], dtype=t.result_dtype(), device="cpu"))


def _bound(value: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        exact = torch.float64 if isinstance(value, float | torch.SymFloat) else torch.int64
        value = torch.scalar_tensor(value, dtype=exact, device=device)
    return value.to(dtype)


@decomposition(aten.linspace.default, aten.linspace.Tensor_Tensor)
@decomposition(aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def linspace(
    start: Any, end: Any, steps: int, *, dtype: Any = None, device: Any = None, **_layout: Any
) -> torch.Tensor:
    """As torch's CPU kernel: whole bounds for integers, and one rounding from the nearer end."""
    dtype = dtype or torch.get_default_dtype()
    if dtype in HALVES:
        return torch._refs.linspace(start, end, steps, dtype=dtype, device=device)
    wide = dtype if dtype.is_floating_point else torch.float64
    first, last = (_bound(x, dtype, device).to(wide) for x in (start, end))
    taken = torch.arange(steps, device=device)
    is_early = taken < steps // 2
    distance = torch.where(is_early, taken, taken - (steps - 1)).to(wide)
    values = torch.addcmul(
        torch.where(is_early, first, last), (last - first) / (steps - 1), distance
    )
    return torch.where(taken == 0, first, values).to(dtype)
