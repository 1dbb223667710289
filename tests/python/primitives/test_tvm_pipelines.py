"""Our modules go through TVM's own passes like any other."""

import pickle

import pytest
import torch
import tvm
from torch import nn
from torch.export import Dim
from tvm import relax, tirx

import torch_relax_div as trd
from support.harness import assert_matches, build, runner, to_torch, to_tvm, translate
from torch_relax_div.ir.function import collect
from torch_relax_div.ir.kernels import reductions


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 4, 1),
        )
        self.table, self.norm, self.head = nn.Embedding(5, 36), nn.LayerNorm(36), nn.Linear(36, 7)

    def forward(self, image, a, b):
        x = self.features(image).flatten(1) + self.table(a // b)
        return self.head(self.norm(x)).softmax(-1), x // 0.25


INPUTS = torch.randn(2, 3, 6, 6), torch.tensor([8, 3]), torch.tensor([2, 2])


@pytest.fixture(scope="module")
def model():
    return Network().eval()


@pytest.fixture(scope="module", params=["static", "dynamic"])
def mod(request, model):
    shapes = [{0: Dim("batch", max=8)}] * 3 if request.param == "dynamic" else None
    return translate(model, INPUTS, shapes)


def assert_works(run, model):
    assert_matches(run(*INPUTS), lambda: model(*INPUTS))
    with pytest.raises(ZeroDivisionError):
        run(*INPUTS[:2], torch.tensor([2, 0]))


def test_a_module_can_be_pickled(mod, model):
    assert_works(build(pickle.loads(pickle.dumps(mod))), model)


def test_tvm_compile(mod, model):
    assert_works(runner(tvm.compile(mod, "llvm")), model)


PASSES = {
    "zero": relax.get_pipeline("zero"),
    "decompose": relax.transform.DecomposeOpsForInference(),
    "layout": relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]}),
    "fold": relax.transform.FoldConstant(),
    "canonicalize": relax.transform.CanonicalizeBindings(),
    "common_subexpressions": relax.transform.EliminateCommonSubexpr(),
}


@pytest.mark.parametrize("how", ["plain", "tuned"])
@pytest.mark.parametrize("name", PASSES)
def test_after_a_pass(name, how, mod, model):
    assert_works(build(PASSES[name](mod), how), model)


def test_the_default_pipeline(mod, model):
    assert_works(build(mod, "fused"), model)


@pytest.mark.parametrize("ours", [False, True])
def test_lifted_parameters(model, ours):
    mod, parameters = relax.frontend.detach_params(
        translate(model, INPUTS, keep_params_as_input=True)
    )
    target = trd.host_target()
    if ours:
        executable = relax.build(
            mod, target, relax_pipeline=trd.get_pipeline(target, lift_params=True)
        )
    else:
        executable = relax.build(relax.transform.LiftTransformParams()(mod), target)
    transform = relax.VirtualMachine(executable, tvm.cpu())["main_transform_params"]
    weights = to_torch(transform([to_tvm(to_torch(x)) for x in parameters["main"]]))
    assert_works(lambda *inputs: runner(executable)(*inputs, *weights), model)


def test_a_product_is_not_fused_with_a_choice_that_metaschedule_would_not_inline():
    mod = translate(lambda x, y: x @ x + torch.where(y > 0, y, -9), [*torch.randn(2, 4, 4)])
    kernels = relax.get_pipeline("zero")(mod).functions.values()
    (product,) = (x for x in kernels if isinstance(x, tirx.PrimFunc) and reductions(x))
    assert not collect(product.body, tirx.Select)
