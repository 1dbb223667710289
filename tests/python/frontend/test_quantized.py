"""Programs that PT2E or quantisation-aware training made."""

import pytest
import torch
from torch import nn

from support.harness import check
from support.quantized import quantized_by_pt2e

quantized = torch.ops.quantized_decomposed
# Halves between two steps, the ends of the ranges, and what lies beyond them.
X = torch.cat([torch.arange(-300, 300) * 0.05, torch.tensor([1e9, -1e9, -0.0] * 4)]).view(-1, 3, 4)
SCALES, ZEROS = torch.tensor([0.1, 0.03, 1.7]), torch.tensor([0, -5, 9])


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(torch.int8, -127, 127), (torch.uint8, 0, 255), (torch.int32, -(2**20), 2**20)],
    ids=str,
)
def test_there_and_back_is_exact(dtype, low, high):
    limits = low, high, dtype

    def function(x, scale, zero):
        results = []
        for overload, parameters in (("default", (0.1, 3)), ("tensor", (scale, zero))):
            results += [getattr(quantized.quantize_per_tensor, overload)(x, *parameters, *limits)]
            back = getattr(quantized.dequantize_per_tensor, overload)
            results += [
                back(results[-1], *parameters, *limits, out_dtype=d) + 1 for d in (None, torch.half)
            ]
        for scales, zeros in ((SCALES, ZEROS), (SCALES.double() / 3, None)):
            results += [quantized.quantize_per_channel(x, scales, ZEROS, 1, *limits)]
            results += [quantized.dequantize_per_channel(results[-1], scales, zeros, 1, *limits)]
        return *results, *quantized.choose_qparams.tensor(x[:9] + 13, low, high, 1e-5, dtype)

    check(function, X, torch.tensor([0.3], dtype=torch.float64), torch.tensor([7]), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("limits", [(-128, 127), (0, 255), (-9, 999)], ids=str)
def test_fake_quantize_is_exact(dtype, limits):
    def function(x, wild):
        return (
            torch.fake_quantize_per_tensor_affine(wild, 0.1, 3, *limits),
            torch.fake_quantize_per_tensor_affine(x, SCALES[1:2], ZEROS[2:].int(), *limits),
            torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS.int().abs(), 1, *limits),
        )

    wild = torch.cat([X.flatten(), torch.tensor([torch.nan, torch.inf, -torch.inf])])
    check(function, X.to(dtype), wild.to(dtype), exact=True)


def test_learnt_scales_and_zero_points():
    def function(x, scales, zeros):
        return (
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[1:2], zeros[:1], 0, 15),
            torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros, 1, 0, 15, 0.1),
        )

    zeros = torch.tensor([2.5, -3.2, 17.0])
    check(function, X, SCALES, zeros, others=[(X, SCALES, zeros.roll(1))], exact=True)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_model(is_dynamic):
    layers = nn.Conv2d(3, 9, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(9 * 36, 5)
    x = torch.randn(2, 3, 6, 6)
    check(quantized_by_pt2e(nn.Sequential(*layers).eval(), (x,), is_dynamic), x)
