"""A compiled program that is called like the module that it came from."""

import io
import os
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import IO, Any

from .entry_point import EntryPoint
from .file import Contents, read
from .library import Library
from .signature import Signature
from .state import State
from .stored import Stored

_FRAMEWORKS = "torch", "numpy"


class CompiledModule:
    """Takes and returns tensors. It is safe to call from several threads.

    Results never need gradients; `torch.compile(model, backend="relax_div")` is for training.
    """

    def __init__(self, contents: Contents, tensors: str = "torch"):
        self._builds, self._entries, self._tensors = contents.builds, contents.entries, tensors
        self._build = next((x for x in self._builds if not x.obstacle()), self._builds[-1])
        self.framework = import_module(f".with_{tensors}", __package__)
        self._state = State(contents.initial_state, contents.state, self.framework, self.device)
        self._library = None if self._build.obstacle() else Library(self._build, self.framework)

    @property
    def device(self) -> Any:
        return self.framework.device(self._build.device)

    @property
    def entry_points(self) -> dict[str, Callable[..., Any]]:
        """By name. They share the weights and the state."""
        return {name: partial(self._call, entry) for name, entry in self._entries.items()}

    @property
    def signature(self) -> Signature:
        return self._forward().signature

    @property
    def state(self) -> Mapping[str, Any]:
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
        return self.signature.bind(args, kwargs, self.framework, self.device)[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the code, weights, signature and state to one file, for `load`."""
        from .saving import replacing  # A server starts sooner without it.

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
        return _unpickled, (contents.getvalue(), self._build.device, self._tensors)

    def __copy__(self) -> "CompiledModule":
        other = object.__new__(CompiledModule)
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, _memo: Any) -> "CompiledModule":
        """Only the state can change, so the code and the weights are shared."""
        return self._with_state(self._state.current())

    def _with_state(self, values: Mapping[str, Stored]) -> "CompiledModule":
        other = self.__copy__()
        other._state = State(self._state.initial, values, self.framework, self.device)
        return other

    def _forward(self) -> EntryPoint:
        if "forward" not in self._entries:
            raise TypeError(f"call one of the entry points: {', '.join(self._entries)}")
        return self._entries["forward"]

    def _call(self, entry: EntryPoint, /, *args: Any, **kwargs: Any) -> Any:
        if self._library is None:  # A program for another machine can only be saved.
            raise RuntimeError(self._build.obstacle())
        return entry.call(self._library, self._state, args, kwargs)

    def _write(self, file: IO[bytes]) -> None:
        from .saving import write

        state = self._state
        write(file, Contents(self._builds, self._entries, state.initial, state.current()))


def _read_stream(stream: IO[bytes], name: object, device: str | None = None) -> Contents:
    with open(os.memfd_create("torch_relax_div"), "w+b") as file:
        shutil.copyfileobj(stream, file)
        file.flush()
        return read(file, name, device)


def load(path: str | os.PathLike[str], *, tensors: str | None = None) -> CompiledModule:
    """Opens what `CompiledModule.save` wrote. It holds native code: trust it as a program.

    `tensors` is the kind of its results: "torch", the default if that is installed, or "numpy".
    """
    tensors = tensors or ("torch" if find_spec("torch") else "numpy")
    if tensors not in _FRAMEWORKS:
        raise ValueError(f"tensors must be one of {_FRAMEWORKS}, got {tensors!r}")
    with open(path, "rb") as file:
        contents = read(file, path) if file.seekable() else _read_stream(file, path)
    if tensors == "numpy" and contents.builds[0].device != "cpu":
        raise ValueError(f"{path} was built for a GPU, and NumPy has no arrays there")
    return CompiledModule(contents, tensors)


def _unpickled(contents: bytes, device: str, tensors: str) -> CompiledModule:
    return CompiledModule(_read_stream(io.BytesIO(contents), "the pickled module", device), tensors)
