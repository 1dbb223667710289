"""Translate PyTorch programs into TVM Relax: eager PyTorch's answer, or a clear error."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.analysis import analyze as analyze
    from .api.cache import clear_cache as clear_cache
    from .api.compiler import compile as compile
    from .api.language import compile_generator as compile_generator
    from .api.verification import verify as verify
    from .backends import get_pipeline as get_pipeline
    from .backends import host_target as host_target
    from .errors import TranslationError as TranslationError
    from .errors import UnsupportedOperatorError as UnsupportedOperatorError
    from .frontend.base import BaseTranslator as BaseTranslator
    from .frontend.exported_program import ExportedProgramTranslator as ExportedProgramTranslator
    from .frontend.exported_program import from_exported_program as from_exported_program
    from .frontend.fx import FXTranslator as FXTranslator
    from .frontend.fx import from_fx as from_fx
    from .frontend.registry import converter as converter
    from .frontend.registry import decomposition as decomposition
    from .runtime.generation import TextGenerator as TextGenerator
    from .runtime.module import CompiledModule as CompiledModule
    from .runtime.module import load as load

# Names load on first use, so that running a compiled module does not import TVM's compiler.
_MODULES = {
    "BaseTranslator": ".frontend.base",
    "CompiledModule": ".runtime.module",
    "ExportedProgramTranslator": ".frontend.exported_program",
    "FXTranslator": ".frontend.fx",
    "TextGenerator": ".runtime.generation",
    "TranslationError": ".errors",
    "UnsupportedOperatorError": ".errors",
    "analyze": ".api.analysis",
    "clear_cache": ".api.cache",
    "compile": ".api.compiler",
    "compile_generator": ".api.language",
    "converter": ".frontend.registry",
    "decomposition": ".frontend.registry",
    "from_exported_program": ".frontend.exported_program",
    "from_fx": ".frontend.fx",
    "get_pipeline": ".backends",
    "host_target": ".backends",
    "load": ".runtime.module",
    "verify": ".api.verification",
}
__all__ = [name for name in _MODULES if name != "compile_generator"]  # That needs transformers.


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return list(_MODULES)
