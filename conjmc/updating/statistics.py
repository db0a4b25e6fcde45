"""All that is kept of one observed variable's data."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from conjmc.numerics.arrays import Array
from conjmc.updating.keyed_stats import KeyedStats, by_part, fold

type Rows = tuple[Array, ...]  # a value for each input, with NaN for a missing observation

_MOST_RECENT, _LEAST_FOLDED = 32, 256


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


def _bounded(tables: tuple[KeyedStats, ...]) -> tuple[KeyedStats, ...]:
    """Fold small batches a few at a time, and into the large first table only when that pays."""
    if len(tables) < 2:
        return tables
    settled, *recent = tables
    if sum(map(len, recent)) > max(len(settled), _LEAST_FOLDED):
        return (fold(tables),)
    return (settled, fold(recent)) if len(recent) > _MOST_RECENT else tables
