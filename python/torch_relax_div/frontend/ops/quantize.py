"""The operators that PT2E and quantisation-aware training leave in a graph."""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Defines the operators.

from ...ir.values import constant_value
from ._prelude import (
    Operand,
    R,
    Tensor,
    Translator,
    Unsupported,
    aten,
    axis_of,
    converter,
    decomposition,
    dtype_of,
    is_tensor,
    numel_of,
)
from .selection import clamp

quantized = torch.ops.quantized_decomposed
_FARTHEST_ZERO = 255  # Integer kernels add up 32,768 products of such differences in an int32.


def _along(x: torch.Tensor, axis: int, values: torch.Tensor) -> torch.Tensor:
    return values.reshape([-1 if n == axis % x.ndim else 1 for n in range(x.ndim)])


def _number(value: Any) -> Any:
    """A tensor that eager reads as a Python number, and that promotes as one."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.reshape([]).double() if value.is_floating_point() else value.reshape([])


def _steps(x: torch.Tensor, inverse: Any, zero: Any) -> torch.Tensor:
    steps = torch.round(x.float() * inverse)
    return steps + zero if isinstance(zero, torch.Tensor) or zero else steps


def _codes(steps: torch.Tensor, low: int, high: int, dtype: torch.dtype) -> torch.Tensor:
    """A cast straight to bytes would go through int64, which is slow."""
    codes = steps.clamp(low, high)
    return (codes.int() if dtype in (torch.int8, torch.uint8) else codes).to(dtype)


@converter(quantized.quantize_per_tensor.default)
def quantize_by_numbers(
    t: Translator, x: Tensor, scale: float, zero: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    """They become tensors with an axis, so that layers that differ in them share a kernel."""
    is_known = all(isinstance(n, int | float) for n in (scale, zero, low, high))
    if not (is_known and scale and x.ty.ndim and dtype in (torch.int8, torch.uint8)):
        raise Unsupported("this needs an axis, a fixed scale and bytes")
    inverse, shift = (
        t.weight(torch.tensor([n], dtype=torch.float32, device="cpu")) for n in (1.0 / scale, zero)
    )
    steps = t.emit(R.round(t.binary(R.multiply, t.cast(x, torch.float32), inverse)))
    codes = clamp(t, t.binary(R.add, steps, shift) if zero else steps, low, high)
    return t.cast(t.cast(codes, torch.int32), dtype)


@decomposition(quantized.quantize_per_tensor.default, quantized.quantize_per_tensor.tensor)
def quantize(
    x: torch.Tensor, scale: Any, zero: Any, low: int, high: int, dtype: torch.dtype
) -> torch.Tensor:
    inverse = 1.0 / _number(scale)
    inverse = inverse.float() if isinstance(inverse, torch.Tensor) else inverse
    return _codes(_steps(x, inverse, _number(zero)), low, high, dtype)


@decomposition(quantized.quantize_per_channel.default)
def quantize_channels(
    x: torch.Tensor, scales: Any, zeros: Any, axis: int, low: int, high: int, dtype: torch.dtype
) -> torch.Tensor:
    return _codes(
        _steps(x, 1.0 / _along(x, axis, scales), _along(x, axis, zeros)), low, high, dtype
    )


def _dequantize(t: Translator, x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
    is_ordinary = dtype_of(x) in (torch.int8, torch.uint8) and not dtype_of(zero).is_floating_point
    if not (is_ordinary and dtype_of(scale) is t.result_dtype() is torch.float32):
        raise Unsupported("Relax's operator does not round as this one does")
    if (known := constant_value(zero)) is None:
        message = f"a zero point must lie within {_FARTHEST_ZERO} of 0"
        t.checks.fail_if_any(
            "ValueError",
            message,
            lambda v: (v < -_FARTHEST_ZERO) | (v > _FARTHEST_ZERO),
            t.cast(zero, torch.int64),
        )
    elif known.double().abs().max() > _FARTHEST_ZERO:
        raise Unsupported("the zero point is too large for Relax's operator")
    zero = t.cast(zero, torch.int32) if known is None else t.weight(known.int())
    return t.emit(R.dequantize(x, scale, zero, axis, "float32"))


@converter(quantized.dequantize_per_tensor.default, quantized.dequantize_per_tensor.tensor)
def dequantize(t: Translator, x: Tensor, scale: Operand, zero: Operand, *_limits: Any) -> Tensor:
    if not x.ty.ndim or any(is_tensor(y) and numel_of(y) != 1 for y in (scale, zero)):
        raise Unsupported("Relax's operator needs an axis, and one scale")
    zero = zero if is_tensor(zero) else t.scalar(zero, torch.int64)
    return _dequantize(t, x, t.reshape(t.scalar(scale, torch.float32), []), t.reshape(zero, []), 0)


@converter(quantized.dequantize_per_channel.default)
def dequantize_channels(
    t: Translator, x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_limits: Any
) -> Tensor:
    zeros = t.scalar(0, torch.int32) if zeros is None else zeros
    return _dequantize(t, x, scales, zeros, axis_of(x, axis))


@decomposition(quantized.dequantize_per_tensor.default, quantized.dequantize_per_tensor.tensor)
def dequantize_plainly(
    x: torch.Tensor, scale: Any, zero: Any, *_limits: Any, out_dtype: torch.dtype | None = None
) -> torch.Tensor:
    dtype = out_dtype or torch.float32
    return ((x.to(dtype).reshape(x.shape or [1]) - _number(zero)) * _number(scale)).view(x.shape)


@decomposition(quantized.dequantize_per_channel.default)
def dequantize_channels_plainly(
    x: torch.Tensor, scales: Any, zeros: Any, axis: int, *_limits: Any, out_dtype: Any = None
) -> torch.Tensor:
    steps = x if zeros is None else x - _along(x, axis, zeros)
    return (steps * _along(x, axis, scales)).to(out_dtype or torch.float32)


@decomposition(quantized.choose_qparams.tensor)
def choose_scale_and_zero(
    x: torch.Tensor, low: int, high: int, eps: float, _dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    least, most = x.amin(), x.amax()
    torch._assert_async(least <= most, "a tensor to quantise holds NaN")
    least, most = least.clamp(max=0).view(1), most.clamp(min=0).view(1)
    scale = ((most - least) / float(high - low)).float().clamp(min=eps)
    zero = (low - torch.round(least / scale).int()).clamp(low, high)
    return scale.double(), zero.long()


def _faked(x: torch.Tensor, steps: torch.Tensor, low: int, high: int) -> tuple[Any, Any, Any]:
    """The codes, the narrowest dtype for them, and where they were not clamped."""
    if x.dtype is torch.float64:
        raise NotImplementedError("float64 tensors are not quantised")
    fitting = (torch.int8, torch.uint8, torch.int32, torch.int64)
    dtype = next(d for d in fitting if torch.iinfo(d).min <= low and high <= torch.iinfo(d).max)
    codes = torch.where(steps > low, steps.clamp(max=high), low).to(dtype)
    return codes, dtype, (low <= steps) & (steps <= high)


@decomposition(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize(x: torch.Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Any, Any]:
    if not isinstance(scale, torch.Tensor):
        scale, zero = (
            x.new_full([], scale, dtype=torch.float32),
            x.new_full([], zero, dtype=torch.int32),
        )
    scale, zero = scale.float().reshape([]), zero.int().reshape([])
    codes, dtype, is_inside = _faked(x, _steps(x, 1 / scale, zero), low, high)
    restored = quantized.dequantize_per_tensor.tensor(codes, scale, zero, low, high, dtype)
    return restored.to(x.dtype), is_inside


@decomposition(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def fake_quantize_if(
    x: torch.Tensor, scale: Any, zero: Any, is_on: Any, low: int, high: int
) -> tuple[Any, Any]:
    (result, is_inside), is_on = fake_quantize(x, scale, zero, low, high), is_on.reshape([]) != 0
    return torch.where(is_on, result, x), is_inside | ~is_on


@decomposition(aten.fake_quantize_per_tensor_affine.tensor_qparams)
def fake_quantize_by_tensors(x: torch.Tensor, scale: Any, zero: Any, low: int, high: int) -> Any:
    return fake_quantize(x, scale, zero, low, high)[0]


@decomposition(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_channels(
    x: torch.Tensor, scales: Any, zeros: Any, axis: int, low: int, high: int
) -> tuple[Any, Any]:
    if zeros.is_floating_point():
        raise NotImplementedError("zero points that are not integers are not translated")
    steps = _steps(x, 1 / _along(x, axis, scales), _along(x, axis, zeros))
    codes, dtype, is_inside = _faked(x, steps, low, high)
    restored = quantized.dequantize_per_channel(codes, scales, zeros, axis, low, high, dtype)
    return restored.to(x.dtype), is_inside


@decomposition(aten._fake_quantize_learnable_per_tensor_affine.default)
def fake_quantize_learnt(
    x: torch.Tensor, scale: Any, zero: Any, low: int, high: int, *_: Any
) -> Any:
    return fake_quantize(x, scale[0], zero[0].round().clamp(low, high), low, high)[0]


@decomposition(aten._fake_quantize_learnable_per_channel_affine.default)
def fake_quantize_learnt_channels(
    x: torch.Tensor, scales: Any, zeros: Any, axis: int, low: int, high: int, *_: Any
) -> Any:
    zeros = zeros.round().clamp(low, high).int()
    return fake_quantize_channels(x, scales, zeros, axis, low, high)[0]
