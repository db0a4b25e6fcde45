"""Mass that a Gaussian at the mode gives no hint of, and whose loss no diagnostic would show."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import conjmc
from tests.oracles import flat_draws, midpoints

QUIET = {"progressbar": False, "quiet": True, "random_seed": 0, "route": "collapsed"}


def lasso_logps(y, b, sigma):
    """The log likelihood on a grid, with each column's Laplace coefficient integrated out."""
    means, sd = y.mean(0)[:, None, None], sigma / np.sqrt(len(y))
    sides = [m / b + special.log_ndtr(-m / sd - sd / b) for m in (means, -means)]
    between = np.logaddexp(*sides) + (sd / b) ** 2 / 2 - np.log(b)
    within = np.sum((y - y.mean(0)) ** 2) / 2 / sigma**2 + (y.size - y.shape[1]) * np.log(sigma)
    return between.sum(0) - within


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (lambda: pm.LogNormal("b", -1.06, 0.3), stats.lognorm(0.3, scale=np.exp(-1.06))),
        (lambda: pm.HalfNormal("b", 0.57), stats.halfnorm(scale=0.57)),
    ],
    ids=["mode", "funnel"],
)
def test_a_lasso_keeps_the_minor_mode_in_which_all_is_noise(prior, density):
    rng = np.random.default_rng(0)
    y = rng.laplace(0, 30, 6) + rng.normal(size=(4, 6))
    b, sigma = np.exp(midpoints(-6, 4, 200))[:, None], np.exp(midpoints(-2, 5, 200))
    logps = lasso_logps(y, b, sigma) + density.logpdf(b) + np.log(b)
    logps += stats.invgamma.logpdf(sigma**2, 1) + 2 * np.log(sigma)
    share = special.softmax(logps)[:, sigma > 5].sum()
    assert 0.01 < share < 0.2
    with pm.Model():
        w = pm.Laplace("w", 0, prior(), shape=6)
        pm.Normal("y", w, pm.InverseGamma("variance", 1, 1) ** 0.5, observed=y)
        tree = conjmc.sample(draws=5000, **QUIET)
    assert np.mean(flat_draws(tree, "variance") > 25) == pytest.approx(share, rel=0.35)


def test_the_ridge_of_a_truncated_normal_is_followed_to_its_end():
    """Far below the bound it is an exponential, which fits these rows not much worse."""
    y = stats.truncnorm.rvs(-0.8, np.inf, 0.8, size=150, random_state=1)
    mu, sigma = midpoints(-200, 3, 2000)[:, None], np.exp(midpoints(-1, 3, 400))
    logps = -(y.var() + (y.mean() - mu) ** 2) / 2 / sigma**2 - special.log_ndtr(mu / sigma)
    logps = len(y) * (logps - np.log(sigma)) + np.log(sigma) - sigma**2 / 200 - mu**2 / 5000
    masses = special.softmax(logps).sum(1)
    with pm.Model():
        centre, scale = pm.Normal("mu", 0, 50), pm.HalfNormal("sigma", 10)
        pm.TruncatedNormal("y", centre, scale, lower=0, observed=y)
        tree = conjmc.sample(draws=10_000, **QUIET)
    far = masses[mu[:, 0] < -20].sum()
    assert np.mean(flat_draws(tree, "mu") < -20) == pytest.approx(far, rel=0.5)


def test_a_ridge_that_costs_too_much_to_follow_is_not_left_out(monkeypatch):
    monkeypatch.setattr("conjmc.routes.collapsed.tail_coverage._RIDGE_WORK", 0)
    y = stats.truncnorm.rvs(-0.8, np.inf, 0.8, size=150, random_state=1)
    with pm.Model() as model:
        centre, scale = pm.Normal("mu", 0, 50), pm.HalfNormal("sigma", 10)
        pm.TruncatedNormal("y", centre, scale, lower=0, observed=y)
    with pytest.raises(conjmc.NotConjugateError, match="does not mix"):
        conjmc.sample(model=model, **QUIET)
