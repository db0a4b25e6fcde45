"""The latent estimators, against dense algebra, simulated truths and scikit-learn."""

import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import cross_decomposition, decomposition
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from conjmc.models import CCA, PLS, PPCA, CategoricalPCA, SupervisedPCA

BRIEF = {"draws": 8, "tune": 10, "chains": 1}
QUICK = {"draws": 150, "tune": 100, "chains": 2, "random_state": 0}
LONG = QUICK | {"draws": 1000}  # where the tolerance is mostly Monte Carlo error
CHECKED = [
    PPCA(2, **BRIEF),
    SupervisedPCA(**BRIEF),
    PLS(2, 1, noise="per_view", **BRIEF),
    CCA(**BRIEF),
    PPCA(**BRIEF),
    PLS(**BRIEF),
]


def simulate(n_rows, loadings, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(n_rows, loadings.shape[1])) @ loadings.T
    return signal + noise * rng.normal(size=signal.shape) + np.arange(len(loadings))


def with_gaps(table, share, seed=0):
    return np.where(np.random.default_rng(seed).random(table.shape) < share, np.nan, table)


def correlations(x_scores, y_scores):
    return np.diag(np.corrcoef(x_scores.T, y_scores.T), x_scores.shape[1])


# Three orthogonal components of clearly different sizes.
W = np.linalg.qr(np.random.default_rng(1).normal(size=(10, 3)))[0] * [4, 2.5, 1.5]
TABLE = simulate(600, W)
FRAME = pd.DataFrame(TABLE, np.arange(600) + 100, list("abcdefghij"))

# Columns 0-7 are x and the rest y; two shared components, then two of x's and one of y's.
BLOCKS = np.random.default_rng(2).normal(size=(14, 5)) * [1.2, 0.4, 1, 1, 1]
BLOCKS[8:, 2:4] = BLOCKS[:8, 4:] = 0
X, Y = np.hsplit(simulate(1500, BLOCKS), [8])
NEW_X, NEW_Y = np.hsplit(simulate(1500, BLOCKS, seed=1), [8])


@pytest.fixture(scope="module")
def ppca():
    return PPCA(3, standardize=False, **QUICK).fit(FRAME)


@pytest.fixture(scope="module")
def pls():
    return PLS(3, 1, standardize=False, **LONG).fit(X, Y[:, 0])


@pytest.fixture(scope="module")
def cca():
    return CCA(2, (2, 1), standardize=False, **QUICK).fit(X, Y)


@estimator_checks.parametrize_with_checks(CHECKED)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_set_output_transform_polars,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
    ],
)
@pytest.mark.parametrize("estimator", CHECKED[:4:3], ids=["PPCA", "CCA"])
def test_scikit_learn_checks_of_frames(estimator, check):
    check(type(estimator).__name__, estimator)


def test_grid_search_over_a_pipeline_finds_the_component_that_matters():
    y = TABLE @ W[:, 2]
    pipeline = make_pipeline(PPCA(**BRIEF, random_state=0), LinearRegression())
    pipeline.set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"ppca__n_components": [1, 3]}, cv=2).fit(FRAME, y)
    assert search.best_score_ > 0.9
    scores = search.best_estimator_[0].transform(FRAME)
    assert list(scores) == ["ppca0", "ppca1", "ppca2"]
    assert scores.index.equals(FRAME.index)


def test_ppca_recovers_its_parameters(ppca):
    truth = W.T * np.sign(np.sum(W.T * ppca.components_, axis=1))[:, None]
    lower, upper = ppca.interval("components_", 0.999)
    assert_allclose(ppca.components_, truth, atol=0.25)
    assert np.mean((lower < truth) & (truth < upper)) > 0.85
    assert (upper - lower).max() < 1  # unaligned draws would span the whole circle
    assert_allclose(ppca.noise_variance_, 0.25, rtol=0.1)
    assert ppca.loadings_.index.equals(FRAME.columns)


def test_ppca_approaches_maximum_likelihood(ppca):
    oracle = decomposition.PCA(3).fit(TABLE)
    assert_allclose(ppca.get_covariance(), oracle.get_covariance(), atol=0.15)
    assert_allclose(ppca.score(FRAME), oracle.score(TABLE), atol=0.02)
    signal = 1 - oracle.noise_variance_ / oracle.explained_variance_
    assert_allclose(
        ppca.explained_variance_ratio_, oracle.explained_variance_ratio_ * signal, atol=0.01
    )
    assert (abs(correlations(ppca.transform(FRAME), oracle.transform(TABLE))) > 0.999).all()
    residuals = TABLE - ppca.inverse_transform(ppca.transform(FRAME))
    assert_allclose(residuals.var(), 0.25 * 7 / 10, rtol=0.1)


