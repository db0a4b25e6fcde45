"""A rough covariance of the tightest clusters, on which a mixture's default prior is scaled.

The covariance of all the rows would not do: one row's worth of it swamps a tight cluster's scatter.
"""

import numpy as np
import scipy

from conjmc.models.builders import defaults
from conjmc.numerics.arrays import Array

_MOST_ROWS, _PASSES = 800, 3
_FEWEST_CELLS = 6  # from which a cluster's spread counts
_RIDGE = 1e-3  # keeps the correlations of collinear columns invertible


def within_covariance(table: Array, count: int, argument: str) -> Array:
    """Return each column's least spread in `count` clusters, with their pooled correlations."""
    table = table - defaults.centre(table, argument)
    whole = np.sqrt(np.nanmean(table**2, axis=0))
    defaults.mean_square(whole[None] if len(whole) > 1 else whole, argument)  # refuses a constant
    rows, scales = table[np.random.default_rng(0).permutation(len(table))[:_MOST_ROWS]], whole
    for _ in range(_PASSES):  # each weighs the columns by how tight the last one found them
        labels = _ward(rows / scales, count)
        clusters = [rows[labels == label] for label in np.unique(labels)]
        spreads = np.array([[_spread(column) for column in x.T] for x in clusters])
        scales = np.fmin.reduce(spreads, initial=np.inf).clip(max=whole)
    complete = (x[~np.isnan(x).any(1)] for x in clusters)
    residuals = np.vstack([np.empty((0, len(whole))), *(x - x.mean(0) for x in complete if len(x))])
    correlation, norms = np.eye(len(whole)), np.linalg.norm(residuals, axis=0)
    if len(residuals) > count + 2 * len(whole):
        unit = residuals / np.where(norms > 0, norms, 1)
        correlation = np.where(correlation, 1, (1 - _RIDGE) * unit.T @ unit)
    return np.asarray(correlation * np.outer(scales, scales))


def _ward(rows: Array, count: int) -> Array:
    """Two rows are compared in the columns that both have."""
    seen, values = 1.0 * ~np.isnan(rows), np.nan_to_num(rows)
    squares, shared = values**2 @ seen.T, seen @ seen.T
    distances = (squares + squares.T - 2 * values @ values.T).clip(0) / shared.clip(1)
    distances[shared == 0] = distances.mean()
    tree = scipy.cluster.hierarchy.ward(np.sqrt(distances[np.triu_indices(len(rows), 1)]))
    return np.asarray(scipy.cluster.hierarchy.fcluster(tree, count, "maxclust"))


def _spread(cells: Array) -> float:
    """Robust to rows that belong elsewhere. NaN if the cells are few, or all equal."""
    cells = cells[~np.isnan(cells)]
    if len(cells) < _FEWEST_CELLS or not np.ptp(cells):
        return np.nan
    return float(defaults.median_deviation(cells) or cells.std())
