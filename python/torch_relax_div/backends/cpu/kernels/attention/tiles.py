"""Attention for many rows. Vectors run along the rows, so no sum crosses lanes."""

from collections.abc import Callable

from tvm import tirx

from .....ir.code import Buffer, load
from .....ir.scalar import Scalar, Size, ceil_div, index, literal, select
from ...graph.nodes import Node
from ...llvm.statements import free_registers
from ...llvm.vector_math import softmax_weight
from ..nest import Vector, cover
from .task import NO_SCORE, ZERO, Task


class Tiles(Task):
    block_size = 96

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
        code, node = self.code, self.node
        is_due = True if node.bias else start + count - 1 > load(self.tokens, [tile * self.height])
        for reads_bias in range(2 if node.bias else node.is_causal):
            with (
                code.when(self.reads_bias.value.equal(reads_bias) & is_due),
                code.loop(count) as key,
                self._rows_of_a_tile() as lane,
            ):
                token, head, first, end = (
                    load(x, [tile * self.height + lane])
                    for x in (self.tokens, self.heads, self.firsts, self.ends)
                )
                place, j = [key * self.height + lane], (start + key).astype("int32")
                score = load(scores, place)
                score = select(j <= token, score, NO_SCORE) if node.is_causal else score
                if node.bias and reads_bias:
                    at = [self.batch, *(code.bind(x.astype("int64")) for x in (head, token))]
                    score = self._biased(score, self._read(node.bias, [*at, start + key]))
                elif node.bias:
                    score = self._biased(score, select((first <= j) & (j < end), ZERO, NO_SCORE))
                code.store(scores, place, score)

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
