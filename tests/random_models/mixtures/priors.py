"""Priors, each written for PyMC and for the oracle. Hyperparameters have one for each component."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

TINY = 1e-300
# The oracle's cells in the log of a positive value: 0.02 wide near 0, and reaching 25 either way.
EDGES = np.sinh(np.linspace(-3.92, 3.92, 393))

# From a shape and a typical value: PyMC's parameters, and SciPy's distribution.
_POSITIVE = {
    "HalfNormal": lambda _, s: ({"sigma": s}, stats.halfnorm(0, s)),
    "HalfCauchy": lambda _, s: ({"beta": s}, stats.halfcauchy(0, s)),
    "Exponential": lambda _, s: ({"lam": 1 / s}, stats.expon(0, s)),
    "LogNormal": lambda _, s: ({"mu": np.log(s), "sigma": 1.0}, stats.lognorm(1, 0, s)),
    "Uniform": lambda _, s: ({"lower": 0.0, "upper": 5 * s}, stats.uniform(0, 5 * s)),
    "Gamma": lambda a, s: ({"alpha": a, "beta": a / s}, stats.gamma(a, 0, s / a)),
    "InverseGamma": lambda a, s: ({"alpha": a, "beta": a * s}, stats.invgamma(a, 0, a * s)),
}


@dataclass
class Positive:
    """A variable of this `kind`, which is the parameter to some `power`.

    The cells are finest at the `centre`.
    """

    kind: str
    typical: np.ndarray
    shape: float = 2.0
    power: float = 1.0
    centre: float = 1.0

    @property
    def cells(self):
        return self.centre * np.exp((EDGES[1:] + EDGES[:-1]) / 2)

    def declare(self, spelling, name, unit=1.0):
        parameters, _ = _POSITIVE[self.kind](self.shape, (self.typical * unit) ** self.power)
        x = spelling.variable(name, self.kind, len(self.typical), **parameters)
        return x if self.power == 1 else x ** (1 / self.power)

    def parameter(self, variable):
        return np.clip(variable, TINY, 1 / TINY) ** (1 / self.power)

    @np.errstate(divide="ignore")
    def log_masses(self, k):
        frozen, x = self._frozen(k), self.cells**self.power
        if self.kind == "Uniform":  # its edge is inside a cell
            return np.log(np.diff(frozen.cdf(self.centre * np.exp(EDGES))))
        return frozen.logpdf(x) + np.log(abs(self.power) * x * np.diff(EDGES))

    def draw(self, k, cells, is_empty, rng):
        """With no rows, the prior may reach far beyond the cells."""
        top = np.log(self._frozen(k).support()[1] / self.centre)
        edges = np.minimum(EDGES, top)
        inside = self.centre * np.exp(rng.uniform(edges[cells], edges[cells + 1]))
        return np.where(is_empty, self.parameter(self._frozen(k).rvs(len(cells), rng)), inside)

    def _frozen(self, k):
        return _POSITIVE[self.kind](self.shape, self.typical[k] ** self.power)[1]


@dataclass
class Weights:
    """`a` has the concentrations, that of the sticks in each place, or the fixed weights."""

    kind: str
    a: np.ndarray

    def declare(self):
        if self.kind == "Beta":
            share = pm.Beta("w", self.a[1], self.a[0])
            return pt.stack([1 - share, share])
        if self.kind == "sticks":
            return pm.StickBreakingWeights("w", self.a[0], K=len(self.a) - 1)
        return pm.Dirichlet("w", self.a) if self.kind == "Dirichlet" else pt.as_tensor(self.a)

    def read(self, draws, count):
        if self.kind == "fixed":
            return np.tile(self.a, (count, 1))
        return np.stack([1 - draws["w"], draws["w"]], 1) if self.kind == "Beta" else draws["w"]

    def log_evidence(self, counts):
        if self.kind == "sticks":
            return special.betaln(*self._sticks(counts)).sum(1)
        if self.kind == "fixed":
            return counts @ np.log(self.a)
        return special.gammaln(counts + self.a).sum(1)

    def draw(self, counts, rng):
        if self.kind == "sticks":
            taken, kept = dirichlet(np.stack(self._sticks(counts), -1), rng).transpose(2, 0, 1)
            ones = np.ones((len(counts), 1))
            return np.hstack([taken, ones]) * np.hstack([ones, kept.cumprod(1)])
        if self.kind == "fixed":
            return self.read({}, len(counts))
        return dirichlet(counts + self.a, rng)

    def _sticks(self, counts):
        later = counts.sum(1, keepdims=True) - counts.cumsum(1)
        return 1 + counts[:, :-1], self.a[0] + later[:, :-1]


def dirichlet(a, rng):
    gammas = np.maximum(rng.standard_gamma(a), TINY)
    return gammas / gammas.sum(-1, keepdims=True)


def chosen(log_weights, rows, rng):
    """A column for each of the `rows`, in proportion to its weight."""
    used, rows = np.unique(rows, return_inverse=True)
    shares = np.nan_to_num(special.softmax(log_weights[used], axis=1), nan=1 / log_weights.shape[1])
    found = np.searchsorted(shares.cumsum(), rows + rng.random(len(rows)))
    return np.clip(found - rows * shares.shape[1], 0, shares.shape[1] - 1)
