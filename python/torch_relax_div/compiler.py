"""From a PyTorch program to something that can be called."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import tvm
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from tvm import relax
from tvm.target import Target, codegen

from .capture import module as capture_module
from .pipeline import get_pipeline, resolve_target, target_for_device
from .pipeline.cpu.openmp import with_thread_sharing
from .pipeline.weights import detach_weights
from .progress import progress
from .runtime import structure
from .runtime.library import Native, device_for
from .runtime.module import CompiledModule, Outputs
from .tir.function import collect
from .translator.exported_program import ExportedProgramTranslator


def build(
    module: tvm.IRModule, target: Target, step: Callable[[str], None] = lambda _: None
) -> Native:
    functions = [f for f in module.functions.values() if isinstance(f, tvm.tirx.PrimFunc)]
    types = [x.ty for function in (*functions, module["main"]) for x in function.params]
    has_dynamic_sizes = bool(collect(types, tvm.ir.Var))
    step("generating kernels")
    module, weights = detach_weights(get_pipeline(target)(module))
    host = target if target.kind.name == "llvm" else target.host
    if host is target:
        module = with_thread_sharing(module)
    step("compiling kernels")
    # The runtime and `main` check every argument, so each kernel need not check again.
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        executable = relax.build(module, target, relax_pipeline=None)
    triple = str(host.attrs.get("mtriple") or codegen.llvm_get_system_triple())
    return Native(
        load=lambda: executable.mod,
        weights=[torch.from_dlpack(weight) for weight in weights],
        export=lambda path: executable.export_library(str(path)),
        device=device_for("cpu" if host is target else target.kind.name),
        architecture=triple.partition("-")[0].replace("arm64", "aarch64"),
        features=sorted(map(str, codegen.llvm_get_cpu_features(host))),
        has_dynamic_sizes=has_dynamic_sizes,
    )


def compile(
    model: Any,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    target: Any = None,
    runtime_checks: bool = True,
) -> CompiledModule:
    """Compiles a program for a target: by default, the device that its example inputs are on.

    Args:
        model: An `ExportedProgram`; or a module or function, with example `args` and `kwargs`.
        dynamic_shapes: As in `torch.export.export`.
        target: A TVM target, or anything that `tvm.target.Target` takes.
        runtime_checks: As in `from_exported_program`.
    """
    with progress() as step:
        step("exporting")
        exported = capture_module.export(model, args, kwargs, dynamic_shapes)
        return compile_exported(
            exported, model, choose_target(target, exported), runtime_checks, step
        )


def choose_target(target: Any, exported: ExportedProgram) -> Target:
    if target is not None:
        return resolve_target(target)
    fakes = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
    gpus = [x.device for x in fakes if isinstance(x, torch.Tensor) and x.is_cuda]
    return target_for_device(gpus[0] if gpus else torch.device("cpu"))


def compile_exported(
    exported: ExportedProgram,
    model: Any,
    target: Target,
    runtime_checks: bool = True,
    step: Callable[[str], None] = lambda _: None,
) -> CompiledModule:
    step("translating")
    translator = ExportedProgramTranslator(runtime_checks=runtime_checks)
    native = build(translator.translate(exported), target, step)
    spec = exported.call_spec.out_spec
    compiled = CompiledModule(
        native,
        capture_module.signature(translator.program, exported, model),
        Outputs(partial(_unflatten, spec), partial(structure.describe, spec)),
        {weight.name: weight.tensor for weight in translator.program.state},
    )
    if native.obstacle() is None:
        compiled.prepare()
    return compiled


def _unflatten(spec: pytree.TreeSpec, outputs: Any) -> Any:
    return pytree.tree_unflatten(list(outputs), spec)
