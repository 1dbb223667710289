"""Gives a long row that is sorted or summed a block of threads, in place of one thread."""

from functools import partial
from typing import Any

from tvm import ir, tirx

from ...ir.code import Statement
from ...ir.scalar import product, static
from ...ir.tags import MergeSort, RunningSum, Smallest, tag_of
from .handwritten import launch

_THREADS = 256  # `ROW_THREADS` in rows.cuh.
_SHORTEST_ROW = {MergeSort: 64, Smallest: 1024, RunningSum: 1024}
_SUMS = {"int64": "uint64_t", "float32": "float", "float64": "double"}  # Unsigned sums wrap.


def in_blocks(function: tirx.PrimFunc) -> Statement | None:
    tag: Any = tag_of(function)
    axis = tag.axis
    buffers = [x for x in function.params if not ir.is_prim_var(x)]
    shape = [static(size) for size in buffers[0].ty.shape]
    length, stride = shape[axis], product(shape[axis + 1 :])
    if isinstance(length, int) and length < _SHORTEST_ROW[type(tag)]:
        return None
    rows = product(shape[:axis]) * stride
    call = partial(launch, __package__, "rows.cuh", blocks=rows, threads=_THREADS)
    if isinstance(tag, MergeSort):
        return call("merge_sort_row", buffers, [length])
    if isinstance(tag, Smallest):
        return call("smallest_of_row", buffers, [length, buffers[1].ty.shape[-1]])
    name = f"running_sum_of_row<{_SUMS[str(buffers[0].ty.dtype)]}>"
    return call(name, buffers, [length, stride])
