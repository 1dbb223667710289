"""AArch64 and older x86 processors, under an emulator."""

import zipfile

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torchao import quantization as ao

import torch_relax_div as trd
from support import device_cases
from support.c_driver import ARM, CModel
from support.harness import assert_matches, strided
from support.marks import exhaustive, needs_arm
from support.quantized import quantized_by_pt2e
from torch_relax_div.api import cli
from torch_relax_div.runtime.processor import architecture

pytestmark = [needs_arm, pytest.mark.skipif(architecture() != "x86_64", reason="it cross-compiles")]
QUICK = [
    *device_cases.EDGES,
    "sweep int64",
    "sweep float32",
    "edges subnormal",
    "zoo llama",
    "zoo resnet",
]


def assert_runs_on_arm(module, calls, path, dynamic_shapes=None, exact=False):
    trd.compile(
        torch.export.export(module, calls[0], dynamic_shapes=dynamic_shapes), target=ARM
    ).save(path)
    with CModel(path, "arm") as run, torch.no_grad():
        for args in calls:
            given = list(map(strided, args)) if exact else args
            assert_matches(run(*args), lambda: pytree.tree_leaves(module(*given)), exact)


@pytest.mark.parametrize(
    "name",
    [
        *QUICK,
        *exhaustive(
            x
            for x in device_cases.CASES
            if x not in QUICK and x.split()[0] in ("sweep", "fused", "zoo")
        ),
    ],
)
def test_a_case_on_arm(name, tmp_path):
    case = device_cases.CASES[name]()
    assert_runs_on_arm(
        case.module, case.calls, tmp_path / "arm", case.dynamic_shapes, case.is_exact
    )


def test_the_microkernels_on_arm(tmp_path):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.narrow = nn.ModuleList(nn.Linear(64, 40) for _ in range(3))
            ao.quantize_(self.narrow[0], ao.Int8WeightOnlyConfig())
            ao.quantize_(self.narrow[1], ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
            self.half_layer, self.lstm = nn.Linear(64, 40).bfloat16(), nn.LSTM(64, 24)
            self.images = nn.Sequential(nn.Conv2d(16, 20, 3), nn.Conv2d(20, 20, 5, 1, 2, groups=20))
            self.register_buffer("codes", torch.randint(-128, 128, (64, 37), dtype=torch.int8))

        def forward(self, x):
            heads = x.reshape(1, 2, -1, 32)
            return (
                [layer(rows) for layer in self.narrow for rows in (x, x[:1])],
                (self.half_layer(x.bfloat16()), self.lstm(x[:5, None])[0]),
                self.images(x.reshape(1, 16, 10, 10)),
                torch._int_mm((x * 30).to(torch.int8), self.codes),
                [
                    nn.functional.scaled_dot_product_attention(q, heads, heads)
                    for q in (heads, heads[:, :, :1])
                ],
            )

    assert_runs_on_arm(Layers().eval(), [(torch.randn(25, 64).clamp(-4, 4),)], tmp_path / "arm")
    with pytest.raises(RuntimeError, match=r"this processor lacks \(.*dotprod"):
        CModel(tmp_path / "arm", "arm", "cortex-a72")
    for attempt in (CModel, trd.load):
        with pytest.raises(RuntimeError, match="built for aarch64, not x86_64"):
            attempt(tmp_path / "arm")


def test_an_int8_convolution_on_arm(tmp_path):
    args = (torch.randn(2, 7, 6, 9),)
    model = quantized_by_pt2e(nn.Sequential(nn.Conv2d(7, 21, 3, padding=1)).eval(), args)
    assert_runs_on_arm(model, [args], tmp_path / "arm")


def test_a_missing_cross_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="needs aarch64-linux-gnu-gcc on the path"):
        trd.compile(torch.sin, (torch.ones(3),), target=ARM).save(tmp_path / "arm")
    assert not list(tmp_path.iterdir())


def test_one_file_serves_several_processors(tmp_path):
    model = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 50))
    ids, path = torch.arange(40), tmp_path / "fleet"
    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "model.pt2")
    levels = [f'--target={{"kind": "llvm", "mcpu": "x86-64{x}"}}' for x in ("-v3", "", "-v4")]
    arm = f"--target={str(ARM).replace(chr(39), chr(34))}"
    assert (
        cli.main(
            ["build", str(tmp_path / "model.pt2"), "-o", str(tmp_path / "built"), *levels, arm]
        )
        == 0
    )
    run = trd.load(tmp_path / "built")
    assert "avx2" in run._build.features
    assert_matches(run(ids), lambda: model(ids))
    run.save(path)  # With the builds that it does not use.
    sizes = [x.file_size for x in zipfile.ZipFile(path).infolist()]
    assert sizes.count(model[0].weight.nbytes) == 1
    for emulated in (("x86", "Nehalem"), ("x86", "Haswell"), ("arm", "neoverse-n1")):
        with CModel(path, *emulated) as run:
            assert_matches(run(ids), lambda: [model(ids)])
