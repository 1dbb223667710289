"""Holds every converter's result to the arity, dtype and shape that torch recorded."""

from typing import Any

import sympy
import torch
from tvm import ir, relax, tirx

from ..dtypes import CARRIERS, COMPLEX, SUPPORTED, carrier, tvm_name
from ..errors import TranslationError, Unsupported
from ..ir.function import substitute
from ..ir.scalar import Scalar, Size, index
from ..ir.symbolic import SYMBOLIC
from ..ir.values import Tensor, is_symbolic, is_tensor, shape_of
from .capture.program import leaves
from .emitter import NodeEmitter
from .pairs import Pair, from_parts, is_complex, parts_of


def require_supported(value: Any) -> None:
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
        raise Unsupported("sparse and nested tensors are not translated")
    if isinstance(value, torch.Tensor) and value.dtype is torch.complex32:
        raise Unsupported(
            "torch.complex32 is experimental, and eager lacks most of its CPU kernels"
        )
    if isinstance(value, torch.Tensor) and value.dtype not in (*SUPPORTED, *COMPLEX, *CARRIERS):
        raise Unsupported(f"{value.dtype} is not translated")


def bind_symbol(t: NodeEmitter, recorded: Any, actual: Scalar, what: str) -> None:
    """If `recorded` holds a symbol that has no value yet, solves `recorded == actual` for it."""
    if not isinstance(recorded, SYMBOLIC):
        return
    expression = recorded.node.expr
    unknown = [symbol for symbol in expression.free_symbols if symbol not in t.symbols.values]
    if len(unknown) != 1:
        return
    symbol, value = unknown[0], index(actual)
    if isinstance(recorded, torch.SymBool):  # Torch spells a symbolic bool as `symbol == 1`.
        value = value.astype("int64")
    elif expression != symbol:
        offset, scale = expression.subs(symbol, 0), sympy.diff(expression, symbol)
        if not (scale.is_Integer and scale > 0):
            return
        value = (value - t.symbols.translate(offset)) // int(scale)
    t.symbols.values[symbol] = value
    lower, upper = t.program.size_range(symbol)
    if lower is None and upper is None:
        return
    low, high = (expression.subs(symbol, bound) for bound in (lower or 0, upper or 0))
    if lower is not None:
        t.checks.require(value >= lower, f"{what} must be at least {low}", "ValueError")
    if upper is not None:
        t.checks.require(value <= upper, f"{what} must be at most {high}", "ValueError")
    if isinstance(value, ir.Var) and lower is not None and not t.checks.conditional:
        t.symbols.assume_range(value, lower, upper)


def bind_offsets(t: NodeEmitter, recorded: Any, decomposed: Any) -> None:
    """A view that starts where the data says has one symbol for that in each of two graphs."""
    for outer, inner in zip(leaves(recorded), leaves(decomposed)):
        if isinstance(outer, torch.Tensor) and isinstance(outer.storage_offset(), torch.SymInt):
            offset = inner.storage_offset()
            if isinstance(offset, int) or t.symbols.knows(offset.node.expr):
                value = t.symbols.value(offset)
                bind_symbol(t, outer.storage_offset(), value, "the offset of a view")


def _differ(t: NodeEmitter, a: Size, b: Size) -> bool:
    """Whether two sizes differ for the example inputs."""
    gap = t.symbols.analyzer.simplify(substitute(index(a) - index(b), t.example_sizes))
    return isinstance(gap, tirx.IntImm) and gap.value != 0


def _conform_tensor(t: NodeEmitter, value: Tensor, recorded: torch.Tensor) -> Tensor:
    def mismatch() -> TranslationError:
        got = value.ty if isinstance(value, ir.Expr) else repr(value)
        return TranslationError(
            f"the converter of {t.node.target} gave {got}, but torch recorded "
            f"{tvm_name(recorded.dtype)} of shape {list(recorded.shape)}, at {t.checks.location}"
        )

    if not is_tensor(value) or str(value.ty.dtype) != tvm_name(carrier(recorded.dtype)):
        raise mismatch()
    if value.ty.ndim not in (recorded.ndim, -1):
        raise mismatch()
    if not isinstance(value.ty.shape, relax.ShapeExpr):
        sizes = [t.symbols.new_size("size") for _ in recorded.shape]
        value = t.block_builder.match_cast(value, relax.TensorType(sizes, value.ty.dtype))
    for size, actual in zip(recorded.shape, shape_of(value)):
        bind_symbol(t, size, actual, "a size that depends on the data")
    shape = t.sizes(recorded)
    if t.has_shape(value, shape):
        return value
    if any(_differ(t, actual, size) for actual, size in zip(shape_of(value), shape)):
        raise mismatch()
    return t.assume_shape(value, shape)


def conform(t: NodeEmitter, value: Any, recorded: Any) -> Any:
    """`value` if it is what torch recorded. A mismatch raises; it is never repaired."""
    if isinstance(value, ir.Expr) and not (is_symbolic(value) or isinstance(value, ir.Var)):
        value = value if isinstance(value, ir.GenericConst) else t.emit(value)
    if isinstance(recorded, torch.Tensor):
        if isinstance(value, Pair) != is_complex(recorded):
            raise Unsupported("this operator is translated for real numbers only")
        return from_parts([_conform_tensor(t, x, recorded) for x in parts_of(value)])
    if isinstance(recorded, list | tuple):
        if isinstance(value, ir.Expr) and isinstance(value.ty, relax.TupleType):
            value = [t.emit(value[i]) for i in range(len(value.ty.fields))]
        if not isinstance(value, list | tuple) or len(value) != len(recorded):
            count = len(value) if isinstance(value, list | tuple) else 1
            raise TranslationError(
                f"the converter of {t.node.target} gave {count} results, but torch recorded "
                f"{len(recorded)}, at {t.checks.location}"
            )
        return [conform(t, *pair) for pair in zip(value, recorded)]
    if recorded is None:
        return None
    bind_symbol(t, recorded, value, "a scalar read from a tensor")
    if isinstance(recorded, torch.SymInt | int) and not isinstance(recorded, bool):
        t.checks.require_equal(value, t.symbols.value(recorded), "a scalar breaks an assertion")
    return value
