"""Linear algebra on stacks of matrices, where one bad matrix must not spoil the others."""

import contextlib
import math
from collections.abc import Callable

import numpy as np
import scipy

from conjmc.numerics.arrays import Array, Shape

_MOST_UNROLLED, _LEAST_STACKED, _MOST_SCREENED = 6, 64, 16
_LEAST_PIVOT = 1e-7  # as a share of its row's length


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
    with np.errstate(all="ignore"):
        roots = _unrolled_cholesky(np.moveaxis(matrices, 0, 2))
    roots[..., np.isnan(roots[-1, -1])] = np.nan  # any pivot that is not positive spoils the last
    return np.moveaxis(roots, 2, 0)


def checked_cholesky(matrix: Array) -> Array:
    """The lower factor. NumPy alone would ignore the upper triangle and let NaN through."""
    sd = _sds(matrix)
    if not np.all(np.abs(matrix - matrix.mT) <= 1e-6 * sd[..., None] * sd[..., None, :]):
        raise np.linalg.LinAlgError("Matrix is not symmetric and positive definite")
    root = np.linalg.cholesky(matrix)
    # Rounding lets some singular matrices through.
    if np.any(np.diagonal(root, axis1=-2, axis2=-1) < _LEAST_PIVOT * sd):
        raise np.linalg.LinAlgError("Matrix is singular, so not positive definite")
    return root


@np.errstate(all="ignore")
def checked_cholesky_or_nan(matrices: Array) -> Array:
    """Of a stack. Bisection is slow to find many bad ones, so small matrices are screened first."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return checked_cholesky(matrices)
    if matrices.shape[-1] > _MOST_SCREENED:
        return or_nan(checked_cholesky, matrices)
    pivots = np.diagonal(_unrolled_cholesky(np.moveaxis(matrices, (-2, -1), (0, 1))))
    is_good = (pivots > _LEAST_PIVOT * _sds(matrices)).reshape(len(matrices), -1).all(1)
    roots = np.full(matrices.shape, np.nan)
    if is_good.any():
        roots[is_good] = or_nan(checked_cholesky, matrices[is_good])
    return roots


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


def inverse_cholesky(matrices: Array) -> Array:
    """The lower triangles R for which `R.mT @ R` is each matrix's inverse."""
    return np.linalg.inv(np.linalg.cholesky(matrices))


def nearest_rotation(matrices: Array) -> Array:
    """The orthogonal matrix that is closest to each square matrix."""
    left, _, right = np.linalg.svd(matrices)
    return np.asarray(left @ right)


def normal_draws(precision: Array, shift: Array, noise: Array) -> Array:
    """Of mean `inv(precision) @ shift` and that precision, from standard normal `noise`."""
    shift = shift + np.matvec(np.linalg.cholesky(precision), noise)
    return np.asarray(np.linalg.solve(precision, shift[..., None])[..., 0])


def normal_draws_of_many(precision: Array, which: Array, shift: Array, noise: Array) -> Array:
    """As `normal_draws`, where vector i of (chains, n, M) has the precision `which[i]`.

    LAPACK's cost for each call outweighs a small matrix's, so this runs down all of them together.
    """
    root = _unrolled_cholesky(precision.transpose(2, 3, 0, 1))
    solved = shift.transpose(2, 0, 1).copy()
    if not np.array_equal(which, np.arange(root.shape[-1])):
        root = root.take(which, axis=-1)
    for k in range(len(root)):
        solved[k] = (solved[k] - np.einsum("jcn,jcn->cn", root[k, :k], solved[:k])) / root[k, k]
    solved += noise.transpose(2, 0, 1)
    for k in reversed(range(len(root))):
        known = np.einsum("jcn,jcn->cn", root[k + 1 :, k], solved[k + 1 :])
        solved[k] = (solved[k] - known) / root[k, k]
    return np.ascontiguousarray(solved.transpose(1, 2, 0))


def bartlett_factors(degrees: Array, batch: Shape, rng: np.random.Generator) -> Array:
    """Lower triangles L for which `L @ L.T` is a Wishart about the identity.

    The last axis of `degrees` has its degrees of freedom less 0, 1, 2 and so on.
    """
    width = degrees.shape[-1]
    steps, triangles = np.arange(width), np.zeros((*batch, width, width))
    triangles[..., steps[:, None] > steps] = rng.standard_normal((*batch, math.comb(width, 2)))
    squares = rng.chisquare(degrees, (*batch, width))  # these underflow with few degrees
    triangles[..., steps, steps] = np.sqrt(np.maximum(squares, np.finfo(float).tiny))
    return triangles


def _unrolled_cholesky(entries: Array) -> Array:
    """The lower factors of matrices on the first two axes, a column of all of them at a time."""
    roots = np.zeros(entries.shape)
    for j in range(len(roots)):
        column = entries[j:, j] - np.einsum("ik...,k...->i...", roots[j:, :j], roots[j, :j])
        np.divide(column, np.sqrt(column[0]), out=roots[j:, j])
    return roots


def _sds(matrices: Array) -> Array:
    return np.asarray(np.sqrt(np.abs(np.diagonal(matrices, axis1=-2, axis2=-1))))


def _solve_one(matrix: Array, columns: Array, lower: bool) -> Array:
    flip = not matrix.flags.f_contiguous  # so that LAPACK takes it without a copy
    solved, singular = scipy.linalg.lapack.dtrtrs(
        matrix.T if flip else matrix, columns, lower=lower != flip, trans=flip
    )
    return np.asarray(solved * np.nan if singular else solved)
