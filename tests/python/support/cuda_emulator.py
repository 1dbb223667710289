#!/usr/bin/env python3
"""Runs a module's CUDA source on the CPU: its kernels, their launches and the host code.

That shows wrong indices, missing barriers, misaligned vectors and what C's rules do to a value. It
can flush subnormals as fast math does. It says nothing of speed, and needs g++ and CUDA's headers.

As a command, it runs another script under AddressSanitizer, to show accesses outside a tensor.
"""

import atexit
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
import tvm
from tvm import relax
from tvm.target import Target

import torch_relax_div as trd

TARGET = Target({"kind": "cuda", "arch": "sm_80"}, host="llvm")
_AXES = [f"{level}Idx.{axis}" for level in ("block", "thread") for axis in "xyz"]
_COMPILER = [
    *("g++", "-std=c++17", "-w", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"),
    *("-fsanitize=alignment,bounds", "-fno-sanitize-recover"),
    f"-I{os.environ.get('CUDA_PATH', '/usr/local/cuda')}/include",
    *os.environ.get("CXXFLAGS", "").split(),
]
_RELATIONS = {"eq": "==", "neu": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_ROUNDINGS = {"rmi": "floorf", "rpi": "ceilf", "rzi": "truncf", "rni": "nearbyintf"}
_PTX = {
    **{f"{name}.rn.f32": f"x0 {sign} x1" for name, sign in _ARITHMETIC.items()},
    **{f"set.{name}.s32.f32": f"-(x0 {sign} x1)" for name, sign in _RELATIONS.items()},
    **{f"cvt.{mode}.f32.f32": f"{name}(x0)" for mode, name in _ROUNDINGS.items()},
    "set.nan.s32.f32": "-(x0 != x0 || x1 != x1)",
    "fma.rn.f32": "fmaf(x0, x1, x2)",
    "min.f32": "fminf(x0, x1)",
    "max.f32": "fmaxf(x0, x1)",
    "abs.f32": "fabsf(x0)",
    "sqrt.rn.f32": "sqrtf(x0)",
    "cvt.f64.f32": "double(x0)",
    "cvt.rn.f32.f64": "float(x0)",
}


def _address_sanitizer():
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "CXXFLAGS": "-fsanitize=address --param=asan-stack=0",
        "LD_PRELOAD": ":".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:quarantine_size_mb=16",
    }


@cache
def _precompiled_header():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    header = shutil.copy(Path(__file__).with_suffix(".h"), folder)
    subprocess.run([*_COMPILER, header], check=True)
    return header


def _for_the_host(source):
    source = re.sub(
        r'asm\("(\S+) %0.*?\);(?= return)', lambda m: f"y = UNFLUSHED({_PTX[m[1]]});", source
    )
    source = re.sub(r'extern "C" __device__ float __nv_.*|#include <mma.h>', "", source)
    source = re.sub(r"__shared__ (alignas\(\d+\))?", r"\1 static ", source)
    return re.sub(r"\b__(?:nv_)?((?:exp|expm1|erf|log|log1p|sin|cos|tanh)f\()", r"\1", source)


def _entry_point(name, function, source):
    count, tags = len(function.params), function.attrs["tirx.kernel_launch_params"]
    passed = ", ".join(f"emulator::arguments[{n}]" for n in range(count))
    axes = "".join(str(_AXES.index(tag)) for tag in tags)
    body = source.rpartition(f" {name}(")[2].partition("__global__")[0]
    cooperates = bool(re.search(r"sync|_row\b|tensor_core", body))
    return (
        f'extern "C" int __tvm_ffi_{name}(void*, const emulator::Argument* given) {{\n'
        f"  auto call = [] {{ {name}({passed}); }};\n"
        f'  return emulator::launch(call, given, {count}, "{axes}", {int(cooperates)});\n}}\n'
    )


def _load(kernels, source, flushes):
    entries = [
        _entry_point(f.attrs["global_symbol"], f, source) for f in kernels.functions.values()
    ]
    entries.append(f"static bool chosen = emulator::flushes = {int(flushes)};")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cc").write_text(_for_the_host(source) + "".join(entries))
        command = [*_COMPILER, "-include", _precompiled_header(), "-shared", "kernels.cc"]
        done = subprocess.run([*command, "-o", "k.so"], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError("\n".join(re.findall(r"error: .*", done.stderr)[:5]))
        return tvm.runtime.load_module(f"{folder}/k.so")


@contextmanager
def emulated_kernels(see_source=lambda _: None, flushes=False):
    """In place of those that a CUDA build makes. If it `flushes`, that is float64's fate too."""
    generate = tvm.get_global_func("target.build.cuda")

    def replacement(kernels, target):
        source = generate(kernels, target).inspect_source()
        see_source(source)
        return _load(kernels, source, flushes)

    tvm.register_global_func("target.build.cuda", replacement, override=True)
    try:
        yield
    finally:
        tvm.register_global_func("target.build.cuda", generate, override=True)


def emulate(mod, pipeline, see_source=lambda _: None, flushes=False):
    """`main` as a function of torch tensors. From now on, TVM's CUDA memory is the CPU's."""
    tvm.register_global_func("device_api.cuda", tvm.get_global_func("device_api.cpu"), True)
    with emulated_kernels(see_source, flushes):
        chosen = trd.get_pipeline(TARGET) if pipeline == "ours" else "default"
        executable = relax.build(mod, TARGET, relax_pipeline=chosen)
    main = relax.VirtualMachine(executable.mod, tvm.cuda(), "naive")["main"]

    def to_device(x):
        copy = torch.empty(x.shape, dtype=x.dtype).copy_(x.detach())
        return tvm.runtime.from_dlpack(copy).copyto(tvm.cuda())

    def run(*inputs):
        return [
            torch.from_dlpack(x.copyto(tvm.cpu())) if isinstance(x, tvm.runtime.Tensor) else x
            for x in main(*map(to_device, inputs))
        ]

    return run


if __name__ == "__main__":
    sys.exit(
        subprocess.call([sys.executable, *sys.argv[1:]], env=os.environ | _address_sanitizer())
    )
