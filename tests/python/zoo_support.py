"""What the tests of the zoo share."""

import torch
import transformers.integrations.moe  # noqa: F401  (defines the operator below)

import torch_relax_div as trd
from harness import assert_matches


def grouped_mm(x, weights, offsets):
    """Multiplies each row by the weights of its group. Rows after the last group are zero."""
    groups = torch.searchsorted(offsets, torch.arange(x.shape[0], device=x.device), right=True)
    products = (x[:, None] @ weights[groups.clamp(max=len(weights) - 1)])[:, 0]
    return torch.where(groups[:, None] < len(weights), products, 0)


def register_grouped_mm():
    trd.decomposition(torch.ops.transformers.grouped_mm_fallback)(grouped_mm)


def assert_model_matches(actual, expected):
    """Rounding error grows with a model's depth, so it is judged against the largest output."""
    for got, wanted in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        if not wanted.is_floating_point():
            assert_matches(got, wanted)
            continue
        share = 4 * torch.finfo(wanted.dtype).eps if wanted.itemsize == 2 else 1e-4
        assert_matches(got, wanted, rtol=0, atol=share * wanted.abs().max().item())
