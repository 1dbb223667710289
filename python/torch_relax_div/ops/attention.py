"""Scaled dot-product attention. Relax's own makes a fully masked row NaN, where torch gives 0."""

import math

import torch
from tvm import tirx

from ..translator import arithmetic
from ._prelude import (
    EagerRaises,
    Operand,
    Size,
    Tensor,
    Translator,
    aten,
    converter,
    dtype_of,
    is_empty,
    rank_of,
    shape_of,
)
from .linalg import product, require_one_dtype
from .norm import softmax


def _share_heads(t: Translator, x: Tensor, heads: Size) -> Tensor:
    """Repeats each key or value head for its group of query heads."""
    *outer, own, length, width = shape_of(x)
    if own == 1 or t.symbols.equal(own, heads):
        return x
    shape = [*outer, heads, length, width]
    return t.generate(
        "share_heads", shape, lambda at, v: v(*at[:-3], at[-3] // (heads // own), *at[-2:]), x
    )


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
    grouped: bool,
) -> Tensor:
    if dropout != 0:
        raise EagerRaises("attention with dropout is random; call .eval() on the model first")
    require_one_dtype(query, key, value)
    if is_empty(shape_of(value)):
        return t.full(t.result_shape(), 0, dtype_of(query))
    if grouped:
        key, value = (_share_heads(t, x, shape_of(query)[-3]) for x in (key, value))
    if scale is None:
        width = shape_of(query)[-1]
        scale = (
            max(width, 1) ** -0.5 if isinstance(width, int) else tirx.rsqrt(width.astype("float64"))
        )
    scores = product(t, query, t.move_axis(key, -2, -1))
    dtype = dtype_of(scores)
    scores = arithmetic.multiply(t, scores, t.scalar(scale, dtype))
    hidden = t.scalar(-math.inf, dtype)
    if is_causal:
        scores = t.where(
            t.generate("causal", shape_of(scores)[-2:], lambda at: at[1] <= at[0]), scores, hidden
        )
    if mask is not None:
        is_bool = dtype_of(mask) is torch.bool
        scores = arithmetic.add(
            t, scores, t.where(mask, t.scalar(0, dtype), hidden) if is_bool else t.cast(mask, dtype)
        )
    weights = softmax(t, scores, rank_of(scores) - 1, safe=True)
    return t.cast(product(t, weights, t.widen(value)), dtype_of(query))
