"""Translate PyTorch programs into TVM Relax: eager PyTorch's answer, or a clear error."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis import analyze as analyze
    from .compiler import compile as compile
    from .errors import TranslationError as TranslationError
    from .errors import UnsupportedOperatorError as UnsupportedOperatorError
    from .pipeline import get_pipeline as get_pipeline
    from .pipeline import host_target as host_target
    from .runtime.file import load as load
    from .runtime.module import CompiledModule as CompiledModule
    from .translator.base import BaseTranslator as BaseTranslator
    from .translator.exported_program import ExportedProgramTranslator as ExportedProgramTranslator
    from .translator.exported_program import from_exported_program as from_exported_program
    from .translator.fx import FXTranslator as FXTranslator
    from .translator.fx import from_fx as from_fx
    from .translator.registry import converter as converter
    from .translator.registry import decomposition as decomposition
    from .verification import verify as verify

# Names load on first use, so that running a compiled module does not import TVM's compiler.
_MODULES = {
    "BaseTranslator": ".translator.base",
    "CompiledModule": ".runtime.module",
    "ExportedProgramTranslator": ".translator.exported_program",
    "FXTranslator": ".translator.fx",
    "TranslationError": ".errors",
    "UnsupportedOperatorError": ".errors",
    "analyze": ".analysis",
    "compile": ".compiler",
    "converter": ".translator.registry",
    "decomposition": ".translator.registry",
    "from_exported_program": ".translator.exported_program",
    "from_fx": ".translator.fx",
    "get_pipeline": ".pipeline",
    "host_target": ".pipeline",
    "load": ".runtime.file",
    "verify": ".verification",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
