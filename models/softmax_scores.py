"""Integrate over the scores of rows of categorical cells, given draws of the parameters.

Given one draw, a row's scores have a log-concave posterior that is often far from Normal. It is
integrated by importance sampling at Sobol points, spread about the row's mode with heavy tails.
Each draw has points of its own, so the scatter between draws measures both sources of error. Rows
whose standard error is too large are integrated again, with more of both.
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

_logger = logging.getLogger("conjmc")

# Numbers of draws, and of points for each. An expectation is a ratio of two sums, whose bias
# needs many points; a probability is a plain sum, and gains more from many draws.
_EXPECTATION_EFFORTS = ((16, 32), (64, 64), (256, 128), (1024, 128))
_PROBABILITY_EFFORTS = ((128, 4), (512, 8), (2048, 16))
# A row's log probability is of the order of ten, where its scores are of the order of one.
_LOG_SLACK = 5
_TAIL_DEGREES = 5
_NEWTON_ROUNDS = 60
_LARGEST_LOGIT = 600.0


@dataclass(frozen=True)
class Parameters:
    """Aligned draws. Loadings and offsets sum to zero over each column's run of levels."""

    loadings: Array  # (draw, level, component)
    offsets: Array  # (draw, level)
    runs: Sequence[slice]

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

    def mode(self) -> tuple[Array, Array]:
        """Return the mode under the mean parameters, and the inverse of the curvature there."""
        loadings, offsets = self.given.loadings.mean(axis=0), self.given.offsets.mean(axis=0)
        column, n_rows = self.given.column_of_level, self.seen.shape[1]
        mode, rate = np.zeros((loadings.shape[1], n_rows, 1)), np.ones((n_rows, 1))
        for _ in range(_NEWTON_ROUNDS):
            here = self.at(mode, loadings, offsets)
            expected = (here.odds / here.totals[column])[..., 0] * self.seen[column]
            gradient = (self.chosen - expected).T @ loadings - mode[..., 0].T
            weighted = expected[..., None] * loadings[:, None]
            means = self.given.membership @ weighted.reshape(len(column), -1)
            means = means.reshape(-1, *gradient.shape).transpose(1, 0, 2)
            curvature = weighted.transpose(1, 2, 0) @ loadings - means.mT @ means
            covariance = np.linalg.inv(curvature + np.eye(len(mode)))
            step = (covariance @ gradient[..., None]).transpose(1, 0, 2)
            moving = np.abs(step).max(axis=0) > 1e-3
            if not moving.any():
                break
            trial = mode + rate * step
            better = moving & (self.at(trial, loadings, offsets).log_joint > here.log_joint)
            mode, rate = np.where(better, trial, mode), np.where(better, 1, rate / 2)
        return mode[..., 0].T, covariance


# For each draw: the rows at their points, and the log importance weights, which sum to p(row).
type _Sweep = Iterator[tuple[_Evaluation, Array]]
# Gives a few rows' values, of shape (row, value), and the largest standard error in each row.
type _Summary = Callable[[_Sweep], tuple[Array, Array]]


def score_moments(given: Parameters, codes: Codes, tolerance: float) -> tuple[Array, Array]:
    """Return the mean and standard deviation of each row's scores, over all the draws."""

    def summarise(sweep: _Sweep) -> tuple[Array, Array]:
        firsts, seconds = [], []
        for at, log_weights in sweep:
            weighted = at.scores * scipy.special.softmax(log_weights, axis=1)
            firsts.append(weighted.sum(axis=2).T)
            seconds.append((weighted * at.scores).sum(axis=2).T)
        mean, error = _average(iter(firsts))
        return np.hstack([mean, np.sqrt(np.mean(seconds, axis=0) - mean**2)]), error

    moments = _integrate(given, codes, summarise, _EXPECTATION_EFFORTS, tolerance)
    mean, std = np.hsplit(moments, 2)
    return mean, std


