"""Operators that look at a tensor's memory: its strides, or the bits of its elements."""

from typing import Any

import torch
from torch import fx

from ...ir.scalar import maximum, product
from ..pairs import Pair, from_parts, parts_of
from ..registry import complex_converter
from ._prelude import (
    Size,
    Tensor,
    Translator,
    Unsupported,
    aten,
    converter,
    dtype_of,
    is_empty,
    numel_of,
    prims,
    shape_of,
)
from .scatter import scatter_into
from .shape import concatenate, narrow


def _storage_owner(node: fx.Node) -> fx.Node:
    """The node whose memory `node` is a view of."""
    storage = node.meta["val"].untyped_storage()
    while node.all_input_nodes:
        parent = node.all_input_nodes[0]
        fakes = (
            parent.meta["val"]
            if isinstance(parent.meta["val"], list | tuple)
            else [parent.meta["val"]]
        )
        if not any(isinstance(x, torch.Tensor) and x.untyped_storage() is storage for x in fakes):
            break
        node = parent
    return node


def _memory_order(t: Translator, fake: Any) -> list[int]:
    """The axes from the outermost in memory, for a tensor that fills its memory exactly."""
    if isinstance(fake, torch.Tensor) and t.symbols.value(fake.storage_offset()) == 0:
        order, sizes = list(fake.dim_order()), t.sizes(fake)
        if all(
            sizes[axis] == 1
            or t.symbols.equal(
                t.symbols.value(fake.stride(axis)), product(sizes[a] for a in order[at + 1 :])
            )
            for at, axis in enumerate(order)
        ):
            return order
    raise Unsupported("it reads the memory behind a view whose base is not in the graph")


def _offsets(
    t: Translator, shape: list[Size], strides: list[Size], offset: Size, limit: Size
) -> Any:
    last = offset + sum(maximum(size - 1, 0) * stride for size, stride in zip(shape, strides))
    for value in (offset, *strides):
        t.checks.require(value >= 0, "as_strided takes no negative offset or stride")
    t.checks.require(last < limit, "as_strided reaches outside the tensor's memory")
    return lambda at: offset + sum(i * stride for i, stride in zip(at, strides))


@complex_converter(aten.as_strided.default, prims.as_strided.default, aten.as_strided_copy.default)
@converter(aten.as_strided.default, prims.as_strided.default, aten.as_strided_copy.default)
def as_strided(
    t: Translator, x: Tensor, shape: list[Size], strides: list[Size], offset: Size | None
) -> Any:
    source = t.node.args[0]
    assert isinstance(source, fx.Node)
    if offset is None:
        offset = t.symbols.value(source.meta["val"].storage_offset())
    owner = _storage_owner(source)
    order = _memory_order(t, owner.meta["val"])
    if owner.meta["val"].dtype is not source.meta["val"].dtype:
        raise Unsupported("it reads the memory of a tensor of another dtype")
    if any(node.meta["val"].is_conj() or node.meta["val"].is_neg() for node in (owner, source)):
        raise Unsupported("it reads the memory behind a lazy conjugate; call resolve_conj() first")
    parts = [t.reshape(t.permute(y, order), [numel_of(y)]) for y in parts_of(t.env[owner])]
    locate = _offsets(t, shape, strides, offset, numel_of(parts[0]))
    return from_parts(
        [t.generate("as_strided", shape, lambda at, flat: flat(locate(at)), y) for y in parts]
    )


@converter(aten.as_strided_scatter.default, prims.as_strided_scatter.default)
def as_strided_scatter(
    t: Translator,
    x: Tensor,
    new: Tensor,
    shape: list[Size],
    strides: list[Size],
    offset: Size | None,
) -> Tensor:
    order = _memory_order(t, t.node.all_input_nodes[0].meta["val"])
    ordered = t.permute(x, order)
    if is_empty(shape):
        return x
    locate = _offsets(t, shape, strides, offset or 0, numel_of(x))
    memory, new = t.reshape(ordered, [numel_of(x)]), t.broadcast_to(t.cast(new, dtype_of(x)), shape)
    memory = scatter_into(t, memory, new, [], [], lambda at: [locate(at)])
    return t.permute(
        t.reshape(memory, shape_of(ordered)), [order.index(a) for a in range(len(order))]
    )


@converter(aten.resize.default)
def resize(t: Translator, x: Tensor, shape: list[Size]) -> Tensor:
    """Torch leaves new elements uninitialised; here they are zero."""
    order = _memory_order(t, t.node.all_input_nodes[0].meta["val"])
    pieces = [
        t.reshape(t.permute(x, order), [numel_of(x)]),
        t.full([product(shape)], 0, dtype_of(x)),
    ]
    present = [piece for piece in pieces if not is_empty(shape_of(piece))]
    return t.reshape(narrow(t, concatenate(t, present, 0), 0, 0, product(shape)), shape)


complex_converter(aten.resize.default)(
    lambda t, z, shape: Pair(*(resize(t, x, shape) for x in parts_of(z)))
)
complex_converter(aten.as_strided_scatter.default, prims.as_strided_scatter.default)(
    lambda t, z, new, *view: Pair(
        *(as_strided_scatter(t, *pair, *view) for pair in zip(parts_of(z), parts_of(new)))
    )
)
