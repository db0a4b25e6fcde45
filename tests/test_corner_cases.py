"""Unusual graphs, layouts and inputs on the routes that need no chain."""

import mpmath
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, sparse, stats

import conjmc
from conjmc.families import extra
from tests.oracles import LEAST_P, assert_mean, flat_draws

RNG = np.random.default_rng(1)
X, Y = RNG.normal(size=(2, 8))
XS, YS = RNG.normal(size=(2, 8, 3))


@pytest.fixture(autouse=True)
def model():
    with pm.Model(coords={"g": range(3), "h": range(2), "k": range(3)}) as model:
        yield model


@pytest.mark.parametrize(
    ("mean", "design"),
    [
        (lambda b: b[0] * pt.imag(pt.exp(1j * pm.Data("x", X))), np.outer(np.sin(X), [1, 0, 0])),
        (lambda b: b[0] * (X - pt.median(pm.Data("x", X))), np.outer(X - np.median(X), [1, 0, 0])),
        (lambda b: pytensor.sparse.dot(pytensor.sparse.as_sparse(sparse.csr_matrix(XS)), b), XS),
    ],
    ids=["complex", "median", "sparse"],
)
def test_unusual_covariates(mean, design):
    pm.Normal("y", mean(pm.Normal("b", shape=3)), observed=Y)
    expected = np.linalg.solve(np.eye(3) + design.T @ design, design.T @ Y)
    assert conjmc.explain().route == "exact"
    assert_allclose(conjmc.posterior()["b"].mean(), expected, atol=1e-12)


def test_deterministic_through_complex_numbers():
    b = pm.Normal("b")
    pm.Normal("y", b, observed=Y)
    pm.Deterministic("angle", pt.angle(pt.exp(1j * b)))
    tree = conjmc.sample(5, random_seed=0)
    assert_allclose(flat_draws(tree, "angle"), flat_draws(tree, "b"))


def test_dims_child_with_transposed_axes():
    values = np.arange(6.0).reshape(2, 3) * 10
    labelled = pmd.as_xtensor(values, dims=("h", "k"))
    parent = pmd.Normal("parent", labelled, 1)
    pmd.Normal("y", parent, 1, observed=labelled)
    pmd.Normal("child", parent, 1, dims=("k", "h"))
    post = conjmc.posterior()
    assert_allclose(post.mean()["child"], values.T, atol=1e-9)
    assert_mean(flat_draws(post.sample(random_seed=0), "child"), values.T)


def test_dims_predictive_has_the_axes_of_the_data():
    values = np.repeat([[0.0], [10], [20]], 3, axis=1)
    mean = pmd.Normal("mean", pmd.as_xtensor(values[:, 0], dims="g"), 0.01)
    pmd.Normal("y", mean, 1, observed=pmd.as_xtensor(values, dims=("g", "k")), dims=("g", "k"))
    assert_allclose(conjmc.posterior().predictive("y").logpdf(values), -0.919, atol=1e-3)


def test_parameters_follow_the_order_of_dims():
    values = np.arange(6.0).reshape(2, 3) * 10
    a = pmd.Normal("a", pmd.as_xtensor(values, dims=("h", "g")), 1, dims=("g", "h"))
    pmd.Normal("y", a.sum(), 1, observed=pmd.as_xtensor(values.sum(), dims=()))
    assert_allclose(conjmc.posterior().parameters["a"]["mu"], values.T.ravel(), atol=1e-9)


def test_parameters_of_transposed_coefficients_under_a_wishart():
    mean = XS @ pm.Flat("b", shape=(3, 3)).T
    pm.MvNormal("y", mean, tau=pm.Wishart("precision", 8, np.eye(3)), observed=YS)
    assert_allclose(conjmc.posterior().parameters["b"]["mu"], np.linalg.lstsq(XS, YS)[0].T)


def test_parameters_say_which_elements_scale_with_a_precision():
    t = pm.Gamma("t", 3, 3)
    a = pm.Normal("a", 0, pt.stack([1.0, t**-0.5]))
    pm.Normal("y", a[0], 1, observed=Y)
    pm.Normal("z", a[1], tau=t, observed=X)
    assert list(conjmc.posterior().parameters["a"]["given_by_element"]) == ["", "t"]


@pytest.mark.parametrize("y", [[0.2, 0.7], [1.0, 3, 5]], ids=["saturated", "perfect fit"])
def test_flat_precision_with_no_residual_is_improper(y):
    mean = pm.Flat("a") + pm.Flat("b") * np.arange(1.0, len(y) + 1)
    pm.Normal("y", mean, tau=pm.HalfFlat("t"), observed=y)
    with pytest.raises(ValueError, match="`t` is improper"):
        conjmc.posterior()


