"""Categorical PCA: the builder and the estimator."""

import copy
import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from scipy import special, stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import conjmc
from conjmc.models import CategoricalPCA, categorical_pca
from conjmc.models.estimators.mixed.scores import Predictive
from conjmc.models.inputs import levels
from conjmc.models.inputs.columns import canonical_order, read_cells, read_columns

QUICK = {"draws": 20, "tune": 30, "chains": 2, "progressbar": False, "random_state": 0}
SIZES = (3, 2, 4, 3, 2, 3, 3, 4, 3, 3)


def simulate(n_rows, seed=0):
    """Codes from two components of unequal strength, and the true scores."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n_rows, 2))
    logits = (z * [2.2, 1.2] @ rng.normal(size=(2, size)) for size in SIZES)
    return np.transpose([np.argmax(each + rng.gumbel(size=each.shape), 1) for each in logits]), z


def dress(codes):
    """A column of every kind, with gaps wherever the dtype has room for them."""
    frame = pd.DataFrame(codes, np.arange(len(codes))[::-1] + 100, list("abcdefghij"))
    words = np.array(["red", "green", "blue", "grey"])
    frame = frame.assign(
        a=words[frame.a],
        b=frame.b.astype("boolean"),
        c=pd.Categorical.from_codes(frame.c, words, ordered=True),
        d=frame.d.astype("Int8"),
        e=frame.e.astype(bool),
        f=frame.f.astype("float32"),
        g=pd.Series(words[frame.g], frame.index, dtype=object),
    )
    rng = np.random.default_rng(1)
    for name in "abcdfg":
        frame.loc[rng.random(len(frame)) < 0.15, name] = None
    return frame


CODES, TRUE_SCORES = simulate(300)
COMPLETE_A = np.array(["red", "green", "blue"])[CODES[:, 0]]
FRAME = dress(CODES)


@pytest.fixture(scope="module")
def fit():
    return CategoricalPCA(draws=100, tune=100, chains=2, progressbar=False, random_state=0).fit(
        FRAME
    )


@estimator_checks.parametrize_with_checks(
    [CategoricalPCA(draws=4, tune=0, chains=1, tolerance=0.5, progressbar=False)]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_the_builder_has_the_stated_density():
    frame = pd.DataFrame({"a": ["x", "z", None, "y", None], "b": [True, False, True, True, None]})
    model = categorical_pca(frame, 2, loading_scale=0.7, offset_scale=2)
    assert model.coords["level"] == ("a=x", "a=y", "a=z", "b=False", "b=True")
    rng = np.random.default_rng(0)
    w, mu, z = rng.normal(size=(5, 2)), rng.normal(size=5), rng.normal(size=(4, 2))
    logits = z @ w.T + mu
    expected = (
        sum(stats.norm(0, sd).logpdf(value).sum() for sd, value in ((0.7, w), (2, mu), (1, z)))
        + special.log_softmax(logits[:, :3], axis=1)[[0, 1, 3], [0, 2, 1]].sum()
        + special.log_softmax(logits[:, 3:], axis=1)[range(4), [1, 0, 1, 1]].sum()
    )
    assert_allclose(model.compile_logp()({"w": w, "mu": mu, "z": z}), expected)
    assert conjmc.explain(model).route == "gibbs"


@pytest.mark.parametrize("names", [["a", "a_data"], ["km/h", "b"], [1, "1"]], ids=str)
def test_the_builder_takes_any_column_labels(names):
    model = categorical_pca(pd.DataFrame([[0, 1], [1, 0]], columns=names), 1)
    assert [variable.name for variable in model.observed_RVs] == ["y_0", "y_1"]
    assert len(set(model.coords["level"])) == 4


@pytest.mark.parametrize("build", [categorical_pca, lambda x, k: CategoricalPCA(k).fit(x)])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"id{i}" for i in range(300)], "identifier"),
        (pd.Categorical(range(300)), "identifier"),
        (np.arange(300) % 20 / 7, "continuous"),
        (np.arange(300) % 70, "continuous"),
        (None, "all missing"),
        ([np.inf, 1] * 150, "infinite"),
        ([[1], [2]] * 150, "one label"),
        ([1j, 2j] * 150, "complex"),
    ],
)
def test_a_column_that_is_not_categorical_is_named(build, cells, message):
    with pytest.raises(ValueError, match=f"'odd'.*{message}"):
        build(FRAME.assign(odd=cells), 2)


@pytest.mark.parametrize(
    ("table", "n_components", "message"),
    [
        (FRAME.assign(odd="same"), 2, "one level.*'odd'"),
        (FRAME[["a", "a"]], 1, "repeated"),
        (FRAME[["a", "b"]], 4, "Too many components"),
        (FRAME, 0, "n_components"),
        (FRAME[:0], 1, "must have rows"),
        (["x", "y"], 1, "rows by columns"),
    ],
)
def test_the_builder_refuses_bad_input(table, n_components, message):
    with pytest.raises(ValueError, match=message):
        categorical_pca(table, n_components)


@given(st.permutations(range(len(SIZES))), st.permutations(range(4)), st.integers(0, 100))
def test_the_canonical_order_ignores_positions_and_labels(positions, relabelling, seed):
    def canonical(table):
        frame = levels.as_frame("X", table)
        columns = read_columns(frame, "categorical")
        columns = canonical_order(columns, read_cells(columns, frame))
        return read_cells(columns, frame[[column.name for column in columns]])

    codes, _ = simulate(8, seed)  # so few rows that many counts tie
    assert_array_equal(canonical(np.take(relabelling, codes[:, positions])), canonical(codes))


def test_reordering_levels_and_columns_changes_no_digit():
    other = FRAME.assign(c=FRAME.c.cat.reorder_categories(FRAME.c.cat.categories[::-1]))
    other = other.assign(h=10 - other.h).iloc[:, ::-1]
    first, second = (CategoricalPCA(**QUICK).fit(frame) for frame in (FRAME, other))
    assert_array_equal(first.transform(FRAME[:20]), second.transform(other[:20]))
    assert_array_equal(first.loadings_.loc["c"], second.loadings_.loc["c"][::-1])
    assert_array_equal(first.loadings_.loc["h"], second.loadings_.loc["h"][::-1])


def test_scores_recover_the_truth_with_honest_uncertainty(fit):
    mean, std = fit.transform(FRAME, return_std=True)
    left, _, right = np.linalg.svd(TRUE_SCORES.T @ mean)
    errors = (TRUE_SCORES @ left @ right - mean) / std
    assert_allclose(errors.std(axis=0), 1, atol=0.2)
    assert std.mean() < 0.5
    assert fit.explained_variance_[0] > fit.explained_variance_[1]


def test_two_seeds_agree(fit):
    other = clone(fit).set_params(random_state=1).fit(FRAME)
    assert (np.abs(other.loadings_ - fit.loadings_) < fit.loadings_std_).all(axis=None)
    assert_allclose(other.transform(FRAME[:30]), fit.transform(FRAME[:30]), atol=0.25)


def test_a_level_lies_among_the_rows_that_have_it(fit):
    centres = pd.DataFrame(fit.transform(FRAME)).groupby(FRAME.h.to_numpy()).mean()
    assert_allclose(fit.level_coordinates_.loc["h"], centres, atol=0.2)


def test_the_aligned_draws_describe_new_rows(fit):
    assert set(fit.idata_.posterior.data_vars) == {"w", "mu"}
    new = pm.sample_posterior_predictive(
        fit.idata_, fit.model_, var_names=["y_h"], random_seed=0, progressbar=False
    )
    shares = np.bincount(new.posterior_predictive["y_h"].values.ravel()) / (200 * len(FRAME))
    assert_allclose(shares, FRAME.h.value_counts(normalize=True), atol=0.03)


def test_probabilities_are_labelled_and_sum_to_one(fit):
    rows = FRAME[:5].assign(h=np.nan)
    shares = fit.predict_proba(rows)
    assert shares.index.equals(rows.index)
    assert shares["e", True].equals(shares["e"].iloc[:, 1].rename(("e", True)))
    assert [repr(label) for label in shares["h"]] == ["0", "1", "2", "3"]
    assert_allclose(shares.T.groupby(level="column").sum(), 1)


def test_probabilities_follow_the_chain_rule(fit):
    """It holds given one draw. Over many, a row's cells would also favour some of them."""
    rows, one, tolerance = FRAME[:5].assign(h=np.nan), copy.copy(fit), 0.002
    one._predictive = Predictive(fit._predictive.columns, fit._predictive.draws[:1])
    shares = one.set_params(tolerance=tolerance).predict_proba(rows)["h"].to_numpy()
    joint = np.transpose([one.score_samples(rows.assign(h=level)) for level in range(4)])
    # The stated standard errors: 2 `tolerance` for each logarithm, and half of it for a share.
    error = np.hypot(shares * np.sqrt(2) * 2 * tolerance, tolerance / 2)
    assert_array_less(abs(np.exp(joint - one.score_samples(rows)[:, None]) - shares), 4.5 * error)


