"""Finds the attention that the fused kernel can do: Relax's operator, and the written-out form."""

import math
from collections import Counter
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import ir, relax

from ...ir.scalar import index
from ...ir.tags import Aten, tag_of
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
    def __init__(self, module: tvm.IRModule, block: Any):
        self._module = module
        self._values: Any = {x.var: x.value for x in block.bindings}
        self._uses = Counter(y for x in self._values.values() for y in relax.analysis.used_vars(x))

    def _arguments(self, x: Any, name: str) -> list[Any]:
        """Of the call that gives `x`, if it is one of that operator."""
        call = self._values.get(x)
        is_match = isinstance(call, ir.Call) and call.op.same_as(ir.Op.get(f"relax.{name}"))
        return list(call.args) if is_match else []

    def _unbatched(self, x: Any) -> Any:
        """Before the reshapes that a decomposed product makes of its batch."""
        while (found := self._arguments(x, "reshape")) and _same(
            shape_of(found[0])[-2:], shape_of(x)[-2:]
        ):
            x = found[0]
        return x

    def _unspread(self, x: Any) -> Any:
        while (found := self._arguments(x, "broadcast_to")) and _same(
            shape_of(found[0])[-1:], shape_of(x)[-1:]
        ):
            x = found[0]
        return x

    def _is_over_keys(self, x: Any) -> bool:
        axes = self._values[x].attrs.axis
        axes = [axes] if isinstance(axes, int) else axes or []
        return [int(axis) % rank_of(x) for axis in axes] == [rank_of(x) - 1]

    def _softmax(self, weights: Any) -> tuple[Any, bool] | None:
        """Its scores, and whether it gives zeros for a row of -inf."""
        call = self._arguments(weights, "call_tir")
        tag = tag_of(self._module[call[0]]) if call else None
        if isinstance(tag, Aten) and tag.operator == str(torch.ops.aten._safe_softmax.default):
            is_last = tag.arguments["dim"] in (-1, rank_of(weights) - 1)
            return (call[1].fields[0], True) if is_last else None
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
        scores = self._unbatched(scores)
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
            readings += [(a, self._unspread(b), False) for a, b in (terms, terms[::-1])]
        mask, *arms = self._arguments(scores, "where") or [None]
        for at, arm in enumerate(arms):
            if (literal_value(arm) or 0) < 0:
                zero = constant(torch.zeros((), dtype=torch.float32, device="cpu"))
                readings.append(
                    (
                        arms[1 - at],
                        R.where(self._unspread(mask), *[(arm, zero), (zero, arm)][at]),
                        True,
                    )
                )
        return readings

    def fused(self, builder: relax.BlockBuilder, result: Any) -> Any:
        """The same value as `result` by the fused operator, or None."""
        batched, value = self._arguments(result, "matmul") or (None, None)
        weights = self._unbatched(batched)
        if not (softmax := self._softmax(weights)) or self._uses[weights] > 1:
            return None
        for scores, bias, replaces in self._masked(softmax[0]):
            if product := self._product(scores):
                query, key, scale = product
                bias = None if bias is None else builder.normalize(bias)
                if _is_plain(query, key, value, scores, weights, batched, bias):
                    options = {"scale": scale, "is_safe": softmax[1], "replaces": replaces}
                    fused = _in_torch_layout(
                        query, key, value, bias, shape_of(weights)[:-2], options
                    )
                    return R.reshape(fused, result.ty.shape)
        return None


def _is_plain(
    query: Any, key: Any, value: Any, scores: Any, weights: Any, batched: Any, bias: Any
) -> bool:
    """Whether they are float32, with many keys, and only the bias is broadcast."""
    tensors = query, key, value, scores, weights
    if not all(has_sizes(x) and dtype_of(x) is torch.float32 and rank_of(x) > 1 for x in tensors):
        return False
    *batch, _, keys = shape_of(weights)
    pairs = [(shape_of(a)[:-2], shape_of(b)[:-2]) for a, b in ((query, key), (batched, value))]
    pairs += [
        (shape_of(scores), shape_of(weights)),
        ([keys], [keys] if bias is None else shape_of(bias)[-1:]),
    ]
    return (
        all(_same(*pair) for pair in pairs)
        and len(batch) <= 2
        and not (isinstance(keys, int) and keys < _FEWEST_KEYS)
        and _fits(batch[1:], [shape_of(query)[-1], shape_of(value)[-1]], tensors)
    )


def _in_torch_layout(
    query: Any, key: Any, value: Any, bias: Any, batch: list[Any], options: Any
) -> Any:
    def in_four_axes(x: Any, outer: list[Any]) -> Any:
        return R.reshape(x, list(map(index, [*[*outer, 1, 1][:2], *[1, *shape_of(x)][-2:]])))

    orders = HEADS_AND_TOKENS, [0, 3, 1, 2], HEADS_AND_TOKENS
    operands = [
        R.permute_dims(in_four_axes(x, batch), axes) for x, axes in zip((query, key, value), orders)
    ]
    if bias is not None:
        outer = shape_of(bias)[:-2]
        operands.append(in_four_axes(bias, [*[1] * (len(batch) - len(outer)), *outer]))
    return R.permute_dims(_fused(*operands, **options), HEADS_AND_TOKENS)


def _same(a: list[Any], b: list[Any]) -> bool:
    return tvm_ffi.structural_equal(a, b)


def _raised(module: tvm.IRModule, block: Any) -> Any:
    if not isinstance(block, relax.DataflowBlock):
        return block
    builder, matcher = relax.BlockBuilder(module), _Matcher(module, block)
    builder._begin_dataflow_block()
    for binding in block.bindings:
        fused = matcher.fused(builder, binding.var)
        builder.emit_normalized(
            binding if fused is None else relax.VarBinding(binding.var, builder.normalize(fused))
        )
    return builder._end_block()


@relax.transform.function_pass(opt_level=0)
class RaiseAttention:
    def transform_function(self, function: Any, module: tvm.IRModule, _context: Any) -> Any:
        if "Codegen" in function.attrs:
            return function
        body = relax.SeqExpr([_raised(module, x) for x in function.body.blocks], function.body.body)
        return relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs
        )
