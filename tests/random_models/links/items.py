"""Item response models. Abilities are integrated out as groups are, inside their product."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.random_models.links import outcomes
from tests.random_models.links.predictors import scale
from tests.random_models.links.sketch import Groups, Twin, constant

_DISCRIMINATIONS = [
    ("LogNormal", {"mu": 0.0, "sigma": 0.5}),
    ("HalfNormal", {"sigma": 1.5}),
    ("Gamma", {"alpha": 3.0, "beta": 3.0}),
    ("Uniform", {"lower": 0.0, "upper": 3.0}),
]
_WIDE = [("LogNormal", {"mu": 0.0, "sigma": 1.0}), ("Exponential", {"lam": 0.5})]
OUTCOMES = (outcomes.bernoulli, outcomes.binomial, outcomes.ordinal, outcomes.poisson)


def items(d, outcome):
    count, people = d.pick(4, 5), d.pick(6, 12, 20)
    is_answered = d.rng.random((people, count)) > d.pick(0, 0.2)
    is_answered[:, 0] = True
    person, item = np.nonzero(is_answered)
    d.rows, d.regimes = len(item), d.regimes & {"wide priors", "rare events", "separation"}
    # The last two stand for an item that nobody gets right, and for one that is keyed in reverse.
    is_hard, is_reversed = (x in d.regimes for x in ("rare events", "separation"))
    d.tags += ["an impossible item"] * is_hard + ["a reversed item"] * is_reversed
    d.regimes &= {"wide priors"}
    a = _discriminations(d, count)[item]
    b = d.unknown("b", "coefficient", "Normal", d.rng.normal(size=count), mu=0.0, sigma=1.5)[item]
    sigma = scale(d) if d.rng.random() < 0.4 else constant(1.0)
    true = d.true(sigma) * d.rng.normal(size=people)
    if d.rng.random() < 0.5:
        theta, reported = pm.Normal("u", 0, sigma.symbol, shape=people), lambda z, u: u
    else:
        theta, reported = sigma.symbol * pm.Normal("u", shape=people), lambda z, u: u / sigma.at(z)
    d.groups, d.roles["u"] = Groups("u", person, sigma, true, reported), "effect"
    zero = constant(np.zeros(d.rows))
    inner, outer = d.pick((b, zero), (zero, b))
    d.eta = Twin(None, lambda z: -inner.at(z) + 0 * z[0])
    eta = a.symbol * (theta[person] - inner.symbol) - outer.symbol
    simulated = d.true(a) * (true[person] - d.true(inner)) - d.true(outer)
    simulated[item == 1] *= -2 if is_reversed else 1
    simulated[item == 2] -= 20 * is_hard
    density = outcome(d, eta, simulated.clip(-25, 4))
    d.log_likelihood = lambda x, z: density(a.at(z) * x - outer.at(z), z)


def _discriminations(d, count):
    true = np.exp(d.rng.normal(0, 0.3, count))
    if "wide priors" in d.regimes or d.rng.random() < 0.7:
        law, parameters = d.pick(*(_WIDE if "wide priors" in d.regimes else _DISCRIMINATIONS))
        d.tags.append(f"a ~ {law}")
        return d.unknown("a", "discrimination", law, true, **parameters)
    d.tags.append("hierarchical a")
    mu = d.unknown("m", "coefficient", "Normal", 0.0, mu=0.0, sigma=0.4)
    tau = d.unknown("t", "scale", "HalfNormal", 0.3, sigma=0.4)
    if d.rng.random() < 0.5:
        noise = d.unknown("a", "effect", "Normal", np.log(true) / 0.3, mu=0.0, sigma=1.0)
        return (mu + tau * noise).map(pt.exp, np.exp)
    span = d.scores(np.log(true) / 0.3)
    symbol = pm.LogNormal("a", mu.symbol, tau.symbol, shape=count)
    return d.report("a", "discrimination", symbol, lambda z: np.exp(mu.at(z) + tau.at(z) * z[span]))
