#!/usr/bin/env python3
"""Scores the translator on PyTorch's own operator tests (OpInfo).

An operator passes when every drawn sample matches eager in every build. Left out are samples that
are random, uninitialised or sparse, or that eager or `torch.export` refuses.
"""

import argparse
import json
import logging
import re
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from support.isolation import Died, run_isolated
from support.op_samples import BUILDS, FAULTS, OPERATORS, SEVERITY, score


def _totals(results):
    totals = Counter(outcome for outcome, *_ in results.values())
    counted = len(results) - totals.pop("left out", 0)
    others = ", ".join(f"{totals[outcome]} {outcome}" for outcome in SEVERITY[2:])
    share = totals["passed"] / max(counted, 1)
    return f"{totals['passed']} of {counted} passed ({share:.1%}); {others}"


def write_table(path, scores):
    lines = [
        "Operator table",
        "==============",
        "",
        f"Written by ``scripts/op_coverage.py --table`` with torch {torch.__version__}.",
        "The names are those of PyTorch's OpInfo tests. `Operators <operators.rst>`_ gives the",
        "method, and says what is left out.",
        "",
        *(f"- {dtype}: {_totals(results)}" for dtype, results in scores.items()),
        "",
        ".. csv-table::",
        f"   :header: Operator, {', '.join(scores)}",
        "",
    ]
    for name in sorted(next(iter(scores.values()))):
        outcomes = [results[name][0] for results in scores.values()]
        if set(outcomes) != {"left out"}:
            lines.append(f"   ``{name}``, {', '.join(outcomes)}")
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64"])
    parser.add_argument("--samples", type=int, default=3, help="samples drawn for each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--builds", nargs="+", choices=BUILDS, default=["plain", "compile"])
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="operators whose whole name matches"
    )
    parser.add_argument(
        "--beside-tvm",
        action="store_true",
        help="count a refused sample as an error if TVM's importer gets it right",
    )
    parser.add_argument("--workers", type=int)
    parser.add_argument("--json", type=Path, help="write every outcome to this file")
    parser.add_argument(
        "--table",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="only rewrite docs/operator_table.rst from these runs",
    )
    parser.add_argument(
        "--verbose", action="store_true", help="also print why an operator is refused"
    )
    arguments = parser.parse_args()
    if arguments.table:
        runs = {k: v for path in arguments.table for k, v in json.loads(path.read_text()).items()}
        return write_table(Path(__file__).parents[1] / "docs" / "operator_table.rst", runs)

    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Loads everything once, before forking.
    for name in ("add", "nn.functional.mse_loss", "nn.functional.batch_norm", "nonzero", "var"):
        score(name, torch.float32, 1, builds=arguments.builds)
    names = [name for name in OPERATORS if re.fullmatch(arguments.only or ".*", name)]
    options = {"count": arguments.samples, "seed": arguments.seed, "builds": arguments.builds}
    scores, faults = {}, 0
    for dtype in arguments.dtypes:
        run = partial(
            score, dtype=getattr(torch, dtype), beside_tvm=arguments.beside_tvm, **options
        )
        results = scores[f"{dtype} ({arguments.samples} samples)"] = {}
        for name, result in run_isolated(
            run, names, arguments.workers, 60 + 15 * arguments.samples
        ):
            results[name] = ("crashed", result.reason, []) if isinstance(result, Died) else result
            outcome, reason, _ = results[name]
            faults += outcome in FAULTS
            if outcome in FAULTS or (outcome == "refused" and arguments.verbose):
                print(f"{dtype} {name}: {outcome}: {reason}", flush=True)
        print(f"{dtype}: {_totals(results)}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(scores, indent=1))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
