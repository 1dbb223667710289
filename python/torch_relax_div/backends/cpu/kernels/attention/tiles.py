"""Attention for many rows. Vectors run along the rows, so no sum crosses lanes."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from .....ir.code import Buffer, load
from .....ir.scalar import Scalar, Size, ceil_div, index, literal, minimum, select
from ...graph.nodes import Node
from ...llvm.statements import free_registers, transpose
from ...llvm.vector_math import softmax_weight
from ..nest import Vector, cover
from .task import NO_SCORE, ZERO, Task


class Tiles(Task):
    block_size = 96

    def _place(self, row: Scalar, column: Size, columns: int) -> Scalar:
        """In a buffer of [tiles, columns, rows of a tile]."""
        return (row // self.height * columns + column) * self.height + row % self.height

    def _by_columns(
        self, node: Any, first_row: Scalar, start: Size, columns: Vector, is_bias: bool = False
    ) -> Buffer:
        """A vector of rows for each column. Turning a square is quicker than gathering."""
        code, square = self.code, self.code.scratch([self.lanes**2], "float32")
        with code.loop(self.lanes) as n:
            batch, token, head = self._row(minimum(first_row + n, self.rows - 1))
            at = [batch, head, token] if is_bias else [batch, token, head]
            with columns.lanes() as lane:
                value = self._read(node, [*at, start + columns.start + lane])
                code.store(square, [n * self.lanes + lane], value)
        code.emit(transpose(square, self.lanes))
        return square

    def _load_queries(self) -> None:
        code, lanes = self.code, self.lanes
        with code.loop(ceil_div(self.rows, lanes)) as part:

            def copy(columns: Vector) -> None:
                square = self._by_columns(self.node.query, part * lanes, 0, columns)
                first = code.bind(self._place(part * lanes, columns.start, self.depth))
                with code.loop(columns.width) as n, Vector(code, lanes).lanes() as lane:
                    x = load(square, [n * lanes + lane])
                    code.store(self.queries, [first + n * self.height + lane], x)

            cover(code, self.depth, lanes, copy)

    def _store_results(self) -> None:
        code, lanes = self.code, self.lanes
        with code.loop(ceil_div(self.rows, lanes)) as part:

            def store(columns: Vector) -> None:
                square = code.scratch([lanes**2], "float32")
                first = code.bind(self._place(part * lanes, columns.start, self.width))
                with code.loop(columns.width) as n, Vector(code, lanes).lanes() as lane:
                    total = load(self.results, [first + n * self.height + lane])
                    code.store(
                        square, [n * lanes + lane], total / self._divisor(part * lanes + lane)
                    )
                code.emit(transpose(square, lanes))
                with code.loop(minimum(self.rows - part * lanes, lanes)) as n:
                    at = self._row(part * lanes + n)
                    with columns.lanes() as lane:
                        self._store(at, columns.start + lane, load(square, [n * lanes + lane]))

            cover(code, self.width, lanes, store)

    def _staged(self, node: Node, start: Scalar, count: Scalar) -> Buffer:
        code, columns = self.code, node.shape[3]
        storage = code.scratch([self.block_size * columns], "float32")
        with code.loop(count) as key:

            def copy(vector: Vector) -> None:
                with vector.lanes() as lane:
                    x = self._cached(node, start + key, vector.start + lane)
                    code.store(storage, [key * columns + vector.start + lane], x)

            cover(code, columns, self.lanes, copy, tirx.ForKind.UNROLLED)
        return storage

    def _product(
        self, count: int, steps: Size, factor: Callable[..., Scalar], tile: Buffer, start: Size
    ) -> Buffer:
        """`count` sums of `factor(sum, step)` times a line of a tile."""
        code = self.code
        code.emit(free_registers(self.kernel.machine))
        totals = code.scratch([count * self.height], "float32")
        for n in range(count):
            with self._rows_of_a_tile() as lane:
                code.store(totals, [n * self.height + lane], ZERO)
        with code.loop(steps) as step:
            for n in range(count):
                x = code.bind(factor(n, step))
                with self._rows_of_a_tile() as lane:
                    place = [n * self.height + lane]
                    line = load(tile, [index(start) + step * self.height + lane])
                    code.store(totals, place, load(totals, place) + x * line)
        return totals

    def _attend_block(self, start: Scalar, count: Scalar) -> None:
        code, node, height = self.code, self.node, self.height
        step = 8 if height // self.lanes * 9 < self.kernel.machine.vector_registers else 6
        keys, values = (self._staged(x, start, count) for x in (node.key, node.value))
        scores = code.scratch([self.block_size * height], "float32")
        with code.loop(self.used_tiles) as tile:
            with code.loop(ceil_div(count, step)) as turn:
                with code.when(tile.equal(0)), code.loop(step) as n:
                    for operand in (node.key, node.value):
                        self._fetch(operand, start + self.block_size + turn * step + n)
                totals = self._product(
                    step, self.depth, lambda n, d: load(keys, [(turn * step + n) * self.depth + d]),
                    self.queries, tile * self.depth * height,
                )  # fmt: skip
                for n in range(step):
                    with self._rows_of_a_tile() as lane:
                        total = load(totals, [n * height + lane]) * literal(node.scale, "float32")
                        code.store(scores, [(turn * step + n) * height + lane], total)
            self._mask(scores, tile, start, count)
            decay = self._weigh(scores, tile, count)

            def add_values(first: Size, columns: int) -> None:
                totals = self._product(
                    columns,
                    count,
                    lambda n, j: load(values, [j * self.width + first + n]),
                    scores,
                    0,
                )
                for n in range(columns):
                    with self._rows_of_a_tile() as lane:
                        place = [(tile * self.width + first + n) * height + lane]
                        kept = load(self.results, place) * load(decay, [lane])
                        code.store(self.results, place, load(totals, [n * height + lane]) + kept)

            with code.loop(self.width // step) as turn:
                add_values(turn * step, step)
            if rest := self.width % step:
                add_values(self.width - rest, rest)

    def _mask(self, scores: Buffer, tile: Scalar, start: Scalar, count: Scalar) -> None:
        code, node, first_row = self.code, self.node, tile * self.height

        def mask(key: Scalar, row: Scalar, bias: Scalar | None) -> None:
            place, token = [key * self.height + row], load(self.tokens, [first_row + row])
            score, is_seen = load(scores, place), (start + key).astype("int32") <= token
            score = select(is_seen, score, NO_SCORE) if node.is_causal else score
            code.store(scores, place, score if bias is None else self._biased(score, bias))

        def by_span(key: Scalar, row: Scalar) -> Scalar:
            first, end = (load(x, [first_row + row]) for x in (self.firsts, self.ends))
            j = (start + key).astype("int32")
            return select((first <= j) & (j < end), ZERO, NO_SCORE)

        def by_bias(keys: Vector) -> None:
            with code.loop(self.height // self.lanes) as part:
                square = self._by_columns(
                    node.bias, first_row + part * self.lanes, start, keys, True
                )
                with (
                    code.loop(keys.width if keys.count is None else keys.count) as n,
                    Vector(code, self.lanes).lanes() as lane,
                ):
                    bias = load(square, [n * self.lanes + lane])
                    mask(keys.start + n, part * self.lanes + lane, bias)

        if node.bias or node.is_causal:
            is_due = start + count - 1 > load(self.tokens, [first_row])
            with (
                code.when(self.reads_bias.value.equal(0) if node.bias else is_due),
                code.loop(count) as key,
                self._rows_of_a_tile() as lane,
            ):
                mask(key, lane, by_span(key, lane) if node.bias else None)
        if node.bias:
            with code.when(self.reads_bias.value > 0):
                cover(code, count, self.lanes, by_bias)

    def _weigh(self, scores: Buffer, tile: Scalar, count: Scalar) -> Buffer:
        """Turns scores into weights. Gives the factor for what was summed under an earlier top."""
        code, height = self.code, self.height
        top, total, decay = (code.scratch([height], "float32") for _ in range(3))
        with self._rows_of_a_tile() as lane:
            code.store(top, [lane], load(self.tops, [tile * height + lane]))
        with code.loop(count) as key, self._rows_of_a_tile() as lane:
            code.store(
                top, [lane], tirx.Max(load(scores, [key * height + lane]), load(top, [lane]))
            )
        with self._rows_of_a_tile() as lane:
            row, highest = [tile * height + lane], code.bind(load(top, [lane]))
            code.store(top, [lane], select(highest > NO_SCORE, highest, 0))
            code.store(decay, [lane], tirx.exp(load(self.tops, row) - load(top, [lane])))
            code.store(self.tops, row, highest)
            code.store(total, [lane], ZERO)
        with code.loop(count) as key, self._rows_of_a_tile() as lane:
            weight = code.bind(
                softmax_weight(load(scores, [key * height + lane]) - load(top, [lane]))
            )
            code.store(scores, [key * height + lane], weight)
            code.store(total, [lane], load(total, [lane]) + weight)
        with self._rows_of_a_tile() as lane:
            row = [tile * height + lane]
            code.store(
                self.sums, row, load(total, [lane]) + load(self.sums, row) * load(decay, [lane])
            )
        return decay
