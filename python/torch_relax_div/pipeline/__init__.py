"""Relax pipelines that make a module fast on a target, with no tuning run."""

from typing import Any

import torch
import tvm
from tvm.target import Target

from . import cpu
from .cpu.machine import host_target


def resolve_target(target: Any) -> Target:
    return host_target() if target is None else Target(target)


def target_for_device(device: torch.device) -> Target:
    if device.type == "cpu":
        return host_target()
    raise ValueError(f"there is no pipeline for tensors on {device}")


def get_pipeline(target: Any = None, *, lift_params: bool = False) -> tvm.transform.Pass:
    """The `relax_pipeline` for `relax.build(mod, target, ...)`. The default is `host_target()`.

    With `lift_params`, the work on parameters that are inputs, such as packing them, moves to a
    function `main_transform_params`. Call that once, and pass its results to `main`.
    """
    target = resolve_target(target)
    if target.kind.name != "llvm":
        raise ValueError(f"there is no pipeline for {target.kind.name!r} targets, only for llvm")
    passes = cpu.passes(target, lift_params)

    @tvm.transform.module_pass(opt_level=0, name="torch_relax_div")
    def pipeline(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        with target:
            return tvm.transform.Sequential(passes)(module)

    return pipeline
