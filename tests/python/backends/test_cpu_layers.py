"""Joins and padding that need no kernel, max pooling, depthwise runs, Winograd, and recurrence."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import torch_relax_div as trd
from support.harness import assert_like_eager, called_kernels, check


class Joined(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(nn.LazyConv2d(n, 1) for n in (5, 19, 8, 3))

    def forward(self, x):
        return self.function(x, *self.layers)


def dense(x, *layers):
    features = [layers[0](x)]
    for layer in layers[1:]:
        features.append(layer(torch.cat(features, 1).relu()))
    return torch.cat(features, 1).sum(3)


def shared(x, a, b, c, d):
    y, z = a(x).relu(), b(x)
    return c(torch.cat([y, z, x], 1)), d(torch.cat([z, y, y], 1)), z


def normalised(x):
    return F.batch_norm(x, torch.zeros(x.shape[1]), torch.full(x.shape[1:2], 4.0))


JOINS = {
    "branches": lambda x, a, b, c, _: c(torch.cat([a(x).relu(), b(x) * 2], 1)),
    "one reads another": lambda x, a, b, c, _: c(torch.cat([y := a(x), b(y)], 1)),
    "dense": dense,
    "normalised": lambda x, a, b, c, _: c(torch.cat([normalised(a(x)), normalised(b(x))], 1)),
    "shared": shared,
    "nested": lambda x, a, b, c, d: d(torch.cat([torch.cat([a(x), b(x)], 1), c(x)], 1)),
    "rows": lambda x, a, *_: torch.cat([a(x), a(x + 1), a(x[:, :, :2])], 2).cumsum(2),
    "result": lambda x, *_: torch.cat([x @ x.mT, x.sin() @ x.mT, x], 3),
}


def joined(function, x):
    (model := Joined(function))(x)
    model.layers = nn.ModuleList(y for y in model.layers if type(y) is nn.Conv2d)
    return lambda x: function(x, *model.layers, *[None] * (4 - len(model.layers)))


@pytest.mark.parametrize("name", JOINS)
def test_a_concatenation(name):
    x = torch.randn(2, 4, 6, 7)
    others, shapes = [[torch.randn(5, 4, 6, 7)]], [{0: Dim("batch", min=2)}]
    check(joined(JOINS[name], x), x, builds=["tuned"], dynamic_shapes=shapes, others=others)


@pytest.mark.parametrize("name", ["branches", "one reads another", "dense", "normalised"])
def test_kernels_write_into_the_whole(name):
    x = torch.randn(2, 4, 6, 7)
    assert not [
        x for x in called_kernels(joined(JOINS[name], x), x) if "concat" in x or "copy" in x
    ]


def framed(x):
    return F.pad(x, (1, 2, 0, 3), value=-1.5)


PADDINGS = {
    "of an epilogue": lambda x, a, b, *_: b(framed(a(x).relu())),
    "then a map": lambda x, a, b, *_: b(framed(a(x)).sin() + framed(x)[:, :1]),
    "of a window": lambda x, a, b, *_: F.conv2d(b(a(x)), torch.ones(4, 19, 3, 3), None, 2, 1),
    "of a pool": lambda x, a, b, *_: b(framed(F.max_pool2d(a(x), 1))),
    "of rows": lambda x, *_: F.pad(x @ x.mT, (0, 0, 2, 1)).exp() @ x,
    "twice": lambda x, a, b, *_: b(framed(framed(a(x)) * 2)),
    "read twice": lambda x, a, b, *_: b((y := framed(a(x))) + y.flip(3)),
    "in two ways": lambda x, a, b, *_: b(F.pad(y := a(x), (1, 0)) - F.pad(y, (0, 1))),
    "of channels": lambda x, a, b, *_: b(F.pad(a(x), (0, 0, 1, 1, 1, 2), value=2)),
    "of a result": lambda x, a, b, *_: (framed(a(x)), b(x).relu()),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_a_padding(name):
    x, others = torch.randn(2, 4, 6, 7), [[torch.randn(3, 4, 6, 40)]]
    model, shapes = joined(PADDINGS[name], x), [{0: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    check(model, x, builds=["tuned"])
    check(model, x, builds=["tuned"], dynamic_shapes=shapes, others=others)


@pytest.mark.parametrize(("name", "layers"), list(zip(PADDINGS, [2, 2, 3, 3])))
def test_a_kernel_writes_into_the_padded_tensor(name, layers):
    x = torch.randn(2, 4, 6, 7)
    model = joined(lambda *args: PADDINGS[name](*args).sum(), x)
    assert len(called_kernels(model, x)) == layers + 1


@pytest.mark.parametrize("channels_last", [False, True])
def test_max_pooling_keeps_nan_and_the_first_zero(channels_last):
    def function(x):
        x = x.movedim(-1, 1) if channels_last else x
        return F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 9), F.max_pool1d(x[0], 2)

    values = torch.tensor([math.nan, *[-math.inf, -1, 0.0, 2] * 9])
    check(function, values[torch.randint(37, (2, 9, 10, 11))], builds=["tuned"], exact=True)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(16, 17, 3, padding=1), (3, 16, 21, 19)),
        (lambda: nn.Conv2d(21, 200, 3), (1, 21, 8, 9)),
        (lambda: nn.Conv3d(17, 16, 3, padding=(2, 1, 0)), (2, 17, 3, 15, 14)),
        (lambda: nn.Conv3d(16, 16, (1, 3, 3), padding=1), (2, 16, 1, 18, 18)),
    ],
    ids=["blocks", "columns", "volume", "flat volume"],
)
def test_winograd(layer, shape, target):
    model, x = nn.Sequential(layer(), nn.ReLU()), torch.randn(shape)
    assert any("winograd" in name for name in called_kernels(model, x))
    run = trd.compile(model, (x,), dynamic_shapes=[{x.ndim - 1: Dim.DYNAMIC}], target=target)
    odd = torch.cat([x, x[..., :3]], -1)
    odd.view(-1)[torch.randint(odd.numel(), [3])] = torch.tensor([math.nan, math.inf, 1e20])
    for case in (x, odd, x * (torch.rand(shape) < 0.05)):
        assert_like_eager(run, model, [case])


IMAGES = {
    "part of a pixel": lambda x, y: y[:, 3:43],
    "repeated pixels": lambda x, y: F.interpolate(y[:, :40], scale_factor=2),
    "every other channel": lambda x, y: y[:, ::2],
    "one line": lambda x, y: y[:, :40].flatten(2)[:, :, None],
    "a result": lambda x, y: x,
    "a constant": lambda x, y: torch.arange(40 * 64.0).reshape(1, 8, 8, 40).sin().movedim(3, 1),
}


@pytest.mark.parametrize("name", IMAGES)
def test_winograd_reads_any_image(name):
    first, second, layer = nn.Conv2d(3, 40, 1), nn.Conv2d(3, 80, 1), nn.Conv2d(40, 70, 3, padding=1)

    def function(x):
        return (y := first(x)), layer(IMAGES[name](y, second(x))) + x.mean()

    x = torch.randn(2, 3, 9, 10)
    spiked = x.index_put((torch.tensor(1), *torch.tensor([[2], [0], [9]])), torch.tensor(math.inf))
    assert any("winograd" in x for x in called_kernels(function, x)) != (name == "a constant")
    check(function, x, builds=["tuned"], others=[[spiked]])


def test_winograd_adds_up_many_channels_in_blocks():
    layer, x = nn.Conv3d(400, 16, 3, padding=1), torch.rand(1, 400, 2, 6, 6)
    check(layer, x, builds=["tuned"], others=[[x * (torch.rand(x.shape) < 0.001)]])


def test_a_recurrent_layer_at_each_width(target):
    layer = nn.LSTM(5, 70)
    for x in (torch.randn(3, 1, 5), torch.randn(3, 9, 5)):
        assert_like_eager(trd.compile(layer, (x,), target=target), layer, [x])


class Depthwise(nn.ModuleList):
    def __init__(self):
        shapes = (3, 1, 1, 1), (5, 2, 2, 1), (7, 1, 3, 1), ((1, 3), (2, 3), (2, 4), (1, 2))
        super().__init__(nn.Conv2d(19, 19, *shape, groups=19) for shape in shapes)
        self.extend([nn.Conv1d(19, 19, 4, 1, 3, groups=19), nn.Conv3d(19, 19, 2, 1, 1, groups=19)])

    def forward(self, x):
        *flat, line, volume = self
        images = [layer(x).relu() for layer in flat]
        return images, line(x.flatten(2)), volume(x[:, :, None]), flat[0](x[..., :1]) + 1


def test_depthwise_runs_at_each_width(target):
    model, x = Depthwise(), torch.randn(2, 19, 5, 21)
    x[0, 3, 2, 7], x[1, 18, 0, 20] = math.inf, math.nan
    assert_like_eager(trd.compile(model, (x,), target=target), model, [x])


@pytest.mark.parametrize("size", [1, 7])
def test_a_weight_of_nan_meets_the_padding_of_a_depthwise_convolution(size):
    def convolved(x, weight):
        return F.conv2d(x, weight, padding=2, groups=8)

    x, weight = torch.randn(1, 8, size, size), torch.randn(8, 1, 2, 3)
    weight[3, 0, 0, 0] = math.nan
    expected = F.conv2d(F.pad(x, [2] * 4), weight, groups=8)
    assert torch.equal(trd.compile(convolved, (x, weight))(x, weight).isnan(), expected.isnan())


def test_depthwise_runs_in_rows_of_any_length():
    shapes = [{2: Dim.AUTO, 3: Dim.AUTO}]
    others = [[torch.randn(1, 19, *size)] for size in ((3, 3), (4, 8), (3, 9), (6, 35))]
    x = torch.randn(1, 19, 5, 21)
    check(Depthwise(), x, builds=["tuned"], dynamic_shapes=shapes, others=others)
