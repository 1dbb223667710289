"""Grid sampling."""

import itertools
import math
from typing import Any

import torch

from ...dtypes import widened
from ..capture.decompose import torch_decomposition
from ._prelude import aten, decomposition

_NEAREST, _ZEROS, _REFLECTION = 1, 0, 2


def _source_position(
    grid: torch.Tensor, size: int, padding: int, align_corners: bool
) -> torch.Tensor:
    position = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if padding == _REFLECTION:
        low, span = (0.0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
        folded = (position - low).abs() % (2 * span)
        position = torch.minimum(folded, 2 * span - folded) + low
    return position if padding == _ZEROS else position.clamp(0, size - 1)


@decomposition(aten.grid_sampler_2d.default)
def grid_sampler_2d(x: torch.Tensor, grid: torch.Tensor, *options: Any) -> torch.Tensor:
    in_torch: Any = torch_decomposition(aten.grid_sampler_2d.default)
    return in_torch(*map(widened, (x, grid)), *options).to(x.dtype)


@decomposition(aten.grid_sampler_3d.default)
def grid_sampler_3d(
    x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align_corners: bool
) -> torch.Tensor:
    dtype, x, grid = x.dtype, widened(x), widened(grid)
    choices = []  # For each axis, the neighbours and their weights.
    for size, coordinates in zip(x.shape[2:], reversed(grid.unbind(-1))):
        position = _source_position(coordinates, size, padding, align_corners)
        low = position.floor()
        neighbours = [(low, low + 1 - position), (low + 1, position - low)]
        choices.append(
            [(position.round(), torch.ones_like(low))] if mode == _NEAREST else neighbours
        )
    batch = torch.arange(x.shape[0], device=x.device).view(-1, 1, 1, 1)
    result: Any = 0
    for corner in itertools.product(*choices):
        inside: Any = True
        for (position, _), size in zip(corner, x.shape[2:]):
            inside = (position >= 0) & (position < size) & inside
        positions = [torch.where(inside, position, 0).long() for position, _ in corner]
        values = aten._unsafe_index(x, [batch, None, *positions])
        weight: Any = math.prod(weight for _, weight in corner)
        result = result + torch.where(inside[..., None], values * weight[..., None], 0)
    return result.movedim(-1, 1).to(dtype)
