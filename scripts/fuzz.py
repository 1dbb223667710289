#!/usr/bin/env python3
"""Judges generated programs against eager, under plain `relax.build` and under `compile`.

A program is called on its example and on other data; a dynamic one also with other sizes, 1 and 0.
The CUDA routes run in the emulator, and NVRTC's output for them must hold nothing inexact.
"""

import argparse
import logging
import sys
import warnings
from collections import Counter
from functools import partial

import torch

from support.isolation import Died, run_isolated
from support.program_generator import generate, shrink
from support.program_judge import BUILDS, FAULTS, ROUTES, SEVERITY, judge

_BATCH = 20  # Seeds to a process.


def _judge_seeds(seeds, routes):
    """Half of a plain build's time goes to each kernel's checks of its own arguments."""
    return {seed: judge(generate(seed), routes, checks_kernels=seed % 8 == 0) for seed in seeds}


def _judged(seeds, routes, workers):
    """A batch that dies is run again seed by seed."""
    work = partial(_judge_seeds, routes=routes)
    batches, dead = [seeds[at : at + _BATCH] for at in range(0, len(seeds), _BATCH)], []
    for batch, results in run_isolated(work, batches, workers, 60 + 15 * _BATCH * len(routes)):
        if isinstance(results, Died):
            dead += [[seed] for seed in batch]
        else:
            yield from results.items()
    for (seed,), results in run_isolated(work, dead, workers, 120):
        is_dead = isinstance(results, Died)
        yield seed, dict.fromkeys(routes, ("crashed", results.reason)) if is_dead else results[seed]


def _show_shrunk(seed, routes):
    def outcomes(program, routes):
        ((_, found),) = run_isolated(lambda _: judge(program, routes, seed % 8 == 0), [0], 1, 120)
        return (
            dict.fromkeys(routes, ("crashed", found.reason)) if isinstance(found, Died) else found
        )

    program = generate(seed)
    found = outcomes(program, routes)
    route = max(found, key=lambda route: SEVERITY.index(found[route][0]))
    if found[route][0] != "passed":
        program = shrink(program, lambda x: outcomes(x, [route])[route][0] == found[route][0])
    print(f"# seed {seed}: {outcomes(program, routes)}\n{program}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 5000], metavar=("FIRST", "END"))
    parser.add_argument("--routes", nargs="+", choices=BUILDS, default=ROUTES)
    parser.add_argument(
        "--shrink", nargs="+", type=int, metavar="SEED", help="only print these, made small"
    )
    parser.add_argument("--workers", type=int)
    parser.add_argument("--verbose", action="store_true", help="also print what is refused")
    arguments = parser.parse_args()

    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    _judge_seeds([8, 12], arguments.routes)  # Loads everything once, before forking.
    if arguments.shrink:
        for seed in arguments.shrink:
            _show_shrunk(seed, arguments.routes)
        return 0
    totals = {route: Counter() for route in arguments.routes}
    for seed, outcomes in _judged(range(*arguments.seeds), arguments.routes, arguments.workers):
        for route, (outcome, reason) in outcomes.items():
            totals[route][outcome] += 1
            if outcome in FAULTS or (outcome == "refused" and arguments.verbose):
                print(f"seed {seed}, {route}: {outcome}: {reason}", flush=True)
    for route, counts in totals.items():
        print(f"{route}: {', '.join(f'{counts[outcome]} {outcome}' for outcome in SEVERITY)}")
    return int(any(counts[fault] for counts in totals.values() for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
