#!/usr/bin/env python3
"""Times us beside eager, Inductor, ONNX Runtime, OpenVINO and TVM's importer, on an idle machine.

Each runner compiles in one process. If it can save what it compiled, it is timed in another, which
only loads that. The runners are timed in turns, and every result is checked against eager's.
"""

import argparse
import importlib
import json
import logging
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch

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
}


def _compile_ours(case, folder):
    import torch_relax_div as trd

    run = trd.compile(case.module, case.args, dynamic_shapes=case.dynamic_shapes)
    return lambda: run.save(folder / "model.trd")


def _compile_onnx(case, folder):
    torch.onnx.export(
        case.module,
        case.args,
        folder / "model.onnx",
        dynamic_shapes=case.dynamic_shapes,
        verbose=False,
    )
    return lambda: None


def _compile_tvm(case, folder):
    from tvm import relax
    from tvm.relax.frontend.torch import from_exported_program

    exported = torch.export.export(case.module, case.args, dynamic_shapes=case.dynamic_shapes)
    executable = relax.build(from_exported_program(exported), "llvm")
    return lambda: executable.export_library(str(folder / "model.so"))


def _loader(runner):
    """Imports a runner's libraries, and gives the function that loads its saved program."""
    if runner == "ours":
        from torch_relax_div import load

        return lambda folder: load(folder / "model.trd")
    if runner == "tvm":
        import tvm

        return lambda folder: tvm.relax.VirtualMachine(
            tvm.runtime.load_module(str(folder / "model.so")), tvm.cpu()
        )["main"]
    import onnxruntime

    def load_session(folder):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        names = [x.name for x in session.get_inputs()]
        return lambda *args: session.run(None, {name: x.numpy() for name, x in zip(names, args)})

    return load_session


COMPILERS = {"ours": _compile_ours, "onnxruntime": _compile_onnx, "tvm": _compile_tvm}


def _first_call(run, runner, folder, baseline, **figures):
    args = torch.load(folder / "arguments.pt")
    torch.save([torch.as_tensor(x) for x in run(*args)], folder / f"{runner}.pt")
    return partial(run, *args), baseline, figures


def judge(name, folder):
    """Whether each runner's first call gave eager's result."""
    case, args = make_case(name), torch.load(folder / "arguments.pt")
    reference = Reference(lambda: case.module(*args))
    compare = (
        partial(differences, expected=reference.expected)
        if case.is_exact
        else reference.differences
    )
    files = {runner: folder / f"{runner}.pt" for runner in LABELS}
    return {runner: not compare(torch.load(x)) for runner, x in files.items() if x.exists()}


def prepare_saved(runner, folder, compile_seconds):
    load = _loader(runner)
    baseline = megabytes("VmRSS")
    return _first_call(load(folder), runner, folder, baseline, compile_s=compile_seconds)


def prepare_in_torch(name, runner, folder):
    torch.set_grad_enabled(False)
    baseline, case = megabytes("VmRSS"), make_case(name)
    if runner == "eager":
        torch.save(case.args, folder / "arguments.pt")
        return _first_call(case.module, runner, folder, baseline)
    started = time.perf_counter()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")  # A cold compile.
    torch._inductor.config.freezing = True
    run = torch.compile(case.module, dynamic=bool(case.dynamic_shapes))
    run(*case.args)
    return _first_call(run, runner, folder, baseline, compile_s=time.perf_counter() - started)


@torch.no_grad()
def compile_and_save(name, folder, runner):
    """Gives the seconds that compiling took."""
    case, started = make_case(name), time.perf_counter()
    save = COMPILERS[runner](case, folder)
    seconds = time.perf_counter() - started
    save()
    return seconds


def benchmark(name, runners, turns):
    with tempfile.TemporaryDirectory() as temporary:
        folder, failures = Path(temporary), {}
        preparations = {
            runner: ("fork", partial(prepare_in_torch, name, runner, folder))
            for runner in ("eager", *runners)
            if runner not in COMPILERS
        }
        work, saving = (
            partial(compile_and_save, name, folder),
            [x for x in runners if x in COMPILERS],
        )
        for runner, seconds in run_isolated(work, saving, 1, timeout=1800):
            if isinstance(seconds, Died):
                failures[runner] = {"error": seconds.reason}
            else:
                preparations[runner] = "spawn", partial(prepare_saved, runner, folder, seconds)
        figures = time_in_turns(preparations, turns)
        ((_, verdicts),) = run_isolated(partial(judge, folder=folder), [name], 1, timeout=1800)
        return {x: figures[x] | {"right": verdicts.get(x, False)} for x in figures} | failures


def speedup(results):
    """The time of the fastest peer that gives eager's result, over ours."""
    peers = [results[peer]["ms"] for peer in PEERS if results.get(peer, {}).get("right")]
    return min(peers) / results["ours"]["ms"] if results["ours"].get("right") else float("nan")


def report(name, results):
    print(f"{name}: {speedup(results):.2f} times the fastest right peer")
    for runner, result in results.items():
        if "error" in result:
            print(f"  {LABELS[runner]:<16} failed: {result['error']}")
            continue
        compiled = f"{result['compile_s']:6.1f} s to compile" if "compile_s" in result else ""
        verdict = "" if result["right"] else "  NOT EAGER'S RESULT"
        print(
            f"  {LABELS[runner]:<16}{result['ms']:10.3f} ms {result['memory_mb']:6.0f} MB "
            f"{compiled}{verdict}",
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
                        row + offset / 5,
                        ratio,
                        0.19,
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
        axis.set_yticks([row + 0.3 for row in range(len(measured[suite]))], measured[suite])
        axis.invert_yaxis()
        axis.set(title=suite.capitalize(), xlabel="speed relative to eager PyTorch")
        axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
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
        help="beside ours; tvm takes minutes a model",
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
