"""Operators whose result's size, or a Python scalar, depends on the data."""

import operator
from typing import Any

import torch
from tvm import relax, tirx

from ...ir.code import load
from ...ir.function import LaneCode
from ...ir.scalar import ceil_div, minimum, unravel
from ...ir.windows import zero_outside
from ._prelude import (
    R,
    Refused,
    Scalar,
    Tensor,
    Translator,
    aten,
    converter,
    decomposition,
    dtype_of,
    is_empty,
    numel_of,
    precondition,
    prims,
    rank_of,
    shape_of,
)
from .scan import scan

_SPAN = 128


def read_integer(t: Translator, x: Tensor) -> Scalar:
    """The one int64 in `x`, as a symbolic scalar."""
    t.checks.flush()  # Eager would have stopped at an earlier error.
    value = tirx.Var("u", "int64")
    ready = t.for_host(t.reshape(x, [1]))
    values = R.call_pure_packed(
        "vm.builtin.tensor_to_shape", ready, ty_args=relax.ShapeType(ndim=1)
    )
    t.block_builder.match_cast(t.emit(values), relax.ShapeType([value]))
    return value


@converter(aten.item.default, aten._local_scalar_dense.default, prims.item.default)
def item(t: Translator, x: Tensor) -> Scalar:
    if dtype_of(x).is_floating_point:
        bits = t.pointwise("bits", lambda v: tirx.reinterpret("int64", v), t.cast(x, torch.float64))
        return tirx.reinterpret("float64", read_integer(t, bits))
    value = read_integer(t, t.cast(x, torch.int64))
    return value > 0 if dtype_of(x) is torch.bool else value


@converter(aten.nonzero.default)
def nonzero(t: Translator, x: Tensor) -> Tensor:
    """Each span of elements is counted, and then written after the spans before it."""
    shape, length = shape_of(x), numel_of(x)
    if is_empty(shape):
        return t.empty([read_integer(t, t.scalar(0, torch.int64)), len(shape)], torch.int64)
    flags, spans = t.reshape(t.cast(x, torch.bool), [length]), ceil_div(length, _SPAN)

    def is_set(at: list[Scalar], source: Any) -> Scalar:
        i = at[0] * _SPAN + at[1]
        return zero_outside(source(i).astype("int64"), [i], [length])

    counts = t.emit(R.sum(t.generate("spans", [spans, _SPAN], is_set, flags), 1))
    count = read_integer(t, t.emit(R.sum(counts)))
    t.symbols.assume_range(count, 0, None)
    if not shape:
        return t.empty([count, 0], torch.int64)

    def write(code: LaneCode, source: Any, starts: Any, result: Any) -> None:
        with code.lanes([spans]) as (span,):
            found, first = code.cell(load(starts, [span])), span * _SPAN
            with (
                code.loop(minimum(length - first, _SPAN)) as i,
                code.when(load(source, [first + i])),
            ):
                for axis, coordinate in enumerate(unravel(first + i, shape)):
                    code.store(result, [found.value, axis], coordinate)
                found.set(found.value + 1)

    starts = t.binary(R.subtract, scan(t, counts, 0, 0, operator.add), counts)
    return t.procedure("nonzero", write, [flags, starts], [([count, len(shape)], torch.int64)])[0]


@decomposition(aten.nonzero_static.default)
def nonzero_static(x: torch.Tensor, *, size: int, fill_value: int = -1) -> torch.Tensor:
    seen = (x.reshape(-1) != 0).cumsum(0)
    flat = torch.searchsorted(seen, torch.arange(size, device=x.device), right=True)
    if x.ndim == 0 or x.numel() == 0:
        return flat.new_full((size, x.ndim), fill_value)
    return torch.where(
        flat[:, None] < x.numel(), torch.stack(torch.unravel_index(flat, x.shape), 1), fill_value
    )


def _runs(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Where each run of equal rows starts, the run of each row, and the runs' lengths."""
    steps = torch.arange(rows.shape[0], device=rows.device)
    differs = rows != rows.roll(1, 0)
    is_start = (steps == 0) | (differs.flatten(1).any(1) if rows.ndim > 1 else differs)
    starts, runs = is_start.nonzero()[:, 0], is_start.cumsum(0) - 1
    return starts, runs, torch.zeros_like(starts).scatter_add(0, runs, torch.ones_like(runs))


def _unique(
    x: torch.Tensor, dim: int | None, inverse: bool, counts: bool, *, sort: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    rows = x.reshape(-1) if dim is None else x.movedim(dim, 0)
    order = torch.arange(rows.shape[0], device=x.device)
    if sort:  # Stable sorts from the last column to the first give the lexicographic order.
        for column in reversed(rows.flatten(1).unbind(1) if rows.ndim > 1 else [rows]):
            order = order[column[order].sort(stable=True).indices]
    starts, runs, lengths = _runs(rows[order])
    values, runs = rows[order[starts]], torch.zeros_like(runs).scatter(0, order, runs)
    if dim is not None:
        return values.movedim(0, dim), runs, lengths
    nothing = runs.new_zeros(0)
    return values, runs.reshape(x.shape) if inverse else nothing, lengths if counts else nothing


@precondition(aten.unique_dim.default, aten.unique_consecutive.default)
def check_recorded_rank(t: Translator, x: Tensor, *_options: Any) -> None:
    if t.node.meta["val"][0].ndim > max(rank_of(x), 1):
        raise Refused("export records a wrong shape for a negative dim; count it from the front")


@decomposition(aten._unique2.default)
def unique(
    x: torch.Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[torch.Tensor, ...]:
    return _unique(x, None, return_inverse, return_counts, sort=True)


@decomposition(aten.unique_dim.default)
def unique_dim(
    x: torch.Tensor,
    dim: int,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> tuple[torch.Tensor, ...]:
    return _unique(x, dim, return_inverse, return_counts, sort=True)


@decomposition(aten.unique_consecutive.default)
def unique_consecutive(
    x: torch.Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> tuple[torch.Tensor, ...]:
    return _unique(x, dim, return_inverse, return_counts, sort=False)


@decomposition(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: torch.Tensor, *, output_size: Any = None) -> torch.Tensor:
    torch._assert_async((repeats >= 0).all(), "repeats can not be negative")
    length = repeats.sum().item() if output_size is None else output_size
    torch._check(length >= 0)
    torch._assert_async(repeats.sum() == length, "output_size is not the sum of the repeats")
    steps = torch.arange(length, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), steps, right=True).to(repeats.dtype)


@decomposition(aten.bincount.default)
def bincount(
    x: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> torch.Tensor:
    length: Any = (
        torch.cat([x.long() + 1, x.new_full((1,), minlength, dtype=torch.int64)]).max().item()
    )
    torch._check(length >= 0)
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(length).scatter_add(0, x.long(), weights)
