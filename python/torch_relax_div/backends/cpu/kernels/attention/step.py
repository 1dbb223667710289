"""Attention for one token. Vectors run along a key, which is read once, straight from memory."""

from math import gcd

from tvm import tirx

from .....ir.code import Buffer, load
from .....ir.scalar import Scalar, ceil_div, literal, select
from ...llvm.vector_math import softmax_weight
from ..nest import Vector, across_lanes, cover
from .task import NO_SCORE, ZERO, Task

_AHEAD = 12  # Keys.


class Step(Task):
    block_size = 128

    def _load_queries(self) -> None:
        with self.code.loop(self.rows) as row:
            at = self._row(row)

            def copy(vector: Vector) -> None:
                with vector.lanes() as lane:
                    x = self._read(self.node.query, [*at, vector.start + lane])
                    self.code.store(self.queries, [row * self.depth + vector.start + lane], x)

            cover(self.code, self.depth, self.lanes, copy)

    def _store_results(self) -> None:
        with self.code.loop(self.rows) as row:
            at = self._row(row)

            def store(vector: Vector) -> None:
                with vector.lanes() as lane:
                    total = load(self.results, [row * self.width + vector.start + lane])
                    self._store(at, vector.start + lane, total / self._divisor(row))

            cover(self.code, self.width, self.lanes, store)

    def _attend_block(self, start: Scalar, count: Scalar) -> None:
        code, size = self.code, self.block_size
        scores, decays = (code.scratch([self.tiles * n], "float32") for n in (size, 1))
        vectors = code.bind(ceil_div(count, self.lanes))
        with code.loop(self.tiles) as row, Vector(code, self.lanes).lanes() as lane:
            code.store(scores, [row * size + (vectors - 1) * self.lanes + lane], NO_SCORE)
        self._score(scores, start, count)
        with code.loop(self.tiles) as row:
            self._mask(scores, row, start, count)
            code.store(decays, [row], self._weigh(scores, row, vectors))
        self._add_values(scores, decays, start, count)

    def _zeros(self, count: int, width: int) -> list[Buffer]:
        vectors = [self.code.scratch([width], "float32") for _ in range(count)]
        for vector in vectors:
            with Vector(self.code, width).lanes() as lane:
                self.code.store(vector, [lane], ZERO)
        return vectors

    def _score(self, scores: Buffer, start: Scalar, count: Scalar) -> None:
        code, node, width = self.code, self.node, gcd(self.depth, self.lanes)
        with code.loop(count) as key:
            self._fetch(node.key, start + key + _AHEAD)
            self._fetch(node.value, start + key)
            totals = self._zeros(self.tiles, width)
            with (
                code.loop(self.depth // width, tirx.ForKind.UNROLLED) as run,
                Vector(code, width).lanes() as lane,
            ):
                x = code.bind(self._cached(node.key, start + key, run * width + lane))
                for row, total in enumerate(totals):
                    query = load(self.queries, [row * self.depth + run * width + lane])
                    code.store(total, [lane], load(total, [lane]) + x * query)
            for row, total in enumerate(totals):
                score = across_lanes(code, total, tirx.Add) * literal(node.scale, "float32")
                code.store(scores, [row * self.block_size + key], score)

    def _mask(self, scores: Buffer, row: Scalar, start: Scalar, count: Scalar) -> None:
        code, node = self.code, self.node

        def mask(vector: Vector) -> None:
            with vector.lanes() as lane:
                key, place = (
                    start + vector.start + lane,
                    [row * self.block_size + vector.start + lane],
                )
                score = load(scores, place)
                score = select(key > 0, NO_SCORE, score) if node.is_causal else score
                if node.bias:
                    head = self.group * node.group + row
                    score = self._biased(score, self._read(node.bias, [self.batch, head, 0, key]))
                code.store(scores, place, score)

        if node.bias or node.is_causal:
            cover(code, count, self.lanes, mask)

    def _weigh(self, scores: Buffer, row: Scalar, vectors: Scalar) -> Scalar:
        """Turns scores into weights. Gives the factor for what was summed under an earlier top."""
        code, lanes, first = self.code, self.lanes, row * self.block_size
        earlier, (tops, totals) = code.bind(load(self.tops, [row])), self._zeros(2, lanes)
        with Vector(code, lanes).lanes() as lane:
            code.store(tops, [lane], earlier)
        with code.loop(vectors) as run, Vector(code, lanes).lanes() as lane:
            score = load(scores, [first + run * lanes + lane])
            code.store(tops, [lane], tirx.Max(score, load(tops, [lane])))
        code.store(self.tops, [row], highest := code.bind(across_lanes(code, tops, tirx.Max)))
        top = code.bind(select(highest > NO_SCORE, highest, 0))
        with code.loop(vectors) as run, Vector(code, lanes).lanes() as lane:
            weight = code.bind(softmax_weight(load(scores, [first + run * lanes + lane]) - top))
            code.store(scores, [first + run * lanes + lane], weight)
            code.store(totals, [lane], load(totals, [lane]) + weight)
        decay, total = code.bind(tirx.exp(earlier - top)), across_lanes(code, totals, tirx.Add)
        code.store(self.sums, [row], total + load(self.sums, [row]) * decay)
        return decay

    def _add_values(self, weights: Buffer, decays: Buffer, start: Scalar, count: Scalar) -> None:
        code, lanes = self.code, gcd(self.width, self.lanes)
        room = self.kernel.machine.vector_registers * 3 // 4 // self.tiles
        width = lanes * gcd(self.width // lanes, 1 << max(room, 1).bit_length() - 1)
        with code.loop(self.width // width) as run:
            totals = self._zeros(self.tiles, width)
            with code.loop(count) as key, Vector(code, width).lanes() as lane:
                x = code.bind(self._cached(self.node.value, start + key, run * width + lane))
                for row, total in enumerate(totals):
                    weight = load(weights, [row * self.block_size + key])
                    code.store(total, [lane], load(total, [lane]) + weight * x)
            for row, total in enumerate(totals):
                with Vector(code, width).lanes() as lane:
                    place = [row * self.width + run * width + lane]
                    kept = load(self.results, place) * load(decays, [row])
                    code.store(self.results, place, load(total, [lane]) + kept)
