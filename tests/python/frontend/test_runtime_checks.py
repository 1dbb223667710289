"""Bad data raises. It never kills the process or reads outside a buffer."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.export import Dim
from tvm import relax

import torch_relax_div as trd
from support.harness import BUILDS, assert_matches, build, export, translate
from support.mystery import mystery
from torch_relax_div.dtypes import INTEGERS

every_build = pytest.mark.parametrize("how", BUILDS)
INTEGER_DIVISIONS = {
    "floor": torch.floor_divide,
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
}


class Lookup(torch.nn.Module):
    def forward(self, table, a, b):
        quotient = a // b
        return table[quotient]


LOOKUP = torch.randn(4), tensor([6, -2]), tensor([2, 1])
LINE = Lookup.forward.__code__.co_firstlineno


@every_build
@pytest.mark.parametrize("name", INTEGER_DIVISIONS)
def test_a_zero_divisor_raises_and_the_program_lives_on(name, how):
    def each_dtype(*inputs):
        return [INTEGER_DIVISIONS[name](inputs[0].to(b.dtype), b) for b in inputs[1:]]

    good = [torch.arange(40), *(torch.full((40,), 3, dtype=dtype) for dtype in INTEGERS)]
    run = build(translate(each_dtype, good), how)
    for position in range(1, len(good)):
        bad = [x.clone() for x in good]
        bad[position][37] = 0
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            run(*bad)
        assert_matches(run(*good), each_dtype(*good))


@every_build
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x // 0,
        lambda x: x % tensor([1, 0]),
        lambda x: x.to(torch.uint8) // 256,
        lambda x: tensor([1, 2]) // tensor([0, 1]) + x,
        lambda x: 5 // (x - x),
        lambda x: [x // 0, x + 1][1],
    ],
    ids=["literal", "constant", "wrapped", "folded", "cancelled", "unused"],
)
def test_a_known_zero_divisor_raises_when_run(function, how):
    run = build(translate(function, [tensor([1, 2])]), how)
    with pytest.raises(ZeroDivisionError):
        run(tensor([1, 2]))


@every_build
def test_dividing_nothing_by_zero_is_no_error(how):
    nothing, zero = torch.zeros(0, dtype=torch.int64), tensor([0])
    assert_matches(
        build(translate(torch.floor_divide, (nothing, zero)), how)(nothing, zero), nothing // zero
    )
    run = build(translate(torch.floor_divide, (tensor([1, 2]), zero), ({0: Dim("n")}, None)), how)
    assert_matches(run(nothing, zero), nothing // zero)
    with pytest.raises(ZeroDivisionError):
        run(tensor([1]), zero)


@every_build
def test_an_error_names_its_source_line(how):
    run, (table, a, b) = build(translate(Lookup(), LOOKUP), how), LOOKUP
    with pytest.raises(
        ZeroDivisionError, match=f"test_runtime_checks.py:{LINE + 1}: quotient = a // b"
    ):
        run(table, a, b * 0)
    with pytest.raises(
        IndexError, match=rf"out of range.*size 4.*:{LINE + 2}: return table\[quotient\]"
    ):
        run(table, a * 2, b)


INDEXERS = {
    "index": lambda x, i: x[i],
    "second_axis": lambda x, i: x.T[:, i],
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "take": lambda x, i: x[:, 0].take(i),
    "index_put": lambda x, i: x.index_put((i,), x[:2] * 2),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "one_hot": lambda x, i: F.one_hot(i, 5),
    "nll_loss": lambda x, i: F.nll_loss(x.T[:2], i),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
}


@pytest.mark.parametrize("how", ["plain", "tuned"])
@pytest.mark.parametrize("name", INDEXERS)
def test_an_index_is_taken_or_refused_as_in_eager(name, how):
    function, x = INDEXERS[name], torch.randn(5, 3)
    run = build(translate(function, (x, tensor([1, 0]))), how)
    for value in (4, -1, -4, 5, -6, 2**40, -(2**63), 2**63 - 1):
        positions = tensor([value, 0])
        try:
            expected = function(x, positions)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError, match="out of range"):
                run(x, positions)
        else:
            assert_matches(run(x, positions), expected)


@every_build
def test_indexing_an_empty_dimension(how):
    shapes = ({0: Dim("rows")}, {0: Dim("count")})
    run = build(translate(lambda x, i: x[i], (torch.randn(3), tensor([0, 1])), shapes), how)
    assert run(torch.zeros(0), tensor([], dtype=torch.int64))[0].shape == (0,)
    with pytest.raises(IndexError):
        run(torch.zeros(0), tensor([0]))


def test_no_check_where_it_is_needless():
    def safe(x):
        return x // 7, x % -3, x // tensor([2, 5]), x / x, x.float() // x, x[tensor([1, 0])]

    mod = translate(safe, [tensor([1, 2])])
    assert mod["main"].is_pure
    assert "vm.builtin" not in mod.script()


@every_build
def test_without_checks_main_is_pure_and_memory_safe(how):
    mod = translate(Lookup(), LOOKUP, runtime_checks=False)
    assert mod["main"].is_pure
    run, table = build(mod, how), LOOKUP[0]
    assert_matches(run(*LOOKUP), Lookup()(*LOOKUP))
    (result,) = run(table, tensor([2**60, -(2**63)]), tensor([0, -1]))
    assert torch.isin(result, table).all()


def test_an_exported_library_raises_without_this_package(tmp_path):
    library = tmp_path / "lookup.so"
    relax.build(translate(Lookup(), LOOKUP), "llvm").export_library(str(library))
    program = f"""
import numpy as np, tvm
from tvm.runtime.vm import VirtualMachine
main = VirtualMachine(tvm.runtime.load_module({str(library)!r}), tvm.cpu())["main"]
for a, b in (([1, 2], [1, 0]), ([1, 9], [1, 1]), ([1, -2], [1, 1])):
    try:
        arrays = np.arange(4, dtype="f"), np.array(a), np.array(b)
        print(main(*map(tvm.runtime.tensor, arrays))[0].numpy())
    except RuntimeError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "ZeroDivisionError" in lines[0]
    assert "IndexError: index out of range" in lines[1]
    assert lines[2] == "[1. 2.]"
    assert __file__.encode() not in library.read_bytes()


def test_inputs_that_export_took_for_one_must_be_equal():
    x = torch.ones(3)
    run = build(trd.from_exported_program(export(torch.sub, (x, x))))
    assert_matches(run(x * 2, x * 2), x * 0)
    with pytest.raises(ValueError, match="one tensor for both"):
        run(x, x * 2)


class Unsupported(torch.nn.Module):
    def forward(self, x):
        y = mystery(x)
        return mystery(y), x.to_sparse(), torch.linalg.eigvals(x)


def test_one_error_lists_every_unsupported_operator():
    with pytest.raises(trd.UnsupportedOperatorError) as raised:
        translate(Unsupported(), [torch.eye(3)])
    text, line = str(raised.value), Unsupported.forward.__code__.co_firstlineno
    assert "trd_tests.mystery.default (2 uses)" in text
    assert "@torch_relax_div.decomposition(torch.ops.trd_tests.mystery.default)" in text
    assert "(1 use): sparse and nested tensors" in text
    assert "aten.linalg_eigvals.default (1 use): eager's eigenvalues" in text
    assert f"test_runtime_checks.py:{line + 1}: y = mystery(x)" in text
    assert f"test_runtime_checks.py:{line + 2}: return mystery(y)" in text
