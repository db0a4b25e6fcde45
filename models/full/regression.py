"""The regression of `y` on `x`: independent draws at full rank, and a Gibbs step below it.

At full rank, each row of ``w`` is ``N(0, scale**2 * noise)``. Below it, ``w = left @ right``, each
row of ``right`` is ``N(0, noise)``, and each column of ``left`` is Normal with a scale of its own.
That takes more rows than columns.
A scale is half-Cauchy, with the width at which independent columns would explain half of `y`.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from conjmc.arrays import Array
from conjmc.dense import solve_triangular
from conjmc.models.full.covariance import Prior, Scatter, bartlett, most_evidence

# Of the log of the signal's variance over the noise's. The prior has 1e-5 of its mass outside.
_LOG_RANGE = (-24.0, 36.0)
_COARSE, _FINE, _ZOOMS, _NEGLIGIBLE = 31, 96, 3, 18.0
_WINDOW = 8  # values of a scale, among which a Gibbs step chooses
_OVERSHOOT = 0.7
_STRETCHES = (0, -0.25, -0.5)  # from a ridge prior to Zellner's


@dataclass(frozen=True)
class Draw:
    """Draws along the first axis.

    Attributes
    ----------
    left, right
        ``w`` is their product.
    expected
        The mean of `left` given the rest, which has less Monte Carlo error.
    log_variances
        The logs of the squared scales.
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

    def noise_root(self) -> Array:
        """Return R, where ``R @ R.T`` is the noise's covariance."""
        return solve_triangular(self.triangle, self.scatter_root.mT).mT

    def precision_root(self) -> Array:
        return solve_triangular(self.scatter_root.mT, self.triangle, lower=False)


@dataclass(frozen=True)
class Ridge:
    """The `prior` of the noise, and the scale of full-rank slopes that has the most evidence.

    Below full rank, the prior of ``left`` may be `stretched` along each axis of the one table of
    `x`, towards one that no mixing of the columns changes.
    """

    prior: Prior
    log_variance: float
    stretch: Array | float = 1.0

    @classmethod
    def of(cls, scatter: Scatter) -> "Ridge":
        """From one table."""
        n_targets = scatter.cross.shape[2]
        logs = np.linspace(*_LOG_RANGE, _COARSE)[None] - np.log(scatter.width)
        for _ in range(2):
            values = [np.linalg.eigvalsh(_residuals(scatter, x[None, None])[0, 0]) for x in logs[0]]
            offsets = _log_prior_and_volume(scatter, logs)[0]
            prior, best = most_evidence(np.maximum(values, 0), scatter.dof, n_targets, offsets)
            found, step = logs[0, best], logs[0, 1] - logs[0, 0]
            logs = found + np.linspace(-step, step, 9)[None]
        return cls(prior, float(found))

    def stretched(self, scatter: Scatter, rank: int, floor: float) -> "Ridge":
        """Return it with the stretch that has the most evidence along the leading directions.

        That is a power of the spread of `x` along each axis, whose scatter counts `floor` more.
        """
        slopes, whitener = self.whitened_fit(scatter)
        turn = np.linalg.svd(np.sqrt(scatter.values)[..., None] * slopes)[2][:, :rank].mT
        targets = (scatter.cross @ whitener @ turn)[0]
        logs = np.linspace(*_LOG_RANGE, 4 * _FINE)[:, None] - np.log(scatter.width)

        def evidence(stretch: Array) -> float:
            spread = 1 + np.exp(logs) * stretch**2 * scatter.values
            misfit = np.log(spread).sum(axis=1, keepdims=True) + (1 / spread) @ targets**2
            return float(
                scipy.special.logsumexp(_log_prior(logs, scatter.width) - misfit / 2, 0).sum()
            )

        variances = (scatter.values + floor) / scatter.dof
        return replace(self, stretch=max((variances**x for x in _STRETCHES), key=evidence))

    def whitened_fit(self, scatter: Scatter) -> tuple[Array, Array]:
        """Return the slopes on the axes of `x`, of `y` in units of its noise, and those units."""
        logs = np.full((len(scatter.values), 1), self.log_variance)
        whitener = solve_triangular(self._root(_residuals(scatter, logs)[:, 0]), _identity(scatter))
        whitener = whitener.mT * np.sqrt(self.prior.dof + scatter.dof)
        return _gain(scatter, logs)[..., None] * scatter.cross @ whitener, whitener

    def independent(self, scatter: Scatter, log_variances: Array, rng: np.random.Generator) -> Draw:
        """Draw at full rank given each of some scales: all from one table, or one from each."""
        logs, count = log_variances[:, None], len(log_variances)
        root = self._root(_residuals(scatter, logs)[:, 0])
        triangle = bartlett(self.prior.dof + scatter.dof, root.shape[1], count, rng)
        noise = rng.standard_normal((count, scatter.width, root.shape[1]))
        noise = np.exp(logs / 2)[..., None] * noise @ solve_triangular(triangle, root.mT)
        shrinkage = (1 + np.exp(logs) * scatter.values)[..., None] ** -0.5
        expected = scatter.axes @ (_gain(scatter, logs)[..., None] * scatter.cross)
        along = scatter.axes.mT @ noise
        left = expected + scatter.axes @ (shrinkage * along)
        if along.shape[1] < scatter.width:  # off the axes, the slopes keep their prior
            left += noise - scatter.axes @ along
        right = np.tile(_identity(scatter), (count, 1, 1))
        return Draw(left, right, expected, logs, root, triangle, _solved(root, triangle, right))

    def start(self, scatter: Scatter, rank: int, chains: int, rng: np.random.Generator) -> Draw:
        """Return each chain's first state: the leading directions of the fit, under noise."""
        slopes, _ = self.whitened_fit(scatter)
        fitted = np.sqrt(scatter.values)[..., None] * slopes
        fitted = fitted + rng.standard_normal((chains, *fitted.shape[1:]))
        left = slopes @ np.linalg.svd(fitted)[2][:, :rank].mT / self._stretch
        logs = np.log(np.mean(left**2, axis=1) + np.exp(self.log_variance))
        return self._step(scatter, left, logs, rng)

    def step(self, scatter: Scatter, last: Draw, rng: np.random.Generator) -> Draw:
        """Return the next state of each chain."""
        left = scatter.axes.mT @ last.left / self._stretch
        return self._step(scatter, left, last.log_variances, rng)

    @property
    def _stretch(self) -> Array:
        return np.atleast_1d(self.stretch)[..., None]

    def _step(self, scatter: Scatter, left: Array, logs: Array, rng: np.random.Generator) -> Draw:
        """`left` is on the axes of `x`, less the stretch."""
        scatter = replace(scatter, values=scatter.values * self.stretch**2)
        deviations, (chains, _, rank) = np.sqrt(scatter.values)[..., None], left.shape
        scores = deviations * left
        inverse = np.linalg.inv(np.linalg.cholesky(scores.mT @ scores + np.eye(rank)))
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
        left, expected = (scatter.axes @ (self._stretch * x) for x in (left, expected))
        return Draw(left, right, expected, logs, root, triangle, pull)

    def _root(self, residuals: Array) -> Array:
        return np.linalg.cholesky(residuals + self.prior.scale * np.eye(residuals.shape[-1]))

    def log_variances(self, scatter: Scatter, count: int, rng: np.random.Generator) -> Array:
        """Draw the full-rank scale from its marginal, on a grid that closes in on its mass."""
        n_targets, rows = scatter.cross.shape[2], np.arange(len(scatter.values))
        low, high = (np.full(len(rows), end - np.log(scatter.width)) for end in _LOG_RANGE)
        for _ in range(_ZOOMS):
            step = (high - low) / _FINE
            logs = low[:, None] + step[:, None] * (np.arange(_FINE) + 0.5)
            matrices = _residuals(scatter, logs) + self.prior.scale * np.eye(n_targets)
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


