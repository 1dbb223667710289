"""Constant weights stay as narrow as the program holds them."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchao import quantization as ao

import torch_relax_div as trd
from support.harness import assert_matches
from torch_relax_div.backends.cpu import fold

ASYMMETRIC = ao.MappingType.ASYMMETRIC
# Each with the most bits that it may take for a weight, scales included.
CONFIGS = {
    "plain": (None, 32),
    "int8": (ao.Int8WeightOnlyConfig(), 8.5),
    "int8 groups": (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), 9),
    "int8 activations": (ao.Int8DynamicActivationInt8WeightConfig(), 8.5),
    "int4": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0), ASYMMETRIC), 4.5),
    "int4 groups": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), 5),
    "int4 offsets": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(16), ASYMMETRIC), 6.5),
}


def assert_narrow_and_right(model, dtype, depth, bits, weights):
    x = torch.randn(9, depth).to(dtype)
    run = trd.compile(torch.export.export(model, (x,), dynamic_shapes=[{0: Dim("n")}]))
    for rows in (1, 2, 250):
        x = torch.randn(rows, depth).to(dtype)
        assert_matches(run(x), lambda: model(x))
    assert sum(x.nbytes for x in run._build.weights()) * 8 <= bits * weights + 800


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.float32) for name in CONFIGS),
        *((name, torch.bfloat16) for name in ("plain", "int8", "int4 groups")),
        ("plain", torch.float16),
    ],
    ids=str,
)
def test_a_linear_layer(name, dtype):
    (config, bits), model = CONFIGS[name], nn.Sequential(nn.Linear(192, 75, False), nn.ReLU())
    model.to(dtype)
    if config:
        ao.quantize_(model, config)
    assert_narrow_and_right(model, dtype, 192, min(bits, dtype.itemsize * 8), 192 * 96)


class Unsigned(nn.Module):
    def __init__(self, depth, top, scales):
        super().__init__()
        self.register_buffer("codes", torch.randint(0, top, (depth, 16), dtype=torch.uint8))
        self.register_buffer("scales", torch.rand(scales, 16))

    def forward(self, x):
        groups = len(self.codes) // len(self.scales)
        return x @ ((self.codes.float() - 8) * self.scales.repeat_interleave(groups, 0)) + 1


@pytest.mark.parametrize(
    ("depth", "top", "scales", "bits"),
    [(64, 16, 2, 5), (9000, 256, 9, 8.1), (60, 16, 5, 32), (64, 16, 16, 32)],
)
def test_weights_that_a_program_unpacks_itself(depth, top, scales, bits):
    assert_narrow_and_right(Unsigned(depth, top, scales), torch.float32, depth, bits, depth * 16)


def test_a_scale_that_is_not_finite_meets_each_code():
    model = Unsigned(64, 16, 2)
    model.codes[:32, 3], model.codes[5, 3], model.scales[0, 3] = 9, 8, torch.inf
    x = torch.ones(1, 64)
    assert_matches(trd.compile(model, (x,))(x), lambda: model(x))


def test_scales_that_take_turns_are_not_taken_for_groups():
    class Interleaved(Unsigned):
        def forward(self, x):
            return x @ (self.codes.view(-1, 2, 16) * self.scales).view(64, 16)

    assert_narrow_and_right(Interleaved(64, 16, 2), torch.float32, 64, 32, 64 * 16)


def test_int4_weights_meet_rows_of_any_magnitude():
    model = nn.Sequential(nn.Linear(64, 40, False))
    ao.quantize_(model, CONFIGS["int4 groups"][0])
    run = trd.compile(model, (x := torch.randn(1, 64),))
    for row in (x * 1e-36, x * 1e36, x.index_fill(1, torch.tensor(3), torch.inf)):
        assert_matches(run(row), lambda: model(row))


VIEWS = {
    "transposed": lambda w: w.T[:40, :67],
    "strided, from an offset": lambda w: w[3:83:2, 5:72],
    "flipped": lambda w: w[:40, :67].flip(0, 1),
    "expanded": lambda w: w[7:8, :67].expand(40, 67),
    "reshaped": lambda w: w.view(-1)[11 : 11 + 40 * 67].view(67, 40).T,
    "reshaped after a slice": lambda w: w[:67, :40].reshape(40, 67),
    "rolled": lambda w: w[:40, :67].roll(9, 1),
    "batched": lambda w: w[:80, :67].view(40, 2, 67).transpose(0, 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_views_of_a_weight_are_packed_as_they_read(dtype, target):
    weight, x = torch.randint(-3, 4, (90, 75)).to(dtype), torch.randint(-2, 3, (5, 40)).to(dtype)

    def products(x):
        return [x @ view(weight) for view in VIEWS.values()]

    assert all(map(torch.equal, trd.compile(products, (x,), target=target)(x), products(x)))


def test_a_plain_weight_needs_no_kernel_to_pack_it(monkeypatch):
    monkeypatch.setattr(fold, "_compiled", lambda *_: pytest.fail("a kernel was compiled"))
    layers = nn.Conv2d(3, 20, 2), nn.Conv2d(20, 20, 3, groups=20), nn.Conv2d(20, 70, 3)
    model, x = nn.Sequential(*layers, nn.Linear(9, 11)), torch.randn(2, 3, 14, 14)
    assert_matches(trd.compile(model, (x,))(x), lambda: model(x))
