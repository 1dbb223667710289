"""Keeps bool tensors out of the kernels that TVM's own pipeline makes of products and sums.

Its CUDA schedule vectorises those, and its CUDA source takes two bytes for each bool of a vector.
"""

import re
from typing import TYPE_CHECKING, Any

from tvm import s_tir, tirx

from ..tir.function import collect, substitute
from .values import Tensor, is_tensor

if TYPE_CHECKING:
    from .emitter import Emitter

_PRODUCT = re.compile(r"matmul|conv")
_SUM = re.compile(r"\.(sum|mean)$")
_MOVES = re.compile(r"reshape|permute_dims|concat|take")  # No part of a product's epilogue.
_ROWS = re.compile(r"norm|softmax|\.(sum|mean|prod|max|min)$")  # Nothing fuses through these.


def _is_bool(x: Any) -> bool:
    return is_tensor(x) and x.ty.dtype is not None and str(x.ty.dtype) == "bool"


def _has_one_reduction(kernel: tirx.PrimFunc | None) -> bool:
    blocks = [] if kernel is None else collect(kernel.body, s_tir.SBlock)
    return sum(block.init is not None for block in blocks) == 1


class Epilogues:
    """Follows the elementwise chains that start at a product, and those that start at bools."""

    def __init__(self, t: "Emitter"):
        self._t = t
        self._from_product: set[Tensor] = set()
        self._from_bools: set[Tensor] = set()

    def emit(self, call: Any, kernel: tirx.PrimFunc | None) -> Tensor:
        """`kernel` is the function of a `call_tir`."""
        builder, name = self._t.block_builder, call.op.name
        operands = list(call.args if kernel is None else call.args[1].fields)
        bools = [x for x in operands if x in self._from_bools or _is_bool(x)]
        if _PRODUCT.search(name):
            self._from_product.add(result := builder.emit(call))
            return result
        if kernel is not None and "op_pattern" in kernel.attrs:
            return builder.emit(call)
        if bools and (_SUM.search(name) or _has_one_reduction(kernel)):
            return builder.emit(self._apart(call, [x for x in bools if not _is_bool(x)]))
        products = [x for x in operands if x in self._from_product and not _MOVES.search(name)]
        if products and (bools or _is_bool(builder.normalize(call))):
            call, products = self._apart(call, products), []
        result = builder.emit(call)
        if products and not _ROWS.search(name):
            self._from_product.add(result)
        elif bools and not _ROWS.search(name):
            self._from_bools.add(result)
        return result

    def _apart(self, call: Any, operands: list[Tensor]) -> Any:
        return substitute(call, {x: self._t.unfused(x) for x in operands})
