"""Maps between standard normal noise and the Gaussians of many precisions with one pattern.

A sampler uses each map many times, so the dense core is inverted. Any invertible map serves it, so
a matrix that is not positive definite has its pivots taken by size, and nothing fails.
"""

import contextlib
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.gaussian.pattern import Pattern, eliminate_levels
from conjmc.numerics import dense, sparse
from conjmc.numerics.arrays import Array, Sparse, distinct

_LEAST_PIVOT = 1e-100
_LEAST_LOOPED = 12  # the width from which LAPACK's triangular inverse repays a call for each
_LEAST_HALVED = 48  # and that from which products of halves are quicker, and free the interpreter


@dataclass(frozen=True)
class _Level:
    """A level's multipliers: those of `listed` neighbours, then a dense block for the border."""

    columns: slice
    listed: slice
    bordering: slice
    owner: Array
    neighbour: Array
    by_owner: Sparse
    touched: Array
    by_touched: Sparse


class Whitener:
    """Factors the matrices of a `pattern`."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.levels, size = pattern, list[_Level](), pattern.size
        self.border = slice(size + 1 - max(pattern.border, 1), size)
        self.order = np.argsort(pattern.place[:-1])
        entries, linear, stop = [np.empty(0, dtype=int)], [np.empty(0, dtype=int)], 0
        for level in pattern.levels:
            stored = np.arange(level.entries.start, level.entries.stop)
            listed, is_linear = level.neighbour < self.border.start, level.neighbour == size
            entries += [stored[listed], stored[~listed & ~is_linear]]
            linear.append(stored[is_linear])
            middle = stop + len(entries[-2])
            spans = slice(stop, middle), slice(middle, stop := middle + len(entries[-1]))
            owner, neighbour = level.owner[listed], level.neighbour[listed]
            [touched], which = distinct(neighbour)
            by_owner = sparse.summing(owner, level.by_owner.shape[0])
            by_touched = sparse.summing(which, len(touched))
            self.levels.append(
                _Level(level.columns, *spans, owner, neighbour, by_owner, touched, by_touched)
            )
        self._entries, self._linear = np.concatenate(entries), np.concatenate(linear)
        self.work = 3 * stop + pattern.width**2 + 4 * size  # of one map

    def factor(self, values: Array) -> "Whitening":
        """`values` is as for `Factors`, and is overwritten."""
        pattern, diagonal = self.pattern, np.abs(values[self.pattern.diagonal[:-1]])
        is_definite = np.ones(values.shape[1], dtype=bool)

        def by_size(pivots: Array) -> Array:
            is_definite[...] &= pivots.min(0) > 0
            return np.asarray(np.abs(pivots) + _LEAST_PIVOT)

        core = eliminate_levels(pattern, values, by_size)
        inverse, failed = _inverse_root(core[:, :-1, :-1])
        scales = values[: pattern.core.start] ** -0.5
        centre = np.matvec(inverse, core[:, -1, :-1]).T
        every = np.concatenate([scales, np.diagonal(inverse, axis1=1, axis2=2).T])
        log_volume = np.log(every).sum(0) + pattern.size * np.log(2 * np.pi) / 2
        return Whitening(
            self,
            scales,
            values[self._entries],
            inverse,
            -np.concatenate([values[self._linear] / scales, centre]),
            log_volume,
            log_volume - (core[:, -1, -1] - np.sum(centre**2, axis=0)) / 2,
            np.where(is_definite & ~failed, np.max(diagonal * every**2, axis=0), np.inf),
        )


@dataclass(frozen=True)
class Whitening:
    """The Gaussians of `colour(centre + noise)`. Arrays have a last axis of them, but `inverse`.

    A single Gaussian serves any number of columns. `log_volume` and `log_integral` are as in
    `Factors`, and `condition` is by how much elimination shrank a pivot, at most. It is
    infinite if the matrix is not positive definite.
    """

    whitener: Whitener
    scales: Array
    multipliers: Array
    inverse: Array
    centre: Array
    log_volume: Array
    log_integral: Array
    condition: Array

    def colour(self, white: Array) -> Array:
        """The covariance's root times each column."""
        whitener, start = self.whitener, len(self.scales)
        x = np.empty(white.shape)
        x[start:] = _times(self.inverse.mT, white[start:])
        for level in reversed(whitener.levels):
            own = np.multiply(
                white[level.columns], self.scales[level.columns], out=x[level.columns]
            )
            if len(level.owner):
                pulls = x.take(level.neighbour, axis=0)
                pulls *= self.multipliers[level.listed]
                own -= level.by_owner @ pulls
            if whitener.pattern.border:
                own -= np.einsum("cbs,bs->cs", self._bordering(level), x[whitener.border])
        return x.take(whitener.pattern.place[:-1], axis=0)

    def uncolour(self, x: Array) -> Array:
        """The inverse of `colour`."""
        whitener, start = self.whitener, len(self.scales)
        x, white = x.take(whitener.order, axis=0), np.empty(x.shape)
        for level in whitener.levels:
            own = x[level.columns] + np.einsum(
                "cbs,bs->cs", self._bordering(level), x[whitener.border]
            )
            own += level.by_owner @ (
                x.take(level.neighbour, axis=0) * self.multipliers[level.listed]
            )
            white[level.columns] = own / self.scales[level.columns]
        if start < len(x):
            core = x[None, start:] if len(self.inverse) == 1 else x[start:].T[..., None]
            solved = dense.solve_triangular(self.inverse.mT, core, False)
            white[start:] = solved[0] if len(self.inverse) == 1 else solved[..., 0].T
        return white

    def whiten(self, gradient: Array) -> Array:
        """The transpose of `colour`: a gradient in the unknowns becomes one in the noise."""
        whitener, start = self.whitener, len(self.scales)
        white = gradient.take(whitener.order, axis=0)
        for level in whitener.levels:
            own = white[level.columns]
            if len(level.owner):
                pushes = own.take(level.owner, axis=0)
                pushes *= self.multipliers[level.listed]
                white[level.touched] -= level.by_touched @ pushes
            if whitener.pattern.border:
                white[whitener.border] -= np.einsum("cbs,cs->bs", self._bordering(level), own)
        white[:start] *= self.scales
        white[start:] = _times(self.inverse, white[start:])
        return white

    def take(self, columns: Array) -> "Whitening":
        if len(self.inverse) == 1:
            return self
        _, *arrays = vars(self).values()
        return Whitening(self.whitener, *(x.take(columns, axis=_axis(x)) for x in arrays))

    def overwrite(self, other: "Whitening", columns: Array) -> None:
        """Take these columns from the other."""
        for mine, theirs in zip(*([*vars(x).values()][1:] for x in (self, other)), strict=True):
            if _axis(mine):
                np.copyto(mine, theirs, where=columns)
            else:
                mine[columns] = theirs[columns]

    def _bordering(self, level: _Level) -> Array:
        count, border = level.by_owner.shape[0], self.whitener.border
        shape = count, border.stop - border.start, len(self.inverse)
        return self.multipliers[level.bordering].reshape(shape)


