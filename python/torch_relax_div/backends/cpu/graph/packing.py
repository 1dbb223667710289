"""Lays out the right operand of a product in panels of one tile's width, to be read in order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tvm import sym, tirx

from ....ir.scalar import Scalar, Size, ceil_div, index, product, static, unravel
from ....ir.values import is_static
from .builder import Graph
from .compose import Composer
from .nodes import Access, Map, Node, Reader, Source, Tile
from .sizes import typical


@dataclass(eq=False)
class Packed(Node):
    """A constant that NumPy writes, sooner than a kernel for it would compile."""

    fill: Callable[[np.ndarray], Any]  # It is given the node's memory, as `bits_of` sees it.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_constant = True


def bits_of(tensor: Any) -> np.ndarray:
    """Its elements in a row, as integers."""
    flat = torch.from_dlpack(tensor).view(-1)
    return flat.view(getattr(torch, f"int{flat.itemsize * 8}")).numpy()


def _strided(
    node: Node, extents: list[Size], locate: Callable[[list[Scalar]], list[Scalar]]
) -> np.ndarray | None:
    """What `locate` picks for each position, if that lies at even steps in a given constant."""
    if not (node.is_constant and is_static(extents)):
        return None
    composer = Composer(lambda x: x.is_view)
    axes = list(map(composer.axis, extents))
    composer.compose(node, locate(axes))
    (source, at), *others = composer.leaves.values()
    terms = list(map(static, sym.detect_linear_equation(source.offset(at), axes)))
    if others or not (isinstance(source, Source) and terms and is_static(terms)):
        return None
    *steps, start = terms
    bits = bits_of(source.expression.value)
    return np.ndarray(
        extents, bits.dtype, bits, start * bits.itemsize, [n * bits.itemsize for n in steps]
    )


def reordered(graph: Graph, weight: Node, order: list[int]) -> Node:
    """A copy whose axes lie in memory in that order."""
    if (view := _strided(weight, weight.shape, list)) is None:
        return graph.copy(weight, order)
    view = view.transpose(order)
    node = Packed(
        "pack", weight.shape, weight.dtype, lambda x: np.copyto(x.reshape(view.shape), view)
    )
    node.order = order
    return graph.add(node)


def fill_panel(panel: np.ndarray, columns: np.ndarray) -> None:
    """The first axis of `columns` becomes the last. Lanes past the end repeat the last column."""
    turned = np.moveaxis(columns, 0, -1)
    panel = panel.reshape(*turned.shape[:-1], -1)
    panel[..., : len(columns)], panel[..., len(columns) :] = turned, turned[..., -1:]


def _fill_panels(view: np.ndarray, shape: list[int], memory: np.ndarray) -> None:
    *outer, _, width = shape
    for *batch, n in np.ndindex(*outer):
        fill_panel(
            memory.reshape(shape)[(*batch, n)], view[(*batch, slice(n * width, (n + 1) * width))]
        )


def pack(
    graph: Graph,
    right: Node,
    batch: list[Size],
    depth: list[Size],
    columns: Size,
    tile: Tile,
    locate: Callable[[list[Scalar], list[Scalar], Scalar], list[Scalar]],
) -> Node:
    if (
        isinstance(right, Map)
        and right.is_cast
        and right.accesses[0].operand.dtype in ("float16", "bfloat16")
    ):
        right = right.accesses[0].operand  # Half the memory; the kernel widens it.
    shape, n = [*batch, ceil_div(columns, tile.columns), product(depth), tile.columns], len(batch)
    view = _strided(right, [*batch, columns, *depth], lambda at: locate(at[:n], at[n + 1 :], at[n]))
    if view is not None:
        return graph.add(Packed("pack", shape, right.dtype, partial(_fill_panels, view, shape)))
    is_ragged = not isinstance(columns, int) or columns % tile.columns

    def element(reader: Reader, at: list[Scalar]) -> Scalar:
        *outer, panel, step, lane = at
        column = panel * tile.columns + lane
        column = tirx.min(column, index(columns) - 1) if is_ragged else column
        return reader.read(right, locate(outer, unravel(step, depth), column))

    packed = Map("pack", shape, right.dtype, element)
    packed.order, packed.is_view, packed.cost = list(range(len(shape))), False, 1
    packed.accesses = [
        Access(a.operand, needs_memory=not right.is_constant, repeats=False)
        for a in packed.accesses
    ]
    return graph.add(packed)


def is_packed_by_tasks(graph: Graph, packed: Node) -> bool:
    """A large operand that changes is packed a panel at a time, and never goes back to memory."""
    is_large = typical(product(packed.shape[-3:])) * 4 > graph.machine.cache_bytes // 4
    return is_large and not packed.is_constant and isinstance(packed.shape[-2], int)
