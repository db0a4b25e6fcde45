"""Quadrature with the conjugate part integrated out, against dense algebra and direct sums."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import conjmc
from conjmc import models
from conjmc.gaussian import equations
from tests.oracles import assert_mean, flat_draws, grid_posterior, midpoints, normal_logpdf

RNG = np.random.default_rng(1)
GROUP = np.repeat(np.arange(4), [1, 2, 4, 7])
X = RNG.normal(size=14)
Y = RNG.normal(RNG.normal(1, 1, 4)[GROUP], 0.6)
SAME_GROUP = 1.0 * (GROUP[:, None] == GROUP)
LOGS = midpoints(-16, 2.5, 74), midpoints(-3, 2.5, 55)


def dense_posterior(y, fixed, varying):
    """Of y ~ N(0, fixed + tau^2 varying + sigma^2 I), with standard half-normal tau and sigma."""
    tau, sigma = np.exp(np.meshgrid(*LOGS, indexing="ij"))
    cov = fixed + np.multiply.outer(tau**2, varying) + np.multiply.outer(sigma**2, np.eye(len(y)))
    logps = normal_logpdf(y, cov) + sum(stats.halfnorm.logpdf(s) + np.log(s) for s in (tau, sigma))
    return *grid_posterior(lambda *_: logps, *LOGS), tau, sigma, cov


def centred(y=Y, group=GROUP, scale=1.0, offset=0.0):
    mu, tau = pm.Normal("mu", offset, scale), pm.HalfNormal("tau", scale)
    effect = pm.Normal("effect", mu, tau, shape=(group.max() + 1,))
    sigma = pm.HalfNormal("sigma", scale)
    pm.Normal("y", effect[pm.Data("group", group)], sigma, observed=offset + scale * y)


def noisy(mean):
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=Y)


def not_centred():
    noisy(pm.Normal("mu") + (pm.HalfNormal("tau") * pm.Normal("z", shape=4))[GROUP])


def zero_sum():
    noisy(pm.Normal("mu") + pm.ZeroSumNormal("effect", pm.HalfNormal("tau"), shape=4)[GROUP])


def slopes():
    noisy(pm.Normal("slope", pm.Normal("mu"), pm.HalfNormal("tau"), shape=4)[GROUP] * X)


def group_predictor():
    noisy(pm.Normal("effect", pm.Normal("mu") * np.arange(4), pm.HalfNormal("tau"))[GROUP])


def nested():
    tau = pm.HalfNormal("tau")
    outer = pm.Normal("outer", 0, tau, shape=2)
    noisy(pm.Normal("inner", outer[[0, 0, 1, 1]], tau)[GROUP])


def crossed():
    effect = pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=4)
    noisy(effect[GROUP] + pm.Normal("other", shape=2)[1 * (X > 0)])


def with_dims():
    pm.modelcontext(None).add_coords({"group": list("abcd"), "row": range(14)})
    effect = pmd.Normal("effect", pmd.Normal("mu"), pmd.HalfNormal("tau"), dims="group")
    mean = effect.isel(group=pmd.as_xtensor(GROUP, dims="row"))
    pmd.Normal("y", mean, pmd.HalfNormal("sigma"), observed=pmd.as_xtensor(Y, dims="row"))


def latent_process():
    kernel = pm.HalfNormal("tau") ** 2 * pm.gp.cov.Exponential(1, 0.5)
    noisy(pm.gp.Latent(cov_func=kernel).prior("f", X[:, None], jitter=0))


def marginal_process():
    process = pm.gp.Marginal(cov_func=pm.HalfNormal("tau") ** 2 * pm.gp.cov.Exponential(1, 0.5))
    process.marginal_likelihood("y", X[:, None], Y, sigma=pm.HalfNormal("sigma"), jitter=0)


COVARIANCES = {
    centred: (1, SAME_GROUP),
    not_centred: (1, SAME_GROUP),
    with_dims: (1, SAME_GROUP),
    zero_sum: (1, SAME_GROUP - 1 / 4),
    slopes: (np.outer(X, X), np.outer(X, X) * SAME_GROUP),
    group_predictor: (np.outer(GROUP, GROUP), SAME_GROUP),
    nested: (0, SAME_GROUP + (GROUP[:, None] // 2 == GROUP // 2)),
    crossed: (1.0 * (np.outer(X, X) > 0), SAME_GROUP),
    latent_process: (0, np.exp(-np.abs(X[:, None] - X))),
    marginal_process: (0, np.exp(-np.abs(X[:, None] - X))),
}


@pytest.mark.parametrize("build", COVARIANCES)
def test_gaussian_models_match_dense_algebra(build):
    with pm.Model():
        build()
        post = conjmc.posterior()
    log_evidence, weights, tau, sigma, _ = dense_posterior(Y, *COVARIANCES[build])
    assert post.log_evidence == pytest.approx(log_evidence, abs=1e-4)
    assert post["tau"].mean() == pytest.approx(np.sum(weights * tau), abs=1e-4)
    assert post["sigma"].mean() == pytest.approx(np.sum(weights * sigma), abs=1e-4)


def test_effects_and_predictions_are_mixtures_of_their_conditionals():
    with pm.Model():
        centred()
        post = conjmc.posterior()
    _, weights, tau, sigma, cov = dense_posterior(Y, 1, SAME_GROUP)
    link = 1 + np.multiply.outer(tau**2, GROUP == 0)
    gain = np.linalg.solve(cov, link[..., None])[..., 0]
    mean, variance = gain @ Y, 1 + tau**2 - np.vecdot(gain, link)
    effect, new = stats.norm(mean, variance**0.5), stats.norm(mean, (variance + sigma**2) ** 0.5)

    for found, expected in ((post["effect"], effect), (post.predictive("y", {"group": [0]}), new)):
        assert found.pdf(1.0)[0] == pytest.approx(np.sum(weights * expected.pdf(1)), abs=1e-4)
        assert np.sum(weights * expected.cdf(found.ppf(0.1)[0])) == pytest.approx(0.1, abs=1e-4)
    tree = post.sample(random_seed=0)
    product = flat_draws(tree, "effect")[:, 0] * flat_draws(tree, "tau")
    assert_mean(product, np.sum(weights * mean * tau))
    assert_mean(post["effect"].rvs((4000, 4), random_state=0), post["effect"].mean())


@settings(max_examples=10)
@given(st.lists(st.integers(0, 5), min_size=8, max_size=14), st.integers(0, 100))
def test_any_layout_of_groups(group, seed):
    group, y = np.array(group), np.random.default_rng(seed).normal(size=len(group))
    with pm.Model():
        centred(y, group)
        found = conjmc.log_evidence()
    assert found == pytest.approx(dense_posterior(y, 1, group[:, None] == group)[0], abs=2e-4)


@pytest.mark.parametrize(("scale", "offset"), [(1e8, 0), (1e-8, 0), (1, 1e9)])
def test_units_do_not_matter(scale, offset):
    with pm.Model():
        centred(scale=scale, offset=offset)
        post = conjmc.posterior()
    log_evidence, weights, tau, *_ = dense_posterior(Y, 1, SAME_GROUP)
    assert post.log_evidence + 14 * np.log(scale) == pytest.approx(log_evidence, abs=1e-4)
    assert post["tau"].mean() / scale == pytest.approx(np.sum(weights * tau), abs=1e-4)


def test_missing_observations_are_predicted():
    seen = np.arange(14) != 9
    with pm.Model():
        with pytest.warns(pm.exceptions.ImputationWarning):
            centred(np.where(seen, Y, np.nan))
        post = conjmc.posterior()
    expected = dense_posterior(Y[seen], 1, SAME_GROUP[seen][:, seen])[0]
    assert post.log_evidence == pytest.approx(expected, abs=1e-4)
    assert_mean(flat_draws(post.sample(random_seed=0), "y")[:, 9], post["effect"].mean()[3])


def test_peeling_alike_groups_changes_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(150), rng.choice([0, 1, 2, 5, 30], 150))
    with pm.Model() as model:
        centred(rng.normal(rng.normal(size=150)[group]), group)
    built, prepare = [], equations.SchurComplement
    monkeypatch.setattr(
        equations, "SchurComplement", lambda *parts: built.append(1) or prepare(*parts)
    )
    draws = flat_draws(conjmc.sample(model=model, random_seed=0), "effect")
    peeled = conjmc.log_evidence(model)
    assert built

    monkeypatch.setattr(equations, "_LEAST_ALIKE", 10**6)
    plain = conjmc.posterior(model)
    mean, variance = plain["effect"].stats()
    assert peeled == pytest.approx(plain.log_evidence, abs=1e-6)
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, variance)


def test_curve_fit_integrates_both_precisions():
    model = models.curve_fit(X, Y, 2)
    unit = 2 * (X - X.min()) / np.ptp(X) - 1
    basis = np.polynomial.legendre.legvander(unit, 2) * np.sqrt([1, 3, 5])
    residual = np.linalg.lstsq(basis, Y)[1][0] / (14 - 3)
    scales = 2 / (Y @ Y / np.sum(basis**2)), 20 / residual

    def log_density(*logs):
        alpha, beta = np.exp(logs)
        cov = np.multiply.outer(1 / alpha, basis @ basis.T) + np.multiply.outer(
            1 / beta, np.eye(14)
        )
        priors = stats.gamma.logpdf(alpha, 0.5, 0, scales[0])
        return (
            normal_logpdf(Y, cov)
            + priors
            + stats.gamma.logpdf(beta, 0.05, 0, scales[1])
            + sum(logs)
        )

    expected, _ = grid_posterior(log_density, midpoints(-9, 7, 64), midpoints(-4, 5, 60))
    assert conjmc.log_evidence(model) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("noncentered", [True, False])
def test_bambi_model_matches_dense_algebra(noncentered):
    normal, half = bambi.Prior("Normal", mu=0, sigma=1), bambi.Prior("HalfNormal", sigma=1)
    priors = {"Intercept": normal, "x": normal, "sigma": half}
    priors["1|g"] = bambi.Prior("Normal", mu=0, sigma=half)
    rows = pd.DataFrame({"y": Y, "x": X - X.mean(), "g": pd.Categorical(GROUP)})
    model = bambi.Model("y ~ x + (1|g)", rows, priors=priors, noncentered=noncentered)
    model.build()
    expected = dense_posterior(Y, 1 + np.outer(rows.x, rows.x), SAME_GROUP)[0]
    assert conjmc.log_evidence(model.backend.model) == pytest.approx(expected, abs=1e-4)
    sampled = conjmc.sample(10, model=model.backend.model)["posterior"]
    assert sampled["1|g"].shape == (4, 10, 4)


SUCCESSES, COUNTS = np.array([0, 3, 4, 9, 12]), np.array([[5, 1], [2, 4], [0, 6], [3, 3]])


def beta_by_shapes(a, b):
    pm.Binomial("y", 12, pm.Beta("p", a, b, shape=5), observed=SUCCESSES)
    return lambda a, b: [
        stats.betabinom.logpmf(k, 12, a, b) for k in SUCCESSES
    ], lambda a, b: a / (a + b + 12)


def beta_by_mean(a, b):
    pm.Binomial("y", 12, pm.Beta("p", mu=a / (1 + a), nu=b, shape=5), observed=SUCCESSES)
    return lambda a, b: [
        stats.betabinom.logpmf(k, 12, a * b / (1 + a), b / (1 + a)) for k in SUCCESSES
    ], lambda a, b: a * b / (1 + a) / (b + 12)


def gamma_by_rate(a, b):
    pm.Poisson("y", 2 * pm.Gamma("p", a, b, shape=5), observed=SUCCESSES)
    return lambda a, b: [
        stats.nbinom.logpmf(k, a, b / (b + 2)) for k in SUCCESSES
    ], lambda a, b: a / (b + 2)


def gamma_by_moments(a, b):
    pm.Poisson("y", pm.Gamma("p", mu=a, sigma=b, shape=5), observed=SUCCESSES)
    return lambda a, b: [
        stats.nbinom.logpmf(k, (a / b) ** 2, a / (a + b**2)) for k in SUCCESSES
    ], lambda a, b: a**2 / (a + b**2)


def dirichlet(a, b):
    pm.Multinomial("y", 6, pm.Dirichlet("p", pt.stack([a, b]), shape=(4, 2)), observed=COUNTS)
    return lambda a, b: [
        stats.betabinom.logpmf(k, 6, a, b) for k, _ in COUNTS
    ], lambda a, b: (a + 5) / (a + b + 6)


@pytest.mark.parametrize(
    "build", [beta_by_shapes, beta_by_mean, gamma_by_rate, gamma_by_moments, dirichlet]
)
def test_count_hierarchies_match_their_compound_distributions(build):
    """Each builder gives the compound's log pmfs, and the conditional mean of the first p."""
    with pm.Model():
        log_pmfs, first_mean = build(pm.LogNormal("a"), pm.LogNormal("b"))
        post = conjmc.posterior()
    logs = midpoints(-7, 7, 140)
    log_evidence, weights = grid_posterior(
        lambda *u: sum(log_pmfs(*np.exp(u))) + sum(stats.norm.logpdf(u)), logs, logs
    )
    mean = np.sum(weights * first_mean(np.exp(logs)[:, None], np.exp(logs)))
    assert post.log_evidence == pytest.approx(log_evidence, abs=1e-5)
    assert post["p"].mean().flat[0] == pytest.approx(mean, abs=1e-5)
    assert_mean(flat_draws(post.sample(random_seed=0), "p"), post["p"].mean())
    assert 0 < post.summary().filter(regex=r"^p\[", axis=0)["eti89_ub"].min() < np.inf


