"""Sums that drift, and differences that cancel. Each is held to float64 or to eager's bits."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from support.harness import BUILDS, assert_matches, build, check, translate


def largest_errors(function, *args, dynamic_shapes=None, builds=("plain", "tuned")):
    """For each build, relative to each result's largest magnitude in float64."""
    exact, mod = function(*(x.double() for x in args)), translate(function, args, dynamic_shapes)
    return [
        ((got - wanted).abs().max() / wanted.abs().max()).item()
        for how in builds
        for got, wanted in zip(build(mod, how)(*args), exact, strict=True)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [100, 768, 9000])
def test_a_constant_row_normalises_to_zero(length, dtype):
    def norms(x):
        return (
            F.layer_norm(x, [length], eps=1e-12),
            *torch.native_layer_norm(x, [length], None, None, 1e-12)[:1],
            F.group_norm(x, 1, eps=1e-12),
            F.instance_norm(x, eps=1e-12),
            F.batch_norm(x, None, None, training=True, eps=1e-12),
            x.var(-1),
        )

    x = torch.full((1, 2, length), 77.7, dtype=dtype)
    for how in ("plain", "tuned"):
        assert not any(y.any() for y in build(translate(norms, [x]), how)(x))


def test_layer_norm_keeps_its_digits_beside_a_large_mean():
    x = torch.randn(4, 768) + 1e3
    assert max(largest_errors(lambda x: [F.layer_norm(x, [768])], x, builds=BUILDS)) < 1e-6


def test_a_mean_near_zero_keeps_its_digits():
    x = torch.randn(50, 1040)
    x += 1e-3 - x.mean(1, True)
    assert max(largest_errors(lambda x: [torch.var_mean(x, 1)[1]], x)) < 2e-7


def test_squares_that_just_fit_in_eager_do_not_overflow():
    def norms(x):
        return F.layer_norm(x, [33]), F.group_norm(x, 1)

    x = torch.zeros(64, 33)
    x[:, :4] = torch.tensor([1, 1, -1, -1]) * 2.0**63
    x = x.gather(1, torch.rand(64, 33).argsort(1))
    assert max(largest_errors(norms, x)) < 1e-6


@pytest.mark.parametrize("order", [2, 3, -1, 0.5])
def test_the_norm_of_a_dynamic_single_element_takes_no_powers(order):
    def norms(x):
        return torch.linalg.vector_norm(x, order, 1), torch.linalg.vector_norm(x[0], order)

    single = torch.tensor([[-1e30], [1e-30], [0.13]])
    check(norms, torch.randn(3, 4), dynamic_shapes=[{1: Dim("n")}], others=[[single]])


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_long_product_does_not_drift(is_dynamic):
    def products(x):
        image = x.T[None, :, None]
        return (
            *(x.T @ x, x[:, 0] @ x, x.T @ x[:, 0], x[:, 0] @ x[:, 1], x.sum(0), x.mean()),
            *(F.conv2d(image, image.expand(3, -1, -1, -1)), F.adaptive_avg_pool2d(image, (1, 2))),
        )[: 6 if is_dynamic else 8]

    x, shapes = torch.full((10**6, 4), 0.1), [{0: Dim("n")}] if is_dynamic else None
    assert max(largest_errors(products, x, dynamic_shapes=shapes)) < 2e-5


def test_a_dynamic_depth_on_each_side_of_a_block():
    def whole(n):
        return [torch.randint(-9, 9, (n, 19)).float()]

    others = [whole(n) for n in (0, 1, 1023, 1024, 1025, 2048, 16 * 1024 + 3)]
    check(
        lambda x: (x.T @ x, x[:, 0] @ x, x[:, 0] @ x[:, 1]),
        *whole(5),
        dynamic_shapes=[{0: Dim("n")}],
        others=others,
    )


def test_a_long_sum_does_not_drift():
    def sums(x):
        return x.sum(), x.mean(), x.softmax(0).sum(), x @ x, x.var(), x[:1000].sum()

    assert max(largest_errors(sums, torch.rand(3_000_000) + 100)) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_product_is_rounded_before_it_is_added_to(dtype):
    a, b = torch.rand(2, 8, dtype=dtype)
    check(lambda a, b: (a * a - b * b, a * b + 1), a, b, others=[(a, a)], builds=BUILDS, exact=True)


def test_what_is_one_kernel_in_eager_does_not_overflow_half_way():
    def fused(x, y):
        return torch.addcmul(-x, x, y), torch.add(-x, x, alpha=1.5), torch.lerp(x, x * 0, y - 1.25)

    check(fused, torch.tensor([3e38, -1, 0.3] * 16), torch.full((48,), 1.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_a_window_wholly_in_the_padding(dtype):
    def pools(x):
        return (
            F.max_pool2d(x, 2, 1, 1, 2),
            F.max_pool2d(x, 2, 1, 1, 2, return_indices=True),
            F.max_pool2d(x.expand(1, 1, 5, 1), 2, 1, 1, 2, return_indices=True),
            F.max_pool1d(x[0], 2, 1, 1, 2, return_indices=True),
        )

    x = torch.ones(1, 1, 1, 1, dtype=dtype)
    check(pools, x, exact=True, others=[[x * -math.inf]])
    assert_matches(pools(x)[0], x * -math.inf)


@pytest.mark.parametrize("size", [1, 2.0**127])
def test_an_unbiased_spread_is_rounded_once(size):
    def spreads(x):
        return x.std(1), (x / size).var(1), x[:, 1:].std(1)

    x = torch.tensor([[0, 0, 0, 1.75], [0.25, 0.5, 1, 1.5]]) * size
    for dynamic_shapes in (None, [{1: Dim("n", min=3)}]):
        check(spreads, x, dynamic_shapes=dynamic_shapes, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_lowering_does_not_reach_into_an_earlier_block(dtype):
    def function(x, w):
        normed = F.batch_norm(x, w[0], w[1].abs())
        product = F.linear(x, w)
        count = x.nonzero().shape[0]
        return product + w[0], normed * 2, x.new_ones(count)

    check(function, *torch.randn(2, 3, 3).to(dtype))
