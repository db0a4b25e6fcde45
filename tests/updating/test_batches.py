"""Batches as users hold them, and batches that must be refused."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import conjmc
from conjmc import models
from tests.streams import COORDS, GROUPS, rows
from tests.updating.test_updating import assert_same, prepared


def frame(data):
    return pd.DataFrame(data["X"], columns=COORDS["feature"])


SPELLINGS = {
    "lists": lambda d: {name: values.tolist() for name, values in d.items()},
    "nullable": lambda d: d | {"y": pd.array(d["y"], "Float64"), "g": pd.array(d["g"], "Int64")},
    "reordered columns": lambda d: d | {"X": frame(d)[["w", "u", "v"]]},
    "dict of columns": lambda d: d | {"X": frame(d)[["w", "u", "v"]].to_dict("list")},
    "shuffled rows": lambda d: (
        {name: pd.Series(d[name]) for name in "ygh"}
        | {"X": frame(d).sample(frac=1, random_state=0)}
    ),
    "transposed xarray": lambda d: (
        d | {"X": xr.DataArray(d["X"].T[::-1], {"feature": list("wvu")}, ("feature", "row"))}
    ),
    "labels": lambda d: d | {"g": np.array(GROUPS)[d["g"]], "h": [*np.array([*"uvw"])[d["h"]]]},
    "categorical": lambda d: d | {"g": pd.Categorical(np.array(GROUPS)[d["g"]], GROUPS[::-1])},
    "column": lambda d: d | {"y": pd.DataFrame(d["y"])},
    "whole floats": lambda d: d | {"g": d["g"].astype(np.float32)},
    "gaps": lambda d: (
        {name: np.concatenate([x, x[:2]]) for name, x in d.items()} | {"y": [*d["y"], None, np.nan]}
    ),
    "masked": lambda d: (
        {name: np.concatenate([x, x[:1]]) for name, x in d.items()}
        | {"y": np.ma.masked_equal([*d["y"], 99], 99)}
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_data_as_users_hold_it(spelling):
    data, prior, whole = prepared("crossed_slopes")
    assert_same(prior.update(SPELLINGS[spelling](data)), whole)


def test_a_frame_is_a_batch_and_a_row_needs_no_list():
    data, prior, whole = prepared("poisson_exposure")
    assert_same(prior.update(pd.DataFrame(data)), whole)
    data, post, whole = prepared("regression")
    for row in range(len(data["y"])):
        post = post.update(rows(data, row))
    assert_same(post, whole)


def test_columns_follow_their_labels_when_the_data_has_no_dims():
    with pm.Model(coords=COORDS):
        b = pm.Normal("b", dims="feature")
        pm.Normal("y", pm.Data("X", np.empty((0, 3))) @ b, 1, observed=np.empty(0))
        post = conjmc.posterior().update({"X": pd.DataFrame({"w": [1], "u": 0, "v": 0}), "y": [4]})
    assert_allclose(post["b"].mean(), [0, 0, 2])


@pytest.mark.parametrize("name", ["coin", "student_t"])
def test_a_batch_is_not_read_again(name):
    data, prior, whole = prepared(name)
    y = data["y"].astype(float)
    post = prior.update({"y": y[:5]}).update({"y": y[5:]})
    y[:] = 1
    assert_same(post, whole)


@pytest.fixture(scope="module", params=[{"dims": "arm"}, {}], ids=["dims", "no dims"])
def arms(request):
    with pm.Model(coords={"arm": ["A", "B", "C"]}):
        p, n = pm.Beta("p", 1, 1, dims="arm"), pm.Data("n", [10, 10, 10], **request.param)
        pm.Binomial("k", n, p, observed=pm.Data("k_data", [1, 2, 3], **request.param))
        return conjmc.posterior()


@pytest.mark.parametrize(
    "batch",
    [
        {"k": [4, 0, 1], "n": [5, 0, 2]},
        {"k_data": [4, None, 1], "n": [5, None, 2]},
        {"k": pd.Series({"C": 1, "A": 4}), "n": {"A": 5, "C": 2}},
        {"k": [[3, 0, 1], [1, 0, 0]], "n": [[3, 0, 2], [2, 0, 0]]},
        {"k": pd.DataFrame({"C": [1, None], "A": [3, 1]}), "n": {"A": [3, 2], "C": [2, 9]}},
    ],
)
def test_an_observation_for_each_arm(arms, batch):
    assert_allclose(arms.update(batch)["p"].args, [[6, 3, 5], [11, 9, 9]])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"k": [1, 1, 1]}, "no `n`"),
        ({"n": [1, 1, 1]}, "no observations of `k`"),
        ({"k": [1, 1, 1], "k_data": [1, 1, 1], "n": 4}, "one array"),
        ({"k": [1, 1], "n": [4, 4]}, r"`k` has the shape \(2,\), where the model needs \(3\)"),
        ({"k": {"A": 1, "D": 1}, "n": 4}, r"\['D'\] is unknown"),
        ({"k": pd.Series([1, 1], ["A", "A"]), "n": 4}, "`k` has the labels"),
        ({"k": {"x": 1, "y": 1, "z": 1}, "n": 4}, "is unknown"),
        ({"k": pd.Series(1, range(2, 5)), "n": 4}, "is unknown"),
        ({"k": {"C": 1, "A": 1, "B": 1}, "n": [4, 5, 6]}, "`n` has none"),
        ({"k": {"A": 1, "B": 1}, "n": {"A": 4}}, "`n` has missing values"),
        ({"k": [1, 5, 1], "n": 4}, "`k`.*at most `n`, but holds 5"),
        ({"k": [1, 1.5, 1], "n": 4}, "`k` must hold whole numbers"),
        ({"k": [1, 1, 1], "n": 4.5}, "`n` must hold whole numbers"),
        ({"k": [1, 1, 1], "n": 4, "m": 1}, "unknown key `m`; the model takes `k`, `k_data`, `n`"),
        ({"p": [0.5] * 3}, "unknown key `p`"),
    ],
)
def test_rejected_arms(arms, batch, message):
    with pytest.raises(ValueError, match=message):
        arms.update(batch)
    assert_allclose(arms.update({})["p"].args, [[2, 3, 4], [10, 9, 8]])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("regression", {"y": [1.0, np.inf]}, "`y` holds an infinite"),
        ("regression", {"y": ["1", "2"]}, "`y` must hold real numbers"),
        ("regression", {"x": [1.0, np.nan]}, "`x` has missing values"),
        ("regression", {"x": [1.0]}, "numbers of rows differ"),
        ("regression", {"X": np.ones((2, 4))}, r"`X` has the shape \(2, 4\).*\(rows, 3\)"),
        ("regression", {"X": pd.DataFrame(np.ones((2, 3)), columns=[*"uvz"])}, "'z'. is unknown"),
        ("regression", {"X": pd.DataFrame(np.ones((2, 2)), columns=[*"uv"])}, "`X` has.*'w'"),
        ("regression", {"x": pd.Series(1, [3, 4]), "y": pd.Series(1, [4, 5])}, "different labels"),
        ("regression", {"x": pd.Series([1, 1]), "y": pd.Series(1, [1, 2])}, "different labels"),
        ("regression", {"x": pd.Series([1, 2]), "y": pd.Series(1, [1, 0])}, "`X` has none"),
        ("poisson_exposure", {"g": [0, 4]}, "`g` must be from 0 to 3, but holds 4"),
        ("poisson_exposure", {"g": [0, -1]}, "`g` must be from 0 to 3, but holds -1"),
        ("poisson_exposure", {"g": ["a", "z"]}, r"`g` holds the unknown label\(s\) \['z'\]"),
        ("poisson_exposure", {"g": ["a", None]}, "`g` has missing values"),
        ("poisson_exposure", {"y": [1, -2]}, "`y`.*at least 0"),
        ("poisson_exposure", {"w": [1, -1], "y": [0, 0]}, "`y`.*negative"),
        ("poisson_exposure", {"w": [1, 0]}, "`y`.*impossible"),
        ("known_errors", {"w": [1, 0]}, "`y`.*sigma > 0"),
        ("coin", {"y": [0, 2]}, "`y`.*0 or 1"),
        ("multinomial", {"n": [99, 99]}, "`y`.*sum to `n`"),
        ("categorical_groups", {"y": [0, 3]}, "`y` must be from 0 to 2"),
        ("normal_wishart", {"y": [[1, 2, 3], [1, None, 3]]}, "`y` has a partly missing vector"),
        ("logistic", {"y": [0, 2]}, "`y`.*0 or 1"),
        ("truncated", {"y": [2.0, 0.5]}, "`y`.*support"),
    ],
)
def test_rejected_rows(name, change, message):
    data, prior, whole = prepared(name)
    post = prior.update(data)
    with pytest.raises(ValueError, match=message):
        post.update(rows(data, slice(2)) | change)
    assert_allclose(post.log_evidence, whole.log_evidence, atol=1e-6)


def test_a_batch_is_a_mapping():
    with pytest.raises(TypeError, match="maps names to values"):
        prepared("coin")[1].update([1, 0])


def test_single_cells_may_be_missing():
    data, prior, _ = prepared("columns")
    y = data["y"].copy()
    y[::3, 0], y[5] = np.nan, np.nan
    precision = 1 / 4 + np.isfinite(y).sum(0) / np.array([1, 4, 9])
    expected = np.nansum(y, 0) / np.array([1, 4, 9]) / precision
    assert_allclose(prior.update({"y": y})["mu"].mean(), expected)


def test_kept_cells_may_be_missing():
    def build(y):
        with pm.Model():
            pm.StudentT("y", nu=3, mu=pm.Normal("mu"), sigma=1, observed=y)
            return conjmc.posterior()

    post = build(np.empty((0, 2))).update({"y": [[1, None], [2, 3]]})
    assert_same(post, build([1.0, 2, 3]))


def test_a_model_with_gaps_of_its_own():
    with pm.Model(), pytest.warns(pm.exceptions.ImputationWarning):  # noqa: PT031
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[3, np.nan, 1])
        post = conjmc.posterior().update({"y": [5, np.nan]})
    assert_allclose(post["rate"].mean(), 11 / 4)
    assert_allclose(post["y_unobserved"].mean(), [11 / 4])


def test_a_single_observation_is_repeated():
    with pm.Model():
        pm.Binomial("k", pm.Data("n", 100), pm.Beta("p", 1, 1), observed=80)
        counts = pm.Data("counts", [1, 2, 3])
        pm.Multinomial("y", counts.sum(), pm.Dirichlet("q", np.ones(3)), observed=counts)
        post = conjmc.posterior()
    post = post.update({"k": 1, "n": 5}).update({"k": [1, 2], "n": [3, 4], "y": [9, 0, 0]})
    assert_allclose(post["p"].args, [85, 29])
    assert_allclose(post.parameters["q"]["a"], [11, 3, 4])
    with pytest.raises(ValueError, match="no `n`"):
        post.update({"k": 1})


def test_a_single_value_may_change_or_stay():
    post = conjmc.posterior(models.beta_binomial([3], 10))
    assert_allclose(post.update({"y": [1]}).update({"y": [1, 2], "n": 2})["p"].args, [8, 18])


def test_builders_take_labels_and_their_own_keys():
    post = conjmc.posterior(models.dirichlet_categorical(["x", "y", "z"]))
    post = post.update({"y": pd.Series(["z", None, "z"])}).update({"y_data": [0]})
    assert_allclose(post.parameters["p"]["a"], [3, 2, 4])

    def curve(x):
        basis = lambda x: np.column_stack([np.ones(len(x)), np.sin(x)])  # noqa: E731
        return conjmc.posterior(models.curve_fit(x, np.cos(x), alpha=1, beta=4, basis=basis))

    x = np.arange(9.0)
    assert_same(curve(x[:2]).update({"x": x[2:], "y": np.cos(x[2:])}), curve(x))


def test_whole_numbers_in_the_model_do_not_bind_a_covariate():
    with pm.Model():
        pm.Normal("y", pm.Normal("b") * pm.Data("x", [1]), 1, observed=pm.Data("y_data", [2]))
        post = conjmc.posterior().update({"x": [0.5], "y": [0.25]})
    assert_allclose(post["b"].mean(), (2 + 0.125) / 2.25)


def test_transformed_observations_come_by_the_name_of_their_data():
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), 1, observed=pt.log(pm.Data("raw", [1.0])))
        post = conjmc.posterior()
    assert_allclose(post.update({"raw": [np.e**3, np.nan]})["mu"].mean(), 1)
    with pytest.raises(ValueError, match="`y` is computed from `raw`"):
        post.update({"y": [3.0]})


def test_a_table_that_rows_look_up_belongs_to_the_model():
    def build(g, y):
        with pm.Model():
            level = pm.Normal("a") + pm.Normal("b") * pm.Data("soil", [0.5, 1.0, 3.0])
            pm.Normal("y", level[pm.Data("g", g)], 1, observed=y)
            return conjmc.posterior()

    post, batch = build([0, 1, 2], [1.0, 2, 3]), {"g": [2], "y": [5.0]}
    assert_same(post.update(batch | {"soil": [0.5, 1, 3]}), build([0, 1, 2, 2], [1.0, 2, 3, 5]))
    with pytest.raises(ValueError, match="`soil` does not vary with the rows"):
        post.update(batch | {"soil": [0.5, 1, 4]})


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    "mean",
    [
        lambda b, x: b[0] * x,
        lambda b, x: b[(x > 0).astype(int)],
        lambda b, x: np.column_stack([x, x**2]) @ b,
        lambda b, x: b[0] + np.ones(len(x)),
    ],
)
def test_a_plain_array_is_never_reused(mean, count):
    x = np.arange(count) + 0.5
    with pm.Model():
        pm.Normal("y", mean(pm.Normal("b", shape=2), x), 1, observed=x)
        post = conjmc.posterior()
    with pytest.raises(ValueError, match=r"Wrap it in `pm.Data`"):
        post.update({"y": x})


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize(
    ("covariate", "name"),
    [
        (lambda x: x - x.mean(), "sum"),
        (lambda x: pt.cumsum(x), "cumop"),
        (lambda x: x[::-1], "subtensor"),
        (lambda x: x - x[-3:].sum(), "subtensor"),
        (lambda x: x - pt.maximum(x - 25, 0).sum(), "sum"),
        (lambda x: x - pt.eq(x, 2).sum(), "sum"),
        (lambda x: pt.cumsum(x > 22), "cumop"),
        (lambda x: pt.cumprod(x > 22), "cumop"),
        (lambda x: pt.sort(pt.clip(x, 25, 60)), "sort"),
        (lambda x: (x[:, None] - x).sum(1), "sub"),
        (lambda x: pt.concatenate([[0], x])[:-1], "subtensor"),
        (lambda x: x / x.shape[0], "`x`"),
        (lambda x: x + pt.arange(x.shape[0]), "`x`|arange"),
    ],
)
def test_an_expression_that_mixes_rows_is_refused(covariate, name, dtype, count):
    x = np.arange(count).astype(dtype)
    with pm.Model():
        pm.Normal("y", pm.Normal("b") * covariate(pm.Data("x", x)), 1, observed=1.0 * x)
        post = conjmc.posterior()
    with pytest.raises(ValueError, match=f"(?=.*mixes the rows).*({name})"):
        post.update({"x": [1], "y": [1.0]})
    with pytest.raises(ValueError, match="mixes the rows"):
        post.predictive("y", {"x": np.arange(20, 24)})
    if count:
        with pytest.raises(ValueError, match="mixes the rows"):
            conjmc.merge([post])


def test_a_prior_that_is_computed_from_the_rows_is_refused():
    with pm.Model():
        y = pm.Data("y_data", [1.0, 2.0])
        pm.Normal("y", pm.Normal("mu", y.mean()), 1, observed=y)
        post = conjmc.posterior()
    with pytest.raises(ValueError, match="`mu` is computed from the rows of `y`"):
        post.update({"y": [3.0]})


def test_a_prior_may_take_its_shape_from_the_data():
    with pm.Model():
        X = pm.Data("X", np.eye(2))
        pm.Normal("y", X @ pm.Normal("b", shape=X.shape[1]), 1, observed=[1.0, 2.0])
        post = conjmc.posterior().update({"X": [[1, 0]], "y": [5]})
    assert_allclose(post["b"].mean(), [2, 1])


def test_a_lag_or_a_series_is_refused_by_name():
    with pm.Model():
        y = pm.Data("states", [0, 1, 1, 0])
        pm.Bernoulli("y", pm.Beta("p", 1, 1, shape=2)[y[:-1]], observed=y[1:])
        chain = conjmc.posterior()
    with pytest.raises(ValueError, match="`subtensor` mixes the rows"):
        chain.update({"states": [0, 0, 1, 1]})
    with pm.Model():
        start = pm.Normal.dist()
        pm.GaussianRandomWalk("y", pm.Normal("drift"), init_dist=start, observed=[0.0, 1, 3])
        walk = conjmc.posterior()
    with pytest.raises(ValueError, match="mixes the rows of `y`"):
        walk.update({"y": [4.0, 6, 7]})


def test_one_vector_does_not_reuse_a_plain_array():
    with pm.Model():
        pm.MvNormal("y", pm.Normal("b") * np.arange(3.0), np.eye(3), observed=[0.0, 1, 3])
        post = conjmc.posterior()
    with pytest.raises(ValueError, match=r"Wrap it in `pm\.Data`"):
        post.update({"y": [4.0, 6, 7]})


@pytest.mark.parametrize("in_prior", [True, False])
@pytest.mark.parametrize("by_dim", [True, False])
def test_the_number_of_rows_is_refused_as_a_value(in_prior, by_dim):
    with pm.Model() as model:
        x = pm.Data("x", np.arange(7.0), dims="row")
        scale = 1 / pt.sqrt(model.dim_lengths["row"] if by_dim else x.shape[0])
        b = pm.Normal("b", 0, scale if in_prior else 1)
        pm.Normal("y", b * x, 1 if in_prior else scale, observed=np.ones(7))
        post = conjmc.posterior()
    with pytest.raises(ValueError, match=r"number of rows|mixes the rows"):
        post.update({"x": [1.0], "y": [1.0]})


@pytest.mark.parametrize("labels", [[1, 2, 3], [True, False]])
def test_a_builder_reads_numbers_as_labels_in_a_batch_too(labels):
    post = conjmc.posterior(models.dirichlet_categorical([], alpha=dict.fromkeys(labels, 1)))
    post = post.update({"y": [labels[0]] * 4}).update({"y": np.array(labels[-1:])})
    assert_allclose(post.parameters["p"]["a"][[0, -1]], [5, 2])


def test_numbered_arms_follow_their_labels():
    with pm.Model(coords={"arm": [10, 20, 30]}):
        pm.Poisson("y", pm.Gamma("rate", 1, 1, dims="arm"), observed=[0, 0, 0])
        post = conjmc.posterior().update({"y": pd.Series({30: 5, 10: 2})})
    assert_allclose(post["rate"].mean(), [1, 0.5, 2])


def test_an_index_takes_the_labels_of_the_axis_that_it_picks_from():
    with pm.Model(coords={"state": ["a", "b"], "county": ["b", "a"]}):
        rate = pm.Gamma("rate", 1, 1, dims="state")[pm.Data("state_of", [0, 0], dims="county")]
        pm.Poisson("y", (rate * np.array([1, 3]))[pm.Data("g", [0])], observed=[0])
        post = conjmc.posterior().update({"g": ["a"], "y": [4]})
    assert_allclose(post["rate"].mean(), [1, 1])


def test_transposed_data_comes_by_its_own_name():
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", shape=2), 1, observed=pm.Data("wide", np.zeros((2, 1))).T)
        post = conjmc.posterior()
    assert_allclose(post.update({"wide": [[4, 4], [0, 0]]})["mu"].mean(), [2, 0])
    with pytest.raises(ValueError, match="computed from `wide`"):
        post.update({"y": [[4, 0], [4, 0]]})


def test_predictive_takes_what_a_batch_takes():
    post = prepared("poisson_exposure")[2]
    expected = 2.5 * post["rate"].mean()[[3, 0]]
    for data in ({"g": ["d", "a"], "w": 2.5}, pd.DataFrame({"g": ["d", "a"], "w": 2.5})):
        assert_allclose(post.predictive("y", data).mean(), expected)
    assert_allclose(
        post.predictive("y", {"g": "d", "w": [2.5, 5]}).mean(), expected[0] * np.array([1, 2])
    )
    with pytest.raises(ValueError, match="unknown label"):
        post.predictive("y", {"g": ["z"], "w": 1})
