"""Changes the host's side of a kernel, once TVM has split it from the device's."""

from itertools import count
from typing import Any

from tvm import DataType, ir, tirx

from ...ir.code import Code, Statement
from ...ir.function import collect, rewrite
from ...ir.scalar import index, literal, product
from ...ir.tags import ForHost, tag_of

# A module attribute. It names a function `(slot, bytes) -> address` that lends scratch memory.
BORROWS_MEMORY = "torch_relax_div.scratch"

_CUDA = 2  # `kDLCUDA`
_TYPE, _PADDING, _VALUE = 13, 14, 15  # The fields of a `TVMFFIAny`, in `TVMStructFieldKind`.
_NONE, _INT, _DEVICE = 0, 1, 6  # In `TVMFFITypeIndex`.


def _synchronise(device: Any) -> Statement:
    """TIR has no value for a `DLDevice`, so the arguments are packed by hand."""
    code = Code()
    stack = code.bind(tirx.tvm_stack_alloca("tvm_ffi_any", 3))
    stream = tirx.call_extern("int64", "TVMFFIEnvGetStream", _CUDA, device)
    slots = (_DEVICE, (device.astype("int64") << 32) + _CUDA), (_INT, stream), (_NONE, index(0))
    for slot, (type_index, value) in enumerate(slots):
        for field, item in ((_TYPE, type_index), (_PADDING, 0), (_VALUE, value)):
            code.emit(tirx.Evaluate(tirx.tvm_struct_set(stack, slot, field, item)))
    span = literal(0, "int32"), literal(2, "int32")
    code.emit(tirx.Evaluate(tirx.call_packed_lowered("runtime.Device_StreamSync", stack, *span)))
    return code.finish()


def waiting_for_results(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """The virtual machine reads on the NULL stream, which does not wait for the current one."""
    if not isinstance(tag_of(function), ForHost):
        return function
    (device,) = (
        x.value for x in collect(function.body, tirx.AttrStmt) if x.attr_key == "device_id"
    )

    def followed(scope: Any) -> Statement:
        is_work = scope.attr_key == "compute_scope"
        return tirx.stmt_seq(scope, _synchronise(device)) if is_work else scope

    return function.with_body(rewrite(function.body, tirx.AttrStmt, followed))


def with_borrowed_scratch(lender: str, function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM's own workspace would be reused by another stream while this one still works on it."""
    slots = count()

    def borrowed(allocation: Any) -> Statement:
        data = allocation.buffer
        if data.scope() != "global":
            return allocation
        size = (
            index(product(x.astype("int64") for x in data.ty.shape))
            * DataType(str(data.ty.dtype)).itemsize
        )
        arguments = [ir.StringImm(lender), index(next(slots)), size]
        address = ir.Call(ir.Op.get("tirx.tvm_call_packed"), arguments, ret_ty="int64")
        return tirx.DeclBuffer(data, data=tirx.reinterpret(data.data.ty, address))

    return function.with_body(rewrite(function.body, tirx.AllocBuffer, borrowed))
