"""The collapsed route's log evidence, against integration."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import conjmc
from conjmc.mcmc.search.multistart import SearchResult
from tests import route_models
from tests.oracles import grid_posterior, midpoints, normal_logpdf
from tests.versions import needs_lkj

RNG = np.random.default_rng(0)
Y = RNG.normal(1, [0.5, 1, 2, 3, 1], size=(6, 5))


def noise_by_column(prior=pm.HalfNormal, name=""):
    pm.Normal(f"y{name}", pm.Normal(f"mu{name}", 0, 2), prior(f"sd{name}", shape=5), observed=Y)


def noise_by_column_evidence():
    """Given the mean, the columns are independent."""
    means, sds = midpoints(-3, 5, 200), midpoints(0, 7, 400)
    terms = stats.norm.logpdf(Y[..., None, None], means[:, None], sds).sum(0)
    columns = special.logsumexp(terms + stats.halfnorm.logpdf(sds), axis=-1, b=7 / 400)
    return special.logsumexp(columns.sum(0) + stats.norm.logpdf(means, 0, 2), b=8 / 200)


def assert_evidence(model, expected, seed=0):
    row = conjmc.compare({"it": model}, random_seed=seed).loc["it"]
    assert 0 < row.error <= 0.0125
    assert abs(row.log_evidence - expected) < 4.5 * row.error


def test_parts_on_several_routes_add_up():
    with pm.Model() as model:
        noise_by_column()
        noise_by_column(name="_again")
        pm.Binomial("wins", 9, pm.Beta("p", 1, 1), observed=4)
        pm.Normal("unobserved", model["mu"], model["sd"])
    assert_evidence(model, 2 * noise_by_column_evidence() - np.log(10))


def test_the_seed_decides_the_estimate():
    with pm.Model():
        noise_by_column()
        first, again, other = (conjmc.log_evidence(random_seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first == pytest.approx(noise_by_column_evidence(), abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_every_mode_counts(seed):
    y = np.array([4.0, 1.0, 2.0, 3.0])
    with pm.Model() as model:
        root = pm.Normal("root", [0.2, 3, 3, 0], 1)
        pm.Normal("y", root**2 + pm.Normal("offset", 0, 0.2, shape=4), 0.2, observed=y)

    def alone(y, mean):
        def log_density(x):
            return stats.norm.logpdf(x, mean) + stats.norm.logpdf(y, x**2, 0.08**0.5)

        return grid_posterior(log_density, midpoints(-5, 5, 2000))[0]

    assert_evidence(model, sum(map(alone, y, [0.2, 3, 3, 0])), seed)


@needs_lkj
@pytest.mark.parametrize("size", [3, 4])
def test_the_constants_of_a_covariance_prior(size):
    """The prior's mean of the likelihood."""
    y, count = np.linspace(-1, 1.5, size), 200_000
    with pm.Model() as model:
        sd_dist = pm.Gamma.dist(20, 20)
        chol, *_ = pm.LKJCholeskyCov("chol", n=size, eta=3, sd_dist=sd_dist)
        pm.MvNormal("y", pm.Normal("mu", shape=size), chol=chol, observed=y)
    rng = np.random.default_rng(0)
    # The correlations of a Wishart with 2 eta + n - 1 degrees of freedom are LKJ.
    rows = rng.normal(size=(count, size, 5 + size))
    rows *= rng.gamma(20, 1 / 20, (count, size, 1)) / np.linalg.norm(rows, axis=2, keepdims=True)
    terms = normal_logpdf(y, rows @ rows.mT + np.eye(size))
    assert_evidence(model, special.logsumexp(terms) - np.log(count))


@pytest.mark.parametrize(
    ("prior", "cause"), [(pm.HalfFlat, "improper"), (pm.Normal, "prior of `sd` has no density")]
)
def test_a_prior_without_its_whole_mass_is_refused(prior, cause):
    with pm.Model():
        noise_by_column(prior)
        with pytest.raises(ValueError, match=f"there is no evidence.*{cause}"):
            conjmc.log_evidence()


def test_searches_that_differ_are_refused(monkeypatch):
    monkeypatch.setattr(SearchResult, "settled", False)
    with pm.Model():
        noise_by_column()
        with pytest.raises(conjmc.NotConjugateError, match="different modes of `sd`"):
            conjmc.log_evidence()


@pytest.mark.parametrize("build", [route_models.factors, route_models.mcmc])
def test_a_route_with_no_estimate_says_so(build):
    with pytest.raises(conjmc.NotConjugateError, match="gives no estimate"):
        conjmc.log_evidence(build())
