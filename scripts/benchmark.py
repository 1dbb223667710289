#!/usr/bin/env python3
"""Times us beside eager, Inductor, ONNX Runtime, OpenVINO and TVM's importer, on an idle machine.

Each runner compiles in one process. If it can save what it compiled, it is timed in another, which
only loads that. The runners are timed in turns, and every result is checked against eager's.
"""

import argparse
import importlib
import json
import logging
import re
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch

from support import runners
from support.benchmark_cases import SUITES, make_case
from support.isolation import Died, run_isolated
from support.turns import megabytes, time_in_turns
from torch_relax_div.comparison import Reference, differences

LIBRARIES = [
    *("onnxscript", "torch.onnx._internal.exporter._compat", "torch._inductor.compile_fx"),
    *("torch_relax_div.api.compiler", "transformers.modeling_utils"),
]
PEERS = ["eager", "inductor", "onnxruntime", "openvino"]
LABELS = {
    "ours": "torch_relax_div",
    "eager": "eager",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "tvm": "TVM's importer",
    "static": "ours, static",
    "backend": "backend, frozen",
    "live_backend": "backend, live",
    "live_inductor": "Inductor, live",
    "copy": "a plain copy",
}
SAVING = {
    "ours": (runners.compile_ours, runners.our_loader),
    "onnxruntime": (runners.compile_onnx, runners.onnxruntime_loader),
    "openvino": (runners.compile_onnx, runners.openvino_loader),
    "tvm": (runners.compile_tvm, runners.tvm_loader),
}
IN_TORCH = {
    "eager": lambda case, _: case.module,
    "inductor": partial(runners.compile_in_torch, "inductor", True),
    "live_inductor": partial(runners.compile_in_torch, "inductor", False),
    "backend": partial(runners.compile_in_torch, "relax_div", True),
    "live_backend": partial(runners.compile_in_torch, "relax_div", False),
    "static": runners.compile_static,
    "copy": runners.plain_copy,
}


def _first_call(run, runner, folder, baseline, **figures):
    args = torch.load(folder / "arguments.pt")
    torch.save([torch.as_tensor(x) for x in run(*args)], folder / f"{runner}.pt")
    return partial(run, *args), baseline, figures


def judge(name, folder):
    """Whether each runner's first call gave eager's result, or None if it is not meant to."""
    case, args = make_case(name), torch.load(folder / "arguments.pt")
    reference = Reference(lambda: case.module(*args))
    compare = (
        partial(differences, expected=reference.expected)
        if case.is_exact
        else reference.differences
    )
    excused = {"copy", *(PEERS if case.in_float32 else ())}
    files = {runner: folder / f"{runner}.pt" for runner in LABELS}
    return {
        runner: None if runner in excused else not compare(torch.load(file))
        for runner, file in files.items()
        if file.exists()
    }


def prepare_saved(runner, folder, precision, figures):
    load = SAVING[runner][1]()
    baseline = megabytes("VmRSS")
    run, seconds = runners.timed(load, folder, precision)
    if runner in PEERS:  # They compile as they load.
        figures["compile_s"] += seconds
    return _first_call(run, runner, folder, baseline, **figures)


def prepare_in_torch(name, runner, folder):
    torch.set_grad_enabled(False)
    baseline, case = megabytes("VmRSS"), make_case(name)
    if runner == "eager":
        torch.save(case.args, folder / "arguments.pt")
    started = time.perf_counter()
    run = IN_TORCH[runner](case, folder)
    run(*case.args)
    figures = {} if runner in ("eager", "copy") else {"compile_s": time.perf_counter() - started}
    return _first_call(run, runner, folder, baseline, **figures)


@torch.no_grad()
def compile_and_save(name, folder, compiler):
    case = make_case(name)
    return case.precision, compiler(case, folder)


