"""Where tensors lie, and which share memory."""

import mmap
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_HUGE_PAGE = 2 << 20
ALIGNMENT = 64  # TVM's kernels assume it, and crash without it.


def placed(like: torch.Tensor, storage: torch.UntypedStorage, offset: int = 0) -> torch.Tensor:
    """A contiguous tensor of that type, which starts so many bytes into the storage."""
    strides = torch.empty(like.shape, device="meta").stride()
    return like.new_empty(0).set_(storage, offset // like.itemsize, like.shape, strides)


def fresh_pages(size: int, *, huge: bool = False) -> torch.UntypedStorage:
    """Zeros, which take memory only once they are written to."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if huge:
        with suppress(OSError):  # The kernel was built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def move_to_huge_pages(weights: list[torch.Tensor]) -> None:
    """Replaces the packed weights, which are flat. From there they are read half as fast again."""
    sizes = {n: -(-x.nbytes // ALIGNMENT) * ALIGNMENT for n, x in enumerate(weights) if x.ndim == 1}
    if sum(sizes.values()) < 8 * _HUGE_PAGE:
        return
    storage, offset = fresh_pages(sum(sizes.values()), huge=True), 0
    for n, size in sizes.items():
        weights[n] = placed(weights[n], storage, offset).copy_(weights[n])
        offset += size


def _addresses(x: torch.Tensor | np.ndarray) -> np.ndarray:
    """An array that lies where `x` does. It must not be read: the memory may be a GPU's."""
    if isinstance(x, np.ndarray):
        return x
    interface = {
        "version": 3,
        "data": (x.data_ptr() or 1, True),  # An empty tensor has no address.
        "typestr": f"|V{x.itemsize}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(a: torch.Tensor | np.ndarray, b: torch.Tensor | np.ndarray) -> bool:
    """Interleaved views, such as two columns of a matrix, do not."""
    return np.shares_memory(_addresses(a), _addresses(b))


def repeats_elements(x: torch.Tensor | np.ndarray) -> bool:
    """Whether two of its elements are one in memory, as in an expanded view or in windows."""
    array = _addresses(x)
    return any(
        np.shares_memory(array[(0,) * axis + (slice(1),)], array[(0,) * axis + (slice(1, None),)])
        for axis in range(array.ndim if array.size else 0)
    )


def unaliased(results: list[Any], arguments: list[Any]) -> list[Any]:
    """`main` may hand back an argument, or one tensor twice. Each result gets memory of its own."""
    taken = {x.data_ptr() for x in arguments if isinstance(x, torch.Tensor)}
    for position, result in enumerate(results):
        if isinstance(result, torch.Tensor):
            if result.data_ptr() in taken:
                results[position] = result.detach().clone()
            taken.add(result.data_ptr())
    return results
