"""Models of any size, each written in PyMC and in the language of JAGS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm


@dataclass(frozen=True)
class Case:
    """`watched` are the variables whose effective sample size counts, in both languages."""

    model: pm.Model
    watched: Sequence[str]
    bugs: str
    data: dict[str, Any]


type Builder = Callable[[int], Case]


def coin(rows: int) -> Case:
    y = np.random.default_rng(0).binomial(1, 0.3, rows)
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 2, 5), observed=y)
    bugs = "p ~ dbeta(2, 5)\nfor (i in 1:length(y)) { y[i] ~ dbern(p) }"
    return Case(model, ["p"], bugs, {"y": y})


def arms(count: int) -> Case:
    y = np.random.default_rng(0).binomial(50, 0.3, count)
    with pm.Model() as model:
        pm.Binomial("y", 50, pm.Beta("p", 1, 1, shape=count), observed=y)
    bugs = "for (i in 1:length(y)) { p[i] ~ dbeta(1, 1)\ny[i] ~ dbin(p[i], 50) }"
    return Case(model, ["p"], bugs, {"y": y})


def rates(count: int) -> Case:
    rng = np.random.default_rng(0)
    hours = rng.uniform(1, 100, count)
    y = rng.poisson(0.2 * hours)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1, 1, shape=count) * hours, observed=y)
    bugs = "for (i in 1:length(y)) { rate[i] ~ dgamma(1, 1)\ny[i] ~ dpois(rate[i] * hours[i]) }"
    return Case(model, ["rate"], bugs, {"y": y, "hours": hours})


def poll(categories: int) -> Case:
    y = np.random.default_rng(0).multinomial(1000, np.full(categories, 1 / categories))
    with pm.Model() as model:
        pm.Multinomial("y", 1000, pm.Dirichlet("p", np.ones(categories)), observed=y)
    bugs = "p ~ ddirch(a)\ny ~ dmulti(p, 1000)"
    return Case(model, ["p"], bugs, {"y": y, "a": np.ones(categories)})


def normal_gamma(rows: int) -> Case:
    y = np.random.default_rng(0).normal(26, 10, rows)
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 50)
        pm.Normal("y", pm.Normal("mu", 20, tau=tau / 2), tau=tau, observed=y)
    bugs = """tau ~ dgamma(2, 50)
    mu ~ dnorm(20, tau / 2)
    for (i in 1:length(y)) { y[i] ~ dnorm(mu, tau) }"""
    return Case(model, ["mu", "tau"], bugs, {"y": y})


def normal_wishart(rows: int) -> Case:
    y = np.random.default_rng(0).multivariate_normal([1, 2], [[1, 0.5], [0.5, 2]], rows)
    with pm.Model() as model:
        tau = pm.Wishart("tau", nu=4, V=np.eye(2))
        pm.MvNormal("y", pm.MvNormal("mu", np.zeros(2), tau=tau), tau=tau, observed=y)
    bugs = """tau ~ dwish(eye, 4)
    mu ~ dmnorm(zero, tau)
    for (i in 1:n) { y[i, ] ~ dmnorm(mu, tau) }"""
    return Case(model, ["mu", "tau"], bugs, {"y": y, "n": rows, "eye": np.eye(2), "zero": [0, 0]})


def regression(rows: int, columns: int = 5) -> Case:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    y = rng.normal(X @ rng.normal(size=columns))
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 2)
        pm.Normal("y", X @ pm.Normal("b", 0, tau=tau / 10, shape=columns), tau=tau, observed=y)
    bugs = """tau ~ dgamma(2, 2)
    for (j in 1:k) { b[j] ~ dnorm(0, tau / 10) }
    for (i in 1:length(y)) { y[i] ~ dnorm(inprod(X[i, ], b), tau) }"""
    return Case(model, ["b", "tau"], bugs, {"y": y, "X": X, "k": columns})


def multilevel(groups: int, terms: int = 1) -> Case:
    """Ten rows a group. Each has an intercept, and with more `terms` slopes."""
    rng = np.random.default_rng(0)
    g = rng.integers(groups, size=10 * groups)
    X = np.column_stack([np.ones(len(g)), rng.normal(size=(len(g), terms - 1))])
    y = rng.normal((X * rng.normal(1, 0.7, (groups, terms))[g]).sum(1))
    with pm.Model() as model:
        mu, spread = pm.Normal("mu", 0, 5, shape=terms), pm.HalfNormal("spread", shape=terms)
        b = pm.Normal("b", mu, spread, shape=(groups, terms))
        mean = (pm.Data("X", X) * b[pm.Data("g", g)]).sum(1)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    bugs = """sigma ~ dnorm(0, 0.25) T(0, )
    for (k in 1:terms) {
        mu[k] ~ dnorm(0, 0.04)
        spread[k] ~ dnorm(0, 1) T(0, )
        for (j in 1:groups) { b[j, k] ~ dnorm(mu[k], 1 / spread[k]^2) }
    }
    for (i in 1:length(y)) { y[i] ~ dnorm(inprod(X[i, ], b[g[i], ]), 1 / sigma^2) }"""
    data = {"y": y, "X": X, "g": g + 1, "groups": groups, "terms": terms}
    return Case(model, ["mu", "spread", "sigma", "b"], bugs, data)


def factors(rows: int, columns: int = 8) -> Case:
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(size=(rows, 2)) @ rng.normal(size=(2, columns)), 0.5)
    with pm.Model() as model:
        product = pm.Normal("z", shape=(rows, 2)) @ pm.Normal("w", shape=(2, columns))
        pm.Normal("y", pm.Normal("mu", shape=columns) + product, pm.HalfNormal("sigma"), observed=y)
    bugs = """sigma ~ dnorm(0, 1) T(0, )
    for (d in 1:columns) {
        mu[d] ~ dnorm(0, 1)
        for (k in 1:2) { w[k, d] ~ dnorm(0, 1) }
        for (i in 1:rows) { y[i, d] ~ dnorm(mu[d] + inprod(z[i, ], w[, d]), 1 / sigma^2) }
    }
    for (i in 1:rows) { for (k in 1:2) { z[i, k] ~ dnorm(0, 1) } }"""
    return Case(model, ["mu", "sigma"], bugs, {"y": y, "rows": rows, "columns": columns})


def saturating(rows: int) -> Case:
    """Too many unknowns to propose at once, with neither a Gaussian prior nor a linear mean."""
    group = np.arange(rows) % 50
    y = np.random.default_rng(0).logistic(np.sin(group) / 2)
    with pm.Model() as model:
        pm.Logistic("y", pm.math.tanh(pm.Laplace("b", 0, 1, shape=50))[group], 1, observed=y)
    bugs = """for (j in 1:50) { b[j] ~ ddexp(0, 1) }
    for (i in 1:length(y)) { y[i] ~ dlogis(tanh(b[group[i]]), 1) }"""
    return Case(model, ["b"], bugs, {"y": y, "group": group + 1})


def separate(count: int) -> pm.Model:
    with pm.Model() as model:
        for i in range(count):
            pm.Poisson(f"y{i}", pm.Gamma(f"rate{i}", 2, 1), observed=[i % 5, 3])
    return model


def summed(count: int) -> pm.Model:
    """A regression with a variable for each column."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        mean = sum(pm.Normal(f"b{i}") * rng.normal(size=500) for i in range(count))
        pm.Normal("y", mean, 1, observed=rng.normal(size=500))
    return model


def observed_apart(count: int) -> pm.Model:
    """A hierarchy that was written as a loop over its groups."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        mu, spread = pm.Normal("mu"), pm.HalfNormal("spread")
        for i in range(count):
            y = rng.normal(rng.normal(), size=5)
            pm.Normal(f"y{i}", pm.Normal(f"a{i}", mu, spread), 1, observed=y)
    return model
