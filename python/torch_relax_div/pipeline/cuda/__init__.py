"""The CUDA pipeline: TVM's fusion and dlight's schedules, then arithmetic that no flag changes."""

from typing import Any

from tvm import relax
from tvm.relax.backend.cuda import pipeline as cuda
from tvm.s_tir import dlight
from tvm.target import Target

from .ieee import ExactFloat32
from .rules import Pointwise, SkipEmptyLaunches, Tolerant


def passes(target: Target, lift_params: bool) -> list[Any]:
    gpu = dlight.gpu
    rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction())
    return [
        *cuda.library_dispatch_passes(target),
        *([relax.transform.LiftTransformParams()] if lift_params else []),
        relax.transform.LegalizeOps(),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FoldConstant(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        # This has to see the reshapes before their schedules hide them.
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination(),
        dlight.ApplyDefaultSchedule(*map(Tolerant, (Pointwise(), *rules)), gpu.Fallback()),
        ExactFloat32(),
        SkipEmptyLaunches(),
        *cuda.dataflow_lower_passes(target),
        *cuda.finalize_passes(target),
    ]
