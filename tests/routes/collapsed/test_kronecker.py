"""A Gaussian process on a grid, against dense algebra on the whole grid."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from conjmc.gaussian import kronecker
from conjmc.graph.evaluate.batched import Batch, batch_evaluator
from conjmc.graph.read.pymc_model import read_model
from conjmc.routes.collapsed.kronecker import KroneckerPart
from conjmc.routes.component import Component, Context

U, V = np.linspace(0, 4, 8), np.linspace(0, 3, 5)
Y = np.random.default_rng(0).normal(1 + np.sin(U)[:, None] * np.cos(V), 0.3)
ON_A_GRID = "a process on a grid is integrated out"


@pytest.fixture(autouse=True)
def small_grids(monkeypatch):
    monkeypatch.setattr("conjmc.limits.MIN_KRONECKER_CELLS", 1)


def root(x, length, module=np):
    return module.linalg.cholesky(module.exp(-np.abs(x - x[:, None]) / length))


def by_hand(mean, observed=Y, z_mean=0.0, weights=1.0):
    with pm.Model() as model:
        length, z = pm.LogNormal("length", 1, 0.7), pm.Normal("z", z_mean, shape=Y.shape)
        mu = mean(root(U, length, pt), z, root(V, 2 * length, pt))
        pm.Normal("y", mu, pm.LogNormal("sigma", -1, 0.5) * weights, observed=observed)
    return model


def test_draws_match_integration():
    model = by_hand(lambda a, z, b: 1 + 0.7 * (a @ z @ b.T).T, Y.T)
    trace = conjmc.sample(model=model, draws=500, random_seed=1)
    assert ON_A_GRID in str(conjmc.explain(model))

    logps, firsts, seconds = [], [], []
    for length in np.exp(np.linspace(-1.5, 4, 26)):
        design = 0.7 * np.kron(root(U, length), root(V, 2 * length))
        for sigma in np.exp(np.linspace(-3.5, 0, 36)):
            cov = design @ design.T + sigma**2 * np.eye(Y.size)
            inverse, residual = np.linalg.inv(cov), Y.ravel() - 1
            logp = -(residual @ inverse @ residual + np.linalg.slogdet(cov)[1]) / 2
            logps.append(
                logp + stats.norm([1, -1], [0.7, 0.5]).logpdf(np.log([length, sigma])).sum()
            )
            gain = design.T @ inverse
            firsts.append(np.r_[length, sigma, gain @ residual])
            seconds.append(firsts[-1] ** 2 + np.r_[0, 0, 1 - np.sum(gain * design.T, axis=1)])
    drawn = np.dstack(
        [trace.posterior[k].values.reshape(4, 500, -1) for k in ("length", "sigma", "z")]
    )
    for x, moments in ((drawn, firsts), (drawn**2, seconds)):
        errors = x.mean((0, 1)) - special.softmax(logps) @ moments
        assert np.all(np.abs(errors) < 5 * az.mcse(x, chain_axis=0, draw_axis=1))


def test_conditional_on_three_axes_matches_dense_algebra():
    rng = np.random.default_rng(1)
    factors = [rng.normal(size=(1, n, n)) for n in (2, 4, 3)]
    residual, noise = rng.normal(size=(2, 1, 24))
    design = np.kron(np.kron(factors[0][0], factors[1][0]), factors[2][0])
    cov = np.linalg.inv(np.eye(24) + design.T @ design / 0.25)
    exact = stats.multivariate_normal(cov @ design.T @ residual[0] / 0.25, cov)
    [z], [logp] = kronecker.draw(factors, residual, np.array([0.5]), noise)
    assert logp == pytest.approx(exact.logpdf(z))


@pytest.mark.parametrize("lengths", [(6, 6), (2, 4, 3)])
def test_latent_kron_is_read(lengths):
    with pm.Model() as model:
        kernels = [pm.gp.cov.Matern32(1, pm.Gamma(f"l{i}", 3, 2)) for i in range(len(lengths))]
        mean = pm.gp.mean.Constant(pm.Normal("level"))
        process = pm.gp.LatentKron(mean_func=mean, cov_funcs=kernels)
        f = process.prior("f", Xs=[np.linspace(0, 3, n)[:, None] for n in lengths])
        y = np.random.default_rng(2).normal(size=np.prod(lengths))
        pm.Normal("y", f, pm.HalfNormal("sigma"), observed=y)
    assert ON_A_GRID in str(conjmc.explain(model))


SHUFFLE = np.random.default_rng(3).permutation(Y.size)
NEAR_MISSES = {
    "one axis": lambda: by_hand(lambda a, z, b: a @ z),
    "one axis twice": lambda: by_hand(lambda a, z, b: a @ (a @ z)),
    "shuffled": lambda: by_hand(lambda a, z, b: (a @ z).ravel()[SHUFFLE].reshape(Y.shape) @ b.T),
    "repeated rows": lambda: by_hand(lambda a, z, b: (a @ z @ b.T)[np.arange(8) // 2]),
    "used twice": lambda: by_hand(lambda a, z, b: a @ z @ b.T + z),
    "scaled by cell": lambda: by_hand(lambda a, z, b: a @ z @ b.T * (1 + V)),
    "curved": lambda: by_hand(lambda a, z, b: pt.tanh(a @ z) @ b.T),
    "prior mean": lambda: by_hand(lambda a, z, b: a @ z @ b.T, z_mean=0.1),
    "noise by cell": lambda: by_hand(lambda a, z, b: a @ z @ b.T, weights=1 + V),
    "broadcast": lambda: by_hand(lambda a, z, b: (a @ z @ b.T).reshape((-1, 1)), Y.reshape(1, -1)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_not_read(name):
    graph = read_model(NEAR_MISSES[name]())
    context = Context.of(graph, None)
    context.is_for_draws = True
    with np.errstate(all="ignore"):
        assert KroneckerPart.match(Component(context, frozenset(graph.variables))) is None


def test_eigenvalues_of_a_matrix_that_overflowed_are_nan():
    matrix = pt.matrix()
    stack = np.array([np.diag([2.0, 1.0]), np.diag([np.inf, 1.0])])
    [values] = batch_evaluator({matrix: Batch(stack)}, 2)([pt.linalg.eigh(matrix)[0]])
    np.testing.assert_allclose(values.values, [[1, 2], [np.nan, np.nan]])
