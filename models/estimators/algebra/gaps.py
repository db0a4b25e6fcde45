"""Rows with gaps, in groups whose conditionals can be solved in one call."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.numerics.arrays import Array, spans

_EXACT_BITS = 52  # of a float, which then numbers every pattern


@dataclass(frozen=True)
class GapGroup:
    """Rows that each lack equally many cells: row i lacks the columns `patterns[which[i]]`."""

    rows: Array
    patterns: Array
    which: Array

    @property
    def cells(self) -> tuple[Array, Array]:
        """An index of the missing cells, row by row."""
        return self.rows[:, None], self.patterns[self.which]

    def blocks(self, matrices: Array) -> Array:
        """Return each pattern's rows and columns of a matrix, or of each in a stack."""
        return matrices[..., self.patterns[:, :, None], self.patterns[:, None, :]]


def groups(missing: Array, depth: int | None = None) -> Iterator[GapGroup]:
    """Yield the rows that have gaps, so few at a time that their blocks stay small.

    A block has a row for each gap, and as many columns, or `depth` if that is fewer.
    """
    width = missing.shape[1]
    if width <= _EXACT_BITS:
        keys = missing @ 2.0 ** np.arange(width)
    else:
        packed = np.ascontiguousarray(np.packbits(missing, axis=1))
        keys = packed.view(f"V{packed.shape[1]}").ravel()
    order = np.argsort(keys)
    is_first = np.append(True, keys[order[1:]] != keys[order[:-1]])[: len(order)]
    masks, which = missing[order[is_first]], np.cumsum(is_first) - 1
    counts = masks.sum(axis=1)
    by_row = counts[which]
    for count in np.unique(counts[counts > 0]).tolist():
        places, has_count = np.flatnonzero(by_row == count), counts == count
        patterns = np.nonzero(masks[has_count])[1].reshape(-1, count)
        numbers = np.cumsum(has_count) - 1
        step = max(limits.CHUNK_STACK // (count * min(count, depth or count)), 1)
        for span in spans(len(places), step):
            numbered = numbers[which[places[span]]]  # they ascend, as the rows are sorted
            used = patterns[numbered[0] : numbered[-1] + 1]
            yield GapGroup(order[places[span]], used, numbered - numbered[0])
