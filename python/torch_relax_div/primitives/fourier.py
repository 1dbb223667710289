"""The discrete Fourier transform along the last axis, for a fixed length with small factors.

The operands are the signal's real part, and its imaginary part if it has one. The result is both
parts of the first frequencies: [2, *batch, kept]. `sign` is that of the exponent.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tvm import relax

from ..ir.emitter import Emitter
from ..ir.scalar import select
from ..ir.values import Tensor, constant, dtype_of, shape_of
from .lowering import Lowering, lowers
from .own_operators import NAMESPACE, call_own, define

R = relax.op

LARGEST_RADIX = 64
_USUAL_RADIX = 32


def factors(length: int, radices: Sequence[int]) -> list[int] | None:
    """Each radix in turn, as often as it divides. None if they leave something."""
    found = []
    for radix in radices:
        while length and length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def roots(steps: torch.Tensor, length: int, sign: int, dtype: torch.dtype) -> list[Tensor]:
    """The parts of `exp(sign * 2 pi i * steps / length)`."""
    turns = (steps % length).double() * (sign * 2 * math.pi / length)
    return [constant(x.to(dtype)) for x in (turns.cos(), turns.sin())]


def transform(e: Emitter, parts: Sequence[Tensor], sign: int, kept: int) -> list[Tensor]:
    both = e.emit(call_own("fourier", *parts, sign=sign, kept=kept))
    return [e.generate("part", shape_of(both)[1:], lambda at, v: v(n, *at), both) for n in (0, 1)]


def _result_type(call: Any, _builder: Any) -> Any:
    signal = call.args[0].ty
    return relax.TensorType([2, *list(signal.shape.values)[:-1], call.attrs["kept"]], signal.dtype)


define("fourier", FPurity=True, FInferType=_result_type)


def _radix(length: int) -> int:
    """Equal stages take the least work."""
    stages = math.ceil(math.log(length, _USUAL_RADIX) - 1e-9)
    divisors = [n for n in range(2, LARGEST_RADIX + 1) if length % n == 0]
    return min(divisors, key=lambda n: abs(math.log(n) - math.log(length) / stages))


@lowers(f"{NAMESPACE}.fourier")
def by_products(e: Lowering, call: Any, *parts: Tensor) -> Tensor:
    """A short one is a matrix product. A long one is short ones down and across a rectangle."""
    (*batch, length), sign, kept = shape_of(parts[0]), call.attrs["sign"], call.attrs["kept"]

    def by_roots(multiply: Callable[..., Tensor], z: Sequence[Tensor], *sizes: int) -> list[Tensor]:
        steps = torch.outer(*(torch.arange(n, device="cpu") for n in sizes))
        own = roots(steps, length, sign, dtype_of(call))
        first, *rest = ([multiply(x, y) for y in own] for x in z)
        for real, imag in rest:
            return [e.binary(R.subtract, first[0], imag), e.binary(R.add, first[1], real)]
        return first

    def turned(z: Sequence[Tensor]) -> list[Tensor]:
        return [e.permute(x, [*range(len(batch)), len(batch) + 1, len(batch)]) for x in z]

    if length <= _USUAL_RADIX or (radix := _radix(length)) == length:
        z = by_roots(lambda x, y: e.emit(R.matmul(x, y)), parts, length, kept)
    else:
        z = turned([e.reshape(x, [*batch, radix, length // radix]) for x in parts])
        z = transform(e, z, sign, radix)
        z = by_roots(partial(e.binary, R.multiply), z, length // radix, radix)
        z = turned(transform(e, turned(z), sign, height := -(-kept // radix)))
        z = [e.reshape(x, [*batch, height * radix]) for x in z]
    return e.generate(
        "parts",
        shape_of(call),
        lambda at, real, imag: select(at[0].equal(0), real(*at[1:]), imag(*at[1:])),
        *z,
    )
