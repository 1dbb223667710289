"""The emitter of a converter: it knows its node, checks sizes at run time, and tags its kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from tvm import relax, tirx

from ..dtypes import CARRIERS
from ..errors import Refused
from ..ir.emitter import Emitter
from ..ir.function import INJECTIVE, OPAQUE
from ..ir.kernels import inlined_loads, reads_in_place, reductions
from ..ir.scalar import Scalar, Size
from ..ir.symbolic import Symbols
from ..ir.tags import Aten, tag_of
from ..ir.values import Operand, Tensor, constant, is_symbolic, is_tensor, shape_of
from .capture.program import Program, leaves, schema_arguments
from .checks import Checks
from .pairs import Pair


def _tag(node: fx.Node) -> Aten:
    is_operator = hasattr(node.target, "_schema")
    arguments = schema_arguments(node.target, node.args, node.kwargs) if is_operator else {}
    known = {
        name: value
        for name, value in arguments.items()
        if all(isinstance(x, bool | int | float | str | None) for x in leaves(value))
    }
    return Aten(str(node.target) if is_operator else node.name, known)


class NodeEmitter(Emitter):
    program: Program
    node: fx.Node  # The node that is being converted.

    def __init__(self, runtime_checks: bool):
        super().__init__(relax.BlockBuilder(), Symbols())
        self.checks = Checks(self, runtime_checks)
        self.example_sizes: dict[Scalar, Scalar] = {}
        self.zero_padded: dict[Tensor, tuple[Tensor, list[int]]] = {}  # As `F.pad`'s arguments.
        self._loads: dict[Tensor, int] = {}

    def sizes(self, fake: torch.Tensor) -> list[Size]:
        return [self.symbols.value(size) for size in fake.shape]

    def weight(self, tensor: torch.Tensor) -> Tensor:
        if tensor.is_complex():
            return Pair(self.weight(tensor.real), self.weight(tensor.imag))
        return super().weight(
            tensor.view(CARRIERS[tensor.dtype]) if tensor.dtype in CARRIERS else tensor
        )

    def result_shape(self, position: int = 0) -> list[Size]:
        """The shape that torch recorded for a result of the current node."""
        return self.sizes(leaves(self.node.meta["val"])[position])

    def result_dtype(self, position: int = 0) -> torch.dtype:
        return leaves(self.node.meta["val"])[position].dtype

    def checked_scalar(self, value: Operand, dtype: torch.dtype) -> Tensor:
        """Like `scalar`, for the operators that refuse a number that does not fit."""
        if is_tensor(value) or is_symbolic(value):
            return self.scalar(value, dtype)
        try:
            return constant(torch.scalar_tensor(value, dtype=dtype, device="cpu"))
        except RuntimeError as error:
            raise Refused(f"eager PyTorch raises: {error}") from error

    def assume_shape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        for actual, assumed in zip(shape_of(x), shape, strict=True):
            self.checks.require_equal(actual, assumed, "two sizes that must be equal differ")
        return super().assume_shape(x, shape)

    def call_kernel(
        self, name: str, kernel: tirx.PrimFunc, tensors: Sequence[Tensor], *sizes_and_types: Any
    ) -> Any:
        """No lowering sees it, so it states its pattern: only a plain map may join a product."""
        loads = inlined_loads(kernel, [self._loads.get(x, 1) for x in tensors])
        if "op_pattern" in kernel.attrs or loads is None or reductions(kernel):
            kernel, loads = kernel.with_attr(OPAQUE), 1
        elif len(tensors) > 1 or (tensors and not _is_plain_map(kernel)):
            kernel = kernel.with_attr(INJECTIVE)
        if tag_of(kernel) is None and hasattr(self, "node"):
            kernel = kernel.with_attr(_tag(self.node).attrs())
        result = super().call_kernel(name, kernel, tensors, *sizes_and_types)
        self._loads[result] = loads
        return result


def _is_plain_map(kernel: tirx.PrimFunc) -> bool:
    ends = kernel.params[0], kernel.params[-1]
    return reads_in_place(kernel, 0) and all(str(x.ty.dtype) != "bool" for x in ends)
