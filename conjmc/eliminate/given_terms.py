"""The terms of the log likelihood that depend on the remainder through given values."""

import numpy as np
import scipy

from conjmc.numerics.arrays import Array, Shape, Sparse, compact, distinct, scatter_sum


class GivenTerms:
    """`weights @ log(g)`, and decays `matrix @ g` for the slots. Rows are summed by key."""

    def __init__(self) -> None:
        nothing = np.empty(0, dtype=int)
        self._logs, self._decays = [(nothing, np.empty(0))], [(nothing, nothing, np.empty(0))]
        self._positive = [nothing]

    def add_log(self, key: Array, weights: Array | float, shape: Shape) -> None:
        if compact(key).any():
            [keys], which = distinct(key)
            sums = scatter_sum(which, weights, shape, len(keys))
            self._logs.append((keys[sums != 0], sums[sums != 0]))

    def add_decay(self, slot: Array, key: Array, weights: Array | float, shape: Shape) -> None:
        (slots, keys), which = distinct(slot, key)
        self._decays.append((slots, keys, scatter_sum(which, weights, shape, len(keys))))

    def require_positive(self, key: Array) -> None:
        self._positive += distinct(key)[0]

    def logs(self) -> tuple[Array, Array]:
        keys, weights = map(np.concatenate, zip(*self._logs, strict=True))
        return keys, weights

    def decays(self, slots: int, keys: int) -> Sparse:
        slot, key, weights = map(np.concatenate, zip(*self._decays, strict=True))
        return scipy.sparse.csr_array((weights, (slot, key)), shape=(slots, keys))

    def positive(self) -> Array:
        return np.concatenate(self._positive)
