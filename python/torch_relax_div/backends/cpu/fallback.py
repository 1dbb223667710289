"""Threads the kernels that no rule rewrote."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from ...ir.function import with_root_body
from ...ir.scalar import product, static
from .machine import is_worth_threads


def _threaded(nest: Any) -> Any:
    """Runs the outermost loop in parallel, if the block that it leads to says it is independent."""
    if not isinstance(nest, tirx.For) or nest.kind != tirx.ForKind.SERIAL:
        return nest
    kind, body = nest.kind, nest.body
    if static(nest.extent) == 1:
        body = _threaded(body)
    else:
        leaf = body
        while isinstance(leaf, tirx.For) and leaf.kind == tirx.ForKind.SERIAL:
            leaf = leaf.body
        if isinstance(leaf, s_tir.SBlockRealize) and any(
            value.same_as(nest.loop_var) and axis.iter_type == tirx.IterVar.DataPar
            for value, axis in zip(leaf.iter_values, leaf.block.iter_vars)
        ):
            kind = tirx.ForKind.PARALLEL
    return tirx.For(nest.loop_var, nest.min, nest.extent, kind, body)


def _threaded_function(function: tirx.PrimFunc) -> tirx.PrimFunc:
    sizes = [product(map(static, x.ty.shape)) for x in function.params if tirx.is_buffer_var(x)]
    if not isinstance(function.body, s_tir.SBlockRealize) or not any(map(is_worth_threads, sizes)):
        return function
    root = function.body.block
    if root.iter_vars:
        return function
    nests = root.body.seq if isinstance(root.body, tirx.SeqStmt) else [root.body]
    return function.with_body(with_root_body(root, tirx.stmt_seq(*map(_threaded, nests))))


@tvm.transform.module_pass(opt_level=0)
class ThreadOuterLoops:
    def transform_module(self, module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        module = module.clone()
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc) and "tirx.is_scheduled" not in function.attrs:
                module[name] = _threaded_function(function)
        return module
