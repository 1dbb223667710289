"""Corners that PyTorch's sample inputs seldom reach: NaN, infinities, ties and narrow dtypes."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.export import Dim
from torch.nn.modules.linear_cross_entropy import _linear_cross_entropy_batch_chunked as chunked

import torch_relax_div as trd
from support.edge_values import all_pairs, edges
from support.harness import BUILDS, assert_like_eager, check
from support.marks import exhaustive
from torch_relax_div.dtypes import FLOATS, HALVES, INTEGERS

ROWS = tensor(
    [[1, nan, 3, nan], [-inf] * 4, [2, inf, 2, -inf], [-0.0, 0.0, -0.0, -1], [5, 5, -7, 5]]
)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_and_infinity_in_reductions(dtype):
    def program(x):
        extremes = (
            x.amax(1),
            x.amin(1),
            x.argmax(1),
            x.argmin(1),
            *x.max(1),
            *x.min(0),
            x.max(),
            x[1:].argmax(),
        )
        orders = (
            *x.sort(stable=True),
            *x.sort(descending=True, stable=True),
            x.topk(2).values,
            x.median(1).values,
        )
        scans = *x.cummax(1), *x.cummin(1), x.cumsum(1), x.logcumsumexp(1)
        return (
            extremes,
            orders,
            scans,
            x.nanmedian(1).values,
            x.kthvalue(3).values,
            x.logsumexp(1),
            x.softmax(1),
            x.log_softmax(1),
            x.nansum(1),
        )

    check(program, ROWS.to(dtype), builds=BUILDS)


def test_nan_and_infinity_in_pooling():
    def program(x):
        return (
            *F.max_pool2d(x, 2, 1, 1, return_indices=True),
            F.max_pool2d(x, 2),
            *F.adaptive_max_pool2d(x, (3, 3), return_indices=True),
            F.avg_pool2d(x, 2, 1),
        )

    check(program, ROWS[None], builds=BUILDS)


UNARY = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "digamma",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "frac",
    "i0",
    "isfinite",
    "isinf",
    "isnan",
    "lgamma",
    "log",
    "log10",
    "log1p",
    "log2",
    "logit",
    "nan_to_num",
    "neg",
    "relu",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sinc",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
]
ACTIVATIONS = [
    "celu",
    "elu",
    "hardshrink",
    "hardsigmoid",
    "hardtanh",
    "leaky_relu",
    "logsigmoid",
    "mish",
    "relu6",
    "selu",
    "silu",
    "softplus",
    "softsign",
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_unary_functions_at_special_values(dtype):
    sizes = tensor(
        [0, 1e-30, 1e-6, 0.3, 0.5, 0.999, 1, 1.5, 2.5, 3, 20.25, 80, 1e4 + 0.5, inf], dtype=dtype
    )
    x = torch.cat([sizes, -sizes, tensor([nan], dtype=dtype)])
    check(lambda x: [getattr(torch, name)(x) for name in UNARY], x)
    check(lambda x: [getattr(F, name)(x) for name in ACTIVATIONS], x)


def test_a_fully_masked_row_of_attention_is_zero():
    q, k, v = torch.randn(3, 2, 4, 3, 8)
    mask = tensor([[True, False, True], [False] * 3, [True] * 3])

    def program(q, k, v, mask):
        additive = torch.where(mask, 0.0, -inf)
        grouped = F.scaled_dot_product_attention(
            q, k[:, :2], v[:, :2], is_causal=True, scale=0.3, enable_gqa=True
        )
        return [F.scaled_dot_product_attention(q, k, v, m) for m in (mask, additive)], grouped

    check(program, q, k, v, mask, builds=BUILDS)


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS], ids=str)
def test_integers_and_bools_accumulate_in_int64(dtype):
    x = torch.full((3, 300), 127).to(dtype)
    check(
        lambda x: (
            x.sum(),
            x.sum(1, dtype=dtype),
            x[:, :9].prod(1),
            x.cumsum(1),
            x.any(0),
            x.amax(1),
            x.count_nonzero(),
        ),
        x,
        builds=BUILDS,
    )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_floats_accumulate_in_float32(dtype):
    def program(x):
        return (
            x.sum(),
            x.mean(),
            x @ x,
            x.cumsum(0),
            x.softmax(0),
            F.conv1d(x[None, None], x[None, None, :3000]),
            F.avg_pool1d(x[None], 4096),
        )

    check(program, torch.ones(4096, dtype=dtype), builds=BUILDS, exact=True)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_smooth_interpolation(mode, align_corners, antialias):
    sizes = [
        {"size": (3, 29)},
        {"size": (1, 11)},
        {"scale_factor": (0.4, 1.7)},
        {"scale_factor": (1.05, 1)},
    ]
    options = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    check(
        lambda x: [F.interpolate(x, **size, **options) for size in sizes],
        torch.randn(1, 2, 13, 11),
        builds=["tuned"],
    )


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_interpolation_picks_eagers_pixels(mode):
    def program(*images):
        sizes = [{"size": n} for n in (3, 7, 14, 41, 82)] + [
            {"scale_factor": s} for s in (0.6, 1, 1.05, 1.3, 2, 2.05, 3, 4)
        ]
        return [F.interpolate(x, mode=mode, **size) for x in images for size in sizes]

    check(
        program,
        torch.randn(1, 1, 14),
        torch.randn(1, 1, 2, 10),
        torch.randn(1, 4, 3, 6, 2),
        builds=["tuned"],
        exact=True,
    )


def test_empty_and_0_d_tensors():
    def program(empty, one):
        reduced = (
            empty.sum(1),
            empty.mean(1),
            empty.prod(),
            empty.any(1),
            empty.all(),
            empty.amax(0),
            empty @ empty.T,
        )
        lone = (
            one.sum(0),
            one.argmax(),
            *one.sort(),
            one.cumsum(-1),
            one.softmax(0),
            one.flip(0),
            *one.max(0),
            one[None].T,
        )
        return (
            reduced,
            lone,
            torch.cat([empty, one.expand(3, 2)], 1),
            empty.reshape(0, 5),
            F.pad(empty, (1, 1), value=2),
        )

    check(program, torch.zeros(3, 0), tensor(2.5), builds=BUILDS)


def test_names_that_are_keywords_or_not_ascii():
    class Awkward(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleDict({"gewicht-ä 1": torch.nn.Linear(2, 2)})

        def forward(self, größe, int, blockIdx):
            return self.layers["gewicht-ä 1"](größe) + (int // blockIdx)  # "%s" \\ >>

    check(Awkward(), torch.ones(2), tensor([4, 5]), tensor([2, 2]))


@pytest.mark.parametrize(("channels", "groups"), [(2, 1), (16, 2)])
def test_an_infinite_tap_reaches_only_its_own_outputs(channels, groups):
    def function(x, weight):
        return [
            F.conv_transpose2d(x, weight, None, stride, padding, extra, groups, dilation)
            for stride, padding, extra, dilation in ((1, 1, 0, 1), (2, 0, 1, 1), (1, 1, 2, 3))
        ]

    weight = torch.randn(channels, 3, 3, 2)
    weight[0, 0, 0, 0] = float("inf")
    check(function, torch.rand(2, channels, 5, 4), weight)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32, torch.float64], ids=str)
def test_linspace_has_eagers_bits(dtype):
    def spaced(start, end):
        lengths = 0, 1, 2, 7, 31, 50, 99
        return [
            torch.linspace(a, b, n, dtype=dtype)
            for a, b in ((start, end), (4.3, 251))
            for n in lengths
        ]

    others = [(torch.tensor(a), torch.tensor(b)) for a, b in ((0.0, 210), (99.9, 1), (7.0, 7))]
    check(spaced, torch.tensor(2.5), torch.tensor(200), others=others, exact=True)


def test_nextafter_steps_over_every_edge():
    check(torch.nextafter, *all_pairs(edges(torch.float32), edges(torch.float32)), exact=True)


@pytest.mark.parametrize("length", [1, 128, 129, 1000])
def test_nonzero_across_spans(length):
    x = torch.rand(length, 3) < 0.4
    check(torch.nonzero, x, others=[(x & False,), (x | True,)], exact=True)


@pytest.mark.parametrize("mode", ["bicubic", *exhaustive(["bilinear"])])
def test_bytes_are_resized_in_eagers_fixed_point(mode):
    def program(x):
        options = [{"antialias": True}, {"align_corners": True}, {}]
        sizes = [(7, 40), (31, 1), (13, 9)]
        resized = [
            F.interpolate(x, n, mode=mode, **y) for y in options for n in sizes[: 2 + (not y)]
        ]
        return *resized, F.interpolate(x, scale_factor=1.3, mode=mode)

    check(program, torch.randint(256, (2, 3, 13, 17), dtype=torch.uint8), builds=["tuned"])


def test_a_loss_in_chunks_and_its_gradients():
    def program(x, matrix, target, bias, weight):
        options = "mean", 2, 0.0, 4, "accurate", torch.float32, True, True, True, True
        return chunked(x, matrix, target, bias, weight, *options)

    shapes = (9, 4), (5, 4), (5,), (5,)
    x, matrix, bias, weight = map(torch.rand, shapes)
    args = x, matrix, torch.arange(9) % 5, bias, weight
    torch.testing.assert_close(trd.compile(program, args)(*args), program(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rank", [2, 3])
def test_fractional_max_pooling_picks_eagers_pixels(rank, dtype):
    def pools(x, samples):
        pool = getattr(torch.ops.aten, f"fractional_max_pool{rank}d")
        return pool(x, [3, 2, 2][:rank], [4, 5, 1][:rank], samples), pool(
            x[0], [2] * rank, [3] * rank, samples[:1]
        )

    def drawn(*shape):
        values = torch.tensor([0, -0.0, 1, 2, -inf, nan] + [-1] * 9, dtype=dtype)
        return values[torch.randint(15, shape[: rank + 2])], torch.rand(2, 3, rank, dtype=dtype)

    shapes, others = [{3: Dim.AUTO}, None], [drawn(2, 3, 11, 23 if rank == 2 else 9, 6)]
    check(pools, *drawn(2, 3, 11, 9, 6), dynamic_shapes=shapes, others=others, exact=True)


def test_older_spellings():
    def older(x, weight):
        traced = torch._convolution(x, weight, None, [2], [1], [1], True, [1], 1, *[False] * 4)
        return torch.conv_tbc(x, weight, weight[0, 0], 1), torch.range(1, 8, 2), traced

    check(older, torch.randn(6, 3, 4), torch.randn(3, 4, 2))


@pytest.mark.skipif(not hasattr(torch.linalg, "polar"), reason="this version of torch lacks them")
@pytest.mark.parametrize("dtype", [torch.float32, torch.cfloat], ids=str)
def test_polar_factors_and_square_roots(dtype):
    def factors(a):
        return *torch.linalg.polar(a), torch.linalg.matrix_sqrth(a.mH @ a + torch.eye(3))

    a = torch.randn(2, 5, 3, dtype=dtype)
    assert_like_eager(trd.compile(factors, (a,)), factors, [a])


@pytest.mark.skipif(
    not hasattr(torch.ops.aten, "_upsample_inter_area2d"), reason="this version of torch lacks it"
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_resizing_by_area(dtype):
    def resized(x):
        options = {"size": (10, 7)}, {"size": (12, 4)}, {"scale_factor": (0.3, 1.01)}
        return [F.interpolate(x, mode="inter-area", **option) for option in options]

    def image(*size):
        x = (torch.rand(2, 3, *size) * 255).to(dtype)
        return x.masked_fill(x < 9, nan if x.is_floating_point() else 0)

    shapes, others = [{2: Dim.AUTO, 3: Dim.AUTO}], [[image(98, 6)], [image(10, 7)]]
    check(resized, image(12, 31), dynamic_shapes=shapes, others=others)


def test_a_negative_zero_that_is_given_as_an_argument_keeps_its_sign():
    def program(x, at):
        results = [
            F.pad(x, (1, 1), value=-0.0),
            torch.constant_pad_nd(x, (-1, 1), -0.0),
            x.nan_to_num(-0.0, -0.0, -0.0),
            x.masked_fill(x > 0, -0.0),
            x.index_fill(0, at, -0.0),
            x.scatter(0, at[None], -0.0),
            x.clone().fill_diagonal_(-0.0),
            F.threshold(x, 5, -0.0),
            torch.where(x > 0, x, -0.0),
            torch.full_like(x, -0.0),
        ]
        return [1 / result for result in results]

    x = torch.tensor([[nan, 1, -2], [inf, -inf, 3]])
    check(program, x, torch.tensor([1]), exact=True)
