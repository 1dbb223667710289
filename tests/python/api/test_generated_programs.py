"""A few of the programs that `scripts/fuzz.py` runs by the thousand."""

import pytest
import torch

from support.marks import needs_nvcc
from support.program_generator import Data, Program, generate, shrink
from support.program_judge import FAULTS, judge
from torch_relax_div.frontend.registry import CONVERTERS


@pytest.mark.parametrize("seed", range(20))
def test_both_routes_give_eagers_answer_or_a_clear_error(seed):
    outcomes = judge(generate(seed))
    assert not {outcome for outcome, _ in outcomes.values()} & set(FAULTS), outcomes


@needs_nvcc
@pytest.mark.parametrize("seed", [31, 32])
def test_both_cuda_routes_do_too_and_hold_nothing_inexact(seed):
    outcomes = judge(generate(seed), ["cuda_plain", "cuda"], checks_kernels=False)
    assert not {outcome for outcome, _ in outcomes.values()} & set(FAULTS), outcomes


def test_a_seed_gives_one_program_of_3_to_30_steps():
    programs = [generate(seed) for seed in range(50)]
    assert str(generate(7)) == str(programs[7])
    assert all(3 <= len(program.steps) <= 30 for program in programs)


def test_a_fault_is_found_and_shrunk_to_its_step(monkeypatch):
    def is_wrong(program):
        return judge(program, ["compile"])["compile"][0] == "wrong"

    steps = {"v0": "x0 * 3", "v1": "v0.flip(0)", "v2": "v1 // (7)", "v3": "v2 + x0"}
    program = Program({"x0": Data((9,), torch.int32)}, steps, ("v3",), ({}, {}))
    assert not is_wrong(program)
    truncating = lambda t, a, b: t._div(a, b, "trunc")  # noqa: E731
    monkeypatch.setitem(CONVERTERS, torch.ops.aten.floor_divide.default, truncating)
    assert shrink(program, is_wrong).steps == {"v2": "x0 // (7)"}


def test_a_program_that_blows_up_a_rounding_is_judged_by_steps(monkeypatch):
    steps = {"v0": "x0.sin()", "v1": "x0.double().sin().float()", "v2": "(v0 - v1).nonzero()"}
    program = Program({"x0": Data((3000,), torch.float32)}, steps, ("v2",), ({}, {}))
    assert judge(program, ["compile"])["compile"][0] == "passed by steps"
    sine = CONVERTERS[torch.ops.aten.sin.default]
    monkeypatch.setitem(CONVERTERS, torch.ops.aten.sin.default, lambda t, x: sine(t, sine(t, x)))
    assert judge(program, ["compile"])["compile"][0] == "wrong"
