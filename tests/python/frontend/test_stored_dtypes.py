"""Wide unsigned integers, float8, and views of another dtype."""

import math

import pytest
import torch

import torch_relax_div as trd
from support.harness import check
from torch_relax_div.dtypes import FLOAT8, SUPPORTED, UNSIGNED


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_unsigned_integers(dtype):
    def program(x):
        moved = torch.cat([x, x[1:3]]).reshape(2, -1).T
        casts = x.float(), x.double(), x.long(), x.bool(), (x.double() * 0.75).to(dtype)
        return (
            moved.to(torch.int64),
            x.clone(),
            *casts[:4],
            casts[4].long(),
            x / 3,
            x == x[2],
            (x * x).long(),
        )

    x = torch.tensor([0, 1, -1, 2**15, 2**31 + 129, -(2**63) + 2**39 + 1]).to(dtype)
    check(program, x)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float8_and_every_tie_between_two(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(dtype).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat(
        [
            values,
            ties,
            ties * (1 + 2**-20),
            ties * (1 - 2**-20),
            values * 1.07,
            torch.tensor([math.inf, 1e9]),
        ]
    )
    weight = torch.randn(4, 5).to(dtype)

    def program(codes, x):
        return codes.view(dtype).float(), x.to(dtype).float(), weight.T[1:].bfloat16()

    check(program, codes, x, exact=True)


def test_float8_at_the_boundary_is_refused():
    with pytest.raises(trd.UnsupportedOperatorError, match="not cross its boundary"):
        trd.compile(lambda x: x.to(torch.float8_e5m2), (torch.ones(2),))


def test_views_between_any_widths():
    x = torch.tensor([[1.5, -2e9], [3e-7, 0.0]])
    dtypes = [x for x in (*SUPPORTED, torch.complex64) if x is not torch.bool]
    check(
        lambda x: (
            [x.view(y).clone().view(torch.uint8) for y in dtypes]
            + [x.view(torch.bfloat16), x.view(torch.int64)]
        ),
        x,
    )
