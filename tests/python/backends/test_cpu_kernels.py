"""The CPU pipeline's own kernels, on ragged shapes and for each vector width."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
import tvm
from torch import nn
from torch.export import Dim
from tvm import relax
from tvm.target import Target

import torch_relax_div as trd
from support.edge_values import all_pairs, edges, family, survivable
from support.harness import (
    assert_like_eager,
    assert_matches,
    called_kernels,
    check,
    runner,
    strided,
    translate,
)
from torch_relax_div.backends.cpu.llvm.statements import imported
from torch_relax_div.backends.cpu.machine import Machine
from torch_relax_div.dtypes import FLOATS, INTEGERS
from torch_relax_div.ir.code import Code


def assert_compiles(function, args, target, others=(), dynamic_shapes=None, exact=False):
    run = trd.compile(function, tuple(args), target=target, dynamic_shapes=dynamic_shapes)
    for inputs in (args, *others):
        assert_like_eager(run, function, inputs, exact)


def test_matrix_products_of_ragged_sizes(target):
    choose = random.Random(0).choice
    sizes = [[choose([1, 2, 3, 7, 16, 33, 50, 130]) for _ in "mkn"] for _ in range(12)]
    weights = [torch.randn(n, k) for _, k, n in sizes]

    def products(*operands):
        pairs = list(zip(operands[::2], operands[1::2]))
        return [
            (a @ b, (b.mT @ a.mT).relu(), F.linear(a, w, w[:, 0]))
            for (a, b), w in zip(pairs, weights)
        ]

    assert_compiles(
        products,
        [x for m, k, n in sizes for x in (torch.randn(2, m, k), torch.randn(k, n))],
        target,
    )


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8], ids=str
)
def test_products_in_other_dtypes(dtype):
    a, b = (torch.randint(-9, 9, shape).to(dtype) for shape in ((3, 1, 9, 70), (2, 70, 37)))
    check(lambda a, b: (a @ b, a[0, 0] @ b[0, :, 0], a[0, 0, 0] @ b), a, b, exact=True)


def test_convolutions(target):
    layers = [
        nn.Conv2d(6, 20, 3, padding=1),
        nn.Conv2d(6, 70, 1, stride=2, bias=False),
        nn.Conv2d(6, 9, (2, 3), (2, 1), (0, 2), (1, 2), groups=3),
        nn.Conv2d(6, 3, (11, 13), groups=3),
        nn.Conv2d(6, 12, 3, groups=6, padding="same", dilation=2),
        nn.Sequential(
            nn.Conv2d(6, 40, 1),
            nn.ReLU6(),
            nn.Conv2d(40, 40, 5, 2, 2, groups=40),
            nn.BatchNorm2d(40),
            nn.Conv2d(40, 5, 1),
        ),
        nn.Sequential(
            nn.Conv2d(6, 17, 3),
            nn.MaxPool2d(3, 2, 1),
            nn.GroupNorm(1, 17),
            nn.ConvTranspose2d(17, 4, 3, 2),
            nn.Softmax(1),
        ),
        nn.Sequential(
            nn.Flatten(2), nn.Conv1d(6, 33, 4, 3), nn.Unflatten(1, (3, 11)), nn.Linear(47, 5)
        ),
        nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv3d(2, 5, 2, padding=1), nn.Flatten()),
    ]

    class Each(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    model, others = Each(layers).eval(), [[torch.randn(n, 6, 11, 13)] for n in (1, 5)]
    assert_compiles(model, [torch.randn(2, 6, 11, 13)], target)
    assert_compiles(model, [torch.randn(2, 6, 11, 13)], target, others, [{0: Dim("batch", max=9)}])


def test_zero_padding_before_a_convolution():
    layer = nn.Conv2d(3, 3, 3, 2, (0, 1), groups=3)
    widths = [(0, 1, 2, 0), (3, 1), (1, -1, 1, 1), (0, 0, 0, 0, 1, -1)]

    class Padded(nn.ModuleList):
        def forward(self, x):
            padded = [*(F.pad(x, w) for w in widths), F.pad(x, (1, 1), value=2)]
            return padded[0], [layer(y) for y in padded], layer(F.pad(x[0], widths[0]))

    check(Padded([layer]), torch.randn(2, 3, 7, 8))


def uses_winograd(layer, x):
    return any("winograd" in name for name in called_kernels(layer, x))


@pytest.mark.parametrize(("padding", "size"), [(1, (7, 10)), (0, (10, 9)), ((3, 0), (1, 8))])
def test_winograd_keeps_inf_and_nan_in_their_places(padding, size, target):
    layer = nn.Sequential(nn.Conv2d(130, 135, 3, padding=padding), nn.ReLU())
    x = torch.randn(2, 130, *size)
    odd = x.clone()
    odd[0, 5, 0, 0], odd[0, 129, -1, -1], odd[1, 64, 0, 4] = math.inf, math.nan, -math.inf
    assert uses_winograd(layer, x)
    assert_compiles(layer, [x], target, [[odd]])


def test_winograd_with_huge_pixels_and_a_dynamic_batch():
    layer, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(2, 128, 8, 8)
    run = trd.compile(layer, (x,), dynamic_shapes=[{0: Dim("batch", max=9)}])
    x = torch.randn(3, 128, 8, 8)
    x[0, 0, 0, 0], x[1, 0, 0, :2] = 1e30, 3e38  # The sum of the last two overflows.
    assert_like_eager(run, layer, [x])


def without_taps(mask):
    layer = nn.Conv2d(128, 128, 3, padding=1)
    layer.weight.data[mask] = 0
    return layer


@pytest.mark.parametrize(
    "zeros",
    [
        lambda: torch.rand(128, 128, 3, 3) < 0.5,
        lambda: torch.rand(128, 128, 3, 3) < 0.02,
        lambda: (slice(None), slice(None), 2),
        lambda: (slice(64), slice(None), 0, 0),
        lambda: (5, 3, 1, 1),
    ],
)
def test_a_huge_pixel_leaves_alone_the_outputs_that_do_not_read_it(zeros):
    layer, x = without_taps(zeros()), torch.randn(1, 128, 8, 8)
    one, every = x.clone(), x.clone()
    one[0, 3, 4, 4], every[0, :, 4, 4] = 1e8, 1e8
    assert_compiles(layer, [x], None, [[one], [every]])


@pytest.mark.parametrize(("channels", "large"), [(128, 3), (35, 34)])
def test_winograd_takes_the_plain_sum_where_one_value_outweighs_a_window(channels, large):
    layer, x = nn.Conv2d(channels, 128, 3, padding=1), torch.zeros(1, channels, 8, 8)
    layer.weight.data[5, large, 1, 1], x[0, large, 4, 4] = 0, 1e8
    assert uses_winograd(layer, x)
    assert trd.compile(layer, (x,))(x)[0, 5, 4, 4] == layer.bias[5]


def test_a_bias_in_another_order_than_its_product():
    def scores(q, table, places):
        bias = table[places].sin().permute(2, 0, 1)
        return q @ q.mT + bias, (q * 2) @ q.mT + bias

    assert_compiles(
        scores, [torch.randn(3, 40, 8), torch.randn(9, 3), torch.randint(9, (40, 40))], None
    )


@pytest.mark.parametrize("threads", [1, 3, 5, 70])
def test_any_number_of_threads_covers_each_element_once(threads):
    def program(x):
        return x * 2, x.cumsum(1), x @ x.T

    x, before = torch.randint(99, (517, 300)), torch.get_num_threads()
    run, expected = trd.compile(program, (x,)), program(x)
    torch.set_num_threads(threads)
    try:
        assert_matches(run(x), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "shape", [(5, 3), (300, 129), (3, 70001), (70001, 3), (9, 40, 515)], ids=str
)
def test_maps_and_reductions_large_enough_for_threads(shape, target):
    def program(x):
        rows = (
            x.softmax(-1),
            x.log_softmax(0),
            F.layer_norm(x, x.shape[-1:]),
            x.var(-1),
            x.argmax(-1),
        )
        whole = x.mean(), x.amin(), (x > 4).any(), x.mean(0), x.abs().amax((0, -1))
        return rows, whole, torch.cat([x.mT * 2, -x.mT], -1), F.pad(x, (3, 1)).flatten()[1::2]

    assert_compiles(program, [torch.randn(shape)], target)


def test_the_division_family_for_each_vector_width(target):
    pairs = [survivable(*all_pairs(edges(dtype), edges(dtype))) for dtype in (*INTEGERS, *FLOATS)]

    def each(*flat):
        return [family(a, b) for a, b in zip(flat[::2], flat[1::2])]

    args = tuple(x for pair in pairs for x in pair)
    assert_matches(
        trd.compile(each, args, target=target)(*args), each(*map(strided, args)), exact=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_float_floor_division_near_whole_quotients(dtype, target):
    """Each row has quotients of one size, so that whole vectors take the fast path or leave it."""
    info, count = torch.finfo(dtype), 4096
    largest = 2.0 ** torch.tensor([0, 1, 8, 20, 21, 22, 24, 49, 50, 51, 53], dtype=dtype)[:, None]
    scale = torch.tensor([info.tiny / 64, 1, 2.0**70], dtype=dtype)[:, None, None]
    b = torch.randn(3, len(largest), count, dtype=dtype) * scale
    a = ((torch.rand_like(b) * 2 - 1) * largest).round() * b
    a = a.where(torch.rand_like(a) < 0.4, a.nextafter(torch.randn_like(a) * math.inf))
    run = trd.compile(lambda a, b: a // b, (a, b), target=target)
    assert_matches(run(a, b), strided(a) // strided(b), exact=True)


@pytest.mark.parametrize("bits", [20, 30, 31, 50, 51, 63])
def test_int64_division_on_both_sides_of_each_fast_path(bits):
    def program(a, b):
        return (
            family(a, b),
            a.float(),
            a.double(),
            [(x * 0.9).long() for x in (a.float(), a.double())],
            [
                (a // n, a % n, a.div(n, rounding_mode="trunc"), a.fmod(n))
                for n in (7, -7, 2**30 - 1, 2**40 + 1)
            ],
        )

    b = torch.randint(1, 2 ** (bits // 2), (4000,)) * (torch.randint(2, (4000,)) * 2 - 1)
    a = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (4000,)) * 2 // b * b + torch.randint(
        -1, 2, (4000,)
    )
    check(program, a, b, builds=["tuned"], exact=True)


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf, torch.sigmoid])
def test_vector_math_is_within_a_few_units_in_the_last_place(function, target):
    sizes = torch.cat(
        [
            torch.logspace(-44, 3, 20000),
            torch.linspace(0, 110, 200001),
            torch.tensor([math.inf, math.nan]),
        ]
    )
    x = torch.cat([sizes, -sizes])
    actual, expected = (
        trd.compile(lambda x: function(x), (x,), target=target)(x),
        function(x.double()).float(),
    )
    info = torch.finfo(torch.float32)
    torch.testing.assert_close(
        actual,
        expected,
        rtol=3 * info.eps,
        atol=info.tiny if function is torch.sigmoid else 2 * info.tiny * info.eps,
        equal_nan=True,
    )
    assert torch.equal(actual.signbit()[~x.isnan()], expected.signbit()[~x.isnan()])


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 8)), 2),
        (nn.Sequential(nn.LayerNorm(64), nn.Softmax(-1)), 1),
        (lambda x: x.long() // x.T.long().T, 1),
        (lambda x: x * torch.arange(64.0).sin().softmax(0), 1),
    ],
    ids=["packed and fused", "rows", "zero check", "constants"],
)
def test_what_is_fused(function, count):
    assert len(called_kernels(function, torch.randn(32, 64))) == count


@pytest.mark.parametrize("size", [5, 100_000])
def test_a_zero_is_found_wherever_it_is(size):
    a = torch.ones(size, dtype=torch.int32)
    for function in (lambda a, b: a // b, lambda a, b: (a // b).sum()):
        run = trd.compile(function, (a, a))
        for position in (0, size // 2, size - 1):
            with pytest.raises(ZeroDivisionError):
                run(a, a.index_fill(0, torch.tensor(position), 0))
            assert_matches(run(a, a), function(a, a))


def test_a_long_chain_compiles():
    def chain(x):
        for _ in range(300):
            x = (x * x + 0.25).clamp(max=2) % 1.5
        return x

    assert_compiles(chain, [torch.rand(40)], None, exact=True)


def test_a_kernel_that_no_rule_fits_is_threaded():
    x = torch.randn(300, 400)
    lowered = trd.get_pipeline()(translate(lambda x: x.cumsum(1), [x]))
    assert "T.parallel" in lowered["scan"].script()


def test_the_pipeline_takes_modules_from_elsewhere():
    x = relax.Var("x", relax.TensorType([4, 6, 9, 9], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            halves = builder.emit(
                relax.op.split(relax.op.nn.avg_pool2d(relax.op.atan(x), (2, 2), (2, 2)), 2, 1)
            )
            result = builder.emit_output(relax.op.floor_divide(halves[0], relax.op.abs(halves[1])))
        builder.emit_func_output(result)
    data = torch.randn(4, 6, 9, 9)
    a, b = F.avg_pool2d(data.atan(), 2).chunk(2, 1)
    run = runner(relax.build(builder.get(), trd.host_target(), relax_pipeline=trd.get_pipeline()))
    assert_matches(run(data), (a / b.abs()).floor())


def test_neon_code_is_generated():
    target = Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"})
    assert (Machine.of(target).lanes(), Machine.of(target).vector_registers) == (4, 32)
    mod = translate(nn.Sequential(nn.Linear(64, 96), nn.GELU()), [torch.randn(33, 64)])
    library = relax.build(mod, target, relax_pipeline=trd.get_pipeline(target)).mod.imports[0]
    assert library.inspect_source("asm").count("fmla") > 24


def test_the_first_rows_of_a_product_are_not_a_reshape_of_it():
    a = torch.randn(512, 16)
    check(lambda a: ((a @ a.T)[0] + 1, F.avg_pool2d(a.view(8, 32, 32), 2)[:1]), a, builds=["tuned"])


def test_the_printer_refuses_a_statement_that_it_does_not_know():
    code = Code()
    with code.repeat_while(tvm.tirx.Var("flag", "bool")):
        pass
    with pytest.raises(NotImplementedError, match="While"):
        imported(code.finish(), {}, {}, Machine.of(trd.host_target()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_an_operand_that_lies_across_the_result(target, dtype):
    def function(x, y):
        return x.mT + y, x.permute(2, 0, 1).contiguous(), F.pad(x.mT, (1, 2)), (x.mT * y).flip(2)

    inputs = [[(torch.randn(2, *s) * 9).to(dtype) for s in ((n, 19), (19, n))] for n in (35, 3)]
    shapes = [{1: (size := Dim("n"))}, {2: size}]
    assert_compiles(function, inputs[0], target, inputs[1:], shapes, exact=True)


def test_large_operands_that_are_packed_by_each_task(target):
    def function(x, w, image, taps):
        return (
            F.linear(x, w).relu(),
            x @ w[:210].T.expand(2, -1, -1),
            F.conv2d(image, taps, groups=2),
        )

    shapes = (2, 111, 410), (333, 410), (1, 140, 6, 7), (270, 70, 3, 3)
    assert_compiles(function, list(map(torch.randn, shapes)), target)


def test_a_size_that_is_spelled_in_two_ways():
    def program(x):
        return x // x.unfold(0, 1, 2).mT + 1

    x, other = torch.randn(6, 2), torch.randn(9, 2)
    shapes = ({0: torch.export.Dim.AUTO},)
    check(program, x, builds=["tuned"], dynamic_shapes=shapes, others=[[other]], exact=True)


@pytest.mark.parametrize("count", [2, 3])
def test_short_rows_and_every_other_element(count):
    def program(x):
        return x * x.flip(1) + x[:, :1], x.flatten()[::2] * 2, x.flatten()[1::2].double()

    others = [[torch.randn(n, count)] for n in (3, 16, 4099)]
    shapes = ({0: torch.export.Dim.AUTO},)
    check(program, torch.randn(21, count), builds=["tuned"], dynamic_shapes=shapes, others=others)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int64], ids=str)
def test_four_planes_become_pixels(dtype):
    def program(x):
        return x.T.contiguous() + 1, F.pad(x[:3].T, (0, 1), value=7)

    x, *others = (torch.randint(99, (4, n)).to(dtype) for n in (21, 3, 16, 4099))
    shapes = ({1: torch.export.Dim.AUTO},)
    check(program, x, builds=["tuned"], dynamic_shapes=shapes, others=[[y] for y in others])


def test_a_row_whose_length_comes_from_a_float():
    def resized(x):
        return F.interpolate(x, (20, 5), mode="bilinear", antialias=True)

    x, other = (torch.randint(256, (1, 1, *size)).byte() for size in ((21, 16), (70, 3)))
    shapes = [{2: Dim.AUTO, 3: Dim.AUTO}]
    check(resized, x, builds=["tuned"], dynamic_shapes=shapes, others=[[other]])
