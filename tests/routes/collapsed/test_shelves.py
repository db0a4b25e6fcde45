"""Mass far out along the log of a scale, where the likelihood is level under a wide prior."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from tests.oracles import midpoints


def share_beyond(log_likelihood, nodes, edge):
    """Under Normal(0, 100), if the likelihood stays as it is at the last node."""
    likelihood, step = np.exp(log_likelihood - log_likelihood.max()), abs(nodes[1] - nodes[0])
    masses = likelihood * stats.norm.pdf(nodes, 0, 100) * step
    far = likelihood[-1] * stats.norm.sf(abs(nodes[-1]), 0, 100)
    return (masses[np.abs(nodes) > edge].sum() + far) / (masses.sum() + far)


def test_a_dispersion_that_may_be_that_of_a_poisson():
    y = np.repeat(np.arange(12), [5, 7, 9, 9, 8, 7, 5, 4, 2, 2, 1, 1])
    with pm.Model() as model:
        mean = pt.exp(pm.Normal("a", 0, 1, shape=4).sum())
        pm.NegativeBinomial("y", mu=mean, alpha=pt.exp(pm.Normal("log_k", 0, 100)), observed=y)
    a, nodes = midpoints(0.6, 2.2, 40)[:, None, None], midpoints(-3, 18, 150)
    fits = stats.nbinom.logpmf(y, np.exp(nodes[:, None]), special.expit(nodes[:, None] - a))
    expected = share_beyond(special.logsumexp(fits.sum(-1) - a[..., 0] ** 2 / 8, axis=0), nodes, 8)
    posterior = conjmc.sample(model=model, random_seed=1, progressbar=False).posterior
    assert expected > 0.05
    assert float((posterior["log_k"] > 8).mean()) == pytest.approx(expected, abs=0.04)


def test_groups_that_may_not_differ():
    y = np.array([1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 8, 9, 11, 14, 16, 5, 3, 2])
    with pm.Model() as model:
        effects = pt.exp(pm.Normal("log_sd", 0, 100)) * pm.Normal("u", shape=20)
        pm.Poisson("y", 5.5 * pt.exp(effects), observed=y)
    nodes, (scores, weights) = -midpoints(-1.5, 12, 300), special.roots_hermitenorm(60)
    rates = 5.5 * np.exp(np.exp(nodes)[:, None, None] * scores)
    fits = np.log(stats.poisson.pmf(y[:, None], rates) @ weights).sum(1)
    posterior = conjmc.sample(model=model, random_seed=1, progressbar=False).posterior
    expected = share_beyond(fits, nodes, 5)
    assert expected > 0.03
    assert float((posterior["log_sd"] < -5).mean()) == pytest.approx(expected, abs=0.025)


def test_a_shelf_that_rounding_hides_is_not_left_out():
    """Beyond a concentration of 1e12 the density is noise, but most of the prior lies there."""
    y = np.repeat(np.arange(1, 10), [2, 3, 6, 9, 10, 9, 6, 3, 2])
    with pm.Model():
        p = pm.math.invlogit(pm.Normal("a", 0, 1, shape=4).sum())
        k = pt.exp(pm.Normal("log_k", 0, 100))
        pm.BetaBinomial("y", n=10, alpha=p * k, beta=(1 - p) * k, observed=y)
        with pytest.raises(conjmc.NotConjugateError, match="`log_k`"):
            conjmc.sample(route="collapsed", random_seed=1, progressbar=False)
