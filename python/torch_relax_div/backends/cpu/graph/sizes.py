"""Questions about sizes and shapes that may be dynamic."""

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, sym

from ....ir.function import collect, rewrite
from ....ir.scalar import Scalar, Size, index, product, ravel, static, unravel


def is_unit(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def same_size(a: Size, b: Size) -> bool:
    return tvm_ffi.structural_equal(index(a), index(b))


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def typical(size: Size, each: int = 192) -> int:
    """A size for weighing choices, if `each` dynamic one is that. The default favours no tile."""
    if isinstance(size, int):
        return size
    for value in (each, each << 10):  # A length may be what long strides leave of an input's.
        guess = static(sym.Analyzer().simplify(rewrite(size, ir.Var, lambda _: index(value))))
        if isinstance(guess, int) and guess > min(each // 2, 8):
            return guess
    return max(guess, 1) if isinstance(guess, int) else each


def variables(expression: Any) -> set[Scalar]:
    return set(collect(expression, ir.Var))


def reshaped(
    position: Sequence[Scalar], shape: Sequence[Size], target: Sequence[Size]
) -> list[Scalar]:
    """The same row-major element in another shape. Axes that both shapes share keep their index."""
    source = [(i, n) for i, n in zip(position, shape) if not is_unit(n)]
    wanted = [n for n in target if not is_unit(n)]
    indices: list[Scalar] = []
    while wanted:
        taken, made = _common_suffix([n for _, n in source], wanted)
        group, sizes = source[-taken:], wanted[-made:]
        source, wanted = source[:-taken], wanted[:-made]
        indices = unravel(ravel([i for i, _ in group], [n for _, n in group]), sizes) + indices
    remaining = iter(indices)
    return [index(0) if is_unit(n) else next(remaining) for n in target]


def _common_suffix(a: list[Size], b: list[Size]) -> tuple[int, int]:
    """The fewest trailing sizes of each shape that have the same product."""
    for taken in range(1, len(a)):
        for made in range(1, len(b)):
            if same_size(static(product(a[-taken:])), static(product(b[-made:]))):
                return taken, made
    return len(a), len(b)
