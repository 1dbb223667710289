"""Attention as one graph node, which keeps no scores in memory and skips what the mask hides."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

import torch
from tvm import tirx

from ....ir.scalar import Scalar, Size, index, like, literal, product, select, share, static
from .builder import Graph
from .compose import Composer
from .nodes import Access, Map, Node, Reader, Reduce, Source
from .sizes import is_unit, typical

# Under a bias this low, the score of a tame key gets no weight beside one whose bias is 0.
_HIDING = -1e37
_LARGEST_STEP = 12
_PARTS, _ENOUGH_TASKS, _SHARED_ROW = 4, 16, 128


@dataclass(eq=False)
class Attention(Node):
    """Of shape [parts, batch, tokens, heads, width], with operands in that order too.

    Each part sees a share of the keys. If there may be several, each row of a part ends in its
    largest score and its sum of weights.
    """

    query: Node
    key: Node
    value: Node
    bias: Node | None
    spans: list[Node]  # For each row of the bias: its first visible key, their end, and its zeros.
    wild: Node | None  # 0 if the keys and values are known to be tame.
    group: int  # So many neighbouring heads have the same keys and values.
    scale: float
    is_causal: bool
    is_safe: bool  # A row that sees no key is 0, not NaN.
    replaces: bool  # Where the bias is not 0, it takes the score's place.

    def __post_init__(self) -> None:
        super().__post_init__()
        operands = self.query, self.key, self.value, self.bias, *self.spans, self.wild
        self.accesses = [Access(x) for x in operands if x is not None]


def is_step(tokens: Size, group: int) -> Scalar:
    """Whether the rows that share their keys are those of one token, and few."""
    return index(tokens) <= 1 if group <= _LARGEST_STEP else literal(False, "bool")


def _stores(node: Node, heads: int, group: int) -> list[Node]:
    """What the keys or values are read from, if that many heads at a time read the same."""
    composer = Composer(lambda x: x.is_view or (x.is_cast and x.dtype == "float32"))
    position, member = list(map(composer.axis, node.shape)), composer.axis(group)
    position[2] = (composer.axis(heads // group) * group + member) // (heads // node.shape[2])
    composer.compose(node, position)
    return [] if composer.leaves_along(member) else [x for x, _ in composer.leaves.values()]


def _along_keys(graph: Graph, bias: Node) -> Node:
    """A table of relative positions gives a bias whose heads lie next to each other."""
    is_along = bias.long_axes[-1:] == sorted(bias.long_axes)[-1:]
    return bias if is_along else graph.copy(bias, sorted(bias.order))


def _spans(graph: Graph, bias: Node) -> list[Node]:
    *rows, length = bias.shape
    end = index(length).astype("int32")

    def summary(name: str, combine: Any, initial: int, term: Callable[..., Scalar]) -> Node:
        def element(reader: Reader, at: list[Scalar]) -> Scalar:
            return term(reader.read(bias, at), at[-1].astype("int32"))

        start = literal(initial, "int32")
        return graph.add(Reduce(name, rows, "int32", element, False, [length], combine, start))

    return [
        summary("first", tirx.Min, 2**31 - 1, lambda x, j: select(x <= _HIDING, end, j)),
        summary("end", tirx.Max, 0, lambda x, j: select(x <= _HIDING, 0, j + 1)),
        summary("zeros", tirx.Add, 0, lambda x, _: (tirx.abs(x) <= 0).astype("int32")),
    ]


def _joined(graph: Graph, parts: Attention, shape: list[Size]) -> Node:
    count, width = parts.shape[0], shape[-1]

    def element(reader: Reader, at: list[Scalar]) -> Scalar:
        def field(part: int, column: Size) -> Scalar:
            return reader.read(parts, [index(part), *at[:-1], index(column)])

        def weighted() -> Scalar:
            tops = [share(field(part, width)) for part in range(_PARTS)]
            top = share(reduce(tirx.Max, tops, like(tops[0], torch.finfo(torch.float32).min)))
            weights = [share(tirx.exp(x - top) * field(n, width + 1)) for n, x in enumerate(tops)]
            total = share(reduce(tirx.Add, weights))
            terms = reduce(tirx.Add, (x * field(n, at[-1]) for n, x in enumerate(weights)))
            return terms / (select(total <= 0, 1, total) if parts.is_safe else total)

        def alone() -> Scalar:
            value = field(0, at[-1])
            return value if parts.is_safe else select(field(0, width + 1) <= 0, math.nan, value)

        return reader.choose(index(count) > 1, weighted, alone)

    return graph.add(Map("join", shape, "float32", element))


def attention(graph: Graph, *arguments: Any) -> Node:
    query, key, value, *biases, attrs, shape, _ = arguments
    batch, tokens, heads, width = shape
    for group in (n for n in range(heads, 0, -1) if heads % n == 0):
        if all(stores := [_stores(x, heads, group) for x in (key, value)]):
            break
    flags = {
        graph.watched.get(x.expression) if isinstance(x, Source) else None for x in chain(*stores)
    }
    wild = None if None in flags else graph.node(flags.pop())
    bias = graph.once(("bias", *biases), lambda: _along_keys(graph, *biases)) if biases else None
    spans = graph.once(("spans", bias), lambda: _spans(graph, bias)) if bias else []

    # One token would leave threads idle, so they share out a long row of keys.
    tasks, parts = product([batch, heads // group]), 1
    if isinstance(tasks, int) and tasks < _ENOUGH_TASKS and typical(key.shape[1]) >= _SHARED_ROW:
        parts = static(1 + (_PARTS - 1) * is_step(tokens, group).astype("int64"))
    node = Attention(
        "attention", [parts, batch, tokens, heads, width + 2 * (not is_unit(parts))], "float32",
        query, key, value, bias, spans, wild, group, **dict(attrs.items()),
    )  # fmt: skip
    if bias and bias not in biases:
        node.accesses.append(Access(bias, needs_memory=True))
    graph.add(node)
    return graph.reshape(node, shape) if is_unit(parts) else _joined(graph, node, shape)
