"""A sparse LDL factorisation of many matrices that share one pattern.

The pattern is analysed once. Each matrix is then a column of stored entries, and every step works
on all the columns together. The last row and column, "one", hold the linear and constant terms of
a quadratic, so the last pivot is its minimum.
"""

from dataclasses import dataclass

import numpy as np

from conjmc import dense, sparse
from conjmc.arrays import Array, Sparse, distinct, runs
from conjmc.gaussian import cholesky

_MAX_PAIRS = 40_000_000


@dataclass(frozen=True)
class _Level:
    """Columns that are eliminated together, with their off-diagonal `entries` in column order.

    Each pair of entries `left`, `right` of one column updates the entry `target`.
    """

    columns: slice
    entries: slice
    owner: Array
    neighbour: Array
    by_owner: Sparse
    left: Array
    right: Array
    target: Array
    updated: Array
    by_updated: Sparse


class Pattern:
    """Entries are stored as the whole diagonal, then the upper triangle, in elimination order."""

    def __init__(self, links: Sparse) -> None:
        self.size = size = links.shape[0]
        links = (abs(links) + sparse.diagonal(np.ones(size))).astype(bool).astype(float)
        remaining, steps = np.arange(size), []
        while len(remaining) and (
            len(remaining) <= cholesky.SMALL or cholesky.is_worth_a_level(links)
        ):
            chosen = cholesky.unlinked_columns(links)
            if len(remaining) <= cholesky.SMALL and chosen.sum() < 3:
                break
            coupling = links[chosen][:, ~chosen]
            links = (links[~chosen][:, ~chosen] + sparse.gram(coupling)).astype(bool).astype(float)
            steps.append((remaining[chosen], coupling, remaining[~chosen]))
            remaining = remaining[~chosen]
        pairs = sum(np.sum((np.diff(c.indptr) + 2.0) ** 2) / 2 for _, c, _ in steps)
        if len(remaining) > cholesky.MAX_DENSE or pairs > _MAX_PAIRS:
            raise cholesky.TooLarge
        self.place = np.argsort(np.concatenate([*(step[0] for step in steps), remaining, [size]]))
        self.core = slice(size - len(remaining), size + 1)

        codes = []
        for columns, coupling, later in steps:
            rows = self.place[columns] * (size + 1)
            linked = rows[sparse.entry_rows(coupling)] + self.place[later][coupling.indices]
            codes.append(np.sort(np.concatenate([linked, rows + size])))
        width = len(remaining) + 1
        above = np.triu_indices(width, 1)
        core_codes = (above[0] + self.core.start) * (size + 1) + above[1] + self.core.start
        self._codes = np.concatenate([*codes, core_codes])
        self.stored = size + 1 + len(self._codes)
        self.core_entries = self.entries(*np.meshgrid(*[np.arange(size + 1)[self.core]] * 2))
        self.levels: list[_Level] = []
        for level in codes:
            self.levels.append(self._level(level))
        self.work = int(pairs + 2 * self.stored + width**2 + width**3 / 100)
        self.peak = max([self.stored, *(len(level.left) for level in self.levels)])

    def entries(self, first: Array, second: Array) -> Array:
        """Where the entries between these places are stored."""
        codes = np.minimum(first, second) * (self.size + 1) + np.maximum(first, second)
        return np.where(first == second, first, self.size + 1 + np.searchsorted(self._codes, codes))

    def places(self) -> tuple[Array, Array]:
        """The row and column of each stored entry."""
        rows, columns = np.divmod(self._codes, self.size + 1)
        diagonal = np.arange(self.size + 1)
        return np.concatenate([diagonal, rows]), np.concatenate([diagonal, columns])

    def _level(self, codes: Array) -> _Level:
        column, neighbour = np.divmod(codes, self.size + 1)
        start = self.levels[-1].entries.stop if self.levels else self.size + 1
        owner, position = column - column[0], np.arange(len(codes))
        left, right = runs(position, np.searchsorted(owner, owner, side="right") - position)
        target = self.entries(neighbour[left], neighbour[right])
        [updated], which = distinct(target)
        return _Level(
            slice(column[0], column[-1] + 1),
            slice(start, start + len(codes)),
            owner,
            neighbour,
            sparse.summing(owner, owner[-1] + 1),
            left,
            right,
            target,
            updated,
            sparse.summing(which, len(updated)),
        )


class Factors:
    """The quadratics `v @ matrix @ v`, with v = (x, 1), that the columns of `values` store.

    `values` is overwritten. `log_integral` is that of exp(-quadratic / 2) over x, `log_volume`
    the same without the minimum, and `cancellation` the growth of rounding errors in the pivots.
    """

    def __init__(self, pattern: Pattern, values: Array) -> None:
        self._pattern, self._values, size = pattern, values, pattern.size
        values[size] += 1  # keeps the last pivot positive when the fit is perfect
        diagonal = values[:size].copy()
        for level in pattern.levels:
            coupling = values[level.entries]
            multipliers = coupling / values[level.columns].take(level.owner, axis=0)
            products = multipliers.take(level.left, axis=0)
            products *= coupling.take(level.right, axis=0)
            values[level.updated] -= level.by_updated @ products
            coupling[...] = multipliers
        core = np.ascontiguousarray(values.T).take(pattern.core_entries, axis=1)
        self._core = dense.or_nan(np.linalg.cholesky, core)
        values[pattern.core] = np.diagonal(self._core, axis1=1, axis2=2).T ** 2
        pivots = values[:size]
        self.log_volume = (size * np.log(2 * np.pi) - np.log(pivots).sum(0)) / 2
        self.log_integral = self.log_volume - (values[size] - 1) / 2
        self.cancellation = (diagonal / pivots).sum(0)

    def solve(self, noise: Array | None = None) -> Array:
        """v at the minimum, in the pattern's order; with standard `noise` (P, S), a draw of it."""
        pattern, values, core = self._pattern, self._values, self._core
        solved = np.ones((pattern.size + 1, values.shape[1]))
        inner = slice(pattern.core.start, pattern.size)
        target = -core[:, -1, :-1] if noise is None else noise[inner].T - core[:, -1, :-1]
        solved[inner] = dense.solve_triangular(core[:, :-1, :-1].mT, target[..., None], False)[
            ..., 0
        ].T
        for level in reversed(pattern.levels):
            pull = level.by_owner @ (values[level.entries] * solved.take(level.neighbour, axis=0))
            if noise is not None:
                pull -= noise[level.columns] / np.sqrt(values[level.columns])
            np.negative(pull, out=solved[level.columns])
        return solved[pattern.place]

    def covariance(self) -> Array:
        """The stored entries of the covariance of v, by Takahashi's recurrence."""
        pattern, values = self._pattern, self._values
        stored, root = np.zeros(values.shape), self._core[:, :-1, :-1]
        inverse = dense.solve_triangular(root, np.eye(root.shape[-1]))
        stored[pattern.core_entries[:-1, :-1]] = np.moveaxis(inverse.mT @ inverse, 0, -1)
        for level in reversed(pattern.levels):
            multipliers, shared, count = (
                values[level.entries],
                stored[level.target],
                len(level.owner),
            )
            own = sparse.summing(level.left, count) @ (multipliers[level.right] * shared)
            mirrored = sparse.summing(level.right, count, 1.0 * (level.left != level.right))
            own += mirrored @ (multipliers[level.left] * shared)
            stored[level.entries] = -own
            stored[level.columns] = 1 / values[level.columns] + level.by_owner @ (multipliers * own)
        return stored
