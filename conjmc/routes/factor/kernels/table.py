"""The data of a factor model, with its gaps and repeated cells."""

import functools
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.numerics.arrays import Array, spans


@dataclass(frozen=True)
class Table:
    """The data: `values` (n, D), zero in gaps, beside the known scores `fixed` (n, F).

    Row i has `counts[pattern[i], d]` observations of column d, and `values` holds their mean.
    `scatter` is each column's sum of squares about those means. Each row counts as `copies` rows
    with scores of their own; a table with more than 1 can be swept only once it is compressed.
    """

    values: Array
    fixed: Array
    pattern: Array
    counts: Array
    scatter: Array
    copies: float = 1

    @property
    def rows(self) -> float:
        return len(self.pattern) * self.copies

    @functools.cached_property
    def sizes(self) -> Array:
        """How many rows have each pattern."""
        return np.asarray(np.bincount(self.pattern, minlength=self.counts.shape[0]) * self.copies)

    @functools.cached_property
    def weights(self) -> Array | None:
        """The counts for each cell; None if all are 1."""
        return None if np.all(self.counts == 1) else self.counts[self.pattern]

    @functools.cached_property
    def weighted(self) -> Array:
        return self.values if np.all(self.counts <= 1) else self.values * self.weights

    @functools.cached_property
    def squares(self) -> Array:
        """Each column's sum of squares, without the `scatter`."""
        return np.asarray(np.einsum("nd,nd->d", self.values, self.weighted))

    def by_pattern(self, values: Array) -> Array:
        """Sum (chains, n) over the rows that have each pattern."""
        if len(self.sizes) == 1:
            return np.asarray(values.sum(1, keepdims=True))
        return np.array([np.bincount(self.pattern, x, len(self.sizes)) for x in values])

    def column(self, column: int) -> tuple[Array, Array]:
        """Its values by row, and its counts by pattern."""
        return self.values[:, column], self.counts[:, column]

    def column_sds(self) -> Array:
        """Rough ones, from some of the rows."""
        rows = slice(None, None, max(len(self.pattern) // 200, 1))
        values, seen = self.values[rows], self.counts[self.pattern[rows]] > 0
        cells = np.maximum(seen.sum(0), 1)
        squares = np.sum((values - values.sum(0) / cells) ** 2, axis=0, where=seen)
        return np.asarray(np.sqrt(squares / cells))

    def misfit(self, design: Array, loadings: Array, columns: Array | slice) -> Array:
        """The squared residuals of these columns, summed cell by cell and without the `scatter`."""
        chosen = loadings[:, columns].mT
        cells = np.zeros((len(chosen), chosen.shape[-1]))
        for rows in spans(len(self.pattern), max(limits.CHUNK_ROWS // chosen.shape[-1], 1)):
            residual = design[:, rows] @ chosen - self.values[rows, columns]
            weighted = residual if self.weights is None else residual * self.weights[rows, columns]
            cells += np.einsum("cnd,cnd->cd", residual, weighted)
        return cells
