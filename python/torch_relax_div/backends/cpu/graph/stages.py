"""Reads a PrimFunc that was made from tensor expressions back into those expressions."""

from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from ....ir import scalar
from ....ir.code import Buffer
from ....ir.function import collect
from ....ir.intrinsics import IF_THEN_ELSE
from ....ir.kernels import is_root
from ....ir.scalar import Scalar, index, kind, share
from ..llvm.expressions import can_print
from .nodes import Node, Reader

_BYTES = "bool", "int8", "uint8"
_COMBINERS = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min)


class Irregular(Exception):
    """The kernel is not a sequence of maps and reductions, so it stays as it is."""


@dataclass(frozen=True)
class Stage:
    output: Buffer
    axes: list[Scalar]  # Those of the output, then those that are reduced.
    value: Scalar
    extents: list[Scalar]
    combine: Any = None
    initial: Scalar = None

    def evaluate(
        self,
        reader: Reader,
        position: list[Scalar],
        operands: dict[Buffer, Node],
        sizes: dict[Scalar, Scalar],
    ) -> Scalar:
        values = {**sizes, **dict(zip(self.axes, position))}

        def variable(node: Any, _: Any) -> Any:
            return values.get(node, node)

        def load(node: Any, inner: Any) -> Any:
            return reader.read(operands[node.source], [inner.mutate(i) for i in node.indices])

        def let(node: Any, inner: Any) -> Any:
            values[node.var] = share(inner.mutate(node.value))
            return inner.mutate(node.body)

        def call(node: Any, inner: Any) -> Any:
            if not node.op.same_as(IF_THEN_ELSE):
                return inner.default_mutate(node)
            condition, chosen, otherwise = node.args
            return reader.choose(
                inner.mutate(condition),
                lambda: inner.mutate(chosen),
                lambda: inner.mutate(otherwise),
            )

        def choice(node: Any, inner: Any) -> Any:  # Rebuilt, because a bfloat16 is now a float32.
            return tirx.Select(
                *map(inner.mutate, (node.condition, node.true_value, node.false_value))
            )

        def cast(node: Any, inner: Any) -> Any:
            value = inner.mutate(node.value)
            if kind(node) == "bfloat16":
                is_exact = isinstance(value, tirx.Cast) and kind(value.value) in _BYTES
                value = value.astype("float32")
                return value if is_exact else scalar.round_to_bfloat16(share(value))
            return value.astype(kind(node))

        def number(node: Any, _: Any) -> Any:
            return tirx.FloatImm("float32", node.value) if kind(node) == "bfloat16" else node

        rules = {ir.Var: variable, ir.TensorLoad: load, tirx.Let: let, ir.Call: call}
        rules |= {tirx.Select: choice, tirx.Cast: cast, tirx.FloatImm: number}

        def mutate(node: Any, inner: Any) -> Any:
            rule = rules.get(type(node))
            return rule(node, inner) if rule else inner.default_mutate(node)

        # One type, since TVM inspects the callback's signature for each, on every call.
        return tvm_ffi.structural_mutate(self.value, (ir.Expr, mutate))


def _only_moves_bfloat16(value: Scalar) -> bool:
    moves = (ir.TensorLoad, ir.Var, tirx.Select, tirx.Cast, tirx.FloatImm)
    for node in collect(value, ir.Expr):
        is_branch = isinstance(node, ir.Call) and node.op.same_as(IF_THEN_ELSE)
        if isinstance(node, moves) or is_branch or not ir.is_prim_expr(node):
            continue
        operands = node.args if isinstance(node, ir.Call) else [node]
        if any(ir.is_prim_expr(x) and kind(x) == "bfloat16" for x in (node, *operands)):
            return False
    return True


def _floors_floats(value: Scalar) -> bool:
    return any(map(scalar.is_float, collect(value, (tirx.FloorDiv, tirx.FloorMod))))


def _is_same_size(a: Scalar, b: Scalar) -> bool:
    """A loop may spell a size more simply than its tensor does."""
    a, b = a.astype("int64"), b.astype("int64")
    return tvm_ffi.structural_equal(a, b) or sym.Analyzer().can_prove_equal(a, b)


def _stage(nest: Any) -> Stage:
    loops = []
    while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.SERIAL:
        loops.append(nest)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not isinstance(
        nest.block.body, tirx.BufferStore
    ):
        raise Irregular
    block, store = nest.block, nest.block.body
    ranges: Any = {loop.loop_var: loop.extent for loop in loops}
    extents: Any = {axis.var: axis.dom.extent for axis in block.iter_vars}
    for axis, value in zip(block.iter_vars, nest.iter_values):
        if scalar.static(axis.dom.min) != 0 or not _is_same_size(
            ranges.get(value, index(1)), axis.dom.extent
        ):
            raise Irregular
    covers_output = all(
        _is_same_size(extents.get(i, index(1)), size)
        for i, size in zip(store.indices, store.buffer.ty.shape)
    )
    if not covers_output or scalar.static(nest.predicate) != 1 or block.match_buffers:
        raise Irregular
    reduced = [axis.var for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    axes, value, combine, initial = [*store.indices, *reduced], store.value, None, None
    if block.init is not None:
        is_update = isinstance(value, _COMBINERS) and isinstance(value.a, ir.TensorLoad)
        if not (
            is_update
            and value.a.source.same_as(store.buffer)
            and isinstance(block.init, tirx.BufferStore)
        ):
            raise Irregular
        combine, initial, value = type(value), block.init.value, value.b
        is_neutral = getattr(initial, "value", None) == (combine is tirx.Mul) or combine in (
            tirx.Max,
            tirx.Min,
        )
        if not is_neutral or kind(value) == "bfloat16" or collect(initial, ir.Var):
            raise Irregular
    if any(kind(axis) != "int64" for axis in axes if isinstance(axis, ir.Var)):
        raise Irregular
    if any(load.source.same_as(store.buffer) for load in collect(value, ir.TensorLoad)):
        raise Irregular
    if not (can_print(value) and _only_moves_bfloat16(value)):
        raise Irregular
    if _floors_floats(value) or (extents.keys() - set(axes)) & set(collect(value, ir.Var)):
        raise Irregular
    return Stage(store.buffer, axes, value, [extents[k] for k in reduced], combine, initial)


def stages(function: tirx.PrimFunc) -> list[Stage] | None:
    """None for a kernel that is anything else, or has been scheduled."""
    if "tirx.is_scheduled" in function.attrs or not isinstance(function.body, s_tir.SBlockRealize):
        return None
    root = function.body.block
    body = root.body if is_root(root) else function.body
    try:
        found = [_stage(nest) for nest in (body.seq if isinstance(body, tirx.SeqStmt) else [body])]
    except Irregular:
        return None
    outputs = [stage.output for stage in found]
    return (
        found
        if len(set(outputs)) == len(outputs) and outputs[-1].same_as(function.params[-1])
        else None
    )
