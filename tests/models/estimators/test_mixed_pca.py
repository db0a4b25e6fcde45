"""`MixedPCA` on tables that were simulated from its model."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.utils import estimator_checks

from conjmc import plots
from conjmc.models import CategoricalPCA, MixedPCA
from conjmc.models.estimators.algebra import rotation
from conjmc.numerics.dense import nearest_rotation
from tests import containers
from tests.models.estimators.mixed_tables import (
    columns_of,
    log_likelihood,
    random_draws,
    simulate_cells,
)
from tests.plot_reading import ends, words

QUICK = {"draws": 10, "tune": 20, "chains": 1, "progressbar": False, "random_state": 0}
COLUMNS = columns_of((3, 2, 4), (5, 3, 4), 4, 2)
TRUTH = random_draws(COLUMNS, 2, 1.8, seed=1)[0]
KINDS = {"count0": "count", "count1": "count"}
NUMBERS, WORDS = [f"normal{j}" for j in range(4)], np.array(["low", "fair", "good", "high", "top"])


def as_words(frame, names):
    """Before pandas 3, `astype` alone writes a gap as the word "nan"."""
    return frame.astype(dict.fromkeys(names, "str")).where(frame.notna())


def dress(cells):
    frame = pd.DataFrame(cells, columns=[column.name for column in COLUMNS])
    for column in COLUMNS[:6]:
        codes, labels = frame[column.name].fillna(-1).astype(int), WORDS[: len(column.levels)]
        frame[column.name] = pd.Categorical.from_codes(codes, labels, column.kind == "ordinal")
    frame[NUMBERS] = 50 + 10 * frame[NUMBERS]
    return as_words(frame, ["categorical0"]).astype({"count0": "Int16"}).iloc[:, ::-1]


CELLS, TRUE_SCORES = simulate_cells(COLUMNS, TRUTH, 700)
HIDDEN = np.random.default_rng(1).random(CELLS.shape) < 0.15
COMPLETE, FRAME = dress(CELLS), dress(np.where(HIDDEN, np.nan, CELLS))
TRAIN, NEW = FRAME[:400], FRAME[400:]


@pytest.fixture(scope="module")
def fit():
    return MixedPCA(kinds=KINDS, **QUICK | {"draws": 150, "tune": 150, "chains": 2}).fit(TRAIN)


@estimator_checks.parametrize_with_checks(
    [MixedPCA(1, draws=4, tune=0, chains=1, tolerance=0.5, progressbar=False)]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_scores_recover_the_truth_with_honest_uncertainty(fit):
    assert fit.n_components_ == 2
    assert fit.idata_.posterior.attrs["conjmc_route"] == "gibbs"
    mean, std = fit.transform(NEW, return_std=True)
    errors = TRUE_SCORES[400:] @ nearest_rotation(TRUE_SCORES[400:].T @ mean) - mean
    assert_allclose((errors / std).std(axis=0), 1, atol=0.2)
    assert std.mean() < 0.55


def test_the_score_is_near_that_of_the_true_parameters(fit):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    z = np.stack(np.meshgrid(nodes, nodes), axis=2).reshape(-1, 2)
    cells = np.where(HIDDEN, np.nan, CELLS)[400:]
    densities = (
        np.exp(log_likelihood(COLUMNS, TRUTH, z, cells)) @ np.outer(weights, weights).ravel()
    )
    true = np.log(densities / (2 * np.pi)) - np.log(10) * NEW[NUMBERS].notna().sum(axis=1)
    assert -0.25 < np.mean(fit.score_samples(NEW) - true) < 0.08


def test_intervals_cover_the_true_loadings(fit):
    names = [(column.name, "") for column in COLUMNS[3:]]
    rows = fit.loadings_.index.get_indexer(names)
    true = TRUTH.loadings[9:] * np.c_[[10 if name in NUMBERS else 1 for name, _ in names]]
    scale, mean = fit.scale_.to_numpy()[rows, None], fit.loadings_.to_numpy()[rows]
    true = true @ nearest_rotation((true / scale).T @ (mean / scale))
    lower, upper = np.array(fit.interval("loadings_", 0.95))[:, rows]
    assert np.mean((lower < true) & (true < upper)) > 0.75
    assert np.max((upper - lower) / scale) < 0.6


def test_standardised_loadings_and_shares_are_those_of_correlations(fit):
    turned = TRUE_SCORES[:400] @ nearest_rotation(TRUE_SCORES[:400].T @ fit.transform(TRAIN))
    correlations = np.corrcoef(COMPLETE[NUMBERS][:400].T, turned.T)[:4, 4:]
    assert_allclose(fit.loadings_.div(fit.scale_, axis=0).loc[NUMBERS], correlations, atol=0.12)
    ratio, (lower, upper) = fit.explained_variance_ratio_, fit.interval("explained_variance_ratio_")
    assert (lower < ratio).all()
    assert (ratio < upper).all()
    assert ratio[0] > ratio[1]
    assert_allclose(fit.offsets_[NUMBERS], TRAIN[NUMBERS].mean(), atol=1)


def test_impute_keeps_the_table_and_is_calibrated(fit):
    (filled, std), gaps, truth = fit.impute(NEW, return_std=True), NEW.isna(), COMPLETE[400:]
    pd.testing.assert_series_equal(filled.dtypes, NEW.dtypes)
    pd.testing.assert_frame_equal(filled.mask(gaps), NEW)
    assert filled.notna().all(axis=None)
    assert not std.mask(gaps, 0).any(axis=None)
    errors = ((filled[NUMBERS] - truth[NUMBERS]) / std[NUMBERS]).to_numpy()[gaps[NUMBERS]]
    assert_allclose(errors.std(), 1, atol=0.2)
    assert std[NUMBERS].max().mean() < 1.1 * truth[NUMBERS].std().mean()
    assert std["categorical1"][gaps["categorical1"]].isna().all()
    ratings = ["ordinal0", "ordinal1", "ordinal2"]
    guess, true = (x[ratings].apply(lambda column: column.cat.codes) for x in (filled, truth))
    ours, plain = ((x - true).to_numpy()[gaps[ratings]] for x in (guess, true.mean()))
    assert np.mean(ours**2) < np.mean(plain**2)
    assert np.isfinite(fit.score(filled))  # so the counts are whole


def test_probabilities_are_those_of_labels_and_ratings(fit):
    shares = fit.predict_proba(NEW.assign(ordinal0=None))
    assert list(shares.columns.unique("column")) == [column.name for column in COLUMNS[5::-1]]
    assert_allclose(shares.T.groupby(level="column").sum(), 1)
    assert list(shares["ordinal0"]) == list(WORDS)
    frequencies = TRAIN["ordinal0"].value_counts(normalize=True, sort=False)
    assert_allclose(shares["ordinal0"].mean(), frequencies, atol=0.07)


def test_a_shift_for_each_label_is_imputed_beyond_the_components():
    rng = np.random.default_rng(0)
    group, z = rng.integers(0, 6, 300), rng.normal(size=300)
    table = pd.DataFrame(z[:, None] + rng.normal(0, 0.3, (300, 4))).add_prefix("x")
    table = table.assign(group=pd.Categorical(group), x0=table.x0 + group % 3 - 1)
    fit = MixedPCA(1, **QUICK).fit(table[:200])
    errors = fit.impute(table[200:].assign(x0=np.nan)).x0 - table.x0[200:]
    assert errors.std() < 0.45  # the shifts alone have 0.82, and the noise 0.35


def test_units_and_order_change_no_answer(fit):
    other = TRAIN.assign(normal0=TRAIN.normal0 / 1e4 + 1e3, normal1=TRAIN.normal1 * 1e6)
    again = MixedPCA(**fit.get_params() | {"n_components": 2}).fit(other.iloc[:, ::-1])
    rows, same = TRAIN[:30], other[:30]
    assert_allclose(again.transform(same), fit.transform(rows), atol=0.2)
    assert_allclose(again.impute(same).normal1 / 1e6, fit.impute(rows).normal1, atol=0.5)
    shift = np.log(1e-4) * rows.normal0.notna() + np.log(1e6) * rows.normal1.notna()
    assert_allclose(again.score_samples(same) + shift, fit.score_samples(rows), atol=0.5)
    assert_allclose(again.explained_variance_ratio_, fit.explained_variance_ratio_, atol=0.01)


@pytest.mark.parametrize("container", [*containers.TABLES, *containers.MAPPINGS])
def test_any_container_gives_the_same(fit, container):
    rows = as_words(NEW[:12], [x.name for x in COLUMNS[:6]]).astype({"count0": float})
    table = (containers.TABLES | containers.MAPPINGS)[container](rows.iloc[:, ::-1])
    assert_array_equal(fit.transform(table), fit.transform(NEW[:12]))
    filled = fit.impute(table)
    assert type(filled) is type(table)
    found = containers.as_frame(filled, list(rows)[::-1])[list(rows)]
    assert found.to_dict("list") == fit.impute(rows).to_dict("list")


def test_a_polars_table_is_fitted_like_a_pandas_one():
    enums = {x.name: pl.Enum(WORDS[: len(x.levels)].tolist()) for x in COLUMNS[3:6]}
    table = as_words(TRAIN[:60], [x.name for x in COLUMNS[:3]])
    held = pl.from_pandas(table).cast(dict.fromkeys(enums, pl.String)).cast(enums)
    first, second = (MixedPCA(1, KINDS, **QUICK).fit(x) for x in (table, held))
    pd.testing.assert_frame_equal(first.loadings_, second.loadings_)
    assert second.impute(held).schema == held.schema


def test_ratings_keep_their_order_in_pandas_arrow_dtypes():
    table = TRAIN[:60]
    held = pa.Table.from_pandas(table).to_pandas(types_mapper=pd.ArrowDtype)
    first, second = (MixedPCA(1, KINDS, **QUICK).fit(x) for x in (table, held))
    assert second.kinds_["ordinal0"] == "ordinal"
    assert second.categories_["ordinal0"].tolist() == WORDS.tolist()
    pd.testing.assert_frame_equal(first.loadings_, second.loadings_)
    filled, expected = second.impute(held), first.impute(table)["ordinal0"]
    assert filled.dtypes.equals(held.dtypes)
    assert pa.array(filled["ordinal0"]).to_pandas().cat.categories.tolist() == WORDS.tolist()
    assert filled["ordinal0"].tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [str, object])
def test_numbers_with_a_word_for_a_gap_are_not_taken_for_labels(dtype):
    ages = pd.Series(20 + np.arange(60) % 15).astype(dtype).mask(lambda x: x.index < 3, "?")
    table = COMPLETE[NUMBERS][:60].assign(age=ages)
    with pytest.raises(ValueError, match=r"'age' holds numbers, but also \['\?'\]"):
        MixedPCA(1, **QUICK).fit(table)
    assert len(MixedPCA(1, {"age": "categorical"}, **QUICK).fit(table).categories_["age"]) == 16


def test_integers_become_floats_only_for_fractions():
    numbers = COMPLETE[NUMBERS][:60].round().to_numpy(int)
    gaps = np.eye(*numbers.shape, dtype=bool)
    fit = MixedPCA(1, **QUICK).fit(holed := np.where(gaps, np.nan, numbers))
    expected = fit.impute(holed)
    assert (expected[gaps] % 1).all()
    for table, dtype in [
        (np.ma.array(numbers, mask=gaps), float),
        (pd.DataFrame(holed, dtype="Int64"), float),
        (holed.astype(np.float32), np.float32),
    ]:
        filled = np.asarray(fit.impute(table))
        assert filled.dtype == dtype
        assert_allclose(filled, expected, rtol=1e-6)
    assert fit.predict_proba(holed).shape == (60, 0)


def test_constant_columns_and_levels_that_never_occur():
    table = TRAIN[:80].assign(year=2018, none=0, word="only")
    table["ordinal0"] = table["ordinal0"].cat.set_categories(["nil", "low", "poor", *WORDS[1:]])
    fit = MixedPCA(1, KINDS | {"none": "count"}, **QUICK | {"tune": 100}).fit(table)
    filled = fit.impute(table[:3].assign(year=np.nan, none=np.nan, word=None))
    assert filled[["year", "none", "word"]].to_numpy().tolist() == [[2018, 0, "only"]] * 3
    assert not fit.loadings_.loc[["year", "none", "word"]].any(axis=None)
    assert_array_equal(fit.transform(table[:3].assign(year=2020)), fit.transform(table[:3]))
    assert (fit.predict_proba(table)["ordinal0"][["nil", "poor"]].mean() < 0.08).all()


def test_a_table_of_labels_gets_the_model_of_categorical_pca():
    table = TRAIN[["categorical0", "categorical1", "categorical2"]][:80]
    mixed, labels = (kind(1, **QUICK).fit(table) for kind in (MixedPCA, CategoricalPCA))
    assert_allclose(mixed.score_samples(table), labels.score_samples(table), atol=1e-5)


def test_a_pickle_changes_no_answer(fit):
    loaded = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_frame_equal(loaded.impute(NEW[:9]), fit.impute(NEW[:9]))
    assert "12 columns (2 count, 4 normal, 3 ordinal" in loaded._repr_mimebundle_()["text/plain"]


@pytest.fixture(scope="module")
def three_views():
    """One component in all views, one in the first two, and one in the last alone."""
    rng = np.random.default_rng(0)
    pattern = np.repeat([[1, 1, 0], [1, 1, 0], [1, 0, 1]], 5, axis=0)
    w = pattern * [1.2, 0.9, 0.9]
    w[::2, 1:] *= -1
    table = pd.DataFrame(rng.normal(size=(300, 3)) @ w.T + rng.normal(0, 0.7, (300, 15)))
    table[[5, 6]] = (table[[5, 6]] > 0).astype("category")
    views = {"first": range(5), "second": range(5, 10)}
    return table, MixedPCA(3, views=views, **QUICK | {"draws": 60, "tune": 150}).fit(table)


def test_each_view_has_its_share_of_each_component(three_views):
    shares = three_views[1].explained_variance_by_view_
    assert list(shares) == ["first", "second", "other"]
    expected = np.array([[1.44] * 3, [0.81, 0.81, 0], [0, 0, 0.81]]) / (1.44 + 0.81 + 0.49)
    assert_allclose(shares, expected, atol=0.12)
    assert shares.to_numpy()[expected == 0].max() < 0.02


def test_common_axes_undo_any_rotation():
    rng = np.random.default_rng(0)
    pattern = np.repeat([[3, 2, 0], [3, 0, 1], [3, 0, 0]], 4, axis=0)
    loadings = pattern * rng.normal(size=pattern.shape)
    turned = (loadings @ stats.ortho_group.rvs(3, random_state=0))[None].copy()
    rotation.common_axes(turned, np.repeat(range(3), 4))
    assert_allclose(turned[0] @ turned[0].T, loadings @ loadings.T, atol=1e-9)
    assert (np.abs(turned[0]) < 0.03).sum(axis=1).tolist() == (pattern == 0).sum(axis=1).tolist()


def test_the_plots(fit, three_views):
    figure = plots.plot_loadings(fit, components=0, ci_prob=0.8)
    bounds = np.array(fit.interval("loadings_", 0.8))[..., 0] / fit.scale_.to_numpy()
    assert_allclose(ends(figure.axes[0].collections[0], 0), bounds)
    assert {"normal0", "ordinal0", "categorical0: low"} <= set(words(figure))
    assert "ordinal0: top" in words(plots.plot_scores(fit, NEW[:20], levels="ordinal0"))
    assert plots.plot_explained_variance(fit).axes[0].patches[0].get_height() == pytest.approx(
        fit.explained_variance_ratio_[0]
    )
    table, viewed = three_views
    assert len(plots.plot_loadings(viewed).axes) == 9
    assert len(plots.plot_explained_variance(viewed).axes[0].patches) == 9
    plots.plot_scores(MixedPCA(1, **QUICK).fit(table[[0, 1, 2]]), table[[0, 1, 2]][:9])
    plt.close("all")
