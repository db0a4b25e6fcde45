"""Gaussian blocks against the quadratic that PyMC's log density is."""

import math

import mpmath
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg, stats

import conjmc
from tests.oracles import LEAST_P, assert_mean, flat_draws, gaussian_posterior, log_joint

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(6, 3)), np.array([0, 2, 2, 0, 0, 2])
COV = np.array([[2.0, 0.6, 0.1], [0.6, 1.0, -0.3], [0.1, -0.3, 1.5]])

# Means in a vector v (3,), a scalar s and a matrix m (2, 3).
MAPS = {
    "matmul": lambda v, s, m: X @ v + s,
    "dot": lambda v, s, m: pm.math.dot(X, v),
    "left": lambda v, s, m: v @ X.T - 2 * s,
    "matrices": lambda v, s, m: X @ m.T + s,
    "batched": lambda v, s, m: X.reshape(2, 3, 3) @ m[..., None],
    "chain": lambda v, s, m: X @ (COV @ (v - m[0]) / 3 + 1),
    "index": lambda v, s, m: s + v[GROUP],
    "slopes": lambda v, s, m: m[0, GROUP] + m[1][GROUP] * X[:, 0],
    "pairs": lambda v, s, m: m[GROUP % 2, GROUP] - v[GROUP[::-1]],
    "crossed": lambda v, s, m: v[np.tile(GROUP, 3)] + m[:, 0][np.arange(18) % 2],
    "mask": lambda v, s, m: (X @ v)[GROUP > 0],
    "slices": lambda v, s, m: v[1:] - v[:-1] + m[::-1, -1],
    "sum": lambda v, s, m: (X * v).sum(axis=1) + m.sum(),
    "mean": lambda v, s, m: v - v.mean() + m.mean(0),
    "cumsum": lambda v, s, m: pt.cumsum(v) + pt.cumsum(m + 1, axis=0),
    "outer": lambda v, s, m: v[:, None] + m.T,
    "stack": lambda v, s, m: pt.stack([s, v[0] + 1, 2.0]),
    "concatenate": lambda v, s, m: pt.concatenate([np.zeros(1), v, m.ravel()]),
    "reshape": lambda v, s, m: m.reshape((3, 2)).T + v,
    "repeat": lambda v, s, m: pt.repeat(v, 2) + pt.tile(v, 2) + pt.repeat(v, [1, 3, 2]),
    "switch": lambda v, s, m: pm.math.switch(GROUP > 0, s, v[GROUP] + 3),
    "set": lambda v, s, m: pt.zeros(5)[1:4].set(v)[[0]].set(s),
    "increment": lambda v, s, m: pt.ones(3)[GROUP].inc(m.ravel())[1:].inc(s),
    "einsum": lambda v, s, m: pt.einsum("nk,jk->nj", X, m),
    "tensordot": lambda v, s, m: pt.tensordot(X, m, axes=[[1], [1]]),
    "diagonal": lambda v, s, m: pt.diagonal(m) + (pt.diag(v) @ X.T)[:2, 0],
    "solve": lambda v, s, m: (
        pt.linalg.solve(COV, v) + pt.linalg.solve_triangular(COV, m[0], lower=True)
    ),
    "like": lambda v, s, m: pt.ones_like(v) * s / v.shape[0] + pt.full((2, 3), s),
    "roll": lambda v, s, m: pt.roll(v, 1) + pt.flip(m, 1) + pt.diff(m, axis=0),
    "kron": lambda v, s, m: pt.linalg.kron(np.eye(2), m),
    "deterministic": lambda v, s, m: pm.Deterministic("d", -v / 2) + pm.Data("x", X)[0],
}


def assert_matches_pymc(model, bases=None):
    """`bases` holds an orthonormal basis for each variable that lives in a subspace."""
    post, joint = conjmc.posterior(model), log_joint(model)
    tree = post.sample(4000, chains=1, random_seed=0)
    shapes = {rv.name: flat_draws(tree, rv.name).shape[1:] for rv in model.free_RVs}
    basis = linalg.block_diag(
        *((bases or {}).get(n, np.eye(math.prod(s))) for n, s in shapes.items())
    )
    cuts = np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1]

    def log_density(z):
        parts = zip(shapes.items(), np.split(basis @ z, cuts), strict=True)
        return joint({name: x.reshape(shape) for (name, shape), x in parts})

    mean, cov, log_evidence = gaussian_posterior(log_density, basis.shape[1])
    mean, cov = basis @ mean, basis @ cov @ basis.T
    assert_allclose(np.concatenate([np.ravel(post[n].mean()) for n in shapes]), mean, atol=1e-6)
    assert_allclose(
        np.concatenate([np.ravel(post[n].var()) for n in shapes]), np.diag(cov), rtol=1e-6
    )
    if not any(isinstance(rv.owner.op, pm.Flat) for rv in model.free_RVs):
        assert_allclose(post.log_evidence, log_evidence, rtol=1e-6)
    draws = np.hstack([flat_draws(tree, name).reshape(4000, -1) for name in shapes]) - mean
    assert_mean(draws, 0)
    assert_mean(draws[:, :, None] * draws[:, None, :], cov, errors=5.5)


