"""The Dirichlet family."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from conjmc.families.base import Family, Frozen, Message
from conjmc.numerics.arrays import Array, compact


@dataclass(frozen=True)
class Dirichlet(Family):
    """Density proportional to prod(x**(a - 1)) over the last axis."""

    a: Array

    def update(self, message: Message) -> "Dirichlet":
        return Dirichlet(self.a + message.log)

    def proper(self) -> Array:
        return np.asarray(np.all(self.a > 0, axis=-1))

    def log_normalizer(self) -> Array:
        gammaln = scipy.special.gammaln
        each = np.broadcast_to(gammaln(compact(self.a)), self.a.shape)
        return np.asarray(each.sum(-1) - gammaln(self.a.sum(-1)))

    def log_kernel(self, x: Array) -> Array:
        return np.asarray(((self.a - 1) * np.log(x)).sum(-1))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        shape = (count, *self.a.shape)
        if np.all(self.a.max(-1) >= 1):
            weights = rng.standard_gamma(self.a, shape)
        else:
            # Every Gamma of a row could underflow. Gamma(a) is Gamma(a + 1) * U**(1 / a).
            logs = np.log(rng.standard_gamma(self.a + 1, shape))
            logs -= rng.standard_exponential(shape) / self.a
            weights = np.exp(logs - logs.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return weights

    def tempered(self) -> "Dirichlet":
        return Dirichlet(self.a + 1)

    def marginals(self) -> Frozen:
        return scipy.stats.beta(self.a, self.a.sum(-1, keepdims=True) - self.a)

    def parameters(self) -> dict[str, Any]:
        return {"family": "Dirichlet", "a": self.a}
