"""Predictives at the ends of their range, and for shares that only nearly sum to 1."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import conjmc

FIRST = np.array([1.0, 0, 0])


def nearly(t, third):
    return (1 - t) * third + t * FIRST


@pytest.mark.parametrize("third", [0.333333, 0.333336])
def test_shares_within_pymcs_tolerance(third):
    with pm.Model():
        p = nearly(pm.Beta("t", 2, 2), third)
        pm.Multinomial("y", 10, p, observed=[5, 3, 2])
        pm.Categorical("one", p)
        post = conjmc.posterior()

    def moment(power):
        def integrand(t):
            return t * (1 - t) * stats.multinomial.pmf([5, 3, 2], 10, nearly(t, 1 / 3)) ** power

        return integrate.fixed_quad(np.vectorize(integrand), 0, 1, n=20)[0]

    counts, one = post.predictive("y"), post.predictive("one")
    assert counts.pmf([5, 3, 2]) == pytest.approx(moment(2) / moment(1), rel=1e-4)
    assert counts.pmf([5, 3, 3]) == counts.pmf([11, -1, 0]) == 0
    assert counts.mean().sum() == pytest.approx(10, abs=1e-7)
    assert_array_equal(counts.rvs(5, random_state=0).sum(-1), 10)
    assert one.pmf([0, 1, 2]).sum() == pytest.approx(1, abs=1e-8)


def test_new_shares_that_do_not_sum_to_one_are_an_error():
    with pm.Model():
        pm.Categorical("y", nearly(pm.Beta("t", 2, 2), pm.Data("third", 1 / 3)), observed=[0, 1])
        post = conjmc.posterior()
    with pytest.raises(ValueError, match="invalid `p`"):
        post.predictive("y", {"third": 0.3})


def chance():
    return pm.math.sigmoid(pm.Normal("a"))


def categorical(p):
    pm.Categorical("y", p, observed=[0, 2])


# Each model, with quantiles 0 and 1 as SciPy gives them: for counts, from one below the least.
ENDS = {
    "Poisson": (lambda: pm.Poisson("y", pm.LogNormal("a"), observed=[2, 4]), -1, np.inf),
    "Gamma-Poisson": (
        lambda: pm.Poisson("y", pm.Gamma("b", 2, pm.HalfNormal("a")), observed=3),
        -1,
        np.inf,
    ),
    "Geometric": (lambda: pm.Geometric("y", pm.Beta("a", 2, 2), observed=[2, 4]), 0, np.inf),
    "Binomial": (lambda: pm.Binomial("y", 900, chance(), observed=[20, 24]), -1, 900),
    "Categorical": (lambda: categorical(pm.Dirichlet("p", np.ones(3))), -1, 2),
    "mixed Categorical": (lambda: categorical(nearly(chance(), pt.constant(1 / 3))), -1, 2),
    "Normal": (lambda: pm.Normal("y", 0, pm.HalfNormal("a"), observed=[1, 2]), -np.inf, np.inf),
    "Beta": (lambda: pm.Beta("y", pm.HalfNormal("a"), 2, observed=[0.2, 0.4]), 0, 1),
}


@pytest.mark.parametrize("name", ENDS)
def test_quantiles_0_and_1_are_the_ends_of_the_support(name):
    build, lowest, highest = ENDS[name]
    with pm.Model():
        build()
        y = conjmc.posterior().predictive("y")
    q, expected = np.array([0, 1, 0.3, -0.1, 1.1]), [lowest, highest, y.ppf(0.3), np.nan, np.nan]
    assert_allclose(y.ppf(q), expected, rtol=1e-6)
    assert_allclose(y.isf(1 - q), expected, rtol=1e-6)
    assert y.interval(1) == (lowest, highest)
