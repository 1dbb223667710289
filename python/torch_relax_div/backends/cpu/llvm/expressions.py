"""TIR expressions as LLVM instructions, on one lane or on many."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import ir, tirx

from ....ir.function import collect
from ....ir.intrinsics import EXTERN, IF_THEN_ELSE, IS_NAN, REINTERPRET, c_function
from ....ir.scalar import Scalar, kind, like, scope
from ..machine import Machine
from ..microkernels import BY_INTRINSIC, Dot
from . import vector_math
from .builder import Builder, Value, bits, constant, is_supported, mangled, type_name

_ARITHMETIC = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}
_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
_BITWISE = {
    tirx.And: "and",
    tirx.BitwiseAnd: "and",
    tirx.Or: "or",
    tirx.BitwiseOr: "or",
    tirx.BitwiseXor: "xor",
    tirx.LShift: "shl",
}
_COMPARISONS = {
    tirx.EQ: "eq",
    tirx.NE: "ne",
    tirx.LT: "lt",
    tirx.LE: "le",
    tirx.GT: "gt",
    tirx.GE: "ge",
}
_INTRINSICS = {
    "sqrt": "sqrt",
    "fabs": "fabs",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "fma": "fma",
    "round": "roundeven",
    "nearbyint": "roundeven",
}
_WIDE_FLOATS = "float32", "float64"
_LIBM = ("exp", "erf", "tanh", "log", "sin", "cos", "pow")
_COMPOSITES: dict[str, Callable[[Scalar], Scalar]] = {
    "rsqrt": lambda x: like(x, 1) / tirx.sqrt(x),
    "sigmoid": lambda x: like(x, 1) / (tirx.exp(-x) + 1),
}
_OTHER_CALLS = (IF_THEN_ELSE, REINTERPRET, IS_NAN, EXTERN)


def can_print(value: Scalar) -> bool:
    for call in collect(value, ir.Call):
        name, _ = c_function(call)
        is_math = name in _LIBM or name in _COMPOSITES or name in _INTRINSICS
        if call.op not in _OTHER_CALLS and not (is_math and kind(call) in _WIDE_FLOATS):
            return False
    dtypes = {kind(node) for node in collect(value, ir.Expr) if ir.is_prim_expr(node)}
    return all(map(is_supported, dtypes))


def _is_float(value: Value) -> bool:
    return value.dtype.startswith("float")


def _sign(value: Value) -> str:
    return "s" if value.dtype.startswith("int") else "u"


class Expressions(Builder):
    """Integer arithmetic wraps, and nothing is rearranged. A product that is shared is rounded."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._converts_int64 = "avx512dq" in machine.features  # In vectors, to and from floats.
        self.values: dict[Scalar, Value] = {}  # Of variables; a buffer's is its address.
        self.lanes = 1
        self.mask: Value | None = None  # The lanes that are running, unless all are.

    def vector(self, value: Value) -> Value:
        if value.lanes == self.lanes:
            return value.first
        wide = type_name(value.dtype, self.lanes)
        first = self.instruction(
            f"insertelement {wide} poison, {value}, i64 0", value.dtype, self.lanes
        )
        text = f"shufflevector {first}, {wide} poison, <{self.lanes} x i32> zeroinitializer"
        spread = self.instruction(text, value.dtype, self.lanes)
        if not value.step:
            return spread
        steps = ", ".join(f"{value.type} {value.step * lane}" for lane in range(self.lanes))
        return self.instruction(f"add {spread}, <{steps}>", value.dtype, self.lanes)

    def alike(self, *values: Value) -> list[Value]:
        return list(values if all(x.is_uniform for x in values) else map(self.vector, values))

    def binary(self, opcode: str, a: Value, b: Value, dtype: str | None = None) -> Value:
        a, b = self.alike(a, b)
        return self.instruction(f"{opcode} {a}, {b.name}", dtype or a.dtype, a.lanes)

    def compare(self, relation: str, a: Value, b: Value) -> Value:
        prefix = "fcmp o" if _is_float(a) else "icmp " + _sign(a) * (relation not in ("eq", "ne"))
        return self.binary(prefix + relation, a, b, "bool")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        condition, a, b = self.alike(condition, a, b)
        return self.instruction(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def convert(self, opcode: str, value: Value, dtype: str) -> Value:
        (value,) = self.alike(value)
        return self.instruction(
            f"{opcode} {value} to {type_name(dtype, value.lanes)}", dtype, value.lanes
        )

    def shuffle(self, a: Value, b: Value, order: list[int]) -> Value:
        lanes = ", ".join(f"i32 {lane}" for lane in order)
        text = f"shufflevector {a}, {b}, <{len(order)} x i32> <{lanes}>"
        return self.instruction(text, a.dtype, len(order))

    def invert(self, value: Value) -> Value:
        return self.binary("xor", value, constant(-1, value.dtype))

    def any_lane(self, flags: Value) -> Value:
        return (
            flags
            if flags.is_uniform
            else self.call(f"llvm.vector.reduce.or.{mangled(flags)}", [flags], "bool")
        )

    def masked(self, condition: Value, write: Callable[[], Any], dtype: str | None = None) -> Any:
        """Runs `write` on the lanes where a condition holds, if there are any."""
        outer = self.mask
        self.mask = condition if outer is None else self.binary("and", outer, condition)
        result = self.branch(
            self.any_lane(self.mask),
            lambda: write() if dtype is None else self.vector(write()),
            lambda: None if dtype is None else Value("zeroinitializer", dtype, self.lanes),
        )
        self.mask = outer
        return result

    # Memory

    def address(self, buffer: Any, offset: Value) -> Value:
        """One address for consecutive lanes, or else one for each lane."""
        offset = offset.first if offset.step == 1 else self.alike(offset)[0]
        element = type_name(_stored(str(buffer.ty.dtype)))
        return self.instruction(
            f"getelementptr {element}, {self.values[buffer]}, {offset}", "ptr", offset.lanes
        )

    def _masked_access(self, operation: str, data: Value, address: Value) -> Value:
        mask = self.mask or self.vector(constant(1, "bool"))
        name = f"llvm.masked.{operation}.{mangled(data)}.{mangled(address)}"
        if operation in ("load", "gather"):
            return self.call(
                name, [address, constant(1, "int32"), mask, data], data.dtype, data.lanes
            )
        return self.call(name, [data, address, constant(1, "int32"), mask], None)

    def _every_other(self, buffer: Any, first: Value) -> Value:
        """Two loads that overlap by one, so that nothing past the last element is read."""
        middle = self.binary("add", first, constant(self.lanes - 1, "int64"))
        halves = (self.load(buffer, x._replace(step=1)) for x in (first, middle))
        order = [2 * n + (2 * n >= self.lanes) for n in range(self.lanes)]
        return self.shuffle(next(halves), next(halves), order)

    def load(self, buffer: Any, offset: Value) -> Value:
        if offset.step == 2 and self.mask is None:
            return self._every_other(buffer, offset.first)
        dtype, address = str(buffer.ty.dtype), self.address(buffer, offset)
        zero = Value("zeroinitializer", _stored(dtype), 1 if offset.is_uniform else self.lanes)
        if offset.is_uniform or (offset.step == 1 and self.mask is None):
            value = self.instruction(
                f"load {zero.type}, {address}, align {bits(zero.dtype) // 8}",
                zero.dtype,
                zero.lanes,
            )
        else:
            value = self._masked_access("load" if offset.step == 1 else "gather", zero, address)
        return self.cast(value, dtype)

    def store(self, buffer: Any, offset: Value, value: Value) -> None:
        value, address = self.cast(value, _stored(value.dtype)), self.address(buffer, offset)
        assert value.is_uniform or not offset.is_uniform, "many lanes store to one element"
        value = value if offset.is_uniform else self.vector(value)
        if offset.is_uniform or (offset.step == 1 and self.mask is None):
            self.lines.append(f"store {value}, {address}, align {bits(value.dtype) // 8}")
        else:
            self._masked_access("store" if offset.step == 1 else "scatter", value, address)

    # Expressions

    def evaluate(self, node: Scalar) -> Value:
        while isinstance(node, tirx.Let):
            value = self.evaluate(node.value)
            if _is_float(value) and isinstance(node.value, tirx.Mul):
                # Fused with a later addition, it could make `a * a - b * b` negative for a == b.
                value = self.intrinsic("arithmetic.fence", value)
            self.values[node.var] = value
            node = node.body
        form = type(node)
        if form is ir.Var:
            return self.values[node]
        if form in (tirx.IntImm, tirx.FloatImm):
            return constant(node.value, kind(node))
        if form is ir.TensorLoad:
            return self.load(node.source, self.offset(node.indices[0]))
        if form is ir.Call:
            return self._call(node)
        if form is tirx.Cast:
            value = self.evaluate(node.value)
            is_emulated = value.lanes > 1 and not self._converts_int64
            if is_emulated and value.dtype == "int64" and kind(node) in _WIDE_FLOATS:
                return self._expand(partial(vector_math.to_float, kind(node)), value)
            if is_emulated and value.dtype in _WIDE_FLOATS and kind(node) == "int64":
                return self._expand(vector_math.to_int64, value)
            return self.cast(value, kind(node))
        if form is tirx.Select:
            return self.select(
                *map(self.evaluate, (node.condition, node.true_value, node.false_value))
            )
        if form in (tirx.Not, tirx.BitwiseNot):
            return self.invert(self.evaluate(node.a))
        if form in _ARITHMETIC:
            return self._arithmetic(node)
        a, b = self.evaluate(node.a), self.evaluate(node.b)
        if form in _DIVISIONS:
            return self._division(node, a, b)
        if form in _COMPARISONS:
            return self.compare(_COMPARISONS[form], a, b)
        if form in (tirx.Min, tirx.Max):
            return self.select(self.compare("lt" if form is tirx.Min else "gt", a, b), a, b)
        return self.binary(_BITWISE.get(form) or ("ashr" if _sign(a) == "s" else "lshr"), a, b)

    def offset(self, node: Scalar) -> Value:
        return self.cast(self.evaluate(node), "int64")

    def cast(self, value: Value, dtype: str) -> Value:
        target = Value("", dtype)
        if value.dtype == dtype:
            return value
        if dtype == "bool":
            return self.binary(
                "fcmp une" if _is_float(value) else "icmp ne",
                value,
                constant(0, value.dtype),
                dtype,
            )
        grows = bits(dtype) > bits(value.dtype)
        if _is_float(value) and _is_float(target):
            return self.convert("fpext" if grows else "fptrunc", value, dtype)
        if _is_float(value):  # A value out of range would be poison.
            value = self.convert(f"fpto{_sign(target)}i", value, dtype)
            return self.instruction(f"freeze {value}", dtype, value.lanes)
        if _is_float(target):
            return self.convert(f"{_sign(value)}itofp", value, dtype)
        if bits(dtype) == bits(value.dtype):
            return value._replace(dtype=dtype)
        return self.convert(
            ("sext" if _sign(value) == "s" else "zext") if grows else "trunc", value, dtype
        )

    def _arithmetic(self, node: Scalar) -> Value:
        opcode = _ARITHMETIC[type(node)]
        if kind(node).startswith("float"):
            for term, other in ((node.b, node.a), (node.a, node.b)):
                if opcode == "add" and isinstance(term, tirx.Mul):
                    return self.intrinsic(
                        "fmuladd", *self.alike(*map(self.evaluate, (term.a, term.b, other)))
                    )
            return self.binary("f" + opcode, self.evaluate(node.a), self.evaluate(node.b))
        a, b = self.evaluate(node.a), self.evaluate(node.b)
        if a.lanes == b.lanes == 1 and (opcode != "mul" or isinstance(node.b, tirx.IntImm)):
            step = (
                a.step * node.b.value
                if opcode == "mul"
                else a.step + (b.step if opcode == "add" else -b.step)
            )
            if abs(step) < 2**40:
                return Value(self.binary(opcode, a.first, b.first).name, a.dtype, 1, step)
        return self.binary(opcode, a, b)

    def _expand(self, function: Callable[..., Scalar], *operands: Value | Scalar) -> Value:
        """Evaluates a function that is written in TIR."""
        arguments = [tirx.Var("x", x.dtype) if isinstance(x, Value) else x for x in operands]
        self.values.update(
            (variable, x) for variable, x in zip(arguments, operands) if isinstance(x, Value)
        )
        return self.evaluate(scope(lambda: function(*arguments)))

    def _division(self, node: Scalar, a: Value, b: Value, native: bool = False) -> Value:
        form, is_literal = type(node), isinstance(node.b, tirx.IntImm)
        if _is_float(a):
            if form is tirx.Mod and not native and a.dtype != "float16":
                return self._expand(vector_math.fmod, a, b)
            return self.binary("fdiv" if form is tirx.Div else "frem", a, b)
        is_floor = form in (tirx.FloorDiv, tirx.FloorMod) and _sign(a) == "s"
        if is_floor and is_literal and node.b.value > 0 and node.b.value.bit_count() == 1:
            if form is tirx.FloorMod:
                return self.binary("and", a, constant(node.b.value - 1, a.dtype))
            return self.binary("ashr", a, constant(node.b.value.bit_length() - 1, a.dtype))
        if self.mask is not None and not is_literal and not b.is_uniform:
            b = self.select(self.mask, b, constant(1, b.dtype))
        # LLVM divides by a literal with a multiplication and a shift, in vectors of up to 32 bits.
        is_quick = (a.is_uniform and b.is_uniform) or (is_literal and bits(a.dtype) < 64)
        if not (native or is_quick or a.dtype == "uint64"):
            return self._expand(
                partial(vector_math.integer_division, form), a, node.b if is_literal else b
            )
        quotient, rest = (self.binary(_sign(a) + name, a, b) for name in ("div", "rem"))
        if is_floor:
            zero = constant(0, a.dtype)
            signs_differ = self.compare("lt", self.binary("xor", rest, b), zero)
            overshoots = self.binary("and", self.compare("ne", rest, zero), signs_differ)
            quotient = self.binary("sub", quotient, self.cast(overshoots, a.dtype))
            rest = self.binary("add", rest, self.select(overshoots, b, zero))
        return quotient if form in (tirx.Div, tirx.FloorDiv) else rest

    def _choice(self, test: Scalar, chosen: Scalar, otherwise: Scalar) -> Any:
        condition = self.evaluate(test)
        if condition.is_uniform and self.lanes > 1 and self._varies([chosen, otherwise]):
            return self.branch(
                condition,
                *(partial(lambda x: self.vector(self.evaluate(x)), x) for x in (chosen, otherwise)),
            )
        if condition.is_uniform:
            return self.branch(
                condition, partial(self.evaluate, chosen), partial(self.evaluate, otherwise)
            )
        a = self.masked(condition, partial(self.evaluate, chosen), kind(chosen))
        b = self.masked(self.invert(condition), partial(self.evaluate, otherwise), kind(chosen))
        return self.select(condition, a, b)

    def _varies(self, expression: Any) -> bool:
        return any(
            x in self.values and not self.values[x].is_uniform for x in collect(expression, ir.Var)
        )

    def _call(self, node: Scalar) -> Value:
        (name, operands), dtype = c_function(node), kind(node)
        if node.op.same_as(IF_THEN_ELSE):
            return self._choice(*operands)
        if name == vector_math.NATIVE:
            (inner,) = operands
            if isinstance(inner, tirx.Cast):
                return self.cast(self.evaluate(inner.value), dtype)
            return self._division(
                inner, self.evaluate(inner.a), self.evaluate(inner.b), native=True
            )
        values = self.alike(*map(self.evaluate, operands))
        if name in BY_INTRINSIC:
            return self._dot(BY_INTRINSIC[name], *values)
        if name == vector_math.EVERY_LANE:
            fails = self.invert(values[0])
            return self.invert(
                self.any_lane(self.binary("and", fails, self.mask) if self.mask else fails)
            )
        if node.op.same_as(REINTERPRET):
            return self.convert("bitcast", values[0], dtype)
        if node.op.same_as(IS_NAN):
            return self.binary("fcmp uno", values[0], values[0], "bool")
        if name in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[name], *values)
        if name in _COMPOSITES:
            return self._expand(_COMPOSITES[name], *values)
        if name in vector_math.FLOAT32_FUNCTIONS and dtype == "float32":
            return self._expand(vector_math.FLOAT32_FUNCTIONS[name], *values)
        if name is None:
            raise NotImplementedError(f"no rule prints a call of {node.op.name}")
        symbol = (
            node.args[0].value if node.op.same_as(EXTERN) else name + "f" * (dtype == "float32")
        )
        return self._lane_by_lane(symbol, values, dtype)

    def _dot(self, dot: Dot, total: Value, left: Value, right: Value) -> Value:
        count = self.lanes * dot.steps

        def split(words: Value, dtype: str) -> Value:
            return self.instruction(f"bitcast {words} to {type_name(dtype, count)}", dtype, count)

        left, right = split(left, dot.left), split(right, dot.weight)
        if right.type != left.type:
            right = self.instruction(f"sext {right} to {left.type}", dot.left, count)
        if dot.accumulates:
            return self.call(dot.intrinsic, [total, left, right], dot.total, self.lanes)
        sums = self.call(dot.intrinsic, [left, right], dot.total, self.lanes)
        return self.binary("add", total, sums)

    def _lane_by_lane(self, symbol: str, values: list[Value], dtype: str) -> Value:
        if values[0].is_uniform:
            return self.call(symbol, values, dtype)
        result = Value("poison", dtype, self.lanes)
        for lane in range(self.lanes):
            arguments = [
                self.instruction(f"extractelement {x}, i64 {lane}", x.dtype) for x in values
            ]
            text = f"insertelement {result}, {self.call(symbol, arguments, dtype)}, i64 {lane}"
            result = self.instruction(text, dtype, self.lanes)
        return result


def _stored(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype
