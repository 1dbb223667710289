import copy
import json
import os
import pickle
import re
import stat
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
import tvm
from torch import nn
from torch.export import Dim
from transformers.modeling_outputs import BaseModelOutput

import torch_relax_div as trd
from support.harness import assert_matches
from support.saved_models import MODELS, folder_of, with_whole_weights
from torch_relax_div.dtypes import SUPPORTED
from torch_relax_div.runtime import processor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = with_whole_weights(nn.Linear(3, 400))
        self.register_buffer("calls", torch.zeros((), dtype=torch.bfloat16))

    def forward(self, x, *, divisor, shift=1):
        self.calls += 1
        hidden = self.linear(x) + self.calls
        return BaseModelOutput(hidden), {"top": hidden.max(1), 7: [6 // divisor + shift, None]}


X, DIVISOR = torch.arange(600.0).reshape(200, 3), torch.tensor([2, -4])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A file saved after one call, and the model in the same state."""
    model, path = Model(), tmp_path_factory.mktemp("a folder") / "mödel's (1).trd"
    run = trd.compile(model, (X,), {"divisor": DIVISOR}, dynamic_shapes=({0: Dim("n")}, None))
    assert_matches(run(X, divisor=DIVISOR), model(X, divisor=DIVISOR))
    run.save(path)
    with torch.no_grad():
        return path, model(X[:5], divisor=DIVISOR)


def test_round_trip(saved, tmp_path):
    path, expected = saved
    trd.load(path).save(str(tmp_path / "again"))
    run = trd.load(tmp_path / "again")
    result = run(X[:5], divisor=DIVISOR, shift=1)
    assert_matches(result, expected)
    assert isinstance(result[0], hf.utils.ModelOutput)
    assert torch.equal(result[1]["top"].indices, expected[1]["top"].indices)
    assert run.state["calls"] == 2
    run.reset_state()
    assert run.state["calls"] == 0
    with pytest.raises(ZeroDivisionError):
        run(X, divisor=DIVISOR * 0)
    assert os.listdir(tmp_path) == ["again"]


def test_loads_without_the_model_or_tvm(saved):
    program = f"""
import sys, torch, torch_relax_div as trd
x = torch.arange(600.0).reshape(200, 3)
first, second = trd.load({str(saved[0])!r})(x, divisor=torch.tensor([2, -4]))
assert "libtvm" not in open("/proc/self/maps").read() and "transformers" not in sys.modules
assert first[0] is first.last_hidden_state is first["last_hidden_state"]
print(first[0][:5].tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program])
    assert_matches(torch.tensor(json.loads(printed)), saved[1][0][0])


def test_the_library_runs_in_plain_tvm(saved, tmp_path):
    zipfile.ZipFile(saved[0]).extractall(tmp_path)
    entries = json.loads((tmp_path / "manifest.json").read_text())["weights"]
    weights = [
        tvm.runtime.tensor(
            np.fromfile(tmp_path / f"weights/{n}", entry["dtype"]).reshape(entry["shape"])
        )
        for n, entry in enumerate(entries)
    ]
    assert weights
    main = tvm.relax.VirtualMachine(
        tvm.runtime.load_module(str(tmp_path / "library.so")), tvm.cpu()
    )["main"]
    results = main(X[:5].clone(), DIVISOR, torch.ones((), dtype=torch.bfloat16), weights)
    assert_matches((results[0], results[-1].item()), (saved[1][0][0], 2.0))


def test_a_damaged_or_foreign_file_is_refused(saved, tmp_path):
    whole, path = saved[0].read_bytes(), tmp_path / "bad.trd"
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    torch.save({}, path)
    for contents in (
        path.read_bytes(),
        b"",
        b"text",
        whole[: len(whole) // 2],
        whole[:-1],
        flipped,
    ):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=r"bad\.trd is damaged, or is not a file that"):
            trd.load(path)
    with pytest.raises(FileNotFoundError):
        trd.load(tmp_path / "absent.trd")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"version": 99}, "format version 99"),
        ({"architecture": "riscv64"}, "built for riscv64"),
    ],
)
def test_a_file_for_something_else_is_refused(saved, tmp_path, change, text):
    with zipfile.ZipFile(saved[0]) as source, zipfile.ZipFile(tmp_path / "other", "w") as target:
        target.writestr(
            "manifest.json", json.dumps(json.loads(source.read("manifest.json")) | change)
        )
    with pytest.raises((ValueError, RuntimeError), match=text):
        trd.load(tmp_path / "other")


@pytest.mark.skipif(processor.architecture() != "x86_64", reason="names an x86 processor")
def test_code_for_another_processor_is_saved_but_never_run(tmp_path):
    run = trd.compile(
        nn.ReLU(), (X,), target={"kind": "llvm", "mcpu": "bdver2"}
    )  # Only it has FMA4.
    run.save(tmp_path / "other")
    for attempt in (lambda: run(X), lambda: trd.load(tmp_path / "other")):
        with pytest.raises(RuntimeError, match=r"instructions that this processor lacks \(.*fma4"):
            attempt()


