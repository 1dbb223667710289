"""Builds `main` around the walk: its parameters, its checks on them, and its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import tvm
from torch import fx
from torch.utils import _pytree as pytree
from tvm import ir, relax, tirx

from ..dtypes import CARRIERS, COMPLEX, SUPPORTED, carrier, tvm_name
from ..errors import Refusal, Unsupported, UnsupportedOperatorError
from ..ir.function import OPAQUE
from ..ir.scalar import Size, index, is_nan, kind, literal, negate
from ..ir.symbolic import SYMBOLIC
from ..ir.tags import WRITTEN
from ..ir.values import constant, dtype_of, is_empty, is_symbolic, is_tensor, shape_of
from ..primitives.marks import marked
from ..runtime.with_torch import as_reals
from . import ops  # noqa: F401  (registers the converters)
from .base import BaseTranslator
from .capture.probe import recorded
from .capture.program import TRANSLATION_LOCK, Program, Weight, default_dtype
from .capture.source import location
from .capture.surprises import surprises, unconditional_nodes
from .conformance import bind_symbol, require_supported
from .pairs import is_complex, joined, split
from .registry import has_stored_dtype


@dataclass(frozen=True)
class Convention:
    """How `main` is called. The options are those of TVM's importer."""

    keep_params_as_input: bool = False
    unwrap_unit_return_tuple: bool = False
    no_bind_return_tuple: bool = False


def declare(name: str, shape: Sequence[Size], dtype: torch.dtype) -> Any:
    """An unsupported dtype is refused elsewhere, with the operators that use it."""
    shape, dtype = ([*shape, 2], dtype.to_real()) if dtype in COMPLEX else (shape, dtype)
    name_of_dtype = tvm_name(dtype if dtype in (*SUPPORTED, *CARRIERS) else torch.uint8)
    return relax.Var(name, relax.TensorType([index(size) for size in shape], name_of_dtype))


def _refuse_unsupported_inputs(t: BaseTranslator) -> set[fx.Node]:
    refused = set()
    for node in t.program.graph_module.graph.find_nodes(op="placeholder"):
        try:
            require_supported(node.meta.get("val"))
        except Unsupported as reason:
            t.refusals.append(Refusal("input", str(reason), node.name, node.name))
            refused.add(node)
    return refused


