"""`scan`, `map` and `associative_scan`, as loops that write one row at each step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op, generic_associative_scan
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op

from ..capture.program import leaves
from ..registry import complex_decomposition
from ._prelude import Refused, Translator, decomposition, precondition


@precondition(scan_op)
def check_apart(t: Translator, *_arguments: Any) -> None:
    _, first, _, extra = t.node.args[:4]
    if set(leaves(first)) & set(leaves(extra)):
        raise Refused("export takes the carry for the first one, which the step reads; clone that")


@decomposition(scan_op)
def scan(
    combine: Callable[..., Any], first: Sequence[Any], xs: Sequence[Any], extra: Sequence[Any]
) -> Any:
    """The last carries, and then the stacked outputs."""
    length, count = xs[0].shape[0], len(first)
    examples = combine(*first, *(x.new_empty(x.shape[1:]) for x in xs), *extra)[count:]
    stacks = [y.new_zeros(length, *y.shape) for y in examples]
    given = [x for x in (*xs, *extra) if isinstance(x, torch.Tensor | torch.SymInt)]

    def step(at: torch.Tensor, *values: Any) -> tuple[Any, ...]:
        carries, rows = values[:count], values[count:][: len(stacks)]
        passed = iter(values[count + len(stacks) :])
        inputs = [next(passed) if any(x is y for y in given) else x for x in (*xs, *extra)]
        current = (x.index_select(0, at)[0] for x in inputs[: len(xs)])
        results = combine(*carries, *current, *inputs[len(xs) :])
        written = (x.index_put((at,), y[None]) for x, y in zip(rows, results[count:]))
        return at + 1, *(_dense(x) for x in results[:count]), *written

    def goes_on(at: torch.Tensor, *values: Any) -> torch.Tensor:
        return at[0] < values[count + len(stacks)].shape[0]

    start = xs[0].new_zeros(1, dtype=torch.int64), *map(_dense, first), *stacks
    return torch.ops.higher_order.while_loop(goes_on, step, start, tuple(given))[1:]


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


@decomposition(map_impl)
def each_row(function: Callable[..., Any], xs: Sequence[Any], extra: Sequence[Any]) -> Any:
    return scan(function, [], xs, extra)


@decomposition(associative_scan_op)
def associative_scan(combine: Callable[..., Any], xs: Sequence[Any], extra: Sequence[Any]) -> Any:
    if isinstance(xs[0].shape[0], int):  # Eager's own tree, which rounds as it does.
        return generic_associative_scan(combine, xs, additional_inputs=extra)
    count = len(xs)

    def step(is_first: torch.Tensor, *values: Any) -> list[Any]:
        results = [torch.where(is_first, x, y) for x, y in zip(values[count:], combine(*values))]
        return [torch.zeros_like(is_first), *results, *results]

    first = [xs[0].new_ones((), dtype=torch.bool), *(x[0] for x in xs)]
    return scan(step, first, xs, extra)[1 + count :]


@complex_decomposition(torch.ops.aten.logcumsumexp.default)
def running_logaddexp(z: torch.Tensor, dim: int) -> torch.Tensor:
    """Each step chooses a branch of the logarithm, as eager's does."""
    rows = torch.atleast_1d(z).movedim(dim, 0).to(torch.complex128)
    first = rows.new_full(rows.shape[1:], -torch.inf)
    _, totals = scan(lambda total, x: [torch.logaddexp(total, x)] * 2, [first], [rows], [])
    return totals.movedim(0, dim).reshape(z.shape).to(z.dtype)
