"""Puts an outcome, a field and some regimes together, or writes a small curve."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.random_models.links import items, outcomes
from tests.random_models.links.predictors import FIELDS, many_groups, regression
from tests.random_models.links.sketch import Sketch, Twin

# The chance of each, in the models that are not ordinary. Some mean nothing to some outcomes.
_REGIMES = {
    "zero scale": 0.2,
    "huge scale": 0.2,
    "heavy scale prior": 0.3,
    "rare events": 0.15,
    "separation": 0.15,
    "all-zero level": 0.12,
    "empty category": 0.2,
    "wide priors": 0.2,
    "raw units": 0.15,
    "no overdispersion": 0.25,
    "missing outcomes": 0.1,
}
_ORDINARY_SHARE, _CURVE_SHARE, _ITEMS_SHARE = 0.3, 0.07, 0.25


def generate(seed, outcome=None, field=None, regimes=None):
    """Given an `outcome`, the `field` and the `regimes` are not left to chance either."""
    d = Sketch(rng := np.random.default_rng([16, seed]))
    is_curve = not outcome and rng.random() < _CURVE_SHARE
    if not outcome:
        outcome, field = _choice(rng, outcomes.OUTCOMES), _choice(rng, FIELDS)
        if outcome in items.OUTCOMES and rng.spawn(1)[0].random() < _ITEMS_SHARE:
            field = items.items
        regimes = [name for name, chance in _REGIMES.items() if rng.random() < chance]
        regimes = [] if rng.random() < _ORDINARY_SHARE else regimes
    d.regimes = set(regimes or ())
    with d.model, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        _curve(d) if is_curve else _linked(d, outcome, field)
    d.tags += sorted(d.regimes) or ["ordinary"]
    return d


def _choice(rng, shares):
    weights = np.array(list(shares.values()))
    return list(shares)[rng.choice(len(shares), p=weights / weights.sum())]


def _linked(d, outcome, field):
    d.tags += [outcome.__name__, field.__name__ if field else "regression"]
    if field is items.items:
        field(d, outcome)
        return
    d.rows = d.pick(16, 30, 60) if field else d.pick(12, 25, 60, 120)
    if field is many_groups:
        d.per_group = d.pick(1, 2, 2, 3, 3, 6)
        d.rows = min(d.per_group * d.pick(12, 20, 30), 72)
        d.tags.append(f"{d.per_group} a group")
    intercept, slopes = regression(d, 1 if field else d.pick(3, 4, 5))
    d.eta = slopes + intercept + field(d) if field else intercept + slopes
    true = d.true(d.eta) + (d.groups.true[d.groups.index] if d.groups else 0)
    d.log_likelihood = outcome(d, d.eta.symbol, true.clip(-25, 25))


def _curve(d):
    d.rows = d.pick(10, 25, 50)
    x, width = np.sort(d.rng.uniform(0.1, 10, d.rows)), 3.0 if "wide priors" in d.regimes else 1.0
    d.regimes &= {"wide priors", "heavy scale prior"}
    top = d.unknown("top", "coefficient", "LogNormal", 8.0, mu=2.0, sigma=0.5 * width)
    rate = d.unknown("rate", "coefficient", "HalfNormal", d.pick(0.4, 1.0), sigma=width)
    middle = d.unknown("middle", "coefficient", "Gamma", d.pick(3.0, 7.0), alpha=4.0, beta=1.0)
    base = d.unknown("base", "coefficient", "HalfNormal", 1.0, sigma=2.0 * width)
    curves = {
        "growth": lambda m, x, k, r, c: k / (1 + m.exp(-r * (x - c))),
        "Gompertz": lambda m, x, k, r, c: k * m.exp(-c * m.exp(-r * x)),
        "dose response": lambda m, x, k, r, c: k / (1 + (c / x) ** (1 + r)),
        "decay": lambda m, x, k, r, c: k * m.exp(-r * x) + x / (c + x),
    }
    name, parts = d.pick(*curves), (top, rate, middle)
    mean = base + Twin(
        curves[name](pt, x, *(part.symbol for part in parts)),
        lambda z: curves[name](np, x[:, None], *(part.at(z) for part in parts)),
    )
    d.tags += ["curve", name]
    if d.rng.random() < 0.4:
        d.eta = mean.map(pt.log, np.log)
        outcome = d.pick(outcomes.poisson, outcomes.gamma)
        d.log_likelihood = outcome(d, d.eta.symbol, d.true(d.eta))
        return
    sigma = d.unknown("noise", "dispersion", "HalfCauchy", d.pick(0.3, 1.0), beta=1.0)
    y = d.rng.normal(d.true(mean), d.true(sigma))
    pm.Normal("y", mean.symbol, sigma.symbol, observed=y)
    d.eta = mean
    d.log_likelihood = lambda m, z: (
        -(((y[:, None] - m) / sigma.at(z)) ** 2 + np.log(2 * np.pi * sigma.at(z) ** 2)) / 2
    )
