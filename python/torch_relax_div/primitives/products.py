"""Matrix products and convolutions."""

from typing import Any

import torch
from tvm import ir, relax, te, tirx

from ..dtypes import HALVES, tvm_name
from ..ir.emitter import compute
from ..ir.function import INJECTIVE
from ..ir.scalar import Scalar, Size, all_of, ceil_div, index, like, product, ravel, unravel
from ..ir.tags import AwaitsBias
from ..ir.values import Tensor, are_ones, dtype_of, is_empty, rank_of, shape_of
from ..ir.windows import is_inside, tap, zero_outside
from .casts import rounded
from .lowering import Lowering, lowers
from .reduction import accumulator_dtype

R = relax.op

CONVOLUTIONS = {1: R.nn.conv1d, 2: R.nn.conv2d, 3: R.nn.conv3d}
_MATMUL = ir.Op.get("relax.matmul")
_OPTIONS = (
    "strides",
    "padding",
    "dilation",
    "groups",
    "data_layout",
    "kernel_layout",
    "out_layout",
)
_ROWS_IN_A_BLOCK = 16
_FEWEST_PACKED_CHANNELS = 8


def _again(call: Any, a: Tensor, b: Tensor, dtype: torch.dtype) -> Any:
    """The same operator, on other operands and for another result dtype."""
    if call.op.same_as(_MATMUL):
        return R.matmul(a, b, tvm_name(dtype))
    options = {name: getattr(call.attrs, name) for name in _OPTIONS}
    return CONVOLUTIONS[len(call.attrs.strides)](a, b, **options, out_dtype=tvm_name(dtype))


def _summed_sizes(call: Any) -> list[Size]:
    left, right = map(shape_of, call.args)
    if call.op.same_as(_MATMUL):
        return left[-1:]
    axes = filter(str.isalpha, call.attrs.kernel_layout)
    return [size for size, axis in zip(right, axes) if axis not in "Oo"]


def is_long_product(e: Lowering, call: Any) -> bool:
    """Whether it may add up more terms than float32 holds."""
    return not e.symbols.proves(product(_summed_sizes(call)) <= e.traits.longest_float32_product)


def has_torch_layout(call: Any, kernel: str = "OI") -> bool:
    spatial, attrs = "DHW"[-len(call.attrs.strides) :], call.attrs
    layouts = attrs.data_layout, attrs.out_layout, attrs.kernel_layout
    return layouts == ("NC" + spatial, "NC" + spatial, kernel + spatial)


def _turned_matmul(e: Lowering, a: Tensor, b: Tensor) -> Tensor | None:
    """dlight's schedule for a matrix times a column writes past a ragged end. A row is safe."""
    rows = shape_of(a)[-2] if rank_of(a) > 1 else 1
    is_even = isinstance(rows, int) and (rows == 1 or rows % _ROWS_IN_A_BLOCK == 0)
    if is_even or (rank_of(b) > 1 and shape_of(b)[-1] != 1):
        return None
    if rank_of(b) == 1:
        return e.stock(R.matmul(b, e.move_axis(a, -1, -2)))
    return e.move_axis(e.stock(R.matmul(e.move_axis(b, -1, -2), e.move_axis(a, -1, -2))), -1, -2)


