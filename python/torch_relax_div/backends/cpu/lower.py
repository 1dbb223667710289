"""Replaces each dataflow block's operators with generated kernels, and folds its constants."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import tvm
from tvm import ir, relax, tirx

from ...ir.scalar import index
from ...ir.tags import InPlace, tag_of
from .fold import Call, Folding
from .graph.lift import Lifter
from .graph.nodes import Node, Source
from .graph.packing import Packed
from .graph.plan import Plan
from .kernels.flags import attach_flags
from .kernels.kernel import Kernel
from .kernels.rows import Group, group_rows, write_group
from .machine import Machine
from .repeats import Description

# It is told each kernel, with its name in the module, as soon as that is written.
Announce = Callable[[str, tirx.PrimFunc], None]

_CALL_IN_PLACE = ir.Op.get("relax.call_tir_inplace")


def _is_write(module: tvm.IRModule, value: Any) -> bool:
    is_in_place = isinstance(value, ir.Call) and value.op.same_as(_CALL_IN_PLACE)
    return is_in_place and isinstance(tag_of(module[value.args[0]]), InPlace)


def _moved(call: Call, same: dict[Node, Node], plan: Plan) -> Call:
    """The call for other nodes."""
    sizes = [index(plan.homes[same[x]][2]) if isinstance(x, Node) else x for x in call.sizes]
    outputs = {same[node]: ty for node, ty in call.outputs.items()}
    return replace(call, inputs=[same[x] for x in call.inputs], sizes=sizes, outputs=outputs)


def _write_kernel(group: Group, plan: Plan, machine: Machine) -> Call:
    kernel = Kernel(plan, machine)
    write_group(kernel, group)
    root = group.root
    written = [plan.homes[root][0] if root in plan.homes else root, *group.flags]
    function, inputs, sizes = kernel.finish(written)
    buffers = {node: kernel.parameters[node].ty for node in written}
    outputs = {node: relax.TensorType(list(ty.shape), ty.dtype) for node, ty in buffers.items()}
    parts = [plan.anchors.get(root, root), *reversed(group.row_axes)]
    name = "_".join(list(dict.fromkeys(node.name for node in parts))[:3])
    return Call(name, function, inputs, sizes, outputs, kernel.routines)


@tvm.transform.module_pass(opt_level=0)
class GenerateKernels:
    def __init__(self, machine: Machine, announce: Announce):
        self._machine, self._announce = machine, announce

    def transform_module(self, module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        lowering = _Lowering(module, self._machine, self._announce)
        for name, function in module.functions_items():
            if isinstance(function, relax.Function) and "Codegen" not in function.attrs:
                body = lowering.sequence(function.body)
                lowered = relax.Function(
                    function.params, body, function.ret_ty, function.is_pure, function.attrs
                )
                # A stated bound makes TVM allocate for the largest input on every call.
                lowering.builder.update_func(name, lowered.without_attr("tir_var_upper_bound"))
        return relax.transform.Normalize()(lowering.builder.get())


class _Lowering:
    def __init__(self, module: tvm.IRModule, machine: Machine, announce: Announce):
        self._module, self._machine, self._announce = module, machine, announce
        self.builder = relax.BlockBuilder(module.clone())
        self._parsed: dict[Any, Any] = {}
        self._widths: dict[Any, int] = {}
        self._written: dict[Any, tuple[Call, list[Node]]] = {}  # By their descriptions.
        self._callees: dict[tirx.PrimFunc, ir.GlobalVar] = {}

    def sequence(self, body: Any) -> Any:
        blocks = [
            self._dataflow(block)
            if isinstance(block, relax.DataflowBlock)
            else self._branches(block)
            for block in body.blocks
        ]
        return relax.SeqExpr(blocks, body.body)

    def _branches(self, block: Any) -> Any:
        def lowered(binding: Any) -> Any:
            if not isinstance(binding.value, relax.If):
                return binding
            arms = map(self.sequence, (binding.value.true_branch, binding.value.false_branch))
            return relax.VarBinding(binding.var, relax.If(binding.value.cond, *arms))

        return relax.BindingBlock([lowered(binding) for binding in block.bindings])

    def _dataflow(self, block: Any) -> Any:
        graph = Lifter(self._module, self._machine, self._parsed, self._widths)
        steps = []  # For each binding, the nodes that it added.
        first_uses: dict[Any, int] = {}  # Of variables, by what stays outside the graph.
        for binding in block.bindings:
            start = len(graph.nodes)
            if graph.lift(binding) is None:
                for variable in relax.analysis.used_vars(binding.value):
                    first_uses.setdefault(variable, start)
            steps.append((binding, graph.nodes[start:]))
        # What reads a tensor must be in memory before that tensor is written to.
        overwritten = {
            x.value.args[1].fields[0] for x in block.bindings if _is_write(self._module, x.value)
        }
        early = {
            x.var
            for x in block.bindings
            if overwritten and overwritten & set(relax.analysis.used_vars(x.value))
        }
        exports = {
            variable: node
            for variable, node in graph.values.items()
            if variable in first_uses
            or variable in early
            or not isinstance(variable, relax.DataflowVar)
        }

        plan = Plan(graph.nodes, exports.values())
        groups = group_rows(graph.nodes, plan, self._machine)
        uses = {
            exports[x]: position for x, position in reversed(first_uses.items()) if x in exports
        }
        attach_flags(graph.nodes, plan, groups, uses)

        packed = [x for x in groups if isinstance(x, Packed)]
        roots = [x for x in graph.nodes if x in groups and not isinstance(x, Packed)]
        constant = {x: self._call(groups[x], plan) for x in roots if x.is_constant}
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            folding = Folding(constant, packed, threads)
            calls = {x: self._added(groups[x], plan) for x in roots if not x.is_constant}
        values = folding.constants(
            {operand for _, call in calls.values() for operand in call.inputs}
        )

        bindings: list[Any] = []
        waiting = []  # Exported variables. A flag's node has no value until its host has run.
        for binding, nodes in steps:
            for node in nodes:
                if isinstance(node, Source):
                    values[node] = node.expression
                elif node in calls:
                    bindings += _bindings(*calls[node], values)
            if binding.var in exports:
                waiting.append(binding.var)
            elif binding.var not in graph.values:
                bindings.append(binding)
            bindings += [
                relax.VarBinding(x, values[exports[x]]) for x in waiting if exports[x] in values
            ]
            waiting = [x for x in waiting if exports[x] not in values]
        return relax.DataflowBlock(bindings)

    def _call(self, group: Group, plan: Plan) -> Call:
        described = Description(group, plan)
        if (first := self._written.get(described.key)) is None:
            first = _write_kernel(group, plan, self._machine), described.nodes
            self._written[described.key] = first
        return _moved(first[0], dict(zip(first[1], described.nodes)), plan)

    def _added(self, group: Group, plan: Plan) -> tuple[ir.GlobalVar, Call]:
        call = self._call(group, plan)
        for name, function in {call.name: call.function, **call.routines}.items():
            if function not in self._callees:
                self._callees[function] = callee = self.builder.add_func(function, name)
                self._announce(callee.name_hint, function)
        return self._callees[call.function], call


def _bindings(callee: ir.GlobalVar, call: Call, values: dict[Node, Any]) -> list[Any]:
    """They run a kernel. Its outputs are added to `values`."""
    types = list(call.outputs.values())
    arguments = [*(values[x] for x in call.inputs), *call.sizes]
    if begun := [values[x] for x in call.outputs if x in values]:  # A concatenation.
        result = relax.call_tir_inplace(callee, [*arguments, *begun], len(arguments), types)
    else:
        result = relax.call_tir(callee, arguments, types)
    values.update({node: relax.DataflowVar(call.name, ty) for node, ty in call.outputs.items()})
    if len(types) == 1:
        return [relax.VarBinding(values[node], result) for node in call.outputs]
    whole = relax.DataflowVar(call.name, relax.TupleType(types))
    parts = [relax.VarBinding(values[node], whole[i]) for i, node in enumerate(call.outputs)]
    return [relax.VarBinding(whole, result), *parts]
