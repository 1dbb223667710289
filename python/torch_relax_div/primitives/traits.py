"""What a lowering must know of the target, and of the passes that follow it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

_CHOSEN: ContextVar["Traits | None"] = ContextVar("traits", default=None)


@dataclass(frozen=True)
class Traits:
    """The defaults are safe on any target, for a module that is legalised before one is named."""

    # None: perhaps not, so it is used only where float32 has no way to be right.
    has_float64: bool | None = None
    has_libm: bool | None = None  # Likewise.
    fuses: bool = True  # TVM may fuse kernels, inline them and simplify across them.
    has_gpu_rules: bool = True  # dlight's may schedule them.
    may_be_tuned: bool = True  # By MetaSchedule.
    names_sizes: bool = False  # The pipeline applies `with_named_sizes` itself, after fusion.
    longest_float32_product: int = 4096  # Terms are added one by one, so a longer sum drifts.
    # A back end's own lowerings, by operator. One that returns None leaves the call to ours.
    lowerings: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    lowered: dict[Any, Any] = field(default_factory=dict)  # So far in this pass, by their forms.

    @staticmethod
    def of(target: Target | None) -> "Traits":
        if target is None:
            return Traits()
        if "cpu" in target.keys:
            return Traits(has_float64=True, has_libm=True, has_gpu_rules=False)
        is_cuda = target.kind.name == "cuda"
        return Traits(is_cuda, is_cuda, longest_float32_product=16384)  # float64 is slow.

    @staticmethod
    def current() -> "Traits":
        return _CHOSEN.get() or Traits.of(Target.current())


def legalize(traits: Traits) -> tvm.transform.Pass:
    """`LegalizeOps` for a pipeline that knows more than its target tells."""

    @tvm.transform.module_pass(opt_level=0, name="Legalize")
    def run(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        token = _CHOSEN.set(replace(traits, lowered={}))
        try:
            return relax.transform.LegalizeOps()(module)
        finally:
            _CHOSEN.reset(token)

    return run
