"""Threaded vector loops for maps and reductions."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import ir, tirx

from ....ir.code import Buffer, Code, load
from ....ir.function import collect, substitute
from ....ir.scalar import (
    Scalar,
    Size,
    ceil_div,
    index,
    like,
    minimum,
    product,
    share,
)
from ..graph.nodes import Map, Node, Reduce
from ..graph.sizes import reshaped, same_size, typical
from .kernel import Kernel, to_storage
from .nest import (
    Loop,
    Vector,
    across_lanes,
    cover,
    merge_loops,
    outer_loops,
    split_loops,
    stride,
    summed_in_blocks,
    vector_width,
    window_loops,
)
from .turns import find_turn, has_short_rows, write_interleaved

_CHUNK = 2048  # The elements of a long row that make one task.
_ENOUGH_TASKS = 16
_SHORT_BODY = 8
_ACCUMULATORS = 4  # Independent vectors, which hide the latency of an addition.


def _positions(
    node: Node, fixed: dict[int, Scalar]
) -> tuple[list[Size], Callable[[list[Scalar]], list[Scalar]]]:
    """The extents left to loop over, in memory order, and the position for their indices."""
    free = [axis for axis in node.long_axes if axis not in fixed]

    def position(indices: list[Scalar]) -> list[Scalar]:
        known = {**fixed, **dict(zip(free, indices))}
        return [known.get(axis, index(0)) for axis in range(len(node.shape))]

    return [node.shape[axis] for axis in free], position


Values = Callable[[Scalar], dict[Scalar, Scalar]]
Body = Callable[[Vector, Values], None]


def _spatial_loops(
    kernel: Kernel, loops: list[Loop], parallel: bool, body: Body, lanes: int
) -> None:
    """Calls `body(vector, values)` for each vector; `values(lane)` gives the loops' variables."""
    *outer, inner = loops or [Loop(tirx.Var("unused", "int64"), 1)]
    extents, length = [loop.extent for loop in outer], inner.extent
    chunk = None
    if parallel and not (isinstance(product(extents), int) and product(extents) >= _ENOUGH_TASKS):
        if not isinstance(length, int):
            chunk = _CHUNK
        elif length > (lanes if isinstance(product(extents), int) else _CHUNK):
            chunk = min(_CHUNK, ceil_div(length, lanes * _ENOUGH_TASKS) * lanes)

    with outer_loops(
        kernel.code, [*extents, ceil_div(length, chunk)] if chunk else extents, parallel
    ) as at:
        values, first = {loop.variable: i for loop, i in zip(outer, at)}, 0
        if chunk:
            first = at[-1] * chunk
            length = (
                chunk
                if isinstance(length, int) and length % chunk == 0
                else minimum(chunk, length - first)
            )

        def at_vector(vector: Vector) -> None:
            body(
                vector, lambda lane: {**values, inner.variable: index(first + vector.start) + lane}
            )

        cover(kernel.code, length, lanes, at_vector)


