"""Normalisation layers and softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...ir.values import constant
from ...primitives.norm import LONGEST_FLOAT32_ROW, safe_softmax, softmax_kernel
from ._prelude import (
    R,
    Refused,
    Size,
    Tensor,
    Translator,
    aten,
    axis_of,
    converter,
    dtype_of,
    is_empty,
    is_static,
    rank_of,
    shape_of,
)
from .reduction import centre_of


def _operands(
    t: Translator, x: Tensor, shape: list[Size], *vectors: tuple[Tensor | None, int]
) -> list[Tensor]:
    """`x` and its vectors in one dtype. Each vector has the value that stands in for it."""
    is_mixed = any(v is not None and dtype_of(v) is not dtype_of(x) for v, _ in vectors)
    x = t.widen(x) if is_mixed else x

    def filled(value: int) -> Tensor:
        if is_static(shape):
            return constant(torch.full(shape, value, dtype=dtype_of(x), device="cpu"))
        return t.full(shape, value, dtype_of(x))

    return [
        x,
        *(
            filled(n) if v is None else t.assume_shape(t.cast(v, dtype_of(x)), shape)
            for v, n in vectors
        ),
    ]


def _with_statistics(
    t: Translator, result: Tensor, x: Tensor, axes: list[int], epsilon: float
) -> list[Tensor]:
    """Adds the mean, and the inverse of the standard deviation."""
    x = t.widen(x)
    mean = centre_of(t, x, axes)
    scale = t.emit(R.rsqrt(t.binary(R.add, t.emit(R.variance(x, axes, True)), epsilon)))
    if is_empty([shape_of(x)[axis] for axis in axes]):
        mean = t.full(shape_of(mean), 0, dtype_of(mean))
    results = enumerate((result, mean, scale))
    return [t.cast(t.reshape(y, t.result_shape(n)), t.result_dtype(n)) for n, y in results]


@converter(aten.layer_norm.default)
def layer_norm(
    t: Translator,
    x: Tensor,
    shape: list[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    _cudnn: bool = False,
) -> Tensor:
    if is_empty(shape_of(x)):
        return x
    operands = _operands(t, x, shape_of(x)[-len(shape) :], (weight, 1), (bias, 0))
    return t.cast(
        t.emit(R.nn.layer_norm(*operands, list(range(-len(shape), 0)), epsilon)), dtype_of(x)
    )


@converter(aten.native_layer_norm.default)
def native_layer_norm(
    t: Translator,
    x: Tensor,
    shape: list[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> list[Tensor]:
    result = layer_norm(t, x, shape, weight, bias, epsilon)
    return _with_statistics(t, result, x, list(range(-len(shape), 0)), epsilon)


@converter(aten.group_norm.default)
def group_norm(
    t: Translator,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    _cudnn: bool = False,
) -> Tensor:
    if is_empty(shape_of(x)):
        return x
    image = t.reshape(x, [*shape_of(x), 1]) if rank_of(x) == 2 else x
    image = t.widen(image) if dtype_of(x) is torch.bfloat16 else image  # Relax refuses it here.
    operands = _operands(t, image, shape_of(x)[1:2], (weight, 1), (bias, 0))
    result = t.emit(R.nn.group_norm(*operands, groups, 1, list(range(2, rank_of(image))), epsilon))
    return t.reshape(t.cast(result, dtype_of(x)), shape_of(x))


@converter(aten.native_group_norm.default)
def native_group_norm(
    t: Translator, x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_epsilon: Any
) -> list[Tensor]:
    batch, channels, pixels, groups, epsilon = sizes_and_epsilon
    rows = t.reshape(x, [batch, groups, channels // groups * pixels])
    return _with_statistics(t, group_norm(t, x, groups, weight, bias, epsilon), rows, [2], epsilon)


@converter(aten.batch_norm.default)
def batch_norm(
    t: Translator,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    _momentum: float,
    epsilon: float,
    _cudnn: bool = False,
) -> Tensor:
    if is_empty(shape_of(x)):
        return x
    operands = _operands(t, x, shape_of(x)[1:2], (weight, 1), (bias, 0), (mean, 0), (variance, 1))
    results = t.emit(R.nn.batch_norm(*operands, 1, epsilon, training=training))
    return t.cast(t.emit(results[0]), dtype_of(x))


@converter(aten._native_batch_norm_legit_no_training.default)
def batch_norm_no_training(t: Translator, x: Tensor, *others: Any) -> list[Tensor]:
    weight, bias, mean, variance, momentum, epsilon = others
    saved = [t.full(t.result_shape(i), 0, t.result_dtype(i)) for i in (1, 2)]
    return [batch_norm(t, x, weight, bias, mean, variance, False, momentum, epsilon), *saved]


def _safe_softmax(t: Translator, x: Tensor, axis: int) -> Tensor:
    """A row of -inf gives zeros."""
    length = shape_of(x)[axis]
    if not isinstance(length, int) or length <= LONGEST_FLOAT32_ROW:
        return softmax_kernel(t, t.widen(x), axis, safe=True)
    return safe_softmax(t, x, axis)


def _softmax(
    apply: Callable[..., Tensor], t: Translator, x: Tensor, dim: int, _dtype: Any = None
) -> Tensor:
    dtype = t.result_dtype()
    if not dtype.is_floating_point:
        raise Refused(f"eager PyTorch raises: softmax is not implemented for {dtype}")
    result = apply(t, t.at_least_1d(t.cast(x, dtype)), axis_of(x, dim))
    return t.reshape(t.cast(result, dtype), shape_of(x))


converter(aten.softmax.int, aten._softmax.default)(
    partial(_softmax, lambda t, x, axis: t.emit(R.nn.softmax(x, axis)))
)
converter(aten.log_softmax.int, aten._log_softmax.default)(
    partial(_softmax, lambda t, x, axis: t.emit(R.nn.log_softmax(x, axis)))
)
converter(aten._safe_softmax.default)(partial(_softmax, _safe_softmax))
