"""Takes the constants out of a module, so that a runtime can map them from a file."""

from typing import Any

import torch
import tvm
from tvm import ir, relax

from ..ir.function import rewrite
from ..ir.scalar import index
from ..ir.values import constant
from .in_place import WILD_FLAG

_SAMPLED_BYTES = 64


class Weights:
    """Equal tensors, as two functions may pack from one weight, get one number."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.wild: int | None = None  # The number of `WILD_FLAG`.
        self._alike: dict[Any, list[tuple[int, torch.Tensor]]] = {}

    def flag(self) -> int:
        """It is 1, which is always safe, for a runtime that does not keep track."""
        if self.wild is None:
            self.wild = len(self.tensors)
            self.tensors.append(constant(torch.ones(1, dtype=torch.uint8, device="cpu")).value)
        return self.wild

    def number(self, tensor: Any) -> int:
        data = torch.from_dlpack(tensor).reshape(-1).view(torch.uint8)
        sample = data[:: len(data) // _SAMPLED_BYTES | 1].numpy().tobytes()
        alike = self._alike.setdefault((tuple(tensor.shape), str(tensor.dtype), sample), [])
        for number, other in alike:
            if torch.equal(data, other):
                return number
        alike.append((len(self.tensors), data))
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def _detached(function: relax.Function, weights: Weights, callees: set[Any]) -> relax.Function:
    parameter = relax.Var("weights", relax.AnyType())
    variables: dict[int, Any] = {}

    def detach(node: Any) -> Any:
        if isinstance(node, ir.Call):
            if isinstance(node.op, relax.ExternFunc) and node.op.global_symbol == WILD_FLAG:
                return variables.setdefault(weights.flag(), relax.Var("wild", node.ty))
            arguments = [*node.args, parameter]
            return ir.Call(node.op, arguments, ret_ty=node.ty) if node.op in callees else node
        if not isinstance(node.value, tvm.runtime.Tensor):
            return node
        return variables.setdefault(weights.number(node.value), relax.Var("weight", node.ty))

    body = rewrite(function.body, (ir.GenericConst, ir.Call), detach)
    item = relax.ExternFunc("vm.builtin.tuple_getitem")
    bindings = [
        relax.VarBinding(variable, relax.Call(item, [parameter, index(n)], ty_args=[variable.ty]))
        for n, variable in variables.items()
    ]
    body = relax.SeqExpr([relax.BindingBlock(bindings), *body.blocks], body.body)
    parameters = [*function.params, parameter]
    return relax.Function(parameters, body, function.ret_ty, function.is_pure, function.attrs)


def detach_weights(module: tvm.IRModule) -> tuple[tvm.IRModule, Weights]:
    """Gives each Relax function a last parameter, the list of the tensors returned here.

    It runs after the pipeline, so that they are not checked on every call.
    """
    functions = {k: f for k, f in module.functions_items() if isinstance(f, relax.Function)}
    builder, weights = relax.BlockBuilder(module.clone()), Weights()
    for name, function in functions.items():
        builder.update_func(name, _detached(function, weights, set(functions)))
    return relax.transform.Normalize()(builder.get()), weights
