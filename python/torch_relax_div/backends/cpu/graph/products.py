"""Matrix products as graph nodes, and the register tile that suits each."""

from dataclasses import replace
from functools import partial
from typing import Any

from tvm import tirx

from ....ir.emitter import broadcast_index
from ....ir.scalar import (
    Scalar,
    Size,
    ceil_div,
    index,
    literal,
    product,
)
from ..microkernels import Dot
from .builder import Graph
from .dots import DotProduct
from .nodes import Contraction, Node, Reader, Reduce, Source, Tile
from .packing import is_packed_by_tasks, pack
from .sizes import is_unit, typical
from .weights import narrow_weight

ACCUMULATORS = ("float32", "float64", "int32", "int64")
_MOST_TILE_ROWS = 8  # Each row takes a general register for its address.
_MANY_ROWS = 192


def choose_tile(
    graph: Graph, right: Node, dtype: str, rows: Size, columns: Size, dot: Dot | None = None
) -> Tile:
    """The tile that takes the fewest cycles, counting the work that ragged edges waste.

    A weight keeps the width that it is first given, so that it is packed only once.
    """
    machine, weight = graph.machine, right
    while right.is_constant and weight.accesses:
        weight = weight.accesses[0].operand
    key = (
        (weight.expression.value, columns)
        if isinstance(weight, Source) and weight.is_constant
        else None
    )
    lanes = machine.lanes(dtype)
    # One row is as quick at any width, and other functions may have more rows for this weight.
    height, width = _MANY_ROWS if key and is_unit(rows) else typical(rows), typical(columns)

    def cycles(tile: Tile) -> float:
        products, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
        # Two multiply-adds a cycle, each with a latency of four; loads compete for the issue slots.
        step = max(products / 2, loads / 2, 4) + loads / 16
        return ceil_div(height, tile.rows) * ceil_div(width, tile.columns) * step

    fitting = [
        Tile(r, v, lanes)
        for v in ([graph.widths[key]] if key in graph.widths else range(1, 5))
        for r in range(1, _MOST_TILE_ROWS + 1)
        if r * v + v + 1 + bool(dot and not dot.accumulates) <= machine.vector_registers
    ]
    tile = min(fitting, key=cycles)
    if key is not None:
        graph.widths[key] = tile.vectors
    return replace(tile, rows=min(tile.rows, typical(rows)))


def sum_of_products(
    name: str, shape: list[Size], dtype: str, depth: list[Size], factors: Any
) -> Reduce:
    def element(reader: Reader, at: list[Scalar]) -> Scalar:
        a, b = factors(reader, at[: len(shape)], at[len(shape) :])
        return tirx.Mul(a.astype(dtype), b.astype(dtype))  # `*` would fold 0 times NaN.

    return Reduce(name, shape, dtype, element, False, depth, tirx.Add, literal(0, dtype))


def matmul(
    graph: Graph, a: Node, b: Node, _attrs: Any, shape: list[Size], dtype: str
) -> Node | None:
    if dtype not in ACCUMULATORS or any(
        isinstance(n, int) and n == 0 for n in (*a.shape, *b.shape)
    ):
        return None
    if len(a.shape) == 1 or len(b.shape) == 1:
        a = graph.reshape(a, [1, *a.shape]) if len(a.shape) == 1 else a
        b = graph.reshape(b, [*b.shape, 1]) if len(b.shape) == 1 else b
        batch = max(a.shape, b.shape, key=len)[:-2]
        full = matmul(graph, a, b, None, [*batch, a.shape[-2], b.shape[-1]], dtype)
        return full and graph.reshape(full, shape)
    depth, columns = a.shape[-1], shape[-1]
    # Batch axes that the right operand lacks are just more rows.
    split = len(shape) - 2
    while split and all(
        map(is_unit, b.shape[:-2][max(split - 1 - len(shape) + len(b.shape), 0) :])
    ):
        split -= 1
    batch, rows = shape[:split], shape[split:-1]

    def left_position(outer: list[Scalar], row: list[Scalar], step: list[Scalar]) -> list[Scalar]:
        return [*broadcast_index([*outer, *row], a.shape[:-1]), *step]

    def right_batch(outer: list[Scalar]) -> list[Scalar]:
        return list(broadcast_index([*outer, *[index(0)] * (len(rows) - 1)], b.shape[:-2]))

    few_rows = isinstance(product(rows), int) and product(rows) <= 2
    if (isinstance(columns, int) and columns <= 2) or (few_rows and not b.is_constant):
        # Nothing is read often enough to repay packing.
        def factors(reader: Reader, at: list[Scalar], step: list[Scalar]) -> tuple[Scalar, Scalar]:
            left = reader.read(a, left_position(at[:split], at[split:-1], step))
            return left, reader.read(b, [*right_batch(at[:split]), *step, at[-1]])

        return graph.add(sum_of_products("matvec", shape, dtype, [depth], factors))

    dots = DotProduct.of(graph, a, b, 1, dtype) if len(b.shape) == 2 else None
    dot = dots.dot if dots else None
    tile = choose_tile(graph, b, dtype, product(rows), columns, dot)
    if dots:
        narrow = dots.weight(b, b.shape[:1], columns, tile.columns, lambda k, n: [*k, n])
        depth, dtype, rank = dots.whole(b.shape[0]), dots.dot.total, len(a.shape)
        a = dots.staged(a, [*a.shape[:-1], depth], [0] * rank, list(range(rank)))
    else:
        narrow = graph.once(
            (b, tile.columns, "narrow"), lambda: narrow_weight(graph, b, tile.columns)
        )
    plain = partial(
        pack, graph, b, b.shape[:-2], [depth], columns, tile, lambda o, k, n: [*o, *k, n]
    )
    packed = narrow.words if narrow else graph.once((b, tile.columns), plain)
    node = graph.add(
        Contraction(
            "matmul", shape, dtype, batch, rows, columns, [depth], tile, a, packed,
            left_position, right_batch, lambda outer, row, column: [*outer, *row, column],
            narrow=narrow, dot=dot, packs=is_packed_by_tasks(graph, packed),
        )
    )  # fmt: skip
    return dots.finished(node, len(shape) - 1) if dots else node
