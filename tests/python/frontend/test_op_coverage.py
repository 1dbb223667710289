"""A seeded slice of PyTorch's own operator tests. `scripts/op_coverage.py` runs them all."""

import zlib

import pytest
import torch

import torch_relax_div as trd
from support.op_samples import OPERATORS, score

# Chosen by name, so that a new operator in torch does not change the rest of the slice.
SLICE = [name for name in OPERATORS if zlib.crc32(name.encode()) % 16 == 0]
REFUSED = {"linalg.eig"}
# Their samples are random or have no tensor input, or they do not run on a CPU.
LEFT_OUT = {"geometric", "full", "jiterator_binary"}


@pytest.mark.parametrize("name", sorted(set(SLICE) - LEFT_OUT))
def test_an_operator_matches_eager_or_is_listed_as_refused(name):
    dtypes = [d for d in (torch.float32, torch.int64) if OPERATORS[name].supports_dtype(d, "cpu")]
    outcomes = dict(score(name, dtype, count=2)[:2] for dtype in dtypes)
    assert set(outcomes) == {"refused" if name in REFUSED else "passed"}, outcomes


def test_a_decomposition_may_call_its_own_operator_for_each_dimension():
    def roll(x):
        return x.roll((1, -1, 2, 1), (0, 1, 2, 3))

    x = torch.arange(72).reshape(2, 3, 4, 3)
    assert torch.equal(trd.compile(roll, (x,))(x), roll(x))
