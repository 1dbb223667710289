"""Writing elements by index. Writes to one element happen in order, as on torch's CPU."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...dtypes import computation_dtype
from ...ir.code import load
from ...ir.function import LaneCode
from ...ir.scalar import is_nan, select
from ...ir.tags import Scatter
from ._prelude import (
    Operand,
    R,
    Scalar,
    Tensor,
    Translator,
    aten,
    axis_of,
    converter,
    decomposition,
    dtype_of,
    is_empty,
    is_tensor,
    numel_of,
    rank_of,
    shape_of,
)
from .indexing import advanced_index, checked_index, is_mask, require_fits

Combine = Callable[[Scalar, Scalar], Scalar]

_COMBINE: dict[str, Combine] = {
    "sum": lambda old, new: old + new,
    "prod": lambda old, new: old * new,
    "amax": lambda old, new: select((old < new) | is_nan(new), new, old),
    "amin": lambda old, new: select((new < old) | is_nan(new), new, old),
}
_ALIASES = {"add": "sum", "mean": "sum", "multiply": "prod"}


def scatter_into(
    t: Translator,
    x: Tensor,
    updates: Tensor,
    independent_axes: Sequence[int],
    indices: Sequence[Tensor],
    locate: Callable[..., list[Scalar]],
    reduce: str | None = None,
) -> Tensor:
    """`x` with the update at each position `at` written to `locate(at, *indices)`.

    Updates that differ along an independent axis never meet, so those axes run in parallel.
    """
    dtype, shape = dtype_of(x), shape_of(updates)
    if is_empty(shape):
        return x
    wide = computation_dtype(dtype) if dtype.is_floating_point else torch.int64
    x, updates = (t.cast(y, dtype if reduce is None else wide) for y in (x, updates))
    serial_axes = [axis for axis in range(len(shape)) if axis not in independent_axes]

    def write(code: LaneCode, old: Any, new: Any, *rest: Any) -> None:
        *positions, result = rest
        with code.lanes(shape_of(x)) as at:
            code.store(result, at, load(old, at))
        with (
            code.lanes([shape[axis] for axis in independent_axes]) as lane,
            code.grid([shape[axis] for axis in serial_axes]) as steps,
        ):
            coordinates = dict(zip([*independent_axes, *serial_axes], [*lane, *steps]))
            at = [coordinates[axis] for axis in range(len(shape))]
            target = locate(at, *(partial(_read, source) for source in positions))
            value = load(new, at)
            if reduce is not None:
                value = _COMBINE[_ALIASES.get(reduce, reduce)](load(result, target), value)
            code.store(result, target, value)

    results = [(shape_of(x), dtype_of(x))]
    return t.cast(
        t.procedure("scatter", write, [x, updates, *indices], results, Scatter())[0], dtype
    )


def _read(source: Any, *at: Scalar) -> Scalar:
    return load(source, at)


def _scatter_along(
    t: Translator, x: Tensor, axis: int, safe: Tensor, updates: Operand, reduce: str | None
) -> Tensor:
    if is_tensor(updates) and rank_of(updates):
        require_fits(t, safe, updates)
        if not t.has_shape(updates, shape_of(safe)):
            updates = t.generate("corner", shape_of(safe), lambda at, v: v(*at), updates)
    else:
        updates = t.broadcast_to(t.checked_scalar(updates, dtype_of(x)), shape_of(safe))
    others = [a for a in range(rank_of(x)) if a != axis]
    return scatter_into(
        t, x, updates, others, [safe], lambda at, i: [*at[:axis], i(*at), *at[axis + 1 :]], reduce
    )


def _identity(reduce: str, dtype: torch.dtype) -> float:
    if reduce not in ("amax", "amin"):
        return reduce == "prod"
    if dtype is torch.bool:
        return reduce == "amin"
    if dtype.is_floating_point:
        return math.inf if reduce == "amin" else -math.inf
    return torch.iinfo(dtype).max if reduce == "amin" else torch.iinfo(dtype).min


@converter(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
@converter(aten.scatter_reduce.two)
def scatter(
    t: Translator,
    x: Tensor,
    dim: int,
    positions: Tensor,
    updates: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if is_empty(shape_of(positions)):
        return x
    shape, dtype, axis = shape_of(x), dtype_of(x), axis_of(x, dim)
    x, positions = t.at_least_1d(x), t.at_least_1d(positions)
    require_fits(t, positions, x, axis)
    safe = checked_index(t, positions, shape_of(x)[axis])
    if reduce is not None and not include_self:
        x = _scatter_along(t, x, axis, safe, _identity(reduce, dtype), None)
    result = _scatter_along(t, x, axis, safe, updates, reduce)
    if reduce == "mean":
        counts = _scatter_along(
            t, t.full(shape_of(x), include_self, torch.int64), axis, safe, 1, "sum"
        )
        counts = t.cast(t.binary(R.maximum, counts, 1), dtype)
        result = t._div(result, counts, None if dtype.is_floating_point else "floor")
    return t.reshape(result, shape)


converter(aten.scatter_add.default)(partial(scatter, reduce="sum"))


@converter(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    t: Translator, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    values = t.cast(values, dtype_of(x))
    present = [(axis, positions) for axis, positions in enumerate(indices) if positions is not None]
    if len(present) == 1 and is_mask(present[0][1]) and numel_of(values) == 1:
        (axis, mask), values = present[0], t.reshape(values, [])
        trailing = [1] * (rank_of(x) - axis - rank_of(mask))
        mask = t.reshape(t.cast(mask, torch.bool), [*shape_of(mask), *trailing])
        return t.where(mask, t.binary(R.add, x, values) if accumulate else values, x)
    chosen = advanced_index(t, x, indices)
    values = t.reshape(values, shape_of(values)[max(rank_of(values) - len(chosen.shape), 0) :])
    others = [axis for axis in range(len(chosen.shape)) if axis not in chosen.block]
    updates = t.broadcast_to(values, chosen.shape)
    return scatter_into(
        t, x, updates, others, chosen.tensors, chosen.locate, "sum" if accumulate else None
    )


def _along(
    x: torch.Tensor, dim: int, positions: torch.Tensor, source: torch.Tensor
) -> torch.Tensor:
    """The positions of an `index_*` operator, as `scatter` takes them."""
    shape = [-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)] if x.ndim else []
    return positions.long().reshape(shape).expand(source.shape)


# Torch's decompositions of these go through `index_put`, and so accept a negative index.
@decomposition(aten.index_add.default)
def index_add(
    x: torch.Tensor, dim: int, positions: torch.Tensor, source: torch.Tensor, *, alpha: float = 1
) -> torch.Tensor:
    scaled = source if alpha == 1 else source * torch.tensor(alpha).to(source.dtype)
    return x.scatter_add(dim, _along(x, dim, positions, source), scaled)


@decomposition(aten.index_copy.default)
def index_copy(
    x: torch.Tensor, dim: int, positions: torch.Tensor, source: torch.Tensor
) -> torch.Tensor:
    source = source.reshape([1] * x.ndim) if source.ndim == 0 or x.ndim == 0 else source
    return x.scatter(dim, _along(x, dim, positions, source), source)


@decomposition(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: torch.Tensor, dim: int, positions: torch.Tensor, value: Any) -> torch.Tensor:
    size = x.shape[dim] if x.ndim else 1
    chosen = x.new_zeros(size, dtype=torch.bool).index_put(
        (positions.reshape(-1),), x.new_ones((), dtype=torch.bool)
    )
    return x.masked_fill(_along(x, dim, chosen, x).bool(), value)


@decomposition(aten.index_reduce.default)
def index_reduce(
    x: torch.Tensor,
    dim: int,
    positions: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> torch.Tensor:
    return x.scatter_reduce(
        dim, _along(x, dim, positions, source), source, reduce, include_self=include_self
    )


@decomposition(aten.put.default)
def put(
    x: torch.Tensor, positions: torch.Tensor, source: torch.Tensor, accumulate: bool = False
) -> torch.Tensor:
    return (
        x.reshape(-1)
        .index_put((positions.reshape(-1),), source.reshape(-1), accumulate)
        .reshape(x.shape)
    )


@decomposition(aten.masked_scatter.default)
def masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    # Position 0 is a filler for the elements that keep their value.
    supply = torch.cat([source.new_zeros(1), source.reshape(-1)])
    taken = supply.index_select(0, mask.reshape(-1).cumsum(0))
    return torch.where(mask, taken.reshape(x.shape), x)


@decomposition(aten.histc.default)
def histc(x: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0) -> torch.Tensor:
    values = x.reshape(-1)
    low, high = (torch.full((), bound, dtype=x.dtype, device=x.device) for bound in (min, max))
    if min == max:
        low, high = values.aminmax() if values.numel() else (low, high)
        low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
        torch._assert_async(low.isfinite() & high.isfinite(), "the range of histc is not finite")
    inside = (values >= low) & (values <= high)
    slots = torch.where(inside, (values - low) * bins / (high - low), 0).long().clamp(0, bins - 1)
    return (
        torch.zeros(bins, dtype=torch.int64, device=x.device)
        .scatter_add(0, slots, inside.long())
        .to(x.dtype)
    )


@decomposition(aten.embedding_renorm.default)
def embedding_renorm(
    table: torch.Tensor, positions: torch.Tensor, limit: float, p: float
) -> torch.Tensor:
    rows = table[positions.reshape(-1)]
    norms = torch.linalg.vector_norm(rows, p, 1, keepdim=True).double()
    scales = torch.where(norms > limit, limit / (norms + 1e-7), 1)
    return table.index_put((positions.reshape(-1),), (rows * scales).to(table.dtype))


def _embedding_bag(
    table: torch.Tensor,
    positions: torch.Tensor,
    offsets: torch.Tensor,
    _scale_grad_by_freq: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_index: int = -1,
    *,
    operator: Any,
) -> tuple[torch.Tensor, ...]:
    is_mean, is_max = mode == 1, mode == 2
    count, steps = (
        offsets.shape[0] - include_last_offset,
        torch.arange(positions.shape[0], device=table.device),
    )
    edges = torch.cat([offsets, offsets.new_full((1,), positions.shape[0])])
    torch._assert_async(
        (edges[0] == 0) & (edges.diff() >= 0).all(), "the offsets of embedding_bag are out of range"
    )
    bags = torch.searchsorted(offsets.long(), steps, right=True) - 1
    # Padding, and whatever follows the last offset, goes to one more bag, which is dropped.
    slots = torch.where(positions == padding_index, count, bags.clamp(0, count))
    rows = table.index_select(0, positions).to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if weights is None else rows * weights[:, None]
    spread, empty = slots[:, None].expand(rows.shape), rows.new_zeros(count + 1, table.shape[1])
    result = empty.scatter_reduce(
        0, spread, rows, "amax" if is_max else "sum", include_self=not is_max
    )
    sizes = slots.new_zeros(count + 1).scatter_add(0, slots, torch.ones_like(slots))[:count]
    winners = sizes
    if is_max:
        candidates = torch.where(rows == result[slots], steps[:, None], positions.shape[0])
        first = torch.full_like(empty, positions.shape[0], dtype=torch.int64).scatter_reduce(
            0, spread, candidates, "amin"
        )
        winners = torch.cat([positions, positions.new_zeros(1)])[first[:count]]
    result = result[:count] / sizes.clamp(min=1)[:, None] if is_mean else result[:count]
    # Which of the other results eager fills in depends on the kernel that it picks.
    fakes = operator(
        table, positions, offsets, False, mode, False, weights, include_last_offset, padding_index
    )
    extras = [
        aten.constant_pad_nd(value, [0, fake.shape[-1] - value.shape[-1]]).to(fake.dtype)
        for value, fake in zip((bags, sizes, winners), fakes[1:])
    ]
    return result.to(table.dtype), *extras


for _operator in (aten._embedding_bag.default, aten._embedding_bag_forward_only.default):
    decomposition(_operator)(partial(_embedding_bag, operator=_operator))
