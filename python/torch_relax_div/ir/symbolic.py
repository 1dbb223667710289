"""Torch's symbolic sizes and scalars (sympy) as TIR expressions."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import sympy
import torch
from tvm import ir, sym, tirx

from ..errors import Unsupported
from .function import rewrite
from .scalar import Scalar, Size, index, is_float, kind, libm, literal, negate, select, static

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _real(value: Scalar) -> Scalar:
    return value.astype("float64")


def _integer(value: Scalar) -> Scalar:
    return value.astype("int64")


def _fold(combine: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., Scalar]:
    """Applies `combine` along the operands, in float64 if any of them is a float."""

    def apply(*operands: Scalar) -> Scalar:
        return reduce(combine, map(_real, operands) if any(map(is_float, operands)) else operands)

    return apply


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    return tirx.floor(a / b) if is_float(a) else a // b


def _modulo(a: Scalar, b: Scalar) -> Scalar:
    if is_float(a):
        raise Unsupported("the remainder of a symbolic float is not translated")
    return a % b


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if isinstance(exponent, tirx.IntImm) and exponent.value > 0:
        return reduce(operator.mul, [base] * exponent.value)
    return libm("pow", _real(base), _real(exponent))


def _rounding(function: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    return lambda value: _integer(function(value) if is_float(value) else value)


def _piecewise(*pairs: tuple[Scalar, Scalar]) -> Scalar:
    return reduce(lambda rest, pair: select(pair[1], pair[0], rest), pairs[-2::-1], pairs[-1][0])


def _from_libm(name: str, value: Scalar) -> Scalar:
    return libm(name, _real(value))


_LIBM = (
    "acos",
    "asin",
    "asinh",
    "atan",
    "cos",
    "cosh",
    "exp",
    "log",
    "log2",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
)
_DIVISIONS = {"FloorDiv", "CleanDiv", "Mod", "PythonMod"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _fold(operator.add),
    "Mul": _fold(operator.mul),
    "Max": _fold(tirx.max),
    "Min": _fold(tirx.min),
    "Abs": tirx.abs,
    "FloorDiv": _fold(_floor_divide),
    "CleanDiv": _fold(_floor_divide),
    "Mod": _fold(_modulo),
    "PythonMod": _fold(_modulo),
    "Pow": _power,
    "PowByNatural": lambda base, exponent: _integer(_power(base, exponent)),
    "FloatPow": _power,
    "IntTrueDiv": lambda a, b: _real(a) / _real(b),
    "FloatTrueDiv": lambda a, b: _real(a) / _real(b),
    "ToFloat": _real,
    "TruncToFloat": tirx.trunc,
    "TruncToInt": _integer,
    "FloorToInt": _rounding(tirx.floor),
    "floor": _rounding(tirx.floor),
    "CeilToInt": _rounding(tirx.ceil),
    "ceiling": _rounding(tirx.ceil),
    "RoundToInt": _rounding(tirx.nearbyint),
    "Equality": _fold(lambda a, b: a.equal(b)),
    "Unequality": _fold(lambda a, b: negate(a.equal(b)) if is_float(a) else tirx.convert(a != b)),
    "StrictLessThan": _fold(operator.lt),
    "LessThan": _fold(operator.le),
    "StrictGreaterThan": _fold(operator.gt),
    "GreaterThan": _fold(operator.ge),
    "And": tirx.all,
    "Or": tirx.any,
    "Not": negate,
    "Where": select,
    "Piecewise": _piecewise,
    "ExprCondPair": lambda *pair: pair,
    "Identity": lambda value: value,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "BitwiseFn_bitwise_xor": operator.xor,
    **{f"OpaqueUnaryFn_{name}": partial(_from_libm, name) for name in _LIBM},
}


# Relax asks for the type of a call in a size whenever it renames the size's variables.
for _function in (
    tirx.floor,
    tirx.ceil,
    tirx.trunc,
    tirx.nearbyint,
    tirx.abs,
    partial(libm, "exp"),
):
    _name = _function(tirx.Var("x", "float64")).op.name
    ir.register_op_attr(_name, "FInferType", lambda call, _builder: call.args[-1].ty)


class Symbols:
    """What each of torch's symbols stands for, and what is known of its range."""

    def __init__(self) -> None:
        self.values: dict[sympy.Symbol, Scalar] = {}
        self.descriptions: dict[sympy.Basic, str] = {}  # Such as "dimension 0 of x".
        self.analyzer = sym.Analyzer()

    def describe(self, expression: sympy.Basic) -> str:
        """The expression, and where the user can see its symbols."""
        known = sorted(expression.free_symbols & self.descriptions.keys(), key=str)
        legend = " and ".join(f"{symbol} is {self.descriptions[symbol]}" for symbol in known)
        return f"{expression}, where {legend}" if legend else str(expression)

    def new_size(self, name: str) -> Scalar:
        variable = tirx.Var(name, "int64")
        self.assume_range(variable, 0, None)
        return variable

    def assume_range(self, variable: Scalar, lower: int, upper: int | None) -> None:
        bound = sym.ConstIntBound(lower, sym.ConstIntBound.POS_INF if upper is None else upper)
        self.analyzer.update(variable, bound, override=True)

    def knows(self, expression: sympy.Basic) -> bool:
        return all(symbol in self.values for symbol in expression.free_symbols)

    def proves(self, condition: Any) -> bool:
        if isinstance(condition, bool):
            return condition
        return bool(self.analyzer.can_prove(tirx.convert(condition)))

    def equal(self, a: Size, b: Size) -> bool:
        if isinstance(a, int) and isinstance(b, int):
            return a == b
        return bool(self.analyzer.can_prove_equal(index(a), index(b)))

    def simplify(self, size: Size) -> Size:
        """Sizes are computed before their ranges are checked, so each divisor keeps its guard."""

        def guarded(division: Scalar) -> Scalar:
            is_guarded = (
                isinstance(division.b, tirx.Max)
                and isinstance(division.b.b, tirx.IntImm)
                and division.b.b.value > 0
            )
            if is_guarded or isinstance(division.b, tirx.Select):
                return division
            return type(division)(division.a, self._nonzero(division.b))

        if isinstance(size, int):
            return size
        return static(
            rewrite(self.analyzer.simplify(size), (tirx.FloorDiv, tirx.FloorMod), guarded)
        )

    def value(self, value: Any) -> Any:
        """A Python number where `value` is one, otherwise its TIR expression."""
        if not isinstance(value, SYMBOLIC):
            return value
        result = self.translate(value.node.expr)
        if isinstance(value, torch.SymFloat):
            result = _real(result)
        if isinstance(result, tirx.IntImm | tirx.FloatImm):
            return bool(result.value) if kind(result) == "bool" else result.value
        return result

    def translate(self, expression: sympy.Basic) -> Scalar:
        if isinstance(expression, sympy.Symbol):
            if expression not in self.values:
                raise Unsupported(f"the size {expression} has no known value")
            return self.values[expression]
        if isinstance(expression, sympy.Integer):
            return index(int(expression))
        if isinstance(expression, sympy.Number):
            return literal(float(expression), "float64")
        if expression in (sympy.true, sympy.false):
            return literal(bool(expression), "bool")
        if expression.is_Relational and any(
            x.is_Integer and abs(x) >= 2**63 for x in expression.args
        ):
            # Export derives such bounds from the largest size. Every int64 is on one side.
            sides = (x if x.is_Integer else 0 for x in expression.args)
            return literal(bool(expression.func(*sides)), "bool")
        name = type(expression).__name__
        operands = [self.translate(operand) for operand in expression.args]
        if name not in _FUNCTIONS:
            raise Unsupported(f"the symbolic function {name} is not translated")
        if name in _DIVISIONS and not any(map(is_float, operands)):
            operands[1] = self._nonzero(operands[1])
        return _FUNCTIONS[name](*operands)

    def _nonzero(self, divisor: Scalar) -> Scalar:
        """A size can be zero where torch assumed not, and dividing by it would kill the process."""
        if isinstance(divisor, tirx.IntImm):
            return divisor
        # TVM's simplifier takes exponential time on nested selections.
        return (
            tirx.max(divisor, 1)
            if self.proves(divisor >= 0)
            else select(divisor.equal(0), 1, divisor)
        )
