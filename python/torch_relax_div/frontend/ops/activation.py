"""Activation functions that Relax has, or that would be slow as a chain of small operators."""

import torch

from ...ir.scalar import libm, like, select
from ._prelude import (
    Operand,
    R,
    Scalar,
    Tensor,
    Translator,
    Unsupported,
    aten,
    converter,
    decomposition,
    dtype_of,
    shape_of,
)
from .unary import float_function


@converter(aten.gelu.default)
def gelu(t: Translator, x: Tensor, approximate: str) -> Tensor:
    operator = R.nn.gelu if approximate == "none" else R.nn.gelu_tanh
    return t.emit(operator(x))


@converter(aten.silu.default)
def silu(t: Translator, x: Tensor) -> Tensor:
    return t.emit(R.nn.silu(x))


@converter(aten.hardsigmoid.default, aten.hardswish.default)
def hard_gate(t: Translator, x: Tensor) -> Tensor:
    """Tracing torch's decomposition for each layer would slow a MobileNet's compile."""
    if dtype_of(x) not in (torch.float32, torch.float64):
        raise Unsupported("only the decomposition widens its operand")
    gate = t.emit(R.clip(t.binary(R.add, x, 3), 0.0, 6.0))
    is_swish = t.node.target is aten.hardswish.default
    return t.binary(R.divide, t.binary(R.multiply, x, gate) if is_swish else gate, 6)


@converter(aten.leaky_relu.default)
def leaky_relu(t: Translator, x: Tensor, slope: Operand) -> Tensor:
    if not isinstance(slope, int | float):
        raise Unsupported("the slope of leaky_relu must be a number")
    return t.emit(R.nn.leakyrelu(x, slope))


@float_function(aten.elu.default)
def elu(x: Scalar, alpha: float, scale: float, input_scale: float) -> Scalar:
    negative = libm("expm1", x * like(x, input_scale)) * like(x, alpha * scale)
    return select(x <= 0, negative, x * like(x, scale))


@converter(aten.softplus.default)
def softplus(t: Translator, x: Tensor, beta: float, threshold: float) -> Tensor:
    return t.emit(R.nn.softplus(x, beta, threshold))


@converter(aten.dropout.default, aten.feature_dropout.default)
@converter(aten.alpha_dropout.default, aten.feature_alpha_dropout.default)
def dropout(t: Translator, x: Tensor, probability: float, train: bool) -> Tensor:
    if train and probability != 0:
        raise Unsupported("dropout in training mode cannot be decomposed")
    return x


@converter(aten.native_dropout.default)
def native_dropout(
    t: Translator, x: Tensor, probability: float, train: bool | None
) -> list[Tensor]:
    return [dropout(t, x, probability, train is not False), t.full(shape_of(x), True, torch.bool)]


@decomposition(aten.rrelu.default)
def rrelu(
    x: torch.Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> torch.Tensor:
    if training:
        return torch.where(x <= 0, x * torch.empty_like(x).uniform_(lower, upper), x)
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
