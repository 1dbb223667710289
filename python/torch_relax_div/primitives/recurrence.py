"""One direction of one recurrent layer, after its inputs have been multiplied by their weights.

The operands are those products [steps, batch, gates * width], the hidden weights and bias, and the
first state [parts, batch, width]. The result is every state: [parts, steps + 1, batch, width].
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from tvm import relax

from ..errors import TranslationError
from ..ir.values import Tensor, shape_of
from .lowering import Lowering, lowers
from .own_operators import NAMESPACE, define

R = relax.op


@dataclass(frozen=True)
class Cell:
    gates: int
    # `step(functions, from_input, from_hidden, state)` gives the next state, hidden part first.
    step: Callable[..., list[Any]]


def _lstm(f: Any, x: list[Any], h: list[Any], state: list[Any]) -> list[Any]:
    enter, forget, new, leave = map(f.add, x, h)
    kept = f.add(f.multiply(f.sigmoid(forget), state[1]), f.multiply(f.sigmoid(enter), f.tanh(new)))
    return [f.multiply(f.sigmoid(leave), f.tanh(kept)), kept]


def _gru(f: Any, x: list[Any], h: list[Any], state: list[Any]) -> list[Any]:
    reset, update = map(f.sigmoid, map(f.add, x[:2], h[:2]))
    new = f.tanh(f.add(x[2], f.multiply(h[2], reset)))
    return [f.add(f.multiply(f.subtract(state[0], new), update), new)]


CELLS = {
    "lstm": Cell(4, _lstm),
    "gru": Cell(3, _gru),
    "rnn_tanh": Cell(1, lambda f, x, h, _: [f.tanh(f.add(*x, *h))]),
    "rnn_relu": Cell(1, lambda f, x, h, _: [f.relu(f.add(*x, *h))]),
}


def _result_type(call: Any, _builder: Any) -> Any:
    steps, (parts, *rest) = call.args[0].ty.shape.values[0], call.args[3].ty.shape.values
    return relax.TensorType([parts, steps + 1, *rest], "float32")


define("recurrence", FPurity=True, FInferType=_result_type)


@lowers(f"{NAMESPACE}.recurrence")
def unrolled(
    e: Lowering, call: Any, x: Tensor, weight: Tensor, bias: Tensor, first: Tensor
) -> Tensor:
    cell, steps, (parts, batch, width) = CELLS[call.attrs["cell"]], shape_of(x)[0], shape_of(first)
    if not isinstance(steps, int):
        raise TranslationError("a recurrent layer of dynamic length needs the CPU's pipeline")
    functions = SimpleNamespace(
        **{name: partial(e.binary, getattr(R, name)) for name in ("add", "subtract", "multiply")},
        **{f.__name__: lambda x, f=f: e.emit(f(x)) for f in (R.sigmoid, R.tanh, R.nn.relu)},
    )

    def piece(whole: Tensor, outer: list[int], gate: int = 0) -> Tensor:
        return e.generate(
            "gate", [batch, width], lambda at, v: v(*outer, at[0], gate * width + at[1]), whole
        )

    states, weight = [[piece(first, [n]) for n in range(parts)]], e.permute(weight, [1, 0])
    for step in range(steps):
        hidden = e.binary(R.add, e.emit(R.matmul(states[-1][0], weight)), bias)
        gates = (
            [piece(*source, n) for n in range(cell.gates)] for source in ((x, [step]), (hidden, []))
        )
        states.append(cell.step(functions, *gates, states[-1]))
    rows = [e.reshape(x, [1, batch, width]) for part in zip(*states) for x in part]
    return e.reshape(e.emit(R.concat(rows)), shape_of(call))
