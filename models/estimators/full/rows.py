"""The rows of a fit: sufficient statistics of the whole ones, and the others as they are."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.models.estimators.algebra.gaussian import Gaussian
from conjmc.models.estimators.algebra.row_stats import RowStats
from conjmc.models.estimators.full.covariance import InverseWishart, Scatter
from conjmc.models.estimators.selection.rank import Spectrum
from conjmc.numerics.arrays import Array

# A chain over the gaps mixes only if the rows pin the covariance down, and costs columns cubed.
_ROWS_A_COLUMN, _MOST_COLUMNS = 2, 100
# Steps of stochastic EM before the first completion and between two, by whether that holds.
_STEPS = {True: (40, 5), False: (12, 2)}
_MANY_ROWS_A_COLUMN = 50
_COMPLETIONS, _FOLDS = 4, 8
_REFINING_WORK, _ROUNDS = 1e8, (2, 10)


@dataclass(frozen=True)
class TrainingRows:
    """The rows of a fit, by the cells that they have. A labelled row has some cell of `y`.

    Attributes
    ----------
    width
        The number of columns of `x`, which come first.
    whole, unlabelled
        The rows that have every cell, and those that have just every cell of `x`.
    gappy, is_labelled
        The other rows, with NaN in their gaps.
    """

    width: int
    whole: RowStats
    unlabelled: RowStats
    gappy: Array
    is_labelled: Array

    @classmethod
    def of_stats(cls, stats: RowStats, width: int) -> "TrainingRows":
        none = np.empty((0, len(stats.mean)))
        return cls(width, stats, RowStats.of([none[:, :width]]), none, np.empty(0, bool))

    @classmethod
    def of_table(cls, table: Array, width: int) -> "TrainingRows":
        missing = np.isnan(table)
        x_gaps, y_gaps = missing[:, :width], missing[:, width:]
        is_labelled = ~y_gaps.all(axis=1) | (table.shape[1] == width)
        is_whole, only_x = ~missing.any(axis=1), ~is_labelled & ~x_gaps.any(axis=1)
        is_gappy = ~(is_whole | only_x | missing.all(axis=1))
        whole, unlabelled = RowStats.of([table[is_whole]]), RowStats.of([table[only_x, :width]])
        return cls(width, whole, unlabelled, table[is_gappy], is_labelled[is_gappy])

    @property
    def n_labelled(self) -> int:
        return self.whole.count + int(self.is_labelled.sum())

    @functools.cached_property
    def fixed_x(self) -> RowStats:
        """The rows of `x` that are not in `gappy`."""
        mean, root = self.whole.mean[: self.width], self.whole.root[:, : self.width]
        return RowStats.merge([RowStats(self.whole.count, mean, root), self.unlabelled])

    @property
    def is_long(self) -> bool:
        """Whether a chain can draw the gaps."""
        return len(self.whole.mean) <= min(self.n_labelled / _ROWS_A_COLUMN, _MOST_COLUMNS)

    def scatters(self, filled: Array) -> tuple[Scatter, Scatter]:
        """Return that of all rows of `x`, and of the labelled rows, for each filling of `gappy`."""
        both = Scatter.of(*_joined(self.whole, filled[:, self.is_labelled]), self.width)
        if not self.unlabelled.count and self.is_labelled.all():
            return both, both
        return Scatter.of(*_joined(self.fixed_x, filled[..., : self.width]), self.width), both

    def completions(self, rng: np.random.Generator) -> Array:
        """Return a few fillings of `gappy`, with draws from a model that is refitted to them."""
        if not len(self.gappy):
            return self.gappy[None]
        filled = np.where(np.isnan(self.gappy), rng.standard_normal(self.gappy.shape), self.gappy)
        (first, apart), noise, kept = _STEPS[self.is_long], np.ones(filled.shape[1]), []
        for step in range(first + apart * (_COMPLETIONS - 1) + 1):
            count, [mean], [root] = _joined(self.whole, filled[None, self.is_labelled])
            if self.is_long:
                model = _shrunk(count, mean, root)
            else:
                model, noise = _low_rank(Spectrum(root, count - 1, noise), mean)
            filled = model.drawn(self.gappy, rng)
            if step >= first and (step - first) % apart == 0:
                kept.append(filled)
        return np.stack(kept)

    def refined(self, filled: Array, rng: np.random.Generator) -> Array:
        """Return fillings under the full covariance, starting from one under any model.

        With few rows, the covariance would only echo a row's own filling. So each fold of the rows
        is filled from the others. Fillings come in pairs about their mean, which is then exact.
        """
        filled, fillings = filled.copy(), np.empty((_COMPLETIONS, *filled.shape))
        folds = np.array_split(rng.permutation(len(filled)), min(_FOLDS, len(filled)))
        work = min(self.n_labelled, filled.shape[1]) ** 2 * filled.shape[1]
        rounds = int(np.clip(_REFINING_WORK / work, *_ROUNDS))
        for last in np.arange(rounds) == rounds - 1:
            for fold in folds:
                others = np.setdiff1d(np.flatnonzero(self.is_labelled), fold)
                count, [mean], [root] = _joined(self.whole, filled[None, others])
                model, table = _shrunk(count, mean, root), self.gappy[fold]
                filled[fold] = model.drawn(table, rng)
                if last:
                    drawn = np.stack([filled[fold], model.drawn(table, rng)])
                    fillings[:, fold] = np.concatenate([drawn, 2 * model.filled(table) - drawn])
        return fillings

    def stats(self, completions: Array) -> RowStats:
        """Return the labelled rows' scatter, counted as no more rows than it is worth."""
        if not len(self.gappy):
            return self.whole
        count, means, roots = _joined(self.whole, completions[:, self.is_labelled])
        if not self.is_long:  # pooled roots would have more rows than the table
            return RowStats(count, means[0], roots[0])
        # A covariance rests on the rows that have both its cells.
        seen = 1 - np.isnan(self.gappy[self.is_labelled]).sum() / (count * len(means[0]))
        worth = max(int(count * seen**2), len(means[0]) + 1)
        root = np.linalg.qr(np.concatenate(roots), mode="r") * np.sqrt(worth / count / len(roots))
        return RowStats(worth, means.mean(axis=0), root)


