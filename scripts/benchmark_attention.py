#!/usr/bin/env python3
"""Times attention over 8 heads of 64 beside eager, and measures the memory that a call takes."""

import re
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import torch_relax_div as trd


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def milliseconds(function, args):
    started = time.perf_counter()
    function(*args)
    return (time.perf_counter() - started) * 1000


def main():
    for length in (2048, 8192):
        for is_causal in (True, False):
            attend = partial(F.scaled_dot_product_attention, is_causal=is_causal)
            args = tuple(torch.randn(1, 8, length, 64) for _ in range(3))
            run = trd.compile(lambda q, k, v: attend(q, k, v), args)
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before, result = megabytes("VmRSS"), run(*args)
            taken = megabytes("VmHWM") - before
            torch.testing.assert_close(result, attend(*args))
            turns = [[milliseconds(f, args) for f in (run, attend)] for _ in range(5)]
            ours, eager = map(statistics.median, zip(*turns))
            print(f"{length}, {is_causal=}: {ours:.0f} ms, eager {eager:.0f} ms; {taken:.0f} MB")


if __name__ == "__main__":
    main()
