"""Winograd's convolution for a block of 2x2 tiles at a time, whose transforms stay in cache."""

from functools import partial

from tvm import ir, tirx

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
from ..graph.nodes import Node, Reduce
from ..graph.sizes import typical
from ..graph.winograd import Magnitudes, Winograd, tiles_of
from .kernel import Kernel
from .nest import Vector, across_lanes, cover, is_short, outer_loops, stride, vector_width
from .winograd_routines import (
    POINTS,
    add_directly,
    fill_patch,
    multiply,
    pad,
    transform,
    transform_back,
)

_GAP = 16  # Elements between the points' planes, which would otherwise share a set of the cache.
_SMALLEST_PLANE = 9 << 10  # Planes come in few sizes, since each has its own routines.
_FEW_CHANNELS = 32  # With so few, a routine for any size would spend long on its addresses.
_ENOUGH_TASKS = 8
_FEWEST_COLUMNS = 64  # Of a task, each of which transforms the image for itself.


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
        needed = ceil_div(self.height * max(self.depth, self.width), _SMALLEST_PLANE)
        self.plane = (_SMALLEST_PLANE << (needed - 1).bit_length()) + _GAP
        self.points = buffer([POINTS * self.plane], "float32", "points")
        self.sums = buffer([POINTS * self.plane], "float32", "sums")
        self.patches = buffer([POINTS * self.depth], "float32", "patches")  # A padded tile.
        kernel.workspaces += self.points, self.sums, self.patches
        self.axes = [kernel.axis(size) for size in parts.image.shape]
        self.element = kernel.value(partial(kernel.read, parts.image, self.axes))
        self.strides = self._strides()

    def _tiles_in_a_block(self) -> int:
        cache, rows = self.kernel.machine.cache_bytes, self.tile.rows
        # Each block reads all the weights again.
        fewest = 12 if self.parts.packed.numel * 4 <= cache // 2 else 48
        fitting = cache // 2 // (POINTS * 4 * (self.depth + self.node.shape[1]))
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
            with code.loop(POINTS) as point:
                self._multiply(point, share, ceil_div(valid, self.tile.columns), turns, low, taps)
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

    def _passed(self, *sizes: Size) -> list[Size]:
        return list(sizes if self.depth <= _FEW_CHANNELS else map(index, sizes))

    def _pixel(self, corner: list[Scalar], *steps: Size) -> list[Scalar]:
        """So many steps along a volume's depth, down and across from the start of a tile."""
        before = self.parts.before
        return [i + k - n for i, k, n in zip(corner[1:], steps[-len(before) :], before)]

    def _read(self, corner: list[Scalar], channel: Size, pixel: list[Scalar]) -> Scalar:
        return substitute(self.element, dict(zip(self.axes, [corner[0], index(channel), *pixel])))

    def _fill_patch(self, corner: list[Scalar], tap: Scalar) -> None:
        sizes, start = self.parts.image.shape[2:], tap * POINTS * self.channels
        if self.strides:
            *level, top, left = first = self._pixel(corner, tap, 0, 0)
            height = select(is_inside(level, sizes), index(sizes[-2]), 0) if level else sizes[-2]
            pointers = self._read(corner, 0, first), load(self.patches, [start])
            rest = *self.strides, self.channels, top, left, height, sizes[-1]
            pad(self.kernel, *pointers, *map(index, rest))
            return

        def read(y: Scalar, x: Scalar, channel: Scalar) -> Scalar:
            pixel = self._pixel(corner, tap, y, x)
            return zero_outside(self._read(corner, channel, pixel), pixel, sizes)

        fill_patch(self.kernel, self.patches, start, self.channels, read)

    def _strides(self) -> list[Size] | None:
        """Of the image's lines and pixels, if they are even and each pixel is in one piece."""
        axes = [self.axes[n] for n in (1, -2, -1)]
        if not (isinstance(self.element, ir.TensorLoad) and all(map(ir.is_prim_var, axes))):
            return None
        step, *strides = (stride(self.element.indices[0], axis) for axis in axes)
        return strides if isinstance(step, int) and step == 1 and None not in strides else None

    def _transform(self, corner: list[Scalar], number: Scalar, tap: Scalar) -> None:
        code, channels = self.code, self.channels
        points = load(self.points, [number * self.depth + tap * channels])

        def transform_from(pixels: Scalar, line: Size, pixel: Size) -> None:
            sizes = self._passed(pixel, channels)
            transform(self.kernel, pixels, points, index(line), *sizes, self.plane)

        is_whole = literal(False, "bool")
        if self.strides:
            first, last = (self._pixel(corner, tap, n, n) for n in (0, 3))
            is_whole = code.bind(is_inside(first + last, self.parts.image.shape[2:] * 2))
            with code.when(is_whole):
                transform_from(self._read(corner, 0, first), *self.strides)
        with code.when(negate(is_whole)):
            self._fill_patch(corner, tap)
            transform_from(load(self.patches, [tap * POINTS * channels]), 4 * channels, channels)

    def _multiply(
        self, point: Scalar, share: Scalar, panels: Size, turns: Scalar, low: Size, taps: Size
    ) -> None:
        packed, first = self.parts.packed, low * self.channels
        row = (point * packed.shape[-3] + share * self.own_panels) * self.depth + first
        pointers = (
            load(self.points, [point * self.plane + first]),
            load(self.kernel.memory(packed), [row * self.tile.columns]),
            load(self.sums, [point * self.plane]),
        )
        sizes = index(panels), turns, *self._passed(self.depth, self.width, taps * self.channels)
        multiply(self.kernel, *pointers, *sizes, not is_short(self.depth), self.tile)

    def _add_directly(
        self, corner: list[Scalar], place: Scalar, start: Scalar, results: Scalar, valid: Size
    ) -> None:
        """For the pixel at that `place` in the patch. The points have been used by now."""
        with self.code.loop(taps := self.depth // self.channels) as tap:
            self._fill_patch(corner, tap)
        patches, window = load(self.patches, [place * self.channels]), load(self.points, [0])
        weights = load(self.kernel.memory(self.parts.plain), [start * self.depth * 9])
        sizes = map(index, (self.channels, valid))
        add_directly(self.kernel, patches, window, weights, results, *sizes, taps)

    def _finish(self, corner: list[Scalar], number: Scalar, start: Scalar, valid: Size) -> None:
        code, kernel, node, first = self.code, self.kernel, self.node, number * self.width
        fault = load(code.scratch([1], "float32"), [0])
        transform_back(kernel, load(self.sums, [first]), fault, index(valid), self.plane)

        axes, total = [kernel.axis(n) for n in node.shape], tirx.Var("total", "float32")
        storage, offset, result = kernel.result(self.root, node, axes, total)
        with code.loop(4) as n:
            y, x, line = n // 2, n % 2, n * self.plane + first
            pixel = [*corner[:-2], corner[-2] + y, corner[-1] + x]

            def store(vector: Vector) -> None:
                with vector.lanes() as lane:
                    column = vector.start + lane
                    values = dict(zip(axes, [pixel[0], start + column, *pixel[1:]]))
                    values[total] = load(self.sums, [line + column])
                    place, value = substitute([offset, result], values)
                    code.store(storage, [place], value)

            with code.when(is_inside(pixel[-2:], node.shape[-2:])):
                uneven = kernel.value(partial(kernel.read, self.parts.uneven, pixel))
                with code.when(is_nan(fault + uneven)):
                    self._add_directly(corner, y * 4 + x, start, load(self.sums, [line]), valid)
                cover(code, valid, self.tile.lanes, store)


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
                code.store(total, [lane], literal(0, "float32"))
        with code.when(is_inside(pixel, node.image.shape[2:])):
            with code.loop(channels // width) as run:
                add(Vector(code, width, run * width))
            if rest := channels % width:
                add(Vector(code, width, channels - rest, rest))
        for n, (combine, total) in enumerate(totals):
            storage, offset = kernel.locate(node, [index(n), *line, column])
            code.store(storage, [offset], across_lanes(code, total, combine))
