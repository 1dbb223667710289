"""The CUDA pipeline: TVM's fusion and dlight's schedules, then arithmetic that no flag changes."""

from typing import Any

import torch
from tvm import relax
from tvm.relax.backend.cuda import pipeline as cuda
from tvm.s_tir import dlight
from tvm.target import Target

from .ieee import ExactFloat32
from .products import LowerProducts
from .rows import ShareLongRows
from .rules import (
    AllowFusion,
    LeaveUnrollingToNvcc,
    Pointwise,
    ScalarBools,
    SkipEmptyLaunches,
    Tolerant,
)


def _tensor_core_dtypes(target: Target) -> list[str]:
    if dlight.gpu.matmul.check_sm_version(str(target.attrs.get("arch", ""))) < 80:
        return []
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return ["float16", "bfloat16", *["float32"] * allows_tf32]


def passes(target: Target, lift_params: bool) -> list[Any]:
    gpu = dlight.gpu
    # Not GEMV, which writes past the end of a ragged matrix.
    rules = (gpu.Matmul(), gpu.Reduction(), gpu.GeneralReduction())
    return [
        *cuda.library_dispatch_passes(target),
        LowerProducts(_tensor_core_dtypes(target)),
        relax.transform.DeadCodeElimination(),
        *([relax.transform.LiftTransformParams()] if lift_params else []),
        relax.transform.LegalizeOps(),
        AllowFusion(),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FoldConstant(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        # This has to see the reshapes before their schedules hide them.
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination(),
        ShareLongRows(),
        dlight.ApplyDefaultSchedule(*map(Tolerant, (Pointwise(), *rules)), gpu.Fallback()),
        ScalarBools(),
        LeaveUnrollingToNvcc(),
        ExactFloat32(),
        SkipEmptyLaunches(),
        *cuda.dataflow_lower_passes(target),
        *cuda.finalize_passes(target),
    ]
