"""`torch.compile(model, backend="relax_div")`."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_relax_div as trd
from support.harness import assert_like_eager, assert_matches
from support.marks import exhaustive
from support.zoo import MODELS
from torch_relax_div.api import dynamo as backend


@pytest.fixture(autouse=True)
def parts(monkeypatch):
    """The graphs that were built, which shows that dynamo did not just run eager."""
    torch.compiler.reset()
    built, compile_part = [], backend._compile_part
    monkeypatch.setattr(
        backend,
        "_compile_part",
        lambda part, **options: (compile_part(part, **options), built.append(part))[0],
    )
    return built


def strictly(model, **options):
    return torch.compile(model, backend="relax_div", options={"fallback": False}, **options)


ONE_OF_EACH_KIND = ["llama_dynamic", "lstm", "transformer_encoder", "unet", "dlrm", "beam_step"]


@pytest.mark.parametrize(
    "name", [*ONE_OF_EACH_KIND, *exhaustive(x for x in MODELS if x not in ONE_OF_EACH_KIND)]
)
def test_the_zoo_needs_no_fallback(name, parts):
    case = MODELS[name]()
    run = strictly(case.module, dynamic=bool(case.other_args))
    with torch.no_grad(), torch._dynamo.config.patch(allow_rnn=True):
        for args in filter(None, (case.args, case.other_args)):
            assert_like_eager(run, case.module, args)
    assert parts


def test_dynamic_shapes_compile_once(parts):
    def program(x, n):
        return x.reshape(-1, 2).sum(0) // n, x.T[1:], x.shape[0] * 2

    run = strictly(program, dynamic=True)
    for rows, n in ((4, 3), (7, 5), (20, 2)):
        x = torch.randint(-99, 99, (rows, 6))
        assert_matches(run(x, n), program(x, n))
    assert len(parts) == 1


def test_graph_breaks_and_input_mutation(parts):
    def program(x, y):
        x.floor_divide_(y)
        return x * 2 if x.sum() > 0 else x - 1

    run, y = strictly(program), torch.tensor([2, 3])
    for values in ([7, 9], [-7, 1]):
        ours, theirs = torch.tensor(values), torch.tensor(values)
        assert_matches((run(ours, y), ours), (program(theirs, y), theirs))
    assert len(parts) == 3
    with pytest.raises(ZeroDivisionError):
        run(ours, y * 0)


def test_changed_weights_are_seen():
    model, x = nn.Linear(8, 8), torch.randn(5, 8)
    run = strictly(model)
    with torch.no_grad():
        for change in (
            lambda: None,
            model.weight.neg_,
            lambda: model.weight.data.add_(1),
            lambda: setattr(model, "bias", nn.Parameter(x[0])),
        ):
            change()
            assert_matches(run(x), lambda: model(x))


def test_results_have_eagers_strides_and_aliases():
    def program(x):
        y = x.T * 2
        return y, y[1:, ::2], x[1], (x + 1).expand(2, 3, 4)

    x = torch.randn(3, 4)
    actual, expected = strictly(program)(x), program(x)
    assert_matches(actual, expected)
    assert [y.stride() for y in actual] == [y.stride() for y in expected]
    assert actual[2].data_ptr() == x[1].data_ptr()


def with_unsupported(x):
    y = torch.linalg.inv(x * 2 + torch.eye(len(x)))
    return torch.fft.fft(y + 1).abs() // 0.5, y.T + x


def test_unsupported_operators_run_in_eager_with_one_warning(parts):
    x = torch.rand(4, 4)
    with pytest.warns(backend.FallbackWarning, match=r"(?s)linalg_inv_ex.*_fft_r2c") as warned:
        run = torch.compile(with_unsupported, backend="relax_div", dynamic=True)
        for y in (x, torch.rand(5, 5)):
            assert_matches(run(y), lambda: with_unsupported(y))
    assert sum(w.category is backend.FallbackWarning for w in warned) == 1
    assert len(parts) == 3


def test_a_branch_with_an_unsupported_operator_runs_in_eager():
    def program(x):
        return torch.cond(x.sum() > 0, lambda x: x.det().expand(3, 3) + x, lambda x: -x, (x,)) * 2

    x = torch.rand(3, 3)
    with pytest.warns(backend.FallbackWarning, match="linalg_det"):
        assert_matches(torch.compile(program, backend="relax_div")(x), lambda: program(x))


def test_the_fallback_can_be_an_error():
    with pytest.raises(Exception, match="linalg_inv_ex") as raised:
        strictly(with_unsupported)(torch.rand(4, 4))
    assert isinstance(raised.value.inner_exception, trd.UnsupportedOperatorError)
    with pytest.raises(Exception, match="unknown option 'fast'"):
        torch.compile(torch.sin, backend="relax_div", options={"fast": True})(torch.ones(2))


def test_gradients_flow_through_an_index_that_is_a_quotient(parts):
    def lookup(a, b, c):
        return c[torch.div(a, b, rounding_mode="trunc")]

    a, b = torch.tensor([9, -7, 8]), torch.tensor([2, 2, 2], dtype=torch.int32)
    c, upstream = torch.randn(5, 3, requires_grad=True), torch.randn(3, 3)
    actual, expected = strictly(lookup)(a, b, c), lookup(a, b, c)
    assert_matches(*((y, *torch.autograd.grad(y, c, upstream)) for y in (actual, expected)))
    assert len(parts) == 2


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(2, 8, 3, 2, 1, groups=2, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.ConvTranspose2d(8, 8, 2, 2),
            nn.GroupNorm(2, 8),
            nn.AvgPool2d(2, 1),
            nn.AdaptiveAvgPool2d(2),
        )
        self.positions, self.head = nn.Embedding(4, 8), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)

    def forward(self, x, labels):
        tokens = self.stem(x).flatten(2).mT + self.positions(torch.arange(4))
        return nn.functional.cross_entropy(self.head(self.block(tokens).mean(1)), labels)


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_follows_eager(dynamic):
    start = Small()
    batches = [
        (torch.randn(n, 2, 9, 9), torch.randint(3, (n,))) for n in (5, 5 + dynamic, 5 + 2 * dynamic)
    ]

    @torch.enable_grad()
    def trained(wrap):
        model = copy.deepcopy(start)
        run, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            run(*batch).backward()
            optimizer.step()
        return model.state_dict()

    assert_matches(trained(partial(strictly, dynamic=dynamic)), lambda: trained(lambda x: x))


def test_dropout_uses_eagers_random_numbers():
    def program(x):
        return nn.functional.dropout(x * 3) / 7

    x = torch.randn(3, 64)
    with pytest.warns(backend.FallbackWarning, match="random"):
        torch.manual_seed(1)
        actual = torch.compile(program, backend="relax_div")(x)
    torch.manual_seed(1)
    assert_matches(actual, program(x))


def test_checkpointing_around_dropout():
    def program(x):
        return checkpoint(lambda y: nn.functional.dropout(y * y) * y, x, use_reentrant=False)

    def with_gradient(function):
        torch.manual_seed(1)
        y = function(x)
        return y, torch.autograd.grad(y.sum(), x)

    x = torch.randint(9, (5, 7)).float().requires_grad_()
    with pytest.warns(backend.FallbackWarning, match="rng_state"):
        actual = with_gradient(torch.compile(program, backend="relax_div"))
    assert_matches(actual, with_gradient(program))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_every_mode_compiles(mode, parts):
    x = torch.arange(5)
    assert_matches(torch.compile(lambda x: x // 2, backend="relax_div", mode=mode)(x), x // 2)
    assert parts


def test_an_unknown_mode_is_named():
    with pytest.raises(Exception, match="unknown mode 'fastest'"):
        torch.compile(torch.sin, backend="relax_div", mode="fastest")(torch.ones(2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_operands_in_different_layouts_give_eagers_strides(dynamic):
    def program(a, b, image):
        names = "floor_divide div remainder fmod copysign add atan2 logaddexp xlogy hypot maximum"
        results = [
            getattr(torch, name)(*pair) for name in names.split() for pair in ((a, b), (b, a))
        ]
        normalised = nn.functional.batch_norm(image, b[0], b[1])
        return *results, (a // b + 1) * 2, a.div(b, rounding_mode="floor"), a // b[0], normalised

    args = torch.rand(3, 2).T, torch.rand(2, 3), torch.randn(2, 3, 4, 5).mT
    actual = strictly(program, dynamic=dynamic)(*args)
    assert_matches(actual, lambda: program(*args))
    assert [y.stride() for y in actual] == [y.stride() for y in program(*args)]


@torch.no_grad()
@pytest.mark.parametrize("freezing", [False, True])
def test_weights_are_read_on_each_call_unless_they_are_frozen(freezing):
    class Model(torch.nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls, self.bias[1:]

    model, x = Model(200, 301), torch.randn(9, 200)
    model.register_buffer("calls", torch.zeros(()))
    twin = copy.deepcopy(model)
    with torch._inductor.config.patch(freezing=freezing):
        run = torch.compile(model, backend="relax_div")
        assert_matches(run(x), lambda: twin(x))
        for changed in (model, twin)[: 2 - freezing]:
            changed.weight.data.numpy()[7] += 1
        assert_matches(run(x), lambda: twin(x))


@torch.no_grad()
def test_tensors_are_read_where_they_lie_whatever_their_alignment(monkeypatch):
    def program(x, weight):
        return nn.functional.linear(x, weight).softmax(-1), x.cumsum(0), x.sort(0).values, x * 3

    args = [torch.randn(rows * 256 + 1)[1:].view(rows, 256) for rows in (16, 320)]
    monkeypatch.delattr(backend.with_torch, "copied")
    assert_matches(strictly(program)(*args), lambda: program(*args))
