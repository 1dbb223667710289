"""`analyze`, `verify` and the command line."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import torch_relax_div as trd
from support.harness import assert_matches
from support.mystery import mystery
from torch_relax_div.api.cli import main


@torch.library.custom_op("trd_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)
trd.decomposition(triple)(lambda x: x * 2)  # Wrong on purpose.


class Good(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x, *, divisor):
        self.total += x
        return nn.functional.mish(x // divisor) + self.total


class Wrong(nn.Module):
    def forward(self, x):
        y = triple(x + 1)
        return x, y.sin()


class Unsupported(nn.Module):
    def forward(self, x):
        return nn.functional.mish(x) + mystery(x) * mystery(x)


X, DIVISOR = torch.tensor([1.0, -7.0]), torch.tensor(0.1)


def test_analyze():
    analysis, line = (
        trd.analyze(Unsupported(), (X,)),
        Unsupported.forward.__code__.co_firstlineno + 1,
    )
    assert not analysis
    assert [(use.operator, use.status, use.count) for use in analysis.operators] == [
        ("trd_tests.mystery.default", "unsupported", 2),
        ("aten.mish.default", "decomposed", 1),
        ("aten.add.Tensor", "converted", 1),
        ("aten.mul.Tensor", "converted", 1),
    ]
    assert all(
        use.locations[0].startswith(f"test_diagnostics.py:{line}:") for use in analysis.operators
    )
    assert str(analysis).endswith("2 unsupported, 1 decomposed, 2 converted")


def test_verify_changes_nothing():
    model = Good()
    exported = torch.export.export(model, (X,), {"divisor": DIVISOR})
    for result in (
        trd.verify(model, (X,), {"divisor": DIVISOR}),
        trd.verify(exported),
        trd.verify(exported, (X * 2,), {"divisor": DIVISOR}),
    ):
        assert result
        assert result.largest_error < 1e-5
    assert not model.total.any()


def test_verify_names_the_first_node_that_diverges():
    result, line = trd.verify(Wrong(), (X,)), Wrong.forward.__code__.co_firstlineno + 1
    assert not result
    assert [difference.what for difference in result.differences] == ["output[1]"]
    assert str(result.first_divergence) == (
        f"triple (trd_tests.triple.default) at test_diagnostics.py:{line}: y = triple(x + 1): "
        "2 of 2 elements differ; at [0] got 4.0, eager gives 6.0"
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved programs")
    for model, kwargs in ((Good(), {"divisor": DIVISOR}), (Wrong(), {}), (Unsupported(), {})):
        torch.export.save(
            torch.export.export(model, (X,), kwargs), folder / f"{type(model).__name__}.pt2"
        )
    (folder / "text.pt2").write_text("not a program")
    return folder


@pytest.mark.parametrize(
    ("command", "name", "code", "text", "key"),
    [
        ("check", "Good", 0, "0 unsupported", "operators"),
        ("check", "Unsupported", 1, "mystery", "supported"),
        ("show", "Good", 0, "@R.function", "ir"),
        ("show", "Unsupported", 1, "cannot be translated", "error"),
        ("verify", "Good", 0, "Matches eager", "largest_error"),
        ("verify", "Wrong", 1, "trd_tests.triple", "first_divergence"),
        ("bench", "Good", 0, "eager", "compiled_ms"),
        ("check", "text", 2, "cannot read", "error"),
        ("check", "absent", 2, "is not a file", "error"),
        ("verify --target nonsense", "Good", 2, "nonsense", "error"),
    ],
)
def test_commands(files, capfd, command, name, code, text, key):
    arguments = [*command.split(), str(files / f"{name}.pt2")]
    assert main(arguments) == code
    printed = "".join(capfd.readouterr())
    assert text in printed
    assert "Traceback" not in printed
    assert main([*arguments, "--json"]) == code
    assert key in json.loads(capfd.readouterr().out)


def test_build(files, tmp_path):
    source = str(files / "Good.pt2")
    assert main(["build", source, "-o", str(tmp_path / "out.trd"), "--target", "llvm"]) == 0
    assert_matches(
        trd.load(tmp_path / "out.trd")(X, divisor=DIVISOR), lambda: Good()(X, divisor=DIVISOR)
    )
    for output in (source, tmp_path, tmp_path / "absent" / "out.trd"):
        assert main(["build", source, "-o", str(output)]) == 2


def test_help_imports_neither_torch_nor_tvm():
    command = [sys.executable, "-X", "importtime", "-m", "torch_relax_div", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "verify" in result.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "tvm"}
