"""One build serves every size that the program was exported for, and refuses the others."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_relax_div as trd
from support.harness import BUILDS, assert_matches, build, check, export, translate

AUTO = {0: Dim.AUTO, 1: Dim.AUTO}
WEIGHT = torch.linspace(-1, 1, 54).reshape(2, 3, 3, 3)

MATRIX_PROGRAMS = {
    "views": lambda x: (
        x.T.reshape(-1),
        x.flatten()[::2],
        x[1:, :-1],
        x[-1],
        x.flip(0, 1),
        x.repeat(2, 3),
        x.roll(2, 1),
    ),
    "joins": lambda x: (
        torch.cat([x, x * 2], 1),
        torch.stack([x, -x], 1),
        F.pad(x, (1, 2, 0, 1), value=3),
    ),
    "splits": lambda x: (
        *x.split([1, x.shape[1] - 1], 1),
        x.unfold(1, 3, 1),
        x.tril(1),
        x[: x.shape[0] // 2],
    ),
    "reductions": lambda x: (
        x.sum(),
        x.mean(1),
        x.var(0),
        x.amax(1),
        *x.min(0),
        x.argmax(),
        (x > 0).any(1),
        x.norm(),
    ),
    "softmax": lambda x: (
        x.softmax(0),
        x.softmax(1),
        x.log_softmax(1),
        x.logsumexp(1),
        F.layer_norm(x, x.shape[1:]),
    ),
    "scans": lambda x: (x.cumsum(1), *x.cummax(0), x.logcumsumexp(1)),
    "order": lambda x: (
        *x.sort(1),
        *x.topk(2, 0),
        *x.median(1),
        torch.searchsorted(x[0].sort().values, x),
    ),
    "products": lambda x: (x @ x.T, x.T @ x, x @ x[0], torch.einsum("ij,kj->ki", x, x)),
    "creation": lambda x: (
        torch.arange(x.shape[0]) * x.shape[1],
        x.new_full((x.shape[1] + 1,), x.shape[0]),
        torch.eye(x.shape[0]),
    ),
    "size_arithmetic": lambda x: (
        x / x.shape[0],
        x * x.shape[1] ** 0.5,
        x.long() // x.shape[0],
        x + max(x.shape[0], 3) % 2,
    ),
    "indexing": lambda x: (
        x[x.argmax(0)],
        x.gather(1, x.argsort(1)),
        x.scatter(1, x.argsort(1), x),
        x.index_add(0, x.argmin(0)[:2], x[:2]),
    ),
    "masks": lambda x: (
        x[x > 0],
        x[x[:, 0] > 0],
        x.nonzero(),
        x[x > 9].sum(),
        x.masked_select(x < 0).mean(),
        x[x > 9].prod(),
    ),
    "mask_writes": lambda x: (
        x.index_put((x > 0,), x[x > 0] * 2),
        x.index_put((x < 0,), x[0, 0]),
        x.masked_scatter(x > 0, x * 2),
    ),
    "unique": lambda x: (
        *x.round().unique(return_inverse=True, return_counts=True),
        x.long().abs().flatten().bincount(),
    ),
    "repeats": lambda x: (x.repeat_interleave(x[:, 0].abs().long(), 0), x.repeat_interleave(2, 1)),
    "attention": lambda x: F.scaled_dot_product_attention(
        x[None], x[None] * 2, x[None] + 1, is_causal=True
    ),
}
IMAGE_PROGRAMS = {
    "convolution": lambda x: (
        F.conv2d(x, WEIGHT, stride=2, padding=1),
        F.conv2d(x, WEIGHT[0, :, None], groups=3, padding="same"),
    ),
    "transposed": lambda x: F.conv_transpose2d(
        x, WEIGHT.transpose(0, 1), stride=2, padding=1, output_padding=1
    ),
    "pooling": lambda x: (
        *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ),
    "adaptive": lambda x: (
        F.adaptive_avg_pool2d(x, (2, 3)),
        F.adaptive_max_pool2d(x, 2),
        F.adaptive_avg_pool2d(x, 1),
    ),
    "norms": lambda x: (
        F.group_norm(x, 1),
        F.instance_norm(x),
        F.batch_norm(x, None, None, training=True),
    ),
    "resize": lambda x: [
        F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")
    ],
    "resize_to": lambda x: [
        F.interpolate(x, (5, 4), mode="bilinear", antialias=smooth) for smooth in (False, True)
    ],
    "padding": lambda x: [
        F.pad(x, (1, 2, 2, 1), mode) for mode in ("reflect", "replicate", "circular")
    ],
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False),
}


@pytest.mark.parametrize("name", MATRIX_PROGRAMS)
def test_matrices_of_any_size(name):
    others = [[torch.randn(shape)] for shape in ((4, 5), (37, 70))]
    check(
        MATRIX_PROGRAMS[name],
        torch.randn(6, 9),
        dynamic_shapes=[AUTO],
        others=others,
    )


@pytest.mark.parametrize("name", IMAGE_PROGRAMS)
def test_images_of_any_size(name):
    shapes = [{0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}]
    others = [[torch.randn(3, 3, 19, 8)]]
    check(
        IMAGE_PROGRAMS[name],
        torch.randn(2, 3, 9, 12),
        dynamic_shapes=shapes,
        others=others,
    )


def test_sizes_0_and_1_within_a_stated_range():
    def program(x):
        return (
            x.sum(0),
            x.mean(0),
            x.prod(0),
            x.T @ x,
            (x > 0).all(),
            x.softmax(0),
            x.cumsum(0),
            x * 2,
        )

    others = [[torch.randn(rows, 3)] for rows in (0, 1)]
    check(
        program, torch.randn(4, 3), dynamic_shapes=[{0: Dim("rows")}], others=others, builds=BUILDS
    )


@pytest.mark.parametrize("how", ["plain", "tuned"])
@pytest.mark.parametrize(
    "function",
    [lambda x: x[1], lambda x: x[:2] * 1, lambda x: x.squeeze(0), lambda x: x[1:].amax(0)],
)
def test_a_size_that_torch_took_for_two_or_more_is_checked(function, how):
    exported = export(function, [torch.randn(4, 3)], [{0: Dim.AUTO}])
    for symbol, bounds in exported.range_constraints.items():
        exported.range_constraints[symbol] = type(bounds)(
            0, bounds.upper
        )  # As `Dim("n")` states it.
    with pytest.raises((RuntimeError, IndexError, ValueError), match=r"at function_module|guard"):
        build(trd.from_exported_program(exported), how)(torch.randn(1, 3))


def saved_and_loaded(exported):
    file = io.BytesIO()
    torch.export.save(exported, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "route", [lambda exported: exported, saved_and_loaded], ids=["live", "loaded"]
)
def test_guards_are_enforced(route):
    def branching(x):
        return x + 1 if x.shape[0] % 4 == 0 and x.shape[0] > x.shape[1] else x - 1

    run = build(trd.from_exported_program(route(export(branching, [torch.ones(8, 3)], [AUTO]))))
    assert_matches(run(torch.ones(12, 5)), torch.full((12, 5), 2.0))
    for shape in ((9, 3), (4, 7)):
        with pytest.raises(ValueError, match=r"break the guard .* is dimension 0 of args_0"):
            run(torch.ones(shape))


@pytest.mark.parametrize(
    "route", [lambda exported: exported, saved_and_loaded], ids=["live", "loaded"]
)
@pytest.mark.parametrize("tested", [0, 1])
def test_a_guard_on_a_size_that_is_later_found_to_equal_another(route, tested):
    def branching(*pair):
        factor = 2 if pair[tested].shape[0] % 4 == 0 else 3
        return (pair[0] + pair[1]) * factor

    run = trd.compile(route(export(branching, [torch.ones(8), torch.ones(8)], [{0: Dim.AUTO}] * 2)))
    assert_matches(run(torch.ones(12), torch.ones(12)), torch.full((12,), 4.0))
    with pytest.raises(ValueError, match="break the guard"):
        run(torch.ones(9), torch.ones(9))


@pytest.mark.parametrize("how", ["plain", "tuned"])
def test_ranges_and_derived_sizes_are_enforced(how):
    n = Dim("n", min=3, max=9)
    shapes = ({0: 2 * n + 1}, {0: 3 * n})
    run = build(
        translate(lambda x, y: x[1::2] + y[::3], (torch.ones(9), torch.ones(12)), shapes), how
    )
    assert_matches(run(torch.ones(7), torch.ones(9)), torch.full((3,), 2.0))
    for sizes, text in {
        (5, 6): "at least",
        (21, 30): "at most",
        (8, 9): "must be",
        (7, 12): "must be",
    }.items():
        with pytest.raises(ValueError, match=f"dimension 0 of args_.*{text}"):
            run(*map(torch.ones, sizes))


@pytest.mark.parametrize(
    "combine",
    [
        torch.logical_and,
        torch.sub,
        torch.dot,
        lambda a, b: torch.stack([a, b]),
        lambda a, b: a[None] @ b[:, None],
        lambda a, b: torch.where(a > 0, a, b),
    ],
)
def test_a_size_that_the_range_leaves_one_value(combine):
    def program(x, y):
        return combine(x[1::2], y), combine(y, x[1::2]), combine(x[3::4], x[5::2])

    x, y, shapes = torch.randn(6), torch.randn(3), ({0: Dim.AUTO(min=6, max=7)}, None)
    check(program, x, y, dynamic_shapes=shapes, others=[(torch.randn(7), y)])


def test_an_int_input():
    def program(x, n):
        return x[:n] * n, x.long() // n, torch.arange(n), n + 1

    x = torch.randn(9) * 10
    check(program, x, 4, dynamic_shapes=(None, Dim.DYNAMIC), others=[(x, 7), (x, 2)])


def test_item():
    def program(x, count, scale, flag):
        n = count.item()
        return x[:n], x[n], x[n:], x * scale.item(), x + flag.item(), n * 2, x.long() // n

    x = torch.randn(9) * 10
    inputs = [
        (x, torch.tensor(n), torch.tensor(s), torch.tensor(f))
        for n, s, f in ((3, 0.5, True), (-2, -1e-3, False))
    ]
    check(program, *inputs[0], others=inputs[1:])
    run = build(translate(program, inputs[0]))
    with pytest.raises(ZeroDivisionError):
        run(x, torch.tensor(0), *inputs[0][2:])
    with pytest.raises((IndexError, ValueError)):
        run(x, torch.tensor(9), *inputs[0][2:])


@pytest.mark.parametrize("how", ["plain", "tuned"])
def test_assertions_on_data(how):
    def program(count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n % 3 == 0)
        torch._assert_async(count != 9, "nine is unlucky")
        return torch.ones(n)

    run = build(translate(program, [torch.tensor(3)]), how)
    assert_matches(run(torch.tensor(6)), torch.ones(6))
    for bad, text in {-3: "at least 0", 4: "assertion|must be", 9: "nine is unlucky"}.items():
        with pytest.raises((RuntimeError, ValueError), match=text):
            run(torch.tensor(bad))


def test_tensor_split_where_a_tensor_says():
    def split(x, places):
        return torch.tensor_split(x, places, 1)

    x = torch.randn(3, 6)
    run = trd.compile(split, (x, torch.tensor([1, 4])))
    for places in map(torch.tensor, ([1, 4], [0, 6], [3, 3], [4, 2], [-2, 9])):
        assert_matches(run(x, places), split(x, places))


def test_a_mask_over_what_a_mask_selected():
    def function(x):
        found = x.nonzero()
        return found[found > 0]

    check(
        function,
        torch.eye(3),
        dynamic_shapes=[{1: Dim("n")}],
        others=[[torch.ones(3, 1)]],
        exact=True,
    )


def test_a_size_of_many_nested_quotients():
    def function(x):
        rows = (x / 100).reshape(-1, 4)[::2].fill_(-5)
        return rows.flatten(1, 1).sum(0, keepdim=True) ** 0.0, rows

    check(function, torch.ones(8, 7), dynamic_shapes=[{0: Dim.AUTO}], others=[[torch.ones(16, 7)]])
