"""The largest of independent scalars, and the difference or ratio of two, by integration.

Distributions have the shape (segments, arms), and all segments are integrated together.
"""

from collections.abc import Callable

import numpy as np
import scipy

from conjmc.families.base import TINY, Frozen
from conjmc.families.fixed import reshaped
from conjmc.numerics.arrays import Array
from conjmc.results.decisions.infinite_moments import infinite_losses, mean_of
from conjmc.results.decisions.stieltjes import Integral, Panels, integrate

type Cdf = Callable[[Array, Array], Array]  # takes values, and the segment of each

_FAR, _FARTHEST = 300.0, 1e12
_LEVELS = np.array([1e-12, 1e-3, 0.5, 1 - 1e-3, 1 - 1e-12])


class Line:
    """Continuous distributions on one unbounded coordinate t, in which their tails are simple.

    A vague Gamma or a U-shaped Beta has mass nearer to its edge than floats reach. Beyond `_FAR`,
    any tail that is left is a power of x, and so an exponential in t. With `sign` -1, these are the
    distributions of -x. Methods take a row of t for each entry of `segment`.
    """

    def __init__(self, frozen: Frozen, sign: int = 1) -> None:
        lower, upper = frozen.support()
        self._frozen = reshaped(frozen, lambda x: x.T[..., None], lower.shape)
        (segments, self.count), self._sign = lower.shape, sign
        self._is_beta = frozen.dist.name == "beta"
        self._is_positive = bool(np.all(lower == 0) and np.isinf(upper).all())
        self.centre, self._scale = np.zeros((segments, 1)), np.ones((segments, 1))
        with np.errstate(all="ignore"):
            every = np.arange(segments)
            leader = np.argmax(sign * self._frozen.ppf(_LEVELS[1 if sign > 0 else 3]), axis=0)[:, 0]
            leading = reshaped(frozen, lambda x: x[every, leader, None], lower.shape)
            quantiles = leading.ppf(_LEVELS)
            if self._is_beta:
                marks = scipy.special.logit(quantiles)
            elif self._is_positive:
                marks = np.log(quantiles)
            else:
                self.centre = quantiles[:, 2:3]
                self._scale = 0.4 / leading.pdf(self.centre)
                marks = np.arcsinh((quantiles - self.centre) / self._scale)
        inner = np.clip(np.nan_to_num(sign * marks), -_FAR, _FAR)
        outer = np.tile([-_FARTHEST, -_FAR, _FAR, _FARTHEST], (segments, 1))
        self.edges = np.hstack([outer, inner])

    def offset(self, t: Array, segment: Array) -> Array:
        """x less `centre`."""
        t = self._sign * t
        with np.errstate(over="ignore"):
            if self._is_beta:
                return np.asarray(scipy.special.expit(t))
            return np.asarray(np.exp(t) if self._is_positive else self._scale[segment] * np.sinh(t))

    def below(self, t: Array, segment: Array) -> Array:
        """The probability of a coordinate below t, with a first axis of arms."""
        return self._tail(self._sign * t, segment, upper=self._sign < 0)

    def above(self, t: Array, segment: Array) -> Array:
        return self._tail(self._sign * t, segment, upper=self._sign > 0)

    def _tail(self, t: Array, segment: Array, upper: bool) -> Array:
        values = self._within(np.clip(t, -_FAR, _FAR), segment, upper)
        for side in (-1, 1):
            beyond = np.maximum(side * t - _FAR, 0)
            if (far := beyond.any(1)).any():
                ends = self._within(_last_steps(side, far.sum()), segment[far], side > 0)
                inner, outer = ends[..., :1], ends[..., 1:]
                tail = outer * (outer / np.maximum(inner, TINY)) ** beyond[far]
                tail = tail if upper == (side > 0) else 1 - tail
                values[:, far] = np.where(beyond[far] > 0, tail, values[:, far])
        return values

    def _within(self, t: Array, segment: Array, upper: bool) -> Array:
        if not self._is_beta:
            x = self.centre[segment] + self.offset(self._sign * t, segment)
            return _at(self._frozen, "sf" if upper else "cdf", x, segment)
        # Near 1, only the distance from 1 keeps its digits.
        values = np.empty((self.count, *t.shape))
        a, b = (np.broadcast_to(x[:, segment], values.shape) for x in self._frozen.args)
        for half, shapes, near in ((t <= 0, (a, b), not upper), (t > 0, (b, a), upper)):
            function = scipy.special.betainc if near else scipy.special.betaincc
            distance = scipy.special.expit(-np.abs(t[half]))
            values[:, half] = function(*(x[:, half] for x in shapes), distance)
        return values


def largest(frozen: Frozen, sign: int) -> tuple[Array, Array, dict[str, float]]:
    """Each arm's probability of being the largest of `sign * x`, its expected shortfall from
    the largest, and their errors."""
    line, means = Line(frozen, sign), sign * mean_of(frozen)
    wins, infinite = _wins(line), infinite_losses(means)
    loss, error = np.full(means.shape, np.inf), 0.0
    if len(finite := np.flatnonzero(~infinite.all(1))):
        panels = wins.panels[np.isin(wins.panels.segment, finite)].within(_FAR)
        least, error = _shortfall(line, means.argmax(1), sign, panels)
        loss[finite] = least[:, None] + (means[finite].max(1, keepdims=True) - means[finite])
    errors = {"probability_error": float(wins.error.max()), "loss_error": error}
    return np.clip(wins.values, 0, 1), loss, errors


def first_is_larger(pair: Frozen) -> Array:
    return np.asarray(np.clip(_wins(Line(pair)).values[:, 0], 0, 1))


