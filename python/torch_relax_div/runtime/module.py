"""A compiled program that is called like the module that it came from."""

import copy
import io
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from types import MappingProxyType
from typing import IO, Any

import numpy as np
import torch

from .file import Contents, read, replacing, write
from .library import Library, Native
from .memory import overlap, repeats_elements, unaliased
from .signature import Signature
from .structure import Structure, rebuilder


@dataclass(frozen=True)
class Outputs:
    rebuild: Callable[[Iterator[Any]], Any]
    describe: Callable[[], Structure]


class CompiledModule:
    """Takes and returns torch tensors. It is safe to call from several threads.

    Results never need gradients; `torch.compile(model, backend="relax_div")` is for training.
    """

    def __init__(
        self,
        native: Native,
        signature: Signature,
        outputs: Outputs,
        initial_state: Mapping[str, torch.Tensor],
    ):
        self._native, self._signature, self._outputs = native, signature, outputs
        self._initial_state = {
            name: x.detach().to("cpu", copy=True) for name, x in initial_state.items()
        }
        passed = [leaf for leaf in signature.inputs if leaf.is_passed]
        self._paths = [leaf.path for leaf in passed]
        self._mutated = [position for position, leaf in enumerate(passed) if leaf.is_mutated]
        self._lock = threading.Lock()
        self._library: Library | None = None

    def prepare(self) -> Library:
        """Loads the code, once. A program for another machine can only be saved."""
        if self._library is None:
            self._library = Library(self._native)
        return self._library

    @property
    def device(self) -> torch.device:
        return self._native.device

    def flat_inputs(self, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """Checks a call, and gives the tensors and ints that the library's `main` takes for it."""
        return self._signature.bind(args, kwargs, self.device)[0]

    @cached_property
    def state(self) -> Mapping[str, torch.Tensor]:
        """The buffers that the program writes to, by name. Calls update these tensors in place."""
        with torch.inference_mode(False):
            state = {
                name: x.to(self._native.device, copy=True)
                for name, x in self._initial_state.items()
            }
        return MappingProxyType(state)

    def reset_state(self) -> None:
        """Gives the state the values that it had when the program was compiled."""
        with self._lock:
            for name, tensor in self.state.items():
                tensor.copy_(self._initial_state[name])

    def _write(self, file: IO[bytes]) -> None:
        with self._lock:
            current = self._initial_state if self._library is None else self.state
            state = {name: tensor.to("cpu", copy=True) for name, tensor in current.items()}
        outputs = self._outputs.describe()
        write(file, Contents(self._native, self._signature, outputs, self._initial_state, state))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the code, weights, signature and state to one file, for `load`."""
        with replacing(path) as file:
            self._write(file)

    def __reduce__(self) -> tuple[Any, ...]:
        self._write(contents := io.BytesIO())
        return _unpickled, (contents.getvalue(), self.device)

    def __copy__(self) -> "CompiledModule":
        other = object.__new__(CompiledModule)
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, _memo: Any) -> "CompiledModule":
        """Only the state can change, so the code and the weights are shared."""
        other = CompiledModule(self._native, self._signature, self._outputs, self._initial_state)
        other._library = self._library
        with self._lock:
            for name, tensor in other.state.items() if self._library else ():
                tensor.copy_(self.state[name])
        return other

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        library = self.prepare()
        inputs, given = self._signature.bind(args, kwargs, self.device)
        with self._lock if self._initial_state or self._mutated else nullcontext():
            arguments, targets = [*inputs, *self.state.values()], [*given, *self.state.values()]
            written = [*self._mutated, *range(len(inputs), len(arguments))]
            self._check_writable(targets, written)
            try:
                results = library(arguments)
            except ValueError as error:
                shapes = [
                    f"{path} {list(x.shape) if isinstance(x, torch.Tensor) else x}"
                    for path, x in zip(self._paths, inputs)
                ]
                raise ValueError(f"{error}; got {', '.join(shapes)}") from None
            results = unaliased(results, arguments)
            count = len(results) - len(written)
            for position, value in zip(written, results[count:]):
                if isinstance(target := targets[position], np.ndarray):
                    np.copyto(target, value.numpy())
                else:
                    target.detach().copy_(value)
        return self._outputs.rebuild(iter(results[:count]))

    def _check_writable(self, arguments: list[Any], written: list[int]) -> None:
        """The graph was traced on separate tensors, so a write would not show through an alias."""
        if not written:
            return
        names = [*self._paths, *self.state]
        for position in written:
            target, rule = arguments[position], f"{names[position]} is written to, so it must not"
            if isinstance(target, np.ndarray) and not target.flags.writeable:
                raise ValueError(f"{rule} be read-only")
            if position < len(self._paths) and repeats_elements(target):
                raise ValueError(f"{rule} be an expanded view, or overlap itself")
            for other, value in enumerate(arguments[: len(self._paths)]):
                if other != position and not isinstance(value, int) and overlap(target, value):
                    raise ValueError(f"{rule} share memory with {names[other]}")


def _restored(saved: Contents) -> CompiledModule:
    outputs = Outputs(rebuilder(saved.outputs), partial(copy.copy, saved.outputs))
    module = CompiledModule(saved.native, saved.signature, outputs, saved.initial_state)
    for name, tensor in saved.state.items():
        module.state[name].copy_(tensor)
    module.prepare()
    return module


def load(path: str | os.PathLike[str]) -> CompiledModule:
    """Opens what `CompiledModule.save` wrote. It holds native code: trust it as a program."""
    with open(path, "rb") as file:
        return _restored(read(file if file.seekable() else io.BytesIO(file.read()), path))


def _unpickled(contents: bytes, device: torch.device) -> CompiledModule:
    return _restored(read(io.BytesIO(contents), "the pickled module", device))
