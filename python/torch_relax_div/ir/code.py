"""Writes TIR statements with Python's `with` blocks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from tvm import tirx

from .scalar import Scalar, Size, index, kind

Buffer: TypeAlias = Any  # A `tvm.ir.Var` of buffer type.
Statement: TypeAlias = Any


def buffer(shape: Sequence[Size], dtype: str, name: str = "data", scope: str = "") -> Buffer:
    return tirx.decl_buffer([index(size) for size in shape], dtype, name, scope=scope, layout=None)


def load(source: Buffer, position: Sequence[Size]) -> Scalar:
    return tirx.BufferLoad(source, [index(coordinate) for coordinate in position])


class Cell:
    """A local variable that can be assigned."""

    def __init__(self, code: "Code", initial: Scalar):
        self._code = code
        self._storage = code.scratch([1], kind(initial))
        self.set(initial)

    @property
    def value(self) -> Scalar:
        return load(self._storage, [0])

    def set(self, value: Size) -> None:
        self._code.store(self._storage, [0], index(value))


class Code:
    """A growing sequence of statements."""

    def __init__(self) -> None:
        self._blocks: list[list[Statement]] = [[]]

    def emit(self, statement: Statement) -> None:
        self._blocks[-1].append(statement)

    def finish(self) -> Statement:
        statements = self._blocks.pop() or [tirx.Evaluate(index(0))]
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)

    def store(self, target: Buffer, position: Sequence[Size], value: Scalar) -> None:
        self.emit(tirx.BufferStore(target, value, [index(coordinate) for coordinate in position]))

    def bind(self, value: Scalar) -> Scalar:
        """Evaluates `value` here, so that later stores do not change it."""
        variable = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def scratch(self, shape: Sequence[Size], dtype: str, scope: str = "local") -> Buffer:
        storage = buffer(shape, dtype, "scratch", scope)
        self.emit(tirx.AllocBuffer(storage))
        return storage

    def cell(self, initial: Size) -> Cell:
        return Cell(self, index(initial))

    @contextmanager
    def loop(
        self, extent: Size, how: int = tirx.ForKind.SERIAL, thread: str | None = None
    ) -> Iterator[Scalar]:
        if isinstance(extent, int) and extent == 1:
            yield index(0)
            return
        variable = tirx.Var("i", "int64")
        self._blocks.append([])
        yield variable
        body = self.finish()
        axis = thread and tirx.IterVar(None, variable, tirx.IterVar.ThreadIndex, thread)
        how = tirx.ForKind.THREAD_BINDING if thread else how
        self.emit(tirx.For(variable, index(0), index(extent), how, body, axis))

    @contextmanager
    def grid(self, extents: Sequence[Size]) -> Iterator[list[Scalar]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(extent)) for extent in extents]

    @contextmanager
    def repeat_while(self, condition: Scalar) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self.finish()
        self.emit(tirx.While(tirx.convert(condition), body))

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self.finish()
        self.emit(tirx.IfThenElse(tirx.convert(condition), body, None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when` block."""
        branch = self._blocks[-1].pop()
        self._blocks.append([])
        yield
        body = self.finish()
        self.emit(tirx.IfThenElse(branch.condition, branch.then_case, body))