def test_diagonal_noise_and_varimax_approach_factor_analysis():
    loadings = np.kron(np.diag([0.9, 0.7]), np.ones((4, 1)))
    table = stats.zscore(simulate(2000, loadings, noise=np.linspace(0.4, 0.9, 8)))
    ours = PPCA(2, noise="diagonal", rotation="varimax", **QUICK).fit(table)
    oracle = decomposition.FactorAnalysis(2, rotation="varimax", tol=1e-6).fit(table)
    assert_allclose(ours.noise_variance_, oracle.noise_variance_, atol=0.02)
    assert_allclose(abs(ours.components_), abs(oracle.components_), atol=0.02)


@pytest.mark.parametrize("name", ["ppca", "pls", "cca"])
def test_two_seeds_agree(name, request):
    first = request.getfixturevalue(name)
    data = {"ppca": (FRAME,), "pls": (X, Y[:, 0]), "cca": (X, Y)}[name]
    second = clone(first).set_params(random_state=1).fit(*data)
    assert not np.array_equal(first.components_, second.components_)
    assert_allclose(first.components_, second.components_, atol=0.08)


def test_results_follow_a_change_of_units():
    factor, shift = 10.0 ** np.arange(-4, 4), 1e3
    plain = SupervisedPCA(4, **LONG).fit(X, Y[:, 0])
    scaled = SupervisedPCA(4, **LONG).fit((X + shift) * factor, 50 * Y[:, 0])
    assert_allclose(scaled.coef_ * factor / 50, plain.coef_, atol=0.01)
    assert_allclose(scaled.components_ / factor, plain.components_, atol=0.1)
    shifted = scaled.score_samples((NEW_X + shift) * factor) + np.log(factor).sum()
    assert_allclose(shifted.mean(), plain.score_samples(NEW_X).mean(), atol=0.01)


def test_predictions_approach_least_squares_and_cover(pls):
    oracle = LinearRegression().fit(X, Y[:, 0])
    assert_allclose(pls.score(NEW_X, NEW_Y[:, 0]), oracle.score(NEW_X, NEW_Y[:, 0]), atol=0.01)
    assert_allclose(pls.predict(NEW_X), NEW_X @ pls.coef_ + pls.intercept_)
    lower, upper = pls.interval("coef_")
    assert ((lower < pls.coef_) & (pls.coef_ < upper)).all()
    for rows in (NEW_X, np.where(np.arange(8) < 6, np.nan, NEW_X), NEW_X * np.nan):
        lower, upper = pls.predict_interval(rows)
        assert 0.87 < np.mean((lower < NEW_Y[:, 0]) & (NEW_Y[:, 0] < upper)) < 0.93


def test_pls_reports_only_what_is_identified(pls):
    assert pls.n_identified_ == 1
    assert not pls.y_components_[1:].any()
    oracle = cross_decomposition.PLSRegression(1, scale=False).fit(X, Y[:, 0])
    assert_allclose(pls.vip_, np.sqrt(8) * abs(oracle.x_weights_[:, 0]), atol=0.06)
    other_split = PLS(1, 3, standardize=False, **LONG).fit(X, Y[:, 0])
    assert_allclose(other_split.components_[0], pls.components_[0], atol=0.06)


@pytest.mark.parametrize("noise", ["per_view", "full"])
def test_pls_with_fewer_shared_components_than_targets_has_reduced_rank(noise):
    fit = PLS(2, 2, noise=noise, standardize=False, **QUICK).fit(X, Y[:, :3])
    assert list(fit.explained_variance_by_view_.index[2:]) == ["x_private_0", "x_private_1"]
    assert not fit.explained_variance_by_view_["y"][2:].any()
    sizes = np.linalg.svd(fit.coef_, compute_uv=False)
    assert sizes[2] < 0.05 * sizes[0]


