"""Translates a module so that it takes eager's branch where a dynamic size is 0 or 1.

Where the graph may be wrong for such a size, the module is exported again with that size. If that
gives another program, it becomes a function of its own, and `main` picks one by the sizes.
"""

import dataclasses
import textwrap
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import tvm
from torch.export import Dim
from tvm import ir, relax, tirx

from ..errors import TranslationError, check_message
from ..ir.function import substitute
from ..ir.scalar import all_of, index, static
from ..primitives.checks import branch, failing_unless
from ..primitives.marks import marked
from .capture import module as capture_module
from .capture.guards import user_inputs
from .capture.module import Export
from .capture.program import TRANSLATION_LOCK, Program, capture
from .capture.small_sizes import Assumption, Sizes, doubtful_sizes, is_same_program
from .exported_program import ExportedProgramTranslator

# Past this, a call with a size that is still in doubt raises. Sizes of 0 get only the first half.
_MOST_EXPORTS = 48


@dataclass(frozen=True)
class Translation:
    module: tvm.IRModule
    translator: ExportedProgramTranslator

    @property
    def program(self) -> Program:
        return self.translator.program


def translated(
    program: Program, runtime_checks: bool, beside: tvm.IRModule, earlier: Translation | None
) -> Translation:
    """Into a module that has other functions already, and with the constants of an earlier one."""
    translator = ExportedProgramTranslator(runtime_checks=runtime_checks)
    translator.block_builder = relax.BlockBuilder(beside.clone())
    known = earlier.translator.params if earlier else {}
    translator.params = {k: x for k, x in known.items() if isinstance(x, ir.GenericConst)}
    return Translation(translator.translate_program(program), translator)


def renamed(module: tvm.IRModule, name: str) -> tvm.IRModule:
    """With another name for `main`."""
    functions = {key: f for key, f in module.functions_items() if key.name_hint != "main"}
    builder = relax.BlockBuilder(tvm.IRModule(functions))
    builder.add_func(module["main"].with_attr("global_symbol", name), name)
    return builder.get()


def _dimensions(program_inputs: list[Any]) -> list[Any]:
    """The sizes and ints of the inputs, flat."""
    fakes = [node.meta.get("val") for node in program_inputs]
    return [n for x in fakes for n in (x.shape if isinstance(x, torch.Tensor) else [x])]


class _Search:
    def __init__(self, model: Any, export: Export, general: Translation, name: str):
        self.name = name
        self._model, self._export, self._general = model, export, general
        self._dimensions = _dimensions(general.program.user_inputs)
        symbolic = [n.node for n in self._dimensions if isinstance(n, torch.SymInt)]
        self._examples = {
            symbol: int(node.shape_env.optimization_hint(symbol))
            for node in symbolic
            for symbol in node.expr.free_symbols
        }
        self._small = {x: general.program.small_sizes(x) for x in self._examples}
        self._exports: dict[frozenset, Export | Exception] = {}
        self.functions = renamed(general.module, f"{name}_any_sizes")
        # By the sizes that they are for: the name of a function, or why there is none.
        self.cases: dict[frozenset, str | Exception] = {}

    def _export_with(self, sizes: Sizes) -> Export:
        if len(self._exports) >= _MOST_EXPORTS // (2 if 0 in sizes.values() else 1):
            raise TranslationError("the program branches on too many sizes")
        shapes, values = [], self._examples | dict(sizes)

        def concrete(size: Any) -> Any:
            return int(size.node.expr.subs(values)) if isinstance(size, torch.SymInt) else size

        def openness(size: Any) -> Any:
            is_open = isinstance(size, torch.SymInt) and size.node.expr.free_symbols - sizes.keys()
            return Dim.AUTO if is_open else None

        examples = []
        for fake in (node.meta.get("val") for node in self._general.program.user_inputs):
            if isinstance(fake, torch.Tensor):
                options: Any = {"dtype": fake.dtype, "device": fake.device}
                shape = list(map(concrete, fake.shape))
                examples.append(torch.empty_permuted(shape, fake.dim_order(), **options))
                shapes.append(list(map(openness, fake.shape)))
            else:
                examples.append(concrete(fake))
                shapes.append(openness(fake))
        return capture_module.export_flat(self._model, self._export.exported, examples, shapes)

    def _meanings(self, export: Export, fixed: frozenset) -> dict[Any, Any]:
        """Each export has symbols of its own. These are their values in those of the first."""
        if export is self._export:
            return {symbol: symbol.subs(fixed) for symbol in self._examples}
        pairs = zip(_dimensions(user_inputs(export.exported)), self._dimensions)
        return {
            theirs.node.expr: ours.node.expr.subs(fixed)
            for theirs, ours in pairs
            if isinstance(theirs, torch.SymInt) and theirs.node.expr.is_Symbol
        }

    def _doubts(
        self, export: Export, assumptions: list[Assumption], fixed: frozenset
    ) -> set[frozenset]:
        meanings = self._meanings(export, fixed)
        ours = [x.in_terms_of(meanings) for x in assumptions if x.symbols <= meanings.keys()]
        return {fixed | set(x.items()) for x in doubtful_sizes(ours, self._examples, self._small)}

    def _is_same(self, a: Export, b: Export, fixed: frozenset) -> bool:
        return is_same_program(
            a.exported, self._meanings(a, fixed), b.exported, self._meanings(b, fixed)
        )

    def explore(self, export: Export, translation: Translation | None, fixed: frozenset) -> None:
        """Adds the cases that differ from `export`, which is the program for the sizes `fixed`."""
        in_python = self._doubts(export, export.assumptions, fixed)
        checked = self._doubts(export, _checked(translation), fixed) if translation else set()
        for key in sorted(in_python | checked, key=lambda key: sorted(map(str, key))):
            if key in self.cases:
                continue
            try:
                is_new = key not in self._exports
                other = self._exported(key)
                if key in checked or not self._is_same(export, other, key):
                    case = self._translated(other)
                    self.cases[key] = name = f"{self.name}_small_sizes{len(self.cases)}"
                    self.functions = renamed(case.module, name)
                    self.explore(other, case, key)
                elif is_new:
                    self.explore(other, None, key)
            except Exception as error:
                if key in in_python:  # Otherwise one of the graph's own checks raises there.
                    self.cases[key] = error

    def _exported(self, key: frozenset) -> Export:
        if key not in self._exports:
            try:
                self._exports[key] = self._export_with(dict(key))
            except Exception as error:
                self._exports[key] = error
        if isinstance(found := self._exports[key], Exception):
            raise found
        return found

    def _translated(self, export: Export) -> Translation:
        general = self._general
        with TRANSLATION_LOCK:
            program = capture(export.exported).with_state({x.name for x in general.program.state})
        # The sizes that are left open have the caller's ranges, which are checked on each call.
        program = dataclasses.replace(program, admits_small_sizes=True)
        translation = translated(
            program, general.translator.checks.enabled, self.functions, general
        )
        if _convention(export, translation) != _convention(self._export, self._general):
            raise TranslationError("it returns or writes other things than for larger sizes")
        return translation


