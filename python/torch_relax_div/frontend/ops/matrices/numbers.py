"""Lets one kernel serve real and complex tensors."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from tvm import tirx

from ....ir.code import Buffer, Code, load
from ....ir.number import Number
from ....ir.scalar import product
from ...capture.program import leaves
from ...pairs import from_parts, parts_of
from .._prelude import Refused, Scalar, Size, Translator, dtype_of, is_empty, shape_of


class Array:
    """The elements of a tensor's parts whose indices start with `first`. A read is made at once."""

    def __init__(self, code: Code, parts: Sequence[Buffer], *first: Scalar):
        self._code, self._parts, self._first = code, parts, first

    def _position(self, at: Any) -> list[Scalar]:
        return [*self._first, *(at if isinstance(at, tuple) else [at])]

    def __getitem__(self, at: Any) -> Number:
        return Number(*(load(x, self._position(at)) for x in self._parts)).bound(self._code)

    def __setitem__(self, at: Any, value: Number) -> None:
        for target, part in zip(self._parts, value.parts):
            self._code.store(target, self._position(at), part)

    def number(self, value: float) -> Number:
        return Number(tirx.const(value, str(self._parts[0].ty.dtype)))

    def cell(self) -> "Array":
        """A variable for one such number, which is read as `[()]`, and starts at 0."""
        own = Array(self._code, [self._code.scratch([1], str(x.ty.dtype)) for x in self._parts], 0)
        own[()] = self.number(0)
        return own


def for_each_matrix(
    t: Translator,
    name: str,
    write: Callable[..., None],
    batch: Sequence[Size],
    operands: Sequence[Any],
) -> Any:
    """Runs `write(code, *operands, *results)` on `Array`s. They all have that batch."""
    fakes, count = leaves(t.node.meta["val"]), product(batch)
    values = [parts_of(x) for x in operands]
    if any(dtype_of(x[0]).itemsize < 4 for x in values):
        raise Refused("eager PyTorch raises: matrices of 16-bit floats are not factorised")
    wanted = [[(t.sizes(x), x.dtype.to_real())] * (1 + x.is_complex()) for x in fakes]
    edges = list(pairwise(accumulate(map(len, (*values, *wanted)), initial=0)))

    def kernel(code: Any, *buffers: Buffer) -> None:
        with code.lanes([count]) as (lane,):
            write(code, *(Array(code, buffers[start:end], lane) for start, end in edges))

    given = [t.reshape(x, [count, *shape_of(x)[len(batch) :]]) for parts in values for x in parts]
    flat = [([count, *shape[len(batch) :]], dtype) for parts in wanted for shape, dtype in parts]
    zeros = (t.full(shape, 0, dtype) for shape, dtype in flat)
    made = zeros if is_empty(shape_of(given[0])) else iter(t.procedure(name, kernel, given, flat))
    results = [from_parts([t.reshape(next(made), shape) for shape, _ in parts]) for parts in wanted]
    return results[0] if isinstance(t.node.meta["val"], torch.Tensor) else results


def copy(code: Code, target: Array, source: Array, rows: Size, columns: Size) -> None:
    with code.grid([rows, columns]) as (i, j):
        target[i, j] = source[i, j]


def sizes(x: Any) -> list[Size]:
    return shape_of(parts_of(x)[0])


def expanded(*tensors: tuple[torch.Tensor, int]) -> list[torch.Tensor]:
    """With one batch. Each comes with the number of its own axes."""
    batch = torch.broadcast_shapes(*(x.shape[: x.ndim - own] for x, own in tensors))
    return [x.expand(*batch, *x.shape[x.ndim - own :]) for x, own in tensors]


def identity_like(a: torch.Tensor, columns: Any = None) -> torch.Tensor:
    rows = a.shape[-2]
    eye = torch.eye(rows, rows if columns is None else columns, dtype=a.dtype, device=a.device)
    return eye.expand(*a.shape[:-2], -1, -1)
