"""Operators that move elements. TVM's own fail on some dynamic sizes, dtypes and fill values."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import relax, tirx

from ..ir.emitter import Emitter
from ..ir.scalar import Scalar, Size, index, replaced
from ..ir.values import Tensor, dtype_of, rank_of, shape_of
from ..ir.windows import is_inside
from .lowering import Lowering, as_in_tvm, lowers

R = relax.op

_MOST_CONCATENATED = 8

lowers("reshape", "permute_dims", "strided_slice", "broadcast_to")(as_in_tvm)


@lowers("take")
def take(e: Lowering, call: Any, x: Tensor, positions: Any) -> Tensor | None:
    """One position that is known is a view."""
    known, axis = e.contents(positions), call.attrs.axis
    if known is None or known.shape != (1,) or axis is None or call.attrs.mode != "fast":
        return None
    return e.generate(
        "select",
        shape_of(call),
        lambda at, v: v(*replaced(at, axis % len(at), index(int(known)))),
        x,
    )


@lowers("concat")
def concat(e: Lowering, call: Any, operands: Any) -> Tensor | None:
    """TVM's kernel tries the operands in turn for each element, in one nested expression."""
    if not isinstance(operands, relax.Tuple) or len(operands.fields) <= _MOST_CONCATENATED:
        return None
    pieces, axis = list(operands.fields), call.attrs.axis
    groups = (
        pieces[at : at + _MOST_CONCATENATED] for at in range(0, len(pieces), _MOST_CONCATENATED)
    )
    return e.emit(R.concat([e.emit(R.concat(x, axis)) if x[1:] else x[0] for x in groups], axis))


@lowers("flip")
def flip(e: Lowering, call: Any, x: Tensor) -> Tensor:
    axis, shape = int(call.attrs.axis) % rank_of(x), shape_of(x)
    return e.generate(
        "flip", shape, lambda at, v: v(*replaced(at, axis, shape[axis] - 1 - at[axis])), x
    )


def tiled(e: Emitter, x: Tensor, shape: list[Size]) -> Tensor:
    def wrapped(i: Scalar, size: Size) -> Scalar:
        # TVM fails to lower the floored remainder of a huge literal.
        return (
            tirx.truncmod(i, index(size)) if isinstance(size, int) and size >= 2**31 else i % size
        )

    return e.generate(
        "tile", shape, lambda at, v: v(*map(wrapped, at[len(at) - rank_of(x) :], shape_of(x))), x
    )


lowers("tile")(lambda e, call, x: tiled(e, x, shape_of(call)))


def padded(
    e: Emitter, x: Tensor, shape: list[Size], before: Sequence[Size], fill: Tensor
) -> Tensor:
    """A negative width crops."""
    axes = [
        a
        for a in range(len(shape))
        if not (e.symbols.equal(before[a], 0) and e.symbols.equal(shape[a], shape_of(x)[a]))
    ]

    def element(at: list[Scalar], v: Any, outside: Any) -> Scalar:
        source = [i - width for i, width in zip(at, before)]
        inside = is_inside((source[a] for a in axes), (shape_of(x)[a] for a in axes))
        return tirx.if_then_else(inside, v(*source), outside())

    return e.generate("pad", shape, element, x, fill)


@lowers("nn.pad")
def pad(e: Lowering, call: Any, x: Tensor) -> Tensor | None:
    if call.attrs.pad_mode != "constant":
        return None
    before, fill = (
        list(map(int, call.attrs.pad_width))[::2],
        e.scalar(call.attrs.pad_value, dtype_of(x)),
    )
    return padded(e, x, shape_of(call), before, fill)


def _triangle(e: Lowering, _call: Any, x: Tensor, k: Scalar, *, lower: bool) -> Tensor:
    def is_kept(at: list[Scalar]) -> Scalar:
        return at[1] - at[0] <= k if lower else at[1] - at[0] >= k

    return e.where(e.generate("triangle", shape_of(x)[-2:], is_kept), x, e.scalar(0, dtype_of(x)))


lowers("tril")(partial(_triangle, lower=True))
lowers("triu")(partial(_triangle, lower=False))


@lowers("gather_elements")
def gather(e: Lowering, call: Any, x: Tensor, positions: Tensor) -> Tensor:
    """The positions are known to be in range."""
    axis = int(call.attrs.axis) % rank_of(x)
    return e.generate(
        "gather", shape_of(call), lambda at, v, i: v(*replaced(at, axis, i(*at))), x, positions
    )


@lowers("arange")
def arange(e: Lowering, call: Any, start: Scalar, _end: Scalar, step: Scalar) -> Tensor | None:
    """TVM's would be a constant, which a caller could write to."""
    if dtype_of(call).is_floating_point:
        return None
    return e.cast(
        e.generate("arange", shape_of(call), lambda at: start + at[0] * step), dtype_of(call)
    )
