"""Each spelling is read as PyMC's density, with its true gradient. Near misses are not taken."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import conjmc
from conjmc.eliminate.remainder import all_shapes
from conjmc.errors import Refused
from conjmc.graph.read.likelihoods import LIKELIHOODS
from conjmc.graph.read.pymc_model import read_model
from conjmc.routes.component import Component, Context
from conjmc.routes.nearly_conjugate.part import NearlyConjugatePart
from conjmc.routes.nearly_conjugate.read import model as reading
from tests.routes.nearly_conjugate import spellings
from tests.routes.nearly_conjugate.spellings import BINARY, COUNTS, GROUP, REAL, X, built, eta

ROUTE = "nearly_conjugate"


def joint_of(model):
    graph = read_model(model)
    shapes = all_shapes(graph, {})
    with np.errstate(all="ignore"):
        return reading.read(graph, shapes, reading.field_of(graph, shapes))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", spellings.SPELLINGS)
def test_a_spelling_passes_the_guard_and_mixes(name):
    model = built(name)
    tree = conjmc.sample(100, model=model, route=ROUTE, random_seed=1, progressbar=False)
    assert tree.posterior.attrs["conjmc_route"] == ROUTE
    assert tree.sample_stats["acceptance_rate"].mean() > 0.5
    assert all(np.isfinite(tree.posterior[v.name]).all() for v in model.free_RVs)


@pytest.mark.parametrize("name", [x for x in spellings.SPELLINGS if "hurdle" not in x])
def test_the_gradient_is_that_of_the_density(name):
    joint, rng = joint_of(built(name)), np.random.default_rng(0)
    hyper = joint.hyper(np.full((3, joint.dimension), -0.3))
    x, step = joint.start({}) + rng.normal(0, 0.1, (joint.size, 1)), rng.normal(size=joint.size)
    points = x + 1e-6 * np.outer(step, [-1, 0, 1])
    with np.errstate(all="ignore"):
        before, _, after = joint.logp(points, hyper)
        slope = joint.gradient(points, hyper)[:, 1] @ step
    assert slope == pytest.approx((after - before) / 2e-6, rel=1e-4, abs=1e-2)


def test_the_manual_lists_every_likelihood(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "links.md").read_text()
    assert [name for name in LIKELIHOODS if name not in page] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("formula", "family", "link"),
    [
        ("binary ~ x + (1 | group)", "bernoulli", "probit"),
        ("binary ~ x + (x | group)", "bernoulli", "cloglog"),
        ("count ~ x + offset(z) + (1 | group)", "negativebinomial", "log"),
        ("count ~ x + z", "zero_inflated_poisson", "log"),
        ("rating ~ x + z", "categorical", "softmax"),
        ("rating ~ x + z", "cumulative", "probit"),
        ("rating ~ x + z", "sratio", "logit"),
    ],
)
def test_bambis_graphs(formula, family, link):
    rating = pd.Categorical(spellings.RATINGS, ordered=True)
    columns = {"x": X[:, 0], "z": X[:, 1] / 5, "binary": BINARY, "count": COUNTS}
    table = pd.DataFrame({**columns, "group": GROUP.astype(str), "rating": rating})
    model = bmb.Model(formula, table, family=family, link=link)
    model.build()
    assert conjmc.explain(model.backend.model).route == ROUTE


def test_a_sequential_model_of_many_steps_is_a_logistic_regression_on_those_at_risk():
    steps, x = 31, X[:15, 0]
    y = np.minimum(np.random.default_rng(0).geometric(0.06, len(x)) - 1, steps)
    at_risk, ends = (compare(np.arange(steps), y[:, None]) for compare in (np.less_equal, np.equal))
    with pm.Model() as model:
        logits = pm.Normal("a", -3, 1, shape=steps) + pm.Normal("b") * x[:, None]
        hazard = pt.sigmoid(logits)
        p = [hazard[:, k] * (1 - hazard[:, :k]).prod(axis=1) for k in range(1, steps)]
        p = pt.stack([hazard[:, 0], *p, (1 - hazard).prod(axis=1)], axis=1)
        pm.Categorical("y", p, observed=y)
    with pm.Model() as long_form:
        logits = pm.Normal("a", -3, 1, shape=steps) + pm.Normal("b") * x[:, None]
        pm.Bernoulli("y", logit_p=logits[at_risk], observed=ends[at_risk])
    points = np.random.default_rng(1).normal(-1, 0.3, (steps + 1, 3))
    joints = joint_of(model), joint_of(long_form)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(*(y.logp(points, y.hyper(np.empty((3, 0)))) for y in joints))


def _potential():
    pm.Bernoulli("y", logit_p=(predictor := eta()), observed=BINARY)
    pm.Potential("penalty", -pt.abs(predictor).sum())


NEAR_MISSES = {
    "a square": lambda: pm.Poisson("y", eta() ** 2, observed=COUNTS),
    "a size": lambda: pm.Poisson("y", pt.abs(eta()), observed=COUNTS),
    "a wave": lambda: pm.Poisson("y", pt.exp(pt.sin(eta())), observed=COUNTS),
    "a step": lambda: pm.Poisson("y", pt.switch(eta() > 0, 3.0, 1.0), observed=COUNTS),
    "a clip": lambda: pm.Bernoulli("y", pt.clip(pt.sigmoid(eta()), 0.2, 0.8), observed=BINARY),
    "a product": lambda: pm.Bernoulli("y", logit_p=eta() * pm.Normal("c"), observed=BINARY),
    "two rates": lambda: pm.Poisson("y", pt.exp(eta()) + pt.exp(eta("2")), observed=COUNTS),
    "a curve": lambda: pm.Normal("y", pm.HalfNormal("k") * pt.sigmoid(eta()), observed=REAL),
    "a decay": lambda: pm.Poisson(
        "y", pt.exp(eta() * pt.exp(-pm.HalfNormal("k") * X[:, 0])), observed=COUNTS
    ),
    "a potential": _potential,
    "an unknown bound": lambda: pm.TruncatedNormal(
        "y", eta(), 1, lower=-pm.HalfNormal("k"), observed=REAL**2
    ),
    "a mixture": lambda: pm.Mixture(
        "y", [0.5, 0.5], [pm.Poisson.dist(pt.exp(eta(k))) for k in "12"], observed=COUNTS
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_read(name):
    with pm.Model() as model:
        NEAR_MISSES[name]()
    context = Context.of(read_model(model), ROUTE)
    try:
        part = NearlyConjugatePart.match(Component(context, frozenset(context.components[0])))
    except Refused:
        part = None
    assert part is None
