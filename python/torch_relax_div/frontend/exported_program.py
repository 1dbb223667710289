"""Translates a `torch.export.ExportedProgram`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import tvm
from torch import fx
from torch.export import ExportedProgram

from ..ir.scalar import Size
from .base import BaseTranslator
from .capture.program import TRANSLATION_LOCK, Program, capture
from .main_function import Convention, build_module, declare

_SCALAR_DTYPES = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


class ExportedProgramTranslator(BaseTranslator):
    """`main` takes the flattened user inputs, and returns the flattened outputs as a tuple."""

    input_sizes: dict[Any, Size]  # The variable of `main` for each of torch's expressions.

    def translate(self, exported_program: ExportedProgram, **convention: bool) -> tvm.IRModule:
        """Takes the options of `from_exported_program` that shape `main`."""
        with TRANSLATION_LOCK:
            program = capture(exported_program)
        return self.translate_program(program, tuple, **convention)

    def translate_program(
        self, program: Program, arrange: Callable[[list[Any]], Any] = tuple, **convention: bool
    ) -> tvm.IRModule:
        parameters = [(w.node.name, w) for w in program.weights if w.is_parameter]
        return build_module(
            self, program, Convention(**convention), self._declare_inputs, parameters, arrange
        )

    def _declare_inputs(self) -> dict[fx.Node, Any]:
        sizes = self.input_sizes = {}

        def size_for(size: int | torch.SymInt) -> Size:
            if isinstance(size, int) or size.node.expr.is_Integer:
                return int(size)
            expression = size.node.expr
            if expression not in sizes:
                name = expression.name if expression.is_Symbol else f"derived{len(sizes)}"
                sizes[expression] = self.symbols.new_size(name)
            return sizes[expression]

        declared = {}
        for node in self.program.user_inputs:
            fake: Any = node.meta.get("val")
            if isinstance(fake, torch.Tensor):
                declared[node] = declare(node.name, [size_for(n) for n in fake.shape], fake.dtype)
            elif type(fake) in _SCALAR_DTYPES:
                declared[node] = tvm.tirx.Var(node.name, _SCALAR_DTYPES[type(fake)])
                sizes.setdefault(fake.node.expr, declared[node])
        return declared


def from_exported_program(
    exported_program: ExportedProgram,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    no_bind_return_tuple: bool = False,
    custom_convert_map: Mapping[str, Callable[[fx.Node, BaseTranslator], Any]] | None = None,
    run_ep_decomposition: bool = True,
    runtime_checks: bool = True,
) -> tvm.IRModule:
    """Translates an exported program into a module with one Relax function, `main`.

    Args:
        exported_program: The result of `torch.export.export`.
        keep_params_as_input: Pass the parameters after the inputs, and attach their values for
            `relax.frontend.detach_params`. Otherwise they are constants.
        unwrap_unit_return_tuple: Return a single result as it is, not in a tuple.
        no_bind_return_tuple: Return the tuple of results without binding it to a variable.
        custom_convert_map: Converters by operator name, such as `"relu.default"`. Each is called
            with the node and the translator.
        run_ep_decomposition: As in TVM, write attention out as products and a softmax. Otherwise it
            is `nn.attention`. Any other operator is decomposed exactly when it has no converter.
        runtime_checks: Raise on an integer zero divisor or an index out of range. Without the
            checks `main` is still memory-safe, and those elements are unspecified.

    Raises:
        UnsupportedOperatorError: Lists every operator that cannot be translated.
    """
    translator = ExportedProgramTranslator(custom_convert_map, runtime_checks=runtime_checks)
    translator.writes_out = run_ep_decomposition
    return translator.translate(
        exported_program,
        keep_params_as_input=keep_params_as_input,
        unwrap_unit_return_tuple=unwrap_unit_return_tuple,
        no_bind_return_tuple=no_bind_return_tuple,
    )
