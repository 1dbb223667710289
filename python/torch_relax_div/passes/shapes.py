"""Makes each dynamic shape once, where TVM makes it again for every tensor."""

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax

from ..ir.function import substitute

_MAKERS = "vm.builtin.make_shape", "vm.builtin.make_prim_value"


@relax.transform.function_pass(opt_level=0)
class ShareShapes:
    """It follows `VMShapeLower`, in whose heap a size never changes once it has been read."""

    def transform_function(self, function: Any, _module: tvm.IRModule, _context: Any) -> Any:
        first: dict[Any, Any] = {}
        repeats, blocks = {}, []
        for block in function.body.blocks:
            for binding in block.bindings:
                call = binding.value
                if isinstance(call, ir.Call) and getattr(call.op, "global_symbol", None) in _MAKERS:
                    earlier = first.setdefault(tvm_ffi.StructuralKey(call), binding.var)
                    if not earlier.same_as(binding.var):
                        repeats[binding.var] = earlier
            blocks.append(relax.BindingBlock([x for x in block.bindings if x.var not in repeats]))
        if not repeats:
            return function
        body = substitute(relax.SeqExpr(blocks, function.body.body), repeats)
        return relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs
        )
