"""Puts a lowering of ours in front of TVM's, and gives it the means to write one."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import tvm_ffi
from tvm import ir, relax

from ..dtypes import HALVES, SUPPORTED, tvm_name
from ..ir import scalar
from ..ir.function import rewrite, substitute
from ..ir.scalar import Scalar
from ..ir.tags import Tag, tag_of
from ..ir.values import (
    Tensor,
    constant,
    constant_value,
    dtype_of,
    has_sizes,
    is_tensor,
    literal_value,
)
from .fusion import GuardedEmitter
from .marks import Scope
from .traits import Traits

# `rule(lowering, call, *arguments)` gives the result, or None where TVM's own lowering is right.
Rule: TypeAlias = Callable[..., Any]

_RULES: dict[Any, Rule] = {}
_STOCK: dict[Any, Callable[..., Any]] = {}
_DTYPES = set(map(tvm_name, SUPPORTED))


def _is_safe_literal(value: bool | int | float | None, dtype: torch.dtype) -> bool:
    """Not one that TVM folds unsoundly (`x * 0`, `x == INT_MIN`), refuses, or prints inexactly."""
    if value is None or dtype is torch.bool:
        return value is not None
    if not dtype.is_floating_point:
        return abs(value) < torch.iinfo(dtype).max
    is_printed = dtype is not torch.float64 or scalar.prints_exactly(value)
    return is_printed and torch.finfo(dtype).tiny <= abs(value) < math.inf


def _reaches(source: Tensor, x: Tensor) -> bool:
    """Whether what `x` was made from is in scope wherever `x` is."""
    return isinstance(x, relax.DataflowVar) or not isinstance(source, relax.DataflowVar)


def _form(x: Any, tensors: dict[Tensor, int]) -> Any:
    """What every rule may know of an argument. Its `tensors` are numbered."""
    if isinstance(x, relax.Tuple):
        return [_form(field, tensors) for field in x.fields]
    if not is_tensor(x):
        return x
    is_constant, number = isinstance(x, ir.GenericConst), tensors.setdefault(x, len(tensors))
    return [x if is_constant and not x.ty.ndim else x.ty, is_constant, number]


def _is_kept(binding: Any, call: Any) -> bool:
    return isinstance(binding.value, ir.Call) and binding.value.op.same_as(call.op)


@contextmanager
def _recorded(builder: relax.BlockBuilder) -> Iterator[list[Any]]:
    """Bindings go to the list, and not to the block."""
    bindings: list[Any] = []
    in_dataflow = builder.current_block_is_dataflow()
    (builder._begin_dataflow_block if in_dataflow else builder._begin_binding_block)()
    try:
        yield bindings
    finally:
        bindings.extend(builder._end_block().bindings)


class Lowering(GuardedEmitter):
    """An operator that a rule emits is lowered at once, so rules build on each other.

    A call of the same form as an earlier one gets the same kernels, unless its rule looked further.
    That is through `contents` and `unrounded` alone.
    """

    _looks = 0

    def emit(self, expression: Any) -> Tensor:
        if not (isinstance(expression, ir.Call) and expression.op in _RULES):
            return super().emit(expression)
        call, looks = self.block_builder.normalize(expression), self._looks
        if self.traits.fuses:  # Then every kernel depends on those before it.
            return self._lowered(call)
        tensors: dict[Tensor, int] = {}
        key = tvm_ffi.StructuralKey([call.op, call.attrs, [_form(x, tensors) for x in call.args]])
        if earlier := self.traits.lowered.get(key):
            return self._again(dict(zip(earlier[0], tensors)), *earlier[1:])
        with _recorded(self.block_builder) as bindings:
            result = self._lowered(call)
        for binding in bindings:
            self.block_builder.emit_normalized(binding)
        is_plain = all(isinstance(x, relax.VarBinding) and not _is_kept(x, call) for x in bindings)
        if self._looks == looks and is_plain:
            self.traits.lowered[key] = tensors, bindings, result
        return result

    def _lowered(self, call: Any) -> Tensor:
        for rule in (self.traits.lowerings.get(call.op.name), _RULES[call.op]):
            if rule is not None and (result := rule(self, call, *call.args)) is not None:
                return result
        return self.stock(call)

    def _again(self, same: dict[Any, Any], bindings: list[Any], result: Any) -> Tensor:
        def moved(value: Any) -> Any:
            return rewrite(value, (ir.Var, ir.GenericConst), lambda x: same.get(x, x))

        for binding in bindings:
            same[binding.var] = self.block_builder.emit(moved(binding.value))
        return moved(result)

    def contents(self, x: Tensor) -> torch.Tensor | None:
        """Of a constant."""
        self._looks += isinstance(x, ir.GenericConst) and x.ty.ndim > 0
        return constant_value(x)

    def keep(self, call: Any, *_arguments: Any) -> Tensor:
        """The rule of a back end that reads the operator itself."""
        return self.block_builder.emit(call)

    def stock(self, call: Any) -> Tensor:
        """TVM's own lowering."""
        builder = self.block_builder
        lowered = builder.normalize(_STOCK[call.op](builder, builder.normalize(call)))
        if (made := self.kernel_of(lowered)) is not None:
            kernel, operands = made
            if (safe := self.bounded(self.analysable(kernel), operands)) is not kernel:
                builder.update_func(lowered.args[0], kernel := safe)
            pairs = zip(operands, self.apart(kernel, operands))
            lowered = substitute(lowered, {x: copy for x, copy in pairs if copy is not x})
        return builder.emit(lowered)

    def elementwise(
        self, name: str, function: Callable[..., Scalar], *operands: Tensor, hidden: bool = False
    ) -> Tensor:
        """Like `pointwise`, but a constant becomes a literal where that is safe.

        A `hidden` result is xored with a zero that no compiler can see, so none knows where it came
        from. They would turn an integer `x * 4 // 4` into `x`, and fuse `a * b + c` on floats.
        """
        literals = {
            n: scalar.literal(value, str(x.ty.dtype))  # type: ignore[arg-type]
            for n, x in enumerate(operands)
            if _is_safe_literal(value := literal_value(x), dtype_of(x))
        }
        if len(literals) == len(operands):  # TVM would fold them by rules of its own.
            literals = {}
        tensors = [x for n, x in enumerate(operands) if n not in literals]
        if hidden:
            dtype = dtype_of(tensors[0])
            bits = getattr(torch, f"int{dtype.itemsize * 8}") if dtype.is_floating_point else dtype
            tensors.append(constant(torch.zeros((), dtype=bits, device="cpu")))

        def apply(*loads: Scalar) -> Scalar:
            rest = iter(loads)
            value = function(
                *(literals[n] if n in literals else next(rest) for n in range(len(operands)))
            )
            return scalar.xor_bits(value, next(rest)) if hidden else value

        return self.pointwise(name, apply, *tensors)

    def unrounded(self, x: Tensor, tag: type[Tag]) -> Tensor:
        """What a kernel with that tag rounded to `x`, if this block can still see it; or `x`."""
        self._looks += 1
        made = self.kernel_of(self.definition(x))
        if made and isinstance(tag_of(made[0]), tag) and _reaches(made[1][0], x):
            return made[1][0]
        return x

    def wrapped(self, x: Tensor) -> Tensor:
        """An integer result that may have overflowed."""
        return self.elementwise("wrapped", lambda value: value, x, hidden=True)


