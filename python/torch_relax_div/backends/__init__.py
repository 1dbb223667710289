"""Relax pipelines that make a module fast on a target, with no tuning run."""

import os
from typing import Any

import torch
import tvm
from tvm.target import Target

from ..runtime import gpu
from . import cpu, cuda
from .cpu.machine import host_target
from .phases import as_pass

_PHASES = {"llvm": cpu.phases, "cuda": cuda.phases}


def resolve_target(target: Any, device: torch.device | None = None) -> Target:
    """None means this processor, and `"cuda"` that GPU, or the one that torch has selected."""
    if target is None:
        return host_target()
    if isinstance(target, str) and target == "cuda":
        return target_for_device(device or gpu.current())
    target = Target(target)
    return target if target.kind.name == "llvm" or target.host else target.with_host("llvm")


def target_for_device(device: torch.device) -> Target:
    if device.type == "cpu":
        return host_target()
    if device.type != "cuda":
        raise ValueError(f"there is no pipeline for tensors on {device}")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"{gpu.NO_GPU}. To build for another machine, name its architecture: "
            'target={"kind": "cuda", "arch": "sm_90"}'
        )
    return gpu.target(device)


def get_pipeline(
    target: Any = None, *, lift_params: bool = False, dump: str | os.PathLike[str] | None = None
) -> tvm.transform.Pass:
    """The `relax_pipeline` for `relax.build(mod, target, ...)`. The default is `host_target()`.

    With `lift_params`, the work on parameters that are inputs, such as packing them, moves to a
    function `main_transform_params`. Call that once, and pass its results to `main`.
    With `dump`, the IR after each phase is written to a file in that folder.
    """
    target = resolve_target(target)
    if target.kind.name not in _PHASES:
        raise ValueError(
            f"there is no pipeline for {target.kind.name} targets, only for llvm and cuda"
        )
    return as_pass(_PHASES[target.kind.name](target, lift_params), target, dump)
