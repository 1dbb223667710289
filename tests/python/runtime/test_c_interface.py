"""The driver is built with AddressSanitizer, which also fails it for a leak."""

import math
import subprocess
from pathlib import Path

import pytest
import torch
import tvm_ffi
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import torch_relax_div as trd
from support.c_driver import SOURCES, CModel, built
from support.harness import assert_matches
from support.saved_models import MODELS, folder_of
from torch_relax_div.runtime.processor import architecture

EXAMPLE = Path(__file__).parents[3] / "examples" / "embed.c"


@pytest.fixture
def opened(tmp_path):
    def compile_and_open(*args, **options):
        trd.compile(*args, **options).save(tmp_path / "mödel (1).trd")
        return CModel(tmp_path / "mödel (1).trd")

    return compile_and_open


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(50, 64), nn.Linear(64, 64)

    def forward(self, ids, mask):
        return (self.linear(self.table(ids)) * mask[..., None]).softmax(-1).mean(1)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    model, path = Encoder(), tmp_path_factory.mktemp("encoder") / "encoder.trd"
    args, sizes = (
        (torch.randint(50, (2, 99)), torch.randint(2, (2, 99))),
        {0: Dim("b"), 1: Dim("n")},
    )
    trd.compile(torch.export.export(model, args, dynamic_shapes=(sizes, sizes))).save(path)
    return model, args, path


