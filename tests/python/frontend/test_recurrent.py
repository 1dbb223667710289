"""Recurrent layers stay loops under `compile`."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_relax_div as trd
from support.harness import assert_like_eager, assert_matches, build, export

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 37, 2, bidirectional=True),
    "wide lstm": lambda: nn.LSTM(5, 200),
    "gru": lambda: nn.GRU(5, 19, 2, batch_first=True, dropout=0.5),
    "relu": lambda: nn.RNN(5, 3, nonlinearity="relu", bias=False),
    "tanh": lambda: nn.RNN(5, 70, bidirectional=True),
    "projected": lambda: nn.LSTM(5, 9, proj_size=4),
}


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name, batch):
    layer, x = LAYERS[name]().eval(), torch.randn(4, batch, 5)
    x = x.transpose(0, 1).contiguous() if layer.batch_first else x
    with torch.no_grad():
        state = layer(x)[1]
    run, odd = trd.compile(layer, (x, state)), x * 300
    odd[-1, -1, 0] = math.nan
    for inputs in (x, odd):
        assert_like_eager(run, layer, [inputs, state])


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_the_length_and_the_batch_may_be_dynamic(name):
    layer, sizes = LAYERS[name]().eval(), {0: Dim("a"), 1: Dim("b")}
    run = trd.compile(layer, (torch.randn(4, 3, 5),), dynamic_shapes=[sizes])
    for shape in ((2, 2, 5), (11, 8, 5), (1, 4, 5), (5, 1, 5)):
        assert_like_eager(run, layer, [torch.randn(shape)])


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_another_pipeline_unrolls_it(name):
    layer, x = LAYERS[name]().eval(), torch.randn(2, 2, 5)
    module = trd.from_exported_program(export(layer, [x]), run_ep_decomposition=False)
    assert "recurrence" in module.script()
    assert_like_eager(build(module), lambda x: torch.utils._pytree.tree_leaves(layer(x)), [x])


def test_a_layer_in_a_branch_or_beside_state():
    def other(y):
        weights = [y[0].T @ y[0]] * 2
        return torch.rnn_tanh(y, y[:1], weights, False, 1, 0.0, False, False, False)[0]

    class Streaming(nn.GRU):
        def forward(self, x):
            outputs, last = super().forward(x, self.last)
            self.last.copy_(last)
            return torch.cond(x.sum() > 0, other, torch.neg, [outputs])

    layer, x = Streaming(5, 6).requires_grad_(False), torch.rand(3, 2, 5)
    layer.register_buffer("last", torch.zeros(1, 2, 6))
    run = trd.compile(layer, (x,))
    for inputs in (x, -x):
        assert_matches(run(inputs), lambda: layer(inputs))
