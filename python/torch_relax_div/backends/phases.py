"""A pipeline as a list of named phases."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm.target import Target


@dataclass(frozen=True)
class Phase:
    name: str
    passes: Sequence[Any]


def as_pass(
    phases: Sequence[Phase], target: Target, dump: str | os.PathLike[str] | None
) -> tvm.transform.Pass:
    def write(number: int, name: str, module: tvm.IRModule) -> None:
        if dump is not None:
            Path(dump).mkdir(parents=True, exist_ok=True)
            Path(dump, f"{number}_{name}.py").write_text(module.script(), encoding="utf-8")

    @tvm.transform.module_pass(opt_level=0, name="torch_relax_div")
    def pipeline(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        write(0, "input", module)
        with target:
            for number, phase in enumerate(phases, 1):
                module = tvm.transform.Sequential(list(phase.passes), name=phase.name)(module)
                write(number, phase.name, module)
        return module

    return pipeline


def unchecked() -> tvm.transform.PassContext:
    """For kernels whose caller has checked every argument, as the runtime and `main` do."""
    return tvm.transform.PassContext(config={"tirx.disable_assert": True})
