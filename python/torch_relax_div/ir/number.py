"""A real or a complex number in a kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from .code import Code
from .scalar import Scalar, libm, like, select


@dataclass(frozen=True)
class Number:
    real: Scalar
    imag: Scalar | None = None

    @property
    def parts(self) -> list[Scalar]:
        return [self.real, like(self.real, 0) if self.imag is None else self.imag]

    def _with(self, other: "Number", combine: Callable[..., Scalar]) -> "Number":
        if self.imag is None and other.imag is None:
            return Number(combine(self.real, other.real))
        return Number(*map(combine, self.parts, other.parts))

    def __add__(self, other: "Number") -> "Number":
        return self._with(other, tirx.Add)

    def __sub__(self, other: "Number") -> "Number":
        return self._with(other, tirx.Sub)

    def __mul__(self, other: "Number") -> "Number":
        if self.imag is None and other.imag is not None:
            return other * self
        if other.imag is None:
            return Number(
                self.real * other.real, None if self.imag is None else self.imag * other.real
            )
        (a, b), (c, d) = self.parts, other.parts
        return Number(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: "Number") -> "Number":
        if other.imag is None:
            return Number(
                self.real / other.real, None if self.imag is None else self.imag / other.real
            )
        size = Number(abs(other))
        return self * (other.conjugate() / size) / size

    def __abs__(self) -> Scalar:
        return tirx.abs(self.real) if self.imag is None else libm("hypot", self.real, self.imag)

    def conjugate(self) -> "Number":
        return self if self.imag is None else Number(self.real, -self.imag)

    def where(self, condition: Scalar, otherwise: "Number") -> "Number":
        return self._with(otherwise, lambda a, b: select(condition, a, b))

    def bound(self, code: Code) -> "Number":
        return Number(*(code.bind(x) for x in (self.real, self.imag) if x is not None))
