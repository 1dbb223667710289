"""Runs a function through a translator and a build, and compares it with eager."""

import itertools

import torch
import tvm
from tvm import relax

import torch_relax_div as trd
from support.function_module import Function
from torch_relax_div.comparison import Reference, differences
from torch_relax_div.errors import failed_check


def export(function, args, dynamic_shapes=None):
    if isinstance(function, torch.nn.Module):
        return torch.export.export(function, tuple(args), dynamic_shapes=dynamic_shapes)
    shapes = dynamic_shapes and (tuple(dynamic_shapes),)
    return torch.export.export(Function(function), tuple(args), dynamic_shapes=shapes)


def translate(function, args, dynamic_shapes=None, **options):
    return trd.from_exported_program(export(function, args, dynamic_shapes), **options)


def _inline(func):
    """Inlines what can be, as GPU schedules do. That lets the simplifier see across operators."""
    if not isinstance(func, tvm.tirx.PrimFunc) or "tirx.is_scheduled" in func.attrs:
        return func
    schedule = tvm.s_tir.Schedule(func)
    blocks = tvm.s_tir.dlight.analysis.normalize_prim_func(schedule)
    if blocks is None:
        return func
    tvm.s_tir.dlight.base.try_inline(schedule, blocks)
    return schedule.mod["main"].without_attr("global_symbol")


def _inlined(mod):
    passes = relax.backend.cpu_generic.legalize_passes(None)
    mod = tvm.transform.Sequential(passes)(mod)
    for name, func in mod.functions_items():
        mod[name] = _inline(func)
    return relax.build(mod, trd.host_target())


def _fused(mod):
    target = trd.host_target()
    return relax.build(mod, target, relax_pipeline=relax.get_default_pipeline(target))


def _tuned(mod):
    target = trd.host_target()
    return relax.build(mod, target, relax_pipeline=trd.get_pipeline(target))


BUILDS = {
    "plain": lambda mod: relax.build(mod, "llvm"),
    "fused": _fused,
    "inlined": _inlined,
    "tuned": _tuned,
}


def to_tvm(value):
    if not isinstance(value, torch.Tensor):
        return value
    return tvm.runtime.from_dlpack(
        torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    )


def to_torch(value):
    if isinstance(value, tvm.runtime.Tensor):
        return torch.from_dlpack(value)
    return tuple(map(to_torch, value)) if isinstance(value, tvm.ir.Array) else value


def runner(executable):
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]

    def run(*args):
        try:
            return to_torch(main(*map(to_tvm, args)))
        except RuntimeError as error:
            raise failed_check(error) or error from None

    return run


def build(mod, how="plain"):
    assert relax.analysis.check_well_formed(mod)
    return runner(BUILDS[how](mod))


def strided(tensor):
    """The same values, laid out so that eager takes its scalar path and not its vector path."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim == 0:
        return tensor
    return torch.stack([tensor, tensor], -1)[..., 0]


def assert_matches(actual, expected, exact=False):
    """`expected` is the values themselves, or a function that gives them up to rounding.

    With `exact`, the signs of zeros count too.
    """
    if callable(expected):
        found = Reference(expected).differences(actual)
    else:
        found = differences(actual, expected, None if exact else itertools.repeat(0))
    assert not found, found


def assert_identical(actual, expected):
    assert_matches(actual, expected, exact=True)


def assert_like_eager(run, function, inputs, exact=False):
    if exact:
        with torch.no_grad():
            assert_identical(run(*inputs), function(*map(strided, inputs)))
    else:
        assert_matches(run(*inputs), lambda: function(*inputs))


def check(function, *args, builds=("plain", "tuned"), dynamic_shapes=None, others=(), exact=False):
    """Asserts that each build gives eager's result for `args` and for each of `others`."""
    mod = translate(function, args, dynamic_shapes)
    for how in builds:
        run = build(mod, how)
        for inputs in (args, *others):
            assert_like_eager(run, function, inputs, exact)


def operators(mod):
    """The name and result dtype of each operator or kernel that `main` calls."""
    found = []
    for block in mod["main"].body.blocks:
        for binding in block.bindings:
            call = binding.value
            if isinstance(call, tvm.ir.Call) and isinstance(call.op, tvm.ir.Op):
                name = call.args[0].name_hint if call.op.name == "relax.call_tir" else call.op.name
                found.append((name.removeprefix("relax."), str(getattr(call.ty, "dtype", ""))))
    return found


def called_kernels(function, *args):
    lowered = trd.get_pipeline()(translate(function, args))
    calls = [binding.value for block in lowered["main"].body.blocks for binding in block.bindings]
    return [
        call.op.name_hint
        for call in calls
        if isinstance(getattr(call, "op", None), tvm.ir.GlobalVar)
    ]
