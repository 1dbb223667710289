"""Products whose operands are both narrow, for the instructions in `microkernels`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import DataType, tirx
from tvm_ffi import StructuralKey

from ....ir.function import substitute
from ....ir.scalar import Scalar, Size, ceil_div, literal, product, unravel
from ..microkernels import Dot, packed_word
from .builder import Graph
from .compose import Composer
from .formula import value_dtype
from .nodes import Map, Node, Reader, Reduce, Source
from .padding import Frame
from .sizes import same_shape
from .weights import Format, NarrowWeight, lies_in, panels, tensor_of

_LONGEST_SUM = 1 << 15  # Of products of bytes, which int32 then holds.
_FEWEST_FLUSHED = 1 << 12  # Weights. Eager too takes subnormals for 0, except in small products.


@dataclass(frozen=True)
class _Narrow:
    """An operand as `(codes - zero) * scale`."""

    node: Node
    codes: Node
    read: Callable[[Reader, list[Scalar]], Scalar]  # A code, by the operand's position.
    is_in_order: bool  # Whether that is the code's own position.
    zero: Node | None = None
    scale: Node | None = None


def _narrow(graph: Graph, node: Node, channel: int | None) -> _Narrow | None:
    """Its scale may vary along that axis alone."""
    composer = Composer(lambda x: x.is_view)
    axes = [composer.axis(size) for size in node.shape]
    composer.compose(node, axes)
    (source, at), *others = composer.leaves.values()
    if others:
        return None
    if source in graph.dequantized:
        codes, scale, zero, axis = graph.dequantized[source]
        is_by_channel = channel is not None and at[axis].same_as(axes[channel])
        is_by_channel = is_by_channel and source.shape[axis] == node.shape[channel or 0]
        if (scale.shape or zero.shape) and not is_by_channel:
            return None
    elif (
        isinstance(source, Map)
        and source.is_cast
        and same_shape(source.shape, source.accesses[0].operand.shape)
    ):
        codes, scale, zero = source.accesses[0].operand, None, None
    else:
        return None

    def read(reader: Reader, position: list[Scalar]) -> Scalar:
        return reader.read(codes, [substitute(i, dict(zip(axes, position))) for i in at])

    return _Narrow(node, codes, read, source is node, zero, scale)


def _is_quantized(weight: Node) -> bool:
    """Its codes then stay as narrow as they are."""
    if len(weight.shape) != 2:
        return False
    composer = Composer(lambda _: True)
    composer.compose(weight, list(map(composer.axis, weight.shape)))
    return any("int" in x.dtype for x, _ in composer.leaves.values())


def _lies_in(node: Node | None, low: int, high: int) -> bool:
    """Whether a zero point is known to."""
    if isinstance(node, Source) and node.is_constant:
        return lies_in(low, high, tensor_of(node))
    return node is None


class DotProduct:
    """The weight's depth comes as a list of sizes, whose last is padded to whole words."""

    def __init__(
        self, graph: Graph, dot: Dot, left: _Narrow, right: _Narrow, channel: int, result: str
    ):
        self._graph, self.dot, self._left, self._right = graph, dot, left, right
        self._channel, self._result = channel, result
        # What is added to the left codes, to bring them into the instruction's range.
        shifts = {("int8", "uint8"): 128, ("uint8", "int8"): -128}
        self._shift = shifts.get((left.codes.dtype, dot.left), 0)

    @staticmethod
    def of(
        graph: Graph, a: Node, b: Node, channel: int, dtype: str, is_padded: bool = False
    ) -> "DotProduct | None":
        """`channel` is the axis of `b` that is not summed."""
        right = _narrow(graph, b, channel) if b.is_constant else None
        left = right and _narrow(graph, a, None)
        dot = right and graph.machine.dot(right.codes.dtype)
        if not (left and right and dot and _lies_in(right.zero, 0, 0)):
            return None
        if dot.total == "float32":
            fits = left.codes.dtype == dot.left and dtype == dot.total
            fits &= b.numel >= _FEWEST_FLUSHED and not _is_quantized(b)
        else:
            is_quantized = (
                bool(left.scale and right.scale) and b.numel <= b.shape[channel] * _LONGEST_SUM
            )
            fits = left.codes.dtype in ("int8", "uint8") and (dtype == "int32" or is_quantized)
            low = -128 if left.codes.dtype == "int8" else 0
            fits &= not is_padded or _lies_in(left.zero, low, low + 255)  # It fills the padding.
        return DotProduct(graph, dot, left, right, channel, dtype) if fits else None

    def whole(self, depth: int) -> int:
        return ceil_div(depth, self.dot.steps) * self.dot.steps

    def _zero(self, reader: Reader) -> Scalar:
        zero = self._left.zero
        return literal(0, self.dot.total) if zero is None else reader.read(zero, [])

    def staged(self, left: Node, shape: list[Size], before: list[int], order: list[int]) -> Node:
        """The left operand as the instruction reads it, padded to that shape."""

        def shifted(code: Scalar) -> Scalar:
            code = code.astype(self.dot.total)
            return (code + self._shift if self._shift else code).astype(value_dtype(self.dot.left))

        codes = self._left.codes
        is_ready = codes.dtype == self.dot.left and self._left.is_in_order
        if is_ready and same_shape(shape, codes.shape) and codes.long_axes[-1:] == order[-1:]:
            return codes

        def make() -> Node:
            inner = Map(
                "narrow", left.shape, self.dot.left, lambda r, at: shifted(self._left.read(r, at))
            )
            inner.is_view = inner.is_cast = False
            frame = Frame(self._graph.add(inner), shape, before, lambda r: shifted(self._zero(r)))
            return self._graph.add(frame.stored(order))

        return self._graph.once((left, self.dot, *before, StructuralKey(shape)), make)

    def weight(
        self, right: Node, depth: list[int], columns: int, width: int, locate: Callable[..., Any]
    ) -> NarrowWeight:
        """`locate` gives the position in `right` of a step's indices and a column."""
        dot, padded = self.dot, [*depth[:-1], self.whole(depth[-1])]

        def code(reader: Reader, flat: Scalar, column: Scalar) -> Scalar:
            step = unravel(flat, padded)
            return reader.choose(
                step[-1] < depth[-1],
                lambda: self._right.read(reader, locate(step, column)).astype(dot.total),
                lambda: literal(0, dot.total),
            )

        def word(reader: Reader, line: Scalar, column: Scalar) -> Scalar:
            codes = [code(reader, line * dot.steps + n, column) for n in range(dot.steps)]
            return packed_word(codes, dot.weight).astype(dot.word)

        def decode(packed: Scalar, n: int) -> Scalar:
            bits, wide = DataType(dot.weight).bits, packed.astype("int32")
            if dot.weight == "bfloat16":
                return tirx.reinterpret("float32", wide & -0x10000 if n else wide << 16)
            return wide << 32 - bits * (n + 1) >> 32 - bits

        def make() -> NarrowWeight:
            shape = [ceil_div(columns, width), product(padded) // dot.steps, width]
            words = panels(self._graph, shape, dot.word, columns, word)
            form = Format(bool, dot.word, dot.steps, decode=decode)
            return NarrowWeight(form, words, [], product(padded), lambda value, _: value)

        return self._graph.once((right, width, dot), make)

    def weight_codes(self) -> Node:
        codes = Map("codes", self._right.node.shape, self._right.codes.dtype, self._right.read)
        return self._graph.add(codes)

    def _weight_sums(self) -> Node:
        """Of each channel's codes."""
        shape, axis = self._right.node.shape, self._channel

        def code(reader: Reader, at: list[Scalar]) -> Scalar:
            position = [*at[1 : axis + 1], at[0], *at[axis + 1 :]]
            return self._right.read(reader, position).astype("int32")

        rule = [*shape[:axis], *shape[axis + 1 :]], tirx.Add, literal(0, "int32")
        return self._graph.add(Reduce("sum", [shape[axis]], "int32", code, False, *rule))

    def finished(self, sums: Node, channel: int) -> Node:
        """The product, from the sums of products of codes."""
        left, right = self._left, self._right
        is_offset = bool(self._shift) or not _lies_in(left.zero, 0, 0)
        if not is_offset and self._result == sums.dtype:
            return sums

        def by_channel(dtype: str, element: Callable[[Reader, list[Scalar]], Scalar]) -> Node:
            return self._graph.add(Map("channels", [sums.shape[channel]], dtype, element))

        def offset(reader: Reader, at: list[Scalar]) -> Scalar:
            return (self._zero(reader) + self._shift) * reader.read(weights, at)

        def scale(reader: Any, at: list[Scalar]) -> Scalar:
            return reader.read(left.scale, []) * reader.read(right.scale, at[:rank])

        rank = len(right.scale.shape) if right.scale else 0
        key = right.node, self._channel, "sums"
        weights: Any = is_offset and self._graph.once(key, self._weight_sums)
        offsets = by_channel(sums.dtype, offset) if is_offset else None
        scales = left.scale and right.scale and by_channel("float32", scale)

        def element(reader: Reader, at: list[Scalar]) -> Scalar:
            total = reader.read(sums, at)
            total = total - reader.read(offsets, [at[channel]]) if offsets else total
            return total.astype("float32") * reader.read(scales, [at[channel]]) if scales else total

        return self._graph.add(Map("rescale", sums.shape, self._result, element))
