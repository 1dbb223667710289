"""The kernel of an `Attention` node."""

from tvm import tirx

from .....ir.scalar import ceil_div
from ...graph.attention import Attention, is_step
from ...graph.nodes import typical
from ..kernel import Kernel
from .step import Step
from .tiles import Tiles

_MOST_TILES = 4  # In a task. They share the work of reading a block.


def write_attention(kernel: Kernel, node: Attention) -> None:
    tokens, lanes = node.shape[2], kernel.machine.lanes()
    with kernel.case(is_step(tokens, node.group)) as is_possible:
        if is_possible:
            Step(kernel, node, 1, node.group).write()
    with kernel.case(tirx.Not(is_step(tokens, node.group))) as is_possible:
        if is_possible:
            rows = typical(tokens * node.group)
            height = lanes * min(ceil_div(rows, lanes), 2)
            Tiles(kernel, node, height, min(ceil_div(rows, height), _MOST_TILES)).write()
