"""A program's machine code and weights, for one target."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import native
from .processor import architecture, missing_features
from .stored import Stored


@dataclass(frozen=True)
class Build:
    library: Callable[[], bytes]  # A shared library, which may take linking or reading.
    weights: Callable[[], list[Stored]]  # The last argument of each function.
    device: str
    architecture: str
    features: list[str]  # The instruction sets that it may use, by LLVM's names.
    tvm: str  # The minor version that built it.
    libc: str | None = None
    gpu: dict[str, Any] | None = None  # The fields of `gpu.Kernels`.
    wild_flag: int | None = None  # The weight in whose place a `State`'s flag may be passed.
    module: Any = field(default=None, repr=False)  # TVM's, if it was compiled into this process.

    def obstacle(self) -> str | None:
        """Why the code cannot run on this machine, if it cannot."""
        if self.architecture != architecture():
            return f"the program was built for {self.architecture}, not {architecture()}"
        if missing := missing_features(self.features):
            return (
                "the program was built for instructions that this processor lacks "
                f"({', '.join(missing)}); compile it here, or for a target that it supports"
            )
        if self.libc and not native.has_libc(self.libc):
            return f"the program needs {self.libc} or later; compile it on an older system"
        if self.device == "cpu":
            return None
        from . import gpu

        return gpu.obstacle(self.gpu and gpu.Kernels(**self.gpu), self.device)