@pytest.mark.parametrize("name", MAPS)
def test_affine_maps(name):
    with pm.Model() as model:
        s = pm.Normal("s", 1, 2)
        v = pm.MvNormal("v", s * np.array([1, 0, 2]), COV)
        mean = MAPS[name](v, s, pm.Normal("m", v, [[1], [2]]))
        shape = tuple(mean.shape.eval(mode="FAST_COMPILE"))
        pm.Normal("y", mean, 0.7, observed=np.random.default_rng(1).normal(size=shape))
    assert_matches_pymc(model)


def test_children_of_several_families():
    with pm.Model() as model:
        v = pm.Flat("v", shape=3)
        pm.MvNormal("a", v, chol=np.linalg.cholesky(COV), observed=X)
        pm.MvNormal("b", X * v, tau=COV, observed=X[::-1])
        pm.MvNormal("c", v, np.stack([COV, 2 * COV, np.eye(3)])[GROUP], observed=X**2)
        pm.LogNormal("d", v[GROUP], np.abs(X[:, 0]), observed=np.exp(X[:, 1]))
    assert_matches_pymc(model)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_cells_and_missing_covariates():
    gappy = np.where(np.eye(6, 3), np.nan, X)
    with pm.Model() as model:
        v = pm.Normal("v", shape=3)
        pm.MvNormal("a", v, COV, observed=gappy)
        x = pm.Normal("x", v, 2, observed=gappy)
        pm.Normal("y", x.sum(1), observed=X[:, 0])
    assert_matches_pymc(model)


@pytest.mark.parametrize(("shape", "axes"), [((4,), 1), ((2, 3), 1), ((3, 4), 2)])
def test_zero_sum(shape, axes):
    with pm.Model() as model:
        effect = pm.ZeroSumNormal("effect", 2, shape=shape, n_zerosum_axes=axes)
        index = np.arange(9) ** 2 % math.prod(shape)
        pm.Normal("y", pm.Normal("base", 0, 3) + effect.ravel()[index], observed=np.arange(9.0))
    parts = [
        linalg.helmert(n).T if i >= len(shape) - axes else np.eye(n) for i, n in enumerate(shape)
    ]
    assert_matches_pymc(model, {"effect": parts[0] if len(parts) == 1 else np.kron(*parts)})


@given(groups=st.integers(70, 150), seed=st.integers(0, 99), offset=st.sampled_from([0, 300]))
def test_sparse_elimination_matches_the_dense_marginal(groups, seed, offset):
    rng = np.random.default_rng(seed)
    g, h = rng.integers(groups, size=300), rng.integers(7, size=300)
    x, y = offset + rng.normal(size=300), rng.normal(size=300)
    with pm.Model():
        a, b = pm.ZeroSumNormal("a", 30, shape=groups), pm.Normal("b", shape=groups)
        pm.Normal("y", a[g] + b[g] * x + pm.Normal("c", shape=7)[h], 0.5, observed=y)
        post = conjmc.posterior()
    design = np.hstack([np.eye(groups)[g], np.eye(groups)[g] * x[:, None], np.eye(7)[h]])
    prior = linalg.block_diag(900 * (np.eye(groups) - 1 / groups), np.eye(groups + 7))
    marginal = design @ prior @ design.T + 0.25 * np.eye(300)
    gain = np.linalg.solve(marginal, design @ prior).T
    assert_allclose(post.log_evidence, stats.multivariate_normal(cov=marginal).logpdf(y), rtol=1e-7)
    assert_allclose(np.concatenate([post[n].mean() for n in "abc"]), gain @ y, atol=1e-6)
    variance = np.diag(prior - gain @ design @ prior)
    assert_allclose(np.concatenate([post[n].var() for n in "abc"]), variance, rtol=1e-5)


