"""Hands the body of a kernel to LLVM directly.

TVM's own lowering does not suit a fused kernel: its simplifier takes exponential time on shared
subexpressions, and assumes that there is no NaN and no overflow. So the PrimFunc keeps only the
signature and the parallel loop, and imports the rest as an LLVM function.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ....ir.code import Buffer, Code, Statement, load
from ....ir.function import SCHEDULED, free_scalars
from ....ir.scalar import Scalar, kind, static
from ..machine import Machine
from .builder import Value, constant, type_name
from .expressions import Expressions

_PREFETCH, _TRANSPOSE, _INTERLEAVE = "prefetch", "transpose", "interleave"
_PACKED = ir.CallingConv.C_PACKED_FUNC.value


def prefetch(source: Buffer, offset: Scalar, level: int = 2) -> Statement:
    """Fetches a line to that level of the cache. The offset may lie outside the buffer."""
    return tirx.AttrStmt(0, _PREFETCH, level, tirx.Evaluate(load(source, [offset])))


def transpose(square: Buffer, side: int) -> Statement:
    """In place, by shuffles of whole vectors."""
    return tirx.AttrStmt(0, _TRANSPOSE, side, tirx.Evaluate(load(square, [0])))


def interleave(rows: Buffer, count: int) -> Statement:
    """In place: the first element of each of that many rows, then the second, and so on."""
    return tirx.AttrStmt(0, _INTERLEAVE, count, tirx.Evaluate(load(rows, [0])))


def call(name: str, *arguments: Scalar) -> Statement:
    """Of a `standalone` function. An element stands for its address."""
    return tirx.Evaluate(tirx.call_extern("int32", name, *arguments))


def _shuffles(side: int) -> Iterator[tuple[int, list[list[int]]]]:
    """Rounds that pair the rows so far apart. Within 128 bits, they are x86's own unpackings."""

    def masks(block: int, element: int) -> list[list[int]]:
        """Interleaves the low halves of two vectors' blocks, and then the high ones."""
        return [
            [
                start + half + piece + source + lane
                for start in range(0, side, block)
                for piece in range(0, block // 2, element)
                for source in (0, side)
                for lane in range(element)
            ]
            for half in (0, block // 2)
        ]

    yield from ((distance, masks(4, 1)) for distance in (2, 1))
    yield from ((n, masks(2 * n, n)) for n in (4, 8) if n < side)


def free_registers(machine: Machine) -> Statement:
    """Keeps LLVM from holding anything in a vector register across this point."""
    names = [f"{machine.register_prefix}{n}" for n in range(machine.vector_registers)]
    return tirx.Evaluate(
        ir.StringImm(",".join(f"~{{{name}}}" for name in names if machine.register_prefix))
    )


class _Statements(Expressions):
    def write(self, node: Statement) -> None:
        if isinstance(node, tirx.SeqStmt):
            for statement in node.seq:
                self.write(statement)
        elif isinstance(node, tirx.BufferStore):
            self.store(node.buffer, self.offset(node.indices[0]), self.evaluate(node.value))
        elif isinstance(node, tirx.Bind):
            self.values[node.var] = self.evaluate(node.value)
        elif isinstance(node, tirx.AllocBuffer):
            self.values[node.buffer] = address = Value(self.fresh(), "ptr")
            dtype = str(node.buffer.ty.dtype).replace("bool", "uint8")
            size = static(node.buffer.ty.shape[0])
            self.allocations.append(
                f"{address.name} = alloca [{size} x {type_name(dtype)}], align 64"
            )
        elif isinstance(node, tirx.IfThenElse):
            self._condition(node)
        elif isinstance(node, tirx.For):
            self._loop(node)
        elif isinstance(node, tirx.AttrStmt) and node.attr_key == _PREFETCH:
            address, options = self._argument(node.body.value), (0, 4 - static(node.value), 1)
            self.call("llvm.prefetch.p0", [address, *(constant(n, "int32") for n in options)], None)
        elif isinstance(node, tirx.AttrStmt) and node.attr_key == _TRANSPOSE:
            self._transpose(node.body.value.source, static(node.value))
        elif isinstance(node, tirx.AttrStmt) and node.attr_key == _INTERLEAVE:
            self._interleave(node.body.value.source, static(node.value))
        elif not isinstance(node, tirx.Evaluate):
            raise NotImplementedError(f"no rule prints the statement {type(node).__name__}")
        elif isinstance(node.value, ir.Call):
            name, *arguments = node.value.args
            self.call(name.value, list(map(self._argument, arguments)), "int32")
        elif isinstance(node.value, ir.StringImm):
            self.lines.append(f'call void asm sideeffect "", "{node.value.value}"()')
        elif not isinstance(node.value, tirx.IntImm):  # That is an empty body.
            raise NotImplementedError(f"no rule prints the statement {node}")

    def _argument(self, node: Scalar) -> Value:
        if isinstance(node, ir.TensorLoad):
            return self.address(node.source, self.offset(node.indices[0]))
        return self.offset(node)

    def _transpose(self, square: Buffer, side: int) -> None:
        self.lanes, starts = side, [Value(str(row * side), "int64", step=1) for row in range(side)]
        rows = [self.load(square, start) for start in starts]
        for distance, masks in _shuffles(side):
            for row in (n for n in range(side) if not n & distance):
                a, b = rows[row], rows[row + distance]
                for place, mask in zip((row, row + distance), masks):
                    rows[place] = self.shuffle(a, b, mask)
        for start, value in zip(starts, rows):
            self.store(square, start, value)
        self.lanes = 1

    def _interleave(self, rows: Buffer, count: int) -> None:
        self.lanes, start = static(rows.ty.shape[0]), Value("0", "int64", step=1)
        order = [n % count * (self.lanes // count) + n // count for n in range(self.lanes)]
        whole = self.load(rows, start)
        self.store(rows, start, self.shuffle(whole, whole, order))
        self.lanes = 1

    def _condition(self, node: Any) -> None:
        condition = self.evaluate(node.condition)
        if node.else_case is not None:
            raise NotImplementedError("no rule prints an else branch")
        if condition.is_uniform:
            self.branch(condition, lambda: self.write(node.then_case), lambda: None)
        else:
            self.masked(condition, lambda: self.write(node.then_case))

    def _loop(self, node: Any) -> None:
        if node.kind == tirx.ForKind.VECTORIZED:
            self.lanes, self.values[node.loop_var] = (
                static(node.extent),
                Value("0", "int64", step=1),
            )
            self.write(node.body)
            self.lanes = 1
        else:
            is_unrolled = node.kind == tirx.ForKind.UNROLLED
            with self.loop(self.evaluate(node.extent), is_unrolled) as self.values[node.loop_var]:
                self.write(node.body)


@dataclass(frozen=True)
class _Function:
    """Those that differ only in the names of variables are equal."""

    body: Statement
    buffers: list[Buffer]
    scalars: list[Scalar]
    task: Scalar | None  # The scalar that counts a parallel loop.

    def __hash__(self) -> int:
        return tvm_ffi.structural_hash(list(vars(self).values()), map_free_vars=True)

    def __eq__(self, other: object) -> bool:
        both = (list(vars(x).values()) for x in (self, other))
        return tvm_ffi.structural_equal(*both, map_free_vars=True)


@lru_cache(maxsize=256)  # A model repeats its layers.
def _printed(function: _Function, machine: Machine) -> tuple[str, str]:
    """Its name and its text."""
    printer = _Statements(machine)
    printer.values.update({x: Value(printer.fresh(), "ptr") for x in function.buffers})
    printer.values.update({x: Value(printer.fresh(), kind(x)) for x in function.scalars})
    parameters = [str(x).replace("ptr", "ptr noalias") for x in printer.values.values()]
    if function.task is not None:
        # Knowing the sign, LLVM makes the divisions that unravel the task number cheaper.
        is_natural = printer.compare("ge", printer.values[function.task], constant(0, "int64"))
        printer.call("llvm.assume", [is_natural], None)
    printer.write(function.body)
    digest = hashlib.sha256(printer.module("kernel", parameters).encode()).hexdigest()
    return (name := f"kernel_{digest[:24]}"), printer.module(name, parameters)


def calling(text: str, name: str, *arguments: Scalar) -> Statement:
    """A call of a function that an LLVM module defines."""
    extern = tirx.Evaluate(tirx.call_extern("void", name, *arguments))
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(text), extern)


def _is_parallel(body: Statement) -> bool:
    return isinstance(body, tirx.For) and body.kind == tirx.ForKind.PARALLEL


def imported(
    body: Statement,
    tensors: dict[Buffer, Buffer],
    workspaces: dict[Buffer, Buffer],
    machine: Machine,
) -> Statement:
    """`body` as a call. The dicts map its buffers to parameters, and to what is allocated."""
    is_parallel = _is_parallel(body)
    if isinstance(body, tirx.For) and _is_parallel(
        body.body
    ):  # Steps, each of which takes threads.
        return tirx.For(
            body.loop_var,
            body.min,
            body.extent,
            body.kind,
            imported(body.body, tensors, workspaces, machine),
        )
    inner = body.body if is_parallel else body
    scalars, buffers = free_scalars(inner), tensors | workspaces
    task = body.loop_var if is_parallel and body.loop_var in set(scalars) else None
    name, text = _printed(_Function(inner, list(buffers), scalars, task), machine)

    # TVM narrows a signed loop variable to 32 bits, and the call would no longer match.
    unsigned = [x.astype("uint64") if kind(x) == "int64" else x for x in scalars]
    code = Code()
    for workspace in workspaces.values():
        code.emit(tirx.AllocBuffer(workspace))
    code.emit(calling(text, name, *(x.data for x in buffers.values()), *unsigned))
    if is_parallel:
        return tirx.For(body.loop_var, body.min, body.extent, body.kind, code.finish())
    return code.finish()


def standalone(
    body: Statement, buffers: list[Buffer], scalars: list[Scalar], machine: Machine
) -> tuple[str, tirx.PrimFunc]:
    """A function that kernels `call`, and its symbol. TVM would inline one that they imported."""
    name, text = _printed(_Function(body, buffers, scalars, None), machine)
    parameters = [*(tirx.Var(x.name, "handle") for x in buffers), *scalars]
    function = tirx.PrimFunc(parameters, calling(text, name, *parameters))
    symbol = name.replace("kernel", "routine")
    # With a calling convention, it keeps its parameters as they are.
    attrs = {"global_symbol": symbol, "calling_conv": _PACKED, "s_tir": True}
    return symbol, function.with_attr(attrs | SCHEDULED)
