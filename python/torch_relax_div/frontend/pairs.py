"""A complex tensor is two real ones. At the boundary of `main` they are a last axis of size 2."""

from dataclasses import dataclass
from typing import Any

import torch

from ..ir.emitter import Emitter
from ..ir.scalar import select
from ..ir.values import Tensor, dtype_of, is_empty, shape_of


@dataclass(frozen=True)
class Pair:
    real: Tensor
    imag: Tensor


def is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (isinstance(value, torch.Tensor) and value.is_complex())


def parts_of(value: Tensor | Pair) -> list[Tensor]:
    return [value.real, value.imag] if isinstance(value, Pair) else [value]


def from_parts(parts: list[Tensor]) -> Tensor | Pair:
    return Pair(*parts) if parts[1:] else parts[0]


def split(e: Emitter, x: Tensor) -> Pair:
    shape = shape_of(x)[:-1]
    if is_empty(shape):
        return Pair(*[e.empty(shape, dtype_of(x))] * 2)
    return Pair(*(e.generate("part", shape, lambda at, v: v(*at, n), x) for n in range(2)))


def joined(e: Emitter, value: Any) -> Any:
    """Anything but a pair is left as it is."""
    if not isinstance(value, Pair):
        return value
    shape = shape_of(value.real)
    if is_empty(shape):
        return e.empty([*shape, 2], dtype_of(value.real))
    return e.generate(
        "join",
        [*shape, 2],
        lambda at, real, imag: select(at[-1].equal(0), real(*at[:-1]), imag(*at[:-1])),
        *parts_of(value),
    )
