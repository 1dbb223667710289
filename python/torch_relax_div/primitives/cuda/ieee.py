"""Makes float32 arithmetic independent of the compiler's flags.

CUDA source is compiled by whichever process loads it, by default with fast math: quotients are
approximate, subnormals are flushed, and `sinf` is wrong for large arguments. Inline PTX and float64
are beyond the reach of those flags. libdevice's own functions stay accurate, but flush.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from ...ir.function import collect
from ...ir.intrinsics import IF_THEN_ELSE, IS_NAN, c_function
from ...ir.scalar import Scalar, kind, libm, like, scope, select, share

_C_TYPES = {"float32": ("float", "f"), "float64": ("double", "d"), "int32": ("int", "r")}
_ARITHMETIC = {
    tirx.Add: "add.rn.f32",
    tirx.Sub: "sub.rn.f32",
    tirx.Mul: "mul.rn.f32",
    tirx.Div: "div.rn.f32",
    tirx.Min: "min.f32",
    tirx.Max: "max.f32",
}
_COMPARISONS = {
    tirx.EQ: "eq",
    tirx.NE: "neu",
    tirx.LT: "lt",
    tirx.LE: "le",
    tirx.GT: "gt",
    tirx.GE: "ge",
}
_INSTRUCTIONS = {
    "fma": "fma.rn.f32",
    "fabs": "abs.f32",
    "sqrt": "sqrt.rn.f32",
    "floor": "cvt.rmi.f32.f32",
    "ceil": "cvt.rpi.f32.f32",
    "trunc": "cvt.rzi.f32.f32",
    "round": "cvt.rni.f32.f32",
    "nearbyint": "cvt.rni.f32.f32",
}
_IN_FLOAT64 = {
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "erfc", "exp10", "exp2"),
    *("fmod", "hypot", "ldexp", "lgamma", "log10", "log2", "logb", "pow", "sinh", "tan"),
}
_BINARY = (tirx.Mod, *_ARITHMETIC, *_COMPARISONS)
_TINY = 2.0**-64  # Below it, the first term of a series is all of its sum.


def _function(
    name: str, dtype: str, operands: list[Scalar], body: str, preamble: str = ""
) -> Scalar:
    parameters = ", ".join(f"{_C_TYPES[kind(x)][0]} x{i}" for i, x in enumerate(operands))
    head = f"__forceinline__ __device__ {_C_TYPES[dtype][0]} {name}({parameters})"
    source = f"\n{preamble}{head} {{\n  {body}\n}}\n"
    return cuda_func_call(name, *operands, source_code=source, return_type=dtype)


def _ptx(instruction: str, dtype: str, *operands: Scalar) -> Scalar:
    c_type, constraint = _C_TYPES[dtype]
    slots = ", ".join(f"%{i}" for i in range(len(operands) + 1))
    inputs = ", ".join(f'"{_C_TYPES[kind(x)][1]}"(x{i})' for i, x in enumerate(operands))
    body = f'{c_type} y; asm("{instruction} {slots};" : "={constraint}"(y) : {inputs}); return y;'
    return _function("ieee_" + instruction.replace(".", "_"), dtype, list(operands), body)


def _libdevice(name: str, x: Scalar) -> Scalar:
    declaration = f'extern "C" __device__ float __nv_{name}f(float);\n'
    return _function(f"accurate_{name}", "float32", [x], f"return __nv_{name}f(x0);", declaration)


def _linear_near_zero(name: str, slope: float, x: Scalar) -> Scalar:
    return select(tirx.abs(x) < _TINY, x * like(x, slope), _libdevice(name, x))


def _exp(x: Scalar) -> Scalar:
    """A result that may be subnormal is a square."""
    y = share(_libdevice("exp", select(x < -87, x * 0.5, x)))
    return select(x < -87, y * y, y)


def _log(x: Scalar) -> Scalar:
    y = share(_libdevice("log", select(x < _TINY, x * like(x, 1 / _TINY), x)))
    return select(x < _TINY, y + like(x, math.log(_TINY)), y)


# Those that models spend time in. float64 is slow on most GPUs.
_IN_FLOAT32: dict[str, Callable[[Scalar], Scalar]] = {
    **{x: partial(_linear_near_zero, x, 1) for x in ("expm1", "log1p", "sin", "tanh")},
    "cos": partial(_libdevice, "cos"),
    "erf": partial(_linear_near_zero, "erf", 2 / math.sqrt(math.pi)),
    "exp": _exp,
    "log": _log,
    "rsqrt": lambda x: like(x, 1) / tirx.sqrt(x),
}


def _is_float32(x: Any) -> bool:
    return ir.is_prim_expr(x) and kind(x) == "float32"


def _widen(x: Scalar) -> Scalar:
    return _ptx("cvt.f64.f32", "float64", x) if _is_float32(x) else x


def _narrow(x: Scalar) -> Scalar:
    return _ptx("cvt.rn.f32.f64", "float32", x)


def _compare(relation: str, a: Scalar, b: Scalar) -> Scalar:
    return tirx.NE(_ptx(f"set.{relation}.s32.f32", "int32", a, b), 0)


_CASTS: dict[tuple[str, str], Callable[[Scalar], Scalar]] = {
    ("float32", "bool"): lambda x: _compare("neu", x, like(x, 0)),
    ("float32", "float64"): _widen,
    ("float64", "float32"): _narrow,
}


def depends_on_flags(root: Any) -> bool:
    calls = [x for x in collect(root, ir.Call) if not x.op.same_as(IF_THEN_ELSE)]
    operands = [*(x.a for x in collect(root, _BINARY)), *(y for x in calls for y in x.args)]
    casts = {(kind(x.value), kind(x)) for x in collect(root, tirx.Cast)}
    return any(map(_is_float32, operands)) or bool(casts & _CASTS.keys())


def _call(call: Any, inner: Any) -> Scalar:
    name, operands = c_function(call) if _is_float32(call) else (None, [])
    if name in _IN_FLOAT32:
        return inner.mutate(scope(lambda: _IN_FLOAT32[name](share(*operands))))
    if name in _INSTRUCTIONS:
        return _ptx(_INSTRUCTIONS[name], "float32", *map(inner.mutate, operands))
    if name in _IN_FLOAT64:
        return _narrow(libm(name, *(_widen(inner.mutate(x)) for x in operands)))
    if call.op.same_as(IS_NAN) and _is_float32(call.args[0]):
        x = inner.mutate(call.args[0])
        return _compare("nan", x, like(x, 0))
    return inner.default_mutate(call)


def _store(store: Any, inner: Any) -> Any:
    """A product's sum takes one instruction a term. Anything else is rounded at each step."""
    total = store.value
    is_update = isinstance(total, tirx.Add) and _is_float32(total) and isinstance(total.b, tirx.Mul)
    if is_update and isinstance(total.a, ir.TensorLoad) and total.a.source.same_as(store.buffer):
        fused = libm("fma", total.b.a, total.b.b, total.a)
        store = tirx.BufferStore(store.buffer, fused, store.indices)
    return inner.default_mutate(store)


def _exact(node: Any, inner: Any) -> Any:
    if isinstance(node, ir.Call | tirx.BufferStore):
        return (_call if isinstance(node, ir.Call) else _store)(node, inner)
    node = inner.default_mutate(node)
    if isinstance(node, tirx.Cast):
        change = _CASTS.get((kind(node.value), kind(node)))
        return change(node.value) if change else node
    if not _is_float32(node.a):
        return node
    if isinstance(node, tirx.Mod):
        return _narrow(tirx.Mod(_widen(node.a), _widen(node.b)))
    if type(node) in _COMPARISONS:
        return _compare(_COMPARISONS[type(node)], node.a, node.b)
    return _ptx(_ARITHMETIC[type(node)], "float32", node.a, node.b)


@tirx.transform.prim_func_pass(opt_level=0)
def exact_float32(function: tirx.PrimFunc, _module: tvm.IRModule, _context: Any) -> tirx.PrimFunc:
    forms = (tirx.BufferStore, ir.Call, tirx.Cast, *_BINARY)
    return function.with_body(tvm_ffi.structural_mutate(function.body, (forms, _exact)))
