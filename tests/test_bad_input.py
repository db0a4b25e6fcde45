"""Bad input is an error that names the variable, on every route."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc import models

NOT_DEFINITE, LOPSIDED = np.array([[1.0, 2.0], [2.0, 1.0]]), np.array([[1.0, 0.9], [0.0, 1.0]])


def p():
    return pm.Beta("p", 1, 1)


def rate():
    return pm.Gamma("rate", 1, 1)


def mean(size=None):
    return pm.Normal("mean", size=size)


def share():
    return pm.Dirichlet("share", np.ones(3))


# The variable at fault is always `bad`.
CASES = {
    "flip of 2": (
        lambda: pm.Bernoulli("bad", p(), observed=[0, 2]),
        "0 or 1, but holds 2 at index 1",
    ),
    "more than n": (lambda: pm.Binomial("bad", [3, 3], p(), observed=[0, 4]), "at most `n`"),
    "negative n": (lambda: pm.Binomial("bad", -3, p(), observed=[0]), "n >= 0"),
    "geometric zero": (lambda: pm.Geometric("bad", p(), observed=[0]), "at least 1"),
    "negative count": (lambda: pm.Poisson("bad", rate(), observed=[-1]), "at least 0"),
    "fractional count": (lambda: pm.Poisson("bad", rate(), observed=pm.Data("d", [2.7])), "whole"),
    "count with no exposure": (
        lambda: pm.Poisson("bad", rate() * [1, 0], observed=[1, 1]),
        "impossible",
    ),
    "negative exposure": (lambda: pm.Poisson("bad", rate() * [1, -1], observed=[1, 1]), "negative"),
    "no such category": (lambda: pm.Categorical("bad", share(), observed=[3]), "categories"),
    "negative category": (lambda: pm.Categorical("bad", share(), observed=[-1]), "at least 0"),
    "counts off n": (lambda: pm.Multinomial("bad", 5, share(), observed=[1, 1, 1]), "sum to `n`"),
    "negative wait": (lambda: pm.Exponential("bad", rate(), observed=[-1.0]), "at least 0"),
    "log of zero": (lambda: pm.LogNormal("bad", mean(), observed=[0.0]), "above 0"),
    "below the bound": (lambda: pm.Pareto("bad", rate(), 2, observed=[1.0]), "at least `m`"),
    "infinite data": (lambda: pm.Normal("bad", mean(), observed=[np.inf]), "finite"),
    "infinite covariate": (
        lambda: pm.Normal("bad", mean() * np.array([np.inf]), observed=[1.0]),
        "finite",
    ),
    "missing covariate": (
        lambda: pm.Normal("bad", np.array([[np.nan, 1]]) @ mean(2), observed=[1.0]),
        "finite",
    ),
    "index out of range": (
        lambda: pm.Normal("bad", mean(2)[pm.Data("i", [2])], observed=[1.0]),
        "bounds",
    ),
    "lengths differ": (
        lambda: pm.Normal("bad", mean() * pm.Data("x", [1.0, 2]), observed=np.ones(3)),
        "shape",
    ),
    "zero sd": (lambda: pm.Normal("bad", mean(), 0, observed=[1.0]), "sigma > 0"),
    "negative precision": (lambda: pm.Normal("bad", tau=-rate(), observed=[1.0]), "negative"),
    "beta of zero": (lambda: pm.Bernoulli("y", pm.Beta("bad", 0, 1), observed=[1]), "alpha > 0"),
    "beta too wide": (lambda: pm.Beta("bad", mu=0.5, sigma=0.9), "alpha > 0"),
    "negative rate": (lambda: pm.Poisson("y", pm.Gamma("bad", 1, -1), observed=[1]), "beta > 0"),
    "zero rate": (lambda: pm.Poisson("y", pm.Exponential("bad", 0), observed=[1]), "finite"),
    "zero scale": (
        lambda: pm.Poisson("y", pm.Exponential("bad", scale=0), observed=[1]),
        "invalid",
    ),
    "infinite sd": (lambda: pm.Normal("bad", 0, np.inf), "finite"),
    "dirichlet of zero": (lambda: pm.Dirichlet("bad", [1, 0]), "a > 0"),
    "few degrees": (lambda: pm.Wishart("bad", nu=1, V=np.eye(2)), "nu > p - 1"),
    "wishart not definite": (lambda: pm.Wishart("bad", nu=3, V=NOT_DEFINITE), "positive definite"),
    "covariance not definite": (
        lambda: pm.MvNormal("bad", [0, 0], NOT_DEFINITE),
        "positive definite",
    ),
    "covariance lopsided": (lambda: pm.MvNormal("bad", [0, 0], LOPSIDED), "positive definite"),
    "singular precision": (lambda: pm.MvNormal("bad", [0, 0], tau=np.ones((2, 2))), "Singular"),
    "scaled and not definite": (
        lambda: pm.MvNormal("bad", tau=rate() * NOT_DEFINITE, observed=[1.0, 2]),
        "positive definite",
    ),
    "flat with no data": (lambda: pm.Flat("bad"), "improper"),
    "flat empty group": (
        lambda: pm.Normal("y", pm.Flat("bad", shape=2)[[0, 0]], observed=[1.0, 2]),
        "improper",
    ),
    "flat and collinear": (
        lambda: pm.Normal(
            "y",
            np.array([[0.1, 0.3], [0.7, 2.1], [1, 3]]) @ pm.Flat("bad", shape=2),
            observed=[1.0, 2, 3],
        ),
        "improper",
    ),
    "flat rate never spent": (
        lambda: pm.Normal("y", tau=pm.HalfFlat("bad"), observed=[0.0]),
        "improper",
    ),
    "bad data under MCMC": (
        lambda: pm.Poisson("bad", pm.math.exp(mean()), observed=[-1]),
        "at least 0",
    ),
    "bad prior under MCMC": (
        lambda: pm.Laplace("y", pm.Gumbel("bad", 0, -1), 1, observed=[1.0]),
        "beta > 0",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_bad_input(name):
    build, cause = CASES[name]
    with pm.Model():
        build()
        for call in (conjmc.sample, conjmc.posterior):
            with pytest.raises(ValueError, match=f"`bad`.*{cause}") as caught:
                call()
            assert not isinstance(caught.value, conjmc.NotConjugateError)


def test_an_improper_prior_has_no_evidence():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), observed=[1.0, 2.0])
        assert_allclose(conjmc.posterior()["mu"].stats(), [1.5, 0.5])
        with pytest.raises(ValueError, match="`mu` is improper"):
            conjmc.log_evidence()


@pytest.mark.parametrize("observed", [None, np.empty(0)], ids=["unobserved", "no rows"])
def test_no_data_gives_the_prior(observed):
    with pm.Model():
        tau = pm.Gamma("tau", 3, 2)
        pm.Normal(
            "y", pm.Normal("mu", 1, tau=4 * tau), pm.HalfNormal("sigma", 2), observed=observed
        )
        post = conjmc.posterior()
    assert post.log_evidence == pytest.approx(0, abs=1e-12)
    assert_allclose(post["tau"].stats(), stats.gamma(3, scale=0.5).stats())
    assert_allclose(post["mu"].stats(), stats.t(6, 1, np.sqrt(1 / 6)).stats())
    assert_allclose(post["sigma"].stats(), stats.halfnorm(0, 2).stats())


def test_vague_priors_on_empty_groups_give_finite_draws():
    with pm.Model():
        tau = pm.Gamma("tau", 1e-3, 1e-3, shape=2)
        pm.Normal("y", pm.Normal("mu", tau=tau)[0], tau=tau[0], observed=[1.0, 2.0])
        pm.Dirichlet("share", np.full(3, 1e-4))
        draws = conjmc.sample(route="exact", random_seed=0)["posterior"]
    assert all(np.isfinite(values).all() for values in draws.data_vars.values())
    assert (draws["tau"] > 0).all()
    assert_allclose(draws["share"].mean(["chain", "draw"]), 1 / 3, atol=0.04)


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e8), (0, 1e-8), (-1e9, 1e2)])
@pytest.mark.parametrize("width", [None, 2])
def test_a_change_of_units_changes_nothing(offset, scale, width):
    # Multiples of 1/64 stay exact at the offset, so any error is conjmc's.
    y = np.random.default_rng(0).integers(-200, 200, size=(100_000, 2)) / 64

    def fit(offset, scale):
        with pm.Model():
            if width:
                tau = pm.Wishart("tau", nu=3, V=np.eye(2) / scale**2)
                mu = pm.MvNormal("mu", np.full(2, offset), tau=tau)
                pm.MvNormal("y", mu, tau=tau, observed=offset + scale * y)
            else:
                tau = pm.Gamma("tau", 2, scale**2, shape=2)
                pm.Normal(
                    "y", pm.Normal("mu", offset, tau=tau), tau=tau, observed=offset + scale * y
                )
            return conjmc.posterior()

    post, plain = fit(offset, scale), fit(0.0, 1.0)
    assert_allclose((post["mu"].mean() - offset) / scale, plain["mu"].mean(), atol=2e-7)
    assert_allclose(post["mu"].std() / scale, plain["mu"].std(), rtol=1e-9)
    assert_allclose(post.log_evidence + y.size * np.log(scale), plain.log_evidence, rtol=1e-11)


X = np.random.default_rng(0).normal(size=(40, 8))


@pytest.mark.parametrize("route", [None, "mcmc"])
@pytest.mark.parametrize(
    "options",
    [
        {"draws": 1e3},
        {"draws": True},
        {"tune": -1},
        {"chains": "2"},
        {"var_names": []},
        {"var_names": ["p", "typo"]},
        {"random_seed": -1},
        {"random_seed": 0.5},
        {"model": [0, 1]},
        {"idata_kwargs": ["log_likelihood"]},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options, route):
    with models.beta_bernoulli([0, 1]), pytest.raises((TypeError, ValueError)) as caught:
        conjmc.sample(route=route, **options)
    assert f"`{next(iter(options))}`" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("y", {"group": [-1], "treated": [True], "n": [5]}, "`group` is an index"),
        ("y", {"group": [0], "treated": [2], "n": [5]}, "`treated` holds only True"),
        ("y", {"group": [0], "treated": [True], "n": [2.5]}, "`n` holds whole"),
        ("z", {"hours": pd.Series({"b": 1, "c": 2})}, r"`hours`.*\['c'\] is unknown"),
        ("z", [1, 2], "`data` must be a dict"),
    ],
)
def test_new_data_that_would_be_misread_is_refused(name, data, cause):
    with pm.Model(coords={"unit": ["a", "b"]}):
        group, treated = pm.Data("group", [0, 1]), pm.Data("treated", np.array([False, True]))
        chance = pm.Beta("p", 1, 1, shape=(2, 2))[group, treated.astype("int64")]
        pm.Binomial("y", pm.Data("n", [4.0, 4.0]).astype("int64"), chance, observed=[1, 2])
        hours = pm.Data("hours", [1.0, 2.0], dims="unit")
        pm.Poisson("z", hours * pm.Gamma("rate", 1, 1, dims="unit"), observed=[1, 2])
        post = conjmc.posterior()
    with pytest.raises((TypeError, ValueError), match=cause):
        post.predictive(name, data)


def test_a_predictive_reads_points_by_their_labels():
    table = pd.DataFrame(X[:, :2] * [1, 9], columns=["a", "b"])
    vectors = conjmc.posterior(models.normal_wishart(table)).predictive("y")
    expected = stats.multivariate_t(vectors.loc, vectors.shape, vectors.df).logpdf(table)
    for points in (table[["b", "a"]], xr.DataArray(table, dims=("row", "feature")).T):
        assert_allclose(vectors.logpdf(points), expected)
    assert_allclose(pickle.loads(pickle.dumps(vectors)).logpdf(table.iloc[0, ::-1]), expected[0])
    with pytest.raises(ValueError, match="`y` has 2 elements"):
        vectors.logpdf([1.0])
    with pytest.raises(ValueError, match="positions"):
        conjmc.posterior(models.dirichlet_categorical(["a", "b"])).predictive("y").pmf("a")


@pytest.mark.parametrize(
    "rows",
    [
        [pd.Series({"a": 3, "b": 5}), pd.Series({"b": 1, "a": 2})],
        [{"a": 3, "b": 5}, {"b": 1, "a": 2}],
        [np.array([3, 5]), np.ma.array([7, 7], mask=True), np.ma.array([2, 1])],
    ],
    ids=["Series", "records", "masked"],
)
def test_a_list_of_rows(rows):
    assert models.dirichlet_multinomial(rows)["y_data"].get_value().tolist() == [[3, 5], [2, 1]]


def test_a_table_with_no_row_labels_is_paired_by_position():
    y = pd.Series(X[:, 1], np.arange(40)[::-1])
    assert_allclose(models.linear_regression({"a": X[:, 0]}, y)["x"].get_value(), X[:, :1])


def test_a_table_of_one_column_keeps_its_categories():
    table = pd.DataFrame({"size": pd.Categorical([5, 7], [7, 5, 9])})
    assert models.dirichlet_categorical(table).coords["category"] == (7, 5, 9)


@pytest.mark.parametrize(
    "y", [None, [np.datetime64("2020"), None], [b"1", None], [np.complex128(1j), None]], ids=str
)
def test_what_only_looks_like_numbers_is_refused(y):
    with pytest.raises(ValueError, match="`y`"):
        models.normal_mean(y, 1, mu0=0)


TABLE = pd.DataFrame(X[:, :4] + X[:, 4:5], np.arange(40)[::-1], [10, 11, 12, 13])
TARGET = pd.Series(X[:, 4], TABLE.index)


@pytest.fixture(scope="module")
def fitted():
    return models.SupervisedPCA(2, draws=5, tune=5, random_state=0).fit(TABLE, TARGET)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE.rename(columns={10: 14}), r"has the labels.*\[14\] is unknown; \[10\] is missing"),
        (xr.DataArray(TABLE[:4]).T, "has the labels"),
        (np.zeros((2, 4), "datetime64[D]"), "must hold real numbers"),
    ],
)
def test_an_estimator_refuses_a_table_that_it_would_misread(fitted, table, cause):
    with pytest.raises(ValueError, match=f"`X` {cause}"):
        fitted.predict(table)


def test_an_estimator_follows_labels_and_gaps(fitted):
    weights, seen = pd.Series(np.arange(40.0), TABLE.index), TABLE > -1
    assert fitted.score(TABLE, TARGET, weights[::-1]) == fitted.score(TABLE, TARGET, weights.values)
    objects = TABLE.astype(object).where(seen, pd.NA)
    assert_allclose(fitted.predict(objects), fitted.predict(TABLE.where(seen).to_numpy()))
    scores = pd.DataFrame(X[:, :2], columns=fitted.get_feature_names_out())
    assert_allclose(
        fitted.inverse_transform(scores.iloc[:, ::-1]), fitted.inverse_transform(X[:, :2])
    )


def test_text_is_not_a_flag():
    with pytest.raises(ValueError, match="`standardize` must be True or False"):
        models.ppca(X, 1, standardize="no")
    with pytest.raises(ValueError, match="`fit_intercept` must be True or False"):
        models.linear_regression(X, TARGET, "no")
