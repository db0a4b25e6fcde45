"""Factor models of counts and ratings where the guard does not look: in tails and on bounds."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from conjmc.errors import Kind
from conjmc.graph.read.pymc_model import read_model
from conjmc.likelihoods.table import TableLikelihood
from conjmc.routes.factor.read.component import read_factor_model
from tests.routes.factor.stein import MAX_ERROR, stein_error
from tests.routes.factor.test_mixed_factors import (
    COUNTS,
    QUICK,
    RATINGS,
    YES,
    D,
    normal,
    predictor,
    product,
)


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("power", [1, -2])
def test_a_negative_binomial_tends_to_a_poisson(power, is_rounded):
    rng, rows = np.random.default_rng(0), 3000
    design = np.stack([rng.normal(size=rows), np.ones(rows)])
    loadings = np.array([[0.5, 1.0], [-0.3, 0.0]])
    y = rng.poisson(mu := np.exp(loadings @ design).T)
    with pm.Model() as model:
        rate = pt.exp(normal("z", rows, 1) * normal("w", 2) + normal("offset", 2))
        pm.NegativeBinomial("y", mu=rate, alpha=pm.HalfCauchy("x", 1) ** power, observed=y)
    families = read_factor_model(read_model(model)).items.likelihood.families
    likelihood = TableLikelihood(families, rows, is_rounded)

    logs = np.array([2.0, 5, 9, 12, 15, 18, 22, 30, 60, 300])
    found = likelihood.by_item(
        np.tile(loadings, (len(logs), 1, 1)),
        np.tile(design, (len(logs), 1, 1)).astype(likelihood.dtype),
        np.stack([0 * logs, logs / power], axis=1),
        True,
    )[0]
    poisson = stats.poisson(mu)
    expected = np.array(
        [
            (stats.nbinom(n, n / (n + mu)) if n < 1e8 else poisson).logpmf(y).sum(0)
            for n in np.exp(logs)
        ]
    )
    np.testing.assert_allclose(found - found[0], expected - expected[0], atol=0.02)


def test_a_dispersion_that_starts_on_the_bound_of_its_prior():
    """The reference is importance sampling from the prior."""
    y, rng, count = COUNTS[:3, :2], np.random.default_rng(0), 200_000
    with pm.Model():
        rate = pt.exp(normal("z", 3, 1) * normal("w", 2))
        pm.NegativeBinomial("y", mu=rate, alpha=pm.Uniform("alpha", shape=2), observed=y)
        draws = conjmc.sample(200, tune=50, route="gibbs", **QUICK).posterior["alpha"]
    alpha = rng.random((count, 1, 2))
    mu = np.exp(rng.normal(size=(count, 3, 1)) * rng.normal(size=(count, 1, 2)))
    weights = special.softmax(stats.nbinom.logpmf(y, alpha, alpha / (alpha + mu)).sum((1, 2)))
    np.testing.assert_allclose(draws.mean(("chain", "draw")), weights @ alpha[:, 0], atol=0.06)


def bounded_cutpoints():
    cutpoints = pm.Uniform("c", [-3, -0.5, 0.5], [-0.5, 0.5, 3], shape=(D, 3))
    pm.OrderedLogistic("y", product(), cutpoints, observed=RATINGS)


WALLS = {
    "the bounds on the cutpoints `c`": bounded_cutpoints,
    "a probability that may pass 1": lambda: pm.Bernoulli(
        "y", pt.exp(predictor() / 2 - 3), observed=YES
    ),
}


@pytest.mark.parametrize("cause", WALLS)
def test_walls_that_the_steps_would_stall_against(cause):
    with pm.Model():
        WALLS[cause]()
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert any(cause in str(x) and x.kind is Kind.UNSUPPORTED for x in explanation.refusals)


def test_a_small_table_keeps_its_evidence():
    """Given the loadings, all the cells are jointly normal."""
    y, grid = np.random.default_rng(0).normal(size=(5, 2)), np.linspace(-5, 5, 81)
    with pm.Model():
        pm.Normal("y", normal("z", 5, 1) * normal("w", 2) + pm.Normal("mu"), 1, observed=y)
        found = conjmc.log_evidence()
    w = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2)
    cov = np.kron(np.eye(5)[None], w[:, :, None] * w[:, None]) + np.eye(10) + 1
    squares = np.linalg.solve(cov, y.ravel()) @ y.ravel()
    logp = stats.norm.logpdf(w).sum(1) - (squares + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2
    assert found == pytest.approx(special.logsumexp(logp) + 2 * np.log(0.125), abs=1e-3)


@pytest.mark.parametrize("offsets", [(), (D,)])
def test_a_shared_slope_on_a_year(offsets):
    year = np.random.default_rng(0).integers(2018, 2021, (len(COUNTS), 1))
    with pm.Model() as model:
        trend = pm.Normal("offset", 0, 1000, shape=offsets) + pm.Normal("slope") * year
        pm.Poisson("y", pt.exp(product() + trend), observed=COUNTS)
        tree = conjmc.sample(400, tune=50, route="gibbs", **QUICK)
    assert stein_error(model, tree) < MAX_ERROR
    # By the Poisson's information, the counts alone leave the slope this wide.
    least = 1 / np.sqrt(COUNTS.sum() * year.var())
    assert tree.posterior["slope"].std("draw").min() > 0.8 * least