def _write_elementwise(
    kernel: Kernel,
    extents: list[Size],
    build: Callable[[list[Scalar]], list[Scalar]],
    parallel: bool,
) -> None:
    """`build` gives pairs of an element to store to and a value. A flag is only ever set."""
    groups, built = split_loops(kernel, extents, build)
    loops, built = merge_loops(kernel, [loop for group in groups for loop in group], built)
    cost = 1 + len(collect(built, (ir.TensorLoad, tirx.Let))) + 4 * len(collect(built, ir.Call))
    flags = [kernel.memory(flag) for flag in kernel.flags]

    lanes = kernel.machine.lanes()

    def store(vector: Vector, values: Values, terms: Any = built) -> None:
        with vector.lanes() as lane:
            pairs = list(substitute(terms, values(lane)))
            for target, value in zip(pairs[::2], pairs[1::2]):
                if any(map(target.source.same_as, flags)):
                    with kernel.code.when(value > 0):
                        kernel.code.store(target.source, [0], like(value, 1))
                else:
                    kernel.code.store(target.source, list(target.indices), value)

    body: Body = store
    if turn := find_turn(loops, built, lanes):
        loops, body = turn.loops, partial(turn.write, store, is_unrolled=cost < _SHORT_BODY)
    elif not flags and has_short_rows(loops, built[0], built[1], lanes):
        loops, body = loops[:-1], partial(write_interleaved, loops[-1], *built)
    parallel = parallel and kernel.takes_threads(product(extents) * cost // 2)
    _spatial_loops(kernel, loops, parallel, body, lanes)


def _flag_term(kernel: Kernel, flag: Reduce, step: list[Scalar]) -> list[Scalar]:
    return [load(kernel.memory(flag), [0]), kernel.value(lambda: flag.element(kernel, step))]


def write_flag(kernel: Kernel, flag: Reduce) -> None:
    kernel.flags = [flag]
    _write_elementwise(kernel, flag.extents, lambda step: _flag_term(kernel, flag, step), True)


def write_map(
    kernel: Kernel,
    node: Map,
    fixed: dict[int, Scalar],
    parallel: bool,
    flags: Sequence[Reduce] = (),
) -> None:
    extents, position = _positions(node, fixed)
    kernel.flags = list(flags)

    def build(indices: list[Scalar]) -> list[Scalar]:
        at = position(indices)
        storage, offset = kernel.locate(node, at)
        pairs = [
            load(storage, [offset]),
            # Shared, so that a product stays rounded where LLVM hands it from a store to a load.
            kernel.value(lambda: to_storage(share(node.element(kernel, at)), node.dtype)),
        ]
        for flag in flags:
            pairs += _flag_term(kernel, flag, reshaped(at, node.shape, flag.extents))
        return pairs

    _write_elementwise(kernel, extents, build, parallel)


@dataclass
class Reduction:
    """A reduction with its loops chosen. `update` and `result` read the placeholder `total`."""

    spatial: list[Loop]
    steps: list[Loop]
    total: Scalar
    update: Scalar
    target: Scalar
    result: Scalar
    is_along_steps: bool  # Whether vectors run along the reduced axis or along the output.


def analyse_reduction(
    kernel: Kernel, root: Node, node: Reduce, fixed: dict[int, Scalar]
) -> Reduction:
    extents, position = _positions(node, fixed)
    total = tirx.Var("total", node.dtype)

    def build(indices: list[Scalar]) -> list[Scalar]:
        at, step = position(indices), indices[len(extents) :]
        update = kernel.value(lambda: node.combine(total, node.element(kernel, [*at, *step])))
        storage, offset, result = kernel.result(root, node, at, total)
        return [update, load(storage, [offset]), result]

    groups, built = split_loops(kernel, [*extents, *node.extents], build)
    update, target, result = built
    spatial = [loop for group in groups[: len(extents)] for loop in group]
    steps = [loop for group in groups[len(extents) :] for loop in group]

    def weight(loop: Loop) -> int:
        """How much of what is read lies contiguously along a loop."""
        loads = collect(update, ir.TensorLoad)
        return sum(
            typical(x.source.ty.shape[0]) for x in loads if stride(x.indices[0], loop.variable) == 1
        )

    if not node.slides:
        steps.sort(key=weight)
    steps, update = merge_loops(kernel, steps, update)
    is_long = bool(steps) and not (isinstance(steps[-1].extent, int) and steps[-1].extent < 8)
    is_along_steps = (
        is_long and not node.slides and (not spatial or weight(steps[-1]) > weight(spatial[-1]))
    )
    return Reduction(spatial, steps, total, update, target, result, is_along_steps)


def _blocks(code: Code, node: Reduce, totals: Buffer, extents: list[Size]) -> Any:
    if node.combine is not tirx.Add:
        return nullcontext((extents, lambda steps: steps))
    return summed_in_blocks(code, totals, int(totals.ty.shape[0]), extents)


def _reduce_along_steps(
    kernel: Kernel, node: Reduce, r: Reduction, values: dict[Scalar, Scalar]
) -> None:
    code = kernel.code
    *outer, inner = r.steps
    width = vector_width(inner.extent, kernel.machine.lanes(node.dtype))
    width *= _ACCUMULATORS if isinstance(inner.extent, int) and inner.extent >= 16 * width else 1
    sums = code.scratch([width], node.dtype)
    runs, rest = inner.extent // width, inner.extent % width

    def updated(steps: list[Scalar], lane: Scalar) -> Scalar:
        at = {loop.variable: step for loop, step in zip(outer, steps)}
        at[inner.variable] = index(steps[-1] * width) + lane
        return substitute(r.update, {**values, **at, r.total: load(sums, [lane])})

    # The last, partial vector of each row is added when the whole ones have been.
    with _blocks(code, node, sums, [*(loop.extent for loop in outer), runs]) as (block, locate):
        with Vector(code, width).lanes() as lane:
            code.store(sums, [lane], node.initial)
        with code.grid(block) as steps, Vector(code, width).lanes() as lane:
            code.store(sums, [lane], updated(locate(steps), lane))
    if not same_size(rest, 0):
        with (
            code.grid([loop.extent for loop in outer]) as steps,
            Vector(code, width).lanes() as lane,
        ):
            last = tirx.if_then_else(lane < rest, updated([*steps, runs], lane), load(sums, [lane]))
            code.store(sums, [lane], last)
    total = across_lanes(code, sums, node.combine)
    target, result = substitute([r.target, r.result], {**values, r.total: total})
    code.store(target.source, list(target.indices), result)


def write_reduction(
    kernel: Kernel, root: Node, node: Reduce, fixed: dict[int, Scalar], parallel: bool
) -> None:
    """`root` is `node`, or an epilogue of it."""
    code, r = kernel.code, analyse_reduction(kernel, root, node, fixed)
    parallel = parallel and kernel.takes_threads(
        product(loop.extent for loop in (*r.spatial, *r.steps))
    )
    if r.is_along_steps:
        with outer_loops(code, [loop.extent for loop in r.spatial], parallel) as at:
            _reduce_along_steps(
                kernel, node, r, {loop.variable: i for loop, i in zip(r.spatial, at)}
            )
        return

    def body(vector: Vector, values: Values) -> None:
        totals = code.scratch([vector.width], node.dtype)
        with _blocks(code, node, totals, [loop.extent for loop in r.steps]) as (block, locate):
            with vector.lanes() as lane:
                code.store(totals, [lane], node.initial)
            with (
                window_loops(code, block) if node.slides else code.grid(block) as steps,
                vector.lanes() as lane,
            ):
                at = {loop.variable: step for loop, step in zip(r.steps, locate(steps))}
                at |= {**values(lane), r.total: load(totals, [lane])}
                code.store(totals, [lane], substitute(r.update, at))
        with vector.lanes() as lane:
            target, result = substitute(
                [r.target, r.result], {**values(lane), r.total: load(totals, [lane])}
            )
            code.store(target.source, list(target.indices), result)

    lanes, extent = kernel.machine.lanes(node.dtype), r.spatial[-1].extent if r.spatial else 1
    vectors = next(
        n
        for n in (_ACCUMULATORS, 2, 1)
        if n == 1 or (isinstance(extent, int) and extent % (n * lanes) == 0)
    )
    _spatial_loops(kernel, r.spatial, parallel, body, lanes * vectors)
