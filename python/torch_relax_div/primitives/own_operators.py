"""Relax operators of this package's own, for what no kernel made at translation could do."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from tvm import ir, relax
from tvm.relax.script import parser

NAMESPACE = "torch_relax_div"
setattr(parser, NAMESPACE, SimpleNamespace())  # So that TVMScript parses what it prints.


def call_own(name: str, *arguments: Any, **attrs: Any) -> Any:
    operator = ir.Op.get(f"relax.{NAMESPACE}.{name}")
    return relax.Call(operator, list(arguments), ir.make_node("ir.DictAttrs", **attrs))


def define(name: str, **attributes: Any) -> None:
    for key, value in attributes.items():
        ir.register_op_attr(f"relax.{NAMESPACE}.{name}", key, value)
    setattr(getattr(parser, NAMESPACE), name, partial(call_own, name))
