"""An ExportedProgram as a functional graph with its inputs and outputs sorted by role."""

import copy
import threading
import warnings
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import fx
from torch._functorch.predispatch import _vmap_increment_nesting
from torch._guards import detect_fake_mode, tracing
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ...errors import Refusal, TranslationError, UnsupportedOperatorError
from .guards import saved_guards, user_inputs
from .private_writes import is_hidden_view, without_private_writes
from .probe import call_nodes, recorded, with_eager_dtypes
from .writes import mend_writes, refusing_overlaps, require_fitting_writes

aten = torch.ops.aten

# Export, torch's default dtype and TVM's current block builder are global to the process.
TRANSLATION_LOCK = threading.RLock()

# Their schemas do not say that they update the running statistics, if the named argument is true.
_UPDATES_STATISTICS = {
    aten.batch_norm.default: "training",
    aten.native_batch_norm.default: "training",
    aten._batch_norm_impl_index.default: "training",
    aten.instance_norm.default: "use_input_stats",
}


@dataclass(frozen=True)
class Weight:
    """A parameter, buffer or constant tensor of the program."""

    node: fx.Node
    name: str
    tensor: torch.Tensor
    is_parameter: bool


@dataclass(frozen=True)
class Program:
    graph_module: fx.GraphModule
    fake_mode: FakeTensorMode
    default_dtype: torch.dtype
    user_inputs: list[fx.Node]  # With those whose Python value is baked into the graph.
    examples: list[Any]  # One for each user input, or none.
    state: list[Weight]  # The weights that the program writes to.
    weights: list[Weight]  # The others.
    user_outputs: list[int]  # Positions among the graph's outputs.
    mutations: dict[fx.Node, int]  # From a written input or weight to its new value's position.
    ranges: Mapping[sympy.Basic, Any]
    guards: dict[sympy.Basic, bool]  # True once taken.
    original: fx.GraphModule | None = None  # As exported, with the operators that eager calls.
    admits_small_sizes: bool = False  # Whether a lower bound of 2 lets 0 and 1 pass.

    @property
    def results(self) -> list[Any]:
        """As torch recorded them: the outputs, and then the values that are written."""
        outputs = recorded(self.graph_module.graph.output_node().args[0])
        return [outputs[n] for n in (*self.user_outputs, *self.mutations.values())]

    def with_state(self, names: Set[str]) -> "Program":
        """These weights are state too, as another entry point writes to them."""
        state = [*self.state, *(x for x in self.weights if x.name in names)]
        return replace(self, state=state, weights=[x for x in self.weights if x.name not in names])

    def take_guards(self) -> list[sympy.Basic]:
        """The guards that no earlier call returned. Tracing a decomposition can add some."""
        if (shape_env := self.fake_mode.shape_env) is None:
            return []
        for guard in shape_env.guards:
            self.guards.setdefault(guard.expr, False)
        new = [guard for guard, taken in self.guards.items() if not taken]
        self.guards.update(dict.fromkeys(new, True))
        # A guard may name a size that was later found to equal another, and is then in no shape.
        renamed = (shape_env.replace(guard) for guard in new)
        return [x for x in dict.fromkeys([*new, *renamed]) if x is not sympy.true]

    def twin_inputs(self) -> list[tuple[fx.Node, fx.Node]]:
        """Each unused input whose example was the very tensor of a used one, with that one."""
        examples = list(zip(self.user_inputs, self.examples))
        used = {id(x): node for node, x in examples if isinstance(x, torch.Tensor) and node.users}
        return [(node, used[id(x)]) for node, x in examples if not node.users and id(x) in used]

    def size_range(self, symbol: sympy.Symbol) -> tuple[int | None, int | None]:
        """The integer bounds that the program was exported for; None where there is none."""
        bounds = self.ranges.get(symbol)
        if bounds is None or not symbol.is_integer:
            return None, None
        lower, upper = (
            int(bound) if isinstance(bound, sympy.Integer) and abs(bound) < 2**62 else None
            for bound in (bounds.lower, bounds.upper)
        )
        return 0 if self.admits_small_sizes and lower == 2 else lower, upper

    def small_sizes(self, symbol: sympy.Symbol) -> list[int]:
        """Which of 0 and 1 a symbol may be, although export took it for 2 or more."""
        return list(range(max(self.size_range(symbol)[0] or 0, 0), 2)) if symbol.is_positive else []


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def operator_name(target: Any) -> str:
    return str(target) if hasattr(target, "namespace") else target.__name__


