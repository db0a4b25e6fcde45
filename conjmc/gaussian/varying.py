"""Integrates out Gaussian variables whose coefficients and precisions depend on the remainder."""

from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import sparse
from conjmc.arrays import Array, Sparse, distinct, runs
from conjmc.gaussian import block
from conjmc.gaussian.cholesky import TooLarge
from conjmc.gaussian.pattern import Factors, Pattern
from conjmc.gaussian.rows import Noise, Rows

_MAX_PRODUCTS = 100_000_000
_CHUNK_ENTRIES = 2**22


@dataclass(frozen=True)
class Keyed:
    """The rows `matrix @ (v[unknown] * g[key])`, where v is the `size` unknowns and then 1."""

    matrix: Sparse
    unknown: Array
    key: Array
    size: int

    @classmethod
    def merged(cls, matrix: Sparse, unknown: Array, key: Array, size: int) -> "Keyed":
        """Drop the columns that are not used, and join those that mean the same."""
        [used], which = distinct(matrix.indices)
        (unknown, key), merged = distinct(unknown[used], key[used])
        return cls(sparse.with_columns(matrix, merged[which], len(key)), unknown, key, size)

    def at(self, givens: Array) -> Sparse:
        """The coefficients on v, for one g."""
        return self.matrix @ sparse.from_rows(
            givens[self.key, None], self.unknown[:, None], self.size + 1
        )

    def times(self, values: Array, givens: Array) -> Array:
        """The rows, for columns of v and of g."""
        return np.asarray(self.matrix @ (values[self.unknown] * givens[self.key]))

    def rebased(self, change: Sparse) -> "Keyed":
        """In terms of w, where v is `change @ w`."""
        parts = change[self.unknown]
        (unknown, key), which = distinct(parts.indices, self.key[sparse.entry_rows(parts)])
        expansion = sparse.with_columns(parts, which, len(key))
        return Keyed(sparse.product(self.matrix, expansion), unknown, key, self.size)


