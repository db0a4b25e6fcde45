"""Integrate over the scores of rows of categorical cells, given draws of the parameters.

Given one draw, a row's scores have a log-concave posterior that is often far from Normal. It is
integrated by importance sampling at Sobol points, placed with heavy tails about the row's mode
under that draw. Each draw has points of its own, so the scatter between draws measures both sources
of error. Rows get more draws until their standard error is small enough.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from typing import Any

import numpy as np
import scipy

from conjmc import limits
from conjmc.data.codes import GAP
from conjmc.models.inputs.levels import Codes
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
_NEWTON_ROUNDS = 60
# In standard deviations. The mode only places the points, so it need not be exact.
_LAST_STEP = 0.5
_LARGEST_LOGIT = 600.0


@dataclass(frozen=True)
class SoftmaxDraws:
    """Aligned draws. Loadings and offsets sum to zero over each column's run of levels."""

    loadings: Array  # (draw, level, component)
    offsets: Array  # (draw, level)
    runs: Sequence[slice]

    @cached_property
    def means(self) -> tuple[Array, Array]:
        """The mean loadings and offsets."""
        return self.loadings.mean(axis=0), self.offsets.mean(axis=0)

    @cached_property
    def order(self) -> Codes:
        """An order of the draws, repeated if they are few, whose every start is evenly spaced."""
        places = scipy.stats.qmc.Sobol(1, scramble=False).random(_STAGES[-1])[:, 0]
        return np.asarray(places * len(self.offsets), dtype=np.intp)

    @cached_property
    def column_of_level(self) -> Codes:
        """The position of each level's column."""
        return np.repeat(np.arange(len(self.runs)), [run.stop - run.start for run in self.runs])

    @cached_property
    def membership(self) -> Any:
        """The sparse matrix that sums over each column's levels."""
        levels = np.arange(len(self.column_of_level))
        return scipy.sparse.csr_array((np.ones(len(levels)), (self.column_of_level, levels)))


@dataclass(frozen=True)
class _AtPoints:
    """Some rows, each at some values of its scores, under one value of the parameters."""

    scores: Array  # (component, row, point)
    log_joint: Array  # (row, point)
    odds: Array  # (level, row, point)
    totals: Array  # (column, row, point)


