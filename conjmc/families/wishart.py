"""The Wishart family."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from conjmc.families.base import Family, Frozen, Message
from conjmc.numerics.arrays import Array
from conjmc.numerics.dense import bartlett_factors, inverse_cholesky


@dataclass(frozen=True)
class Wishart(Family):
    """Density proportional to det(x)**((nu - D - 1) / 2) * exp(-trace(scatter @ x) / 2).

    `scatter` is the inverse of PyMC's V.
    """

    requirement = "nu > p - 1, and a positive definite scale"

    nu: Array
    scatter: Array

    @property
    def width(self) -> int:
        return int(self.scatter.shape[-1])

    def update(self, message: Message) -> "Wishart":
        return Wishart(self.nu + 2 * message.log[..., 0, 0], self.scatter + 2 * message.decay)

    def proper(self) -> Array:
        return np.asarray(self.nu > self.width - 1)

    def log_normalizer(self) -> Array:
        log_det = self.width * np.log(2) - np.linalg.slogdet(self.scatter).logabsdet
        gammas = scipy.special.gammaln((self.nu[..., None] - np.arange(self.width)) / 2).sum(-1)
        return np.asarray(
            self.nu / 2 * log_det + gammas + self.width * (self.width - 1) / 4 * np.log(np.pi)
        )

    def log_kernel(self, x: Array) -> Array:
        log_det, trace = np.linalg.slogdet(x).logabsdet, (self.scatter * x).sum((-2, -1))
        return np.asarray(((self.nu - self.width - 1) * log_det - trace) / 2)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        degrees, batch = self.nu[..., None] - np.arange(self.width), self.scatter.shape[:-2]
        root = self._scale_root() @ bartlett_factors(degrees, (count, *batch), rng)
        return np.asarray(root @ root.mT)

    def tempered(self) -> "Wishart":
        return Wishart(self.nu + self.width + 2, self.scatter)

    def condition(self) -> Array:
        """The condition number, whatever the units."""
        sd = np.sqrt(np.diagonal(self.scatter, axis1=-2, axis2=-1))
        return np.asarray(np.linalg.cond(self.scatter / sd[..., None] / sd[..., None, :]))

    def scale(self) -> Array:
        root = self._scale_root()
        return np.asarray(root @ root.mT)

    def _scale_root(self) -> Array:
        return inverse_cholesky(self.scatter).mT

    def marginals(self) -> Frozen:
        from conjmc.families.extra import wishart_entry

        scale = self.scale()
        sd = np.sqrt(np.diagonal(scale, axis1=-2, axis2=-1))
        product = sd[..., :, None] * sd[..., None, :]
        correlation = np.where(np.eye(self.width, dtype=bool), 1, scale / product)
        return wishart_entry(self.nu[..., None, None], correlation, scale=product)

    def parameters(self) -> dict[str, Any]:
        return {"family": "Wishart", "nu": self.nu, "V": self.scale()}
