"""An experiment's log credits the right arm, or is refused with the cause."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from containers import TABLES
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import conjmc
from conjmc import models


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
    assert successes(start.update({"k": pd.Series([2, 2, 0, 2, 0, 1]).value_counts(), "n": 9})) == [
        2,
        1,
        3,
    ]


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
