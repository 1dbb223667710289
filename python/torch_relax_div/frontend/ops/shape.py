"""Views and copies that rearrange elements. A Relax tensor is a value, so they are alike."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from tvm import ir, tirx

from ...ir.scalar import (
    clamp,
    in_range,
    index,
    maximum,
    minimum,
    product,
    replaced,
    select,
    static,
)
from ...ir.values import constant, literal_value
from ...primitives.movement import padded, tiled
from ..conformance import bind_symbol
from ._prelude import (
    Operand,
    R,
    Scalar,
    Size,
    Tensor,
    Translator,
    Unsupported,
    aten,
    axis_of,
    converter,
    decomposition,
    dtype_of,
    is_empty,
    is_static,
    numel_of,
    precondition,
    prims,
    rank_of,
    shape_of,
)
from .scatter import scatter_into


@converter(aten.alias.default, aten.clone.default, aten.contiguous.default, aten.detach.default)
@converter(aten.lift_fresh_copy.default, aten.lift_fresh.default, aten.alias_copy.default)
@converter(aten.resolve_conj.default, aten.resolve_neg.default, prims.view_of.default)
@converter(aten.conj_physical.default, aten._conj_physical.default, aten._lazy_clone.default)
def identity(t: Translator, x: Tensor) -> Tensor:
    return x


@converter(
    aten._to_copy.default, aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other
)
@converter(aten.type_as.default, prims.convert_element_type.default)
def to(t: Translator, x: Operand, *_dtype_and_copy: Any) -> Tensor:
    return t.scalar(x, t.result_dtype())


@converter(aten.copy.default)
def copy(t: Translator, destination: Tensor, source: Operand) -> Tensor:
    source, shape = t.scalar(source, dtype_of(destination)), shape_of(destination)
    extra = max(rank_of(source) - len(shape), 0)
    return t.broadcast_to(t.reshape(source, shape_of(source)[extra:]), shape)


@converter(
    aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.view_copy.default
)
@converter(
    aten.flatten.using_ints, aten.unflatten.int, aten.view_as.default, aten.reshape_as.default
)
@converter(aten.unsqueeze.default, aten._reshape_alias.default, prims.squeeze.default)
@converter(prims.split_dim.default, prims.collapse_view.default, prims.reshape.default)
def reshape(t: Translator, x: Tensor, *_new_shape: Any) -> Tensor:
    shape = t.result_shape()
    t.checks.require_equal(
        numel_of(x), product(shape), "the new shape has another number of elements"
    )
    return t.reshape(x, shape)


@converter(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(t: Translator, x: Tensor, dims: int | list[int] | None = None) -> Tensor:
    chosen = range(rank_of(x)) if dims is None else [dims] if isinstance(dims, int) else dims
    for size in (shape_of(x)[dim] for dim in chosen if rank_of(x)):
        if not isinstance(size, int):
            t.checks.assume(size != 1, "squeeze was exported for a dimension that is not 1")
    return t.reshape(x, t.result_shape())


@converter(aten.expand.default, aten.expand_as.default, aten.broadcast_to.default)
def expand(t: Translator, x: Tensor, *_new_shape: Any) -> Tensor:
    return t.broadcast_to(x, t.result_shape())


@converter(prims.broadcast_in_dim.default)
def broadcast_in_dim(t: Translator, x: Tensor, shape: list[Size], dims: list[int]) -> Tensor:
    sizes = dict(zip(dims, shape_of(x)))
    return t.broadcast_to(t.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@converter(aten.permute.default, prims.transpose.default)
def permute(t: Translator, x: Tensor, dims: list[int]) -> Tensor:
    return t.permute(x, [axis_of(x, dim) for dim in dims])


@converter(aten.transpose.int)
def transpose(t: Translator, x: Tensor, first: int, second: int) -> Tensor:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return t.permute(x, [swap.get(axis, axis) for axis in range(rank_of(x))])


@converter(aten.t.default)
def matrix_transpose(t: Translator, x: Tensor) -> Tensor:
    return transpose(t, x, 0, -1)


def narrow(
    t: Translator, x: Tensor, axis: int, start: Size, length: Size, step: Size = 1
) -> Tensor:
    """`length` elements along an axis, which the caller knows to be there."""
    shape = replaced(shape_of(x), axis, length)
    if is_empty(shape):
        return t.empty(shape, dtype_of(x))
    if t.has_shape(x, shape):
        return x
    if is_static([start, length, step, shape_of(x)[axis]]):
        end = start + (length - 1) * step + 1
        return t.emit(R.strided_slice(x, [axis], [start], [end], [step], assume_inbound=True))
    return t.generate(
        "slice", shape, lambda at, v: v(*replaced(at, axis, start + at[axis] * step)), x
    )


def _slice_range(
    t: Translator, size: Size, start: Size | None, end: Size | None, step: Size
) -> tuple[Size, Size]:
    """The first position and the length of a Python slice."""

    def resolve(position: Size) -> Size:
        if isinstance(position, int) and abs(position) >= 2**62:
            return size if position > 0 else 0
        if t.symbols.proves(position < 0):
            position = position + size
        elif not t.symbols.proves(position >= 0):
            position = select(position < 0, position + size, position)
        return t.symbols.simplify(clamp(position, 0, size))

    first, last = resolve(0 if start is None else start), size if end is None else resolve(end)
    t.checks.require(step > 0, "slice step must be positive", "ValueError")
    return first, t.symbols.simplify((maximum(last - first, 0) + step - 1) // step)


@converter(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(
    t: Translator, x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    axis = axis_of(x, dim)
    first, length = _slice_range(t, shape_of(x)[axis], start, end, step)
    recorded = t.node.meta["val"].shape[axis]
    if isinstance(recorded, int) or t.symbols.knows(recorded.node.expr):
        assumed = t.symbols.value(recorded)
        t.checks.require_equal(length, assumed, "the slice is not as long as it was at export")
        length = assumed
    _bind_offset(t, axis, first)
    return narrow(t, x, axis, first, length, step)


def _bind_offset(t: Translator, axis: int, first: Size) -> None:
    """Torch makes up a symbol for the storage offset of a view that starts where the data says."""
    source, offset = t.node.all_input_nodes[0].meta["val"], t.node.meta["val"].storage_offset()
    if isinstance(offset, torch.SymInt) and not t.symbols.knows(offset.node.expr):
        base, stride = map(t.symbols.value, (source.storage_offset(), source.stride(axis)))
        bind_symbol(t, offset, base + first * stride, "the offset of a view")


def _position(t: Translator, position: Size, size: Size) -> Size:
    text = (
        f"index {position} is out of range"
        if isinstance(position, int)
        else "an index is out of range"
    )
    t.checks.require(position >= -size, text, "IndexError")
    t.checks.require(position < size, text, "IndexError")
    if isinstance(position, int):
        return position + size if position < 0 else position
    return t.symbols.simplify(select(position < 0, position + size, position))


@converter(aten.select.int, aten.select_copy.int)
def select_(t: Translator, x: Tensor, dim: int, position: Size) -> Tensor:
    axis = axis_of(x, dim)
    first = _position(t, position, shape_of(x)[axis])
    _bind_offset(t, axis, first)
    if isinstance(first, int):  # Unlike a slice, it has a gradient in TVM.
        return t.reshape(
            t.emit(R.take(x, constant(torch.tensor([first], device="cpu")), axis)), t.result_shape()
        )
    return t.reshape(narrow(t, x, axis, first, 1), t.result_shape())


@converter(aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.split.sizes)
@converter(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def split(t: Translator, x: Tensor, _sizes: Any, dim: int) -> list[Tensor]:
    axis = axis_of(x, dim)
    lengths = [t.symbols.value(piece.shape[axis]) for piece in t.node.meta["val"]]
    t.checks.require_equal(sum(lengths), shape_of(x)[axis], "the split sizes do not add up")
    for length in lengths:
        t.checks.assume(length >= 0, "a split size is negative")
    return [narrow(t, x, axis, *piece) for piece in zip(accumulate(lengths, initial=0), lengths)]


@converter(aten.unbind.int)
def unbind(t: Translator, x: Tensor, dim: int) -> list[Tensor]:
    count = len(t.node.meta["val"])
    return [t.reshape(narrow(t, x, axis_of(x, dim), i, 1), t.result_shape()) for i in range(count)]


def concatenate(t: Translator, tensors: Sequence[Tensor], axis: int) -> Tensor:
    shape = shape_of(tensors[0])
    tensors = [t.assume_shape(x, replaced(shape, axis, shape_of(x)[axis])) for x in tensors]
    return tensors[0] if len(tensors) == 1 else t.emit(R.concat(tensors, axis))


@converter(aten.cat.default, aten.concat.default, prims.cat.default)
def cat(t: Translator, tensors: list[Tensor], dim: int) -> Tensor:
    present = [t.cast(x, t.result_dtype()) for x in tensors if not is_empty(shape_of(x))]
    return concatenate(t, present, axis_of(present[0], dim))


@converter(aten.stack.default)
def stack(t: Translator, tensors: list[Tensor], dim: int) -> Tensor:
    axis = dim % (rank_of(tensors[0]) + 1)
    shape = replaced(t.result_shape(), axis, 1)
    return cat(
        t, [t.reshape(t.assume_shape(x, shape_of(tensors[0])), shape) for x in tensors], axis
    )


@converter(aten.flip.default, prims.rev.default)
def flip(t: Translator, x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims if rank_of(x) else ():
        x = t.emit(R.flip(x, axis_of(x, dim)))
    return x


@converter(aten.roll.default)
def roll(t: Translator, x: Tensor, shifts: list[Size], dims: list[int]) -> Tensor:
    if not dims or not rank_of(x):
        return t.reshape(roll(t, t.reshape(x, [numel_of(x)]), shifts, [0]), shape_of(x))
    shape, moves = shape_of(x), [0] * rank_of(x)
    for shift, dim in zip(shifts, dims):
        moves[dim] = (moves[dim] + shift) % maximum(shape[dim], 1)

    def element(at: list[Scalar], v: Any) -> Scalar:
        steps = zip(at, moves, shape)
        return v(
            *(i if static(k) == 0 else i - k + select(i < k, index(n), 0) for i, k, n in steps)
        )

    return t.generate("roll", shape, element, x)


@converter(aten.repeat.default)
def repeat(t: Translator, x: Tensor, repeats: list[Size]) -> Tensor:
    return (
        t.emit(R.tile(x, repeats))
        if repeats and is_static(repeats)
        else tiled(t, x, t.result_shape())
    )


@converter(aten.unfold.default)
def unfold(t: Translator, x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if rank_of(x) == 0:
        return t.reshape(x, t.result_shape())
    axis = axis_of(x, dim)
    t.checks.require(size <= shape_of(x)[axis], "the window of unfold is larger than the input")

    def element(at: list[Scalar], v: Any) -> Scalar:
        return v(*replaced(at[:-1], axis, at[axis] * step + at[-1]))

    return t.generate("unfold", t.result_shape(), element, x)


@converter(aten.diagonal.default)
def diagonal(t: Translator, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    starts = {axis_of(x, first): max(-offset, 0), axis_of(x, second): max(offset, 0)}
    for axis, start in starts.items():
        t.checks.assume(
            start + t.result_shape()[-1] <= shape_of(x)[axis], "the diagonal is too long"
        )

    def element(at: list[Scalar], v: Any) -> Scalar:
        others = iter(at)
        return v(*(at[-1] + starts[a] if a in starts else next(others) for a in range(rank_of(x))))

    return t.generate("diagonal", t.result_shape(), element, x)


@precondition(aten.constant_pad_nd.default, aten.pad.default)
def require_enough_to_crop(t: Translator, x: Tensor, widths: list[Size], *_options: Any) -> None:
    for size, before, after in zip(shape_of(x)[::-1], widths[::2], widths[1::2]):
        left = size + minimum(before, 0) + minimum(after, 0)
        t.checks.require(left >= 0, "a negative padding is longer than the input")


@converter(aten.constant_pad_nd.default)
def constant_pad(t: Translator, x: Tensor, widths: list[Size], value: Operand) -> Tensor:
    fill, shape = t.checked_scalar(value, dtype_of(x)), shape_of(x)
    if is_empty(shape):
        return t.broadcast_to(fill, t.result_shape())
    pairs = [*widths, *[0] * (2 * len(shape) - len(widths))]  # The last axis comes first.
    number = literal_value(fill)
    if (
        number is None
        or float(number) != number
        or not is_static(widths)
        or min(pairs, default=-1) < 0
    ):
        return padded(t, x, t.result_shape(), pairs[-2::-2], fill)
    in_order = [width for pair in zip(pairs[-2::-2], pairs[::-2]) for width in pair]
    result = t.emit(R.nn.pad(x, in_order, "constant", float(number)))
    if number == 0:
        t.zero_padded[result] = x, widths
    return result


@converter(aten.pad.default)
def pad(t: Translator, x: Tensor, widths: list[Size], mode: str, value: float | None) -> Tensor:
    if mode != "constant":
        raise Unsupported(f"{mode} padding cannot be decomposed")
    return constant_pad(t, x, widths, 0 if value is None else value)


def _overwrite(t: Translator, x: Tensor, new: Tensor, axis: int, start: Size, step: Size) -> Tensor:
    if is_empty(shape_of(new)):
        return x
    length = shape_of(new)[axis]
    new = t.assume_shape(t.cast(new, dtype_of(x)), replaced(shape_of(x), axis, length))
    if isinstance(x, ir.Var) and t.block_builder.lookup_binding(x) is None:
        # It is an argument, which a scatter can change in place.
        axes = range(rank_of(x))
        return scatter_into(
            t, x, new, axes, [], lambda at: replaced(at, axis, start + at[axis] * step)
        )

    def element(at: list[Scalar], old: Any, v: Any) -> Scalar:
        offset = at[axis] - start
        inside = tirx.all(in_range(offset, length * step), index(offset % step).equal(0))
        return tirx.if_then_else(inside, v(*replaced(at, axis, offset // step)), old(*at))

    return t.generate("overwrite", shape_of(x), element, x, new)


@converter(aten.slice_scatter.default)
def slice_scatter(
    t: Translator,
    x: Tensor,
    new: Tensor,
    dim: int,
    start: Size | None,
    end: Size | None,
    step: Size,
) -> Tensor:
    axis = axis_of(x, dim)
    first, length = _slice_range(t, shape_of(x)[axis], start, end, step)
    t.checks.require_equal(length, shape_of(new)[axis], "the source does not fit the slice")
    return _overwrite(t, x, new, axis, first, step)


@converter(aten.select_scatter.default)
def select_scatter(t: Translator, x: Tensor, new: Tensor, dim: int, position: Size) -> Tensor:
    axis, shape = axis_of(x, dim), shape_of(x)
    new = t.reshape(t.broadcast_to(new, shape[:axis] + shape[axis + 1 :]), replaced(shape, axis, 1))
    return _overwrite(t, x, new, axis, _position(t, position, shape[axis]), 1)


converter(aten.tril.default)(lambda t, x, k: t.emit(R.tril(x, k)))
converter(aten.triu.default)(lambda t, x, k: t.emit(R.triu(x, k)))


@decomposition(aten.diagonal_scatter.default)
def diagonal_scatter(
    x: torch.Tensor, new: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> torch.Tensor:
    on_diagonal = torch.diag_embed(torch.ones_like(new, dtype=torch.bool), offset, dim1, dim2)
    spread = torch.diag_embed(new.to(x.dtype), offset, dim1, dim2)
    # `diag_embed` is square; a negative width crops it.
    widths = [
        w for axis in reversed(range(x.ndim)) for w in (0, x.shape[axis] - spread.shape[axis])
    ]
    return torch.where(
        aten.constant_pad_nd(on_diagonal, widths), aten.constant_pad_nd(spread, widths), x
    )
