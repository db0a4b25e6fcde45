"""Numbers the values that depend on the remainder, so that forms can refer to them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conjmc.numerics.arrays import Array, Shape, Sparse, compact, distinct
from conjmc.numerics.sparse import summing


class Tape:
    """The steps that compute the vector g of given values. An index into g is a key, and g[0] is 1.

    Values are the elements of `sources`, which are expressions in the remainder alone, and what is
    derived from those. Forms hold keys in place of numbers, so the data is reduced once, and
    each value of the remainder costs only a run of the tape.
    """

    def __init__(self) -> None:
        self.count, self.rows = 1, 0  # the keys, and the values that are summed without one
        self.sources: list[Any] = []
        self._steps: list[tuple[slice, Callable[[Array, Sequence[Array]], Array]]] = []

    def source(self, symbol: Any, shape: Shape, function: Callable[[Array], Array]) -> Array:
        """Keys for the elements of `function(symbol)`."""
        index, size = len(self.sources), int(np.prod(shape))
        self.sources.append(symbol)
        keys = self._add(size, lambda g, x: function(x[index]).reshape(g.shape[1], size).T)
        return keys.reshape(shape)

    def apply(self, function: Callable[[Array], Array], keys: Array) -> Array:
        """Keys for an elementwise function that leaves 1 as it is."""
        [used], which = distinct(keys)
        live = used[used != 0]
        derived = np.zeros(len(used), dtype=int)
        derived[used != 0] = self._add(len(live), lambda g, _: function(g[live]))
        return np.asarray(derived[which])

    def power(self, keys: Array, exponent: float) -> Array:
        if exponent == -2:  # the usual one, for which NumPy has no quick way
            return self.apply(lambda g: 1 / (g * g), keys)
        return keys if exponent == 1 else self.apply(lambda g: g**exponent, keys)

    def product(self, first: Array, second: Array) -> Array:
        if not (compact(first).any() and compact(second).any()):
            return np.asarray(compact(first) + compact(second))
        (left, right), which = distinct(first, second)
        derived, both = left + right, (left != 0) & (right != 0)
        left, right = left[both], right[both]
        derived[both] = self._add(len(left), lambda g, _: g[left] * g[right])
        return np.asarray(derived[which])

    def sums_of_squares(self, matrix: Sparse, groups: Array) -> Array:
        """Keys for the sum of the squares of `matrix @ g` in each of the rows' `groups`."""
        count = int(groups.max(initial=-1)) + 1
        add = None if count == 1 else summing(groups, count)
        self.rows += len(groups)

        def step(g: Array, _: Sequence[Array]) -> Array:
            rows = matrix @ g[: matrix.shape[1]]
            sums = np.einsum("ij,ij->j", rows, rows) if add is None else add @ (rows * rows)
            return np.asarray(sums)

        return self._add(count, step)

    def run(self, sources: Sequence[Array], count: int) -> Array:
        """g, of shape (keys, count), from the sources' values along a first axis of that length."""
        givens = np.empty((self.count, count))
        givens[0] = 1
        for keys, step in self._steps:
            givens[keys] = step(givens, sources)
        return givens

    def _add(self, size: int, step: Callable[[Array, Sequence[Array]], Array]) -> Array:
        start, self.count = self.count, self.count + size
        if size:
            self._steps.append((slice(start, self.count), step))
        return np.arange(start, self.count)


ONE = -1


class Columns:
    """What the columns of affine forms stand for: `x[unknown] * g[key]`.

    An unknown is numbered by its own column, whose key is 0. The unknown `ONE` is the number 1.
    """

    def __init__(self, unknowns: int = 0) -> None:
        self.tape = Tape()
        self.unknown, self.key = np.arange(unknowns), np.zeros(unknowns, dtype=int)

    def __len__(self) -> int:
        return len(self.key)

    def new_unknowns(self, count: int) -> Array:
        return self._add(len(self) + np.arange(count), np.zeros(count, dtype=int))

    def of_keys(self, keys: Array) -> Array:
        [used], which = distinct(keys)
        return np.asarray(self._add(np.full(len(used), ONE), used)[which])

    def times(self, columns: Array, keys: Array) -> Array:
        (used, factors), which = distinct(columns, keys)
        products = np.broadcast_to(self.tape.product(self.key[used], factors), used.shape)
        return np.asarray(self._add(self.unknown[used], products)[which])

    def numbered(self) -> tuple[Array, Array]:
        """The unknowns' own columns, and each column's place among them, with `ONE` after all."""
        own = np.flatnonzero(self.unknown == np.arange(len(self)))
        return own, np.where(self.unknown == ONE, len(own), np.searchsorted(own, self.unknown))

    def is_fixed(self, columns: Array) -> bool:
        """Whether the columns are all unknowns as they stand."""
        return bool(np.all(self.unknown[columns] == columns))

    def _add(self, unknown: Array, key: Array) -> Array:
        start = len(self)
        self.unknown, self.key = np.append(self.unknown, unknown), np.append(self.key, key)
        return np.arange(start, len(self))
