"""Gaussian terms as rows of a least-squares problem, with repeated rows pooled."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, by_rows, compact


@dataclass(frozen=True)
class Noise:
    """The precision of n vectors of length D; scalars are vectors of length 1.

    Multiplying residual i by `weight[i] * whitener[which[i]]` leaves independent entries, of
    precision u[slot[i]] * g[key[i]], with u[0] = g[0] = 1. If `wishart`, it leaves a vector whose
    precision is the matrix that starts at u[slot[i, 0]].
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
        weighted = residual * self.weight[:, None]
        return Residuals(weighted, self.slot, self.wishart, self.key[:, None])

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


def pool(
    matrix: Sparse, pick: Array, target: Array, noise: Noise
) -> tuple[Rows, Iterable[Residuals]]:
    """Replace vectors that have the same mean by their average and their scatter about it.

    The means are `(matrix @ x)[pick]`.
    """
    group, groups = pick[:, 0], matrix.shape[0]
    fields = [pick, noise.which, noise.slot, noise.key]
    member = _members(group, groups) if pick.size > groups else None
    must_agree = fields[1:] if pick.shape[1] == 1 else fields
    if member is None or not all(_is_uniform(group, member, x) for x in must_agree):
        return Rows(matrix[pick.ravel()], target, noise), ()

    # Measuring from one member of each group keeps the digits of data at a large offset.
    first, weights, shift = target[member], np.zeros(groups), np.zeros((target.shape[1], groups))
    for _, codes, values, weight in by_rows(group.shape, group, target, noise.weight, least=groups):
        codes, precision = codes.copy(), weight**2
        weights += np.bincount(codes, precision, groups)
        for sums, deviation in zip(shift, (values - first.take(codes, axis=0)).T, strict=True):
            sums += np.bincount(codes, deviation * precision, groups)
    seen = weights > 0
    shift = (shift / np.where(seen, weights, 1)).T

    def within() -> Iterator[Residuals]:
        arrays = (group, target, noise.weight, noise.which, noise.slot, noise.key)
        chunks = by_rows(group.shape, *arrays, least=groups)
        for _, codes, values, weight, which, slot, key in chunks:
            scatter = values - first.take(codes, axis=0) - shift.take(codes, axis=0)
            yield Noise(weight, noise.whitener, which, slot, key, noise.wishart).whiten(scatter)

    pick, which, slot, key = (x[member[seen]] for x in fields)
    pooled = Noise(np.sqrt(weights[seen]), noise.whitener, which, slot, key, noise.wishart)
    return Rows(matrix[pick.ravel()], (first + shift)[seen], pooled), within()


def _members(group: Array, groups: int) -> Array:
    """One row of each group that has any."""
    member, start = np.zeros(groups, dtype=int), 0
    for (count,), codes in by_rows(group.shape, group):
        member[codes], start = np.arange(start, start + count), start + count
    return member


def _is_uniform(group: Array, member: Array, values: Array) -> bool:
    """Whether the rows of each group have the same values."""
    if len(compact(values)) == 1:
        return True
    table, chunks = values[member], by_rows(group.shape, group, values)
    return all(np.array_equal(table.take(codes, axis=0), part) for _, codes, part in chunks)
