import os
import shutil

import pytest

needs_nvcc = pytest.mark.skipif(
    not shutil.which("nvcc") and "CI" not in os.environ, reason="nvcc is not on the path"
)
needs_arm = pytest.mark.skipif(
    not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64")))
    and "CI" not in os.environ,
    reason="the cross-compiler or the emulator for AArch64 is not on the path",
)


def exhaustive(names):
    """Parameters that run only with `-m exhaustive`."""
    return [pytest.param(name, marks=pytest.mark.exhaustive) for name in names]
