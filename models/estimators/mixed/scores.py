"""Integrate over the scores of rows of a mixed table, given draws of the parameters.

Given one draw, a row's scores have a log-concave posterior that is often far from Normal. It is
integrated by importance sampling at Sobol points, placed with heavy tails about the row's mode
under that draw. Each draw has points of its own, so the scatter between draws measures both sources
of error. Rows get more draws until their standard error is small enough.

`cells` is (row, column), with standardised numbers, and NaN in gaps.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce

import numpy as np
import scipy

from conjmc import limits
from conjmc.models.estimators.mixed.likelihood import Likelihood, Parameters, outcome_counts
from conjmc.models.inputs.columns import AnyColumn
from conjmc.models.inputs.levels import Column
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks

_logger = logging.getLogger("conjmc")

# The numbers of draws after which the errors are judged.
_STAGES = (16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)
# Points for each draw. More draws do not shrink the bias of normalising a draw's weights, so the
# rows that need very many also get more points.
_POINTS, _MANY_DRAWS = 32, 256
# Heavy tails reach the far side of a skewed row, but cost precision in every dimension.
_TAIL_DEGREES = 3, 5


@dataclass(frozen=True)
class _AtPoints:
    """Some rows, each at some values of its scores, under one draw."""

    rows: Likelihood
    draw: Parameters
    scores: Array  # (component, row, point)
    log_weights: Array  # (row, point); they sum to p(row)

    @property
    def weights(self) -> Array:
        return np.asarray(scipy.special.softmax(self.log_weights, axis=1))

    @property
    def log_probability(self) -> Array:
        """By row. SciPy's `logsumexp` takes several times as long on small arrays."""
        largest = self.log_weights.max(axis=1)
        return np.asarray(largest + np.log(np.exp(self.log_weights - largest[:, None]).sum(axis=1)))


@dataclass(frozen=True)
class _Integrand:
    """How to summarise rows, one draw at a time.

    `terms` gives an array (row, term, value) that `add` accumulates over the draws. `finish` takes
    those sums, their number of draws and the rows' cells. It gives the values, and each row's
    largest standard error in the unit of the tolerance.
    """

    terms: Callable[[_AtPoints], Array]
    finish: Callable[[Array, int, Array], tuple[Array, Array]]
    add: np.ufunc = np.add