def test_vector_predictive_sums_to_one():
    with pm.Model():
        dirichlet(pm.LogNormal("a"), pm.LogNormal("b"))
        post = conjmc.posterior()
    predictive, first = post.predictive("y"), np.arange(7)
    masses = np.array([predictive.pmf([k, 6 - k]) for k in first])
    assert_allclose(masses.sum(0), 1)
    assert_allclose(first @ masses, 6 * post["p"].mean()[:, 0], rtol=1e-6)
    assert_mean(predictive.rvs((2000, 4), random_state=0), predictive.mean())


def test_switchpoint_is_summed_exactly():
    counts, time = np.array([5, 4, 6, 3, 1, 2, 0, 1]), np.arange(8)
    with pm.Model():
        rates = pm.Exponential("early", 1), pm.Exponential("late", 1)
        pm.Poisson("y", pt.switch(time < pm.DiscreteUniform("k", 0, 7), *rates), observed=counts)
        post = conjmc.posterior()
    before = np.cumsum(counts) - counts
    sides = (before, time), (counts.sum() - before, 8 - time)
    logs = sum(special.gammaln(total + 1) - (total + 1) * np.log1p(n) for total, n in sides)
    logs -= special.gammaln(counts + 1).sum() + np.log(8)
    assert post.log_evidence == pytest.approx(special.logsumexp(logs), abs=1e-9)
    assert_allclose(post["k"].pmf(time), special.softmax(logs), atol=1e-12)
    assert post["early"].mean() == pytest.approx(
        special.softmax(logs) @ ((before + 1) / (time + 1))
    )
    draws = flat_draws(post.sample(random_seed=0), "k")
    assert draws.dtype == np.int64
    assert_mean(draws, special.softmax(logs) @ time)


