"""What a compiled program is called with, and the checks on each call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Dimension:
    """A dynamic size. Equal names stand for equal sizes."""

    name: str
    lower: int = 0
    upper: int | None = None

    def __str__(self) -> str:
        return f"{self.lower}..{'' if self.upper is None else self.upper}"


@dataclass(frozen=True)
class Input:
    """One leaf of the arguments: a tensor, a dynamic int, or a value that export baked in."""

    path: str  # Such as "batch['ids']".
    dtype: str | None = None
    shape: Sequence[int | Dimension] = ()
    integer: Dimension | None = None
    value: Any = None
    is_mutated: bool = False
    # The arguments of `_as_laid_out`, if the program depends on how the tensor lies in memory.
    layout: dict[str, Any] | None = None

    @property
    def is_passed(self) -> bool:
        return self.dtype is not None or self.integer is not None


def _same_value(a: Any, b: Any) -> bool:
    """Unlike `==`, this tells 2 from 2.0 and 0.0 from -0.0, which give different results."""
    return type(a) is type(b) and repr(a) == repr(b)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _as_laid_out(
    framework: Any, path: str, x: Any, order: list[int], from_start: bool, needs: str
) -> Any:
    """The tensor that `main` needs in order to see the memory behind `x`.

    The example's axes lay in `order`, and `from_start` says that offsets count from the storage's
    start. The program `needs` the same "order", only the "memory", or "both" it and the elements.
    """
    given, own_offset, room = framework.layout_of(x)
    offset, count, strides = 0 if from_start else own_offset, 1, [0] * len(order)
    for axis in reversed(order):
        strides[axis], count = count, count * x.shape[axis]
    long = [axis for axis in order if x.shape[axis] > 1]
    steps = [given[axis] for axis in long if given[axis]]
    if not count or (needs == "order" and steps == sorted(steps, reverse=True)):
        return x
    if all(given[axis] == strides[axis] for axis in long) and offset == own_offset:
        return x
    if needs == "memory" and offset + count <= room:
        return framework.restrided(x, strides, offset)
    raise ValueError(
        f"{path}: the program depends on its layout in memory; expected strides {tuple(strides)} "
        f"and storage offset {offset}, got {given} and {own_offset}"
    )


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Input]
    positional: Sequence[str]  # The parameters that may be given by position, in order.
    defaults: dict[str, Any] = field(default_factory=dict)  # Those that are plain Python values.

    def _leaves(self, framework: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise TypeError(
                f"expected at most {len(self.positional)} positional arguments "
                f"({', '.join(self.positional)}), got {len(args)}"
            )
        if kwargs and (twice := kwargs.keys() & self.positional[: len(args)]):
            raise TypeError(f"got multiple values for argument {min(twice)}")
        leaves = {}
        for name, value in (*zip(self.positional, args), *kwargs.items()):
            if isinstance(value, framework.Tensor):
                leaves[name] = value
            else:
                leaves |= framework.leaves_by_path(name, value)
        return leaves

    def bind(
        self, args: tuple, kwargs: dict[str, Any], framework: Any, device: Any
    ) -> tuple[list[Any], list[Any]]:
        """The tensors and ints that `main` takes, in its order, and the values given for them."""
        leaves = self._leaves(framework, args, kwargs)
        bound: list[Any] = []
        given = []
        sizes: dict[str, tuple[int, str]] = {}
        for expected in self.inputs:
            path = expected.path
            if path not in leaves and path not in self.defaults:
                raise TypeError(f"missing argument {path}")
            value = leaves.pop(path) if path in leaves else self.defaults[path]
            if expected.dtype is not None:
                given.append(framework.as_given(path, value))
                x = framework.as_tensor(given[-1])
                _check_tensor(expected, framework, x, device, sizes)
                bound.append(
                    _as_laid_out(framework, path, x, **expected.layout) if expected.layout else x
                )
            elif expected.integer is not None:
                if type(value := _plain(value)) is not int:
                    raise TypeError(f"{path}: expected an int, got {type(value).__name__}")
                _check_size(expected.integer, value, path, sizes)
                bound.append(value)
                given.append(value)
            elif not _same_value(_plain(value), expected.value):
                raise ValueError(
                    f"{path}: expected {expected.value!r}, the value that the program was "
                    f"compiled for, got {value!r}"
                )
        for path, value in leaves.items():
            if path not in self.defaults or not _same_value(value, self.defaults[path]):
                known = ", ".join(expected.path for expected in self.inputs)
                raise TypeError(
                    f"unexpected argument {path}: the program was compiled for ({known})"
                )
        return bound, given


def _check_size(
    expected: Dimension, size: int, what: str, sizes: dict[str, tuple[int, str]]
) -> None:
    if size < expected.lower or (expected.upper is not None and size > expected.upper):
        bounds = (
            f"at least {expected.lower}"
            if expected.upper is None
            else f"from {expected.lower} to {expected.upper}"
        )
        raise ValueError(f"{what}: expected {bounds}, got {size}")
    earlier, source = sizes.setdefault(expected.name, (size, what))
    if earlier != size:
        raise ValueError(f"{what}: expected {earlier}, to equal {source}, got {size}")


def _check_tensor(
    expected: Input, framework: Any, x: Any, device: Any, sizes: dict[str, tuple[int, str]]
) -> None:
    path, shape = expected.path, x.shape
    if (dtype := framework.dtype_name(x)) != expected.dtype:
        raise TypeError(f"{path}: expected dtype {expected.dtype}, got {dtype}")
    if framework.device_of(x) != device:
        raise ValueError(f"{path}: expected a tensor on {device}, got one on {x.device}")
    if list(shape) == expected.shape:
        return
    if len(shape) != len(expected.shape) or any(
        isinstance(wanted, int) and wanted != size for wanted, size in zip(expected.shape, shape)
    ):
        raise ValueError(
            f"{path}: expected shape [{', '.join(map(str, expected.shape))}], got {list(shape)}"
        )
    for axis, wanted in enumerate(expected.shape):
        if isinstance(wanted, Dimension):
            _check_size(wanted, shape[axis], f"dimension {axis} of {path}", sizes)
