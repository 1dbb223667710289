"""A dataflow block as a graph in which each tensor is a function of its index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import tvm_ffi
from tvm import ir, sym, tirx

from ....ir.function import collect, rewrite
from ....ir.scalar import Scalar, Size, index, kind, product, ravel, scope, static, unravel


class Reader(Protocol):
    def read(self, node: "Node", position: Sequence[Scalar]) -> Scalar:
        """An element of an operand. A bfloat16 comes as a float32."""

    def choose(
        self, condition: Scalar, chosen: Callable[[], Scalar], otherwise: Callable[[], Scalar]
    ) -> Scalar:
        """Evaluates only one of two values."""


Element = Callable[[Reader, list[Scalar]], Scalar]


def value_dtype(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype


def is_unit(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def same_size(a: Size, b: Size) -> bool:
    return tvm_ffi.structural_equal(index(a), index(b))


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def typical(size: Size, each: int = 192) -> int:
    """A size for weighing choices, if `each` dynamic one is that. The default favours no tile."""
    if isinstance(size, int):
        return size
    for value in (each, each << 10):  # A length may be what long strides leave of an input's.
        guess = static(sym.Analyzer().simplify(rewrite(size, ir.Var, lambda _: index(value))))
        if isinstance(guess, int) and guess > min(each // 2, 8):
            return guess
    return max(guess, 1) if isinstance(guess, int) else each


def variables(expression: Any) -> set[Scalar]:
    return set(collect(expression, ir.Var))


@dataclass(eq=False)
class Node:
    name: str
    shape: list[Size]
    dtype: str

    def __post_init__(self) -> None:
        self.order = list(range(len(self.shape)))  # The axes in memory, outermost first.
        self.accesses: list[Access] = []
        self.is_constant = False

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def long_axes(self) -> list[int]:
        """The axes in memory, less those of size 1."""
        return [axis for axis in self.order if not is_unit(self.shape[axis])]

    def offset(self, position: Sequence[Scalar], skipped: Sequence[int] = ()) -> Scalar:
        axes = [axis for axis in self.long_axes if axis not in skipped]
        return ravel([position[axis] for axis in axes], [self.shape[axis] for axis in axes])


@dataclass(eq=False)
class Source(Node):
    """A tensor from outside the graph."""

    expression: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_constant = isinstance(self.expression, ir.GenericConst)
        # A float or a zero is written into kernels. Layers that differ in an index share theirs.
        self.number: Scalar = None
        if self.is_constant and self.numel == 1:
            if self.dtype in ("float32", "float64"):
                self.number = tirx.FloatImm(self.dtype, self.expression.value.numpy().item())
            elif "int" in self.dtype and not self.expression.value.numpy().item():
                self.number = tirx.Cast(self.dtype, index(0))


@dataclass(frozen=True)
class Access:
    """How a node reads an operand."""

    operand: Node
    position: list[Scalar] = field(default_factory=list)  # In terms of the reader's own axes.
    is_flat: bool = False  # Element i in row-major order reads element i.
    repeats: bool = True  # It may read an element many times.
    needs_memory: bool = False


class _Probe:
    """Records the reads of an element function."""

    def __init__(self) -> None:
        self.reads: dict[Any, tuple[Node, list[Scalar], Scalar]] = {}

    def read(self, node: Node, position: Sequence[Scalar]) -> Scalar:
        indices = [index(i) for i in position]
        entry = node, indices, tirx.Var("read", value_dtype(node.dtype))
        return self.reads.setdefault((node, tvm_ffi.StructuralKey(indices)), entry)[2]

    def choose(
        self, condition: Scalar, chosen: Callable[[], Scalar], otherwise: Callable[[], Scalar]
    ) -> Scalar:
        return tirx.Select(condition, chosen(), otherwise())


@dataclass(eq=False)
class Map(Node):
    """`element(reader, position)` for every position."""

    element: Element
    is_reshape: bool = False
    join: Any = field(default=None, kw_only=True)  # The `Join` of a concatenation.
    frame: Any = field(default=None, kw_only=True)  # The `Frame` of a padding.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._analyse(self.shape)

    def _analyse(self, domain: list[Size]) -> None:
        axes = [index(0) if is_unit(size) else tirx.Var("axis", "int64") for size in domain]
        probe = _Probe()
        value = scope(lambda: self.element(probe, axes))
        loaded = {variable for *_, variable in probe.reads.values()}
        own = [axis for axis in axes if isinstance(axis, ir.Var)]
        own_sizes = [size for size in domain if not is_unit(size)]
        reduced = variables(axes[len(self.shape) :])
        self.slides = False  # Neighbouring positions read overlapping windows.
        for operand, position, _ in probe.reads.values():
            long = [(i, n) for i, n in zip(position, operand.shape) if not is_unit(n)]
            is_flat = len(long) == len(own) and all(
                i.same_as(axis) and same_size(n, size)
                for (i, n), axis, size in zip(long, own, own_sizes)
            )
            used = variables(position)
            slides = any(v & reduced and v & (set(own) - reduced) for v in map(variables, position))
            self.slides |= slides
            repeats = slides or bool(used & loaded) or not used >= set(own)
            is_flat = (is_flat and not reduced) or self.is_reshape
            self.accesses.append(Access(operand, position, is_flat, repeats and not is_flat))
        self.converts = (
            kind(value.value) if isinstance(value, tirx.Cast) else None
        )  # From that dtype.
        is_read = len(loaded) == 1 and (value.value if self.converts else value) in loaded
        self.is_cast = (
            is_read and self.accesses[0].is_flat and self.accesses[0].operand.dtype != self.dtype
        )
        self.is_view = len(loaded) == 1 and value in loaded and len(domain) == len(self.shape)
        self.is_view = self.is_view and self.accesses[0].operand.dtype == self.dtype
        self.cost = 0 if self.is_view else _cost(value)
        used = variables([value, [a.position for a in self.accesses]]) - loaded - set(own)
        self.is_constant = (
            all(isinstance(size, int) and size > 0 for size in domain)
            and all(access.operand.is_constant for access in self.accesses)
            and used <= {let.var for let in collect(value, tirx.Let)}
        )
        self._follow_layout(axes[: len(self.shape)])

    def _follow_layout(self, axes: list[Scalar]) -> None:
        """Takes the memory order of the first operand that spans all axes in an unusual one."""
        numbers = {axis: n for n, axis in enumerate(axes) if isinstance(axis, ir.Var)}
        for access in self.accesses:
            found = [
                variables(access.position[axis]) & numbers.keys()
                for axis in access.operand.long_axes
            ]
            # Axes that a reshape split from one keep their order.
            order = list(
                dict.fromkeys(n for group in found for n in sorted(map(numbers.__getitem__, group)))
            )
            if len(order) == len(numbers) and order != sorted(order):
                self.order = [n for n in range(len(axes)) if n not in order] + order
                return


def _cost(value: Scalar) -> int:
    """Roughly the vector instructions that a value takes."""
    operations = (
        tirx.Add,
        tirx.Sub,
        tirx.Mul,
        tirx.Min,
        tirx.Max,
        tirx.Select,
        tirx.Cast,
        tirx.LT,
        tirx.LE,
    )
    slow = (ir.Call, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
    return 1 + len(collect(value, operations)) + 8 * len(collect(value, slow))


@dataclass(eq=False)
class Reduce(Map):
    """Combines `element(reader, [*position, *step])` over the steps of `extents`."""

    extents: list[Size] = field(default_factory=list)
    combine: Any = tirx.Add
    initial: Scalar = None  # The neutral element of `combine`.
    algorithm: Any = None  # The `Winograd` or `Depthwise` that gives its results faster.

    def __post_init__(self) -> None:
        Node.__post_init__(self)
        self._analyse([*self.shape, *self.extents])
        self.is_view = self.is_cast = False
        # Whether it is 1 if any of some bools is true. Threads can then all just set it.
        term = self.accesses[0].operand if self.cost == 1 and self.accesses else self
        is_of_bools = isinstance(term, Map) and term.converts == "bool"
        is_any = self.combine is tirx.Max and self.dtype == "uint8"
        self.is_flag = is_of_bools and is_any and not self.shape


@dataclass(frozen=True)
class Tile:
    """The block of a product that stays in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


