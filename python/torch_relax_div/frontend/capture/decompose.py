"""Traces one node into simpler ones, with torch's decompositions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

from .probe import recorded
from .program import mutates


@cache
def torch_decomposition(operator: OpOverload) -> Callable[..., Any] | None:
    """A composite operator's own body, which is what eager runs, or else torch's rewrite of it."""
    if operator._can_decompose():
        return operator.decompose
    return decomposition_table.get(operator)


def without_mkldnn() -> AbstractContextManager[None]:
    """With it, some decompositions end in its own opaque operators."""
    return torch.backends.mkldnn.flags(False, None, None, None)


def _has_effect(node: fx.Node) -> bool:
    """A draw that nothing reads has none, since our stream is not eager's anyway."""
    return node.target is torch.ops.aten._linalg_check_errors.default or node.is_impure(
        impure_random=False
    )


def trace(node: fx.Node, decomposition: Callable[..., Any], mode: FakeTensorMode) -> fx.GraphModule:
    """A functional graph that computes `node` from `node.all_input_nodes`."""
    inputs, owner = node.all_input_nodes, node.graph.owning_module
    attributes = {x: attrgetter(str(x.target))(owner) for x in inputs if x.op == "get_attr"}
    subgraphs = {x: value for x, value in attributes.items() if isinstance(value, fx.GraphModule)}

    def call(*values: Any) -> Any:
        given: Any = dict(zip(inputs, values)) | subgraphs
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        # FX freezes its lists, and some decompositions write to theirs.
        result = decomposition(*(list(x) if isinstance(x, list) else x for x in args), **kwargs)
        if result is NotImplemented:
            raise NotImplementedError("torch does not decompose these arguments")
        return tuple(result) if isinstance(result, tuple) else result  # Not a named tuple.

    with (
        mode,
        enable_python_dispatcher(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        without_mkldnn(),
    ):
        # Two nodes can hold one fake tensor, and tracing tells its inputs apart by identity.
        values = [None if x in subgraphs else recorded(x) for x in inputs]
        values = [v.detach() if isinstance(v, torch.Tensor) else v for v in values]
        graph = make_fx(call)(*values)
        if any(map(mutates, graph.graph.nodes)):
            graph = make_fx(dispatch_functionalize(call, FunctionalTensorMode()))(*values)
    graph.graph.eliminate_dead_code(_has_effect)
    return graph
