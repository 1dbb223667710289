"""The comparator passes other roundings, and catches planted faults."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

import torch_relax_div as trd
from support.marks import exhaustive
from support.planted_faults import AttentionScale, SwappedGelu, masked
from support.zoo import MODELS
from torch_relax_div.comparison import Reference, difference

QUICK = ["bert", "gpt2", "llama", "gemma2", "vit", "swin", "convnext", "segformer", "clip", "unet"]
OTHERS = [name for name in MODELS if "float16" not in name and name not in QUICK]


@pytest.mark.parametrize("name", [*QUICK, *exhaustive(OTHERS)])
def test_planted_faults_are_caught_in_the_zoo(name):
    case = MODELS[name]()
    run = partial(case.module, *case.args)
    reference = Reference(run)
    for fault in (SwappedGelu(), AttentionScale()):
        with torch.no_grad(), fault:
            actual = run()
        assert bool(reference.differences(actual)) == fault.is_touched, fault

    def first_output():
        return torch.utils._pytree.tree_leaves(run())[0]

    assert Reference(lambda: masked(first_output())).differences(masked(first_output(), -50))


def test_the_faults_touch_a_transformer():
    case = MODELS["bert"]()
    with SwappedGelu() as gelu, AttentionScale() as attention:
        case.module(*case.args)
    assert gelu.is_touched and attention.is_touched


@torch.library.custom_op("trd_tests::double_beside_a_mask", mutates_args=())
def double_beside_a_mask(x: torch.Tensor) -> torch.Tensor:
    return masked(x)


double_beside_a_mask.register_fake(torch.empty_like)
trd.decomposition(double_beside_a_mask)(partial(masked, factor=-50))


def test_verify_sees_a_fault_beside_a_mask():
    x = torch.randn(8, 8)
    result = trd.verify(lambda x: double_beside_a_mask(x), (x,))
    assert "16 of 64 elements differ" in str(result)
    assert "double_beside_a_mask" in result.first_divergence.what
    assert trd.verify(lambda x: double_beside_a_mask(x), (x,), tolerance=30)


def test_no_element_loosens_anothers_bound():
    x, weight = torch.randn(4, 64), torch.randn(64, 8)
    louder = torch.cat([x[:1], x[1:] * 1e9])
    quiet, beside = (Reference(partial(torch.mm, y, weight)).bounds()[0][0] for y in (x, louder))
    assert torch.equal(quiet, beside)
    assert quiet.max() < 1e-4 * (x[0] @ weight).abs().max()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_another_order_of_summing_passes_and_a_lost_term_does_not(dtype):
    x, weight = torch.randn(64, 300).to(dtype), torch.randn(300, 64).to(dtype)
    reference = Reference(lambda: x @ weight)
    assert not reference.differences(x.flip(1) @ weight.flip(0))
    assert reference.differences(x[:, 1:] @ weight[1:])


WIDELY_BOUNDED = {
    "a transform": torch.fft.fft,
    "a complex quotient": lambda x: torch.complex(x, x.flip(0)) / (x + 2j),
    "flex_attention": lambda x: flex_attention(*[x.view(1, 2, 8, 16)] * 3),
}


@pytest.mark.parametrize("name", WIDELY_BOUNDED)
def test_the_wider_bounds_catch_a_small_error(name):
    x = torch.randn(256)
    reference = Reference(partial(WIDELY_BOUNDED[name], x))
    assert not reference.differences(reference.expected * (1 + 2e-7))
    assert reference.differences(reference.expected * (1 + 1e-4))


def test_eagers_own_error_in_a_transform_passes_where_it_has_none_by_luck():
    x = torch.full((16, 1100), 1e4 + 1e4j)
    reference = Reference(partial(torch.fft.irfft2, x))
    exact = torch.fft.irfft2(x.cdouble())
    errors = (reference.expected - exact).masked_fill(exact.abs() > 1e-3, 0)
    assert not reference.differences((exact + errors.roll(1, 0)).float())
    assert reference.differences((exact + 1e-2).float())


def test_a_sum_passes_in_any_order():
    x = torch.randn(5000, 6)
    reference = Reference(lambda: x.sum(1), rounds=100)
    assert not reference.differences(sum(x.unbind(1)))
    assert reference.differences(x.sum(1) + 1e-4)


def test_float64_does_not_pass_with_the_precision_of_float32():
    x = torch.rand(100, dtype=torch.float64)
    assert Reference(x.exp).differences(x.float().exp().double())


def test_what_has_one_right_answer_must_be_equal():
    a, b = torch.rand(2, 100) + 1
    for function in (lambda: (a * b + 1) / b, lambda: a % b, lambda: a.flip(0).relu()[a > 1.5]):
        assert Reference(function).differences(function().nextafter(torch.tensor(math.inf)))
    assert Reference(lambda: torch.tensor(2**60)).differences(torch.tensor(2**60 + 1))
    assert difference(torch.tensor(0.0), torch.tensor(-0.0))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0.0])
def test_nan_and_inf_must_be_in_their_places(value):
    x = torch.tensor([1, math.nan, math.inf])
    reference = Reference(x.exp)
    for position in range(3):
        wrong = x.exp().index_fill(0, torch.tensor(position), value)
        assert bool(reference.differences(wrong)) == (repr(value) != repr(x[position].item()))


def test_only_a_choice_that_rounding_decides_may_go_either_way():
    x = torch.tensor([[1.0, 1 + 1e-7], [1.0, 1.001]])
    reference = Reference(lambda: x.exp().argmax(1))
    assert not reference.differences(torch.tensor([0, 1]))
    assert reference.differences(torch.tensor([1, 0]))


def test_a_constant_row_leaves_no_room_for_noise():
    x = torch.full((768,), 77.7)
    assert Reference(lambda: F.layer_norm(x, [768], eps=1e-12)).differences(x * 0 + 0.1)


def test_the_bounds_reach_through_a_branch():
    x = torch.rand(5)
    reference = Reference(lambda: torch.cond(x.sum() > 0, torch.exp, torch.sin, (x,)))
    assert not reference.differences(x.exp() * (1 + 2e-7))
    assert reference.differences(x.exp() * (1 + 2e-5))


def test_random_inputs_would_widen_every_bound_and_are_refused():
    with pytest.raises(ValueError, match="randn"):
        Reference(lambda: torch.randn(3)).bounds()
