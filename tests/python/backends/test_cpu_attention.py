"""The fused attention kernel of the CPU pipeline."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_relax_div as trd
from support.harness import Function, assert_matches, build, export, translate
from torch_relax_div.backends.cpu.machine import Machine


def operands(tokens, keys, heads=4, shared=4, width=24, batch=2, dtype=torch.float32):
    shapes = (heads, tokens, width), (shared, keys, width), (shared, keys, width + 3)
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def assert_attends(run, function, *args):
    with sdpa_kernel(SDPBackend.MATH):
        assert_matches(run(*args), lambda: function(*args))


def masks(tokens, keys):
    row, column = torch.arange(tokens)[:, None] + max(keys - tokens - 20, 0), torch.arange(keys)
    window = (column <= row) & (column > row - 9)
    holes = torch.rand(tokens, keys) < 0.5
    return column <= row, window, holes, window & (row % 3 > 0), torch.zeros_like(holes)


def grouped(q, k, v, mask=None, is_causal=False):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)


@pytest.fixture(scope="module")
def masked():
    tokens, keys = Dim("tokens"), Dim("keys")
    sizes = {2: tokens}, {2: keys}, {2: keys}, {0: tokens, 1: keys}
    return trd.compile(export(grouped, [*operands(5, 7, shared=2), torch.randn(5, 7)], sizes))


@pytest.mark.parametrize("sizes", [(1, 1), (1, 200), (3, 97), (4, 48), (17, 17), (70, 150)])
def test_masks_of_any_form_and_size(masked, sizes):
    args = operands(*sizes, shared=2)
    for visible in masks(*sizes):
        for hidden in (-math.inf, torch.finfo(torch.float32).min):
            for bias in (0.0, torch.randn(sizes) * (torch.rand(sizes) < 0.9)):
                assert_attends(masked, grouped, *args, torch.where(visible, bias, hidden))


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("wild", [math.nan, math.inf, -math.inf])
def test_what_is_hidden_reaches_the_result_as_in_eager(masked, tokens, wild):
    mask = torch.where(masks(tokens, 200)[1], 0, -math.inf)
    for operand, place in ((0, 0), (1, 3), (1, 199), (2, 3), (2, 199)):
        args = operands(tokens, 200, shared=2)
        args[operand][1, 1, place, 5] = wild
        assert_attends(masked, grouped, *args, mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_static_forms(dtype):
    def forms(q, k, v, bias, padding):
        repeated = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        return (
            grouped(q, k, v, is_causal=True),
            grouped(q[:, :, :1], k, v, padding),
            F.scaled_dot_product_attention(q, *repeated, bias, scale=0.3),
            F.scaled_dot_product_attention(q[0, 0], k[0, 0], k[0, 1].T.contiguous().T),
        )

    padding = torch.arange(130) < torch.tensor([130, 77]).view(2, 1, 1, 1)
    args = *operands(67, 130, 6, 2, 13, dtype=dtype), torch.randn(6, 67, 130).to(dtype), padding
    assert_attends(trd.compile(Function(forms), args), forms, *args)


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_other_vector_widths(vector_bytes, monkeypatch):
    def layer(x, k, v, mask):
        return F.linear(
            grouped(x, k.flip(2)[:, :, torch.arange(150) // 2], v, mask), weight.float()
        )

    machine = Machine(vector_bytes, 32, 1 << 20, None)
    monkeypatch.setattr(Machine, "of", lambda _: machine)
    weight, tokens = torch.randint(-8, 8, (200, 32), dtype=torch.int8), Dim("tokens")

    def inputs(count):
        return *operands(count, 150, 1, 1, 29, batch=1), masks(count, 150)[1]

    run = trd.compile(export(layer, inputs(5), ({2: tokens}, None, None, {0: tokens})))
    for count in (1, 70):
        assert_attends(run, layer, *inputs(count))


@pytest.mark.parametrize("width", [3, 17])
def test_a_bias_from_a_table_of_relative_positions(width):
    def relative(q, k, v, table):
        distances = (torch.arange(49)[:, None] - torch.arange(37)).abs()
        return grouped(q, k, v, F.embedding(distances, table).permute(2, 0, 1))

    args = *operands(49, 37, shared=2, width=width), torch.randn(49, 4)
    assert_attends(trd.compile(relative, args), relative, *args)


@pytest.mark.parametrize("tokens", [1, 40])
def test_subnormal_weights_count(tokens):
    q, (k, v) = torch.ones(5, 1, tokens, 1), torch.full((2, 5, 1, 64, 1), 1e30)
    k[:] = torch.tensor([-80, -88, -95, -103, -110]).view(5, 1, 1, 1)
    k[..., 0, :], v[..., 0, :] = 0, 0
    assert_attends(trd.compile(grouped, (q, k, v)), grouped, q, k, v)


def test_no_scores_are_stored():
    x = torch.empty(1, 2, 4096, 8)
    mod = trd.from_exported_program(export(grouped, [x, x + 1, x + 2]), run_ep_decomposition=False)
    sizes = re.findall(r"alloc_storage\(R.shape\(\[(\d+)\]", trd.get_pipeline()(mod).script())
    assert 0 < sum(map(int, sizes)) <= 2 * x.nbytes


def written_out(mask_scores):
    return lambda q, k, v, mask: mask_scores(q @ k.mT / 5, mask).softmax(-1) @ v


FORMS = {
    "added": written_out(lambda x, mask: torch.where(mask, 0, -math.inf) + x),
    "filled": written_out(lambda x, mask: x.masked_fill(~mask, -math.inf)),
    "finite": written_out(lambda x, mask: torch.where(mask, x, -1e4)),
    "three axes": lambda q, k, v, mask: written_out(torch.add)(q[0], k[0], v[0], mask.log()),
    "batched": lambda q, k, v, mask: torch.bmm(
        (torch.bmm(q.flatten(0, 1), k.mT.flatten(0, 1)).unflatten(0, (2, 4)) / 5 + mask.log())
        .softmax(3)
        .flatten(0, 1),
        v.flatten(0, 1),
    ),
    "torch's own": F.scaled_dot_product_attention,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_written_out_form_is_fused(form):
    function, tokens = FORMS[form], Dim("tokens")
    sizes = {2: tokens}, None, None, {0: tokens}
    mod = translate(function, [*operands(5, 140), masks(5, 140)[0]], sizes)
    assert "softmax" not in trd.get_pipeline()(mod).script()
    run = build(mod, "tuned")
    for count in (1, 30):
        args = operands(count, 140)
        args[1][0, 0, 139] = math.nan
        for mask in masks(count, 140):
            assert_attends(run, function, *args, mask)


@pytest.mark.parametrize(
    "score_mod", [None, lambda score, b, h, q, k: (score + (q - k) * h / 99).tanh()]
)
def test_flex_attention(score_mod):
    def flex(q, k, v):
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True)

    mask = create_block_mask(lambda b, h, q, k: (k < q) & (q - k < 70), None, None, 130, 130, "cpu")
    args = operands(130, 130, shared=2, width=16)
    with torch.no_grad():
        exported, expected = export(flex, args), flex(*args)
    torch.testing.assert_close(trd.compile(exported)(*args), expected)
    mod = trd.from_exported_program(exported)
    assert ("softmax" in trd.get_pipeline()(mod).script()) == bool(score_mod)
