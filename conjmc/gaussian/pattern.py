"""A sparse LDL factorisation of many matrices that share one pattern.

The pattern is analysed once. Each matrix is then a column of stored entries, and every step works
on all the columns together. The last row and column, "one", hold the linear and constant terms of
a quadratic, so the last pivot is its minimum. Before it comes the border, if there is one: unknowns
that are linked to most others, as predictors are to the effects of groups.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.gaussian import cholesky
from conjmc.numerics import dense, sparse
from conjmc.numerics.arrays import Array, Sparse, distinct, runs, spans

_SPARSE_SHARE = 0.08  # a column with more links than this is quicker left to LAPACK
_LEAST_BORDER, _LEAST_BORDERED = 4, 200  # below these widths and sizes, dense products do not pay
# For a sampler's maps, the core is inverted and then used often, and matrices come by the dozen.
# The products of only so many pairs are then made at once, to stay in the cache.
_SPARSE_SHARE_FOR_MAPS, _PAIRS_FOR_MAPS = 0.15, 2**13
_MOST_STRIPS, _LEAST_STRIPPED = 24, 16_000  # calls for a level, and the elements that repay them


@dataclass(frozen=True)
class _Update:
    """Some of a level's `pairs`, and the matrix that sums their products for each of `entries`."""

    pairs: slice
    entries: Array
    by_entry: Sparse


@dataclass(frozen=True)
class _Alike:
    """A level's `columns` that have equally many `entries`, which are a row for each.

    A strip is a pair of those positions, with the one entry or the distinct ones that it updates.
    """

    columns: Array
    entries: Array
    strips: list[tuple[int, int, Array]]

    def eliminate(self, values: Array) -> None:
        coupling = values[self.entries.T]
        multipliers = coupling / values[self.columns]
        for i, j, target in self.strips:
            if len(target) == 1:
                values[target[0]] -= np.einsum("cs,cs->s", multipliers[i], coupling[j])
            else:
                values[target] -= multipliers[i] * coupling[j]
        values[self.entries.T] = multipliers