def centred(values):
    return values - values.mean(-1, keepdims=True)


@pytest.mark.parametrize(
    ("mean", "new"),
    [
        (lambda: pm.Normal("b", shape=3) @ centred(pm.Data("x", XS.T)), XS.T[:, :2]),
        (lambda: pm.Normal("b") * centred(pm.Data("x", X) * pm.Data("z", np.exp(Y))), X + 100),
        (lambda: pm.Normal("b") * (np.eye(8, k=-1) @ pm.Data("x", X)), X[::-1]),
    ],
    ids=["last axis", "after another input", "lag matrix"],
)
def test_mixing_of_rows_is_refused(mean, new):
    pm.Normal("y", mean(), observed=Y)
    with pytest.raises(ValueError, match="mixes the rows of `x`"):
        conjmc.posterior().predictive("y", {"x": new})


def test_a_covariate_by_group_mixes_no_rows():
    group = np.arange(8) % 3
    pm.Normal("y", pm.Normal("b") * pm.Data("u", X[:3])[pm.Data("group", group)], observed=Y)
    post = conjmc.posterior()
    assert_allclose(post.predictive("y", {"u": Y[:3]}).mean(), post["b"].mean() * Y[group])


def test_posterior_keeps_its_own_copy_of_a_plain_array():
    x = X.copy()
    pm.Normal("y", pm.Normal("b") * x, observed=Y)
    post = conjmc.posterior()
    x *= 2
    assert_allclose(post.predictive("y").mean(), post["b"].mean() * X)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_prediction_at_new_inputs_with_missing_observations():
    pm.Normal("y", pm.Normal("b") * pm.Data("x", X), observed=np.r_[np.nan, Y[1:]])
    post = conjmc.posterior()
    assert_allclose(post.predictive("y", {"x": X[:3]}).mean(), post["b"].mean() * X[:3])


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_weibull_observations():
    y = np.array([0.5, np.nan, 1.5, 2.0])
    pm.Weibull("y", 2, pm.Gamma("rate", 3, 1) ** -0.5, observed=y)
    post = conjmc.posterior()
    assert post.parameters["rate"] == {"family": "Gamma", "alpha": 6, "beta": pytest.approx(7.5)}
    draws = flat_draws(post.sample(random_seed=0), "y")
    assert_array_equal(draws[0, [0, 2, 3]], y[[0, 2, 3]])
    assert_mean(draws[:, 1], stats.burr12(2, 6, scale=7.5**0.5).mean())


@pytest.mark.parametrize(("offset", "route"), [(1e5, "exact"), (1e9, "mcmc")])
def test_normal_wishart_far_from_its_prior(offset, route):
    precision = pm.Wishart("precision", 4, np.eye(3))
    mean = pm.MvNormal("mean", np.zeros(3), tau=precision)
    pm.MvNormal("y", mean, tau=precision, observed=YS + offset)
    assert conjmc.explain().route == route


@pytest.mark.parametrize(
    "build",
    [
        lambda: pm.MvNormal("y", pm.Normal("a", shape=3), cov=XS[:2].T @ XS[:2], observed=YS),
        lambda: pm.Truncated("y", pm.Normal.dist(pm.Normal("a")), lower=0, observed=[-1, 2]),
        lambda: pm.ZeroInflatedPoisson("y", 0.5, pm.Gamma("a", 1, 1), observed=[-1, 2]),
        lambda: pm.Normal(
            "y", pm.Normal("a") * np.r_[np.nan, X[1:]], pm.HalfNormal("s"), observed=Y
        ),
    ],
    ids=["singular covariance", "truncated", "zero-inflated", "missing covariate"],
)
def test_bad_input_is_named_whatever_the_route(build):
    build()
    with pytest.raises(ValueError, match="`y`"):
        conjmc.explain()


@pytest.mark.parametrize(("a", "b"), [(0.5, 0.5), (2, 30), (400, 300), (30, 0.7)])
@pytest.mark.parametrize(
    ("ours", "scipys", "n"),
    [
        (extra.beta_binomial, stats.betabinom, 3000),
        (extra.beta_negative_binomial, stats.betanbinom, 200),
    ],
    ids=["binomial", "negative binomial"],
)
def test_cdf_at_large_counts_is_the_sum_of_the_pmf(ours, scipys, n, a, b):
    counts = np.array([99, 100, 101, 170, 1000, 1700, 2990, 2999, 3000])
    summed = scipys.pmf(np.arange(3001), n, a, b).cumsum()
    assert_allclose(ours.cdf(counts, n, a, b), summed[counts], atol=1e-8)


