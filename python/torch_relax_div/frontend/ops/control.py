"""Branches, loops, regions and assertions."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import fx
from tvm import ir, relax, tirx

from ...ir.code import Code
from ...ir.function import OPAQUE, SCHEDULED, collect
from ...ir.scalar import negate
from ...ir.tags import WRITTEN, Private
from ...ir.values import is_symbolic
from ...primitives.checks import branch
from ..capture.program import leaves
from ..conformance import conform
from ..pairs import from_parts, is_complex, joined, parts_of, split
from ..registry import complex_converter
from ._prelude import Operand, R, Tensor, Translator, aten, converter, is_tensor, rank_of
from .data_dependent import item

higher_order = torch.ops.higher_order

_DEPTH_OF_SIGNAL_CHECK = 5  # Every 32 steps, since it has to wait for Python's global lock.


@complex_converter(higher_order.wrap_with_set_grad_enabled)
@converter(higher_order.wrap_with_set_grad_enabled)
def grad_mode_region(t: Translator, _enabled: bool, region: fx.GraphModule, *operands: Any) -> Any:
    return t.walk(region, operands)


@converter(aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
@converter(aten.sym_constrain_range.default)
@complex_converter(aten._assert_tensor_metadata.default)
def already_enforced(t: Translator, *_arguments: Any) -> None:
    """Dtypes are checked at translation, and ranges where a symbol gets its value."""


@converter(aten._assert_scalar.default)
def assert_scalar(t: Translator, condition: Any, message: str) -> None:
    t.checks.require(condition, message)


@converter(aten._assert_async.msg, aten._assert_async.default)
def assert_tensor(t: Translator, x: Tensor, message: str = "an assertion failed") -> None:
    t.checks.fail_if_any("RuntimeError", message, negate, t.cast(x, torch.bool))


def _as_tensor(t: Translator, value: Operand) -> Tensor:
    value = joined(t, value)
    return t.owned(value if is_tensor(value) else t.scalar(value, torch.int64))


def _condition(t: Translator, predicate: Operand) -> Tensor:
    return t.reshape(t.scalar(predicate, torch.bool), [])


def _if(t: Translator, condition: Tensor, then: Any, otherwise: Any) -> Any:
    return t.emit(relax.If(t.for_host(condition), then, otherwise))


def _unpacked(t: Translator, results: Any, recorded: Sequence[Any]) -> list[Any]:
    """Ints and complex numbers cross a function's boundary as real tensors."""
    values = [t.emit(results[i]) for i in range(len(recorded))]
    values = [split(t, x) if is_complex(fake) else x for x, fake in zip(values, recorded)]
    return [
        x if isinstance(fake, torch.Tensor) else item(t, x) for x, fake in zip(values, recorded)
    ]


def _flat(values: Sequence[Any]) -> list[Any]:
    return [part for x in values for part in parts_of(x)]


class _Function:
    """A Relax function of some values and of all the sizes known so far.

    Code that may not run lives in one. TVM's memory planner would let the two arms of an `If`
    share storage that only one of them allocates.
    """

    def __init__(self, t: Translator, name: str, values: Sequence[Any]):
        self._t, self._name = t, t.block_builder.get_unique_name(name)
        known = collect([*t.symbols.values.values(), *filter(is_symbolic, values)], ir.Var)
        self._sizes = relax.ShapeExpr(list(dict.fromkeys(known)))
        self._is_passed = [is_tensor(x) and isinstance(x, ir.Var) for x in _flat(values)]
        own = [
            relax.Var("x", x.ty) if passed else x
            for x, passed in zip(_flat(values), self._is_passed)
        ]
        self._parameters = [relax.Var("sizes", self._sizes.ty), *compress(own, self._is_passed)]
        self.values = [from_parts([own.pop(0) for _ in parts_of(x)]) for x in values]
        self._callee: Any = None
        t.checks.has_impure_requirements = True  # It is impure, so that it may hold checks.

    def declare(self, results: Sequence[Tensor]) -> None:
        """Lets the body call the function. It returns tensors like `results`, some of `values`."""
        stub = relax.Function(self._parameters, relax.Tuple(results), is_pure=False)
        self._callee = self._t.block_builder.add_func(
            stub.with_attr("stub", self._name), self._name
        )

    def define(self, emit: Callable[[], Any], attrs: dict[str, Any] | None = None) -> None:
        t, builder = self._t, self._t.block_builder

        def checked() -> Any:
            result = emit()
            t.checks.flush()
            return result

        t.checks.flush()
        outer = t.checks.conditional, t.symbols.values
        t.checks.conditional, t.symbols.values = True, dict(t.symbols.values)
        builder.begin_scope(self._parameters)
        try:
            body = builder.normalize(branch(builder, checked))
        finally:
            builder.end_scope()
            t.checks.conditional, t.symbols.values = outer
        function = relax.utils.copy_with_new_vars(
            relax.Function(self._parameters, body, is_pure=False).with_attr(attrs or {})
        )
        if self._callee is None:
            self._callee = builder.add_func(function, self._name)
        else:
            builder.update_func(self._callee, function)

    def __call__(self, values: Sequence[Any]) -> Any:
        return self._t.emit(
            relax.Call(self._callee, [self._sizes, *compress(_flat(values), self._is_passed)])
        )


