"""The update of the unknown precisions, which sees the data only through sums of squares."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conjmc.arrays import Array


@dataclass(frozen=True)
class PrecisionPrior:
    """Independent priors on u[1:]: Gamma(`shape`, `rate`), or else `log_density`, of log u.

    `log_density` maps (S, unknowns - 1) to the same shape, and is None if all are Gammas.
    """

    shape: Array
    rate: Array
    log_density: Callable[[Array], Array] | None

    def log_prior(self, logs: Array) -> Array:
        if self.log_density is None:
            return np.asarray(self.shape * logs - self.rate * np.exp(logs))
        return self.log_density(logs)

    def log_conditional(self, logs: Array, tallies: Array, squares: Array) -> Array:
        return np.asarray(
            self.log_prior(logs) + (tallies[1:] * logs - squares[:, 1:] * np.exp(logs)) / 2
        )

    def update(self, u: Array, tallies: Array, squares: Array, rng: np.random.Generator) -> Array:
        shape, rate = self.shape + tallies[1:] / 2, self.rate + squares[:, 1:] / 2
        updated = u.copy()
        if self.log_density is None:
            updated[:, 1:] = np.maximum(rng.standard_gamma(shape, rate.shape) / rate, 1e-300)
            return updated
        # A random-walk step, for where the prior matters, then a leap to what the data alone
        # would draw. Neither proposal needs the other's outcome, so one call has both densities.
        now, bent = np.log(u[:, 1:]), np.maximum(shape, 0.5)
        rate = np.where(rate > 0, rate, 1)
        step = now + 2 * rng.standard_normal(now.shape) * np.exp(
            -2 * rng.random(now.shape)
        ) / np.sqrt(bent)
        leap = np.log(rng.standard_gamma(bent, now.shape) / rate)
        logs = np.stack([now, step, leap])
        heights = self.log_conditional(
            logs.reshape(-1, now.shape[1]), tallies, np.tile(squares, (3, 1))
        ).reshape(logs.shape)
        heights = np.where(np.isnan(heights), -np.inf, heights)
        ratios, slack = (
            heights - bent * logs + rate * np.exp(logs),
            rng.standard_exponential((2, *now.shape)),
        )
        stepped = heights[1] + slack[0] > heights[0]
        leapt = ratios[2] + slack[1] > np.where(stepped, ratios[1], ratios[0])
        updated[:, 1:] = np.exp(np.where(leapt, leap, np.where(stepped, step, now)))
        return updated
