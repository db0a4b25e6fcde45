"""The latent estimators on Dask input agree with themselves in memory, and with PyMC."""

import os
import pickle
import sys

import cloudpickle
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import scipy
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError

import conjmc
from conjmc import models
from conjmc.cluster import is_lazy
from conjmc.models.estimators.algebra.row_stats import RowStats
from tests.oracles import log_joint

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers need not import the tests

ROWS = 600
QUICK = {"draws": 150, "tune": 100, "chains": 2, "random_state": 0}


def simulate(rows, seed=0):
    fixed, rng = np.random.default_rng(1), np.random.default_rng(seed)
    z = rng.normal(size=(rows, 2))
    x = z @ fixed.normal(size=(2, 6)) + rng.normal(0, 0.4, (rows, 6)) + np.arange(6)
    y = z[:, :1] @ fixed.normal(size=(1, 3)) + rng.normal(0, 0.4, (rows, 3))
    return pd.DataFrame(x, columns=list("abcdef")), pd.DataFrame(y, columns=list("uvw"))


X, Y = simulate(ROWS)
LAZY_X, LAZY_Y = (dd.from_pandas(table, 5) for table in (X, Y))


@pytest.fixture(scope="module")
def pls():
    return models.PLS(1, 1, noise="per_view", predictive_draws=20, **QUICK).fit(LAZY_X, LAZY_Y)


@given(st.lists(st.integers(0, 30), max_size=6), st.integers(2, 30), st.sampled_from([0, 1e8]))
def test_summaries_of_any_split_have_the_moments_of_the_whole(cuts, rows, offset):
    table = X[:rows].assign(constant=0.1).to_numpy() + offset
    summary = RowStats.merge([RowStats.of([part]) for part in np.split(table, sorted(cuts))])
    assert len(summary.root) < summary.count == rows
    assert_allclose(summary.mean - offset, (table - offset).mean(0), atol=1e-12 + 1e-15 * offset)
    covariance = np.cov((table - offset).T, bias=True)
    assert_allclose(summary.root.T @ summary.root / rows, covariance, atol=1e-12 + 1e-14 * offset)
    assert summary.sd[-1] == 0


def assert_same_posterior(found, expected, names):
    """Centres within half a standard deviation, and the same widths."""
    for name in names:
        (low, high), (own_low, own_high) = (fit.interval(name) for fit in (expected, found))
        width = high - low
        assert np.all(abs(own_low + own_high - low - high) / 2 <= 0.15 * width), name
        assert_allclose(own_high - own_low, width, rtol=0.35, err_msg=name)


@pytest.mark.parametrize(
    ("estimator", "extra"),
    [
        (models.PPCA(2, noise="diagonal"), []),
        (models.SupervisedPCA(2, standardize=False), ["coef_"]),
        (models.PLS(1, 1), ["coef_", "vip_"]),
        (models.CCA(1, (1, 0), relevance=False), ["coef_", "canonical_correlations_"]),
    ],
    ids=["PPCA", "SupervisedPCA", "PLS", "CCA"],
)
def test_fit_is_the_same_as_in_memory(estimator, extra):
    estimator = clone(estimator).set_params(draws=300, random_state=0)
    x = X.assign(constant=3.0) + 1e8
    expected = clone(estimator).fit(x, Y)
    found = estimator.fit(dd.from_pandas(x, 7), LAZY_Y)
    assert_same_posterior(found, expected, ["mean_", "noise_variance_", "components_", *extra])
    assert_array_equal(found.feature_names_in_, expected.feature_names_in_)
    pd.testing.assert_index_equal(found.loadings_.index, expected.loadings_.index)
    assert found.idata_["posterior"].sizes == expected.idata_["posterior"].sizes
    assert set(found.idata_.children) == {"posterior", "sample_stats"}


@pytest.mark.parametrize("estimator", [models.PLS, models.CCA])
def test_full_noise_is_the_same_as_in_memory(estimator):
    x = X.assign(constant=3.0) + 1e8
    expected = estimator(noise="full", random_state=0).fit(x, Y)
    found = estimator(noise="full", random_state=1).fit(dd.from_pandas(x, 7), LAZY_Y)
    assert_same_posterior(found, expected, ["mean_", "noise_variance_", "components_", "coef_"])
    assert set(found.idata_.children) == {"posterior"}
    ours, theirs = log_joint(found.model_), log_joint(expected.model_)
    # `w_x` is in the columns' standard deviations, whose rounding the offset of 1e8 would magnify.
    units = (expected._full.unit / found._full.unit)[: X.shape[1], None]
    assert_allclose(units, 1, rtol=1e-8)
    for number in range(10):
        draw = found.idata_["posterior"].isel(chain=0, draw=number)
        point = {name: values.to_numpy() for name, values in draw.items()}
        converted = {name: x * units if name == "w_x" else x for name, x in point.items()}
        assert_allclose(ours(point), theirs(converted), rtol=1e-7)


