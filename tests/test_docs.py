"""The examples in the documentation run, away from the checkout."""

import ast
import doctest
import importlib
import pkgutil
import re
import subprocess
import sys

import matplotlib.image
import nbformat
import numpy as np
import pymc as pm
import pytest
from nbclient import NotebookClient

import conjmc
from conjmc import models
from tests import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)")
WARNING_OR_PATH = re.compile(r"Warning|Traceback|site-packages|(?<![\w</])/\w+/\w+|[A-Z]:\\")


def file_name(path):
    return path.name


def text_of(page):
    return page.read_text(encoding="utf-8")


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def shown_text(notebook):
    streams = [output.get("text", "") for output in outputs_of(notebook)]
    results = [output.get("data", {}).get("text/plain", "") for output in outputs_of(notebook)]
    return "\n".join(streams + results)


def complaints(notebook):
    """What went to stderr, besides the line that names the route."""
    logs = [output["text"] for output in outputs_of(notebook) if output.get("name") == "stderr"]
    return [line for line in "".join(logs).splitlines() if not line.startswith("conjmc route:")]


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in text_of(p)], ids=file_name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = text_of(page), {"__name__": "__main__"}
    blocks = list(PYTHON_BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or left open"
    for block in blocks:
        # Blank lines make a traceback point at the right line of the page.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], page, "exec"), namespace)


def test_docstring_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {
        found.name
        for package in (conjmc, models)  # in a checkout, the one lies beside the other
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    }
    namespace = {"np": np, "pm": pm, "conjmc": conjmc}
    results = {
        name: doctest.testmod(
            importlib.import_module(name),
            extraglobs=namespace,
            verbose=False,
            optionflags=doctest.NORMALIZE_WHITESPACE,
        )
        for name in ["conjmc", "conjmc.models", *sorted(names)]
    }
    assert any(result.attempted for result in results.values())
    assert not [name for name, result in results.items() if result.failed]


def test_links_lead_to_files():
    broken = [
        (page.name, link)
        for page in PAGES
        for link in RELATIVE_LINK.findall(PYTHON_BLOCK.sub("", text_of(page)))
        if not (page.parent / link).exists()
    ]
    assert not broken


@pytest.mark.parametrize("path", NOTEBOOKS, ids=file_name)
def test_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=file_name)
def test_notebook_is_stored_with_clean_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run `make notebooks`"
    assert not WARNING_OR_PATH.findall(shown_text(notebook))
    assert not complaints(notebook)
    kinds = {kind for output in outputs_of(notebook) for kind in output.get("data", {})}
    assert "image/png" in kinds
    assert kinds <= {"image/png", "text/html", "text/plain"}, "a progress bar leaves a widget"
    assert path.stat().st_size < 500_000


def test_notebooks_call_every_builder_and_estimator():
    cells = [cell for path in NOTEBOOKS for cell in nbformat.read(path, as_version=4).cells]
    code = ast.parse("\n".join(cell.source for cell in cells if cell.cell_type == "code"))
    called = {ast.unparse(node.func) for node in ast.walk(code) if isinstance(node, ast.Call)}
    assert not {f"models.{name}" for name in models.__all__} - called


def test_demo_agrees_with_mcmc_and_saves_its_plot(tmp_path):
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "exact" in output
    assert "\nagrees" in output
    assert matplotlib.image.imread(tmp_path / "build" / "demo.png").std() > 0
