"""A softmax regression on principal scores, and the prior of its slopes that has most evidence.

Slopes are laid out as (chain, class, axis), and sum to zero over the classes. The last axis is the
intercept's.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy

from conjmc.numerics.arrays import Array
from conjmc.numerics.dense import solve_triangular

_INTERCEPT_SD = 5.0
# The Normal prior of the log of the logits' sd, which keeps separable classes' slopes finite.
_LOG_SCALE, _LOG_SCALE_SD = 1.0, 1.5
_ROUNDS, _SETTLED, _MODE_STEPS = 40, 0.01, 25


@dataclass(frozen=True)
class SoftmaxPosterior:
    """The posterior of the slopes, which is log-concave.

    Attributes
    ----------
    design : ndarray, shape (axis, row)
        Uncorrelated scores of variance 1, and then ones.
    classes : ndarray, shape (class, row)
        Whether each row is of each class.
    sd : ndarray, shape (axis,)
        Of the slopes' zero-sum Normal prior.
    weights : ndarray, shape (chain, row), optional
        Zero for a row that a chain leaves out, and else 1.
    """

    design: Array
    classes: Array
    sd: Array
    weights: Array | None = None

    def probabilities(self, slopes: Array) -> Array:
        """Return (chain, class, row)."""
        odds = np.exp(logits := self._logits(slopes), out=logits)
        odds /= odds.sum(axis=1, keepdims=True)
        return np.asarray(odds)

    def by_draw(self, slopes: Array) -> Iterator[Array]:
        """Yield the probabilities of many draws in turn, as together they may not fit in memory."""
        return (self.probabilities(one[None])[0] for one in slopes)

    def logp(self, slopes: Array) -> Array:
        """Return each chain's log density, up to a constant."""
        logits = self._logits(slopes)
        by_row = np.sum(logits * self.classes, axis=1)
        by_row -= np.log(np.exp(logits, out=logits).sum(axis=1))
        total = by_row.sum(axis=1) if self.weights is None else np.vecdot(by_row, self.weights)
        return np.asarray(total - np.sum((slopes / self.sd) ** 2, axis=(1, 2)) / 2)

    def gradient(self, slopes: Array) -> Array:
        errors = self.probabilities(slopes)
        errors -= self.classes
        if self.weights is not None:
            errors *= self.weights[:, None]
        pull = errors.reshape(-1, errors.shape[2]) @ self.design.T
        return np.asarray(-pull.reshape(slopes.shape) - slopes / self.sd**2)

    def whitener(self, slopes: Array) -> "Whitener":
        """Return that of the mean curvature at these slopes, taken class by class."""
        count = len(self.classes)
        # With this factor, the blocks are exact for two classes, and for equal probabilities.
        weights = sum(p * (1 - p) for p in self.by_draw(slopes)) * count / (count - 1) / len(slopes)
        roots = np.empty((count, len(self.sd), len(self.sd)))
        for root, scales in zip(roots, np.sqrt(weights), strict=True):
            rows = self.design * scales
            factor = np.linalg.cholesky(rows @ rows.T + np.diag(self.sd**-2))
            root[:] = solve_triangular(factor, np.eye(len(factor)))
        return Whitener(roots)

    def mode(self, start: Array, whitener: "Whitener") -> Array:
        """Return slopes near the most probable ones, for one chain."""

        def cost(noise: Array) -> tuple[float, Array]:
            slopes = start + whitener.slopes(noise.reshape(start.shape))
            return -self.logp(slopes)[0], -whitener.pulled_back(self.gradient(slopes)).ravel()

        options = {"maxiter": _MODE_STEPS, "gtol": 1e-3}
        best = scipy.optimize.minimize(
            cost, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
        )
        return np.asarray(start + whitener.slopes(best.x.reshape(start.shape)))

    @functools.cached_property
    def single(self) -> "SoftmaxPosterior":
        """The same in single precision, which is enough to steer a sampler."""
        arrays = self.design, self.classes, self.sd
        design, classes, sd = (x.astype(np.float32) for x in arrays)
        return SoftmaxPosterior(design, classes, sd, self.weights)

    def _logits(self, slopes: Array) -> Array:
        logits = slopes.reshape(-1, len(self.design)) @ self.design
        logits = logits.reshape(*slopes.shape[:2], -1)
        logits -= logits.max(axis=1, keepdims=True)
        return np.asarray(logits)


@dataclass(frozen=True)
class Whitener:
    """A linear map from standard normal noise to slopes with about the posterior's covariance."""

    roots: Array  # (class, noise, axis)

    def slopes(self, noise: Array) -> Array:
        free = (noise.swapaxes(0, 1) @ self.roots).swapaxes(0, 1)
        return np.asarray(free - free.mean(axis=1, keepdims=True))

    def pulled_back(self, gradient: Array) -> Array:
        """Return the gradient in the noise, from one in the slopes, which sums to zero too."""
        return np.asarray((gradient.swapaxes(0, 1) @ self.roots.mT).swapaxes(0, 1))


def of_most_evidence(
    scores: Array, variances: Array, classes: Array
) -> tuple[SoftmaxPosterior, Array]:
    """Return the posterior under the best ridge prior, and about its mode.

    The `scores` have been divided by the roots of their `variances`. The prior's scale follows
    MacKay's updates for the evidence in Laplace's approximation.
    """
    shares, n_free = np.sqrt(variances / variances.sum()), len(classes) - 1

    def prior_sd(log_scale: float) -> Array:
        # Classes that lie far apart need large intercepts too.
        return np.append(np.exp(log_scale) * shares, np.hypot(_INTERCEPT_SD, np.exp(log_scale)))

    def cost(log_scale: float, determined: float, squares: float) -> float:
        surprise = ((log_scale - _LOG_SCALE) / _LOG_SCALE_SD) ** 2
        return float(determined * log_scale + (squares * np.exp(-2 * log_scale) + surprise) / 2)

    log_scale, design = _LOG_SCALE, np.vstack([scores.T, np.ones(len(scores))])
    posterior = SoftmaxPosterior(design, classes, prior_sd(log_scale))
    slopes = np.zeros((1, len(classes), len(design)))
    slopes = posterior.mode(slopes, posterior.whitener(slopes))
    for _ in range(_ROUNDS):
        whitener = posterior.whitener(slopes)
        slopes = posterior.mode(slopes, whitener)
        left = np.sum(whitener.roots**2, axis=1).mean(axis=0) / posterior.sd**2
        found = n_free * np.sum(1 - left[:-1]), np.sum((slopes[..., :-1] / shares) ** 2)
        last, bounds = log_scale, (log_scale - 1, log_scale + 1)
        log_scale = scipy.optimize.minimize_scalar(cost, bounds=bounds, args=found).x
        posterior = replace(posterior, sd=prior_sd(log_scale))
        if abs(log_scale - last) < _SETTLED:
            break
    return posterior, slopes
