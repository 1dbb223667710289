"""Makes a lowered module take its memory from the runtime, in place of TVM's pool."""

from typing import Any

import tvm
from tvm import ir, relax

from ...ir.function import rewrite
from ...ir.scalar import index
from ...primitives.cuda.host import BORROWS_MEMORY
from ...runtime.gpu import ALLOCATE, LET_GO, SCRATCH

_STORAGE, _TENSOR = (ir.Op.get(f"relax.vm.alloc_{x}") for x in ("storage", "tensor"))


def _borrowing(call: Any) -> Any:
    if call.op.same_as(_STORAGE):
        shape, _, dtype, _ = call.args
        name, arguments = ALLOCATE, [shape, dtype]
    elif call.op.same_as(_TENSOR):
        storage, offset, shape, dtype, _ = call.args
        name, arguments = "runtime.TVMTensorCreateView", [storage, shape, dtype, offset]
    else:
        return call
    return ir.Call(relax.ExternFunc(name), arguments, ty_args=[call.ty], ret_ty=call.ty)


def with_borrowed_memory(module: tvm.IRModule) -> tvm.IRModule:
    module = module.with_attr(BORROWS_MEMORY, SCRATCH)
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = rewrite(function, ir.Call, _borrowing)
    nothing = relax.Function([], relax.SeqExpr([], index(0)), ir.PrimType("int64"))
    module[LET_GO] = nothing.with_attr("global_symbol", LET_GO)
    return module
