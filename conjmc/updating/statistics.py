"""All that is kept of one observed variable's data."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array, compact
from conjmc.numerics.qr import r_factors_of_runs

type Rows = tuple[Array, ...]  # a value for each input, with NaN for a missing observation

_MOST_RECENT, _LEAST_FOLDED = 32, 256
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


@dataclass(frozen=True)
class SufficientStats:
    """The log likelihood is that of the `tables`, plus `constant`, plus that of the `kept` rows.

    `log_density` is what PyMC's formula gave at the check point for the rows behind the tables,
    and `size` the sum of its terms' sizes. The tables must give the same.
    """

    tables: tuple[KeyedStats, ...] = ()
    constant: float = 0.0
    log_density: float = 0.0
    size: float = 0.0
    kept: tuple[Rows, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.tables or self.kept)

    def __add__(self, other: "SufficientStats") -> "SufficientStats":
        return SufficientStats(
            sum(map(_bounded, by_part(self.tables + other.tables)), ()),
            self.constant + other.constant,
            self.log_density + other.log_density,
            self.size + other.size,
            self.kept + other.kept,
        )

    def weighted(self, weight: float) -> "SufficientStats":
        """With the likelihood of the tables raised to this power."""
        tables = tuple(table.weighted(weight) for table in self.tables)
        constant, log_density = weight * self.constant, weight * self.log_density
        return SufficientStats(tables, constant, log_density, weight * self.size, self.kept)

    def folded(self) -> "SufficientStats":
        return dataclasses.replace(self, tables=tuple(map(fold, by_part(self.tables))))


def total(statistics: Sequence[SufficientStats]) -> SufficientStats:
    return sum(statistics, SufficientStats()).folded()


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


def _bounded(tables: tuple[KeyedStats, ...]) -> tuple[KeyedStats, ...]:
    """Fold small batches a few at a time, and into the large first table only when that pays."""
    if len(tables) < 2:
        return tables
    settled, *recent = tables
    if sum(map(len, recent)) > max(len(settled), _LEAST_FOLDED):
        return (fold(tables),)
    return (settled, fold(recent)) if len(recent) > _MOST_RECENT else tables
