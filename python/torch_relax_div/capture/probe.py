"""Finds the calls that export accepts and eager refuses, such as subtracting a bool."""

from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from ..errors import EagerRaises
from .program import recorded

_SCALARS = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.Tensor, (value.dtype, value.ndim)
    return type(value), _SCALARS.get(type(value), value)


def _stand_in(description: tuple[type, Any]) -> Any:
    kind, value = description
    if kind is torch.Tensor:
        return torch.ones((1,) * value[1], dtype=value[0], device="cpu")
    return value


@lru_cache(maxsize=4096)
def _complaint(operator: OpOverload, args: tuple, kwargs: tuple) -> str | None:
    try:
        operator(*map(_stand_in, args), **{name: _stand_in(value) for name, value in kwargs})
    except RuntimeError as error:
        # A zero divisor is an error of the call, not of the program: the input may be empty.
        return None if "ZeroDivisionError" in str(error) else str(error).partition("\n")[0]
    return None


def probe(node: fx.Node) -> None:
    """Runs an elementwise node in eager on one element, and raises if eager does."""
    if not isinstance(node.target, OpOverload) or torch.Tag.pointwise not in node.target.tags:
        return
    args, kwargs = recorded((node.args, node.kwargs))
    if any(isinstance(value, list) for value in (*args, *kwargs.values())):
        return
    named = tuple(
        (name, _describe(value)) for name, value in kwargs.items() if name != "memory_format"
    )
    complaint = _complaint(node.target, tuple(map(_describe, args)), named)
    if complaint is not None:
        raise EagerRaises(f"eager PyTorch raises: {complaint}")