def test_signatures_results_and_errors(opened):
    def function(batch, steps, mode):
        x, y = batch['"é😀\n'], batch["y"]
        return {"a": [x // y, None], "n": x.shape[0] + steps, "x": x, "half": 0.5, "few": steps < 3}

    x, y, n = (
        torch.arange(12).reshape(4, 3),
        torch.tensor([1, -2, 3, 4])[:, None],
        Dim("n", min=2, max=9),
    )
    shapes = {'"é😀\n': {0: n}, "y": {0: n}}, Dim.DYNAMIC, None
    with opened(function, ({'"é😀\n': x, "y": y}, 5, "baked"), dynamic_shapes=shapes) as run:
        outputs, (first, second, third) = run.entries["forward"]
        assert (outputs, second[0], third[0]) == (6, "batch['y']", "steps")
        assert first == ("batch['\"é😀\\n']", torch.int64, False, [(2, 9), (3, 3)])
        for given in (
            x,
            x.T.contiguous().T,
            torch.arange(30)[1:25:2].view(4, 3),
            x[0].expand(4, 3),
        ):
            numbers = torch.tensor(11), given, torch.tensor(0.5).double(), torch.tensor(False)
            assert_matches(run(given, y, 7), [given // y, None, *numbers], exact=True)
        for args, error, text in [
            ((x, y * 0, 1), ZeroDivisionError, "test_c_interface.py|division"),
            ((x, y), TypeError, "takes 3 inputs"),
            ((x.int(), y, 1), TypeError, "expected dtype int64, got int32"),
            ((x[0], y, 1), ValueError, "expected 2 dimensions, got 1"),
            ((x[:1], y[:1], 1), ValueError, "expected from 2 to 9, got 1"),
            ((x, y[:3], 1), ValueError, r"dimension 0 of batch\['y'\]: expected 4, got 3"),
        ]:
            with pytest.raises(error, match=text):
                run(*args)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(300, 64))
        self.register_buffer("pair", torch.tensor([1.0, 2.0]))

    def write(self, x, at):
        self.rows[at] = x
        self.pair.copy_(self.pair.flip(0))
        x.mul_(2)
        return self.pair

    def read(self, query, count):
        rows, mask = self.rows[None, None], torch.arange(300)[None] < count
        return torch.nn.functional.scaled_dot_product_attention(query, rows, rows, mask)


def test_state_and_written_inputs(opened):
    model, query, count = Cache(), torch.randn(1, 1, 1, 64), torch.tensor(3)
    examples = {"write": (torch.ones(2, 64), torch.tensor([0, 1])), "read": (query, count)}
    with opened(model, examples) as run:

        def write(x, at):
            expected = x.clone()
            assert_matches((run(x, at, entry="write"), x), ([model.write(expected, at)], expected))
            assert_matches(run(query, count, entry="read"), lambda: [model.read(query, count)])

        write(torch.randn(2, 64), torch.tensor([0, 2]))
        with pytest.raises(IndexError):
            run(x := torch.ones(2, 64), torch.tensor([1, 300]), entry="write")
        assert x.eq(1).all()
        with pytest.raises(ValueError, match="must not overlap itself"):
            run(x[0].expand(2, 64), torch.tensor([1, 2]), entry="write")
        write(torch.randn(64, 2).T, torch.tensor([1, 7]))
        write(torch.full((2, 64), math.inf), torch.tensor([250, 251]))  # Hidden, and still seen.
        run.reset_state()
        model = Cache()
        write(torch.randn(129)[1:].view(2, 64), torch.tensor([0, 2]))


def test_an_input_whose_layout_matters(opened):
    x = torch.arange(6.0).reshape(2, 3)
    with opened(lambda x: x.as_strided((2,), (1,)), (x,)) as run:
        assert_matches(run(x), [x[0, :2]])
        with pytest.raises(ValueError, match="depends on its layout"):
            run(x.T.contiguous().T)


@pytest.mark.skipif(architecture() != "x86_64", reason="the files hold x86 code")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_format_opens(version, name):
    model, args, _ = MODELS[name]()
    model(*args)  # It was saved after one call.
    with CModel(folder_of(version) / f"{name}.trd") as run:
        assert_matches(run(*args), pytree.tree_leaves(model(*args)))
        run.reset_state()
        assert_matches(run(*args), pytree.tree_leaves(MODELS[name]()[0](*args)))


def test_calls_from_four_threads_with_bad_ones_among_them(encoder):
    model, args, path = encoder
    with CModel(path) as run:
        assert_matches(run(*args), lambda: [model(*args)])
        assert run.soak(10_000) == 0


def test_damage_is_refused_or_harmless(opened):
    with opened(nn.Embedding(5, 3), (ids := torch.tensor([4, 0]),)) as run:
        run(ids)
        refused, harmless, wrong = run.damage(3)
    assert wrong == 0 and refused > 20 * harmless


def test_what_is_no_model_is_named(tmp_path):
    with pytest.raises(OSError, match="absent: No such file"):
        CModel(tmp_path / "absent")
    with pytest.raises((OSError, ValueError), match=r"directory|damaged"):
        CModel(tmp_path)


def test_the_example(encoder):
    model, _, path = encoder
    printed = subprocess.check_output([built("checked", EXAMPLE), path, "7", "49", "3"])
    ids = torch.tensor([[7, 49, 3]])
    embedding = torch.tensor([list(map(float, printed.split()))])
    assert_matches(embedding, lambda: model(ids, torch.ones_like(ids)))


def test_the_header_takes_dlpacks_own_types_in_cpp():
    include = tvm_ffi.libinfo.find_dlpack_include_path()
    fields = "data", "device", "ndim", "dtype", "shape", "strides", "byte_offset"
    checks = "".join(
        f"static_assert(offsetof(DLTensor, {x}) == offsetof(own::trd_tensor, {x}));" for x in fields
    )
    source = f"""
        #include <cstddef>
        #include <stdint.h>
        namespace own {{
        #include "trd.h"
        }}
        #include <dlpack/dlpack.h>
        {checks}
        static_assert(sizeof(DLManagedTensor) == sizeof(own::trd_result));
        static_assert(+own::TRD_BOOL == +kDLBool && +own::TRD_BFLOAT == +kDLBfloat);
    """
    theirs = '#include <dlpack/dlpack.h>\n#include "trd.h"\nDLTensor* x = (trd_tensor*)0;'
    for text in (source, theirs):
        command = ["c++", "-fsyntax-only", f"-I{SOURCES}", f"-I{include}", "-xc++", "-"]
        subprocess.run(command, input=text, text=True, check=True)
