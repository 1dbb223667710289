#!/usr/bin/env python3
"""Times each kernel of a benchmark case, as `compile` builds it."""

import argparse
import statistics
import time
from collections import defaultdict

from tvm.runtime.vm import VMInstrumentReturnKind

import torch_relax_div as trd
from support.benchmark_cases import CASES, make_case
from torch_relax_div.runtime.tvm_machine import TvmMachine


def profile(run, args, repeats=20):
    """Each kernel's calls in one run, their total seconds, and the sizes of its tensors."""
    loaded = TvmMachine(run._build)  # Unlike ours, it takes an instrument.
    machine, times, sizes, started = loaded.new_machine("pooled"), defaultdict(list), {}, [0.0]

    def instrument(_function, name, is_before, _result, *arguments):
        if not is_before:
            times[name].append(time.perf_counter() - started[0])
        elif name not in sizes:
            sizes[name] = " ".join(
                "x".join(map(str, x.shape)) for x in arguments if hasattr(x, "shape")
            )
        started[0] = time.perf_counter()
        return VMInstrumentReturnKind.NO_OP

    machine.set_instrument(instrument)
    for _ in range(repeats):
        machine["main"](*args, loaded.weights)
    calls = {
        name: len(seconds) // repeats
        for name, seconds in times.items()
        if not name.startswith("vm.")
    }
    return [
        (name, count, statistics.median(times[name]) * count, sizes[name])
        for name, count in calls.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--top", type=int, default=25, help="how many kernels to list")
    arguments = parser.parse_args()
    for name in arguments.cases:
        case = make_case(name)
        run = trd.compile(case.module, case.args, dynamic_shapes=case.dynamic_shapes)
        rows = sorted(profile(run, case.args), key=lambda row: -row[2])
        total = sum(row[2] for row in rows)
        calls = sum(row[1] for row in rows)
        print(f"{name}: {total * 1e3:.2f} ms in {calls} calls of {len(rows)} kernels")
        for kernel, count, seconds, sizes in rows[: arguments.top]:
            each = seconds / count * 1e6
            print(f"{seconds / total:6.1%} {count:3} x {each:7.1f} us  {kernel:<32} {sizes}")


if __name__ == "__main__":
    main()
