"""Makes scatters into a program's state, or into its written inputs, change them where they lie."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import tvm
from tvm import ir, relax, s_tir, tirx

from ..dtypes import TAME
from ..ir.code import Buffer, Code, buffer, load
from ..ir.function import OPAQUE, SCHEDULED, collect, rewrite, substitute
from ..ir.scalar import is_float, literal, negate
from ..ir.tags import WRITTEN, InPlace, Scatter, tag_of
from ..primitives.own_operators import NAMESPACE

# Stands for a flag that is 0 while all floats in the state are tame, until it becomes a weight.
WILD_FLAG = "torch_relax_div.wild_flag"

_CALL_TIR, _CHECKED = ir.Op.get("relax.call_tir"), ir.Op.get(f"relax.{NAMESPACE}.checked")


def _is_call(value: Any, operator: Any) -> bool:
    return isinstance(value, ir.Call) and value.op.same_as(operator)


class _Kernels:
    """What is made of a scatter. Each takes its arguments, and one more tensor at the end."""

    def __init__(self, scatter: tirx.PrimFunc):
        *self._parameters, result = scatter.params
        self._target, self._updates = self._parameters[:2]
        self._block = collect(scatter.body, s_tir.SBlock)[-1]
        (store,) = collect(self._block.body, tirx.BufferStore)
        self._place = list(store.indices)
        self._at = next(
            list(x.indices)
            for x in collect(store.value, ir.TensorLoad)
            if x.source.same_as(self._updates)
        )
        self._value = rewrite(
            store.value,
            ir.TensorLoad,
            lambda x: load(self._target, x.indices) if x.source.same_as(result) else x,
        )
        self._saved = buffer(list(self._updates.ty.shape), str(self._updates.ty.dtype), "saved")

    def _function(
        self, more: list[Buffer], write: Callable[[Code], None], is_due: Any = True
    ) -> Any:
        code, step = Code(), Code()
        write(step)
        inner = rewrite(self._block.body, tirx.BufferStore, lambda _: step.finish())
        axes = self._block.iter_vars
        with code.when(is_due), code.grid([axis.dom.extent for axis in axes]) as lane:
            code.emit(substitute(inner, {axis.var: i for axis, i in zip(axes, lane)}))
        attrs = ir.make_node("ir.DictAttrs", s_tir=True, **OPAQUE, **SCHEDULED)
        parameters = [*self._parameters, *more]
        return s_tir.renew_defs(tirx.PrimFunc(parameters, code.finish(), attrs=attrs))

    def write(self, is_state: bool) -> tirx.PrimFunc:
        wild = buffer([1], "uint8", "wild")

        def write(code: Code) -> None:
            code.store(self._target, self._place, self._value)
            if is_state and is_float(self._value):
                written = load(self._target, self._place).astype("float32")
                with code.when(negate(tirx.abs(written) <= TAME)):
                    code.store(wild, [0], literal(1, "uint8"))

        return self._function([wild], write).with_attr(InPlace(is_state).attrs())

    def save(self) -> tirx.PrimFunc:
        old = load(self._target, self._place)
        return self._function([self._saved], lambda code: code.store(self._saved, self._at, old))

    def undo(self, flag_type: Any) -> tirx.PrimFunc:
        failed, old = buffer([], str(flag_type.dtype), "failed"), load(self._saved, self._at)
        return self._function(
            [self._saved, failed],
            lambda code: code.store(self._target, self._place, old),
            load(failed, []).astype("bool"),
        )


def _chain(module: tvm.IRModule, result: Any, values: dict, uses: Counter) -> tuple[Any, list[Any]]:
    """The scatters that lead to a result, first to last, and the tensor that they start from."""
    writes: list[Any] = []
    while _is_call(call := values.get(result), _CALL_TIR) or _is_call(call, _CHECKED):
        if _is_call(call, _CHECKED):
            result = call.args[0]
        elif isinstance(tag_of(module[call.args[0]]), Scatter) and uses[call.args[1][0]] == 1:
            writes.insert(0, result)
            result = call.args[1][0]
        else:
            break
    return result, writes


def _with_writes(builder: relax.BlockBuilder, function: relax.Function) -> relax.Function:
    """What a failed check finds written is put back before it raises.

    That needs every check to come at the end, so only the last block is changed.
    """
    *earlier, block = function.body.blocks
    module, (inputs, state) = builder.get(), function.attrs[WRITTEN]
    written = [*inputs, *state]
    values = {x.var: x.value for x in block.bindings}
    results = values.get(function.body.body)
    if not isinstance(block, relax.DataflowBlock) or not isinstance(results, relax.Tuple):
        return function
    uses = Counter(
        x
        for binding in (x for part in function.body.blocks for x in part.bindings)
        for x in _operands(binding.value)
    )
    chosen = {}
    for position, result in zip(written, list(results.fields)[-len(written) :]):
        source, writes = _chain(module, result, values, uses)
        if source.same_as(function.params[int(position)]):
            chosen |= dict.fromkeys(writes, position in state)
    if not chosen:
        return function
    checked = next((x for x in values.values() if _is_call(x, _CHECKED)), None)
    count = len(checked.attrs["messages"]) if checked is not None else 0
    failed = checked.args[count + (count > 1)] if count else None
    bindings, done = [], []

    def bind(name: str, value: Any) -> Any:
        value = builder.normalize(value)
        bindings.append(relax.VarBinding(relax.DataflowVar(name, value.ty), value))
        return bindings[-1].var

    def in_place(kernel: tirx.PrimFunc, name: str, arguments: list[Any]) -> Any:
        callee, ty = builder.add_func(kernel, name), arguments[0].ty
        return builder.normalize(relax.op.call_tir_inplace(callee, relax.Tuple(arguments), [0], ty))

    wild = bind(
        "wild", relax.op.call_pure_packed(WILD_FLAG, ty_args=relax.TensorType([1], "uint8"))
    )
    for binding in block.bindings:
        value = binding.value
        if binding.var in chosen:
            kernels, arguments = _Kernels(module[value.args[0]]), list(value.args[1].fields)
            if failed is not None:
                save = builder.add_func(kernels.save(), "save")
                saved = bind("saved", relax.call_tir(save, arguments, arguments[1].ty))
                done.append((kernels, [binding.var, *arguments[1:], saved, failed]))
            binding = relax.VarBinding(
                binding.var,
                in_place(kernels.write(chosen[binding.var]), "write", [*arguments, wild]),
            )
        elif done and _is_call(value, _CHECKED):
            undone = [bind("undone", in_place(x.undo(failed.ty), "undo", y)) for x, y in done[::-1]]
            call = relax.Call(value.op, [*value.args, *undone], value.attrs)
            binding = relax.VarBinding(binding.var, builder.normalize(call))
        bindings.append(binding)
    body = relax.SeqExpr([*earlier, relax.DataflowBlock(bindings)], function.body.body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def _operands(value: Any) -> list[Any]:
    """With a variable as often as it is passed."""
    if isinstance(value, ir.Call | relax.Tuple):
        parts = value.args if isinstance(value, ir.Call) else value.fields
        return [x for part in parts for x in _operands(part)]
    return list(relax.analysis.used_vars(value)) if isinstance(value, ir.Var | relax.If) else []


def write_in_place(module: tvm.IRModule) -> tvm.IRModule:
    builder = relax.BlockBuilder(module.clone())
    for name, function in module.functions_items():
        if isinstance(function, relax.Function) and WRITTEN in function.attrs:
            builder.update_func(name, _with_writes(builder, function))
    return relax.transform.Normalize()(builder.get())
