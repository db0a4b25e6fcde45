"""A result that cannot fit is refused at once, and only what is asked for is held."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import conjmc
from conjmc import limits, run
from conjmc.mcmc import memory
from conjmc.routes.collapsed import sampler as collapsed
from tests import ROOT, route_models
from tests.route_models import QUIET

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's limits")


@pytest.fixture
def no_sampling(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 2e9)
    monkeypatch.setattr(run, "Request", None)
    monkeypatch.setattr(pm, "sample", None)


@pytest.mark.parametrize("build", [*route_models.OWN, route_models.mcmc])
@pytest.mark.parametrize("large", ["draws", "Deterministic", "child"])
def test_what_cannot_fit_is_refused_before_sampling(build, large, no_sampling):
    with build() as model:
        grid = pm.Data("grid", np.linspace(0, 1, 100_000))
        curve = model[route_models.small(model)].sum() * grid
        if large == "Deterministic":
            pm.Deterministic("large", curve)
        elif large == "child":
            pm.Normal("large", curve)
        draws = np.int32(2**30) if large == "draws" else 1000
        named = "" if large == "draws" else "`large`.*"
        with pytest.raises(ValueError, match=f"{named}`draws`.*`var_names`"):
            conjmc.sample(draws)
        if route_models.OWN.get(build) in ("exact", "quadrature"):
            with pytest.raises(ValueError, match=f"{named}`draws`.*`var_names`"):
                conjmc.posterior().sample(draws)


def test_the_log_likelihood_counts(no_sampling):
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), observed=np.zeros(100_000))
        for route in ("exact", "mcmc"):
            with pytest.raises(ValueError, match=r"`y`.*`draws`"):
                conjmc.sample(route=route, idata_kwargs={"log_likelihood": True})


def test_a_users_op_is_sized_without_being_run(no_sampling):
    class Simulator(Op):
        def make_node(self, x):
            return Apply(self, [x], [pt.vector()])

        def infer_shape(self, *_):
            return [(1_000_000,)]

        def perform(self, *_):
            raise RuntimeError

    with route_models.mcmc() as model:
        pm.Deterministic("large", Simulator()(model["scale"]))
        with pytest.raises(ValueError, match="`large`"):
            conjmc.sample()


def test_pymcs_own_sampler_runs_where_nutpie_would_hold_too_much(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 1e8)
    monkeypatch.setattr(pm, "sample", lambda **options: options.get("nuts_sampler"))
    assert conjmc.sample(model=route_models.mcmc(), route="mcmc", var_names=["scale"]) is None
    with route_models.mcmc(5000):
        assert conjmc.sample(var_names=["scale"]) == "pymc"
        with pytest.raises(ValueError, match="`effect`"):
            conjmc.sample(var_names=["scale"], nuts_sampler="nutpie")


@pytest.mark.parametrize("build", route_models.OWN)
def test_what_is_left_out_is_not_held(build, monkeypatch):
    """Neither a large variable that the result is computed from, nor a large child or step."""
    monkeypatch.setattr(limits, "CHUNK_DRAW_BYTES", 2**20)
    with build(500) as model:
        source = model["effect" if "effect" in model.named_vars else "z"]
        small = model[route_models.small(model)].sum()  # a sum of labels alone has ties
        pm.Normal("child", source)
        pm.Deterministic("total", (source[..., None] * np.ones(4)).sum() * small)
        conjmc.explain()
        draws = 600 if build is route_models.categorical else 1200
        tracemalloc.start()
        tree = conjmc.sample(draws, tune=20, var_names=["total"], random_seed=0, **QUIET)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert tree["posterior"].attrs["conjmc_route"] == route_models.OWN[build]
    assert np.unique(tree["posterior"]["total"]).size > 2 * draws
    assert peak < 4 * draws * 500 * 8


@pytest.mark.parametrize("route", ["quadrature", "collapsed", "expensive"])
def test_draws_made_in_chunks_are_joint_draws_of_the_posterior(route, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_DRAW_BYTES", 5000)
    if route == "expensive":
        monkeypatch.setattr(collapsed, "_EXPENSIVE_WORK", 0)
    with route_models.quadrature() as model:
        pm.Deterministic("ratio", model["effect"] / model["scale"])
        options = {"route": route.replace("expensive", "collapsed"), "random_seed": 0, **QUIET}
        options["draws"] = 2000
        draws = conjmc.sample(**options)["posterior"]
        alone = conjmc.sample(var_names="ratio", **options)["posterior"]
        post = conjmc.posterior()
    assert_allclose(draws["ratio"], draws["effect"] / draws["scale"])
    assert_array_equal(alone["ratio"], draws["ratio"])
    for name in ("scale", "noise", "effect"):
        error = (draws[name].mean(["chain", "draw"]) - post[name].mean()) / post[name].std()
        assert np.abs(error).max() < 0.08
        assert_allclose(draws[name].std(["chain", "draw"]), post[name].std(), rtol=0.08)


@linux
@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/docker/1f", "memory/memory.limit_in_bytes")],
)
def test_the_limit_of_a_control_group_is_found(line, file, tmp_path):
    files = {
        "proc/self/cgroup": f"3:cpu:/\n{line}\n",
        "proc/self/statm": "0 0 0 0 0 0 0",
        "sys/fs/cgroup/a/b/memory.max": "max\n",
        f"sys/fs/cgroup/{file}": "123456\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path) == 123456


CAPPED = """
import resource, numpy as np, pymc as pm, pytest, conjmc
from tests import route_models

with route_models.quadrature() as model:
    conjmc.sample()
    curve = pm.Deterministic("curve", model["scale"] * np.linspace(0, 1, 40_000))
    pm.Deterministic("top", curve.max())
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 900_000_000,) * 2)
    for route in (None, "collapsed", "mcmc"):
        with pytest.raises(ValueError, match="`curve`.*var_names"):
            conjmc.sample(route=route)
    draws = conjmc.sample(var_names=["scale", "top"])["posterior"]
    assert np.array_equal(draws["top"], draws["scale"])
    assert conjmc.sample(300)["posterior"]["curve"].shape == (4, 300, 40_000)
"""


@linux
def test_under_a_real_cap():
    done = subprocess.run([sys.executable, "-c", CAPPED], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
