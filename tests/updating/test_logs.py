"""An experiment's log credits the right arm, or is refused with the cause."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc import models
from tests import FILES
from tests.containers import TABLES

SDS = pt.constant(np.ones(3))


def by_visitor(labels):
    with pm.Model(coords={"arms": labels}):
        p = pm.Beta("p", 1, 1, dims="arms")
        pm.Bernoulli("y", p[pm.Data("arm", np.empty(0, int))], observed=np.empty(0))
        return conjmc.posterior()


def by_arm(labels, dims="arm"):
    zeros = np.zeros(len(labels), int)
    with pm.Model(coords={"arm": labels} if dims else None) as model:
        p = pm.Beta("p", 1, 1, shape=len(labels), dims=dims)
        pm.Binomial("k", pm.Data("n", zeros), p, observed=zeros)
    return model


def successes(post):
    return (post["p"].args[0] - 1).tolist()


@pytest.mark.parametrize(
    ("labels", "arms", "expected"),
    [
        ([1, 2, 3], [1, 3, 3], [1, 0, 2]),  # 3 is no position
        ([1, 2, 3], [0, 1, 1], [1, 2, 0]),  # 0 is no label
        ([0, 1, 5], [0, 1, 1], [1, 2, 0]),  # the readings agree
        ([10, 20], [20.0, 20.0], [0, 2]),
        ([0.5, 1.0], [0.5, 1.0, 1.0], [1, 2]),
        ([-1, 1], [-1, 1, 1], [1, 2]),
        ([True, False], [True, True, False], [2, 1]),
        ([False, True], [1, 1, 0], [1, 2]),
        (["1", "2", "3"], [3, 1, 1], [2, 0, 1]),  # as a CSV file gives them
        (["01", "02", "03"], [3, 1, 1], [2, 0, 1]),
        (["1.0", "1.5"], [1.0, 1.0, 1.5], [2, 1]),
        (["TRUE", "FALSE"], [True, True, False], [2, 1]),
        ([True, False], ["true", "true", "false"], [2, 1]),
        (["01", "1"], ["1", "1", "01"], [1, 2]),
        ([1, 2, 3], ["1", "2", "2"], [1, 2, 0]),
        ([1, 2, 3], pd.Categorical([1, 2, 2]), [1, 2, 0]),
        (["a", "b"], [1, 1], [0, 2]),
    ],
)
def test_the_one_reading_that_fits_is_taken(labels, arms, expected):
    post = by_visitor(labels).update({"arm": arms, "y": [1] * len(arms)})
    assert successes(post) == expected
    chances = post.predictive("y", {"arm": arms}).mean()
    assert_allclose(chances.sum(), np.dot(expected, post["p"].mean()))


@pytest.mark.parametrize(
    ("labels", "message", "as_labels"),
    [
        ([1, 2, 3], "1 means 1 as a label, and 2 as a position", [2, 0, 0]),
        (["1", "2"], "1 means '1' as a label, and '2' as a position", [2, 0]),
        (["01", "02"], "1 means '01' as a label, and '02' as a position", [2, 0]),
        ([True, False], "1 means True as a label, and False as a position", [2, 0]),
        ([1, 0], "1 means 1 as a label, and 0 as a position", [2, 0]),
    ],
)
def test_two_readings_are_both_shown(labels, message, as_labels):
    prior, log = by_visitor(labels), pl.DataFrame({"arm": [1, 1], "y": [1, 1]})
    for call in (prior.update, lambda data: prior.predictive("y", data)):
        with pytest.raises(ValueError, match=f'`arm`.*{message}.*numbers="labels"'):
            call(log)
    post = prior.update(log, numbers="labels")
    assert successes(post) == as_labels
    assert successes(prior.update(log, numbers="positions"))[:2] == [0, 2]
    assert_allclose(post.predictive("y", log, numbers="labels").mean(), 3 / 4)
    assert_allclose(post.predictive("y", log, numbers="positions").mean(), 1 / 2)
    with pytest.raises(ValueError, match="`numbers` must be"):
        prior.update(log, numbers="label")


def test_numbers_that_fit_neither_reading():
    with pytest.raises(ValueError, match=r"`arm` holds the unknown label\(s\) \[4\].*`extend`"):
        by_visitor([1, 2, 3]).update({"arm": [1, 4], "y": [1, 1]})


def test_a_number_that_two_labels_spell_finds_neither():
    with pytest.raises(ValueError, match=r"unknown label\(s\) \[1.1\]"):
        by_visitor(["1.1", "1.10"]).update({"arm": [1.1], "y": [1]})


def test_an_index_has_the_labels_of_any_table_that_it_picks_from():
    for tables in (lambda mu, arm: (mu[arm], SDS[arm]), lambda mu, arm: (SDS[arm] * mu[arm], 1)):
        with pm.Model(coords={"arms": [1, 2, 3]}):
            mu, arm = pm.Normal("mu", dims="arms"), pm.Data("arm", np.empty(0, int))
            pm.Normal("y", *tables(mu, arm), observed=np.empty(0))
            prior = conjmc.posterior()
        with pytest.raises(ValueError, match="may be labels or positions"):
            prior.update({"arm": [1, 2], "y": [4, 6]})
        post = prior.update({"arm": [1, 3], "y": [4, 6]})
        assert_allclose(post["mu"].mean(), [2, 0, 3])
        assert_allclose(post.predictive("y", {"arm": [3, 1]}).mean(), [3, 2])


def test_labels_that_only_a_deterministic_has_must_agree(tmp_path):
    def build(arms):
        with pm.Model(coords={"arms": arms}) as model:
            mu = pm.Deterministic("mu", 2 * pm.Normal("z", shape=2), dims="arms")
            pm.Normal("y", mu[pm.Data("arm", np.empty(0, int))], 1, observed=np.empty(0))
        return model

    shards = [conjmc.posterior(build([*x])).update({"arm": ["a"], "y": [5]}) for x in ("ab", "ba")]
    with pytest.raises(ValueError, match="the coords of `arms`: the order"):
        conjmc.merge(shards)
    shards[0].save(tmp_path / "post.nc")
    with pytest.raises(ValueError, match="the coords of `arms`: the order"):
        conjmc.load(tmp_path / "post.nc", build(["b", "a"]))
    for path in (tmp_path / "post.nc", FILES / "picked_format_1.nc"):
        assert_allclose(conjmc.load(path, build(["a", "b"]))["z"].mean(), [2, 0])


def test_dask_blocks_share_one_reading():
    def lazy(arms):
        return dd.from_pandas(pd.DataFrame({"day": 1, "arm": arms, "y": 1}), npartitions=2)

    prior = by_visitor([1, 2, 3])
    assert successes(prior.update(lazy([1, 2, 3, 3]))) == [1, 1, 2]
    assert successes(prior.update(lazy([1, 2, 0, 0]))) == [2, 1, 1]
    with pytest.raises(ValueError, match="unknown label"):
        prior.update(lazy([0, 1, 3, 3]))


def test_a_scale_has_its_own_levels():
    post = conjmc.posterior(models.dirichlet_categorical([5, 1, 2, 2])).update({"y": [1, 2]})
    assert post.mean()["p"].to_series().to_dict() == pytest.approx({1: 3 / 9, 2: 4 / 9, 5: 2 / 9})
    assert_allclose(post.update({"y_data": [1, 2]}).parameters["p"]["a"], [3, 5, 3])
    rating = post.predictive("y")
    assert_allclose(rating.pmf([0, 1, 2, 5]), np.array([0, 3, 4, 2]) / 9)
    assert_allclose([rating.mean(), rating.median()], [21 / 9, 2])
    assert_allclose(post.predictive("y", numbers="positions").pmf(0), 3 / 9)
    stars = conjmc.posterior(models.dirichlet_categorical([4.5, 0.5, 4.5])).predictive("y")
    assert_allclose(stars.pmf([0.5, 4.5]), [2 / 5, 3 / 5])
    assert set(stars.rvs(100, random_state=0)) == {0.5, 4.5}


LOG = pd.DataFrame(
    {
        "day": [1, 1, 1, 2, 2, 3],
        "arm": list("cabbca"),
        "n": [10, 20, 30, 40, 50, 60],
        "k": [1, 2, 4, 8, 16, 32],
        "note": ["", "rain", None, "", "", ""],
    }
)
LOGS = {name: hold(LOG) for name, hold in TABLES.items()} | {
    "(day, arm) index": LOG.set_index(["day", "arm"]),
    "(arm, day) index, unnamed": LOG.set_index(["arm", "day"]).rename_axis([None, None]),
    "arm index": LOG.set_index("arm"),
    "totals": LOG.groupby("arm")[["n", "k"]].sum().iloc[::-1],
    "another name": LOG.rename(columns={"arm": "variant"}),
    "positions": LOG.assign(arm=[2, 0, 1, 1, 2, 0]),
    "dict": LOG[["arm", "n", "k"]].to_dict("list"),
    "Series": {
        "k": LOG.set_index(["day", "arm"])["k"],
        "n": LOG.set_index(["day", "arm"])["n"].iloc[::-1],
    },
    "wide": {key: LOG.pivot(index="day", columns="arm", values=key) for key in "kn"},
    "arm by day": {key: LOG.pivot(index="arm", columns="day", values=key) for key in "kn"},
    "day by arm": LOG.set_index(["day", "arm"])[["n", "k"]].to_xarray(),
    "an empty row": LOG.reindex(range(7)),
}


@pytest.fixture(scope="module")
def prior():
    return conjmc.posterior(by_arm(list("abc")))


@pytest.mark.parametrize("log", LOGS)
def test_counts_by_day_and_arm(prior, log):
    assert_allclose(prior.update(LOGS[log])["p"].args, [[35, 13, 18], [47, 59, 44]])


def test_an_index_level_is_a_column():
    with pm.Model(coords={"arms": list("abc")}):
        p, none = pm.Beta("p", 1, 1, dims="arms"), np.empty(0, int)
        pm.Binomial("k", pm.Data("n", none), p[pm.Data("arm", none)], observed=none)
        prior = conjmc.posterior()
    for log in (LOG.set_index(["day", "arm"]), dd.from_pandas(LOG.set_index("arm"), 2)):
        assert successes(prior.update(log)) == [34, 12, 17]
    assert successes(prior.update(LOG.iloc[1])) == [2, 0, 0]


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.integers(0, 9)), max_size=9))
def test_counts_by_arm_and_segment(rows):
    with pm.Model(coords={"arm": ["x", "w"], "segment": [30, 10, 20]}):
        rate = pm.Gamma("rate", 1, 1, dims=("arm", "segment"))
        pm.Poisson("k", rate, observed=np.zeros((2, 3)))
        post = conjmc.posterior()
    shape, exposure = np.ones((2, 3)), np.full((2, 3), 2)
    for arm, segment, count in rows:
        shape[arm, segment] += count
        exposure[arm, segment] += 1
    log = pd.DataFrame(
        [("xw"[i], [30, 10, 20][j], k) for i, j, k in rows], columns=["arm", "segment", "k"]
    )
    assert_allclose(post.update(log)["rate"].mean(), shape / exposure)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG[:3].assign(arm=[2, 0, 1]).rename(columns={"arm": "variant"}), "after `arm`"),
        (LOG[:3].drop(columns="arm"), "does not say which element"),
        (LOG.assign(arm=list("cabbcd")), r"unknown label\(s\) \['d'\].*`extend`"),
        (LOG.assign(arm=[*"cabbc", None]), "`arm` has missing values"),
        (LOG.assign(arm=[0, 1, 2, 3, 0, 1]), "`arm` must hold labels of `arm`, or positions"),
        (LOG.assign(n=[*LOG["n"][:5], None]), "`n` has missing values"),
        (LOG.rename(columns={"arm": "home"}).assign(away="a"), "`away`, `home` could each"),
        (LOG.rename(columns={"k": "K "}), "'K ' differs from `k` only in case"),
        (LOG.rename(columns={"k": "hits", "n": "tries"}), "no observations among its columns"),
        (LOG.rename(columns={"n": "tries"}), "no `n`"),
        (LOG[["day", "arm", "n", "k"]].to_dict("list"), "unknown key `day`"),
    ],
)
def test_a_log_that_would_be_misread(prior, log, message):
    with pytest.raises(ValueError, match=message):
        prior.update(log)


def test_a_log_needs_the_model_to_have_labels():
    with pytest.raises(ValueError, match="Give the model dims"):
        conjmc.posterior(by_arm(list("abc"), dims=None)).update(LOG[:3])


def test_pandas_row_numbers_may_be_labels_or_positions():
    prior, log = conjmc.posterior(by_arm([1, 0])), pd.DataFrame({"n": 9, "k": [3, 5]})
    with pytest.raises(ValueError, match="may be labels or positions"):
        prior.update(log)
    assert successes(prior.update(log, numbers="labels")) == [5, 3]
    assert successes(prior.update(log, numbers="positions")) == [3, 5]
    assert successes(prior.update(log.rename_axis("arm"))) == [5, 3]
    assert successes(conjmc.posterior(by_arm([True, False])).update(log)) == [3, 5]


@pytest.mark.parametrize("dims", ["arm", None])
def test_predictions_for_each_arm_follow_its_label(dims):
    first = {"k": {"a": 0, "b": 3, "c": 8}, "n": 8}
    post = conjmc.posterior(by_arm(list("abc"), dims)).update(first)
    visitors = pd.Series({"c": 30, "a": 10, "b": 20}, name="n")
    logs = [visitors.rename_axis("arm").reset_index()] if dims else []
    for data in ({"n": visitors}, visitors.to_frame(), *logs):
        assert_allclose(post.predictive("k", data).mean(), [1, 8, 27])
    with pytest.raises(ValueError, match="does not say which element"):
        post.predictive("k", pl.DataFrame({"n": [30, 10, 20], "variant": [2, 0, 1]}))


def test_a_spare_column_does_not_hide_a_mistyped_input():
    with pm.Model():
        mean = pm.Normal("b") * pm.Data("dose", [1.0, 2]) + pm.Data("base", [0.0, 0])
        pm.Normal("y", mean, 1, observed=[1.0, 2])
        post = conjmc.posterior()
    with pytest.raises(ValueError, match=r"no `base`.*\['bsae'\]"):
        post.predictive("y", pd.DataFrame({"dose": [0, 0], "bsae": [5, 6]}))
    assert_allclose(post.predictive("y", pd.DataFrame({"dose": [0, 0]})).mean(), 0)


def test_labels_once_seen_are_held_to(tmp_path):
    model = by_arm(list("abc"), dims=None)
    start = conjmc.posterior(model)
    start.update({"k": {"a": 1, "b": 2, "c": 4}, "n": 9}).save(tmp_path / "post.nc")
    post = conjmc.load(tmp_path / "post.nc", model)
    assert successes(post.update({"k": {"c": 1, "a": 5}, "n": 9})) == [6, 2, 5]
    assert successes(post.update({"k": [1, 0, 0], "n": 9})) == [2, 2, 4]
    with pytest.raises(ValueError, match=r"earlier data had \['a', 'b', 'c'\]: \['d'\] is unknown"):
        post.update({"k": {"d": 1, "a": 5, "b": 0}, "n": 9})
    with pytest.raises(ValueError, match="`n` has none"):
        post.update({"k": {"c": 1, "a": 5, "b": 0}, "n": [7, 8, 9]})
    # The counts of integer arms come in the order of their sizes.
    counts = pd.Series([2, 2, 0, 2, 0, 1], name="variant").value_counts()
    assert successes(start.update({"k": counts, "n": 9})) == [2, 1, 3]


def test_the_row_numbers_of_a_sorted_table_are_not_taken_for_arms():
    prior, day = conjmc.posterior(by_arm("abc", dims=None)), LOG[:3].sort_values("arm")[["n", "k"]]
    with pytest.raises(ValueError, match=r"`k` has the unnamed index \[1, 2, 0\]"):
        prior.update(day)
    assert successes(prior.update(day.reset_index(drop=True))) == [2, 4, 1]
    assert successes(prior.update(day, numbers="labels")) == [1, 2, 4]
    assert successes(prior.update({"k": day["k"].to_dict(), "n": 9})) == [1, 2, 4]


def regression():
    with pm.Model() as model:
        mean = pm.Data("x", np.empty((0, 2))) @ pm.Normal("b", shape=2)
        pm.Normal("y", mean, 1, observed=np.empty(0))
    return model


ONE_ROW = pd.DataFrame({"u": [1.0], "v": [0.0]})


def test_column_names_are_held_to_through_dask_and_merge():
    prior = conjmc.posterior(regression())
    first = prior.update({"x": dd.from_pandas(ONE_ROW, 1), "y": np.array([4.0])})
    turned = {"x": ONE_ROW[["v", "u"]], "y": [2]}
    unnamed = prior.update({"x": [[1, 0]], "y": [2]})
    assert_allclose(conjmc.merge([unnamed, first]).update(turned)["b"].mean(), [2, 0])
    assert_allclose(first.prior().update(turned)["b"].mean(), [1, 0])
    with pytest.raises(ValueError, match=r"posterior 1 has seen `x` with the labels \['v', 'u'\]"):
        conjmc.merge([first, prior.update(turned)])


def test_two_orders_of_labels_that_the_model_lacks_are_refused():
    with pm.Model():
        rate = pm.Gamma("rate", 1, 1, shape=2)
        for name in ("calls", "mails"):
            pm.Poisson(name, rate, observed=[0, 0])
        post = conjmc.posterior().update({"calls": {"a": 9, "b": 1}})
    with pytest.raises(ValueError, match=r"`mails` has the labels.*`calls` has them in the order"):
        post.update({"mails": {"b": 1, "a": 9}})


def test_later_rows_of_a_long_table_are_not_labels():
    with pm.Model():
        pm.Poisson("k", pm.Gamma("rate", 1, 1, shape=2), observed=[0, 0])
        post = conjmc.posterior()
    counts = pd.Series([1, 2, 3, 4, 5, 6])
    for start in (2, 4, 0):
        post = post.update({"k": counts[start : start + 2]})
    assert_allclose(post["rate"].mean(), [10 / 5, 13 / 5])


def test_labels_once_seen_grow_with_the_model():
    post = conjmc.posterior(by_arm("ab", dims=None)).update({"k": {"a": 1, "b": 2}, "n": 9})
    post = post.extend(by_arm("abc", dims=None)).update({"k": {"c": 7, "b": 1, "a": 0}, "n": 9})
    assert successes(post.update({"k": {"c": 1}, "n": 9})) == [1, 3, 8]


def test_one_row_of_a_log_is_a_batch(prior):
    for row in (LOG.iloc[0], {"arm": "c", "n": 10, "k": 1}):
        assert_allclose(prior.update(row)["p"].args, [[1, 1, 2], [1, 1, 10]])


def test_an_arm_with_no_success_does_not_lose_its_visitors(prior):
    shown = pd.Series(list("aabbcc"))
    n, k = shown.value_counts(), shown[:3].value_counts()
    with pytest.raises(ValueError, match=r"`n` has the labels \['c'\], which `k` lacks"):
        prior.update({"k": k, "n": n})
    post = prior.update({"k": k.reindex(n.index, fill_value=0), "n": n})
    assert_allclose(post["p"].args, [[3, 2, 1], [1, 2, 3]])


@pytest.mark.parametrize("named", [True, False])
def test_as_many_days_as_arms(prior, named):
    counts = pd.DataFrame([[1] * 3, [2] * 3, [3] * 3], pd.Index(list("bca"), name="arm"))
    counts = counts if named else counts.rename_axis(None)
    assert successes(prior.update({"k": counts, "n": 9})) == [9, 3, 6]
    assert successes(prior.update({"k": counts[[0]], "n": counts[[1]]})) == [3, 1, 2]


@pytest.mark.parametrize("dims", [None, ("arm", "segment")])
@pytest.mark.parametrize("labels", [("ab", "mw"), ([0, 1], [0, 1]), ([True, False], [True, False])])
def test_as_many_segments_as_arms(labels, dims):
    arms, segments = map(list, labels)
    with pm.Model(coords={"arm": arms, "segment": segments}):
        p, zeros = pm.Beta("p", 1, 1, dims=("arm", "segment")), np.zeros((2, 2), int)
        pm.Binomial("k", pm.Data("n", zeros, dims=dims), p, observed=zeros, dims=dims)
        prior = conjmc.posterior()
    log = pd.DataFrame({"arm": np.repeat(arms, 2), "segment": segments * 2, "k": [1, 2, 3, 4]})
    by_segment = log.set_index(["segment", "arm"])["k"]
    assert successes(prior.update(log.assign(n=9)[::-1])) == [[1, 2], [3, 4]]
    for table in (by_segment.unstack("arm"), by_segment.unstack("segment"), by_segment.to_xarray()):
        assert successes(prior.update({"k": table, "n": 9})) == [[1, 2], [3, 4]]
        assert_allclose(prior.predictive("k", {"n": 2 * table}).mean(), [[1, 2], [3, 4]])


def two_matrices(product, dims):
    with pm.Model(coords={"media": ["tv", "web"], "weather": ["rain", "heat"]}):
        terms = (
            product(pm.Data(x, np.empty((0, 2))), pm.Normal(w, dims=dim, shape=2))
            for x, w, dim in zip("UV", "ab", dims, strict=True)
        )
        pm.Normal("y", sum(terms), 1, observed=np.empty(0))
        return conjmc.posterior()


SALES = pd.DataFrame(np.eye(4), columns=["heat", "web", "rain", "tv"]).assign(y=[2, 4, 6, 8])


@pytest.mark.parametrize("product", [pt.matmul, pt.dot, lambda x, w: (x * w).sum(-1)])
def test_two_matrices_of_one_width_find_their_own_columns(product):
    post = two_matrices(product, ["media", "weather"]).update(SALES)
    assert_allclose([post["a"].mean(), post["b"].mean()], [[4, 2], [3, 1]])
    assert_allclose(post.predictive("y", SALES).mean(), [1, 2, 3, 4])
    assert_allclose(post.predictive("y", SALES.iloc[1]).mean(), 2)


@pytest.mark.parametrize(("dim", "message"), [(None, "no `V`"), ("media", "could be those of")])
def test_a_matrix_does_not_take_the_columns_of_another(dim, message):
    with pytest.raises(ValueError, match=message):
        two_matrices(pt.matmul, ["media", dim]).update(SALES)


def test_covariates_that_have_the_names_of_the_inputs():
    rng = np.random.default_rng(0)
    stones = pd.DataFrame(rng.normal(size=(9, 4)), columns=["carat", "x", "y", "price"])
    for columns in (["carat"], ["carat", "x"]):
        post = conjmc.posterior(models.linear_regression(stones[columns], stones["y"]))
        plain = {"x": stones[columns].to_numpy()}
        assert_allclose(post.predictive("y", stones).mean(), post.predictive("y", plain).mean())
        expected = post.update({**plain, "y": stones["y"]})
        assert_allclose(post.update(stones).log_evidence, expected.log_evidence)
    post = conjmc.posterior(models.linear_regression(stones[["carat", "y"]], stones["price"]))
    with pytest.raises(ValueError, match="the column 'y' is a covariate in `x`"):
        post.update(stones)


def test_a_column_for_a_single_value_goes_with_its_rows():
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), pm.Data("sd", 1.0), observed=np.empty(0))
        prior = conjmc.posterior()
    log = pd.DataFrame({"y": [1, 5, None, 2, 3], "sd": [2, 0.5, None, 2, 1]})
    precision = 1 + (log["sd"] ** -2).sum()
    expected = [(log["y"] / log["sd"] ** 2).sum() / precision, 1 / precision]
    for batch in (log, dd.from_pandas(log, 2)):
        assert_allclose(prior.update(batch)["mu"].stats(), expected)
    with pytest.raises(ValueError, match="`sd` has missing values"):
        prior.update(log.fillna({"y": 0}))


def test_observations_do_not_repeat_with_another_array(prior):
    with pytest.raises(ValueError, match="`n` has one more axis than in the model"):
        prior.update({"k": [1, 2, 3], "n": [[5, 5, 5], [6, 6, 6]]})


def test_a_table_that_an_index_looks_up_has_its_labels():
    with pm.Model(coords={"arms": list("abc")}):
        arm, rate = pm.Data("arm", np.empty(0, int)), pm.Gamma("rate", 1, 1, dims="arms")
        pm.Poisson("k", rate[arm] * pm.Data("reach", np.ones(3))[arm], observed=np.empty(0))
        prior = conjmc.posterior()
    data = {"arm": ["a", "c"], "reach": pd.Series({"c": 3, "a": 1, "b": 2})}
    assert_allclose(prior.predictive("k", data).mean(), [1, 3])


@pytest.mark.parametrize("dims", ["outcome", None])
def test_a_density_reads_points_by_the_labels_that_updates_do(dims):
    with pm.Model(coords={"outcome": ["u", "v"]} if dims else None):
        pm.MvNormal("y", pm.Normal("mu", shape=2, dims=dims), np.eye(2), observed=np.empty((0, 2)))
        post = conjmc.posterior().update({"y": ONE_ROW})
    expected = stats.multivariate_normal([0.5, 0], 1.5).logpdf([1, 0])
    assert_allclose(post.predictive("y").logpdf(ONE_ROW[["v", "u"]]), expected)


@pytest.mark.parametrize("log", ["polars", "(day, arm) index", "totals", "wide", "arm by day"])
def test_a_model_with_a_column_for_each_arm(log):
    with pm.Model(coords={"arm": list("abc")}):
        p, none = pm.Beta("p", 1, 1, dims="arm"), np.empty((0, 3), int)
        pm.Binomial("k", pm.Data("n", none), p, observed=none)
        prior = conjmc.posterior()
    assert_allclose(prior.update(LOGS[log])["p"].args, [[35, 13, 18], [47, 59, 44]])
    assert successes(prior.update(pl.from_pandas(LOG[:3]))) == [2, 4, 1]


def test_vectors_are_not_made_of_the_rows_of_several_days():
    with pm.Model(coords={"arm": list("abc")}):
        pm.MvNormal("k", pm.Normal("mu", dims="arm"), np.eye(3), observed=np.empty((0, 3)))
        prior = conjmc.posterior()
    assert_allclose(prior.update(LOG[:3])["mu"].mean(), [1, 2, 0.5])
    with pytest.raises(ValueError, match="`k` is a vector"):
        prior.update(LOG)


def test_predictions_from_dask():
    post = by_visitor(["a", "b"]).update({"arm": ["a"], "y": [1]})
    frame = dd.from_pandas(pd.DataFrame({"arm": ["b", "a"], "day": 1}), 2)
    for data in (frame, {"arm": frame["arm"]}):
        assert_allclose(post.predictive("y", data).mean(), [1 / 2, 2 / 3])


def test_numbered_arms_of_a_baseline_and_its_contrasts():
    with pm.Model(coords={"arms": [1, 2, 3]}):
        effects = pm.math.concatenate([[0], pm.Normal("lift", shape=2)])
        pm.Normal("y", effects[pm.Data("arm", np.empty(0, int))], 1, observed=np.empty(0))
        prior = conjmc.posterior()
    assert_allclose(prior.update({"arm": [1, 2, 3], "y": [0, 2, 4]})["lift"].mean(), [1, 2])
    with pytest.raises(ValueError, match="may be labels or positions"):
        prior.update({"arm": [1, 2], "y": [0, 2]})


def test_a_label_that_two_arms_have_is_refused():
    prior = by_visitor(["a", "b", "a"])
    assert successes(prior.update({"arm": ["b"], "y": [1]})) == [0, 1, 0]
    with pytest.raises(ValueError, match=r"`arm` holds \['a'\], which `arms` has more than once"):
        prior.update({"arm": ["a"], "y": [1]})
