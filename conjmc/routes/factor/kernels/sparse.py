"""A table that is mostly gaps, whose time and memory grow with its observations."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from conjmc import limits
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.factor.kernels.table import Table

_SPARE_VECTORS, _POWER_STEPS, _SKETCH_ROWS = 10, 3, 64


@dataclass(frozen=True)
class SparseTable(Table):
    """`values` and `counts` are CSR arrays with the same entries, and each row is a pattern."""

    values: Any
    counts: Any

    @classmethod
    def of(cls, cells: Array, observations: Array, fixed: Array, width: int) -> "SparseTable":
        """From each observation's place in the flattened table."""
        cells, which, counts = np.unique(cells, return_inverse=True, return_counts=True)
        means, (rows, columns) = np.bincount(which, observations) / counts, np.divmod(cells, width)
        scatter = np.bincount(columns[which], (observations - means[which]) ** 2, width)
        starts, shape = np.searchsorted(rows, np.arange(len(fixed) + 1)), (len(fixed), width)
        arrays = [
            scipy.sparse.csr_array((x, columns, starts), shape) for x in (means, counts * 1.0)
        ]
        return cls(arrays[0], fixed, np.arange(len(fixed)), arrays[1], scatter)

    @functools.cached_property
    def weights(self) -> Any:
        return self.counts

    @functools.cached_property
    def weighted(self) -> Any:
        return self._with_entries(self.values.data * self.counts.data)

    @functools.cached_property
    def squares(self) -> Array:
        return self._by_column(self.values.data * self.weighted.data)

    def column(self, column: int) -> tuple[Array, Array]:
        return self.values[:, column].toarray(), self.counts[:, column].toarray()

    def column_sds(self) -> Array:
        cells, values = np.maximum(self._by_column(None), 1), self.values
        centred = values.data - (self._by_column(values.data) / cells)[values.indices]
        return np.asarray(np.sqrt(self._by_column(centred**2) / cells))

    def misfit(self, design: Array, loadings: Array, columns: Array | slice) -> Array:
        is_chosen = np.zeros(self.values.shape[1], dtype=bool)
        is_chosen[columns] = True
        entries, cells = (
            np.flatnonzero(is_chosen[self.values.indices]),
            np.zeros(loadings.shape[:2]),
        )
        for span in spans(len(entries), max(limits.CHUNK_ROWS // design.shape[-1], 1)):
            places = self.values.indices[some := entries[span]]
            fitted = np.vecdot(design[:, self._rows[some]], loadings[:, places])
            squares = (fitted - self.values.data[some]) ** 2 * self.counts.data[some]
            cells += [np.bincount(places, x, len(is_chosen)) for x in squares]
        return cells[:, columns]

    def without(self, known: Array) -> Any:
        """The values less the fit of these loadings (D, F) on the known scores."""
        fitted = np.vecdot(self.fixed[self._rows], known[self.values.indices])
        return self._with_entries(self.values.data - fitted)

    @functools.cached_property
    def _rows(self) -> Array:
        """Of each entry."""
        return self.pattern.repeat(np.diff(self.values.indptr))

    def _by_column(self, entries: Array | None) -> Array:
        return np.bincount(self.values.indices, entries, self.values.shape[1])

    def _with_entries(self, entries: Array) -> Any:
        values = self.values
        return scipy.sparse.csr_array((entries, values.indices, values.indptr), values.shape)


def sketch(matrix: Any, rank: int) -> Array:
    """A few dense rows with about the Gram matrix of a sparse one.

    They are its leading singular directions, and random combinations of what those leave.
    """
    rng, (rows, columns) = np.random.default_rng(0), matrix.shape
    leading = rng.standard_normal((rank + _SPARE_VECTORS, columns))
    for _ in range(_POWER_STEPS):
        basis = np.linalg.qr(matrix @ leading.T).Q
        leading = basis.T @ matrix
    mixtures = rng.standard_normal((_SKETCH_ROWS, rows)) / np.sqrt(_SKETCH_ROWS)
    return np.vstack([leading, mixtures @ matrix - mixtures @ basis @ leading])
