"""Finds the attention that the fused kernel can do: Relax's operator, and the written-out form."""

import math
from collections import Counter
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import ir, relax

from ...ir.values import (
    Tensor,
    constant,
    dtype_of,
    has_sizes,
    is_empty,
    is_static,
    literal_value,
    rank_of,
    shape_of,
)
from ...primitives.attention import HEADS_AND_TOKENS
from ...primitives.lowering import Lowering
from ...primitives.own_operators import call_own, define

R = relax.op

_WIDEST_HEAD = 512  # The kernel's blocks are on the stack.
_FEWEST_KEYS = 128  # With fewer, written-out scores stay in cache.


def _result_type(call: Any, _builder: Any) -> Any:
    query, _, value, *_ = call.args
    return relax.TensorType([*query.ty.shape.values[:3], value.ty.shape.values[3]], "float32")


# Its operands are those of `nn.attention`. If the bias `replaces`, it does so wherever it is not 0.
# Unless it `is_safe`, a row that sees no key is NaN.
define("attention", FPurity=True, FInferType=_result_type)


def _fused(*operands: Any, **options: Any) -> Any:
    return call_own(
        "attention", *operands, **{"is_causal": False, "is_safe": True, "replaces": False} | options
    )


def _fits(heads: list[Any], widths: list[Any], tensors: Any) -> bool:
    is_fixed = is_static([*heads, *widths]) and max(widths) <= _WIDEST_HEAD
    return is_fixed and not any(is_empty(shape_of(x)) for x in tensors)


def lower_attention(e: Lowering, call: Any, *operands: Tensor) -> Any:
    attrs, (heads, widths) = call.attrs, zip(*(shape_of(x)[2:] for x in operands[:3]))
    if attrs.window_size is not None or attrs.causal_mask not in (None, "TopLeft"):
        return None
    if dtype_of(call) is torch.float64 or not _fits(list(heads), list(widths), operands):
        return None
    scale = widths[0] ** -0.5 if attrs.scale is None else attrs.scale.value
    fused = _fused(*map(e.widen, operands), scale=scale, is_causal=bool(attrs.causal_mask))
    return e.cast(e.emit(fused), dtype_of(call))


