"""A task of attention: some rows, with an online softmax over the blocks of keys that they see.

A row is one head of one token. The rows of a task have the same keys and values.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tvm import ir, tirx

from .....ir.code import Buffer, Cell, load
from .....ir.function import collect, defined_variables
from .....ir.scalar import (
    Scalar,
    Size,
    ceil_div,
    index,
    literal,
    maximum,
    minimum,
    negate,
    select,
    to_bits,
)
from .....limits import TAME
from ...graph.attention import Attention
from ...graph.nodes import Node
from ...graph.sizes import is_unit, variables
from ...llvm.statements import prefetch
from ..kernel import Kernel
from ..nest import Vector, cover, outer_loops

_LINE = 16  # The elements that a prefetch brings, at least.
NO_SCORE, ZERO = literal(-math.inf, "float32"), literal(0, "float32")
_TAME_BITS = int(torch.tensor(TAME).view(torch.int32))


class Task(ABC):
    block_size: int

    def __init__(self, kernel: Kernel, node: Attention, height: int, tiles: int):
        """The rows are in tiles of that height, within which a row's elements are interleaved."""
        self.kernel, self.code, self.node = kernel, kernel.code, node
        self.lanes, self.height, self.tiles = kernel.machine.lanes(), height, tiles
        (_, self.length, _, self.depth), self.width = node.key.shape, node.value.shape[3]

    @abstractmethod
    def _attend_block(self, start: Scalar, count: Scalar) -> None:
        """Adds these keys to `tops`, `sums` and `results`."""

    @abstractmethod
    def _load_queries(self) -> None:
        """Fills `queries`."""

    @abstractmethod
    def _store_results(self) -> None:
        """Gives `_store` the `results` over their `_divisor`."""

    def write(self) -> None:
        code, node, size = self.code, self.node, self.tiles * self.height
        parts, batch, tokens, heads, _ = node.shape
        rows = tokens * node.group
        extents = [batch, heads // node.group, ceil_div(rows, size), parts]
        work = batch * heads * tokens * self.length * self.depth // 4
        with outer_loops(code, extents, self.kernel.takes_threads(work)) as task:
            self.batch, self.group, block, self.part = task
            self.first_row = code.bind(index(block * size))
            self.rows = code.bind(index(minimum(rows - self.first_row, size)))
            self._start()
            self._attend()
            self._finish()

    # Reading

    def _read(self, node: Node, position: list[Size]) -> Scalar:
        at = [index(0 if is_unit(n) else i) for i, n in zip(position, node.shape)]
        return self.kernel.value(lambda: self.kernel.read(node, at))

    def _cached(self, node: Node, key: Scalar, column: Scalar) -> Scalar:
        """An element of the task's keys or values."""
        heads, group = self.node.shape[3], self.node.group
        head = self.group * group // (heads // node.shape[2])
        return self._read(node, [self.batch, key, head, column])

    def _biased(self, score: Scalar, bias: Scalar) -> Scalar:
        return select(bias < 0, bias, score) if self.node.replaces else score + bias

    def _token_and_head(self, row: Scalar) -> tuple[Scalar, Scalar]:
        row, group = self.first_row + row, self.node.group
        return self.code.bind(row // group), self.code.bind(self.group * group + row % group)

    def _row(self, row: Scalar) -> list[Scalar]:
        """Its batch, token and head."""
        return [self.batch, *self._token_and_head(row)]

    def _divisor(self, row: Scalar) -> Scalar:
        total = load(self.sums, [row])
        is_safe = self.node.is_safe or self.node.shape[4] > self.width  # Joining the parts decides.
        return select(total <= 0, 1, total) if is_safe else total

    def _store(self, row: list[Scalar], column: Size, value: Scalar) -> None:
        storage, offset = self.kernel.locate(self.node, [self.part, *row, index(column)])
        self.code.store(storage, [offset], value)

    @contextmanager
    def _rows_of_a_tile(self) -> Iterator[Scalar]:
        with Vector(self.code, self.height).lanes() as lane:
            yield lane

    def _filled(self, columns: int, value: Scalar) -> Buffer:
        storage = self.code.scratch([self.tiles * columns * self.height], str(value.ty.dtype))
        with self.code.loop(self.used_tiles * columns) as line, self._rows_of_a_tile() as lane:
            self.code.store(storage, [line * self.height + lane], value)
        return storage

    # Steps

    def _start(self) -> None:
        """Loads the queries, and finds the keys that each may see."""
        code, node = self.code, self.node
        self.used_tiles = code.bind(ceil_div(self.rows, self.height))
        self.queries, self.results = (self._filled(n, ZERO) for n in (self.depth, self.width))
        self.tops, self.sums = self._filled(1, NO_SCORE), self._filled(1, ZERO)
        self.tokens, self.firsts, self.ends = (
            self._filled(1, literal(0, "int32")) for _ in range(3)
        )
        self.first, self.end = code.cell(self.length), code.cell(0)
        # A bias that is 0 on one span of keys and hides the rest need not be read.
        self.reads_bias, self.has_wild_query = code.cell(0), code.cell(0)

        def look(vector: Vector) -> None:
            with vector.lanes() as lane:
                size = tirx.abs(load(self.queries, [vector.start + lane]))
                with code.when(negate(size <= TAME / max(abs(node.scale), 1))):
                    self.has_wild_query.set(1)

        self._load_queries()
        if node.is_causal or node.bias:
            cover(code, self.used_tiles * self.height * self.depth, self.lanes, look)
        with code.loop(self.rows) as row:
            token, head = self._token_and_head(row)
            first, end = index(0), index(self.length)
            if node.bias:
                low, high, zeros = (
                    code.bind(self._read(x, [self.batch, head, token]).astype("int64"))
                    for x in node.spans
                )
                # Under a causal mask, the zeros may all be out of sight.
                is_plain = zeros.equal(high - low) & (low <= (token if node.is_causal else high))
                has_zero = is_plain if node.is_causal else zeros > 0
                first, end = select(has_zero, low, first), select(has_zero, high, end)
                with code.when(negate(is_plain & has_zero)):
                    self.reads_bias.set(1)
            for storage, x in zip((self.tokens, self.firsts, self.ends), (token, first, end)):
                code.store(storage, [row], x.astype("int32"))
            self.first.set(minimum(self.first.value, first))
            self.end.set(
                maximum(self.end.value, minimum(end, token + 1) if node.is_causal else end)
            )

    def _look_for_wild(self, first: Scalar, end: Scalar, found: Cell) -> None:
        """As in eager, a hidden key or value that is not finite reaches the result."""
        code, node = self.code, self.node
        largest = code.scratch([self.lanes], "int32")
        with Vector(code, self.lanes).lanes() as lane:
            code.store(largest, [lane], literal(0, "int32"))
        is_known = self._read(node.wild, [0]).equal(0) if node.wild else False
        with code.loop(select(is_known, 0, end - first)) as step:
            for operand in (node.key, node.value):

                def look(vector: Vector) -> None:
                    with vector.lanes() as lane:
                        x = self._cached(operand, first + step, vector.start + lane)
                        bits = to_bits(x) & (2**31 - 1)
                        code.store(largest, [lane], tirx.Max(load(largest, [lane]), bits))

                cover(code, operand.shape[3], self.lanes, look, tirx.ForKind.UNROLLED)
        with (
            Vector(code, self.lanes).lanes() as lane,
            code.when(load(largest, [lane]) > _TAME_BITS),
        ):
            found.set(1)

    def _attend(self) -> None:
        """The keys lie in three spans, of which the first and the last are hidden."""
        code, node, parts = self.code, self.node, self.node.shape[0]
        is_masked = node.is_causal or node.bias is not None
        with code.loop(3 if is_masked else 1) as span:
            low, high = self.first.value, self.end.value
            if is_masked:
                low = code.bind(select(span.equal(0), 0, select(span.equal(1), low, high)))
                high = select(
                    span.equal(0), self.first.value, select(span.equal(1), high, index(self.length))
                )
            first, end = (code.bind(low + (high - low) * (self.part + n) // parts) for n in (0, 1))
            is_needed = code.cell(select(span.equal(int(is_masked)), 1, self.has_wild_query.value))
            if is_masked:
                with code.when(is_needed.value.equal(0)):
                    self._look_for_wild(first, end, is_needed)
            with code.loop(ceil_div(end - first, self.block_size) * is_needed.value) as block:
                start = code.bind(first + block * self.block_size)
                self._attend_block(start, code.bind(minimum(end - start, self.block_size)))

    def _fetch(self, node: Node, key: Scalar) -> None:
        for column in range(0, node.shape[3], _LINE):
            element = self._cached(node, key, index(column))
            loads, own = collect(element, ir.TensorLoad), defined_variables(element)
            if len(loads) == 1 and not own & variables(loads[0].indices):
                self.code.emit(prefetch(loads[0].source, loads[0].indices[0]))

    def _finish(self) -> None:
        self._store_results()
        if self.node.shape[4] > self.width:
            with self.code.loop(self.rows) as row:
                for n, storage in enumerate((self.tops, self.sums)):
                    self._store(self._row(row), self.width + n, load(storage, [row]))