def test_numbers_of_components_are_chosen_from_all_the_rows():
    """The second component is too weak to be found in a few hundred."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50_000, 6)) * [3, 1.04, 1, 1, 1, 1]
    estimator = models.PPCA(noise="shared", standardize=False, **QUICK)
    assert estimator.fit(da.from_array(x, chunks=(9000, 4))).n_components_ == 2
    assert estimator.fit(da.from_array(x[:300])).n_components_ == 1


def test_fewer_rows_than_columns():
    x = np.hstack([X[:12], Y[:12], X[:12] ** 2])
    estimator = models.PPCA(1, draws=400, random_state=0)
    found = clone(estimator).fit(da.from_array(x, chunks=5))
    assert_same_posterior(found, estimator.fit(x), ["mean_", "noise_variance_"])


def test_a_long_table_in_memory_keeps_its_rows_in_the_model():
    x = simulate(30_000)[0]
    fit = models.PPCA(2, standardize=False, **QUICK).fit(x)
    assert_array_equal(fit.idata_["observed_data"]["x"], x)
    direct = conjmc.sample(150, model=fit.model_, var_names=["sigma"], random_seed=0, quiet=True)
    assert set(fit.idata_.children) == set(direct.children)
    sigma, expected = (idata["posterior"]["sigma"] for idata in (fit.idata_, direct))
    assert abs(sigma.mean() - expected.mean()) < 0.4 * expected.std()
    assert_allclose(sigma.std(), expected.std(), rtol=0.25)


def test_no_rows_reach_the_client(cluster):
    """Each block is made on a worker, which tells the client nothing but a few numbers."""
    client = os.getpid()

    def block(seed):
        assert os.getpid() != client
        return simulate(50_000, seed)[0].to_numpy()

    x = da.concatenate(
        [da.from_delayed(dask.delayed(block)(i), (50_000, 6), float) for i in range(8)]
    )
    with dask.distributed.get_task_stream() as stream:
        fit = models.PPCA(2, standardize=False, **QUICK).fit(x)
        scores = fit.transform(x)
    assert is_lazy(scores)
    last = [task for task in stream.data if "conjmc" in str(task["key"])]
    assert 0 < max(task["nbytes"] for task in last) < 10_000
    assert fit.model_["x_data"].get_value().shape == (10, 6)

    reference = PCA(2).fit(np.vstack([simulate(50_000, i)[0] for i in range(8)]))
    assert_allclose(fit.get_covariance(), reference.get_covariance(), atol=2e-3)
    low, high = fit.interval("mean_")
    standard_errors = np.sqrt(np.diag(reference.get_covariance()) / len(x))
    assert_allclose(high - low, 2 * 1.645 * standard_errors, rtol=0.25)
    assert_allclose(scores[:5].compute(), fit.transform(x[:5].compute()))


def test_the_model_has_the_likelihood_of_all_the_rows(pls):
    draw = pls.idata_["posterior"].isel(chain=0, draw=0)
    point = {v: draw[v.name].to_numpy() for v in pls.model_.free_RVs}
    observed = pls.model_["xy"]
    logp = pm.logp(observed, pls.model_["xy_data"].get_value(), warn_rvs=False).sum()

    w = np.block([[draw["w_x"].values, draw["b_x"].values], [draw["w_y"].values, np.zeros((3, 1))]])
    noise = np.r_[draw["sigma_x"].item() * X.std(ddof=0), draw["sigma_y"].item() * Y.std(ddof=0)]
    rows = scipy.stats.multivariate_normal(
        np.r_[draw["mu_x"], draw["mu_y"]], w @ w.T + np.diag(noise**2)
    )
    found = logp.eval(point, mode="FAST_COMPILE", on_unused_input="ignore")
    assert_allclose(found, rows.logpdf(np.hstack([X, Y])).sum(), rtol=1e-9)
    assert conjmc.explain(pls.model_).route == "mcmc"  # no solver may overlook the weights


def test_weights_need_the_marginal_form():
    with pytest.raises(ValueError, match="`total_size` needs `marginal=True`"):
        models.ppca(X, 2, total_size=1000)


CONTAINERS = {
    "frame": lambda t: dd.from_pandas(t, 5),
    "nullable": lambda t: dd.from_pandas(t.astype("Float64"), 3),
    "empty partition": lambda t: dd.from_pandas(t, 3).repartition(
        divisions=[0, 0.2, 0.4, ROWS - 1]
    ),
    "xarray": lambda t: xr.DataArray(t).chunk(170),
    "values": lambda t: dd.from_pandas(t, 4).values,
    "array": lambda t: da.from_array(t.to_numpy(), chunks=(250, 2)),
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("container", CONTAINERS)
def test_new_rows_give_lazy_results(pls, container):
    gappy_x, gappy_y = X.mask(X > 6), Y.mask(Y > 1)
    x, y = map(CONTAINERS[container], (gappy_x, gappy_y))
    for call in (
        lambda x, y: pls.transform(x, y, return_std=True),
        lambda x, y: pls.predict_interval(x),
        lambda x, y: (pls.predict(x), pls.score_samples(x, y)),
        lambda x, y: (pls.inverse_transform(pls.transform(x)),),
    ):
        results = call(x, y)
        assert all(map(is_lazy, results))
        for found, expected in zip(dask.compute(*results), call(gappy_x, gappy_y), strict=True):
            assert_allclose(found, expected, atol=1e-10)
    weights = np.arange(ROWS) % 3
    assert_allclose(pls.score(x, y, weights), pls.score(gappy_x, gappy_y, weights))
    assert_allclose(pls.score(x, gappy_y.assign(w=0.1)), pls.score(gappy_x, gappy_y.assign(w=0.1)))


def test_one_target_from_parquet(cluster, tmp_path):
    dd.from_pandas(X.join(Y), 6).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    cca = models.CCA(1, (1, 0), **QUICK)
    scores = cca.fit_transform(frame[list(X)], frame["u"])
    assert list(cca.idata_["posterior"]["target"]) == ["u"]
    assert_allclose(dask.compute(*scores), cca.transform(X, Y["u"]))
    assert_allclose(cca.predict(frame[list(X)]).compute(), cca.predict(X))
    assert_allclose(cca.score(frame[list(X)], frame["u"]), cca.score(X, Y["u"]))


def test_ppca_scores_and_pickles():
    fit = pickle.loads(pickle.dumps(models.PPCA(2, **QUICK).fit(LAZY_X)))
    assert_allclose(fit.score(LAZY_X), fit.score(X))
    scores, expected = fit.transform(LAZY_X), fit.transform(X)
    fit.fit(LAZY_X * 2)
    assert_allclose(scores.compute(), expected)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (LAZY_X.assign(c=LAZY_X["c"].where(LAZY_X["c"] < 2)), Y, r"`X` has missing .*\['c'\]"),
        (X, LAZY_Y["u"].where(LAZY_Y["u"] < 1), r"`y` has missing .*\['u'\]"),
        (LAZY_X / 0, LAZY_Y, "`X` holds an infinite"),
        (LAZY_X, Y[::-1], "`X`, `y` have different labels"),
        (LAZY_X, Y.to_numpy()[1:], "`X` has 600, `y` has 599"),
        (LAZY_X * 0, LAZY_Y, "Every column of `X` is constant"),
        (LAZY_X.loc[:2], LAZY_Y.loc[:2], "Too many components"),
        (da.ones((0, 3)), da.ones(0), "`X` has no rows"),
        (LAZY_X, None, "requires y"),
        (da.ones(ROWS), Y, "Expected 2D array"),
    ],
)
def test_bad_input_is_refused(x, y, message):
    estimator = models.SupervisedPCA(2)
    with pytest.raises(ValueError, match=message):
        estimator.fit(x, y)
    with pytest.raises(NotFittedError):
        estimator.predict(LAZY_X)


def test_columns_are_matched_by_name(pls):
    turned = LAZY_X[list("fedcba")]
    assert_allclose(pls.predict(turned).compute(), pls.predict(X))
    assert_allclose(pls.score(turned, LAZY_Y[list(Y)[::-1]]), pls.score(X, Y))
    with pytest.raises(ValueError, match=r"\['a'\] is missing"):
        pls.predict(LAZY_X[list("fedcb")])


def test_what_would_collect_the_rows_is_refused(pls):
    with pytest.raises(ValueError, match="in memory"):
        pls.impute(LAZY_X)
    with pytest.raises(ValueError, match="set_output"):
        pickle.loads(pickle.dumps(pls)).set_output(transform="pandas").transform(LAZY_X)
    with pytest.raises(ValueError, match="`X` is held by Dask"):
        models.CategoricalPCA(1).fit(da.ones((9, 3)))


@pytest.mark.parametrize(
    ("y", "weights", "message"),
    [
        (Y, np.r_[np.nan, np.ones(ROWS - 1)], "`sample_weight` has a missing value"),
        (Y, np.zeros(ROWS), "weight.* non-zero"),
        (Y * np.nan, None, "`y` has no observed value"),
    ],
    ids=["missing weight", "no weight", "no target"],
)
def test_what_has_no_score_is_refused_as_in_memory(pls, y, weights, message):
    for x in (X, LAZY_X):
        with pytest.raises(ValueError, match=message):
            pls.score(x, y, weights)