@dataclass(eq=False)
class Contraction(Node):
    """For each batch, a matrix product of a left operand and a packed right one."""

    batch: list[Size]
    rows: list[Size]
    columns: Size
    depth: list[Size]
    tile: Tile
    left: Node
    packed: Node  # Of shape [its own batch..., panels, the whole depth, tile.columns].
    left_position: Callable[[list[Scalar], list[Scalar], list[Scalar]], list[Scalar]]
    packed_batch: Callable[[list[Scalar]], list[Scalar]]
    position: Callable[[list[Scalar], list[Scalar], Scalar], list[Scalar]]
    slides: bool = False  # Neighbouring rows read overlapping windows.
    narrow: Any = None  # A `NarrowWeight`, if `packed` is its words.
    dot: Any = None  # The `Dot` that multiplies those words as they are.
    packs: bool = False  # Whether each task makes its own panel of `packed`.

    def __post_init__(self) -> None:
        super().__post_init__()
        operands = self.left, self.packed, *(self.narrow.parameters if self.narrow else ())
        if self.packs:
            operands = self.left, *(access.operand for access in self.packed.accesses)
        self.accesses = [Access(x, needs_memory=True) for x in operands]
        self.is_constant = self.left.is_constant and self.packed.is_constant

    @property
    def expands(self) -> bool:
        """Whether each panel is made, or widened, just before tiles use it."""
        return self.packs or bool(self.narrow and not self.dot)


def is_anchor(node: Node) -> bool:
    """Whether a node has loops of its own that an elementwise epilogue can ride on."""
    return isinstance(node, Contraction) or (isinstance(node, Reduce) and node.slides)


def reshaped(
    position: Sequence[Scalar], shape: Sequence[Size], target: Sequence[Size]
) -> list[Scalar]:
    """The same row-major element in another shape. Axes that both shapes share keep their index."""
    source = [(i, n) for i, n in zip(position, shape) if not is_unit(n)]
    wanted = [n for n in target if not is_unit(n)]
    indices: list[Scalar] = []
    while wanted:
        taken, made = _common_suffix([n for _, n in source], wanted)
        group, sizes = source[-taken:], wanted[-made:]
        source, wanted = source[:-taken], wanted[:-made]
        indices = unravel(ravel([i for i, _ in group], [n for _, n in group]), sizes) + indices
    remaining = iter(indices)
    return [index(0) if is_unit(n) else next(remaining) for n in target]


def _common_suffix(a: list[Size], b: list[Size]) -> tuple[int, int]:
    """The fewest trailing sizes of each shape that have the same product."""
    for taken in range(1, len(a)):
        for made in range(1, len(b)):
            if same_size(static(product(a[-taken:])), static(product(b[-made:]))):
                return taken, made
    return len(a), len(b)
