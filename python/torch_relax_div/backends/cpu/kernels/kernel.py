"""One kernel being written: its buffers, and the values of the nodes inlined into it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from ....ir.code import Buffer, Code, Statement, buffer, load
from ....ir.function import SCHEDULED, collect, prim_func
from ....ir.scalar import Scalar, Size, index, like, literal, replaced, scope, share, to_bits
from ..graph.nodes import Element, Map, Node, Source
from ..graph.plan import Plan
from ..graph.sizes import is_unit, reshaped
from ..llvm.statements import imported
from ..machine import PARALLEL_WORK, Machine, is_worth_threads
from ..threads import small_launch_ahead


def storage_dtype(dtype: str) -> str:
    """A bfloat16 is stored as the upper bits of a float32."""
    return "uint16" if dtype == "bfloat16" else dtype


def from_storage(stored: Scalar, dtype: str) -> Scalar:
    if dtype != "bfloat16":
        return stored
    bits = stored.astype("uint32")
    return tirx.reinterpret("float32", bits << like(bits, 16))


def to_storage(value: Scalar, dtype: str) -> Scalar:
    return (to_bits(value) >> 16).astype("uint16") if dtype == "bfloat16" else value


class Writer:
    """Statements for a machine."""

    def __init__(self, machine: Machine):
        self.machine, self.code = machine, Code()


class Kernel(Writer):
    """Implements `Reader`. Every access to memory is to a flat buffer."""

    def __init__(self, plan: Plan, machine: Machine):
        super().__init__(machine)
        self.plan = plan
        self.analyzer = sym.Analyzer()
        self.parameters: dict[Node, Buffer] = {}
        self.reads: list[tuple[Node, list[Scalar]]] = []  # Of nodes in memory.
        self.local: dict[
            Node, tuple[Buffer, list[int]]
        ] = {}  # Scratch, and the axes that it lacks.
        self.workspaces: list[Buffer] = []  # Scratch that is too large for the stack.
        self.flags: list[Node] = []  # Outputs that start at 0, and that any thread may set.
        self.routines: dict[str, tirx.PrimFunc] = {}  # What it calls, by symbol.
        self._replaced: dict[Node, Element] = {}
        self._flat: dict[Node, Buffer] = {}
        self._cases: list[tuple[Scalar, list[Statement], Statement, list[Buffer]]] = []
        self._prologue: list[Statement] = []
        self._starts: dict[Node, Scalar] = {}
        self._known: list[dict[Any, Scalar]] = []

    def axis(self, extent: Size) -> Scalar:
        """A variable for an index below `extent`. Loops are made by substituting for it."""
        if is_unit(extent):
            return index(0)
        variable = tirx.Var("axis", "int64")
        self.analyzer.bind(variable, ir.Range.from_min_extent(index(0), index(extent)))
        return variable

    def simplify(self, expression: Size) -> Scalar:
        expression = index(expression)
        return (
            expression
            if isinstance(expression, ir.Var | tirx.IntImm)
            else self.analyzer.simplify(expression)
        )

    def takes_threads(self, work: Size) -> bool:
        """For the outermost loop. If the work is dynamic, each call decides again."""
        if not isinstance(work, int):
            self._prologue.append(small_launch_ahead(work < PARALLEL_WORK))
        return is_worth_threads(work)

    @contextmanager
    def case(self, condition: Scalar) -> Iterator[bool]:
        """One of several bodies, which the sizes choose among. It says whether it can ever run."""
        condition = self.simplify(condition)
        yield (is_possible := not isinstance(condition, tirx.IntImm) or bool(condition.value))
        if is_possible:
            self._end_case(condition)

    def end_body(self) -> None:
        """Cases may follow it."""
        if not self._cases:
            self._end_case(True)

    def _end_case(self, condition: Any) -> None:
        body = self.code.finish()
        is_parallel = isinstance(body, tirx.For) and body.kind == tirx.ForKind.PARALLEL
        self._cases.append((condition, self._prologue * is_parallel, body, self.workspaces))
        self._prologue, self.code, self.workspaces = [], Code(), []

    def memory(self, node: Node) -> Buffer:
        if node not in self._flat:
            is_outside = isinstance(node, Source) or node in self.plan.exported
            shape, dtype = (
                (node.shape, node.dtype)
                if is_outside
                else ([node.numel], storage_dtype(node.dtype))
            )
            self.parameters[node] = buffer(shape, dtype, "tensor")
            self._flat[node] = buffer([node.numel], storage_dtype(node.dtype), "flat")
        return self._flat[node]

    def locate(self, node: Node, position: Sequence[Scalar]) -> tuple[Buffer, Scalar]:
        if node in self.plan.homes:
            # It is an argument, so that equal layers that write to different places share a kernel.
            start = self._starts.setdefault(node, tirx.Var("start", "int64"))
            node, axis, _ = self.plan.homes[node]
            position = replaced(position, axis, position[axis] + start)
        storage, skipped = self.local[node] if node in self.local else (self.memory(node), [])
        return storage, self.simplify(node.offset(position, skipped))

    def value(self, build: Callable[[], Scalar]) -> Scalar:
        """The expression that `build` makes, with each inlined element computed once."""
        self._known.append({})
        try:
            return scope(build)
        finally:
            self._known.pop()

    @contextmanager
    def replacing(self, node: Node, element: Element) -> Iterator[None]:
        self._replaced[node] = element
        yield
        del self._replaced[node]

    def element(self, node: Map, position: list[Scalar]) -> Scalar:
        return self._replaced.get(node, node.element)(self, position)

    def read(self, node: Node, position: Sequence[Scalar]) -> Scalar:
        if node in self._replaced:
            return self._replaced[node](self, list(position))
        if isinstance(node, Source) and node.number is not None:
            return share(node.number)  # Behind a variable, it is LLVM that folds it, and rightly.
        position = [self.simplify(i) for i in position]
        if isinstance(node, Source) or node in self.plan.stored:
            self.reads.append((node, position))
            storage, offset = self.locate(node, position)
            return from_storage(load(storage, [offset]), node.dtype)
        assert isinstance(node, Map)
        if node.is_view:
            return node.element(self, position)
        key = node, tvm_ffi.StructuralKey(position)
        for known in self._known:
            if key in known:
                return known[key]
        self._known[-1][key] = value = share(node.element(self, position))
        return value

    def choose(
        self, condition: Scalar, chosen: Callable[[], Scalar], otherwise: Callable[[], Scalar]
    ) -> Scalar:
        condition = self.simplify(condition)
        if isinstance(condition, tirx.IntImm):
            return chosen() if condition.value else otherwise()
        return tirx.if_then_else(condition, self.value(chosen), self.value(otherwise))

    def result(
        self, root: Node, anchor: Node, position: list[Scalar], total: Scalar
    ) -> tuple[Buffer, Scalar, Scalar]:
        """Where and what `root` stores, given the value of its anchor at a position."""
        if root is anchor:
            return *self.locate(root, position), total
        assert isinstance(root, Map)
        if pad := self.plan.pads.get(root):
            position = [i + width for i, width in zip(position, pad.frame.before)]
        else:
            position = reshaped(position, anchor.shape, root.shape)
        position = list(map(self.simplify, position))
        with (
            self.replacing(anchor, lambda *_: total),
            self.replacing(pad, pad.frame.inside) if pad else nullcontext(),
        ):
            value = self.value(lambda: to_storage(self.element(root, position), root.dtype))
        return *self.locate(root, position), value

    def finish(self, outputs: list[Node]) -> tuple[tirx.PrimFunc, list[Node], list[Any]]:
        """The function, the nodes that it reads, and its sizes. A node there is for its start."""
        inputs = {node: data for node, data in self.parameters.items() if node not in outputs}
        tensors = {flat: self.parameters[node] for node, flat in self._flat.items()}
        whole, passed = Code(), {variable: node for node, variable in self._starts.items()}

        def allocated(room: Buffer) -> Buffer:
            """TVM finds no bound for a size that is made from floats, so the caller computes it."""
            if not collect(room.ty.shape[0], tirx.Cast):
                return room
            passed[size := tirx.Var("size", "int64")] = room.ty.shape[0]
            return buffer([size], str(room.ty.dtype), "workspace")

        for flag in (self.parameters[node] for node in self.flags):
            whole.store(flag, [0] * len(flag.ty.shape), literal(0, "uint8"))
        self.end_body()
        for condition, prologue, body, rooms in self._cases:
            workspaces = {room: allocated(room) for room in rooms}
            with whole.when(condition):
                whole.emit(
                    tirx.stmt_seq(*prologue, imported(body, tensors, workspaces, self.machine))
                )
        buffers = list(inputs.values()), [self.parameters[node] for node in outputs]
        function, sizes = prim_func(*buffers, whole.finish(), SCHEDULED)
        return function, list(inputs), [passed.get(size, size) for size in sizes]
