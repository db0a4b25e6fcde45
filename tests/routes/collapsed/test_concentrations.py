"""Far out, PyMC's overdispersed densities are rounding alone, which a search must not climb."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import conjmc
from tests.routes.mixture.test_enumerated import assert_mean

RNG = np.random.default_rng(0)
COUNTS = RNG.multinomial(50, RNG.dirichlet([2.7, 1.8, 1.2, 0.9], 10))


def beta_binomial(a):
    pm.BetaBinomial("y", n=50, alpha=a, beta=a.sum() - a, observed=COUNTS)


def beta_binomial_logp(a):
    return stats.betabinom.logpmf(COUNTS, 50, a, a.sum(-1, keepdims=True) - a).sum((1, 2))


@pytest.mark.parametrize(
    ("observe", "logp"),
    [
        (beta_binomial, beta_binomial_logp),
        (
            lambda a: pm.DirichletMultinomial("y", 50, a, observed=COUNTS),
            lambda a: stats.dirichlet_multinomial.logpmf(COUNTS, a, 50).sum(1),
        ),
    ],
    ids=["beta-binomial", "dirichlet-multinomial"],
)
def test_an_unknown_concentration_beside_importance_sampling(observe, logp):
    with pm.Model() as model:
        observe(pm.Dirichlet("p", np.ones(4)) * pm.LogNormal("k", 1, 1))
    options = {"route": "collapsed", "random_seed": 0, "progressbar": False}
    posterior = conjmc.sample(model=model, **options).posterior

    rng, proposal = np.random.default_rng(1), stats.dirichlet(COUNTS.sum(0) / 12)
    p, log_k = proposal.rvs(60_000, rng), rng.normal(2, 0.5, 60_000)
    logps = logp((p * np.exp(log_k)[:, None])[:, None]) + stats.norm.logpdf(log_k, 1, 1)
    weights = special.softmax(logps - proposal.logpdf(p.T) - stats.norm.logpdf(log_k, 2, 0.5))
    assert_mean(posterior["p"], weights @ p)
    assert_mean(np.log(posterior["k"]), weights @ log_k)
