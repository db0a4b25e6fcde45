"""Replaces many rows with the same gaps by a few that give a sweep the same statistics."""

from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.numerics.dense import bartlett_factors
from conjmc.numerics.qr import blockwise_r_factor
from conjmc.routes.factor.kernels.sparse import SparseTable
from conjmc.routes.factor.kernels.table import Table


@dataclass(frozen=True)
class Compressed:
    """A table rotated so that its data lies in few rows.

    The scores of the rows left empty matter only through their Gram matrix, which is a Wishart.
    K `empty` rows (patterns, K) stand for them all: Bartlett's factor, with these `degrees`.
    """

    table: Table
    empty: Array
    degrees: Array

    def noise(self, rng: np.random.Generator, chains: int) -> Array:
        latent = self.empty.shape[1]
        noise = rng.standard_normal((chains, len(self.table.pattern), latent))
        if len(self.empty):
            noise[:, self.empty] = bartlett_factors(self.degrees, (chains, len(self.empty)), rng).mT
        return noise


def compress(table: Table, latent: int) -> Compressed:
    if isinstance(table, SparseTable):
        return Compressed(table, np.empty((0, latent), dtype=int), np.empty((0, latent)))
    known, width = table.fixed.shape[1], table.values.shape[1]
    ranks = np.count_nonzero(table.counts, axis=1) + known
    large = np.flatnonzero(table.sizes > ranks + latent)
    kept = np.flatnonzero(~np.isin(table.pattern, large))
    blocks, patterns = [np.hstack([table.fixed[kept], table.values[kept]])], [table.pattern[kept]]
    for pattern in large:
        columns = np.append(np.ones(known, dtype=bool), table.counts[pattern] > 0)
        block = np.zeros((ranks[pattern] + latent, known + width))
        triangle = _triangle(table, np.flatnonzero(table.pattern == pattern), columns)
        block[: ranks[pattern], columns] = np.sqrt(table.copies) * triangle
        blocks.append(block)
        patterns.append(np.full(len(block), pattern))
    rows, ends = np.concatenate(blocks), np.cumsum([len(block) for block in blocks])[1:]
    values, fixed = np.ascontiguousarray(rows[:, known:]), np.ascontiguousarray(rows[:, :known])
    return Compressed(
        Table(values, fixed, np.concatenate(patterns), table.counts, table.scatter),
        empty=ends[:, None] - latent + np.arange(latent),
        degrees=(table.sizes - ranks)[large, None] - np.arange(latent),
    )


def _triangle(table: Table, rows: Array, columns: Array) -> Array:
    """The R factor of some rows and columns of the fixed design and the values, side by side."""

    def block(span: slice) -> Array:
        cells = np.hstack([table.fixed[rows[span]], table.values[rows[span]]])
        return cells if columns.all() else cells[:, columns]

    return blockwise_r_factor(block, len(rows), int(columns.sum()))
