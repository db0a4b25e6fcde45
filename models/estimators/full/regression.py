"""The regression of `y` on `x`, whose slopes are a ridge part, a part of low rank, or their sum.

Each row of the ridge part is ``N(0, scale**2 * noise)``; alone, it has independent draws. The other
is ``left @ right``: each row of ``right`` is ``N(0, noise)``, and each column of ``left`` is Normal
with a scale of its own. That takes a Gibbs step, with any ridge part integrated out.
A scale is half-Cauchy, with the width at which independent columns would explain half of `y`.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.models.estimators.algebra.row_stats import RowStats
from conjmc.models.estimators.full.covariance import (
    FLOOR,
    InverseWishart,
    Scatter,
    bartlett,
    inverse_root,
    most_evidence,
)
from conjmc.numerics.arrays import Array
from conjmc.numerics.dense import inverse_cholesky, solve_triangular

# Of the log of the signal's variance over the noise's. The prior has 1e-5 of its mass outside.
LOG_RANGE = (-24.0, 36.0)
_COARSE, _FINE, _ZOOMS, _NEGLIGIBLE = 31, 96, 3, 18.0
_LEAST_LEVEL = 1e-6  # of the variance, for a first estimate of the noise
_WINDOW = 8  # values of a scale, among which a Gibbs step chooses
_OVERSHOOT = 0.7
_STRETCHES = (0, -0.25, -0.5)  # from a ridge prior to Zellner's


@dataclass(frozen=True)
class Draw:
    """Draws of the regression's parameters, along the first axis.

    Attributes
    ----------
    left, right
        ``w`` is their product.
    expected
        The mean of `left` given the rest, which has less Monte Carlo error.
    log_variances
        The logs of the squared scales: of the low-rank part's columns, then of any ridge part.
    low_left, low_right
        The factors of the low-rank part.
    scatter_root, triangle
        The noise's precision is ``F @ F.T`` for ``F = inv(scatter_root).T @ triangle``.
    pull
        That precision times ``right.T``.
    """

    left: Array
    right: Array
    expected: Array
    log_variances: Array
    scatter_root: Array
    triangle: Array
    pull: Array
    low_left: Array
    low_right: Array

    def noise_root(self) -> Array:
        """Return R, where ``R @ R.T`` is the noise's covariance."""
        return solve_triangular(self.triangle, self.scatter_root.mT).mT

    def precision_root(self) -> Array:
        return solve_triangular(self.scatter_root.mT, self.triangle, lower=False)


