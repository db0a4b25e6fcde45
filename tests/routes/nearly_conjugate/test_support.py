"""Parameters that are invalid on part of the space have no mass there, as in PyMC."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import conjmc
from conjmc.errors import Refused
from conjmc.graph.read.pymc_model import read_model
from conjmc.routes.component import Component, Context
from conjmc.routes.nearly_conjugate.part import NearlyConjugatePart
from tests.oracles import midpoints
from tests.routes.nearly_conjugate.test_posterior import ROUTE, assert_matches_grid, sampled
from tests.routes.nearly_conjugate.test_reading import joint_of

X = np.linspace(0, 1, 12)
COUNTS = np.array([0, 0, 0, 0, 0, 1, 2, 1, 0, 3, 4, 3])


def line():
    return pm.Normal("a") + pm.Normal("b", 0, 3) * X


def test_a_zero_inflated_mean_is_not_negative_on_the_zeros():
    with pm.Model() as model:
        pm.ZeroInflatedPoisson("y", 0.6, line(), observed=COUNTS)

    def log_density(a, b):
        means = a[..., None] + b[..., None] * X
        terms = np.log(0.4 * (COUNTS == 0) + 0.6 * stats.poisson.pmf(COUNTS, means.clip(1e-9)))
        return np.where(means.min(-1) > 0, terms.sum(-1) - a**2 / 2 - b**2 / 18, -np.inf)

    draws = conjmc.sample(2500, model=model, random_seed=0, progressbar=False).posterior
    assert_matches_grid(draws, log_density, a=midpoints(0, 4, 200), b=midpoints(-4, 10, 200))
    joint = joint_of(model)
    with np.errstate(all="ignore"):
        logps = joint.logp(np.array([[0.1, -0.1], [3, 3]]), joint.hyper(np.empty((2, 0))))
    assert np.isfinite(logps).tolist() == [True, False]


def _shares():
    first = pt.exp(line())
    shares = pt.stack([first, (1 - first) / 2, (1 - first) / 2], axis=-1)
    pm.Categorical("y", pt.where((X < 0.4)[:, None], shares, np.ones(3) / 3), observed=COUNTS % 3)


def _one_hit():
    pm.Bernoulli("y", pt.exp(pt.log1mexp(line() * (1 - 2 * (X > 0.4)))), observed=COUNTS > 0)


@pytest.mark.parametrize("build", [_shares, _one_hit])
def test_a_probability_is_valid_where_it_is_not_observed(build):
    with pm.Model() as model:
        build()
    joint, points = joint_of(model), np.array([[-0.4, 0.1], [1.0, 1.0]])
    with np.errstate(all="ignore"):
        logps = joint.logp(points, joint.hyper(np.empty((2, 0))))
    assert np.isfinite(logps).tolist() == [True, False]


def test_a_hurdles_mean_is_not_negative_on_the_zeros():
    with pm.Model() as model:
        pm.HurdleNegativeBinomial("y", 0.6, mu=line(), alpha=5, observed=COUNTS)
    assert conjmc.sample(model=model, random_seed=0, progressbar=False).posterior["a"].min() > 0
    context = Context.of(read_model(model), ROUTE)
    [names] = (x for x in context.components if "a" in x)
    with pytest.raises(Refused):
        NearlyConjugatePart.match(Component(context, frozenset(names)))


SHARES = {
    "Categorical": lambda p: pm.Categorical("y", p, observed=COUNTS % 2),
    "Multinomial": lambda p: pm.Multinomial("y", 1, p, observed=np.eye(2)[COUNTS % 2]),
    "Mixture": lambda p: pm.Mixture(
        "y", p, [pm.DiracDelta.dist(0), pm.Poisson.dist(2)], observed=COUNTS
    ),
}


@pytest.mark.parametrize("name", SHARES)
def test_probabilities_that_do_not_sum_to_one_are_not_sampled(name):
    with pm.Model() as model:
        SHARES[name](pt.sigmoid(pm.Normal("a", shape=2) + X[:, None] * pm.Normal("b", shape=2)))
    with pytest.raises(ValueError, match="`y`"):
        conjmc.sample(model=model, route=ROUTE, progressbar=False)


def test_a_gap_in_a_predictor_is_named():
    design = np.vander(X, 4)
    design[3, 1] = np.nan
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=design @ pm.Normal("b", shape=4), observed=COUNTS > 0)
    with pytest.raises(ValueError, match=r"`y`.*NaN among the predictors"):
        sampled(model)
