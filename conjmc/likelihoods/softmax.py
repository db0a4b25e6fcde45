"""The likelihood of counts of levels, whose logits are scores times loadings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.numerics.arrays import Array, spans


@dataclass(frozen=True)
class Items:
    """Questions that have the same number of levels, L + 1, laid out for long runs over the rows.

    `columns` (L + 1, items) are their levels' columns of the loadings. The first level is the
    reference, and its column is -1 if its logit is zero. `counts` (L, items, n) are those of the
    other levels, and `totals` (items, n) those of all.
    """

    columns: Array
    counts: Array
    totals: Array


class Softmax:
    """The log likelihood and its derivatives.

    Loadings are (chains, columns, M), and the design, scores over known ones, is (chains, M, n).
    The items are ordered by their number of levels, the most first, and the contrasts by level. So
    those of any one level are a slab that lines up with the first items, whatever their sizes.
    Gradients only steer proposals, so they are in single precision. The likelihood is not.
    """

    def __init__(self, items: Sequence[Items], width: int) -> None:
        items = sorted(items, key=lambda group: -len(group.columns))
        references = np.concatenate([group.columns[0] for group in items])
        self.shifts = references >= 0
        self.rows, self.count = items[0].totals.shape[1], len(references)
        self._slabs, columns, counts = list[slice](), list[Array](), list[Array]()
        for level in range(len(items[0].counts)):
            groups = [group for group in items if level < len(group.counts)]
            columns.append(np.concatenate([group.columns[level + 1] for group in groups]))
            counts.extend(group.counts[level] for group in groups)
            start = self._slabs[-1].stop if level else 0
            self._slabs.append(slice(start, start + len(columns[-1])))
        self._owners = np.concatenate([np.arange(len(slab)) for slab in columns])
        item_of, eye = np.zeros(width + 1, dtype=int), np.eye(width + 1, width, dtype=np.float32)
        item_of[references], item_of[np.concatenate(columns)] = range(self.count), self._owners
        self.item_of = item_of[:-1]
        self._contrasts = eye[np.concatenate(columns)] - eye[references[self._owners]]
        self._counts = np.concatenate(counts, dtype=float)
        self._totals = np.concatenate([group.totals for group in items], dtype=float)
        self.trials = self._totals.sum(axis=1)[self.item_of]  # of each column's item
        self._single = self._counts.astype(np.float32), self._totals.astype(np.float32)

    def log_likelihood(self, loadings: Array, design: Array) -> Array:
        """For each chain, up to a constant."""
        slopes, total = self._contrasts @ loadings, np.zeros(len(design))
        for rows in self._chunks(2 * len(design)):
            logits = slopes @ design[..., rows]
            total += logits.reshape(len(design), -1) @ self._counts[:, rows].ravel()
            log_sums = np.log(self._sum(np.exp(logits, out=logits), start=1))
            total -= log_sums.reshape(len(design), -1) @ self._totals[:, rows].ravel()
        return total

    def gradients(self, loadings: Array, design: Array) -> tuple[Array, Array]:
        """With respect to the loadings and to the design."""
        slopes = self._contrasts @ loadings.astype(np.float32, copy=False)
        design, (counts, totals) = design.astype(np.float32, copy=False), self._single
        by_slopes, by_design = np.zeros_like(slopes), np.empty_like(design)
        for rows in self._chunks(len(design)):
            odds = slopes @ design[..., rows]
            scale = self._sum(np.exp(odds, out=odds), start=1)
            np.divide(totals[:, rows], scale, out=scale)
            for slab in self._slabs:
                odds[:, slab] *= scale[:, : slab.stop - slab.start]
            residuals = np.subtract(counts[:, rows], odds, out=odds)
            np.matmul(slopes.mT, residuals, out=by_design[..., rows])
            by_slopes += residuals @ design[..., rows].mT
        return self._contrasts.T @ by_slopes, by_design

    def curvatures(self, loadings: Array, design: Array, latent: int) -> tuple[Array, Array]:
        """In each row's scores (chains, n, K, K), and in each column's logit, summed over rows."""
        slopes = self._contrasts @ loadings
        steps = slopes[..., :latent]
        products = (steps[..., None] * steps[..., None, :]).reshape(*steps.shape[:2], -1)
        by_row = np.empty((len(design), self.rows, latent, latent))
        by_slope = np.zeros(slopes.shape[:2])
        for rows in self._chunks(2 * len(design)):
            odds, totals = np.exp(slopes @ design[..., rows]), self._totals[:, rows]
            shares = odds / self._sum(odds, start=1)[:, self._owners]
            expected = shares * totals[self._owners]
            means = np.stack(
                [self._sum(shares * steps[..., k, None]).mT for k in range(latent)], axis=2
            )
            by_row[:, rows] = (expected.mT @ products).reshape(by_row[:, rows].shape)
            by_row[:, rows] -= (means * totals.T[:, None]) @ means.mT
            by_slope += np.vecdot(expected, 1 - shares)
        return by_row, by_slope @ np.abs(self._contrasts)

    def _chunks(self, chains: int) -> Iterator[slice]:
        return spans(self.rows, max(limits.CHUNK_ROWS // (chains * len(self._counts)), 64))

    def _sum(self, values: Array, start: float = 0) -> Array:
        """Over each item's contrasts."""
        total = values[:, : self.count] + start
        for slab in self._slabs[1:]:
            total[:, : slab.stop - slab.start] += values[:, slab]
        return np.asarray(total)
