#!/usr/bin/env python3
"""Starts MiniLM, with dynamic sizes, in new processes: alone, in pairs, and beside ONNX Runtime."""

import compileall
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import torch_relax_div as trd
from support import runners
from support.benchmark_cases import make_case
from torch_relax_div.comparison import Reference

LOADERS = {
    "ours, NumPy": "import torch_relax_div as trd; run = trd.load('model.trd', tensors='numpy')",
    "ours, torch": "import torch_relax_div as trd; run = trd.load('model.trd')",
    "ONNX Runtime": "import onnxruntime; s = onnxruntime.InferenceSession('model.onnx'); "
    "run = lambda *x: s.run(None, dict(zip((y.name for y in s.get_inputs()), x)))",
}
SERVER = """
import sys, time, numpy as np
{loader}
args = list(np.load("inputs.npy"))
np.save("output.npy", np.asarray(run(*args)[0]))
print(flush=True)
for line in sys.stdin:
    calls, started = 0, time.perf_counter()
    while time.perf_counter() < started + 3:
        run(*args)
        calls += 1
    print((time.perf_counter() - started) / calls, flush=True)
"""


def start(name, folder):
    """The process once it has answered, and the seconds that took."""
    command, started = (
        [sys.executable, "-c", SERVER.format(loader=LOADERS[name])],
        time.perf_counter(),
    )
    server = subprocess.Popen(
        command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    server.stdout.readline()
    return server, time.perf_counter() - started


def megabytes(server, file, field):
    return (
        int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.pid}/{file}").read_text())[1])
        / 1024
    )


def milliseconds(*servers):
    for server in servers:
        print(file=server.stdin, flush=True)
    return max(json.loads(server.stdout.readline()) for server in servers) * 1e3


def measure(name, folder):
    starts = []
    for _ in range(5):
        server, seconds = start(name, folder)
        starts.append(seconds)
        peak = megabytes(server, "status", "VmHWM")
        server.communicate()
    first, _ = start(name, folder)
    alone, held = milliseconds(first), megabytes(first, "smaps_rollup", "Pss")
    second, _ = start(name, folder)
    together = milliseconds(first, second)
    added = sum(megabytes(x, "smaps_rollup", "Pss") for x in (first, second)) - held
    for server in (first, second):
        server.communicate()
    return (
        f"first answer in {statistics.median(starts):.2f} s, at a peak of {peak:.0f} MB; a second "
        f"process adds {added:.0f} MB; a call takes {alone:.1f} ms, and {together / alone:.2f} "
        "times that beside it"
    )


@torch.no_grad()
def main():
    compileall.compile_dir(Path(trd.__file__).parent, quiet=1)  # As installing it would.
    case = make_case("MiniLM, dynamic length 101")
    reference = Reference(lambda: case.module(*case.args))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trd.compile(case.module, case.args, dynamic_shapes=case.dynamic_shapes).save(
            folder / "model.trd"
        )
        runners.compile_onnx(case, folder)
        np.save(folder / "inputs.npy", torch.stack(case.args))
        print(f"The file has {(folder / 'model.trd').stat().st_size / 2**20:.0f} MB.")
        for loader in LOADERS:
            print(f"{loader}: {measure(loader, folder)}", flush=True)
            assert not reference.differences([torch.from_numpy(np.load(folder / "output.npy"))])


if __name__ == "__main__":
    main()
