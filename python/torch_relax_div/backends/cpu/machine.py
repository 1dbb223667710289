"""What the schedules need to know of a processor."""

from dataclasses import dataclass, replace

from tvm import DataType
from tvm.target import Target, codegen

from ...ir.scalar import Size
from ...runtime.processor import missing_features
from .microkernels import DOTS, Dot

# Below this many scalar operations, waking the other threads costs more than it saves.
PARALLEL_WORK = 32768


def is_worth_threads(work: Size) -> bool:
    return not isinstance(work, int) or work >= PARALLEL_WORK


def host_target() -> Target:
    """LLVM for this machine's processor. A plain `"llvm"` means a generic one."""
    description = {"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()}
    # A virtual machine may hide some of what its processor's model has.
    hidden = missing_features(map(str, codegen.llvm_get_cpu_features(Target(description))))
    return Target(
        {**description, "mattr": [f"-{name}" for name in hidden]} if hidden else description
    )


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    vector_registers: int
    cache_bytes: int  # What a core can count on in its second-level cache.
    register_prefix: str | None  # How inline assembly names a vector register.
    features: frozenset[str] = frozenset()

    @staticmethod
    def of(target: Target) -> "Machine":
        features = frozenset(map(str, codegen.llvm_get_cpu_features(target)))
        return replace(Machine._of_family(target), features=features)

    @staticmethod
    def _of_family(target: Target) -> "Machine":
        triple = str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())
        if triple.startswith(("aarch64", "arm64")):
            return Machine(16, 32, 512 << 10, "q")
        if triple.startswith("x86") and codegen.target_has_features("avx512f", target):
            return Machine(64, 32, 1 << 20, "xmm")
        if triple.startswith("x86") and codegen.target_has_features("avx", target):
            return Machine(32, 16, 512 << 10, "xmm")
        return Machine(16, 16, 256 << 10, "xmm" if triple.startswith("x86") else None)

    def lanes(self, dtype: str = "float32") -> int:
        return self.vector_bytes // max(DataType(dtype).itemsize, 4)

    def dot(self, weight: str) -> Dot | None:
        """The instruction for weights of that dtype."""
        fitting = (x for x in DOTS if (x.weight, x.vector_bytes) == (weight, self.vector_bytes))
        return next(
            (x for x in fitting if x.feature in self.features and x.unless not in self.features),
            None,
        )
