"""Translates several programs into one module, in which they share their weights and state."""

import copy
from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch
import tvm
from torch.export import ExportedProgram

from ..errors import TranslationError
from .capture import module as capture_module
from .capture.module import Export
from .capture.program import TRANSLATION_LOCK, Program, Weight, capture
from .variants import renamed, translated, with_variants


def _with_method_as_forward(model: Any, name: str) -> torch.nn.Module:
    """A module of the same submodules and buffers, so that they have the same names."""
    method = getattr(type(model), name, None)
    if not isinstance(model, torch.nn.Module) or not callable(method):
        raise TypeError(
            f"args must be a tuple of example arguments, or a dict from the names of a module's "
            f"methods to such tuples; {type(model).__name__} has no method {name!r}"
        )
    if name == "forward":
        return model
    other, base = copy.copy(model), type(model)

    @wraps(method)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        original = copy.copy(self)  # The method may call the real `forward`.
        original.__class__ = base
        return method(original, *args, **kwargs)

    other.__class__ = type(base.__name__, (base,), {"forward": forward})
    return other


def export_entry_points(
    model: Any, args: Any, kwargs: Any, dynamic_shapes: Any
) -> dict[str, tuple[Any, Export]]:
    """For each: what was exported, and the result of that."""
    if isinstance(model, Mapping):
        models = dict(model)
    elif isinstance(args, Mapping) and not isinstance(model, ExportedProgram):
        models = {name: _with_method_as_forward(model, name) for name in args}
    else:
        return {"forward": (model, capture_module.export(model, args, kwargs, dynamic_shapes))}
    options = [x or {} for x in (args, kwargs, dynamic_shapes)]
    if not models or not all(isinstance(x, Mapping) and x.keys() <= models.keys() for x in options):
        raise TypeError(f"give args, kwargs and dynamic_shapes by entry point: {list(models)}")
    return {
        name: (one, capture_module.export(one, *(x.get(name) for x in options)))
        for name, one in models.items()
    }


def _is_same(a: Weight, b: Weight) -> bool:
    first, second = (x.tensor.detach().contiguous().view(-1).view(torch.uint8) for x in (a, b))
    is_alike = (a.tensor.shape, a.tensor.dtype) == (b.tensor.shape, b.tensor.dtype)
    return is_alike and torch.equal(first, second)


def _sharing_state(programs: list[Program]) -> list[Program]:
    """What one writes to is state for all. It is known by its name."""
    state = {x.name: x for program in programs for x in program.state}
    owners = {x.tensor.data_ptr(): x.name for x in state.values() if x.tensor.numel()}
    for program in programs if len(programs) > 1 else ():
        for x in (*program.state, *program.weights):
            if x.name in state and not _is_same(x, state[x.name]):
                raise TranslationError(f"the entry points have different buffers named {x.name}")
            other = owners.get(x.tensor.data_ptr(), x.name)
            if other != x.name and x.node.users:
                raise TranslationError(f"the entry points call one buffer {x.name} and {other}")
    return [program.with_state(state.keys()) for program in programs]


def translate_entry_points(
    exports: Mapping[str, tuple[Any, Export]], runtime_checks: bool
) -> tuple[tvm.IRModule, dict[str, Program]]:
    """The module, and the programs in order by the names of their functions."""
    with TRANSLATION_LOCK:
        programs = _sharing_state([capture(x.exported) for _, x in exports.values()])
    # The last keeps the name that each is translated under.
    names = [*(f"entry{n}" for n in range(len(programs) - 1)), "main"]
    module, last = tvm.IRModule(), None
    for name, program, (model, export) in zip(names, programs, exports.values()):
        last = translated(program, runtime_checks, module, last)
        module = with_variants(model, export, last, name)
        module = module if name == "main" else renamed(module, name)
    return module, dict(zip(names, programs))
