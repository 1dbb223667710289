"""Random numbers. An operator draws a seed as it runs, and hashes each element's place with it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tvm import relax, tirx

from ...runtime.tvm_machine import SEED
from ..registry import Function
from ._prelude import (
    Tensor,
    Translator,
    aten,
    converter,
    decomposition,
    precondition,
    prims,
    shape_of,
)

_DIGITS = {torch.float16: 11, torch.bfloat16: 8, torch.float32: 24, torch.float64: 53}


torch.library.define(
    "torch_relax_div::seed", "(Device device) -> Tensor", tags=torch.Tag.nondeterministic_seeded
)
torch.library.register_fake("torch_relax_div::seed")(
    lambda device: torch.empty((), dtype=torch.int64, device=device)
)


@converter(torch.ops.torch_relax_div.seed.default)
def seed(t: Translator, _device: Any) -> Tensor:
    value = tirx.Var("seed", "int64")
    drawn = t.emit(relax.Call(relax.ExternFunc(SEED), [], ty_args=[relax.ShapeType(ndim=1)]))
    t.block_builder.match_cast(drawn, relax.ShapeType([value]))
    t.checks.has_impure_data_checks = True
    return t.scalar(value, torch.int64)


def _bits(shape: Any, device: torch.device) -> torch.Tensor:
    """63 for each element, from SplitMix64."""

    def folded(x: torch.Tensor, shift: int) -> torch.Tensor:
        return x ^ x >> shift & (1 << 64 - shift) - 1

    steps = torch.arange(math.prod(shape), device=device).reshape(shape)
    x = torch.ops.torch_relax_div.seed(device) + steps * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = folded(x, shift) * (factor - 2**64)
    return folded(x, 31) & 2**63 - 1


def sampler(*operators: Any) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        def checked(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
            if generator is not None:
                raise NotImplementedError(
                    "a compiled program cannot draw from a generator of its own"
                )
            return rule(*args, **kwargs)

        decomposition(*operators)(checked)
        return rule

    return register


def _unit(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In [0, 1), with all of that dtype's digits."""
    if dtype.is_complex:
        return torch.complex(*(_unit(like, dtype.to_real()) for _ in range(2)))
    whole = _bits(like.shape, like.device) >> 63 - _DIGITS[dtype]
    wide = whole.double() if dtype is torch.float64 else whole.int().float()
    return (wide * 2.0 ** -_DIGITS[dtype]).to(dtype)


def open_unit(like: torch.Tensor) -> torch.Tensor:
    """In (0, 1), so that its logarithm is finite and not 0."""
    return ((_bits(like.shape, like.device) >> 11).double() + 0.5) * 2.0**-52


def gaussian(like: torch.Tensor) -> torch.Tensor:
    if like.is_complex():
        return torch.complex(*(gaussian(like.real) * math.sqrt(0.5) for _ in range(2)))
    dtype = torch.promote_types(like.dtype, torch.float32)
    radius = (-2 * open_unit(like).to(dtype).log()).sqrt()
    return (radius * (_unit(like, dtype) * (2 * math.pi)).cos()).to(like.dtype)


def _whole(like: torch.Tensor, low: Any, high: Any) -> torch.Tensor:
    if isinstance(low, int) and isinstance(high, int) and high - low >= 2**63:
        raise NotImplementedError("a range of 2 ** 63 or more is not sampled")
    return (_bits(like.shape, like.device) % (high - low) + low).to(like.dtype)


def _made(operator: Any, draw: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """`draw` gets a tensor of the result's type, and the operator's bounds."""
    like = operator(*args, **kwargs)
    bounds = [
        x for x, formal in zip(args, operator._schema.arguments) if formal.name in ("low", "high")
    ]
    return draw(torch.empty(like.shape, dtype=like.dtype, device=like.device), *bounds)


for _packets, _draw in (
    ((aten.rand, aten.rand_like), lambda x: _unit(x, x.dtype)),
    ((aten.randn, aten.randn_like), gaussian),
    ((aten.randint, aten.randint_like), lambda x, *bounds: _whole(x, *(0, *bounds)[-2:])),
    ((aten.randperm,), lambda x: _bits(x.shape, x.device).argsort().to(x.dtype)),
):
    for _operator in (getattr(x, name) for x in _packets for name in x.overloads()):
        if not _operator._schema.is_mutable:
            sampler(_operator)(partial(_made, _operator, _draw))

sampler(getattr(aten.random, "from"))(_whole)
sampler(aten.random.to)(lambda x, high: _whole(x, 0, high))


@sampler(aten.random.default)
def any_whole(x: torch.Tensor) -> torch.Tensor:
    """Up to the last integer that the dtype holds without a gap."""
    if x.dtype is torch.int64:
        return _bits(x.shape, x.device)
    if x.is_floating_point():
        return _whole(x, 0, 2 ** _DIGITS[x.dtype] + 1)
    return _whole(x, 0, 2 if x.dtype is torch.bool else torch.iinfo(x.dtype).max + 1)


@sampler(aten.uniform.default)
def uniform(x: torch.Tensor, low: float = 0, high: float = 1) -> torch.Tensor:
    value = _unit(x, x.dtype) * (high - low) + (complex(low, low) if x.is_complex() else low)
    return value if x.is_complex() else value.masked_fill(value == high, low)


@sampler(aten.normal_functional.default)
def normal_like(x: torch.Tensor, mean: float = 0, std: float = 1) -> torch.Tensor:
    return gaussian(x) * std + mean


@sampler(prims.normal.default)
def normal(shape: Any, *, mean: Any, std: float, dtype: Any, device: Any, **_: Any) -> torch.Tensor:
    return gaussian(torch.empty(shape, dtype=dtype, device=device)) * std + mean


@sampler(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: torch.Tensor, p: Any = None) -> torch.Tensor:
    p = x if p is None else p
    if isinstance(p, torch.Tensor):
        torch._assert_async(((p >= 0) & (p <= 1)).all(), "a probability must lie between 0 and 1")
    return (_unit(x, torch.float64) < p).to(x.dtype)


sampler(aten.exponential.default)(lambda x, rate=1: (-open_unit(x).log() / rate).to(x.dtype))
sampler(aten.geometric.default)(
    lambda x, p: (open_unit(x).log() / math.log1p(-p)).ceil().to(x.dtype)
)


@precondition(aten.multinomial.default)
def require_enough(t: Translator, weights: Tensor, count: Any, replacement: bool = False) -> None:
    text = "there are too few categories to draw that many samples from"
    t.checks.require(shape_of(weights)[-1] >= (1 if replacement else count), text)


@sampler(aten.multinomial.default)
def multinomial(weights: torch.Tensor, count: Any, replacement: bool = False) -> torch.Tensor:
    is_valid = (weights.isfinite() & (weights >= 0)).all() & (weights > 0).any(-1).all()
    torch._assert_async(
        is_valid, "the probabilities hold inf, nan or a negative value, or add up to 0"
    )
    if not replacement and not (isinstance(count, int) and count == 1):
        return (weights / -open_unit(weights).log()).topk(count).indices  # A race of exponentials.
    totals = weights.double().cumsum(-1)
    draws = _unit(weights.new_empty(*weights.shape[:-1], count), torch.float64) * totals[..., -1:]
    return torch.searchsorted(totals, draws, right=True)
