"""Sums over the observed cells of each row or column, for a dense or a sparse table."""

import functools
from typing import Any

import numpy as np

from conjmc.numerics.arrays import Array


def times_each(matrix: Any, stack: Array) -> Array:
    """`matrix @ stack`, for a matrix that may be sparse."""
    return (
        matrix @ stack if isinstance(matrix, np.ndarray) else np.stack([matrix @ x for x in stack])
    )


def weighted_grams(weights: Any, vectors: Array, entries: Array | None = None) -> Array:
    """For each row of `weights` (G, n), a weighted sum of outer products of (chains, n, M)s.

    They may be of some `entries` of the vectors. In memory the axes of the matrices come first,
    as a solve that runs down all of them wants.
    """
    chains, count, size = vectors.shape
    rows, place = vectors.transpose(2, 0, 1).copy(), _triangle(size)
    pairs = np.empty((place.max() + 1, chains, count))
    for i, first in enumerate(place.diagonal()):
        np.multiply(rows[i], rows[i:], out=pairs[first : first + size - i])
    flat = pairs.reshape(-1, count)
    sums = flat @ weights.T if isinstance(weights, np.ndarray) else (weights @ flat.T).T.copy()
    place = place if entries is None else place[np.ix_(entries, entries)]
    return np.asarray(sums.reshape(len(pairs), chains, -1)[place].transpose(2, 3, 0, 1))


@functools.cache
def _triangle(size: int) -> Array:
    """The place of each entry of a symmetric matrix among those of its upper triangle."""
    (rows, columns), place = np.triu_indices(size), np.empty((size, size), dtype=int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return place
