"""The last steps of any CUDA build of a marked module, plain `relax.build` included.

They come after fusion and scheduling, so TVM's rules see ordinary arithmetic. They stand in front
of TVM's TIR pipeline and its CUDA code generator, which any other module reaches unchanged.
"""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir.pipeline import default_s_tir_pipeline
from tvm.target import Target

from ...ir.function import in_root
from ...ir.tags import ErrorFlag, MergeSort, RunningSum, Scatter, Smallest, tag_of
from ..marks import carries_mark, marked
from . import host, ieee, launches, rows, writes

# For a tagged kernel, a body that uses more threads; or None where its own will do.
_BODIES: dict[type, Callable[..., Any]] = {
    **dict.fromkeys((MergeSort, Smallest, RunningSum), rows.in_blocks),
    ErrorFlag: writes.flag,
    Scatter: writes.scatter,
}
_generate = tvm.get_global_func("target.build.cuda")


def _launchable(function: tirx.PrimFunc) -> tirx.PrimFunc:
    rule = _BODIES.get(type(tag_of(function)))
    if rule and (body := rule(function)) is not None:
        function = function.with_body(in_root(body))
    return function.with_body(launches.lane_by_lane(function.body))


def _pipeline() -> tuple[Any, ...]:
    stock, *finishing = default_s_tir_pipeline()

    @tvm.transform.module_pass(opt_level=0, name="torch_relax_div.cuda")
    def lower(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        functions = module.functions_items() if carries_mark(module) else []
        ours = {x.name_hint: f for x, f in functions if f.attrs["target"].kind.name == "cuda"}
        if not ours:
            return stock(module)
        module = marked(module)
        for name, function in ours.items():
            module[name] = _launchable(function)
        module = stock(module)
        lender = module.attrs.get(host.BORROWS_MEMORY)
        for name in ours:
            function = host.waiting_for_results(launches.within_limits(module, module[name]))
            module[name] = host.with_borrowed_scratch(lender, function) if lender else function
        return module

    return lower, *finishing


def _generate_exactly(module: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    if not carries_mark(module):
        return _generate(module, target)
    with target:  # Outside it, TVM compiles for the first GPU that it finds.
        return _generate(ieee.exact_float32(module), target)


tirx.register_tir_pipeline("s_tir", _pipeline)
tvm.register_global_func("target.build.cuda", _generate_exactly, override=True)
