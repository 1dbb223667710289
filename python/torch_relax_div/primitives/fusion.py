"""Ends fusion where TVM's schedules would get it wrong. Those for a GPU have these faults:

- A product's schedule fails on an epilogue that slices or broadcasts the product.
- A sum's schedule fails if it takes a broadcast operand for the vector of a matrix-vector product.

MetaSchedule fails on an epilogue with a second operand that it does not inline.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, relax, tirx

from ..ir.emitter import Emitter
from ..ir.function import INJECTIVE, OPAQUE, collect
from ..ir.intrinsics import IF_THEN_ELSE, c_function
from ..ir.kernels import (
    broadcasts,
    inlined_loads,
    is_product,
    reads_in_place,
    reductions,
    unlike_copy,
    unlike_narrow_sum,
)
from ..ir.values import Tensor, is_tensor
from .marks import Scope
from .traits import Traits

_CALL_TIR = ir.Op.get("relax.call_tir")


@dataclass(frozen=True)
class _Upstream:
    """What TVM would fuse into the kernel that reads a tensor."""

    product: bool = False
    broadcast: bool = False
    loads: int = 1
    stays: bool = False  # MetaSchedule inlines no choice and no `exp`.


def _pattern(kernel: tirx.PrimFunc) -> int:
    annotated = relax.transform.AnnotateTIROpPattern()(tvm.IRModule({"kernel": kernel}))
    return int(annotated["kernel"].attrs["op_pattern"])


def _stays(kernel: tirx.PrimFunc) -> bool:
    calls = collect(kernel.body, ir.Call)
    is_barred = any(x.op.same_as(IF_THEN_ELSE) or c_function(x)[0] == "exp" for x in calls)
    return is_barred or bool(collect(kernel.body, tirx.Select))


def _through(kernel: tirx.PrimFunc, operands: Sequence[_Upstream]) -> _Upstream:
    pattern = kernel.attrs.get("op_pattern")
    if pattern == OPAQUE["op_pattern"] or reductions(kernel):
        return _Upstream(product=pattern != OPAQUE["op_pattern"] and is_product(kernel))
    numbers = range(len(operands))
    return _Upstream(
        pattern != INJECTIVE["op_pattern"]
        and any(operands[n].product and reads_in_place(kernel, n) for n in numbers),
        any(operands[n].broadcast or broadcasts(kernel, n) for n in numbers),
        inlined_loads(kernel, [x.loads for x in operands]) or 1,
        any(x.stays for x in operands) or _stays(kernel),
    )


class GuardedEmitter(Emitter):
    """Follows the chains that TVM would fuse, and puts a copy where one must end."""

    def __init__(self, builder: relax.BlockBuilder, scope: Scope):
        super().__init__(builder, scope.symbols)
        self.traits, self._upstream = Traits.current(), scope.upstream

    def analysable(self, kernel: tirx.PrimFunc) -> tirx.PrimFunc:
        if not self.traits.has_gpu_rules:
            return unlike_copy(kernel)
        if self.traits.names_sizes:
            return unlike_narrow_sum(unlike_copy(kernel))
        return super().analysable(kernel)

    def definition(self, x: Any) -> Any:
        return self.block_builder.lookup_binding(x) if isinstance(x, ir.Var) else None

    def kernel_of(self, call: Any) -> tuple[tirx.PrimFunc, list[Tensor]] | None:
        """The function of a `call_tir`, and its tensor operands."""
        if not (isinstance(call, ir.Call) and call.op.same_as(_CALL_TIR)):
            return None
        return self.block_builder.get()[call.args[0]], list(filter(is_tensor, call.args[1].fields))

    def _look_upstream(self, tensor: Tensor) -> _Upstream:
        known, waiting = self._upstream, [tensor]
        while waiting:
            x = waiting.pop()
            if x not in known and (made := self.kernel_of(self.definition(x))):
                kernel, operands = made
                unknown = [
                    y for y in operands if y not in known and self.kernel_of(self.definition(y))
                ]
                if unknown:
                    waiting += [x, *unknown]
                else:
                    known[x] = _through(kernel, [known.get(y, _Upstream()) for y in operands])
        return known.get(tensor, _Upstream())

    def apart(self, kernel: tirx.PrimFunc, operands: Sequence[Tensor]) -> list[Tensor]:
        """The operands, with a copy in place of each that must not be fused into the kernel."""
        if not self.traits.fuses or "op_pattern" in kernel.attrs:
            return list(operands)
        upstream, is_sum = list(map(self._look_upstream, operands)), bool(reductions(kernel))
        is_epilogue = not is_sum and any(x.product for x in upstream)
        is_bad = (
            is_epilogue and self.traits.has_gpu_rules and self._is_bad_epilogue(kernel, upstream)
        )

        def barrier(x: _Upstream) -> dict[str, int] | None:
            if is_sum:
                return OPAQUE if self.traits.has_gpu_rules and self._breaks_sum(kernel, x) else None
            if x.product:
                return INJECTIVE if is_bad else None
            return OPAQUE if is_epilogue and x.stays and self.traits.may_be_tuned else None

        return [self.copy(x, end) if end else x for x, end in zip(operands, map(barrier, upstream))]

    def _breaks_sum(self, kernel: tirx.PrimFunc, operand: _Upstream) -> bool:
        return operand.broadcast and len(reductions(kernel)) == 1 and not is_product(kernel)

    def _is_bad_epilogue(self, kernel: tirx.PrimFunc, operands: Sequence[_Upstream]) -> bool:
        moves = any(x.product and not reads_in_place(kernel, n) for n, x in enumerate(operands))
        return moves and _pattern(kernel) < INJECTIVE["op_pattern"]

    def bounded(self, kernel: tirx.PrimFunc, tensors: Sequence[Tensor]) -> tirx.PrimFunc:
        """It stays apart if inlining its operands would make too large an expression."""
        if not self.traits.fuses or "op_pattern" in kernel.attrs or is_product(kernel):
            return kernel
        loads = [self._look_upstream(x).loads for x in tensors]
        return kernel if inlined_loads(kernel, loads) is not None else kernel.with_attr(OPAQUE)

    def call_kernel(
        self, name: str, kernel: tirx.PrimFunc, tensors: Sequence[Tensor], *sizes_and_types: Any
    ) -> Any:
        kernel = self.bounded(kernel, tensors)
        return super().call_kernel(name, kernel, self.apart(kernel, tensors), *sizes_and_types)
