"""Linear predictors as matrices, and the products of two that a precision is made of."""

import copy
from collections.abc import Iterator

import numpy as np
import scipy

from conjmc.forms.affine import Affine, take_rows
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, distinct, flatten, runs

DENSE_SHARE = 1 / 10  # of the rows, from which a column is quicker left to BLAS


class Design:
    """A linear predictor on some rows: `dense @ z[full] + thin @ z[rest]`."""

    def __init__(self, form: Affine, place: Array, one: int, share: float = DENSE_SHARE) -> None:
        """`place` has the element of z for each of the form's columns, and `one` that for 1."""
        matrix, offset = take_rows(form.matrix, form.pick.ravel()), flatten(form.offset, form.shape)
        self.rows = rows = matrix.shape[0]
        row, column, data = sparse.entry_rows(matrix), place[matrix.indices], matrix.data
        if offset.any() or not matrix.nnz:
            row, data = np.append(row, np.arange(rows)), np.append(data, offset)
            column = np.append(column, np.full(rows, one))
        [used], which = distinct(column)
        is_full = np.bincount(which) > share * rows
        self.full, self.rest, width = used[is_full], used[~is_full], int(is_full.sum())
        local, mask = (
            np.where(is_full, is_full.cumsum(), (~is_full).cumsum())[which] - 1,
            is_full[which],
        )
        cells = (row * width + local)[mask]
        dense = np.bincount(cells, data[mask], rows * width).astype(float, copy=False)
        self.dense = dense.reshape(rows, width)
        self.work = self.dense.size // 12 + int(np.sum(~mask)) + rows
        if len(self.rest):
            entries = data[~mask], (row[~mask], local[~mask])
            self.thin = scipy.sparse.csr_array(entries, shape=(rows, len(self.rest)))
            self.thin_transposed = self.thin.T.tocsr()

    def astype(self, dtype: type) -> "Design":
        other = copy.copy(self)
        other.dense = self.dense.astype(dtype)
        if len(self.rest):
            other.thin = self.thin.astype(dtype)
            other.thin_transposed = self.thin_transposed.astype(dtype)
        return other

    def entries(self) -> tuple[Array, Array, Array]:
        """The row, the element of z and the value of each."""
        parts = [scipy.sparse.coo_array(self.dense), *([self.thin] if len(self.rest) else [])]
        whole = scipy.sparse.hstack(parts, format="coo")
        return whole.row, np.append(self.full, self.rest)[whole.col], whole.data

    def __call__(self, z: Array) -> Array:
        if not len(self.rest):
            return np.asarray(self.dense @ self._taken(z, self.full))
        values: Array = self.thin @ self._taken(z, self.rest)
        if len(self.full):
            values += self.dense @ self._taken(z, self.full)
        return values

    def _taken(self, z: Array, elements: Array) -> Array:
        return z.take(elements, axis=0).astype(self.dense.dtype, copy=False)

    def add_transposed(self, values: Array, total: Array) -> None:
        values = self._fitted(values)
        if len(self.full):
            total[self.full] += self.dense.T @ values
        if len(self.rest):
            total[self.rest] += self.thin_transposed @ values

    def _fitted(self, values: Array) -> Array:
        """A scalar predictor is on all the rows."""
        return values if len(values) == self.rows else values.sum(0, keepdims=True)


class Gram:
    """The entries of `left.T @ diag(h) @ right`, which join the elements `pairs` of z."""

    def __init__(self, left: Design, right: Design) -> None:
        self._left, self._right = left, right
        grids = (left.full, right.full), (left.rest, right.full), (right.rest, left.full)
        pairs = [np.stack([np.repeat(a, len(b)), np.tile(b, len(a))]) for a, b in grids]
        self._both = None
        if len(left.rest) and len(right.rest):
            row = sparse.entry_rows(left.thin)
            i, j = runs(right.thin.indptr[row], np.diff(right.thin.indptr)[row])
            (a, b), which = distinct(left.thin.indices[i], right.thin.indices[j])
            entries = left.thin.data[i] * right.thin.data[j], (which, row[i])
            self._both = scipy.sparse.csr_array(entries, shape=(len(a), left.rows))
            pairs.append(np.stack([left.rest[a], right.rest[b]]))
        self.pairs = np.concatenate(pairs, axis=1)

    def __call__(self, h: Array) -> Iterator[Array]:
        left, right, count = self._left, self._right, h.shape[1]
        weighted = (right.dense[:, :, None] * h[:, None]).reshape(len(h), -1)
        yield (left.dense.T @ left._fitted(weighted)).reshape(-1, count)
        if len(left.rest):
            yield (cross := (left.thin_transposed @ weighted).reshape(-1, count))
        if len(right.rest):
            if right is not left:
                weighted = (left.dense[:, :, None] * h[:, None]).reshape(len(h), -1)
                cross = (right.thin_transposed @ weighted).reshape(-1, count)
            yield cross
        if self._both is not None:
            yield self._both @ h
