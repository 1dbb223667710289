"""Gives a thread to each element of a kernel whose writes may meet."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import ir, s_tir, tirx

from ...ir.code import Buffer, Code, Statement, load
from ...ir.function import collect, rewrite, substitute
from ...ir.scalar import Scalar, Size, index, literal, minimum, product, ravel, static, unravel
from .launches import threads

_SHORTEST_SORTED_ROW = 256
_MOST_SORTED_ROWS = 1024  # More rows keep enough threads busy.


def _shape(data: Buffer) -> list[Size]:
    return list(map(static, data.ty.shape))


def flag(function: tirx.PrimFunc) -> Statement | None:
    """Whichever thread finds a bad element sets the flag."""
    *inputs, result = filter(tirx.is_buffer_var, function.params)
    updates = [x.value for x in collect(function.body, tirx.BufferStore)]
    for term in (x.b for x in updates if isinstance(x, tirx.Max) and _shape(inputs[0])):
        if {x.source for x in collect(term, ir.TensorLoad)} == set(inputs):
            code = Code()
            with threads(code, []):
                code.store(result, [], literal(0, "uint8"))
            with threads(code, _shape(inputs[0])) as at:
                is_bad = rewrite(term, ir.TensorLoad, lambda x: load(x.source, at)) > 0
                with code.when(is_bad):
                    code.store(result, [], literal(1, "uint8"))
            return code.finish()
    return None


def _sort(code: Code, keys: Buffer) -> Callable[[Scalar, Scalar], Scalar]:
    """Gives the position in a row of the key at a rank. Equal keys keep their order.

    In each round of merging, an element finds its place by searching the neighbouring run.
    """
    rows, length = _shape(keys)
    order = code.scratch([2, rows, length], "int64", "global")
    if isinstance(length, int):
        rounds = index((length - 1).bit_length())
    else:
        rounds = code.bind(63 - tirx.clz(tirx.max(2 * length - 1, index(1))).astype("int64"))
    with threads(code, [rows, length]) as (row, i):
        code.store(order, [0, row, i], i)
    with code.loop(rounds) as turn, threads(code, [rows, length]) as (row, i):
        run, position = index(1) << turn, code.bind(load(order, [turn % 2, row, i]))
        own, key = code.bind(i & -run), code.bind(load(keys, [row, position]))
        other = code.bind(own ^ run)
        low, high = code.cell(other), code.cell(minimum(other + run, length))
        with code.repeat_while(low.value < high.value):
            middle = code.bind((low.value + high.value) >> 1)
            rival = load(keys, [row, load(order, [turn % 2, row, middle])])
            with code.when(rival < key + (other < own).astype("int64")):
                low.set(middle + 1)
            with code.otherwise():
                high.set(middle)
        place = (own & other) + (i - own) + (low.value - other)
        code.store(order, [1 - turn % 2, row, place], position)
    return lambda row, rank: load(order, [rounds % 2, row, rank])


def scatter(function: tirx.PrimFunc) -> Statement | None:
    """Sorts the updates by destination. A thread applies those of one, in the CPU's order."""
    old, *_, result = filter(tirx.is_buffer_var, function.params)
    block = collect(function.body, s_tir.SBlock)[-1]
    (update,) = collect(block.body, tirx.BufferStore)
    steps = {x.loop_var: static(x.extent) for x in collect(block.body, tirx.For)}
    lanes = {x.var: static(x.dom.extent) for x in block.iter_vars}
    # Lanes that read the same indices share one sort.
    indexing = set(collect(collect(update.indices, ir.TensorLoad), ir.Var))
    own = {x: lanes.pop(x) for x in list(lanes) if x in indexing}
    rows, length = product(own.values()), product(steps.values())
    if isinstance(length, int) and length < _SHORTEST_SORTED_ROW:
        return None
    if isinstance(rows, int) and rows > _MOST_SORTED_ROWS:
        return None

    def at(node: Any, row: Scalar, step: Scalar, lane: list[Scalar]) -> Any:
        values = *unravel(row, [*own.values()]), *unravel(step, [*steps.values()]), *lane
        return substitute(node, dict(zip([*own, *steps, *lanes], values)))

    code = Code()
    keys = code.scratch([rows, length], "int64", "global")
    with threads(code, _shape(result)) as position:
        code.store(result, position, load(old, position))
    with threads(code, [rows, length]) as (row, step):
        destination = ravel(update.indices, _shape(result))
        code.store(keys, [row, step], at(destination, row, step, [index(0)] * len(lanes)))
    sorted_step = _sort(code, keys)
    with threads(code, [rows, length, *lanes.values()]) as (row, first, *lane):
        step_at, rank = partial(sorted_step, row), code.cell(first)
        key = code.bind(load(keys, [row, step_at(first)]))

        def is_same(other: Scalar, exists: Scalar) -> Scalar:
            return tirx.if_then_else(exists, load(keys, [row, step_at(other)]).equal(key), False)

        with (
            code.when(tirx.Not(is_same(first - 1, first > 0))),
            code.repeat_while(is_same(rank.value, rank.value < length)),
        ):
            code.emit(at(update, row, code.bind(step_at(rank.value)), lane))
            rank.set(rank.value + 1)
    return code.finish()
