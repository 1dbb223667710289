"""Scans, products in groups, and the operators of a detector's head."""

import pytest
import torch
from torch._higher_order_ops import map as each_row
from torch._higher_order_ops import scan
from torch.export import Dim

import torch_relax_div as trd
from support.harness import check


def test_scans_of_any_length():
    def program(first, xs):
        def step(carry, x):
            new = (carry * first + x).tanh()
            return new, (new * 2, x.sum())

        return scan(step, first.clone(), xs), each_row(lambda x, y: x // y, xs, first)

    first, others = torch.randn(3), [(torch.randn(3), torch.randn(n, 3)) for n in (2, 40)]
    check(
        program,
        first,
        torch.randn(5, 3),
        dynamic_shapes=(None, {0: Dim("n", min=2)}),
        others=others,
    )


def test_a_scan_that_export_gets_wrong_is_refused():
    def program(first, xs):
        return scan(lambda carry, x: (carry * first + x, x * 2), first, xs)

    with pytest.raises(trd.UnsupportedOperatorError, match="takes the carry for the first"):
        check(program, torch.randn(3), torch.randn(5, 3))


def test_an_associative_scan():
    def program(xs):
        return torch.ops.higher_order.associative_scan(lambda a, b: [a * b], [xs], ())

    check(program, torch.randn(7, 3))
    others = [[torch.randint(1, 4, (12, 3))]]
    check(program, torch.randint(1, 4, (7, 3)), dynamic_shapes=[{0: Dim.AUTO}], others=others)


def test_rows_in_groups():
    ends = torch.tensor([3, 3, 9, 16], dtype=torch.int32)
    check(
        lambda x, w, ends: torch._grouped_mm(x, w, ends),
        torch.randn(16, 8).bfloat16(),
        torch.randn(4, 8, 16).bfloat16(),
        ends,
    )


def boxes(count):
    corners = torch.rand(count, 2) * 16 - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * 9], 1)


def test_a_detectors_head():
    ops = pytest.importorskip("torchvision.ops", reason="it needs a CUDA build of torch")

    def program(image, found, scores, labels):
        kept = ops.batched_nms(found, scores, labels, 0.3)
        regions = torch.nn.functional.pad(found, (1, 0), value=1)
        aligned = (ops.roi_align(image, regions, (2, 3), 0.7, n, n < 0) for n in (-1, 2))
        return (
            kept,
            ops.nms(found, scores, 0.1),
            *aligned,
            ops.roi_pool(image, regions, (3, 2), 0.9),
        )

    calls = [
        (
            torch.randn(2, 3, 9, 11),
            boxes(n),
            torch.rand(n).round(decimals=1),
            torch.randint(3, (n,)),
        )
        for n in (30, 7)
    ]
    check(program, *calls[0], dynamic_shapes=(None, *[{0: Dim.AUTO}] * 3), others=calls[1:])


def test_regions_of_a_volume_are_refused():
    ops = pytest.importorskip("torchvision.ops", reason="it needs a CUDA build of torch")
    args = torch.randn(1, 2, 3, 9, 11), torch.zeros(1, 5)
    with pytest.raises(trd.UnsupportedOperatorError, match="batch, channels, height, width"):
        trd.compile(lambda x, regions: ops.roi_align(x, regions, 2), args)


def test_a_deformable_convolution():
    ops = pytest.importorskip("torchvision.ops", reason="it needs a CUDA build of torch")
    weight, bias = torch.randn(6, 2, 3, 2), torch.randn(6)

    def program(x, offsets, mask):
        return [
            ops.deform_conv2d(x, offsets, weight, bias, (2, 1), (1, 0), (1, 2), m)
            for m in (None, mask)
        ]

    check(program, torch.randn(2, 4, 7, 6), torch.randn(2, 24, 4, 4) * 2, torch.rand(2, 12, 4, 4))


def test_vmap():
    check(torch.vmap(lambda row: row.flip(0) * row.sum()), torch.randn(3, 4))