def test_a_failed_save_keeps_the_old_file(saved, tmp_path, monkeypatch):
    run, path = trd.load(saved[0]), tmp_path / "kept"
    path.write_text("old")

    def full(_descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        run.save(path)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["kept"])
    with pytest.raises(FileNotFoundError, match="directory does not exist"):
        run.save(tmp_path / "absent" / "file")


@pytest.mark.skipif(processor.architecture() != "x86_64", reason="the files hold x86 code")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_format_opens(version, name, tmp_path):
    model, args, _ = MODELS[name]()
    model(*args)  # It was saved after one call.
    trd.load(folder_of(version) / f"{name}.trd").save(tmp_path / "again")
    run = trd.load(tmp_path / "again")
    assert_matches(run(*args), model(*args))
    assert_matches(list(run.state.values()), list(model.buffers()))


@pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
def test_every_dtype_and_weight_layout_is_loaded_as_it_was_saved(dtype, tmp_path):
    class Weights(nn.Module):
        def __init__(self):
            super().__init__()
            shapes = {"table": (4, 5), "one": (), "none": (0, 2), "matrix": (19, 8)}
            shapes |= {"dense": (5, 4, 3, 3), "depthwise": (4, 1, 3, 3), "grouped": (6, 2, 1, 1)}
            for name, shape in shapes.items():
                self.register_buffer(name, torch.randint(3, shape).to(dtype))

        def forward(self, x):
            for state in (self.one, self.none):
                state.copy_(state == 0)
            results = [self.table.T[x.long()], self.one.clone()]
            if dtype is torch.bool:
                return results
            results.append(nn.functional.linear(x, self.matrix))
            for weight in (self.dense, self.depthwise, self.grouped) * dtype.is_floating_point:
                results.append(torch.conv2d(x, weight, groups=4 // weight.shape[1]))
            return results

    model, x = Weights(), torch.randint(3, (1, 4, 6, 8)).to(dtype)
    trd.compile(model, (x,)).save(tmp_path / "saved")
    assert_matches(trd.load(tmp_path / "saved")(x), model(x))


def test_damage_anywhere_in_the_directory_is_called_damage_or_is_harmless(tmp_path):
    path, x = tmp_path / "saved", torch.ones(2, 3)
    layer = with_whole_weights(nn.Linear(3, 4))
    trd.compile(layer, (x,)).save(path)
    whole, refused = path.read_bytes(), 0
    for position in range(zipfile.ZipFile(path).start_dir, len(whole)):
        for bits in (1, 8, 0xFF):
            path.write_bytes(
                whole[:position] + bytes([whole[position] ^ bits]) + whole[position + 1 :]
            )
            try:
                assert_matches(trd.load(path)(x), layer(x))
            except ValueError as error:
                assert "is damaged" in str(error)
                refused += 1
    assert refused > 100


def test_a_forked_child_takes_nothing_with_it(saved, tmp_path):
    program = f"""
import os, sys, torch_relax_div as trd
run = trd.load({str(saved[0])!r})
if os.fork() == 0:
    sys.exit()
os.wait()
run.save({str(tmp_path / "again")!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert trd.load(tmp_path / "again").state["calls"] == 1


def test_a_pipe_is_written_to_and_read_from(saved, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(trd.load, pipe)
        trd.load(saved[0]).save(pipe)
    assert stat.S_ISFIFO(pipe.stat().st_mode)
    assert_matches(loading.result()(X[:5], divisor=DIVISOR), saved[1])


def test_llvm_writes_no_file_that_a_full_disk_could_refuse(monkeypatch, tmp_path):
    written, write = [], tvm.runtime.Module.write_to_file

    def recording(module, path, *args):
        written.append(os.path.realpath(path))
        write(module, path, *args)

    monkeypatch.setattr(tvm.runtime.Module, "write_to_file", recording)
    run = trd.compile(nn.ReLU(), (X,))
    run.save(tmp_path / "saved")
    assert written and all(path.startswith("/memfd:") for path in written)
    with pytest.raises(OSError, match="No space left"):
        run.save("/dev/full")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_a_state_of_its_own(duplicate):
    model = Model()
    run = trd.compile(model, (X,), {"divisor": DIVISOR})
    assert_matches(run(X, divisor=DIVISOR), model(X, divisor=DIVISOR))
    other = duplicate(run)
    assert_matches(other(X, divisor=DIVISOR), model(X, divisor=DIVISOR))
    assert (run.state["calls"], other.state["calls"]) == (1, 2)
    other.reset_state()
    assert other.state["calls"] == 0


def test_the_kernels_need_only_the_c_library(tmp_path):
    run = trd.compile(torch.lgamma, (torch.ones(3),))
    (path := tmp_path / "kernels.so").write_bytes(run._build.library())
    dynamic = subprocess.check_output(["readelf", "-d", path], text=True)
    assert sorted(re.findall(r"\[(lib.*?)\.so", dynamic)) == ["libc", "libm"]