@dataclass(frozen=True)
class Predictive:
    """What aligned draws say of new rows. Columns of one kind stand together."""

    columns: Sequence[AnyColumn]
    draws: Parameters

    def score_moments(self, cells: Array, tolerance: float) -> tuple[Array, Array]:
        """Return the mean and standard deviation of each row's scores, over all the draws.

        The means' standard errors are at most `tolerance` times the standard deviations.
        """

        def terms(at: _AtPoints) -> Array:
            weighted = at.scores * at.weights
            mean = weighted.sum(axis=2).T
            return np.stack([mean, mean**2, np.vecdot(weighted, at.scores).T], axis=1)

        def finish(sums: Array, count: int, _: Array) -> tuple[Array, Array]:
            (mean, error), std = _mean_and_error(sums, count), _deviation(sums, count)
            return np.hstack([mean, std]), (error / std).max(axis=1)

        mean, std = np.hsplit(self._integrate(cells, _Integrand(terms, finish), tolerance), 2)
        return mean, std

    def cell_moments(
        self, cells: Array, tolerance: float, only_gaps: bool = False
    ) -> tuple[Array, Array]:
        """Return the mean and standard deviation of a new cell's outcomes: (row, outcome).

        An outcome is a number or, for a column with levels, the indicator of each. A number's
        standard error is at most `tolerance` times its deviation, and a probability's half of
        `tolerance`: no indicator has a larger deviation. That holds for all the levels or, with
        `only_gaps`, in the columns that a row lacks.
        """
        sizes = outcome_counts(self.columns)
        is_level = np.repeat([isinstance(column, Column) for column in self.columns], sizes)

        def terms(at: _AtPoints) -> Array:
            mean, square = at.rows.moments(at.scores, at.draw, at.weights).mT
            return np.stack([mean, mean**2, square], axis=1)

        def finish(sums: Array, count: int, rows: Array) -> tuple[Array, Array]:
            (mean, error), std = _mean_and_error(sums, count), _deviation(sums, count)
            wanted = np.repeat(np.isnan(rows), sizes, axis=1) if only_gaps else is_level
            np.divide(error, np.where(is_level, 0.5, std), out=error, where=error * std > 0)
            return np.hstack([mean, std]), np.where(wanted, error, 0).max(axis=1)

        mean, std = np.hsplit(self._integrate(cells, _Integrand(terms, finish), tolerance), 2)
        return mean, std

    def log_probability(self, cells: Array, tolerance: float) -> Array:
        """Return the log predictive density of each row's observed cells.

        Its standard error is at most twice `tolerance`.
        """

        def terms(at: _AtPoints) -> Array:
            return np.asarray(at.log_probability[:, None, None] * [[1], [2]])

        def finish(log_sums: Array, count: int, _: Array) -> tuple[Array, Array]:
            log_mean = log_sums[:, :1] - np.log(count)
            _mean, relative_error = _mean_and_error(np.exp(log_sums - log_mean * [[1], [2]]), count)
            return log_mean[:, 0], relative_error[:, 0] / 2

        values = self._integrate(cells, _Integrand(terms, finish, np.logaddexp), tolerance)
        return np.where(np.isnan(cells).all(axis=1), 0, values[:, 0])

    def outcomes_at_modes(self, cells: Array) -> Array:
        """Return a quick form of `cell_moments`' means: at the mean draw, and each row's mode."""

        def outcomes(rows: Array) -> Array:
            scores, weights = self._modes(rows).T[..., None], np.ones((len(rows), 1))
            moments = Likelihood.of(self.columns, rows).moments(scores, self.draws.mean, weights)
            return np.asarray(moments[0].T)

        return np.concatenate(in_chunks(outcomes, self._for_modes(cells)))

    def mean_log_likelihood(self, cells: Array) -> float:
        """Return the log density of all the rows given a draw, averaged over a few draws."""
        distinct, inverse = _distinct_rows(cells)
        counts, n_draws = np.bincount(inverse), min(len(self.draws.offsets), _STAGES[0])

        def total(chunk: slice) -> float:
            rows = distinct[chunk]
            evaluations = self._evaluations(rows, self._modes(rows), 0, n_draws)
            return float(sum(counts[chunk] @ at.log_probability for at in evaluations))

        return sum(in_chunks(total, self._chunks(len(distinct), _POINTS))) / n_draws

    def _integrate(self, cells: Array, integrand: _Integrand, tolerance: float) -> Array:
        """Summarise each distinct row, with the fewest draws that meet the tolerance."""
        distinct, inverse = _distinct_rows(cells)
        modes = np.concatenate(in_chunks(self._modes, self._for_modes(distinct)))

        def add_draws(first: int, last: int, rows: Array) -> Array:
            evaluations = self._evaluations(distinct[rows], modes[rows], first, last)
            return np.asarray(reduce(integrand.add, map(integrand.terms, evaluations)))

        rough = np.arange(len(distinct))
        for first, last in itertools.pairwise((0, *_STAGES)):
            chunks = [rough[chunk] for chunk in self._chunks(len(rough), _n_points(last))]
            more = np.concatenate(in_chunks(partial(add_draws, first, last), chunks))
            if not first:
                sums = more
                values, errors = integrand.finish(sums, last, distinct)
            else:
                sums[rough] = integrand.add(sums[rough], more)
                values[rough], errors[rough] = integrand.finish(sums[rough], last, distinct[rough])
            if not len(rough := np.flatnonzero(errors > tolerance)):
                break
        else:
            _logger.warning(
                f"The integral over the scores misses its tolerance in {len(rough)} of "
                f"{len(distinct)} distinct rows, by a factor of {errors.max() / tolerance:.1f} at "
                "worst."
            )
        return values[inverse]

    def _chunks(self, n_rows: int, n_points: int) -> list[slice]:
        step = max(limits.CHUNK_MATRIX // (n_points * self.draws.offsets.shape[1]), 1)
        return list(spans(n_rows, step))

    def _for_modes(self, cells: Array) -> list[Array]:
        return [cells[rows] for rows in self._chunks(len(cells), self.draws.loadings.shape[2])]

    def _modes(self, cells: Array) -> Array:
        """Return the rows' modes under the mean parameters, from which each draw's are sought."""
        origin = np.zeros((len(cells), self.draws.loadings.shape[2]))
        return Likelihood.of(self.columns, cells).mode(origin, self.draws.mean)[0]

    def _evaluations(
        self, cells: Array, start: Array, first: int, last: int
    ) -> Iterator[_AtPoints]:
        """Yield the rows at their points, for each of a range of draws."""
        rows, rule = Likelihood.of(self.columns, cells), _rule(first, last, start.shape[1])
        for place, points, log_rule in zip(_places()[first:last], *rule, strict=True):
            draw = self.draws[int(place * len(self.draws.offsets))]
            mode, covariance = rows.mode(start, draw)
            root = np.linalg.cholesky(covariance)
            scores = mode.T[..., None] + root.transpose(1, 0, 2) @ points.T
            log_volume = np.log(np.linalg.diagonal(root)).sum(axis=1, keepdims=True)
            yield _AtPoints(
                rows, draw, scores, rows.log_joint(scores, draw) + log_volume + log_rule
            )


def _distinct_rows(cells: Array) -> tuple[Array, Array]:
    filled = np.where(np.isnan(cells), np.inf, cells)  # no two NaNs are equal
    _, first, inverse = np.unique(filled, axis=0, return_index=True, return_inverse=True)
    return cells[first], inverse


def _mean_and_error(sums: Array, count: int) -> tuple[Array, Array]:
    """Return a mean and its standard error, from the sums of values and of their squares."""
    mean = sums[:, 0] / count
    return mean, np.sqrt(np.maximum(sums[:, 1] / count - mean**2, 0) / (count - 1))


def _deviation(sums: Array, count: int) -> Array:
    """Return a standard deviation, from sums whose third term is of mean squares."""
    return np.asarray(np.sqrt(np.maximum(sums[:, 2] / count - (sums[:, 0] / count) ** 2, 0)))


def _n_points(n_draws: int) -> int:
    return _POINTS if n_draws <= _MANY_DRAWS else 2 * _POINTS


@cache
def _places() -> Array:
    """Shares of the way through the draws, in an order whose every start is evenly spaced."""
    return np.asarray(scipy.stats.qmc.Sobol(1, scramble=False).random(_STAGES[-1])[:, 0])


@cache
def _rule(first: int, last: int, n_components: int) -> tuple[Array, Array]:
    """Return these draws' points, and log weights that hold the constant of the scores' prior."""
    n_points, degrees = _n_points(last), np.clip(n_components, *_TAIL_DEGREES)
    # The seed is fixed, so that a row's answer depends on neither the call nor the other rows.
    sobol = scipy.stats.qmc.Sobol(n_components, bits=52, rng=0)
    uniform = sobol.random_base2((last * n_points // 2 - 1).bit_length())
    uniform = uniform.reshape(-1, n_points // 2, n_components)[first:last]
    half = scipy.stats.t.ppf(uniform, degrees)
    points = np.concatenate([half, -half], axis=1)  # mirror images leave only the skew to estimate
    log_rule = -scipy.stats.t.logpdf(points, degrees).sum(axis=2)
    # All rows share a draw's points, and so their error. This scale makes it zero for a Normal.
    normal = scipy.special.logsumexp(log_rule - np.sum(points**2, axis=2) / 2, 1, keepdims=True)
    return points, log_rule - normal
