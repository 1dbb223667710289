"""Loaded files in processes that have no torch, share their weights, or lose their file."""

import json
import re
import subprocess
import sys
import textwrap
import zipfile
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers as hf
import tvm
from torch import nn
from torch.export import Dim

import torch_relax_div as trd
from support.c_driver import CModel
from support.harness import assert_matches
from support.saved_models import MODELS, folder_of
from torch_relax_div.runtime.processor import architecture

Pair = namedtuple("Pair", "left right")


@pytest.fixture(scope="module")
def without_torch(tmp_path_factory):
    """Runs a program in a Python that can import only this package, NumPy and ml_dtypes."""
    site = tmp_path_factory.mktemp("site")
    for package in (Path(x.__file__).parent for x in (trd, np, ml_dtypes)):
        (site / package.name).symlink_to(package)

    def run(program):
        prelude = "import json, numpy as np, torch_relax_div as trd\n"
        command = [sys.executable, "-S", "-c", prelude + textwrap.dedent(program)]
        environment = {"PYTHONPATH": str(site), "TMPDIR": "/nowhere"}
        return json.loads(subprocess.check_output(command, env=environment, cwd="/proc"))

    return run


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    model, x, path = (
        nn.Linear(1024, 2048),
        torch.randn(8, 1024),
        tmp_path_factory.mktemp("x") / "large",
    )
    trd.compile(model, (x,)).save(path)
    return model, x, path


class Foreign:
    """It speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, batch, pair, steps=2):
        self.total += batch["x"].sum(0)
        pair.left.mul_(steps)
        return {"y": batch["x"] // pair.right, "same": pair.right, "half": self.total.bfloat16()}


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_checks_errors_and_state_are_the_same(tensors, tmp_path):
    model, x, right = Model(), torch.arange(12).reshape(4, 3), torch.tensor([2, -5, 7])
    shapes = {"x": {0: Dim("n", max=9)}}, Pair(None, None)
    trd.compile(model, ({"x": x}, Pair(torch.ones(2), right)), dynamic_shapes=shapes).save(
        tmp_path / "file"
    )
    run, left, expected = (
        trd.load(tmp_path / "file", tensors=tensors),
        np.ones(4, "float32"),
        torch.ones(2),
    )
    total, pair = run.state["total"], Pair(left[::-2], Foreign(right.numpy()))
    for given in (
        x.numpy(),
        x.numpy()[::-1],
        x.numpy().astype(">i8"),
        np.asfortranarray(x.numpy()),
        Foreign(x),
    ):
        results = run({"x": given}, pair)
        as_tensor = x if isinstance(given, Foreign) else torch.tensor(given.tolist())
        for name, value in model({"x": as_tensor}, Pair(expected, right)).items():
            assert type(results[name]).__module__ == tensors
            assert str(results[name].dtype).endswith(str(value.dtype)[6:])
            assert results[name].tolist() == value.tolist()
    results["same"][0] = 9
    for args, error, text in [
        (({"x": x}, pair._replace(right=right * 0)), ZeroDivisionError, "test_serving.py"),
        (({"x": x.int()}, pair), TypeError, r"batch\['x'\]: expected dtype int64, got int32"),
        (({"x": x.repeat(3, 1)}, pair), ValueError, "expected from 0 to 9, got 12"),
        (({"x": [1]}, pair), TypeError, r"missing argument batch\['x'\]"),
        (({"x": x}, pair, 3), ValueError, "steps"),
        (({"x": x}, pair._replace(left=np.broadcast_to(left[0], 2))), ValueError, "read-only"),
    ]:
        with pytest.raises((error, TypeError) if text == "steps" else error, match=text):
            run(*args)
    assert (left.tolist(), right[0]) == ([1, 32, 1, 32], 2)
    assert total.tolist() == model.total.tolist()
    run.reset_state()
    assert total.tolist() == [1, 1, 1]


def test_numpy_follows_an_inputs_memory(tmp_path):
    x = torch.arange(6.0).reshape(2, 3)
    trd.compile(lambda x: x.as_strided((2,), (1,)), (x,)).save(tmp_path / "file")
    turned = x.T.contiguous().T
    assert trd.load(tmp_path / "file", tensors="numpy")(turned.numpy()).tolist() == [0, 3]


@pytest.mark.skipif(architecture() != "x86_64", reason="the files hold x86 code")
@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_format_runs_without_torch_or_tvm(version, without_torch):
    model, (x, divisor), _ = MODELS["bfloat16"]()
    model(x, divisor)  # It was saved after one call.
    result = without_torch(f"""
        import ml_dtypes
        run = trd.load({str(folder_of(version) / "bfloat16.trd")!r})
        y = run(np.array({x.tolist()}, "bfloat16"), np.array({divisor.tolist()}))["y"]
        print(json.dumps([y.tolist(), run.state["calls"].tolist()]))
    """)
    assert result == [model(x, divisor)["y"].tolist(), 2]


def test_a_language_model_runs_without_torch(without_torch, tmp_path):
    config = hf.LlamaConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
        eos_token_id=None,
    )
    model = hf.LlamaForCausalLM(config).eval()
    trd.compile_generator(model, capacity=30).save(tmp_path / "llama")
    tokens = without_torch(f"""
        generator = trd.TextGenerator(trd.load({str(tmp_path / "llama")!r}))
        print(list(generator.stream([5, 6, 7], 12)))
    """)
    assert tokens == model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=12)[0, 3:].tolist()


def weights_in(maps):
    return set(re.findall(r"(\d+) +/memfd:torch_relax_div weights", maps))


def test_processes_share_the_weights(large, without_torch):
    before = weights_in(Path("/proc/self/maps").read_text())
    runs = trd.load(large[2]), trd.load(large[2])
    theirs = without_torch(f"""
        run = trd.load({str(large[2])!r})
        print(json.dumps(open("/proc/self/maps").read()))
    """)
    ours = weights_in(Path("/proc/self/maps").read_text()) - before
    assert len(ours) == 1 < len(runs) and weights_in(theirs) == ours


def test_a_loaded_model_outlives_any_change_to_its_file(large, tmp_path):
    (model, x, original), path = large, tmp_path / "file"
    path.write_bytes(whole := original.read_bytes())
    run, other = trd.load(path), nn.Linear(1024, 2048)
    path.write_bytes(whole[: len(whole) // 2] + b"?" * 4 + whole[len(whole) // 2 + 4 :])
    with pytest.raises(ValueError, match="is damaged"):
        trd.load(path)
    trd.compile(other, (x,)).save(tmp_path / "other")
    path.write_bytes(
        (tmp_path / "other").read_bytes()
    )  # The first model's copy is still announced.
    assert_matches(trd.load(path)(x), lambda: other(x))
    path.write_bytes(b"")
    assert_matches(run(x), lambda: model(x))


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_a_forked_child_can_call(tensors, large):
    program = f"""
