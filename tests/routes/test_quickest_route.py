"""Models on which the first route that could take them would be slower than `pm.sample`."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from conjmc.errors import Kind
from conjmc.gaussian import varying
from conjmc.graph.read.pymc_model import read_model
from conjmc.mcmc.search import multistart
from conjmc.plan import Planner
from tests.oracles import assert_mean, flat_draws, midpoints

QUIET = {"progressbar": False, "quiet": True, "random_seed": 0}


@pytest.mark.parametrize("signal", [0, 2])
def test_a_centred_lasso_agrees_with_integration(signal):
    """With a coefficient for each pair of rows, they are independent given their scale."""
    y = np.random.default_rng(0).normal(signal * (np.arange(12) < 3), size=(2, 12))
    with pm.Model():
        w = pm.Laplace("w", 0, pm.HalfNormal("b"), shape=12)
        # A contrast within the pairs can be integrated out, and does not bear on the rest.
        pm.Normal("y", w + pm.Normal("contrast") * np.array([[1], [-1]]), observed=y)
        tree = conjmc.sample(**QUIET)
    assert tree["posterior"].attrs["conjmc_route"] == "nearly_conjugate"
    b = midpoints(0, 5, 250)
    w = b[:, None] * stats.laplace.ppf(midpoints(0, 1, 2000))
    likelihoods = stats.norm.pdf(np.sqrt(2) * (y.mean(0)[:, None, None] - w))
    shares = special.softmax(stats.halfnorm.logpdf(b) + np.log(likelihoods.sum(-1)).sum(0))
    assert_mean(flat_draws(tree, "b"), shares @ b, errors=7)
    assert_mean(flat_draws(tree, "w"), (likelihoods * w).sum(-1) / likelihoods.sum(-1) @ shares, 7)


def test_a_lasso_that_can_fit_exactly_is_not_guided():
    x = np.random.default_rng(0).normal(size=(8, 10))
    with pm.Model() as model:
        w = pm.Laplace("w", 0, pm.HalfCauchy("b", 1), shape=10)
        pm.Normal("y", pm.Normal("intercept") + x @ w, pm.HalfNormal("sigma"), observed=x[:, 0])
    assert Planner(read_model(model), is_for_draws=True).draft.route == "collapsed"


def test_no_chain_is_started_at_an_exact_fit():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(8, 10))
    y = rng.normal(x[:, :2].sum(1), size=(2, 8))[1]
    with pm.Model() as model:
        w = pm.Laplace("w", 0, pm.HalfCauchy("b", 1), shape=10)
        pm.Normal("y", x @ w, pm.HalfNormal("sigma"), observed=y)
    plan = Planner(read_model(model), is_for_draws=True).checked(np.random.default_rng(2))
    assert not [x for modes in plan.context.rivals for x in modes if x["sigma"] < 1e-14]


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
    logp = sum(
        stats.laplace_asymmetric.logpdf(v, 2, a + c * u, 1 / b) for u, v in zip(x, y, strict=True)
    )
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


@pytest.mark.parametrize(("shape", "words"), [((3, 10), "mirror images"), (30, "the work of NUTS")])
def test_factors_that_gibbs_declines_are_handed_over_with_no_search(shape, words, monkeypatch):
    monkeypatch.delattr(multistart._Searches, "start_from_prior")
    y = np.random.default_rng(0).normal(size=(200, 10))
    with pm.Model():
        mean = pm.Normal("z", shape=(200, 3)) @ pm.Laplace("w", 0, 1, shape=shape).reshape((3, 10))
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert explanation.refusals[0].kind is Kind.TOO_EXPENSIVE
    assert words in explanation.refusals[0].reason


@pytest.mark.parametrize("activation", [pt.tanh, lambda x: pt.maximum(x, 0)])
def test_a_network_is_handed_over_with_no_search(activation, monkeypatch):
    monkeypatch.delattr(multistart._Searches, "start_from_prior")
    x = np.random.default_rng(0).normal(size=(50, 2))
    with pm.Model():
        logit = activation(x @ pm.Normal("inner", shape=(2, 5))) @ pm.Normal("outer", shape=5)
        pm.Bernoulli("y", logit_p=logit, observed=x[:, 0] > 0)
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert "hidden layer of `inner`" in explanation.refusals[0].reason


def test_units_with_known_weights_are_no_network():
    x = np.random.default_rng(0).normal(size=(50, 3))
    with pm.Model() as model:
        mean = pt.tanh(x @ pm.Normal("inner", shape=(3, 5))) @ np.arange(5)
        pm.Logistic("y", mean, observed=x[:, 0])
    assert Planner(read_model(model), is_for_draws=True).draft.route == "collapsed"


def test_a_process_on_a_large_grid_is_handed_over_before_its_rows_are_made(monkeypatch):
    monkeypatch.delattr(varying.VaryingBlock, "__init__")
    x = np.linspace(0, 5, 40)[:, None]
    with pm.Model():
        kernels = [pm.gp.cov.Matern32(1, pm.Gamma(name, 2, 2)) for name in "ab"]
        f = pm.gp.LatentKron(cov_funcs=kernels).prior("f", Xs=[x, x])
        pm.Normal("y", f, (1 + x + x.T).ravel(), observed=np.sin(x + x.T).ravel())
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert "over 1,300 rows and columns" in str(explanation)


def test_rounding_at_a_huge_concentration_makes_no_false_mode():
    """Geometric counts with Beta chances, in log-gamma functions that cancel as `kappa` grows."""
    rng = np.random.default_rng(0)
    y = rng.geometric(rng.beta(4, 4, 200)) - 1
    with pm.Model():
        phi, kappa = pm.Uniform("phi"), pm.Pareto("kappa", 1, 1)
        a, b = phi * kappa, (1 - phi) * kappa
        ratio = pt.gammaln(a + 1) - pt.gammaln(a) + pt.gammaln(b + y) - pt.gammaln(b)
        pm.Potential("y", ratio + pt.gammaln(kappa) - pt.gammaln(kappa + y + 1))
        tree = conjmc.sample(**QUIET)
    assert tree["posterior"].attrs["conjmc_route"] != "mcmc"
    phi, inverse = np.meshgrid(midpoints(0, 1, 200), midpoints(0, 1, 400))  # a flat prior
    logp = len(y) * np.log(phi)
    for step in range(y.max() + 1):
        logp += np.sum(y > step) * np.log(1 - phi + step * inverse)
        logp -= np.sum(y >= step) * np.log1p(step * inverse)
    assert_mean(1 / flat_draws(tree, "kappa"), np.sum(special.softmax(logp) * inverse), errors=7)


def conflicting_lasso(location):
    """Either the coefficients' scale is far past its prior, or the noise takes up all the data."""
    rng = np.random.default_rng(0)
    y = rng.laplace(0, 30, 12) + rng.normal(size=(2, 12))
    with pm.Model() as model:
        w = pm.Laplace("w", 0, pm.LogNormal("b", location, 0.3), shape=12)
        pm.Normal("y", w, pm.HalfNormal("sigma", 200), observed=y)
    return model, y


