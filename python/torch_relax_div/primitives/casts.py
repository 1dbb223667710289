"""`astype` and `dequantize`, by the same steps as torch."""

from typing import Any

import torch
from tvm import tirx

from ..dtypes import HALVES, rounds_once, tvm_name
from ..ir import scalar
from ..ir.scalar import Scalar
from ..ir.tags import Dequantize
from ..ir.values import Tensor, dtype_of, shape_of
from .lowering import Lowering, lowers


def rounded(
    e: Lowering, x: Tensor, dtype: torch.dtype, attrs: dict[str, Any] | None = None
) -> Tensor:
    """A float32 tensor as a 16-bit one."""

    def narrow(value: Scalar) -> Scalar:
        is_by_bits = dtype is torch.bfloat16 and e.traits.fuses  # Our CPU kernels round any cast.
        return (scalar.round_to_bfloat16(value) if is_by_bits else value).astype(tvm_name(dtype))

    return e.pointwise("round", narrow, x, attrs=attrs)


@lowers("astype")
def cast(e: Lowering, call: Any, x: Tensor) -> Tensor | None:
    source, dtype = dtype_of(x), dtype_of(call)
    if source is dtype:
        return None
    if dtype in HALVES and source.itemsize == 1:  # Nothing is rounded.
        return e.pointwise("cast", lambda v: v.astype("float32").astype(tvm_name(dtype)), x)
    if dtype in HALVES:
        if source is torch.float64 and rounds_once(dtype):
            x = e.pointwise("round_to_odd", scalar.round_to_odd, x)
        return rounded(e, e.cast(x, torch.float32), dtype)
    if source in HALVES and dtype is not torch.float32:
        return e.cast(e.widen(x), dtype)
    if dtype is torch.bool and source.is_floating_point:
        return e.pointwise("is_nonzero", lambda v: scalar.negate(tirx.abs(v) <= 0), x)
    if dtype.is_floating_point or torch.bool in (source, dtype):
        return None
    if source.is_floating_point and dtype.itemsize < 4:
        return e.cast(e.cast(x, torch.int64 if dtype is torch.uint8 else torch.int32), dtype)
    if source.is_floating_point or torch.promote_types(source, dtype) is dtype:
        return None
    return e.wrapped(e.stock(call))


@lowers("dequantize")
def dequantize(e: Lowering, call: Any, *operands: Tensor) -> Tensor | None:
    if list(map(dtype_of, (call, *operands[1:]))) != [torch.float32, torch.float32, torch.int32]:
        return None
    shape, axis = shape_of(call), call.attrs.axis % call.ty.ndim
    # As in `multiply`, a hidden zero keeps the product from being fused with an addition.
    hidden = [e.scalar(0, torch.int32)] if e.traits.fuses else []

    def element(at: list[Scalar], codes: Any, *parameters: Any) -> Scalar:
        scale, zero, *bits = (x(*[at[axis]] * x.ndim) for x in parameters)
        value = (codes(*at).astype("int32") - zero).astype("float32") * scale
        return scalar.xor_bits(value, *bits) if bits else value

    attrs = Dequantize(axis).attrs()
    return e.generate("dequantize", shape, element, *operands, *hidden, attrs=attrs)
