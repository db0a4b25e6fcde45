"""The estimators with full noise, against PyMC's density, SciPy's Wishart and dense algebra."""

import logging
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import conjmc
from conjmc.models import CCA, PLS, PPCA
from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.models.estimators.algebra.gaussian import Gaussian
from tests.oracles import LEAST_P, flat_draws, log_joint


def with_gaps(table, share, rng):
    return np.where(rng.random(table.shape) < share, np.nan, table)


@given(
    seed=st.integers(0, 10**6),
    share=st.floats(0, 1),
    depth=st.integers(1, 6),
    dof=st.sampled_from([5, np.inf]),
)
def test_conditioning_matches_dense_algebra(seed, share, depth, dof):
    rng = np.random.default_rng(seed)
    mean, unit, weights = rng.normal(size=6), rng.uniform(0.1, 2, 6), rng.normal(size=(6, 2))
    axes, variances = np.linalg.qr(rng.normal(size=(6, depth))).Q, rng.uniform(0.2, 9, depth)
    joint = np.outer(unit, unit) * (np.eye(6) + axes * (variances - 1) @ axes.T)
    gaussian, table = Gaussian(mean, unit, axes, variances, dof), rng.normal(size=(12, 6))
    table = with_gaps(table, share, rng)
    filled, densities = gaussian.filled(table), gaussian.log_density(table)
    by_cell, summed = (gaussian.gap_variances(np.isnan(table), x) for x in (None, weights))
    assert_allclose(
        gaussian.marginal(slice(1, 4)).covariance(*[slice(None)] * 2), joint[1:4, 1:4], atol=1e-9
    )
    for i, row in enumerate(table):
        seen = ~np.isnan(row)
        known = joint[np.ix_(seen, seen)]
        slopes = np.linalg.solve(known, joint[seen]).T
        left = joint - slopes @ joint[seen]
        assert_allclose(filled[i], mean + slopes @ (row - mean)[seen], atol=1e-9)
        assert_allclose(by_cell[i], np.diag(left), atol=1e-9)
        assert_allclose(summed[i], np.diag(weights.T @ left @ weights), atol=1e-9)
        if seen.any():
            rows = stats.multivariate_t(mean[seen], known * (1 - 2 / dof), df=dof)
            assert_allclose(densities[i], rows.logpdf(row[seen]), atol=1e-9)


@pytest.mark.parametrize("width", [5, 300])
def test_a_factor_model_s_predictive_has_the_moments_of_its_draws(width):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(width, 2)) + 0.05 * rng.normal(size=(400, width, 2))
    offset, noise = 0.1 * rng.normal(size=(400, width)), rng.uniform(0.2, 0.4, (400, width))
    expected = np.mean(loadings @ loadings.mT, 0) + np.cov(offset.T) + np.diag(np.mean(noise**2, 0))
    found = FactorDraws(loadings, offset, noise).predictive().covariance(slice(None), slice(None))
    assert_allclose(found, expected, atol=1e-4 if width == 5 else 0.01)


def paired(n_rows, widths, correlations, rng):
    """Views with these canonical correlations, each an arbitrary mixture of its variates."""
    x, y = (rng.normal(size=(n_rows, width)) for width in widths)
    for k, rho in enumerate(correlations):
        y[:, k] = rho * x[:, k] + np.sqrt(1 - rho**2) * y[:, k]
    return [5 + view @ rng.normal(size=(view.shape[1],) * 2) for view in (x, y)]


RNG = np.random.default_rng(0)
X, Y = paired(24, (4, 3), [0.9, 0.7], RNG)
OUTLYING = X + 12 * (np.arange(24) < 2)[:, None]
OUTLYING[:2, 0] = np.nan
HALF = np.where(np.arange(24)[:, None] % 3, Y, np.nan)
WIDE = np.tile(paired(20, (8, 1), [], np.random.default_rng(2))[0], 3)
WIDE += np.random.default_rng(3).normal(0, 0.05, WIDE.shape)


def one_predictable(x):
    y = np.random.default_rng(1).normal(size=(len(x), 3))
    y[:, 0] += 20 * x.sum(1) / x.sum(1).std()
    return y


