"""Convolutions."""

import operator
from typing import Any

import torch

from ...dtypes import tvm_name
from ...ir.scalar import minimum, product
from ...primitives.movement import padded
from ...primitives.products import CONVOLUTIONS
from ._prelude import (
    R,
    Tensor,
    Translator,
    Unsupported,
    aten,
    converter,
    decomposition,
    dtype_of,
    is_empty,
    is_static,
    precondition,
    rank_of,
    shape_of,
)
from .linalg import require_one_dtype

_TRANSPOSED = {1: R.nn.conv1d_transpose, 2: R.nn.conv2d_transpose, 3: R.nn.conv3d_transpose}


def per_axis(values: int | list[int], rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    if not is_static(values):
        raise Unsupported("a window's size, stride and padding must not be symbolic")
    return values * rank if len(values) == 1 else values


def _absorb_padding(t: Translator, x: Tensor, widths: list[int]) -> tuple[Tensor, list[int]]:
    """Zeros that the program put around the image become the convolution's own padding."""
    source, pairs = t.zero_padded.get(x, (x, []))
    if len(pairs) > len(widths):
        return x, widths
    pairs = [*pairs, *[0] * (len(widths) - len(pairs))]  # The last axis comes first.
    return source, [a + b for a, b in zip(widths, pairs[-2::-2] + pairs[::-2])]


@precondition(aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d)
@precondition(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def require_pixels(t: Translator, x: Tensor, weight: Tensor, *_options: Any) -> None:
    rank = rank_of(weight) - 2
    planes, pixels = product(shape_of(x)[:-rank]), product(shape_of(x)[-rank:])
    t.checks.require(minimum(planes, 1) <= pixels, "an image to convolve must have pixels")


@converter(aten.convolution.default)
def convolution(
    t: Translator,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    require_one_dtype(x, weight, bias)
    dtype, rank = dtype_of(x), rank_of(weight) - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    reach = [d * (k - 1) for d, k in zip(dilation, shape_of(weight)[2:])]
    if padding == "same":
        widths = [r // 2 for r in reach] + [r - r // 2 for r in reach]
    else:
        widths = per_axis(0 if isinstance(padding, str) else padding, rank) * 2
    for size in t.result_shape()[-rank:]:
        t.checks.require(size > 0, "the kernel is larger than the padded input")
    if not transposed:
        x, widths = _absorb_padding(t, x, widths)
    if rank_of(x) == rank + 1:
        x = t.reshape(x, [1, *shape_of(x)])
    shape = [shape_of(x)[0], *t.result_shape()[-rank - 1 :]]

    out_dtype, extra = None if bias is None else tvm_name(dtype), per_axis(output_padding, rank)
    options = {
        "strides": stride,
        "padding": widths,
        "dilation": dilation,
        "groups": groups,
        "out_dtype": out_dtype,
    }
    if is_empty(shape_of(x)):
        result = t.full(shape, 0, dtype)
    elif not transposed:
        result = t.emit(CONVOLUTIONS[rank](x, weight, **options))
    elif all(map(operator.lt, extra, stride)):
        result = t.emit(_TRANSPOSED[rank](x, weight, output_padding=extra, **options))
    else:  # Relax refuses such an output padding. What no padding makes up for is zero.
        after = [max(width - more, 0) for width, more in zip(widths[rank:], extra)]
        result = t.emit(
            _TRANSPOSED[rank](x, weight, **options | {"padding": widths[:rank] + after})
        )
        result = padded(t, result, shape, [0] * len(shape), t.scalar(0, dtype))
    if bias is not None:
        result = t.binary(R.add, result, t.reshape(bias, [1, shape[1], *[1] * rank]))
    return t.reshape(t.assume_shape(result, shape), t.result_shape())


@converter(aten.conv1d, aten.conv2d, aten.conv3d)
def conv(
    t: Translator,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Tensor:
    return convolution(t, x, weight, bias, stride, padding, dilation, False, [0], groups)


@decomposition(aten._convolution.default)
def from_torchscript(*arguments: Any) -> Any:
    """The last four only choose among cuDNN's kernels."""
    return aten.convolution(*arguments[:-4])


@decomposition(aten.conv_tbc.default)
def time_first(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, padding: int = 0) -> Any:
    result = torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=padding)
    return result.permute(2, 0, 1)


@decomposition(aten.convolution_backward.default)
def convolution_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    _bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> tuple[torch.Tensor | None, ...]:
    rank = weight.ndim - 2
    stride, padding, dilation = (per_axis(values, rank) for values in (stride, padding, dilation))
    none = [0] * rank

    def cropped(value: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return value[tuple(slice(size) for size in like.shape)]

    shortfall = [
        n - ((m - 1) * s - 2 * p + d * (k - 1) + 1)
        for n, m, s, p, d, k in zip(
            x.shape[2:], grad.shape[2:], stride, padding, dilation, weight.shape[2:]
        )
    ]
    grad_x = aten.convolution(
        grad,
        weight,
        None,
        stride,
        padding,
        dilation,
        not transposed,
        none if transposed else shortfall,
        groups,
    )
    # The weight's gradient is a convolution over the batch, with the channels as its batch.
    image, kernel = (grad, x) if transposed else (x, grad)
    image = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    grad_weight = aten.convolution(
        image, kernel.transpose(0, 1), None, dilation, padding, stride, False, none, groups
    )
    grads = (
        cropped(grad_x, x),
        cropped(grad_weight.transpose(0, 1), weight),
        grad.sum([0, *range(2, grad.ndim)]),
    )
    return tuple(value if is_wanted else None for value, is_wanted in zip(grads, wanted))
