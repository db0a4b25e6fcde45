"""Faults that `random_models` found, each reduced to its kind and held to the right value."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import conjmc
from conjmc.mcmc.search.modes import Mode, find_modes
from tests.oracles import grid_posterior, midpoints
from tests.random_models.links import recipes as links


@pytest.mark.parametrize("variances", [[9.0], [9.0, 0.25, 4.0]], ids=["shared", "each"])
def test_mv_normal_of_one_element(variances):
    y, variances = np.array([1.0, 2.0, -0.5]), np.array(variances)
    with pm.Model():
        x = pm.MvNormal("x", mu=[2.0], cov=[[16.0]])
        pm.MvNormal("y", x, cov=variances[:, None, None], observed=y[:, None])
        post = conjmc.posterior()
    cov = 16 + variances * np.eye(3)
    assert post.route == "exact"
    assert_allclose(post.log_evidence, stats.multivariate_normal.logpdf(y, np.full(3, 2), cov))
    assert_allclose(post["x"].mean(), 2 + 16 * np.linalg.solve(cov, y - 2).sum())


@pytest.mark.parametrize("depth", [18.0, 21.0, 24.0])
def test_a_clip_deep_in_the_tail_leaves_the_mean_finite(depth):
    """Given `s`, the mean of `x` is the same but for values of `s` that have next to no mass."""
    with pm.Model():
        s = pm.Normal("s")
        x = pm.Normal("x", 0, 1)
        pm.Normal("y", x, 1 + pm.math.maximum(s - np.sqrt(2 * depth), 0), observed=3.0)
        post = conjmc.posterior()
    assert_allclose([post["x"].mean(), post["x"].std()], [1.5, np.sqrt(0.5)], rtol=1e-6)


@pytest.mark.parametrize("centre", [1.0, 0.6, 0.3])
def test_a_lesser_mode_within_the_reach_of_a_wide_one(centre):
    """The data fixes `a * b`, so `b` has a mode on each side of a narrow valley at zero."""
    with pm.Model():
        a, b = pm.Normal("a", 1, 1), pm.Normal("b", centre, 0.3)
        pm.Normal("y", a * b, 0.001, observed=0.8)
        post = conjmc.posterior()

    def log_density(b):
        return stats.norm.logpdf(b, centre, 0.3) + stats.norm.logpdf(0.8, b, np.hypot(b, 0.001))

    nodes = midpoints(-4, 5, 20_000)
    log_evidence, weights = grid_posterior(log_density, nodes)
    assert_allclose(post.log_evidence, log_evidence, atol=1e-6)
    assert_allclose(post["b"].mean(), weights @ nodes, atol=1e-5)
    assert_allclose(post["b"].cdf(0), weights[nodes < 0].sum(), atol=1e-5)


@np.errstate(all="ignore")
def test_a_mode_found_from_far_below_keeps_its_true_logp():
    def log_density(points):
        [u] = points.T
        return -400 - np.exp(-2 * u) - np.abs(u)

    starts = [
        Mode(u, np.array([[0.002]]), log_density(u[None])[0]) for u in np.array([[0.2], [-79]])
    ]
    modes = find_modes(log_density, starts)
    assert_allclose(modes[0].centre, np.log(2) / 2, atol=0.1)
    for mode in modes:
        assert_allclose(mode.logp, log_density(mode.centre[None]))


def test_a_spread_of_unknown_form_and_shape():
    y, weights = np.array([0.3, -1.2, 2.0]), np.array([1.0, 2.0, 0.5])
    with pm.Model():
        sigma = pm.math.cumprod(pm.Data("weights", weights) * pm.LogNormal("s", 0, 0.3))
        pm.Normal("y", 0, sigma, observed=y)
        post = conjmc.posterior()

    def log_density(s):
        sigma = np.cumprod(weights * s[:, None], axis=1)
        return stats.lognorm.logpdf(s, 0.3) + stats.norm.logpdf(y, 0, sigma).sum(1)

    assert_allclose(post.log_evidence, grid_posterior(log_density, midpoints(0, 9, 4000))[0], 1e-6)


def test_a_sharp_conditional_under_three_scalars_has_a_smooth_cdf():
    """The data fixes `scale * z`, so `z` moves by many of its own sds from node to node."""
    with pm.Model():
        scale, z = pm.LogNormal("scale", 0, 0.5), pm.Normal("z")
        others = pm.math.tanh(pm.StudentT("u", nu=30) + pm.StudentT("v", nu=30))
        pm.Normal("y", scale * z + 1e-6 * others, 0.01, observed=1.0)
        post = conjmc.posterior()

    def log_density(s):
        return stats.lognorm.logpdf(s, 0.5) + stats.norm.logpdf(1, 0, np.hypot(s, 0.01))

    s, points = midpoints(0, 15, 20_000), np.linspace(0.5, 1.5, 11)
    variance = s**2 + 0.01**2
    given = stats.norm.cdf(points[:, None], s / variance, 0.01 / np.sqrt(variance))
    assert_allclose(post["z"].cdf(points), given @ grid_posterior(log_density, s)[1], atol=2e-3)


@np.errstate(all="ignore")
def test_an_optimiser_is_not_merged_into_a_lower_mode():
    def log_density(points):
        [u] = points.T
        return -(u**2) / 50 + 20 * (np.abs(u - 1) < 0.02)

    lower = Mode(np.zeros(1), np.array([[5.0]]), 0.0)
    start = Mode(np.ones(1), np.array([[50.0]]), log_density(np.ones((1, 1)))[0])
    assert max(mode.logp for mode in find_modes(log_density, [start], known=[lower])) > 19


@pytest.mark.parametrize("seed", [1, 5])
def test_rows_of_negative_curvature_do_not_cut_off_the_tail_of_a_spread(seed):
    """A zero may be inflated or have a low rate, so its log likelihood is not concave."""
    y = np.append(np.zeros(15, dtype=int), [1, 1, 1, 2, 3])
    with pm.Model():
        spread = pm.InverseGamma("spread", 1, 0.5)
        rate = pm.math.exp(pm.Normal("level", 0, 2.5) + spread * pm.Normal("z", shape=20))
        pm.ZeroInflatedPoisson("y", psi=pm.Beta("psi", 2, 2), mu=rate, observed=y)
        draws = conjmc.sample(3000, route="nearly_conjugate", random_seed=seed, progressbar=False)

    level, psi, logs = midpoints(-9, 4, 40), midpoints(0, 1, 15), midpoints(-3.2, 3.2, 48)
    z = midpoints(-5, 5, 200)
    rates = np.exp(np.minimum(level[:, None, None] + np.exp(logs)[:, None] * z, 20))
    logp = stats.norm.logpdf(level, 0, 2.5)[:, None] + stats.beta.logpdf(psi, 2, 2)[:, None, None]
    logp = logp + stats.invgamma.logpdf(np.exp(logs), 1, scale=0.5) + logs
    for count, rows in zip(*np.unique(y, return_counts=True), strict=True):
        chance = stats.poisson.pmf(count, rates) @ special.softmax(-(z**2) / 2)
        logp += rows * np.log(psi[:, None, None] * chance + (1 - psi[:, None, None]) * (count == 0))
    expected = special.softmax(logp).sum((0, 1))[logs > 0.8].sum()
    found = float((np.log(draws["posterior"]["spread"]) > 0.8).mean())
    assert found == pytest.approx(expected, rel=0.35)


def test_a_guide_whose_curvature_is_clipped_does_not_stray_from_all_mass():
    """Counts that are all zero, under wide priors. Nothing stops the pull of their slopes."""
    model = links.generate(20724).model
    with pytest.raises(conjmc.NotConjugateError, match="fails where it may have mass"):
        conjmc.sample(model=model, route="nearly_conjugate", random_seed=1, progressbar=False)
