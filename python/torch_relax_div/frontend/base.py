"""The walk over a graph, and the promotion and division that both translators share."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from ..dtypes import HALVES, SUPPORTED, carrier
from ..errors import Refusal, Refused, Unsupported
from ..ir.scalar import Scalar, Size, all_of
from ..ir.symbolic import SYMBOLIC
from ..ir.values import Operand, Tensor, dtype_of, is_empty, is_tensor, literal_value, shape_of
from .capture import decompose
from .capture.probe import probe, recorded
from .capture.program import leaves, mutates, operator_name, schema_arguments
from .capture.source import location
from .conformance import bind_offsets, conform, require_supported
from .division import divide
from .emitter import NodeEmitter
from .pairs import Pair, is_complex
from .promotion import Promotion, promoted_dtype
from .registry import (
    CONVERTERS,
    FACTORISATIONS,
    PRECONDITIONS,
    REFUSALS,
    STORAGE_ARGUMENTS,
    converter_for,
    decomposition_for,
    has_stored_dtype,
    registered,
)


def _how_to_add(target: Any) -> str:
    name = operator_name(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return (
            f"the higher-order operator {name} is not translated. Register a function that emits "
            f"Relax with `@torch_relax_div.converter(torch.ops.higher_order.{name})`"
        )
    if not isinstance(target, torch._ops.OpOverload):
        return f"the Python function {name} is not translated"
    return (
        f"{name} has no converter or decomposition. Register one with "
        f"`@torch_relax_div.decomposition(torch.ops.{name})` on a PyTorch function that computes "
        f"the same, or with `@torch_relax_div.converter(torch.ops.{name})` on one that emits Relax"
    )


class BaseTranslator(NodeEmitter):
    """Translates one program. Subclasses capture it, and say how `main` is called.

    Every binary operator promotes through `_promote_binary_operands`, and every quotient goes
    through `_div` or `_reciprocal`, so an override changes them all.
    """

    writes_out = False  # Attention and recurrent layers, as simpler operators.
    has_eager_beside_it = False  # See `_leave_to_eager`.

    def __init__(
        self,
        custom_convert_map: Mapping[Any, Callable[..., Any]] | None = None,
        *,
        runtime_checks: bool = True,
    ):
        super().__init__(runtime_checks)
        self.custom_convert_map = dict(custom_convert_map or {})
        self.env: dict[fx.Node, Any] = {}
        self.params: dict[torch.Tensor, Tensor] = {}
        self.refusals: list[Refusal] = []
        self.refused: set[fx.Node] = set()
        self.decomposed: set[fx.Node] = set()
        self._decomposing: list[Any] = []

    # Promotion and division

    def _promote_binary_operands(self, lhs: Operand, rhs: Operand) -> tuple[Tensor, Tensor]:
        """Both operands as tensors of the dtype that torch promotes them to."""
        dtype = promoted_dtype(lhs, rhs)
        return self.scalar(lhs, dtype), self.scalar(rhs, dtype)

    def _true_division_operands(self, lhs: Operand, rhs: Operand) -> tuple[Tensor, Tensor]:
        """Like `_promote_binary_operands`, but integers and bools become the default float."""
        if promoted_dtype(lhs, rhs).is_floating_point:
            return self._promote_binary_operands(lhs, rhs)
        dtype = promoted_dtype(lhs, rhs, promotion=Promotion.INT_TO_FLOAT)
        return self.scalar(lhs, dtype), self.scalar(rhs, dtype)

    def _div(self, lhs: Operand, rhs: Operand, rounding_mode: str | None = None) -> Tensor:
        """`torch.div(lhs, rhs, rounding_mode=rounding_mode)`."""
        if rounding_mode is None:
            a, b = self._true_division_operands(lhs, rhs)
        else:
            a, b = self._promote_binary_operands(lhs, rhs)
        return self.scale(
            partial(divide, self, mode=rounding_mode), a, b, rhs, rounding_mode is None
        )

    def _reciprocal(self, x: Tensor) -> Tensor:
        """`torch.reciprocal(x)`."""
        one, x = self._true_division_operands(1, x)
        return divide(self, one, x, None)

    def scale(
        self,
        apply: Callable[[Tensor, Tensor], Tensor],
        a: Tensor,
        b: Tensor,
        rhs: Operand,
        is_one_step: bool = True,
    ) -> Tensor:
        """Multiplies or divides the promoted operands `a` and `b`; `rhs` is `b` before promotion.

        With 16-bit floats, torch treats a right operand that is one value in memory differently: it
        takes it at float32 precision and rounds only the result.
        """
        dtype = dtype_of(a)
        is_single = dtype in HALVES and self._is_one_value(rhs, dtype)
        is_held_exactly = isinstance(rhs, int | float) and rhs == literal_value(b)
        if is_single is False or (is_one_step and is_held_exactly):
            return apply(a, b)
        precise = self.cast(apply(self.widen(a), self.scalar(rhs, torch.float32)), dtype)
        if is_single is True:
            return precise
        return self.where(self.scalar(is_single, torch.bool), precise, apply(a, b))

    def _is_one_value(self, operand: Operand, dtype: torch.dtype) -> bool | Scalar:
        if not is_tensor(operand):
            return True
        sizes = shape_of(operand)
        fake = recorded(self.node.args[1]) if len(self.node.args) > 1 else None
        if isinstance(fake, torch.Tensor) and fake.dtype is dtype and fake.ndim == len(sizes):
            sizes = [
                n for n, stride in zip(sizes, fake.stride()) if self.symbols.value(stride) != 0
            ]
        sizes = [size for size in sizes if size != 1]
        if any(self.symbols.proves(size > 1) for size in sizes):
            return False
        return all_of(size == 1 for size in sizes) if sizes else True

    # As in the translators of TVM

    def retrieve_args(self, node: fx.Node) -> Any:
        return self._retrieve(node.args)

    @staticmethod
    def shape_of(tensor: Any) -> Any:
        return tensor.shape if isinstance(tensor, torch.Tensor) else tensor.ty.shape

    def _retrieve(self, argument: Any) -> Any:
        return fx.node.map_arg(argument, self.env.__getitem__)

    # The walk

    def walk(self, graph_module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """Translates a graph, and returns its outputs."""
        self.env.update(zip(graph_module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph_module.graph.nodes:
            if node.op == "get_attr":
                value = operator.attrgetter(node.target)(graph_module)
                self.env[node] = self.weight(value) if isinstance(value, torch.Tensor) else value
            elif node.op == "call_function" and self._decomposing:
                self.env[node] = self._translate(node)
            elif node.op == "call_function":
                self.env[node] = self._translate_or_refuse(node)
        return self._retrieve(graph_module.graph.output_node().args[0])

    def _translate_or_refuse(self, node: fx.Node) -> Any:
        """Goes on past a refusal, so that one error can list them all."""
        self.checks.location = where = location(node)
        if node.graph is self.program.graph_module.graph:
            self._outermost = node
        try:
            return self._translate(node)
        except Unsupported as reason:
            if node.target is not operator.getitem:
                self.refused.add(node)
                name = operator_name(node.target)
                self.refusals.append(Refusal(name, str(reason), where, self._outermost.name))
            return self.stand_in(node.meta.get("val"))

    def stand_in(self, fake: Any) -> Any:
        """A value of the recorded type that nothing computes."""
        if isinstance(fake, list | tuple):
            return [self.stand_in(item) for item in fake]
        for size in fake.shape if isinstance(fake, torch.Tensor) else [fake]:
            for symbol in size.node.expr.free_symbols if isinstance(size, SYMBOLIC) else ():
                self.symbols.values.setdefault(symbol, self.symbols.new_size(symbol.name))
        if isinstance(fake, torch.Tensor):
            dtype = carrier(fake.dtype)
            part = self.empty(self.sizes(fake), dtype if dtype in SUPPORTED else torch.uint8)
            return Pair(part, part) if fake.is_complex() else part
        return self.symbols.value(fake)

    def _translate(self, node: fx.Node) -> Any:
        outer = getattr(self, "node", node)
        self.node = node
        try:
            return conform(self, self._convert(node), node.meta.get("val"))
        finally:
            self.node = outer

    def _convert(self, node: fx.Node) -> Any:
        target: Any = node.target
        fake = node.meta.get("val")
        if (custom := self.custom_convert_map.get(target.__name__)) is not None:
            return custom(node, self)
        args, kwargs = self._retrieve((node.args, node.kwargs))
        if target is operator.getitem:
            is_refused = node.args[0] in self.refused
            return self.stand_in(fake) if is_refused and args[0] is None else args[0][args[1]]
        if target not in CONVERTERS and self._is_known_scalar(fake):
            return self.symbols.value(fake)
        values = leaves((fake, recorded((node.args, node.kwargs))))
        for value in values:
            require_supported(value)
        if self.has_eager_beside_it:
            _leave_to_eager(target, values)
        if isinstance(complaint := probe(node), str):
            raise Refused(f"eager PyTorch raises: {complaint}")

        reason = (
            "torch could not turn its write into a result"
            if mutates(node)
            else REFUSALS.get(target)
        )
        if reason is not None:
            raise Unsupported(reason)
        is_higher_order = isinstance(target, torch._ops.HigherOrderOperator)
        if target in PRECONDITIONS and (is_higher_order or not any(map(is_complex, values))):
            PRECONDITIONS[target](self, *args)
        if isinstance(fake, torch.Tensor) and is_empty(self._checked_sizes(fake)):
            return self.stand_in(fake)
        if convert := converter_for(target, values):
            if hasattr(target, "_schema"):
                arguments = schema_arguments(target, args, kwargs)
                args = [v for name, v in arguments.items() if not _is_storage(target, name)]
                kwargs = {}
            try:
                return convert(self, *args, **kwargs)
            except Refused:
                raise
            except Unsupported as declined:
                reason = str(declined)
        return self._decompose(node, reason, values)

    def _is_known_scalar(self, fake: Any) -> bool:
        if isinstance(fake, SYMBOLIC):
            return self.symbols.knows(fake.node.expr)
        # A custom operator's fake result says nothing about its real one.
        is_custom = getattr(self.node.target, "namespace", "aten") not in ("aten", "prim")
        return isinstance(fake, int | float) and not is_custom

    def _checked_sizes(self, fake: torch.Tensor) -> list[Size]:
        """The recorded shape, unless the data decides it. Torch takes every size for 2 or more."""
        if not all(isinstance(n, int) or self.symbols.knows(n.node.expr) for n in fake.shape):
            return []
        sizes = self.sizes(fake)
        for size in sizes:
            self.checks.assume(size >= 0, "the input is too small for this operator")
        return sizes

    def _decompose(self, node: fx.Node, declined: str | None, values: list[Any]) -> Any:
        target: Any = node.target
        rule = decomposition_for(target, values)
        if rule is None and hasattr(target, "_schema"):
            rule = decompose.torch_decomposition(target)
        # Some rules call their own operator again, once for each dimension.
        if rule is None or self._decomposing.count(target) > 8:
            dtypes = dict.fromkeys(str(x.dtype) for x in values if isinstance(x, torch.Tensor))
            lack = f"{operator_name(target)} is not translated for {' and '.join(dtypes)}"
            is_known = registered(CONVERTERS, target)
            raise Unsupported(declined or (lack if is_known else _how_to_add(target)))
        try:
            graph = decompose.trace(node, rule, self.program.fake_mode)
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            prefix = "" if isinstance(error, NotImplementedError) else "its decomposition fails: "
            raise Unsupported(declined or prefix + summary) from error
        self.decomposed.add(node)
        self._decomposing.append(target)
        try:
            self.require_new_guards()
            results = self.walk(graph, self._retrieve(node.all_input_nodes))
            bind_offsets(self, node.meta.get("val"), recorded(graph.graph.output_node().args[0]))
            return results
        except Unsupported as error:
            raise type(error)(
                str(error) if isinstance(error, Refused) else declined or str(error)
            ) from error
        finally:
            self._decomposing.pop()

    def require_new_guards(self) -> None:
        """Enforces what torch has assumed about sizes, at export or while decomposing."""
        for guard in self.program.take_guards():
            if self.symbols.knows(guard):
                message = f"the input sizes break the guard {self.symbols.describe(guard)}"
                self.checks.assume(self.symbols.translate(guard), message, "ValueError")


def _leave_to_eager(target: Any, values: list[Any]) -> None:
    """Its random stream and its choice of signs are then kept, and its libraries are quicker."""
    if any(map(is_complex, values)):
        raise Refused("complex numbers are left to torch")
    if has_stored_dtype(values):
        raise Refused("float8 and wide unsigned numbers are left to torch")
    if target in FACTORISATIONS:
        raise Refused("matrix factorisations are left to torch")
    if target is torch.ops.torch_relax_div.seed.default:
        raise Refused("random sampling is left to torch")


def _is_storage(target: Any, argument: str) -> bool:
    return target.namespace in ("aten", "prims") and argument in STORAGE_ARGUMENTS
