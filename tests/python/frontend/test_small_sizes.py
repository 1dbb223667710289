"""Export takes a dynamic size for 2 or more. `compile` follows eager at 0 and 1 all the same."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import torch_relax_div as trd
from support import zoo
from support.harness import Function, assert_like_eager, assert_matches, build, export, translate
from support.mystery import mystery
from torch_relax_div.frontend import variants

ROWS = ({0: Dim("rows")},)


def branching(x):
    return x + 100 if x.shape[0] == 1 else x * 2


@pytest.fixture
def cases(monkeypatch):
    """The small sizes that get a function of their own."""
    found, dispatching = [], variants._dispatching

    def recording(general, search):
        found.extend(key for key, case in search.cases.items() if isinstance(case, str))
        return dispatching(general, search)

    monkeypatch.setattr(variants, "_dispatching", recording)
    return found


@pytest.mark.parametrize(
    "program",
    [
        branching,
        lambda x: x if x.numel() else x.new_ones(4),
        lambda x: -x if x.shape == (1, 3) else x,
        lambda x: x[0] if x.shape[0] > 1 else x.sum(),
        lambda x: (x.sum() + 6) / max(x.shape[0], 1),
        lambda x: x.squeeze(),
        lambda x: x[:2].reshape(x[:2].shape[0] * 3),
        lambda x: x * torch.tensor(5.0 if x.shape[0] < 2 else 7.0),
        lambda x: torch.cond(x.sum() > 0, branching, lambda x: -x, (x,)),
    ],
)
def test_eagers_branch_is_taken(program, tmp_path):
    trd.compile(program, (torch.ones(4, 3),), dynamic_shapes=ROWS).save(tmp_path / "saved")
    run = trd.load(tmp_path / "saved")
    for rows in (1, 0, 2, 5):
        assert_like_eager(run, program, [torch.rand(rows, 3)])


def test_branches_on_several_sizes():
    def program(x, y, n):
        if x.shape[0] * x.shape[1] == 1:
            return x + n
        return x - y.sum() if x.shape[1] < 2 and y.shape[0] != 1 else x * n

    rows = Dim("rows")
    shapes = {0: rows, 1: Dim("columns")}, {0: rows + 1}, Dim.DYNAMIC
    run = trd.compile(program, (torch.ones(4, 3), torch.ones(5), 7), dynamic_shapes=shapes)
    for shape in torch.cartesian_prod(*[torch.arange(3)] * 2).tolist():
        assert_like_eager(run, program, [torch.rand(shape), torch.ones(shape[0] + 1), 3])


def test_the_branches_share_their_weights_and_state(cases):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(64, 200)
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.total += 10 if x.shape[0] == 1 else 1
            return self.linear(x)

    model = Model()
    run = trd.compile(model, (torch.ones(4, 64),), dynamic_shapes=ROWS)
    for rows in (1, 3):
        assert_like_eager(run, model.linear, [torch.randn(rows, 64)])
    assert run.state["total"] == 11
    assert len(cases) == 1
    assert sum(x.nbytes for x in run._build.weights()) < 1.5 * model.linear.weight.nbytes


def test_a_branch_that_cannot_be_followed_raises_only_there():
    def program(x):
        return mystery(x) if x.shape[0] == 1 else (x, x) if x.shape[0] == 0 else x * 2

    run = trd.compile(program, (torch.ones(4),), dynamic_shapes=ROWS)
    assert_like_eager(run, program, [torch.ones(2)])
    for rows, cause in ((1, "mystery"), (0, "returns or writes other things")):
        with pytest.raises(ValueError, match=f"when dimension 0 of x is {rows}.*{cause}"):
            run(torch.ones(rows))


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_model_that_only_looks_at_its_sizes_is_built_once(name, cases):
    case, sizes = zoo.MODELS[name](), {0: Dim("batch"), 1: Dim("length", max=48)}
    run = trd.compile(case.module, case.args, dynamic_shapes=((sizes, sizes),))
    for shape in ((1, 5), (1, 1)):
        assert_like_eager(run, case.module, zoo.tokens(*shape))
    assert not cases


def test_verify_takes_an_exported_program_for_the_reference():
    exported, x = export(branching, [torch.ones(4)], ROWS), torch.ones(1)
    assert trd.verify(exported, (x,))
    assert_matches(trd.compile(exported)(x), x * 2)


@pytest.mark.parametrize(
    ("program", "shape"),
    [
        (lambda x: F.interpolate(x, scale_factor=2), (1, 0, 3, 3)),
        (lambda x: F.interpolate(x, scale_factor=2), (1, 2, 0, 3)),
        (lambda x: F.adaptive_max_pool2d(x, 2), (1, 2, 0, 3)),
        (lambda x: F.conv2d(x[:, :1], torch.ones(2, 1, 1, 1), padding=1), (1, 2, 0, 3)),
        (lambda x: F.pad(x, (0, 0, -1, 2)), (1, 2, 0, 3)),
        (lambda x: x[0].reshape(x.shape[1], -1).clone().neg_(), (1, 0, 3, 3)),
        (lambda x: F.max_pool2d(x, 1), (1, 0, 3, 3)),
        (lambda x: F.pad(x, (0, 0, 1, 1), mode="reflect"), (1, 2, 1, 3)),
    ],
)
def test_where_eager_raises_for_a_small_size_so_do_we(program, shape):
    exported = export(program, [torch.ones(1, 4, 5, 3)], [{1: Dim("c"), 2: Dim("h")}])
    for run in (program, build(trd.from_exported_program(exported)), trd.compile(exported)):
        with pytest.raises(RuntimeError):
            run(torch.ones(shape))


@pytest.mark.parametrize("tested", range(3))
def test_a_branch_on_a_size_that_inputs_share(tested):
    def function(*xs):
        return sum(xs) + 100 if xs[tested].shape[0] == 1 else xs[tested] * 2

    run = trd.compile(
        Function(function), tuple(torch.ones(3, 4)), dynamic_shapes=[({0: Dim("n")},) * 3]
    )
    assert run(*torch.ones(3, 1)).item() == 103


def test_sizes_from_float_functions_beside_a_version_for_one_row():
    def program(x):
        n = x.shape[0]
        sizes = math.ceil(n / 1.5), math.floor(n / 0.7), torch.sym_int(torch.sym_sqrt(n))
        return x.squeeze().sum(0), *(torch.arange(size + 2) for size in sizes)

    run = trd.compile(program, (torch.ones(9, 2),), dynamic_shapes=ROWS)
    for rows in (1, 5, 16):
        assert_like_eager(run, program, [torch.ones(rows, 2)])


def test_a_size_of_zero_that_is_out_of_range_divides_nothing():
    def program(x):
        rows = x.view(-1, 16).mul_(2)
        return torch.fft.rfft(rows.sum(1)).abs()

    run = build(translate(program, [torch.ones(16, 16, 8)], [{1: Dim.AUTO}]))
    with pytest.raises(Exception, match="must be at least"):
        run(torch.ones(16, 0, 8))