def test_cca_recovers_the_canonical_correlations(cca):
    joint = BLOCKS @ BLOCKS.T + 0.25 * np.eye(14)
    product = np.linalg.solve(joint[:8, :8], joint[:8, 8:]) @ np.linalg.solve(
        joint[8:, 8:], joint[8:, :8]
    )
    truth = np.sqrt(np.sort(np.linalg.eigvals(product).real)[:-3:-1])
    lower, upper = cca.interval("canonical_correlations_", 0.999)
    assert ((lower < truth) & (truth < upper) & (upper - lower < 0.15)).all()

    oracle = cross_decomposition.CCA(2).fit(X, Y)
    ours, theirs = (correlations(*fit.transform(NEW_X, NEW_Y)) for fit in (cca, oracle))
    assert (ours > theirs - 0.003).all()
    shares = cca.explained_variance_by_view_
    assert shares.loc["y_private_0", "x"] == shares.loc["x_private_1", "y"] == 0
    assert_allclose(shares["x"].sum(), 1 - 2 / np.trace(joint[:8, :8]), atol=0.02)


def test_scores_are_calibrated_and_fall_back_to_the_prior(cca):
    x_scores, y_scores, x_std, y_std = cca.transform(NEW_X, NEW_Y * np.nan, return_std=True)
    assert_allclose(x_scores, cca.transform(NEW_X))
    assert_allclose(x_scores.var(axis=0) + np.mean(x_std**2, axis=0), 1, atol=0.1)
    assert_allclose(y_scores, 0, atol=1e-12)
    assert_allclose(y_std, 1)


@pytest.mark.parametrize("noise", ["per_view", "full"])
def test_the_draws_describe_new_rows_in_the_data_units(noise):
    x, y = 100 * X[:300], Y[:300] / 100
    fit = CCA(2, (2, 1), noise=noise, draws=50, tune=50, chains=1, random_state=0).fit(x, y)
    drawn = pm.sample_posterior_predictive(
        fit.idata_,
        fit.model_,
        random_seed=0,
        progressbar=False,
        compile_kwargs={"mode": "FAST_COMPILE"},
    ).posterior_predictive
    rows = np.concatenate([drawn["x"], drawn["y"]], axis=-1).reshape(-1, 14)
    assert_allclose(rows.std(axis=0), np.hstack([x, y]).std(axis=0), rtol=0.1)
    assert_allclose(np.corrcoef(rows.T), np.corrcoef(x.T, y.T), atol=0.12)