def test_an_indicator_beside_continuous_scalars_weighs_two_models():
    with pm.Model():
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=4)
        noisy(pm.Bernoulli("used", 0.3) * pm.Normal("mu") + effect[GROUP])
        post = conjmc.posterior()
    logs = np.log([0.7, 0.3]) + [dense_posterior(Y, used, SAME_GROUP)[0] for used in (0, 1)]
    assert post.log_evidence == pytest.approx(special.logsumexp(logs), abs=1e-4)
    assert post["used"].mean() == pytest.approx(special.softmax(logs)[1], abs=1e-4)


def test_values_that_the_data_rules_out_get_no_mass():
    with pm.Model():
        pm.Binomial("y", pm.DiscreteUniform("n", 1, 12), pm.Beta("p", 2, 2), observed=5)
        post = conjmc.posterior()
    masses = stats.betabinom.pmf(5, np.arange(1, 13), 2, 2) / 12
    assert post.log_evidence == pytest.approx(np.log(masses.sum()))
    assert_allclose(post["n"].pmf(np.arange(1, 13)), masses / masses.sum(), atol=1e-12)


def test_plan_and_posterior_say_what_is_given():
    with pm.Model():
        centred()
        plan, post = conjmc.explain(), conjmc.posterior()
    assert plan.treatments["tau"].startswith("quadrature")
    assert plan.treatments["effect"].startswith("integrated out")
    assert post.parameters == {
        "tau, sigma": {"family": "Quadrature"},
        "mu, effect": {"family": "MvNormal", "given": "tau, sigma"},
    }
