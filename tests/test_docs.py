"""Every Python sample in the README and the docs runs as written."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    text, module = page.read_text(), types.ModuleType("sample")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    samples = list(SAMPLE.finditer(text))
    assert len(samples) == text.count("```python")
    for sample in samples:
        # The blank lines make a traceback point into the page.
        source = "\n" * text.count("\n", 0, sample.start(1)) + textwrap.dedent(sample[1])
        exec(compile(source, str(page), "exec"), vars(module))
