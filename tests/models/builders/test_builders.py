"""The builders' graphs against SciPy's densities, and their handling of input."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile.mode import Mode
from pytensor.graph.replace import graph_replace
from scipy import stats

from conjmc import models
from tests.versions import OLD_ROUNDING

RNG = np.random.default_rng(0)
# Multiples of 1/1024 survive an offset of 1e9 exactly.
X = np.round(RNG.normal(size=(12, 2)) * 1024) / 1024
Y = np.round((1 + X @ [2.0, -1.0] + RNG.normal(size=12)) * 1024) / 1024
T = X[:, 0]
COV = np.array([[2.0, 0.6], [0.6, 0.9]])
PRECISION = np.array([[1.3, -0.2], [-0.2, 0.7]])
MU = np.array([0.3, -0.4])
P = np.array([0.2, 0.3, 0.5])
FRAME = pd.DataFrame(X, columns=["u", "v"])

quick = settings(max_examples=8, deadline=None, derandomize=True, database=None)
mvn = stats.multivariate_normal.logpdf
inv = np.linalg.inv


def interpret(outputs):
    with pytensor.config.change_flags(cxx=""):
        return pytensor.function([], outputs, mode=Mode(linker="py", optimizer=None))()


def log_joint(model, **point):
    """Return PyMC's log density at untransformed values of all the free variables."""
    assert {rv.name for rv in model.free_RVs} == set(point)
    values = {
        model[name]: pytensor.tensor.constant(np.float64(value)) for name, value in point.items()
    }
    # PyTensor's interpreter cannot loop a triangular solve over zero rows.
    observed = [rv for rv in model.observed_RVs if model[f"{rv.name}_data"].get_value().size]
    terms = [
        pm.logp(rv, values.get(rv, model.rvs_to_values[rv])).sum()
        for rv in model.free_RVs + observed
    ]
    return sum(interpret(graph_replace(terms, values, strict=False)))


def normal(value, mean, precision):
    return stats.norm.logpdf(value, mean, precision**-0.5).sum()


def gamma(value, shape, rate):
    return stats.gamma.logpdf(value, shape, scale=1 / rate)


def waves(x):
    return np.column_stack([np.ones(len(x)), np.sin(x)])


def covering_rate(scatter, df):
    """The rate at which the posterior's t, of 12.1 degrees, has the classical 95% interval."""
    ratio = stats.t.ppf(0.975, df) / stats.t.ppf(0.975, 12.1)
    return (12.1 * ratio**2 * scatter / df - scatter) / 2


def default_regression_density():
    design = np.column_stack([np.ones(12), X])
    fit, (residual_sum,), *_ = np.linalg.lstsq(design, Y)
    weights = np.r_[0.5, MU]
    return (
        gamma(0.7, 0.05, covering_rate(residual_sum, 9))
        + mvn(weights, fit, inv(0.007 * design.T @ design / 12))
        + normal(Y, design @ weights, 0.7)
    )


def default_curve_density():
    design = np.vander(T, 2, increasing=True)
    _, (residual_sum,), *_ = np.linalg.lstsq(design, Y)
    # The line's height in the middle of the range, and its root mean square about that.
    to_legendre = np.array([[1, (T.min() + T.max()) / 2], [0, np.ptp(T) / 12**0.5]])
    return (
        gamma(0.3, 0.5, 0.5 * np.sum(Y**2) / np.sum((design @ inv(to_legendre)) ** 2))
        + gamma(0.7, 0.05, 0.05 * residual_sum / 10)
        + mvn(MU, [0, 0], inv(0.3 * to_legendre.T @ to_legendre))
        + normal(Y, design @ MU, 0.7)
    )


MAD = 1.4826 * stats.median_abs_deviation(Y)

