"""The likelihoods of a mixed table's columns, and the integral over its rows' scores."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from conjmc.models.estimators.mixed.likelihood import Likelihood, Parameters
from conjmc.models.estimators.mixed.scores import Predictive
from conjmc.models.inputs.levels import Column
from tests.models.estimators.mixed_tables import (
    columns_of,
    distributions,
    log_likelihood,
    random_draws,
    simulate_cells,
)

LABELS = columns_of((3, 2, 4, 3, 2, 3, 3, 4, 3, 3))
MIXED = columns_of((3, 2), (5, 2, 3), 2, 2)


@settings(max_examples=15)
@given(st.integers(0, 1000))
def test_the_density_and_its_derivatives_match_scipy(seed):
    draw = random_draws(MIXED, 2, 1.0, jitter=0.3, seed=seed)[0]
    cells, z = simulate_cells(MIXED, draw, 1, gaps=0.2, seed=seed)
    rows, steps = Likelihood.of(MIXED, cells), 1e-3 * np.eye(2)

    def exact(point):
        return log_likelihood(MIXED, draw, point, cells).item() - np.sum(point**2) / 2

    assert_allclose(rows.log_joint(z.T[..., None], draw), exact(z))
    gradient, curvature = rows._derivatives(z.T, draw)
    assert_allclose(gradient[0], [(exact(z + a) - exact(z - a)) / 2e-3 for a in steps], atol=1e-4)
    differences = [
        [exact(z + a - b) + exact(z - a + b) - exact(z + a + b) - exact(z - a - b) for a in steps]
        for b in steps
    ]
    assert_allclose(curvature[0], np.array(differences) / 4e-6, atol=1e-3)


@pytest.mark.parametrize("kind", ["ordinal", "normal", "count"])
def test_the_gradient_in_a_family_s_own_parameters(kind):
    draw = random_draws(MIXED, 2, 1.0)[0]
    cells, _ = simulate_cells(MIXED, draw, 40, gaps=0.2)
    family = Likelihood.of(MIXED, cells).families[kind]
    free, eta = family.start()[2] + 0.3, np.random.default_rng(0).normal(size=family.y.shape)

    def total(flat):
        extra = family.constrained(flat.reshape(free.shape))
        return family.log_likelihood(eta[..., None], extra).sum()

    extra = family.constrained(free)
    found = family.free_gradient(eta, extra, family.derivatives(eta, extra)[0])
    assert_allclose(found.ravel(), optimize.approx_fprime(free.ravel(), total), atol=1e-3)


def brute_force(columns, draws, cells, n_components):
    """Moments of the scores and of a new cell's outcomes, and each draw's log density."""
    # The trapezoid rule converges geometrically on smooth integrands that vanish at the ends.
    reach, count = {1: (6, 600), 2: (6, 120), 3: (5.5, 36), 5: (4, 9)}[n_components]
    axis, step = np.linspace(-reach, reach, count, retstep=True)
    nodes = np.array(list(itertools.product(axis, repeat=n_components)))
    log_weights = (stats.norm.logpdf(nodes) + np.log(step)).sum(axis=1)
    moments, log_densities = [], []
    for draw in (draws[i] for i in range(len(draws.offsets))):
        log_joint = log_likelihood(columns, draw, nodes, cells) + log_weights
        pairs = [
            (x, x) if isinstance(x, np.ndarray) else (x.mean(), x.var() + x.mean() ** 2)
            for x in distributions(columns, draw, nodes)
        ]
        values = [np.column_stack(each) for each in zip((nodes, nodes**2), *pairs, strict=True)]
        moments.append(special.softmax(log_joint, axis=1) @ np.array(values))
        log_densities.append(special.logsumexp(log_joint, axis=1))
    mean, square = np.mean(moments, axis=0)
    return mean, np.sqrt(square - mean**2), np.array(log_densities)


def assert_within(errors, standard_error):
    """No error is far beyond the stated standard error, and together they are below it."""
    assert_allclose(errors, 0, atol=4.5 * standard_error)
    assert np.sqrt(np.mean(errors**2)) < standard_error


@pytest.mark.parametrize(
    ("columns", "rank", "strength"),
    [(LABELS, 1, 4), (LABELS, 2, 3), (LABELS, 5, 0.5), (MIXED, 1, 3), (MIXED, 2, 1), (MIXED, 3, 2)],
)
def test_the_integrals_match_brute_force(columns, rank, strength):
    draws = random_draws(columns, rank, strength, jitter=0.2, seed=rank)
    cells, _ = simulate_cells(columns, draws.mean, 24, gaps=np.linspace(0, 1, 24)[:, None])
    mean, std, log_densities = brute_force(columns, draws, cells, rank)
    log_density = special.logsumexp(log_densities, axis=0) - np.log(len(log_densities))
    predictive, n_levels = (
        Predictive(columns, draws),
        sum(len(getattr(x, "levels", "")) for x in columns),
    )
    scores, shares, numbers = np.split(np.arange(mean.shape[1]), [rank, rank + n_levels])

    for tolerance in (0.07, 0.02):
        found_mean, found_std = predictive.score_moments(cells, tolerance)
        assert_within((found_mean - mean[:, scores]) / std[:, scores], tolerance)
        assert_allclose(found_std, std[:, scores], rtol=0.04 + tolerance)
        found, _ = predictive.cell_moments(cells, tolerance)
        assert_within(found[:, :n_levels] - mean[:, shares], tolerance / 2)
        found = predictive.log_probability(cells, tolerance)
        assert_within(found - log_density, 2 * tolerance)
        assert abs(np.mean(found - log_density)) < tolerance
        if len(numbers):
            gaps = np.isnan(cells[:, -len(numbers) :])
            found, found_std = np.array(predictive.cell_moments(cells, tolerance, True))[
                ..., n_levels:
            ]
            assert_within(((found - mean[:, numbers]) / std[:, numbers])[gaps], tolerance)
            assert_allclose(found_std[gaps], std[:, numbers][gaps], rtol=0.04 + 2 * tolerance)


@pytest.mark.parametrize("columns", [LABELS, MIXED], ids=["labels", "mixed"])
def test_the_mean_log_likelihood_matches_brute_force(columns):
    draws = random_draws(columns, 1, 1.5, jitter=0.3)
    cells = simulate_cells(columns, draws.mean, 20, gaps=0.1)[0][[0, 1, 1, *range(20)]]
    expected = brute_force(columns, draws, cells, 1)[2].sum(axis=1).mean()
    found = Predictive(columns, draws).mean_log_likelihood(cells)
    assert_allclose(found, expected, atol=0.03 * len(cells))


def test_numbers_alone_have_their_normal_density_even_far_away():
    columns = columns_of(n_numbers=12)
    draws = random_draws(columns, 8, 1.0, n_draws=1)
    cells = simulate_cells(columns, draws[0], 4)[0] * np.c_[[1, 1, 30, 1e4]]
    w, sd = draws.loadings[0], draws.extras["normal"][0]
    exact = stats.multivariate_normal(draws.offsets[0], w @ w.T + np.diag(sd**2)).logpdf(cells)
    assert_allclose(Predictive(columns, draws).log_probability(cells, 0.07), exact)


def test_a_missed_tolerance_is_reported(caplog):
    draws = random_draws(LABELS, 2, 1, 0.2)
    Predictive(LABELS, draws).score_moments(simulate_cells(LABELS, draws[0], 1)[0], 1e-6)
    assert "misses its tolerance in 1 of 1" in caplog.text


def test_huge_logits_do_not_overflow():
    step = Parameters(np.array([[[-100.0], [100.0]]]), np.zeros((1, 2)), {})
    with np.errstate(over="raise", invalid="raise"):
        shares, _ = Predictive([Column(0, pd.RangeIndex(2))], step).cell_moments(
            np.array([[np.nan]]), 0.07
        )
    assert_allclose(shares.sum(), 1)


@pytest.mark.parametrize(("column", "value"), [(5, 1e5), (5, -1e5), (7, 1e9)])
def test_a_wild_cell_gives_finite_answers(column, value):
    draws = random_draws(MIXED, 2, 2.0)
    cells, predictive = simulate_cells(MIXED, draws[0], 1)[0], Predictive(MIXED, draws)
    cells[0, column], cells[0, -1] = value, np.nan
    with np.errstate(over="raise", invalid="raise"):
        assert np.isfinite(predictive.score_moments(cells, 0.07)).all()
        assert np.isfinite(predictive.cell_moments(cells, 0.07, only_gaps=True)).all()
        assert predictive.log_probability(cells, 0.07) < -100
