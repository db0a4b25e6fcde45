"""What draws of a latent model's parameters say about new rows: Gaussian conditioning."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from conjmc.models.inputs import Array, Mask
from conjmc.models.views import pieces

type Index = slice | NDArray[Any]


@dataclass(frozen=True)
class Columns:
    """Draws of the parameters of ``columns ~ N(loadings @ z + offset, noise_sd**2)``.

    A column without noise is a known constant, or a score; it is never conditioned on.
    """

    loadings: Array  # (draw, column, component)
    offset: Array  # (draw, column)
    noise_sd: Array  # (draw, column)

    @classmethod
    def of_scores(cls, directions: Array, n_draws: int) -> "Columns":
        """Return ``directions @ z`` as columns, so that scores are predicted like any other."""
        zeros = np.zeros((n_draws, len(directions)))
        return cls(np.broadcast_to(directions, (n_draws, *directions.shape)), zeros, zeros)

    def __getitem__(self, columns: Index) -> "Columns":
        return Columns(
            self.loadings[:, columns], self.offset[:, columns], self.noise_sd[:, columns]
        )

    def thinned(self, n_draws: int) -> "Columns":
        """Return at most `n_draws` draws, evenly spaced."""
        total = len(self.offset)
        kept = np.linspace(0, total - 1, min(n_draws, total)).astype(int)
        return Columns(self.loadings[kept], self.offset[kept], self.noise_sd[kept])

    def informative(self) -> Mask:
        """Tell which columns say something about the scores."""
        return np.asarray(self.noise_sd[0] > 0)

    def whitened(self) -> Array:
        """Return the loadings in units of the noise, and zero for a constant column."""
        return self.loadings / np.where(self.informative(), self.noise_sd, np.inf)[..., None]

    def covariance(self) -> Array:
        """Return the posterior mean of the columns' covariance."""
        summed = np.tensordot(self.loadings, self.loadings, axes=([0, 2], [0, 2]))
        return np.asarray(summed / len(self.offset) + np.diag(np.mean(self.noise_sd**2, axis=0)))


class Conditional:
    """The scores given some columns, draw by draw. Rows passed in have those columns, complete."""

    def __init__(self, given: Columns) -> None:
        self.given = given
        self.whitened = given.whitened()
        precision = np.eye(self.whitened.shape[-1]) + self.whitened.mT @ self.whitened
        # The covariance is root.T @ root. It is never formed: at tiny noise it would lose the
        # directions that the data pins down.
        self.root = np.linalg.inv(np.linalg.cholesky(precision))

    def gain(self) -> Array:
        """Return the slopes of the scores on the given columns: (draw, component, column)."""
        noise_sd = np.where(self.given.informative(), self.given.noise_sd, np.inf)
        return np.asarray(self.root.mT @ (self.root @ self.whitened.mT) / noise_sd[:, None])

    def regression(self, wanted: Columns) -> tuple[Array, Array]:
        """Return the mean slopes (wanted, given) and intercepts of the wanted columns."""
        gain, n_draws = self.gain(), len(self.root)
        slopes = np.tensordot(wanted.loadings, gain, axes=([0, 2], [0, 1])) / n_draws
        at_zero = wanted.loadings @ (gain @ self.given.offset[..., None])
        return slopes, np.mean(wanted.offset - at_zero[..., 0], axis=0)

    def moments(self, rows: Array, wanted: Columns) -> tuple[Array, Array]:
        """Return the mean and standard deviation of the wanted columns, over draws and noise."""
        means = self._scores(self._deviations(rows)) @ wanted.loadings.mT + wanted.offset[:, None]
        within = np.sum((wanted.loadings @ self.root.mT) ** 2, axis=-1) + wanted.noise_sd**2
        return means.mean(axis=0), np.sqrt(within.mean(axis=0) + means.var(axis=0))

    def log_density(self, rows: Array) -> Array:
        """Return each row's log density, averaged over the draws."""
        deviations = self._deviations(rows)
        scores = self._scores(deviations)
        residuals = deviations - scores @ self.whitened.mT
        distance = np.sum(residuals**2, axis=-1) + np.sum(scores**2, axis=-1)
        constant = np.log(np.diagonal(self.root, axis1=1, axis2=2)).sum(axis=1)
        constant -= np.log(np.sqrt(2 * np.pi) * self.given.noise_sd).sum(axis=1)
        total = scipy.special.logsumexp(constant[:, None] - distance / 2, axis=0)
        return np.asarray(total - np.log(len(constant)))

    def _deviations(self, rows: Array) -> Array:
        return (rows - self.given.offset[:, None]) / self.given.noise_sd[:, None]

    def _scores(self, deviations: Array) -> Array:
        return np.asarray(deviations @ self.whitened @ self.root.mT @ self.root)


def predict(
    given: Columns, table: Array, wanted: Columns, with_std: bool
) -> tuple[Array, Array | None]:
    """Return the mean of `wanted` given each row's observed cells, and its standard deviation."""
    n_wanted = wanted.offset.shape[1]
    mean = np.empty((len(table), n_wanted))
    std = np.empty_like(mean) if with_std else None
    for rows, seen in _patterns(given, table):
        conditional = Conditional(given[seen])
        if std is None and len(rows) > n_wanted:
            # The mean is linear in the row, so many rows are served by averaging the slopes first.
            slopes, intercept = conditional.regression(wanted)
            for piece in pieces(len(rows), table.shape[1]):
                mean[rows[piece]] = table[rows[piece]][:, seen] @ slopes.T + intercept
            continue
        for piece in pieces(len(rows), given.offset.size + wanted.offset.size):
            mean[rows[piece]], spread = conditional.moments(table[rows[piece]][:, seen], wanted)
            if std is not None:
                std[rows[piece]] = spread
    return mean, std


def impute(columns: Columns, table: Array) -> tuple[Array, Array]:
    """Return `table` with its gaps filled by their means, and each cell's standard deviation."""
    filled, std = table.copy(), np.zeros_like(table)
    for rows, gaps in _groups(np.isnan(table)):
        if not gaps.any():
            continue
        seen = ~gaps & columns.informative()
        conditional, wanted = Conditional(columns[seen]), columns[gaps]
        for piece in pieces(len(rows), columns.offset.size):
            cells = rows[piece, None], np.flatnonzero(gaps)
            filled[cells], std[cells] = conditional.moments(table[rows[piece]][:, seen], wanted)
    return filled, std


def log_density(columns: Columns, table: Array) -> Array:
    """Return the log posterior predictive density of each row's observed cells."""
    densities = np.empty(len(table))
    for rows, seen in _patterns(columns, table):
        conditional = Conditional(columns[seen])
        for piece in pieces(len(rows), columns.offset.size):
            densities[rows[piece]] = conditional.log_density(table[rows[piece]][:, seen])
    return densities


def _patterns(columns: Columns, table: Array) -> Iterator[tuple[NDArray[np.intp], Mask]]:
    """Yield the rows that can be conditioned on the same columns, and those columns."""
    return _groups(~np.isnan(table) & columns.informative())


def _groups(masks: Mask) -> Iterator[tuple[NDArray[np.intp], Mask]]:
    """Yield the positions of each distinct row of `masks`, and that row."""
    packed = np.ascontiguousarray(np.packbits(masks, axis=1))
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(keys[order[1:]] != keys[order[:-1]]) + 1):
        yield rows, masks[rows[0]]
