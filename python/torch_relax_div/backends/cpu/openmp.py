"""Adds the entry point through which a runtime lends a library its OpenMP threads.

A library calls its thread pool through the pointer `__TVMBackendParallelLaunch`. The entry point
aims that at a launcher of ours. A library on which it is never called keeps TVM's pool.

TVM gives each thread an equal share of a loop, so one slow core holds up the rest. Here a share is
a queue of parts. A thread works through its own from the front, then its neighbours' from the back.
"""

import tvm
from tvm import ir, tirx

from ...ir.code import Statement
from ...ir.function import SCHEDULED
from ...ir.scalar import Scalar
from ...runtime.library import SHARE_THREADS

_LAUNCH, _TASK = "torch_relax_div_launch", "torch_relax_div_task"
_QUEUES = 64  # Further threads share them.
_PARTS = 16  # In a queue.
_VISITS = 4  # The queues that a thread looks at, its own included.

# Threads may race on this, and at worst a launch takes threads or does not.
_HINT = """
@torch_relax_div_is_small = linkonce hidden global i32 0
define void @torch_relax_div_hint(i32 %is_small) {
  store atomic i32 %is_small, ptr @torch_relax_div_is_small monotonic, align 4
  ret void
}
"""

_CODE = f"""
@torch_relax_div_is_small = linkonce hidden global i32 0
; A queue counts the parts taken from its front in its low bits, and from its back in its high ones.
%queue = type {{ i32, [124 x i8] }}  ; No two share a cache line.
; The loop's body, its closure, whether any thread failed, and the queues.
%job = type {{ ptr, ptr, i32, [128 x i8], [{_QUEUES} x %queue] }}
%group = type {{ ptr, i32 }}  ; TVMParallelGroupEnv.

@__TVMBackendParallelLaunch = external global ptr
@torch_relax_div_openmp = linkonce hidden global [3 x ptr] zeroinitializer
declare i32 @{_LAUNCH}(ptr, ptr, i32)
declare i32 @{_TASK}(ptr)
declare i32 @llvm.umin.i32(i32, i32)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

define i32 @{SHARE_THREADS}_body(i64 %parallel, i64 %thread_number, i64 %thread_count) {{
  store i64 %parallel, ptr @torch_relax_div_openmp
  store i64 %thread_number, ptr getelementptr (ptr, ptr @torch_relax_div_openmp, i64 1)
  store i64 %thread_count, ptr getelementptr (ptr, ptr @torch_relax_div_openmp, i64 2)
  store ptr @{_LAUNCH}, ptr @__TVMBackendParallelLaunch
  ret i32 0
}}

define i32 @{_LAUNCH}_body(ptr %body, ptr %closure, i32 %tasks) {{
  %job = alloca %job
  %whole = alloca %group
  %hint = load atomic i32, ptr @torch_relax_div_is_small monotonic, align 4
  %is_small = icmp ne i32 %hint, 0
  br i1 %is_small, label %alone, label %together
alone:
  store atomic i32 0, ptr @torch_relax_div_is_small monotonic, align 4
  store %group {{ ptr null, i32 1 }}, ptr %whole
  %own_status = call i32 %body(i32 0, ptr %whole, ptr %closure)
  ret i32 %own_status
together:
  %size = ptrtoint ptr getelementptr (%job, ptr null, i64 1) to i64
  call void @llvm.memset.p0.i64(ptr %job, i8 0, i64 %size, i1 false)
  store ptr %body, ptr %job
  %closure_field = getelementptr %job, ptr %job, i64 0, i32 1
  store ptr %closure, ptr %closure_field
  %parallel = load ptr, ptr @torch_relax_div_openmp
  call void %parallel(ptr @{_TASK}, ptr %job, i32 0, i32 0)
  %failure = getelementptr %job, ptr %job, i64 0, i32 2
  %status = load i32, ptr %failure
  ret i32 %status
}}

define i32 @{_TASK}_body(ptr %job) {{
entry:
  %group = alloca %group
  %thread_number = load ptr, ptr getelementptr (ptr, ptr @torch_relax_div_openmp, i64 1)
  %thread_count = load ptr, ptr getelementptr (ptr, ptr @torch_relax_div_openmp, i64 2)
  %number = call i32 %thread_number()
  %count = call i32 %thread_count()
  %queues = call i32 @llvm.umin.i32(i32 %count, i32 {_QUEUES})
  %visits = call i32 @llvm.umin.i32(i32 %count, i32 {_VISITS})
  %parts = mul i32 %queues, {_PARTS}
  %sized = insertvalue %group zeroinitializer, i32 %parts, 1
  store %group %sized, ptr %group
  %body = load ptr, ptr %job
  %closure_field = getelementptr %job, ptr %job, i64 0, i32 1
  %closure = load ptr, ptr %closure_field
  br label %visit
visit:
  %visited = phi i32 [0, %entry], [%following, %drained]
  %neighbour = add i32 %number, %visited
  %owner = urem i32 %neighbour, %queues
  %queue = getelementptr %job, ptr %job, i64 0, i32 4, i32 %owner
  %is_own = icmp eq i32 %visited, 0
  %claim = select i1 %is_own, i32 1, i32 65536
  br label %take
take:
  %taken = atomicrmw add ptr %queue, i32 %claim monotonic
  %front = and i32 %taken, 65535
  %back = lshr i32 %taken, 16
  %gone = add i32 %front, %back
  %is_left = icmp ult i32 %gone, {_PARTS}
  br i1 %is_left, label %run, label %drained
run:
  %last = sub i32 {_PARTS - 1}, %back
  %place = select i1 %is_own, i32 %front, i32 %last
  %first = mul i32 %owner, {_PARTS}
  %part = add i32 %first, %place
  %status = call i32 %body(i32 %part, ptr %group, ptr %closure)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %take
drained:
  %following = add i32 %visited, 1
  %goes_on = icmp ult i32 %following, %visits
  br i1 %goes_on, label %visit, label %done
report:
  %failure = getelementptr %job, ptr %job, i64 0, i32 2
  store atomic i32 %status, ptr %failure monotonic, align 4
  br label %done
done:
  ret i32 0
}}
"""


def small_launch_ahead(is_small: Scalar) -> Statement:
    """Tells the launcher whether the next loop is too small for threads. TVM passes it no sizes."""
    call = tirx.call_extern("void", "torch_relax_div_hint", tirx.convert(is_small).astype("int32"))
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(_HINT), tirx.Evaluate(call))


def _wrapper(name: str, dtypes: list[str], is_packed: bool) -> tirx.PrimFunc:
    """TVM only inlines imported code, so a function that needs an address is a PrimFunc."""
    parameters = [tirx.Var(f"argument{i}", dtype) for i, dtype in enumerate(dtypes)]
    call = tirx.call_extern("int32", f"{name}_body", *parameters)
    body = tirx.IfThenElse(tirx.NE(call, 0), tirx.Evaluate(tirx.tvm_throw_last_error()), None)
    function = tirx.PrimFunc(parameters, body, ir.PrimType("void" if is_packed else "int32"))
    attrs = {"global_symbol": name, "s_tir": True, **SCHEDULED}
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
