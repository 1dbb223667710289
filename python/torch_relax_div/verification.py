"""Compares a compiled program with eager, and finds the node where they part."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .capture import module as capture_module
from .capture.program import capture, default_dtype, leaves, operator_name
from .capture.source import location
from .compiler import build, choose_target, compile_exported
from .runtime.library import Library
from .translator.exported_program import ExportedProgramTranslator

# A float may differ by this share of its own magnitude and of its tensor's mean magnitude.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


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


def _difference(actual: Any, expected: Any, tolerance: float | None) -> str | None:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        if isinstance(actual, float) and isinstance(expected, float):
            return _difference(torch.tensor(actual), torch.tensor(expected), tolerance)
        return (
            None
            if type(actual) is type(expected) and actual == expected
            else f"got {actual!r}, eager gives {expected!r}"
        )
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        got, wanted = (f"{x.dtype} {list(x.shape)}" for x in (actual, expected))
        return f"got {got}, eager gives {wanted}"
    if expected.is_floating_point() and expected.numel():
        share = _TOLERANCES[expected.dtype] if tolerance is None else tolerance
        finite = expected.double().nan_to_num(0, 0, 0).abs()
        # Masks of about -1e38 must not pass for typical values.
        typical = finite.where(finite < torch.finfo(expected.dtype).max / 8, 0).mean().item()
        wrong = ~torch.isclose(
            actual.double(), expected.double(), share, share * typical, equal_nan=True
        )
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; at {list(at)} "
        f"got {actual[at].item()}, eager gives {expected[at].item()}"
    )


def _error(actual: Any, expected: Any) -> float:
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return 0.0
    if actual.shape != expected.shape or not actual.numel():
        return 0.0
    return (actual.cpu().double() - expected.cpu().double()).nan_to_num(0, 0, 0).abs().max().item()


def _cloned(tree: Any, device: torch.device | None = None) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().to(device, copy=True), tree)


def _first_divergence(
    exported: ExportedProgram, inputs: list[Any], target: Any, tolerance: float | None
) -> Difference | None:
    """Builds the program again with every tensor as an output, and runs the graph in eager."""
    program = capture(exported)
    translator = ExportedProgramTranslator()
    nodes = [
        node
        for node in program.graph_module.graph.nodes
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
    ]
    module = translator.translate_program(
        program, lambda _: [translator.env[node] for node in nodes]
    )
    native = build(module, target)
    arguments = _cloned([*inputs, *(weight.tensor for weight in program.state)], native.device)
    results = Library(native)(arguments)

    given = iter(_cloned(inputs, torch.device("cpu")))
    values: dict[fx.Node, Any] = {
        weight.node: weight.tensor for weight in (*program.state, *program.weights)
    }
    for node in program.user_inputs:
        is_passed = isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt)
        values[node] = next(given) if is_passed else node.meta.get("val")
    interpreter = fx.Interpreter(program.graph_module, garbage_collect_values=False)
    with torch.no_grad(), default_dtype(program.default_dtype):
        interpreter.run(initial_env=values, enable_io_processing=False)
    for node, actual in zip(nodes, results):
        if (detail := _difference(actual, interpreter.env[node], tolerance)) is not None:
            source = node.all_input_nodes[0] if node.target is operator.getitem else node
            return Difference(
                f"{node.name} ({operator_name(source.target)})", detail, location(source)
            )
    return None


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
    Integers must be equal. `tolerance` is relative, and by default suits each float dtype.
    """
    reference: torch.nn.Module
    if isinstance(model, ExportedProgram):
        exported, reference = model, model.module()
        if args is None and kwargs is None:
            args, kwargs = capture_module.examples(model)
    else:
        exported, reference = (
            capture_module.export(model, args, kwargs, dynamic_shapes),
            capture_module.as_module(model),
        )
    call = tuple(args or ()), kwargs or {}
    target = choose_target(target, exported)
    compiled = compile_exported(exported, model, target)
    ours, theirs = _cloned(call, compiled.device), _cloned(call)
    actual = compiled(*ours[0], **ours[1])
    # Eager runs on copies of the state, so that verifying changes nothing.
    named = dict(reference.named_buffers(remove_duplicate=False)) | dict(
        reference.named_parameters(remove_duplicate=False)
    )
    state = _cloned({name: named[name] for name in compiled.state if name in named})
    with torch.no_grad():
        expected = torch.func.functional_call(reference, state, *theirs)

    pairs = {
        f"{name}{pytree.keystr(path)}": (got, wanted)
        for name, got_tree, wanted_tree in (
            ("output", actual, expected),
            ("args", ours[0], theirs[0]),
            ("kwargs", ours[1], theirs[1]),
            ("state", {name: compiled.state[name] for name in state}, state),
        )
        for got, (path, wanted) in zip(
            leaves(got_tree), pytree.tree_leaves_with_path(wanted_tree), strict=True
        )
        if name == "output" or isinstance(wanted, torch.Tensor)
    }
    differences = [
        Difference(name, detail)
        for name, pair in pairs.items()
        if (detail := _difference(*pair, tolerance))
    ]
    first = (
        _first_divergence(
            exported, compiled.flat_inputs(*_cloned(call, compiled.device)), target, tolerance
        )
        if differences
        else None
    )
    return Verification(
        differences, first, max((_error(*pair) for pair in pairs.values()), default=0.0)
    )