def _convention(export: Export, translation: Translation) -> Any:
    program = translation.program
    names = [node.name for node in program.mutations], [x.name for x in program.state]
    return export.exported.call_spec.out_spec, names, export.layouts


def _checked(translation: Translation) -> list[Assumption]:
    """What the converters took from export's shapes. Where that is wrong, `main` raises."""
    t = translation.translator
    meanings = {variable: expression for expression, variable in t.input_sizes.items()}

    def holds(condition: Any, values: Any) -> bool:
        known = substitute(condition, {variable: index(n) for variable, n in values.items()})
        return static(t.symbols.analyzer.simplify(known)) != 0

    found = [
        Assumption(frozenset(tirx.analysis.undefined_vars(x)), partial(holds, x))
        for x in t.checks.assumptions.values()
    ]
    return [x.in_terms_of(meanings) for x in found if x.symbols <= meanings.keys()]


def _dispatching(general: Translation, search: _Search) -> tvm.IRModule:
    builder, cases, t = relax.BlockBuilder(search.functions), search.cases, general.translator
    parameters = list(general.module["main"].params)

    def call(name: str) -> Any:
        function = search.functions[name]
        formal = relax.utils.copy_with_new_vars(function).params
        arguments = [
            x if ir.is_prim_expr(x) else builder.match_cast(x, like.ty)
            for x, like in zip(parameters, formal)
        ]
        return builder.emit(relax.Call(search.functions.get_global_var(name), arguments))

    def choose(remaining: list[frozenset]) -> Any:
        if not remaining:
            return call(f"{search.name}_any_sizes")
        key, *rest = remaining
        is_chosen = all_of(t.symbols.values[symbol] == n for symbol, n in key)

        def take() -> Any:
            if isinstance(case := cases[key], str):
                return call(case)
            sizes = " and ".join(f"{t.symbols.descriptions.get(x, x)} is {n}" for x, n in key)
            cause = textwrap.shorten(str(case), 400)
            text = (
                f"the program takes another path when {sizes}, and that cannot be compiled: {cause}"
            )
            builder.emit(failing_unless(tirx.Not(is_chosen), check_message("ValueError", text)))
            return call(f"{search.name}_any_sizes")

        arms = branch(builder, take), branch(builder, lambda: choose(rest))
        return builder.emit(relax.If(is_chosen, *arms))

    with builder.function("main", parameters, pure=False):
        # A case is right for sizes that no case with more small sizes is for.
        builder.emit_func_output(choose(sorted(cases, key=len, reverse=True)))
    module = builder.get()
    module["main"] = relax.utils.copy_with_new_vars(module["main"])
    return marked(module)


def with_variants(model: Any, export: Export, general: Translation, name: str) -> tvm.IRModule:
    """`model` is what `export` was made from. The names of new functions start with `name`."""
    if model is export.exported:
        return general.module
    search = _Search(model, export, general, name)
    search.explore(export, general, frozenset())
    if not search.cases:
        return general.module
    with TRANSLATION_LOCK:
        return _dispatching(general, search)
