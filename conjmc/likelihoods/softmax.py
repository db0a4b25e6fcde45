"""The likelihood of counts of levels, whose logits are scores times loadings."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc.likelihoods.base import ItemFamily, Pass, Terms
from conjmc.numerics.arrays import Array

_MAX_LOGIT = 600  # beyond it, a sum of odds may overflow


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


class Softmax(ItemFamily):
    """The predictors are the logits less that of the reference.

    The items are ordered by their number of levels, the most first, and the predictors by level. So
    those of any one level are a slab that lines up with the first items, whatever their sizes.
    """

    def __init__(self, items: Sequence[Items], width: int) -> None:
        items = sorted(items, key=lambda group: -len(group.columns))
        references = np.concatenate([group.columns[0] for group in items])
        self.count = len(references)
        self._slabs, columns, counts = list[slice](), list[Array](), list[Array]()
        for level in range(len(items[0].counts)):
            groups = [group for group in items if level < len(group.counts)]
            columns.append(np.concatenate([group.columns[level + 1] for group in groups]))
            counts.extend(group.counts[level] for group in groups)
            start = self._slabs[-1].stop if level else 0
            self._slabs.append(slice(start, start + len(columns[-1])))
        self.owners = np.concatenate([np.arange(len(slab)) for slab in columns])
        eye = np.eye(width + 1, width)
        self.contrasts = eye[np.concatenate(columns)] - eye[references[self.owners]]
        self._counts = np.concatenate(counts, dtype=float)
        self._totals = np.concatenate([group.totals for group in items], dtype=float)

    def block(self, rows: slice) -> Self:
        block = copy.copy(self)
        block._counts, block._totals = self._counts[:, rows].copy(), self._totals[:, rows].copy()
        return block

    def compiled(self) -> Pass:
        from conjmc.likelihoods.compiled import softmax_pass  # Numba is slow to import

        places = np.full((self.count, len(self._slabs)), -1)
        for level, slab in enumerate(self._slabs):
            places[: slab.stop - slab.start, level] = range(slab.start, slab.stop)
        counts, totals = (x.astype(np.float32, order="C") for x in (self._counts, self._totals))
        return lambda slopes, design, by_row, logp, gradient, *_: softmax_pass(
            slopes, design, by_row, logp, gradient, places, counts, totals
        )

    def terms(
        self, predictors: Array, auxiliary: Array, with_logp: bool, with_auxiliary: bool
    ) -> Terms:
        logp = self._reduce(predictors * self._counts) if with_logp else None
        odds, sums, top = self._odds(predictors)
        if logp is not None:
            logs = np.log(sums) if top is None else np.log(sums) + top
            logp -= np.multiply(logs, self._totals, out=logs)
        np.divide(self._totals, sums, out=sums)
        for slab in self._slabs:
            odds[:, slab] *= sums[:, : slab.stop - slab.start]
        return Terms(logp, np.subtract(self._counts, odds, out=odds))

    def curvatures(self, predictors: Array, auxiliary: Array, steps: Array) -> tuple[Array, Array]:
        odds, sums, _ = self._odds(predictors)
        shares, latent = odds / sums[:, self.owners], steps.shape[-1]
        expected = shares * self._totals[self.owners]
        products = (steps[..., None] * steps[..., None, :]).reshape(*steps.shape[:2], -1)
        by_row = (expected.mT @ products).reshape(len(steps), -1, latent, latent)
        means = [self._reduce(shares * steps[..., k, None]) for k in range(latent)]
        for k, mean in enumerate(means):
            weighted = mean * self._totals
            for j in range(k + 1):
                by_row[..., k, j] -= np.einsum("cin,cin->cn", weighted, means[j])
                by_row[..., j, k] = by_row[..., k, j]
        return by_row, np.vecdot(expected, 1 - shares)

    def _odds(self, logits: Array) -> tuple[Array, Array, Array | None]:
        """Of each level, and summed over each item's; over exp of the third, if there is one."""
        top = None
        if not logits.max() < _MAX_LOGIT:
            top = self._reduce(np.maximum(logits, 0), np.maximum)
            logits -= top[:, self.owners]
        odds = np.exp(logits, out=logits)
        sums = odds[:, : self.count] + (1 if top is None else np.exp(-top))
        for slab in self._slabs[1:]:
            sums[:, : slab.stop - slab.start] += odds[:, slab]
        return odds, sums, top

    def _reduce(self, values: Array, combine: Callable[..., Array] = np.add) -> Array:
        """Over each item's predictors, in place."""
        for slab in self._slabs[1:]:
            total = values[:, : slab.stop - slab.start]
            combine(total, values[:, slab], out=total)
        return values[:, : self.count]