class VaryingBlock:
    """The density exp(-|rows|**2 / 2) of the unknowns, for any g.

    The rows are reduced once, to the coefficient of each product of two given values in each entry
    of the normal equations. The unknowns are measured from their mean at `reference`, in a basis
    that is well conditioned there, so little cancels for any g nearby.
    """

    def __init__(self, rows: Keyed, reference: Array) -> None:
        self.size, self._rows = rows.size, rows
        fixed = rows.at(reference)
        target = -fixed[:, [self.size]].toarray()
        solved = block.solve(
            [Rows(fixed[:, : self.size], target, Noise.unit(len(target)))], np.arange(self.size)
        )
        self._change = scipy.sparse.block_array(
            [[solved.basis, solved.mean], [None, [[1.0]]]], format="csr"
        )
        self.magnitude = float(np.linalg.norm(solved.magnitude))
        self._rebased = rows.rebased(self._change)
        self._equations = _Equations(self._rebased, None)
        self.work, self.peak = self._equations.work, self._equations.peak

    def recentred(self, reference: Array) -> "VaryingBlock":
        return VaryingBlock(self._rows, reference)

    def factor(self, givens: Array) -> tuple[Factors, Array]:
        """The factors for each column of g, and the rounding error in their log integrals."""
        return self._equations.factor(givens)

    def draw(self, factors: Factors, noise: Array) -> Array:
        return np.asarray((self._change @ factors.solve(noise))[:-1])

    def moments(
        self, givens: Array, rows: Keyed, row_givens: Array, width: int
    ) -> tuple[Array, Array]:
        """Means (S, n, width) and covariances (S, n, width, width) of runs of `width` rows."""
        rows = rows.rebased(self._change)
        random = rows.matrix @ sparse.diagonal(1.0 * (rows.unknown < self.size))
        row, bounds = sparse.entry_rows(random), random.indptr[::width]
        if np.sum(np.diff(bounds) ** 2.0) > _MAX_PRODUCTS:
            raise TooLarge
        left, right = runs(bounds[row // width], np.diff(bounds)[row // width])
        unknown, key = rows.unknown[random.indices], rows.key[random.indices]
        links = scipy.sparse.csr_array(
            (np.ones(len(left)), (unknown[left], unknown[right])), shape=(self.size,) * 2
        )
        equations = _Equations(self._rebased, links)
        place = equations.pattern.place[unknown]
        entry = equations.pattern.entries(place[left], place[right])
        (entry, first, second), which = distinct(entry, key[left], key[right])
        cells = (
            random.data[left] * random.data[right],
            (row[left] * width + row[right] % width, which),
        )
        combine = scipy.sparse.csr_array(cells, shape=(random.shape[0] * width, len(entry)))

        means, covariances = [], []
        step = max(_CHUNK_ENTRIES // max(equations.peak, len(entry)), 1)
        for start in range(0, givens.shape[1], step):
            factors, _ = equations.factor(givens[:, start : start + step])
            own = row_givens[:, start : start + step]
            means.append(rows.times(factors.solve(), own).T)
            covariances.append(
                (combine @ (factors.covariance()[entry] * own[first] * own[second])).T
            )
        shape = (givens.shape[1], random.shape[0] // width, width)
        return np.concatenate(means).reshape(shape), np.concatenate(covariances).reshape(
            *shape, width
        )


class _Equations:
    """The normal equations of some rows, with room for the further `links` between unknowns."""

    def __init__(self, rows: Keyed, links: Sparse | None) -> None:
        (count, columns), width = rows.matrix.shape, rows.size + 1
        products = min(np.sum(np.diff(rows.matrix.indptr) ** 2.0), columns**2) / 2
        # Under a dense matrix of given values, as in a Gaussian process, the rows are fewer.
        self._by_rows = rows.matrix.nnz + count * width * (1 + width / 20) < products
        if self._by_rows:
            self.pattern = Pattern(scipy.sparse.csr_array(np.ones((rows.size, rows.size))))
            place = self.pattern.place[rows.unknown[rows.matrix.indices]]
            cells = (sparse.entry_rows(rows.matrix) * width + place, rows.key[rows.matrix.indices])
            self._assemble = scipy.sparse.csr_array(
                (rows.matrix.data, cells), shape=(count * width, rows.key.max() + 1)
            )
            self._first, self._second = self.pattern.places()
        else:
            if products > _MAX_PRODUCTS:
                raise TooLarge
            gram = sparse.gram(rows.matrix).tocoo()
            first, second = rows.unknown[gram.row], rows.unknown[gram.col]
            linked = scipy.sparse.csr_array(
                (np.ones(gram.nnz), (first, second)), shape=(width, width)
            )[:-1, :-1]
            self.pattern = Pattern(linked if links is None else linked + links)
            first, second = self.pattern.place[first], self.pattern.place[second]
            upper = first <= second
            keys = rows.key[gram.row[upper]], rows.key[gram.col[upper]]
            (self._first, self._second), which = distinct(np.minimum(*keys), np.maximum(*keys))
            cells = (self.pattern.entries(first[upper], second[upper]), which)
            self._assemble = scipy.sparse.csr_array(
                (gram.data[upper], cells), shape=(self.pattern.stored, len(self._first))
            )
            self._magnitude = abs(self._assemble[[rows.size]])
        self.work = self.pattern.work + self._assemble.nnz + len(self._first)
        self.peak = max(self.pattern.peak, *self._assemble.shape)

    def factor(self, givens: Array) -> tuple[Factors, Array]:
        size = self.pattern.size
        if self._by_rows:
            rows = (self._assemble @ givens[: self._assemble.shape[1]]).T.reshape(
                givens.shape[1], -1, size + 1
            )
            values = np.ascontiguousarray((rows.mT @ rows)[:, self._first, self._second].T)
            magnitude = values[size].copy()
        else:
            products = givens[self._first] * givens[self._second]
            values, magnitude = self._assemble @ products, (self._magnitude @ np.abs(products))[0]
        factors = Factors(self.pattern, values)
        return factors, np.finfo(float).eps * (factors.cancellation + magnitude)
