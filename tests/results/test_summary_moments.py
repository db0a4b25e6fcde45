"""Rows of `summary` that come from draws, where a moment is infinite."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from tests.results.test_decisions import solved

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("copies", [1, 2000])
@pytest.mark.parametrize("sign", [1, -1])
def test_moments_exist_where_scipys_do(sign, copies):
    shapes = np.array([0.001, 0.7, 1.5, 2.5, 8])

    def model():
        pm.Deterministic("x", sign * np.ones((copies, 1)) / pm.Gamma("g", shapes, 1))

    table, exact = solved(model).summary(var_names="x")[-5:], stats.invgamma(shapes)
    assert_allclose(table["mean"], sign * exact.mean(), rtol=0.5)
    assert_array_equal(np.isinf(table["sd"]), shapes <= 2)
    assert_allclose(table["sd"].iloc[-1], exact.std()[-1], rtol=0.15)
    assert not table.isna().any(axis=None)


def test_two_heavy_tails_have_no_mean():
    table = solved(lambda: pm.Deterministic("x", 1 + pm.Cauchy("c", 0, 1))).summary()
    assert np.isnan(table.loc["x", "mean"])


@pytest.mark.parametrize("by_quadrature", [False, True])
def test_revenue_of_an_arm_with_no_data(by_quadrature):
    y = np.random.default_rng(0).lognormal(3, 1, 300) * (np.arange(300) < 150)

    def model():
        p = pm.Beta("p", 1, 1, shape=2)
        if by_quadrature:
            tau, mu = pm.HalfCauchy("sigma", 2, shape=2) ** -2, pm.Normal("mu", 3, 2, shape=2)
        else:
            tau = pm.Gamma("tau", 2, 2, shape=2)
            mu = pm.Normal("mu", 3, tau=0.1 * tau)
        pm.HurdleLogNormal("y", p[0], mu[0], tau=tau[0], observed=y)
        pm.Deterministic("revenue", p * pt.exp(mu + 0.5 / tau))

    seen, unseen = solved(model).summary(var_names="revenue")[["mean", "sd"]].to_numpy()
    assert_allclose(seen, [y.mean(), stats.sem(y)], rtol=0.3)
    assert_array_equal(unseen, np.inf)


def test_a_hierarchys_effects_stay_finite_beside_a_heavy_spread():
    def model():
        effects = pm.Normal("mu", 0, 50) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=2)
        pm.Normal("y", pm.Deterministic("x", effects), 10, observed=[28, 8])

    assert solved(model).summary(var_names="x")["sd"].between(7, 10).all()
