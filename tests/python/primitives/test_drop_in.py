"""Each step that works on the output of TVM's importer works on ours, and gives eager's answer."""

import copy
import logging
import pickle
import re
import subprocess
import sys
from functools import cache

import pytest
import torch
import tvm
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree
from tvm import relax
from tvm.relax.frontend import torch as tvm_importer
from tvm.s_tir import meta_schedule

import torch_relax_div as trd
from support import zoo
from support.harness import assert_matches, build, export, runner, to_torch, to_tvm, translate
from support.marks import exhaustive
from support.tvm_steps import GENERATORS, PARTITIONERS, REWRITES, offloaded, without_libraries

# MobileNet's 52 layers take long to build. `-m exhaustive` runs it too.
BUILT = ["resnet", "bert", "llama", *exhaustive(["mobilenet_v2"])]


@cache
def case(name):
    made = zoo.MODELS[name]()
    return made.module, made.args, export(made.module, made.args)


@cache
def imported(name, importer=trd):
    return importer.from_exported_program(case(name)[2])


def assert_is_eagers(run, name):
    model, args, _ = case(name)
    assert_matches(run(*args), lambda: model(*args))


@pytest.mark.parametrize("library", PARTITIONERS)
@pytest.mark.parametrize("name", BUILT)
def test_we_offload_no_less(name, library):
    ours, theirs = (
        offloaded(PARTITIONERS[library](imported(name, x).clone())) for x in (trd, tvm_importer)
    )
    assert ours.products_left <= theirs.products_left
    assert ours.regions <= theirs.regions * 1.1


@pytest.mark.parametrize("library", ["cublas", "tensorrt", "clml"])
@pytest.mark.parametrize("name", ["resnet", "bert", *exhaustive(["llama", "mobilenet_v2"])])
def test_a_partitioned_module_is_the_same_program(name, library):
    assert_is_eagers(build(without_libraries(PARTITIONERS[library](imported(name).clone()))), name)


@pytest.mark.parametrize("name", BUILT)
def test_rewrites(name):
    assert_is_eagers(build(tvm.transform.Sequential(list(REWRITES.values()))(imported(name))), name)


def test_pooling_and_norms_in_another_layout():
    layers = (
        nn.Conv2d(4, 8, 3),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(2),
        nn.GroupNorm(2, 8),
        nn.AvgPool2d(2, 1, 1),
        nn.AdaptiveAvgPool2d(2),
    )
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 4, 9, 12)
    mod = REWRITES["layout"](translate(model, [x]))
    assert mod.script().count(' layout="NHWC"') == 3
    assert_matches(build(mod)(x), lambda: model(x))


@pytest.mark.parametrize("name", BUILT)
def test_mixed_precision_is_as_close_as_eagers_float16(name):
    model, args, _ = case(name)
    (actual,) = build(relax.transform.ToMixedPrecision()(imported(name)))(*args)
    with torch.no_grad():
        (expected,) = model(*args)
        (halves,) = copy.deepcopy(model).half()(
            *(x.half() if x.is_floating_point() else x for x in args)
        )
    assert 0 < (actual - expected).norm() <= 2 * (halves - expected).norm()


@pytest.mark.parametrize("name", BUILT)
def test_lifted_parameters(name):
    mod = trd.from_exported_program(case(name)[2], keep_params_as_input=True)
    mod, parameters = relax.frontend.detach_params(mod)
    executable = relax.build(relax.transform.LiftTransformParams()(mod), "llvm")
    transform = relax.VirtualMachine(executable, tvm.cpu())["main_transform_params"]
    weights = to_torch(transform([to_tvm(to_torch(x)) for x in parameters["main"]]))
    assert_is_eagers(lambda *inputs: runner(executable)(*inputs, *weights), name)


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        (y,) = pytree.tree_leaves(self.model(x))
        return (y * y).sum()


