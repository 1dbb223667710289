"""Several functions in one compiled module."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_relax_div as trd
from support.harness import assert_identical
from support.saved_models import with_whole_weights


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.register_buffer("rows", torch.zeros(5, 64))

    def forward(self, x):
        return self.linear(x) * (3 if x.shape[0] == 1 else 2)

    def remember(self, x, at):
        self.rows[at] = self(x)

    def recall(self, x, scale=1):
        return self.linear(self.rows) * scale + x


def test_methods_share_the_weights_and_the_state(tmp_path):
    model, x, at = with_whole_weights(Memory()), torch.ones(2, 64), torch.tensor([3, 1])
    examples, n = {"remember": (x, at), "recall": (x[:1],), "forward": (x[:1],)}, Dim("n", max=5)
    run = trd.compile(model, examples, dynamic_shapes={"remember": ({0: n}, {0: n})})
    assert list(run.entry_points) == list(examples)
    assert sum(x.nbytes for x in run._build.weights()) < 1.5 * model.linear.weight.nbytes
    assert not model.rows.any()
    run.save(tmp_path / "memory.trd")
    for module in (copy.deepcopy(run), trd.load(tmp_path / "memory.trd")):
        eager = copy.deepcopy(model).requires_grad_(False)
        for count in (2, 1):
            assert module.remember(x[:count], at[:count]) is eager.remember(x[:count], at[:count])
            assert_identical(module.recall(x=x[:1]), eager.recall(x[:1]))
        assert_identical(module(x[:1]), eager(x[:1]))
    assert not run.state["rows"].any()


def test_programs_by_any_name():
    x = torch.arange(4)
    run = trd.compile(
        {"save": lambda x: x // 2, "a b": torch.export.export(nn.ReLU(), (x,))}, {"save": (x,)}
    )
    assert [f(x - 1).tolist() for f in run.entry_points.values()] == [[-1, 0, 0, 1], [0, 0, 1, 2]]
    with pytest.raises(TypeError, match="call one of the entry points: save, a b"):
        run(x)


def test_what_cannot_be_shared_is_refused():
    class Counter(nn.Module):
        def __init__(self, name, tensor):
            super().__init__()
            self.register_buffer(name, tensor)

        def forward(self):
            return next(self.buffers()).add_(1) * 1

    def compiled(*counters):
        return trd.compile({str(n): torch.export.export(x, ()) for n, x in enumerate(counters)})

    one = torch.ones(1)
    with pytest.raises(trd.TranslationError, match="different buffers named a"):
        compiled(Counter("a", one), Counter("a", one * 2))
    with pytest.raises(trd.TranslationError, match="call one buffer a and b"):
        compiled(Counter("a", one), Counter("b", one))
    with pytest.raises(TypeError, match="Memory has no method 'x'"):
        trd.compile(Memory(), {"x": one})
