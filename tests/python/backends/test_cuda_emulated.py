"""CUDA source, run on the CPU by `cuda_emulator` and compared with eager."""

import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from tvm.relax.frontend import torch as tvm_importer

from support import cuda_emulator, device_cases
from support.cuda_builds import PIPELINES, compile_to_ptx, emulated_differences
from support.cuda_emulator import emulate
from support.harness import assert_matches, export, translate
from support.marks import needs_nvcc
from torch_relax_div.primitives.cuda import launches

pytestmark = needs_nvcc


def assert_emulates(function, calls, dynamic_shapes=None, exact=False):
    """Gives the PTX, so that the real compiler has accepted the same source."""
    sources = []
    run = emulate(translate(function, calls[0], dynamic_shapes), "ours", sources.append)
    for args in calls:
        assert_matches(run(*args), function(*args) if exact else partial(function, *args))
    return compile_to_ptx(*sources)


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize(
    "name",
    [
        "guards",
        "edges int8",
        "edges scatter",
        "fused bool",
        "fused shapes",
        "fused thin",
        "fused sums",
    ],
)
def test_a_device_case(name, pipeline):
    assert not emulated_differences(device_cases.CASES[name](), pipeline)


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("name", ["edges float32", "edges bfloat16", "edges subnormal"])
def test_subnormals_survive_flushing(name, pipeline):
    assert not emulated_differences(device_cases.CASES[name](), pipeline, flushes=True)


def test_the_emulator_flushes_what_is_not_marked():
    tiny = torch.tensor([1e-40])
    theirs = tvm_importer.from_exported_program(export(lambda x: x + x, [tiny]))
    assert [emulate(theirs, "plain", flushes=x)(tiny)[0] > 0 for x in (False, True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_grid_in_pieces_gives_the_same(pipeline, monkeypatch):
    def program(a, b):
        return a @ b, a.softmax(2), a.half() @ b.half(), a.cumsum(1), a.long() // 2

    monkeypatch.setattr(launches, "_MOST_BLOCKS", dict.fromkeys(launches._MOST_BLOCKS, 2))
    args = whole_numbers(torch.float32, (3, 70, 16), (3, 16, 130))
    run = emulate(translate(program, args, [{1: Dim("n")}, None]), pipeline)
    assert_matches(run(*args), lambda: program(*args))


def whole_numbers(dtype, *shapes):
    return [torch.randint(-3, 4, shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_products_use_tensor_cores(dtype):
    def products(x, weight, a, b):
        return F.linear(x, weight, weight[:, 0]), a @ b

    calls = [
        whole_numbers(dtype, (2, n, 40), (72, 40), (3, 17, 35), (3, 35, 70)) for n in (35, 1, 0)
    ]
    calls[0][2][1, 3, 34], calls[0][3][2, 0, 69] = math.inf, math.nan
    code = assert_emulates(products, calls, ({1: Dim("n")}, None, None, None), exact=True)
    assert "wmma.mma.sync" in code
    assert "fma.rn" not in code


def test_float32_products_follow_the_tf32_switch():
    args = whole_numbers(torch.float32, (70, 36), (36, 19))
    assert "tf32" not in assert_emulates(lambda a, b: [a @ b], [args], exact=True)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert "tf32" in assert_emulates(lambda a, b: [a @ b], [args], exact=True)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


def test_convolutions_are_tiled():
    def convolutions(x, weight):
        return (
            F.conv2d(x, weight, weight[:, 0, 0, 0], (2, 1), (1, 2), (1, 2)).relu(),
            F.conv2d(x, weight[:, :, :1, :1]),
            F.conv1d(x[:, :, 0], weight[:, :, 0], padding=1),
        )

    calls = [whole_numbers(torch.float32, (n, 5, 9, 8), (20, 5, 3, 2)) for n in (2, 3)]
    for dynamic_shapes in (None, ({0: Dim("n", max=9)}, None)):
        code = assert_emulates(convolutions, calls[: 1 + bool(dynamic_shapes)], dynamic_shapes)
        assert code.count(".shared .align") == 6


def test_a_block_of_threads_sorts_and_sums_a_row():
    def rows(x):
        top = x.topk(3).values
        running = x.nan_to_num().cumsum(1), (x.T.nan_to_num().long() << 60).cumsum(0)
        return *x.sort(stable=True), *x.sort(descending=True, stable=True), top, *running

    calls = [[torch.randint(-9, 9, (2, n)).float()] for n in (1500, 3, 256, 257)]
    calls[0][0][0, [5, 900]] = math.nan
    assert "bar.sync" in assert_emulates(rows, calls, ({1: Dim("n", min=3)},), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8, torch.int64], ids=str)
def test_pointwise_kernels_move_vectors(dtype):
    def pointwise(a, b):
        return a // (b.abs() + 1), a * b[0] + a.T.flip(0).T, a > b

    code = assert_emulates(pointwise, [whole_numbers(dtype, (130, 12), (130, 12))], exact=True)
    assert ("ld.global.nc.u32" if dtype.itemsize == 1 else "ld.global.nc.v") in code


def test_a_ragged_grid_stays_inside_its_tensors():
    program = """
import torch, torch_relax_div as trd
from support.cuda_emulator import emulate
from support.function_module import Function
x = torch.ones(5, 12)
mod = trd.from_exported_program(torch.export.export(Function(lambda x: x + x), (x,)))
print(emulate(mod, "ours")(x)[0].sum().item())
"""
    command = [sys.executable, cuda_emulator.__file__, "-c", program]
    printed = subprocess.check_output(command, cwd=Path(cuda_emulator.__file__).parents[1])
    assert float(printed) == 120


def test_float8_keeps_its_bits():
    def program(x):
        return x[4:].clone(), x.float().to(torch.float8_e5m2).float()

    x = torch.arange(256).byte().view(torch.float8_e4m3fn)
    moved, cast = emulate(translate(program, [x]), "ours", compile_to_ptx)(x)
    assert_matches((moved.view(torch.uint8), cast), (x[4:].view(torch.uint8), program(x)[1]))
