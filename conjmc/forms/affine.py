"""Affine functions of the Gaussian variables."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.forms.base import Form, Unsupported
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse, compact, flatten, moved


@dataclass(frozen=True, eq=False)
class Affine(Form):
    """`offset + (matrix @ x)[pick]`, where x holds the elements of all Gaussian variables.

    `pick` has the expression's shape, so indexing and broadcasting never copy the matrix.
    """

    names: frozenset[str]
    offset: Array
    matrix: Sparse
    pick: Array

    @property
    def shape(self) -> Shape:
        return self.pick.shape

    @property
    def entries(self) -> int:
        """About how many numbers it holds. A long sum leaves many such forms behind."""
        return max(self.size, 8 * int(self.matrix.nnz))

    @classmethod
    def of_rows(cls, names: frozenset[str], offset: Array, rows: Sparse, shape: Shape) -> "Affine":
        return cls(names, offset, rows, np.arange(rows.shape[0]).reshape(shape))

    @classmethod
    def constant(cls, values: Array) -> "Affine":
        pick = np.broadcast_to(np.zeros((), dtype=int), np.shape(values))
        no_columns = scipy.sparse.csr_array((1, 0))
        return cls(frozenset(), np.asarray(values, dtype=float), no_columns, pick)

    def rows(self) -> Sparse:
        """One row of coefficients per element."""
        return take_rows(self.matrix, self.pick.reshape(-1))

    def rearranged(self, move: Callable[[Array], Array]) -> "Affine":
        offset = moved(self.offset, self.shape, move)
        return dataclasses.replace(self, offset=offset, pick=np.asarray(move(self.pick)))


def concatenate(forms: Sequence[Affine]) -> Affine:
    """Ravel the forms and join them end to end. A matrix that several share is kept once."""
    matrices = {id(form.matrix): form.matrix for form in forms}
    lengths = [matrix.shape[0] for matrix in matrices.values()]
    starts = dict(zip(matrices, np.cumsum([0, *lengths]), strict=False))
    return Affine(
        frozenset[str]().union(*(form.names for form in forms)),
        np.concatenate([flatten(form.offset, form.shape) for form in forms]),
        sparse.stack(list(matrices.values())),
        np.concatenate([form.pick.ravel() + starts[id(form.matrix)] for form in forms]),
    )


def add(left: Affine, right: Affine) -> Affine:
    shape = np.broadcast_shapes(left.shape, right.shape)
    names, offset = left.names | right.names, compact(left.offset) + compact(right.offset)
    if not (left.names and right.names):
        live = left if left.names else right
        return Affine(names, offset, live.matrix, np.broadcast_to(live.pick, shape))
    first, second = np.broadcast_arrays(compact(left.pick), compact(right.pick))
    counts = left.matrix.shape[0], right.matrix.shape[0]
    if counts[0] == counts[1] and np.array_equal(first, second):
        pick, first, second = first, np.arange(counts[0]), np.arange(counts[0])
    elif math.prod(counts) < first.size:
        pick = first * counts[1] + second
        first, second = np.divmod(np.arange(math.prod(counts)), counts[1])
    else:
        pick = np.arange(first.size).reshape(first.shape)
    width = max(left.matrix.shape[1], right.matrix.shape[1])
    left_rows = sparse.widen(take_rows(left.matrix, first.ravel()), width)
    right_rows = sparse.widen(take_rows(right.matrix, second.ravel()), width)
    return Affine(names, offset, left_rows + right_rows, np.broadcast_to(pick, shape))


def scale(form: Affine, factor: Array) -> Affine:
    shape, factor = np.broadcast_shapes(form.shape, np.shape(factor)), compact(factor)
    if factor.size == 1:
        value = float(factor.flat[0])
        pick = np.broadcast_to(form.pick, shape)
        return Affine(form.names, compact(form.offset) * value, form.matrix * value, pick)
    return contract(form.rearranged(lambda x: x[..., None]), factor[..., None])


def contract(form: Affine, weights: Array) -> Affine:
    """`(weights * form).sum(-1)`, without building the product."""
    *shape, terms = np.broadcast_shapes(form.shape, weights.shape)
    *distinct, _ = np.broadcast_shapes(compact(form.pick).shape, compact(weights).shape)
    count = math.prod(distinct)
    per_row = form.matrix.nnz / max(form.matrix.shape[0], 1)
    _check_size(count * max(terms, min(terms * per_row, form.matrix.shape[1])))

    def table(values: Array) -> Array:
        return np.broadcast_to(compact(values), (*distinct, terms)).reshape(count, terms)

    combine = sparse.from_rows(table(weights), table(form.pick), form.matrix.shape[0])
    offset = compact(form.offset)
    if offset.any():
        offset = np.vecdot(*np.broadcast_arrays(np.broadcast_to(offset, form.shape), weights))
    else:
        offset = np.zeros(())
    pick = np.broadcast_to(np.arange(count).reshape(distinct), shape)
    return Affine(form.names, offset, sparse.product(combine, form.matrix), pick)


def map_first_axis(matrix: Sparse, form: Affine) -> Affine:
    """`matrix @ form`, for a sparse matrix and a vector or matrix."""
    shape, columns = (matrix.shape[0], *form.shape[1:]), math.prod(form.shape[1:])
    each = scipy.sparse.kron(matrix, sparse.diagonal(np.ones(columns)), format="csr")
    offset = (each @ flatten(form.offset, form.shape)).reshape(shape)
    return Affine.of_rows(form.names, offset, sparse.product(each, form.rows()), shape)


def scatter_add(form: Affine, targets: Array, shape: Shape) -> Affine:
    """An array of `shape` in which each element of `form` is added at its flat target."""
    size, pick = math.prod(shape), flatten(form.pick, targets.shape)
    entries = (np.ones(pick.size), (targets.ravel(), pick))
    combine = scipy.sparse.csr_array(entries, shape=(size, form.matrix.shape[0]))
    offset = np.bincount(targets.ravel(), flatten(form.offset, targets.shape), size)
    return Affine.of_rows(form.names, offset.reshape(shape), combine @ form.matrix, shape)


def take_rows(matrix: Sparse, rows: Array) -> Sparse:
    if len(rows) == matrix.shape[0] and np.array_equal(rows, np.arange(len(rows))):
        return matrix
    _check_size(len(rows) * matrix.nnz / max(matrix.shape[0], 1))
    return matrix[rows]


def _check_size(entries: float) -> None:
    if entries > limits.MAX_AFFINE_ENTRIES:
        raise Unsupported(f"a linear map with more than {limits.MAX_AFFINE_ENTRIES:,} coefficients")
