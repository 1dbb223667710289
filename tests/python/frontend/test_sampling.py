"""The stream is not eager's, so the distributions are compared with eager's."""

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import torch_relax_div as trd
from support.c_driver import CModel
from support.harness import build, translate

COUNT = 20_000
WEIGHTS = torch.tensor([0.0, 1, 2, 5, 0])
SAMPLERS = {
    "rand": torch.rand_like,
    "rand bfloat16": lambda x: torch.rand(COUNT, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(COUNT, dtype=torch.float64),
    "complex": lambda x: torch.randn(COUNT, dtype=torch.complex64).abs(),
    "normal": lambda x: torch.normal(x + 3, 2),
    "in place": lambda x: x.clone().uniform_(-2, 5) * x.clone().normal_(1, 0.1),
    "exponential": lambda x: x.clone().exponential_(3),
    "randint": lambda x: torch.randint(-3, 9, (COUNT,)),
    "any whole": lambda x: x.to(torch.int8).random_() + x.half().random_(),
    "any int64": lambda x: x.long().random_() >> 50,
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "dropout": lambda x: F.dropout(x + 1, 0.2),
    "randperm": lambda x: torch.randperm(COUNT).diff(),
    "replacing": lambda x: WEIGHTS.multinomial(COUNT, True),
    "not replacing": lambda x: WEIGHTS.expand(COUNT, -1).multinomial(2) @ torch.tensor([5, 1]),
    "gumbel": lambda x: F.gumbel_softmax(WEIGHTS.expand(COUNT, -1))[:, 3],
    "two draws": lambda x: torch.rand_like(x) - torch.rand_like(x),
}
MEANS = torch.tensor([0.3, 9, 11, 900])[:, None].expand(-1, COUNT)
LOOPING = {
    "gamma": lambda: torch._standard_gamma(MEANS),
    "dirichlet": lambda: torch._sample_dirichlet(MEANS.T).T,
    "poisson": lambda: torch.poisson(MEANS),
    "binomial": lambda: torch.binomial(MEANS * 0 + 1000, MEANS / 1000),
}


def distance(a, b):
    """Kolmogorov and Smirnov's. Samples of one distribution pass 0.025 once in 100,000 times."""
    a, b = (x.double().sort().values for x in (a, b))
    below = (torch.searchsorted(x, torch.cat([a, b]), right=True) / len(x) for x in (a, b))
    return torch.sub(*below).abs().max()


@pytest.mark.parametrize("how", ["plain", "compile"])
def test_each_distribution_is_eagers(how):
    def program(x):
        return [sample(x) for sample in SAMPLERS.values()]

    x = torch.zeros(COUNT)
    run = build(translate(program, [x])) if how == "plain" else trd.compile(program, (x,))
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    for name, ours, again, fresh, eager in zip(SAMPLERS, first, run(x), second, program(x)):
        assert ours.dtype == eager.dtype and distance(ours, eager) < 0.025, name
        assert torch.equal(ours, again) and not torch.equal(ours, fresh), name


@pytest.mark.parametrize("name", LOOPING)
def test_distributions_that_take_a_loop(name):
    torch.manual_seed(1)
    ours, eager = trd.compile(LOOPING[name], ())(), LOOPING[name]()
    assert ours.dtype == eager.dtype and max(map(distance, ours, eager)) < 0.025


def test_each_step_of_a_loop_draws_afresh():
    def program(x):
        return torch._higher_order_ops.map(lambda row: row + torch.randn_like(row), x)

    assert len(trd.compile(program, (torch.zeros(9, 2),))(torch.zeros(9, 2)).unique()) == 18


def test_a_saved_program_draws_afresh(tmp_path):
    trd.compile(torch.rand_like, (x := torch.zeros(9),)).save(tmp_path / "file")
    with CModel(tmp_path / "file") as in_c:
        runs = in_c, trd.load(tmp_path / "file", tensors="numpy")
        assert len(np.unique([np.ravel(run(x)) for run in runs for _ in range(2)])) == 36


def test_too_few_categories_raise():
    run = trd.compile(
        lambda p: p.multinomial(1), (torch.ones(2, 3),), dynamic_shapes=[{0: Dim("n"), 1: Dim("m")}]
    )
    with pytest.raises(RuntimeError, match="too few categories"):
        run(torch.ones(0, 0))


def test_bad_probabilities_raise():
    run = trd.compile(lambda p: (p.multinomial(1), p.bernoulli()), (torch.ones(2, 3),))
    for bad in (torch.zeros(2, 3), -torch.ones(2, 3), torch.full((2, 3), 2.0)):
        with pytest.raises(RuntimeError, match="probabilit"):
            run(bad)
