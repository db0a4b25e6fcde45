"""The Gamma family, and the inverse Gamma as the Gamma of a reciprocal."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from conjmc.families.base import TINY, Family, Frozen, Message
from conjmc.numerics.arrays import Array, broadcast, compact


@dataclass(frozen=True)
class Gamma(Family):
    """u has density proportional to u**(alpha - 1) * exp(-beta * u); x is u, or 1 / u."""

    alpha: Array
    beta: Array
    inverse: bool = False

    def rate(self, x: Array) -> Array:
        """u for a value of x, and x for a value of u."""
        return 1 / x if self.inverse else x

    def update(self, message: Message) -> "Gamma":
        return Gamma(self.alpha + message.log, self.beta + message.decay, self.inverse)

    def proper(self) -> Array:
        return np.asarray((self.alpha > 0) & (self.beta > 0))

    def log_normalizer(self) -> Array:
        alpha, beta = compact(self.alpha), compact(self.beta)
        values = scipy.special.gammaln(alpha) - alpha * np.log(beta)
        return broadcast(values, self.alpha.shape)

    def log_kernel(self, x: Array) -> Array:
        u = self.rate(x)
        return np.asarray((self.alpha + (1 if self.inverse else -1)) * np.log(u) - self.beta * u)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        u = rng.standard_gamma(self.alpha, (count, *self.alpha.shape))
        u /= self.beta
        # A vague prior puts mass below the smallest float; zero is outside the support.
        return self.rate(np.maximum(u, TINY, out=u))

    def tempered(self) -> "Gamma":
        return dataclasses.replace(self, alpha=self.alpha + 1)

    def marginals(self) -> Frozen:
        if self.inverse:
            return scipy.stats.invgamma(self.alpha, scale=self.beta)
        return scipy.stats.gamma(self.alpha, scale=1 / self.beta)

    def parameters(self) -> dict[str, Any]:
        family = "InverseGamma" if self.inverse else "Gamma"
        return {"family": family, "alpha": self.alpha, "beta": self.beta}
