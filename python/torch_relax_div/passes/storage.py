"""Rounds dynamic allocations up to powers of two, so that a pool of them stays small."""

from typing import Any

import tvm
from tvm import ir, relax, tirx

from ..ir.function import rewrite
from ..ir.scalar import index, static

_ALLOCATE = ir.Op.get("relax.memory.alloc_storage")


def _rounded(call: Any) -> Any:
    if not call.op.same_as(_ALLOCATE) or isinstance(size := static(call.args[0].values[0]), int):
        return call
    power = index(1) << 64 - tirx.clz(tirx.max(size, 2) - 1).astype("int64")
    arguments = [relax.ShapeExpr([tirx.max(size, power)]), *call.args[1:]]
    return ir.Call(call.op, arguments, ret_ty=call.ty)


@relax.transform.function_pass(opt_level=0)
class RoundStorage:
    """TVM's pool keeps a block of each size that it has seen. Untouched pages take no memory."""

    def transform_function(self, function: Any, _module: tvm.IRModule, _context: Any) -> Any:
        return rewrite(function, ir.Call, _rounded)
