"""Questions about a kernel, and forms of it that TVM's analyses do not misread."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax, s_tir, sym, te, tirx

from .code import Buffer, Statement
from .function import OPAQUE, collect, first_elements, rewrite, substitute
from .scalar import Scalar, Size, index, kind, product, static
from .values import are_ones

_MOST_INLINED_LOADS = 64


def is_root(block: s_tir.SBlock) -> bool:
    """Whether a block only holds others."""
    return not block.iter_vars and not isinstance(block.body, tirx.BufferStore)


def reductions(kernel: tirx.PrimFunc) -> list[s_tir.SBlock]:
    return [block for block in collect(kernel.body, s_tir.SBlock) if block.init is not None]


def is_product(kernel: tirx.PrimFunc) -> bool:
    """Whether its one reduction is a sum of products."""
    updates = [getattr(block.body, "value", None) for block in reductions(kernel)]
    return len(updates) == 1 and isinstance(getattr(updates[0], "b", None), tirx.Mul)


def _long(indices: Sequence[Scalar], data: Buffer) -> list[Scalar]:
    return [i for i, size in zip(indices, data.ty.shape) if static(size) != 1]


def _reads(kernel: tirx.PrimFunc, number: int) -> list[tuple[list[Scalar], list[Scalar]]]:
    """For each load of an operand, its indices and those that its stage writes at."""
    return [
        (_long(load.indices, load.source), _long(store.indices, store.buffer))
        for store in collect(kernel.body, tirx.BufferStore)
        for load in collect(store.value, ir.TensorLoad)
        if load.source.same_as(kernel.params[number])
    ]


def reads_in_place(kernel: tirx.PrimFunc, number: int) -> bool:
    """Whether each element of the result reads the same element of an operand."""
    shapes = kernel.params[number].ty.shape, kernel.params[-1].ty.shape
    return tvm_ffi.structural_equal(*shapes) and all(
        tvm_ffi.structural_equal(read, written) for read, written in _reads(kernel, number)
    )


def broadcasts(kernel: tirx.PrimFunc, number: int) -> bool:
    """Whether an operand of several elements is the same all along an axis of the result."""
    return any(
        read and not set(collect(written, ir.Var)) <= set(collect(read, ir.Var))
        for read, written in _reads(kernel, number)
    )


def inlined_loads(kernel: tirx.PrimFunc, of_operands: Sequence[int]) -> int | None:
    """The loads in a kernel once its operands are inlined into it; None if they must not be.

    Schedules inline by copying expressions. That would bind a `Let` variable twice, and grows
    exponentially along a chain of kernels that read their operands more than once.
    """
    loads = Counter(load.source for load in collect(kernel.body, ir.TensorLoad))
    count = sum(loads[operand] * n for operand, n in zip(kernel.params, of_operands))
    return None if count > _MOST_INLINED_LOADS or collect(kernel.body, tirx.Let) else count


def without_single_terms(value: Scalar) -> Scalar:
    """`value`, unless it is a reduction of one term: then that term, combined with the identity.

    TVM takes such a reduction for a map, and applies what follows to its initial value too.
    """
    if not isinstance(value, te.Reduce) or not are_ones([static(x.dom.extent) for x in value.axis]):
        return value
    rule, term = value.combiner, substitute(value.source[0], {x.var: index(0) for x in value.axis})
    return substitute(rule.result[0], {rule.lhs[0]: rule.identity_element[0], rule.rhs[0]: term})


def _lone_reduction(body: Statement) -> s_tir.SBlock | None:
    blocks = [x for x in collect(body, s_tir.SBlock) if not is_root(x)]
    return blocks[0] if len(blocks) == 1 and blocks[0].init is not None else None


def _without_reads(body: Statement, block: s_tir.SBlock) -> Statement:
    """dlight picks a schedule by a reduction's read regions. With none, it takes a general one."""
    reads = first_elements(region.source for region in block.reads)
    hidden = s_tir.SBlock(
        block.iter_vars, reads, block.writes, block.name_hint, block.body, block.init
    )
    return rewrite(body, s_tir.SBlock, lambda x: x if x.init is None else hidden)


def unlike_matrix_vector(body: Statement) -> Statement | None:
    """For a lone sum over two tensors. dlight's schedule writes past the end of a ragged result."""
    block = _lone_reduction(body)
    return _without_reads(body, block) if block and len(block.reads) > 1 else None


def unlike_narrow_sum(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """dlight may fail on a sum that keeps three axes, of which one is dynamic and one is short."""
    kept = [size for size in _shapes(function)[-1] if not isinstance(size, int) or size != 1]
    fixed = [size for size in kept if isinstance(size, int)]
    if len(kept) != 3 or len(fixed) == 3 or min(fixed, default=17) > 16 or is_product(function):
        return function
    block = _lone_reduction(function.body)
    if not (block and isinstance(block.body.value, tirx.Add)):
        return function
    return function.with_body(_without_reads(function.body, block)).with_attr(OPAQUE)


def _breaks_reshape_analysis(function: tirx.PrimFunc) -> bool:
    """TVM asks of each copy whether it is a reshape, and some sizes make that end the build.

    They are 2 ** 31 elements or more, products of sums such as `n + 2`, and 0, which the reshape
    that it makes reads as "keep this size".
    """
    shapes = _shapes(function)
    is_empty = any(isinstance(size, int) and size == 0 for shape in shapes for size in shape)
    if not is_empty and all(
        isinstance(count, int) and count < 2**31 for count in map(product, shapes)
    ):
        return False
    try:
        return relax.analysis.has_reshape_pattern(function) and is_empty
    except (ValueError, RuntimeError):
        return True


def unlike_copy(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """If it breaks that analysis, the kernel with a cast that changes nothing, where that stops."""
    if not _breaks_reshape_analysis(function):
        return function

    def cast(store: Any) -> Statement:
        return tirx.BufferStore(
            store.buffer, tirx.Cast(kind(store.value), store.value), store.indices
        )

    return function.with_body(rewrite(function.body, tirx.BufferStore, cast))


def _shapes(function: tirx.PrimFunc) -> list[list[Size]]:
    return [list(map(static, x.ty.shape)) for x in function.params if tirx.is_buffer_var(x)]


def _sums(function: tirx.PrimFunc) -> list[Scalar]:
    sizes = [x for shape in _shapes(function) for x in shape if not isinstance(x, int)]
    return [x for x in sizes if collect(x, (tirx.Add, tirx.Sub))]


def with_named_sizes(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """A variable for each size such as `n + 2`. GPU rules multiply it out, and then fail on it."""
    names: dict[Any, Scalar] = {}
    for size in _sums(function):  # A loop may spell it more simply than its tensor does.
        simple = tvm_ffi.StructuralKey(sym.Analyzer().simplify(size))
        if not isinstance(simple.key, tirx.IntImm | ir.Var):
            name = names.setdefault(simple, tirx.Var("size", "int64"))
            names[tvm_ffi.StructuralKey(size)] = name

    def named(node: Any, inner: Any) -> Any:
        name = names.get(tvm_ffi.StructuralKey(node))
        return inner.default_mutate(node) if name is None else name

    forms = tuple({type(x.key) for x in names})
    return tvm_ffi.structural_mutate(function, (forms, named)) if names else function


def apart_with_named_sizes(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Fusion would bring the sums back."""
    return with_named_sizes(function).with_attr(OPAQUE) if _sums(function) else function
