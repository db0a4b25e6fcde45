"""The moves that carry scales along with scores and loadings, against independent draws.

The expansion must keep the prior as it is, since the likelihood cannot see it. A whole sweep must
keep the posterior, which on a tiny table is had by weighting draws from the prior.
"""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from conjmc.graph.read.pymc_model import read_model
from conjmc.plan import Planner
from conjmc.routes.factor.kernels import collapse
from conjmc.routes.factor.kernels.conditionals import Conditionals
from conjmc.routes.factor.kernels.expansion import Expansion
from conjmc.routes.factor.kernels.model import FactorModel, Precisions
from conjmc.routes.factor.kernels.precisions import PlainPriors, PrecisionPrior
from conjmc.routes.factor.kernels.sweep import GibbsSweep
from conjmc.routes.factor.kernels.table import Table


def build(values, counts, loadings, scores, noise, centre=0.0):
    """`loadings`, `scores` and `noise` are places in u; a loading at -1 is not free."""
    loadings, width = np.array(loadings), values.shape[1]
    counts, pattern = np.unique(np.broadcast_to(counts, values.shape), axis=0, return_inverse=True)
    fixed, free = np.ones((len(values), 1)), loadings >= 0
    table = Table(values * (counts[pattern] > 0), fixed, pattern, counts * 1.0, np.zeros(width))
    weights = np.linspace(0.7, 1.5, width)
    model = FactorModel(
        table,
        free,
        free * centre,
        Precisions(free * weights[:, None], free * loadings),
        Precisions(np.linspace(1, 2, len(scores)), np.array(scores)),
        Precisions(weights[::-1], np.array(noise)),
        1 + max(loadings.max(), *scores, *noise),
    )
    zeros = np.zeros(model.unknowns - 1)
    half_normals = PlainPriors(*(zeros + x for x in (-0.5, 0, 1, 0, np.inf, 0, 1, 0)))
    return model, PrecisionPrior(zeros, zeros, half_normals)


def from_prior(model, count, rng):
    u = np.c_[np.ones(count), rng.normal(size=(count, model.unknowns - 1)) ** -2]
    sds = np.where(model.free, model.loading_prior.at(u), np.inf) ** -0.5
    return model.centre + sds * rng.normal(size=sds.shape), u


def features(model, loadings, u, scores):
    """Bounded, so that their means settle. They tie the scales to what these govern."""
    white = (loadings - model.centre) * np.sqrt(model.loading_prior.at(u))
    z = scores * np.sqrt(model.score_prior.at(u))[:, None]
    grams = white.mT @ white / white.shape[1], z.mT @ z / model.table.rows, loadings.mT @ loadings
    found = np.hstack([u[:, 1:] ** -0.5, *(x.reshape(len(u), -1) for x in grams)])
    return np.hstack([np.tanh(found), np.tanh(3 * found) ** 2])


def worst_score(changes, weights):
    terms = weights[:, None] * changes[:, np.ptp(changes, axis=0) > 1e-9]
    return np.abs(stats.ttest_1samp(terms, 0).statistic).max()


# name: (the places in u of the loadings' and the scores' precisions, the loadings' prior mean)
EXPANSIONS = {
    "relevance": ([[1, 2, 3, 0]] * 5, [0, 0, 0], 0.0),
    "two views": ([[1, 2, 3, 0]] * 3 + [[4, -1, 0, 0]] * 2, [0, 0, 0], 0.0),
    "one scale for all": ([[1, 1, 1, 0]] * 5, [0, 0, 0], 0.0),
    "scales on both sides": ([[1, 1, 2, 0]] * 5, [3, 4, 5], 0.0),
    "prior means": ([[1, 2, 3, 4]] * 5, [5, 0, 0], np.array([0, 0, 1, 3.0])),
    "a scale for each column": ([[d, d, 0] for d in range(1, 11)], [0, 11], 0.0),
}


@pytest.mark.parametrize("case", EXPANSIONS)
def test_the_expansion_keeps_the_prior_and_the_fit(case):
    rng, (places, of_scores, centre) = np.random.default_rng(0), EXPANSIONS[case]
    model, prior = build(
        np.zeros((4, len(places))), 1, places, of_scores, [0] * len(places), centre
    )
    loadings, u = from_prior(model, 6000, rng)
    scores = rng.normal(size=(len(u), 4, model.latent)) / np.sqrt(model.score_prior.at(u))[:, None]
    design = np.concatenate([scores, np.ones((len(u), 4, 1))], axis=2)
    before, fit, moved = features(model, loadings, u, scores), design @ loadings.mT, u
    expand = Expansion(model, 4, prior)
    for _ in range(3):
        moved = expand(design, loadings, moved, rng)
    assert_allclose(design @ loadings.mT, fit, atol=1e-6)
    assert not loadings[:, ~model.free].any()
    assert np.mean(moved[:, 1] != u[:, 1]) > 0.25
    after = features(model, loadings, moved, design[..., :-1])
    assert worst_score(after - before, np.ones(len(u))) < 4.5


