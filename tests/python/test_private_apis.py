"""Pins what we rely on in torch and TVM that neither promises.

The other private APIs are each on the only path of a test elsewhere:

- `test_dynamic_shapes`: the saved guards
- `test_small_sizes`: export's arithmetic on sizes, and `_IntWrapper`
- `test_mutation`: the pass that drops copies into buffers
- `test_backend`, `test_calling_convention`: AOTAutograd, freezing, and dynamo's context and
  lazy graphs
- `test_compiled_module`, `test_control_flow`, `test_leaks`: OpenMP, and TVM's bytecode
- `test_save_and_load`: the names of TVM's object files, and its loader for a path with no suffix
- `test_cache`: where `zipfile` puts its next member
- `test_quantized`: PT2E's operators
- `test_cuda`: `cuda_func_call`
"""

import pytest
import torch
import tvm
from torch._decomp import decomposition_table
from torch._export.utils import _is_preservable_cia_op
from tvm import relax

from torch_relax_div.primitives.checks import branch

aten = torch.ops.aten


def builtin(name):
    return tvm.get_global_func(f"vm.builtin.{name}")


def integers(*values):
    return tvm.runtime.from_dlpack(torch.tensor(values))


def test_the_builtins_that_raise():
    assert [builtin("read_if_cond")(integers(n)) for n in (0, 2)] == [False, True]
    builtin("match_prim_value")(False, integers(0), 0, 0, "unused")
    with pytest.raises(RuntimeError, match="our words"):
        builtin("match_prim_value")(True, integers(0), 0, 0, "our words")
    with pytest.raises(RuntimeError, match="our words"):
        builtin("match_shape")(tvm.runtime.ShapeTuple([1]), integers(0), 1, 0, 0, "our words")


def test_the_builtins_that_read():
    assert tuple(builtin("tensor_to_shape")(integers(-(2**63), 3))) == (-(2**63), 3)
    assert builtin("tuple_getitem")([4, 5], 1) == 5


def test_a_block_can_be_opened_inside_a_function():
    x, builder = relax.Var("x", relax.TensorType([2], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        inner = branch(builder, lambda: builder.emit(relax.op.abs(x)))
        builder.emit_func_output(x)
    assert len(inner.blocks[0].bindings) == 1
    assert not builder.get()["main"].body.blocks


def test_the_vm_takes_and_returns_torch_tensors():
    x, builder = relax.Var("x", relax.TensorType([2], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output([x])
    argument = torch.ones(2)
    (result,) = relax.VirtualMachine(relax.build(builder.get(), "llvm"), tvm.cpu())["main"](
        argument
    )
    assert isinstance(result, torch.Tensor)
    assert result.data_ptr() == argument.data_ptr()


def test_schemas_and_decompositions():
    assert [(x.name, x.default_value) for x in aten.add.Tensor._schema.arguments][-1] == (
        "alpha",
        1,
    )
    assert aten.add_.Tensor._schema.is_mutable
    assert aten.einsum.default._can_decompose()
    assert not aten.mm.default._can_decompose()
    assert aten.mish.default in decomposition_table


def test_composite_operators():
    assert _is_preservable_cia_op(aten.einsum.default)
    assert not _is_preservable_cia_op(aten.mm.default)
    assert not _is_preservable_cia_op(aten.reshape.default)  # Its schema owns up to the view.
    for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
        assert torch._C.DispatchKey.CompositeImplicitAutograd in layer.input.py_kernels
        assert isinstance(layer.input._dispatch_cache, dict)


def test_a_variable_hashes_as_its_address():
    """`free_scalars` tells variables apart by that alone."""
    x = tvm.tirx.Var("x", "int64")
    assert hash(x) == hash((x + 1).a) == x.__chandle__()
