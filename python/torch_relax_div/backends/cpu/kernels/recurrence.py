"""A loop over time. In each step, a thread multiplies for a few units and applies their gates."""

import operator
from types import SimpleNamespace
from typing import Any

from tvm import tirx

from ....ir.code import load
from ....ir.scalar import Scalar, ceil_div, index, literal, minimum, select, static
from ..graph.recurrence import Recurrence
from ..machine import is_worth_threads
from .kernel import Kernel
from .nest import Vector, cover, outer_loops
from .tile import Operands, copy_tile, multiply_tile


def _functions(kernel: Kernel) -> Any:
    exact = {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "sigmoid": tirx.sigmoid,
        "tanh": tirx.tanh,
        "relu": lambda x: select(x < 0, 0, x),
    }
    return SimpleNamespace(
        **{name: lambda *x, f=f: kernel.code.bind(f(*x)) for name, f in exact.items()}
    )


def _write_step(kernel: Kernel, node: Recurrence, step: Scalar, block: Scalar) -> None:
    code, tile, (parts, _, batch, width) = kernel.code, node.tile, node.shape
    states, weights, span = (
        kernel.memory(node),
        kernel.memory(node.packed),
        node.units * node.cell.gates,
    )

    def read(source: Any, *at: Any) -> Scalar:
        return code.bind(kernel.value(lambda: kernel.read(source, list(map(index, at)))))

    with code.loop(ceil_div(batch, tile.rows)) as turn:
        sums, first = code.scratch([tile.rows * span], "float32"), turn * tile.rows
        with code.loop(span // tile.columns) as panel:

            def operands(steps: list[Scalar]) -> Operands:
                # Rows past the end repeat the last one.
                rows = (minimum(first + n, batch - 1) for n in range(tile.rows))
                start = (block * span + panel * tile.columns) * width + steps[0] * tile.columns
                hidden = [load(states, [node.offset([0, step, row, *steps])]) for row in rows]
                return hidden, lambda column: load(weights, [start + column])

            totals = multiply_tile(kernel, tile, "float32", [width], operands)
            copy_tile(code, tile, totals, sums, panel * tile.columns, span)
        with code.loop(static(minimum(tile.rows, batch - first))) as line:

            def finish(vector: Vector) -> None:
                with vector.lanes() as lane:
                    own, row = vector.start + lane, first + line
                    unit, gates = block * node.units + own, range(node.cell.gates)
                    inputs = [read(node.inputs, step, row, n * width + unit) for n in gates]
                    hidden = [
                        load(sums, [line * span + n * node.units + own])
                        + read(node.bias, n * width + unit)
                        for n in gates
                    ]
                    state = [read(node, n, step, row, unit) for n in range(parts)]
                    for n, value in enumerate(
                        node.cell.step(_functions(kernel), inputs, hidden, state)
                    ):
                        code.store(states, [node.offset([n, step + 1, row, unit])], value)

            valid = (
                minimum(node.units, width - block * node.units)
                if width % node.units
                else node.units
            )
            cover(code, static(valid), tile.lanes, finish)


def write_recurrence(kernel: Kernel, node: Recurrence) -> None:
    parts, states, batch, width = node.shape
    with kernel.case(literal(True, "bool")), kernel.code.grid([parts, batch, width]) as at:
        value = kernel.value(lambda: kernel.read(node.first, at))
        kernel.code.store(kernel.memory(node), [node.offset([at[0], 0, *at[1:]])], value)
    is_shared = is_worth_threads(batch * node.packed.numel // 4)
    with (
        kernel.case(literal(True, "bool")),
        kernel.code.loop(states - 1) as step,
        outer_loops(kernel.code, [ceil_div(width, node.units)], is_shared) as (block,),
    ):
        _write_step(kernel, node, step, block)
