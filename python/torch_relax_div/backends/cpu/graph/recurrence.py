"""A recurrent layer as one node."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ....ir.scalar import Scalar, Size, ceil_div, index
from ....primitives.recurrence import CELLS, Cell
from .builder import Graph
from .nodes import Access, Node, Tile
from .packing import pack
from .products import choose_tile
from .sizes import typical

_ACCUMULATORS = 8  # Vectors, which hide the latency of two multiply-adds a cycle.


@dataclass(eq=False)
class Recurrence(Node):
    """The weights' columns are in blocks, each with all gates of a few `units`."""

    cell: Cell
    inputs: Node
    packed: Node
    bias: Node
    first: Node
    tile: Tile
    units: int

    def __post_init__(self) -> None:
        super().__post_init__()
        operands = self.inputs, self.packed, self.bias
        self.accesses = [*(Access(x, needs_memory=True) for x in operands), Access(self.first)]


def recurrence(
    graph: Graph, inputs: Node, weight: Node, bias: Node, first: Node, attrs: Any,
    shape: list[Size], dtype: str,
) -> Node:  # fmt: skip
    cell, (*_, batch, width), lanes = CELLS[attrs["cell"]], shape, graph.machine.lanes()
    if (rows := typical(batch)) <= 2:  # One tile has room for all gates.
        units = max(_ACCUMULATORS // (rows * cell.gates), 1) * lanes
        tile = Tile(rows, units * cell.gates // lanes, lanes)
    else:
        tile = choose_tile(graph, weight, dtype, batch, width)
        units = tile.columns

    def locate(_: list[Scalar], step: list[Scalar], column: Scalar) -> list[Scalar]:
        unit = column // (cell.gates * units) * units + column % units
        return [column // units % cell.gates * width + tirx.min(unit, index(width - 1)), *step]

    columns = ceil_div(width, units) * units * cell.gates
    packed = pack(graph, weight, [], [width], columns, tile, locate)
    return graph.add(
        Recurrence("recurrence", shape, dtype, cell, inputs, packed, bias, first, tile, units)
    )
