"""Turns a description of a kernel into a PrimFunc that `call_tir` can call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from .code import Buffer, Code, Statement
from .scalar import Scalar, Size, index

OPAQUE = {"op_pattern": 8}  # FuseOps leaves such a kernel alone.
INJECTIVE = {"op_pattern": 2}  # It fuses with what follows, but never with a product.
SCHEDULED = {"tirx.is_scheduled": True}  # No schedule rule touches it.


def collect(root: Any, node_type: type | tuple[type, ...]) -> list[Any]:
    """Every node of that type inside `root`, parents first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (node_type, found.append), order="pre")
    return found


def rewrite(root: Any, node_type: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """`root` with `change` applied to every node of that type, children first."""
    return tvm_ffi.structural_map(root, (node_type, change), order="post")


def substitute(root: Any, values: dict[Scalar, Scalar]) -> Any:
    return (
        rewrite(root, ir.Var, lambda variable: values.get(variable, variable)) if values else root
    )


def defined_variables(body: Statement) -> set[Scalar]:
    nodes = collect(body, (tirx.For, tirx.IterVar, tirx.Let, tirx.Bind))
    return {node.loop_var if isinstance(node, tirx.For) else node.var for node in nodes}


def free_scalars(root: Any) -> list[Scalar]:
    """In the order of first use. A hash is the address, and is much quicker to compare."""
    used, local = {hash(x): x for x in collect(root, ir.Var)}, defined_variables(root)
    return [x for x in used.values() if ir.is_prim_var(x) and x not in local]


def _unbound_sizes(buffers: Sequence[Buffer], body: Statement) -> list[Scalar]:
    """The symbolic sizes that a kernel uses and cannot read off a buffer's shape."""
    sizes = [size for item in buffers for size in item.ty.shape]
    known = {size for size in sizes if isinstance(size, ir.Var)}
    return [size for size in free_scalars([sizes, body]) if size not in known]


def prim_func(
    inputs: Sequence[Buffer], outputs: Sequence[Buffer], body: Statement, attrs: dict[str, Any]
) -> tuple[tirx.PrimFunc, list[Scalar]]:
    """The kernel, and the sizes that a call passes after its input tensors.

    `body` may use the caller's symbolic sizes freely; the kernel gets copies of its own.
    """
    sizes = _unbound_sizes([*inputs, *outputs], body)
    all_attrs = ir.make_node("ir.DictAttrs", **{"s_tir": True, "tirx.noalias": True, **attrs})
    function = tirx.PrimFunc([*inputs, *sizes, *outputs], body, attrs=all_attrs)
    return s_tir.renew_defs(function), sizes


def in_root(body: Statement) -> Statement:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))


def with_root_body(root: s_tir.SBlock, body: Statement) -> Statement:
    """A kernel's outermost block around another body."""
    buffers = root.alloc_buffers, root.match_buffers
    block = s_tir.SBlock(
        [], root.reads, root.writes, root.name_hint, body, None, *buffers, root.annotations
    )
    return s_tir.SBlockRealize([], True, block)


def first_elements(buffers: Iterable[Buffer]) -> list[Any]:
    """Names the buffers that a block touches. dlight accepts only regions of one element."""
    first = ir.Range(index(0), index(1))
    return [tirx.BufferRegion(item, [first] * len(item.ty.shape)) for item in buffers]


class LaneCode(Code):
    """The body of a kernel made of independent lanes, each of which runs ordinary serial code.

    One form serves every target: CPU and GPU schedules both spread the lanes over threads.
    """

    def __init__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]):
        super().__init__()
        self._inputs, self._outputs = inputs, outputs
        self._phases = 0

    @contextmanager
    def lanes(self, extents: Sequence[Size]) -> Iterator[list[Scalar]]:
        """One phase of the kernel. It ends on all lanes before the next begins."""
        domain = [index(extent) for extent in extents] or [index(1)]
        axes = [
            tirx.IterVar(ir.Range(index(0), size), tirx.Var("lane", "int64"), 0) for size in domain
        ]
        self._blocks.append([])
        yield [axis.var for axis in axes[: len(extents)]]
        self._phases += 1
        # A lane may read what it has written, but TVM would not bind a block that said so.
        reads, writes = first_elements(self._inputs), first_elements(self._outputs)
        block = s_tir.SBlock(axes, reads, writes, f"phase{self._phases}", self.finish())
        loops = [tirx.Var("i", "int64") for _ in domain]
        body = s_tir.SBlockRealize(loops, True, block)
        for variable, size in reversed(list(zip(loops, domain))):
            body = tirx.For(variable, index(0), size, tirx.ForKind.SERIAL, body)
        self.emit(body)

    def root(self) -> Statement:
        return in_root(self.finish())
