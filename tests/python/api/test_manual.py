"""The manual's snippets and the examples run as written, from an installed package."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import docutils.core
import pytest

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.rst", ROOT / "CHANGELOG.rst", *sorted((ROOT / "docs").glob("*.rst"))]


def install(source, folder):
    """The environment of a user who has installed `source`. Dependencies come from this one."""
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        folder,
        source,
    ]
    subprocess.run(command, check=True)
    return {
        **os.environ,
        "PYTHONPATH": str(folder),
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """From a wheel. It is built from a copy, so that parallel tests share no build folder."""
    folder = tmp_path_factory.mktemp("wheel")
    (folder / "source").mkdir()
    subprocess.run(
        [
            "cp",
            "-r",
            "python",
            "setup.cfg",
            "setup.py",
            "pyproject.toml",
            "README.rst",
            folder / "source",
        ],
        cwd=ROOT,
        check=True,
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./source"],
        cwd=folder,
        check=True,
    )
    return install(next(folder.glob("*.whl")), folder / "site")


def run(environment, folder, *command, **options):
    done = subprocess.run(
        command, env=environment, cwd=folder, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def blocks(page, language):
    pattern = rf"^\.\. code-block:: {language}\n\n((?:   .*\n|\n)+)"
    return [textwrap.dedent(block) for block in re.findall(pattern, page.read_text(), re.MULTILINE)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_valid_and_its_links_lead_somewhere(page):
    text = page.read_text()
    docutils.core.publish_doctree(text, settings_overrides={"halt_level": 2})
    for target in re.findall(r"<([\w/.]+)(?:#\w+)?>`_", text) + re.findall(r"image:: (\S+)", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_snippets_of_a_page(page, installed, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text(
        "\n".join(
            [*blocks(page, "python"), "import torch_relax_div", "print(torch_relax_div.__file__)"]
        )
    )
    assert (
        run(installed, tmp_path, sys.executable, script)
        .splitlines()[-1]
        .startswith(installed["PYTHONPATH"])
    )
    for command in "".join(blocks(page, "console")).splitlines():
        if command:
            assert run(installed, tmp_path, command.removeprefix("$ "), shell=True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("quickstart", "ZeroDivisionError"),
        ("switch_from_tvm", "Both builds match"),
        ("custom_op", "tensor"),
        ("sentence_embeddings", "largest difference"),
    ],
)
def test_an_example(name, text, installed, tmp_path):
    assert text in run(installed, tmp_path, sys.executable, ROOT / "examples" / f"{name}.py")


def test_generation_again_from_a_saved_file(installed, tmp_path):
    command = (
        sys.executable,
        ROOT / "examples" / "generate.py",
        "--model",
        "distilbert/distilgpt2",
        "--tokens",
        "8",
        "--check",
    )
    assert "The tokens are eager's" in run(installed, tmp_path, *command, "--save", "model.trd")
    assert "The tokens are eager's" in run(
        installed, tmp_path, *command, "--load", "model.trd", "One, two,"
    )


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_installing_from_a_git_url(tmp_path):
    environment = install(f"git+{ROOT.as_uri()}", tmp_path / "site")
    assert (tmp_path / "site" / "torch_relax_div" / "runtime" / "c" / "trd.h").exists()
    assert "a // b" in run(
        environment, tmp_path, sys.executable, ROOT / "examples" / "quickstart.py"
    )
