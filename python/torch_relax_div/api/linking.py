"""Makes a shared library of a module, in memory.

LLVM ends the process if it cannot write an object file, so it is given none on a disk.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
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
from ..passes.alignment import without_alignment
from ..runtime.processor import architecture

_OBJECTS = ("lib0.o", "devc.o")  # What `export_library` writes: the kernels, and the rest.
_FEWEST_KERNELS = 12  # That repay running the linker.
_SMALLEST_PART = 4  # Kernels that repay an object file of their own.
_SLOWER = 3  # About how many kernels are written while one is compiled.


def triple_of(target: Target) -> str:
    triple = str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())
    return triple.replace("arm64", "aarch64")


def _cross_compiler(target: Target) -> str | None:
    processor = triple_of(target).partition("-")[0]
    return None if processor == architecture() else f"{processor}-linux-gnu-gcc"


def linker_for(target: Target) -> str | None:
    name = _cross_compiler(target)
    return shutil.which(name) if name else cc.get_cc()


def _in_memory(stack: ExitStack) -> str:
    stack.callback(os.close, descriptor := os.memfd_create("torch_relax_div"))
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def shared_library(
    executable: Any, target: Target, objects: Callable[[], list[str]] = list
) -> bytes:
    """`objects` is called last. It gives the files of other kernels that the executable calls."""
    if (linker := linker_for(target)) is None:
        tool = _cross_compiler(target) or "a C or C++ compiler"
        raise RuntimeError(f"saving for {triple_of(target)} needs {tool} on the path, to link")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in _OBJECTS:
            (folder / name).symlink_to(_in_memory(stack))
        executable.export_library(
            library := _in_memory(stack),
            fcompile=lambda path, own, **rest: cc.create_shared(path, own + objects(), **rest),
            workspace_dir=folder,
            cc=linker,
            # Options come before the objects. A C++ compiler would add its own library too.
            options=["-Wl,--no-as-needed,-lm,-lc,--as-needed,--strip-debug"],
        )
        return Path(library).read_bytes()


def for_our_runtime(module: tvm.IRModule) -> tvm.IRModule:
    return with_thread_hooks(without_alignment(module))


def _write_object(target: Target, kernels: dict[str, tirx.PrimFunc], path: str) -> None:
    module = tvm.IRModule({x: f.with_attr("global_symbol", x) for x, f in kernels.items()})
    with unchecked():
        tirx.build(without_alignment(module), target).write_to_file(path, "o")


def _kernels(module: tvm.IRModule) -> dict[Any, tirx.PrimFunc]:
    return {name: f for name, f in module.functions_items() if isinstance(f, tirx.PrimFunc)}


def has_many_kernels(module: tvm.IRModule) -> bool:
    return len(_kernels(module)) >= _FEWEST_KERNELS


class Parts(ExitStack):
    """Compiles a CPU's kernels on other threads, while the pipeline is still writing more."""

    def __init__(self, target: Target, is_wanted: bool):
        """Unless a library `is_wanted` anyway, it waits for enough kernels to repay linking."""
        super().__init__()
        self._fewest = 0 if is_wanted else _FEWEST_KERNELS
        self._target, self._helpers = target, max(torch.get_num_threads() - 1, 1)
        self._threads = ThreadPoolExecutor(self._helpers)
        self._names: set[str] = set()
        self._waiting: dict[str, tirx.PrimFunc] = {}
        self._jobs: dict[str, tuple[Future[None], Callable[[], None]]] = {}  # By object file.

    def __exit__(self, *details: Any) -> Any:
        self._threads.shutdown(cancel_futures=True)  # Before their files are closed.
        return super().__exit__(*details)

    def add(self, name: str, kernel: tirx.PrimFunc) -> None:
        if name not in self._names:
            self._names.add(name)
            self._waiting[name] = kernel
        started = len(self._names) - len(self._waiting)
        if len(self._names) >= max(self._fewest, started * _SLOWER / self._helpers):
            self._start()

    def _start(self) -> bool:
        """Each part costs time and an open file. The last are small, to share the work evenly."""
        fewest = _SMALLEST_PART + len(self._jobs) // 8
        if len(self._waiting) < fewest:
            return False
        names = list(self._waiting)[: max(fewest, len(self._waiting) // (self._helpers + 2))]
        part = {name: self._waiting.pop(name) for name in names}
        job = partial(_write_object, self._target, part, path := _in_memory(self))
        self._jobs[path] = self._threads.submit(job), job
        return True

    def library(self, module: tvm.IRModule) -> bytes:
        """Of the lowered module."""
        kernels, rest = _kernels(module), module.clone()
        symbols = {name: str(f.attrs["global_symbol"]) for name, f in kernels.items()}
        for name, symbol in symbols.items():
            self.add(symbol, kernels[name])
        while self._start():
            pass
        for name in (x for x in symbols if symbols[x] not in self._waiting):
            rest.update_func(name, relax.ExternFunc(symbols[name]))
        with unchecked():
            executable = relax.build(for_our_runtime(rest), self._target, relax_pipeline=None)
        return shared_library(executable, self._target, self._finished)

    def _finished(self) -> list[str]:
        """This thread takes the parts that no other has begun."""
        for future, job in self._jobs.values():
            if future.cancel():
                job()
        for future, _ in self._jobs.values():
            if not future.cancelled():
                future.result()
        return list(self._jobs)
