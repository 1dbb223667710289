"""The cache may only ever save time."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_relax_div as trd
from support.harness import assert_matches
from torch_relax_div.api import cache, cli, compiler, linking

X = torch.randn(3, 40, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_RELAX_DIV_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture
def builds(folder, monkeypatch):
    """Compiles and checks a model, and says whether the pipeline ran."""
    runs, built = [], compiler._built
    monkeypatch.setattr(compiler, "_built", lambda *x: runs.append(x) or built(*x))

    def compile_and_check(model, x=X, **options):
        runs.clear()
        assert_matches(trd.compile(model, (x,), **options)(x), lambda: model(x))
        cache.finish_writing()
        return bool(runs)

    return compile_and_check


def test_whatever_changes_the_code_or_the_weights_changes_the_key(builds):
    model = nn.Linear(40, 300)
    assert [builds(model), builds(model)] == [True, False]
    model.weight.data[299, 39] += 1
    assert builds(model)
    assert builds(model, X[:2])
    assert builds(model, target="llvm")
    for number in (0.0, -0.0, 1e-40):
        assert builds(lambda x: 1 / (x * number))


def test_a_users_decomposition_is_part_of_the_key(builds):
    factor = 2
    scaled = torch.library.custom_op(
        "cache_test::scaled", lambda x: x * factor, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    scaled.register_fake(torch.empty_like)
    trd.decomposition(scaled)(lambda x: x * factor)
    for factor in (2, 3):  # noqa: B007
        assert builds(lambda x: scaled(x))


def test_a_hit_has_its_own_state_checks_and_file(builds, tmp_path):
    class Counting(nn.Linear):
        def forward(self, x, n):
            self.calls += 1
            return super().forward(x) * (self.calls // n)

    model, args = Counting(40, 5), (X, torch.tensor(1))
    model.register_buffer("calls", torch.tensor(0))
    trd.compile(model, args)(*args)
    run = trd.compile(model, args)
    trd.clear_cache()
    with pytest.raises(ZeroDivisionError):
        run(X, torch.tensor(0))
    run.save(tmp_path / "saved")
    for module in (run, trd.load(tmp_path / "saved")):
        assert_matches(module(*args), lambda: nn.Linear.forward(model, X))


def test_a_damaged_entry_is_built_again(builds, folder):
    model = nn.Linear(40, 900)
    builds(model)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in (5000, len(whole) // 2)]
    for damaged in (b"", whole[:-99], *flipped):
        entry.unlink()
        entry.write_bytes(damaged)
        assert [builds(model), builds(model)] == [True, False]


def test_it_keeps_what_was_used_last_and_deletes_only_its_own(builds, folder, monkeypatch):
    monkeypatch.setenv("TORCH_RELAX_DIV_CACHE_MB", "1")
    first, *others = (nn.Linear(40, 1400) for _ in range(6))
    builds(first)
    (folder / "model.trd").write_bytes(bytes(2 << 20))
    for model in others:
        assert [builds(model), builds(first)] == [True, False]
    assert sum(x.stat().st_size for x in folder.iterdir()) <= 3 << 20
    assert builds(others[0])
    assert cli.main(["clear-cache"]) == 0
    assert os.listdir(folder) == ["model.trd"]


@pytest.mark.parametrize("trouble", ["shared", "a file", "no linker", "a broken linker"])
def test_it_is_left_out_where_it_cannot_work(builds, folder, monkeypatch, trouble):
    if trouble == "shared":
        folder.mkdir()
        folder.chmod(0o777)
    elif trouble == "a file":
        folder.touch()
    else:
        monkeypatch.setattr(linking.cc, "get_cc", lambda: None if "no" in trouble else "false")
    assert [builds(torch.sin), builds(torch.sin)] == [True, True]


def test_processes_share_it(builds, folder):
    program = (
        "import torch, torch_relax_div as trd; x = torch.ones(3, 40)\n"
        "assert trd.compile(torch.abs, (x,))(-x).equal(x)"
    )
    with ThreadPoolExecutor() as threads:
        list(threads.map(subprocess.check_call, [[sys.executable, "-c", program]] * 2))
    assert len(os.listdir(folder)) == 1
    assert not builds(torch.abs)


def test_compile_returns_before_the_entry_is_written(builds, folder, monkeypatch):
    has_returned, write = threading.Event(), cache.saving.write
    monkeypatch.setattr(cache.saving, "write", lambda *x: has_returned.wait(60) and write(*x))
    run = trd.compile(torch.cos, (X,))
    assert_matches(run(X), lambda: X.cos())
    assert not list(folder.glob("?" * 64 + ".trd"))
    has_returned.set()
    assert not builds(torch.cos)
