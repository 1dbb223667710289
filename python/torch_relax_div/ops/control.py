"""Branches, loops, regions and assertions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from tvm import ir, relax

from ..capture.program import leaves
from ..tir.function import collect
from ..translator import arithmetic
from ..translator.checks import branch
from ..translator.conformance import conform
from ..translator.values import is_symbolic
from ._prelude import Operand, R, Tensor, Translator, aten, converter, is_tensor, shape_of
from .data_dependent import item

higher_order = torch.ops.higher_order


@converter(higher_order.wrap_with_set_grad_enabled)
def grad_mode_region(t: Translator, _enabled: bool, region: fx.GraphModule, *operands: Any) -> Any:
    return t.walk(region, operands)


@converter(aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
@converter(aten.sym_constrain_range.default)
def already_enforced(t: Translator, *_arguments: Any) -> None:
    """Dtypes are checked at translation, and ranges where a symbol gets its value."""


@converter(aten._assert_scalar.default)
def assert_scalar(t: Translator, condition: Any, message: str) -> None:
    t.checks.require(condition, message)


@converter(aten._assert_async.msg, aten._assert_async.default)
def assert_tensor(t: Translator, x: Tensor, message: str = "an assertion failed") -> None:
    t.checks.fail_if_any(
        lambda: arithmetic.logical_not(t, t.cast(x, torch.bool)), "RuntimeError", message
    )


@contextmanager
def _conditionally(t: Translator) -> Iterator[None]:
    """Code that may not run. Its checks stay inside it."""
    t.checks.flush()
    outer, t.checks.conditional = t.checks.conditional, True
    try:
        yield
    finally:
        t.checks.conditional = outer


def _as_tensor(t: Translator, value: Operand) -> Tensor:
    return t.owned(value if is_tensor(value) else t.scalar(value, torch.int64))


def _arm(t: Translator, emit: Callable[[], Sequence[Any]]) -> Any:
    def checked() -> Any:
        results = [_as_tensor(t, x) for x in emit()]
        t.checks.flush()
        return t.emit(relax.Tuple(results))

    return branch(t.block_builder, checked)


def _condition(t: Translator, predicate: Operand) -> Tensor:
    return t.reshape(t.scalar(predicate, torch.bool), [])


def _unpacked(t: Translator, results: Any, recorded: Sequence[Any]) -> list[Any]:
    values = [t.emit(results[i]) for i in range(len(recorded))]
    return [
        x if isinstance(fake, torch.Tensor) else item(t, x) for x, fake in zip(values, recorded)
    ]


@converter(higher_order.cond)
def cond(
    t: Translator,
    predicate: Operand,
    if_true: fx.GraphModule,
    if_false: fx.GraphModule,
    operands: Sequence[Any],
) -> Any:
    if isinstance(predicate, bool):
        return t.walk(if_true if predicate else if_false, operands)
    condition = _condition(t, predicate)
    with _conditionally(t):
        arms = [_arm(t, lambda: t.walk(graph, operands)) for graph in (if_true, if_false)]
    return _unpacked(t, t.emit(relax.If(condition, *arms)), t.node.meta["val"])


def _walk_loop_graph(
    t: Translator, graph: fx.GraphModule, state: Sequence[Tensor], extra: Sequence[Any]
) -> Any:
    """The graph has symbols of its own for carried ints. They last for this one walk."""
    recorded = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    outer = dict(t.symbols.values)
    try:
        carried = _unpacked(t, state, recorded[: len(state)])
        return t.walk(graph, conform(t, [*carried, *extra], recorded))
    finally:
        t.symbols.values = outer


@converter(higher_order.while_loop)
def while_loop(
    t: Translator,
    test: fx.GraphModule,
    body: fx.GraphModule,
    carried: Sequence[Any],
    extra: Sequence[Any],
) -> list[Any]:
    """Relax loops by recursion, on the C stack. Doubling the steps at each level keeps it shallow.

    `run(depth, ...)` makes up to `2 ** depth` steps. Its state starts with whether to go on.
    """
    builder = t.block_builder

    def tested(values: Sequence[Any], extra: Sequence[Any]) -> list[Tensor]:
        tensors = [_as_tensor(t, x) for x in values]
        return [_condition(t, *leaves(_walk_loop_graph(t, test, tensors, extra))), *tensors]

    first = tested(carried, extra)
    outer = [x for x in extra if is_tensor(x) and isinstance(x, ir.Var)]
    known = collect([*t.symbols.values.values(), *filter(is_symbolic, extra)], ir.Var)
    sizes = relax.ShapeExpr(list(dict.fromkeys(known)))
    arguments = [t.scalar(62, torch.int64), sizes, *outer, *first]
    parameters = [relax.Var(f"loop{i}", x.ty) for i, x in enumerate(arguments)]
    depth, fixed, state = parameters[0], parameters[1 : -len(first)], parameters[-len(first) :]
    inner = iter(fixed[1:])
    inner_extra = [next(inner) if is_tensor(x) and isinstance(x, ir.Var) else x for x in extra]

    result_type = relax.TupleType([x.ty for x in first])
    declaration = relax.Function(parameters, relax.Tuple(state), result_type, is_pure=False)
    name = builder.get_unique_name("while_loop")
    run = builder.add_func(declaration.with_attr("name", name), name)

    def call(arguments: list[Any]) -> list[Tensor]:
        results = t.emit(relax.Call(run, arguments))
        return [t.assume_shape(t.emit(results[i]), shape_of(x)) for i, x in enumerate(first)]

    def step() -> list[Tensor]:
        return tested(_walk_loop_graph(t, body, state[1:], inner_extra), inner_extra)

    def twice() -> list[Tensor]:
        shallower = t.emit(R.subtract(depth, t.scalar(1, torch.int64)))
        return call([shallower, *fixed, *call([shallower, *fixed, *state])])

    def advance() -> Any:
        is_leaf = t.emit(R.equal(depth, t.scalar(0, torch.int64)))
        return t.emit(relax.If(is_leaf, _arm(t, step), _arm(t, twice)))

    def advance_unless_done() -> Any:
        return t.emit(relax.If(state[0], branch(builder, advance), relax.Tuple(state)))

    with _conditionally(t):
        builder.begin_scope(parameters)
        definition = builder.normalize(branch(builder, advance_unless_done))
        builder.end_scope()
    function = relax.Function(parameters, definition, result_type, is_pure=False)
    builder.update_func(run, relax.utils.copy_with_new_vars(function))
    t.checks.has_requirements = True  # `run` is impure so that it may hold checks.
    return _unpacked(t, call(arguments)[1:], t.node.meta["val"])
