"""Runs the kernels whose operands are all constant, such as those that pack weights."""

from collections import Counter
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import torch
import tvm
from tvm import relax, tirx
from tvm.target import Target

from ...ir.scalar import Scalar, product
from ..phases import unchecked
from .graph.nodes import Node, Source
from .graph.packing import Packed, bits_of
from .kernels.kernel import storage_dtype
from .machine import host_target

_MOST_UNOPTIMISED_WORK = 1 << 20  # Elements. Up to this, running takes less time than optimising.


@dataclass(frozen=True)
class Call:
    name: str
    function: tirx.PrimFunc
    inputs: list[Node]
    sizes: list[Scalar]
    outputs: dict[Node, relax.TensorType]
    routines: dict[str, tirx.PrimFunc]


def _compiled(
    functions: dict[str, tirx.PrimFunc], routines: dict[str, tirx.PrimFunc], level: int
) -> dict[str, Any]:
    named = {x: f.with_attr("global_symbol", x) for x, f in functions.items()}
    with Target({**host_target().export(), "opt-level": level}) as target, unchecked():
        library = tirx.build(tvm.IRModule(named | routines), target)
    return {name: library[name] for name in functions}


def _filled(node: Packed) -> Any:
    tensor = tvm.runtime.empty([node.numel], storage_dtype(node.dtype))
    node.fill(bits_of(tensor))
    return tensor


class Folding:
    """Other threads pack and compile, while the caller writes the kernels that are not constant."""

    def __init__(self, calls: dict[Node, Call], packed: list[Packed], threads: Executor):
        builder, self._calls = relax.BlockBuilder(), calls
        self._names = {x: builder.add_func(calls[x].function, "fold").name_hint for x in calls}
        work: Counter[str] = Counter()
        for node, name in self._names.items():
            work[name] += product(
                [*node.shape, *getattr(node, "extents", []), *getattr(node, "depth", [])]
            )
        module, count = builder.get(), torch.get_num_threads()
        heavy = [name for name in work if work[name] > _MOST_UNOPTIMISED_WORK]
        parts = [(heavy[n::count], 2) for n in range(count)]
        parts.append(([name for name in work if name not in heavy], 0))
        routines = {name: f for call in calls.values() for name, f in call.routines.items()}
        self._parts = [
            threads.submit(_compiled, {name: module[name] for name in names}, routines, level)
            for names, level in parts
            if names
        ]
        self._packed = {node: threads.submit(_filled, node) for node in packed}

    def constants(self, wanted: set[Node]) -> dict[Node, Any]:
        kernels = {name: f for part in self._parts for name, f in part.result().items()}
        readers = Counter(operand for call in self._calls.values() for operand in call.inputs)
        tensors: dict[Node, Any] = {node: x.result() for node, x in self._packed.items()}
        for node, call in self._calls.items():
            shape = [int(size) for size in call.outputs[node].shape.values]
            tensors[node] = tvm.runtime.empty(shape, str(call.outputs[node].dtype))
            arguments = [
                x.expression.value if isinstance(x, Source) else tensors[x] for x in call.inputs
            ]
            kernels[self._names[node]](*arguments, tensors[node])
            readers.subtract(call.inputs)
            for operand in call.inputs:
                if not readers[operand] and operand not in wanted:
                    tensors.pop(operand, None)
        return {node: relax.const(tensor) for node, tensor in tensors.items() if node in wanted}
