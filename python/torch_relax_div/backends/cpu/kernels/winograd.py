"""Winograd's convolution for a block of 2x2 tiles at a time, whose transforms stay in cache."""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from ....ir.code import buffer, load
from ....ir.function import substitute
from ....ir.scalar import (
    Scalar,
    Size,
    ceil_div,
    clamp,
    index,
    is_nan,
    literal,
    maximum,
    minimum,
    negate,
    product,
    select,
    static,
    unravel,
)
from ....ir.windows import is_inside, zero_outside
from ..graph.nodes import Node, Reduce, typical
from ..graph.winograd import Magnitudes, Winograd, tiles_of
from .kernel import Kernel
from .nest import Vector, across_lanes, cover, outer_loops, summed_in_blocks, vector_width
from .tile import Operands, copy_tile, fetch_next_panel, multiply_tile

_POINTS = 16
_GAP = 16  # Elements between the points' planes, which would otherwise share a set of the cache.
_ENOUGH_TASKS = 8
_FEWEST_COLUMNS = 64  # Of a task, each of which transforms the image for itself.
_ZERO = literal(0, "float32")


def _along_both(
    transform: Callable[..., list[Scalar]], bind: Callable[..., Scalar], square: list[list[Scalar]]
) -> list[Scalar]:
    columns = [list(map(bind, transform(*column))) for column in zip(*square)]
    return [x for row in zip(*columns) for x in transform(*row)]


