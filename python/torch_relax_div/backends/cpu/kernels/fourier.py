"""Cooley and Tukey's transform, in place. Each lane has a row, so butterflies need no shuffle."""

import cmath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add

from ....ir.code import Buffer, Code, buffer, load
from ....ir.number import Number
from ....ir.scalar import Scalar, Size, ceil_div, index, literal, minimum, product, ravel, unravel
from ....primitives.fourier import factors
from ..graph.fourier import RADICES, Fourier
from ..llvm.statements import transpose
from .kernel import Kernel
from .nest import Vector, outer_loops


def _real(value: float) -> Number:
    return Number(literal(value, "float32"))


def _quarter_turn(z: Number, sign: int) -> Number:
    real, imag = z.parts
    return Number(-imag, real) if sign > 0 else Number(imag, -real)


def _butterfly(code: Code, x: list[Number], sign: int) -> list[Number]:
    """The transform of a few numbers, whose count is odd or a power of two."""
    count, half = len(x), len(x) // 2
    roots = [cmath.exp(sign * 2j * cmath.pi * k / count) for k in range(count)]
    if count % 2 == 0:
        even, odd = (_butterfly(code, x[n::2], sign) for n in (0, 1))
        for k in range(1, half):
            root = Number(literal(roots[k].real, "float32"), literal(roots[k].imag, "float32"))
            odd[k] = (_quarter_turn(odd[k], sign) if 2 * k == half else odd[k] * root).bound(code)
        return [z.bound(code) for z in (*map(add, even, odd), *map(Number.__sub__, even, odd))]
    steps = range(1, half + 1)
    sums = {j: (x[j] + x[-j]).bound(code) for j in steps}
    gaps = {j: (x[j] - x[-j]).bound(code) for j in steps}
    results = [reduce(add, sums.values(), x[0])] * count
    for k in steps:
        level = reduce(add, (sums[j] * _real(roots[j * k % count].real) for j in steps), x[0])
        slope = reduce(add, (gaps[j] * _real(roots[j * k % count].imag) for j in steps))
        level, slope = level.bound(code), _quarter_turn(slope.bound(code), 1)
        results[k], results[-k] = level + slope, level - slope
    return results


class _Rows:
    """As many as a vector has lanes. A real row of even length is a complex one of half that."""

    def __init__(self, kernel: Kernel, node: Fourier, first: Scalar):
        self._kernel, self._code, self._node = kernel, kernel.code, node
        self._lanes, self._length = kernel.machine.lanes(), node.parts[0].shape[-1]
        self._is_halved = len(node.parts) == 1 and self._length % 2 == 0
        self._count = self._length // 2 if self._is_halved else self._length
        self._radices = (factors(self._count, RADICES) or [])[::-1]
        self._work = buffer([(self._length + 1) * 2 * self._lanes], "float32", "spectrum")
        kernel.workspaces.append(self._work)
        batch, last = node.shape[1:-1], product(node.shape[1:-1]) - 1  # Rows past it repeat it.
        self._rows = [
            list(map(self._code.bind, unravel(minimum(first + n, last), batch)))
            for n in range(self._lanes)
        ]

    @contextmanager
    def _vector(self) -> Iterator[Scalar]:
        with Vector(self._code, self._lanes).lanes() as self._lane:
            yield self._lane

    def _place(self, k: Size, part: int) -> list[Scalar]:
        return [(index(k) * 2 + part) * self._lanes + self._lane]

    def __getitem__(self, k: Size) -> Number:
        return Number(*(load(self._work, self._place(k, n)) for n in (0, 1))).bound(self._code)

    def __setitem__(self, k: Size, z: Number) -> None:
        for n, part in enumerate(z.parts):
            self._code.store(self._work, self._place(k, n), part)

    def _root(self, k: Scalar) -> Number:
        return Number(*(load(self._kernel.memory(x), [k]) for x in self._node.roots))

    @contextmanager
    def _squares(self, extent: int) -> Iterator[tuple[Scalar, Buffer]]:
        """The last may overlap the one before."""
        with self._code.loop(ceil_div(extent, self._lanes)) as n:
            start = self._code.bind(index(minimum(n * self._lanes, extent - self._lanes)))
            yield start, self._code.scratch([self._lanes**2], "float32")

    def read(self) -> None:
        """Each number goes to the place that has its digits in reverse."""
        kernel, code, lanes = self._kernel, self._code, self._lanes
        for part, source in enumerate(self._node.parts):
            with self._squares(self._length) as (start, square):
                for n, row in enumerate(self._rows):
                    with self._vector() as lane:
                        value = kernel.value(lambda: kernel.read(source, [*row, start + lane]))
                        code.store(square, [n * lanes + lane], value)
                code.emit(transpose(square, lanes))
                for n in range(lanes):
                    k = start // 2 + n // 2 if self._is_halved else start + n
                    digits = unravel(k.astype("uint32"), self._radices)
                    k = ravel([x.astype("int64") for x in digits[::-1]], self._radices[::-1])
                    with self._vector() as lane:
                        value = load(square, [n * lanes + lane])
                        if self._is_halved or len(self._node.parts) == 2:
                            code.store(
                                self._work, self._place(k, part + n % 2 * self._is_halved), value
                            )
                        else:
                            self[k] = Number(value)

    def transform(self) -> None:
        done = 1
        for radix in self._radices:
            span = done * radix
            with self._code.grid([self._count // span, done]) as (block, k), self._vector():
                places = [block * span + n * done + k for n in range(radix)]
                x = [self[at] for at in places]
                for n in range(1, radix) if done > 1 else ():
                    x[n] = (x[n] * self._root(k * (n * self._length // span))).bound(self._code)
                for at, z in zip(places, _butterfly(self._code, x, self._node.sign)):
                    self[at] = z
            done = span
        if self._is_halved:
            self._untangle()

    def _untangle(self) -> None:
        """The transforms of the even and the odd samples are the two symmetries of the whole."""
        code, count, half = self._code, self._count, _real(0.5)
        with self._vector():
            self[count] = self[0]
        with code.loop(count // 2 + 1) as k, self._vector():
            low, high = ((z * half).bound(code) for z in (self[k], self[count - k].conjugate()))
            even = (low + high).bound(code)
            odd = (_quarter_turn((low - high).bound(code), -1) * self._root(k)).bound(code)
            self[count - k], self[k] = (even - odd).conjugate(), even + odd
        with code.loop(max(self._node.shape[-1] - count - 1, 0)) as k, self._vector():
            self[count + 1 + k] = self[count - 1 - k].conjugate()

    def write(self) -> None:
        code, node, lanes = self._code, self._node, self._lanes
        for part in (0, 1):
            with self._squares(node.shape[-1]) as (start, square):
                for n in range(lanes):
                    with self._vector() as lane:
                        value = load(self._work, self._place(start + n, part))
                        code.store(square, [n * lanes + lane], value)
                code.emit(transpose(square, lanes))
                for n, row in enumerate(self._rows):
                    with self._vector() as lane:
                        target, at = self._kernel.locate(node, [index(part), *row, start + lane])
                        code.store(target, [at], load(square, [n * lanes + lane]))


def write_fourier(kernel: Kernel, node: Fourier) -> None:
    lanes, is_shared = kernel.machine.lanes(), kernel.takes_threads(node.numel * 4)
    with outer_loops(kernel.code, [ceil_div(product(node.shape[1:-1]), lanes)], is_shared) as (n,):
        rows = _Rows(kernel, node, n * lanes)
        rows.read()
        rows.transform()
        rows.write()
