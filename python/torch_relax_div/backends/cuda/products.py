"""Puts matrix products on tensor cores, and makes convolutions into products for dlight."""

from collections.abc import Sequence
from typing import Any

import torch
import tvm_ffi
from tvm import te

from ...ir.code import buffer
from ...ir.emitter import compute
from ...ir.function import OPAQUE, SCHEDULED
from ...ir.scalar import Scalar, ceil_div, index, product
from ...ir.values import Tensor, are_ones, dtype_of, is_empty, is_static, shape_of
from ...ir.windows import tap, zero_outside
from ...primitives.cuda.handwritten import launch
from ...primitives.lowering import Lowering
from ...primitives.products import has_torch_layout, is_long_product, is_thin_convolution

_TILE, _THREADS = 64, 128  # As in tensor_cores.cuh.
_FEWEST_ROWS = 16  # Below this, a product only streams its right operand.
_PRECISIONS = {
    "float16": "half",
    "bfloat16": "nv_bfloat16",
    "float32": "nvcuda::wmma::precision::tf32",
}


def _is_ordinary(e: Lowering, call: Any) -> bool:
    is_empty_anywhere = any(is_empty(shape_of(x)) for x in (*call.args, call))
    return (
        dtype_of(call) is torch.float32 and not is_empty_anywhere and not is_long_product(e, call)
    )


def convolution(e: Lowering, call: Any, x: Tensor, weight: Tensor) -> Tensor | None:
    """The windows as a matrix. dlight inlines that into its loads, so it is never stored."""
    attrs, shape, window = call.attrs, shape_of(call), shape_of(weight)[1:]
    if not (
        _is_ordinary(e, call)
        and dtype_of(x) is dtype_of(weight) is torch.float32
        and has_torch_layout(call)
    ):
        return None
    if (
        attrs.groups != 1
        or not is_static(shape[1:])
        or is_thin_convolution(call)
        or are_ones(window)
    ):
        return None

    def describe(image: Any, taps: Any) -> Any:
        def patch(at: list[Scalar]) -> Scalar:
            (batch, *pixel), (channel, *steps) = at[: len(window)], at[len(window) :]
            source = list(map(tap, pixel, steps, attrs.strides, attrs.dilation, attrs.padding))
            return zero_outside(image(batch, channel, *source), source, image.shape[2:])

        def element(at: list[Scalar]) -> Scalar:
            return te.sum(taps(at[1], *axes) * patches(at[0], *at[2:], *axes), axis=axes)

        patches = compute([shape[0], *shape[2:], *window], patch, "patches")
        axes = [te.reduce_axis((index(0), index(size)), f"k{n}") for n, size in enumerate(window)]
        return compute(shape, element, "convolution")

    return e.kernel("convolution", describe, x, weight)


def on_tensor_cores(
    dtypes: Sequence[str], e: Lowering, call: Any, a: Tensor, b: Tensor
) -> Tensor | None:
    """A product of one of those dtypes whose result is float32."""
    left, right, dtype = shape_of(a), shape_of(b), str(a.ty.dtype)
    if dtype not in dtypes or a.ty.dtype != b.ty.dtype or min(len(left), len(right)) < 2:
        return None
    batch = right[:-2]
    if not _is_ordinary(e, call) or (batch and not tvm_ffi.structural_equal(batch, left[:-2])):
        return None
    rows, (depth, columns) = product(left[len(batch) : -1]), right[-2:]
    if any(isinstance(n, int) and n < _FEWEST_ROWS for n in (rows, depth, columns)):
        return None
    buffers = [buffer(left, dtype), buffer(right, dtype), buffer(shape_of(call), "float32")]
    body = launch(
        __package__,
        "tensor_cores.cuh",
        f"tensor_core_product<{_PRECISIONS[dtype]}>",
        buffers,
        [rows, columns, depth],
        blocks=product(batch) * ceil_div(rows, _TILE) * ceil_div(columns, _TILE),
        threads=_THREADS,
    )
    return e.call_body("tensor_core_matmul", [a, b], buffers, body, OPAQUE | SCHEDULED)[0]
