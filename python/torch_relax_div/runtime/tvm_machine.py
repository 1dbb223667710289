"""What needs TVM at run time: kernels that LLVM compiled into this process, and its own machine."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from . import gpu, native, with_torch
from .build import Build
from .seeds import draw_seed

SET_HOOKS = "torch_relax_div_set_hooks"
SEED = "torch_relax_div.seed"  # Our own runtime has a function of this name too.
_opened = itertools.count()

tvm_ffi.register_global_func(SEED, lambda: tvm.runtime.ShapeTuple([draw_seed()]))


def tvm_series() -> str:
    return ".".join(tvm.__version__.split(".")[:2])


def code_of(module: Any) -> bytes:
    with open(os.memfd_create("torch_relax_div"), "rb") as file:
        module.write_to_file(f"/proc/self/fd/{file.fileno()}")
        return file.read()


def _use_our_threads(module: Any) -> None:
    if module.implements_function(SET_HOOKS, query_imports=True):  # Format 1 has none.
        module.get_function(SET_HOOKS, query_imports=True)(native.LAUNCH, native.HINT)


@cache
def _call_address() -> int | None:
    call = ctypes.CDLL(tvm_ffi.core.__file__).TVMFFIFunctionCall
    return ctypes.cast(call, ctypes.c_void_p).value


def linker_of(module: Any, kept: list[Any]) -> Callable[[str], Any]:
    """Gives our runtime the module's kernels, whose handles last as long as `kept`."""
    _use_our_threads(module)

    def link(name: str) -> Any:
        if not module.imports[0].implements_function(name):
            return None
        kept.append(module.imports[0][name])
        return _call_address(), kept[-1].__chandle__()

    return link


def _open_library(contents: bytes) -> Any:
    """From memory, so no folder need allow it. It is unmapped when its last machine is gone."""
    with open(os.memfd_create("torch_relax_div"), "wb") as file:
        file.write(contents)
        file.flush()
        # The loader knows a library by its path, and a descriptor's number is used again.
        unique = f"{next(_opened):b}".replace("0", "/").replace("1", "./")
        load = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")
        return load(f"/proc/self/fd/{unique}{file.fileno()}", "so")


class TvmMachine:
    def __init__(self, build: Build):
        if build.tvm != tvm_series():
            raise ValueError(
                f"the program runs on TVM {build.tvm}, and TVM {tvm_series()} is installed"
            )
        self._device, self._has_own_memory = torch.device(build.device), bool(build.gpu)
        is_gpu = self._device.type == "cuda"
        may_hold_source = is_gpu and not (build.gpu and build.gpu["are_compiled"])
        with torch.cuda.device(self._device) if is_gpu else nullcontext():
            with gpu.target(self._device) if may_hold_source else nullcontext():
                self._module = build.module or _open_library(build.library())
            weights = (with_torch.from_stored(x, self._device) for x in build.weights())
            self.weights = tvm.runtime.convert(list(map(tvm.runtime.from_dlpack, weights)))
            if is_gpu:
                weakref.finalize(self, gpu.release, vars(self)).atexit = False
            else:
                _use_our_threads(self._module)
            self._idle = [self._new_functions()]  # A virtual machine serves one call at a time.

    def new_machine(self, allocator: str = "naive") -> VirtualMachine:
        device = tvm.device(self._device.type, self._device.index or 0)
        return VirtualMachine(self._module, device, allocator)

    def _new_functions(self) -> Callable[[str], Any]:
        return cache(self.new_machine().__getitem__)

    def __call__(self, function: str, arguments: list[Any]) -> list[Any]:
        work = partial(self._run, function, arguments)
        if self._device.type == "cpu":
            return work()
        return (gpu.run if self._has_own_memory else gpu.run_alone)(self._device, work)

    def _run(self, function: str, arguments: list[Any]) -> list[Any]:
        try:
            functions = self._idle.pop()
        except IndexError:
            functions = self._new_functions()
        try:
            plain = (x.detach() if isinstance(x, torch.Tensor) else x for x in arguments)
            results = functions(function)(*plain, self.weights)
            if self._has_own_memory:
                functions(gpu.LET_GO)()
        finally:
            self._idle.append(functions)
        return [torch.from_dlpack(x) if isinstance(x, tvm.runtime.Tensor) else x for x in results]
