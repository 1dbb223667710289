"""Judges a generated program against eager, under plain `relax.build`, `compile` or for CUDA."""

import io
import traceback
from contextlib import redirect_stderr
from functools import partial
from unittest.mock import patch

import torch
import tvm
from torch.export import Dim
from tvm import relax

import torch_relax_div as trd
from support.cuda_builds import inexact_instructions
from support.cuda_emulator import emulate
from support.function_module import Function
from torch_relax_div.comparison import Reference, differences, rounding
from torch_relax_div.errors import failed_check
from torch_relax_div.ir.values import constant

ROUTES = ["plain", "compile"]
FAULTS = ["error", "wrong", "crashed"]
SEVERITY = ["left out", "passed", "passed by steps", "refused", *FAULTS]
_ROUNDS = 100  # Among thousands of near ties, some go one way in each of the usual rounds.


def _export(program):
    """With named dimensions, which admit 0 and 1, unless export wants another range for them."""
    module, names = Function(program.function()), program.input_names
    for dimension in (Dim, lambda _: Dim.AUTO)[not program.sizes[0] :]:
        shapes = tuple(
            {
                axis: dimension(n)
                for axis, n in enumerate(program.tensors[x].shape)
                if n in ("n", "m")
            }
            for x in names
        )
        shapes = (shapes,) if program.sizes[0] else None
        try:
            with redirect_stderr(io.StringIO()):  # Export prints the graph when it fails.
                exported = torch.export.export(module, program.inputs(0), dynamic_shapes=shapes)
        except Exception:
            continue
        return module, shapes, exported
    return None


def _on_cpu(mod):
    main = relax.VirtualMachine(relax.build(mod, "llvm"), tvm.cpu())["main"]
    return lambda *inputs: map(torch.from_dlpack, main(*(constant(x).value for x in inputs)))


def _emulated(pipeline, mod):
    def check(source):
        assert not (found := inexact_instructions(source)), found

    return emulate(mod, pipeline, check)


def _translated(build, module, shapes, exported):
    """`main` returns what it would write. The reference is the exported program."""
    translator = trd.ExportedProgramTranslator()
    main, program = build(translator.translate(exported)), translator.program

    def run(*inputs):
        try:
            results = [x.clone() for x in main(*inputs)]
        except RuntimeError as error:
            raise failed_check(error) or error from None
        count = len(program.user_outputs)
        for node, value in zip(program.mutations, results[count:]):
            inputs[program.user_inputs.index(node)].copy_(value)
        return results[:count]

    return run


def _compile(module, shapes, exported):
    if shapes is None:  # Export is slow, and it would give the same.
        return trd.compile(exported)
    return trd.compile(module, exported.example_inputs[0], dynamic_shapes=shapes)


BUILDS = {
    "plain": partial(_translated, _on_cpu),
    "compile": _compile,
    "cuda_plain": partial(_translated, partial(_emulated, "plain")),
    "cuda": partial(_translated, partial(_emulated, "ours")),
}


def _call(function, inputs):
    copies = [x.clone() for x in inputs]
    return function(*copies), copies


def _reference(function, inputs):
    """None for the transform of an empty batch, which only older versions of torch fail on."""
    try:
        return Reference(partial(_call, function, inputs), rounds=_ROUNDS)
    except Exception as error:
        return None if "MKL FFT error" in str(error) else error


def _is_clear(error):
    """Whether it comes from a check of ours, or from TVM's check of `main`'s arguments."""
    is_ours = "torch_relax_div" in traceback.extract_tb(error.__traceback__)[-1].filename
    is_argument = "loc=param" in str(error)
    return is_argument or (
        (is_ours or error.__suppress_context__) and "Check failed" not in str(error)
    )


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _judge_call(run, inputs, reference):
    if reference is None:
        return "left out", ""
    try:
        actual = _call(run, inputs)
    except Exception as error:
        if not _is_clear(error):
            return "error", _summary(error)
        return ("passed", "") if isinstance(reference, Exception) else ("refused", _summary(error))
    if isinstance(reference, Exception):
        return "wrong", f"eager raises {_summary(reference)}"
    wrong = reference.differences(actual)
    return ("wrong", "result {}: {}".format(*min(wrong.items()))) if wrong else ("passed", "")


def _is_right_by_steps(program, route, run, inputs):
    """Whether each step gives eager's answer for the values that the route gave the steps before.

    A program can blow up one rounding past any bound, as `(1e8 % x).exp()` and `nonzero` do.
    """
    count = len(program.outputs)
    try:
        actual = _call(run, inputs)
        results, written = _call(BUILDS[route](*_export(program.watched())), inputs)
    except Exception:
        return False

    def exchanged(value, number):
        own = value.clone()
        if 0 not in value.stride():  # An expanded view shows what was exchanged before.
            value.copy_(results[count + number])
        return own

    steered = program.watched("exchanged({name}, {number})").function(exchanged=exchanged)
    reference = _reference(steered, inputs)
    return (
        isinstance(reference, Reference)
        and not differences((results[:count], written), actual)
        and not reference.differences((results, written))
    )


@patch.object(rounding, "_RANDOM", ())  # No generated result depends on what is drawn.
def judge(program, routes=ROUTES, checks_kernels=True):
    """For each route, the worst outcome of a call and its reason."""
    calls, function = list(map(program.inputs, range(len(program.sizes)))), program.function()
    references = [_reference(function, inputs) for inputs in calls]
    exported = None if isinstance(references[0], Exception) else _export(program)
    if exported is None:
        return dict.fromkeys(routes, ("left out", ""))
    outcomes = {}
    for route in routes:
        try:
            with tvm.transform.PassContext(config={"tirx.disable_assert": not checks_kernels}):
                run = BUILDS[route](*exported)
        except trd.UnsupportedOperatorError as error:
            outcomes[route] = "refused", _summary(error)
            continue
        except Exception as error:
            outcomes[route] = "error", _summary(error)
            continue
        found = []
        for call, (inputs, reference) in enumerate(zip(calls, references)):
            outcome, reason = _judge_call(run, inputs, reference)
            if outcome != "passed" and route != "compile" and call > 1:
                # With only an exported program, its own branch at sizes 0 and 1 is the right one.
                graph = _reference(exported[2].module(check_guards=False), inputs)
                outcome, reason = _judge_call(run, inputs, graph)
            if outcome == "wrong" and _is_right_by_steps(program, route, run, inputs):
                outcome = "passed by steps"
            found.append((outcome, f"call {call}: {reason}"))
        outcomes[route] = max(found, key=lambda pair: SEVERITY.index(pair[0]))
    return outcomes
