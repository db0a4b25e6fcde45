"""Gaussian terms as rows of a least-squares problem, with repeated rows pooled."""

from dataclasses import dataclass

import numpy as np

from conjmc import sparse
from conjmc.arrays import Array, Sparse, compact


@dataclass(frozen=True)
class Noise:
    """The precision of n vectors of length D; scalars are vectors of length 1.

    Multiplying residual i by `weight[i] * whitener[which[i]]` leaves independent entries, of
    precision u[slot[i]] * g[key[i]], with u[0] = g[0] = 1. If `wishart`, it leaves a vector whose precision is the
    matrix that starts at u[slot[i, 0]].
    """

    weight: Array
    whitener: Array
    which: Array
    slot: Array
    key: Array
    wishart: bool = False

    @classmethod
    def unit(cls, count: int) -> "Noise":
        zeros = np.broadcast_to(0, count)
        return cls(np.broadcast_to(1.0, count), np.ones((1, 1, 1)), zeros, zeros[:, None], zeros)

    @property
    def is_diagonal(self) -> bool:
        return self.wishart or self.whitener.shape[-1] == 1

    def whiten(self, residual: Array) -> "Residuals":
        if not self.is_diagonal:
            if len(self.whitener) == 1:
                residual = residual @ self.whitener[0].T
            else:
                residual = np.matvec(self.whitener[self.which], residual)
        return Residuals(
            residual * self.weight[:, None], self.slot, self.wishart, self.key[:, None]
        )

    def whitening_matrix(self) -> Sparse:
        count, width = self.slot.shape
        if self.is_diagonal:
            return sparse.diagonal(np.repeat(self.weight, width))
        blocks = self.whitener[self.which] * self.weight[:, None, None]
        columns = np.repeat(np.arange(count * width).reshape(count, width), width, axis=0)
        matrix = sparse.from_rows(blocks.reshape(-1, width), columns, count * width)
        matrix.eliminate_zeros()
        return matrix


@dataclass(frozen=True)
class Residuals:
    """Whitened residuals in which no unknown is left, and their precisions as in `Noise`."""

    values: Array
    slot: Array
    wishart: bool
    key: Array | int = 0


@dataclass(frozen=True)
class Rows:
    """`matrix @ x`, as n vectors of length D, equals `target` up to `noise`."""

    matrix: Sparse
    target: Array
    noise: Noise


def pool(matrix: Sparse, pick: Array, target: Array, noise: Noise) -> tuple[Rows, Residuals | None]:
    """Replace vectors that have the same mean by their average and their scatter about it.

    The means are `(matrix @ x)[pick]`.
    """
    group, groups = np.ascontiguousarray(pick[:, 0]), matrix.shape[0]
    fields = (pick, noise.which, noise.slot, noise.key)
    tables = [_by_group(group, x, groups) for x in fields] if pick.size > groups else []
    if not tables or not all(map(_is_uniform, [group] * len(fields), tables, fields)):
        return Rows(matrix[pick.ravel()], target, noise), None

    precision = compact(noise.weight) ** 2
    uniform = precision.size == 1
    weights = np.bincount(group, None if uniform else precision, groups).astype(float)
    seen = weights > 0
    # Measuring from one member of each group keeps the digits of data at a large offset.
    centre = _by_group(group, target, groups)
    scatter = target - centre[group]
    for column in range(target.shape[1]):
        deviation = scatter[:, column]
        shift = np.bincount(group, deviation if uniform else deviation * precision, groups)
        shift[seen] /= weights[seen]
        deviation -= shift[group]
        centre[:, column] += shift

    pick, which, slot, key = (table[seen] for table in tables)
    weight = np.sqrt(weights[seen] * (precision if uniform else 1))
    pooled = Noise(weight, noise.whitener, which, slot, key, noise.wishart)
    return Rows(matrix[pick.ravel()], centre[seen], pooled), noise.whiten(scatter)


def _by_group(group: Array, values: Array, groups: int) -> Array:
    """One member's values for each group."""
    table = np.zeros((groups, *values.shape[1:]), dtype=values.dtype)
    if len(compact(values)) == 1:
        table[:] = values[0]
    else:
        table[group] = values
    return table


def _is_uniform(group: Array, table: Array, values: Array) -> bool:
    return len(compact(values)) == 1 or np.array_equal(table[group], values)
