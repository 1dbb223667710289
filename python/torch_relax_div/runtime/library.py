"""Native code, loaded and ready to call from any thread."""

from typing import Any

import numpy as np

from ..errors import failed_check
from . import native
from .build import Build
from .seeds import draw_seed
from .stored import ALIGNMENT, Stored

native.use_seeds(draw_seed)


def _open_program(build: Build, kept: list[Any]) -> object:
    weights = [x.described for x in build.weights()]
    if build.module is None:
        return native.open_program(build.library(), weights)
    from .tvm_machine import code_of, linker_of

    return native.open_program(code_of(build.module), weights, linker_of(build.module, kept))


class Library:
    """Our own runtime runs it, unless it is for a GPU, or calls other functions of TVM."""

    def __init__(self, build: Build, framework: Any, alignment: int = ALIGNMENT):
        """An argument with less `alignment` is copied. Code from a file may count on all of it."""
        if (obstacle := build.obstacle()) is not None:
            raise RuntimeError(obstacle)
        self._build, self.framework, self._alignment = build, framework, alignment
        self.device = framework.device(build.device)
        self._machine: Any = None
        self._kernels: list[Any] = []
        self.takes_flag = build.wild_flag is not None
        if build.device == "cpu":
            try:
                self._program = _open_program(build, self._kernels)
                return
            except RuntimeError as error:
                if not isinstance(cause := failed_check(error), NotImplementedError):
                    raise cause or error from None
                if framework.Tensor is np.ndarray:
                    raise RuntimeError(f"{cause}, so it needs torch and TVM") from None
        from .tvm_machine import TvmMachine

        self._machine, self._alignment, self.takes_flag = TvmMachine(build), ALIGNMENT, False

    def __call__(
        self, arguments: list[Any], function: str = "main", flag: Stored | None = None
    ) -> list[Any]:
        self.framework.prepare_thread()
        passed = list(map(self._passable, arguments))
        try:
            if self._machine:
                return self._machine(function, passed)
            flagged = (self._build.wild_flag or 0, flag.described) if flag else ()
            results = native.call(
                self._program, function, list(map(self._described, passed)), *flagged
            )
        except RuntimeError as error:
            raise failed_check(error) or error from None
        return [self._tensor(passed, *x) if isinstance(x, tuple) else x for x in results]

    def _passable(self, x: Any) -> Any:
        framework = self.framework
        if not isinstance(x, framework.Tensor):
            return x
        is_passable = framework.is_passable(x, max(self._alignment, x.itemsize))
        return framework.as_reals(x if is_passable else framework.copied(x))

    def _described(self, x: Any) -> Any:
        if not isinstance(x, self.framework.Tensor):
            return x
        return self.framework.address(x), self.framework.dtype_name(x), x.shape

    def _tensor(self, passed: list[Any], memory: Any, dtype: str, shape: tuple[int, ...]) -> Any:
        if isinstance(memory, int):
            x = passed[memory]
            return x if x.shape == shape else x.reshape(shape)
        return self.framework.from_bytes(memory, dtype, shape)