def in_float32(rule: Rule) -> Rule:
    """As torch does with 16-bit floats: computes in float32, and rounds once."""

    def widened(e: Lowering, call: Any, *arguments: Any) -> Any:
        if not any(is_tensor(x) and dtype_of(x) in HALVES for x in arguments):
            return rule(e, call, *arguments)
        wide = [e.widen(x) if is_tensor(x) else x for x in arguments]
        return e.cast(e.emit(relax.Call(call.op, wide, call.attrs)), dtype_of(call))

    return widened


def _is_ordinary(call: Any) -> bool:
    """A user's pass or converter may have made tensors that torch has no kernel for."""
    parts = [y for x in call.args for y in (x.fields if isinstance(x, relax.Tuple) else [x])]
    tensors = [x for x in (*parts, call) if is_tensor(x)]
    return all(has_sizes(x) and str(x.ty.dtype) in _DTYPES for x in tensors)


def _with_plain_arguments(e: Lowering, call: Any) -> Any:
    """Looks through the tuple of a `batch_norm`, which would end fusion."""

    def plain(x: Any) -> Any:
        if isinstance(x, relax.Tuple):
            fields = list(map(plain, x.fields))
            return x if fields == list(x.fields) else relax.Tuple(fields)
        item = e.definition(x)
        whole = e.definition(item.tuple_value) if isinstance(item, relax.TupleGetItem) else None
        if not isinstance(whole, relax.Tuple):
            return x
        field = whole.fields[item.index]
        return field if _reaches(field, x) and _reaches(field, item.tuple_value) else x

    arguments = list(map(plain, call.args))  # A new call's type would be inferred again.
    return call if arguments == list(call.args) else relax.Call(call.op, arguments, call.attrs)


def _legalize(builder: relax.BlockBuilder, call: Any) -> Any:
    scope = Scope.of(builder)
    is_wanted = scope.is_ours(call) or call.op.name in Traits.current().lowerings
    if not (is_wanted and _is_ordinary(call)):
        return _STOCK[call.op](builder, call)
    e = Lowering(builder, scope)
    with _recorded(builder) as bindings:
        result = e.emit(_with_plain_arguments(e, call))
        if isinstance(result, ir.GenericConst) or result in call.args:
            result = e.copy(result)
    # TVM binds the last value itself. A variable in its place would end fusion.
    needed, live = {result}, []
    for binding in reversed(bindings):
        if binding.var in needed:
            needed.update(relax.analysis.used_vars(binding.value))
            live.append(binding)
    if not live:
        return result
    last, *earlier = live
    for binding in reversed(earlier):
        builder.emit_normalized(binding)
    return call if _is_kept(last, call) and list(last.value.args) == list(call.args) else last.value


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for operator in (ir.Op.get(f"relax.{name}") for name in names):
            _RULES[operator], _STOCK[operator] = rule, operator.get_attr("FLegalize")
            ir.register_op_attr(operator.name, "FLegalize", _legalize, level=11)
        return rule

    return register


def as_in_tvm(*_call: Any) -> None:
    """TVM's kernel is right, and only its fusion needs watching."""
