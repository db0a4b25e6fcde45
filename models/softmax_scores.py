"""Integrate over the scores of rows of categorical cells, given draws of the parameters.

Given one draw, a row's scores have a log-concave posterior that is often far from Normal. It is
integrated by importance sampling at Sobol points, spread with heavy tails about the row's mode
under that draw. Each draw has points of its own, so the scatter between draws measures both sources
of error. Rows whose standard error is too large are integrated again, with more of both.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import scipy

from conjmc.models.inputs import Array
from conjmc.models.levels import GAP, Codes
from conjmc.models.views import pieces
from conjmc.parallel import in_chunks

_logger = logging.getLogger("conjmc")

# Numbers of draws, and of points for each.
_EFFORTS = ((16, 32), (64, 32), (256, 32), (1024, 64))
_TAIL_DEGREES = 5
_NEWTON_ROUNDS = 60
# In standard deviations. The mode only places the points, so it need not be exact.
_LAST_STEP = 0.5
_LARGEST_LOGIT = 600.0


@dataclass(frozen=True)
class Parameters:
    """Aligned draws. Loadings and offsets sum to zero over each column's run of levels."""

    loadings: Array  # (draw, level, component)
    offsets: Array  # (draw, level)
    runs: Sequence[slice]

    @cached_property
    def means(self) -> tuple[Array, Array]:
        """The mean loadings and offsets."""
        return self.loadings.mean(axis=0), self.offsets.mean(axis=0)

    @cached_property
    def column_of_level(self) -> Codes:
        """The position of each level's column."""
        return np.repeat(np.arange(len(self.runs)), [run.stop - run.start for run in self.runs])

    @cached_property
    def membership(self) -> Any:
        """The sparse matrix that sums over each column's levels."""
        levels = np.arange(len(self.column_of_level))
        return scipy.sparse.csr_array((np.ones(len(levels)), (self.column_of_level, levels)))

    def indicators(self, codes: Codes) -> Array:
        """Return the one-hot form of rows of codes, of shape (level, row)."""
        own_codes = np.concatenate([np.arange(run.stop - run.start) for run in self.runs])
        return np.asarray(codes.T[self.column_of_level] == own_codes[:, None], dtype=float)


@dataclass(frozen=True)
class _Evaluation:
    """Some rows, each at some values of its scores, under one value of the parameters."""

    scores: Array  # (component, row, point)
    log_joint: Array  # (row, point)
    odds: Array  # (level, row, point)
    totals: Array  # (column, row, point)