def distinct_if_wide(tables: Sequence[Array]) -> Sequence[Array]:
    """Count repeated rows once if there are columns enough to fit the others exactly.

    The repeats would then be all that is left to show the noise, and would show none.
    """
    width = sum(table.shape[1] for table in tables)
    if len(tables[0]) > 4 * width:
        return tables
    rows = {row.tobytes(): place for place, row in enumerate(np.hstack(tables))}
    kept = sorted(rows.values())
    return [x[kept] for x in tables] if 2 < len(kept) <= min(width, len(tables[0]) - 1) else tables


def _joined(fixed: RowStats, filled: Array) -> tuple[int, Array, Array]:
    """The count, means and roots of some rows together with each of several tables."""
    if not filled.shape[1]:
        mean, root = (np.repeat(x[None], len(filled), axis=0) for x in (fixed.mean, fixed.root))
        return fixed.count, mean, root
    means, count = filled.mean(axis=1), fixed.count + filled.shape[1]
    gap, share = means - fixed.mean, filled.shape[1] / count
    # A reflection takes the mean out of the rows and leaves one fewer.
    first = (filled[:, 0] - means) / (1 + np.sqrt(filled.shape[1]))
    rows = [filled[:, 1:] - (means + first)[:, None]]
    if fixed.count:
        tiled = np.repeat(fixed.root[None], len(filled), axis=0)
        rows += [tiled, np.sqrt(fixed.count * share) * gap[:, None]]
    return count, fixed.mean + share * gap, _root(rows)


def _root(parts: Sequence[Array]) -> Array:
    """A short root of the scatter of some rows, for each table."""
    if len(parts[0][0]) < _MANY_ROWS_A_COLUMN * parts[0].shape[2]:
        return np.linalg.qr(np.hstack(parts), mode="r")
    # This is far quicker, and the priors' floor hides the digits that squaring loses.
    values, axes = np.linalg.eigh(sum(part.mT @ part for part in parts))
    return np.asarray(np.sqrt(np.maximum(values, 0))[..., None] * axes.mT)


def _shrunk(count: int, mean: Array, root: Array) -> Gaussian:
    _, deviations, axes = np.linalg.svd(root, full_matrices=False)
    prior = InverseWishart.of_most_evidence(deviations**2, count - 1, len(mean))
    unit = np.full(len(mean), np.sqrt(prior.scale / (prior.dof + count - 3)))
    return Gaussian(mean, unit, axes.T, 1 + deviations**2 / prior.scale)


def _low_rank(spectrum: Spectrum, mean: Array) -> tuple[Gaussian, Array]:
    """Return a factor model of the rows, and better levels of its noise."""
    (values, axes), rank = spectrum.principal, spectrum.rank
    noise = values[rank:].sum() / ((len(mean) - rank) * (spectrum.dof - rank))
    kept = max(rank, 1)
    variances = np.maximum(values[:kept] / (spectrum.dof * noise), 1)
    model = Gaussian(mean, np.sqrt(noise * spectrum.noise), axes[:, :kept], variances)
    levels = spectrum.refitted(rank).noise
    return model, np.maximum(levels, 1e-3 * np.median(levels))