def level_probabilities(given: Parameters, codes: Codes, tolerance: float) -> Array:
    """Return the probability of every level in a new cell of each row, of shape (row, level)."""

    def expected(at: _Evaluation, log_weights: Array) -> Array:
        shares = scipy.special.softmax(log_weights, axis=1) / at.totals
        pairs = zip(given.runs, shares, strict=True)
        return np.hstack([np.einsum("lrp,rp->rl", at.odds[run], share) for run, share in pairs])

    def summarise(sweep: _Sweep) -> tuple[Array, Array]:
        return _average(expected(*each) for each in sweep)

    return _integrate(given, codes, summarise, _EXPECTATION_EFFORTS, tolerance)


def log_probability(given: Parameters, codes: Codes, tolerance: float) -> Array:
    """Return the log predictive probability of each row's observed cells."""

    def summarise(sweep: _Sweep) -> tuple[Array, Array]:
        by_draw = scipy.special.logsumexp([log_weights for _, log_weights in sweep], axis=2)
        log_mean = scipy.special.logsumexp(by_draw, axis=0) - np.log(len(by_draw))
        return log_mean[:, None], _average(iter(np.exp(by_draw - log_mean)[..., None]))[1]

    values = _integrate(given, codes, summarise, _PROBABILITY_EFFORTS, _LOG_SLACK * tolerance)
    return np.where((codes == GAP).all(axis=1), 0, values[:, 0])


def _average(by_draw: Iterator[Array]) -> tuple[Array, Array]:
    """Return the running mean of (row, value) arrays, and each row's largest standard error."""
    mean, count = next(by_draw), 1
    scatter = np.zeros_like(mean)
    for count, values in enumerate(by_draw, start=2):
        change = values - mean
        mean = mean + change / count
        scatter += change * (values - mean)
    return mean, np.sqrt(scatter.max(axis=1) / (count * (count - 1)))


def _integrate(
    given: Parameters,
    codes: Codes,
    summarise: _Summary,
    efforts: Sequence[tuple[int, int]],
    tolerance: float,
) -> Array:
    """Summarise each distinct row, with the least effort that meets the tolerance."""
    distinct, inverse = np.unique(codes, axis=0, return_inverse=True)
    pending, errors = np.arange(len(distinct)), np.empty(len(distinct))
    values = np.empty((len(distinct), 0))
    for n_draws, n_points in efforts:
        for piece in pieces(len(pending), max(n_points, 32) * len(given.column_of_level)):
            rows = pending[piece]
            found, errors[rows] = summarise(_sweep(given, distinct[rows], n_draws, n_points))
            if not values.size:
                values = np.empty((len(distinct), found.shape[1]))
            values[rows] = found
        pending = np.flatnonzero(errors > tolerance)
    if len(pending):
        _logger.warning(
            "The integral over the scores has a standard error above %.3g in %d of %d distinct "
            "rows, and of %.3g at worst.",
            *(tolerance, len(pending), len(distinct), errors.max()),
        )
    return values[inverse]


def _sweep(given: Parameters, codes: Codes, n_draws: int, n_points: int) -> _Sweep:
    rows = _Rows(given, given.indicators(codes), (codes.T != GAP).astype(float))
    mode, covariance = rows.mode()
    root = np.linalg.cholesky(covariance)
    log_volume = np.linalg.slogdet(root)[1][:, None]
    draws = (2 * np.arange(n_draws) + 1) * len(given.offsets) // (2 * n_draws)
    for draw, points, log_rule in zip(draws, *_rule(n_draws, n_points, mode.shape[1]), strict=True):
        scores = np.ascontiguousarray((mode[..., None] + root @ points.T).transpose(1, 0, 2))
        at = rows.at(scores, given.loadings[draw], given.offsets[draw])
        yield at, at.log_joint + log_volume + log_rule


@cache
def _rule(n_draws: int, n_points: int, n_components: int) -> tuple[Array, Array]:
    """Return each draw's points, and log weights that hold the constant of the scores' prior."""
    # The seed is fixed, so that a row's answer depends on neither the call nor the other rows.
    uniform = scipy.stats.qmc.Sobol(n_components, bits=52, rng=0).random(n_draws * n_points)
    points = scipy.stats.t.ppf(uniform, _TAIL_DEGREES).reshape(n_draws, n_points, n_components)
    log_ratios = scipy.stats.norm.logpdf(0) - scipy.stats.t.logpdf(points, _TAIL_DEGREES)
    return points, log_ratios.sum(axis=2) - np.log(n_points)
