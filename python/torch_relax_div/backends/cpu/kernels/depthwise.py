"""Depthwise convolutions, by runs of pixels, so that one load serves all taps that read it."""

from collections import defaultdict

from tvm import tirx

from ....ir.code import Buffer, load
from ....ir.function import substitute
from ....ir.scalar import Scalar, ceil_div, index, literal, maximum, minimum, product
from ....ir.windows import is_inside, tap
from ..graph.convolutions import Depthwise
from ..graph.nodes import Node, Reduce
from ..graph.sizes import is_unit
from .kernel import Kernel
from .nest import Vector, cover, outer_loops

_LONGEST_RUN = 8  # Each pixel has a register, and so many hide the latency of a multiply-add.


class _Convolution:
    def __init__(self, kernel: Kernel, root: Node, node: Reduce, plan: Depthwise):
        self.kernel, self.code, self.root, self.node = kernel, kernel.code, root, node
        self.plan, self.zero = plan, literal(0, node.dtype)
        width = node.shape[-1]
        self.run = (
            ceil_div(width, ceil_div(width, _LONGEST_RUN))
            if isinstance(width, int)
            else _LONGEST_RUN
        )
        # The last run ends with the row. With that range, inner columns need no test of bounds.
        self.last = maximum(width - self.run, 0)
        self.first = kernel.axis(self.last + 1)

    def _add_line(
        self, vector: Vector, totals: Buffer, at: list[Scalar], steps: list[Scalar]
    ) -> None:
        """Adds one line of the window. `at` is the run's sample and its outer coordinates."""
        kernel, code, plan = self.kernel, self.code, self.plan
        line = list(map(tap, at[1:], steps, plan.strides, plan.dilation, plan.before))
        readers = defaultdict(list)
        for pixel in range(self.run):
            for step in range(self.node.extents[-1]):
                readers[pixel * plan.strides[-1] + step * plan.dilation[-1]].append((pixel, step))

        def add(channel: Scalar, lane: Scalar, x: Scalar, pairs: list[tuple[int, int]]) -> None:
            for pixel, step in pairs:
                weight = kernel.read(plan.taps, [channel, index(0), *steps, index(step)])
                term = tirx.Mul(x, weight.astype(self.node.dtype))  # `*` folds a 0.
                code.store(totals, at := [pixel * vector.width + lane], load(totals, at) + term)

        is_in_image = is_inside(line, plan.image.shape[2:-1])
        with code.when(is_in_image), vector.lanes() as lane:
            channel = code.bind(vector.start + lane)
            for offset, pairs in sorted(readers.items()):
                column = self.first * plan.strides[-1] + (offset - plan.before[-1])
                inside = kernel.simplify(is_inside([column], plan.image.shape[-1:]))
                x = kernel.read(plan.image, [at[0], channel, *line, column]).astype(self.node.dtype)
                add(channel, lane, code.bind(tirx.if_then_else(inside, x, self.zero)), pairs)
        with code.when(tirx.Not(is_in_image)), vector.lanes() as lane:  # For weights of inf or NaN.
            for pairs in readers.values():
                add(vector.start + lane, lane, self.zero, pairs)

    def _write_run(self, vector: Vector, at: list[Scalar]) -> None:
        kernel, code, node = self.kernel, self.code, self.node
        totals, spilled = (code.scratch([self.run * vector.width], node.dtype) for _ in range(2))
        slots = range(0, self.run * vector.width, vector.width)
        for slot in slots:
            with vector.lanes() as lane:
                code.store(totals, [slot + lane], self.zero)
        with code.grid(node.extents[1:-1]) as steps:
            self._add_line(vector, totals, at, steps)
        for slot in slots:
            with vector.lanes() as lane:
                code.store(spilled, [slot + lane], load(totals, [slot + lane]))
        *axes, total = *map(kernel.axis, node.shape), tirx.Var("total", node.dtype)
        storage, *terms = kernel.result(self.root, node, axes, total)
        with code.loop(minimum(self.run, node.shape[-1])) as pixel, vector.lanes() as lane:
            position = [at[0], vector.start + lane, *at[1:], self.first + pixel]
            values = {x: i for x, i, n in zip(axes, position, node.shape) if not is_unit(n)}
            values[total] = load(spilled, [pixel * vector.width + lane])
            offset, result = substitute(terms, values)
            code.store(storage, [offset], result)

    def write(self) -> None:
        kernel, node = self.kernel, self.node
        batch, channels, *lines, width = node.shape
        is_shared = kernel.takes_threads(product([*node.shape, *node.extents]))
        extents = [batch, *lines, ceil_div(width, self.run)]
        with outer_loops(self.code, extents, is_shared) as (*at, run):
            if not is_unit(self.last + 1):
                self.code.emit(tirx.Bind(self.first, index(minimum(run * self.run, self.last))))
            lanes = kernel.machine.lanes(node.dtype)
            cover(self.code, channels, lanes, lambda vector: self._write_run(vector, at))


def write_depthwise(kernel: Kernel, root: Node, node: Reduce) -> None:
    """`root` is `node`, or an epilogue of it."""
    _Convolution(kernel, root, node, node.algorithm).write()