FITS = {
    "one view": (PPCA(), X),
    "one view with gaps": (PPCA(), with_gaps(X, 0.15, RNG)),
    "rows of high leverage": (PPCA(), OUTLYING),
    "full rank": (PLS(), X, Y[:, :2]),
    "wide": (PLS(), np.hstack([X, X**2])[:6], Y[:6, 0]),
    "rows with no target": (PLS(), X, HALF[:, 0]),
    "high leverage and a target": (PLS(), OUTLYING, Y[:, 0]),
    "a strong direction": (PLS(), X, one_predictable(X)),
    "a strong direction with gaps": (PLS(), with_gaps(X, 0.05, RNG), one_predictable(X)),
    "a strong direction of a wide table": (PLS(), WIDE, one_predictable(WIDE)),
    "low rank": (CCA(2), X, Y),
    "low rank with gaps": (CCA(1), with_gaps(X, 0.1, RNG), with_gaps(Y, 0.1, RNG)),
}


@pytest.mark.parametrize("name", FITS)
def test_the_draws_are_from_pymc_s_posterior(name):
    """Under the posterior, a flow's change of the log density plus its divergence has mean 0."""
    estimator, *views = FITS[name]
    fit = estimator.set_params(noise="full", draws=300, chains=2, random_state=0).fit(*views)
    density, names = log_joint(fit.model_), [variable.name for variable in fit.model_.free_RVs]
    assert "strong" not in name or {"w_x", "w"} <= set(names)
    draws = {name: flat_draws(fit.idata_, name)[::4] for name in names}
    step = 1e-5

    def drift(point, name):
        """Each variable is stretched about its mean, or about 0 if it is positive or a factor."""
        size, centre = point[name].size, draws[name].mean(0)
        if name.startswith("precision"):
            size, centre = (size + len(centre)) / 2, 0
        centre = 0 if name in ("w_scale", "w_x_scale", "w_x", "w_y") else centre
        moved = point | {name: centre + np.exp(step) * (point[name] - centre)}
        return density(moved) / step + size

    points = [dict(zip(names, values, strict=True)) for values in zip(*draws.values(), strict=True)]
    drifts = np.array([[drift(x, name) for name in names] for x in points])
    drifts -= np.array([density(x) / step for x in points])[:, None]
    assert stats.ttest_1samp(drifts, 0).pvalue.min() > LEAST_P, drifts.mean(0)


@pytest.mark.parametrize("n_rows", [6, 40])
def test_components_are_those_of_dense_draws(n_rows):
    """The noise is what fixed scores leave of the columns, under SciPy's Wishart."""
    table = paired(n_rows, (8, 1), [], np.random.default_rng(1))[0]
    fit = PPCA(1, noise="full", draws=1000, random_state=0).fit(table)
    exact = conjmc.posterior(fit.model_)
    nu, scale = (exact.parameters["precision"][key] for key in ("nu", "V"))
    covariances = stats.invwishart(float(nu), np.linalg.inv(scale)).rvs(4000, random_state=0)
    assert_allclose(fit.get_covariance(), np.linalg.inv(scale) / (nu - 9), rtol=1e-6)
    assert_allclose(fit.score_samples(table), exact.predictive("x").logpdf(table), rtol=1e-6)

    unit = table.std(0)
    values, axes = np.linalg.eigh(np.linalg.inv(scale) / np.outer(unit, unit))
    weights = axes[:, -1] / unit * np.sign(axes[:, -1] @ (fit.components_[0] / unit))
    loadings = covariances @ weights / np.sqrt(weights @ covariances @ weights)[:, None]
    loadings *= np.sqrt(1 - values[:-1].mean() / values[-1])
    noise = np.diagonal(covariances, axis1=1, axis2=2) - loadings**2
    assert (abs(fit.components_[0] - loadings.mean(0)) < 0.1 * loadings.std(0)).all()
    ends = np.quantile(noise, [0.25, 0.75], axis=0)
    assert (abs(fit.interval("noise_variance_", 0.5) - ends) < 0.15 * (ends[1] - ends[0])).all()


def test_intervals_of_components_have_the_doubt_about_their_axes():
    rng = np.random.default_rng(0)
    table = rng.normal(np.outer(rng.normal(size=2000), np.full(6, 0.45)))
    fit = PPCA(1, noise="full", standardize=False, random_state=0).fit(table)
    values, axes = np.linalg.eigh(np.linalg.inv(flat_draws(fit.idata_, "precision")))
    loadings = abs(axes[..., -1]) * np.sqrt(values[:, -1] - values[:, :-1].mean(1))[:, None]
    ends = np.quantile(loadings, [0.05, 0.95], axis=0)
    assert_allclose(np.ptp(fit.interval("components_"), axis=0)[0], np.ptp(ends, axis=0), rtol=0.15)


