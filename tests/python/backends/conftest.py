import pytest
from tvm.target import Target, codegen

import torch_relax_div as trd
from torch_relax_div.backends.cpu.machine import Machine
from torch_relax_div.runtime.processor import missing_features

TARGETS = {"sse2": "llvm", "avx2": {"kind": "llvm", "mcpu": "haswell"}, "wide": trd.host_target()}


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """One for each width of vector. Without AVX-512, LLVM splits the widest."""
    chosen = Target(TARGETS[request.param])
    if missing_features(map(str, codegen.llvm_get_cpu_features(chosen))):
        pytest.skip(f"this processor cannot run {request.param}")
    if request.param == "wide" and Machine.of(chosen).vector_bytes < 64:
        monkeypatch.setattr(Machine, "of", lambda _: Machine(64, 32, 1 << 20, None))
    return chosen
