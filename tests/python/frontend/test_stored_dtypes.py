"""Wide unsigned integers, float8, and views of another dtype."""

import math

import numpy as np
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


def test_float8_inputs_outputs_and_state(tmp_path):
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.ones(3, 2).to(torch.float8_e5m2))

        def forward(self, x):
            self.rows[1] = (x.float() + self.rows[1].float()).to(torch.float8_e5m2)
            return self.rows.float().to(x.dtype)

    model, x = Cache(), torch.tensor([0.5, -3]).to(torch.float8_e4m3fn)
    trd.compile(model, (x,)).save(tmp_path / "file")
    run, arrays = trd.load(tmp_path / "file"), trd.load(tmp_path / "file", tensors="numpy")
    for _ in range(2):
        expected, actual = model(x), run(x)
        assert actual.dtype is x.dtype and actual.tolist() == expected.tolist()
        assert (
            arrays(np.array([0.5, -3], "float8_e4m3fn")).astype("float32").tolist()
            == expected.tolist()
        )
    check(lambda x: x[1:].view(torch.uint8), x)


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
