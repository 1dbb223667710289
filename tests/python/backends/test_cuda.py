"""CUDA output is compiled by the real compiler and inspected. Nothing here needs a GPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import tvm
from torch.export import Dim
from torch.utils import _pytree as pytree
from tvm import relax
from tvm.relax.frontend import torch as tvm_importer
from tvm.support import nvcc

import torch_relax_div as trd
from support import device_cases, op_samples
from support.cuda_builds import (
    ARCHITECTURES,
    PIPELINES,
    compile_to_ptx,
    cuda_source,
    inexact_instructions,
)
from support.harness import Function, export, translate
from support.marks import needs_nvcc

without_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="tests what happens without a GPU"
)
SM_90 = {"kind": "cuda", "arch": "sm_90"}


def ptx(mod, pipeline):
    return compile_to_ptx(cuda_source(mod, pipeline))


def case_source(name, pipeline):
    return cuda_source(trd.from_exported_program(device_cases.CASES[name]().export()), pipeline)


@needs_nvcc
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("name", [*device_cases.SWEEP, *device_cases.EDGES])
def test_the_division_family_is_ieee_under_fast_math(name, pipeline):
    assert not inexact_instructions(case_source(name, pipeline))


@needs_nvcc
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_what_is_fused_into_a_reduction_is_exact(pipeline):
    def fused(a, b):
        quotients = (a / b).floor().sum(), (a / (b + 1) >= 1).sum(), (a / (b + 2)).amax(1)
        return quotients, a.sin().sum(), a.log().mean(0), (a / (b + 3)) @ b.T / 3, a.softmax(1)

    source = cuda_source(translate(fused, torch.rand(2, 40, 600)), pipeline)
    assert not inexact_instructions(source)
    code = compile_to_ptx(source)
    assert "div.rn.f32" in code and "fma.rn.f32" in code
    assert not re.search(r"\b(div|sin|cos|lg2|tanh|sqrt)\.(approx|full)|\bdiv\.\S*ftz", code)


@needs_nvcc
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_no_elementary_function_is_a_fast_one(pipeline):
    mod = translate(device_cases.elementary, [torch.rand(9)])
    assert not inexact_instructions(source := cuda_source(mod, pipeline))
    assert not re.search(r"\b(div|sin|cos|lg2|tanh)\.(approx|full)", compile_to_ptx(source))


@needs_nvcc
def test_only_marked_modules_change():
    exported = export(lambda a, b: (a / b).sin(), torch.rand(2, 9))
    theirs, ours = (x.from_exported_program(exported) for x in (tvm_importer, trd))
    found = inexact_instructions(cuda_source(theirs, "plain"))
    assert found == {"div.approx.ftz.f32", "sin.approx.ftz.f32"}
    assert not inexact_instructions(cuda_source(theirs, "ours"))
    moved, untargeted = tvm.IRModule({"main": ours["main"]}), relax.get_pipeline("zero")(ours)
    for mod in (moved, untargeted):
        assert not inexact_instructions(cuda_source(mod, "plain"))


@needs_nvcc
def test_nvcc_takes_the_same_source():
    source = case_source("edges float32", "plain")
    with tvm.target.Target(SM_90):
        code = nvcc.compile_cuda(source, "ptx", compiler="nvcc").decode()
    assert "div.rn.f32" in code and "approx" not in code


@needs_nvcc
def test_float64_constants_keep_every_digit():
    x = torch.rand(9, dtype=torch.float64)
    source = cuda_source(translate(lambda x: (x * 1e-20, x / (1 / 3)), [x]), "plain")
    assert "0.333" not in source
    assert "0.0000" not in source
    mod = translate(lambda x: torch.nn.functional.softplus(x, 1 / 3), [x])
    assert "ldexp(" in cuda_source(mod, "plain")
    assert ".entry" in ptx(mod, "plain")


def test_8_bit_results_wrap():
    mod = translate(lambda a, b: (a + b).float(), torch.ones(2, 9, dtype=torch.uint8))
    assert "((uchar)(((int)" in cuda_source(mod, "plain")


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_empty_tensors_launch_nothing(pipeline):
    assert "__global__" not in cuda_source(
        translate(lambda x: x.float() // 2 + 1, [torch.ones(0, 3)]), pipeline
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
def test_narrow_products_avoid_the_schedule_that_crashes(dtype):
    mod = translate(torch.matmul, torch.ones(2, 256, 256, dtype=dtype))
    assert "mma_sync" not in cuda_source(mod, "plain")


def test_the_checks_read_one_flag_from_the_device():
    mod = trd.from_exported_program(device_cases.guards().export())
    before, _, branch = trd.get_pipeline(SM_90)(mod)["main"].script().partition("    if ")
    assert "read_if_cond" not in before
    assert branch.count("read_if_cond") == 2


# One model of each kind. `scripts/cuda_compile.py` compiles them all.
@needs_nvcc
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize(
    "name",
    ["unet", "dlrm", "bert_dynamic"],
)
def test_the_zoo_compiles(name, pipeline):
    assert not inexact_instructions(case_source(f"zoo {name}", pipeline))


OPERATORS = [
    "sort",
    "topk",
    "cumsum",
    "cummax",
    "logcumsumexp",
    "median",
    "searchsorted",
    "scatter_add",
    "scatter_reduce.amax",
    "index_put",
    "index_add",
    "gather",
    "nonzero",
    "unique",
    "histc",
    "argmax",
    "amax",
    "var_mean",
    "prod",
    "any",
    "digamma",
    "erfinv",
    "nn.functional.max_pool2d",
    "nn.functional.avg_pool2d",
    "nn.functional.conv_transpose2d",
    "nn.functional.grid_sample",
    "nn.functional.scaled_dot_product_attention",
    "log_softmax",
    "copysign",
    "frexp",
    "pow",
    "gcd",
    "bmm",
    "round.decimals_3",
    "as_strided",
]


@needs_nvcc
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("part", range(3))
def test_operators_compile(part, pipeline):
    calls = []
    for operator in map(op_samples.OPERATORS.get, OPERATORS[part::3]):
        dtype = torch.float32 if operator.supports_dtype(torch.float32, "cpu") else torch.int64
        samples = zip(range(8), operator.sample_inputs("cpu", dtype))
        calls.append(
            op_samples.Call(operator, max((s for _, s in samples), key=lambda s: s.input.numel()))
        )
    everything = Function(
        lambda *groups: [call.forward(*group) for call, group in zip(calls, groups)]
    )
    mod = translate(everything, [call.inputs() for call in calls])
    assert not inexact_instructions(cuda_source(mod, pipeline))


@without_gpu
def test_cross_compiling_saves_a_file_and_says_what_running_it_needs(tmp_path):
    class Stateful(torch.nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) // 3

    model, x = Stateful(64, 64), torch.ones(2, 64)
    model.register_buffer("calls", torch.zeros(()))
    run = trd.compile(model, (x,), dynamic_shapes=[{0: Dim("n")}], target=SM_90)
    run.save(tmp_path / "gpu.trd")
    for attempt in (lambda: run(x), lambda: trd.load(tmp_path / "gpu.trd")):
        with pytest.raises(RuntimeError, match="install an NVIDIA driver"):
            attempt()
    with pytest.raises(RuntimeError, match="name its architecture"):
        trd.compile(model, (x,), target="cuda")


def test_importing_changes_no_setting():
    program = """