def contrast_cdf(pair: Frozen, relative: bool) -> Cdf:
    """The cdf of the first arm less the second, or over it."""
    lower = pair.support()[0]
    first = reshaped(pair, lambda x: x[None, :, :1], lower.shape)
    line, both = Line(reshaped(pair, lambda x: x[:, 1:], lower.shape)), Line(pair)
    signed = relative and lower.min() < 0

    def conditional_cdf(value: Array, t: Array, segment: Array) -> Array:
        y = line.centre[segment] + line.offset(t, segment)
        [below] = _at(first, "cdf", value * y if relative else value + y, segment)
        if signed:
            below = np.where(y < 0, 1 - below, below)
        elif (rows := (lost := np.isinf(y) | (relative & (y == 0))).any(1)).any():
            far = both.below(t[rows], segment[rows])[0]  # out there, `value` hardly counts
            below[rows] = np.where(lost[rows], far, below[rows])
        return np.asarray(np.nan_to_num(below, nan=0.5))

    return _averaged(conditional_cdf, line)


def dirichlet_difference_cdf(a: Array, rest: Array) -> Cdf:
    """Two shares differ by their sum times `2 * split - 1`, and these are independent Betas."""
    split = scipy.stats.beta(a[None, :, :1], a[None, :, 1:])
    line = Line(scipy.stats.beta(a.sum(1, keepdims=True), rest[:, None]))

    def conditional_cdf(value: Array, t: Array, segment: Array) -> Array:
        total = np.maximum(line.offset(t, segment), TINY)
        return _at(split, "cdf", (1 + value / total) / 2, segment)

    return _averaged(conditional_cdf, line)


def quantiles(cdf: Cdf, levels: Array, guess: Array, scale: Array) -> Array:
    """(levels, segments). Searches outwards from `guess`, in steps that begin as `scale`."""
    from scipy.optimize.elementwise import find_root

    level, segment = np.repeat(levels, len(guess)), np.tile(np.arange(len(guess)), len(levels))

    def value(t: Array, which: Array) -> Array:
        return np.asarray(guess[segment[which]] + scale[segment[which]] * np.sinh(t))

    def gap(t: Array, which: Array) -> Array:
        return np.asarray(cdf(value(t, which), segment[which]) - level[which])

    left = np.arange(len(level))
    side = np.where(gap(np.zeros(len(left)), left) < 0, 1.0, -1.0)
    found = side * np.inf
    for inner, outer in ((0, 2), (2, 6), (6, 30), (30, 230)):
        passed = side[left] * gap(side[left] * outer, left) >= 0
        if len(which := left[passed]):
            bracket = np.sort(side[which] * [[inner], [outer]], axis=0)
            root = find_root(gap, tuple(bracket), args=(which,), tolerances={"xatol": 1e-10})
            # A root at an end of its bracket may, by rounding, seem to lie outside it.
            nearest = np.choose(np.abs(root.f_bracket).argmin(0), root.bracket)
            found[which] = value(nearest, which)
        if not len(left := left[~passed]):
            break
    return np.asarray(found.reshape(len(levels), -1))


def _at(frozen: Frozen, method: str, x: Array, segment: Array) -> Array:
    """For parameters of shape (arms, segments, 1). Freezing anew would cost a millisecond."""
    args = (parameter[:, segment] for parameter in frozen.args)
    kwds = {name: parameter[:, segment] for name, parameter in frozen.kwds.items()}
    with np.errstate(all="ignore"):
        return np.asarray(getattr(frozen.dist, method)(x, *args, **kwds))


def _averaged(conditional_cdf: Callable[[Array, Array, Array], Array], line: Line) -> Cdf:
    """A cdf, from the one given the coordinate t of the line's one arm."""

    def cdf(values: Array, segment: Array) -> Array:
        def curves(t: Array, which: Array) -> tuple[Array, Array]:
            chosen = segment[which]
            return conditional_cdf(values[which, None], t, chosen), line.below(t, chosen)

        return integrate(curves, Panels.between(line.edges[segment]), unit=1.0).values[:, 0]

    return cdf


def _last_steps(side: int, count: int) -> Array:
    return np.tile(side * np.array([_FAR - 1, _FAR]), (count, 1))


def _wins(line: Line) -> Integral:
    def curves(t: Array, segment: Array) -> tuple[Array, Array]:
        below = line.below(t, segment)
        logs = np.log(np.maximum(below, TINY))
        return np.exp(logs.sum(0) - logs), below

    return integrate(curves, Panels.between(line.edges), line.count, unit=1.0)


def _shortfall(line: Line, leader: Array, sign: int, panels: Panels) -> tuple[Array, float]:
    """E[max - x[leader]] in the segments that have `panels`, and the largest error.

    It is the integral over x of P(the leader is below x, another above it).
    """

    def curves(t: Array, segment: Array) -> tuple[Array, Array]:
        leading = leader[segment], np.arange(len(t))
        with np.errstate(divide="ignore"):
            logs = np.log1p(-line.above(t, segment))
        logs[leading] = 0
        integrand = -np.expm1(logs.sum(0)) * line.below(t, segment)[leading]
        return integrand, sign * line.offset(t, segment)

    found, segment = integrate(curves, panels, line.count), np.unique(panels.segment)
    least = np.maximum(found.values[segment, 0], 0)
    for side in (-1, 1):  # a tail that is a power of x goes on as a geometric series
        (inner, outer), x = (y.T for y in curves(_last_steps(side, len(segment)), segment))
        heavy = (outer > 0) & (abs(x[1]) > 2 * abs(x[0]))
        least[heavy] += (outer * abs(x[1]))[heavy] / (np.log(inner[heavy] / outer[heavy]) - 1)
    return least, float(found.error.max())