# name: (build, point, log density)
CASES = {
    "beta_bernoulli": (
        lambda: models.beta_bernoulli([True, False, True], a=2.1, b=3),
        {"p": 0.3},
        stats.beta.logpdf(0.3, 2.1, 3) + np.log(0.3 * 0.7 * 0.3),
    ),
    "beta_binomial": (
        lambda: models.beta_binomial([3, None, 0], [5, 9, 2]),
        {"p": 0.3},
        stats.binom.logpmf([3, 0], [5, 2], 0.3).sum(),
    ),
    "beta_binomial_scalars": (
        lambda: models.beta_binomial(7, 10),
        {"p": 0.3},
        stats.binom.logpmf(7, 10, 0.3),
    ),
    "dirichlet_categorical": (
        lambda: models.dirichlet_categorical(["b", "a", "b"], alpha={"c": 1, "b": 2, "a": 3.5}),
        {"p": P},
        stats.dirichlet.logpdf(P, [1, 2, 3.5]) + np.log(P[[1, 2, 1]]).sum(),
    ),
    "dirichlet_multinomial": (
        lambda: models.dirichlet_multinomial([[1, 0, 4], [None] * 3, [2, 2, 0]], alpha=0.7),
        {"p": P},
        stats.dirichlet.logpdf(P, [0.7] * 3)
        + stats.multinomial.logpmf([[1, 0, 4], [2, 2, 0]], [5, 4], P).sum(),
    ),
    "normal_mean": (
        lambda: models.normal_mean(Y, 3.0, mu0=1, sigma0=0.3),
        {"mu": 0.4},
        normal(0.4, 1, 0.3**-2) + normal(Y, 0.4, 1 / 9),
    ),
    "normal_mean_default": (
        lambda: models.normal_mean(Y, 3.0),
        {"mu": 0.4},
        normal(0.4, Y.mean(), 1 / 900) + normal(Y, 0.4, 1 / 9),
    ),
    "normal_precision_default": (
        lambda: models.normal_precision(Y, 2),
        {"precision": 0.7},
        gamma(0.7, 0.05, covering_rate(np.sum((Y - 2) ** 2), 12)) + normal(Y, 2, 0.7),
    ),
    "normal_gamma": (
        lambda: models.normal_gamma(Y, mu0=1, beta=3.0, a=2, b=3.0),
        {"mu": 0.4, "precision": 0.7},
        gamma(0.7, 2, 3) + normal(0.4, 1, 2.1) + normal(Y, 0.4, 0.7),
    ),
    "normal_gamma_default": (
        lambda: models.normal_gamma(Y),
        {"mu": 0.4, "precision": 0.7},
        gamma(0.7, 0.05, covering_rate(12 * Y.var(), 11))
        + normal(0.4, Y.mean(), 0.007)
        + normal(Y, 0.4, 0.7),
    ),
    "student_t_default": (
        lambda: models.student_t(Y, nu=2.5),
        {"mu": 0.4, "sigma": 0.7},
        normal(0.4, np.median(Y), (100 * np.ptp(Y)) ** -2)
        + stats.lognorm.logpdf(0.7, 3, scale=MAD)
        + stats.t.logpdf(Y, 2.5, 0.4, 0.7).sum(),
    ),
    "mvnormal_mean_labelled": (
        lambda: models.mvnormal_mean(
            FRAME,
            pd.DataFrame(COV, index=["u", "v"], columns=["u", "v"]).iloc[::-1, ::-1],
            mu0={"v": 2, "u": 1},
            cov0=pd.Series({"v": 4, "u": 3}),
        ),
        {"mu": MU},
        mvn(MU, [1, 2], [3, 4]) + mvn(X, MU, COV).sum(),
    ),
    "mvnormal_mean_missing_cells": (
        lambda: models.mvnormal_mean([[1, 2], [3, None], [None, None], [None, 4], [5, None]], COV),
        {"mu": MU},
        mvn(MU, [3, 3], 100 * COV)
        + mvn([1, 2], MU, COV)
        + normal([3, 5], MU[0], 1 / COV[0, 0])
        + normal(4, MU[1], 1 / COV[1, 1]),
    ),
    "mvnormal_precision_fractional_nu": (
        lambda: models.mvnormal_precision(X, MU, nu=5.7, scale=COV),
        {"precision": PRECISION},
        stats.wishart.logpdf(PRECISION, 5.7, COV) + mvn(X, MU, inv(PRECISION)).sum(),
    ),
    "normal_wishart_default": (
        lambda: models.normal_wishart(X, beta=3),
        {"mu": MU, "precision": PRECISION},
        stats.wishart.logpdf(PRECISION, 2, inv((14 / 10 - 1) * 11 * np.cov(X.T)))
        + mvn(MU, X.mean(axis=0), inv(3 * PRECISION))
        + mvn(X, MU, inv(PRECISION)).sum(),
    ),
    "curve_fit": (
        lambda: models.curve_fit(T, Y, 2, alpha=3.0, beta=5.0),
        {"w": P},
        normal(P, 0, 3) + normal(Y, np.polyval(P[::-1], T), 5),
    ),
    "curve_fit_default": (
        lambda: models.curve_fit(T, Y, 1),
        {"w": MU, "alpha": 0.3, "beta": 0.7},
        default_curve_density(),
    ),
    "curve_fit_numpy_basis": (
        lambda: models.curve_fit(T, Y, basis=waves, alpha=3, beta=5),
        {"w": MU},
        normal(MU, 0, 3) + normal(Y, waves(T) @ MU, 5),
    ),
    "curve_fit_tensor_basis": (
        lambda: models.curve_fit(FRAME, Y, basis=pm.math.tanh, alpha=3, beta=5),
        {"w": MU},
        normal(MU, 0, 3) + normal(Y, np.tanh(X) @ MU, 5),
    ),
    "linear_regression": (
        lambda: models.linear_regression(
            X, Y, w0=0, w_precision=COV, intercept0=2, intercept_precision=3, a=2, b=3
        ),
        {"intercept": 0.5, "w": MU, "precision": 0.7},
        gamma(0.7, 2, 3)
        + mvn(MU, [0, 0], inv(0.7 * COV))
        + normal(0.5, 2, 2.1)
        + normal(Y, 0.5 + X @ MU, 0.7),
    ),
    "linear_regression_default": (
        lambda: models.linear_regression(X, Y),
        {"intercept": 0.5, "w": MU, "precision": 0.7},
        default_regression_density(),
    ),
    "linear_regression_through_origin": (
        lambda: models.linear_regression(T, Y, fit_intercept=False, b=3),
        {"w": [0.4], "precision": 0.7},
        gamma(0.7, 0.5, 3)
        + normal(0.4, T @ Y / (T @ T), 0.007 * np.mean(T**2))
        + normal(Y, 0.4 * T, 0.7),
    ),
    "empty_bernoulli": (
        lambda: models.beta_bernoulli([], a=2, b=3),
        {"p": 0.3},
        stats.beta.logpdf(0.3, 2, 3),
    ),
    "empty_categorical": (
        lambda: models.dirichlet_categorical([], alpha=[1, 2, 3]),
        {"p": P},
        stats.dirichlet.logpdf(P, [1, 2, 3]),
    ),
    "empty_multinomial": (
        lambda: models.dirichlet_multinomial([], alpha=[1, 2, 3]),
        {"p": P},
        stats.dirichlet.logpdf(P, [1, 2, 3]),
    ),
    "empty_mvnormal": (
        lambda: models.mvnormal_mean([], COV, mu0=0),
        {"mu": MU},
        mvn(MU, [0, 0], COV),
    ),
    "empty_curve": (
        lambda: models.curve_fit([], [], 2, alpha=3, beta=5),
        {"w": P},
        normal(P, 0, 3),
    ),
    "empty_regression": (
        lambda: models.linear_regression([], [], w0=[1, 2], w_precision=1, intercept0=0, b=3),
        {"intercept": 0.5, "w": MU, "precision": 0.7},
        gamma(0.7, 0.5, 3) + normal(MU, [1, 2], 0.7) + normal(0.5, 0, 0.7),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_density_matches_scipy(case):
    build, point, expected = CASES[case]
    assert_allclose(log_joint(build(), **point), expected, rtol=1e-10 + OLD_ROUNDING)


@pytest.mark.filterwarnings("error::pymc.exceptions.ShapeWarning")
@pytest.mark.parametrize("basis", [None, waves])
def test_new_rows_replace_the_old(basis):
    model = models.curve_fit(T, Y, 1, alpha=3, beta=5, basis=basis)
    model = cloudpickle.loads(cloudpickle.dumps(model))
    x, y = np.array([0, 1, 2]), np.array([1.0, 0.5, 2.0])
    # PyMC evaluates the dim's length, which would otherwise compile.
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        pm.set_data({"y_data": y, "x": x}, model=model)
    design = waves(x) if basis else np.vander(x, 2, increasing=True)
    assert_allclose(log_joint(model, w=MU), normal(MU, 0, 3) + normal(y, design @ MU, 5))


units = given(power=st.integers(-27, 27), offset=st.sampled_from([0.0, -1e3, 1e9]))


@quick
@units
def test_normal_wishart_default_follows_units(power, offset):
    scales = np.array([2.0**power, 2.0**-power])  # of determinant one, so no Jacobian
    moved = log_joint(
        models.normal_wishart((X + offset) * scales, beta=3),
        mu=(MU + offset) * scales,
        precision=PRECISION / np.outer(scales, scales),
    )
    assert_allclose(moved, CASES["normal_wishart_default"][2], rtol=1e-6)


@quick
@units
def test_regression_default_follows_units(power, offset):
    scale = 2.0**power
    x_scales = np.array([scale, 1 / scale])
    moved = log_joint(
        models.linear_regression((X + offset) * x_scales, (Y + offset) * scale),
        intercept=(0.5 + offset - offset * MU.sum()) * scale,
        w=MU * scale / x_scales,
        precision=0.7 / scale**2,
    )
    # Twelve outcomes and three coefficients scale up, and the precision twice down.
    assert_allclose(moved + 13 * np.log(scale), default_regression_density(), rtol=1e-6)


@quick
@given(successes=st.integers(2**31, 2**52), failures=st.integers(0, 2**40))
def test_large_counts_do_not_wrap(successes, failures):
    model = models.beta_binomial(np.array([successes]), pd.Series([successes + failures]))
    trials, _ = model["y"].owner.op.dist_params(model["y"].owner)
    found = interpret([model.rvs_to_values[model["y"]], trials])
    assert_array_equal(found, [[successes], [successes + failures]])


@pytest.mark.parametrize(
    "y",
    [
        [1, None, 0],
        [True, pd.NA, False],
        np.array([[1], [np.nan], [0]]),
        np.ma.array([1, np.inf, 0], mask=[0, 1, 0]),
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series([1, None, 0], dtype="Int64"),
        pd.Series([1, None, 0], dtype="category"),
        xr.DataArray([1, np.nan, 0]),
    ],
)
@pytest.mark.parametrize("build", [models.beta_bernoulli, models.dirichlet_categorical])
def test_missing_observations_are_left_out(build, y):
    assert_array_equal(build(y)["y_data"].get_value(), [1, 0])


@pytest.mark.parametrize(
    ("y", "alpha", "categories", "codes"),
    [
        (["b", np.nan, "a"], 1, ("a", "b"), [1, 0]),
        (pd.Series(["b", None, "a"], dtype="string"), [1, 2], ("a", "b"), [1, 0]),
        (pd.Categorical(["a"], categories=["z", "a"]), {"a": 1, "z": 2}, ("z", "a"), [1]),
        ([2, 0], 1, (0, 2), [1, 0]),
        ([0], [1, 1, 1], (0, 1, 2), [0]),
        ([2020, 2010], {2010: 1, 2020: 1}, (2010, 2020), [1, 0]),
        ([True], 1, (False, True), [1]),
    ],
)
def test_categories(y, alpha, categories, codes):
    model = models.dirichlet_categorical(y, alpha=alpha)
    assert model.coords["category"] == categories
    assert_array_equal(model["y_data"].get_value(), codes)


def test_one_labelled_row_of_counts():
    model = models.dirichlet_multinomial(pd.Series(["b", "a", "b"]).value_counts())
    assert model.coords["category"] == ("b", "a")
    assert_array_equal(model["y_data"].get_value(), [[2, 1]])


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (FRAME.iloc[::-1], pd.Series(Y)),
        (FRAME.convert_dtypes(), list(Y)),
        (FRAME.to_xarray(), Y),
        (
            xr.DataArray(X.T, dims=("name", "row"), coords={"name": ["u", "v"]}),
            xr.DataArray(Y, dims="row"),
        ),
    ],
)
def test_covariates_are_matched_by_label(x, y):
    model = models.linear_regression(x, y)
    assert model.coords["feature"] == ("u", "v")
    assert_array_equal(model["x"].get_value(), X)