@dataclass(frozen=True)
class _Level:
    """Columns that are eliminated together, with their off-diagonal `entries` in column order.

    Each pair of entries `left`, `right` of one column updates the entry `target`. Pairs within the
    `border`, which is the last entries of every column, are left to one dense product.
    """

    columns: slice
    entries: slice
    owner: Array
    neighbour: Array
    by_owner: Sparse
    left: Array
    right: Array
    target: Array
    updates: list[_Update]
    border: Array | slice

    @functools.cached_property
    def alike(self) -> list[_Alike]:
        """The columns by their number of entries, if a few strips then make all the updates."""
        counts, found = np.bincount(self.owner), []
        degrees, starts = np.unique(counts), np.cumsum(counts) - counts
        if np.sum(degrees * (degrees + 1) // 2) > _MOST_STRIPS:
            return []
        order = np.lexsort((self.right, self.left))
        first_pair = np.searchsorted(self.left[order], np.arange(len(self.owner)))
        for degree in degrees:
            columns, strips = np.flatnonzero(counts == degree), []
            entries = starts[columns, None] + np.arange(degree)
            for i, j in itertools.combinations_with_replacement(range(degree), 2):
                target = self.target[order[first_pair[entries[:, i]] + j - i]]
                if 1 < (count := len(np.unique(target))) < len(target):
                    return []
                strips.append((i, j, target[:count]))
            found.append(_Alike(self.columns.start + columns, self.entries.start + entries, strips))
        return found

    def bordering(self, entries: Array) -> Array:
        """The entries in the border, as a matrix with a row per column for each of the batch."""
        matrices = entries[self.border].reshape(self.by_owner.shape[0], -1, entries.shape[1])
        return np.ascontiguousarray(np.moveaxis(matrices, 2, 0))


class Pattern:
    """The symbolic factorisation of matrices whose unknowns have these `links`.

    The unknowns have `place`s in elimination order. Entries are stored as the diagonal of the
    levels, their upper triangle, and then the dense core, of which one triangle is used.
    `is_for_maps` tunes it for a `Whitener`. A `border` need be given only if it is known.
    """

    def __init__(
        self, links: Sparse, is_for_maps: bool = False, border: Array | None = None
    ) -> None:
        sparse_share = _SPARSE_SHARE_FOR_MAPS if is_for_maps else _SPARSE_SHARE
        self.size = size = links.shape[0]
        links = (abs(links) + sparse.diagonal(np.ones(size))).astype(bool).astype(float)
        remaining, steps = np.arange(size), []
        border = _border(links) if border is None else border
        self.border = len(border) + 1 if len(border) else 0  # with "one"
        if self.border:
            remaining = np.delete(remaining, border)
            links = links[remaining][:, remaining]
        while len(remaining) and (
            len(remaining) <= cholesky.SMALL or cholesky.is_worth_a_level(links, 2.5 * sparse_share)
        ):
            chosen = cholesky.unlinked_columns(links)
            if cholesky.SMALL < len(remaining) <= limits.MAX_DENSE:
                chosen &= np.diff(links.indptr) < sparse_share * len(remaining)
            if chosen.sum() < 3 and len(remaining) <= limits.MAX_DENSE:
                break
            coupling = links[chosen][:, ~chosen]
            links = (links[~chosen][:, ~chosen] + sparse.gram(coupling)).astype(bool).astype(float)
            steps.append((remaining[chosen], coupling, remaining[~chosen]))
            remaining = remaining[~chosen]
        remaining = np.concatenate([remaining, border])
        degrees = np.concatenate([[], *(np.diff(coupling.indptr) for _, coupling, _ in steps)])
        pairs = np.sum((degrees + 2) ** 2 / 2 + degrees * len(border))
        cholesky.require_small_core(len(remaining))
        cholesky.require_memory(pairs, max(limits.MAX_PAIRS, 3 * size * len(border)))
        self.place = np.argsort(np.concatenate([*(step[0] for step in steps), remaining, [size]]))
        self.core = slice(size - len(remaining), size + 1)

        codes = []
        for columns, coupling, later in steps:
            rows = self.place[columns] * (size + 1)
            linked = rows[sparse.entry_rows(coupling)] + self.place[later][coupling.indices]
            last = rows[:, None] + np.arange(size - len(border), size + 1)
            codes.append(np.sort(np.concatenate([linked, last.ravel()])))
        self.width = width = len(remaining) + 1
        self._codes = np.concatenate([np.empty(0, dtype=int), *codes])
        self.dense = slice(self.core.start + len(self._codes), None)
        self.stored = self.dense.start + width**2
        self.diagonal = self._entries_at(np.arange(size + 1), np.arange(size + 1))
        self.levels: list[_Level] = []
        for level in codes:
            self.levels.append(self._level(level, _PAIRS_FOR_MAPS if is_for_maps else sys.maxsize))
        products = dense_work(width) + len(degrees) * self.border**2 / 20
        self.work = int(4 * pairs + 3 * self.dense.start + products)
        self.peak = max([self.stored, *(len(level.left) for level in self.levels)])

    def entries(self, first: Array, second: Array) -> Array:
        """Where the entries between these linked unknowns are stored."""
        return self._entries_at(self.place[first], self.place[second])

    def _entries_at(self, first: Array, second: Array) -> Array:
        low, high, start = np.minimum(first, second), np.maximum(first, second), self.core.start
        entries = np.where(
            low < start, low, self.dense.start + (low - start) * self.width + high - start
        )
        off = (low < start) & (low != high)
        entries[off] = start + np.searchsorted(self._codes, low[off] * (self.size + 1) + high[off])
        return entries

    def _level(self, codes: Array, most_pairs: int) -> _Level:
        column, neighbour = np.divmod(codes, self.size + 1)
        start = self.levels[-1].entries.stop if self.levels else self.core.start
        owner, position = column - column[0], np.arange(len(codes))
        listed = neighbour <= self.size - self.border
        ends = np.searchsorted(owner, owner, side="right")
        left, right = runs(position, (ends - position) * listed)
        target = self._entries_at(neighbour[left], neighbour[right])
        order = np.argsort(target, kind="stable") if len(target) > most_pairs else slice(None)
        left, right, target, updates = left[order], right[order], target[order], []
        for pairs in spans(len(target), most_pairs):
            [updated], which = distinct(target[pairs])
            updates.append(_Update(pairs, updated, sparse.summing(which, len(updated))))
        return _Level(
            slice(column[0], column[-1] + 1),
            slice(start, start + len(codes)),
            owner,
            neighbour,
            sparse.summing(owner, owner[-1] + 1),
            left,
            right,
            target,
            updates,
            np.flatnonzero(~listed) if listed.any() else slice(None),
        )


def dense_work(width: int) -> float:
    """Of assembling and factoring a core of this width."""
    return width**3 / 120 + 3 * width**2


def _border(links: Sparse) -> Array:
    size = links.shape[0]
    border = np.flatnonzero(np.diff(links.indptr) > size / 4)
    pays = size >= _LEAST_BORDERED and _LEAST_BORDER <= len(border) < size / 4
    return border if pays else border[:0]


def eliminate_levels(
    pattern: Pattern, values: Array, pivots: Callable[[Array], Array] | None = None
) -> Array:
    """Turn the levels' entries into multipliers, in place, and return the stack of dense cores.

    `pivots`, if given, replaces each level's diagonal first.
    """
    core = values[pattern.dense].reshape(pattern.width, pattern.width, -1).T
    border = pattern.border
    for level in pattern.levels:
        if pivots:
            values[level.columns] = pivots(values[level.columns])
        is_long = len(level.owner) * values.shape[1] >= _LEAST_STRIPPED
        if is_long and not border and level.alike:  # no pair is gathered
            for alike in level.alike:
                alike.eliminate(values)
            continue
        coupling = values[level.entries]
        multipliers = coupling / values[level.columns].take(level.owner, axis=0)
        for part in level.updates:
            products = multipliers.take(level.left[part.pairs], axis=0)
            products *= coupling.take(level.right[part.pairs], axis=0)
            values[part.entries] -= part.by_entry @ products
        if border:
            bordering = level.bordering(coupling)
            update = bordering.mT @ (bordering / values[level.columns].T[..., None])
            core[:, -border:, -border:] -= update
        coupling[...] = multipliers
    return core


class Factors:
    """The quadratics `v @ matrix @ v`, with v = (x, 1), that the columns of `values` store.

    `values` is overwritten. `log_integral` is that of exp(-quadratic / 2) over x, and `log_volume`
    the same without the minimum. `rounding` is their likely error, given the `magnitudes` of the
    terms that were summed to give each diagonal entry.
    """

    def __init__(self, pattern: Pattern, values: Array, magnitudes: Array) -> None:
        self._pattern, self._values, size = pattern, values, pattern.size
        values[-1] += 1  # keeps the last pivot positive when the fit is perfect
        core = eliminate_levels(pattern, values)
        self._core = dense.cholesky_or_nan(core)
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
        core = stored[pattern.dense].reshape(pattern.width, pattern.width, -1).T
        border = pattern.border
        core[:, :-1, :-1] = inverse.mT @ inverse
        for level in reversed(pattern.levels):
            multipliers, shared = values[level.entries], stored[level.target]
            count = len(level.owner)
            cross = sparse.summing(level.left, count) @ (multipliers[level.right] * shared)
            mirrored = sparse.summing(level.right, count, 1.0 * (level.left != level.right))
            cross += mirrored @ (multipliers[level.left] * shared)
            if border:
                through_border = level.bordering(multipliers) @ core[:, -border:, -border:]
                cross[level.border] += through_border.reshape(len(through_border), -1).T
            stored[level.entries] = -cross
            inherited = level.by_owner @ (multipliers * cross)
            stored[level.columns] = 1 / values[level.columns] + inherited
        return stored
