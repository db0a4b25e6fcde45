"""Models on which the first route that could take them would be slower than `pm.sample`."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import conjmc
from conjmc.errors import Kind
from conjmc.mcmc.search import multistart
from tests.oracles import assert_mean, flat_draws, midpoints

QUIET = {"progressbar": False, "quiet": True, "random_seed": 0}


@pytest.mark.parametrize("signal", [0, 2])
def test_a_centred_lasso_agrees_with_integration(signal):
    """With a coefficient for each row, they are independent given their scale."""
    y = np.random.default_rng(0).normal(signal * (np.arange(12) < 3))
    with pm.Model():
        pm.Normal("y", pm.Laplace("w", 0, pm.HalfNormal("b"), shape=12), observed=y)
        tree = conjmc.sample(**QUIET)
    assert tree["posterior"].attrs["conjmc_route"] == "nearly_conjugate"
    b = midpoints(0, 5, 500)
    w = b[:, None] * stats.laplace.ppf(midpoints(0, 1, 2000))
    likelihoods = stats.norm.pdf(y[:, None, None] - w)
    shares = special.softmax(stats.halfnorm.logpdf(b) + np.log(likelihoods.sum(-1)).sum(0))
    assert_mean(flat_draws(tree, "b"), shares @ b, errors=7)
    assert_mean(flat_draws(tree, "w"), (likelihoods * w).sum(-1) / likelihoods.sum(-1) @ shares, 7)


def test_a_quantile_regression_agrees_with_integration():
    rng = np.random.default_rng(0)
    y = rng.normal(x := rng.normal(size=30))
    with pm.Model():
        mean = pm.Normal("a") + pm.Normal("c") * x
        pm.AsymmetricLaplace("y", mu=mean, b=pm.HalfNormal("b", 3), kappa=2, observed=y)
        tree = conjmc.sample(**QUIET)
    assert tree["posterior"].attrs["conjmc_route"] == "nearly_conjugate"
    axes = midpoints(-1, 2.5, 60), midpoints(-1, 3, 60), midpoints(0.4, 4, 40)
    a, c, b = grid = np.meshgrid(*axes)
    logp = sum(stats.laplace_asymmetric.logpdf(v, 2, a + c * u, 1 / b) for u, v in zip(x, y, strict=True))
    shares = special.softmax(logp - (a**2 + c**2 + b**2 / 9) / 2)
    for name, values in zip("acb", grid, strict=True):
        assert_mean(flat_draws(tree, name), np.sum(shares * values), errors=7)


def test_two_scalars_that_a_grid_does_not_resolve_get_a_sampler_of_ours():
    y = np.random.default_rng(0).uniform(1, 4, 20)
    with pm.Model():
        pm.Uniform("y", pm.Uniform("lower", -2, 2), pm.Uniform("upper", 3, 7), observed=y)
        tree = conjmc.sample(**QUIET)
    assert tree["posterior"].attrs["conjmc_route"] == "collapsed"
    lower, upper = np.meshgrid(midpoints(-2, y.min(), 600), midpoints(y.max(), 7, 600))
    shares = special.softmax(-len(y) * np.log(upper - lower))
    assert_mean(flat_draws(tree, "upper"), np.sum(shares * upper), errors=7)


@pytest.mark.parametrize(
    ("rows", "columns", "factors", "words"),
    [(30, 8, 2, "mirror images"), (4000, 39, 1, "times the work of NUTS")],
)
def test_factors_that_gibbs_declines_are_handed_over_with_no_search(
    rows, columns, factors, words, monkeypatch
):
    monkeypatch.delattr(multistart._Searches, "start_from_prior")
    y = np.random.default_rng(0).normal(size=(rows, columns))
    with pm.Model():
        mean = pm.Normal("z", shape=(rows, factors)) @ pm.Laplace("w", 0, 1, shape=(factors, columns))
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert explanation.refusals[0].kind is Kind.TOO_EXPENSIVE
    assert words in explanation.refusals[0].reason