def benchmark(name, chosen, turns):
    with tempfile.TemporaryDirectory() as temporary:
        folder, failures = Path(temporary), {}
        preparations = {
            runner: ("fork", partial(prepare_in_torch, name, runner, folder))
            for runner in ("eager", *chosen)
            if runner in IN_TORCH
        }
        compilers = {runner: SAVING[runner][0] for runner in chosen if runner in SAVING}
        work = partial(compile_and_save, name, folder)
        saved = dict(run_isolated(work, list(dict.fromkeys(compilers.values())), 1, timeout=1800))
        for runner, compiler in compilers.items():
            if isinstance(outcome := saved[compiler], Died):
                failures[runner] = {"error": outcome.reason}
            else:
                preparations[runner] = "spawn", partial(prepare_saved, runner, folder, *outcome)
        figures = time_in_turns(preparations, turns)
        ((_, verdicts),) = run_isolated(partial(judge, folder=folder), [name], 1, timeout=1800)
        return {x: figures[x] | {"right": verdicts.get(x, False)} for x in figures} | failures


def speedup(results):
    """The time of the fastest peer that gives no wrong result, over ours."""
    peers = [results[x]["ms"] for x in PEERS if results.get(x, {}).get("right", False) is not False]
    return min(peers) / results["ours"]["ms"] if results["ours"].get("right") else float("nan")


def report(name, results):
    print(f"{name}: {speedup(results):.2f} times the fastest right peer")
    for runner, result in results.items():
        if "error" in result:
            print(f"  {LABELS[runner]:<16} failed: {result['error']}")
            continue
        compiled = f"{result['compile_s']:6.1f} s to compile" if "compile_s" in result else ""
        cached = f", {result['cached_share']:.0%} if cached" if "cached_share" in result else ""
        verdict = "  NOT EAGER'S RESULT" if result["right"] is False else ""
        print(
            f"  {LABELS[runner]:<16}{result['ms']:10.3f} ms {result['memory_mb']:6.0f} MB "
            f"{compiled}{cached}{verdict}",
            flush=True,
        )


def draw(measured, path):
    import matplotlib.pyplot as plt

    suites = [suite for suite in ("models", "division") if suite in measured]
    colours = {
        "ours": "#d1495b",
        "onnxruntime": "#30638e",
        "openvino": "#7b5ea7",
        "inductor": "#5c9ead",
        "eager": "#a0a4a8",
    }
    figure, axes = plt.subplots(
        1, len(suites), figsize=(5.5 * len(suites), 4.2), squeeze=False, layout="constrained"
    )
    for axis, suite in zip(axes[0], suites):
        for offset, (runner, colour) in enumerate(colours.items()):
            for row, results in enumerate(measured[suite].values()):
                if "ms" in results.get(runner, {}):
                    ratio, is_right = (
                        results["eager"]["ms"] / results[runner]["ms"],
                        results[runner]["right"],
                    )
                    label = LABELS[runner] if row == 0 and suite == suites[0] else None
                    bar = axis.barh(
                        row + offset / 6,
                        ratio,
                        0.16,
                        color=colour,
                        alpha=1 if is_right else 0.3,
                        label=label,
                    )
                    axis.bar_label(
                        bar,
                        [f"{ratio:.1f}" + ("" if is_right else ", not exact")],
                        padding=2,
                        fontsize=7,
                    )
        axis.set_yticks([row + 1 / 3 for row in range(len(measured[suite]))], measured[suite])
        axis.invert_yaxis()
        axis.set(title=suite.capitalize(), xlabel="speed relative to eager PyTorch")
        axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="cases whose name holds a match"
    )
    parser.add_argument(
        "--runners",
        nargs="+",
        choices=LABELS,
        default=PEERS,
        help="beside ours; backend is ours for torch.compile, and tvm takes minutes a model",
    )
    parser.add_argument("--turns", type=int, default=15, help="how often to time each runner")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    parser.add_argument(
        "--chart", type=Path, help="draw the models and the division kernels to this image"
    )
    arguments = parser.parse_args()

    # Importing libraries counts as nobody's compile time.
    for library in LIBRARIES:
        importlib.import_module(library)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    measured = {}
    for suite in arguments.suites:
        for name in filter(re.compile(arguments.only).search, SUITES[suite]):
            results = benchmark(name, ["ours", *arguments.runners], arguments.turns)
            measured.setdefault(suite, {})[name] = results
            report(name, results)
        if suite in measured:
            mean = statistics.geometric_mean(map(speedup, measured[suite].values()))
            print(f"{suite}: geometric mean {mean:.2f}\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(measured, indent=1))
    if arguments.chart:
        draw(measured, arguments.chart)
    return int(
        not all(case["ours"].get("right") for suite in measured.values() for case in suite.values())
    )


if __name__ == "__main__":
    sys.exit(main())
