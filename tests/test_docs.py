"""The code in the docs, and the examples that need no download."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """A page's Python blocks run in order, and its links lead somewhere."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, str(page), "exec"), names)
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("quickstart", r"PC1 .* 14\.89%(?s:.*)29 of 64"),
        ("kernel", r"[5-9]\d% of the squared error"),
        ("whitening", r"BatchWhitening: (8[7-9]|9\d)\.\d%"),
        ("jax_training", r"penalty 1\.0: loss 0\.\d+, [1-3]\d%"),
    ],
)
def test_example(name, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert re.search(printed, capsys.readouterr().out)
