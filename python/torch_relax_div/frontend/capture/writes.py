"""Writes that torch's tracing turns into another result than eager's.

It undoes `unfold` by its gradient, which zeroes whatever lies in no window. It undoes `expand` by
`base + sum(new - base)`, which rounds, and makes NaN of inf.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...errors import Refusal, UnsupportedOperatorError
from .probe import call_nodes, recorded
from .source import location

aten = torch.ops.aten

_EXPANDS = {aten.expand.default, aten.expand_as.default, aten.broadcast_to.default}
_EXPANDS_IN_DYNAMO = ("expand", "expand_as", "broadcast_to", torch.broadcast_to)
_REASONS = {
    "unfold": "torch cannot trace a write if the windows leave elements out or overlap",
    "expand": "torch cannot turn a write into a result without rounding it",
}


def _refusal(view: str) -> UnsupportedOperatorError:
    reason = f"{_REASONS[view]}; write to the tensor itself, or to a slice"
    return UnsupportedOperatorError(
        [Refusal(f"aten.{view}.default", reason, "a write through it", "")]
    )


@contextmanager
def refusing_overlaps() -> Iterator[None]:
    """Torch raises this even if the elements that are written lie in one window each."""
    try:
        yield
    except RuntimeError as error:
        if "While executing unfold, functionalization" not in str(error):
            raise
        raise _refusal("unfold") from error


def _is_same_size(a: Any, b: Any) -> bool:
    return statically_known_true(recorded(a).numel() == recorded(b).numel())


def _unfolds_with_gaps(graph_module: fx.GraphModule) -> int:
    nodes = (x for x in call_nodes(graph_module) if x.target is aten.unfold_backward.default)
    return sum(not _is_same_size(x, x.args[0]) for x in nodes)


def _added_differences(graph_module: fx.GraphModule) -> list[tuple[fx.Node, Any]]:
    """Each `base + sum(new - base)` of floats, with its `new`."""
    found = []
    for node in call_nodes(graph_module):
        if (
            node.target in (aten.add.Tensor, aten.add_.Tensor)
            and recorded(node).is_floating_point()
        ):
            base, term = node.args
            while getattr(term, "target", None) in (
                aten.view.default,
                aten.sum.dim_IntList,
                aten.sum.default,
            ):
                term = term.args[0]  # type: ignore[union-attr]
            if (
                isinstance(term, fx.Node)
                and term.target is aten.sub.Tensor
                and term.args[1] is base
            ):
                found.append((node, term.args[0]))
    return found


def _writes_what_it_expands(original: fx.GraphModule) -> bool:
    nodes = [x for x in call_nodes(original) if isinstance(x.meta.get("val"), torch.Tensor)]
    is_write = [hasattr(x.target, "_schema") and x.target._schema.is_mutable for x in nodes]
    written = {recorded(x).untyped_storage() for x, writes in zip(nodes, is_write) if writes}
    return any(x.target in _EXPANDS and recorded(x).untyped_storage() in written for x in nodes)


def require_fitting_writes(original: fx.GraphModule) -> None:
    """Export lets an operand add dimensions to the tensor that is written to."""
    for node in call_nodes(original):
        target: Any = node.target
        if (
            torch.Tag.pointwise in getattr(target, "tags", ())
            and target._schema.is_mutable
            and target is not aten.copy_.default
        ):
            written, *others = (x for x in recorded(node.args) if isinstance(x, torch.Tensor))
            if any(x.ndim > written.ndim for x in others):
                reason = "eager PyTorch raises: an operand has more dimensions than the result"
                raise UnsupportedOperatorError(
                    [Refusal(str(target), reason, location(node), node.name)]
                )


def mend_writes(original: fx.GraphModule, functional: fx.GraphModule) -> None:
    """Changes the functional form of an exported graph, or raises."""
    if _unfolds_with_gaps(functional) > _unfolds_with_gaps(original):
        raise _refusal("unfold")
    found, own = _added_differences(functional), _added_differences(original)
    if len(found) > len(own) and _writes_what_it_expands(original):
        if own or not all(_is_same_size(node, new) for node, new in found):
            raise _refusal("expand")
        for node, new in found:
            node.target, node.args = aten.reshape_as.default, (new, node.args[0])
        functional.recompile()


def require_faithful_writes(from_dynamo: fx.GraphModule, functional: fx.GraphModule) -> None:
    """Dynamo's graph does not say which differences are the program's own, so none is mended."""
    if _unfolds_with_gaps(functional):
        raise _refusal("unfold")
    views = (
        x.meta["example_value"]
        for x in from_dynamo.graph.nodes
        if x.target in _EXPANDS_IN_DYNAMO and x.op != "placeholder"
    )
    if _added_differences(functional) and any(x.is_inference() or x._version for x in views):
        raise _refusal("expand")