def _axis(array: Array) -> int:
    return int(array.ndim == 2)


def _times(matrices: Array, columns: Array) -> Array:
    if len(matrices) == 1:
        return np.asarray(matrices[0] @ columns)
    return np.asarray(np.matvec(matrices, np.ascontiguousarray(columns.T)).T)


def _inverse_root(matrices: Array) -> tuple[Array, Array]:
    """The inverse Cholesky factors, from lower triangles, and which matrices had to be mended."""
    matrices, inverse = np.ascontiguousarray(matrices.mT).mT, np.zeros(matrices.shape)
    _invert_root(matrices, inverse)
    failed = np.isnan(np.diagonal(inverse, axis1=1, axis2=2)).any(1)
    for index in np.flatnonzero(failed):
        units = np.sqrt(np.abs(np.diagonal(matrices[index])) + _LEAST_PIVOT)
        with contextlib.suppress(np.linalg.LinAlgError):
            sizes, axes = np.linalg.eigh(matrices[index] / units / units[:, None])
            mended = axes * (np.abs(sizes) + 1e-14 * len(sizes)) @ axes.T
            root = units[:, None] * np.linalg.cholesky(mended)
            inverse[index] = scipy.linalg.lapack.dtrtri(root.T)[0].T
    return inverse, failed


def _invert_root(matrices: Array, out: Array) -> None:
    """Fill the lower triangles of `out`, with NaN on the diagonal where there is no root."""
    if (width := matrices.shape[-1]) >= _LEAST_HALVED:
        top, bottom = slice(width // 2), slice(width // 2, None)
        _invert_root(matrices[:, top, top], first := out[:, top, top])
        below = matrices[:, bottom, top] @ first.mT
        _invert_root(matrices[:, bottom, bottom] - below @ below.mT, out[:, bottom, bottom])
        np.matmul(out[:, bottom, bottom], -below @ first, out=out[:, bottom, top])
    elif width < _LEAST_LOOPED:
        out[...] = np.tril(dense.or_nan(np.linalg.inv, dense.or_nan(np.linalg.cholesky, matrices)))
    else:
        for root, inverse in zip(dense.or_nan(np.linalg.cholesky, matrices), out, strict=True):
            inverse[...] = scipy.linalg.lapack.dtrtri(root.T)[0].T
