"""Replaces each dataflow block's operators with generated kernels, and folds its constants."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx

from ...tir.scalar import Scalar
from .graph import Node, Source
from .kernel import Kernel
from .lift import Lifter
from .machine import Machine, host_target
from .plan import Plan
from .rows import Group, group_rows, write_group


@dataclass(frozen=True)
class _Call:
    name: str
    function: tirx.PrimFunc
    inputs: list[Node]
    sizes: list[Scalar]
    result_type: relax.TensorType


def _write_kernel(group: Group, plan: Plan, machine: Machine) -> _Call:
    kernel = Kernel(plan, machine)
    write_group(kernel, group)
    root = group.root
    function, inputs, sizes = kernel.finish([root])
    result = kernel.parameters[root].ty
    parts = [plan.anchors.get(root, root), *reversed(group.row_axes)]
    name = "_".join(list(dict.fromkeys(node.name for node in parts))[:3])
    return _Call(name, function, inputs, sizes, relax.TensorType(list(result.shape), result.dtype))


def _fold(calls: dict[Node, _Call], wanted: set[Node]) -> dict[Node, Any]:
    """Runs the constant kernels, from one build. Returns the constants that are `wanted`."""
    if not calls:
        return {}
    builder = relax.BlockBuilder()
    names = {
        node: builder.add_func(call.function, "fold").name_hint for node, call in calls.items()
    }
    functions = builder.get().functions_items()
    module = tvm.IRModule(
        {name: f.with_attr("global_symbol", name.name_hint) for name, f in functions}
    )
    with host_target() as target:
        library = tirx.build(module, target)
    readers = Counter(operand for call in calls.values() for operand in call.inputs)
    tensors: dict[Node, Any] = {}
    for node, call in calls.items():
        shape = [int(size) for size in call.result_type.shape.values]
        tensors[node] = tvm.runtime.empty(shape, str(call.result_type.dtype))
        arguments = [
            x.expression.value if isinstance(x, Source) else tensors[x] for x in call.inputs
        ]
        library[names[node]](*arguments, tensors[node])
        readers.subtract(call.inputs)
        for operand in call.inputs:
            if not readers[operand] and operand not in wanted:
                tensors.pop(operand, None)
    return {node: relax.const(tensor) for node, tensor in tensors.items() if node in wanted}


@tvm.transform.module_pass(opt_level=0)
class GenerateKernels:
    def __init__(self, machine: Machine):
        self._machine = machine

    def transform_module(self, module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        lowering = _Lowering(module, self._machine)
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
    def __init__(self, module: tvm.IRModule, machine: Machine):
        self._module, self._machine = module, machine
        self.builder = relax.BlockBuilder(module.clone())
        self._parsed: dict[Any, Any] = {}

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
        graph = Lifter(self._module, self._machine, self._parsed)
        steps, needed = [], set()  # For each binding, the nodes that it added.
        for binding in block.bindings:
            start = len(graph.nodes)
            if graph.lift(binding) is None:
                needed.update(relax.analysis.used_vars(binding.value))
            elif not isinstance(binding.var, relax.DataflowVar):
                needed.add(binding.var)
            steps.append((binding, graph.nodes[start:]))

        plan = Plan(graph.nodes, (graph.values[var] for var in needed if var in graph.values))
        groups = group_rows(graph.nodes, plan, self._machine)
        calls = {
            node: _write_kernel(groups[node], plan, self._machine)
            for node in graph.nodes
            if node in groups
        }
        folded = {node: calls.pop(node) for node in list(calls) if node.is_constant}
        values = _fold(folded, {operand for call in calls.values() for operand in call.inputs})

        bindings = []
        for binding, nodes in steps:
            for node in nodes:
                if isinstance(node, Source):
                    values[node] = node.expression
                elif node in calls:
                    call = calls[node]
                    callee = self.builder.add_func(call.function, call.name)
                    arguments = [*(values[operand] for operand in call.inputs), *call.sizes]
                    values[node] = relax.DataflowVar(call.name, call.result_type)
                    bindings.append(
                        relax.VarBinding(
                            values[node], relax.call_tir(callee, arguments, call.result_type)
                        )
                    )
            if binding.var not in graph.values:
                bindings.append(binding)
            elif binding.var in needed:
                bindings.append(relax.VarBinding(binding.var, values[graph.values[binding.var]]))
        return relax.DataflowBlock(bindings)
