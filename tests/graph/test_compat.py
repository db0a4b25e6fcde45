"""Private names of PyMC and PyTensor appear in `conjmc/graph/compat.py` and nowhere else."""

import ast
import re
from pathlib import Path

import pytest
from pymc.distributions.distribution import SymbolicRandomVariable

ROOT = Path(__file__).parents[2]
COMPAT = ROOT / "conjmc/graph/compat.py"
LIBRARIES = ("pymc", "pytensor")
# Those of named tuples, and those that SciPy documents for subclasses of its distributions.
OF_OTHERS = {"_asdict", "_fields", "_make", "_replace", "_open_support_mask"}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def library_imports(tree):
    """The name that each import from the libraries binds, and the parts of its path."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if path[0] in LIBRARIES:
                yield alias.asname or alias.name.partition(".")[0], path


def private_uses(tree, ours):
    """An object's type is unknown here, so any private attribute that is not `ours` counts."""
    imports = list(library_imports(tree))
    found, bound = [part for _, path in imports for part in path], dict(imports)
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                if name not in ours or ast.unparse(node).partition(".")[0] in bound:
                    found.append(name)
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                found += {name} - ours
            case ast.Constant(str(text)):
                found += set(re.findall(r"\b_[A-Z]\w*[a-z]\w*", text)) - ours
            case ast.ClassDef(bases=bases) if any(ast.unparse(x) in bound for x in bases):
                found += (x for x in defined_names(node) if hasattr(SymbolicRandomVariable, x))
    return set(filter(is_private, found))


def test_no_other_module_uses_a_private_name():
    paths = [x for top in ("conjmc", "models") for x in (ROOT / top).rglob("*.py") if x != COMPAT]
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    ours = OF_OTHERS.union(*map(defined_names, trees.values()))
    assert len(trees) > 100
    uses = {path: private_uses(tree, ours) for path, tree in trees.items()}
    assert {path: names for path, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from pymc.logprob.abstract import _logprob as logprob",
        "from pytensor.tensor._linalg import solve",
        "import pymc._version",
        "import pymc as pm; pm.distributions.mixture._shared",
        "model._context",
        "getattr(op, '_print_name', None)",
        "type(op).__name__ == '_HurdleRV'",
        "from pymc import Distribution\nclass New(Distribution):\n    _print_name = ()",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert private_uses(ast.parse(source), ours={"_shared"})
