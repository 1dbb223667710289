"""A repeated layer is lowered and written once. One that only looks alike is told apart."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import torch_relax_div as trd
from support.harness import called_kernels, check, translate
from support.quantized import quantized_by_pt2e
from torch_relax_div.backends.cpu import lower
from torch_relax_div.primitives.lowering import Lowering

_seeded = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(16, 16, 3, 3, generator=_seeded)
CODES = torch.randint(8, (16, 16), generator=_seeded, dtype=torch.int8)
SCALES = torch.rand(16, 1, generator=_seeded)
STEPS = torch.arange(1, 17)

# Each is applied to two settings in one program. The tensors of both have the same shapes.
EXACT = {
    "sign of zero": (lambda x, y, n: 1 / (x * n), 0.0, -0.0),
    "sign of a fill": (lambda x, y, n: 1 / F.pad(x, (1, 1), value=n), 0.0, -0.0),
    "sign of a slope": (lambda x, y, n: 1 / F.leaky_relu(x, n), 0.0, -0.0),
    "number": (lambda x, y, n: x // n, 0.3, 0.7),
    "one operand twice": (lambda x, y, n: x * (y if n else x), False, True),
    "order of operands": (lambda x, y, n: x - y * x if n else y - y * x, False, True),
    "side of padding": (lambda x, y, n: F.pad(x, n), (2, 0), (0, 2)),
    "slice": (lambda x, y, n: x[:, n : n + 4] + 1, 0, 3),
    "turn": (lambda x, y, n: x.transpose(n, 3) + y, 1, 2),
    "axis": (lambda x, y, n: x.amax(n), 2, 3),
    "extremum": (lambda x, y, f: f(x, 1), torch.amax, torch.amin),
    "window": (lambda x, y, n: F.max_pool2d(x, n, 1, n // 2), 3, 5),
    "divisors": (lambda x, y, n: (x * 99).long().clamp(max=0) // n, STEPS, -STEPS),
    "positions": (lambda x, y, n: x[:, n], STEPS - 1, -STEPS),
}
CLOSE = {
    "dilation": (lambda x, y, n: F.conv2d(x, WEIGHT, None, 2, n, n), 1, 2),
    "weight": (lambda x, y, n: F.conv2d(x, n, padding=1).relu(), WEIGHT, WEIGHT.flip(0)),
    "layout": (lambda x, y, f: f(x) * 2 + y, torch.sin, lambda x: F.conv2d(x, WEIGHT, padding=1)),
    "statistics": (lambda x, y, n: F.batch_norm(x, n, n, n, n), STEPS / 2, STEPS / 3),
    "epsilon": (lambda x, y, n: F.group_norm(x, 4, eps=n), 1e-5, 1.0),
    "batch": (lambda x, y, n: x @ y.transpose(1, n), 2, 3),
    "zero point": (lambda x, y, n: F.linear(x, (CODES - n) * SCALES), 1, 2),
    "format": (lambda x, y, n: F.linear(x, n * SCALES), CODES - 4, CODES + 4),
    "causal": (lambda x, y, n: F.scaled_dot_product_attention(x, y, y, is_causal=n), False, True),
    "scale": (lambda x, y, n: F.scaled_dot_product_attention(x, y, y, scale=n), 0.5, 0.25),
    "direction": (lambda x, y, f: f(x.flatten(2)).imag, torch.fft.fft, torch.fft.ifft),
}


@pytest.mark.parametrize("name", EXACT | CLOSE)
def test_layers_that_only_look_alike(name):
    layer, first, second = (EXACT | CLOSE)[name]
    inputs = [torch.randn(2, 16, 16, 16) for _ in range(6)]

    def function(a, b, c, d, e, f):
        return layer(a, b, first), layer(c, d, second), layer(e, f, first)

    check(function, *inputs, builds=["tuned"], exact=name in EXACT)


def test_a_rule_that_looks_at_where_its_operand_came_from():
    def function(x, y, bias):
        return y + bias, F.linear(x, y, bias), torch.var(x.float(), 0), torch.var(y.float(), 1)

    check(function, *(torch.randn(n).bfloat16() for n in ([9, 9], [9, 9], [9])), builds=["tuned"])


def test_equal_layers_write_to_their_own_parts_of_a_concatenation():
    layers = nn.ModuleList(nn.Conv2d(4, 8, 1) for _ in range(4))

    def function(x):
        return torch.cat([layer(x).relu() for layer in layers], 1).sum(3)

    x, others = torch.randn(2, 4, 5, 6), [[torch.randn(3, 4, 5, 6)]]
    assert len(set(called_kernels(function, x)[:4])) == 1
    check(function, x, builds=["tuned"], dynamic_shapes=[{0: Dim.DYNAMIC}], others=others)


def residual():
    return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())


def mixer():
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Softmax(1))


@pytest.mark.parametrize(("layer", "shape"), [(residual, (1, 16, 12, 12)), (mixer, (2, 9, 16))])
def test_more_layers_take_no_more_kernels_to_write(layer, shape, monkeypatch):
    counts = []

    def counted(function, which):
        def call(*args):
            counts[-1][which] += 1
            return function(*args)

        return call

    monkeypatch.setattr(lower, "_write_kernel", counted(lower._write_kernel, 0))
    monkeypatch.setattr(Lowering, "call_kernel", counted(Lowering.call_kernel, 1))
    for depth in (3, 6):
        counts.append([0, 0])
        model = nn.Sequential(*(layer() for _ in range(depth))).eval()
        trd.get_pipeline()(translate(model, [torch.randn(shape)]))
    assert counts[0] == counts[1]
    assert math.prod(counts[0]) > 0


def test_quantised_layers_share_a_kernel_whatever_their_scales():
    x = torch.randn(1, 16, 6, 6)
    layers = (nn.Sequential(nn.Conv2d(16, 16, 1), nn.ReLU()) for _ in range(6))
    model = quantized_by_pt2e(nn.Sequential(*layers).eval(), (x,))
    convolutions = [name for name in called_kernels(model, x) if "conv" in name]
    assert len(convolutions) == 6
    assert len(set(convolutions)) <= 3  # The first and the last may have their own.
