"""The precision from a predictor whose coefficients are given values, as a Gaussian process's are.

Its terms in pairs of given values would number the cube of its points. So the rows' curvatures are
kept, and each value of the hyperparameters costs a dense product.
"""

import numpy as np
import scipy

from conjmc.numerics.arrays import Array, distinct

_LEAST_KEYS = 6  # given values for each unknown
_LEAST_FILLED = 0.2


class DenseMap:
    """A predictor's matrix in the unknowns, from its entries in z."""

    def __init__(self, rows: int, entries: tuple[Array, Array, Array], unknowns: Array) -> None:
        """`entries` are (row, element of z, value), and `unknowns` has one for each element."""
        row, column, data = entries
        [self.unknowns], which = distinct(unknowns[column])
        self.shape = rows, len(self.unknowns)
        cells = data, (row * len(self.unknowns) + which, column)
        self._scatter = scipy.sparse.csr_array(cells, shape=(rows * self.shape[1], len(unknowns)))

    def __call__(self, factors: Array) -> Array:
        """One for each column of `factors`, by which the elements of z multiply their unknowns."""
        return np.ascontiguousarray((self._scatter @ factors).T).reshape(-1, *self.shape)


def is_worth_a_product(rows: int, entries: int, unknowns: Array) -> bool:
    """Of a predictor with so many `entries`, in elements of z that have these `unknowns`."""
    count = len(np.unique(unknowns))
    return len(unknowns) > _LEAST_KEYS * count and entries > _LEAST_FILLED * rows * count


class DenseGram:
    """The entries of `left.T @ diag(h) @ right`, which join the unknowns `pairs`."""

    def __init__(self, left: DenseMap, right: DenseMap) -> None:
        self._left, self._right = left, right
        self.rows = max(left.shape[0], right.shape[0])
        self.pairs = np.reshape(np.meshgrid(left.unknowns, right.unknowns, indexing="ij"), (2, -1))
        self.work = (self.rows // 30 + 4) * self.pairs.shape[1]

    def fitted(self, h: Array) -> Array:
        """Between two scalar predictors there is one curvature."""
        return h if len(h) == self.rows else h.sum(0, keepdims=True)

    def __call__(self, h: Array, factors: Array) -> Array:
        left = self._left(factors)
        weighted = h.T[..., None] * (left if self._right is self._left else self._right(factors))
        if left.shape[1] < self.rows:  # a scalar predictor is on all the rows
            weighted = weighted.sum(1, keepdims=True)
        return np.asarray((left.mT @ weighted).reshape(factors.shape[1], -1).T)
