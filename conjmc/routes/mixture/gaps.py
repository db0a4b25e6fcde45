"""Wishart precisions under rows with gaps.

Labels and means see only the cells that are there. To update a precision, the scatter of each
pattern's missing cells is drawn given the rest, used once and forgotten, so no label clings to it.
Matrices are (pattern, row, column, chain).
"""

from collections.abc import Sequence

import numpy as np

from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.read.gaps import Margins

_LEAST_PIVOT = 1e-10  # of a scatter's diagonal, below which it is rounding


class Gaps:
    """All the margins of one width, those with the most gaps first."""

    def __init__(self, margins: Sequence[Margins]) -> None:
        starts, parents, seen = (
            np.concatenate(x) for x in zip(*(vars(x).values() for x in margins), strict=True)
        )
        order, width = np.argsort(seen.sum(1), kind="stable"), seen.shape[1]
        self.starts, seen = starts[order], seen[order]
        self._parents, self._parent_of = np.unique(parents[order], return_inverse=True)
        self._to_parents = sparse.summing(self._parent_of, len(self._parents))
        cells = np.arange(width**2).reshape(width, width)
        self._cells, self._parent_cells = (
            x[:, None, None] + cells for x in (self.starts, self._parents)
        )
        # The column of each pattern's first gap, then that of the second for those with two, ...
        columns, counts = np.argsort(seen, axis=1, kind="stable"), width - seen.sum(1)
        self._gaps = [columns[counts > i, i] for i in range(counts[0])]

    def fill(self, u: Array) -> Array:
        """Set the margins' slots to Schur complements, and return their log determinants."""
        parents = u[self._parent_cells]
        log_dets: Array = np.linalg.slogdet(np.moveaxis(parents, -1, 1)).logabsdet[self._parent_of]
        matrices = parents.take(self._parent_of, axis=0)
        for row, pivot in self._factor(parents):
            matrices[: len(row)] -= row[:, :, None] * row[:, None]
            log_dets[: len(row)] -= 2 * np.log(pivot)
        u[self._cells] = matrices
        return log_dets

    def complete(self, u: Array, log: Array, decay: Array, rng: np.random.Generator) -> None:
        """Add to the parents' (slot, chain) messages those of the margins' rows, made whole."""
        counts, upper = np.round(2 * log[self.starts]), decay[self._cells]
        # Rotated, a pattern's residuals are the used rows of the root, and rows of zeros.
        root, is_used = _root(upper + upper.swapaxes(1, 2), counts)
        factor = self._factor(u[self._parent_cells])
        for gap, (row, pivot) in zip(self._gaps[::-1], factor[::-1], strict=True):
            at, used = np.arange(count := len(gap)), is_used[:count]
            noise, spare = used * rng.standard_normal(used.shape), counts[:count] - used.sum(1)
            noise[at, gap] = np.sqrt(2 * rng.standard_gamma(spare.clip(0) / 2))
            noise -= np.einsum("prcs,pcs->prs", root[:count], row)
            root[at, :, gap], is_used[at, gap] = noise / pivot[:, None], spare > 0
        scatter = np.einsum("pras,prbs->pabs", root, root).reshape(len(root), -1)
        log[self._parents] += self._to_parents @ counts / 2
        halves = self._to_parents @ scatter / 2
        decay[self._parent_cells] += halves.reshape(*self._parent_cells.shape, -1)

    def _factor(self, parents: Array) -> list[tuple[Array, Array]]:
        """The gaps' rows of a Cholesky factor that takes them first, each with its pivot."""
        factor = list[tuple[Array, Array]]()
        for gap in self._gaps:
            at = np.arange(count := len(gap))
            row = parents[self._parent_of[:count], gap]
            for earlier, _ in factor:
                row -= earlier[at, gap, None] * earlier[:count]
            pivot = np.sqrt(row[at, gap])
            factor.append((row / pivot[:, None], pivot))
        return factor


def roughly_filled(cells: Array) -> Array:
    """For starts: each gap takes its value from the row that is nearest in the other columns."""
    scores = np.ma.masked_invalid(cells).anom(0)
    seen, scores = 1.0 * ~np.isnan(cells), (scores / scores.std(0)).filled(0)
    filled = scores.copy()
    for j, has in enumerate(seen.T > 0):
        if has.any():
            lacking, donors = scores[~has], scores[has]
            # A gap of the donor's counts as a value at the mean.
            distances = seen[~has] @ (donors**2 + 1 - seen[has]).T - 2 * lacking @ donors.T
            filled[~has, j] = donors[distances.argmin(1), j]
    return np.asarray(filled)


def _root(scatter: Array, counts: Array) -> tuple[Array, Array]:
    """An upper Cholesky factor that uses at most `counts` of its rows, and which those are."""
    root, steps = np.zeros(scatter.shape), np.arange(scatter.shape[1])
    floors = _LEAST_PIVOT * np.abs(scatter[:, steps, steps])
    is_used = np.zeros(floors.shape, dtype=bool)
    for j in steps:
        is_used[:, j] = used = (scatter[:, j, j] > floors[:, j]) & (is_used.sum(1) < counts)
        reach = np.sqrt(scatter[:, steps[j:], steps[j:]].clip(0))  # bounds what rounding can do
        row = scatter[:, j, j:] / np.where(used, reach[:, 0], np.inf)[:, None]
        root[:, j, j:] = row = row.clip(-reach, reach)
        scatter[:, j:, j:] -= row[:, :, None] * row[:, None]
    return root, is_used