def test_a_row_s_answer_does_not_depend_on_the_other_rows(fit):
    assert_allclose(fit.transform(FRAME[7:8]), fit.transform(FRAME[:40])[7:8], rtol=1e-9)


def test_an_empty_row_gets_the_prior(fit):
    empty = [[None] * len(SIZES)]
    assert_allclose(fit.transform(empty, return_std=True), [[[0, 0]], [[1, 1]]], atol=0.05)
    assert fit.score(empty) == 0


def test_impute_keeps_the_frame_and_beats_the_commonest_level(fit):
    before, filled = FRAME.copy(), fit.impute(FRAME)
    pd.testing.assert_frame_equal(FRAME, before)
    pd.testing.assert_series_equal(filled.dtypes, FRAME.dtypes)
    assert filled.notna().all(axis=None)
    for name in FRAME:
        seen = FRAME[name].notna()
        pd.testing.assert_series_equal(filled[name][seen], FRAME[name][seen])
    gaps = FRAME.a.isna().to_numpy()
    right = np.mean(filled.a[gaps] == COMPLETE_A[gaps])
    assert right > np.mean(FRAME.a.mode()[0] == COMPLETE_A[gaps]) + 0.1


@pytest.mark.parametrize("blank", [np.nan, None, pd.Categorical([None] * 3, ["grey"])], ids=repr)
def test_impute_fills_a_column_whose_dtype_lacks_the_levels(fit, blank):
    rows = FRAME[:3].assign(a=blank)
    assert fit.impute(rows).a.tolist() == fit.predict_proba(rows)["a"].idxmax(axis=1).tolist()


