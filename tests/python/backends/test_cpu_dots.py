"""Products of narrow operands. An instruction that this processor lacks runs as its definition."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim
from tvm import DataType, relax, tirx
from tvm.target import Target

import torch_relax_div as trd
from support.harness import assert_matches, translate
from torch_relax_div.backends.cpu.machine import Machine
from torch_relax_div.backends.cpu.microkernels import DOTS, Dot

quantized = torch.ops.quantized_decomposed
HOST = Machine.of(trd.host_target())
INTEGER_DOTS = [dot for dot in DOTS if dot.weight == "int8"]
# A processor that takes each, and the instruction's name.
INSTRUCTIONS = {
    "avx512vnni": ({"mcpu": "cascadelake"}, "vpdpbusd"),
    "avx512bw": ({"mcpu": "skylake-avx512"}, "vpmaddwd"),
    "avxvnni": ({"mcpu": "alderlake"}, "vpdpbusd"),
    "avx2": ({"mcpu": "haswell"}, "vpmaddwd"),
    "dotprod": ({"mcpu": "neoverse-n1", "mtriple": "aarch64-linux-gnu"}, "sdot"),
    "avx512bf16": ({"mcpu": "znver4"}, "vdpbf16ps"),
}


def by_definition(dot, total, left, right):
    def element(word, dtype, n):
        bits = DataType(dtype).bits
        top = word.astype("int32") >> bits * n << 32 - bits
        if dtype == "bfloat16":
            return tirx.reinterpret("float32", top)
        return top >> 32 - bits & 255 if dtype == "uint8" else top >> 32 - bits

    for n in range(dot.steps):
        total += element(left, dot.left, n) * element(right, dot.weight, n)
    return total


@pytest.fixture
def uses(monkeypatch):
    """Makes the pipeline take a dot. It gives a list of the times that it was taken."""

    def use(dot):
        is_native = dot.feature in HOST.features and dot.vector_bytes == HOST.vector_bytes
        taken, add = [], Dot.add if is_native else by_definition
        fitting = replace(dot, vector_bytes=HOST.vector_bytes)
        monkeypatch.setattr(Machine, "dot", lambda _, x: fitting if x == dot.weight else None)
        monkeypatch.setattr(Dot, "add", lambda *args: taken.append(1) or add(*args))
        return taken

    return use


def codes(*shape, dtype=torch.int8):
    """A quarter of them are extreme, which would saturate a 16-bit sum."""
    info = torch.iinfo(dtype)
    return torch.randint(info.min - 40, info.max + 40, shape).clamp(info.min, info.max).to(dtype)


class Quantized(nn.Module):
    def __init__(self, operator, shape, zero, dtype=torch.int8):
        super().__init__()
        self.operator, self.zero, self.dtype = operator, zero, dtype
        self.register_buffer("weight", codes(*shape))
        self.register_buffer("scales", torch.rand(shape[0]) / 99)
        self.register_buffer("zeros", torch.zeros(shape[0], dtype=torch.int64))

    def forward(self, x):
        x = quantized.dequantize_per_tensor(x, 0.03, self.zero, 0, 127, self.dtype)
        parameters = self.scales, self.zeros, 0, -128, 127, torch.int8
        return self.operator(x, quantized.dequantize_per_channel(self.weight, *parameters)).relu()


def convolve(x, weight):
    return torch.conv2d(x, weight, stride=(1, 2), padding=(1, 2))


def named(dot):
    return dot.feature


@pytest.mark.parametrize("dot", INTEGER_DOTS, ids=named)
def test_integer_products_are_exact(dot, uses):
    taken, weights = uses(dot), [codes(depth, 37) for depth in (72, 7)]

    def function(a, b):
        return torch._int_mm(a, weights[0]), b.int() @ weights[1].int()

    inputs = [(codes(n, 72), codes(n, 7, dtype=torch.uint8)) for n in (9, 1, 50)]
    run = trd.compile(function, inputs[0], dynamic_shapes=[{0: Dim("n")}] * 2)
    for args in inputs:
        assert_matches(run(*args), function(*args), exact=True)
    assert taken


@pytest.mark.parametrize("dot", INTEGER_DOTS[2:], ids=named)
@pytest.mark.parametrize(("dtype", "zero"), [(torch.int8, -9), (torch.uint8, 200)], ids=str)
def test_a_convolution_of_dequantized_operands(dot, uses, dtype, zero):
    taken, model = uses(dot), Quantized(convolve, (21, 7, 3, 3), zero, dtype)
    x = codes(2, 7, 6, 9, dtype=dtype)
    assert_matches(trd.compile(model, (x,))(x), lambda: model(x))
    assert taken


@pytest.mark.parametrize("dot", INTEGER_DOTS[2:], ids=named)
@pytest.mark.parametrize(("dtype", "zero"), [(torch.int8, -9), (torch.uint8, 0)], ids=str)
def test_a_depthwise_convolution_adds_up_codes(dot, uses, dtype, zero):
    """A float32 sum of these terms would not cancel to 0."""

    def depthwise(x, weight):
        return torch.conv2d(x, weight, stride=(1, 2), padding=(1, 2), groups=21)

    uses(dot)
    model, x = Quantized(depthwise, (21, 1, 3, 3), zero, dtype), codes(2, 21, 6, 19, dtype=dtype)
    model.weight[:9, 0] = torch.tensor([[127, -90, 3], [55, -128, 71], [-13, 18, -43]])
    x[1] = 113
    run = trd.compile(model, (x,), dynamic_shapes=[{3: Dim.AUTO}])
    for image in (x, x[..., :4]):
        assert_matches(run(image), lambda image=image: model(image))
    assert not run(x)[1, :9, 1:-1, 1:-1].any()


@pytest.mark.parametrize("is_result", [False, True])
def test_codes_that_feed_a_convolution_and_more(uses, is_result):
    taken, layer = uses(INTEGER_DOTS[0]), Quantized(torch.conv2d, (8, 8, 1, 1), 0, torch.uint8)

    def function(x):
        steps = quantized.quantize_per_tensor(layer(x), 0.03, 0, 0, 255, torch.uint8)
        return layer(steps) + steps, steps if is_result else x

    x = codes(1, 8, 5, 7, dtype=torch.uint8)
    assert_matches(trd.compile(function, (x,))(x), lambda: function(x))
    assert taken


@pytest.mark.parametrize("change", ["none", "weight's zero", "far zero", "scales along depth"])
def test_only_what_integers_can_compute_is_given_to_them(uses, change):
    def transposed(x, weight):
        return convolve(x, weight.transpose(0, 1))

    taken = uses(INTEGER_DOTS[0])
    operator = transposed if change == "scales along depth" else convolve
    model, x = (
        Quantized(operator, (8, 8, 3, 3), 200 if change == "far zero" else 3),
        codes(1, 8, 5, 5),
    )
    model.zeros[2] = change == "weight's zero"
    assert_matches(trd.compile(model, (x,))(x), lambda: model(x))
    assert bool(taken) == (change == "none")


def test_bfloat16_layers(uses):
    taken = uses(DOTS[-1])
    model = nn.Sequential(nn.Conv1d(33, 45, 3, padding=1), nn.ReLU(), nn.Linear(67, 70)).bfloat16()
    x = torch.randn(2, 33, 67).bfloat16()
    assert_matches(trd.compile(model, (x,))(x), lambda: model(x))
    assert taken


@pytest.mark.parametrize("dot", DOTS, ids=named)
def test_each_compiles_to_its_instruction(dot):
    options, instruction = INSTRUCTIONS[dot.feature]
    if dot.weight == "int8":
        model, x = Quantized(nn.functional.linear, (64, 64), 3), codes(12, 64)
    else:
        model, x = nn.Linear(64, 64).bfloat16(), torch.ones(12, 64).bfloat16()
    target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", **options})
    built = relax.build(translate(model, [x]), target, relax_pipeline=trd.get_pipeline(target))
    assert instruction in built.mod.imports[0].inspect_source("s")