def leaves(value: Any) -> list[Any]:
    return pytree.tree_leaves(value)


def schema_arguments(operator: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call, in the schema's order: by position, then name, then default."""
    return {
        formal.name: args[at] if at < len(args) else kwargs.get(formal.name, formal.default_value)
        for at, formal in enumerate(operator._schema.arguments)
    }


def mutates(node: fx.Node) -> bool:
    if node.target in _UPDATES_STATISTICS:
        arguments = schema_arguments(node.target, node.args, node.kwargs)
        return arguments[_UPDATES_STATISTICS[node.target]] and arguments["running_mean"] is not None
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _recorded_default_dtype(graph_module: fx.GraphModule) -> torch.dtype:
    """The default dtype at export, which shows where floats come from no float and no `dtype`."""
    for node in call_nodes(graph_module):
        result = node.meta.get("val")
        if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
            continue
        if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
            continue
        if node.target.overloadpacket not in (aten.float_power, aten.bincount) and not any(
            isinstance(argument, torch.dtype)
            or (isinstance(argument, torch.Tensor) and argument.is_floating_point())
            or (isinstance(argument, torch.Tensor) and argument.is_complex())
            for argument in leaves(recorded((node.args, node.kwargs)))
        ):
            return result.dtype
    return torch.get_default_dtype()


def _is_functional(graph_module: fx.GraphModule) -> bool:
    """Autocast and `vmap` count as effects: their casts and axes are not in the graph yet."""
    regions = torch.ops.higher_order.wrap_with_autocast, _vmap_increment_nesting
    return not any(mutates(node) or node.target in regions for node in call_nodes(graph_module))


def _is_subclass(fake: Any) -> bool:
    return is_traceable_wrapper_subclass(fake) and not fake.is_nested  # type: ignore[attr-defined]


def _has_subclasses(exported: ExportedProgram) -> bool:
    """Such as quantised weights. Making a program functional also takes them apart."""
    return any(_is_subclass(x.meta.get("val")) for x in exported.graph.find_nodes(op="placeholder"))


def _hidden_effects(graph_module: fx.GraphModule) -> dict[Any, Any]:
    """Functionalisation sees these writes and views only in the operators' decompositions."""
    mode = _fake_mode(graph_module)
    return {
        node.target: torch.export.default_decompositions()[node.target]  # type: ignore[index]
        for node in call_nodes(graph_module)
        if (node.target is aten.instance_norm.default and mutates(node))
        or is_hidden_view(node, mode)
    }


def _fake_mode(graph_module: fx.GraphModule) -> FakeTensorMode:
    values = leaves([node.meta.get("val") for node in graph_module.graph.nodes])
    with tracing(None):
        return detect_fake_mode(values) or FakeTensorMode(shape_env=ShapeEnv())


def _is_unused(node: fx.Node) -> bool:
    """Whether no tensor is made from it. A write too may be one that nothing sees."""
    is_tensor = node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
    return is_tensor and not any(
        x.op == "output" or any(map(torch.is_tensor, leaves(x.meta.get("val")))) for x in node.users
    )


def _keeping_unused(exported: ExportedProgram) -> ExportedProgram:
    """Functionalisation would drop a result that nothing reads, and with it eager's error."""
    module = exported.graph_module
    if not any(map(_is_unused, module.graph.nodes)):
        return exported
    graph, kept = copy.deepcopy(module.graph), copy.copy(exported)
    for node in list(filter(_is_unused, graph.nodes)):
        with graph.inserting_after(node):
            mark = graph.call_function(aten._assert_tensor_metadata.default, (node,))
        mark.meta = node.meta | {"val": None}
    kept._graph_module = fx.GraphModule(module, graph)
    kept._graph_module.meta.update(module.meta)
    return kept


def _functionalised(exported: ExportedProgram) -> ExportedProgram:
    # That pass takes `buffer.copy_(x)` for `x`, also where it casts or broadcasts.
    keeping_copies = patch.object(
        torch.export.exported_program, "_remove_unnecessary_copy_op_pass", lambda *both: both
    )
    with warnings.catch_warnings(), tracing(None), keeping_copies:
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # Torch warns itself.
        try:
            return exported.run_decompositions(_hidden_effects(exported.graph_module))
        except GuardOnDataDependentSymNode as error:
            reason = (
                f"torch cannot trace it again, as that needs {error.cond}, which the data decides"
            )
            refusal = Refusal("a program that writes in place", reason, "its graph", "")
            raise UnsupportedOperatorError([refusal]) from error
        except AssertionError as error:
            if "expected compiled_fn" not in str(error):
                raise
            raise TranslationError(
                "the program writes to a tensor that shares memory with another input or weight; "
                "if that is a buffer that another object also holds, export with strict=True"
            ) from error


def capture(exported: ExportedProgram) -> Program:
    if not isinstance(exported, ExportedProgram):
        raise TypeError(
            f"expected a torch.export.ExportedProgram, got {type(exported).__name__}; "
            "make one with torch.export.export(module, args)"
        )
    for node in user_inputs(exported):
        if _is_subclass(fake := node.meta.get("val")):
            raise TranslationError(
                f"input {node.name} is a {type(fake).__name__}, which torch can take apart only as "
                "a weight; pass the plain tensors that it holds"
            )
    dtype = _recorded_default_dtype(exported.graph_module)
    examples, original = leaves(exported.example_inputs or ()), exported.graph_module
    guards = saved_guards(exported, _fake_mode(exported.graph_module).shape_env)
    graph_module = original if _is_functional(original) else without_private_writes(original)
    if not _is_functional(graph_module) or _has_subclasses(exported):
        require_fitting_writes(original)
        with default_dtype(dtype), refusing_overlaps():
            exported = _functionalised(_keeping_unused(exported))
        mend_writes(original, graph_module := exported.graph_module)

    with default_dtype(dtype):
        graph_module = with_eager_dtypes(graph_module, _fake_mode(exported.graph_module))

    signature = exported.graph_signature
    tensors = {**exported.state_dict, **exported.constants}
    inputs, weights = [], []
    for node, spec in zip(graph_module.graph.find_nodes(op="placeholder"), signature.input_specs):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(node)
        elif spec.target is not None and isinstance(tensor := tensors[spec.target], torch.Tensor):
            weights.append(Weight(node, spec.target, tensor, spec.kind is InputKind.PARAMETER))
        else:
            raise TranslationError(f"input {node.name} is a {spec.kind.name}, not a tensor")

    inputs_by_name = {node.name: node for node in inputs}
    weights_by_name = {weight.name: weight.node for weight in weights}
    user_outputs, written = [], {}
    for position, output in enumerate(signature.output_specs):
        if output.kind is OutputKind.USER_INPUT_MUTATION:
            written[inputs_by_name[str(output.target)]] = position
        elif output.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            written[weights_by_name[str(output.target)]] = position
        else:
            user_outputs.append(position)
    state = [weight for weight in weights if weight.node in written]
    order = [*inputs, *(weight.node for weight in state)]
    return Program(
        graph_module=graph_module,
        fake_mode=_fake_mode(exported.graph_module),
        default_dtype=dtype,
        user_inputs=inputs,
        examples=examples,
        state=state,
        weights=[weight for weight in weights if weight.node not in written],
        user_outputs=user_outputs,
        mutations={node: written[node] for node in order if node in written},
        ranges=exported.range_constraints,
        guards=dict.fromkeys(guards, False),
        original=original,
    )


def capture_graph(graph_module: fx.GraphModule) -> Program:
    """A functional ATen graph from `torch.compile`, whose guards dynamo enforces."""
    fake_mode = _fake_mode(graph_module)
    shape_env = fake_mode.shape_env or ShapeEnv()
    graph_module = with_eager_dtypes(graph_module, fake_mode)
    return Program(
        graph_module=graph_module,
        fake_mode=fake_mode,
        default_dtype=torch.get_default_dtype(),
        user_inputs=list(graph_module.graph.find_nodes(op="placeholder")),
        examples=[],
        state=[],
        weights=[],
        user_outputs=list(range(len(leaves(graph_module.graph.output_node().args)))),
        mutations={},
        ranges=shape_env.var_to_range,
        guards={guard.expr: True for guard in shape_env.guards},
    )
