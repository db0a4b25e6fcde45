"""A sparse Cholesky factorisation that works a whole set of columns at a time.

Columns that share no entry, such as the effects of different groups, are eliminated together
by sparse products. What is left once the matrix is small or full goes to LAPACK.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from conjmc import limits
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse

SMALL = 64


class TooLarge(Exception):
    """The factor would not fit. The message says what it needs, and the limit."""


def require_memory(entries: float, most: int) -> None:
    if entries > most:
        raise TooLarge(f"needs {entries:,.0f} products of coefficients, and the limit is {most:,}")


def require_small_core(size: int) -> None:
    if size > limits.MAX_DENSE:
        raise TooLarge(
            f"leaves {size:,} elements that all depend on each other, "
            f"and the limit is {limits.MAX_DENSE:,}"
        )


def require_small_gram(matrix: Sparse, most: int) -> None:
    """Raise if the Gram matrix has over `most` entries, and many more than the matrix itself."""
    if matrix.shape[1] ** 2 > most:
        require_memory(sparse.gram_size(matrix), max(most, 3 * matrix.nnz))


@dataclass(frozen=True)
class _Level:
    """Rows `[diag(root), coupling]` of the factor; `coupling` spans the columns still to come."""

    root: Array
    coupling: Sparse


@dataclass(frozen=True)
class Cholesky:
    """The upper triangular R with `R.T @ R == matrix[order][:, order]`."""

    order: Array
    levels: list[_Level]
    core_inverse: Array

    @property
    def pivots(self) -> Array:
        """The diagonal of R."""
        roots = [level.root for level in self.levels]
        return np.concatenate([*roots, 1 / np.diagonal(self.core_inverse)])

    def whiten(self, values: Any) -> Any:
        """`inv(R.T) @ values[order]`, for dense or sparse columns."""
        values, solved = values[self.order], []
        for level in self.levels:
            count = len(level.root)
            solved.append(_divide_rows(values[:count], level.root))
            values = values[count:] - level.coupling.T @ solved[-1]
        return _stack([*solved, _multiply(self.core_inverse.T, values)])

    def colour(self, values: Any) -> Any:
        """`inv(R) @ values` in the matrix's own order. It turns white noise into draws."""
        stop = values.shape[0] - len(self.core_inverse)
        solved = _multiply(self.core_inverse, values[stop:])
        for level in reversed(self.levels):
            start = stop - len(level.root)
            rows = _divide_rows(values[start:stop] - level.coupling @ solved, level.root)
            solved, stop = _stack([rows, solved]), start
        return solved[np.argsort(self.order)] if self.levels else solved


def factorize(matrix: Sparse) -> Cholesky:
    """Factor a matrix. Raises `LinAlgError` if it is not numerically positive definite."""
    remaining, steps = np.arange(matrix.shape[0]), []
    while is_worth_a_level(matrix):
        chosen = unlinked_columns(matrix)
        pivots = matrix.diagonal()[chosen]
        if not np.all(pivots > 0):
            raise np.linalg.LinAlgError("Matrix is not positive definite")
        coupling = _divide_rows(matrix[chosen][:, ~chosen], np.sqrt(pivots))
        matrix = matrix[~chosen][:, ~chosen] - sparse.gram(coupling)
        steps.append((remaining[chosen], np.sqrt(pivots), coupling, remaining[~chosen]))
        remaining = remaining[~chosen]
    require_small_core(len(remaining))
    core = np.linalg.cholesky(matrix.toarray(), upper=True)
    inverse = scipy.linalg.lapack.dtrtri(core)[0] if len(core) else core

    order = np.concatenate([*(step[0] for step in steps), remaining])
    place = np.argsort(order)
    levels = [
        _Level(root, coupling[:, np.argsort(place[later])]) for _, root, coupling, later in steps
    ]
    return Cholesky(order, levels, inverse)


def is_worth_a_level(matrix: Sparse, density: float = 0.2) -> bool:
    return bool(matrix.shape[0] > SMALL and matrix.nnz <= density * matrix.shape[0] ** 2)


def unlinked_columns(matrix: Sparse) -> Array:
    """Columns that share no entry and cause little fill."""
    size, degree = matrix.shape[0], np.diff(matrix.indptr)
    if not degree.all():
        raise np.linalg.LinAlgError("Matrix is singular")
    # Scattered tie-breaks let a chain lose a third of its columns in each round.
    rank = degree + np.random.default_rng(0).permutation(size) / size
    chosen = rank <= np.minimum.reduceat(rank[matrix.indices], matrix.indptr[:-1])
    if np.sum(degree[chosen].astype(float) ** 2) > limits.MAX_FILL:
        require_small_gram(matrix[chosen][:, ~chosen], limits.MAX_FILL)
    return np.asarray(chosen)


def _divide_rows(values: Any, divisors: Array) -> Any:
    if isinstance(values, np.ndarray):
        return values / divisors[:, None]
    return sparse.diagonal(1 / divisors) @ values


def _multiply(matrix: Array, values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return matrix @ values
    return sparse.product(scipy.sparse.csr_array(matrix), values)


def _stack(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else sparse.stack(parts)