import os, tvm, tvm.relax, torch
def state():
    compiler = tvm.get_global_func("tvm_callback_cuda_compile")
    operators = {x for x in tvm.ir.Op.list_op_names() if "torch_relax_div" not in x}
    return dict(os.environ), compiler.__chandle__(), operators
import torch._dynamo
before = state()
from torch_relax_div import *
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_device_check_in_two_steps_on_the_cpu(tmp_path):
    only = "sweep int8|edges float16|guards|zoo beam_step$|time int32"
    script = [sys.executable, Path(__file__).parents[3] / "scripts" / "device_check.py"]
    subprocess.run([*script, "build", tmp_path, "--device", "cpu", "--only", only], check=True)
    command = [*script, "run", tmp_path, "--no-inductor"]
    printed = subprocess.check_output(command, text=True)
    assert printed.count("matches eager") == 6
    assert "of copy bandwidth" in printed

    calls, expected = torch.load(tmp_path / "0.pt")
    torch.save(
        (calls, pytree.tree_map_only(torch.Tensor, torch.zeros_like, expected)), tmp_path / "0.pt"
    )
    assert "1 mismatches" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_one_source_serves_both_architectures(pipeline):
    x = torch.ones(80, 80, dtype=torch.float16)
    mod = translate(lambda x: (x @ x).softmax(1) // 2, [x])
    assert len({cuda_source(mod, pipeline, name) for name in ARCHITECTURES}) == 1
