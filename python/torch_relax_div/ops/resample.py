"""Interpolation and grid sampling, where torch has no decomposition."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ._prelude import aten, decomposition


def _triangle(distance: torch.Tensor) -> torch.Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: torch.Tensor) -> torch.Tensor:
    """Keys' kernel with a = -0.5, as in Pillow."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _lanczos(distance: torch.Tensor) -> torch.Tensor:
    return torch.where(distance < 3, distance.sinc() * (distance / 3).sinc(), 0)


def _antialiased(
    radius: int,
    kernel: Callable[[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    size: list[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> torch.Tensor:
    """Filters each axis in turn with a kernel that is stretched by the factor of shrinking."""
    if not x.is_floating_point():
        raise NotImplementedError("eager resizes integer images in fixed-point arithmetic")
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, outputs, given in ((-1, size[1], scales_w), (-2, size[0], scales_h)):
        inputs = x.shape[axis]
        if statically_known_true(inputs == outputs):
            continue
        if align_corners:
            scale: Any = (
                (inputs - 1) / torch.sym_max(outputs - 1, 1) * torch.sym_min(outputs - 1, 1)
            )
        else:
            scale = 1 / given if given else inputs / outputs
        stretch = torch.sym_max(scale, 1.0)
        centres = (
            torch.arange(outputs, dtype=result.dtype, device=x.device)[:, None] + 0.5
        ) * scale
        first = (centres - radius * stretch + 0.5).long().clamp(min=0)
        end = (centres + radius * stretch + 0.5).long().clamp(max=inputs)
        taps = first + torch.arange(2 * math.ceil(radius * stretch) + 1, device=x.device)
        weights = torch.where(taps < end, kernel(((taps - centres + 0.5) / stretch).abs()), 0)
        totals = weights.sum(1, keepdim=True)
        values = aten._unsafe_index(result.movedim(axis, -1), [None] * (x.ndim - 1) + [taps])
        terms = torch.where(taps < end, values * (weights / torch.where(totals == 0, 1, totals)), 0)
        result = terms.sum(-1).movedim(-1, axis)
    return result.to(x.dtype)


decomposition(aten._upsample_bilinear2d_aa.default)(partial(_antialiased, 1, _triangle))
decomposition(aten._upsample_bicubic2d_aa.default)(partial(_antialiased, 2, _cubic))
decomposition(aten._upsample_lanczos2d_aa.default)(partial(_antialiased, 3, _lanczos))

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


@decomposition(aten.grid_sampler_3d.default)
def grid_sampler_3d(
    x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align_corners: bool
) -> torch.Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    choices = []  # For each axis, the neighbours and their weights.
    for size, coordinates in zip(x.shape[2:], reversed(grid.to(wide).unbind(-1))):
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
        values = aten._unsafe_index(x.to(wide), [batch, None, *positions])
        weight: Any = math.prod(weight for _, weight in corner)
        result = result + torch.where(inside[..., None], values * weight[..., None], 0)
    return result.movedim(-1, 1).to(x.dtype)