def test_collinear_columns_and_an_exact_fit_keep_a_proper_prior():
    model = models.linear_regression(np.column_stack([T, 2 * T]), 4 * T)
    expected = (
        gamma(0.7, 0.05, covering_rate(12 * 16 * T.var(), 12))
        + normal(MU, [2, 1], 0.014 * T.var() * np.array([1, 4]))
        + normal(0.5, (4 - MU @ [1, 2]) * T.mean(), 0.007)
        + normal(4 * T, 0.5 + MU @ [1, 2] * T, 0.7)
    )
    assert_allclose(log_joint(model, intercept=0.5, w=MU, precision=0.7), expected)


def test_a_builder_leaves_an_enclosing_model_alone():
    with pm.Model() as outer:
        models.beta_bernoulli([1])
    assert not outer.named_vars


REFUSALS = {
    "`y` must be 0 or 1": lambda: models.beta_bernoulli([2]),
    "`y` must hold real numbers": lambda: models.beta_bernoulli(pd.Series(["1"])),
    "`a` must be positive": lambda: models.beta_bernoulli([1], a=0),
    "`b` must be a single number": lambda: models.beta_bernoulli([1], b=[1, 2]),
    "`y` must be whole.*2.7": lambda: models.beta_binomial([2.7], 5),
    "`n` must be whole.*2.7": lambda: models.beta_binomial([1], 2.7),
    "`n` must be below": lambda: models.beta_binomial([1], 2**70),
    "at most `n`": lambda: models.beta_binomial([6], 5),
    "`y` is None": lambda: models.beta_binomial(None, 10),
    "`n` has a missing": lambda: models.beta_binomial([1], [None]),
    "'c', which is not": lambda: models.dirichlet_categorical(["c"], alpha={"a": 1, "b": 1}),
    "two categories": lambda: models.dirichlet_categorical(["a"]),
    "holds 2, which is not": lambda: models.dirichlet_categorical([1, 2], alpha=[1, 1]),
    "`alpha` must have shape": lambda: models.dirichlet_multinomial([1, 2], alpha=[1, 1, 1]),
    "totals are unknown": lambda: models.dirichlet_multinomial([[1, None]]),
    "rectangular": lambda: models.dirichlet_multinomial([[1, 2], [1]]),
    "`y` holds an infinite": lambda: models.normal_mean([np.inf], 1),
    "one-dimensional": lambda: models.normal_mean(X, 1),
    "no observations.*`mu0`": lambda: models.normal_mean([], 1),
    "does not vary.*`b`": lambda: models.normal_gamma([0.1] * 3),
    "does not vary.*`scale`": lambda: models.student_t([1.0]),
    "`cov` must be symmetric and": lambda: models.mvnormal_mean(X, [[1, 2], [2, 1]]),
    "`cov` must be symmetric\\.": lambda: models.mvnormal_mean(X, [[1, 0.5], [0, 1]]),
    "`mu0` has the labels": lambda: models.mvnormal_mean(FRAME, COV, mu0={"u": 0, "z": 0}),
    "repeated labels": lambda: models.normal_wishart(FRAME[["u", "u"]]),
    "`nu` must be above 1": lambda: models.normal_wishart(X, nu=1),
    "some direction": lambda: models.normal_wishart(X[:2]),
    "complete rows": lambda: models.mvnormal_precision([[1, None]], MU, scale=COV),
    "`x` has 3 rows": lambda: models.linear_regression(X[:3], Y),
    "`x` has a missing": lambda: models.linear_regression([1, None], [1, 2]),
    "`x` does not vary": lambda: models.linear_regression(np.ones(12), Y),
    "indexes": lambda: models.linear_regression(FRAME, pd.Series(Y, index=range(1, 13))),
    "needs `fit_intercept": lambda: models.linear_regression(X, Y, False, intercept0=0),
    "`degree` must be whole": lambda: models.curve_fit(T, Y, 1.5),
    "`y` does not vary.*`w_precision`": lambda: models.linear_regression(X[:2], [1, 1]),
    "Pass `degree`": lambda: models.curve_fit(T, Y),
    "must have shape \\(12, terms": lambda: models.curve_fit(T, Y, basis=np.sin),
    "on its own": lambda: models.curve_fit(T, Y, basis=lambda x: waves(x - x.mean())),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
