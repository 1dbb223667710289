"""Which converter or decomposition handles an operator."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..dtypes import CARRIERS
from .pairs import is_complex

Function = TypeVar("Function", bound=Callable[..., Any])

CONVERTERS: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
PRECONDITIONS: dict[Any, Callable[..., None]] = {}
REFUSALS: dict[Any, str] = {}
# For nodes with a complex operand or result. Their converters take and give `Pair`s.
COMPLEX_CONVERTERS: dict[Any, Callable[..., Any]] = {}
COMPLEX_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
STORED_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}  # For a dtype that is only stored.
FACTORISATIONS: dict[Any, Callable[..., Any]] = {}

_FOR_ANY_DTYPE = {
    torch.ops.aten.alias.default,
    torch.ops.aten.detach.default,
    torch.ops.aten.view.dtype,
    torch.ops.prims.view_of_dtype.default,
    torch.ops.aten._assert_tensor_metadata.default,
    torch.ops.higher_order.wrap_with_set_grad_enabled,
}

# Arguments that say where or how a tensor is stored, and never what it holds.
STORAGE_ARGUMENTS = frozenset({"device", "layout", "memory_format", "non_blocking", "pin_memory"})


def _overloads(operators: tuple[Any, ...]) -> list[Any]:
    """A packet such as `torch.ops.aten.add` stands for its overloads that write to nothing."""
    overloads: list[Any] = []
    for operator in operators:
        if isinstance(operator, torch.library.CustomOpDef):
            overloads.append(operator._opoverload)
        elif isinstance(operator, torch._ops.OpOverloadPacket):
            every = (getattr(operator, name) for name in operator.overloads())
            overloads += [overload for overload in every if not overload._schema.is_mutable]
        elif isinstance(operator, torch._ops.OperatorBase | str):  # A name need not be defined yet.
            overloads.append(operator)
        else:
            raise TypeError(f"expected an operator from torch.ops, got {operator!r}")
    return overloads


def _register(table: dict[Any, Any], operators: tuple[Any, ...]) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        table.update(dict.fromkeys(_overloads(operators), function))
        return function

    return add


def converter(*operators: Any) -> Callable[[Function], Function]:
    """Registers `function(translator, *arguments)`, which emits Relax for these operators.

    The arguments are those of the operator's schema, in order and with defaults filled in.
    """
    return _register(CONVERTERS, operators)


def decomposition(*operators: Any) -> Callable[[Function], Function]:
    """Registers a PyTorch function to translate in place of these operators.

    It is used where there is no converter, or the converter declines.
    """
    return _register(DECOMPOSITIONS, operators)


def complex_converter(*operators: Any) -> Callable[[Function], Function]:
    return _register(COMPLEX_CONVERTERS, operators)


def complex_decomposition(*operators: Any) -> Callable[[Function], Function]:
    return _register(COMPLEX_DECOMPOSITIONS, operators)


def stored_decomposition(*operators: Any) -> Callable[[Function], Function]:
    return _register(STORED_DECOMPOSITIONS, operators)


def matrix_converter(*operators: Any) -> Callable[[Function], Function]:
    """For both real and complex matrices."""

    def add(function: Function) -> Function:
        for table in (CONVERTERS, COMPLEX_CONVERTERS, FACTORISATIONS):
            _register(table, operators)(function)
        return function

    return add


def converter_for(operator: Any, values: list[Any]) -> Any:
    """`values` are the recorded operands and results."""
    if has_stored_dtype(values):
        return CONVERTERS[operator] if operator in _FOR_ANY_DTYPE else None
    return registered(COMPLEX_CONVERTERS if any(map(is_complex, values)) else CONVERTERS, operator)


def decomposition_for(operator: Any, values: list[Any]) -> Any:
    stored = has_stored_dtype(values) and STORED_DECOMPOSITIONS.get(operator)
    paired = any(map(is_complex, values)) and COMPLEX_DECOMPOSITIONS.get(operator)
    return stored or paired or registered(DECOMPOSITIONS, operator)


def has_stored_dtype(values: list[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and x.dtype in CARRIERS for x in values)


def registered(table: dict[Any, Any], operator: Any) -> Any:
    return table.get(operator) or table.get(str(operator))


def precondition(*operators: Any) -> Callable[[Function], Function]:
    """Registers `function(translator, *positional)`, which checks what export does not."""
    return _register(PRECONDITIONS, operators)


def refuse(reason: str, *operators: Any) -> None:
    REFUSALS.update(dict.fromkeys(_overloads(operators), reason))
