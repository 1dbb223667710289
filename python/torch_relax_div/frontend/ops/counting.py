"""Histograms, and reductions over segments."""

import math
from typing import Any

import torch

from ._prelude import aten, decomposition


def _edges(x: torch.Tensor, count: int, bounds: Any) -> torch.Tensor:
    if bounds is None and x.numel():
        low, high = x.min(), x.max()
        torch._assert_async(
            low.isfinite() & high.isfinite(), "the range of the histogram is not finite"
        )
    else:
        low, high = (x.new_full((), bound) for bound in bounds or (0, 1))
    spread = (low == high) * 0.5
    low, high, steps = low - spread, high + spread, torch.arange(count + 1, device=x.device)
    step = (high - low) / count  # As in `linspace`, each half counts from its own end.
    near, far = (
        low.double() + step.double() * steps,
        high.double() - step.double() * (count - steps),
    )
    return torch.where(steps < (count + 1) // 2, near, far).to(x.dtype)


@decomposition(aten._histogramdd_bin_edges.default)
def bin_edges(
    x: torch.Tensor, bins: list[int], *, range: Any = None, **_: Any
) -> list[torch.Tensor]:
    return [_edges(x[..., n], count, range and range[2 * n :][:2]) for n, count in enumerate(bins)]


@decomposition(aten._histogramdd_from_bin_tensors.default)
def from_edges(
    x: torch.Tensor, bins: list[Any], *, weight: Any = None, density: bool = False
) -> Any:
    points = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    flat, volumes = points.new_zeros(points.shape[0], dtype=torch.int64), points.new_ones(())
    weight = torch.ones_like(flat, dtype=x.dtype) if weight is None else weight.reshape(-1)
    for column, edges in zip(points.unbind(1), bins):
        place = torch.searchsorted(edges, column.contiguous(), right=True) - 1
        flat = flat * (edges.shape[0] - 1) + place.clamp(0, edges.shape[0] - 2)
        weight = torch.where((column >= edges[0]) & (column <= edges[-1]), weight, 0)
        volumes = volumes[..., None] * edges.diff()
    totals = volumes.new_zeros(volumes.numel()).scatter_add(0, flat, weight).view_as(volumes)
    return totals / totals.sum() / volumes if density else totals


@decomposition(aten._histogramdd_from_bin_cts.default)
def from_counts(x: torch.Tensor, bins: list[int], *, range: Any = None, **options: Any) -> Any:
    return from_edges(x, bin_edges(x, bins, range=range), **options)


@decomposition(aten.histogram.bins_tensor, aten.histogram.bin_ct)
def histogram(x: torch.Tensor, bins: Any = 100, *, range: Any = None, **options: Any) -> Any:
    edges = bins.clone() if isinstance(bins, torch.Tensor) else _edges(x, bins, range)
    return from_edges(x[..., None], [edges], **options), edges


@decomposition(aten.segment_reduce.default)
def segment_reduce(
    x: Any, reduce: str, *, lengths: Any = None, indices: Any = None, offsets: Any = None,
    axis: int = 0, unsafe: bool = False, initial: Any = None,
) -> torch.Tensor:  # fmt: skip
    if offsets is None:
        is_whole = (lengths >= 0).all() & (lengths.sum(-1) == x.shape[axis]).all()
        torch._assert_async(is_whole | unsafe, "the lengths must add up to the size of the axis")
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    steps = torch.arange(x.shape[axis], device=x.device).expand(*offsets.shape[:-1], -1)
    trailing = (..., *[None] * (x.ndim - offsets.ndim))
    # One more segment at each end takes what lies outside the others.
    segments = torch.searchsorted(offsets.long(), steps.contiguous(), right=True)[trailing]
    neutral = {"max": -math.inf, "min": math.inf, "prod": 1}.get(reduce, 0)
    shape = *offsets.shape[:-1], offsets.shape[-1] + 1, *x.shape[offsets.ndim :]
    start = x.new_full(shape, neutral if initial is None else initial)
    how = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    totals = start.scatter_reduce(axis, segments.expand_as(x), x, how).narrow(
        axis, 1, offsets.shape[-1] - 1
    )
    counts = offsets.diff()[trailing]
    return (
        totals / (counts if initial is None else counts.clamp(min=1))
        if reduce == "mean"
        else totals
    )