def test_normal_gamma_in_groups_is_a_multivariate_t_in_each():
    y = np.arange(6.0) ** 2
    with pm.Model():
        variance = pm.InverseGamma("variance", 3, 2, shape=3)
        mu = pm.Normal("mu", 1, 2 * pm.math.sqrt(variance))
        pm.Normal("y", mu[GROUP], variance[GROUP] ** 0.5, observed=y)
        post = conjmc.posterior()
    marginal = stats.multivariate_t(np.ones(3), 2 / 3 * (np.eye(3) + 4), df=6)
    assert_allclose(
        post.log_evidence, marginal.logpdf(y[GROUP == 0]) + marginal.logpdf(y[GROUP == 2])
    )
    assert_allclose(post["mu"].ppf(0.9)[1], stats.t(6, 1, np.sqrt(8 / 3)).ppf(0.9))
    tree = post.sample(5000, chains=1, random_seed=0)
    mu, variance = flat_draws(tree, "mu"), flat_draws(tree, "variance")
    standard = (mu - post["mu"].mean()) * np.sqrt((np.bincount(GROUP) + 1 / 4) / variance)
    assert stats.kstest(standard.ravel(), "norm").pvalue > LEAST_P
    assert stats.kstest(post["mu"].cdf(mu).ravel(), "uniform").pvalue > LEAST_P


def test_multivariate_regression_is_a_matrix_t():
    y, scale = RNG.normal(size=(6, 2)), COV[:2, :2]
    with pm.Model():
        precision = pm.Wishart("precision", nu=5, V=scale)
        slopes = pm.MvNormal("slopes", [1.0, -1.0], tau=precision / 2, shape=(3, 2))
        pm.MvNormal("y", pm.Data("x", X) @ slopes, tau=precision, observed=y)
        post = conjmc.posterior()

    def marginal(x, y):
        spreads = {"row_spread": np.eye(len(x)) + 2 * x @ x.T, "col_spread": np.linalg.inv(scale)}
        return stats.matrix_t(x @ np.tile([1.0, -1.0], (3, 1)), **spreads, df=4).logpdf(y)

    assert_allclose(post.log_evidence, marginal(X, y))
    gain = marginal(np.vstack([X, COV[:1]]), np.vstack([y, [[1, 2]]])) - marginal(X, y)
    assert_allclose(post.predictive("y", {"x": COV[:1]}).logpdf([1, 2]), gain)
    tree = post.sample(8000, chains=1, random_seed=0)
    slopes, root = flat_draws(tree, "slopes"), np.linalg.cholesky(flat_draws(tree, "precision"))
    rows = np.linalg.cholesky(X.T @ X + np.eye(3) / 2).T
    white = (rows @ (slopes - post["slopes"].mean()) @ root).reshape(8000, 6)
    assert_mean(white[:, :, None] * white[:, None, :], np.eye(6))
    assert stats.kstest(post["slopes"].cdf(slopes)[:, 2, 1], "uniform").pvalue > LEAST_P


@pytest.mark.parametrize(
    ("x_offset", "y_offset", "scale"),
    [(0, 1e9, 1), (1e9, 0, 1), (1e9, 1e9, 1), (0, 0, 1e8), (0, 0, 1e-8)],
)
def test_regression_keeps_its_digits(x_offset, y_offset, scale):
    rng = np.random.default_rng(0)
    x = x_offset + rng.normal(size=50)
    y = y_offset + scale * (2 * (x - x_offset) + rng.normal(size=50))
    with pm.Model():
        precision, w = pm.Gamma("precision", 2, scale**2), pm.Flat("w", shape=2)
        pm.Normal("y", w[0] + w[1] * x, tau=precision, observed=y)
        post = conjmc.posterior()
    with mpmath.workdps(80):
        design, target = mpmath.matrix([[1, value] for value in x]), mpmath.matrix(y)
        cov = (design.T * design) ** -1
        mean = cov * design.T * target
        rate = float(scale**2 + mpmath.norm(target - design * mean) ** 2 / 2)
    sd = np.sqrt(np.array([float(cov[i, i]) for i in range(2)]) * rate / 25)
    assert_allclose(post.parameters["precision"]["beta"], rate, rtol=1e-6)
    assert_allclose(post["w"].std(), sd, rtol=1e-6)
    assert_allclose((post["w"].mean() - [float(value) for value in mean]) / sd, 0, atol=1e-5)
