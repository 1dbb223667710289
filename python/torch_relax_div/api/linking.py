"""Makes a shared library of a module, in memory.

LLVM ends the process if it cannot write an object file, so it is given none on a disk.
"""

import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm
from tvm import relax, tirx
from tvm.support import cc
from tvm.target import Target, codegen

from ..backends.cpu.threads import with_thread_hooks
from ..backends.phases import unchecked
from ..runtime.processor import architecture

_OBJECTS = ("lib0.o", "devc.o")  # What `export_library` writes: the kernels, and the rest.
_FEWEST_KERNELS = 6  # That repay an object file of their own.


def triple_of(target: Target) -> str:
    triple = str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())
    return triple.replace("arm64", "aarch64")


def _cross_compiler(target: Target) -> str | None:
    processor = triple_of(target).partition("-")[0]
    return None if processor == architecture() else f"{processor}-linux-gnu-gcc"


def linker_for(target: Target) -> str | None:
    name = _cross_compiler(target)
    return shutil.which(name) if name else cc.get_cc()


def _in_memory(stack: ExitStack, link: Path) -> str:
    stack.callback(os.close, descriptor := os.memfd_create("torch_relax_div"))
    link.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
    return str(link)


def _write_object(target: Target, kernels: tvm.IRModule, path: str) -> None:
    with unchecked():
        tirx.build(kernels, target).write_to_file(path)


def shared_library(executable: Any, target: Target, parts: Sequence[tvm.IRModule] = ()) -> bytes:
    """`parts` hold kernels that the executable calls. Each is compiled on a thread of its own."""
    if (linker := linker_for(target)) is None:
        tool = _cross_compiler(target) or "a C or C++ compiler"
        raise RuntimeError(f"saving for {triple_of(target)} needs {tool} on the path, to link")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        names = *_OBJECTS, "library", *(f"part{n}.o" for n in range(len(parts)))
        _, _, link, *objects = (_in_memory(stack, folder / name) for name in names)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(partial(_write_object, target), parts, objects))
        executable.export_library(
            library := os.readlink(link),
            addons=objects,
            workspace_dir=folder,
            cc=linker,
            options=["-Wl,--no-as-needed", "-lm"],
        )
        return Path(library).read_bytes()


def _kernels(module: tvm.IRModule) -> list[Any]:
    return [name for name, f in module.functions_items() if isinstance(f, tirx.PrimFunc)]


def count_parts(module: tvm.IRModule) -> int:
    """Several for each thread, since they take unequal times."""
    return min(len(_kernels(module)) // _FEWEST_KERNELS, 4 * torch.get_num_threads())


def library_in_parts(module: tvm.IRModule, target: Target) -> bytes:
    """Of a lowered module for a CPU."""
    names, count, rest = _kernels(module), count_parts(module), module.clone()
    parts = [tvm.IRModule({x: module[x] for x in names[n::count]}) for n in range(count)]
    for name in names if parts else ():
        rest.update_func(name, relax.ExternFunc(module[name].attrs["global_symbol"]))
    with unchecked():
        executable = relax.build(with_thread_hooks(rest), target, relax_pipeline=None)
    return shared_library(executable, target, parts)
