"""From a PyTorch program to something that can be called."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import tvm
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from tvm import relax
from tvm.target import Target, codegen

from ..backends import cpu, get_pipeline, resolve_target
from ..backends.cuda.memory import with_borrowed_memory
from ..backends.phases import as_pass, unchecked
from ..frontend.capture import module as capture_module
from ..frontend.entry_points import export_entry_points, translate_entry_points
from ..frontend.pairs import is_complex
from ..passes.in_place import write_in_place
from ..passes.weights import detach_weights
from ..runtime import gpu, structure
from ..runtime.build import Build
from ..runtime.entry_point import EntryPoint
from ..runtime.file import Contents
from ..runtime.module import CompiledModule
from ..runtime.processor import architecture, instruction_sets
from ..runtime.stored import move_to_huge_pages
from ..runtime.tvm_machine import tvm_series
from ..runtime.with_torch import to_stored
from .cache import Entry
from .linking import Parts, for_our_runtime, has_many_kernels, linker_for, shared_library, triple_of
from .progress import progress


def _kernels(target: Target) -> dict[str, Any]:
    """TVM compiles them at once if it has found a driver."""
    has_driver = tvm.get_global_func("ffi.Module.create.cuda", allow_missing=True) is not None
    return asdict(gpu.Kernels(str(target.attrs["arch"]), has_driver))


def _host(target: Target) -> Target:
    return target if target.kind.name == "llvm" else target.host


def _processor(target: Target) -> str:
    return triple_of(target).partition("-")[0]


def _built(
    module: tvm.IRModule,
    target: Target,
    device: torch.device,
    step: Callable[[str], None],
    can_link: bool,
    is_kept: bool,
) -> Build:
    host, library = _host(target), None
    step("generating kernels")
    with Parts(target, is_kept) as parts:
        pipeline = (
            as_pass(cpu.phases(target, False, parts.add), target, None)
            if can_link
            else get_pipeline(target)
        )
        module, weights = detach_weights(pipeline(module))
        step("compiling kernels")
        if is_kept or (can_link and has_many_kernels(module)):
            with suppress(OSError, RuntimeError):
                library = parts.library(module)
    if library is None:
        module = for_our_runtime(module) if host is target else with_borrowed_memory(module)
        with unchecked():
            executable = relax.build(module, target, relax_pipeline=None)
    stored = [to_stored(torch.from_dlpack(weight)) for weight in weights.tensors]
    return Build(
        library=(lambda: library) if library else partial(shared_library, executable, host),
        weights=lambda: stored,
        device=str(device),
        architecture=_processor(host),
        features=sorted(map(str, codegen.llvm_get_cpu_features(host))),
        tvm=tvm_series(),
        gpu=None if host is target else _kernels(target),
        wild_flag=weights.wild,
        module=None if library else executable.mod,
    )


def build(
    module: tvm.IRModule,
    target: Target,
    device: torch.device,
    step: Callable[[str], None] = lambda _: None,
) -> Build:
    # Without a linker, LLVM compiles into this process, on one thread, and nothing can be kept.
    can_link = _host(target) is target and linker_for(target) is not None
    entry = Entry.of(module, target) if can_link and _processor(target) == architecture() else None
    kept = entry.read() if entry else None
    made = kept or _built(module, target, device, step, can_link, entry is not None)
    if made.wild_flag is not None:  # It generates step by step, and streams its weights each time.
        move_to_huge_pages(made.weights())
    if entry and not kept and made.module is None:
        entry.write(made)
    return made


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
        target: A TVM target, or anything that `tvm.target.Target` takes. A list of CPU targets
            gives a module with code for each, which runs the best that the processor can.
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
    exported = [x.exported for _, x in exports.values()]
    targets = [
        choose_target(x, *exported) for x in (target if isinstance(target, list) else [target])
    ]
    if len(targets) != 1 and {device.type for _, device in targets} != {"cpu"}:
        raise ValueError("a list of targets must hold one GPU, or one CPU or more")
    step("translating")
    module, programs = translate_entry_points(exports, runtime_checks)
    module = write_in_place(module) if targets[0][1].type == "cpu" else module
    builds = [build(module, *chosen, step) for chosen in targets]
    builds.sort(key=lambda x: -instruction_sets(x.features))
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
            [n for n, x in enumerate(program.results) if is_complex(x)],
        )
    state = [x for program in programs.values() for x in program.state]
    initial = {x.name: to_stored(x.tensor).compact() for x in state}
    return CompiledModule(Contents(builds, entries, initial, initial))


def _unflatten(spec: pytree.TreeSpec, outputs: Any) -> Any:
    return pytree.tree_unflatten(list(outputs), spec)
