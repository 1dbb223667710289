"""Takes the constants out of a module, so that a runtime can map them from a file."""

from typing import Any

import tvm
from tvm import ir, relax

from ..tir.function import rewrite
from ..tir.scalar import index


def detach_weights(module: tvm.IRModule) -> tuple[tvm.IRModule, list[Any]]:
    """Gives `main` a last parameter, the list of the tensors returned here.

    It runs after the pipeline, so that they are not checked on every call.
    """
    main, parameter = module["main"], relax.Var("weights", relax.AnyType())
    variables: dict[Any, Any] = {}

    def detach(constant: Any) -> Any:
        tensor = constant.value
        if not isinstance(tensor, tvm.runtime.Tensor):
            return constant
        return variables.setdefault(tensor, relax.Var("weight", constant.ty))

    body = rewrite(main.body, ir.GenericConst, detach)
    item = relax.ExternFunc("vm.builtin.tuple_getitem")
    bindings = [
        relax.VarBinding(variable, relax.Call(item, [parameter, index(n)], ty_args=[variable.ty]))
        for n, variable in enumerate(variables.values())
    ]
    body = relax.SeqExpr([relax.BindingBlock(bindings), *body.blocks], body.body)
    module = module.clone()
    module["main"] = relax.Function(
        [*main.params, parameter], body, main.ret_ty, main.is_pure, main.attrs
    )
    return relax.transform.Normalize()(module), list(variables)
