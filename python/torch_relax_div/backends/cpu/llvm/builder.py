"""The text of one LLVM function: its instructions, blocks and types."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from tvm import DataType

_FLOATS = {"bfloat16": "bfloat", "float16": "half", "float32": "float", "float64": "double"}


@cache
def bits(dtype: str) -> int:
    return 1 if dtype == "bool" else DataType(dtype).bits


def is_supported(dtype: str) -> bool:
    return (
        dtype in _FLOATS or dtype == "bool" or dtype.removeprefix("u").removeprefix("int").isdigit()
    )


@cache
def type_name(dtype: str, lanes: int = 1) -> str:
    element = dtype if dtype == "ptr" else _FLOATS.get(dtype) or f"i{bits(dtype)}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value(NamedTuple):
    name: str
    dtype: str
    lanes: int = 1
    step: int = 0  # If not 0, this scalar stands for the vector `name + step * lane`.

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def is_uniform(self) -> bool:
        return self.lanes == 1 and not self.step

    @property
    def first(self) -> "Value":
        """The first lane's, if it stands for a vector."""
        return Value(self.name, self.dtype, self.lanes) if self.step else self

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(number: float, dtype: str) -> Value:
    if dtype not in _FLOATS:
        return Value(str(int(number)), dtype)
    narrow = {"float16": "e", "float32": "f", "float64": "d"}[dtype]
    rounded = struct.unpack(narrow, struct.pack(narrow, number))[0]
    return Value("0x" + struct.pack(">d", rounded).hex(), dtype)


class Builder:
    def __init__(self) -> None:
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._count = 0
        self._block = "entry"

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def instruction(self, text: str, dtype: str, lanes: int = 1) -> Value:
        result = Value(self.fresh(), dtype, lanes)
        self.lines.append(f"{result.name} = {text}")
        return result

    def call(self, name: str, arguments: list[Value], dtype: str | None, lanes: int = 1) -> Value:
        """`dtype` is that of the result, if there is one."""
        result = "void" if dtype is None else type_name(dtype, lanes)
        self.declarations[f"declare {result} @{name}({', '.join(x.type for x in arguments)})"] = (
            None
        )
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if dtype is not None:
            return self.instruction(text, dtype, lanes)
        self.lines.append(text)
        return Value("", "void")

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """An intrinsic whose result has its first argument's type."""
        first = arguments[0]
        return self.call(f"llvm.{name}.{mangled(first)}", list(arguments), first.dtype, first.lanes)

    def _enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def branch(
        self,
        condition: Value,
        chosen: Callable[[], Value | None],
        otherwise: Callable[[], Value | None],
    ) -> Value | None:
        """Runs one of two pieces of code, and returns its value."""
        yes, no, end = (self.fresh("block") for _ in range(3))
        self.lines.append(f"br {condition}, label %{yes}, label %{no}")
        incoming = []
        for label, write in ((yes, chosen), (no, otherwise)):
            self._enter(label)
            value = write()
            incoming.append(f"[{value and value.name}, %{self._block}]")
            self.lines.append(f"br label %{end}")
        self._enter(end)
        return value and self.instruction(
            f"phi {value.type} {', '.join(incoming)}", value.dtype, value.lanes
        )

    @contextmanager
    def loop(self, extent: Value, is_unrolled: bool = False) -> Iterator[Value]:
        head, body, latch, end = (self.fresh("block") for _ in range(4))
        counter, following, before = Value(self.fresh(), "int64"), self.fresh(), self._block
        self.lines.append(f"br label %{head}")
        self._enter(head)
        self.lines.append(f"{counter.name} = phi i64 [0, %{before}], [{following}, %{latch}]")
        goes_on = self.instruction(f"icmp slt {counter}, {extent.name}", "bool")
        self.lines.append(f"br {goes_on}, label %{body}, label %{end}")
        self._enter(body)
        yield counter
        self.lines.append(f"br label %{latch}")
        self._enter(latch)
        self.lines += [
            f"{following} = add nuw nsw {counter}, 1",
            f"br label %{head}, !llvm.loop !{3 if is_unrolled else 0}",
        ]
        self._enter(end)

    def module(self, name: str, parameters: list[str]) -> str:
        # The loops are vector loops already, so LLVM need not spend time on them.
        hints = [
            "!0 = distinct !{!0, !1, !2}",
            '!1 = !{!"llvm.loop.isvectorized", i32 1}',
            '!2 = !{!"llvm.loop.unroll.disable"}',
            "!3 = distinct !{!3, !1, !4}",
            '!4 = !{!"llvm.loop.unroll.full"}',
        ]
        head = f"define void @{name}({', '.join(parameters)}) {{\nentry:"
        return "\n".join(
            [head, *self.allocations, *self.lines, "ret void\n}", *self.declarations, *hints]
        )


def mangled(value: Value) -> str:
    """A type as it appears in the name of an intrinsic."""
    element = (
        "p0"
        if value.dtype == "ptr"
        else f"{'f' if value.dtype in _FLOATS else 'i'}{bits(value.dtype)}"
    )
    return element if value.lanes == 1 else f"v{value.lanes}{element}"
