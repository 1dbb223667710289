"""Exports a module or a function, and reads off how it is called."""

import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _IntWrapper
from torch.utils import _pytree as pytree

from ...dtypes import tvm_name
from ...runtime.signature import Dimension, Input, Signature
from ...runtime.with_torch import leaves_by_path
from .layouts import LayoutCalls, input_layouts, reads_memory
from .program import TRANSLATION_LOCK, Program
from .recurrent import shapes_at_once
from .small_sizes import Assumption, watching_sizes

_PLAIN = (bool, int, float, str, type(None))


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]):
        super().__init__()
        # Export reads the signature, which a builtin such as `torch.relu` lacks.
        is_builtin = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
        self.forward = (
            (lambda *args, **kwargs: function(*args, **kwargs)) if is_builtin else function
        )


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    if not callable(model):
        raise TypeError(
            f"expected a module, a function or an ExportedProgram, got {type(model).__name__}"
        )
    return _Function(model)


@dataclass(frozen=True)
class Export:
    """An exported program, and what was seen of its Python code that the graph does not show."""

    exported: ExportedProgram
    assumptions: list[Assumption]
    layouts: dict[str, dict[str, Any]]


@contextmanager
def _quietly() -> Iterator[None]:
    """Export both prints and logs its failures."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@shapes_at_once()
def _trace(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any], shapes: Any) -> Export:
    with watching_sizes() as assumptions:
        exported = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    calls = LayoutCalls()
    if reads_memory(exported.graph_module):
        with calls:
            exported = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    return Export(exported, assumptions, input_layouts(exported, calls.reads_strides))


def export(model: Any, args: Any, kwargs: dict[str, Any] | None, dynamic_shapes: Any) -> Export:
    if isinstance(model, ExportedProgram):
        if args is not None or kwargs is not None or dynamic_shapes is not None:
            raise TypeError("an ExportedProgram takes no example arguments or dynamic_shapes")
        return Export(model, [], input_layouts(model, reads_strides=False))
    if args is None and kwargs is None:
        raise TypeError("give example arguments, as in compile(model, (x,))")
    if not isinstance(args, tuple | list | None):
        raise TypeError(f"args must be a tuple of example arguments, got {type(args).__name__}")
    # Export would take a tensor that is given twice for one input.
    args, kwargs = pytree.tree_map_only(
        (torch.Tensor, np.ndarray), _own_copy, (tuple(args or ()), kwargs or {})
    )
    with TRANSLATION_LOCK:
        return _trace(as_module(model), args, kwargs or {}, dynamic_shapes)


def export_flat(model: Any, like: ExportedProgram, inputs: list[Any], shapes: list[Any]) -> Export:
    """Exports again, with another example and dynamic shape for each of the flat inputs."""
    collection = torch.export.ShapesCollection()
    inputs = [
        _IntWrapper(x) if isinstance(x, int) and shape else x for x, shape in zip(inputs, shapes)
    ]
    for x, shape in zip(inputs, shapes):
        if shape:
            collection[x] = shape
    module, (args, kwargs) = as_module(model), pytree.tree_unflatten(inputs, like.call_spec.in_spec)
    dynamic_shapes = collection.dynamic_shapes(module, args, kwargs)
    args, kwargs = pytree.tree_map_only(_IntWrapper, lambda x: x.val, (args, kwargs))
    with TRANSLATION_LOCK, _quietly():  # The caller asked for no such export, and it may fail.
        return _trace(module, args, kwargs, dynamic_shapes)


def examples(exported: ExportedProgram) -> tuple[tuple, dict[str, Any]]:
    if exported.example_inputs is None:
        raise ValueError("the exported program holds no example inputs")
    return exported.example_inputs


def _own_copy(value: Any) -> torch.Tensor:
    return (
        torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value.detach().clone()
    )


def _dimension(program: Program, size: Any) -> int | Dimension:
    if isinstance(size, int) or size.node.expr.is_Integer:
        return int(size)
    lower, upper = program.size_range(size.node.expr)
    return Dimension(str(size.node.expr), lower or 0, upper)


def signature(program: Program, export: Export, model: Any) -> Signature:
    """Only `model`, if it is not exported, tells the order and defaults of keyword arguments."""
    exported = export.exported
    args, kwargs = pytree.tree_unflatten(program.user_inputs, exported.call_spec.in_spec)
    recorded = exported.module_call_graph[0].signature
    names = (recorded and recorded.forward_arg_names) or [f"argument{i}" for i in range(len(args))]
    positional, defaults = list(names[: len(args)]), {}
    if not isinstance(model, ExportedProgram):
        parameters = inspect.signature(as_module(model).forward).parameters.values()
        declared = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        positional += declared[len(positional) :]
        defaults = {p.name: p.default for p in parameters if type(p.default) in _PLAIN}

    paths = {}
    for name, value in [*zip(positional, args), *kwargs.items()]:
        paths.update({node: path for path, node in leaves_by_path(name, value).items()})
    inputs = []
    for node in program.user_inputs:
        fake = node.meta.get("val")
        if isinstance(fake, torch.Tensor):
            shape = [_dimension(program, size) for size in fake.shape]
            is_mutated, layout = node in program.mutations, export.layouts.get(node.name)
            if is_mutated and layout and layout["needs"] == "memory":
                layout = layout | {"needs": "both"}
            inputs.append(
                Input(
                    paths[node], tvm_name(fake.dtype), shape, is_mutated=is_mutated, layout=layout
                )
            )
        elif isinstance(fake, torch.SymInt):
            lower, upper = program.size_range(fake.node.expr)
            inputs.append(
                Input(
                    paths[node],
                    integer=Dimension(
                        str(fake.node.expr), -(2**63) if lower is None else lower, upper
                    ),
                )
            )
        else:
            inputs.append(Input(paths[node], value=fake))
    return Signature(inputs, positional, defaults)
