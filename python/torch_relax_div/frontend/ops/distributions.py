"""The distributions that take a loop to sample: gamma, Dirichlet, Poisson and binomial."""

from collections.abc import Callable
from typing import Any

import torch

from ._prelude import aten
from .sampling import gaussian, open_unit, sampler

_SMALL_MEAN = 10  # Below it, events are counted one by one.

Step = Callable[..., tuple[torch.Tensor, torch.Tensor]]


def _until_done(step: Step, state: torch.Tensor, *given: torch.Tensor) -> torch.Tensor:
    """`step(state, *given)` gives each element's next state, and whether that goes on."""

    def masked(state: torch.Tensor, is_open: torch.Tensor, *given: torch.Tensor) -> Any:
        following, goes_on = step(state, *given)
        return torch.where(is_open, following, state).contiguous(), (is_open & goes_on).contiguous()

    first = state.contiguous(), given[0].new_ones(given[0].shape, dtype=torch.bool)
    return torch.ops.higher_order.while_loop(lambda _, x, *__: x.any(), masked, first, given)[0]


def _gamma(shape: torch.Tensor) -> torch.Tensor:
    """By Marsaglia and Tsang's rejection, in float64. A shape below 1 is drawn as 1 more."""

    def attempt(_: torch.Tensor, d: torch.Tensor) -> Any:
        x = gaussian(d)
        v = (1 + x * (9 * d).rsqrt()) ** 3
        return d * v, (v <= 0) | (open_unit(d).log() > x * x / 2 + d * (1 - v + v.log()))

    shape = shape.double()
    drawn = _until_done(attempt, torch.zeros_like(shape), shape + (shape < 1) - 1 / 3)
    return torch.where(shape < 1, drawn * (open_unit(shape).log() / shape).exp(), drawn)


@sampler(aten._standard_gamma.default)
def gamma(shape: torch.Tensor) -> torch.Tensor:
    return _gamma(shape).to(shape.dtype).clamp(min=torch.finfo(shape.dtype).tiny)


@sampler(aten._sample_dirichlet.default)
def dirichlet(shapes: torch.Tensor) -> torch.Tensor:
    parts, limits = gamma(shapes.double()), torch.finfo(shapes.dtype)
    shares = (parts / parts.sum(-1, True)).to(shapes.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)


def _events(wait: Callable[..., torch.Tensor], time: torch.Tensor, *given: torch.Tensor) -> Any:
    """How many come within that time."""

    def step(state: torch.Tensor, *given: torch.Tensor) -> Any:
        left = state[1] - wait(*given)
        return torch.stack([state[0] + 1, left]), left >= 0

    return _until_done(step, torch.stack([torch.full_like(time, -1), time]), *given)[0]


def _under_hat(log_mass: Callable[..., torch.Tensor], *hat_and_given: torch.Tensor) -> torch.Tensor:
    """Hörmann's transformed rejection. `log_mass` is -inf outside the support."""

    def attempt(_: Any, a: Any, b: Any, centre: Any, height: Any, *given: Any) -> Any:
        u = open_unit(a) - 0.5
        gap = 0.5 - u.abs()
        k = ((2 * a / gap + b) * u + centre).floor()
        level = (open_unit(a) * height / (a / gap**2 + b)).log()
        return k, (k < 0) | (level > log_mass(k, *given))

    return _until_done(attempt, torch.zeros_like(hat_and_given[0]), *hat_and_given)


@sampler(aten.poisson.default)
def poisson(given: torch.Tensor) -> torch.Tensor:
    torch._assert_async((given >= 0).all(), "a Poisson rate must not be negative or NaN")
    rate = given.double().nan_to_num(0, torch.inf)
    is_small, large = rate < _SMALL_MEAN, rate.clamp(min=_SMALL_MEAN)
    few = _events(lambda x: -open_unit(x).log(), rate.masked_fill(~is_small, 0), rate)
    b = 0.931 + 2.53 * large.sqrt()
    hat = 0.02483 * b - 0.059, b, large + 0.43, 1.1239 + 1.1328 / (b - 3.4)
    many = _under_hat(lambda k, rate: k * rate.log() - rate - (k + 1).lgamma(), *hat, large)
    return torch.where(is_small, few, many).to(given.dtype)


@sampler(aten.binomial.default)
def binomial(count: torch.Tensor, chance: torch.Tensor) -> torch.Tensor:
    """The rarer outcome is counted."""

    def weight(k: Any, n: Any, p: Any) -> torch.Tensor:
        return k * (p / (1 - p)).log() - (k + 1).lgamma() - (n - k + 1).clamp(min=0).lgamma()

    def wait(p: torch.Tensor) -> torch.Tensor:
        return (open_unit(p).log() / (-p).log1p()).abs().ceil()

    total, given = torch.broadcast_tensors(count.double().clamp(min=0), chance.double().clamp(0, 1))
    rare = torch.minimum(given, 1 - given)
    is_small = ~(total * rare >= _SMALL_MEAN)
    few = _events(wait, total.masked_fill(~is_small, 0), rare)
    n, p = total.masked_fill(is_small, 2 * _SMALL_MEAN), rare.masked_fill(is_small, 0.5)
    spread, peak = (n * p * (1 - p)).sqrt(), weight(((n + 1) * p).floor(), n, p)
    b = 1.15 + 2.53 * spread
    hat = 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, (2.83 + 5.1 / b) * spread
    many = _under_hat(lambda k, n, p, peak: weight(k, n, p) - peak, *hat, n, p, peak)
    drawn = torch.where(is_small, few, many).masked_fill(given.isnan() & (total > 0), torch.nan)
    return torch.where(given > 0.5, total - drawn, drawn).to(count.dtype)
