"""The arithmetic of Winograd's convolution, which is the same in every layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from ....ir.code import Buffer, Code, load
from ....ir.scalar import Scalar, Size, ceil_div, literal, minimum, ravel, unravel
from ....ir.windows import zero_outside
from ..graph.nodes import Tile
from .kernel import Writer
from .nest import Vector, across_lanes, summed_in_blocks
from .routine import routine
from .tile import Operands, copy_tile, fetch_next_panel, multiply_tile

POINTS = 16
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


@contextmanager
def _vectors(code: Code, channels: Size, lanes: int) -> Iterator[Scalar]:
    """There are enough channels to fill one, so the last may overlap the others."""
    with code.loop(ceil_div(channels, lanes)) as run, Vector(code, lanes).lanes() as lane:
        yield code.bind(minimum(run * lanes, channels - lanes) + lane)


def fill_patch(
    writer: Writer, patch: Buffer, start: Size, channels: Size, read: Callable[..., Scalar]
) -> None:
    """With `read(y, x, channel)` for 4x4 pixels."""
    code = writer.code
    with code.loop(POINTS) as n, _vectors(code, channels, writer.machine.lanes()) as channel:
        code.store(patch, [start + n * channels + channel], read(n // 4, n % 4, channel))


@routine
def pad(
    writer: Writer, pixels: Buffer, patch: Buffer, line: Size, pixel: Size, channels: Size,
    top: Size, left: Size, height: Size, width: Size,
) -> None:  # fmt: skip
    """The `pixels` start at `top` and `left` in their image, and have the next two strides."""

    def read(y: Scalar, x: Scalar, channel: Scalar) -> Scalar:
        value = load(pixels, [y * line + x * pixel + channel])
        return zero_outside(value, [top + y, left + x], [height, width])

    fill_patch(writer, patch, 0, channels, read)


@routine
def transform(
    writer: Writer, pixels: Buffer, points: Buffer, line: Size, pixel: Size, channels: Size,
    plane: int,
) -> None:  # fmt: skip
    code = writer.code
    with _vectors(code, channels, writer.machine.lanes()) as channel:
        square = [
            [code.bind(load(pixels, [y * line + x * pixel + channel])) for x in range(4)]
            for y in range(4)
        ]
        for point, value in enumerate(_along_both(_to_points, code.bind, square)):
            code.store(points, [point * plane + channel], value)


@routine
def multiply(
    writer: Writer, points: Buffer, weights: Buffer, sums: Buffer, panels: Size, turns: Size,
    depth: Size, width: Size, steps: Size, is_long: bool, tile: Tile,
) -> None:  # fmt: skip
    """For one point. Its rows are `depth` long, of which the first `steps` count."""
    code = writer.code
    with code.grid([panels, turns]) as (panel, turn):
        start, first = panel * depth * tile.columns, turn * tile.rows

        def operands(at: list[Scalar]) -> Operands:
            (step,) = at
            fetch_next_panel(code, weights, start, [depth, tile.columns], step, turn)
            rows = [load(points, [(first + row) * depth + step]) for row in range(tile.rows)]
            return rows, lambda column: load(weights, [start + step * tile.columns + column])

        totals = multiply_tile(writer, tile, "float32", [steps], operands, is_long=is_long)
        copy_tile(code, tile, totals, sums, first * width + panel * tile.columns, width)


@routine
def transform_back(writer: Writer, sums: Buffer, fault: Buffer, columns: Size, plane: int) -> None:
    """The pixels replace the first four points. The `fault` is 0 if they are finite, else NaN."""
    code, lanes = writer.code, writer.machine.lanes()
    faults = code.scratch([lanes], "float32")
    with Vector(code, lanes).lanes() as lane:
        code.store(faults, [lane], _ZERO)
    with code.loop(ceil_div(columns, lanes)) as run, Vector(code, lanes).lanes() as lane:
        column = run * lanes + lane
        square = [[load(sums, [(y * 4 + x) * plane + column]) for x in range(4)] for y in range(4)]
        values = list(map(code.bind, _along_both(_from_points, code.bind, square)))
        for n, value in enumerate(values):
            code.store(sums, [n * plane + column], value)
        total = code.bind(values[0] + values[1] + (values[2] + values[3]))
        code.store(faults, [lane], load(faults, [lane]) + tirx.Sub(total, total))
    code.store(fault, [0], across_lanes(code, faults, tirx.Add))


@routine
def add_directly(
    writer: Writer, patches: Buffer, window: Buffer, weights: Buffer, results: Buffer,
    channels: Size, columns: Size, taps: int,
) -> None:  # fmt: skip
    """One pixel's plain sum. Each of the `taps` along a volume's depth has a patch of 4x4.

    The `weights` lie as in torch. The `window` is room for the pixel's values in that order.
    """
    code, width, length = writer.code, 4 * writer.machine.lanes(), channels * taps * 9
    with code.grid([taps * 9, channels]) as (step, channel):
        place = ravel(unravel(step, [taps, 3, 3]), [taps, 4, 4])
        code.store(window, [channel * taps * 9 + step], load(patches, [place * channels + channel]))
    with code.loop(columns) as column:
        totals, runs = code.scratch([width], "float32"), length // width

        def add(vector: Vector) -> None:
            with vector.lanes() as lane:
                step = vector.start + lane
                term = load(window, [step]) * load(weights, [column * length + step])
                code.store(totals, [lane], load(totals, [lane]) + term)

        with summed_in_blocks(code, totals, width, [runs]) as (block, locate):
            with Vector(code, width).lanes() as lane:
                code.store(totals, [lane], _ZERO)
            with code.grid(block) as at:
                add(Vector(code, width, locate(at)[0] * width))
        add(Vector(code, width, runs * width, length % width))
        code.store(results, [column], across_lanes(code, totals, tirx.Add))
