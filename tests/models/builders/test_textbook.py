"""The builders' posteriors against the textbook updates."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc import models

RNG = np.random.default_rng(0)
Y, VECTORS = RNG.normal(3, 2, size=20), RNG.normal(size=(20, 2))
COV, CENTRE = np.array([[2.0, 0.6], [0.6, 1.0]]), np.array([0.5, -1.0])


def assert_parameters(model, **expected):
    post = conjmc.posterior(model)
    for name, hyperparameters in expected.items():
        for key, value in hyperparameters.items():
            assert_allclose(post.parameters[name][key], value)
    return post


def test_counts():
    post = assert_parameters(models.beta_bernoulli([1, 0, 1, None], a=2), p={"alpha": 4, "beta": 2})
    assert_allclose(post.predictive("y").mean(), 2 / 3)
    post = assert_parameters(
        models.beta_binomial([3, 1], [5, 3_000_000_000]), p={"alpha": 5, "beta": 3e9 + 2}
    )
    assert_allclose(post.predictive("y", {"n": [7]}).pmf(0), stats.betabinom(7, 5, 3e9 + 2).pmf(0))
    assert_parameters(models.dirichlet_categorical(["b", "a", "b"]), p={"a": [2, 3]})
    assert_parameters(models.dirichlet_multinomial([[1, 2], [0, 4]]), p={"a": [2, 7]})


def test_normal():
    precision = 1 / 9 + 20 / 4
    mu = {"mu": (1 / 9 + Y.sum() / 4) / precision, "sigma": precision**-0.5}
    assert_parameters(models.normal_mean(Y, 2, mu0=1, sigma0=3), mu=mu)
    rate = {"alpha": 12, "beta": 1 + np.sum((Y - 3) ** 2) / 2}
    assert_parameters(models.normal_precision(Y, 3, a=2, b=1), precision=rate)
    rate = {"alpha": 12, "beta": 1 + 10 * Y.var() + 40 * (Y.mean() - 1) ** 2 / 44}
    mu = {"mu": (2 + Y.sum()) / 22, "tau": 22}
    post = assert_parameters(models.normal_gamma(Y, mu0=1, beta=2, a=2, b=1), precision=rate, mu=mu)
    expected = stats.t(24, mu["mu"], np.sqrt(rate["beta"] * 23 / (12 * 22)))
    assert_allclose(post.predictive("y").interval(0.9), expected.interval(0.9))


def test_multivariate_normal():
    inv = np.linalg.inv
    cov = inv(np.eye(2) + 20 * inv(COV))
    mu = {"mu": cov @ (CENTRE + inv(COV) @ VECTORS.sum(0)), "cov": cov}
    post = assert_parameters(models.mvnormal_mean(VECTORS, COV, mu0=CENTRE, cov0=np.eye(2)), mu=mu)
    expected = stats.multivariate_normal(mu["mu"], cov + COV)
    assert_allclose(post.predictive("y").logpdf(VECTORS), expected.logpdf(VECTORS))

    scatter = inv(COV) + (VECTORS - CENTRE).T @ (VECTORS - CENTRE)
    model = models.mvnormal_precision(VECTORS, CENTRE, nu=2.5, scale=COV)
    assert_parameters(model, precision={"nu": 22.5, "V": inv(scatter)})

    gap = VECTORS.mean(0) - CENTRE
    scatter = inv(COV) + 19 * np.cov(VECTORS.T) + 40 / 22 * np.outer(gap, gap)
    mu = {"mu": (2 * CENTRE + VECTORS.sum(0)) / 22, "tau": 22}
    model = models.normal_wishart(VECTORS, mu0=CENTRE, beta=2, nu=3, scale=COV)
    post = assert_parameters(model, precision={"nu": 23, "V": inv(scatter)}, mu=mu)
    expected = stats.multivariate_t(mu["mu"], scatter * 23 / (22 * 22), df=22)
    assert_allclose(post.predictive("y").logpdf(VECTORS), expected.logpdf(VECTORS))


def test_curve_fit():
    x, new = np.linspace(0, 1, 20), np.array([0.25, 1.5])
    design, ahead = np.vander(x, 10, increasing=True), np.vander(new, 10, increasing=True)
    cov = np.linalg.inv(5e-3 * np.eye(10) + 11 * design.T @ design)
    for basis in ({"degree": 9}, {"basis": lambda x: np.vander(x, 10, increasing=True)}):
        post = conjmc.posterior(models.curve_fit(x, Y, **basis, alpha=5e-3, beta=11))
        predictive = post.predictive("y", {"x": new})
        assert_allclose(predictive.mean(), 11 * ahead @ cov @ design.T @ Y, rtol=1e-6)
        assert_allclose(predictive.var(), 1 / 11 + np.diag(ahead @ cov @ ahead.T), rtol=1e-6)


def test_linear_regression_follows_a_change_of_units():
    plain = conjmc.posterior(models.linear_regression(VECTORS, Y))
    assert_allclose(plain["w"].mean(), np.linalg.lstsq(VECTORS - VECTORS.mean(0), Y)[0])
    moved = conjmc.posterior(models.linear_regression(VECTORS * [1, 1e-8] + [1e9, 0], 1e8 * Y))
    assert_allclose(moved["w"].std(), plain["w"].std() * [1e8, 1e16], rtol=1e-5)
    assert_allclose(moved.predictive("y").std(), 1e8 * plain.predictive("y").std(), rtol=1e-5)