GAPS = np.array([[1, 1, 1], [1, 0, 1], [0, 1, 1], [1, 1, 0], [1, 1, 1]])
# name: (rows, counts, the places in u of the loadings', scores' and noise's precisions)
SWEEPS = {
    "tall and compressed": (7, 1, [[1, 2, 0]] * 2, [0, 0], [3, 4]),
    "wide": (2, 1, [[1, 2, 3]] * 4, [0, 0], [4, 4, 4, 5]),
    "gaps and views": (5, GAPS, [[1, 2, 0]] * 2 + [[3, -1, 0]], [0, 4], [5, 6, 7]),
}


def posterior_draws(model, rng):
    """Weighted draws from the prior, thinned where they weigh little."""
    (loadings, u), table = from_prior(model, 150_000, rng), model.table
    common = loadings[..., :-1] / model.score_prior.at(u)[:, None] @ loadings[..., :-1].mT
    covariance, logs = common + np.eye(len(model.free)) / model.noise.at(u)[:, None], 0
    for pattern, seen in enumerate(table.counts > 0):
        own = covariance[:, seen][..., seen]
        misses = table.values[table.pattern == pattern][:, seen].T - loadings[:, seen, -1:]
        logs -= np.sum(misses * np.linalg.solve(own, misses), axis=(1, 2)) / 2
        logs -= misses.shape[2] * np.linalg.slogdet(own).logabsdet / 2
    weights = np.exp(logs - logs.max())
    chance = np.minimum(8000 * weights / weights.sum(), 1)
    kept = rng.random(len(u)) < chance
    return loadings[kept], u[kept], weights[kept] / chance[kept]


def sweep_score(case, monkeypatch):
    monkeypatch.setattr(collapse, "_WEAK_SCALE", -1)
    monkeypatch.setattr(collapse, "_WEAK_NOISE", -1)
    rng, (rows, counts, *places) = np.random.default_rng(0), SWEEPS[case]
    model, prior = build(rng.normal(size=(rows, len(places[0]))), counts, *places)
    loadings, u, weights = posterior_draws(model, rng)
    sweep = GibbsSweep(model, prior)
    state = sweep.retuned(sweep.start(loadings, u, rng))
    assert state.weak.unknowns >= {1, 2, model.unknowns - 1}

    def measured(state):
        given = Conditionals(model, sweep.rows.table)
        design, table = given.with_fixed(state.scores), sweep.rows.table
        misses = (design @ state.loadings.mT - table.values) * table.counts[table.pattern]
        fit = np.tanh(np.sum(misses**2, axis=1) * model.noise.at(state.tau) / rows)
        return np.hstack([features(model, state.loadings, state.tau, state.scores), fit])

    before = measured(state)
    with np.errstate(all="ignore"):
        for _ in range(3):
            state, _ = sweep.step(state, rng)
    return worst_score(measured(state) - before, weights)


@pytest.mark.parametrize("case", SWEEPS)
def test_a_sweep_with_collapsed_moves_keeps_the_posterior(case, monkeypatch):
    assert sweep_score(case, monkeypatch) < 4.5


@pytest.mark.parametrize("case", ["tall and compressed", "wide"])
def test_a_wrong_count_of_collapsed_terms_would_show(case, monkeypatch):
    draw = collapse.draw_ratio
    monkeypatch.setattr(
        collapse, "draw_ratio", lambda a, b, c, counts, *rest: draw(a, b, c, 1.7 * counts, *rest)
    )
    assert sweep_score(case, monkeypatch) > 6


@pytest.mark.parametrize(("count", "size"), [(1, 1.0), (1, 30.0), (50, 0.9), (50, 3.0)])
def test_a_collapsed_variance_follows_its_integrated_density(count, size):
    """Of effects that are each seen once, with errors of variance `errors`."""
    rng, errors = np.random.default_rng(0), np.linspace(0.2, 1, count)
    seen, sds = size * np.sqrt(errors), np.linspace(0, 8, 8001)
    logs = stats.norm.logpdf(seen, 0, np.sqrt(errors + sds[:, None] ** 2)).sum(1) - sds**2 / 2
    cdf = integrate.cumulative_trapezoid(np.exp(logs - logs.max()), sds, initial=0)
    first = variance = np.interp(rng.random(3000), cdf / cdf[-1], sds) ** 2
    for _ in range(3):
        rest = variance[:, None] / (variance[:, None] + errors)
        squares = (rest * seen) ** 2 / variance[:, None]

        def log_prior(x, now=variance):
            return (x - now * np.exp(x)) / 2

        variance = variance * collapse.draw_ratio(
            1 - rest, rest, squares, np.ones(count), log_prior, rng
        )
    assert stats.kstest(np.interp(variance**0.5, sds, cdf / cdf[-1]), "uniform").pvalue > 1e-4
    assert stats.spearmanr(first, variance).statistic < 0.5


