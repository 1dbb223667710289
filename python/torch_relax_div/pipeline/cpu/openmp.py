"""Adds the entry point through which a runtime lends a library its OpenMP threads.

A library calls its thread pool through the pointer `__TVMBackendParallelLaunch`. The entry point
aims that at a launcher of ours. A library on which it is never called keeps TVM's pool.
"""

import tvm
from tvm import ir, tirx

from ...runtime.library import SHARE_THREADS

_LAUNCH, _TASK = "torch_relax_div_launch", "torch_relax_div_task"

_CODE = f"""
%job = type {{ ptr, ptr, i32 }}  ; The loop's body, its closure, and whether any thread failed.
%group = type {{ ptr, i32 }}     ; TVMParallelGroupEnv.

@__TVMBackendParallelLaunch = external global ptr
@torch_relax_div_openmp = linkonce hidden global [3 x ptr] zeroinitializer
declare i32 @{_LAUNCH}(ptr, ptr, i32)
declare i32 @{_TASK}(ptr)

define i32 @{SHARE_THREADS}_body(i64 %parallel, i64 %thread_number, i64 %thread_count) {{
  store i64 %parallel, ptr @torch_relax_div_openmp
  store i64 %thread_number, ptr getelementptr (ptr, ptr @torch_relax_div_openmp, i64 1)
  store i64 %thread_count, ptr getelementptr (ptr, ptr @torch_relax_div_openmp, i64 2)
  store ptr @{_LAUNCH}, ptr @__TVMBackendParallelLaunch
  ret i32 0
}}

define i32 @{_LAUNCH}_body(ptr %body, ptr %closure, i32 %tasks) {{
  %job = alloca %job
  %with_body = insertvalue %job zeroinitializer, ptr %body, 0
  %filled = insertvalue %job %with_body, ptr %closure, 1
  store %job %filled, ptr %job
  %parallel = load ptr, ptr @torch_relax_div_openmp
  call void %parallel(ptr @{_TASK}, ptr %job, i32 0, i32 0)
  %failure = getelementptr %job, ptr %job, i64 0, i32 2
  %status = load i32, ptr %failure
  ret i32 %status
}}

define i32 @{_TASK}_body(ptr %job) {{
  %group = alloca %group
  %thread_number = load ptr, ptr getelementptr (ptr, ptr @torch_relax_div_openmp, i64 1)
  %thread_count = load ptr, ptr getelementptr (ptr, ptr @torch_relax_div_openmp, i64 2)
  %number = call i32 %thread_number()
  %count = call i32 %thread_count()
  %sized = insertvalue %group zeroinitializer, i32 %count, 1
  store %group %sized, ptr %group
  %body = load ptr, ptr %job
  %closure_field = getelementptr %job, ptr %job, i64 0, i32 1
  %closure = load ptr, ptr %closure_field
  %status = call i32 %body(i32 %number, ptr %group, ptr %closure)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %done
report:
  %failure = getelementptr %job, ptr %job, i64 0, i32 2
  store atomic i32 %status, ptr %failure monotonic, align 4
  br label %done
done:
  ret i32 0
}}
"""


def _wrapper(name: str, dtypes: list[str], is_packed: bool) -> tirx.PrimFunc:
    """TVM only inlines imported code, so a function that needs an address is a PrimFunc."""
    parameters = [tirx.Var(f"argument{i}", dtype) for i, dtype in enumerate(dtypes)]
    call = tirx.call_extern("int32", f"{name}_body", *parameters)
    body = tirx.IfThenElse(tirx.NE(call, 0), tirx.Evaluate(tirx.tvm_throw_last_error()), None)
    function = tirx.PrimFunc(parameters, body, ir.PrimType("void" if is_packed else "int32"))
    attrs = {"global_symbol": name, "s_tir": True, "tirx.is_scheduled": True}
    if is_packed:
        function = function.with_body(
            tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(_CODE), function.body)
        )
    else:
        attrs["calling_conv"] = int(ir.CallingConv.C_PACKED_FUNC)  # Keeps the signature as it is.
    return function.with_attr(attrs)


def with_thread_sharing(module: tvm.IRModule) -> tvm.IRModule:
    module = module.clone()
    module[SHARE_THREADS] = _wrapper(SHARE_THREADS, ["int64"] * 3, is_packed=True)
    module[_LAUNCH] = _wrapper(_LAUNCH, ["handle", "handle", "int32"], is_packed=False)
    module[_TASK] = _wrapper(_TASK, ["handle"], is_packed=False)
    return module
