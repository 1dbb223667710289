"""The CUDA pipeline: TVM's fusion and dlight's schedules, with a few rules of our own."""

from dataclasses import replace
from functools import partial

import torch
import tvm
from tvm import relax
from tvm.relax.backend.cuda import pipeline as cuda
from tvm.s_tir import dlight
from tvm.target import Target

from ...primitives.lowering import Rule
from ...primitives.marks import marked
from ...primitives.traits import Traits, legalize
from ..phases import Phase
from .products import convolution, on_tensor_cores
from .rules import LeaveUnrollingToNvcc, NameSizes, Pointwise


def _tensor_core_dtypes(target: Target) -> list[str]:
    if dlight.gpu.matmul.check_sm_version(str(target.attrs.get("arch", ""))) < 80:
        return []
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return ["float16", "bfloat16", *["float32"] * allows_tf32]


def _traits(target: Target) -> Traits:
    lowerings: dict[str, Rule] = {
        "relax.matmul": partial(on_tensor_cores, _tensor_core_dtypes(target)),
        **{f"relax.nn.conv{rank}d": convolution for rank in (1, 2, 3)},
    }
    return replace(Traits.of(target), may_be_tuned=False, names_sizes=True, lowerings=lowerings)


def phases(target: Target, lift_params: bool) -> list[Phase]:
    passes, gpu = relax.transform, dlight.gpu
    # Not GEMV, which writes past the end of a ragged matrix.
    rules = Pointwise(), gpu.Matmul(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()
    return [
        Phase(
            "legalize",
            [
                *cuda.library_dispatch_passes(target),
                legalize(_traits(target)),
                passes.DeadCodeElimination(),
            ],
        ),
        *([Phase("lift_params", [passes.LiftTransformParams()])] if lift_params else []),
        Phase(
            "fuse",
            [
                passes.AnnotateTIROpPattern(),
                passes.FoldConstant(),
                passes.FuseOps(),
                passes.FuseTIR(),
                passes.RewriteDataflowReshape(),  # It must see them before schedules hide them.
                passes.DeadCodeElimination(),
            ],
        ),
        Phase(
            "schedule", [NameSizes(), dlight.ApplyDefaultSchedule(*rules), LeaveUnrollingToNvcc()]
        ),
        # Any module that is built from here on gets exact arithmetic, and launches that fit.
        Phase("exact_arithmetic", [tvm.transform.module_pass(lambda x, _: marked(x), 0, "Mark")]),
        Phase("plan_memory", [*cuda.dataflow_lower_passes(target), *cuda.finalize_passes(target)]),
    ]
