"""A joint-distribution test of the sweep (Geweke, JASA 99, 2004).

Parameters that were drawn from the prior are an exact posterior draw for data simulated from them.
A correct sweep keeps them so, and the joint distribution of parameters and data stays as it was.
"""

import numpy as np
import pytest
from scipy import stats

from conjmc.routes.factor.kernels import expansion
from conjmc.routes.factor.kernels.conditionals import Groups
from conjmc.routes.factor.kernels.model import FactorModel, Precisions
from conjmc.routes.factor.kernels.precisions import PrecisionPrior
from conjmc.routes.factor.kernels.sweep import GibbsSweep
from conjmc.routes.factor.kernels.table import Table

WIDTH, UNKNOWNS = 4, 6
GAMMA = PrecisionPrior(np.full(5, 4.0), np.full(5, 3.0), None)
LOG_NORMAL = PrecisionPrior(np.zeros(5), np.zeros(5), lambda logs: -2 * logs**2)
COMPLETE, GAPS = np.ones((1, WIDTH)), np.array([[1, 1, 1, 1], [1, 0, 2, 0], [0, 0, 0, 1.0]])
FULL, BLOCKS = np.ones((WIDTH, 3), dtype=bool), np.array([[1, 1, 1]] * 2 + [[1, 0, 1]] * 2) > 0

# name: (the prior of the precisions, patterns of gaps, rows with each, which loadings are free)
CASES = {
    "compressed": (GAMMA, COMPLETE, [14], FULL),
    "few rows": (LOG_NORMAL, COMPLETE, [3], FULL),
    "gaps and zero blocks": (LOG_NORMAL, GAPS, [9, 2, 6], BLOCKS),
    "prior means": (GAMMA, COMPLETE, [9], FULL),
    "a fixed loading": (GAMMA, GAPS, [7, 2, 3], np.arange(12).reshape(WIDTH, 3) > 0),
}
CENTRES = {
    "prior means": np.array([[1, 0.5, 0.5], [1, -1, 0], [0, 1, 0], [0.5, 0, 1]]),
    "a fixed loading": np.tile([0.4, 1, 0.5], (WIDTH, 1)),
}


def simulate(case, rng):
    prior, counts, sizes, free = CASES[case]
    tau = np.append(1, rng.gamma(4, 1 / 3, 5) if prior is GAMMA else rng.lognormal(0, 0.5, 5))
    centre = CENTRES.get(case, np.zeros(free.shape) + np.array([0, 0, 0.5]))
    loading_prior = Precisions(np.where(free, 0.7, 0), free * np.array([1, 2, 0]))
    score_prior, noise = (
        Precisions(np.array([1, 2.0]), np.array([0, 3])),
        Precisions(np.full(WIDTH, 2.0), np.array([4, 4, 5, 5])),
    )
    loadings = centre + free * rng.normal(size=free.shape) / np.sqrt(0.7 * tau[loading_prior.index])
    pattern = np.repeat(np.arange(len(sizes)), sizes)
    scores = rng.normal(size=(len(pattern), 2)) / np.sqrt(
        score_prior.factor * tau[score_prior.index]
    )
    fixed, seen, sd = np.ones((len(pattern), 1)), counts[pattern], (2 * tau[noise.index]) ** -0.5
    errors = sd * rng.normal(size=seen.shape) / np.sqrt(np.maximum(seen, 1))
    values = (np.hstack([scores, fixed]) @ loadings.T + errors) * (seen > 0)
    scatter = np.sum((seen == 2) * (sd * rng.normal(size=seen.shape)) ** 2, axis=0)
    table = Table(values, fixed, pattern, counts, scatter)
    return (
        FactorModel(table, free, centre, loading_prior, score_prior, noise, UNKNOWNS),
        loadings,
        tau,
    )


def features(model, loadings, tau):
    """Bounded or logged, so that their means settle. Some tie the parameters to the data."""
    own, values = loadings[:, :2], model.table.values
    standard = (loadings - model.centre) * np.sqrt(model.loading_prior.at(tau[None])[0])
    fit = np.sum((values @ own) ** 2, axis=0) / np.sum(own**2, axis=0) / np.sum(values**2)
    gap = (values.mean(0) - loadings[:, 2]) ** 2
    logs = np.log([*tau[1:], *np.sum(own**2, axis=0), *np.sum(standard**2, axis=0), *gap])
    signed = [*own.sum(0), np.linalg.det(own[:2])] if model.centre[:, :2].any() else []
    return np.concatenate(
        [logs, fit, np.tanh([*own[0] @ own.T, *signed]), [np.tanh(own[:, 0] @ own[:, 1]) ** 2]]
    )


def worst_score(case, repeats):
    rng, changes = np.random.default_rng(0), []
    for _ in range(repeats):
        model, loadings, tau = simulate(case, rng)
        sweep = GibbsSweep(model, CASES[case][0])
        state = sweep.start(np.stack([loadings] * 6), np.stack([tau] * 6), rng)
        for _ in range(6):
            state, _ = sweep.step(state, rng)
        after = [features(model, *chain) for chain in zip(state.loadings, state.tau, strict=True)]
        changes.append(np.mean(after, axis=0) - features(model, loadings, tau))
    return np.abs(stats.ttest_1samp(changes, 0).statistic).max()


@pytest.mark.parametrize("case", CASES)
def test_the_sweep_keeps_the_joint_distribution(case):
    assert worst_score(case, 1200) < 4


def test_a_wrong_jacobian_would_show(monkeypatch):
    build = expansion.Expansion.__init__
    monkeypatch.setattr(
        expansion.Expansion,
        "__init__",
        lambda self, model, n, prior: build(self, model, n + 2, prior),
    )
    assert worst_score("compressed", 1500) > 5


@pytest.mark.parametrize(("groups", "vectors"), [(1, 5), (3, 9), (12, 30), (12, 300), (300, 300)])
def test_every_way_of_solving_agrees_with_numpy(groups, vectors):
    rng, which = np.random.default_rng(0), np.arange(vectors) % groups
    roots = rng.normal(size=(2, groups, 3, 6))
    precision, (shift, noise) = roots @ roots.mT, rng.normal(size=(2, 2, vectors, 3, 1))
    own = precision[:, which]
    expected = np.linalg.solve(own, shift) + np.linalg.solve(np.linalg.cholesky(own).mT, noise)
    solved = Groups.of(which).solve(precision.copy(), shift[..., 0], noise[..., 0])
    np.testing.assert_allclose(solved, expected[..., 0])
