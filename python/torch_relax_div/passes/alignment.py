"""Lets kernels read a tensor wherever it lies, such as a weight in a mapped file."""

import tvm
from tvm import tirx

from ..ir.code import Buffer
from ..ir.function import substitute


def _anywhere(x: Buffer) -> Buffer:
    ty = x.ty
    return tirx.decl_buffer(
        ty.shape, ty.dtype, x.name, strides=ty.strides, data_alignment=1, layout=ty.layout
    )


def without_alignment(module: tvm.IRModule) -> tvm.IRModule:
    """TVM tells LLVM that each argument starts at a multiple of 64 bytes."""
    module = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            tensors = filter(tirx.is_buffer_var, function.params)
            module[name] = substitute(function, {x: _anywhere(x) for x in tensors})
    return module
