"""The buffers that a program writes to."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import torch

from ..dtypes import TAME
from .library import Library
from .memory import fresh_pages, placed

_SMALLEST_MAPPED = 1 << 16  # Bytes.


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU. One of zeros, such as an empty cache, takes no memory."""
    tensor = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    is_zero = tensor.numel() > 1 and not tensor.view(-1).view(torch.uint8).any()
    return zeros(tensor.shape, tensor.dtype) if is_zero else tensor


def is_zeros(tensor: torch.Tensor) -> bool:
    """Of a compact one."""
    return not any(tensor.stride()) and tensor.numel() > 1


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def _own(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type != "cpu" or not is_zeros(tensor) or tensor.nbytes < _SMALLEST_MAPPED:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
    return placed(tensor, fresh_pages(tensor.nbytes))


def _is_tame(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or all(abs(x.item()) <= TAME for x in tensor.aminmax())


def _holders(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


class State(Mapping[str, torch.Tensor]):
    """It knows whether its floats are all tame, which lets attention skip what a mask hides.

    Kernels set `wild` when they write a value that is not. A caller may write anything, through
    any view, so a tensor that was handed out is in doubt until no view of it is left.
    """

    def __init__(
        self,
        initial: Mapping[str, torch.Tensor],
        current: Mapping[str, torch.Tensor],
        device: torch.device,
    ):
        self.initial, self._start, self._device = initial, current, device
        self.lock = threading.RLock()
        with torch.inference_mode(False):
            self.wild = torch.zeros(1, dtype=torch.uint8, device="cpu")
        self._doubted = {name for name, x in current.items() if not is_zeros(x)}
        self._lent: set[str] = set()

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        start, self._start = self._start, {}
        with torch.inference_mode(False):
            return {name: _own(x, self._device) for name, x in start.items()}

    def current(self) -> dict[str, torch.Tensor]:
        """A compact copy."""
        with self.lock:
            return {name: compact(x) for name, x in (self._start or self.tensors).items()}

    def __getitem__(self, name: str) -> torch.Tensor:
        with self.lock:
            view = self.tensors[name].detach()
            self._doubted.add(name)
            self._lent.add(name)
            return view

    def __contains__(self, name: object) -> bool:
        return name in self.initial

    def __iter__(self) -> Iterator[str]:
        return iter(self.initial)

    def __len__(self) -> int:
        return len(self.initial)

    def reset(self) -> None:
        with self.lock:
            for name, tensor in self.tensors.items():
                tensor.copy_(self.initial[name])
            self.doubt(self)
            self.wild.zero_()

    def doubt(self, names: Iterable[str]) -> None:
        """They were written to, and not by a kernel that reports."""
        self._doubted.update(names)

    def is_lent(self, name: str) -> bool:
        """Whether a caller holds a view of it. It counts itself, and its storage's object."""
        if name in self._lent and _holders(self.tensors[name]) <= 2:
            self._lent.remove(name)
        return name in self._lent

    def trusted_flag(self, library: Library) -> torch.Tensor | None:
        """The flag, unless the library has no use for it or it may be out of date."""
        if not library.takes_flag:
            return None
        for name in [x for x in self._doubted if self.tensors[x].is_floating_point()]:
            if self.is_lent(name):
                self.doubt(self)  # This call's kernels will not report to the flag.
                return None
            self.wild |= not _is_tame(self.tensors[name])
        self._doubted.clear()
        return self.wild
