"""Draws of loadings, offsets and noise, and what they imply if the noise is independent."""

from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.models.estimators.algebra.gaussian import Gaussian
from conjmc.models.estimators.algebra.prediction import Slopes
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array, evenly_spaced

_MOMENT_DRAWS = 2000
_LEAST_AXES = 64  # with so few columns, the predictive covariance is kept whole


@dataclass(frozen=True)
class FactorDraws:
    """Draws of the parameters of ``columns ~ N(loadings @ z + offset, noise_sd**2)``.

    A column without noise is a known constant; it is never conditioned on.
    """

    loadings: Array  # (draw, column, component)
    offset: Array  # (draw, column)
    noise_sd: Array  # (draw, column)

    def __getitem__(self, columns: slice | Array) -> "FactorDraws":
        return FactorDraws(
            self.loadings[:, columns], self.offset[:, columns], self.noise_sd[:, columns]
        )

    def informative(self) -> Array:
        """Tell which columns say something about the scores."""
        return np.asarray(self.noise_sd[0] > 0)

    def whitened(self) -> Array:
        """Return the loadings in units of the noise, and zero for a constant column."""
        return self.loadings / np.where(self.informative(), self.noise_sd, np.inf)[..., None]

    def covariance(self) -> Array:
        """Return the posterior mean of the columns' covariance."""
        summed = np.tensordot(self.loadings, self.loadings, axes=([0, 2], [0, 2]))
        return np.asarray(summed / len(self.offset) + np.diag(np.mean(self.noise_sd**2, axis=0)))

    def predictive(self) -> Gaussian:
        """Return the Gaussian that has the mean and covariance of a new row.

        Of many columns' covariance, what lies off the main axes is kept on the diagonal only.
        """
        count, width, n_components = self.loadings.shape
        most = np.clip(limits.CHUNK_DENSE // self.loadings[0].size, 100, _MOMENT_DRAWS)
        kept, informative = evenly_spaced(count, int(most)), self.informative()
        # A mean of equal numbers need not equal them.
        mean = np.where(informative, self.offset.mean(axis=0), self.offset[0])
        unit = np.where(informative, np.sqrt(np.mean(self.noise_sd**2, axis=0)), 1)
        draws = np.concatenate([self.loadings[kept], (self.offset[kept] - mean)[..., None]], axis=2)
        root = np.hstack(list(draws)) / (unit[:, None] * np.sqrt(len(kept)))
        basis = np.eye(width, max(_LEAST_AXES, 2 * n_components))[:, :width]
        if basis.shape[1] < width:
            basis = np.linalg.qr(root[:, : 2 * n_components + 2]).Q
            basis = np.linalg.qr(root @ (root.T @ basis)).Q
        along = basis.T @ root
        noise_sd = unit * np.sqrt(1 + np.sum((root - basis @ along) ** 2, axis=1)) * informative
        loadings = unit[:, None] * (basis @ np.linalg.qr(along.T, mode="r").T)
        return Gaussian.of_factors(mean, loadings, noise_sd)

    def score_root(self) -> Array:
        """Return R for each draw, where ``R.T @ R`` is the scores' covariance given the columns.

        That is never formed: at tiny noise it would lose the directions that the data pins down.
        """
        whitened = self.whitened()
        precision = np.eye(whitened.shape[-1]) + whitened.mT @ whitened
        return dense.inverse_cholesky(precision)

    def slopes(self, wanted: "FactorDraws") -> Slopes:
        """Return the draws of the regression of other columns on these."""
        root, centre = self.score_root(), self.offset.mean(axis=0)
        noise_sd = np.where(self.informative(), self.noise_sd, np.inf)
        left = self.whitened() @ root.mT / noise_sd[..., None]
        right = root @ wanted.loadings.mT
        level = wanted.offset + ((centre - self.offset)[:, None] @ left @ right)[:, 0]
        variance = np.sum(right**2, axis=1) + wanted.noise_sd**2
        if (n_targets := right.shape[2]) < right.shape[1]:
            left, right = left @ right, np.eye(n_targets)
        return Slopes(left, right, level, variance, centre)
