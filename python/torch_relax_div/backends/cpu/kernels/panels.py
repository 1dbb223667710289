"""Reads panels of a weight from end to end, whatever its format."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from tvm import DataType, ir, tirx

from ....ir.code import Buffer, Code, buffer, load
from ....ir.function import collect
from ....ir.scalar import Scalar, index, literal, negate, product, select
from ..graph.nodes import Contraction, Node
from ..graph.sizes import same_size
from ..graph.weights import RAISE, UNROLLED, Format, NarrowWeight
from ..llvm.statements import prefetch
from .kernel import Kernel, from_storage, storage_dtype
from .loops import write_map
from .nest import Vector, summed_in_blocks

_CACHE_LINE = 64
_AHEAD = 768  # Bytes.
_ACCUMULATORS = 8  # Vectors, which hide the latency of two multiply-adds a cycle.
_LARGEST_STACK_PANEL = 1 << 16  # Elements.


class _Panel:
    def __init__(self, kernel: Kernel, node: Contraction, number: Scalar, is_raised: bool = False):
        self._kernel, self._columns, self._number = kernel, node.tile.columns, number
        self._is_raised = is_raised
        self.weight: NarrowWeight = node.narrow or NarrowWeight(
            Format(bool), node.packed, [], node.depth[0], lambda word, _: word
        )
        self.extents = [node.depth[0] // self.weight.group, self.weight.group // UNROLLED]

    def _offset(self, source: Node, line: Scalar) -> Scalar:
        return (self._number * source.shape[1] + line) * self._columns

    def _read(self, source: Node, line: Scalar, column: Scalar) -> Scalar:
        stored = load(self._kernel.memory(source), [self._offset(source, line) + column])
        return from_storage(stored, source.dtype)

    def _first_word(self, group: Scalar, turn: Scalar) -> Scalar:
        steps = self.weight.format.steps
        return group * (self.weight.group // steps) + turn * (UNROLLED // steps)

    def fetch(self, group: Scalar, turn: Scalar) -> None:
        words, size = self.weight.words, DataType(self.weight.words.dtype).itemsize
        ahead = self._offset(words, self._first_word(group, turn)) + _AHEAD // size
        count = UNROLLED // self.weight.format.steps * self._columns
        for offset in range(0, count, _CACHE_LINE // size):
            self._kernel.code.emit(prefetch(self._kernel.memory(words), ahead + offset, level=1))

    def parameters(self, group: Scalar, column: Scalar) -> list[Scalar]:
        return [self._read(x, group, column) for x in self.weight.parameters]

    def unscaled(self, group: Scalar, turn: Scalar, n: int, column: Scalar) -> Scalar:
        """The weight at step `n` of a turn, without its group's scale."""
        weight, steps = self.weight, self.weight.format.steps
        word = self._read(weight.words, self._first_word(group, turn) + n // steps, column)
        if self._is_raised and weight.format.raised:
            return weight.format.raised(word, n % steps)
        return weight.value(weight.format.decode(word, n % steps), self.parameters(group, column))


def _columns(code: Code, node: Contraction) -> Iterator[Scalar]:
    """Each is that of a lane, while the caller writes for it."""
    for start in range(0, node.tile.columns, node.tile.lanes):
        with Vector(code, node.tile.lanes).lanes() as lane:
            yield start + lane


def _room(kernel: Kernel, size: int, dtype: str) -> Buffer:
    if size <= _LARGEST_STACK_PANEL:
        return kernel.code.scratch([size], dtype)
    kernel.workspaces.append(room := buffer([size], dtype, "panel"))
    return room


def pack_panel(kernel: Kernel, node: Contraction, at: list[Scalar]) -> tuple[Buffer, Any]:
    """Also the place that it is read from, if the panels lie there one after another."""
    packed: Any = node.packed
    size, axes = product(packed.shape[-2:]), [kernel.axis(n) for n in packed.shape[:-2]]
    for variable, value in zip(axes, at):
        if isinstance(variable, ir.Var):
            kernel.code.emit(tirx.Bind(variable, value))
    room = _room(kernel, size, storage_dtype(packed.dtype))
    kernel.local[packed] = room, list(range(len(at)))
    write_map(kernel, packed, dict(enumerate(axes)), parallel=False)

    def source(*outer: Scalar) -> list[Scalar]:
        first = kernel.value(lambda: packed.element(kernel, [*outer, index(0), index(0)]))
        return collect(first, ir.TensorLoad)

    own, first, second = source(*axes), *(source(*axes[:-1], index(n)) for n in (0, 1))
    is_next = len(own) == 1 and same_size(
        kernel.simplify(second[0].indices[0] - first[0].indices[0]), size
    )
    return room, (own[0].source, kernel.code.bind(own[0].indices[0])) if is_next else None


def expand_panel(kernel: Kernel, node: Contraction, number: Scalar) -> Buffer:
    """In the dtype of the product."""
    code, columns, panel = kernel.code, node.tile.columns, _Panel(kernel, node, number)
    expanded = _room(kernel, node.depth[0] * columns, node.dtype)
    with code.grid(panel.extents) as (group, turn):
        panel.fetch(group, turn)
        for n in range(UNROLLED):
            step = group * panel.weight.group + turn * UNROLLED + n
            for column in _columns(code, node):
                value = panel.unscaled(group, turn, n, column).astype(node.dtype)
                if scale := panel.weight.scale:
                    value *= scale(panel.parameters(group, column))
                code.store(expanded, [step * columns + column], value)
    return expanded


def stream_panels(
    kernel: Kernel, node: Contraction, numbers: Sequence[Scalar], left: Callable[[Scalar], Scalar]
) -> Buffer:
    """The products of one row and each panel, one after another.

    If a sum over raised codes is not finite, it is taken again with the row lowered by as much.
    """
    code, width = kernel.code, len(numbers) * node.tile.columns
    is_raised = node.dtype == "float32" and bool(node.narrow and node.narrow.can_be_raised)
    panels = [_Panel(kernel, node, number, is_raised) for number in numbers]
    result = code.scratch([width], node.dtype)
    if not is_raised:
        _stream(code, node, panels, left, result)
        return result
    is_due, lower = code.cell(1), literal(1 / RAISE, "float32")
    with code.loop(2) as attempt, code.when(is_due.value > 0):
        before, after = (code.bind(select(attempt.equal(n), lower, 1)) for n in (1, 0))
        _stream(code, node, panels, lambda step: left(step) * before, result)
        is_due.set(0)
        for start in range(0, width, node.tile.columns):
            for column in _columns(code, node):
                total = code.bind(load(result, [start + column]))
                code.store(result, [start + column], total * after)
                with code.when(negate(tirx.abs(total) < literal(math.inf, "float32"))):
                    is_due.set(1)
    return result


def _stream(
    code: Code,
    node: Contraction,
    panels: list[_Panel],
    left: Callable[[Scalar], Scalar],
    result: Buffer,
) -> None:
    tile = node.tile
    weight, width = panels[0].weight, len(panels) * tile.columns
    copies = max(_ACCUMULATORS * tile.lanes // width // (2 if node.narrow else 1), 1)

    def zeros(storage: Buffer) -> Buffer:
        for start in range(0, copies * width, tile.columns):
            for column in _columns(code, node):
                code.store(storage, [start + column], literal(0, node.dtype))
        return storage

    def add(sums: Buffer, place: Scalar, a: Scalar, b: Scalar) -> None:
        code.store(sums, [place], load(sums, [place]) + a * code.bind(b.astype(node.dtype)))

    def add_turn(sums: Buffer, group: Scalar, turn: Scalar) -> None:
        for panel in panels:
            panel.fetch(group, turn)
        for n in range(UNROLLED):
            factor = code.bind(left(group * weight.group + turn * UNROLLED + n))
            for at, panel in enumerate(panels):
                for column in _columns(code, node):
                    place = n % copies * width + at * tile.columns + column
                    add(sums, place, factor, panel.unscaled(group, turn, n, column))

    totals = code.scratch([copies * width], node.dtype)
    scale: Any = weight.scale
    extents = [*panels[0].extents, -(-UNROLLED // copies)]  # The last are a turn's terms of a sum.
    with summed_in_blocks(code, totals, tile.lanes, extents) as (block, locate):
        zeros(totals)
        with code.grid(block[:-2]) as outer:
            sums = zeros(code.scratch([copies * width], node.dtype)) if scale else totals
            with code.loop(block[-2]) as inner:
                add_turn(sums, *locate([*outer, inner, index(0)])[:2])
            group = locate([*outer, index(0), index(0)])[0]
            for slot in range(copies * len(panels)) if scale else ():
                for column in _columns(code, node):
                    place, given = (
                        slot * tile.columns + column,
                        panels[slot % len(panels)].parameters(group, column),
                    )
                    add(totals, place, load(sums, [place]), scale(given))
    for start in range(0, width, tile.columns):
        for column in _columns(code, node):
            parts = (load(totals, [n * width + start + column]) for n in range(copies))
            code.store(result, [start + column], reduce(tirx.Add, parts))
