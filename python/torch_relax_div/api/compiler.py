"""From a PyTorch program to something that can be called."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import tvm
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from tvm import relax
from tvm.target import Target, codegen

from ..backends import get_pipeline, resolve_target
from ..backends.cpu.openmp import with_thread_sharing
from ..backends.cuda.memory import with_borrowed_memory
from ..frontend.capture import module as capture_module
from ..frontend.entry_points import export_entry_points, translate_entry_points
from ..ir.function import collect
from ..passes.in_place import write_in_place
from ..passes.weights import detach_weights
from ..runtime import gpu, structure
from ..runtime.entry_point import EntryPoint
from ..runtime.library import Native
from ..runtime.module import CompiledModule
from ..runtime.state import State, compact
from .linking import shared_library
from .progress import progress


def _has_dynamic_sizes(module: tvm.IRModule) -> bool:
    functions = [f for f in module.functions.values() if isinstance(f, relax.Function)]
    blocks = [block for function in functions for block in function.body.blocks]
    types = [binding.var.ty for block in blocks for binding in block.bindings]
    return bool(collect([types, [x.ty for f in functions for x in f.params]], tvm.ir.Var))


def _kernels(target: Target) -> gpu.Kernels:
    """TVM compiles them at once if it has found a driver."""
    has_driver = tvm.get_global_func("ffi.Module.create.cuda", allow_missing=True) is not None
    return gpu.Kernels(str(target.attrs["arch"]), has_driver)


def build(
    module: tvm.IRModule,
    target: Target,
    device: torch.device,
    step: Callable[[str], None] = lambda _: None,
) -> Native:
    has_dynamic_sizes = _has_dynamic_sizes(module)
    step("generating kernels")
    module, weights = detach_weights(get_pipeline(target)(module))
    host = target if target.kind.name == "llvm" else target.host
    module = with_thread_sharing(module) if host is target else with_borrowed_memory(module)
    step("compiling kernels")
    # The runtime and `main` check every argument, so each kernel need not check again.
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        executable = relax.build(module, target, relax_pipeline=None)
    triple = str(host.attrs.get("mtriple") or codegen.llvm_get_system_triple())
    return Native(
        load=lambda: executable.mod,
        weights=[torch.from_dlpack(weight) for weight in weights.tensors],
        export=partial(shared_library, executable),
        device=device,
        architecture=triple.partition("-")[0].replace("arm64", "aarch64"),
        features=sorted(map(str, codegen.llvm_get_cpu_features(host))),
        has_dynamic_sizes=has_dynamic_sizes,
        wild_flag=weights.wild,
        kernels=None if host is target else _kernels(target),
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
            For several entry points: a dict of programs, or a module with a dict from the names of
            its methods to their `args`. Then `kwargs` and `dynamic_shapes` go by name too.
        dynamic_shapes: As in `torch.export.export`.
        target: A TVM target, or anything that `tvm.target.Target` takes.
        runtime_checks: As in `from_exported_program`.
    """
    with progress() as step:
        step("exporting")
        exports = export_entry_points(model, args, kwargs, dynamic_shapes)
        return compile_exports(exports, target, runtime_checks, step)


def choose_target(target: Any, *programs: ExportedProgram) -> tuple[Target, torch.device]:
    """Also the device that the program will run on."""
    fakes = [
        node.meta.get("val") for x in programs for node in x.graph.find_nodes(op="placeholder")
    ]
    device = next((x.device for x in fakes if isinstance(x, torch.Tensor) and x.is_cuda), None)
    target = resolve_target("cuda" if target is None and device else target, device)
    return target, torch.device("cpu") if target.kind.name == "llvm" else device or gpu.current()


def compile_exports(
    exports: Mapping[str, tuple[Any, capture_module.Export]],
    target: Any,
    runtime_checks: bool = True,
    step: Callable[[str], None] = lambda _: None,
) -> CompiledModule:
    """For each entry point: what was exported, and the result of that."""
    target, device = choose_target(target, *(x.exported for _, x in exports.values()))
    step("translating")
    module, programs = translate_entry_points(exports, runtime_checks)
    native = build(write_in_place(module) if device.type == "cpu" else module, target, device, step)
    entries = {}
    for (name, (model, export)), (function, program) in zip(exports.items(), programs.items()):
        spec = export.exported.call_spec.out_spec
        entries[name] = EntryPoint(
            function,
            capture_module.signature(program, export, model),
            partial(_unflatten, spec),
            partial(structure.describe, spec),
            [weight.name for weight in program.state],
            [weight.name for weight in program.state if weight.node in program.mutations],
        )
    initial = {x.name: compact(x.tensor) for program in programs.values() for x in program.state}
    compiled = CompiledModule(native, entries, State(initial, initial, device))
    if native.obstacle() is None:
        compiled.prepare()
    return compiled


def _unflatten(spec: pytree.TreeSpec, outputs: Any) -> Any:
    return pytree.tree_unflatten(list(outputs), spec)
