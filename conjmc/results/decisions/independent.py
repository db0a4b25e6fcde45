"""The largest of independent scalars, and the difference or ratio of two, by integration."""

import operator
from collections.abc import Callable

import numpy as np
import scipy

from conjmc.arrays import Array
from conjmc.families.base import TINY, Frozen
from conjmc.families.fixed import reshaped
from conjmc.results.decisions.stieltjes import Integral, integrate

_FAR, _FARTHEST = 300.0, 1e12
_LEVELS = np.array([1e-12, 1e-3, 0.5, 1 - 1e-3, 1 - 1e-12])


class Line:
    """Continuous distributions on one unbounded coordinate t, in which their tails are simple.

    A vague Gamma or a U-shaped Beta has mass nearer to its edge than floats reach. Beyond `_FAR`,
    any tail that is left is a power of x, and so an exponential in t. With `sign` -1, these are the
    distributions of -x.
    """

    def __init__(self, frozen: Frozen, sign: int = 1) -> None:
        self.count, self._sign = np.size(frozen.support()[0]), sign
        self.frozen = reshaped(frozen, lambda x: x[:, None], (self.count,))
        lower, upper = self.frozen.support()
        self._is_beta = frozen.dist.name == "beta"
        self._is_positive = bool(np.all(lower == 0) and np.isinf(upper).all())
        self.centre, self._scale = 0.0, 1.0
        with np.errstate(all="ignore"):
            quantiles = self.frozen.ppf(_LEVELS)
            leader = np.argmax(sign * quantiles[:, 1 if sign > 0 else 3])
            if self._is_beta:
                marks = scipy.special.logit(quantiles[leader])
            elif self._is_positive:
                marks = np.log(quantiles[leader])
            else:
                self.centre = quantiles[leader, 2]
                self._scale = 0.4 / self.frozen.pdf(self.centre)[leader, 0]
                marks = np.arcsinh((quantiles[leader] - self.centre) / self._scale)
        inner = np.clip(np.nan_to_num(sign * marks), -_FAR, _FAR)
        self.edges = np.concatenate([[-_FARTHEST, -_FAR, _FAR, _FARTHEST], inner])

    def offset(self, t: Array) -> Array:
        """x less `centre`."""
        t = self._sign * t
        with np.errstate(over="ignore"):
            if self._is_beta:
                return np.asarray(scipy.special.expit(t))
            return np.asarray(np.exp(t) if self._is_positive else self._scale * np.sinh(t))

    def below(self, t: Array) -> Array:
        """The probability of a coordinate below t, with a row for each distribution."""
        return self._tail(self._sign * t, upper=self._sign < 0)

    def above(self, t: Array) -> Array:
        return self._tail(self._sign * t, upper=self._sign > 0)

    def _tail(self, t: Array, upper: bool) -> Array:
        values = self._within(np.clip(t, -_FAR, _FAR), upper)
        for side in (-1, 1):
            if (far := side * t > _FAR).any():
                inner, outer = self._within(side * np.array([_FAR - 1, _FAR]), side > 0).T[
                    ..., None
                ]
                tail = outer * (outer / np.maximum(inner, TINY)) ** (side * t[far] - _FAR)
                values[:, far] = tail if upper == (side > 0) else 1 - tail
        return values

    def _within(self, t: Array, upper: bool) -> Array:
        if not self._is_beta:
            x = self.centre + self.offset(self._sign * t)
            with np.errstate(all="ignore"):
                return np.asarray(self.frozen.sf(x) if upper else self.frozen.cdf(x))
        # Near 1, only the distance from 1 keeps its digits.
        (a, b), values = self.frozen.args, np.empty((self.count, len(t)))
        for own, shapes, near in ((t <= 0, (a, b), not upper), (t > 0, (b, a), upper)):
            function = scipy.special.betainc if near else scipy.special.betaincc
            values[:, own] = function(*shapes, scipy.special.expit(-np.abs(t[own])))
        return values


