"""Runs a program on torch's GPU, on its current stream, in memory from its allocator."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
import tvm
import tvm_ffi

ALLOCATE, SCRATCH = "torch_relax_div.allocate", "torch_relax_div.scratch"
LET_GO = "torch_relax_div_let_go"  # A virtual machine holds its last result, until this is called.
NO_GPU = "torch finds no GPU: install an NVIDIA driver and a CUDA build of torch"


class _Call(threading.local):
    """What this thread's call has been lent."""

    def __init__(self) -> None:
        self.storages: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.scratch: dict[int, torch.Tensor] = {}


_call = _Call()
_pool_lock = threading.Lock()
tvm_ffi.register_error("OutOfMemoryError", torch.OutOfMemoryError)


@dataclass(frozen=True)
class Kernels:
    architecture: str  # Such as "sm_86".
    are_compiled: bool  # If not, they are source, which loading compiles for the GPU at hand.

    def run_on(self, device: torch.device) -> bool:
        major, minor = divmod(int(self.architecture.strip("sm_af")), 10)
        has_major, has_minor = torch.cuda.get_device_capability(device)
        is_later = has_minor > minor and not self.architecture.endswith("a")
        return not self.are_compiled or (has_major == major and (has_minor == minor or is_later))


def current() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)


def architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def target(device: torch.device) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": architecture(device)}, host="llvm")


def obstacle(kernels: Any, name: str) -> str | None:
    device = torch.device(name)
    if not torch.cuda.is_available():
        return NO_GPU
    if not tvm.cuda(device.index).exist:
        return (
            "TVM cannot reach the GPU: install the CUDA 13 toolkit and `cuda-bindings`, "
            "and put libcudart.so.13 on the library path"
        )
    if kernels and not kernels.run_on(device):
        return (
            f"the program was built for {kernels.architecture}, "
            f"and {device} is {architecture(device)}"
        )
    return None


def _block(size: int) -> torch.Tensor:
    return torch.empty(max(size, 1), dtype=torch.uint8, device=current())


@tvm_ffi.register_global_func(ALLOCATE)
def _allocate(shape: Any, dtype: Any) -> torch.Tensor:
    block = _block(math.prod(shape) * dtype.itemsize)
    _call.storages[block.data_ptr()] = block.untyped_storage()
    return block


@tvm_ffi.register_global_func(SCRATCH)
def _scratch(slot: int, size: int) -> int:
    """Whatever used the slot before has been launched, so its block may be freed."""
    _call.scratch.pop(slot, None)
    return _call.scratch.setdefault(slot, _block(size)).data_ptr()


def _strides(x: torch.Tensor) -> tuple[int, ...]:
    return torch.empty(x.shape, device="meta").stride()


def _in_own_storage(x: Any) -> Any:
    """`record_stream` ignores a tensor that came through DLPack."""
    storage = _call.storages.get(x.data_ptr()) if isinstance(x, torch.Tensor) else None
    return x if storage is None else x.new_empty(0).set_(storage, 0, x.shape, _strides(x))


def run(device: torch.device, main: Callable[[], list[Any]]) -> list[Any]:
    stream = torch.cuda.current_stream(device).cuda_stream
    with torch.cuda.device(device), tvm_ffi.use_raw_stream(tvm.cuda(device.index), stream):
        try:
            return list(map(_in_own_storage, main()))
        finally:
            _call.storages.clear()
            _call.scratch.clear()


def run_alone(device: torch.device, main: Callable[[], list[Any]]) -> list[Any]:
    """For a file of format 1. Its code is safe only on the default stream."""
    with _pool_lock:
        torch.cuda.synchronize(device)
        with torch.cuda.stream(torch.cuda.default_stream(device)):
            results = run(device, main)
        torch.cuda.synchronize(device)
    return results


def release(objects: dict[str, Any]) -> None:
    """TVM selects a module's GPU to unload it, and leaves that one selected."""
    with torch.cuda.device(current()):
        objects.clear()