@dataclass(frozen=True)
class _Cells:
    """A few rows' observed cells."""

    given: SoftmaxDraws
    chosen: Array  # (level, row), one-hot
    seen: Array  # (column, row)

    @classmethod
    def of(cls, given: SoftmaxDraws, codes: Codes) -> "_Cells":
        level_codes = np.concatenate([np.arange(run.stop - run.start) for run in given.runs])
        chosen = codes.T[given.column_of_level] == level_codes[:, None]
        return cls(given, chosen.astype(float), (codes.T != GAP).astype(float))

    def at(self, scores: Array, loadings: Array, offsets: Array) -> _AtPoints:
        """Evaluate the rows; `log_joint` lacks the constant of the scores' prior."""
        flat = scores.reshape(len(scores), -1)
        odds = np.column_stack([loadings, offsets]) @ np.vstack([flat, np.ones(flat.shape[1])])
        # Centred logits cannot all underflow, so the costly shift is only for possible overflow.
        if np.abs(loadings).sum(axis=1).max() * np.abs(flat).max() + offsets.max() > _LARGEST_LOGIT:
            largest = np.maximum.reduceat(odds, [run.start for run in self.given.runs], axis=0)
            shift = np.maximum(largest - _LARGEST_LOGIT, 0)
            odds -= shift[self.given.column_of_level]
        else:
            shift = None
        totals = self.given.membership @ np.exp(odds, out=odds)
        log_totals = np.log(totals) if shift is None else np.log(totals) + shift
        shape = (-1, *scores.shape[1:])
        log_joint = (
            np.einsum("krp,krp->rp", scores, (loadings.T @ self.chosen)[..., None] - scores / 2)
            + (offsets @ self.chosen)[:, None]
            - np.einsum("cr,crp->rp", self.seen, log_totals.reshape(shape))
        )
        return _AtPoints(scores, log_joint, odds.reshape(shape), totals.reshape(shape))

    def mode(self, start: Array, loadings: Array, offsets: Array) -> tuple[Array, Array]:
        """Return each row's mode, by damped Newton steps, and the inverse of its curvature."""
        position, step = start.copy(), np.zeros_like(start)
        best, covariance = np.full(len(start), -np.inf), np.empty((*start.shape, start.shape[1]))
        active, rows = np.arange(len(start)), self
        for _ in range(_NEWTON_ROUNDS):
            trial = position[active] + step[active]
            here = rows.at(trial.T[..., None], loadings, offsets)
            gradient, curvature = rows._derivatives(here, loadings)
            better = here.log_joint[:, 0] >= best[active]
            moved, gradient = active[better], gradient[better]
            position[moved], best[moved] = trial[better], here.log_joint[better, 0]
            covariance[moved] = inverse = np.linalg.inv(curvature[better])
            step[active] /= 2
            step[moved] = np.matvec(inverse, gradient)
            going = ~better
            going[better] = np.vecdot(step[moved], gradient) > _LAST_STEP**2
            if not len(active := active[going]):
                break
            rows = _Cells(self.given, self.chosen[:, active], self.seen[:, active])
        return position + step, covariance

    def _derivatives(self, here: _AtPoints, loadings: Array) -> tuple[Array, Array]:
        """Return the gradient and the negative Hessian of the log joint, at one point a row."""
        size, totals = loadings.shape[1], here.totals[..., 0]
        expected = here.odds[..., 0] * (self.seen / totals)[self.given.column_of_level]
        gradient = (self.chosen - expected).T @ loadings - here.scores[..., 0].T
        squares = (loadings[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
        means = np.array([self.given.membership @ (expected * w[:, None]) for w in loadings.T])
        second = (expected.T @ squares).reshape(-1, size, size)
        return gradient, np.eye(size) + second - np.einsum("jcr,kcr->rjk", means, means)


@dataclass(frozen=True)
class _Integrand:
    """How to summarise rows, one draw at a time.

    `terms` takes the rows at their points and the log importance weights, which sum to p(row), and
    gives an array (row, term, value) that `add` accumulates over the draws. `finish` takes those
    sums, their number of draws and the rows' codes. It gives the values, and each row's largest
    standard error in the unit of the tolerance.
    """

    terms: Callable[[_AtPoints, Array], Array]
    finish: Callable[[Array, int, Codes], tuple[Array, Array]]
    add: np.ufunc = np.add


def score_moments(given: SoftmaxDraws, codes: Codes, tolerance: float) -> tuple[Array, Array]:
    """Return the mean and standard deviation of each row's scores, over all the draws.

    The means' standard errors are at most `tolerance` times the standard deviations.
    """

    def terms(at: _AtPoints, log_weights: Array) -> Array:
        weighted = at.scores * scipy.special.softmax(log_weights, axis=1)
        mean = weighted.sum(axis=2).T
        return np.stack([mean, mean**2, np.vecdot(weighted, at.scores).T], axis=1)

    def finish(sums: Array, count: int, _: Codes) -> tuple[Array, Array]:
        mean, error = _mean_and_error(sums, count)
        std = np.sqrt(sums[:, 2] / count - mean**2)
        return np.hstack([mean, std]), (error / std).max(axis=1)

    mean, std = np.hsplit(_integrate(given, codes, _Integrand(terms, finish), tolerance), 2)
    return mean, std


def level_probabilities(
    given: SoftmaxDraws, codes: Codes, tolerance: float, only_gaps: bool = False
) -> Array:
    """Return the probability of every level in a new cell of each row, of shape (row, level).

    Their standard errors are at most half of `tolerance`: no indicator has a larger deviation.
    With `only_gaps`, that holds only in the columns that a row lacks.
    """

    def terms(at: _AtPoints, log_weights: Array) -> Array:
        shares = scipy.special.softmax(log_weights, axis=1) / at.totals
        pairs = zip(given.runs, shares, strict=True)
        expected = np.vstack([np.vecdot(at.odds[run], share) for run, share in pairs]).T
        return np.stack([expected, expected**2], axis=1)

    def finish(sums: Array, count: int, rows: Codes) -> tuple[Array, Array]:
        mean, error = _mean_and_error(sums, count)
        wanted = (rows == GAP)[:, given.column_of_level] if only_gaps else True
        return mean, 2 * (error * wanted).max(axis=1)

    return _integrate(given, codes, _Integrand(terms, finish), tolerance)


def log_probability(given: SoftmaxDraws, codes: Codes, tolerance: float) -> Array:
    """Return the log predictive probability of each row's observed cells.

    Its standard error is at most twice `tolerance`.
    """

    def terms(_: _AtPoints, log_weights: Array) -> Array:
        return np.asarray(_log_sum(log_weights)[:, None, None] * [[1], [2]])

    def finish(log_sums: Array, count: int, _: Codes) -> tuple[Array, Array]:
        log_mean = log_sums[:, :1] - np.log(count)
        _mean, relative_error = _mean_and_error(np.exp(log_sums - log_mean * [[1], [2]]), count)
        return log_mean[:, 0], relative_error[:, 0] / 2

    values = _integrate(given, codes, _Integrand(terms, finish, np.logaddexp), tolerance)
    return np.where((codes == GAP).all(axis=1), 0, values[:, 0])


def mean_log_likelihood(given: SoftmaxDraws, codes: Codes) -> float:
    """Return the log probability of all the rows given a draw, averaged over a few draws."""
    distinct, counts = np.unique(codes, axis=0, return_counts=True)
    n_draws = min(len(given.offsets), _STAGES[0])

    def total(chunk: slice) -> float:
        rows = distinct[chunk]
        evaluations = _evaluations(given, rows, _modes(given, rows), 0, n_draws)
        return float(sum(counts[chunk] @ _log_sum(log_weights) for _, log_weights in evaluations))

    return sum(in_chunks(total, _chunks(given, len(distinct), _POINTS))) / n_draws


def _log_sum(log_weights: Array) -> Array:
    """Return `logsumexp` by row, for which SciPy takes several times as long on small arrays."""
    largest = log_weights.max(axis=1)
    return np.asarray(largest + np.log(np.exp(log_weights - largest[:, None]).sum(axis=1)))


def _mean_and_error(sums: Array, count: int) -> tuple[Array, Array]:
    """Return a mean and its standard error, from the sums of values and of their squares."""
    mean = sums[:, 0] / count
    return mean, np.sqrt(np.maximum(sums[:, 1] / count - mean**2, 0) / (count - 1))


def _integrate(given: SoftmaxDraws, codes: Codes, integrand: _Integrand, tolerance: float) -> Array:
    """Summarise each distinct row, with the fewest draws that meet the tolerance."""
    distinct, inverse = np.unique(codes, axis=0, return_inverse=True)
    chunks = [distinct[chunk] for chunk in _chunks(given, len(distinct), 1)]
    modes = np.concatenate(in_chunks(partial(_modes, given), chunks))

    def add_draws(first: int, last: int, rows: Codes) -> Array:
        evaluations = _evaluations(given, distinct[rows], modes[rows], first, last)
        return np.asarray(reduce(integrand.add, itertools.starmap(integrand.terms, evaluations)))

    rough = np.arange(len(distinct))
    for first, last in itertools.pairwise((0, *_STAGES)):
        chunks = [rough[chunk] for chunk in _chunks(given, len(rough), _n_points(last))]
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
            f"The integral over the scores misses its tolerance in {len(rough)} of {len(distinct)} "
            f"distinct rows, by a factor of {errors.max() / tolerance:.1f} at worst."
        )
    return values[inverse]


def _chunks(given: SoftmaxDraws, n_rows: int, n_points: int) -> list[slice]:
    step = max(limits.CHUNK_MATRIX // (n_points * len(given.column_of_level)), 1)
    return list(spans(n_rows, step))


def _n_points(n_draws: int) -> int:
    return _POINTS if n_draws <= _MANY_DRAWS else 2 * _POINTS


def _modes(given: SoftmaxDraws, codes: Codes) -> Array:
    """Return the rows' modes under the mean parameters, from which each draw's are sought."""
    origin = np.zeros((len(codes), given.loadings.shape[2]))
    return _Cells.of(given, codes).mode(origin, *given.means)[0]


def _evaluations(
    given: SoftmaxDraws, codes: Codes, start: Array, first: int, last: int
) -> Iterator[tuple[_AtPoints, Array]]:
    """For each of a range of draws, yield the rows at their points, and the log weights."""
    rows, rule = _Cells.of(given, codes), _rule(first, last, start.shape[1])
    for draw, points, log_rule in zip(given.order[first:last], *rule, strict=True):
        loadings, offsets = given.loadings[draw], given.offsets[draw]
        mode, covariance = rows.mode(start, loadings, offsets)
        root = np.linalg.cholesky(covariance)
        scores = mode.T[..., None] + root.transpose(1, 0, 2) @ points.T
        at = rows.at(scores, loadings, offsets)
        log_volume = np.log(np.linalg.diagonal(root)).sum(axis=1, keepdims=True)
        yield at, at.log_joint + log_volume + log_rule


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
    log_ratios = scipy.stats.norm.logpdf(0) - scipy.stats.t.logpdf(points, degrees)
    return points, log_ratios.sum(axis=2) - np.log(n_points)
