"""The kernel of an `Attention` node."""

from tvm import tirx

from .....ir.scalar import ceil_div
from ...graph.attention import Attention, is_step
from ...graph.sizes import typical
from ..kernel import Kernel
from .step import Step
from .tiles import Tiles

# In a task. They share the work of reading a block, but there must be enough tasks.
_MOST_TILES, _FEWEST_TILES, _TASKS = 16, 4, 32


def write_attention(kernel: Kernel, node: Attention) -> None:
    tokens, lanes = node.shape[2], kernel.machine.lanes()
    with kernel.case(is_step(tokens, node.group)) as is_possible:
        if is_possible:
            Step(kernel, node, 1, node.group).write()
    with kernel.case(tirx.Not(is_step(tokens, node.group))) as is_possible:
        if is_possible:
            rows = typical(tokens * node.group)
            height = lanes * min(ceil_div(rows, lanes), 2)
            tiles = ceil_div(rows, height)
            taken = min(max(tiles // _TASKS, _FEWEST_TILES), _MOST_TILES, tiles)
            Tiles(kernel, node, height, taken).write()
