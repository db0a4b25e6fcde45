"""Sufficient statistics, which can be added, discounted and folded to a fixed size."""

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
    """Rows of statistics under integer keys.

    Under each key, only the totals of `sums` and the Gram matrix of `roots` matter. `part` numbers
    the reducer that made it, among those of its variable. A hurdle has two.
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
    """All that is kept of one observed variable's data.

    The log likelihood is that of `keyed`, plus `constant`, plus that of the `kept` rows. PyMC's
    logp of the rows behind `keyed` was `log_density` at the check point, which `keyed` must give
    too, and `size` is the sum of its terms' sizes.
    """

    keyed: tuple[KeyedStats, ...] = ()
    constant: float = 0.0
    log_density: float = 0.0
    size: float = 0.0
    kept: tuple[Rows, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.keyed or self.kept)

    def __add__(self, other: "SufficientStats") -> "SufficientStats":
        return SufficientStats(
            sum(map(_bounded, by_part(self.keyed + other.keyed)), ()),
            self.constant + other.constant,
            self.log_density + other.log_density,
            self.size + other.size,
            self.kept + other.kept,
        )

    def weighted(self, weight: float) -> "SufficientStats":
        """With the likelihood of `keyed` raised to this power."""
        keyed = tuple(stats.weighted(weight) for stats in self.keyed)
        constant, log_density = weight * self.constant, weight * self.log_density
        return SufficientStats(keyed, constant, log_density, weight * self.size, self.kept)

    def folded(self) -> "SufficientStats":
        return dataclasses.replace(self, keyed=tuple(map(fold, by_part(self.keyed))))


def total(statistics: Sequence[SufficientStats]) -> SufficientStats:
    return sum(statistics, SufficientStats()).folded()


def by_part(keyed: Sequence[KeyedStats]) -> list[tuple[KeyedStats, ...]]:
    parts = sorted({int(stats.part) for stats in keyed})
    return [tuple(stats for stats in keyed if stats.part == part) for part in parts]


def fold(keyed: Sequence[KeyedStats], overwrite: bool = False) -> KeyedStats:
    """Join statistics of one part, so that a key has no more rows than `roots` has columns.

    It may `overwrite` their arrays.
    """
    stats = keyed[0]
    if len(keyed) > 1:
        columns = zip(*((t.keys, t.sums, t.roots) for t in keyed), strict=True)
        keys, sums, roots = map(np.concatenate, columns)
        stats = KeyedStats(keys, sums, roots, stats.part)
    if not len(stats):
        return stats
    distinct = compact(stats.keys)
    varying = distinct[:, np.any(distinct != distinct[0], axis=0)]
    starts = np.zeros(1, dtype=int)
    if varying.size:
        order = np.lexsort(varying.T)
        stats, varying = stats[order], varying[order]
        starts = np.append(0, 1 + np.flatnonzero(np.any(varying[1:] != varying[:-1], axis=1)))
    keys, totals = stats.keys[starts], np.add.reduceat(stats.sums, starts)
    if not stats.roots.size:
        return KeyedStats(keys, totals, stats.roots[starts], stats.part)
    counts, roots = r_factors_of_runs(np.diff(starts, append=len(stats)), stats.roots, overwrite)
    sums = np.zeros((len(roots), totals.shape[1]))
    sums[np.cumsum(counts) - counts] = totals
    return KeyedStats(np.repeat(keys, counts, axis=0), sums, np.array(roots), stats.part)


def _bounded(keyed: tuple[KeyedStats, ...]) -> tuple[KeyedStats, ...]:
    """Fold small batches a few at a time, and into the large first one only when that pays."""
    if len(keyed) < 2:
        return keyed
    settled, *recent = keyed
    if sum(map(len, recent)) > max(len(settled), _LEAST_FOLDED):
        return (fold(keyed),)
    return (settled, fold(recent)) if len(recent) > _MOST_RECENT else keyed
