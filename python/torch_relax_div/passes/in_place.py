"""Makes scatters change a program's state, written inputs and loop carries where they lie."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import tvm
from tvm import ir, relax, s_tir, sym, tirx

from ..ir.code import Buffer, Code, buffer, load
from ..ir.function import OPAQUE, SCHEDULED, collect, rewrite, substitute
from ..ir.scalar import index, is_float, literal, negate
from ..ir.tags import WRITTEN, InPlace, Scatter, tag_of
from ..ir.values import has_sizes, numel_of
from ..limits import TAME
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
        # In the order of the updates' axes, which keeps that of the steps.
        extents = {x.var: x.dom.extent for x in self._block.iter_vars}
        extents |= {x.loop_var: x.extent for x in collect(self._block.body, tirx.For)}
        axes = [axis for axis in self._at if axis in extents]
        with code.when(is_due), code.grid([extents[axis] for axis in axes]) as position:
            code.emit(substitute(step.finish(), dict(zip(axes, position))))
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


class _Uses:
    def __init__(self, module: tvm.IRModule, function: relax.Function):
        bindings = [x for block in function.body.blocks for x in block.bindings]
        self._module = module
        self.values: Any = {x.var: x.value for x in bindings}
        self._order = {x.var: position for position, x in enumerate(bindings)}
        self._readers = defaultdict(list)
        for binding in bindings:
            for operand in _operands(binding.value):
                self._readers[operand].append(binding.var)

    def _takes_part(self, reader: Any, x: Any) -> bool:
        """Whether it gives a tensor that cannot be a view of the whole of `x`."""
        call = self.values[reader]
        is_operator = isinstance(call, ir.Call) and isinstance(call.op, ir.Op)
        return (
            is_operator
            and has_sizes(reader)
            and not sym.Analyzer().can_prove_equal(index(numel_of(reader)), index(numel_of(x)))
        )

    def _is_last_use(self, write: Any, x: Any) -> bool:
        others = list(self._readers[x])
        others.remove(write)
        return all(self._order[y] < self._order[write] and self._takes_part(y, x) for y in others)

    def chain(self, result: Any) -> tuple[Any, list[Any]]:
        """The tensor that a result starts from, and the scatters that may change it into that."""
        writes: list[Any] = []
        while _is_call(call := self.values.get(result), _CALL_TIR) or _is_call(call, _CHECKED):
            if _is_call(call, _CHECKED):
                result = call.args[0]
                continue
            is_scatter = isinstance(tag_of(self._module[call.args[0]]), Scatter)
            if not (is_scatter and self._is_last_use(result, call.args[1].fields[0])):
                break
            writes.append(result)
            result = call.args[1].fields[0]
        return result, writes

    def is_alone(self, result: Any) -> bool:
        """Whether no other result can be the same tensor."""
        calls = [self.values[x] for x in self._readers[result]]
        return sum(not (isinstance(x, ir.Call) and isinstance(x.op, ir.Op)) for x in calls) == 1


def _operands(value: Any) -> list[Any]:
    """With a variable as often as it is passed."""
    if isinstance(value, ir.Call | relax.Tuple):
        parts = value.args if isinstance(value, ir.Call) else value.fields
        return [x for part in parts for x in _operands(part)]
    return list(relax.analysis.used_vars(value))


def _chosen_writes(module: tvm.IRModule, function: relax.Function) -> dict[Any, bool]:
    """With whether each is to the state."""
    uses, chosen = _Uses(module, function), dict[Any, bool]()
    inputs, state, carried = function.attrs[WRITTEN]
    positions, results = [*inputs, *state, *carried], uses.values.get(function.body.body)
    # An undo needs every check to come after it, as those of the last block do.
    last = {
        x.var for x in function.body.blocks[-1].bindings if isinstance(x.var, relax.DataflowVar)
    }
    for position, result in zip(positions, list(results.fields)[-len(positions) :]):
        source, writes = uses.chain(result)
        is_safe = uses.is_alone(result) if carried else last.issuperset(writes)
        if is_safe and source.same_as(function.params[position]):
            chosen |= dict.fromkeys(writes, position in state)
    return chosen


def _with_writes(builder: relax.BlockBuilder, block: Any, chosen: dict[Any, bool]) -> Any:
    """What a failed check finds written is put back before it raises."""
    if not isinstance(block, relax.DataflowBlock) or all(
        x.var not in chosen for x in block.bindings
    ):
        return block
    checks = [x.value for x in block.bindings if _is_call(x.value, _CHECKED)]
    count = len(checks[0].attrs["messages"]) if checks else 0
    failed: Any = checks[0].args[count + (count > 1)] if count else None
    module, bindings, done = builder.get(), [], []

    def bind(name: str, value: Any) -> Any:
        value = builder.normalize(value)
        bindings.append(relax.VarBinding(relax.DataflowVar(name, value.ty), value))
        return bindings[-1].var

    def in_place(kernel: tirx.PrimFunc, name: str, arguments: list[Any]) -> Any:
        callee, ty = builder.add_func(kernel, name), arguments[0].ty
        return builder.normalize(relax.op.call_tir_inplace(callee, relax.Tuple(arguments), [0], ty))

    flag_type = relax.TensorType([1], "uint8")
    wild = bind("wild", relax.op.call_pure_packed(WILD_FLAG, ty_args=flag_type))
    for binding in block.bindings:
        value = binding.value
        if binding.var in chosen:
            kernels, arguments = _Kernels(module[value.args[0]]), list(value.args[1].fields)
            if failed is not None:
                save = builder.add_func(kernels.save(), "save")
                saved = bind("saved", relax.call_tir(save, arguments, arguments[1].ty))
                done.append((kernels, [binding.var, *arguments[1:], saved, failed]))
            write = in_place(kernels.write(chosen[binding.var]), "write", [*arguments, wild])
            binding = relax.VarBinding(binding.var, write)
        elif done and _is_call(value, _CHECKED):
            undone = [bind("undone", in_place(x.undo(failed.ty), "undo", y)) for x, y in done[::-1]]
            call = relax.Call(value.op, [*value.args, *undone], value.attrs)
            binding = relax.VarBinding(binding.var, builder.normalize(call))
        bindings.append(binding)
    return relax.DataflowBlock(bindings)


def write_in_place(module: tvm.IRModule) -> tvm.IRModule:
    builder = relax.BlockBuilder(module.clone())
    for name, old in module.functions_items():
        if isinstance(old, relax.Function) and WRITTEN in old.attrs:
            chosen = _chosen_writes(module, old)
            body = relax.SeqExpr(
                [_with_writes(builder, x, chosen) for x in old.body.blocks], old.body.body
            )
            builder.update_func(
                name, relax.Function(old.params, body, old.ret_ty, old.is_pure, old.attrs)
            )
    return relax.transform.Normalize()(builder.get())