def test_imputation_from_a_fit_with_gaps_covers_the_truth():
    truth = TABLE[:200]
    holed = with_gaps(truth, 0.15)
    holed[0] = np.nan
    gaps, fit = np.isnan(holed), PPCA(3, standardize=False, **QUICK).fit(holed)
    filled, (lower, upper) = fit.impute(holed), fit.impute_interval(holed)
    assert_array_equal(filled[~gaps], truth[~gaps])
    assert_allclose(filled[0], fit.mean_, atol=0.05)
    assert np.std((filled - truth)[gaps]) < 0.6 * truth.std(axis=0).mean()
    assert 0.85 < np.mean(((lower < truth) & (truth < upper))[gaps]) < 0.95


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(
    "estimator",
    [
        PLS(1, 0, noise="shared", **QUICK),
        SupervisedPCA(2, noise="diagonal", **QUICK),
        CCA(1, 1, **QUICK),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_a_single_target_with_gaps_approaches_least_squares(estimator, width):
    table = simulate(300, np.ones((width + 1, 1)))
    holed = with_gaps(table, 0.1)
    whole = holed[~np.isnan(holed).any(axis=1)]
    expected = LinearRegression().fit(whole[:, :-1], whole[:, -1]).predict(table[:, :-1])
    fit = clone(estimator).fit(holed[:, :-1], holed[:, -1])
    assert np.sqrt(np.mean((fit.predict(table[:, :-1]) - expected) ** 2)) < 0.1 * expected.std()


def test_gaps_do_not_start_a_column_without_noise():
    """A surplus component could take that column for itself and keep it."""
    holed = with_gaps(simulate(300, np.ones((4, 1)), noise=0.5), 0.1)
    fit = PPCA(2, noise="diagonal", draws=5, tune=5, chains=8, random_state=0).fit(holed)
    # The surplus leaves each column's noise open. One that starts with none stays near 0.001.
    assert np.sqrt(fit.noise_variance_).min() > 0.02


def test_impute_keeps_the_container(ppca, cca):
    frame = FRAME[:4].round().astype({"a": "int64", "b": "Int64", "c": "float32"})
    frame.iloc[0, 1:3] = np.nan
    filled = ppca.impute(frame)
    assert filled.notna().all(axis=None)
    assert list(filled.dtypes[:3]) == ["int64", "float64", "float32"]
    pd.testing.assert_frame_equal(filled[1:], frame[1:], check_dtype=False)

    holed = with_gaps(X[:4], 0.3)
    expected = cca.impute(holed)
    masked = np.ma.array(X[:4], mask=np.isnan(holed))
    for container in (holed.tolist(), xr.DataArray(holed), masked):
        result = cca.impute(container)
        assert type(result) is type(container)
        assert_allclose(result, expected)

    # A whole view, with its rows in another order.
    _, y = cca.impute(pd.DataFrame(X[:4]), pd.DataFrame(np.nan, [2, 0, 3, 1], range(6)))
    assert_allclose(y, cca.predict(X[[2, 0, 3, 1]]))


def test_auto_counts_the_components():
    settings = QUICK | {"standardize": False, "draws": 20}
    assert PPCA("auto", **settings).fit(TABLE).n_components_ == 3
    cca = CCA("auto", "auto", **settings).fit(X, Y)
    assert (cca.n_components_, cca.n_private_) == (2, (2, 1))
    pls = PLS("auto", "auto", **settings).fit(X, Y[:, 0])
    assert (pls.n_identified_, pls.n_components_, pls.n_private_) == (1, 2, 2)


def test_constant_column_changes_nothing_else():
    def padded(table):
        return np.insert(table, 2, 0.1, axis=1)

    plain, fit = (PLS(1, 3, **QUICK).fit(x, Y[:, 0]) for x in (X, padded(X)))
    assert fit.coef_[2] == fit.vip_[2] == fit.components_[0, 2] == 0
    assert_allclose(fit.predict(padded(NEW_X)), plain.predict(NEW_X), atol=0.02)
    assert_allclose(fit.impute(np.full((1, 9), np.nan))[0, 2], 0.1)


def test_constant_columns_give_their_view_no_more_weight():
    plain, padded = (
        SupervisedPCA(2, standardize=False, **BRIEF, random_state=0).fit(x, Y[:100, 0])
        for x in (X[:100], np.hstack([X[:100], np.ones((100, 20))]))
    )
    assert_allclose(padded.explained_variance_ratio_, plain.explained_variance_ratio_, rtol=1e-6)
    assert_allclose(abs(padded.components_[:, :8]), abs(plain.components_), atol=1e-6)


def test_wide_data_needs_no_square_matrix():
    table = simulate(60, np.random.default_rng(0).normal(size=(5000, 2)))
    holed = table[:3].copy()
    holed[:, ::2] = np.nan
    tracemalloc.start()
    try:
        fit = PPCA(2, **BRIEF, random_state=0).fit(table)
        fit.transform(table, return_std=True)
        fit.score(table)
        filled = fit.impute(holed)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5000**2 * 8 / 4
    assert np.std((filled - table[:3])[:, ::2]) < 0.55


REFUSED = {
    r"all missing \(NaN\) in column\(s\) \['c'\]": lambda: PPCA(1).fit(FRAME.assign(c=np.nan)),
    "Every column of `y` is constant": lambda: PLS(1, 1).fit(X, np.ones(len(X))),
    "Too many components": lambda: PPCA(11).fit(TABLE),
    "`y` has 5 rows, but `X` has 1500": lambda: CCA(1, 1).fit(X, Y[:5]),
    "indexes": lambda: SupervisedPCA(1).fit(FRAME, pd.Series(TABLE[:, 0])),
    "`n_components` must be": lambda: PPCA("all").fit(TABLE),
    "`rotation` must be": lambda: PPCA(1, rotation="promax").fit(TABLE),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


def test_bad_requests_are_refused_by_name(cca):
    with pytest.raises(ValueError, match="`y` has the columns"):
        cca.transform(X, Y[:, :2])
    with pytest.raises(ValueError, match="`name` must be one of"):
        cca.interval("vip_")
    with pytest.raises(ValueError, match="`probability` must be"):
        cca.predict_interval(X, 90)


@pytest.mark.parametrize("kind", [PPCA, CategoricalPCA])
def test_a_failed_refit_does_not_pass_for_a_fit(kind):
    table = np.random.default_rng(0).integers(3, size=(40, 4))
    fit = kind(1, draws=10, tune=10, chains=1, random_state=0).fit(table)
    with pytest.raises(ValueError, match=r"constant|one level"):
        fit.fit(0 * table)
    with pytest.raises(NotFittedError):
        fit.transform(table)
