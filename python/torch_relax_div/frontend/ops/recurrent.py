"""Recurrent layers, which torch's decompositions would unroll."""

from functools import partial
from typing import Any

import torch

from ...primitives.own_operators import call_own
from ...primitives.recurrence import CELLS
from ._prelude import (
    R,
    Tensor,
    Translator,
    Unsupported,
    aten,
    converter,
    dtype_of,
    is_empty,
    shape_of,
)
from .linalg import linear


def _direction(
    t: Translator, cell: str, x: Tensor, first: Tensor, weights: list[Tensor], is_reversed: bool
) -> tuple[Tensor, Tensor]:
    """The outputs, and the last state."""
    (steps, batch, _), (parts, _, width) = shape_of(x), shape_of(first)
    from_input, from_hidden, *biases = weights
    columns = CELLS[cell].gates * width
    biases = [t.assume_shape(y, [columns]) for y in biases] or [
        t.full([columns], 0, torch.float32)
    ] * 2
    from_hidden = t.assume_shape(from_hidden, [columns, width])
    products = linear(t, x, from_input, biases[0])
    products = t.emit(R.flip(products, 0)) if is_reversed else products
    states = t.emit(call_own("recurrence", products, from_hidden, biases[1], first, cell=cell))

    def output(at: list[Any], source: Any) -> Any:
        return source(0, steps - at[0] if is_reversed else at[0] + 1, *at[1:])

    return (
        t.generate("outputs", [steps, batch, width], output, states),
        t.generate(
            "last", [parts, 1, batch, width], lambda at, v: v(at[0], steps, *at[2:]), states
        ),
    )


def layers(
    cell: str, t: Translator, x: Tensor, start: Any, weights: list[Tensor], has_biases: bool,
    count: int, dropout: float, is_training: bool, is_two_way: bool, is_batch_first: bool,
) -> list[Tensor]:  # fmt: skip
    start, ways, each = start if cell == "lstm" else [start], 1 + is_two_way, 2 + 2 * has_biases
    tensors = [x, *start, *weights]
    is_ordinary = len(weights) == count * ways * each and not (is_training and dropout)
    if (
        t.writes_out
        or not is_ordinary
        or any(dtype_of(y) is not torch.float32 or is_empty(shape_of(y)) for y in tensors)
    ):
        raise Unsupported("torch cannot write out its steps")
    x = t.permute(x, [1, 0, 2]) if is_batch_first else x
    t.checks.require(shape_of(x)[0] > 0, "a recurrent layer needs at least one step")
    shape, ends = [count * ways, shape_of(x)[1], shape_of(weights[1])[1]], []
    start = t.emit(R.concat([t.reshape(t.assume_shape(y, shape), [1, *shape]) for y in start]))
    for layer in range(count):
        outputs = []
        for way, number in enumerate(range(layer * ways, (layer + 1) * ways)):
            first = t.generate(
                "first",
                [shape_of(start)[0], *shape[1:]],
                lambda at, v: v(at[0], number, *at[1:]),
                start,
            )
            output, last = _direction(t, cell, x, first, weights[number * each :][:each], bool(way))
            outputs.append(output)
            ends.append(last)
        x = t.emit(R.concat(outputs, 2)) if is_two_way else outputs[0]
    end = t.emit(R.concat(ends, 1))
    lasts = [
        t.generate("part", shape, lambda at, v: v(n, *at), end) for n in range(shape_of(end)[0])
    ]
    return [t.permute(x, [1, 0, 2]) if is_batch_first else x, *lasts]


for _cell in CELLS:
    converter(getattr(aten, _cell).input)(partial(layers, _cell))
