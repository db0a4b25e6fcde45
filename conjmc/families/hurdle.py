"""The distribution of a value that is either 0 or positive."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conjmc.families.base import Frozen
from conjmc.families.fixed import reshaped
from conjmc.families.numerical import Numerical, batch_shape, brief, with_ends
from conjmc.numerics.arrays import Array, Shape


@dataclass(frozen=True, repr=False)
class Hurdle(Numerical):
    """0 with probability `1 - psi`, and otherwise a draw of `positive`. The two have one shape.

    As in PyMC, `pdf` and `logpdf` give that probability at 0, and a density elsewhere.
    """

    psi: Array
    positive: Frozen

    def __repr__(self) -> str:
        psi, median = brief(self.psi), brief(self.positive.median())
        return f"<hurdle distribution: above 0 with probability {psi}, and then median {median}>"

    def mean(self) -> Array:
        return self._times_psi(self.positive.mean())

    def var(self) -> Array:
        mean, variance = self.positive.mean(), self.positive.var()
        return self._times_psi(variance + (1 - self.psi) * np.where(self.psi < 1, mean, 0) ** 2)

    def cdf(self, x: ArrayLike) -> Array:
        below = 1 - self.psi + self.psi * self.positive.cdf(x)
        return np.where(np.less(x, 0), 0, below)[()]

    def sf(self, x: ArrayLike) -> Array:
        return np.where(np.less(x, 0), 1, self.psi * self.positive.sf(x))[()]

    def pdf(self, x: ArrayLike) -> Array:
        return np.exp(self.logpdf(x))

    def logpdf(self, x: ArrayLike) -> Array:
        is_zero = np.equal(x, 0)
        with np.errstate(divide="ignore"):
            above = np.log(self.psi) + self.positive.logpdf(np.where(is_zero, 1, x))
            return np.where(is_zero, np.log1p(-self.psi), above)[()]

    def ppf(self, q: ArrayLike) -> Array:
        q = np.asarray(q, dtype=float) + np.zeros(self.psi.shape)
        return with_ends(self._quantile, q, 0.0, np.where(self.psi > 0, np.inf, 0))

    def rvs(self, size: int | Shape | None = None, random_state: Any = None) -> Array:
        rng = np.random.default_rng(random_state)
        shape = batch_shape(size, self.psi.shape)
        with np.errstate(over="ignore"):
            draws = self.positive.rvs(size=shape, random_state=rng)
        return np.where(rng.random(shape) < self.psi, draws, 0)[()]

    def moved(self, move: Callable[[Array], Array], shape: Shape) -> "Hurdle":
        psi = np.array(move(np.broadcast_to(self.psi, shape)))
        return Hurdle(psi, reshaped(self.positive, move, shape))

    def _quantile(self, q: Array) -> Array:
        excess = q - (1 - self.psi)
        share = np.divide(excess, self.psi, out=np.full(q.shape, 0.5), where=excess > 0)
        return np.where(excess > 0, self.positive.ppf(share), 0)

    def _times_psi(self, moment: Array) -> Array:
        """A part that never occurs adds nothing, even if it has no moments."""
        return np.asarray(self.psi * np.where(self.psi > 0, moment, 0))[()]