def _tuple(t: Translator, values: Sequence[Any]) -> Any:
    return t.emit(relax.Tuple([_as_tensor(t, x) for x in values]))


@complex_converter(higher_order.cond)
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
    arms = []
    for graph in (if_true, if_false):
        arm = _Function(t, "branch", operands)
        arm.define(lambda: _tuple(t, t.walk(graph, arm.values)))
        arms.append(branch(t.block_builder, lambda: arm(operands)))
    return _unpacked(t, _if(t, _condition(t, predicate), *arms), t.node.meta["val"])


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


def _signal_check() -> tirx.PrimFunc:
    """Runs Python's signal handlers, and passes on what they raise. Elsewhere it does nothing."""
    code = Code()
    with code.when(tirx.call_extern("int32", "TVMFFIEnvCheckSignals") != 0):
        raising = "TVMFFIErrorSetRaisedFromCStr", "EnvErrorAlreadySet", ""
        code.emit(tirx.Evaluate(tirx.call_extern("void", *raising)))
        code.emit(tirx.Evaluate(tirx.tvm_throw_last_error()))
    attrs = {"s_tir": True, "tirx.is_host_func": True, **OPAQUE, **SCHEDULED}
    return tirx.PrimFunc([], code.finish()).with_attr(attrs)


@complex_converter(higher_order.while_loop)
@converter(higher_order.while_loop)
def while_loop(
    t: Translator,
    test: fx.GraphModule,
    body: fx.GraphModule,
    carried: Sequence[Any],
    extra: Sequence[Any],
) -> list[Any]:
    """Relax loops by recursion, on the C stack. Doubling the steps at each level keeps it shallow.

    `run(*state, *extra, depth)` makes up to `2 ** depth` steps. The state starts with whether to.
    """

    def tested(values: Sequence[Any], extra: Sequence[Any]) -> list[Tensor]:
        tensors = [_as_tensor(t, x) for x in values]
        go_on = _condition(t, *leaves(_walk_loop_graph(t, test, tensors, extra)))
        return [_as_tensor(t, go_on), *tensors]

    go_on, *values = tested(carried, extra)
    first = [go_on, *(t.copy(x, OPAQUE | Private().attrs()) if rank_of(x) else x for x in values)]
    count = len(first)
    step = _Function(t, "loop_step", [*first, *extra])
    given = step.values[count:]
    step.define(
        lambda: _tuple(t, tested(_walk_loop_graph(t, body, step.values[1:count], given), given)),
        {WRITTEN: [[], [], list(range(1, count + 1))]},
    )

    arguments = [*first, *extra, _as_tensor(t, 62)]
    run = _Function(t, "loop", arguments)
    *same, depth = run.values
    run.declare(same[:count])
    check_signals = t.block_builder.add_func(_signal_check(), "check_signals")

    def dispatch() -> Any:
        is_leaf, shallower = (
            t.emit(f(depth, t.scalar(n, torch.int64))) for f, n in ((R.equal, 0), (R.subtract, 1))
        )

        def twice() -> Any:
            is_due = t.emit(R.equal(depth, t.scalar(_DEPTH_OF_SIGNAL_CHECK, torch.int64)))
            check = branch(t.block_builder, lambda: t.emit(relax.Call(check_signals, [])))
            _if(t, is_due, check, relax.Tuple([]))
            halfway = run([*same, shallower])
            return run([*(t.emit(halfway[i]) for i in range(count)), *same[count:], shallower])

        def advance() -> Any:
            arms = branch(t.block_builder, lambda: step(same)), branch(t.block_builder, twice)
            return _if(t, is_leaf, *arms)

        return _if(t, same[0], branch(t.block_builder, advance), relax.Tuple(same[:count]))

    run.define(dispatch)
    last = run(arguments)
    return _unpacked(t, [t.emit(last[i]) for i in range(1, count)], t.node.meta["val"])
