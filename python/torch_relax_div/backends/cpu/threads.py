"""The two pointers through which a runtime gives kernels its threads.

`__TVMBackendParallelLaunch` runs a loop, on TVM's pool unless a runtime aims it elsewhere.
`__torch_relax_div_hint` may be null. It is told whether the next loop is too small for threads.
"""

import tvm
from tvm import tirx

from ...ir.code import Statement
from ...ir.function import SCHEDULED
from ...ir.scalar import Scalar
from ...runtime.tvm_machine import SET_HOOKS
from .llvm.statements import calling

_POINTER = "@__torch_relax_div_hint = weak global ptr null"

_HINT = f"""{_POINTER}
define void @torch_relax_div_hint(i32 %is_small) {{
  %hint = load ptr, ptr @__torch_relax_div_hint
  %is_wanted = icmp ne ptr %hint, null
  br i1 %is_wanted, label %tell, label %done
tell:
  call void %hint(i32 %is_small)
  br label %done
done:
  ret void
}}
"""

_SETTER = f"""{_POINTER}
@__TVMBackendParallelLaunch = external global ptr
define void @{SET_HOOKS}_body(i64 %launch, i64 %hint) {{
  store i64 %launch, ptr @__TVMBackendParallelLaunch
  store i64 %hint, ptr @__torch_relax_div_hint
  ret void
}}
"""


def small_launch_ahead(is_small: Scalar) -> Statement:
    """TVM passes a launcher no sizes."""
    return calling(_HINT, "torch_relax_div_hint", tirx.convert(is_small).astype("int32"))


def with_thread_hooks(module: tvm.IRModule) -> tvm.IRModule:
    """Adds a function that sets both, for kernels that have no library to look them up in."""
    addresses = [tirx.Var(name, "int64") for name in ("launch", "hint")]
    setter = tirx.PrimFunc(addresses, calling(_SETTER, f"{SET_HOOKS}_body", *addresses))
    module = module.clone()
    module[SET_HOOKS] = setter.with_attr({"global_symbol": SET_HOOKS, "s_tir": True, **SCHEDULED})
    return module
