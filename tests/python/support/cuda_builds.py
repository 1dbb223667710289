"""Builds a module for CUDA without a GPU: its source, its PTX, and its emulated results."""

import os
import re

from tvm import relax
from tvm.support import nvcc
from tvm.target import Target

import torch_relax_div as trd
from support.cuda_emulator import emulate
from support.outcomes import differences, outcome
from torch_relax_div.errors import failed_check

ARCHITECTURES = ["sm_80", "sm_90"]
PIPELINES = ["plain", "ours"]
_DOUBLE_FUNCTIONS = [
    *("a?(?:sin|cos|tan)h?", "atan2", "erfc?", "exp(?:2|10|m1)?", "log(?:2|10|1p|b)?"),
    *("hypot", "lgamma", "pow", "rsqrt"),
]
_DOUBLE_SIGNATURES = ["double", "double, double"]

os.environ.setdefault("CUDA_PATH", "/usr/local/cuda")


def cuda_source(mod, pipeline, architecture=ARCHITECTURES[0]):
    target = Target({"kind": "cuda", "arch": architecture}, host="llvm")
    chosen = trd.get_pipeline(target) if pipeline == "ours" else "default"
    library = relax.build(mod, target, relax_pipeline=chosen).mod
    return "".join(device.inspect_source() for host in library.imports for device in host.imports)


def compile_to_ptx(source):
    """With NVRTC and TVM's default flags, which include fast math."""
    return nvcc.compile_cuda(source, "ptx", ARCHITECTURES[0]).decode().rstrip("\0")


def inexact_instructions(source):
    """The instructions that approximate a result or flush a subnormal.

    The insides of libdevice's accurate functions are left out, since they refine such results.
    """
    source = re.sub(r"\b__nv_(?=[a-z0-9]+f\()", "unknown_", source)
    source = re.sub(rf"\b({'|'.join(_DOUBLE_FUNCTIONS)})\(", "unknown_double(", source)
    declarations = "".join(f"__device__ double unknown_double({x});" for x in _DOUBLE_SIGNATURES)
    ptx = compile_to_ptx(f"{declarations}\n{source}")
    found = set(re.findall(r"\b[\w.]+\.(?:approx|full|ftz)\b[\w.]*", ptx))
    # Flushing does not change a conversion to an integer.
    return {name for name in found if not re.match(r"cvt\.rzi.*\.[su]\d+\.f32$", name)}


def assemble_exactly(source):
    """No pass tells the architectures apart, so one source serves both."""
    assert not (found := inexact_instructions(source)), found
    for name in ARCHITECTURES:
        nvcc.compile_cuda(source, "cubin", name)


def emulated_differences(case, pipeline, see_source=lambda _: None, flushes=False):
    run, found = (
        emulate(trd.from_exported_program(case.export()), pipeline, see_source, flushes),
        [],
    )
    for args, expected in zip(case.calls, case.expected()):
        found += differences(outcome(_with_our_errors(run), args), *expected)
    return found


def _with_our_errors(run):
    def call(*args):
        try:
            return run(*args)
        except RuntimeError as error:
            raise failed_check(error) or error from None

    return call
