"""`mixed_pca`: its density, and how it reads a table."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.mode import Mode
from scipy import special, stats

from conjmc.models import MixedPCA, mixed_pca
from conjmc.models.inputs.columns import read_columns
from conjmc.models.inputs.levels import as_frame

SIZES = pd.CategoricalDtype(["small", "medium", "large"], ordered=True)
TABLE = pd.DataFrame(
    {
        "size": pd.Series(["large", "small", None, "large", None], dtype=SIZES),
        "mass": [3.0, 8.0, 4.0, np.nan, np.nan],
        "colour": ["red", None, "blue", "red", None],
        "visits": [0, 3e9, 2, 1, np.nan],
    }
)


@pytest.mark.parametrize("views", [None, {"body": ["mass", "size"]}])
def test_the_builder_has_the_stated_density(views):
    model = mixed_pca(TABLE, 2, {"visits": "count"}, views, loading_scale=0.7, offset_scale=2)
    assert model.coords["level"] == ("size", "mass", "colour=blue", "colour=red", "visits")
    assert model.coords["offset"] == model.coords["level"][1:]
    rng, sd = np.random.default_rng(0), np.std([3, 8, 4])
    w, z, mu = rng.normal(size=(5, 2)), rng.normal(size=(4, 2)), np.array([4, 0.2, -1, 19])
    cuts, sigma, alpha, relevance = np.array([-0.4, 1.1]), 0.6, 0.3, rng.random((2, 2))
    point = {"w": w, "z": z, "mu": mu, "y_size_cutpoints_ordered__": [cuts[0], np.log(1.5)]}
    point |= {"sigma_interval__": [np.log(sigma - 0.1)], "alpha_log__": [np.log(alpha)]}
    share = 1 if views else np.sqrt(0.5)
    w_sd = np.c_[[0.7, share * sd, 0.7, 0.7, share]] * (relevance[[0, 0, 1, 1, 1]] if views else 1)
    eta = z @ w.T + [0, *mu]
    shares = np.diff(stats.logistic(eta[:, :1]).cdf([-np.inf, *cuts, np.inf]))
    terms = [
        stats.norm(0, w_sd).logpdf(w),
        stats.norm.logpdf(z),
        stats.norm([5, 0, 0, np.log(TABLE.visits.mean())], [2 * sd, 2, 2, 2]).logpdf(mu),
        stats.norm(np.log([0.5, 2]), 2).logpdf(cuts),
        stats.truncnorm(0.1, np.inf).logpdf(sigma),
        stats.lognorm(1.5, scale=np.e).logpdf(alpha),
        np.log(shares[[0, 1, 3], [2, 0, 2]]),
        stats.norm(eta[:3, 1], sd * sigma).logpdf([3, 8, 4]),
        special.log_softmax(eta[:, 2:4], axis=1)[[0, 2, 3], [1, 0, 1]],
        stats.nbinom(alpha, alpha / (alpha + np.exp(eta[:, 4]))).logpmf([0, 3e9, 2, 1]),
    ]
    if views:
        point["relevance_log__"] = np.log(relevance)
        terms.append(stats.halfnorm.logpdf(relevance))
    logp = model.compile_logp(jacobian=False, mode=Mode("py", None))
    assert_allclose(logp(point), sum(map(np.sum, terms)), rtol=1e-6)


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_the_least_noise_is_half_of_what_the_other_columns_leave(gaps):
    rng = np.random.default_rng(0)
    w, noise = (
        np.array([[1, 0], [1, 0], [1, 0], [0.5, 1], [0, 1]]),
        np.array([0.01, 0.01, 0.4, 1, 1]),
    )
    cells = rng.normal(size=(2000, 2)) @ w.T + rng.normal(0, noise, (2000, 5))
    covariance = w @ w.T + np.diag(noise**2)
    left = (np.diag(np.linalg.inv(covariance)) * np.diag(covariance)) ** -0.5
    model = mixed_pca(np.where(rng.random(cells.shape) < gaps, np.nan, 7 * cells), 2)
    floors = model["sigma"].owner.op.dist_params(model["sigma"].owner)[2].data
    assert_allclose(floors, np.maximum(left / 2, 0.1), rtol=0.12)


def test_pymc_can_start_from_the_prior_s_cutpoints():
    model = mixed_pca(TABLE[["size"]].assign(again=TABLE["size"][::-1].array), 1)
    assert "mu" not in model.named_vars
    assert (np.diff(model["y_size_cutpoints"].owner.inputs[2].data) > 0).all()
    model.copy()  # which an `initval` would forbid


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([1, 2, None], "normal"),
        (pd.array([1, 2, None], "UInt8"), "normal"),
        ([Decimal("1.5"), Decimal(2), None], "normal"),
        ([True, False, None], "categorical"),
        (["1", "2", None], "categorical"),
        (pd.Categorical([1.5, 2, None]), "categorical"),
        (pd.Categorical(["b", "a", None], ["b", "a"], ordered=True), "ordinal"),
        (pl.Series(["b", "a", None], dtype=pl.Enum(["b", "a"])), "ordinal"),
        (pl.Series(["b", "a", None], dtype=pl.Categorical), "categorical"),
        (pa.DictionaryArray.from_arrays([0, 1, None], ["b", "a"], ordered=True), "ordinal"),
    ],
)
def test_the_kind_follows_the_values(cells, kind):
    [column] = read_columns(as_frame("X", {"x": cells}), None)
    assert column.kind == kind
    assert kind != "ordinal" or column.levels.tolist() == ["b", "a"]


@pytest.mark.parametrize("build", [mixed_pca, lambda x, *rest: MixedPCA(*rest).fit(x)])
@pytest.mark.parametrize(
    ("cells", "kind", "message"),
    [
        ([f"id{i}" for i in range(20)], None, "identifier"),
        (pd.date_range("2020", periods=20), None, "dates or times"),
        ([datetime.date(2020, 1, 1 + i % 2) for i in range(20)], None, "dates or times"),
        (pd.to_timedelta(range(20), "D"), None, "dates or times"),
        (np.nan, None, "all missing"),
        ([np.inf, 1] * 10, None, "infinite"),
        ([1j, 2j] * 10, None, "complex"),
        ([2.7, 1] * 10, "count", "whole and non-negative, but holds 2.7"),
        ([-1, 1] * 10, "count", "whole and non-negative, but holds -1"),
        (["a", "b"] * 10, "normal", "real numbers"),
        (["low", "high"] * 10, "ordinal", "no order"),
    ],
)
def test_a_column_that_is_not_of_its_kind_is_named(build, cells, kind, message):
    table = pd.DataFrame({"fine": np.arange(20.0), "odd": cells})
    with pytest.raises(ValueError, match=f"odd.*{message}"):
        build(table, 1, {"odd": kind} if kind else None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": {"visit": "count"}}, r"`kinds` names \['visit'\]"),
        ({"kinds": {"visits": "poisson"}}, "not 'poisson' for column 'visits'"),
        ({"kinds": ["count"]}, "`kinds` must be one kind"),
        ({"views": {"a": ["mas"]}}, r"`views` names \['mas'\]"),
        ({"views": {"a": ["mass"], "b": "mass"}}, "'mass' is in two views"),
        ({"views": {"a": []}}, "'a' of `views` has no columns"),
        ({"views": [["mass"]]}, "`views` must map"),
        ({"noise_floor": 0}, "`noise_floor` must be positive"),
        ({"noise_floor": 1}, "`noise_floor` must be below 1"),
        ({"y": TABLE[["mass"]]}, "two columns that vary"),
        ({"n_components": 5}, "Too many components"),
        ({"y": TABLE.assign(mass=7.5)}, r"only one level.*'mass'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        mixed_pca(**{"y": TABLE, "n_components": 1} | options)
