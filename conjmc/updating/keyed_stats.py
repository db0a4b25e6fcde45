"""Statistics as rows under integer keys. Rows with one key can be folded into a few."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array, compact
from conjmc.numerics.qr import r_factors_of_runs

_FIRST = np.int64(0)


@dataclass(frozen=True)
class KeyedStats:
    """Under each key, only the totals of `sums` and the Gram matrix of `roots` matter.

    `part` numbers the reducer that made it, among those of its variable. A hurdle has two.
    """

    keys: Array
    sums: Array
    roots: Array
    part: np.int64 = _FIRST

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Array) -> "KeyedStats":
        return KeyedStats(self.keys[rows], self.sums[rows], self.roots[rows], self.part)

    def weighted(self, weight: float) -> "KeyedStats":
        return KeyedStats(self.keys, self.sums * weight, self.roots * weight**0.5, self.part)


def by_part(tables: Sequence[KeyedStats]) -> list[tuple[KeyedStats, ...]]:
    parts = sorted({int(table.part) for table in tables})
    return [tuple(table for table in tables if table.part == part) for part in parts]


def fold(tables: Sequence[KeyedStats], overwrite: bool = False) -> KeyedStats:
    """Those of one part as a new table, in which a key has no more rows than `roots` has columns.

    It may `overwrite` the tables.
    """
    table = tables[0]
    if len(tables) > 1:
        columns = zip(*((t.keys, t.sums, t.roots) for t in tables), strict=True)
        keys, sums, roots = map(np.concatenate, columns)
        table = KeyedStats(keys, sums, roots, table.part)
    if not len(table):
        return table
    distinct = compact(table.keys)
    varying = distinct[:, np.any(distinct != distinct[0], axis=0)]
    starts = np.zeros(1, dtype=int)
    if varying.size:
        order = np.lexsort(varying.T)
        table, varying = table[order], varying[order]
        starts = np.append(0, 1 + np.flatnonzero(np.any(varying[1:] != varying[:-1], axis=1)))
    keys, totals = table.keys[starts], np.add.reduceat(table.sums, starts)
    if not table.roots.size:
        return KeyedStats(keys, totals, table.roots[starts], table.part)
    counts, roots = r_factors_of_runs(np.diff(starts, append=len(table)), table.roots, overwrite)
    sums = np.zeros((len(roots), totals.shape[1]))
    sums[np.cumsum(counts) - counts] = totals
    return KeyedStats(np.repeat(keys, counts, axis=0), sums, np.array(roots), table.part)