def test_arrays_come_back_in_their_own_container():
    gaps = np.random.default_rng(0).random(CODES.shape) < 0.1
    holed = np.where(gaps, np.nan, CODES)
    fit = CategoricalPCA(2, **QUICK).fit(holed)
    holed, expected = holed[:9], fit.impute(holed[:9])
    assert_array_equal(expected[~gaps[:9]], CODES[:9][~gaps[:9]])
    for table in (
        holed.astype("float32"),
        holed.tolist(),
        xr.DataArray(holed),
        np.ma.array(CODES[:9], mask=gaps[:9]),
    ):
        filled = fit.impute(table)
        assert type(filled) is type(table)
        assert getattr(filled, "dtype", None) == getattr(table, "dtype", None)
        assert_array_equal(filled, expected)


def test_columns_are_matched_by_name(fit):
    rows = FRAME[:4]
    assert_array_equal(fit.transform(rows.iloc[:, ::-1]), fit.transform(rows.to_numpy()))
    with pytest.raises(ValueError, match=r"\['other'\] is unknown; \['a'\] is missing"):
        fit.transform(rows.rename(columns={"a": "other"}))
    with pytest.raises(ValueError, match=r"9 features.*expecting 10"):
        fit.transform(rows.to_numpy()[:, 1:])


def test_an_unseen_level_is_named_or_ignored(fit):
    rows = FRAME[:4].assign(a="mauve")
    with pytest.raises(ValueError, match="'a' holds 'mauve'"):
        fit.transform(rows)
    lenient = pickle.loads(pickle.dumps(fit)).set_params(handle_unknown="ignore")
    assert_array_equal(lenient.transform(rows), fit.transform(rows.assign(a=None)))
    assert (lenient.impute(rows).a == "mauve").all()


def test_a_pickle_holds_the_draws_once_and_changes_no_answer(fit):
    bare = copy.copy(fit)
    del bare.model_
    assert len(pickle.dumps(bare)) < 0.6 * 8 * (200 * sum(SIZES) * 3 + 2 * CODES.size) + 30_000
    loaded = pickle.loads(pickle.dumps(fit))
    assert_array_equal(loaded.transform(FRAME[:9]), fit.transform(FRAME[:9]))
    for name, cells in loaded.idata_.observed_data.items():
        assert_array_equal(cells, loaded.model_[f"{name}_data"].get_value())


def test_auto_is_the_default_and_the_only_word(fit):
    assert (fit.n_components, fit.n_components_) == ("auto", 2)
    with pytest.raises(ValueError, match="whole number or 'auto', not 'mle'"):
        CategoricalPCA("mle").fit(FRAME)


def test_constant_columns_and_declared_levels():
    frame = FRAME.assign(same="only", c=FRAME.c.cat.add_categories("mauve"))
    fit = CategoricalPCA(**QUICK).fit(frame)
    rows = frame[:4].assign(same=None)
    assert (fit.impute(rows).same == "only").all()
    assert not fit.loadings_.loc["same"].any(axis=None)
    assert 0 < fit.predict_proba(rows)["c", "mauve"].max() < 0.05
    assert np.isfinite(fit.score(rows.assign(c="mauve")))
    with pytest.raises(ValueError, match=r"one level.*'same'"):
        fit.fit(frame[["same"]])
    with pytest.raises(NotFittedError):
        fit.transform(frame[["same"]])


def test_held_out_score_finds_the_second_component():
    split = ShuffleSplit(1, test_size=100, random_state=0)
    search = GridSearchCV(CategoricalPCA(**QUICK), {"n_components": [1, 2]}, cv=split, refit=False)
    assert search.fit(FRAME).best_params_ == {"n_components": 2}


def test_a_pipeline_with_pandas_output():
    pipeline = make_pipeline(CategoricalPCA(**QUICK), LogisticRegression())
    side = TRUE_SCORES[:, 0] > 0
    pipeline.set_output(transform="pandas").fit(FRAME[:200], side[:200])
    assert pipeline.score(FRAME[200:], side[200:]) > 0.85
    scores = pipeline[0].transform(FRAME[200:])
    assert list(scores) == ["categoricalpca0", "categoricalpca1"]
    assert scores.index.equals(FRAME.index[200:])