@pytest.mark.parametrize("terms", [1, 12, 400])
def test_overrelaxed_precisions_keep_their_conditional(terms):
    """A Gamma prior, given as any other density would be."""
    rng, exact = np.random.default_rng(0), stats.gamma(3 + terms / 2, scale=1 / (2 + terms))
    prior = PrecisionPrior(np.zeros(1), np.zeros(1), lambda logs: 3 * logs - 2 * np.exp(logs))
    u = np.c_[np.ones(20_000), exact.rvs(20_000, rng)]
    for _ in range(4):
        u = prior.update(u, np.array([0, terms]), np.full(u.shape, 2.0 * terms), rng)
    assert stats.kstest(u[:, 1], exact.cdf).pvalue > 1e-4


def test_truncated_normal_scales_have_scipys_density():
    with pm.Model() as model:
        noise = pm.TruncatedNormal("v", [0.5, 0, 1], 2, lower=0.1, upper=3, shape=3) ** 0.5
        mean = pm.Normal("z", shape=(5, 1)) @ pm.Normal("w", 0, pm.HalfNormal("r", 3), shape=(1, 3))
        pm.Normal("x", mean, noise, observed=np.eye(5, 3))
    prior = Planner(read_model(model)).draft.parts[0].factors.prior
    assert isinstance(prior.log_density, PlainPriors)
    scales, centre = np.array([1, 0.05, 0.3, 2.5, 4])[:, None], np.array([0.5, 0, 1])
    of_noise = stats.truncnorm.logpdf(scales, (0.1 - centre) / 2, (3 - centre) / 2, centre, 2)
    expected = np.hstack([of_noise, stats.halfnorm.logpdf(scales, 0, 3)]) + np.log(scales)
    found = prior.log_prior(np.log(scales) * [-1, -1, -1, -2])
    assert_allclose(found - found[0], expected - expected[0], atol=1e-12)


@pytest.mark.parametrize("least_noise", [1, 1e-6])
def test_loadings_drawn_in_one_basis_have_each_columns_own_conditional(least_noise):
    rng, places = np.random.default_rng(0), [[1, 2, 0]] * 12 + [[3, -1, 0]] * 3
    model, _ = build(
        rng.normal(size=(9, 15)), 1, places, [0, 0], range(4, 19), np.array([0, 1, 2.0])
    )
    u = rng.lognormal(0, 2, (1, 19))
    u[0, [0, 2, 4]] = 1, 1e8, least_noise**-2
    given = Conditionals(model, model.table)
    design = given.with_fixed(rng.normal(size=(1, 9, 2)))
    mean, *others = (given.loadings(design, u, np.tile(x, (1, 15, 1)))[0] for x in np.eye(4, 3, -1))
    for d, free in enumerate(model.free):
        own, tau, prior = (
            design[0][:, free],
            model.noise.at(u)[0, d],
            model.loading_prior.at(u)[0, d, free],
        )
        precision = tau * own.T @ own + np.diag(prior)
        shift = tau * own.T @ model.table.values[:, d] + prior * model.centre[d, free]
        assert_allclose(mean[d, free], np.linalg.solve(precision, shift), atol=1e-7)
        root = (np.array(others) - mean)[:, d][np.ix_(free, free)]
        assert_allclose(root @ precision @ root.T, np.eye(free.sum()), atol=1e-6)
        assert not mean[d, ~free].any()


@pytest.mark.parametrize(("noise", "offset"), [(1, 0), (1e-7, 0), (1, 1e7)])
@pytest.mark.parametrize("gaps", [0, 0.3])
def test_residual_squares_keep_their_digits(noise, offset, gaps):
    rng = np.random.default_rng(0)
    design, loadings = np.c_[rng.normal(size=(30, 2)), np.ones(30)], rng.normal(size=(5, 3))
    loadings[0, 2], seen = offset, rng.random((30, 5)) >= gaps
    errors = rng.normal(size=(30, 5)) * [noise, 1, 1, 1, 1] * seen
    model, _ = build(design @ loadings.T + errors, seen, [[0, 0, 0]] * 5, [0, 0], [1] * 5)
    given = Conditionals(model, model.table)
    [found] = given.residual_squares(design[None], loadings[None], given.moments(design[None]))
    assert_allclose(found, np.sum(errors**2, axis=0), rtol=1e-7)


@pytest.mark.parametrize("start", [None, 1e-9, 1e9])
def test_an_overrelaxed_gamma_keeps_its_conditional_and_leaves_a_far_tail_at_once(start):
    rng, exact = np.random.default_rng(0), stats.gamma(23, scale=1 / 42)
    prior = PrecisionPrior(np.array([3.0]), np.array([2.0]), None)
    u = np.c_[np.ones(5000), exact.rvs(5000, rng) if start is None else np.full(5000, start)]
    moved = prior.update(u, np.array([0, 40]), np.full(u.shape, 80.0), rng)
    assert stats.kstest(moved[:, 1], exact.cdf).pvalue > 1e-4
    assert start or stats.spearmanr(u[:, 1], moved[:, 1]).statistic < -0.5
