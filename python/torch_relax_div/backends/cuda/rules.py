"""Schedule rules beside dlight's own."""

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from ...ir.function import collect, rewrite
from ...ir.kernels import with_named_sizes
from ...ir.scalar import static

_EXPLICIT = "pragma_unroll_explicit"
_THREADS = 256
_ELEMENTS_PER_THREAD = 4  # With one, too few loads are in flight to fill the memory bus.


class Pointwise(dlight.base.ScheduleRule):
    """A kernel that inlines to one elementwise block."""

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        blocks = collect(func.body, s_tir.SBlock)[1:]
        if not blocks or not all(
            isinstance(b.body, tirx.BufferStore) and b.init is None for b in blocks
        ):
            return None
        if any("float8" in str(x.ty.dtype) for x in func.params):  # TVM would widen its vectors.
            return None
        schedule = s_tir.Schedule(func)
        remaining = dlight.base.try_inline(schedule, dlight.analysis.normalize_prim_func(schedule))
        if len(remaining) != 1 or not schedule.get_loops(remaining[0].block_rv):
            return None
        block = remaining[0].block_rv
        *outer, last = schedule.get_loops(block)
        length = static(schedule.get(last).extent)
        if isinstance(length, int) and length % _ELEMENTS_PER_THREAD == 0:
            last, step = schedule.split(last, [None, _ELEMENTS_PER_THREAD])
            loop = schedule.fuse(*outer, last)
            _move_in_vectors(schedule, block, loop)  # First: TVM would drop the split's guard.
            group, thread = schedule.split(loop, [None, _THREADS])
        else:
            loop = schedule.fuse(*outer, last)
            group, step, thread = schedule.split(loop, [None, _ELEMENTS_PER_THREAD, _THREADS])
            schedule.reorder(group, thread, step)
        schedule.bind(group, "blockIdx.x")
        schedule.bind(thread, "threadIdx.x")
        schedule.unroll(step)
        return schedule


def _move_in_vectors(schedule: s_tir.Schedule, block: Any, loop: Any) -> None:
    """A thread loads and stores its elements at once, and computes them one by one."""
    statement = schedule.get(block)
    store, copies = statement.body, []
    loads = collect(store.value, ir.TensorLoad)
    for number, region in enumerate(statement.reads):
        own = [x for x in loads if x.source.same_as(region.source)]
        is_like_result = tvm_ffi.structural_equal(region.source.ty.shape, store.buffer.ty.shape)
        if is_like_result and all(tvm_ffi.structural_equal(x.indices, store.indices) for x in own):
            copies.append(schedule.cache_read(block, number, "local"))
            schedule.compute_at(copies[-1], loop, preserve_unit_loops=True)
    copies.append(schedule.cache_write(block, 0, "local"))
    schedule.reverse_compute_at(copies[-1], loop, preserve_unit_loops=True)
    for copy in copies:
        schedule.vectorize(schedule.get_loops(copy)[-1])


@tirx.transform.prim_func_pass(opt_level=0)
class NameSizes:
    def transform_function(
        self, function: tirx.PrimFunc, _module: tvm.IRModule, _context: Any
    ) -> tirx.PrimFunc:
        return with_named_sizes(function)


@tirx.transform.prim_func_pass(opt_level=0)
class LeaveUnrollingToNvcc:
    """Unrolled by TVM, a product takes seconds to simplify and 100 kB of source."""

    def transform_function(
        self, function: tirx.PrimFunc, _module: tvm.IRModule, _context: Any
    ) -> tirx.PrimFunc:
        def implicit(loop: Any) -> Any:
            if _EXPLICIT not in loop.annotations:
                return loop
            header = loop.loop_var, loop.min, loop.extent, loop.kind
            annotations = {**loop.annotations, _EXPLICIT: tirx.IntImm("int32", 0)}
            return tirx.For(*header, loop.body, loop.thread_binding, annotations)

        return function.with_body(rewrite(function.body, tirx.For, implicit))
