#!/usr/bin/env python3
"""Compiles the sweep, the edge values and the zoo to device code. It needs nvcc, and no GPU.

Without a driver TVM calls no CUDA compiler, so a successful `relax.build` alone proves little.
Each module's source is also run on the CPU, by `cuda_emulator.py`, and compared with eager.
"""

import argparse
import re
import sys

import torch

from support.cuda_builds import PIPELINES, assemble_exactly, emulated_differences
from support.device_cases import CASES
from support.isolation import Died, run_isolated


def _check(job):
    name, pipeline = job
    try:
        if wrong := emulated_differences(CASES[name](), pipeline, assemble_exactly):
            return f"WRONG in outputs {wrong}"
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()[:400]}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="^(sweep|edges|fused|guards|zoo)", metavar="REGEX")
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=PIPELINES)
    arguments = parser.parse_args()
    jobs = [
        (name, x) for x in arguments.pipelines for name in CASES if re.search(arguments.only, name)
    ]
    torch.set_num_threads(1)
    _check(("guards", "ours"))  # Loads everything once, before forking.
    failures = 0
    for job, failure in run_isolated(_check, jobs, timeout=600):
        failures += failure is not None
        print(
            *job, failure.reason if isinstance(failure, Died) else failure or "passes", flush=True
        )
    print(f"{len(jobs) - failures} of {len(jobs)} modules pass")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
