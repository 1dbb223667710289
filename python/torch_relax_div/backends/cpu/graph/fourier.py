"""A Fourier transform of many rows as one node."""

from dataclasses import dataclass
from typing import Any

import torch

from ....ir.scalar import product
from ....ir.values import dtype_of, shape_of
from ....primitives.fourier import factors, roots
from .builder import Graph
from .nodes import Access, Node
from .sizes import typical

RADICES = 8, 4, 2, 3, 5, 7, 11, 13
_LENGTHS = range(32, 8193)  # A shorter one is as quick as a product; a longer one leaves the cache.
_FEWEST_KEPT = 16  # The widest vector.
_FEWEST_ROWS = 4  # Each takes a lane.


@dataclass(eq=False)
class Fourier(Node):
    parts: list[Node]
    roots: list[Node]  # All of the length's, in two parts.
    sign: int
    is_packed: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.accesses = [Access(x, needs_memory=self.is_packed, repeats=False) for x in self.parts]
        self.accesses += map(Access, self.roots)


def suits_vectors(call: Any) -> bool:
    *batch, length = shape_of(call.args[0])
    return (
        dtype_of(call) is torch.float32
        and length in _LENGTHS
        and factors(length, RADICES) is not None
        and call.attrs["kept"] >= _FEWEST_KEPT
        and typical(product(batch)) >= _FEWEST_ROWS
    )


def fourier(graph: Graph, *arguments: Any) -> Node:
    *parts, attrs, shape, dtype = arguments
    length, sign = parts[0].shape[-1], attrs["sign"]
    table = map(graph.node, roots(torch.arange(length, device="cpu"), length, sign, torch.float32))
    is_across = any(x.long_axes[-1] != len(x.shape) - 1 for x in parts)
    rows = [graph.copy(x, sorted(x.order)) for x in parts] if is_across else parts
    return graph.add(Fourier("fourier", shape, dtype, rows, list(table), sign, is_across))
