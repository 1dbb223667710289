"""Writes to inputs and buffers take effect."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from tvm import relax

import torch_relax_div as trd
from support.harness import assert_matches, build, check, export, to_torch, translate


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, x, i):
        self.count += 1
        x[i] = self.scale.detach() * self.count
        return self.count


def test_main_takes_the_state_after_the_inputs_and_returns_what_it_wrote_last():
    x, i = torch.zeros(3), torch.tensor([1])
    mod, parameters = relax.frontend.detach_params(
        translate(Counter(), (x.clone(), i), keep_params_as_input=True)
    )
    assert [p.name for p in mod["main"].params] == ["x", "i", "b_count", "p_scale"]
    assert mod["main"].attrs["num_input"] == 3
    output, new_x, new_count = build(mod)(x, i, torch.tensor(4), *map(to_torch, parameters["main"]))
    assert (output, new_x.tolist(), new_count) == (5, [0, 10, 0], 5)
    assert not x.any()


def test_compile_updates_inputs_and_state_as_eager_does():
    model, i = Counter(), torch.tensor([1])
    run, eager = trd.compile(model, (torch.zeros(3), i)), copy.deepcopy(model)
    ours, theirs, count = torch.zeros(3, 2), torch.zeros(3, 2), run.state["count"]
    results = []
    for _ in range(3):
        results.append(run(ours[:, 1], i))
        eager(theirs[:, 1], i)
        assert torch.equal(ours, theirs)
    assert results == [1, 2, 3]
    assert (count, model.count) == (3, 0)
    run.reset_state()
    assert run(torch.zeros(3), i) == 1


def test_a_failed_call_writes_nothing():
    x = torch.zeros(3)
    run = trd.compile(Counter(), (x, torch.tensor([1])))
    for error, i in ((IndexError, torch.tensor([3])), (TypeError, torch.tensor([1.0]))):
        with pytest.raises(error):
            run(x, i)
    assert run.state["count"] == 0
    assert not x.any()


def test_a_written_input_must_not_alias_another():
    def shift(a, b):
        return a.add_(1) + b

    run, x = trd.compile(shift, (torch.zeros(3), torch.zeros(3))), torch.zeros(3, 2)
    assert_matches(run(x[:, 0], x[:, 1]), torch.ones(3))
    with pytest.raises(ValueError, match="a is written to, so it must not share memory with b"):
        run(x.view(-1)[:3], x.view(-1)[2:5])
    with pytest.raises(ValueError, match="expanded view"):
        run(torch.zeros(1).expand(3), torch.zeros(3))


def test_a_written_buffer_must_not_alias_another():
    class Aliased(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("half_", self.whole[:2])

        def forward(self, x):
            self.whole.add_(1)
            return self.half_ + x

    with pytest.raises(trd.TranslationError, match="writes to a tensor that shares memory"):
        trd.compile(Aliased(), (torch.ones(2),))


@pytest.mark.parametrize(
    "layer",
    [nn.BatchNorm2d(3), nn.InstanceNorm2d(3, track_running_stats=True)],
    ids=["batch", "instance"],
)
def test_running_statistics_are_updated(layer):
    run = trd.compile(export(layer, [torch.randn(4, 3, 5, 5)]))
    batches = torch.randn(2, 4, 3, 5, 5)

    def in_eager():
        fresh = copy.deepcopy(layer)
        return [fresh(x) for x in batches], [getattr(fresh, name) for name in run.state]

    assert {"running_mean", "running_var"} <= run.state.keys()
    assert_matches(([run(x) for x in batches], list(run.state.values())), in_eager)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[::-1],
        lambda x: x.T.copy().T[:, ::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.rec.fromarrays([x, x.astype("i1")])["f0"],
    ],
)
def test_a_write_reaches_any_numpy_array(view):
    array = view(np.arange(6, dtype="float32").reshape(2, 3))
    expected = torch.tensor(array.tolist())
    trd.compile(lambda x: x.div_(3), (expected,))(array)
    assert_matches(torch.tensor(array.tolist()), expected.div_(3))


def test_an_array_that_cannot_take_a_write_is_refused():
    run, x = trd.compile(lambda a, b: a.add_(b), (torch.ones(3), torch.ones(3))), np.ones(4, "f4")
    for a, b, text in (
        (np.frombuffer(bytes(12), "f4"), x[:3], "not be read-only"),
        (x[:0:-1], x[:3], "share memory with b"),
        (x[:3], np.broadcast_to(x[1:2], 3), "share memory with b"),
    ):
        with pytest.raises(ValueError, match=text):
            run(a, b)
    assert x.tolist() == [1] * 4
    with pytest.raises(ValueError, match="overlap itself"):
        trd.compile(lambda a: a.neg_(), (torch.ones(3, 2),))(torch.ones(4).unfold(0, 2, 1))


def test_a_copy_into_a_buffer_casts_and_broadcasts():
    class Latest(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("latest", torch.zeros(2, 3, dtype=torch.int32))

        def forward(self, x):
            return self.latest.copy_(x) / 2

    assert trd.verify(Latest(), (torch.tensor([1.5, 2.5, -3.5]),))


def test_a_cache_is_written_at_a_position():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(2, 6, 4), persistent=False)

        def forward(self, key, position):
            self.keys.index_copy_(1, position, key)
            return self.keys.sum(1)

    model = Cache()
    run = trd.compile(model, (torch.ones(2, 1, 4), torch.tensor([0])))
    for position in torch.tensor([[0], [3], [0]]):
        key = torch.randint(9, (2, 1, 4)).float()
        assert_matches(run(key, position), model(key, position))


def test_writes_through_views_of_intermediates():
    def program(x):
        y = x + 1
        row, diagonal = y[1], y.diagonal()
        y[:, ::2] *= 2
        row.sub_(diagonal.clone())
        diagonal.zero_()
        y.view(-1)[-3:] = 7
        y.T[0].clamp_(min=0)
        y.split(2)[1].neg_()
        y.as_strided((2, 2), (1, 5), 1).add_(3)
        return y, row

    check(program, torch.randn(4, 4))


@pytest.mark.parametrize(("uneven", "every"), [(1, 2), (3, 1)], ids=["overlaps", "gaps"])
def test_a_write_through_unfold_is_right_or_refused(uneven, every):
    def negate(step, x):
        windows = x.unfold(0, 2, step)
        (windows[::every] if every > 1 else windows).neg_()
        return x + 1

    x = torch.arange(8.0)
    assert torch.equal(
        trd.compile(partial(negate, 2), (x.clone(),))(x.clone()), negate(2, x.clone())
    )
    with pytest.raises(trd.UnsupportedOperatorError, match="windows leave elements out or overlap"):
        trd.compile(partial(negate, uneven), (x.clone(),))
    with pytest.warns(UserWarning, match="runs in eager"):
        compiled = torch.compile(negate, backend="relax_div", dynamic=False)
        assert torch.equal(compiled(uneven, x.clone()), negate(uneven, x.clone()))


def test_a_write_through_expand_is_exact_or_refused():
    def add(copies, x):
        x.expand(copies, -1)[0].copy_(x.flip(0) + 1)
        return x * 2

    x = torch.tensor([float("inf"), 1e9, 0.1])
    expected = add(1, x.clone())
    assert torch.equal(trd.compile(partial(add, 1), (x.clone(),))(x.clone()), expected)
    with pytest.raises(trd.UnsupportedOperatorError, match="without rounding"):
        trd.compile(partial(add, 2), (x.clone(),))
    with pytest.warns(UserWarning, match="runs in eager"):
        assert torch.equal(torch.compile(add, backend="relax_div")(1, x.clone()), expected)


def test_a_write_does_not_broadcast_its_target():
    def function(x):
        return (x + 1).squeeze(-1).remainder_(x)

    run = trd.compile(function, (torch.rand(3),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    for attempt in (function, run):
        with pytest.raises((RuntimeError, ValueError), match=r"shape|squeeze|dimensions"):
            attempt(torch.rand(1))


PRIVATE_OR_NOT = {
    "private": lambda x: (x * 2).add_(x[0]).relu_(),
    "read before": lambda x: ((y := x + 1) * 2, y.relu_()),
    "relabelled": lambda x: (x * 2)[:, :4].contiguous().add_(x),
    "relabelled and read": lambda x: ((y := x * 2)[:, :4].add_(x), y),
    "viewed": lambda x: ((y := x + 1).T, y.relu_()),
    "viewed by a composite": lambda x: (torch.einsum("ab->ba", y := x + 1), y.mul_(3)),
    "through composites": lambda x: (
        torch.einsum("ii->i", (y := x + 1)[:, :3]).zero_(),
        torch.meshgrid(y[0], y[1], indexing="ij")[0],
        torch.broadcast_tensors(y, x)[0],
        y.type_as(x).add_(1).sum_to_size(3, 4),
        y.mul_(2),
    ),
    "through dropout": lambda x: (torch.dropout_(y := x + 1, 0.5, False).relu_(), y),
    "promoting": lambda x: (x + 1).half().mul(2).add_(x),
}


@pytest.mark.parametrize("name", PRIVATE_OR_NOT)
def test_only_a_write_that_others_may_see_is_traced_again(name, monkeypatch):
    if name in ("private", "read before", "relabelled"):
        monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    check(PRIVATE_OR_NOT[name], torch.randn(3, 4), exact=True)


UNUSED = {
    "sized": lambda x, divisor: (x // divisor).shape[0],
    "written to": lambda x, divisor: (x // divisor).add_(1),
    "overwritten": lambda x, divisor: (x // divisor).zero_(),
    "written to in a list": lambda x, divisor: torch._foreach_add_([x // divisor], 1),
    "made in place": lambda x, divisor: x.clone().floor_divide_(divisor),
    "made in a view": lambda x, divisor: x.clone()[:2].floor_divide_(divisor[:2]),
    "a number": lambda x, divisor: (x // divisor).sum().item(),
}


@pytest.mark.parametrize("name", UNUSED)
def test_an_unused_result_raises_beside_a_write_as_in_eager(name):
    def program(x, divisor):
        UNUSED[name](x, divisor)
        return x.add_(1) * 2

    x = torch.arange(4)
    run = trd.compile(program, (x, x + 1))
    assert torch.equal(run(x.clone(), x + 1), program(x.clone(), x + 1))
    with pytest.raises(ZeroDivisionError):
        run(x.clone(), x.clone())
