"""The wheel is complete and stands alone, and importing the package stays light."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from build import ProjectBuilder

import conjmc
from tests import ROOT

SHIPPED_AS = {"conjmc": "conjmc", "models": "conjmc/models"}
SLOW_IMPORTS = (
    "arviz",
    "matplotlib",
    "scipy.stats",
    "conjmc.checks",
    "conjmc.mcmc.search",
    "conjmc.results.posterior",
    "conjmc.routes.collapsed",
    "conjmc.routes.factor.",
    "conjmc.routes.mixture",
    "conjmc.routes.quadrature",
    "conjmc.updating",
)

USE_THE_WHEEL = """
import sys
sys.path.insert(0, sys.argv[1])
import conjmc

model = conjmc.models.beta_bernoulli([1, 1, 0])
assert conjmc.sample(model=model).posterior.attrs["conjmc_route"] == "exact"
assert abs(conjmc.posterior(model)["p"].mean() - 3 / 5) < 1e-12

# An editable install would quietly supply whatever the wheel lacks.
for name, module in list(sys.modules.items()):
    if name.split(".")[0] == "conjmc" and module.__spec__:  # old pickles' names have no file
        assert module.__file__.startswith(sys.argv[1]), module
"""

LIST_ADDED_MODULES = """
import sys
import pymc
before = set(sys.modules)
import conjmc
print(*set(sys.modules) - before)
"""

LIST_FIRST_CALLS_MODULES = """
import sys
import pymc as pm
import conjmc

with pm.Model() as model:
    pm.Binomial("y", 5, pm.Beta("p", 1, 1), observed=[2, 3])
    pm.Normal("x", pm.Normal("mu"), observed=[0.5])
before = set(sys.modules)
conjmc.sample(model=model, quiet=True)
print(*set(sys.modules) - before)
"""

IMPORT_SPARSE_AFTERWARDS = """
import sys
import pytensor.tensor as pt
from conjmc.graph.evaluate.stable import rewritten

assert "pytensor.sparse" not in sys.modules
rewritten([pt.exp(pt.scalar())])
import pytensor.sparse
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # Built from a copy: setuptools would pack stale files from the checkout's build folder.
    source = tmp_path_factory.mktemp("source")
    for folder in SHIPPED_AS:
        shutil.copytree(ROOT / folder, source / folder)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    with zipfile.ZipFile(ProjectBuilder(source).build("wheel", source / "dist")) as archive:
        yield archive


def test_wheel_holds_every_module_and_the_type_marker(wheel):
    modules = {
        f"{package}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, package in SHIPPED_AS.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == modules | {"conjmc/py.typed"}


def test_wheel_works_outside_the_checkout(wheel, tmp_path):
    target = tmp_path / "site"
    wheel.extractall(target)
    subprocess.run([sys.executable, "-I", "-c", USE_THE_WHEEL, target], cwd=tmp_path, check=True)


def test_import_adds_no_slow_module_to_pymc():
    added = subprocess.check_output([sys.executable, "-c", LIST_ADDED_MODULES], text=True).split()
    assert "conjmc.api" in added
    assert [name for name in added if name.startswith(SLOW_IMPORTS)] == []


def test_a_first_exact_sample_imports_next_to_nothing():
    added = subprocess.check_output([sys.executable, "-c", LIST_FIRST_CALLS_MODULES], text=True)
    watched = [name for name in added.split() if name.startswith(("arviz", "scipy", "conjmc"))]
    assert set(watched) == {"conjmc.routes.factor", "conjmc.routes.factor.part"}


def test_pytensor_can_still_register_rewrites_after_a_graph_is_stabilised():
    """PyTensor imports `sparse` when it first needs it, as to build a later model."""
    subprocess.run([sys.executable, "-c", IMPORT_SPARSE_AFTERWARDS], check=True)


def test_every_public_name_is_listed_and_can_be_had():
    assert set(conjmc.__all__) <= set(dir(conjmc))
    assert [getattr(conjmc, name).__name__ for name in conjmc.__all__] == conjmc.__all__