@dataclass(frozen=True)
class Ridge:
    """The `prior` of the noise, and the scale of full-rank slopes that has the most evidence.

    That prior is about each target's own noise variance, in `levels`, but at least `floor`. The
    low-rank part has `rank` columns. Their prior may be `stretched` along each axis of the one
    table of `x`, towards one that no mixing of the columns changes.
    """

    prior: InverseWishart
    levels: Array
    floor: float
    log_variance: float
    stretch: Array | float = 1.0
    rank: int = 0
    has_ridge: bool = True

    @classmethod
    def of(cls, scatter: Scatter) -> "Ridge":
        """Fit the priors to one table."""
        n_targets = scatter.cross.shape[2]
        logs = np.linspace(*LOG_RANGE, _COARSE)[None] - np.log(scatter.width)
        levels = separate_ridges(scatter, _identity(scatter))[1] / scatter.dof
        scatter = scatter.in_units(np.sqrt(levels))
        for _ in range(2):
            matrices = (residual_scatter(scatter, x[None, None])[0, 0] for x in logs[0])
            values = list(map(np.linalg.eigvalsh, matrices))
            offsets = _log_prior_and_volume(scatter, logs)[0]
            prior, best = most_evidence(np.maximum(values, 0), scatter.dof, n_targets, offsets)
            found, step = logs[0, best], logs[0, 1] - logs[0, 0]
            logs = found + np.linspace(-step, step, 9)[None]
        return cls(prior, levels, FLOOR * scatter.dof, float(found))

    def stretched(self, scatter: Scatter, floor: float) -> "Ridge":
        """Return it with the stretch that has the most evidence along the leading directions.

        That is a power of the variance of `x` along each axis, whose scatter counts `floor` more.
        """
        slopes, whitener = self.whitened_fit(scatter)
        turn = np.linalg.svd(np.sqrt(scatter.values)[..., None] * slopes)[2][:, : self.rank].mT
        targets = (scatter.cross @ whitener @ turn)[0]
        logs = np.linspace(*LOG_RANGE, 4 * _FINE)[:, None] - np.log(scatter.width)

        def evidence(stretch: Array) -> float:
            inflation = 1 + np.exp(logs) * stretch**2 * scatter.values
            misfit = np.log(inflation).sum(axis=1, keepdims=True) + (1 / inflation) @ targets**2
            return float(
                scipy.special.logsumexp(_log_prior(logs, scatter.width) - misfit / 2, 0).sum()
            )

        variances = (scatter.values + floor) / scatter.dof
        return replace(self, stretch=max((variances**x for x in _STRETCHES), key=evidence))

    def whitened_fit(self, scatter: Scatter) -> tuple[Array, Array]:
        """Return the slopes on the axes of `x`, of `y` in units of its noise, and those units."""
        logs = np.full((len(scatter.values), 1), self.log_variance)
        root = self._root(residual_scatter(scatter, logs)[:, 0])
        whitener = inverse_root(root) * np.sqrt(self.prior.dof + scatter.dof)
        return _gain(scatter, logs)[..., None] * scatter.cross @ whitener, whitener

    def independent(self, scatter: Scatter, log_variances: Array, rng: np.random.Generator) -> Draw:
        """Draw a state of no rank given each of some scales: from one table, or one from each."""
        logs, count = log_variances[:, None], len(log_variances)
        root = self._root(residual_scatter(scatter, logs)[:, 0])
        triangle = bartlett(self.prior.dof + scatter.dof, root.shape[1], count, rng)
        left, right = np.empty((count, scatter.width, 0)), np.empty((count, 0, root.shape[1]))
        return Draw(left, right, left, logs, root, triangle, right.mT, left, right)

    def completed(self, scatter: Scatter, state: Draw, rng: np.random.Generator) -> Draw:
        """Return the whole slopes, given a `state` that has only their low-rank part."""
        if not self.has_ridge:
            return state
        logs, axes = state.log_variances[:, -1:], scatter.axes
        right = np.tile(_identity(scatter), (len(logs), 1, 1))
        expected = axes @ _mean_on_axes(scatter, state, state.expected, right)
        left = axes @ self.on_axes(scatter, state, right, rng)
        if axes.shape[2] < scatter.width:  # off the axes, the ridge part keeps its prior
            noise = np.exp(logs / 2)[..., None] * rng.standard_normal(left.shape)
            noise = noise @ state.noise_root().mT + state.left @ state.right
            left += noise - axes @ (axes.mT @ noise)
        pull = _solved(state.scatter_root, state.triangle, right)
        return replace(state, left=left, right=right, expected=expected, pull=pull)

    def on_axes(
        self, scatter: Scatter, state: Draw, weights: Array, rng: np.random.Generator
    ) -> Array:
        """Draw the whole slopes of some scores of `y` on the axes of `x`, given a `state`."""
        if not self.has_ridge:
            return np.asarray(scatter.axes.mT @ state.left @ (state.right @ weights))
        mean = _mean_on_axes(scatter, state, state.left, weights)
        noise = rng.standard_normal((*mean.shape[:2], scatter.cross.shape[2]))
        noise = noise @ solve_triangular(state.triangle, state.scatter_root.mT @ weights)
        precision = scatter.values + np.exp(-state.log_variances[:, -1:])
        return np.asarray(mean + noise / np.sqrt(precision)[..., None])

    def start(self, scatter: Scatter, chains: int, rng: np.random.Generator) -> Draw:
        """Return each chain's first state: the leading directions of the fit, under noise."""
        slopes, _ = self.whitened_fit(scatter)
        fitted = np.sqrt(scatter.values)[..., None] * slopes
        fitted = fitted + rng.standard_normal((chains, *fitted.shape[1:]))
        left = slopes @ np.linalg.svd(fitted, full_matrices=False)[2][:, : self.rank].mT
        left /= self._stretch
        logs = np.log(np.mean(left**2, axis=1) + np.exp(self.log_variance))
        logs = np.hstack([logs, np.full((chains, int(self.has_ridge)), self.log_variance)])
        return self._step(scatter, left, logs, rng)

    def step(self, scatter: Scatter, last: Draw, rng: np.random.Generator) -> Draw:
        """Return the next state of each chain."""
        left = scatter.axes.mT @ last.left / self._stretch
        return self._step(scatter, left, last.log_variances, rng)

    @property
    def prior_matrix(self) -> Array:
        return np.diag(np.maximum(self.prior.scale * self.levels, self.floor))

    @property
    def _stretch(self) -> Array:
        return np.atleast_1d(self.stretch)[..., None]

    def _step(self, scatter: Scatter, left: Array, logs: Array, rng: np.random.Generator) -> Draw:
        """Take a Gibbs step from `left`, which is on the axes of `x`, less the stretch."""
        (chains, depth, rank), given = left.shape, scatter
        logs, ridge_logs = np.hsplit(logs, [rank])
        # The ridge part acts as more noise along each axis.
        inflation = 1 + np.exp(ridge_logs).sum(axis=1, keepdims=True) * given.values
        values, cross = given.values / inflation, given.cross / np.sqrt(inflation)[..., None]
        scatter = replace(given, values=values * self.stretch**2, cross=cross)
        deviations = np.sqrt(scatter.values)[..., None]
        scores = deviations * left
        inverse = inverse_cholesky(scores.mT @ scores + np.eye(rank))
        right = inverse.mT @ (inverse @ (scores.mT @ scatter.cross))
        residuals = np.hstack([scatter.cross - scores @ right, right])
        root = self._root(scatter.rest + residuals.mT @ residuals)
        triangle = bartlett(self.prior.dof + scatter.dof, root.shape[1], chains, rng)
        noise = solve_triangular(triangle.mT, rng.standard_normal(right.mT.shape), lower=False)
        right = right + inverse.mT @ (root @ noise).mT
        pull = _solved(root, triangle, right)

        left, logs = left.copy(), logs.copy()
        _trade(left, right, pull, logs, scatter.width, rng)
        gram, targets = right @ pull, scatter.cross @ pull
        _move_scales(scatter, left, logs, gram, targets, rng)

        scales = np.exp(logs / 2)[:, None]
        strengths, turn = np.linalg.eigh(gram * scales * scales.mT)
        precision = 1 + scatter.values[..., None] * np.maximum(strengths, 0)[:, None]
        expected = (deviations * targets * scales @ turn / precision) @ turn.mT * scales
        fresh = rng.standard_normal(left.shape) / np.sqrt(precision) @ turn.mT * scales
        # Overrelaxation speeds the slow turning of the weakest component.
        left = expected - _OVERSHOOT * (left - expected) + np.sqrt(1 - _OVERSHOOT**2) * fresh
        if self.has_ridge:
            missed = (cross - deviations * left @ right) * np.sqrt(inflation)[..., None]
            missed = missed @ solve_triangular(root.mT, triangle, lower=False)
            ridge_logs = _moved_ridge(given, ridge_logs, missed, rng)
        left, expected = (scatter.axes @ (self._stretch * x) for x in (left, expected))
        if depth < scatter.width:  # off the axes, it keeps its prior
            fresh = rng.standard_normal(left.shape) * scales
            left += fresh - scatter.axes @ (scatter.axes.mT @ fresh)
        logs = np.hstack([logs, ridge_logs])
        return Draw(left, right, expected, logs, root, triangle, pull, left, right)

    def _root(self, residuals: Array) -> Array:
        return np.linalg.cholesky(residuals + self.prior_matrix)

    def log_variances(self, scatter: Scatter, count: int, rng: np.random.Generator) -> Array:
        """Draw the full-rank scale from its marginal, on a grid that closes in on its mass."""
        n_targets, rows = scatter.cross.shape[2], np.arange(len(scatter.values))
        low, high = (np.full(len(rows), end - np.log(scatter.width)) for end in LOG_RANGE)
        for _ in range(_ZOOMS):
            step = (high - low) / _FINE
            logs = low[:, None] + step[:, None] * (np.arange(_FINE) + 0.5)
            matrices = residual_scatter(scatter, logs) + self.prior_matrix
            power = (self.prior.dof + scatter.dof + n_targets - 1) / 2
            density = _log_prior_and_volume(scatter, logs)
            density -= power * np.linalg.slogdet(matrices).logabsdet
            density -= density.max(axis=1, keepdims=True)
            held = density > -_NEGLIGIBLE
            if held.sum(axis=1).min() > _FINE // 3:
                break
            low = logs[rows, held.argmax(axis=1)] - step
            high = logs[rows, _FINE - 1 - held[:, ::-1].argmax(axis=1)] + step
        masses = np.exp(density).cumsum(axis=1)
        cells = np.sum(masses < masses[:, -1:] * rng.random((count, 1)), axis=1)
        return np.asarray(logs[:, 0] + step * (cells + rng.random(count) - 0.5))


