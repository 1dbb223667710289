"""A compiled module changes its state and its written inputs where they lie."""

import copy
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_relax_div as trd
from support.harness import Function, assert_identical, assert_matches
from torch_relax_div.passes.in_place import write_in_place


def writes(function, args):
    mod = trd.from_exported_program(torch.export.export(function, args))
    return write_in_place(mod)["main"].script().count("call_tir_inplace(write")


def assign(cache, at, new):
    cache[:, at] = new


WRITES = {
    "index": assign,
    "index_copy": lambda cache, at, new: cache.index_copy_(1, at, new),
    "index_add": lambda cache, at, new: cache.index_add_(1, at, new),
    "slice": lambda cache, at, new: assign(cache, slice(1, 7, 2), new),
    "select": lambda cache, at, new: assign(cache, 5, new[:, 0]),
    "twice": lambda cache, at, new: cache.index_copy_(1, at, new).index_add_(1, at, new * 2),
}


@pytest.mark.parametrize("how", WRITES)
def test_a_write_is_in_place_and_an_error_undoes_it(how):
    def step(cache, at, new):
        WRITES[how](cache, at, new)
        return 100 // cache.long().sum()  # This check cannot come before the write.

    at, new = torch.tensor([4, 0, 4]), torch.arange(6.0).view(2, 3) + 1
    module, start = Function(step), torch.arange(16.0).view(2, 8)
    assert writes(module, (start, at, new)) == 1 + (how == "twice")
    run, written = trd.compile(module, (start, at, new)), start.clone()
    expected = step(written, at, new)
    for cache in (start.clone(), start.T.contiguous().T, start.numpy().copy()):
        assert_identical([run(cache, at, new), torch.as_tensor(cache)], [expected, written])
    cancelling = start.clone()
    cancelling[0, 7] -= written.sum()
    cache = cancelling.clone()
    with pytest.raises(ZeroDivisionError):
        run(cache, at, new)
    assert_identical(cache, cancelling)


def test_a_tensor_that_is_still_needed_is_copied():
    def step(cache, at, new):
        before = cache.clone()
        cache[:, at] = new
        return before, cache * 2, cache

    args = torch.zeros(2, 8), torch.tensor([1]), torch.ones(2, 1)
    assert not writes(Function(step), args)
    assert trd.verify(step, args)


def test_autograd_sees_the_write():
    cache, at, new = torch.ones(2, 8), torch.tensor([1]), torch.zeros(2, 1)
    loss = (torch.ones(8, requires_grad=True) * cache).sum()
    trd.compile(assign, (cache, at, new))(cache, at, new)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Cached(torch.nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, 2, 600, 16, dtype=dtype))

    def forward(self, x, at):
        self.keys.index_copy_(2, at, x)
        self.values.index_copy_(2, at, x * 2)
        visible = torch.arange(600) <= at[:, None]
        query = x.nan_to_num().repeat(1, 2, 1, 1)
        repeated = (x.repeat_interleave(2, 1) for x in (self.keys, self.values))
        return F.scaled_dot_product_attention(query, *repeated, visible)


def compiled_cache(dtype=torch.float32):
    n, args = Dim("n", min=1, max=99), (torch.ones(1, 2, 3, 16, dtype=dtype), torch.arange(3))
    return trd.compile(torch.export.export(Cached(dtype), args, dynamic_shapes=({2: n}, {0: n})))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_cache_fills_as_in_eager(dtype):
    run, model = compiled_cache(dtype), Cached(dtype)
    for start, end in ((0, 70), (70, 71), (71, 73), (599, 600)):
        args = torch.randn(1, 2, end - start, 16).to(dtype), torch.arange(start, end)
        assert_matches(run(*args), lambda: copy.deepcopy(model)(*args))
        model(*args)
    with pytest.raises(IndexError):
        run(args[0] + 1, args[1] + 1)
    assert_identical(list(run.state.values()), list(model.buffers()))


def test_a_step_makes_no_copy_of_the_cache():
    model, args = Cached(), (torch.ones(1, 2, 1, 16), torch.arange(1))
    mod = trd.from_exported_program(torch.export.export(model, args), run_ep_decomposition=False)
    script = trd.get_pipeline()(write_in_place(mod)).script()
    sizes = re.findall(r"alloc_storage\(R.shape\(\[(\d+)\]", script)
    assert 0 < sum(map(int, sizes)) < model.keys.nbytes / 4


def test_nan_in_a_hidden_place_is_seen_however_it_got_there(tmp_path):
    run, x = compiled_cache(), torch.ones(1, 2, 1, 16)

    def is_poisoned(module=run):
        return bool(module(x, torch.tensor([0])).isnan().any())

    assert not is_poisoned()
    assert run._state.trusted_flag().data == 0  # So hidden places are not read.
    run(x * math.nan, torch.tensor([500]))
    run.save(tmp_path / "poisoned.trd")
    assert all(map(is_poisoned, (run, copy.deepcopy(run), trd.load(tmp_path / "poisoned.trd"))))
    assert not is_poisoned(run.with_fresh_state())
    run.reset_state()
    assert not is_poisoned()
    run.state["values"][0, 0, 300] = math.inf
    assert is_poisoned()
    run.reset_state()
    array = run.state["keys"].numpy()
    assert not is_poisoned()
    array[0, 1, 400] = np.nan
    assert is_poisoned()
    del array
    assert is_poisoned()


def test_what_was_read_before_a_write_keeps_the_old_values():
    def old_values(cache, at, new):
        before, total = cache[:, 1:4].clone(), cache.sum(0)
        cache[:, at] = new
        return before * 2 + cache[:, :3], total * cache

    args = torch.rand(2, 8), torch.tensor([2]), torch.ones(2, 1)
    assert writes(Function(old_values), args) == 1
    assert trd.verify(old_values, args)


def test_a_loop_writes_its_carries_in_place():
    def program(x, n):
        def step(i, a, b, c, d):
            a, b, c = a.clone(), b.clone(), c.clone()
            a[i[None]] = a[i[None] - 1] + x
            b[i[None]] = x * i
            c[i[None]] = d[i[None]] + d[:1] + 1
            return i + 1, a, b, c, c.clone()

        zeros = torch.zeros(6, 3)
        carried = torch.tensor(0), *(zeros.clone() for _ in range(4))
        return torch.while_loop(lambda i, *_: i < n, step, carried), zeros + x

    args = torch.rand(3), torch.tensor(5)
    mod = trd.from_exported_program(torch.export.export(Function(program), args))
    assert write_in_place(mod).script().count("call_tir_inplace") == 2  # `c` is also `d`.
    run = trd.compile(program, args)
    for n in (5, 0, 6):
        assert_identical(run(args[0], torch.tensor(n)), program(args[0], torch.tensor(n)))
