"""Turns Relax bindings into graph nodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, sym

from ....ir.emitter import broadcast_index
from ....ir.function import substitute
from ....ir.scalar import Size, ceil_div, index, product, replaced, static
from ....ir.tags import Dequantize, ForHost, InPlace, Private, tag_of
from ....ir.values import shape_of
from ....primitives.division import floor_divide_stepwise
from ....primitives.lowering import Lowering
from ....primitives.own_operators import NAMESPACE
from ..attention import lower_attention
from ..llvm.vector_math import floor_quotient
from ..machine import Machine
from .attention import attention
from .builder import Graph
from .convolutions import convolution
from .fourier import fourier, suits_vectors
from .joins import MOST_JOINED, concatenation
from .nodes import Map, Node, Reader, Reduce, Source
from .padding import is_plain_padding, pad
from .pooling import is_plain_pooling, max_pool
from .products import ACCUMULATORS, matmul
from .recurrence import recurrence
from .sizes import typical
from .stages import Stage, stages

_SHORTEST_SHARED_REDUCTION = 1 << 17
_PARTS = 64

CONTRACTIONS: dict[str, Callable[..., Node | None]] = {
    "relax.matmul": matmul,
    "relax.nn.conv1d": convolution,
    "relax.nn.conv2d": convolution,
    "relax.nn.conv3d": convolution,
}


def _floor_divide(
    graph: Graph, a: Node, b: Node, _attrs: Any, shape: list[Size], dtype: str
) -> Any:
    """It is no kernel before this, since only our own printer knows its vector test."""

    def element(reader: Reader, at: list[Any]) -> Any:
        operands = (reader.read(x, broadcast_index(at, x.shape)) for x in (a, b))
        return floor_quotient(next(operands), next(operands), floor_divide_stepwise)

    return graph.add(Map("floor_divide", shape, dtype, element))


_POOLS = [f"relax.nn.max_pool{rank}d" for rank in (1, 2, 3)]
_NODES: dict[str, Any] = {
    **CONTRACTIONS,
    "relax.floor_divide": _floor_divide,
    "relax.nn.pad": pad,
    **dict.fromkeys(_POOLS, max_pool),
    f"relax.{NAMESPACE}.attention": attention,
    f"relax.{NAMESPACE}.recurrence": recurrence,
    f"relax.{NAMESPACE}.fourier": fourier,
}


def _keep_product(e: Lowering, call: Any, *operands: Any) -> Any:
    """A narrow one comes back here once it is widened."""
    dtypes = {str(x.ty.dtype) for x in (call, *operands)}
    return e.keep(call) if len(dtypes) == 1 and dtypes <= set(ACCUMULATORS) else None


def _is_plain_concatenation(call: Any) -> bool:
    parts = call.args[0].fields if isinstance(call.args[0], relax.Tuple) else []
    return (
        1 < len(parts) <= MOST_JOINED
        and call.attrs.axis is not None
        and all(map(is_known_tensor, parts))
    )


def _keep_if(is_plain: Callable[[Any], bool]) -> Callable[..., Any]:
    return lambda e, call, *_: e.keep(call) if is_plain(call) else None


# The other operators are read from their kernels.
KEPT: dict[str, Any] = {
    "relax.reshape": Lowering.keep,
    "relax.floor_divide": _keep_if(lambda call: str(call.ty.dtype) in ("float32", "float64")),
    f"relax.{NAMESPACE}.recurrence": Lowering.keep,
    f"relax.{NAMESPACE}.fourier": _keep_if(suits_vectors),
    "relax.concat": _keep_if(_is_plain_concatenation),
    "relax.nn.pad": _keep_if(is_plain_padding),
    **dict.fromkeys(_POOLS, _keep_if(is_plain_pooling)),
    **dict.fromkeys(CONTRACTIONS, _keep_product),
    **dict.fromkeys(("relax.nn.attention", "relax.nn.attention_bias"), lower_attention),
}


def is_known_tensor(expression: Any) -> bool:
    ty = expression.ty
    return (
        isinstance(ty, relax.TensorType)
        and isinstance(ty.shape, relax.ShapeExpr)
        and ty.dtype is not None
    )


class Lifter(Graph):
    def __init__(
        self,
        module: tvm.IRModule,
        machine: Machine,
        parsed: dict[Any, list[Stage] | None],
        widths: dict[Any, int],
    ):
        """`parsed` kernels are shared by a module's blocks."""
        super().__init__(machine, widths)
        self._module, self._parsed = module, parsed

    def lift(self, binding: Any) -> Node | None:
        """The node of a binding, or None if the binding has to stay as it is."""
        call = binding.value
        if not (isinstance(binding, relax.VarBinding) and isinstance(call, ir.Call)):
            return None
        if not (isinstance(call.op, ir.Op) and is_known_tensor(binding.var)):
            return None
        node = None
        if call.op.name == "relax.call_tir":
            node = self._kernel(call.args[0], list(call.args[1].fields), binding.var)
        elif call.op.name == "relax.call_tir_inplace":
            tag = tag_of(self._module[call.args[0]])
            if isinstance(tag, InPlace) and tag.is_state:
                self.watched[binding.var] = call.args[1].fields[-1]
        elif call.op.name == "relax.reshape" and is_known_tensor(call.args[0]):
            source, shape = self.node(call.args[0]), shape_of(binding.var)
            key = source, tvm_ffi.StructuralKey(binding.var.ty)
            node = self.once(key, partial(self.reshape, source, shape))
        elif call.op.name == "relax.concat" and _is_plain_concatenation(call):
            parts, result = list(map(self.node, call.args[0].fields)), binding.var
            node = concatenation(self, parts, call.attrs, shape_of(result), str(result.ty.dtype))
        elif call.op.name in _NODES and all(map(is_known_tensor, call.args)):
            operands = [self.node(argument) for argument in call.args]
            result = shape_of(binding.var), str(binding.var.ty.dtype)
            node = _NODES[call.op.name](self, *operands, call.attrs, *result)
        if node is not None:
            self.values[binding.var] = node
        return node

    def _kernel(self, callee: Any, arguments: list[Any], result: Any) -> Node | None:
        function = self._module[callee]
        if isinstance(tag_of(function), ForHost):  # All memory is the host's.
            return self.node(arguments[0])
        if callee not in self._parsed:
            self._parsed[callee] = (
                None if isinstance(tag_of(function), Private) else stages(function)
            )
        if self._parsed[callee] is None or len(function.params) != len(arguments) + 1:
            return None
        if not all(is_known_tensor(x) or ir.is_prim_expr(x) for x in arguments):
            return None
        operands, sizes = {}, {}
        for parameter, argument in zip(function.params, [*arguments, result]):
            if ir.is_prim_var(parameter):
                sizes[parameter] = argument
                continue
            pairs = zip(parameter.ty.shape, shape_of(argument), strict=True)
            sizes.update(
                {formal: index(size) for formal, size in pairs if isinstance(formal, ir.Var)}
            )
            if argument is not result:
                operands[parameter] = self.node(argument)
        key = callee, *operands.values(), tvm_ffi.StructuralKey(list(sizes.values()))
        read = list(operands.values())
        node = self.once(key, partial(self._stages, callee, operands, sizes, shape_of(result)))
        if isinstance(tag := tag_of(function), Dequantize):
            self.dequantized[node] = read[0], read[1], read[2], tag.axis
            if isinstance(scale := read[1], Source):
                scale.number = None  # Layers that differ only in it share a kernel.
        return node

    def _stages(
        self, callee: Any, operands: dict[Any, Node], sizes: dict[Any, Any], shape: list[Size]
    ) -> Node:
        def actual(formal: Any) -> list[Size]:
            return [static(substitute(size, sizes)) for size in formal]

        parsed = self._parsed[callee] or []
        name = callee.name_hint.rstrip("0123456789")
        if len(parsed) == len(operands) == 1:
            (source,) = operands.values()
            # To TVM's analysis, a slice of the first elements is a reshape too.
            is_whole = sym.Analyzer().can_prove_equal(index(source.numel), index(product(shape)))
            if is_whole and relax.analysis.has_reshape_pattern(self._module[callee]):
                return self.reshape(source, shape)
        for stage in parsed:
            element = partial(stage.evaluate, operands=operands, sizes=sizes)
            described = name, actual(stage.output.ty.shape), str(stage.output.ty.dtype), element
            node = (
                Map(*described)
                if stage.combine is None
                else self._in_two_passes(
                    Reduce(*described, False, actual(stage.extents), stage.combine, stage.initial)
                )
            )
            operands[stage.output] = self.add(node)
        return node

    def _in_two_passes(self, node: Reduce) -> Reduce:
        """A long reduction to one element, as partial results that threads can share."""
        if (
            node.numel != 1
            or node.is_flag
            or node.slides
            or typical(product(node.extents)) < _SHORTEST_SHARED_REDUCTION
        ):
            return node
        axis = max(range(len(node.extents)), key=lambda a: (typical(node.extents[a]) >= _PARTS, -a))
        length, rank = node.extents[axis], len(node.shape)
        span = ceil_div(length, _PARTS)

        def term(reader: Any, at: list[Any]) -> Any:
            part, *steps = at
            steps[axis] = part * span + steps[axis]

            def value() -> Any:
                return node.element(reader, [*[index(0)] * rank, *steps])

            is_exact = isinstance(length, int) and length % _PARTS == 0
            return (
                value()
                if is_exact
                else reader.choose(steps[axis] < length, value, lambda: node.initial)
            )

        rule = node.combine, node.initial
        parts = self.add(
            Reduce(
                node.name,
                [_PARTS],
                node.dtype,
                term,
                False,
                replaced(node.extents, axis, span),
                *rule,
            )
        )
        parts.slides = False
        parts.accesses = [
            replace(access, repeats=whole.repeats)
            for access, whole in zip(parts.accesses, node.accesses)
        ]
        return Reduce(
            node.name,
            node.shape,
            node.dtype,
            lambda reader, at: reader.read(parts, at[rank:]),
            False,
            [_PARTS],
            *rule,
        )
