"""Whether a result is eager's answer. `verify`, the tests and the scripts all ask here.

Each element has a bound of its own: how far it moves when eager's operators round differently.
An element that no inexact operator leads to has to be equal.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from ..frontend.capture.decompose import without_mkldnn
from .rounding import EXTREME_ROUNDS, ROUNDS, OtherRounding

_MARGIN = 4  # How many times further than any of the rounds an element may lie.


def _as_tensor(value: Any) -> Any:
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def _is_alike(a: Any, b: Any) -> bool:
    are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return are_tensors and (a.dtype, a.shape) == (b.dtype, b.shape)


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """It is infinite if only one is NaN."""
    if a.is_complex():
        return torch.maximum(_distance(a.real, b.real), _distance(a.imag, b.imag))
    gap = (a.double() - b.double()).abs().nan_to_num(math.inf, math.inf)
    gap = gap if a.is_floating_point() else gap.clamp(min=1)  # float64 cannot hold every int64.
    return gap.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def largest_error(actual: Any, expected: Any) -> float:
    """Among the elements that are finite in both."""
    actual, expected = _as_tensor(actual), _as_tensor(expected)
    if not _is_alike(actual, expected) or not actual.numel():
        return 0.0
    return _distance(actual, expected).nan_to_num(posinf=0).max().item()


def difference(actual: Any, expected: Any, bound: Any = None) -> str | None:
    """What is wrong with one result. Without a bound it must be the same bits, or NaN for NaN."""
    given, actual, expected = actual, _as_tensor(actual), _as_tensor(expected)
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        is_same = type(actual) is type(expected) and actual == expected
        return None if is_same else f"got {given!r}, eager gives {expected!r}"
    if not _is_alike(actual, expected):
        got, wanted = (f"{x.dtype} {list(x.shape)}" for x in (actual, expected))
        return f"got {got}, eager gives {wanted}"
    wrong = _distance(actual, expected) > (0 if bound is None else bound)
    if bound is None and expected.is_floating_point():
        wrong |= (expected == 0) & (actual.signbit() != expected.signbit())
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; at {list(at)} "
        f"got {actual[at].item()}, eager gives {expected[at].item()}"
    )


class Reference:
    """Eager's results, and the bounds around them."""

    def __init__(self, run: Callable[[], Any], tolerance: float = 0, rounds: int = ROUNDS):
        """`run` is called many times, so it must copy whatever the program writes to.

        `tolerance` is a relative error that floats may have beyond rounding.
        """
        self._run, self._rounds = run, iter(range(rounds))
        with torch.no_grad():
            self.expected = run()
        self._leaves = list(map(_as_tensor, pytree.tree_leaves(self.expected)))
        self._masks: list[torch.Tensor] = []
        self._spreads: list[Any] = [0.0] * len(self._leaves)
        self._extras = [
            x.abs().double().nan_to_num(0, 0) * tolerance
            if tolerance
            and isinstance(x, torch.Tensor)
            and (x.is_floating_point() or x.is_complex())
            else 0.0
            for x in self._leaves
        ]

    def _widen(self) -> bool:
        """Takes in one more round, if there is one."""
        number = next(self._rounds, None)
        if number is None:
            return False
        # Eager's own attention makes a short row of NaN scores 0, and a long one NaN.
        is_plain = number in EXTREME_ROUNDS or (number > ROUNDS and number % 3 == 0)
        attention = sdpa_kernel(SDPBackend.MATH) if is_plain else nullcontext()
        try:
            with torch.no_grad(), without_mkldnn(), attention, OtherRounding(number, self._masks):
                results = pytree.tree_leaves(self._run())
        except (RuntimeError, IndexError, AssertionError):
            return True  # Rounding moved a divisor or an index to where the program raises.
        for at, (other, leaf) in enumerate(zip(map(_as_tensor, results), self._leaves)):
            if _is_alike(other, leaf):
                self._spreads[at] = _distance(other, leaf).clamp(min=self._spreads[at])
        return True

    def _bounds(self) -> list[Any]:
        return [spread * _MARGIN + extra for spread, extra in zip(self._spreads, self._extras)]

    def bounds(self) -> list[Any]:
        """What `difference` takes for each leaf of the results, where eager is not at hand."""
        while self._widen():
            pass
        return self._bounds()

    def differences(self, actual: Any) -> dict[int, str]:
        """What is wrong with each leaf of `actual` that differs, by its position."""
        results = pytree.tree_leaves(actual)
        while (found := differences(results, self._leaves, self._bounds())) and self._widen():
            pass
        return found


def differences(actual: Any, expected: Any, bounds: Iterable[Any] | None = None) -> dict[int, str]:
    """`difference` for each leaf."""
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    if len(actual) != len(expected):
        return {0: f"got {len(actual)} results, eager gives {len(expected)}"}
    details = map(difference, actual, expected, bounds or [None] * len(actual))
    return {at: detail for at, detail in enumerate(details) if detail}
