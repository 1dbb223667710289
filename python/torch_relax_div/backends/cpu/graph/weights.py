"""Keeps the constant right operand of a product as narrow as the program holds it.

Such a weight is an expression over *codes*, one to an element, and *parameters* such as scales,
one to a group of steps in a column. Each is packed apart, and the kernel evaluates the expression.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import permutations
from math import gcd
from typing import Any

import torch
from tvm import ir, sym, tirx

from ....ir.function import collect, rewrite, substitute
from ....ir.scalar import Scalar, index, kind, literal
from .builder import Graph
from .compose import Composer
from .formula import stand_in, value_dtype
from .nodes import Map, Node, Reader, Source
from .sizes import variables

UNROLLED = 8  # Steps that a kernel takes at a time. No word holds more.
RAISE = 2**28
_MOST_FACTORED_STEPS = 12


@dataclass(frozen=True)
class Format:
    """How codes are stored. A word holds those of consecutive steps in one column."""

    fits: Callable[[torch.Tensor], bool]
    word: str | None = None  # Its dtype, if not the codes' own.
    steps: int = 1
    encode: Callable[[list[Scalar]], Scalar] = lambda codes: codes[0]
    decode: Callable[[Scalar, int], Scalar] = lambda word, _: word
    # A code times `RAISE`, if that is quicker.
    raised: Callable[[Scalar, int], Scalar] | None = None


def lies_in(low: int, high: int, codes: torch.Tensor) -> bool:
    return not codes.is_floating_point() and low <= codes.min().item() <= codes.max().item() <= high


def _nibbles(codes: list[Scalar]) -> Scalar:
    return reduce(tirx.bitwise_or, ((x.astype("int32") & 15) << 4 * n for n, x in enumerate(codes)))


# The first that fits is taken.
FORMATS = {
    "int4": Format(
        partial(lies_in, -8, 7),
        "int32",
        8,
        _nibbles,
        lambda w, n: w << 28 - 4 * n >> 28,
        lambda w, n: w << 28 - 4 * n & -RAISE,
    ),
    "uint4": Format(partial(lies_in, 0, 15), "int32", 8, _nibbles, lambda w, n: w >> 4 * n & 15),
    "8 or 16 bits": Format(lambda codes: codes.itemsize <= 2),
}


@dataclass(frozen=True)
class NarrowWeight:
    format: Format
    words: Node  # Of shape [panels, steps / format.steps, columns of a panel].
    parameters: list[Node]  # Each of shape [panels, groups, columns of a panel].
    group: int  # In steps.
    value: Callable[[Scalar, list[Scalar]], Scalar]  # Of a code and the parameters.
    scale: Callable[[list[Scalar]], Scalar] | None = None  # A factor that `value` leaves out.

    @property
    def _given(self) -> list[Scalar]:
        """A variable for each parameter."""
        return [stand_in("given", n, value_dtype(x.dtype)) for n, x in enumerate(self.parameters)]

    def meaning(self) -> list[Any]:
        form, word = self.format, stand_in("word", 0, value_dtype(self.words.dtype))
        values = [self.value(form.decode(word, n), self._given) for n in range(form.steps)]
        scale = self.scale and self.scale(self._given)
        return [self.words, self.parameters, self.group, form.raised, values, scale]

    @property
    def can_be_raised(self) -> bool:
        """Whether the format has that way, and the value of each of its codes is that code."""
        if not (self.format.raised and self.scale):
            return False
        analyzer = sym.Analyzer()
        values = {
            n: analyzer.simplify(self.value(literal(n, "int32"), self._given)) for n in range(-8, 8)
        }
        return all(isinstance(x, tirx.FloatImm) and x.value == n for n, x in values.items())


def tensor_of(node: Node) -> torch.Tensor:
    assert isinstance(node, Source)
    return torch.from_dlpack(node.expression.value)


def panels(
    graph: Graph, shape: list[int], dtype: str, columns: int, value: Callable[..., Scalar]
) -> Node:
    def element(reader: Reader, at: list[Scalar]) -> Scalar:
        return value(reader, at[1], tirx.min(at[0] * shape[2] + at[2], index(columns - 1)))

    packed = Map("pack", shape, dtype, element)
    packed.order, packed.is_view, packed.cost = [0, 1, 2], False, 1
    return graph.add(packed)


def _is_grouped(right: Node, group: int, parameters: list[Node]) -> bool:
    """Whether all steps of a group read the same elements of these."""
    (depth, columns), composer = right.shape, Composer(lambda _: True)
    member = composer.axis(group)
    composer.compose(
        right, [composer.axis(depth // group) * group + member, composer.axis(columns)]
    )
    return not any(composer.leaves[x][0] in parameters for x in composer.leaves_along(member))


def _factors(value: Scalar, scales: set[Scalar]) -> tuple[Scalar, Scalar | None]:
    """A float32 product, as the rest and one of those scales."""
    lets = {x.var: x.value for x in collect(value, tirx.Let)}

    def resolved(x: Scalar) -> Scalar:
        while isinstance(x, tirx.Let) or x in lets:
            x = x.body if isinstance(x, tirx.Let) else lets[x]
        return x

    def inlined(x: Scalar) -> Scalar:
        return rewrite(x, ir.Var, lambda y: inlined(lets[y]) if y in lets else y)

    top = resolved(value)
    if isinstance(top, tirx.Mul) and kind(top) == "float32" and len(lets) <= _MOST_FACTORED_STEPS:
        for own, other in permutations(map(inlined, (top.a, top.b))):
            if (other.value if isinstance(other, tirx.Cast) else other) in scales:
                return own, other
    return value, None


def narrow_weight(graph: Graph, right: Node, width: int) -> NarrowWeight | None:
    """In panels of that width. None if the operand is anything else."""
    if not right.is_constant or len(right.shape) != 2:
        return None
    depth, columns = right.shape
    composer = Composer(lambda _: True)
    step, column = composer.axis(depth), composer.axis(columns)
    value, leaves = composer.compose(right, [step, column]), composer.leaves
    if not all(
        isinstance(node, Source) and variables(at) <= {step, column} for node, at in leaves.values()
    ):
        return None
    large = [leaf for leaf, (node, _) in leaves.items() if node.numel * 4 > depth * columns]
    if len(large) != 1 or variables(value) & {step, column}:
        return None
    (code,), numbers = large, {}
    for leaf in leaves.keys() - large:
        values = tensor_of(leaves[leaf][0]).flatten()
        if torch.equal(values.view(torch.uint8), values[:1].repeat(len(values)).view(torch.uint8)):
            numbers[leaf] = literal(values[0].item(), kind(leaf))
    parameters = [leaf for leaf in leaves if leaf not in {code, *numbers}]
    grouped = [leaves[x][0] for x in composer.leaves_along(step) if x in set(parameters)]
    group = reduce(gcd, (depth * columns // node.numel for node in grouped), depth)
    fitting = [x for x in FORMATS.values() if x.fits(tensor_of(leaves[code][0]))]
    if not fitting or group % UNROLLED or not _is_grouped(right, group, grouped):
        return None

    def read(leaf: Scalar, reader: Reader, k: Scalar, n: Scalar) -> Scalar:
        node, at = leaves[leaf]
        return reader.read(node, [substitute(i, {step: index(k), column: n}) for i in at])

    def word(reader: Reader, k: Scalar, n: Scalar) -> Scalar:
        return form.encode([read(code, reader, k * form.steps + j, n) for j in range(form.steps)])

    def decoded(own: Scalar, given: list[Scalar]) -> Scalar:
        known = {code: own.astype(kind(code)), **numbers, **dict(zip(parameters, given))}
        # A code is converted from the width of its word, without being narrowed first.
        direct = rewrite(
            value, tirx.Cast, lambda x: own.astype(kind(x)) if x.value.same_as(code) else x
        )
        return substitute(direct, known)

    def scale(given: list[Scalar]) -> Scalar:
        return substitute(factor, numbers | dict(zip(parameters, given)))

    finite = {x for x in leaves.keys() - large if tensor_of(leaves[x][0]).isfinite().all()}
    value, factor = _factors(value, finite)
    form, count = fitting[0], -(-columns // width)
    shape, dtype = [count, depth // form.steps, width], form.word or leaves[code][0].dtype
    return NarrowWeight(
        form,
        panels(graph, shape, dtype, columns, word),
        [
            panels(
                graph, [count, depth // group, width], leaves[x][0].dtype, columns,
                lambda reader, g, n, x=x: read(x, reader, g * group, n),
            )
            for x in parameters
        ],
        group,
        decoded,
        None if factor is None else scale,
    )  # fmt: skip
