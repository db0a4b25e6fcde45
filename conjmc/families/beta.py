"""The Beta family."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from conjmc.families.base import Family, Frozen, Message
from conjmc.numerics.arrays import Array, compact


@dataclass(frozen=True)
class Beta(Family):
    """Density proportional to x**(alpha - 1) * (1 - x)**(beta - 1)."""

    alpha: Array
    beta: Array

    def update(self, message: Message) -> "Beta":
        return Beta(self.alpha + message.log, self.beta + message.log_complement)

    def proper(self) -> Array:
        return np.asarray((self.alpha > 0) & (self.beta > 0))

    def log_normalizer(self) -> Array:
        values = scipy.special.betaln(compact(self.alpha), compact(self.beta))
        return np.broadcast_to(values, self.alpha.shape)

    def log_kernel(self, x: Array) -> Array:
        return np.asarray((self.alpha - 1) * np.log(x) + (self.beta - 1) * np.log1p(-x))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return rng.beta(self.alpha, self.beta, (count, *self.alpha.shape))

    def tempered(self) -> "Beta":
        floor = 1 + 1e-6 * (self.alpha + self.beta)  # 1 - x must keep its digits
        return Beta(self.alpha + floor, self.beta + floor)

    def marginals(self) -> Frozen:
        return scipy.stats.beta(self.alpha, self.beta)

    def parameters(self) -> dict[str, Any]:
        return {"family": "Beta", "alpha": self.alpha, "beta": self.beta}