def largest(frozen: Frozen, sign: int) -> tuple[Array, Array, dict[str, float]]:
    """Each element's probability of being the largest of `sign * x`, its expected shortfall from
    the largest, and their errors."""
    line = Line(frozen, sign)
    wins = _wins(line)
    means = sign * mean_of(frozen)
    leader = int(np.argmax(means))
    loss, error = np.full(line.count, np.inf), 0.0
    if not np.isnan(means).any() and means[leader] > -np.inf and np.sum(means == np.inf) < 2:
        least, error = _shortfall(line, leader, sign, wins.edges)
        with np.errstate(invalid="ignore"):
            loss = least + np.where(np.arange(line.count) == leader, 0, means[leader] - means)
    return np.clip(wins.values, 0, 1), loss, {"probability_error": wins.error, "loss_error": error}


def mean_of(frozen: Frozen) -> Array:
    """SciPy calls the mean of a t with heavy tails on both sides infinite; it is undefined."""
    mean = frozen.mean()
    return np.where(np.isinf(mean) & np.isinf(frozen.support()).all(0), np.nan, mean)


def first_is_larger(pair: Frozen) -> float:
    return float(np.clip(_wins(Line(pair)).values[0], 0, 1))


def contrast_cdf(pair: Frozen, relative: bool) -> Callable[[float], float]:
    """The cdf of `x[0] - x[1]`, or of `x[0] / x[1]`."""
    first, second = (reshaped(pair, operator.itemgetter([i]), (2,)) for i in (0, 1))
    line, both = Line(second), Line(pair)
    signed = relative and second.support()[0][0] < 0

    def cdf(value: float) -> float:
        def curves(t: Array) -> tuple[Array, Array]:
            y = line.centre + line.offset(t)
            with np.errstate(all="ignore"):
                height = first.cdf(value * y if relative else value + y)
            if signed:
                height = np.where(y < 0, 1 - height, height)
            elif (lost := np.isinf(y) | (relative & (y == 0))).any():
                height[lost] = both.below(t[lost])[0]  # out there, `value` hardly counts
            return np.nan_to_num(height, nan=0.5), line.below(t)

        return float(integrate(curves, line.edges, unit=1.0).values[0])

    return cdf


def dirichlet_difference_cdf(a: Array, rest: float) -> Callable[[float], float]:
    """Two shares differ by their sum times `2 * split - 1`, and these are independent Betas."""
    split = scipy.stats.beta(*a)
    line = Line(scipy.stats.beta([a.sum()], rest))

    def cdf(value: float) -> float:
        def curves(t: Array) -> tuple[Array, Array]:
            with np.errstate(over="ignore"):
                return split.cdf((1 + value / np.maximum(line.offset(t), TINY)) / 2), line.below(t)

        return float(integrate(curves, line.edges, unit=1.0).values[0])

    return cdf


def quantile(cdf: Callable[[float], float], level: float, guess: float, spread: float) -> float:
    """Search outwards from `guess`, in steps that begin as `spread` and grow without bound."""

    def gap(t: float) -> float:
        return cdf(guess + spread * np.sinh(t)) - level

    side, inner = (1 if gap(0) < 0 else -1), 0.0
    for outer in (2.0, 6.0, 30.0, 230.0):
        if side * gap(side * outer) >= 0:
            root = scipy.optimize.brentq(gap, side * inner, side * outer, xtol=1e-10)
            return float(guess + spread * np.sinh(root))
        inner = outer
    return side * np.inf


def _wins(line: Line) -> Integral:
    def curves(t: Array) -> tuple[Array, Array]:
        below = line.below(t)
        logs = np.log(np.maximum(below, TINY))
        return np.exp(logs.sum(0) - logs), below

    return integrate(curves, line.edges, line.count, unit=1.0)


def _shortfall(line: Line, leader: int, sign: int, edges: Array) -> tuple[float, float]:
    """E[max - x[leader]]: the integral over x of P(the leader is below x, another above it)."""

    def curves(t: Array) -> tuple[Array, Array]:
        with np.errstate(divide="ignore"):
            logs = np.log1p(-np.delete(line.above(t), leader, axis=0))
        return -np.expm1(logs.sum(0)) * line.below(t)[leader], sign * line.offset(t)

    found = integrate(curves, np.clip(edges, -_FAR, _FAR), line.count)
    beyond = 0.0
    for side in (-1, 1):  # a tail that is a power of x goes on as a geometric series
        (inner, outer), x = curves(side * np.array([_FAR - 1, _FAR]))
        if outer > 0 and abs(x[1]) > 2 * abs(x[0]):
            beyond += outer * abs(x[1]) / (np.log(inner / outer) - 1)
    return float(max(found.values[0], 0) + beyond), found.error
