"""The code in the docs and docstrings, and the examples that need no download."""

import ast
import doctest
import importlib
import re
import runpy
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import anypca

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src"
PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]

# A Python block, and the text block straight after it, if any, which shows what it prints.
BLOCK = re.compile(r"```python\b[^\n]*\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
FENCED = re.compile(r"```.*?```", re.DOTALL)
LOCAL_LINK = re.compile(r"\]\((?![a-z]+:)([^)#\s]*)#?([^)\s]*)")
HEADING = re.compile(r"^#+ (.+)", re.MULTILINE)
SECTION = re.compile(r"^## (\S+)\n(.*?)(?=^## |\Z)", re.MULTILINE | re.DOTALL)
# Where the reference is generated, the site's strict build checks the anchors.
GENERATED = re.compile(r"^::: ", re.MULTILINE)


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


OLD_PAGES = dict(SECTION.findall(read("tests/saved/docs-0.1.0.md")))
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>>" in read(path)
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def run_blocks(text, name, capsys):
    names = {}
    for block in BLOCK.finditer(text):
        code, shown = block.groups()
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # For a traceback's numbers.
        exec(compile(lines_before + textwrap.dedent(code), name, "exec"), names)
        printed = capsys.readouterr().out
        if shown is not None:
            assert printed.split() == shown.split(), code


def anchors_of(text):
    headings = HEADING.findall(FENCED.sub("", text))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_and_prints_what_it_shows(page, capsys):
    run_blocks(read(page), str(ROOT / page), capsys)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page
    for file, anchor in LOCAL_LINK.findall(FENCED.sub("", read(page))):
        target = path.parent / (file or path.name)
        assert target.exists(), file
        if anchor and target.suffix == ".md" and not GENERATED.search(read(target)):
            assert anchor in anchors_of(read(target)), f"{file}#{anchor}"


@pytest.mark.parametrize("page", OLD_PAGES)
def test_programs_from_the_docs_of_0_1_0_still_run(page, capsys):
    run_blocks(OLD_PAGES[page], page, capsys)


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_examples_in_docstrings(name):
    module = importlib.import_module(name)
    names = {**vars(module), "anypca": anypca, "np": np, "torch": torch}
    runner = doctest.DocTestRunner(verbose=False)
    # From the source, since doctest's own search skips classes that claim a public module.
    for node in ast.walk(ast.parse(read(module.__file__))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            docstring = ast.get_docstring(node) or ""
            runner.run(doctest.DocTestParser().get_doctest(docstring, names, name, None, 0))
    assert runner.tries
    assert not runner.failures


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("quickstart", r"PC1 .* 14\.89%(?s:.*)29 of 64"),
        ("kernel", r"[5-9]\d% of the squared error"),
        ("missing_values", r"with holes: \[4\.[5-7]\d? 2\.[4-6](?s:.*)flavanoids +0\.9"),
        ("whitening", r"BatchWhitening: (8[7-9]|9\d)\.\d%"),
        ("jax_training", r"penalty 1\.0: loss 0\.\d+, [1-3]\d%"),
    ],
)
def test_example(name, printed, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert re.search(printed, capsys.readouterr().out)
