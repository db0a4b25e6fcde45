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
_SPARSE_SHARE = 0.08  # a column with more links than this is quicker left to LAPACK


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
    """The unknowns have `place`s in elimination order. Entries are stored as the diagonal of the
    levels, their upper triangle, and then the dense core, of which one triangle is used.
    """

    def __init__(self, links: Sparse) -> None:
        self.size = size = links.shape[0]
        links = (abs(links) + sparse.diagonal(np.ones(size))).astype(bool).astype(float)
        remaining, steps = np.arange(size), []
        while len(remaining) and (
            len(remaining) <= cholesky.SMALL or cholesky.is_worth_a_level(links)
        ):
            chosen = cholesky.unlinked_columns(links)
            if cholesky.SMALL < len(remaining) <= cholesky.MAX_DENSE:
                chosen &= np.diff(links.indptr) < _SPARSE_SHARE * len(remaining)
            if chosen.sum() < 3 and len(remaining) <= cholesky.MAX_DENSE:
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
        self.width = width = len(remaining) + 1
        self._codes = np.concatenate([np.empty(0, dtype=int), *codes])
        self.dense = slice(self.core.start + len(self._codes), None)
        self.stored = self.dense.start + width**2
        self.diagonal = self.entries(np.arange(size + 1), np.arange(size + 1))
        self.levels: list[_Level] = []
        for level in codes:
            self.levels.append(self._level(level))
        self.work = int(4 * pairs + 3 * self.stored + width**3 / 120)
        self.peak = max([self.stored, *(len(level.left) for level in self.levels)])

    def entries(self, first: Array, second: Array) -> Array:
        """Where the entries between these places are stored."""
        low, high, start = np.minimum(first, second), np.maximum(first, second), self.core.start
        entries = np.where(
            low < start, low, self.dense.start + (low - start) * self.width + high - start
        )
        off = (low < start) & (low != high)
        entries[off] = start + np.searchsorted(self._codes, low[off] * (self.size + 1) + high[off])
        return entries

    def _level(self, codes: Array) -> _Level:
        column, neighbour = np.divmod(codes, self.size + 1)
        start = self.levels[-1].entries.stop if self.levels else self.core.start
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

    `values` is overwritten. `log_integral` is that of exp(-quadratic / 2) over x, and `log_volume`
    the same without the minimum. `rounding` is their likely error, given the `magnitudes` of the
    terms that were summed to give each diagonal entry.
    """

    def __init__(self, pattern: Pattern, values: Array, magnitudes: Array) -> None:
        self._pattern, self._values, size = pattern, values, pattern.size
        values[-1] += 1  # keeps the last pivot positive when the fit is perfect
        for level in pattern.levels:
            coupling = values[level.entries]
            multipliers = coupling / values[level.columns].take(level.owner, axis=0)
            products = multipliers.take(level.left, axis=0)
            products *= coupling.take(level.right, axis=0)
            values[level.updated] -= level.by_updated @ products
            coupling[...] = multipliers
        core = values[pattern.dense].reshape(pattern.width, pattern.width, -1).T
        self._core = dense.or_nan(np.linalg.cholesky, core)
        roots = np.diagonal(self._core, axis1=1, axis2=2).T
        pivots = np.concatenate([values[: pattern.core.start], roots[:-1] ** 2])
        self.log_volume = (size * np.log(2 * np.pi) - np.log(pivots).sum(0)) / 2
        self.log_integral = self.log_volume - (roots[-1] ** 2 - 1) / 2
        self.rounding = np.finfo(float).eps * ((magnitudes[:-1] / pivots).sum(0) + magnitudes[-1])

    def solve(self, noise: Array) -> Array:
        """A draw of x from standard `noise`, of shape (P, S); with zeros, the minimum."""
        pattern, values, core = self._pattern, self._values, self._core
        solved = np.ones((pattern.size + 1, values.shape[1]))
        # The last row asks that the last coordinate be 1.
        target = np.concatenate([noise[pattern.core.start :].T, core[:, -1:, -1]], axis=1)
        solved[pattern.core] = dense.solve_triangular(core.mT, target[..., None], False)[..., 0].T
        for level in reversed(pattern.levels):
            pull = level.by_owner @ (values[level.entries] * solved.take(level.neighbour, axis=0))
            pull -= noise[level.columns] / np.sqrt(values[level.columns])
            np.negative(pull, out=solved[level.columns])
        return solved[pattern.place[:-1]]

    def covariance(self) -> Array:
        """The stored entries of the covariance of v, by Takahashi's recurrence."""
        pattern, values = self._pattern, self._values
        stored, root = np.zeros(values.shape), self._core[:, :-1, :-1]
        inverse = dense.solve_triangular(root, np.eye(root.shape[-1]))
        stored[pattern.dense].reshape(pattern.width, pattern.width, -1)[:-1, :-1] = (
            inverse.mT @ inverse
        ).T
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