def _accept_inputs(t: BaseTranslator, declared: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
    """Gives torch's symbols their values, and requires what export assumed of them."""
    dims = []
    for node, variable in declared.items():
        fake = node.meta["val"]
        if is_symbolic(variable):
            dims.append((fake, variable, variable.name))
        else:
            for axis, pair in enumerate(zip(fake.shape, shape_of(variable))):
                dims.append((*pair, f"dimension {axis} of {variable.name}"))
    for size, actual, what in dims:
        t.checks.input_sizes.update(tirx.analysis.undefined_vars(index(actual)))
        if isinstance(size, SYMBOLIC):
            t.symbols.descriptions.setdefault(size.node.expr, what)
            if isinstance(actual, ir.Var) and size.node.hint is not None:
                t.example_sizes[actual] = index(int(size.node.hint))
    # A plain symbol is read off its dimension; only the rest have to be solved for.
    for size, actual, what in sorted(dims, key=lambda dim: not _is_plain(dim[0])):
        bind_symbol(t, size, actual, what)
    for size, actual, what in dims:
        wanted = t.symbols.describe(size.node.expr) if isinstance(size, SYMBOLIC) else size
        if not t.symbols.equal(actual, t.symbols.value(size)):
            t.checks.require(
                actual == t.symbols.value(size), f"{what} must be {wanted}", "ValueError"
            )
    t.require_new_guards()
    return {
        node: _as_recorded(t, variable, node.meta["val"]) for node, variable in declared.items()
    }


def _as_recorded(t: BaseTranslator, variable: Any, fake: Any) -> Any:
    if is_symbolic(variable):
        return variable
    shape = [*t.sizes(fake), *[2] * is_complex(fake)]
    if is_empty(shape):  # Some of TVM's kernels refuse the strides that torch gives these.
        return t.empty(shape, dtype_of(variable))
    return t.assume_shape(variable, shape)


def _reinterpreted(t: BaseTranslator, x: Any, dtype: torch.dtype) -> Any:
    if is_empty(shape_of(x)):
        return t.empty(shape_of(x), dtype)
    # Fused, a float8 could end up in a GPU's local memory, where TVM holds it as a wider float.
    return t.pointwise("reinterpret", partial(tirx.reinterpret, tvm_name(dtype)), x, attrs=OPAQUE)


def _entering(t: BaseTranslator, x: Any, fake: Any) -> Any:
    if has_stored_dtype([fake]):
        return _reinterpreted(t, x, carrier(fake.dtype))
    return split(t, x) if is_complex(fake) else x


def _leaving(t: BaseTranslator, x: Any, fake: Any) -> Any:
    return _reinterpreted(t, x, fake.dtype) if has_stored_dtype([fake]) else joined(t, x)


def _require_twins_equal(t: BaseTranslator, values: dict[fx.Node, Any]) -> None:
    """Export traces a tensor that it is given twice as one input, and leaves the other unused."""
    for unused, used in t.program.twin_inputs():
        a, b = values[unused], values[used]
        a = t.assume_shape(a, shape_of(b))
        t.checks.fail_if_any(
            "ValueError",
            f"{unused.name} and {used.name} must be equal: export was given one tensor for both",
            lambda x, y: negate(x.equal(y) | (is_nan(x) & is_nan(y))),
            t.widen(a),
            t.widen(b),
        )


def _exclude_surprises(t: BaseTranslator) -> None:
    for node in unconditional_nodes(t.program.original) if t.program.original else ():
        for sizes, error in surprises(node, t.program.small_sizes):
            if all(map(t.symbols.knows, sizes)):
                values = [(t.symbols.values[symbol], n) for symbol, n in sizes.items()]
                t.checks.location, cause = location(node), str(error).strip().partition("\n")[0]
                t.checks.assume(
                    tirx.any(*(x < 2 if n == 2 else x != n for x, n in values)),
                    f"eager PyTorch raises: {cause}" if error else "export assumed a larger size",
                    "IndexError" if isinstance(error, IndexError) else "RuntimeError",
                )


def _is_plain(size: Any) -> bool:
    return isinstance(size, SYMBOLIC) and size.node.expr.is_Symbol


def _as_result(t: BaseTranslator, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return relax.Tuple([_as_result(t, item) for item in value])
    if value is None:
        return relax.op.null_value()
    if isinstance(value, str):
        return ir.StringImm(value)
    if isinstance(value, bool | int | float):
        value = literal(value, {bool: "bool", int: "int64", float: "float64"}[type(value)])
    if is_symbolic(value) and kind(value) == "bool":  # The virtual machine would return an int.
        flag = t.for_host(t.scalar(value, torch.bool))
        return t.emit(relax.op.call_pure_packed("vm.builtin.read_if_cond", flag, ty_args=value.ty))
    return t.emit(value) if is_symbolic(value) else t.owned(value)


def _with_checks(t: BaseTranslator, result: Any) -> Any:
    """The first tensor passes through them."""
    values, structure = pytree.tree_flatten(result)
    first = next((n for n, x in enumerate(values) if is_tensor(x)), None)
    if first is None:
        t.checks.finish(None)
    else:
        values[first] = t.checks.finish(t.owned(values[first]))
    return pytree.tree_unflatten(values, structure)


def _size_bounds(t: BaseTranslator) -> dict[str, dict[str, int]]:
    """The attributes from which TVM plans memory for dynamic shapes."""
    attrs: dict[str, dict[str, int]] = {}
    for symbol, value in t.symbols.values.items():
        if isinstance(value, ir.Var) and value in t.checks.input_sizes:
            for name, bound in zip(("lower", "upper"), t.program.size_range(symbol)):
                if bound is not None:
                    attrs.setdefault(f"tir_var_{name}_bound", {})[value.name] = bound
    return attrs


def _with_prologue(
    t: BaseTranslator, main: relax.Function, attrs: dict[str, Any]
) -> relax.Function:
    body = relax.SeqExpr([relax.BindingBlock(t.checks.prologue), *main.body.blocks], main.body.body)
    is_pure = not t.checks.has_impure_data_checks
    if is_pure and t.checks.has_impure_requirements:
        # Like the checks of a signature, those on sizes leave a function pure.
        attrs = {**attrs, "relax.force_pure": True}
    function = relax.Function(main.params, body, main.ret_ty, is_pure, main.attrs)
    return function.with_attr(attrs) if attrs else function


def build_module(
    t: BaseTranslator,
    program: Program,
    convention: Convention,
    declare_inputs: Callable[[], dict[fx.Node, Any]],
    parameters: Sequence[tuple[str, Weight]],
    arrange: Callable[[list[Any]], Any] = tuple,
) -> tvm.IRModule:
    """`main(*inputs, *state, *parameters)` returns the outputs, then the values that it wrote.

    `arrange` gives the flat outputs the structure that `main` returns them in.
    """
    t.program = program
    refused = _refuse_unsupported_inputs(t)
    declared = declare_inputs()
    state = {w.node: declare(w.node.name, w.tensor.shape, w.tensor.dtype) for w in program.state}
    kept = parameters if convention.keep_params_as_input else []
    weights = {w.node: declare(name, w.tensor.shape, w.tensor.dtype) for name, w in kept}
    signature = [*declared.values(), *state.values(), *weights.values()]
    builder = t.block_builder

    with (
        TRANSLATION_LOCK,
        default_dtype(program.default_dtype),
        builder.function("main", signature),
    ):
        try:
            values = {**_accept_inputs(t, declared), **state, **weights}
            _require_twins_equal(t, values)
            values = {node: _entering(t, x, node.meta["val"]) for node, x in values.items()}
            t.params.update({weight.tensor: weights[weight.node] for _, weight in kept})
            for weight in program.weights:
                if weight.node in refused:
                    values[weight.node] = t.stand_in(weight.tensor)
                elif weight.node not in values:  # Tied weights share one constant.
                    known = t.params.get(weight.tensor)
                    values[weight.node] = t.weight(weight.tensor) if known is None else known
                t.params[weight.tensor] = values[weight.node]
            placeholders = program.graph_module.graph.find_nodes(op="placeholder")
            inputs = [values.get(node, node.meta.get("val")) for node in placeholders]
            outputs = t.walk(program.graph_module, inputs)
            fakes = recorded(program.graph_module.graph.output_node().args[0])
            outputs = list(map(partial(_leaving, t), outputs, fakes))
            if t.refusals:
                raise UnsupportedOperatorError(t.refusals)
            _exclude_surprises(t)
        except BaseException as error:
            builder._end_block()  # TVM logs a warning about a builder that is dropped half-way.
            if isinstance(error, Unsupported):
                raise UnsupportedOperatorError(
                    [Refusal("input", str(error), "the signature", "")]
                ) from error
            raise
        result = arrange([outputs[position] for position in program.user_outputs])
        if program.mutations:
            written = [outputs[position] for position in program.mutations.values()]
            result = (*result, *written) if isinstance(result, list | tuple) else (result, *written)
        is_tuple = isinstance(result, list | tuple)
        if is_tuple and convention.unwrap_unit_return_tuple and len(result) == 1:
            result, is_tuple = result[0], False
        result = _as_result(t, _with_checks(t, result))
        if is_tuple and not convention.no_bind_return_tuple:
            result = t.emit(result)
        builder.emit_func_output(result)

    attrs: dict[str, Any] = _size_bounds(t)
    if program.mutations:
        positions = [[*declared, *state].index(node) for node in program.mutations]
        count = sum(node in declared for node in program.mutations)
        attrs[WRITTEN] = [positions[:count], positions[count:], []]
    if convention.keep_params_as_input:
        attrs["num_input"] = len(declared) + len(state)
        attrs["params"] = [constant(as_reals(weight.tensor)).value for _, weight in kept]
    module = builder.finalize()
    module["main"] = _with_prologue(t, module["main"], attrs)
    passes = [
        relax.transform.Normalize(),
        relax.transform.ConvertToDataflow(min_size=1),
        relax.transform.DeadCodeElimination(),
    ]
    return marked(tvm.transform.Sequential(passes)(module))
