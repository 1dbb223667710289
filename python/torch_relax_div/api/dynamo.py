"""`torch.compile(model, backend="relax_div")`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx

from ..backends import target_for_device
from ..errors import Refusal, UnsupportedOperatorError
from ..frontend.capture.autograd import through_autograd
from ..frontend.capture.partition import partition
from ..frontend.capture.program import capture_graph, leaves
from ..frontend.exported_program import ExportedProgramTranslator
from ..runtime import with_torch
from ..runtime.library import Library
from ..runtime.memory import unaliased
from .compiler import build


class FallbackWarning(UserWarning):
    """Some operators run in eager, between the compiled parts."""


def _compile_part(part: fx.GraphModule, runtime_checks: bool) -> Callable[..., list[Any]]:
    program = capture_graph(part)
    fakes = leaves([node.meta.get("val") for node in part.graph.nodes])
    devices = {x.device for x in fakes if isinstance(x, torch.Tensor)} or {torch.device("cpu")}
    device = max(devices, key=lambda device: device.type != "cpu")
    translator = ExportedProgramTranslator(runtime_checks=runtime_checks)
    translator.has_eager_beside_it = True
    module = translator.translate_program(program)
    library = Library(build(module, target_for_device(device), device), with_torch, alignment=1)
    is_passed = [
        isinstance(node.meta["val"], torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
        for node in program.user_inputs
    ]
    # What runs next was traced with eager's strides, and may take views that depend on them.
    results = [node.meta["val"] for node in part.graph.output_node().all_input_nodes]
    layouts = [(x.dim_order(), x.device) if isinstance(x, torch.Tensor) else None for x in results]

    def compiled_part(*inputs: Any) -> list[Any]:
        arguments = [
            x.to(device) if isinstance(x, torch.Tensor) else x
            for x, passed in zip(inputs, is_passed)
            if passed
        ]
        outputs = unaliased(with_torch, library(arguments), arguments)
        return [
            x if layout is None else _laid_out(x, *layout) for x, layout in zip(outputs, layouts)
        ]

    return compiled_part


def _laid_out(x: torch.Tensor, order: tuple[int, ...], device: torch.device) -> torch.Tensor:
    if x.device == device and x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=device).copy_(x)


def _compile_graph(graph: fx.GraphModule, fallback: bool, runtime_checks: bool) -> fx.GraphModule:
    refusals: dict[Refusal, None] = {}

    @contextmanager
    def collecting_refusals() -> Iterator[None]:
        try:
            yield
        except UnsupportedOperatorError as error:
            if not fallback:
                raise
            refusals.update(dict.fromkeys(error.refusals))

    def compile_or_keep(part: fx.GraphModule) -> Callable[..., Any]:
        with collecting_refusals():  # A part can lack what its sizes are computed from.
            return _compile_part(part, runtime_checks=runtime_checks)
        return lambda *inputs: part(*inputs)

    with collecting_refusals():
        return partition(graph, set(), partial(_compile_part, runtime_checks=runtime_checks))
    compiled = partition(graph, {refusal.node for refusal in refusals}, compile_or_keep)
    if refusals:
        message = f"{UnsupportedOperatorError(refusals)}\nThey run in eager PyTorch."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return compiled


def relax_div(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    """The backend. `options={"fallback": False}` makes an unsupported operator an error.

    There is nothing to tune, so all of `torch.compile`'s modes give the same code.
    """
    if mode not in (modes := torch._inductor.list_mode_options()):
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(modes)}")
    settings: dict[str, Any] = {"fallback": True, "runtime_checks": True}
    if unknown := (options or {}).keys() - settings.keys():
        raise ValueError(f"unknown option {min(unknown)!r}; the options are {', '.join(settings)}")
    settings |= options or {}
    try:
        return through_autograd(module, example_inputs, partial(_compile_graph, **settings))
    except UnsupportedOperatorError as error:  # One that torch cannot trace rightly.
        if not settings["fallback"]:
            raise
        warnings.warn(
            f"{error}\nIts whole graph runs in eager PyTorch.", FallbackWarning, stacklevel=2
        )
        return module.forward
