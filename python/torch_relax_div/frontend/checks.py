"""Collects the run-time checks of a program as it is translated."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import tvm_ffi
from tvm import relax, te, tirx

from ..errors import Refused, check_message
from ..ir.emitter import Emitter, compute
from ..ir.function import OPAQUE
from ..ir.scalar import Scalar, Size, index
from ..ir.tags import ErrorFlag
from ..ir.values import Tensor, is_empty, shape_of
from ..primitives.checks import check, failing_unless, require

_FLAG = OPAQUE | ErrorFlag().attrs()
_MOST_COMBINED = 16


class Checks:
    """Two kinds of check.

    A *requirement* on sizes keeps kernels inside their buffers, so it runs first and always.
    A *data check* reports a bad element that a kernel has already made harmless. These wait until
    the end, where a result of `main` passes through them.
    """

    def __init__(self, emitter: Emitter, enabled: bool):
        self._emitter = emitter
        self.enabled = enabled
        self.location = ""
        self.input_sizes: set[Scalar] = set()
        self.conditional = False  # Inside a branch or a loop, which may never run.
        self.prologue: list[relax.VarBinding] = []  # The requirements on the inputs' sizes.
        self.assumptions: dict[Any, Scalar] = {}
        self.has_impure_requirements = self.has_impure_data_checks = False
        self._pending: list[tuple[Tensor, str]] = []
        self._hoisted: set[str] = set()

    def _message(self, kind: str, text: str) -> str:
        return check_message(kind, f"{text}, at {self.location}" if self.location else text)

    def require(self, condition: Any, text: str, kind: str = "RuntimeError") -> None:
        """Raises at run time unless a condition on sizes and symbolic scalars holds."""
        if condition is False:
            raise Refused(f"eager PyTorch raises: {text}")
        if self._emitter.symbols.proves(condition):
            return
        condition, message = tirx.convert(condition), self._message(kind, text)
        if self.conditional or not self.input_sizes >= set(tirx.analysis.undefined_vars(condition)):
            self.flush()
            self._emitter.emit(failing_unless(condition, message))
            self.has_impure_requirements = True
        elif str(condition) not in self._hoisted:
            self._hoisted.add(str(condition))
            call = self._emitter.block_builder.normalize(require(condition, message))
            self.prologue.append(relax.VarBinding(relax.Var("required", call.ty), call))

    def assume(self, condition: Any, text: str, kind: str = "RuntimeError") -> None:
        """Requires what export took for granted. Eager may well run where it does not hold."""
        self.require(condition, text, kind)
        if not isinstance(condition, bool):
            self.assumptions[tvm_ffi.StructuralKey(tirx.convert(condition))] = tirx.convert(
                condition
            )

    def require_equal(self, a: Size, b: Size, text: str) -> None:
        if not self._emitter.symbols.equal(a, b):
            self.assume(a == b, text)

    def fail_if_any(
        self, kind: str, text: str, is_bad: Callable[..., Scalar], *tensors: Tensor
    ) -> None:
        """Raises at run time if `is_bad` holds anywhere in tensors of one shape."""
        shape = shape_of(tensors[0])
        if not self.enabled or is_empty(shape):
            return

        def describe(*inputs: Any) -> Any:
            axes = [te.reduce_axis((index(0), index(size)), "k") for size in shape]
            term = tirx.convert(is_bad(*(x(*(k.var for k in axes)) for x in inputs))).astype(
                "uint8"
            )
            return compute([], lambda _: te.max(term, axis=axes) if axes else term, "flag")

        flag = self._emitter.kernel("flag", describe, *tensors, attrs=_FLAG)
        self._pending.append((self._emitter.or_if_empty(flag, shape, 0), self._message(kind, text)))

    def _any_set(self, flags: list[Tensor]) -> Tensor:
        def is_set(*values: Scalar) -> Scalar:
            return reduce(tirx.max, (x.astype("uint8") for x in values)) > 0

        while len(flags) > 1:
            groups = [
                flags[at : at + _MOST_COMBINED] for at in range(0, len(flags), _MOST_COMBINED)
            ]
            flags = [self._emitter.pointwise("any_flag", is_set, *x, attrs=_FLAG) for x in groups]
        return flags[0]

    def _emit(self, value: Tensor | None, tokens: list[Tensor]) -> Any:
        flags, messages = [x for x, _ in self._pending], [text for _, text in self._pending]
        self._pending = []
        if not flags and not tokens:
            return value
        summary = [self._emitter.for_host(self._any_set(flags))] if flags else []
        self.has_impure_data_checks |= value is None
        operands = [*(flags if len(flags) > 1 else []), *summary, *tokens]
        if self.input_sizes and value is not None:
            # Otherwise `Gradient` computes them again, and fails on their symbolic sizes.
            operands = [self._emitter.emit(relax.op.grad.start_checkpoint(x)) for x in operands]
        return self._emitter.emit(check(value, operands, messages))

    def flush(self) -> None:
        """Makes the waiting data checks here."""
        self._emit(None, [])

    def finish(self, result: Tensor | None) -> Any:
        """A result that depends on every check, so that no pass drops one as dead code."""
        return self._emit(result, [binding.var for binding in self.prologue])
