"""The README and the docs: their samples run, and their links, paths and commands exist."""

import re
import shlex
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import adderops
from adderops import cli
from adderops.training import arrays, datasets, plots
from native import builds

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def pages(pattern=""):
    chosen = [page for page in PAGES if re.search(pattern, page.read_text(), re.MULTILINE)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def blocks(page, language):
    return [block for block in BLOCK.finditer(page.read_text()) if block[1] == language]


def prose(page):
    return BLOCK.sub("", page.read_text())


@pages("```")
def test_no_sample_escapes_by_its_label(page):
    labels = [block[1] for block in BLOCK.finditer(page.read_text())]
    assert 2 * len(labels) == page.read_text().count("```")
    assert not {"py", "python3", "pycon", "bash", "shell", "console"} & set(labels)


@pages("```python")
def test_python_samples_run(page, tmp_path, monkeypatch):
    module = types.ModuleType("sample")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for sample in blocks(page, "python"):
        # The blank lines make a traceback point into the page.
        source = "\n" * sample.string.count("\n", 0, sample.start(2)) + textwrap.dedent(sample[2])
        exec(compile(source, str(page), "exec"), vars(module))


@pages(r"(^|-m )adderops (info|summary|train|eval)")
def test_adderops_commands_run(page, tmp_path, monkeypatch, capsys):
    """In order, for one epoch in one process, with ten images for any data and with stand-in weights."""
    pixels = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
    monkeypatch.setattr(datasets, "load", lambda data, *_: arrays.from_arrays(data, pixels, np.arange(10)))
    monkeypatch.setattr(plots, "_png", lambda _: b"")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # restored after the trainer sets it
    monkeypatch.chdir(tmp_path)
    state = adderops.models.resnet20().state_dict()
    authors = {re.sub(r"^(layer.*conv\d)\.weight", r"\1.adder", key): value for key, value in state.items()}
    torch.save(authors, "ResNet20-AdderNet.pth")
    for line in "".join(block[2] for block in blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if "adderops" in words:
            arguments = words[words.index("adderops") + 1 :]
            cli.main(arguments + ["--epochs", "1", "--overwrite"] * (arguments[0] == "train"))
            assert capsys.readouterr().out


def anchors(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pages()
def test_paths_targets_and_suites_exist(page):
    text = page.read_text()
    for path in re.findall(r"`((?:adderops|bench|csrc|examples|kernels|tests)/[\w./]*)`", text):
        assert (ROOT / path).exists() or path.startswith("adderops/lib"), path
    for target in re.findall(r"(?:^|`)make (\w+)(?:`|$|  | [A-Z]+=)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target
    for suite in re.findall(r"-m bench ([a-z_]+)", text):
        assert (ROOT / "bench" / "suites" / f"{suite}.py").exists(), suite


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_sample_kernel_compiles():
    builds.require("g++")
    declaration, definition = (block[2] for block in blocks(ROOT / "docs" / "architecture.md", "cpp"))
    source = f'#include "conv.h"\nnamespace adderops {{{declaration}}}\n{definition}'
    flags = "-std=c++20 -fsyntax-only -Wall -Wextra -Werror -Wno-psabi -Icsrc -Icsrc/cpu/adder -xc++ -"
    subprocess.run(["g++", *flags.split()], input=source, text=True, cwd=ROOT, check=True)
