"""The predictive distribution of a row, and what its observed cells say about the others."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from conjmc.models.estimators.algebra import gaps
from conjmc.models.estimators.algebra.gaps import GapGroup
from conjmc.numerics.arrays import Array

_MOST_DENSE = 1500  # columns, for a precision matrix


@dataclass(frozen=True)
class Gaussian:
    """A multivariate Normal, by its principal axes.

    In units of `unit`, the variance is `variances` along the orthonormal `axes`, and else 1. A
    column whose unit is 0 is constant. A finite `dof` gives it the density of a Student-t.
    """

    mean: Array
    unit: Array
    axes: Array
    variances: Array
    dof: float = np.inf

    @classmethod
    def of_root(
        cls, mean: Array, unit: Array, basis: Array, root: Array, dof: float = np.inf
    ) -> "Gaussian":
        """Return the one whose covariance along the orthonormal `basis` is ``root @ root.T``."""
        turn, deviations, _ = np.linalg.svd(root, full_matrices=False)
        return cls(mean, unit, basis @ turn, deviations**2, dof)

    @classmethod
    def of_factors(cls, mean: Array, loadings: Array, noise_sd: Array) -> "Gaussian":
        """Return that of a factor model."""
        unit = np.where(noise_sd > 0, noise_sd, np.inf)
        axes, deviations, _ = np.linalg.svd(loadings / unit[:, None], full_matrices=False)
        return cls(mean, noise_sd, axes, 1 + deviations**2)

    def marginal(self, columns: slice) -> "Gaussian":
        """Return the distribution of some columns."""
        basis, coordinates = np.linalg.qr(self.axes[columns])
        shares, turn = np.linalg.eigh(coordinates @ coordinates.T)
        rest = turn * np.sqrt(np.maximum(1 - shares, 0))
        root = np.hstack([coordinates * np.sqrt(self.variances), rest])
        return self.of_root(self.mean[columns], self.unit[columns], basis, root, self.dof)

    def rescaled(self, varying: Array, origin: Array, scale: Array) -> "Gaussian":
        """Return that of ``origin + scale * row``, among columns that are not `varying`."""
        mean, unit = origin.copy(), np.zeros(len(origin))
        axes = np.zeros((len(origin), self.axes.shape[1]))
        mean[varying] += scale[varying] * self.mean
        unit[varying], axes[varying] = scale[varying] * self.unit, self.axes
        return replace(self, mean=mean, unit=unit, axes=axes)

    def covariance(self, rows: slice, columns: slice) -> Array:
        """Return a block of the covariance matrix."""
        numbers = np.arange(len(self.mean))
        block = (self.axes[rows] * (self.variances - 1)) @ self.axes[columns].T
        block += numbers[rows, None] == numbers[columns]
        return np.asarray(self.unit[rows, None] * block * self.unit[columns])

    def weights(self, covariances: Array) -> Array:
        """Return the slopes, on all columns, of quantities that have these covariances with them.

        What lies off the axes is Monte Carlo error, which many columns would add up.
        """
        along = self.axes.T @ (covariances * self._scale[:, None])
        return np.asarray(self.axes @ (along / self.variances[:, None]) * self._scale[:, None])

    def filled(self, table: Array) -> Array:
        """Return `table` with the conditional mean in each gap."""
        missing = np.isnan(table)
        whitened = self._whitened(table, missing)
        for block in self._blocks(missing):
            whitened[block.group.cells] = block.means(whitened[block.group.rows])
        return np.where(missing, self.mean + self.unit * whitened, table)

    def gap_variances(self, missing: Array, weights: Array | None = None) -> Array:
        """Return the conditional variance of each cell, or of each row's product with `weights`."""
        shape = missing.shape if weights is None else (len(missing), weights.shape[1])
        variances = np.zeros(shape)
        for block in self._blocks(missing):
            group = block.group
            if weights is None:
                variances[group.cells] = block.variances()[group.which]
            else:
                at_gaps = (weights * self.unit[:, None])[group.patterns]
                variances[group.rows] = np.sum(at_gaps * block.times(at_gaps), axis=1)[group.which]
        return np.maximum(variances * (self.unit**2 if weights is None else 1), 0)

    def drawn(self, table: Array, rng: np.random.Generator) -> Array:
        """Return `table` with a conditional draw in each gap."""
        noise = rng.standard_normal(table.shape)
        noise += (noise @ self.axes * (np.sqrt(self.variances) - 1)) @ self.axes.T
        noise *= self.unit
        return np.where(np.isnan(table), self.filled(table - noise) + noise, table)

    def log_density(self, table: Array) -> Array:
        """Return the log density of each row's observed cells, but for constant columns."""
        missing, varies = np.isnan(table), self.unit > 0
        whitened, seen = self._whitened(table, missing), ~missing & varies
        log_units = np.log(np.where(varies, self.unit, 1))
        log_volume = np.log(self.variances).sum() / 2 + seen @ log_units
        for block in self._blocks(missing):
            whitened[block.group.cells] = block.means(whitened[block.group.rows])
            log_volume[block.group.rows] += block.log_determinants()[block.group.which] / 2
        along, count = whitened @ self.axes, seen.sum(axis=1)
        off_axes = np.sum((whitened - along @ self.axes.T) ** 2, axis=1)
        distance = along**2 @ (1 / self.variances) + off_axes
        if np.isinf(self.dof):
            densities = -(distance + count * np.log(2 * np.pi)) / 2
        else:
            half, gammaln = (self.dof + count) / 2, scipy.special.gammaln
            densities = (
                gammaln(half) - gammaln(self.dof / 2) - half * np.log1p(distance / (self.dof - 2))
            )
            densities -= count * np.log(np.pi * (self.dof - 2)) / 2
        return np.where(count > 0, densities - log_volume, 0)

    def _whitened(self, table: Array, missing: Array) -> Array:
        return np.where(missing, 0, (table - self.mean) * self._scale)

    def _blocks(self, missing: Array) -> Iterator["_DenseGaps | _WoodburyGaps"]:
        width, depth = self.axes.shape
        for group in gaps.groups(missing, depth):
            if group.patterns.shape[1] > depth or width > max(_MOST_DENSE, 2 * depth):
                yield _WoodburyGaps(group, self.axes, self.variances)
            else:
                yield _DenseGaps(group, self._precision)

    @functools.cached_property
    def _scale(self) -> Array:
        return np.asarray(1 / np.where(self.unit > 0, self.unit, np.inf))

    @functools.cached_property
    def _precision(self) -> Array:
        width, depth = self.axes.shape
        rest = np.eye(width) - self.axes @ self.axes.T if depth < width else 0
        return np.asarray((self.axes / self.variances) @ self.axes.T + rest)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