def separate_ridges(scatter: Scatter, weights: Array) -> tuple[Array, Array]:
    """Return the best scale for each score of `y` alone, and the sum of squares that it leaves."""
    logs = np.linspace(*LOG_RANGE, _FINE)[None] - np.log(scatter.width)
    cross = (scatter.cross[0] @ weights) ** 2
    rest = np.sum(scatter.rest[0] @ weights * weights, axis=0)
    squares = rest + 1 / (1 + np.exp(logs.T) * scatter.values) @ cross
    squares = np.maximum(squares, _LEAST_LEVEL * scatter.dof * np.sum(weights**2, axis=0))
    evidence = (_log_prior(logs, scatter.width) + log_volume(scatter, logs)).T
    best = np.argmax(evidence - scatter.dof / 2 * np.log(squares), axis=0)
    return logs[0, best], squares[best, np.arange(len(best))]


def root_mean_squares(stats: RowStats, width: int, skipped: int) -> Array:
    """Return that of each slope, (column, target), under a ridge prior for each target alone.

    So many leading axes of `x` are `skipped`: they have no part in the slopes.
    """
    scores, deviations, axes = np.linalg.svd(stats.root[:, :width], full_matrices=False)
    cross, dof = scores.T @ stats.root[:, width:], max(stats.count - 1 - skipped, 1)
    rest = np.sum((stats.root[:, width:] - scores @ cross) ** 2, axis=0)
    off_axes = np.maximum(1 - np.sum(axes**2, axis=0), 0)[:, None] * (len(axes) < width)
    deviations, axes, cross = deviations[skipped:], axes[skipped:], cross[skipped:]
    logs = np.linspace(*LOG_RANGE, _FINE)[:, None] - np.log(width)
    shrinkage = 1 / (1 + np.exp(logs) * deviations**2)
    noise = np.maximum((rest + shrinkage @ cross**2) / dof, np.finfo(float).tiny)
    volume = np.log(shrinkage).sum(axis=1, keepdims=True) / 2
    chances = scipy.special.softmax(_log_prior(logs, width) + volume - dof / 2 * np.log(noise), 0)
    mean = axes.T @ (deviations[:, None] * cross * (shrinkage.T @ (chances * np.exp(logs))))
    variance = ((axes**2).T @ shrinkage.T + off_axes) @ (chances * np.exp(logs) * noise)
    return np.asarray(np.sqrt(mean**2 + variance))


