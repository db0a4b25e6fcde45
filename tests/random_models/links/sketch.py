"""A model that is written twice: for PyMC, and in NumPy as a function of its priors' normal scores.

The scores are independent standard normals, so the posterior's tails are no heavier than a
Gaussian's, whatever the priors. Arrays are (elements, points).
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from scipy import special, stats

_REACH, _CELLS = 8.0, 4000
_SCORES = np.linspace(-_REACH, _REACH, _CELLS + 1)
# From PyMC's keywords.
_LAWS = {
    "Beta": lambda alpha, beta: stats.beta(alpha, beta),
    "Cauchy": lambda alpha, beta: stats.cauchy(alpha, beta),
    "Exponential": lambda lam: stats.expon(scale=1 / lam),
    "Gamma": lambda alpha, beta: stats.gamma(alpha, scale=1 / beta),
    "HalfCauchy": lambda beta: stats.halfcauchy(scale=beta),
    "HalfNormal": lambda sigma: stats.halfnorm(scale=sigma),
    "HalfStudentT": lambda nu, sigma: _HalfT(stats.t(nu, scale=sigma)),
    "InverseGamma": lambda alpha, beta: stats.invgamma(alpha, scale=beta),
    "Laplace": lambda mu, b: stats.laplace(mu, b),
    "LogNormal": lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
    "Normal": lambda mu, sigma: stats.norm(mu, sigma),
    "StudentT": lambda nu, mu, sigma: stats.t(nu, mu, sigma),
    "Uniform": lambda lower, upper: stats.uniform(lower, upper - lower),
}


@dataclass(frozen=True)
class _HalfT:
    whole: Any

    def ppf(self, q):
        return self.whole.ppf((1 + q) / 2)

    def isf(self, q):
        return self.whole.isf(q / 2)


@functools.cache
def quantiles(law, **parameters):
    """The map from normal scores to a law's values, and its inverse. A table keeps it cheap."""
    if law == "Normal":
        mu, sigma = parameters["mu"], parameters["sigma"]
        return lambda z: mu + sigma * z, lambda x: (x - mu) / sigma
    frozen, tails = _LAWS[law](**parameters), special.ndtr(-np.abs(_SCORES))
    table = np.append(frozen.ppf(tails[_SCORES < 0]), frozen.isf(tails[_SCORES >= 0]))
    is_positive = table[0] >= 0
    nodes = np.log(table + 1e-300) if is_positive else table
    slopes = np.append(np.diff(nodes), 0)

    def forward(z):
        place = np.clip((np.nan_to_num(z) + _REACH) * (_CELLS / 2 / _REACH), 0, _CELLS)
        cell = place.astype(int)
        values = nodes[cell] + slopes[cell] * (place - cell)
        return np.exp(values) if is_positive else values

    return forward, lambda x: np.interp(x, table, _SCORES).clip(-3.5, 3.5)


@dataclass(frozen=True)
class Twin:
    """A PyTensor expression, and the same as a function of the scores."""

    symbol: Any
    at: Callable

    def map(self, symbolic, numeric=None):
        return Twin(symbolic(self.symbol), lambda z: (numeric or symbolic)(self.at(z)))

    def _with(self, other, op):
        if not isinstance(other, Twin):
            other = constant(other)
        return Twin(op(self.symbol, other.symbol), lambda z: op(self.at(z), other.at(z)))

    __add__ = functools.partialmethod(_with, op=operator.add)
    __sub__ = functools.partialmethod(_with, op=operator.sub)
    __mul__ = functools.partialmethod(_with, op=operator.mul)
    __truediv__ = functools.partialmethod(_with, op=operator.truediv)

    def __getitem__(self, index):
        return Twin(self.symbol[index], lambda z: np.atleast_2d(self.at(z)[index]))


def constant(values):
    return Twin(values, lambda _: np.reshape(values, (-1, 1)))


@dataclass(frozen=True)
class Groups:
    """Normal effects that are too many to propose, and that are integrated out group by group.

    `index` is sorted. `reported` takes the scores and the effects to the variable `name`.
    """

    name: str
    index: np.ndarray
    scale: Twin
    true: np.ndarray
    reported: Callable


class Sketch:
    """
    Attributes
    ----------
    truth
        The scores that the data was simulated at.
    reported, roles
        Each variable's value as a function of the scores, and what it is pooled with.
    factors
        Log densities besides the scores' and the likelihood's.
    effects
        The places among the scores of a field's noise, and of a Normal intercept beside it.
    eta, log_likelihood
        The linear predictor less any `groups`, and each row's term from (eta, scores).
    """

    def __init__(self, rng):
        self.rng, self.model, self.tags, self.truth = rng, pm.Model(), [], np.empty(0)
        self.reported, self.roles, self.factors, self.effects = {}, {}, [], []
        self.groups = self.eta = self.log_likelihood = None
        self.regimes, self.rows = set(), 0

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def scores(self, true):
        """The places of new ones."""
        start, self.truth = len(self.truth), np.append(self.truth, true)
        return slice(start, len(self.truth))

    def true(self, twin):
        return twin.at(self.truth[:, None])[:, 0]

    def report(self, name, role, symbol, at):
        self.reported[name], self.roles[name] = at, role
        return Twin(symbol, at)

    def unknown(self, name, role, law, true, **parameters):
        """It has the shape of `true`, which is moved to where the prior has some mass."""
        symbol = getattr(pm, law)(name, shape=np.shape(true), **parameters)
        if law == "Flat":
            span = self.scores(np.divide(true, 10))
            self.factors.append(lambda z: np.sum(z[span] ** 2, axis=0) / 2)
            return self.report(name, role, symbol, lambda z: 10 * z[span])
        forward, inverse = quantiles(law, **parameters)
        span = self.scores(inverse(np.asarray(true)))
        return self.report(name, role, symbol, lambda z: forward(z[span]))

    def beside(self, intercept, centre, name, role, law, true, **parameters):
        """Slopes of which the first has a column about `centre`.

        Its score is replaced by the predictor there, which straightens the ridge that it would
        form with the intercept.
        """
        slopes, at = self.unknown(name, role, law, true, **parameters), len(self.truth) - len(true)
        self.truth[at] = (self.true(intercept) + centre * self.true(slopes))[0]
        frozen = _LAWS[law](**parameters)

        def first(z):
            return (z[at] - intercept.at(z)[0]) / centre

        level = np.log(np.sqrt(2 * np.pi) / centre)
        self.factors.append(lambda z: frozen.logpdf(first(z)) + z[at] ** 2 / 2 + level)
        return self.report(
            name, role, slopes.symbol, lambda z: np.vstack([first(z), slopes.at(z)[1:]])
        )

    def noise(self, size):
        """Standard normals, in which the predictor is linear or nearly so."""
        span = self.scores(self.rng.normal(size=size))
        self.effects += range(span.start, span.stop)
        return lambda z: z[span]
