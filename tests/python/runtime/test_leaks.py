"""Memory is counted as what `malloc` has handed out, which no other test's noise changes."""

import ctypes
import gc
from pathlib import Path

import torch
from torch import nn

import torch_relax_div as trd


def megabytes_in_use():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("x", ctypes.c_size_t * 10)]}
    )
    gc.collect()
    fields = mallinfo().x
    return (fields[4] + fields[7]) / 1e6  # In mappings of their own, and on the heap.


def test_sizes_that_the_data_decides_leave_few_blocks():
    x = torch.ones(2)
    run = trd.compile(lambda k, x: torch.ones(k.item()) * x[1], (torch.tensor(5), x))
    before = megabytes_in_use()
    for k in range(100):
        assert len(run(torch.tensor(10**6 + 2000 * k), x)) == 10**6 + 2000 * k
    assert megabytes_in_use() - before < 30  # Two blocks of 4 MB, and two of 8.


def test_many_results_that_are_dropped_leave_few_blocks():
    x = torch.ones(250_000)
    run, before = trd.compile(torch.neg, (x,)), megabytes_in_use()
    assert len([run(x) for _ in range(100)]) == 100
    assert megabytes_in_use() - before < 20


def test_a_deleted_module_leaves_no_activations():
    x = torch.ones(3001, 1)
    run = trd.compile(lambda x: (x + x.T).cumsum(0).cumsum(1).sum(), (x,))
    before = megabytes_in_use()
    run(x)
    del run
    assert megabytes_in_use() - before < 20


def test_a_loaded_library_is_unmapped_with_its_module(tmp_path):
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("(deleted)")

    x = torch.randn(64, 64)
    trd.compile(nn.Linear(64, 64), (x,)).save(tmp_path / "saved")
    before, run = mappings(), trd.load(tmp_path / "saved")
    result = run(x)
    expected = result.clone()
    assert mappings() > before
    del run
    assert mappings() == before
    assert torch.equal(result, expected)
