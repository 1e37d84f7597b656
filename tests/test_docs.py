"""The docs stay true: their marked examples run, their links lead somewhere, and the source's doctests pass.

A ```python block runs if the line before it is `<!-- test -->`. Each runs on its own, in an empty directory, with:

    fs, torch   the two modules
    model       a tiny network from 8 inputs to 1 output: `model[0]` and `model[2]` are Linear
    batches     a list of 8 pairs (x, y), of shapes (16, 8) and (16, 1)
    loss_fn     `loss_fn(model(x), y)` is a mean loss

After `<!-- test: continued -->`, a block goes on from where the last marked one ended.
"""

import ast
import doctest
import importlib
import re
import runpy
import textwrap
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch

import fusedstep as fs

ROOT = Path(__file__).parent.parent
PAGES = {page.relative_to(ROOT).as_posix(): page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]}
SOURCE = Path(fs.__file__).parent
MARKED = re.compile(r"<!-- test(: continued)? -->\s*```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"""\]\(([^)\s]+)[^)]*\)|(?:src|href)="([^"]+)"|^\[[^]^]+\]: +(\S+)""", re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def examples():
    for name, page in PAGES.items():
        text, chains = read(page), []
        for match in MARKED.finditer(text):
            line = text.count("\n", 0, match.start(2))
            block = "\n" * line + textwrap.dedent(match[2])  # so that a traceback gives the page's line
            if not (match[1] and chains):
                chains.append((line, []))
            chains[-1][1].append(block)
        yield from (pytest.param(page, blocks, id=f"{name}:{line}") for line, blocks in chains)


@pytest.mark.parametrize(("page", "blocks"), list(examples()))
def test_an_example_runs(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {
        "__name__": "example",
        "fs": fs,
        "torch": torch,
        "model": torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)),
        "batches": [(x, x.mean(1, keepdim=True)) for x in torch.randn(8, 16, 8)],
        "loss_fn": torch.nn.functional.mse_loss,
    }
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("name", PAGES)
def test_every_marker_has_its_block(name):
    text = read(PAGES[name])
    assert len(re.findall(r"^ *<!-- test", text, re.MULTILINE)) == len(MARKED.findall(text))


def test_the_tables_of_measurements_are_those_of_their_files():
    """If not, run `python docs/tables.py`."""
    tables, shown = runpy.run_path(str(ROOT / "docs/tables.py")), set()
    for text in map(read, PAGES.values()):
        assert tables["renewed"](text) == text
        shown.update(match[2] for match in tables["TABLE"].finditer(text))
    assert shown == {file.stem for file in ROOT.glob("docs/measurements/*.json")}


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_and_images_exist(name):
    page, broken = PAGES[name], []
    for match in LINK.finditer(re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))):
        link = match[match.lastindex]
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                broken.append(link)
    assert not broken


@pytest.mark.parametrize(
    "name",
    [
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(SOURCE.rglob("*.py"))
        if ">>> " in read(path)
    ],
)
def test_doctests(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path(importlib.import_module(name).__file__)
    runner, parser = doctest.DocTestRunner(verbose=False), doctest.DocTestParser()
    for node in ast.walk(ast.parse(read(path))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
            runner.run(
                parser.get_doctest(text, {"fs": fs, "torch": torch}, name, str(path), getattr(node, "lineno", 0))
            )
    results = runner.summarize(verbose=False)
    assert results.attempted and not results.failed


def test_the_architecture_shows_the_real_plan_and_names_real_files(capsys):
    text = read(PAGES["docs/architecture.md"])
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    names = {"fs": fs, "model": model, "batches": [(torch.ones(1, 8), torch.ones(1, 1))], "loss_fn": torch.dist}
    exec(MARKED.search(text)[2], names)
    assert f"```text\n{capsys.readouterr().out}```" in text
    paths = re.findall(r"`(\w+/[\w/.]*)`", text)
    assert len(paths) > 30
    assert [path for path in paths if not (SOURCE / path).exists() and not (ROOT / path).exists()] == []
