"""Runs TVM's real CUDA runtime over `stand_in.c`, in a process of its own.

It shows two GPUs, an sm_90 and an sm_86. A CUDA build of torch runs over it too, with its real
streams and allocator. A CPU build gets `torch_on_stand_in` in their place.
"""

import ctypes
import importlib
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

_CUDA = Path(os.environ.setdefault("CUDA_PATH", "/usr/local/cuda"))
_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


def _idle_functions():
    """The rest of the runtime, and of what TVM asks of the driver, succeeds and does nothing."""
    tvm = Path(find_spec("tvm").origin).parent / "lib" / "libtvm_runtime_cuda.so"
    symbols = subprocess.check_output(["nm", "-D", _CUDA / "lib64/libcudart.so.13", tvm], text=True)
    names = set(re.findall(r" [TU] (cu(?!daGetError)\w+)", symbols))
    return "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)


@cache
def driver():
    """It must be loaded before torch and TVM, so that they bind to its functions."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "idle.c").write_text(_idle_functions())
        sources = Path(__file__).with_suffix(".c"), "idle.c"
        options = "-shared", "-fPIC", f"-I{_CUDA}/include", "-Wl,-soname,libcuda.so.1"
        subprocess.run(["gcc", *options, *sources, "-o", "driver.so"], cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/driver.so", ctypes.RTLD_GLOBAL)
    torch = importlib.import_module("torch")
    ctypes.CDLL(_CUDA / "lib64/libcudart.so.13")
    if torch.version.cuda is None:
        importlib.import_module("support.torch_on_stand_in").install(library)
    return library


def bytes_held():
    return ctypes.c_size_t.in_dll(driver(), "bytes_held").value


@contextmanager
def events():
    """A list of what the driver is asked to do, each with a `kind` and its numbers."""
    seen, observer = [], ctypes.c_void_p.in_dll(driver(), "observer")

    @_OBSERVER
    def note(line):
        kind, *fields = line.decode().split()
        numbers = {name: int(value) for name, value in (x.split("=") for x in fields)}
        seen.append(SimpleNamespace(kind=kind, **numbers))

    observer.value = ctypes.cast(note, ctypes.c_void_p).value
    try:
        yield seen
    finally:
        observer.value = None


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _call(module, name, arguments):
    driver()
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def over_stand_in(test):
    """Runs a test in the stand-in's process."""

    @wraps(test)
    def submit(**arguments):
        _process().submit(_call, test.__module__, test.__name__, arguments).result()

    return submit