def _mean_on_axes(scatter: Scatter, state: Draw, left: Array, weights: Array) -> Array:
    """The mean of the whole slopes times `weights`, if their low-rank part has this `left`."""
    low = scatter.axes.mT @ left @ (state.right @ weights)
    missed = scatter.cross @ weights - np.sqrt(scatter.values)[..., None] * low
    return np.asarray(low + _gain(scatter, state.log_variances[:, -1:])[..., None] * missed)


def _identity(scatter: Scatter) -> Array:
    return np.eye(scatter.cross.shape[2])


def _gain(scatter: Scatter, logs: Array) -> Array:
    """What turns `cross` into the mean slopes, for one scale in each row of `logs`."""
    return np.asarray(np.sqrt(scatter.values) / (scatter.values + np.exp(-logs)))


def residual_scatter(scatter: Scatter, logs: Array) -> Array:
    """The scatter of `y` with the slopes integrated out, for each table and each of its `logs`."""
    shrinkage = 1 / (1 + np.exp(logs)[..., None] * scatter.values[:, None])
    cross = scatter.cross[:, None]
    return np.asarray(scatter.rest[:, None] + (cross.mT * shrinkage[..., None, :]) @ cross)


def _log_prior(logs: Array, width: int) -> Array:
    shifted = logs + np.log(width)
    return np.asarray(shifted / 2 - np.logaddexp(0, shifted))


def log_volume(scatter: Scatter, logs: Array) -> Array:
    """What integrating one target's slopes out adds to the log evidence, for each of `logs`."""
    return np.asarray(-np.log1p(np.exp(logs)[..., None] * scatter.values[:, None]).sum(axis=-1) / 2)


