"""Small crossed models, each with its posterior by dense Gaussian algebra on a grid of scales."""

import itertools
from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import special, stats

A, B, ROWS = 14, 11, 150


@dataclass
class Data:
    a: np.ndarray
    b: np.ndarray
    x: np.ndarray
    y: np.ndarray


def simulate(sd_a=0.8, slopes=0.0, noise=1.0, design="unbalanced", seed=0):
    """The last two levels of `a` have no rows."""
    rng = np.random.default_rng(seed)
    a, x = rng.integers(A - 2, size=ROWS), rng.normal(0.5, 1, ROWS)
    b = rng.choice(B, ROWS, p=rng.dirichlet(np.ones(B)))
    if design == "nested":
        b = a // 6
    elif design == "halves":  # which share no level
        b = b % 5 * 2 + a % 2
    elif design == "balanced":
        a, b = np.divmod(np.arange(ROWS) % (10 * 5), 5)
    y = 2 + 0.5 * x + rng.normal(0, sd_a, A)[a] + rng.normal(0, 0.7, B)[b]
    return Data(a, b, x, y + rng.normal(0, slopes, A)[a] * x + rng.normal(0, noise, ROWS))


def intercepts(data, spelling="non-centred", scale=lambda name: pm.HalfNormal(name)):
    with pm.Model() as model:
        mu, beta = pm.Normal("mu", 0, 3), pm.Normal("beta", 0, 3)
        sd_a, sd_b = scale("sd_a"), scale("sd_b")
        if spelling == "centred":
            a, b = pm.Normal("a", mu, sd_a, shape=A), pm.Normal("b", 0, sd_b, shape=B)
        else:
            a = pm.Deterministic("a", mu + sd_a * pm.Normal("z_a", shape=A))
            b = pm.Deterministic("b", sd_b * pm.Normal("z_b", shape=B))
        pm.Normal(
            "y", a[data.a] + b[data.b] + beta * data.x, pm.HalfNormal("sigma"), observed=data.y
        )
    return model


def intercepts_posterior(data, log_prior=stats.halfnorm.logpdf):
    """Of (sd_a, sd_b, sigma), and of (mu, beta, a - mu, b)."""
    scales, logp = grid(log_axis(3e-3, 5, 26), log_axis(3e-3, 5, 26), log_axis(0.7, 1.5, 12))
    logp += log_prior(scales[:, :2]).sum(1) + stats.halfnorm.logpdf(scales[:, 2])
    sds = np.repeat(np.column_stack([np.full(len(logp), 3), scales[:, :2]]), [2, A, B], axis=1)
    design = np.column_stack([np.ones(ROWS), data.x, np.eye(A)[data.a], np.eye(B)[data.b]])
    return moments(design, data.y, sds[..., None] * np.eye(2 + A + B), scales[:, 2], scales, logp)


def slopes(data, spelling):
    """Correlated intercepts and slopes for `a`. The scale of `b` and the noise are known."""
    with pm.Model() as model:
        fixed = pm.Normal("fixed", 0, 3, shape=2)
        root, corr, sds = pm.LKJCholeskyCov("packed", n=2, eta=2, sd_dist=pm.HalfNormal.dist())
        pm.Deterministic("scales", pm.math.stack([sds[0], sds[1], corr[0, 1]]))
        if spelling == "centred":
            a = pm.MvNormal("a", fixed, chol=root, shape=(A, 2))
        else:
            a = pm.Deterministic("a", fixed + (root @ pm.Normal("z", shape=(2, A))).T)
        b = pm.Normal("b", 0, 0.7, shape=B)
        pm.Normal("y", a[data.a, 0] + a[data.a, 1] * data.x + b[data.b], 1, observed=data.y)
    return model


def slopes_posterior(data):
    """Of the two scales and the correlation, and of (fixed, a - fixed, b)."""
    correlations = np.linspace(-1, 1, 25)[1::2]
    scales, logp = grid(*[log_axis(0.02, 3, 18)] * 2, (correlations, np.zeros(12)))
    logp += stats.halfnorm.logpdf(scales[:, :2]).sum(1) + np.log1p(-(scales[:, 2] ** 2))
    roots = np.tile(np.diag(np.repeat([3, 0, 0.7], [2, 2 * A, B])), (len(logp), 1, 1))
    first, second, rho = scales.T[..., None]
    at = 2 + 2 * np.arange(A)
    roots[:, at, at], roots[:, at + 1, at] = first, second * rho
    roots[:, at + 1, at + 1] = second * np.sqrt(1 - rho**2)
    fixed = np.column_stack([np.ones(ROWS), data.x])
    varying = (np.eye(A)[data.a][..., None] * fixed[:, None]).reshape(ROWS, -1)
    design = np.column_stack([fixed, varying, np.eye(B)[data.b]])
    return moments(design, data.y, roots, np.ones(len(logp)), scales, logp)


def log_axis(low, high, count):
    nodes = np.geomspace(low, high, count)
    return nodes, np.log(nodes)


def grid(*axes):
    """The nodes, and the logs of their volumes."""
    nodes, volumes = (np.array(list(itertools.product(*x))) for x in zip(*axes, strict=True))
    return nodes, volumes.sum(1)


def moments(design, y, roots, sigma, scales, log_prior):
    """The means and mean squares of the scales and then the effects, whose prior has `roots`."""
    precision = roots.mT @ (design.T @ design) @ roots / sigma[:, None, None] ** 2
    precision += np.eye(design.shape[1])
    pull = (design.T @ y) @ roots / sigma[:, None] ** 2
    covariance = np.linalg.inv(precision)
    mean = np.matvec(covariance, pull)
    logp = log_prior - len(y) * np.log(sigma) - np.linalg.slogdet(precision)[1] / 2
    weights = special.softmax(logp - (y @ y / sigma**2 - np.vecdot(pull, mean)) / 2)
    values = np.hstack([scales, np.matvec(roots, mean)])
    variances = np.hstack([0 * scales, np.vecdot(roots @ covariance, roots)])
    return weights @ values, weights @ (values**2 + variances)
