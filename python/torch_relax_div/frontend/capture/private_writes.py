"""Writes that nothing else can see, as in `relu_(conv(x))`.

They need no functionalisation, which would trace the whole program again.
"""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _is_preservable_cia_op
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from .probe import recorded

aten = torch.ops.aten

_ELEMENTWISE = (
    *("add", "sub", "mul", "clamp", "relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish"),
    *("sigmoid", "tanh", "hardtanh", "hardswish", "hardsigmoid"),
)
_WITHOUT_WRITE = {getattr(aten, f"{name}_"): getattr(aten, name) for name in _ELEMENTWISE}
# Their results share memory with nothing. A schema does not say so of a composite operator.
_FRESH = {
    *_WITHOUT_WRITE.values(),
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_transpose2d, aten.linear, aten.matmul),
    *(aten.batch_norm, aten.group_norm, aten.layer_norm, aten.max_pool2d, aten.cat, aten.sym_size),
}
_RELABELLING = aten.alias, aten.dropout, aten.contiguous  # They may give their operand itself.


def _packet(node: Any) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _fits(operand: Any, written: torch.Tensor) -> bool:
    if not isinstance(operand, torch.Tensor):
        return True
    sizes = zip(reversed(operand.shape), reversed(written.shape))
    is_alike = operand.dtype == written.dtype and operand.ndim <= written.ndim
    return is_alike and all(
        statically_known_true(a == b) or statically_known_true(a == 1) for a, b in sizes
    )


def _is_unseen(written: Any, reader: fx.Node) -> bool:
    """Whether nothing after `reader` reads its memory."""
    is_own = _packet(written) in _FRESH or (
        _packet(written) in _RELABELLING
        and len(written.args[0].users) == 1
        and _is_unseen(written.args[0], written)
    )
    return is_own and all(x < reader and _packet(x) in _FRESH for x in written.users if x != reader)


def _is_private(node: fx.Node) -> bool:
    fake, operands = recorded(node.args[0]), recorded(node.all_input_nodes)
    is_float = _is_unseen(node.args[0], node) and fake.is_floating_point()
    return is_float and all(_fits(x, fake) for x in operands)


def is_hidden_view(node: fx.Node, mode: FakeTensorMode) -> bool:
    """Whether it may share memory with an operand, as `einsum` can, though its schema denies it."""
    target: Any = node.target
    if _packet(node) in (None, *_FRESH) or not _is_preservable_cia_op(target):
        return False
    args, kwargs = recorded((node.args, node.kwargs))
    unbound = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
    with mode, enable_python_dispatcher(), unbound:
        results = target(*args, **kwargs)
    given, made = (
        {x.untyped_storage() for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)}
        for values in ((args, kwargs), results)
    )
    return not given.isdisjoint(made)


def without_private_writes(module: fx.GraphModule) -> fx.GraphModule:
    """A copy, with those writes as plain operators."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if _packet(node) in _WITHOUT_WRITE and _is_private(node):
            node.target = getattr(_WITHOUT_WRITE[_packet(node)], node.target._overloadname)
        elif node.target is aten.dropout_.default and node.args[2:] == (False,):
            node.target = aten.dropout.default
    return fx.GraphModule(module, graph)
