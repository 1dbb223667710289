"""Emits standard Relax operators, and kernels for what Relax lacks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tvm import relax, sym, te, tirx

from ..dtypes import computation_dtype, tvm_name, wrap_scalar
from . import scalar
from .code import Buffer, Statement, buffer
from .function import OPAQUE, LaneCode, prim_func
from .kernels import (
    apart_with_named_sizes,
    unlike_copy,
    unlike_matrix_vector,
    unlike_narrow_sum,
    without_single_terms,
)
from .scalar import Scalar, Size, index
from .symbolic import Symbols
from .tags import ForHost, Tag
from .values import (
    Operand,
    Tensor,
    constant,
    constant_value,
    dtype_of,
    is_empty,
    is_static,
    is_symbolic,
    is_tensor,
    literal_value,
    rank_of,
    shape_of,
)


def broadcast_index(position: Sequence[Scalar], shape: Sequence[Size]) -> tuple[Scalar, ...]:
    """Where a tensor of `shape` is read for a position of the broadcast result."""
    trailing = position[len(position) - len(shape) :]
    return tuple(index(0) if scalar.static(n) == 1 else i for i, n in zip(trailing, shape))


def compute(shape: Sequence[Size], element: Callable[[list[Scalar]], Scalar], name: str) -> Any:
    """One stage of a kernel. `element` may `share` values, unless it is a reduction."""

    def at(*position: Scalar) -> Scalar:
        return scalar.scope(lambda: without_single_terms(tirx.convert(element(list(position)))))

    return te.compute([index(size) for size in shape], at, name=name)


class Emitter:
    """The vocabulary that converters and lowerings share."""

    def __init__(self, block_builder: relax.BlockBuilder, symbols: Symbols):
        self.block_builder, self.symbols = block_builder, symbols

    def emit(self, expression: Any) -> Tensor:
        return self.block_builder.emit(expression)

    # Kernels

    def analysable(self, kernel: tirx.PrimFunc) -> tirx.PrimFunc:
        """The kernel in a form on which TVM's passes do not fail, whatever the target."""
        return apart_with_named_sizes(unlike_narrow_sum(unlike_copy(kernel)))

    def call_kernel(
        self,
        name: str,
        kernel: tirx.PrimFunc,
        tensors: Sequence[Tensor],
        sizes: Sequence[Scalar],
        types: list[Any],
    ) -> Any:
        """Subclasses say here what may be fused with it."""
        kernel = self.analysable(kernel)
        callee = self.block_builder.add_func(kernel, name)
        return self.block_builder.emit(relax.call_tir(callee, [*tensors, *sizes], types))

    def call_body(
        self,
        name: str,
        tensors: Sequence[Tensor],
        buffers: Sequence[Buffer],
        body: Statement,
        attrs: dict[str, Any],
    ) -> list[Tensor]:
        """`buffers` stand for `tensors`, and then for the results."""
        inputs, outputs = buffers[: len(tensors)], buffers[len(tensors) :]
        kernel, sizes = prim_func(inputs, outputs, body, attrs)
        device = next((x.ty.vdevice for x in tensors if x.ty.vdevice is not None), None)
        types = [relax.TensorType(list(out.ty.shape), out.ty.dtype, device) for out in outputs]
        result = self.call_kernel(name, kernel, tensors, sizes, types)
        return [result] if len(types) == 1 else [self.emit(result[i]) for i in range(len(types))]

    def kernel(
        self,
        name: str,
        describe: Callable[..., Any],
        *tensors: Tensor,
        attrs: dict[str, Any] | None = None,
    ) -> Tensor:
        """Emits the tensor expression that `describe` builds from stand-ins for `tensors`."""
        inputs = [
            te.placeholder(list(x.ty.shape.values), str(x.ty.dtype), f"input{i}")
            for i, x in enumerate(tensors)
        ]
        function = te.create_prim_func([*inputs, describe(*inputs)], "int64")
        body, attrs = function.body, attrs or {}
        if (hidden := unlike_matrix_vector(body)) is not None:
            body, attrs = hidden, attrs | OPAQUE
        return self.call_body(name, tensors, list(function.params), body, attrs)[0]

    def generate(
        self,
        name: str,
        shape: Sequence[Size],
        element: Callable[..., Scalar],
        *tensors: Tensor,
        attrs: dict[str, Any] | None = None,
    ) -> Tensor:
        """The tensor whose value at a position is `element(position, *tensors)`."""

        def describe(*inputs: Any) -> Any:
            return compute(shape, lambda position: element(position, *inputs), name)

        return self.kernel(name, describe, *tensors, attrs=attrs)

    def pointwise(
        self,
        name: str,
        function: Callable[..., Scalar],
        *tensors: Tensor,
        attrs: dict[str, Any] | None = None,
    ) -> Tensor:
        """Applies a scalar function to broadcast tensors."""
        tensors, shape = self.align(*tensors)

        def element(position: list[Scalar], *inputs: Any) -> Scalar:
            return function(*(x(*broadcast_index(position, x.shape)) for x in inputs))

        return self.generate(name, shape, element, *tensors, attrs=attrs)

    def copy(self, x: Tensor, attrs: dict[str, Any] | None = None) -> Tensor:
        return self.pointwise("copy", lambda value: value, x, attrs=attrs)

    def for_host(self, x: Tensor) -> Tensor:
        """Integers for a branch or a builtin to read, once the device has finished them."""
        # TVM would replace a plain copy with a view.
        return self.pointwise("for_host", lambda v: v | v, x, attrs=OPAQUE | ForHost().attrs())

    def procedure(
        self,
        name: str,
        write: Callable[..., None],
        tensors: Sequence[Tensor],
        results: Sequence[tuple[Sequence[Size], torch.dtype]],
        tag: Tag | None = None,
    ) -> list[Tensor]:
        """A kernel with control flow: `write(code, *inputs, *outputs)` fills in a `LaneCode`."""
        inputs = [buffer(shape_of(x), str(x.ty.dtype), f"input{i}") for i, x in enumerate(tensors)]
        outputs = [buffer(s, tvm_name(d), f"output{i}") for i, (s, d) in enumerate(results)]
        code = LaneCode(inputs, outputs)
        write(code, *inputs, *outputs)
        attrs = OPAQUE | (tag.attrs() if tag else {})
        return self.call_body(name, tensors, [*inputs, *outputs], code.root(), attrs)

    # Creation

    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
        """A tensor of no elements. TVM fails on an empty constant, so nothing here folds to one."""
        sizes = relax.ShapeExpr([index(size) for size in shape])
        return self.emit(relax.op.builtin.alloc_tensor(sizes, tvm_name(dtype), 0))

    def weight(self, tensor: torch.Tensor) -> Tensor:
        return constant(tensor) if tensor.numel() else self.empty(list(tensor.shape), tensor.dtype)

    def scalar(self, value: Operand, dtype: torch.dtype) -> Tensor:
        """An operand as a tensor of `dtype`. A number that does not fit wraps or rounds."""
        if is_symbolic(value):
            value = self.generate("scalar", [], lambda _: value)
        if is_tensor(value):
            return self.cast(value, dtype)
        return constant(torch.tensor(wrap_scalar(value, dtype), dtype=dtype, device="cpu"))

    def full(self, shape: Sequence[Size], value: Operand, dtype: torch.dtype) -> Tensor:
        return self.broadcast_to(self.scalar(value, dtype), shape)

    def owned(self, x: Tensor) -> Tensor:
        """`x`, or a copy if it is a constant: a caller may write to what it is handed."""
        return x if constant_value(x) is None else self.copy(x)

    # Views

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        if self.has_shape(x, shape):
            return x
        if is_empty(shape):  # Relax reads a 0 as "keep this size".
            return self.empty(shape, dtype_of(x))
        return self.emit(relax.op.reshape(x, relax.ShapeExpr([index(size) for size in shape])))

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if list(axes) == list(range(rank_of(x))):
            return x
        return self.emit(relax.op.permute_dims(x, list(axes)))

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        axes = list(range(rank_of(x)))
        axes.insert(destination % len(axes), axes.pop(source))
        return self.permute(x, axes)

    def broadcast_to(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        if is_empty(shape):
            return self.empty(shape, dtype_of(x))
        x = self._agree(x, shape)
        if self.has_shape(x, shape):
            return x
        return self.emit(relax.op.broadcast_to(x, relax.ShapeExpr([index(n) for n in shape])))

    def at_least_1d(self, x: Tensor) -> Tensor:
        return self.reshape(x, shape_of(x) or [1])

    def has_shape(self, x: Tensor, shape: Sequence[Size]) -> bool:
        return rank_of(x) == len(shape) and all(map(self.symbols.equal, shape_of(x), shape))

    def assume_shape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """`x` under a shape that it is known to have, where TVM cannot tell."""
        return x if self.has_shape(x, shape) else self._respelled(x, shape)

    def _respelled(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        # Not a `match_cast`, which stops fusion, and which TVM's canonicalisation may drop.
        return self.generate("same", shape, lambda position, source: source(*position), x)

    def _agree(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """Relax knows no ranges, so the sizes must be seen to be equal without them."""
        own, trailing = shape_of(x), shape[len(shape) - rank_of(x) :]
        wanted = [1 if a == 1 else b for a, b in zip(own, trailing)]
        if is_static([*own, *wanted]):
            return self.assume_shape(x, wanted)
        is_plain = all(map(sym.Analyzer().can_prove_equal, map(index, own), map(index, wanted)))
        return x if is_plain else self._respelled(x, wanted)

    def align(self, *tensors: Tensor) -> tuple[tuple[Tensor, ...], list[Size]]:
        """The broadcast shape, and the tensors with their sizes spelled as it spells them."""
        shape: list[Size] = [1] * max(map(rank_of, tensors))
        for tensor in tensors:
            for axis, size in enumerate(shape_of(tensor), len(shape) - rank_of(tensor)):
                if shape[axis] == 1:
                    shape[axis] = size
        return tuple(self._agree(tensor, shape) for tensor in tensors), shape

    # Elementwise operators

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype_of(x) is dtype:
            return x
        if (value := literal_value(x)) is not None:
            return constant(torch.tensor(value, dtype=dtype_of(x), device="cpu").to(dtype))
        return self.emit(relax.op.astype(x, tvm_name(dtype)))

    def widen(self, x: Tensor) -> Tensor:
        """16-bit floats as float32; anything else as it is."""
        return self.cast(x, computation_dtype(dtype_of(x)))

    def binary(self, operator: Callable[..., Any], a: Tensor, b: Operand) -> Tensor:
        """A Relax operator on tensors of one dtype, which a number takes too."""
        return self.emit(
            operator(*self.align(a, b if is_tensor(b) else self.scalar(b, dtype_of(a)))[0])
        )

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self.emit(relax.op.where(*self.align(condition, a, b)[0]))

    def or_if_empty(self, result: Tensor, reduced: Sequence[Size], neutral: int) -> Tensor:
        """The result of a reduction. If a dynamic size is 0, TVM leaves it uninitialised."""
        risky = [
            size > 0
            for size in reduced
            if not (isinstance(size, int) or self.symbols.proves(size > 0))
            and not any(self.symbols.equal(size, kept) for kept in shape_of(result))
        ]
        if not risky:
            return result
        has_terms = tirx.all(*risky)
        return self.pointwise(
            "or_neutral", lambda v: scalar.select(has_terms, v, int(neutral)), result
        )
