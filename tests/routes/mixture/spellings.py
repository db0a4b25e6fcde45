"""Mixtures and latent classes, as people write them. Each builds in a model context."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

ROWS = 150
rng = np.random.default_rng(17)
TRUE, X = rng.choice(2, ROWS, p=[0.35, 0.65]), rng.normal(size=ROWS)
REAL = rng.normal(np.array([-2.0, 2.5])[TRUE], np.array([0.6, 1.0])[TRUE])
PAIRS = np.column_stack([REAL, 0.5 * REAL + rng.normal(size=ROWS)])
COUNTS, LINES = rng.poisson(np.array([2.0, 11.0])[TRUE]), rng.normal((4 * TRUE - 2) * X, 0.4)
ANSWERS = rng.binomial(1, np.array([0.15, 0.8])[TRUE, None], (ROWS, 6))
RATINGS = np.where(rng.random((ROWS, 4)) < 0.8, TRUE[:, None], rng.integers(3, size=(ROWS, 4)))
GROUP = np.arange(ROWS) % 30
GROUPED = rng.normal(3.0 * (GROUP % 3 == 0), 1)
SEEN = rng.binomial(1, 0.4 * TRUE[:, None], (ROWS, 4))
ORDERED = pm.distributions.transforms.ordered


def weights(count=2):
    return pm.Dirichlet("w", np.ones(count))


def means(count=2, **options):
    return pm.Normal("mu", 0, 5, shape=count, **options)


def scales(count=2):
    return pm.HalfNormal("sigma", 2, shape=count)


def labels(count=2, shape=ROWS):
    return pm.Categorical("z", weights(count), shape=shape)


def flags(shape=ROWS):
    return pm.Bernoulli("z", pm.Beta("w", 1, 1), shape=shape)


def listed():
    share, parts = pm.Beta("w", 2, 2), []
    for k in "ab":
        parts.append(pm.Normal.dist(pm.Normal(f"mu_{k}", 0, 5), pm.Exponential(f"sigma_{k}", 1)))
    pm.Mixture("y", pt.stack([share, 1 - share]), parts, observed=REAL)


def indexed():
    z = labels()
    pm.Normal("y", means()[z], scales()[z], observed=REAL)


def switched():
    z, mu = flags(), means()
    pm.Normal("y", pm.math.switch(z, mu[0], mu[1]), pm.HalfCauchy("sigma", 1), observed=REAL)


def blended():
    z, a, b = flags(), pm.Gamma("a", 1, 0.2), pm.Gamma("b", 1, 0.2)
    pm.Poisson("y", z * a + (1 - z) * b, observed=COUNTS)


def outliers():
    z = pm.Bernoulli("z", pm.Beta("w", 1, 9), shape=ROWS)
    y = 1 + X + np.where(np.arange(ROWS) < 8, 6, 0.3) * np.sin(7 * np.arange(ROWS))
    mean = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * X
    pm.Normal("y", (1 - z) * mean, pt.switch(z, 6.0, pm.HalfNormal("sigma")), observed=y)


def background():
    parts = [pm.Normal.dist(pm.Normal("mu", 2, 1), pm.HalfNormal("sigma")), pm.Uniform.dist(-9, 9)]
    pm.Mixture("y", weights(), parts, observed=REAL)


def wishart(explicit):
    mu, tau = means((2, 2)), pm.Wishart("tau", nu=4, V=np.eye(2), shape=(2, 2, 2))
    if explicit:
        z = labels()
        pm.MvNormal("y", mu[z], tau=tau[z], observed=PAIRS)
    else:
        pm.Mixture("y", weights(), pm.MvNormal.dist(mu, tau=tau), observed=PAIRS)


def normal_wishart():
    parts = []
    for k in "ab":
        tau = pm.Wishart(f"tau_{k}", nu=4, V=np.eye(2))
        parts.append(pm.MvNormal.dist(pm.MvNormal(f"mu_{k}", np.zeros(2), tau=0.05 * tau), tau=tau))
    pm.Mixture("y", weights(), parts, observed=PAIRS)


def lkj():
    mu, sd = means((2, 2)), pm.Exponential.dist(1)
    chols = [pm.LKJCholeskyCov(f"cov_{k}", n=2, eta=2, sd_dist=sd)[0] for k in "ab"]
    parts = [pm.MvNormal.dist(mu[k], chol=chols[k]) for k in range(2)]
    pm.Mixture("y", weights(), parts, observed=PAIRS)


def columns():
    z = labels()
    pm.Normal("y", means((2, 2))[z], scales((2, 2))[z], observed=PAIRS)
    pm.Poisson("counts", pm.Gamma("rate", 1, 0.2, shape=2)[z], observed=COUNTS)


def regressions():
    z, beta = labels(), pm.Normal("beta", 0, 3, shape=(2, 2))
    mean = (np.column_stack([np.ones(ROWS), X]) * beta[z]).sum(1)
    pm.Normal("y", mean, pt.sqrt(pm.InverseGamma("variance", 2, 1)), observed=LINES)


def raters():
    z = labels()
    confusion = pm.Dirichlet("confusion", np.array([[4, 1, 1], [1, 4, 1]]), shape=(4, 2, 3))
    item, rater = np.divmod(np.arange(RATINGS.size), 4)
    pm.Categorical("y", confusion[rater, z[item]], observed=RATINGS.ravel())


def gaps():
    z, seen = labels(), np.ma.masked_where(np.arange(900).reshape(-1, 6) % 7 == 0, ANSWERS)
    pm.Bernoulli("y", pm.Beta("p", 1, 1, shape=(2, 6))[z], observed=seen)


def recapture():
    caught = SEEN[SEEN.any(1)]
    z = flags(300)
    pm.Deterministic("size", z.sum())
    history = np.vstack([caught, np.zeros((300 - len(caught), 4), int)])
    pm.Bernoulli("y", z[:, None] * pm.Uniform("p", 0, 1, shape=4), observed=history)


def covariates():
    z = pm.Bernoulli("z", logit_p=pm.Normal("a", 0, 1.5) + pm.Normal("b") * X, shape=ROWS)
    p = pm.math.invlogit(pm.Normal("c", 0, 1.5) + pm.Normal("d") * X)
    pm.Binomial("y", 4, z * p, observed=SEEN.sum(1))


def sticks():
    w = pm.StickBreakingWeights("w", pm.Gamma("alpha", 2, 2), K=5)
    tau = pm.Gamma("tau", 3, 2, shape=6)
    pm.NormalMixture("y", w, pm.Normal("mu", 0, tau=0.1 * tau, shape=6), tau=tau, observed=REAL)


def hierarchical():
    mu = pm.Normal("mu", pm.Normal("centre", 0, 3), pm.HalfNormal("spread", 3), shape=2)
    pm.NormalMixture(
        "y", weights(), mu, tau=pm.Gamma("tau", 2, pm.Gamma("rate", 1, 1), shape=2), observed=REAL
    )


def batch(dist, y):
    return lambda: pm.Mixture("y", weights(), dist(), observed=y)


GIBBS = {
    "normal": lambda: pm.NormalMixture("y", weights(), means(), scales(), observed=REAL),
    "ordered": lambda: pm.NormalMixture(
        "y", weights(), means(transform=ORDERED, initval=[-1, 1]), scales(), observed=REAL
    ),
    "large offset": lambda: pm.NormalMixture(
        "y", weights(), pm.Normal("mu", 1e8, 10, shape=2), scales(), observed=REAL + 1e8
    ),
    "uniform priors": lambda: pm.NormalMixture(
        "y",
        weights(),
        pm.Uniform("mu", -9, 9, shape=2),
        pm.Uniform("s", 0, 5, shape=2),
        observed=REAL,
    ),
    "listed": listed,
    "indexed": indexed,
    "switched": switched,
    "blended": blended,
    "outliers": outliers,
    "background": background,
    "wishart": lambda: wishart(False),
    "wishart, indexed": lambda: wishart(True),
    "normal-wishart": normal_wishart,
    "lkj": lkj,
    "columns": columns,
    "regressions": regressions,
    "groups": lambda: pm.Normal("y", means()[labels(shape=30)[GROUP]], scales(1), observed=GROUPED),
    "raters": raters,
    "gaps": gaps,
    "recapture": recapture,
    "sticks": sticks,
    "hierarchical": hierarchical,
    "poisson": batch(lambda: pm.Poisson.dist(pm.HalfNormal("rate", 10, shape=2)), COUNTS),
    "log-normal": batch(lambda: pm.LogNormal.dist(means(), scales()), np.exp(REAL)),
    "exponential": batch(
        lambda: pm.Exponential.dist(pm.Gamma("rate", 1, 1, shape=2)), np.exp(REAL)
    ),
    "binomial": batch(lambda: pm.Binomial.dist(6, pm.Beta("p", 1, 1, shape=2)), ANSWERS.sum(1)),
    "multinomial": batch(
        lambda: pm.Multinomial.dist(4, pm.Dirichlet("p", np.ones(3), shape=(2, 3))),
        (RATINGS[..., None] == np.arange(3)).sum(1),
    ),
}
SUMMED = {
    "covariates": covariates,
    "student-t": batch(lambda: pm.StudentT.dist(5, mu=means(), sigma=scales()), REAL),
    "negative binomial": lambda: pm.NegativeBinomial(
        "y",
        mu=pt.exp(pm.Normal("a", 1, 1, shape=2))[labels()],
        alpha=pm.Gamma("k", 5, 0.3),
        observed=COUNTS,
    ),
}


def built(name):
    with pm.Model() as model:
        (GIBBS | SUMMED)[name]()
    return model