import os, numpy as np, torch_relax_div as trd
run, x = trd.load({str(large[2])!r}, tensors={tensors!r}), np.ones((8, 1024), "float32")
y = run(x).tolist()
os._exit(run(x).tolist() != y if os.fork() == 0 else os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def with_manifest(source, target, **changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist()[1:]:
            new.writestr(name, old.read(name))
        new.writestr("manifest.json", json.dumps(json.loads(old.read("manifest.json")) | changes))
    return target


def test_a_file_needs_its_libc_and_no_tvm(large, tmp_path):
    model, x, path = large
    assert_matches(trd.load(with_manifest(path, tmp_path / "old", tvm="0.1"))(x), lambda: model(x))
    assert json.loads(zipfile.ZipFile(path).read("manifest.json"))["libc"].startswith("glibc 2.")
    for attempt in (trd.load, CModel):
        with pytest.raises(RuntimeError, match=r"needs glibc 2\.999 or later"):
            attempt(with_manifest(path, tmp_path / "new", libc="glibc 2.999"))


def test_a_program_that_calls_into_tvm_runs_on_its_machine(tmp_path):
    @torch.library.custom_op("serving::negated", mutates_args=())
    def negated(x: torch.Tensor) -> torch.Tensor:
        return -x

    negated.register_fake(torch.empty_like)
    tvm.register_global_func(
        "serving.negated", lambda x, y: torch.from_dlpack(y).copy_(-torch.from_dlpack(x))
    )
    trd.converter(torch.ops.serving.negated.default)(
        lambda _, x: tvm.relax.call_dps_packed("serving.negated", [x], x.ty)
    )
    run, x, path = (
        trd.compile(lambda x: negated(x) // 2, (torch.ones(3),)),
        torch.randn(3),
        tmp_path / "file",
    )
    run.save(path)
    assert_matches([run(x), trd.load(path)(x)], [-x // 2] * 2)
    for attempt in (CModel, lambda path: trd.load(path, tensors="numpy")):
        with pytest.raises(RuntimeError, match=r"calls TVM's serving\.negated"):
            attempt(path)
    with pytest.raises(ValueError, match=r"runs on TVM 0\.1"):
        trd.load(with_manifest(path, tmp_path / "old", tvm="0.1"))
