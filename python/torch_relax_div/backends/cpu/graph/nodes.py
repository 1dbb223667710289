"""A dataflow block as a graph in which each tensor is a function of its index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tvm import ir, tirx

from ....ir.scalar import Scalar, Size, index, product, ravel
from .formula import axes_of, probe, stand_in
from .sizes import is_unit


class Reader(Protocol):
    def read(self, node: "Node", position: Sequence[Scalar]) -> Scalar:
        """An element of an operand. A bfloat16 comes as a float32."""

    def choose(
        self, condition: Scalar, chosen: Callable[[], Scalar], otherwise: Callable[[], Scalar]
    ) -> Scalar:
        """Evaluates only one of two values."""


Element = Callable[[Reader, list[Scalar]], Scalar]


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
        # A 0-d float or zero is written into kernels. Layers that differ in an index share theirs.
        self.number: Scalar = None
        if self.is_constant and not self.shape:
            if self.dtype in ("float32", "float64"):
                self.number = tirx.FloatImm(self.dtype, self.expression.value.numpy().item())
            elif "int" in self.dtype and not self.expression.value.numpy().item():
                self.number = tirx.Cast(self.dtype, index(0))


@dataclass(frozen=True)
class Access:
    """How a node reads an operand."""

    operand: Node
    is_flat: bool = False  # Element i in row-major order reads element i.
    repeats: bool = True  # It may read an element many times.
    needs_memory: bool = False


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
        self.formula, self._operands = formula, operands = probe(
            self.element, domain, len(self.shape)
        )
        self.slides = any(read.slides for read in formula.reads)
        for operand, read in zip(operands, formula.reads):
            is_flat = read.is_flat or self.is_reshape
            self.accesses.append(Access(operand, is_flat, read.repeats and not is_flat))
        keeps_dtype = formula.only_reads and operands[0].dtype == self.dtype
        self.is_cast = formula.only_reads and self.accesses[0].is_flat and not keeps_dtype
        self.is_view = keeps_dtype and not formula.converts and len(domain) == len(self.shape)
        self.cost = 0 if self.is_view else formula.cost
        self.is_constant = formula.is_static and all(x.is_constant for x in operands)
        self._follow_layout()

    def _follow_layout(self) -> None:
        """Takes the memory order of the first operand that spans all axes in an unusual one."""
        count = len(self.long_axes)
        for operand, read in zip(self._operands, self.formula.reads):
            # Axes that a reshape split from one keep their order.
            order = list(dict.fromkeys(n for axis in operand.long_axes for n in read.axes[axis]))
            if len(order) == count and order != sorted(order):
                self.order = [n for n in self.order if n not in order] + order
                return

    def meaning(self) -> list[Any]:
        """What it computes, without closures, which cannot be compared."""
        return [self.formula, self._operands]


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
        is_of_bools = isinstance(term, Map) and term.formula.converts == "bool"
        is_any = self.combine is tirx.Max and self.dtype == "uint8"
        self.is_flag = is_of_bools and is_any and not self.shape

    def meaning(self) -> list[Any]:
        return [*super().meaning(), self.combine, self.initial, self.algorithm]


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

    def meaning(self) -> list[Any]:
        batch, rows, depth = (axes_of(getattr(self, x), x) for x in ("batch", "rows", "depth"))
        return [
            *(self.batch, self.rows, self.columns, self.depth, self.tile, self.left, self.packed),
            *(self.left_position(batch, rows, depth), self.packed_batch(batch)),
            *(self.position(batch, rows, stand_in("column", 0)), self.narrow, self.dot, self.packs),
        ]

    @property
    def expands(self) -> bool:
        """Whether each panel is made, or widened, just before tiles use it."""
        return self.packs or bool(self.narrow and not self.dot)


def is_anchor(node: Node) -> bool:
    """Whether a node has loops of its own that an elementwise epilogue can ride on."""
    return isinstance(node, Contraction) or (isinstance(node, Reduce) and node.slides)