def _log_prior_and_volume(scatter: Scatter, logs: Array) -> Array:
    volume = scatter.cross.shape[2] * log_volume(scatter, logs)
    return np.asarray(_log_prior(logs, scatter.width) + volume)


def _windows(logs: Array, least: float, rng: np.random.Generator) -> Array:
    """Return the choices of a Gibbs step: a grid, with each of `logs` at a random place in it."""
    offsets = np.arange(_WINDOW) - rng.integers(_WINDOW, size=(*logs.shape, 1))
    return np.asarray(logs[..., None] + offsets * np.exp(rng.uniform(least, 0.5, (*logs.shape, 1))))


def _moved_ridge(scatter: Scatter, logs: Array, missed: Array, rng: np.random.Generator) -> Array:
    """Draw the ridge part's scale, given what the rest has `missed`, in units of the noise."""
    window = _windows(logs[:, 0], -np.log(missed[0].size) / 2, rng)
    inflation = 1 + np.exp(window)[..., None] * scatter.values[:, None]
    chances = _log_prior_and_volume(scatter, window) + rng.gumbel(size=window.shape)
    chances -= np.matvec(1 / inflation, np.sum(missed**2, axis=2)) / 2
    return np.take_along_axis(window, chances.argmax(axis=1, keepdims=True), axis=1)


def _solved(root: Array, triangle: Array, right: Array) -> Array:
    """The noise's precision times ``right.T``."""
    inner = triangle @ (triangle.mT @ solve_triangular(root, right.mT))
    return solve_triangular(root.mT, inner, lower=False)


def _trade(
    left: Array, right: Array, pull: Array, logs: Array, width: int, rng: np.random.Generator
) -> None:
    """Shear and rescale the factors in place. Their product stays, so only the priors object."""
    chains, rank, n_targets = right.shape
    takers, givers = rng.permutation(rank)[: rank // 2 * 2].reshape(2, -1)
    norms, tightness = np.vecdot(right, pull.mT), np.exp(-logs[:, takers])
    precision = tightness * np.sum(left[..., givers] ** 2, axis=1) + norms[:, takers]
    amounts = np.vecdot(right[:, givers], pull.mT[:, takers])
    amounts -= tightness * np.sum(left[..., takers] * left[..., givers], axis=1)
    amounts = (amounts + np.sqrt(precision) * rng.standard_normal(amounts.shape)) / precision
    left[..., takers] += amounts[:, None] * left[..., givers]
    right[:, givers] -= amounts[..., None] * right[:, takers]
    pull[..., givers] -= amounts[:, None] * pull[..., takers]

    growth = np.log(rng.chisquare(n_targets, (chains, rank)) / np.vecdot(right, pull.mT))
    gain = _log_prior(logs - growth, width) - _log_prior(logs, width)
    growth *= accepts(gain, rng)
    logs -= growth
    left /= np.exp(growth / 2)[:, None]
    right *= np.exp(growth / 2)[..., None]
    pull *= np.exp(growth / 2)[:, None]


def _move_scales(
    scatter: Scatter,
    left: Array,
    logs: Array,
    gram: Array,
    targets: Array,
    rng: np.random.Generator,
) -> None:
    """Draw each scale in place with its column of `left` integrated out, and carry that along."""
    deviations, rows = np.sqrt(scatter.values), np.arange(len(left))
    windows = _windows(logs.T, -2, rng)
    chances = _log_prior(windows, scatter.width) + rng.gumbel(size=windows.shape)
    for k, (window, chance) in enumerate(zip(windows, chances, strict=True)):
        norm = gram[:, k, k, None]
        data = norm * scatter.values
        target = targets[..., k] - deviations * (np.matvec(left, gram[:, k]) - norm * left[..., k])
        inflation = 1 + np.exp(window)[..., None] * data[:, None]
        misfit = np.log(inflation).sum(axis=2) + np.matvec(1 / inflation, target**2 / norm)
        chosen = window[rows, np.argmax(chance - misfit / 2, axis=1)]
        before, after = (data + np.exp(-x)[:, None] for x in (logs[:, k], chosen))
        shift = deviations * target
        left[..., k] = shift / after + (left[..., k] - shift / before) * np.sqrt(before / after)
        logs[:, k] = chosen