def test_reported_draws_are_those_of_the_parameters():
    fit = CCA(2, noise="full", draws=1000, random_state=0).fit(X, Y)
    x, noise = (np.linalg.inv(flat_draws(fit.idata_, f"precision_{v}")) for v in "xy")
    slopes = flat_draws(fit.idata_, "w")
    explained = slopes.mT @ x @ slopes
    squares = np.sort(np.linalg.eigvals(np.linalg.solve(explained + noise, explained)).real)
    for name, expected in (
        ("canonical_correlations_", squares[:, :0:-1] ** 0.5),
        ("coef_", slopes.mT),
    ):
        ends = np.quantile(expected, [0.25, 0.75], axis=0)
        assert (abs(np.array(fit.interval(name, 0.5)) - ends) < 0.25 * (ends[1] - ends[0])).all()
    new = 3 * X[:3] - 10
    means = new @ slopes + flat_draws(fit.idata_, "intercept")[:, None]
    mean, std = fit.set_params(predictive_draws=4000).predict(new, return_std=True)
    assert_allclose(std**2, means.var(0) + np.diag(noise.mean(0)), rtol=0.2)
    assert (abs(mean - means.mean(0)) < 0.15 * std).all()


def test_a_pickle_holds_no_square_draws_and_gives_the_same_ones():
    table = paired(60, (30, 1), [], np.random.default_rng(0))[0]
    fit = PPCA(2, noise="full", random_state=0).fit(table)
    precisions = flat_draws(fit.idata_, "precision")
    stored = pickle.dumps(fit)
    assert len(stored) < precisions.nbytes / 5
    copy = pickle.loads(stored)
    assert_array_equal(copy.impute(table * np.nan), fit.impute(table * np.nan))
    assert_allclose(flat_draws(copy.idata_, "precision"), precisions)
    assert fit.fit(table[:, :3]).idata_["posterior"].sizes["feature"] == 3


@pytest.mark.parametrize("width", [4, 2100])
def test_showing_a_fit_does_not_write_its_model_out(width):
    table = np.random.default_rng(0).normal(size=(10, width))
    fit = PPCA(noise="full", draws=2, random_state=0).fit(table)
    assert "full noise" in fit._repr_mimebundle_()["text/html"]
    assert not {"model_", "idata_"} & set(vars(fit))


def test_targets_that_are_exactly_predictable_and_collinear():
    groups = np.eye(4)[np.arange(60) % 4]
    fit = PLS(noise="full", draws=20, tune=10, random_state=0).fit(groups, groups)
    assert_allclose(fit.predict(groups), groups, atol=1e-4)


def test_scores_without_noise_keep_the_doubt_about_the_mean():
    rng = np.random.default_rng(0)
    table = rng.normal(rng.normal(size=(100, 3)) @ rng.normal(size=(3, 8)), 1e-3)
    fit = PPCA(noise="full", draws=5, random_state=0).fit(table)
    assert fit.transform(table, return_std=True)[1].min() > 0.8 / np.sqrt(100)


def test_a_chain_that_has_not_mixed_names_the_column(caplog):
    """Two columns are seen together in no row, so nothing holds their correlation in place."""
    table = paired(400, (2, 1), [], np.random.default_rng(0))[0]
    table[::2, 0] = table[1::2, 1] = np.nan
    with caplog.at_level(logging.WARNING, "conjmc"):
        PPCA(draws=100, random_state=0).fit(table)
    assert "the variance of X[" in caplog.text
    assert "Predictions are affected" in caplog.text


@pytest.mark.parametrize(
    ("estimator", "views", "message"),
    [
        (PLS(3, noise="full"), (X[:, :2], Y), "no more components than `X` has columns"),
        (PLS(noise="full"), (X, np.tile(Y, 101)), "at most 300 columns in `y`"),
        (PLS(), (X, np.where(np.arange(24) < 2, Y[:, 0], np.nan)), "n_samples = 2"),
        (PPCA(noise="dense"), (X,), "`noise` must be one of"),
        (PPCA(draws=0), (X,), "`draws` must be"),
    ],
)
def test_what_full_noise_cannot_take_is_named(estimator, views, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*views)
