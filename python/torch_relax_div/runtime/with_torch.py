"""What a compiled module needs of its caller's tensors, for torch. `with_numpy` has the same."""

import ctypes
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import native, with_numpy
from .stored import ALIGNMENT, Stored, is_beyond_numpy

Tensor, device, address = torch.Tensor, torch.device, torch.Tensor.data_ptr


def _share_threads() -> None:
    """Two pools that each spin while they wait would take the cores from each other."""
    names = "GOMP_parallel_start", "GOMP_parallel_end", "omp_get_max_threads"
    functions = map(ctypes.CDLL(torch._C.__file__).__getitem__, names)
    native.use_openmp(*(ctypes.cast(x, ctypes.c_void_p).value or 0 for x in functions))


_share_threads()


prepare_thread = torch.get_num_threads  # Torch gives a new thread its count when first asked.


def leaves_by_path(name: str, value: Any) -> dict[str, Any]:
    return {name + pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(value)}


def as_given(path: str, value: Any) -> Any:
    """A tensor or an array in the caller's own memory."""
    if not isinstance(value, torch.Tensor):
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        return torch.from_dlpack(value) if is_foreign else with_numpy.as_given(path, value)
    if type(value) is not torch.Tensor and is_traceable_wrapper_subclass(value):
        raise TypeError(f"{path}: expected a plain tensor, got a {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{path}: expected a dense tensor, got a sparse or nested one")
    return value


def as_tensor(x: Any) -> torch.Tensor:
    if not isinstance(x, np.ndarray):
        return x
    x = with_numpy.as_tensor(x if x.flags.writeable else x.copy())
    if is_beyond_numpy(x.dtype.name):
        return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
    return torch.from_numpy(x)


_dtype_name = cache(lambda dtype: str(dtype).removeprefix("torch."))


def dtype_name(x: torch.Tensor) -> str:
    return _dtype_name(x.dtype)


device_of = attrgetter("device")


def layout_of(x: torch.Tensor) -> tuple[tuple[int, ...], int, int]:
    """In elements: its strides, its offset in its memory, and the size of that."""
    return x.stride(), int(x.storage_offset()), x.untyped_storage().nbytes() // x.itemsize


def restrided(x: torch.Tensor, strides: Sequence[int], offset: int) -> torch.Tensor:
    return x.as_strided(x.shape, strides, offset)


def copied(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


def is_passable(x: torch.Tensor, alignment: int = ALIGNMENT) -> bool:
    return x.is_contiguous() and x.data_ptr() % alignment == 0 and not (x.is_neg() or x.is_conj())


def as_reals(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def as_complex(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(x.view(-1, 2)).view(x.shape[:-1])


def from_bytes(data: Any, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    flat = torch.frombuffer(data, dtype=getattr(torch, dtype))
    return flat if flat.shape == shape else flat.resize_(shape)


def from_stored(x: Stored, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return from_bytes(x.data, x.dtype, x.shape).to(device)


def to_stored(x: torch.Tensor) -> Stored:
    """It may share the tensor's memory."""
    flat = (
        x.detach()
        .cpu()
        .resolve_conj()
        .resolve_neg()
        .contiguous()
        .view(-1)
        .as_strided([x.numel()], [1])
    )
    return Stored(dtype_name(x), tuple(x.shape), flat.view(torch.uint8).numpy())


def from_numpy(x: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(x).to(device)


def to_floats(x: torch.Tensor) -> np.ndarray:
    return x.float().cpu().numpy()


def write(target: Any, value: torch.Tensor) -> None:
    if isinstance(target, np.ndarray):
        stored = to_stored(value)
        np.copyto(target, with_numpy.from_stored(stored, "cpu"))
    else:
        target.detach().copy_(value)


def mark_written(given: list[Any]) -> None:
    torch.autograd.graph.increment_version(filter(torch.is_tensor, given))
