"""The mark of a translated function, and what one run of a pass knows of its module."""

import threading
from typing import Any

import tvm
from tvm import ir, relax, tirx
from tvm.script.parser import ir as parser

from ..ir.function import SCHEDULED, collect
from ..ir.symbolic import Symbols

_KEY = "torch_relax_div.exact"
# The mark's value is an operator, so a process without our lowerings cannot load the module. Its
# name is all that TVM's error says.
_VALUE = "torch_relax_div.primitives, which you must import to load this module,"
ir.register_op_attr(_VALUE, "FPurity", True)
parser.Op = ir.Op.get  # TVM prints an operator as `I.Op(name)`, and cannot parse that.


def marked(module: tvm.IRModule) -> tvm.IRModule:
    """The functions' marks follow them into other modules. The module's outlasts a new `main`."""
    module = module.with_attr(_KEY, ir.Op.get(_VALUE))
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = function.with_attr(_KEY, ir.Op.get(_VALUE))
    return module


def carries_mark(module: tvm.IRModule) -> bool:
    return any(_KEY in (x.attrs or ()) for x in (module, *module.functions.values()))


def _leave_mark(builder: relax.BlockBuilder) -> None:
    """An empty kernel takes the mark to the end of a build, if the module itself has none."""
    module, name = builder.get(), "torch_relax_div_mark"
    if carries_mark(module) and _KEY not in (module.attrs or ()) and name not in module:
        attrs = {"global_symbol": name, "tirx.is_host_func": True, _KEY: ir.Op.get(_VALUE)}
        builder.add_func(tirx.PrimFunc([], tirx.Evaluate(0)).with_attr(attrs | SCHEDULED), name)


def _foreign(functions: list[relax.Function], ours: list[relax.Function]) -> list[relax.Function]:
    """Passes move parts of a marked function to private, offloaded and parameter functions."""
    symbols = [x.attrs.get("global_symbol") for x in ours]
    parts = {None, *symbols, "transform_params", *(f"{x}_transform_params" for x in symbols)}
    return [
        x
        for x in functions
        if x.attrs.get("global_symbol") not in parts and "Codegen" not in x.attrs
    ]


class Scope:
    """It holds no tensor, so it may outlive its pass."""

    _last = threading.local()

    def __init__(self, module: tvm.IRModule):
        functions = [x for x in module.functions.values() if isinstance(x, relax.Function)]
        ours = [x for x in functions if _KEY in x.attrs]
        self._is_marked = bool(ours) or _KEY in (module.attrs or ())
        self._foreign = set(collect(_foreign(functions, ours), ir.Var) if ours else ())
        self.symbols, self.upstream = Symbols(), dict[Any, Any]()
        for function in ours:
            lower, upper = (
                function.attrs.get(f"tir_var_{x}_bound", {}) for x in ("lower", "upper")
            )
            for size in collect([x.ty for x in function.params if not ir.is_prim_var(x)], ir.Var):
                highest = int(upper[size.name]) if size.name in upper else None
                self.symbols.assume_range(size, int(lower.get(size.name, 0)), highest)

    def is_ours(self, call: Any) -> bool:
        return self._is_marked and not (
            self._foreign and self._foreign & set(collect(call, ir.Var))
        )

    @classmethod
    def of(cls, builder: relax.BlockBuilder) -> "Scope":
        """One for each builder, since it reads the whole module. A new one has no names yet."""
        address = builder.__chandle__()
        is_new = builder.get_unique_name("torch_relax_div") == "torch_relax_div"
        if is_new or getattr(cls._last, "address", None) != address:
            cls._last.address, cls._last.scope = address, cls(builder.get())
            _leave_mark(builder)
        return cls._last.scope