def _to_points(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> list[Scalar]:
    return [a - c, b + c, c - b, b - d]


def _from_points(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> list[Scalar]:
    return [a + b + c, b - c - d]


class _Convolution:
    def __init__(self, kernel: Kernel, root: Node, node: Reduce, parts: Winograd):
        self.kernel, self.code, self.root, self.node, self.parts = (
            kernel,
            kernel.code,
            root,
            node,
            parts,
        )
        self.tile, self.grid = parts.tile, tiles_of(node.shape)
        self.count, self.channels = product(self.grid), parts.image.shape[1]
        panels, self.depth, _ = parts.packed.shape[-3:]
        self.height = self._tiles_in_a_block()
        wanted = ceil_div(_ENOUGH_TASKS, ceil_div(typical(self.count, 1), self.height))
        most = max(min(wanted, node.shape[1] // _FEWEST_COLUMNS), 1)
        self.own_panels = ceil_div(panels, most - most % 2 or 1)
        self.width = self.own_panels * self.tile.columns
        self.planes = [self.height * size + _GAP for size in (self.depth, self.width)]
        self.points, self.sums = (buffer([_POINTS * n], "float32", "points") for n in self.planes)
        self.patch = buffer([_POINTS * self.channels], "float32", "patch")  # A padded tile.
        kernel.workspaces += self.points, self.sums, self.patch

    def _tiles_in_a_block(self) -> int:
        cache, rows = self.kernel.machine.cache_bytes, self.tile.rows
        # Each block reads all the weights again.
        fewest = 12 if self.parts.packed.numel * 4 <= cache // 2 else 48
        fitting = cache // 2 // (_POINTS * 4 * (self.depth + self.node.shape[1]))
        most, needed = ceil_div(clamp(fitting, fewest, 60), rows), ceil_div(self.count, rows)
        if not isinstance(needed, int):
            return most * rows
        blocks = max(round(needed / most), 1)
        return ceil_div(needed, blocks + (blocks > 1 and blocks % 2)) * rows

    def write(self) -> None:
        code, columns = self.code, self.node.shape[1]
        extents = [ceil_div(columns, self.width), ceil_div(self.count, self.height)]
        with outer_loops(code, extents, True) as (share, block):
            first = code.bind(block * self.height)
            used = code.bind(index(minimum(self.height, self.count - first)))
            turns, (low, taps) = ceil_div(used, self.tile.rows), self._taps(first, used)
            # Tiles past the end repeat the last one.
            with code.grid([turns * self.tile.rows, taps]) as (number, tap):
                self._transform(self._corner(first + minimum(number, used - 1)), number, low + tap)
            start = share * self.width
            valid = (
                self.width
                if columns % self.width == 0
                else static(minimum(self.width, columns - start))
            )
            with code.grid([_POINTS, ceil_div(valid, self.tile.columns), turns]) as (
                point,
                panel,
                turn,
            ):
                self._multiply(point, share, panel, turn, low, taps)
            with code.loop(used) as number:
                self._finish(self._corner(first + number), number, start, valid)

    def _corner(self, number: Scalar) -> list[Scalar]:
        """The first pixel of a tile, after its image's number."""
        *outer, row, column = unravel(number, self.grid)
        return [self.code.bind(i) for i in (*outer, row * 2, column * 2)]

    def _taps(self, first: Scalar, used: Scalar) -> tuple[Size, Size]:
        """The first tap along a volume's depth that meets more than padding, and how many do."""
        if len(self.grid) == 3:
            return 0, 1
        (a, near, *_), (b, far, *_) = self._corner(first), self._corner(first + used - 1)
        near, far = select(a.equal(b), near, 0), select(a.equal(b), far, self.grid[1] - 1)
        before, taps = self.parts.before[0], self.depth // self.channels
        low = self.code.bind(clamp(before - far, 0, taps))
        return low, self.code.bind(
            maximum(minimum(self.parts.image.shape[2] + before - near, taps) - low, 0)
        )

    def _transform(self, corner: list[Scalar], number: Scalar, tap: Scalar) -> None:
        code, image, channels = self.code, self.parts.image, self.channels
        axes = [self.kernel.axis(size) for size in image.shape]
        element = self.kernel.value(lambda: self.kernel.read(image, axes))

        def pixel(y: Size, x: Size) -> list[Scalar]:
            steps = [tap, y, x][-len(self.parts.before) :]
            return [i + k - width for i, k, width in zip(corner[1:], steps, self.parts.before)]

        def from_image(y: Size, x: Size, channel: Scalar) -> Scalar:
            return substitute(element, dict(zip(axes, [corner[0], channel, *pixel(y, x)])))

        def transform(read: Callable[..., Scalar], vector: Vector) -> None:
            with vector.lanes() as lane:
                channel = code.bind(vector.start + lane)
                square = [[code.bind(read(y, x, channel)) for x in range(4)] for y in range(4)]
                place = code.bind(number * self.depth + tap * channels + channel)
                for point, value in enumerate(_along_both(_to_points, code.bind, square)):
                    code.store(self.points, [place + point * self.planes[0]], value)

        is_whole = code.bind(is_inside(pixel(0, 0) + pixel(3, 3), image.shape[2:] * 2))
        with code.when(is_whole):
            cover(code, channels, self.tile.lanes, partial(transform, from_image))
        with code.when(negate(is_whole)):
            with code.grid([4, 4]) as (y, x):

                def copy(vector: Vector) -> None:
                    with vector.lanes() as lane:
                        channel = vector.start + lane
                        value = zero_outside(
                            from_image(y, x, channel), pixel(y, x), image.shape[2:]
                        )
                        code.store(self.patch, [(y * 4 + x) * channels + channel], value)

                cover(code, channels, self.tile.lanes, copy)

            def from_patch(y: int, x: int, channel: Scalar) -> Scalar:
                return load(self.patch, [(y * 4 + x) * channels + channel])

            cover(code, channels, self.tile.lanes, partial(transform, from_patch))

    def _multiply(
        self, point: Scalar, share: Scalar, panel: Scalar, turn: Scalar, low: Size, taps: Size
    ) -> None:
        tile, packed = self.tile, self.parts.packed
        weights = self.kernel.memory(packed)
        start = (
            (point * packed.shape[-3] + share * self.own_panels + panel) * self.depth * tile.columns
        )

        def operands(steps: list[Scalar]) -> Operands:
            step = (low + steps[0]) * self.channels + steps[1]
            fetch_next_panel(self.code, weights, start, packed.shape[-2:], step, turn)
            first = point * self.planes[0] + turn * tile.rows * self.depth + step
            rows = [load(self.points, [first + row * self.depth]) for row in range(tile.rows)]
            return rows, lambda column: load(weights, [start + step * tile.columns + column])

        totals = multiply_tile(self.kernel, tile, "float32", [taps, self.channels], operands)
        place = point * self.planes[1] + turn * tile.rows * self.width + panel * tile.columns
        copy_tile(self.code, tile, totals, self.sums, place, self.width)

    def _finish(self, corner: list[Scalar], number: Scalar, start: Scalar, valid: Size) -> None:
        code, kernel, node, lanes = self.code, self.kernel, self.node, self.tile.lanes
        results, faults = (
            code.scratch([4 * self.width], "float32"),
            code.scratch([lanes], "float32"),
        )
        with Vector(code, lanes).lanes() as lane:
            code.store(faults, [lane], _ZERO)
        with code.loop(ceil_div(valid, lanes)) as run, Vector(code, lanes).lanes() as lane:
            column = run * lanes + lane
            sums = [
                load(self.sums, [n * self.planes[1] + number * self.width + column])
                for n in range(_POINTS)
            ]
            square = [sums[n : n + 4] for n in range(0, _POINTS, 4)]
            values = list(map(code.bind, _along_both(_from_points, code.bind, square)))
            for n, value in enumerate(values):
                code.store(results, [n * self.width + column], value)
            total = code.bind(values[0] + values[1] + (values[2] + values[3]))
            code.store(
                faults, [lane], load(faults, [lane]) + tirx.Sub(total, total)
            )  # NaN, unless finite.
        fault = code.bind(across_lanes(code, faults, tirx.Add))

        axes, steps = ([kernel.axis(n) for n in x] for x in (node.shape, node.extents))
        total = tirx.Var("total", "float32")
        term = kernel.value(lambda: total + node.element(kernel, [*axes, *steps]))
        storage, offset, result = kernel.result(self.root, node, axes, total)
        with code.grid([2, 2]) as (y, x):
            pixel, line = [*corner[:-2], corner[-2] + y, corner[-1] + x], (y * 2 + x) * self.width

            def known(vector: Vector, lane: Scalar) -> dict[Scalar, Scalar]:
                return dict(zip(axes, [pixel[0], start + vector.start + lane, *pixel[1:]]))

            def add_directly(vector: Vector) -> None:
                totals = code.scratch([vector.width], "float32")
                with summed_in_blocks(code, totals, vector.width, node.extents) as (block, locate):
                    with vector.lanes() as lane:
                        code.store(totals, [lane], _ZERO)
                    with code.grid(block) as at, vector.lanes() as lane:
                        values = known(vector, lane) | dict(zip(steps, locate(at)))
                        code.store(
                            totals, [lane], substitute(term, values | {total: load(totals, [lane])})
                        )
                with vector.lanes() as lane:
                    code.store(results, [line + vector.start + lane], load(totals, [lane]))

            def store(vector: Vector) -> None:
                with vector.lanes() as lane:
                    values = known(vector, lane) | {
                        total: load(results, [line + vector.start + lane])
                    }
                    place, value = substitute([offset, result], values)
                    code.store(storage, [place], value)

            with code.when(is_inside(pixel[-2:], node.shape[-2:])):
                uneven = kernel.value(partial(kernel.read, self.parts.uneven, pixel))
                with code.when(is_nan(fault + uneven)):
                    cover(code, valid, 2 * lanes, add_directly)
                cover(code, valid, lanes, store)


def write_winograd(kernel: Kernel, root: Node, node: Reduce) -> None:
    """`root` is `node`, or an epilogue of it."""
    _Convolution(kernel, root, node, node.algorithm).write()


def write_magnitudes(kernel: Kernel, node: Magnitudes) -> None:
    code, (channels,), (*lines, length) = kernel.code, node.scales.shape, node.shape[1:]
    width = vector_width(channels, kernel.machine.lanes())
    is_shared = kernel.takes_threads(node.image.numel)
    with outer_loops(code, lines, is_shared) as line, code.loop(length) as column:
        pixel = [i - n for i, n in zip([*line[1:], column], node.before)]
        totals = [(combine, code.scratch([width], "float32")) for combine in (tirx.Add, tirx.Max)]

        def add(vector: Vector) -> None:
            with vector.lanes() as lane:
                at = [line[0], vector.start + lane, *pixel]
                x, scale = kernel.read(node.image, at), kernel.read(node.scales, at[1:2])
                magnitude = code.bind(tirx.abs(x) * scale)
                for combine, total in totals:
                    code.store(total, [lane], combine(load(total, [lane]), magnitude))

        with Vector(code, width).lanes() as lane:
            for _, total in totals:
                code.store(total, [lane], _ZERO)
        with code.when(is_inside(pixel, node.image.shape[2:])):
            with code.loop(channels // width) as run:
                add(Vector(code, width, run * width))
            if rest := channels % width:
                add(Vector(code, width, channels - rest, rest))
        for n, (combine, total) in enumerate(totals):
            storage, offset = kernel.locate(node, [index(n), *line, column])
            code.store(storage, [offset], across_lanes(code, total, combine))
