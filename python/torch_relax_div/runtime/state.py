"""The buffers that a program writes to."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from .stored import Stored


class State(Mapping[str, Any]):
    """It knows whether its floats are all tame, which lets attention skip what a mask hides.

    Kernels set `wild` when they write a value that is not. A caller may write anything, through
    any view, so a tensor that was handed out is in doubt until no view of it is left.
    """

    def __init__(
        self,
        initial: Mapping[str, Stored],
        current: Mapping[str, Stored],
        framework: Any,
        device: Any,
    ):
        self.initial, self._start = initial, current
        self._framework, self._device, self._is_on_host = framework, device, str(device) == "cpu"
        self.lock = threading.RLock()
        self.wild = Stored("uint8", [1], None).copied()
        self._doubted = {name for name, x in current.items() if x.data is not None}
        self._memory: dict[str, Stored] = {}  # Of the tensors, if they are on the CPU.
        self._loans: dict[str, list[weakref.ref]] = defaultdict(list)

    @cached_property
    def tensors(self) -> dict[str, Any]:
        own, self._start = {name: x.copied() for name, x in self._start.items()}, {}
        self._memory = own if self._is_on_host else {}
        return {name: self._framework.from_stored(x, self._device) for name, x in own.items()}

    def current(self) -> dict[str, Stored]:
        """A compact copy."""
        with self.lock:
            values = self._start or self._memory
            values = values or {k: self._framework.to_stored(x) for k, x in self.tensors.items()}
            return {name: x.compact() for name, x in values.items()}

    def __getitem__(self, name: str) -> Any:
        with self.lock:
            tensor = self.tensors[name]
            if not self._is_on_host:
                self._loans[name] = [weakref.ref(tensor)]
                return tensor.detach()
            # Every view of what is handed out keeps this array alive, and nothing else does.
            loan = np.frombuffer(self._memory[name].data.data, np.uint8)
            self._loans[name] = [
                *(x for x in self._loans[name] if x() is not None),
                weakref.ref(loan),
            ]
            self._doubted.add(name)
            return self._framework.from_stored(replace(self._memory[name], data=loan), self._device)

    def __contains__(self, name: object) -> bool:
        return name in self.initial

    def __iter__(self) -> Iterator[str]:
        return iter(self.initial)

    def __len__(self) -> int:
        return len(self.initial)

    def reset(self) -> None:
        framework = self._framework
        with self.lock:
            for name, tensor in self.tensors.items():
                framework.write(
                    tensor, framework.from_stored(self.initial[name].copied(), self._device)
                )
            self.doubt(self)
            self.wild.data[0] = 0

    def doubt(self, names: Iterable[str]) -> None:
        """They were written to, and not by a kernel that reports."""
        self._doubted.update(names)

    def is_lent(self, name: str) -> bool:
        """Whether a caller may hold a view of it."""
        return name in self._loans and any(loan() is not None for loan in self._loans[name])

    def trusted_flag(self) -> Stored | None:
        """The flag, unless it may be out of date."""
        for name in [x for x in self._doubted if "float" in self.initial[x].dtype]:
            if self.is_lent(name):
                self.doubt(self)  # This call's kernels will not report to the flag.
                return None
            if self.tensors and not self._memory[name].is_tame():
                self.wild.data[0] = 1
        self._doubted.clear()
        return self.wild