def adjoint(model, args, dynamic_shapes=None):
    """Gives the loss, and its gradient for each parameter."""
    mod = translate(
        model, args, dynamic_shapes, keep_params_as_input=True, unwrap_unit_return_tuple=True
    )
    mod = relax.transform.DecomposeOpsForInference()(relax.frontend.detach_params(mod)[0])
    mod = relax.transform.Gradient("main", list(mod["main"].params[len(args) :]))(mod)
    mod["main"] = mod["main_adjoint"].with_attr("global_symbol", "main")
    del mod["main_adjoint"]
    run = build(mod)
    return lambda *inputs: run(*inputs, *model.parameters())


def assert_gradients(run, model, args):
    (loss, gradients), expected = run(*args), model(*args)
    torch.testing.assert_close(loss, expected.detach())
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, list(model.parameters())))


def test_the_gradient_of_a_resnet():
    model, args, _ = case("resnet")
    model, args = Loss(copy.deepcopy(model).double()), [x.double() for x in args]
    assert_gradients(adjoint(model, args), model, args)


def test_a_gradient_keeps_the_run_time_checks():
    model = Loss(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3), nn.ReLU()))
    words = torch.tensor([0, 4, 2])
    run = adjoint(model, [words], [{0: Dim("n", max=4)}])
    assert_gradients(run, model, [words])
    with pytest.raises(IndexError):
        run(words + 1)
    with pytest.raises(ValueError, match="at most 4"):
        run(words.repeat(2))


@pytest.mark.parametrize("target", GENERATORS)
@pytest.mark.parametrize("name", ["resnet", "bert", *exhaustive(["llama", "mobilenet_v2"])])
def test_code_generation(name, target):
    if target == "webgpu" and name in ("bert", "llama"):  # WGSL has no int64 for their tokens.
        for importer in (trd, tvm_importer):
            with pytest.raises(RuntimeError, match="i64"):
                GENERATORS[target](imported(name, importer))
        return
    executable = GENERATORS[target](imported(name))
    if target == "c":
        assert_is_eagers(runner(executable.jit()), name)
    else:
        kernels = [y.inspect_source() for x in executable.mod.imports for y in x.imports]
        assert kernels
        assert not re.search(r"\b(double|f64|tanhf|powf)\b", "".join(kernels))


TUNED = tvm.target.Target({"kind": "llvm", "num-cores": 1})


def test_tuning_tasks_build_in_a_process_without_this_package():
    mod = relax.get_pipeline("zero")(imported("bert"))
    tasks = meta_schedule.relax_integration.extract_tasks(mod, TUNED)
    assert any("matmul" in task.task_name and "gelu" in task.task_name for task in tasks)
    program = (
        "import pickle, sys, tvm\nfor x in pickle.load(sys.stdin.buffer): tvm.tirx.build(x, 'llvm')"
    )
    kernels = pickle.dumps([task.dispatched[0] for task in tasks])
    subprocess.run([sys.executable, "-c", program], input=kernels, check=True)


# MetaSchedule takes a minute to import its tensor intrinsics, and its own builder does that again.
@pytest.mark.parametrize("name", exhaustive(["resnet", "mobilenet_v2", "bert", "llama"]))
def test_a_short_tuning_run(name, tmp_path):
    logging.getLogger("tvm.s_tir.meta_schedule").handlers.clear()  # It fails on pytest's own.
    mod = relax.get_pipeline("zero")(imported(name))
    builder = meta_schedule.builder.LocalBuilder(
        f_build=lambda x, target, _: tvm.tirx.build(
            tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(True)(x), target
        )
    )
    options = {"builder": builder, "cost_model": "random", "strategy": "replay-trace"}
    database = meta_schedule.relax_integration.tune_relax(
        mod, {}, TUNED, str(tmp_path), 4, num_trials_per_iter=1, **options
    )
    seconds = [max(map(float, x.run_secs)) for x in database.get_all_tuning_records()]
    assert len(seconds) == 4
    assert max(seconds) < 1e9  # What a failed trial is given.
    with TUNED, database:
        assert_is_eagers(build(relax.transform.MetaScheduleApplyDatabase()(mod)), name)
