"""A compiled program that is called like the module that it came from."""

import io
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import torch

from .entry_point import EntryPoint
from .file import Contents, read, replacing, write
from .library import Library, Native
from .signature import Signature
from .state import State


class CompiledModule:
    """Takes and returns torch tensors. It is safe to call from several threads.

    Results never need gradients; `torch.compile(model, backend="relax_div")` is for training.
    """

    def __init__(self, native: Native, entries: Mapping[str, EntryPoint], state: State):
        self._native, self._entries, self._state = native, entries, state
        self._library: Library | None = None

    def prepare(self) -> Library:
        """Loads the code, once. A program for another machine can only be saved."""
        if self._library is None:
            self._library = Library(self._native)
        return self._library

    @property
    def device(self) -> torch.device:
        return self._native.device

    @property
    def entry_points(self) -> dict[str, Callable[..., Any]]:
        """By name. They share the weights and the state."""
        return {name: partial(self._call, entry) for name, entry in self._entries.items()}

    @property
    def signature(self) -> Signature:
        return self._forward().signature

    @property
    def state(self) -> Mapping[str, torch.Tensor]:
        """The buffers that the program writes to, by name. Calls update these tensors in place."""
        return self._state

    def reset_state(self) -> None:
        """Gives the state the values that it had when the program was compiled."""
        self._state.reset()

    def with_fresh_state(self) -> "CompiledModule":
        """Another module on the same code and weights, with the state of compile time."""
        return self._with_state(self._state.initial)

    def flat_inputs(self, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """Checks a call, and gives the tensors and ints that the library's `main` takes for it."""
        return self.signature.bind(args, kwargs, self.device)[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the code, weights, signature and state to one file, for `load`."""
        with replacing(path) as file:
            self._write(file)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._forward(), *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in vars(self).get("_entries", ()):
            raise AttributeError(f"a compiled module has no attribute or entry point {name!r}")
        return partial(self._call, self._entries[name])

    def __reduce__(self) -> tuple[Any, ...]:
        self._write(contents := io.BytesIO())
        return _unpickled, (contents.getvalue(), self.device)

    def __copy__(self) -> "CompiledModule":
        other = object.__new__(CompiledModule)
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, _memo: Any) -> "CompiledModule":
        """Only the state can change, so the code and the weights are shared."""
        return self._with_state(self._state.current())

    def _with_state(self, values: Mapping[str, torch.Tensor]) -> "CompiledModule":
        other = self.__copy__()
        other._state = State(self._state.initial, values, self.device)
        return other

    def _forward(self) -> EntryPoint:
        if "forward" not in self._entries:
            raise TypeError(f"call one of the entry points: {', '.join(self._entries)}")
        return self._entries["forward"]

    def _call(self, entry: EntryPoint, /, *args: Any, **kwargs: Any) -> Any:
        return entry.call(self.prepare(), self._state, args, kwargs)

    def _write(self, file: IO[bytes]) -> None:
        state = self._state
        write(file, Contents(self._native, self._entries, state.initial, state.current()))


def _restored(saved: Contents) -> CompiledModule:
    state = State(saved.initial_state, saved.state, saved.native.device)
    module = CompiledModule(saved.native, saved.entries, state)
    module.prepare()
    return module


def load(path: str | os.PathLike[str]) -> CompiledModule:
    """Opens what `CompiledModule.save` wrote. It holds native code: trust it as a program."""
    with open(path, "rb") as file:
        return _restored(read(file if file.seekable() else io.BytesIO(file.read()), path))


def _unpickled(contents: bytes, device: torch.device) -> CompiledModule:
    return _restored(read(io.BytesIO(contents), "the pickled module", device))
