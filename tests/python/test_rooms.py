"""Imports run one way."""

import ast
import graphlib
from pathlib import Path

import pytest

import torch_relax_div

PACKAGE = Path(torch_relax_div.__file__).parent
COMMON = {"dtypes", "errors", "limits"}
MAY_IMPORT = {
    "api": {"backends", "comparison", "frontend", "ir", "passes", "primitives", "runtime"},
    "comparison": {"frontend"},
    "backends": {"ir", "passes", "primitives", "runtime"},
    "passes": {"ir", "primitives"},
    "frontend": {"ir", "primitives", "runtime"},
    "primitives": {"ir"},
    "ir": set(),
    "runtime": set(),
}
MODULES = {
    path.relative_to(PACKAGE).with_suffix("").parts: path
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or path.stem in COMMON
}


def imports(name):
    """Also those inside a function, and those for the type checker."""
    for node in ast.walk(ast.parse(MODULES[name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*name[: len(name) - node.level], *filter(None, (node.module or "").split(".")))
            for alias in node.names:
                candidates = (*base, alias.name), (*base, alias.name, "__init__"), base
                yield next((x for x in candidates if x in MODULES), (*base, "__init__"))


@pytest.mark.parametrize("room", sorted({name[0] for name in MODULES} - COMMON))
def test_a_room_imports_only_those_below_it(room):
    used = {other[0] for name in MODULES if name[0] == room for other in imports(name)}
    assert used <= MAY_IMPORT[room] | COMMON | {room}


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({name: set(imports(name)) for name in MODULES}).prepare()


def test_the_back_ends_do_not_know_each_other():
    for name in (x for x in MODULES if x[0] == "backends" and len(x) > 2):
        assert {x[1] for x in imports(name) if x[0] == "backends" and len(x) > 2} <= {name[1]}


def test_rules_read_constants_only_through_their_lowering():
    """Or a later call with other constants would be given the same kernels."""
    rules = [path for name, path in MODULES.items() if name[0] in ("primitives", "backends")]
    readers = [x.name for x in rules if "constant_value" in x.read_text(encoding="utf-8")]
    assert readers == ["lowering.py"]
