"""Schedule rules beside dlight's own."""

from typing import Any

import tvm
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from ...tir.function import collect, with_root_body
from ...tir.scalar import index, product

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
        schedule = s_tir.Schedule(func)
        remaining = dlight.base.try_inline(schedule, dlight.analysis.normalize_prim_func(schedule))
        if len(remaining) != 1:
            return None
        loop = schedule.fuse(*schedule.get_loops(remaining[0].block_rv))
        block, step, thread = schedule.split(loop, [None, _ELEMENTS_PER_THREAD, _THREADS])
        schedule.reorder(block, thread, step)
        schedule.bind(block, "blockIdx.x")
        schedule.bind(thread, "threadIdx.x")
        schedule.unroll(step)
        return schedule


class Tolerant(dlight.base.ScheduleRule):
    """A rule that passes on a kernel that it misjudges, where it would otherwise end the build."""

    def __init__(self, rule: dlight.base.ScheduleRule):
        self._rule = rule

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> Any:
        try:
            return self._rule.apply(func, target, tunable)
        except (
            s_tir.ScheduleError,
            AssertionError,
            IndexError,
            TypeError,
            ValueError,
            RuntimeError,
        ):
            return None


@tirx.transform.prim_func_pass(opt_level=0)
class SkipEmptyLaunches:
    """For a dynamic size of 0, TVM launches one block, which may not check its bounds."""

    def transform_function(
        self, function: tirx.PrimFunc, _module: tvm.IRModule, _context: Any
    ) -> tirx.PrimFunc:
        if not isinstance(function.body, s_tir.SBlockRealize):
            return function
        written = {store.buffer for store in collect(function.body, tirx.BufferStore)}
        sizes = [index(product(x.ty.shape)) for x in function.params if x in written]
        if not collect(sizes, ir.Var):
            return function
        root = function.body.block
        # A loop of one turn or none. TVM refuses a kernel's barriers inside an `if`.
        turns = tirx.min(sum(sizes), index(1))
        body = tirx.For(tirx.Var("turn", "int64"), index(0), turns, tirx.ForKind.SERIAL, root.body)
        return function.with_body(with_root_body(root, body))