class _DenseGaps:
    """The gaps' conditional distribution, in whitened units, from their block of the precision."""

    def __init__(self, group: GapGroup, precision: Array) -> None:
        self.group, self._precision = group, precision
        self._covariance = np.linalg.inv(group.blocks(precision))

    def means(self, rows: Array) -> Array:
        """Return the gaps' means, given `rows` that have zeros there."""
        which = self.group.which
        pull = np.take_along_axis(rows @ self._precision, self.group.patterns[which], axis=1)
        return np.asarray(-np.einsum("nij,nj->ni", self._covariance[which], pull))

    def variances(self) -> Array:
        return np.diagonal(self._covariance, axis1=1, axis2=2)

    def times(self, vectors: Array) -> Array:
        return np.asarray(self._covariance @ vectors)

    def log_determinants(self) -> Array:
        """Return the log determinant of each pattern's precision."""
        return np.asarray(-np.linalg.slogdet(self._covariance).logabsdet)


class _WoodburyGaps:
    """The gaps' conditional distribution by the Woodbury identity, for fewer axes than gaps."""

    def __init__(self, group: GapGroup, axes: Array, variances: Array) -> None:
        self.group, self._axes, self._gap_axes = group, axes, axes[group.patterns]
        overlap = self._gap_axes.mT @ self._gap_axes
        self._inner = np.eye(len(variances)) - overlap + overlap / variances[:, None]
        self._middle = np.linalg.inv(self._inner) * (1 - 1 / variances)

    def means(self, rows: Array) -> Array:
        which = self.group.which
        return np.asarray(np.matvec((self._gap_axes @ self._middle)[which], rows @ self._axes))

    def variances(self) -> Array:
        return np.asarray(1 + np.vecdot(self._gap_axes @ self._middle, self._gap_axes))

    def times(self, vectors: Array) -> Array:
        return np.asarray(vectors + self._gap_axes @ (self._middle @ (self._gap_axes.mT @ vectors)))

    def log_determinants(self) -> Array:
        return np.asarray(np.linalg.slogdet(self._inner).logabsdet)