def test_a_lasso_finds_the_mode_in_which_all_is_noise():
    """By integration the other mode has no mass, and in this one the coefficients are all but 0."""
    model, y = conflicting_lasso(-1.0)
    tree, sigma = conjmc.sample(model=model, **QUIET), midpoints(10, 200, 1000)
    logps = stats.norm.logpdf(y.reshape(-1, 1), 0, sigma).sum(0) - sigma**2 / 80_000
    assert_mean(flat_draws(tree, "sigma"), special.softmax(logps) @ sigma, errors=7)


@pytest.mark.parametrize("location", [0.25, 0.4])
def test_a_lasso_with_two_modes_of_weight_is_handed_over(location):
    """By integration the mode in which all is noise has 80% of the mass, or 7%."""
    explanation = conjmc.explain(conflicting_lasso(location)[0])
    assert explanation.route == "mcmc"
    assert "several modes" in repr(explanation)


def test_a_collapsed_lasso_finds_the_mode_in_which_the_data_overrules_the_priors():
    rng = np.random.default_rng(0)
    y = rng.laplace(0, 30, 4) + rng.normal(size=(4, 4))
    with pm.Model():
        w = pm.Laplace("w", 0, pm.LogNormal("b", -0.3, 0.3), shape=4)
        pm.Normal("y", w, pm.InverseGamma("variance", 1, 1) ** 0.5, observed=y)
        tree = conjmc.sample(route="collapsed", **QUIET)
    assert np.mean(flat_draws(tree, "variance") < 25) > 0.98  # by integration, over 0.999
