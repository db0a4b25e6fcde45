"""The Beta family."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from conjmc.families.base import Family, Frozen, Message
from conjmc.numerics.arrays import Array, broadcast, compact

_MOST_FACTORS = 8  # for each element: `betaln` takes as long as about twenty logarithms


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
        return broadcast(values, self.alpha.shape)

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


@dataclass(frozen=True)
class RisingFactorials:
    """The evidence of whole-number messages to Betas that all have the same prior.

    B(a + k, b + m) / B(a, b) is a product of the factors a + j, b + j and 1 / (a + b + j). With
    small counts few of those differ, and a logarithm of each is far quicker than `betaln`.
    `powers` has, for the three kinds, the number of elements that have the factor j.
    """

    powers: tuple[Array, ...]

    @classmethod
    def of(cls, message: Message) -> Self | None:
        """None unless the counts are whole, and small for their number."""
        kept, lost = message.log.ravel(), message.log_complement.ravel()
        counts = np.stack([kept, lost, kept + lost])
        is_small = kept.size and counts.max(1).sum() <= _MOST_FACTORS * kept.size
        if not (is_small and np.all((counts >= 0) & (counts == np.rint(counts)))):
            return None
        return cls(tuple(len(x) - np.bincount(x).cumsum()[:-1] * 1.0 for x in counts.astype(int)))

    @property
    def length(self) -> int:
        return len(self.powers[-1])

    def log_evidence(self, alpha: Array, beta: Array) -> tuple[Array, Array]:
        """The sum over the elements for each of a vector of priors, and the size of its terms."""
        kept, lost, both = (
            powers @ np.log(np.arange(len(powers))[:, None] + start)
            for powers, start in zip(self.powers, (alpha, beta, alpha + beta), strict=True)
        )
        size = np.abs(kept) + np.abs(lost) + np.abs(both)
        return np.where((alpha > 0) & (beta > 0), kept + lost - both, -np.inf), size