def is_thin_convolution(call: Any) -> bool:
    """Whether dlight would take it for a matrix times a vector."""
    shape, window = shape_of(call), shape_of(call.args[1])[1:]
    is_vector = are_ones([shape[1] // call.attrs.groups]) or are_ones([shape[0], *shape[2:]])
    return is_vector and sum(not are_ones([size]) for size in (*shape, *window)) <= 3


def _thin_convolution(e: Lowering, call: Any, x: Tensor, weight: Tensor) -> Tensor | None:
    if not (has_torch_layout(call) and is_thin_convolution(call)):
        return None
    attrs, shape, window, dtype = call.attrs, shape_of(call), shape_of(weight)[1:], dtype_of(x)
    wide = (
        accumulator_dtype(dtype, product(window), e.traits.has_float64)
        if dtype.is_floating_point
        else dtype
    )

    def describe(image: Any, taps: Any) -> Any:
        axes = [te.reduce_axis((index(0), index(size)), "k") for size in window]
        channel, *steps = (axis.var for axis in axes)

        def element(at: list[Scalar]) -> Scalar:
            pixel = list(map(tap, at[2:], steps, attrs.strides, attrs.dilation, attrs.padding))
            value = image(at[0], at[1] // (shape[1] // attrs.groups) * window[0] + channel, *pixel)
            value = zero_outside(value, pixel, shape_of(x)[2:]) if any(attrs.padding) else value
            return te.sum(value * taps(at[1], channel, *steps), axis=axes)

        return compute(shape, element, "thin_conv")

    return e.cast(e.kernel("thin_conv", describe, e.cast(x, wide), e.cast(weight, wide)), dtype)


def _wide_product(e: Lowering, call: Any, a: Tensor, b: Tensor) -> Tensor:
    result, terms = None, _summed_sizes(call)
    if is_empty(terms):  # GPU schedules divide by the length of the sum.
        return e.full(shape_of(call), 0, dtype_of(call))
    if e.traits.has_gpu_rules:
        is_matmul = call.op.same_as(_MATMUL)
        result = _turned_matmul(e, a, b) if is_matmul else _thin_convolution(e, call, a, b)
    result = e.stock(call) if result is None else result
    if e.traits.has_gpu_rules and are_ones(terms):  # It would be taken for a map.
        result = e.copy(result, INJECTIVE)
    result = e.or_if_empty(result, terms, 0)
    return result if dtype_of(result).is_floating_point else e.wrapped(result)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)


def _narrowed(e: Lowering, call: Any, total: Tensor) -> Tensor:
    """A 16-bit product that states its `out_dtype` is rounded after its bias is added."""
    if dtype_of(call) in HALVES and call.attrs.out_dtype is not None:
        return rounded(e, total, dtype_of(call), AwaitsBias().attrs())
    return e.cast(total, dtype_of(call))


@lowers("matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d")
def product_(e: Lowering, call: Any, a: Tensor, b: Tensor) -> Tensor:
    dtype, wide = dtype_of(call), _wide(dtype_of(call))
    if dtype is not wide:
        return _narrowed(e, call, e.emit(_again(call, a, b, wide)))
    if dtype_of(a) is dtype_of(b) is wide:
        if (
            wide is not torch.float32
            or e.traits.has_float64 is False
            or not is_long_product(e, call)
        ):
            return _wide_product(e, call, a, b)
        wide = torch.float64
    # Not `out_dtype` alone: on float16 operands, TVM's default CUDA schedule crashes the build.
    return e.cast(e.emit(_again(call, e.cast(a, wide), e.cast(b, wide), wide)), dtype)


def _wide_transposed(e: Lowering, call: Any, x: Tensor, weight: Tensor) -> Tensor:
    """Each output sums the taps that reach it. TVM's also multiplies zeros, and 0 * inf is NaN."""
    attrs, (channels, outputs, *window) = call.attrs, shape_of(weight)
    inputs, taps = channels // attrs.groups, product(window)
    is_shallow = not isinstance(inputs, int) or inputs < _FEWEST_PACKED_CHANNELS
    # Without dilation, the taps that reach an output lie a stride apart.
    jumps = [int(s) if int(d) == 1 else 1 for s, d in zip(attrs.strides, attrs.dilation)]

    def by_tap(at: list[Scalar], w: Any) -> Scalar:
        group, *steps, output = unravel(at[0], [attrs.groups, *window, outputs])
        return w(group * inputs + at[1], output, *steps)

    def describe(source: Any, *weights: Any) -> Any:
        extents = [*map(ceil_div, window, jumps), *[inputs] * is_shallow]
        axes = [te.reduce_axis((index(0), index(n)), "k") for n in extents]

        def element(at: list[Scalar]) -> Scalar:
            steps = [
                k.var * jump + (i + int(padding)) % jump
                for k, jump, i, padding in zip(axes, jumps, at[2:], attrs.padding)
            ]
            group, output = (
                (at[1] // outputs, at[1] % outputs) if attrs.groups > 1 else (index(0), at[1])
            )
            moves = zip(at[2:], steps, attrs.dilation, attrs.padding, attrs.strides)
            offsets = [(tap(i, -k, 1, d, -p), int(s)) for i, k, d, p, s in moves]
            pixel = [offset // stride for offset, stride in offsets]
            if is_shallow:
                channel = group * inputs + axes[-1].var
                value = source(at[0], channel, *pixel) * weights[0](channel, output, *steps)
            else:
                value = source(
                    at[0], ravel([group, *steps, output], [attrs.groups, *window, outputs]), *pixel
                )
            hits = all_of(index(offset % stride).equal(0) for offset, stride in offsets)
            reaches = tirx.all(hits, is_inside([*pixel, *steps], [*shape_of(x)[2:], *window]))
            return te.sum(tirx.if_then_else(reaches, value, like(value, 0)), axis=axes)

        return compute(shape_of(call), element, "transposed_conv")

    if is_shallow:
        return e.kernel("transposed_conv", describe, x, weight)
    # One product gives what each pixel adds through each tap.
    packed = e.generate(
        "by_tap", [attrs.groups * taps * outputs, inputs, *[1] * len(window)], by_tap, weight
    )
    return e.kernel(
        "transposed_conv",
        describe,
        e.emit(CONVOLUTIONS[len(window)](x, packed, groups=attrs.groups)),
    )


@lowers("nn.conv1d_transpose", "nn.conv2d_transpose", "nn.conv3d_transpose")
def transposed(e: Lowering, call: Any, x: Tensor, weight: Tensor) -> Tensor | None:
    if not has_torch_layout(call, "IO"):
        return None
    wide = _wide(dtype_of(call))
    total = _wide_transposed(e, call, e.cast(x, wide), e.cast(weight, wide))
    return _narrowed(e, call, total if wide.is_floating_point else e.wrapped(total))
