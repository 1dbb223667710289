"""Keeps scheduled loops to what CUDA can launch, and what TVM can print."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import tvm
from tvm import ir, tirx

from ...ir.code import Code, Statement
from ...ir.function import collect, rewrite, substitute
from ...ir.scalar import Scalar, Size, ceil_div, kind, minimum, product, static, unravel
from .ieee import depends_on_flags

_MOST_BLOCKS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}
_THREADS = 256
_LAUNCH = ir.Op.get("tirx.call_ffi_kernel")


@contextmanager
def threads(code: Code, shape: Sequence[Size]) -> Iterator[list[Scalar]]:
    """A launch with one thread for each position."""
    count = product(shape)
    with (
        code.loop(ceil_div(count, _THREADS), thread="blockIdx.x") as block,
        code.loop(_THREADS, thread="threadIdx.x") as thread,
        code.when(block * _THREADS + thread < count),
    ):
        yield unravel(block * _THREADS + thread, shape)


def _from_any_block(kernel: tirx.PrimFunc, axis: str) -> tirx.PrimFunc:
    """The kernel with one more parameter, the number of its first block along an axis."""
    first = tirx.Var("first_block", "int64")

    def shifted(scope: Any) -> Any:
        if scope.attr_key != "thread_extent" or scope.node.thread_tag != axis:
            return scope
        block = scope.node.var
        start = tirx.max(first.astype(kind(block)), 0)  # So TVM divides it as a natural number.
        body = substitute(scope.body, {block: start + block})
        return tirx.AttrStmt(scope.node, scope.attr_key, scope.value, body)

    body = rewrite(kernel.body, tirx.AttrStmt, shifted)
    return tirx.PrimFunc([*kernel.params, first], body, kernel.ret_type, attrs=kernel.attrs)


def within_limits(module: tvm.IRModule, host: tirx.PrimFunc) -> tirx.PrimFunc:
    """Launches a grid that may be too large in pieces, and changes `module`'s kernels to suit.

    An empty grid then has no piece. TVM would launch one block, which may not check its bounds.
    """

    def in_pieces(statement: Any) -> Statement:
        call = statement.value
        if not (isinstance(call, ir.Call) and call.op.same_as(_LAUNCH)):
            return statement
        name, *arguments = call.args
        kernel, code = module[name.value], Code()
        arguments, sizes = arguments[: len(kernel.params)], arguments[len(kernel.params) :]
        with ExitStack() as loops:
            for at, axis in enumerate(kernel.attrs["tirx.kernel_launch_params"]):
                if axis not in _MOST_BLOCKS:
                    continue
                most, blocks = _MOST_BLOCKS[axis], static(sizes[at].astype("int64"))
                if not (isinstance(blocks, int) and 0 < blocks <= most):
                    first = loops.enter_context(code.loop(ceil_div(blocks, most))) * most
                    sizes[at], kernel = minimum(blocks - first, most), _from_any_block(kernel, axis)
                    arguments.append(first)
            launch = ir.Call(call.op, [name, *arguments, *sizes], call.attrs, ret_ty=call.ty)
            code.emit(tirx.Evaluate(launch))
        module[name.value] = kernel
        return code.finish()

    return host.with_body(rewrite(host.body, tirx.Evaluate, in_pieces))


def lane_by_lane(body: Statement) -> Statement:
    """Leaves in vectors only what moves numbers.

    TVM's source takes two bytes for each bool of a vector, and exact arithmetic is scalar.
    """

    def unrolled(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        buffers = [x.source for x in collect(loop, ir.TensorLoad)]
        buffers += [x.buffer for x in collect(loop, tirx.BufferStore)]
        if all(str(x.ty.dtype) != "bool" for x in buffers) and not depends_on_flags(loop):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)

    return rewrite(body, tirx.For, unrolled)
