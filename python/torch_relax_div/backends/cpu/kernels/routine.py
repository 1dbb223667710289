"""Code that kernels call rather than hold, so that a model's layers compile it only once."""

from collections.abc import Callable
from functools import cache
from typing import Any

from tvm import ir, tirx

from ....ir.code import buffer
from ....ir.scalar import Scalar
from ..llvm.statements import call, standalone
from ..machine import Machine
from .kernel import Kernel, Writer

_BUFFER, _SIZE = object(), object()


@cache
def _written(
    write: Callable[..., None], machine: Machine, *forms: Any
) -> tuple[str, tirx.PrimFunc]:
    buffers = {n: buffer([1], "float32") for n, x in enumerate(forms) if x is _BUFFER}
    sizes = {n: tirx.Var("size", "int64") for n, x in enumerate(forms) if x is _SIZE}
    write(writer := Writer(machine), *(dict(enumerate(forms)) | buffers | sizes).values())
    return standalone(writer.code.finish(), [*buffers.values()], [*sizes.values()], machine)


def routine(write: Callable[..., None]) -> Callable[..., None]:
    """`write(writer, ...)` becomes `call(kernel, ...)`.

    An element of float32 arrives as the buffer that starts there; these come first. Any other
    expression arrives as a variable. Python values arrive as they are, and each gets its own code.
    """

    def called(kernel: Kernel, *arguments: Any) -> None:
        passed: list[Scalar] = [x for x in arguments if isinstance(x, ir.Expr)]
        forms = (
            _BUFFER if isinstance(x, ir.TensorLoad) else _SIZE if isinstance(x, ir.Expr) else x
            for x in arguments
        )
        name, kernel.routines[name] = _written(write, kernel.machine, *forms)
        kernel.code.emit(call(name, *passed))

    return called
