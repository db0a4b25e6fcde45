"""Each spelling passes the guard, mixes, and has its symmetry found. Near misses are not taken."""

import logging

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import conjmc
from conjmc.graph.read.pymc_model import read_model
from conjmc.plan import Planner
from tests.routes.mixture.spellings import COUNTS, GIBBS, REAL, ROWS, SUMMED, built, labels, means

ASYMMETRIC = {"ordered", "outliers", "background", "raters", "recapture", "sticks", "covariates"}
pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")


@pytest.mark.parametrize("name", GIBBS | SUMMED)
def test_a_spelling_passes_the_guard_and_has_its_symmetry_found(name):
    model, route = built(name), "mixture" if name in GIBBS else None
    plan = Planner(read_model(model), route, is_for_draws=True).checked()
    assert plan.route == (route or "collapsed")
    assert ("w" in plan.parts[-1].unidentified()) == (name not in ASYMMETRIC)


@pytest.mark.parametrize("name", ["large offset", "wishart", "raters", "gaps", "negative binomial"])
def test_the_chains_agree_on_what_relabelling_leaves_alone(name, caplog):
    model = built(name)
    with caplog.at_level(logging.WARNING, "conjmc"):
        posterior = conjmc.sample(model=model, random_seed=2, progressbar=False).posterior
    assert not caplog.records
    assert {variable.name for variable in model.free_RVs} <= posterior.keys()


def _chain():
    z = labels(shape=ROWS + 1)
    pm.Normal("y", means()[z[1:]] + z[:-1], observed=REAL)


def _total():
    z = labels()
    pm.Normal("y", means()[z] + pt.eq(z.sum(), 17), observed=REAL)


def _hidden_child():
    pm.Poisson("y", pt.exp(pm.Normal("u", means()[labels()])), observed=COUNTS)


def _penalty():
    z = labels()
    pm.Normal("y", means()[z], observed=REAL)
    pm.Potential("smooth", pt.eq(z[1:], z[:-1]).sum())


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (_chain, "several labels at once"),
        (_total, "several labels at once"),
        (_hidden_child, "is not data"),
        (_penalty, "several labels at once"),
    ],
)
def test_a_near_miss_is_refused(build, reason):
    with pm.Model() as model:
        build()
    with pytest.raises(conjmc.NotConjugateError, match=reason):
        conjmc.sample(model=model, route="mixture")


def test_many_unknowns_that_each_need_all_the_rows_are_left_to_pymc():
    rng = np.random.default_rng(0)
    powers, y = pt.constant(rng.normal(size=(2, 400, 100))), rng.integers(100, size=400)
    with pm.Model() as model:
        own = powers[pm.Bernoulli("z", 0.5, shape=400), np.arange(400)]
        odds = pm.Dirichlet("base", np.ones(100)) * pm.Uniform("v", 1, 9) ** own
        pm.Categorical("y", odds / odds.sum(axis=1, keepdims=True), observed=y)
    plan = Planner(read_model(model), is_for_draws=True).draft
    assert plan.route == "mcmc"
    assert "times as long as NUTS" in plan.reason


def test_a_flat_mean_is_improper_as_its_component_may_be_empty():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu", shape=2)[labels()], observed=REAL)
    with pytest.raises(ValueError, match="`mu` is improper"):
        conjmc.sample(model=model, random_seed=1)


def test_data_that_no_component_allows_is_an_error():
    with pm.Model() as model:
        parts = [pm.Uniform.dist(0, 1), pm.Uniform.dist(0, 2), pm.Uniform.dist(0, 3)]
        pm.Mixture("y", pm.Dirichlet("w", np.ones(3)), parts, observed=[0.5, 1.5, 3.5])
    with pytest.raises(ValueError, match=r"`y`.*impossible"):
        conjmc.sample(model=model, route="mixture")
