import os
import re
import subprocess
import sys

import pytest
import torch
from torch import tensor
from torch._higher_order_ops import scan
from torch.export import Dim
from tvm import relax

import torch_relax_div as trd
from support.harness import BUILDS, assert_matches, build, check, translate
from torch_relax_div.frontend.registry import CONVERTERS, DECOMPOSITIONS


def divide_unless_zero(a, b):
    return torch.cond(
        (b != 0).all(), lambda a, b: (a // b, a + 1), lambda a, b: (-a, b * 2), (a, b)
    )


def test_only_the_chosen_branch_runs():
    a = tensor([7, -7])
    check(divide_unless_zero, a, tensor([2, 3]), others=[(a, tensor([0, 3]))], builds=BUILDS)


@pytest.mark.parametrize("how", ["plain", "tuned"])
def test_a_branch_raises_its_own_errors(how):
    def program(flag, a):
        return torch.cond(flag, lambda a: 6 // a, lambda a: a.clone(), (a,))

    run = build(translate(program, (tensor(True), tensor([1, 2]))), how)
    assert_matches(run(tensor(False), tensor([0, 2])), tensor([0, 2]))
    with pytest.raises(ZeroDivisionError):
        run(tensor(True), tensor([0, 2]))


def test_nested_branches_on_sizes_with_results_of_different_sizes():
    def inner(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2].sin(), lambda x: x.cos(), (x,))

    def program(x):
        return torch.cond(x.shape[0] > 4, inner, lambda x: x.repeat(2), (x,)) + 1

    others = [[torch.ones(3)], [-torch.ones(7)]]
    check(program, torch.ones(6), dynamic_shapes=[{0: Dim("n", min=3)}], others=others)


def test_while_loop():
    def collatz(n, x):
        def body(n, steps, total):
            return torch.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1, total + x

        return torch.while_loop(
            lambda n, *_: n != 1, body, (n, torch.zeros_like(n), torch.zeros_like(x))
        )

    others = [(tensor(27), torch.ones(5)), (tensor(1), torch.ones(2))]
    check(
        collatz,
        tensor(6),
        torch.ones(3),
        dynamic_shapes=(None, {0: Dim("n")}),
        others=others,
        builds=BUILDS,
    )


def test_while_loop_with_an_int_counter():
    def program(x):
        return torch.while_loop(lambda i, x: i < 4, lambda i, x: (i + 1, x * 2 + i), (0, x))

    check(program, torch.randn(3))


def test_a_long_loop_does_not_overflow_the_stack():
    def count(limit):
        return torch.while_loop(lambda i: i < limit, lambda i: (i + 1,), (torch.zeros_like(limit),))

    assert build(translate(count, [tensor(3)]), "tuned")(tensor(200_000))[0] == 200_000


def test_no_grad_and_autocast_regions():
    def program(x, weight):
        with torch.no_grad():
            y = x * weight
        with torch.autocast("cpu", torch.bfloat16):
            z = torch.nn.functional.linear(y, weight)
            with torch.autocast("cpu", enabled=False):
                w = y @ weight
        return y, z, w

    check(program, torch.randn(4, 4), torch.randn(4, 4, requires_grad=True))


ENDLESS = """
import signal, threading, pytest, torch, torch_relax_div as trd
from support.harness import build, translate

def endless(x):
    return torch.while_loop(lambda x: x > 0, lambda x: (x * 1,), (x,))

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
x = torch.tensor(1)
for run in (build(translate(endless, [x])), trd.compile(endless, (x,))):
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        run(x)
    assert run(-x)[0] == -1
"""


def test_ctrl_c_stops_an_endless_loop():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", ENDLESS], env=environment, check=True, timeout=300)


def test_the_hint_for_a_higher_order_operator_can_be_followed(monkeypatch):
    def program(x):
        return scan(lambda total, row: (total + row, row * 2), x[0] * 0, x)

    x = torch.arange(6.0).reshape(3, 2)
    monkeypatch.delitem(DECOMPOSITIONS, torch.ops.higher_order.scan)
    with pytest.raises(trd.UnsupportedOperatorError) as raised:
        trd.compile(program, (x,))
    (named,) = re.findall(r"converter\((torch\.ops\.[\w.]+)\)", str(raised.value))
    assert "decomposition(" not in str(raised.value)
    monkeypatch.setitem(CONVERTERS, eval(named), None)  # So that the registration is undone.
    trd.converter(eval(named))(
        lambda t, _body, _start, xs, _extra: [relax.op.sum(xs[0], 0), xs[0] + xs[0]]
    )
    assert trd.verify(program, (x,))
