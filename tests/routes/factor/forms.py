"""Factor models with shared coefficients, hierarchical scales or a positive diagonal."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

RNG = np.random.default_rng(0)
N, D, K = 24, 6, 2
X = RNG.normal(size=(N, K)) @ RNG.normal(size=(K, D)) + 0.6 * RNG.normal(size=(N, D))
SEEN = RNG.random((N, D)) < 0.8
USER, ITEM = np.nonzero(SEEN)
RATINGS = (3 + X + RNG.normal(size=(N, 1)) + RNG.normal(size=D))[SEEN]
AGE, GENRE = RNG.normal(size=N), np.arange(D) % 2


def normal(name, shape=(), mu=0, sigma=1):
    return pm.Normal(name, mu, sigma, shape=shape)


def scale(name, shape=()):
    return pm.Gamma(name, 4, 4, shape=shape)


def ratings(offsets, u=None, v=None):
    u, v = normal("u", (N, K)) if u is None else u, normal("v", (D, K)) if v is None else v
    pm.Normal("y", offsets + (u[USER] * v[ITEM]).sum(-1), scale("sigma"), observed=RATINGS)


def table(w=None, sigma=None, offsets=0, x=X):
    w = normal("w", (D, K)) if w is None else w
    mean = normal("z", (len(x), w.type.shape[1] or K)) @ w.T + offsets
    pm.Normal("x", mean, scale("sigma") if sigma is None else sigma, observed=x)


def views_with_one_offset():
    z, mu = normal("z", (N, K)), pm.Flat("mu")
    for d in range(3):
        pm.Normal(f"x{d}", z @ normal(f"w{d}", K) + mu, 0.7, observed=X[:, d] + 2)


SHARED = {
    "biases": lambda: ratings(
        normal("mu", (), 1, 5)
        + normal("a", N, 0, scale("sd_a"))[USER]
        + normal("b", D, 0, scale("sd_b"))[ITEM]
    ),
    "not centred": lambda: ratings(
        normal("mu", (), 1, 5)
        + (scale("sd_a") * normal("a", N))[USER]
        + scale("sd_b") * normal("b", D)[ITEM],
        normal("u", (N, K)) * scale("sd_u"),
        normal("v", (D, K)) * scale("sd_v", K),
    ),
    "means of both biases": lambda: ratings(
        normal("a", N, normal("mu_a"))[USER] + normal("b", D, normal("mu_b", (), 1, 2))[ITEM]
    ),
    "covariates and groups": lambda: ratings(
        normal("slope") * AGE[USER]
        + normal("age_group", 2)[(AGE > 0)[USER] * 1]
        + normal("b", D, normal("genre", 2, normal("mu", (), 0, 3), scale("sd"))[GENRE])[ITEM]
    ),
    "centred": lambda: table(offsets=normal("b", D, normal("mu", (), 0, 5), scale("sd")), x=X + 2),
    "alone": lambda: table(offsets=normal("mu", (), 0, 5), x=X + 2),
    "between views": views_with_one_offset,
}

HIERARCHIES = {
    "half normal": lambda: table(sigma=pm.HalfNormal("sigma", scale("s"), shape=D) / 4),
    "gamma": lambda: table(sigma=pm.Gamma("tau", 3 + scale("a"), scale("b"), shape=D) ** -0.5),
    "logs": lambda: table(sigma=pt.exp(normal("log_sigma", D, normal("m"), scale("s") / 4))),
    "logs, not centred": lambda: table(
        sigma=pm.Deterministic("sigma", pt.exp(normal("m") + normal("raw", D) * scale("s") / 4))
    ),
    "relevance, not centred": lambda: table(normal("w", (D, K), 0, scale("raw", K) * scale("s"))),
    "a parent that is a scale": lambda: table(
        normal("w", (D, K), 0, pm.LogNormal("r", pt.log(s := scale("s")), 0.3, shape=K)), s
    ),
}


def triangular(diagonal, count=K, mu=0):
    below = np.tril_indices(D, -1, count)
    w = pt.set_subtensor(pt.zeros((D, count))[below], normal("w", len(below[0]), mu))
    return pt.set_subtensor(w[np.arange(count), np.arange(count)], diagonal)


def with_growing_scales(x=X):
    w = triangular(pt.ones(K)) @ pt.diag(pt.cumsum(pm.HalfNormal("steps", shape=K)))
    pm.Normal("x", w @ normal("f", (K, len(x))), pm.HalfNormal("sigma"), observed=x.T)


TRIANGLES = {
    "half normal": lambda: table(triangular(pm.HalfNormal("d", shape=3), 3)),
    "log normal": lambda: table(triangular(pm.LogNormal("d", shape=K)), offsets=normal("b", D)),
    "prior means": lambda: table(triangular(scale("d", K), mu=0.3), scale("sigma", D)),
    "truncated": lambda: table(triangular(pm.TruncatedNormal("d", 0.5, 1, lower=0.2, shape=K))),
    "tril and exp": lambda: table(
        pt.tril(normal("w", (D, K)), -1) + np.eye(D, K) * pt.exp(normal("log_d", K))
    ),
    "one scale for all": lambda: table(
        triangular(pm.HalfNormal("d", s := scale("s"), shape=K)) * np.array([1, -1]),
        s,
        normal("mu"),
    ),
    "growing scales": with_growing_scales,
}
