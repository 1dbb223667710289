"""Native code, loaded and ready to call from any thread."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import tvm
import tvm_ffi
from torch.utils.weak import WeakTensorKeyDictionary
from tvm.runtime.vm import VirtualMachine

from ..errors import failed_check
from . import gpu
from .memory import ALIGNMENT, move_to_huge_pages
from .processor import architecture, missing_features

SHARE_THREADS = "torch_relax_div_share_threads"
_opened = itertools.count()


def open_library(contents: bytes) -> Any:
    """From memory, so no folder need allow it. It is unmapped when its last machine is gone."""
    with open(os.memfd_create("torch_relax_div"), "wb") as file:
        file.write(contents)
        file.flush()
        # The loader knows a library by its path, and a descriptor's number is used again.
        unique = f"{next(_opened):b}".replace("0", "/").replace("1", "./")
        load = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")
        return load(f"/proc/self/fd/{unique}{file.fileno()}", "so")


def _share_threads(module: Any) -> None:
    """Runs the library's parallel loops on torch's OpenMP threads.

    Two pools that each spin while they wait would take the cores from each other.
    """
    openmp = ctypes.CDLL(torch._C.__file__)
    functions = (openmp.GOMP_parallel, openmp.omp_get_thread_num, openmp.omp_get_num_threads)
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    module.get_function(SHARE_THREADS, query_imports=True)(*addresses)


def _empty_pool() -> None:
    """Frees the blocks that no tensor uses."""
    tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()


def _passable(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.requires_grad:
        value = value.detach()
    if value.is_contiguous() and value.data_ptr() % ALIGNMENT == 0 and not value.is_neg():
        return value
    return torch.empty(value.shape, dtype=value.dtype, device=value.device).copy_(value)


@dataclass(frozen=True)
class Native:
    """Where a program's machine code comes from."""

    load: Callable[[], Any]  # Gives TVM's runtime module.
    export: Callable[[], bytes]  # Gives it as a shared library.
    weights: list[torch.Tensor]  # The last argument of `main`.
    device: torch.device
    architecture: str
    features: list[str]  # The instruction sets that it may use, by LLVM's names.
    is_pooled: bool  # Whether it asks for so few sizes of block that all may be kept.
    kernels: gpu.Kernels | None = None
    wild_flag: int | None = None  # The weight in whose place a `State`'s flag may be passed.

    def obstacle(self) -> str | None:
        """Why the code cannot run on this machine, if it cannot."""
        if self.architecture != architecture():
            return f"the program was built for {self.architecture}, not {architecture()}"
        if missing := missing_features(self.features):
            return (
                "the program was built for instructions that this processor lacks "
                f"({', '.join(missing)}); compile it here, or for a target that it supports"
            )
        return gpu.obstacle(self.kernels, self.device) if self.device.type == "cuda" else None


class Library:
    def __init__(self, native: Native):
        if (obstacle := native.obstacle()) is not None:
            raise RuntimeError(obstacle)
        self._native, self.device = native, native.device
        self._is_gpu = self.device.type == "cuda"
        self._allocator = "pooled" if native.is_pooled else "naive"
        if native.is_pooled:  # The pool is the process's, and would keep our blocks.
            weakref.finalize(self, _empty_pool).atexit = False
        if self.takes_flag:  # It generates step by step, and streams its packed weights each time.
            move_to_huge_pages(native.weights)
        with torch.cuda.device(self.device) if self._is_gpu else nullcontext():
            self._module = native.load()
            self.weights = tvm.runtime.convert(
                [tvm.runtime.from_dlpack(x.to(self.device)) for x in native.weights]
            )
            if self._is_gpu:
                weakref.finalize(self, gpu.release, vars(self)).atexit = False
            else:
                _share_threads(self._module)
            self._idle = [self._new_functions()]  # A virtual machine serves one call at a time.
        self._flagged = WeakTensorKeyDictionary()

    def new_machine(self) -> VirtualMachine:
        device = tvm.device(self.device.type, self.device.index or 0)
        return VirtualMachine(self._module, device, self._allocator)

    def _new_functions(self) -> Callable[[str], Any]:
        return cache(self.new_machine().__getitem__)

    @property
    def takes_flag(self) -> bool:
        return self._native.wild_flag is not None

    def __call__(
        self, arguments: list[Any], function: str = "main", flag: torch.Tensor | None = None
    ) -> list[Any]:
        work = partial(self._run, function, arguments, self._weights_with(flag))
        if not self._is_gpu:
            return work()
        return (gpu.run if self._native.kernels else gpu.run_alone)(self.device, work)

    def _weights_with(self, flag: torch.Tensor | None) -> Any:
        if flag is not None and flag not in self._flagged:
            weights = list(self.weights)
            weights[self._native.wild_flag or 0] = tvm.runtime.from_dlpack(flag.detach())
            self._flagged[flag] = tvm.runtime.convert(weights)
        return self.weights if flag is None else self._flagged[flag]

    def _run(self, function: str, arguments: list[Any], weights: Any) -> list[Any]:
        torch.get_num_threads()  # Torch applies its thread count to a new thread when first asked.
        try:
            functions = self._idle.pop()
        except IndexError:
            functions = self._new_functions()
        try:
            results = functions(function)(*map(_passable, arguments), weights)
            if self._native.kernels:
                functions(gpu.LET_GO)()
        except RuntimeError as error:
            raise failed_check(error) or error from None
        finally:
            self._idle.append(functions)
        return [torch.from_dlpack(x) if isinstance(x, tvm.runtime.Tensor) else x for x in results]
