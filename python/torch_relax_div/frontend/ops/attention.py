"""Scaled dot-product attention, and the operators of torch's that hold it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch._higher_order_ops.flex_attention import flex_attention, math_attention
from tvm import tirx

from ...dtypes import computation_dtype, tvm_name
from ...ir.scalar import product
from ...ir.values import are_ones, is_symbolic
from ...primitives.attention import HEADS_AND_TOKENS, written_out
from ._prelude import (
    Operand,
    R,
    Size,
    Tensor,
    Translator,
    Unsupported,
    aten,
    converter,
    decomposition,
    dtype_of,
    is_empty,
    shape_of,
)
from .linalg import require_one_dtype


def _in_four_axes(t: Translator, x: Tensor, batch: list[Size]) -> Tensor:
    """With one axis for that batch, and one for the heads."""
    inner = [1, 1, *shape_of(x)][-3:]
    x = t.broadcast_to(t.reshape(x, [*shape_of(x)[:-3], *inner]), [*batch, *inner])
    return t.reshape(x, [product(batch), *inner])


def _bias(t: Translator, mask: Tensor, dtype: torch.dtype, batch: list[Size], keys: Size) -> Tensor:
    if dtype_of(mask) is torch.bool:
        mask = t.where(mask, t.scalar(0, dtype), t.scalar(-math.inf, dtype))
    mask = t.broadcast_to(mask, [*shape_of(mask)[:-1], keys])
    return _in_four_axes(t, mask, [1] * len(batch) if are_ones(shape_of(mask)[:-3]) else batch)


@converter(aten.scaled_dot_product_attention.default)
def attention(
    t: Translator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: Operand | None,
    _grouped: bool,
) -> Tensor:
    if dropout != 0:
        raise Unsupported("attention with dropout cannot be decomposed")
    require_one_dtype(query, key, value)
    if is_empty(shape_of(value)):
        return t.full(t.result_shape(), 0, dtype_of(query))
    *batch, heads, _, _ = [1, *t.result_shape()] if len(t.result_shape()) == 2 else t.result_shape()
    query, key, value = (_in_four_axes(t, x, batch) for x in (query, key, value))
    query = t.broadcast_to(query, [shape_of(query)[0], heads, *shape_of(query)[2:]])
    key = t.assume_shape(key, [*shape_of(key)[:3], shape_of(query)[3]])
    value = t.assume_shape(value, [*shape_of(value)[:2], shape_of(key)[2], shape_of(value)[3]])
    if is_symbolic(scale):
        query, scale = t.binary(R.multiply, query, scale), 1
    bias = None if mask is None else _bias(t, mask, dtype_of(query), batch, shape_of(key)[2])
    if t.writes_out:
        return t.reshape(
            written_out(t, query, key, value, bias, scale, is_causal), t.result_shape()
        )
    result = R.nn.attention(
        *(t.permute(x, HEADS_AND_TOKENS) for x in (query, key, value)),
        bias,
        None
        if scale is None
        else tirx.FloatImm(tvm_name(computation_dtype(dtype_of(query))), scale),
        "TopLeft" if is_causal else None,
    )
    return t.reshape(t.permute(t.emit(result), HEADS_AND_TOKENS), t.result_shape())


decomposition(flex_attention)(math_attention)


# AOTAutograd lowers attention to these two, whose saved statistic is each row's log-sum-exp.


@converter(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_inference(
    t: Translator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: Operand | None,
) -> list[Tensor]:
    if any(x.op == "output" or (x.args[1] == 1 and x.users) for x in t.node.users):
        raise Unsupported("the statistic is needed")
    result = attention(t, query, key, value, mask, dropout, is_causal, scale, True)
    return [result, t.stand_in(t.node.meta["val"][1])]


def _scores(
    query: torch.Tensor, key: torch.Tensor, is_causal: bool, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    scores = query @ key.mT * scale
    if is_causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
        scores = torch.where(visible, scores, -math.inf)
    return scores if mask is None else scores + mask


def _wide_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v = (_wide_heads(x, query.shape[1]) for x in (query, key, value))
    scores = _scores(q, k, is_causal, attn_mask, q.shape[-1] ** -0.5 if scale is None else scale)
    statistic = scores.logsumexp(-1)
    result = (aten._safe_softmax(scores, -1) @ v).to(query.dtype)
    return result, torch.where(statistic == -math.inf, 0, statistic)


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def flash_attention_backward(
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    result: torch.Tensor,
    statistic: torch.Tensor,
    _dropout: float,
    is_causal: bool,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, ...]:
    g, q, k, v, out = (_wide_heads(x, query.shape[1]) for x in (grad, query, key, value, result))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    weights = (_scores(q, k, is_causal, attn_mask, scale) - statistic[..., None]).exp()
    grad_scores = weights * (g @ v.mT - (g * out).sum(-1, keepdim=True)) * scale
    grads = zip((grad_scores @ k, grad_scores.mT @ q, weights.mT @ g), (query, key, value))
    return tuple(x.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype) for x, like in grads)


# Without gradients, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call these two.

_KEY_PADDING_MASK = 1


@decomposition(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _width: int,
    heads: int,
    in_weight: torch.Tensor,
    in_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING_MASK else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, result.new_empty(0)
    return result, weights.mean(1) if average_weights else weights


@decomposition(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(x: torch.Tensor, width: int, heads: int, *options: Any) -> torch.Tensor:
    projections, (use_gelu, norm_first, epsilon), norms = options[:4], options[4:7], options[7:11]
    up, down, (mask, mask_type, *_) = options[11:13], options[13:15], (*options[15:], None, None)

    def attend(y: torch.Tensor) -> torch.Tensor:
        arguments: Any = y, y, y, width, heads, *projections, mask
        return aten._native_multi_head_attention(*arguments, False, True, mask_type)[0]

    def feed_forward(y: torch.Tensor) -> torch.Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(y, *up)), *down)

    for layer, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + layer(F.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = F.layer_norm(x + layer(x), [width], weight, bias, epsilon)
    return x
