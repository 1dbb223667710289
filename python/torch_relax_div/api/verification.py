"""Compares a compiled program with eager, and finds the node where they part."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ..comparison import Reference, largest_error
from ..frontend.capture import module as capture_module
from ..frontend.capture.program import capture, default_dtype, operator_name
from ..frontend.capture.source import location
from ..frontend.exported_program import ExportedProgramTranslator
from ..runtime import with_torch
from ..runtime.library import Library
from .compiler import build, choose_target, compile_exports


@dataclass(frozen=True)
class Difference:
    what: str  # An output, an input or buffer that is written to, or a node.
    detail: str
    location: str | None = None

    def __str__(self) -> str:
        return f"{self.what}{f' at {self.location}' if self.location else ''}: {self.detail}"


@dataclass(frozen=True)
class Verification:
    differences: list[Difference]
    first_divergence: Difference | None
    largest_error: float  # The largest absolute one among the finite results.

    @property
    def matches(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.matches

    def __str__(self) -> str:
        if self.matches:
            return f"Matches eager PyTorch; the largest error is {self.largest_error:.3g}."
        lines = [
            "Differs from eager PyTorch:",
            *(f"  {difference}" for difference in self.differences),
        ]
        if self.first_divergence is None:
            return "\n".join(
                [
                    *lines,
                    "No node of the graph diverges: export may have changed the program.",
                ]
            )
        return "\n".join([*lines, "The first node that diverges:", f"  {self.first_divergence}"])


def _cloned(tree: Any, device: torch.device | None = None) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().to(device, copy=True), tree)


def _first_divergence(
    exported: ExportedProgram, inputs: list[Any], target: Any, tolerance: float
) -> Difference | None:
    """Builds the program again with every tensor as an output, and runs the graph in eager."""
    program = capture(exported)
    translator = ExportedProgramTranslator()
    nodes = [
        node
        for node in program.graph_module.graph.nodes
        if node.op == "call_function"
        and isinstance(node.meta.get("val"), torch.Tensor)
        and not node.meta["val"].is_complex()
    ]
    module = translator.translate_program(
        program, lambda _: [translator.env[node] for node in nodes]
    )
    native = build(module, *choose_target(target, exported))
    arguments = _cloned(
        [*inputs, *(weight.tensor for weight in program.state)], torch.device(native.device)
    )
    results = Library(native, with_torch)(arguments)

    def interpret() -> list[Any]:
        given = iter(_cloned(inputs, torch.device("cpu")))
        values: dict[fx.Node, Any] = {w.node: w.tensor for w in (*program.state, *program.weights)}
        for node in program.user_inputs:
            is_passed = isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt)
            values[node] = next(given) if is_passed else node.meta.get("val")
        interpreter = fx.Interpreter(program.graph_module, garbage_collect_values=False)
        with default_dtype(program.default_dtype):
            interpreter.run(initial_env=values, enable_io_processing=False)
        return [interpreter.env[node] for node in nodes]

    found = Reference(interpret, tolerance).differences(results[: len(nodes)])
    if not found:
        return None
    node = nodes[min(found)]
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    what = f"{node.name} ({operator_name(source.target)})"
    return Difference(what, found[min(found)], location(source))


def verify(
    model: Any,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    target: Any = None,
    tolerance: float | None = None,
) -> Verification:
    """Compiles a program and runs it beside eager. The result is true if they agree.

    An `ExportedProgram` runs on `args` and `kwargs` if they are given, or else on its own examples.
    Each element may differ by as much as rounding could move it, and a float by the relative
    `tolerance` beyond that.
    """
    eager: torch.nn.Module
    if isinstance(model, ExportedProgram):
        export, eager = capture_module.export(model, None, None, None), model.module()
        if args is None and kwargs is None:
            args, kwargs = capture_module.examples(model)
    else:
        export = capture_module.export(model, args, kwargs, dynamic_shapes)
        eager = capture_module.as_module(model)
    call = pytree.tree_map_only(np.ndarray, torch.tensor, (tuple(args or ()), kwargs or {}))
    compiled = compile_exports({"forward": (model, export)}, target)
    named = dict(eager.named_buffers(remove_duplicate=False))
    named |= eager.named_parameters(remove_duplicate=False)
    written = [name for name in compiled.state if name in named]

    def effects(output: Any, given: Any, state: Any) -> dict[str, Any]:
        trees = {"output": output, "args": given[0], "kwargs": given[1], "state": state}
        return {
            f"{name}{pytree.keystr(path)}": leaf
            for name, tree in trees.items()
            for path, leaf in pytree.tree_leaves_with_path(tree)
            if name == "output" or isinstance(leaf, torch.Tensor)
        }

    def run_eager() -> dict[str, Any]:
        """On copies of the state, so that verifying changes nothing."""
        given, state = _cloned(call), _cloned({name: named[name] for name in written})
        return effects(torch.func.functional_call(eager, state, *given), given, state)

    ours = _cloned(call, compiled.device)
    output = compiled(*ours[0], **ours[1])
    actual = effects(output, ours, {name: compiled.state[name] for name in written})
    reference = Reference(run_eager, tolerance or 0)
    names = list(reference.expected)
    differences = [
        Difference(names[at], text) for at, text in reference.differences(actual).items()
    ]
    first = None
    if differences:
        inputs = compiled.flat_inputs(*_cloned(call, compiled.device))
        first = _first_divergence(export.exported, inputs, target, tolerance or 0)
    errors = map(largest_error, actual.values(), reference.expected.values())
    return Verification(differences, first, max(errors, default=0.0))
