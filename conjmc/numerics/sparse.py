"""Sparse matrix operations that SciPy lacks, or does slowly on nearly dense input."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy
from numpy.typing import ArrayLike

from conjmc import limits
from conjmc.numerics.arrays import Array, Sparse, spans

# BLAS does a multiply-add about this many times faster than a sparse product.
_DENSE_ADVANTAGE = 30
_LEAST_SPLIT, _LEAST_FULL = 50_000, 8  # entries and full columns, below which a split does not pay

_SMALL = 20_000  # entries


def from_rows(weights: ArrayLike, columns: ArrayLike, width: int) -> Sparse:
    """The matrix whose row i holds `weights[i]` at `columns[i]`; they broadcast to (rows, k)."""
    weights, columns = np.broadcast_arrays(weights, columns)
    rows, k = columns.shape
    dtype = np.int32 if max(rows * k, width) < 2**31 else np.int64
    parts = (
        np.array(weights, dtype=float, order="C").ravel(),
        np.array(columns, dtype=dtype, order="C").ravel(),
        np.arange(rows + 1, dtype=dtype) * k,
    )
    return scipy.sparse.csr_array(parts, shape=(rows, width))


def diagonal(values: Array) -> Sparse:
    return from_rows(values[:, None], np.arange(len(values))[:, None], len(values))


def widen(matrix: Sparse, width: int) -> Sparse:
    """Append empty columns until there are at least `width`, sharing the entries."""
    if matrix.shape[1] >= width:
        return matrix
    parts = (matrix.data, matrix.indices, matrix.indptr)
    return scipy.sparse.csr_array(parts, shape=(matrix.shape[0], width))


def stack(matrices: Sequence[Sparse]) -> Sparse:
    """Stack matrices of different widths."""
    if len(matrices) == 1:
        return matrices[0]
    width = max(matrix.shape[1] for matrix in matrices)
    return scipy.sparse.vstack([widen(matrix, width) for matrix in matrices], format="csr")


def product(left: Sparse, right: Sparse) -> Sparse:
    """`left @ right`, through BLAS where that is quicker."""
    rows, inner = left.shape
    dense_work = rows * inner * right.shape[1]
    sparse_work = left.nnz * right.nnz / max(inner, 1)
    if dense_work > _DENSE_ADVANTAGE * sparse_work or sparse_work < 10 * left.nnz + 1e5:
        return left @ right
    dense = right.toarray()
    return stack([scipy.sparse.csr_array(chunk @ dense) for chunk in _dense_chunks(left)])


def gram(matrix: Sparse) -> Sparse:
    """`matrix.T @ matrix`, through BLAS where that is quicker."""
    rows, width = matrix.shape
    if rows * width**2 > _DENSE_ADVANTAGE * matrix.nnz**2 / max(rows, 1):
        if matrix.nnz > _LEAST_SPLIT:
            full = np.bincount(matrix.indices, minlength=width) > rows / 2
            if full.sum() >= _LEAST_FULL:
                return _split_gram(matrix, full)
        return (matrix.T @ matrix).tocsr()
    products = (chunk.T @ chunk for chunk in _dense_chunks(matrix))
    return scipy.sparse.csr_array(sum(products, np.zeros((width, width))))


def _split_gram(matrix: Sparse, full: Array) -> Sparse:
    """`gram` for a few `full` columns beside many thin ones, as predictors are beside groups."""
    dense, thin = matrix[:, full].toarray(), matrix[:, ~full]
    cross, corner = map(scipy.sparse.csr_array, (thin.T @ dense, dense.T @ dense))
    blocks = [[(thin.T @ thin).tocsr(), cross], [cross.T.tocsr(), corner]]
    place = np.argsort(np.argsort(full, kind="stable"))
    return scipy.sparse.block_array(blocks, format="csr")[place][:, place]


def gram_size(matrix: Sparse) -> float:
    """A bound on the number of entries that `gram` stores."""
    lengths, width = np.diff(matrix.indptr), matrix.shape[1]
    reach = np.bincount(matrix.indices, np.repeat(lengths, lengths))
    return float(np.minimum(reach, width).sum())


def _dense_chunks(matrix: Sparse) -> Iterator[Array]:
    step = max(limits.CHUNK_DENSE // max(matrix.shape[1], 1), 1)
    if matrix.shape[0] <= step:
        yield matrix.toarray()
        return
    for span in spans(matrix.shape[0], step):
        yield matrix[span].toarray()


def summing(targets: Array, count: int, weights: ArrayLike = 1.0) -> Sparse:
    """The matrix that adds row i of its operand, times `weights[i]`, to row `targets[i]`."""
    return from_rows(np.reshape(weights, (-1, 1)), targets[:, None], count).T.tocsr()


def with_columns(matrix: Sparse, columns: Array, width: int) -> Sparse:
    """Move each stored entry to a new column. Entries that meet add up."""
    parts = (matrix.data.copy(), columns, matrix.indptr.copy())
    moved = scipy.sparse.csr_array(parts, shape=(matrix.shape[0], width))
    moved.sum_duplicates()
    return moved


def entry_rows(matrix: Sparse) -> Array:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def quickest(matrix: Sparse) -> Sparse:
    """For many products with finite vectors: dense if small, as SciPy's overhead then dominates."""
    return matrix.toarray() if matrix.shape[0] * matrix.shape[1] <= _SMALL else matrix.tocsr()
