"""Many groups beside many predictors cost time and memory in proportion to the data."""

import numpy as np
import pymc as pm
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc import limits
from conjmc.errors import Kind
from conjmc.gaussian import equations
from conjmc.numerics import sparse
from tests.oracles import assert_mean, flat_draws, grid_posterior, midpoints


def intercepts(sizes, predictors, weighted=False):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(group), predictors))
    noise = rng.uniform(0.7, 1.3, len(group)) if weighted else np.ones(len(group))
    y = rng.normal(0.3 * x[:, 0] + rng.normal(0, 0.8, len(sizes))[group], noise)
    with pm.Model() as model:
        effect = pm.HalfNormal("tau", 2) * pm.Normal("z", shape=len(sizes))
        mean = x @ pm.Normal("b", 0, 5, shape=predictors) + effect[group]
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2) * noise, observed=y)
    return model, (x, y, group, noise)


def by_woodbury(x, y, group, noise, taus, sigmas):
    """The evidence, and the means of tau and b and the variance of b, on a grid."""
    columns, k = np.column_stack([x, y]) / noise[:, None], x.shape[1]
    total, weight = columns.T @ columns, np.bincount(group, noise**-2.0)
    sums = np.column_stack([np.bincount(group, column / noise) for column in columns.T])
    logs, means, variances = [], [], []
    for tau in taus:
        for sigma in sigmas:
            shrink = tau**2 / (sigma**2 + tau**2 * weight)
            gram = (total - (sums.T * shrink) @ sums) / sigma**2
            cov = np.linalg.inv(gram[:k, :k] + np.eye(k) / 25)
            log_det = np.log1p(weight * (tau / sigma) ** 2).sum() - np.linalg.slogdet(cov / 25)[1]
            log_det += np.log(2 * np.pi * (sigma * noise) ** 2).sum()
            means.append(cov @ gram[:k, k])
            variances.append(np.diag(cov))
            logs.append(-(log_det + gram[k, k] - gram[k, :k] @ means[-1]) / 2)

    def log_density(tau, sigma):
        return np.reshape(logs, tau.shape) + stats.halfnorm.logpdf([tau, sigma], scale=2).sum(0)

    evidence, shares = grid_posterior(log_density, taus, sigmas)
    mean = shares.ravel() @ means
    variance = shares.ravel() @ (variances + (means - mean) ** 2)
    return evidence, shares.sum(1) @ taus, mean, variance


@pytest.mark.parametrize("kind", ["even", "uneven", "weighted"])
def test_limits_count_what_is_stored_and_not_groups_times_pairs_of_predictors(kind, monkeypatch):
    # 300 groups have 60,000 pairs of 20 predictors, and store a tenth of that.
    monkeypatch.setattr(limits, "MAX_PRODUCTS", 10_000)
    monkeypatch.setattr(limits, "MAX_PAIRS", 10_000)
    monkeypatch.setattr(limits, "MAX_FILL", 10_000)
    sizes = np.resize([9, 0, 1, 4], 301) if kind == "uneven" else np.full(300, 4)
    model, data = intercepts(sizes, 20, kind == "weighted")
    post = conjmc.posterior(model)
    grid = midpoints(0.4, 1.25, 28), midpoints(0.8, 1.25, 24)
    evidence, tau, mean, variance = by_woodbury(*data, *grid)
    assert post.log_evidence == pytest.approx(evidence, abs=1e-4)
    assert post["tau"].mean() == pytest.approx(tau, abs=1e-4)
    assert_allclose(post["b"].mean(), mean, atol=1e-5)
    assert_allclose(post["b"].var(), variance, rtol=1e-4)
    draws = flat_draws(post.sample(250, random_seed=0), "b")
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, variance)


def bordered_rows(rng, groups, per_group, crossed=0):
    """Rows with `per_group` unknowns of their group, 9 shared ones, and maybe a crossed effect."""
    group = rng.integers(groups, size=3 * groups)
    columns = [group * per_group + i for i in range(per_group)]
    columns += [np.full(len(group), groups * per_group + i) for i in range(9)]
    if crossed:
        columns.append(groups * per_group + 9 + rng.integers(crossed, size=len(group)))
    size = groups * per_group + 9 + crossed
    columns = rng.permutation(size)[np.column_stack(columns)]
    return sparse.from_rows(rng.normal(size=columns.shape), columns, size)


@pytest.mark.parametrize(("per_group", "crossed"), [(1, 0), (2, 0), (1, 70)])
def test_a_border_factors_as_dense_algebra_does(per_group, crossed):
    rng = np.random.default_rng(0)
    rows = bordered_rows(rng, 220, per_group, crossed).toarray()
    size, rows = rows.shape[1], np.column_stack([rows, rng.normal(size=len(rows))])
    parts = np.stack([rows.T @ rows, np.eye(size + 1)])
    feature, first, second = np.nonzero(parts)
    built = equations.Equations(
        equations.Terms(first, second, feature, parts[feature, first, second], size, 2)
    )
    assert built.pattern.border == 10
    features, noise = np.array([[1, 0.3, 2], [1, 2, 0.5]]), rng.normal(size=(size, 3))
    factors = built.factor(features)
    means, draws, stored = factors.solve(0 * noise), factors.solve(noise), factors.covariance()
    linked = np.nonzero(parts.sum(0)[:-1, :-1])
    for i, matrix in enumerate(np.tensordot(features.T, parts, 1)):
        cov = np.linalg.inv(matrix[:-1, :-1])
        mean = -cov @ matrix[-1, :-1]
        least = matrix[-1, -1] + matrix[-1, :-1] @ mean
        expected = (np.linalg.slogdet(2 * np.pi * cov)[1] - least) / 2
        assert factors.log_integral[i] == pytest.approx(expected, abs=1e-7)
        assert_allclose(means[:, i], mean, atol=1e-9)
        assert_allclose(stored[built.entries(*linked), i], cov[linked], atol=1e-9)
        deviation = draws[:, i] - mean
        assert deviation @ matrix[:-1, :-1] @ deviation == pytest.approx(noise[:, i] @ noise[:, i])


def test_the_gram_matrix_of_full_columns_among_thin_ones():
    rows = bordered_rows(np.random.default_rng(0), 2000, 1, 30)
    expected = scipy.sparse.csr_array(rows.T @ rows)
    assert abs(sparse.gram(rows) - expected).max() < 1e-9
    assert expected.nnz <= sparse.gram_size(rows) < rows.shape[1] ** 2 / 10


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("MAX_DENSE", 30, "elements that all depend on each other, and the limit is 30"),
        ("MARGINAL_EVALUATIONS", 1e12, "times as long as sampling them"),
    ],
)
def test_a_refusal_for_size_says_so_and_blames_no_prior(limit, value, cause, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    explanation = conjmc.explain(intercepts(np.full(100, 3), 45)[0])
    assert explanation.route == "mcmc"
    [refusal] = explanation.refusals
    assert refusal.reason.startswith("Integrating out `b`, `z`")
    assert cause in refusal.reason
    assert refusal.kind is Kind.TOO_EXPENSIVE