class _Matcher:
    def __init__(self, function: relax.Function, block: Any):
        self._values = {x.var: x.value for x in block.bindings}
        bindings = (x for part in function.body.blocks for x in part.bindings)
        self._uses = Counter(y for x in bindings for y in relax.analysis.used_vars(x.value))

    def _arguments(self, x: Any, name: str) -> list[Any]:
        """Of the call that gives `x`, if it is one of that operator."""
        call = self._values.get(x)
        is_match = isinstance(call, ir.Call) and call.op.same_as(ir.Op.get(f"relax.{name}"))
        return list(call.args) if is_match else []

    def _is_over_keys(self, x: Any) -> bool:
        axes = self._values[x].attrs.axis
        axes = [axes] if isinstance(axes, int) else axes or []
        return [int(axis) % rank_of(x) for axis in axes] == [rank_of(x) - 1]

    def _softmax(self, weights: Any) -> tuple[Any, bool] | None:
        """Its scores, and whether it gives zeros for a row of -inf."""
        is_hidden, zero, plain = self._arguments(weights, "where") or (None, None, weights)
        if not (scores := self._arguments(plain, "nn.softmax")) or not self._is_over_keys(plain):
            return None
        if is_hidden is None:
            return scores[0], False
        top, lowest = self._arguments(is_hidden, "equal") or (None, None)
        is_top = any(x.same_as(scores[0]) for x in self._arguments(top, "max")) and rank_of(
            top
        ) == rank_of(plain)
        if (
            is_top
            and self._is_over_keys(top)
            and (literal_value(zero), literal_value(lowest)) == (0, -math.inf)
        ):
            return scores[0], True
        return None

    def _product(self, scores: Any) -> tuple[Any, Any, float] | None:
        """The queries, the transposed keys and the scale."""
        if operands := self._arguments(scores, "matmul"):
            return operands[0], operands[1], 1.0
        for name, power in (("multiply", 1), ("divide", -1)):
            inner, factor = self._arguments(scores, name) or (None, None)
            number = None if factor is None else literal_value(factor)
            if number and math.isfinite(number) and (found := self._product(inner)):
                return found[0], found[1], found[2] * number**power
        return None

    def _masked(self, scores: Any) -> list[tuple[Any, Any, bool]]:
        """Each reading of the scores as other scores, a bias, and whether that replaces them."""
        readings = [(scores, None, False)]
        if terms := self._arguments(scores, "add"):
            readings += [(a, b, False) for a, b in (terms, terms[::-1])]
        mask, *arms = self._arguments(scores, "where") or [None]
        for at, arm in enumerate(arms):
            if (literal_value(arm) or 0) < 0:
                zero = constant(torch.zeros((), dtype=torch.float32, device="cpu"))
                readings.append(
                    (arms[1 - at], R.where(mask, *[(arm, zero), (zero, arm)][at]), True)
                )
        return readings

    def fused(self, builder: relax.BlockBuilder, result: Any) -> Any:
        """The same value as `result` by the fused operator, or None."""
        weights, value = self._arguments(result, "matmul") or (None, None)
        if not (softmax := self._softmax(weights)) or self._uses[weights] > 1:
            return None
        readings = [x for x in self._masked(softmax[0]) if self._product(x[0])]
        if not readings:
            return None
        scores, bias, replaces = readings[0]
        query, key, scale = self._product(scores)  # type: ignore[misc]
        bias = None if bias is None else builder.normalize(bias)
        tensors = [query, key, value, scores, weights, result]
        if not all(has_sizes(x) and dtype_of(x) is torch.float32 for x in tensors):
            return None
        batch, keys = shape_of(result)[:-2], shape_of(weights)[-1]
        is_alike = all(_same(shape_of(x)[:-2], batch) for x in tensors) and _same(
            shape_of(scores), shape_of(weights)
        )
        if (
            not is_alike
            or len(batch) not in (1, 2)
            or (isinstance(keys, int) and keys < _FEWEST_KEYS)
        ):
            return None
        if not _fits(batch[1:], [shape_of(query)[-1], shape_of(value)[-1]], tensors):
            return None
        if bias is not None and not _same(shape_of(bias)[-1:], [keys]):
            return None

        def with_heads(x: Any, rank: int = rank_of(result)) -> Any:
            x = (
                R.expand_dims(x, list(range(rank_of(result) - rank)))
                if rank < rank_of(result)
                else x
            )
            return x if batch[1:] else R.expand_dims(x, [1])

        axes = HEADS_AND_TOKENS, [0, 3, 1, 2], HEADS_AND_TOKENS
        operands = [R.permute_dims(with_heads(x), order) for x, order in zip(tensors, axes)]
        operands += [] if bias is None else [with_heads(bias, rank_of(bias))]
        fused = _fused(*operands, scale=scale, is_safe=softmax[1], replaces=replaces)
        fused = R.permute_dims(fused, HEADS_AND_TOKENS)
        return fused if batch[1:] else R.squeeze(fused, [1])


def _same(a: list[Any], b: list[Any]) -> bool:
    return tvm_ffi.structural_equal(a, b)


def _raised(function: relax.Function, block: Any) -> Any:
    softmax = ir.Op.get("relax.nn.softmax")
    if not isinstance(block, relax.DataflowBlock) or not any(
        isinstance(x.value, ir.Call) and x.value.op.same_as(softmax) for x in block.bindings
    ):
        return block
    builder, matcher = relax.BlockBuilder(), _Matcher(function, block)
    builder._begin_dataflow_block()
    for binding in block.bindings:
        fused = matcher.fused(builder, binding.var)
        builder.emit_normalized(
            binding if fused is None else relax.VarBinding(binding.var, builder.normalize(fused))
        )
    return builder._end_block()


@relax.transform.function_pass(opt_level=0)
class RaiseAttention:
    def transform_function(self, function: Any, _module: tvm.IRModule, _context: Any) -> Any:
        if "Codegen" in function.attrs:
            return function
        body = relax.SeqExpr(
            [_raised(function, x) for x in function.body.blocks], function.body.body
        )
        return relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs
        )
