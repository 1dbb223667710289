#!/usr/bin/env python3
"""Times us beside eager, Inductor, ONNX Runtime and TVM's importer. Run it on an idle machine.

Each runner compiles in one process. If it can save what it compiled, it is timed in another, which
only loads that. Every result is checked against eager's.
"""

import argparse
import importlib
import json
import logging
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch

from benchmark_cases import SUITES, make_case
from isolation import Died, run_isolated

LIBRARIES = [
    *("onnxscript", "torch.onnx._internal.exporter._compat", "torch._inductor.compile_fx"),
    *("torch_relax_div.compiler", "transformers.modeling_utils"),
]
PEERS = ["eager", "inductor", "onnxruntime"]
LABELS = {
    "ours": "torch_relax_div",
    "eager": "eager",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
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


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _measure(run, folder, baseline, seconds):
    args, expected, is_exact = torch.load(folder / "reference.pt")
    results = [torch.as_tensor(x) for x in run(*args)]
    is_right = all(
        got.dtype == wanted.dtype
        and (
            torch.equal(got, wanted)
            if is_exact
            else (got - wanted).abs().max() <= 1e-3 * wanted.abs().max()
        )
        for got, wanted in zip(results, expected, strict=True)
    )
    Path("/proc/self/clear_refs").write_text(
        "5"
    )  # The peak so far is that of compiling or loading.
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        started = time.perf_counter()
        run(*args)
        times.append(time.perf_counter() - started)
    return {
        "ms": statistics.median(times) * 1e3,
        "right": bool(is_right),
        "memory_mb": megabytes("VmHWM") - baseline,
    }


def run_saved(runner, folder, seconds):
    load = _loader(runner)
    baseline = megabytes("VmRSS")
    return _measure(load(folder), folder, baseline, seconds)


@torch.no_grad()
def compile_case(name, folder, seconds, runner):
    """Also times the runners that cannot save what they compiled."""
    baseline, case = megabytes("VmRSS"), make_case(name)
    if runner == "eager":
        torch.save((case.args, case.module(*case.args), case.is_exact), folder / "reference.pt")
        return _measure(case.module, folder, baseline, seconds)
    started = time.perf_counter()
    if runner in COMPILERS:
        save = COMPILERS[runner](case, folder)
        compile_seconds = time.perf_counter() - started
        save()
        return {"compile_s": compile_seconds}
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")  # A cold compile.
    torch._inductor.config.freezing = True
    run = torch.compile(case.module, dynamic=bool(case.dynamic_shapes))
    run(*case.args)
    return {"compile_s": time.perf_counter() - started} | _measure(run, folder, baseline, seconds)


def _run_in_new_process(runner, folder, seconds):
    command = [sys.executable, __file__, "--seconds", str(seconds), "--run-saved", runner, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return {"error": f"exit code {done.returncode}: {done.stderr.strip()[-200:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def benchmark(name, runners, seconds):
    with tempfile.TemporaryDirectory() as folder:
        work = partial(compile_case, name, Path(folder), seconds)
        results = dict(run_isolated(work, dict.fromkeys(["eager", *runners]), 1, timeout=1800))
        for runner, result in results.items():
            if isinstance(result, Died):
                results[runner] = {"error": result.reason}
            elif runner in COMPILERS:
                result |= _run_in_new_process(runner, folder, seconds)
    return results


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
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each runner")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    parser.add_argument(
        "--chart", type=Path, help="draw the models and the division kernels to this image"
    )
    parser.add_argument("--run-saved", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run_saved:
        runner, folder = arguments.run_saved
        print(json.dumps(run_saved(runner, Path(folder), arguments.seconds)))
        return 0

    # Importing libraries counts as nobody's compile time.
    for library in LIBRARIES:
        importlib.import_module(library)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    measured = {}
    for suite in arguments.suites:
        for name in filter(re.compile(arguments.only).search, SUITES[suite]):
            results = benchmark(name, ["ours", *arguments.runners], arguments.seconds)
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
