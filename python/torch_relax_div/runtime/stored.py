"""Tensors as bytes, which need neither torch nor a NumPy dtype."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..limits import TAME

ALIGNMENT = 64  # Kernels assume it, and crash without it.
_SMALLEST_MAPPED = 1 << 16  # Bytes.
_FEWEST_MOVED_BYTES = 16 << 20
_TAME_BITS = {
    "float16": int(np.finfo("float16").max.view("uint16")),
    "bfloat16": int(np.float32(TAME).view("uint32")) >> 16,
    "float32": int(np.float32(TAME).view("uint32")),
    "float64": int(np.float64(TAME).view("uint64")),
}


def is_beyond_numpy(dtype: str) -> bool:
    return dtype.startswith(("bfloat16", "float8"))


def itemsize(dtype: str) -> int:
    return 1 + (dtype == "bfloat16") if is_beyond_numpy(dtype) else np.dtype(dtype).itemsize


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def zeroed(size: int, *, huge: bool = False) -> np.ndarray:
    """Aligned bytes. Many take memory only once they are written to."""
    if size < _SMALLEST_MAPPED:
        room = np.zeros(size + ALIGNMENT, np.uint8)
        return room[-address(room) % ALIGNMENT :][:size]
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if huge:
        with suppress(OSError):  # The kernel was built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: Sequence[int]
    data: Any  # An array of bytes, or None for zeros, such as an empty cache.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)

    @property
    def described(self) -> tuple[int, str, tuple[int, ...]]:
        """As the native runtime takes a tensor."""
        return address(self.data), self.dtype, tuple(self.shape)

    def copied(self, memory: np.ndarray | None = None) -> "Stored":
        """To zeroed memory."""
        memory = zeroed(self.nbytes) if memory is None else memory
        if self.data is not None:
            memory[:] = self.data
        return Stored(self.dtype, self.shape, memory)

    def compact(self) -> "Stored":
        """A copy, in which zeros take no memory."""
        is_zero = self.data is None or not self.data.any()
        return Stored(self.dtype, self.shape, None) if is_zero else self.copied()

    def is_tame(self) -> bool:
        if self.dtype not in _TAME_BITS:
            return True
        width, limit = itemsize(self.dtype), _TAME_BITS[self.dtype]
        positive, negative = (int(self.data.view(f"{x}{width}").max(initial=0)) for x in "iu")
        return positive <= limit and negative <= limit | 1 << 8 * width - 1


def move_to_huge_pages(weights: list[Stored]) -> None:
    """Those that are packed, and so flat. From there they are read half as fast again."""
    flat = [n for n, x in enumerate(weights) if len(x.shape) == 1]
    if (total := sum(aligned(weights[n].nbytes) for n in flat)) < _FEWEST_MOVED_BYTES:
        return
    rest = zeroed(total, huge=True)
    for n in flat:
        size = weights[n].nbytes
        weights[n], rest = weights[n].copied(rest[:size]), rest[aligned(size) :]
