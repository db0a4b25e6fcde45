"""Predicts targets and scores from the observed cells of new rows."""

from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.models.estimators.algebra.gaussian import Gaussian
from conjmc.numerics.arrays import Array, evenly_spaced, spans


@dataclass(frozen=True)
class LinearPrediction:
    """A linear prediction: the mean ``row @ weights + intercept``, and a residual `variance`."""

    given: Gaussian
    weights: Array
    intercept: Array
    variance: Array

    @classmethod
    def of(
        cls, given: Gaussian, mean: Array, covariances: Array, variance: Array
    ) -> "LinearPrediction":
        """Regress quantities on the columns, given their moments and `covariances` with those."""
        weights = given.weights(covariances)
        left = np.maximum(variance - np.sum(weights * covariances, axis=0), 0)
        return cls(given, weights, mean - given.mean @ weights, left)

    def mean(self, table: Array) -> Array:
        means = table @ self.weights + self.intercept
        if np.isnan(means.sum()):  # a gap shows in the product, which spares a pass over the table
            rows = np.flatnonzero(np.isnan(means).any(axis=1))
            means[rows] = self.given.filled(table[rows]) @ self.weights + self.intercept
        return np.asarray(means)

    def std(self, table: Array) -> Array:
        from_gaps = self.given.gap_variances(np.isnan(table), self.weights)
        return np.asarray(np.sqrt(self.variance + from_gaps))


@dataclass(frozen=True)
class Slopes:
    """Draws of ``y ~ N((x - centre) @ left @ right + level, noise_variance)``, along axis 0.

    `right` may be one matrix for all draws.
    """

    left: Array
    right: Array
    level: Array
    noise_variance: Array
    centre: Array

    def product(self) -> Array:
        """Return the draws of the slopes: (draw, target, column)."""
        return np.asarray((self.left @ self.right).mT)

    def thinned(self, most: int) -> "Slopes":
        if most >= len(self.level):
            return self
        kept = evenly_spaced(len(self.level), most)
        right = self.right[kept] if self.right.ndim == 3 else self.right
        return Slopes(
            self.left[kept], right, self.level[kept], self.noise_variance[kept], self.centre
        )

    def std(self, mean: LinearPrediction, table: Array, n_draws: int) -> Array:
        """Return the predictive standard deviation, which grows away from the rows seen."""
        draws = self.thinned(n_draws)
        left, right, level = draws.left, draws.right, draws.level[:, None]
        missing, noise = np.isnan(table), self.noise_variance.mean(axis=0)
        variances = noise + mean.given.gap_variances(missing, mean.weights)
        step = max(limits.CHUNK_MATRIX // (len(left) * sum(right.shape[-2:])), 1)
        for rows in spans(len(table), step):
            filled = mean.given.filled(table[rows])
            errors = (filled - self.centre) @ left @ right + level - mean.mean(filled)
            variances[rows] += np.mean(errors**2, axis=0)
        # The slopes' error also acts on what the gaps hide: give them their share of its average.
        from_slopes = np.maximum(mean.variance - noise, 0)
        return np.asarray(np.sqrt(variances + missing.mean(axis=1, keepdims=True) * from_slopes))
