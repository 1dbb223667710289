"""The `torch-relax-div` command. It imports torch only once it has work to do."""

import argparse
import dataclasses
import json
import logging
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..errors import TranslationError

SUCCESS, NEGATIVE_ANSWER, MISTAKE = 0, 1, 2
_EXIT_CODES = (
    "exit codes: 0 success; 1 the program is unsupported or differs from eager; 2 any other error"
)

Outcome = tuple[int, str, dict[str, Any]]  # The exit code, the text, and the same as data.


def _load(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    import torch

    logging.getLogger("torch.export").setLevel(logging.CRITICAL)  # It logs its own tracebacks.
    with path.open("rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ValueError(
                f"cannot read {path} as a program from torch.export.save: {cause}"
            ) from error


def _check(program: Any, _options: argparse.Namespace) -> Outcome:
    from .analysis import analyze

    analysis = analyze(program)
    data = {"supported": analysis.is_supported, **dataclasses.asdict(analysis)}
    return SUCCESS if analysis else NEGATIVE_ANSWER, str(analysis), data


def _show(program: Any, _options: argparse.Namespace) -> Outcome:
    from ..frontend.exported_program import from_exported_program

    text = from_exported_program(program).script()
    return SUCCESS, text, {"ir": text}


def _verify(program: Any, options: argparse.Namespace) -> Outcome:
    from .verification import verify

    result = verify(program, target=options.target, tolerance=options.tolerance)
    return (
        SUCCESS if result else NEGATIVE_ANSWER,
        str(result),
        {"matches": result.matches, **dataclasses.asdict(result)},
    )


def _build(program: Any, options: argparse.Namespace) -> Outcome:
    from .compiler import compile

    output = options.output
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: give a file in a directory that exists")
    if output.exists() and output.samefile(options.program):
        raise ValueError(f"{output} is the input file; give another name")
    compile(program, target=options.target).save(output)
    size = output.stat().st_size
    return SUCCESS, f"Wrote {output} ({size / 1e6:.1f} MB).", {"output": str(output), "bytes": size}


def _median_milliseconds(call: Callable[[], Any], runs: int) -> float:
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:]) * 1000


def _bench(program: Any, options: argparse.Namespace) -> Outcome:
    import torch

    from ..frontend.capture.module import examples
    from .compiler import compile

    args, kwargs = examples(program)
    started = time.perf_counter()
    compiled = compile(program, target=options.target)
    seconds, reference = time.perf_counter() - started, program.module()

    def wait(result: Any) -> None:
        if compiled.device.type == "cuda":
            torch.cuda.synchronize()

    with torch.no_grad():
        ours, eager = (
            _median_milliseconds(lambda: wait(f(*args, **kwargs)), options.runs)
            for f in (compiled, reference)
        )
    text = f"compiled {ours:.3f} ms, eager {eager:.3f} ms; compiling took {seconds:.1f} s"
    return (
        SUCCESS,
        text,
        {
            "compiled_ms": ours,
            "eager_ms": eager,
            "compile_s": seconds,
            "threads": torch.get_num_threads(),
        },
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-relax-div",
        description="Checks and compiles programs saved by torch.export.save.",
        epilog=_EXIT_CODES,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run, description in (
        (_check, "say which operators are converted, decomposed or unsupported"),
        (_show, "print the Relax IR"),
        (_verify, "compare with eager on the example inputs in the file"),
        (_build, "compile to a file for torch_relax_div.load"),
        (_bench, "time the compiled program beside eager"),
    ):
        command = commands.add_parser(
            run.__name__[1:], help=description, description=description, epilog=_EXIT_CODES
        )
        command.set_defaults(run=run)
        command.add_argument("program", type=Path, help="a .pt2 file")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        if run in (_verify, _build, _bench):
            command.add_argument(
                "--target",
                action="append" if run is _build else "store",
                help="a TVM target's name or JSON (default: this processor)"
                + "; repeat it for one file with code for several processors" * (run is _build),
            )
        if run is _verify:
            command.add_argument(
                "--tolerance",
                type=float,
                help="a relative error to allow in floats, beyond rounding",
            )
        if run is _build:
            command.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
        if run is _bench:
            command.add_argument(
                "--runs", type=_positive, default=20, help="timed calls (default: 20)"
            )
    commands.add_parser("clear-cache", help="delete what earlier builds have kept")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if "run" not in options:
        from .cache import clear_cache

        clear_cache()
        print("The cache is empty.")
        return SUCCESS
    try:
        code, text, data = options.run(_load(options.program), options)
    except (OSError, ValueError, TypeError, RuntimeError, IndexError) as error:
        print(f"torch-relax-div: {error}", file=sys.stderr)
        code, text, data = (
            NEGATIVE_ANSWER if isinstance(error, TranslationError) else MISTAKE,
            "",
            {"error": str(error)},
        )
    except KeyboardInterrupt:
        return 130
    if options.json or text:
        print(json.dumps(data, indent=1) if options.json else text)
    return code
