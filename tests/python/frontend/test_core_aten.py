"""Each overload of Core ATen is converted, decomposed, or refused with a reason."""

import pytest
import torch
from torch import randn, tensor
from torch.export import Dim

import torch_relax_div.frontend.ops  # noqa: F401
from support.harness import check
from torch_relax_div.frontend.registry import CONVERTERS

aten = torch.ops.aten
IMAGE, PLANE, THREE = (2, 4, 5, 6), (2, 3, 6), (1, 2, 4, 5, 6)


def core_overloads():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten":
            operator = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.core in operator.tags:
                yield operator


def embedding_bag(table, positions, offsets):
    return [aten._embedding_bag(table, positions, offsets, False, mode)[0] for mode in range(3)]


def max_pool_backward(x, grad):
    positions = aten.max_pool2d_with_indices(x, [3, 3], [2, 2])[1]
    return aten.max_pool2d_with_indices_backward(
        grad, x, [3, 3], [2, 2], [0, 0], [1, 1], False, positions
    )


def group_norm_backward(x, grad, weight):
    _, mean, scale = aten.native_group_norm(x, weight, weight, 2, 4, 30, 2, 1e-5)
    return aten.native_group_norm_backward(grad, x, mean, scale, weight, 2, 4, 30, 2, [True] * 3)


def layer_norm_backward(x, grad, weight):
    _, mean, scale = aten.native_layer_norm(x, [6], weight, weight, 1e-5)
    return aten.native_layer_norm_backward(grad, x, [6], mean, scale, weight, weight, [True] * 3)


def convolution_backward(x, weight):
    grads = []
    for transposed in (False, True):
        options = [2, 1], [1, 0], [1, 2], transposed, [int(transposed), 0], 2
        y = aten.convolution(x, weight, None, *options)
        grads.append(aten.convolution_backward(y, x, weight, [4], *options, [True] * 3))
    return grads


# A call of each overload that has no converter of its own. Shapes stand for random tensors.
CALLS = {
    aten._cdist_forward.default: (
        lambda a, b: aten._cdist_forward(a, b, 1.5, None),
        PLANE,
        (2, 4, 6),
    ),
    aten._pdist_forward.default: (lambda x: aten._pdist_forward(x, 2.0), (5, 3)),
    aten._embedding_bag.default: (embedding_bag, (6, 3), tensor([5, 0, 2, 2]), tensor([0, 3, 3])),
    aten._native_batch_norm_legit.default: (
        lambda x, m: aten._native_batch_norm_legit(x, m, m, m.clone(), m.abs(), True, 0.1, 1e-5),
        IMAGE,
        (4,),
    ),
    aten._native_batch_norm_legit.no_stats: (
        lambda x: aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5),
        IMAGE,
    ),
    aten.atan2.out: (lambda a, b: aten.atan2.out(a, b, out=torch.empty_like(a)), PLANE, PLANE),
    aten.col2im.default: (
        lambda x: aten.col2im(x, [4, 5], [2, 2], [1, 1], [0, 0], [1, 1]),
        (1, 8, 12),
    ),
    aten.convolution_backward.default: (convolution_backward, IMAGE, (4, 2, 3, 2)),
    aten.embedding_dense_backward.default: (
        lambda grad, i: aten.embedding_dense_backward(grad, i, 5, 1, True),
        (4, 3),
        tensor([0, 1, 4, 0]),
    ),
    aten.grid_sampler_2d.default: (
        lambda x, grid: [aten.grid_sampler_2d(x, grid, mode, mode, mode == 1) for mode in range(3)],
        IMAGE,
        (2, 3, 3, 2),
    ),
    aten.masked_scatter.default: (lambda x, y: aten.masked_scatter(x, x > 0, y), PLANE, (40,)),
    aten.max_pool2d_with_indices_backward.default: (max_pool_backward, IMAGE, (2, 4, 2, 2)),
    aten.native_group_norm_backward.default: (group_norm_backward, IMAGE, IMAGE, (4,)),
    aten.native_layer_norm_backward.default: (layer_norm_backward, PLANE, PLANE, (6,)),
    aten.reflection_pad1d.default: (lambda x: aten.reflection_pad1d(x, [2, 1]), PLANE),
    aten.reflection_pad2d.default: (lambda x: aten.reflection_pad2d(x, [2, 1, -1, 3]), IMAGE),
    aten.reflection_pad3d.default: (lambda x: aten.reflection_pad3d(x, [2, 1, 0, 3, 1, 1]), THREE),
    aten.replication_pad2d.default: (lambda x: aten.replication_pad2d(x, [2, 1, -1, 9]), IMAGE),
    aten.replication_pad3d.default: (
        lambda x: aten.replication_pad3d(x, [2, 1, 0, 3, 1, 1]),
        THREE,
    ),
    aten.resize_.default: (lambda x: (x + 1).resize_(4, 2), PLANE),
    aten.upsample_bilinear2d.vec: (
        lambda x: aten.upsample_bilinear2d.vec(x, None, False, [1.7, 0.6]),
        IMAGE,
    ),
    aten.upsample_nearest2d.vec: (lambda x: aten.upsample_nearest2d.vec(x, [7, 4], None), IMAGE),
    aten.var.dim: (lambda x: aten.var.dim(x, [0, 2], False), PLANE),
}
METADATA = {
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
    aten.sym_is_contiguous.default,
}


def test_every_overload_is_accounted_for():
    core = set(core_overloads())
    assert len(core) >= 193
    sampled = {x for x in core if torch.Tag.nondeterministic_seeded in x.tags}
    transforms = {x for x in core if "fft" in x.name()}  # Both have tests of their own.
    assert core - CONVERTERS.keys() - sampled - transforms == CALLS.keys() | METADATA


@pytest.mark.parametrize("operator", CALLS, ids=str)
def test_an_overload_without_a_converter(operator):
    function, *inputs = CALLS[operator]
    check(function, *(randn(x) if isinstance(x, tuple) else x for x in inputs))


def test_metadata():
    def program(x):
        view = x[1:].T
        return (
            aten.sym_size(view, 1),
            aten.sym_numel(view),
            aten.sym_stride(view, 1),
            aten.sym_storage_offset(view),
            aten.sym_is_contiguous(view),
        )

    check(program, randn(5, 3), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}], others=[[randn(7, 4)]])