@dataclass(frozen=True)
class _Rows:
    """A few rows' observed cells."""

    given: Parameters
    chosen: Array  # (level, row)
    seen: Array  # (column, row)

    def at(self, scores: Array, loadings: Array, offsets: Array) -> _Evaluation:
        """Evaluate the rows; `log_joint` lacks the constant of the scores' prior."""
        flat = scores.reshape(len(scores), -1)
        odds = np.column_stack([loadings, offsets]) @ np.vstack([flat, np.ones(flat.shape[1])])
        # Centred logits cannot all underflow, so the costly shift is only for possible overflow.
        if np.abs(loadings).sum(axis=1).max() * np.abs(flat).max() + offsets.max() > _LARGEST_LOGIT:
            largest = np.maximum.reduceat(odds, [run.start for run in self.given.runs], axis=0)
            shift = np.maximum(largest - _LARGEST_LOGIT, 0)
            odds -= shift[self.given.column_of_level]
        else:
            shift = np.zeros(())
        totals = self.given.membership @ np.exp(odds, out=odds)
        shape = (-1, *scores.shape[1:])
        log_joint = (
            np.einsum("krp,krp->rp", scores, (loadings.T @ self.chosen)[..., None] - scores / 2)
            + (offsets @ self.chosen)[:, None]
            - np.einsum("cr,crp->rp", self.seen, (np.log(totals) + shift).reshape(shape))
        )
        return _Evaluation(scores, log_joint, odds.reshape(shape), totals.reshape(shape))

    def mode(self, start: Array, loadings: Array, offsets: Array) -> tuple[Array, Array]:
        """Return each row's mode, by damped Newton steps, and the inverse of its curvature."""
        position, rate = start.T[..., None], np.ones((len(start), 1))
        here = self.at(position, loadings, offsets)
        for _ in range(_NEWTON_ROUNDS):
            gradient, curvature = self._derivatives(here, loadings)
            covariance = np.linalg.inv(curvature)
            step = np.matvec(covariance, gradient)
            moving = np.vecdot(step, gradient)[:, None] > _LAST_STEP**2
            if not moving.any():
                break
            trial = self.at(position + (moving * rate * step).T[..., None], loadings, offsets)
            worse = moving & (trial.log_joint < here.log_joint)
            position, rate = np.where(worse, position, trial.scores), np.where(worse, rate / 2, 1)
            here = self.at(position, loadings, offsets) if worse.any() else trial
        return position[..., 0].T + ~moving * step, covariance

    def _derivatives(self, here: _Evaluation, loadings: Array) -> tuple[Array, Array]:
        """Return the gradient and the negative Hessian of the log joint, at one point a row."""
        size, totals = loadings.shape[1], here.totals[..., 0]
        expected = here.odds[..., 0] * (self.seen / totals)[self.given.column_of_level]
        gradient = (self.chosen - expected).T @ loadings - here.scores[..., 0].T
        squares = (loadings[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
        means = np.array([self.given.membership @ (expected * w[:, None]) for w in loadings.T])
        second = (expected.T @ squares).reshape(-1, size, size)
        return gradient, np.eye(size) + second - np.einsum("jcr,kcr->rjk", means, means)


# For each draw: the rows at their points, and the log importance weights, which sum to p(row).
type _Sweep = Iterator[tuple[_Evaluation, Array]]
# Gives a few rows' values, of shape (row, value), and each row's largest standard error,
# in the unit in which the tolerance is given.
type _Summary = Callable[[_Sweep], tuple[Array, Array]]


def score_moments(given: Parameters, codes: Codes, tolerance: float) -> tuple[Array, Array]:
    """Return the mean and standard deviation of each row's scores, over all the draws.

    The means' standard errors are at most `tolerance` times the standard deviations.
    """

    def summarise(sweep: _Sweep) -> tuple[Array, Array]:
        firsts, seconds = [], []
        for at, log_weights in sweep:
            weighted = at.scores * scipy.special.softmax(log_weights, axis=1)
            firsts.append(weighted.sum(axis=2).T)
            seconds.append((weighted * at.scores).sum(axis=2).T)
        mean, error = _average(iter(firsts))
        std = np.sqrt(np.mean(seconds, axis=0) - mean**2)
        return np.hstack([mean, std]), (error / std).max(axis=1)

    mean, std = np.hsplit(_integrate(given, codes, summarise, tolerance), 2)
    return mean, std


def level_probabilities(given: Parameters, codes: Codes, tolerance: float) -> Array:
    """Return the probability of every level in a new cell of each row, of shape (row, level).

    Their standard errors are at most half of `tolerance`: no indicator has a larger deviation.
    """

    def expected(at: _Evaluation, log_weights: Array) -> Array:
        shares = scipy.special.softmax(log_weights, axis=1) / at.totals
        pairs = zip(given.runs, shares, strict=True)
        return np.hstack([np.einsum("lrp,rp->rl", at.odds[run], share) for run, share in pairs])

    def summarise(sweep: _Sweep) -> tuple[Array, Array]:
        mean, error = _average(expected(*each) for each in sweep)
        return mean, 2 * error.max(axis=1)

    return _integrate(given, codes, summarise, tolerance)


def log_probability(given: Parameters, codes: Codes, tolerance: float) -> Array:
    """Return the log predictive probability of each row's observed cells.

    Its standard error is at most twice `tolerance`.
    """

    def summarise(sweep: _Sweep) -> tuple[Array, Array]:
        by_draw = scipy.special.logsumexp([log_weights for _, log_weights in sweep], axis=2)
        log_mean = scipy.special.logsumexp(by_draw, axis=0) - np.log(len(by_draw))
        _, relative_error = _average(iter(np.exp(by_draw - log_mean)))
        return log_mean[:, None], relative_error / 2

    values = _integrate(given, codes, summarise, tolerance)
    return np.where((codes == GAP).all(axis=1), 0, values[:, 0])


def _average(by_draw: Iterator[Array]) -> tuple[Array, Array]:
    """Return the mean of the arrays and its standard error, holding one of them at a time."""
    mean, count = next(by_draw), 1
    scatter = np.zeros_like(mean)
    for count, values in enumerate(by_draw, start=2):
        change = values - mean
        mean = mean + change / count
        scatter += change * (values - mean)
    return mean, np.sqrt(scatter / (count * (count - 1)))


def _integrate(given: Parameters, codes: Codes, summarise: _Summary, tolerance: float) -> Array:
    """Summarise each distinct row, with the least effort that meets the tolerance."""
    distinct, inverse = np.unique(codes, axis=0, return_inverse=True)

    def attempt(rows: Codes, n_draws: int, n_points: int) -> tuple[Array, Array]:
        found = in_chunks(
            lambda piece: summarise(_sweep(given, distinct[rows[piece]], n_draws, n_points)),
            list(pieces(len(rows), n_points * len(given.column_of_level))),
        )
        values, errors = map(np.concatenate, zip(*found, strict=True))
        return values, errors

    values, errors = attempt(np.arange(len(distinct)), *_EFFORTS[0])
    for effort in _EFFORTS[1:]:
        if len(rough := np.flatnonzero(errors > tolerance)):
            values[rough], errors[rough] = attempt(rough, *effort)
    if n_rough := np.count_nonzero(errors > tolerance):
        _logger.warning(
            f"The integral over the scores misses its tolerance in {n_rough} of {len(distinct)} "
            f"distinct rows, by a factor of {errors.max() / tolerance:.1f} at worst."
        )
    return values[inverse]


def _sweep(given: Parameters, codes: Codes, n_draws: int, n_points: int) -> _Sweep:
    rows = _Rows(given, given.indicators(codes), (codes.T != GAP).astype(float))
    origin = np.zeros((len(codes), given.loadings.shape[2]))
    start, _ = rows.mode(origin, *given.means)
    draws = (2 * np.arange(n_draws) + 1) * len(given.offsets) // (2 * n_draws)
    rule = _rule(n_draws, n_points, start.shape[1])
    for draw, points, log_rule in zip(draws, *rule, strict=True):
        loadings, offsets = given.loadings[draw], given.offsets[draw]
        mode, covariance = rows.mode(start, loadings, offsets)
        root = np.linalg.cholesky(covariance)
        scores = np.ascontiguousarray((mode[..., None] + root @ points.T).transpose(1, 0, 2))
        at = rows.at(scores, loadings, offsets)
        log_volume = np.log(np.linalg.diagonal(root)).sum(axis=1, keepdims=True)
        yield at, at.log_joint + log_volume + log_rule


@cache
def _rule(n_draws: int, n_points: int, n_components: int) -> tuple[Array, Array]:
    """Return each draw's points, and log weights that hold the constant of the scores' prior."""
    # The seed is fixed, so that a row's answer depends on neither the call nor the other rows.
    uniform = scipy.stats.qmc.Sobol(n_components, bits=52, rng=0).random(n_draws * n_points // 2)
    half = scipy.stats.t.ppf(uniform, _TAIL_DEGREES).reshape(n_draws, -1, n_components)
    points = np.concatenate([half, -half], axis=1)  # mirror images leave only the skew to estimate
    log_ratios = scipy.stats.norm.logpdf(0) - scipy.stats.t.logpdf(points, _TAIL_DEGREES)
    return points, log_ratios.sum(axis=2) - np.log(n_points)
