"""Run-time checks as Relax operators, which become the VM's own builtins only as a build ends.

So they raise from an exported library too, and until then a function stays one dataflow block.

- `require(shape)` raises unless the shape is `[0]`, and gives a token.
- `checked(value, *flags)` raises if a flag is set, and gives its value. Tokens may follow.
- `check(*flags)` is the impure form, for a check that must come before what follows it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tvm import ir, relax, tirx

from ..ir.scalar import Scalar, index
from ..ir.values import Tensor, constant
from .own_operators import call_own, define

_NOTHING, _TOKEN = relax.TupleType([]), relax.TensorType([], "uint8")


def branch(builder: relax.BlockBuilder, emit: Callable[[], Any]) -> Any:
    """What `emit` emits and returns, as one expression with a scope of its own."""
    builder._begin_binding_block()
    try:
        result = builder.normalize(emit())
    finally:
        block = builder._end_block()
    return relax.SeqExpr([block], result)


def _builtin(name: str, arguments: list[Any], result: Any = _NOTHING) -> Any:
    return relax.Call(relax.ExternFunc(f"vm.builtin.{name}"), arguments, ty_args=[result])


def _broken(condition: Scalar) -> Any:
    return relax.ShapeExpr([index(1) - tirx.convert(condition).astype("int64")])


def _raising(broken: Any, message: str, result: Any = _NOTHING) -> Any:
    unused = constant(torch.zeros(1, dtype=torch.int64, device="cpu"))
    return _builtin(
        "match_shape", [broken, unused, index(1), index(0), index(0), ir.StringImm(message)], result
    )


def failing_unless(condition: Scalar, message: str) -> Any:
    """The impure form of `require`."""
    return _raising(_broken(condition), message)


def require(condition: Scalar, message: str) -> Any:
    return call_own("require", _broken(condition), messages=[message])


def check(value: Tensor | None, flags: Sequence[Tensor], messages: Sequence[str]) -> Any:
    """Each message has a flag. Two or more are followed by a bool that says whether any is set."""
    if value is None:
        return call_own("check", *flags, messages=list(messages))
    return call_own("checked", value, *flags, messages=list(messages))


def _raise_if_set(
    builder: relax.BlockBuilder, flags: Sequence[Tensor], messages: Sequence[str]
) -> Any:
    """Reads one flag from the device, unless a check has failed."""

    def report() -> Any:
        for flag, message in zip(flags, messages):
            is_set = builder.emit(_builtin("read_if_cond", [flag], ir.PrimType("int64")))
            # It wants a tensor second, and does not use it when it compares with a constant.
            builder.emit(
                _builtin(
                    "match_prim_value", [is_set, flag, index(0), index(0), ir.StringImm(message)]
                )
            )
        return relax.Tuple([])

    if len(messages) > 1:
        builder.emit(relax.If(flags[len(messages)], branch(builder, report), relax.Tuple([])))
        return relax.Tuple([])
    return report()


def _lower_checked(builder: relax.BlockBuilder, call: Any) -> Any:
    value, *flags = call.args
    _raise_if_set(builder, flags, call.attrs["messages"])
    return _builtin("copy", [value], value.ty)  # The same tensor, in a register of its own.


def _gradient(_var: Any, call: Any, gradient: Any, _builder: Any) -> list[Any]:
    return [gradient, *map(relax.op.grad.no_grad, call.args[1:])]


define(
    "require",
    FPurity=True,
    FInferType=lambda _call, _: _TOKEN,
    FLowerBuiltin=lambda _, call: _raising(call.args[0], call.attrs["messages"][0], _TOKEN),
)
define(
    "checked",
    FPurity=True,
    FInferType=lambda call, _: call.args[0].ty,
    FLowerBuiltin=_lower_checked,
    FPrimalGradient=_gradient,
)
define(
    "check",
    FPurity=False,
    FInferType=lambda _call, _: _NOTHING,
    FLowerBuiltin=lambda builder, call: _raise_if_set(builder, call.args, call.attrs["messages"]),
)