def _identity(scatter: Scatter) -> Array:
    return np.eye(scatter.cross.shape[2])


def _gain(scatter: Scatter, logs: Array) -> Array:
    """What turns `cross` into the mean slopes, for one scale in each row of `logs`."""
    return np.asarray(np.sqrt(scatter.values) / (scatter.values + np.exp(-logs)))


def _residuals(scatter: Scatter, logs: Array) -> Array:
    """The scatter of `y` with the slopes integrated out, for each table and each of its `logs`."""
    shrinkage = 1 / (1 + np.exp(logs)[..., None] * scatter.values[:, None])
    cross = scatter.cross[:, None]
    return np.asarray(scatter.rest[:, None] + (cross.mT * shrinkage[..., None, :]) @ cross)


def _log_prior(logs: Array, width: int) -> Array:
    shifted = logs + np.log(width)
    return np.asarray(shifted / 2 - np.logaddexp(0, shifted))


def _log_prior_and_volume(scatter: Scatter, logs: Array) -> Array:
    volume = np.log1p(np.exp(logs)[..., None] * scatter.values[:, None]).sum(axis=-1)
    return np.asarray(_log_prior(logs, scatter.width) - scatter.cross.shape[2] / 2 * volume)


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
    growth *= gain > -rng.standard_exponential(gain.shape)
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
    chains, _, rank = left.shape
    deviations, rows = np.sqrt(scatter.values), np.arange(chains)
    # Evenly spaced values, among which the present one has a random place, make a Gibbs step.
    offsets = np.arange(_WINDOW) - rng.integers(_WINDOW, size=(rank, chains, 1))
    offsets = offsets * np.exp(rng.uniform(-2, 0.5, (rank, chains, 1)))
    windows = logs.T[..., None] + offsets
    chances = _log_prior(windows, scatter.width) + rng.gumbel(size=windows.shape)
    for k, (window, chance) in enumerate(zip(windows, chances, strict=True)):
        own = gram[:, k, k, None]
        data = own * scatter.values
        target = targets[..., k] - deviations * (np.matvec(left, gram[:, k]) - own * left[..., k])
        spread = 1 + np.exp(window)[..., None] * data[:, None]
        misfit = np.log(spread).sum(axis=2) + np.matvec(1 / spread, target**2 / own)
        chosen = window[rows, np.argmax(chance - misfit / 2, axis=1)]
        before, after = (data + np.exp(-x)[:, None] for x in (logs[:, k], chosen))
        shift = deviations * target
        left[..., k] = shift / after + (left[..., k] - shift / before) * np.sqrt(before / after)
        logs[:, k] = chosen