@pytest.mark.parametrize("hours", [1e7, 1e17])
def test_a_rare_event_keeps_its_digits(hours):
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 1, 1) * pm.Data("hours", [hours]), observed=[999])
        predictive = conjmc.posterior().predictive("y", {"hours": [1.0]})
    with mpmath.workdps(60):
        chance = 1 / (mpmath.mpf(hours) + 2)
        none, one = (1 - chance) ** 1000, 1000 * chance * (1 - chance) ** 1000
        expected = [1000 / (hours + 1), float(mpmath.log(one)), float(1 - none)]
    assert_allclose(
        np.ravel([predictive.mean(), predictive.logpmf(1), predictive.sf(0)]), expected, rtol=1e-9
    )
    assert predictive.ppf(0.5) == predictive.rvs(random_state=0) == 0


def test_a_constant_potential_leaves_nothing_to_draw():
    with pm.Model():
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[1, 1])
        pm.Potential("constant", pm.math.constant(2.0))
        assert_mean(flat_draws(conjmc.sample(random_seed=0), "p"), 3 / 4)


def test_marginals_that_are_partly_t_and_partly_normal_can_be_drawn():
    sigma = pt.stack([pt.sqrt(pm.InverseGamma("v", 3, 2)), 1.0])
    pm.Normal("y", pm.Normal("m", 0, sigma), sigma, observed=[[1.0, 2.0], [0.0, 1.0]])
    post = conjmc.posterior()
    draws = post["m"].rvs((8000, 2), random_state=0)
    joint = post.sample(8000, chains=1, random_seed=1).posterior["m"][0]
    assert stats.ks_2samp(draws[:, 0], joint[:, 0]).pvalue > LEAST_P
    assert stats.kstest(draws[:, 1], stats.norm(1, 3**-0.5).cdf).pvalue > LEAST_P


@pytest.mark.parametrize(
    ("shape", "size"), [((1,), (1200,)), ((2, 1), (2, 1200)), ((1, 2), (20, 60, 2))], ids=str
)
def test_draws_by_quadrature_fill_an_axis_of_length_one(shape, size):
    centres = 100.0 * np.arange(np.prod(shape)).reshape(shape)
    m = pm.Normal("m", centres, pm.HalfNormal("tau"))
    pm.Normal("y", m, 1, observed=centres + 1)
    marginal = conjmc.posterior()["m"]
    draws = marginal.rvs(size, random_state=0)
    assert draws.shape == size
    assert stats.kstest(marginal.cdf(draws).ravel(), "uniform").pvalue > LEAST_P


def test_the_last_quantile_of_a_discrete_remainder_is_its_last_value():
    k = pm.Categorical("which", [0.3, 0.3, 0.4])
    pm.Normal("y", k, 2, observed=[1.0, 2.0, 0.0])
    assert conjmc.posterior()["which"].ppf(1) == 2


def test_a_categorical_predictive_has_a_median_and_a_survival_function():
    pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=[1, 1, 2])
    found = conjmc.posterior().predictive("y")
    expected = stats.rv_discrete(values=(range(3), np.array([1, 3, 2]) / 6))
    assert found.median() == expected.median()
    assert_allclose(found.sf([-1, 0, 1.5, 2]), expected.sf([-1, 0, 1.5, 2]), atol=1e-12)


def test_a_constant_potential_is_not_given_to_the_collapsed_sampler():
    pm.Normal("y", pm.Normal("m", 0, pm.HalfNormal("tau")), 1, observed=[1.0, 2.0])
    pm.Potential("constant", pt.as_tensor(1.0))
    tree = conjmc.sample(200, route="collapsed", progressbar=False, random_seed=0)
    assert tree.posterior.attrs["conjmc_route"] == "collapsed"


def test_a_marginal_follows_a_bound_that_is_flat_about_the_mode():
    x = pm.Uniform("x", 0, pt.maximum(1, pm.Normal("a", -0.5, 1)))
    pm.Normal("y", x, 1, observed=[1.0])

    def mass_above(lowest):
        def given(a):
            upper = max(1, a)
            inside = max(stats.norm.cdf(upper, 1) - stats.norm.cdf(lowest, 1), 0)
            return stats.norm.pdf(a, -0.5) * inside / upper

        return integrate.quad(given, -9, 9, points=[1, 1.3])[0]

    assert_allclose(conjmc.posterior()["x"].sf(1.3), mass_above(1.3) / mass_above(0), rtol=0.03)


def test_a_log_likelihood_needs_every_free_variable():
    with pm.Model():
        pm.Normal("y", pm.Normal("a") + pm.Normal("b"), 1, observed=[1.0])
        with pytest.raises(ValueError, match="needs `b`"):
            conjmc.sample(var_names=["a"], idata_kwargs={"log_likelihood": True})
