"""One function of a compiled program: its arguments, its results and what it writes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .library import Library
from .memory import overlap, repeats_elements, unaliased
from .signature import Signature
from .state import State
from .structure import Structure


@dataclass(frozen=True)
class EntryPoint:
    function: str  # Its name in the library.
    signature: Signature
    rebuild: Callable[[Iterator[Any]], Any]  # Gives the flat outputs their structure.
    describe: Callable[[], Structure]
    state: Sequence[str]  # What is passed after the inputs.
    written: Sequence[str]  # The part of it that is written to.
    complex: Sequence[int] = ()  # The results that the function gives as pairs of reals.

    @cached_property
    def _names(self) -> list[str]:
        return [*(leaf.path for leaf in self.signature.inputs if leaf.is_passed), *self.state]

    @cached_property
    def _written(self) -> list[int]:
        """Positions among the arguments."""
        marks = [leaf.is_mutated for leaf in self.signature.inputs if leaf.is_passed]
        marks += [name in self.written for name in self.state]
        return [position for position, is_written in enumerate(marks) if is_written]

    def call(self, library: Library, state: State, args: tuple, kwargs: dict[str, Any]) -> Any:
        framework = library.framework
        inputs, given = self.signature.bind(args, kwargs, framework, library.device)
        if not (self.state or self._written):
            results = self._run(library, state, inputs)
            return self.rebuild(iter(unaliased(framework, results, inputs)))
        with state.lock:
            held = [state.tensors[name] for name in self.state]
            arguments, targets = [*inputs, *held], [*given, *held]
            self._check_writable(given, state)
            results = self._run(library, state, arguments)
            count = len(results) - len(self._written)
            pending = [
                (position, value)
                for position, value in zip(self._written, results[count:])
                if not _lies_in(framework, value, targets[position], arguments[position])
            ]
            results = unaliased(
                framework, [*results[:count], *(value for _, value in pending)], arguments
            )
            for (position, _), value in zip(pending, results[count:]):
                framework.write(targets[position], value)
                state.doubt(self._names[position : position + (position >= len(inputs))])
            framework.mark_written([given[n] for n in self._written if n < len(given)])
        return self.rebuild(iter(results[:count]))

    def _run(self, library: Library, state: State, arguments: list[Any]) -> list[Any]:
        flag = state.trusted_flag() if library.takes_flag else None
        try:
            results = library(arguments, self.function, flag)
        except ValueError as error:
            shapes = [
                f"{path} {x if isinstance(x, int) else list(x.shape)}"
                for path, x in zip(self._names, arguments[: len(arguments) - len(self.state)])
            ]
            raise ValueError(f"{error}; got {', '.join(shapes)}") from None
        for position in self.complex:
            results[position] = library.framework.as_complex(results[position])
        return results

    def _check_writable(self, given: list[Any], state: State) -> None:
        """The graph was traced on separate tensors, so a write would not show through an alias."""
        others = {n: x for n, x in enumerate(given) if not isinstance(x, int)}
        for position in self._written:
            name, is_input = self._names[position], position < len(given)
            if not (is_input or state.is_lent(name)):
                continue
            target = given[position] if is_input else state.tensors[name]
            rule = f"{name} is written to, so it must not"
            if isinstance(target, np.ndarray) and not target.flags.writeable:
                raise ValueError(f"{rule} be read-only")
            if is_input and repeats_elements(target):
                raise ValueError(f"{rule} be an expanded view, or overlap itself")
            for other, value in others.items():
                if other != position and overlap(target, value):
                    raise ValueError(f"{rule} share memory with {self._names[other]}")


def _lies_in(framework: Any, result: Any, target: Any, passed: Any) -> bool:
    """Whether the function has written to the target itself."""
    if result is target:
        return True
    is_there = target is passed and framework.address(result) == framework.address(target)
    return is_there and framework.is_passable(target)
