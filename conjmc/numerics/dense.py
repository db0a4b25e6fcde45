"""Linear algebra on stacks of matrices, where one bad matrix must not spoil the others."""

from collections.abc import Callable

import numpy as np
import scipy

from conjmc.numerics.arrays import Array

_MOST_UNROLLED, _LEAST_STACKED = 6, 64


def or_nan(function: Callable[[Array], Array], matrices: Array) -> Array:
    """Apply a factorisation or an inverse along the first axis; NaN where it fails."""
    try:
        return function(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full(matrices.shape, np.nan)
        return np.concatenate([or_nan(function, half) for half in np.array_split(matrices, 2)])


def cholesky_or_nan(matrices: Array) -> Array:
    """The lower factors of a stack, from its lower triangles; NaN where there is none.

    A long stack of small matrices is factored entry by entry, in a few calls for all of them.
    """
    count, width, _ = matrices.shape
    if width > _MOST_UNROLLED or count < _LEAST_STACKED:
        return or_nan(np.linalg.cholesky, matrices)
    entries, roots = np.moveaxis(matrices, 0, 2), np.zeros((width, width, count))
    with np.errstate(all="ignore"):
        for j in range(width):
            column = entries[j:, j] - np.einsum("iks,ks->is", roots[j:, :j], roots[j, :j])
            roots[j:, j] = column / np.sqrt(column[0])
    roots[..., np.isnan(roots[-1, -1])] = np.nan  # any pivot that is not positive spoils the last
    return np.moveaxis(roots, 2, 0)


def solve_triangular(matrix: Array, columns: Array, lower: bool = True) -> Array:
    """`inv(matrix) @ columns`, broadcast over leading axes."""
    width = matrix.shape[-1]
    batch = np.broadcast_shapes(matrix.shape[:-2], columns.shape[:-2])
    columns = np.broadcast_to(columns, batch + columns.shape[-2:])
    if not columns.size:
        return np.empty(columns.shape)
    if matrix.size == width**2:
        moved = np.moveaxis(columns, -2, 0)
        solved = _solve_one(matrix.reshape(width, width), moved.reshape(width, -1), lower)
        return np.moveaxis(solved.reshape(moved.shape), 0, -2)
    solved = np.empty(columns.shape)
    if width > np.prod(batch):
        matrix = np.broadcast_to(matrix, (*batch, width, width))
        for at in np.ndindex(batch):
            solved[at] = _solve_one(matrix[at], columns[at], lower)
        return solved
    for row in range(width) if lower else reversed(range(width)):
        done = slice(row) if lower else slice(row + 1, None)
        known = np.einsum("...k,...kj->...j", matrix[..., row, done], solved[..., done, :])
        solved[..., row, :] = (columns[..., row, :] - known) / matrix[..., row, row, None]
    return solved


def symmetric_inverse(matrices: Array) -> Array:
    """The inverses of positive definite matrices, from their lower triangles.

    One by LU is not quite symmetric, and a Cholesky factor of either triangle of it loses twice
    as many digits as the matrix's condition costs.
    """
    root = solve_triangular(np.linalg.cholesky(matrices), np.eye(matrices.shape[-1]))
    return np.asarray(root.mT @ root)


def _solve_one(matrix: Array, columns: Array, lower: bool) -> Array:
    flip = not matrix.flags.f_contiguous  # so that LAPACK takes it without a copy
    solved, singular = scipy.linalg.lapack.dtrtrs(
        matrix.T if flip else matrix, columns, lower=lower != flip, trans=flip
    )
    return np.asarray(solved * np.nan if singular else solved)
