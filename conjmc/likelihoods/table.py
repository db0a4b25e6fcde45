"""The likelihood of a table whose predictors are scores times loadings, by row and by item."""

from collections.abc import Iterator, Sequence

import numpy as np

from conjmc import limits
from conjmc.likelihoods.base import Family, Real
from conjmc.numerics.arrays import Array, spans

_MIN_ROWS, _MAX_ROWS = 128, 4096  # of a block; a longer sum in single precision would lose digits
_MAX_SLOPE = 1e15  # so that one item's overflow does not reach the others through a product


class TableLikelihood:
    """The items of some families, end to end, computed in `dtype` and up to a constant.

    Loadings are (chains, columns, M), the design, scores over known ones, is (chains, M, n), and
    `auxiliary` is as for a `Family`.

    Attributes
    ----------
    item_of
        Each column's item, or -1 if it has none.
    shifts
        Whether adding the same to all of an item's columns changes nothing.
    links
        Pairs of an item and an auxiliary parameter that it uses.
    """

    def __init__(self, families: Sequence[Family], rows: int, dtype: Real = np.float64) -> None:
        self.families, self.rows, self.dtype = families, rows, dtype
        self._items, self._predictors = (
            [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
            for sizes in ([x.count for x in families], [len(x.owners) for x in families])
        )
        pairs = list(zip(families, self._items, strict=True))
        owners = np.concatenate([family.owners + items.start for family, items in pairs])
        self._contrasts = np.concatenate([x.contrasts for x in families], dtype=dtype)
        self.count, self.size = int(self._items[-1].stop), rows * len(owners)
        self.item_of = np.where(
            self._contrasts.any(0), owners[(self._contrasts != 0).argmax(0)], -1
        )
        self.shifts = np.bincount(owners, np.abs(self._contrasts.sum(1))) == 0
        self.links: list[tuple[int, int]] = [
            (int(x.start + i), slot) for family, x in pairs for i, slot in family.links()
        ]
        most = limits.CHUNK_ELEMENTWISE // max(len(x.owners) for x in families)
        blocks = -(-rows // int(np.clip(most, _MIN_ROWS, _MAX_ROWS)))
        self._blocks = [
            (span, [family.block(span, dtype) for family in families])
            for span in spans(rows, -(-rows // blocks))
        ]

    def slopes(self, loadings: Array) -> Array:
        """The predictors' loadings."""
        return np.asarray(self._contrasts @ loadings.astype(self.dtype))

    def by_row(
        self, slopes: Array, design: Array, auxiliary: Array, latent: int, with_logp: bool
    ) -> tuple[Array, Array]:
        """Each row's log likelihood, or 0 if not asked for, and its gradient in the scores."""
        logp = np.zeros((len(design), self.rows), self.dtype)
        gradient = np.zeros((len(design), latent, self.rows), self.dtype)
        for rows, family, _, own in self._each():
            terms = family.terms(slopes[:, own] @ design[..., rows], auxiliary, with_logp, False)
            gradient[..., rows] += slopes[:, own, :latent].mT @ terms.slopes
            if terms.logp is not None:
                logp[:, rows] += np.ones(family.count, self.dtype) @ terms.logp
        return logp, gradient

    def by_item(
        self, loadings: Array, design: Array, auxiliary: Array, with_logp: bool
    ) -> tuple[Array, Array, Array]:
        """The same for each item, with the gradients in the loadings and in `auxiliary`."""
        slopes, logp = self.slopes(loadings), np.zeros((len(design), self.count))
        gradient, by_auxiliary = np.zeros(slopes.shape, self.dtype), np.zeros(auxiliary.shape)
        for rows, family, items, own in self._each():
            terms = family.terms(slopes[:, own] @ design[..., rows], auxiliary, with_logp, True)
            gradient[:, own] += terms.slopes @ design[..., rows].mT
            if terms.logp is not None:
                logp[:, items] += terms.logp.sum(-1)
            if terms.by_auxiliary is not None:
                by_auxiliary += terms.by_auxiliary
        for family, items in zip(self.families, self._items, strict=True):
            if (rest := family.rest(auxiliary)) is not None:
                logp[:, items] += rest[0]
                by_auxiliary += rest[1]
        return logp, self._contrasts.T @ bounded(gradient), bounded(by_auxiliary)

    def residuals(
        self, loadings: Array, design: Array, auxiliary: Array
    ) -> Iterator[tuple[slice, Array, Array]]:
        """For each block of rows, their gradients in each column's predictor and in `auxiliary`."""
        slopes = self.slopes(loadings)
        for rows, families in self._blocks:
            by_auxiliary = np.zeros((*auxiliary.shape, rows.stop - rows.start), self.dtype)
            found = []
            for family, own in zip(families, self._predictors, strict=True):
                predictors = slopes[:, own] @ design[..., rows]
                if (more := family.auxiliary_by_row(predictors.copy(), auxiliary)) is not None:
                    by_auxiliary += more
                found.append(family.terms(predictors, auxiliary, False, False).slopes)
            by_column = self._contrasts.T @ bounded(np.concatenate(found, axis=1))
            yield rows, by_column, bounded(by_auxiliary)

    def curvatures(
        self, loadings: Array, design: Array, auxiliary: Array, latent: int
    ) -> tuple[Array, Array]:
        """In each row's scores (chains, n, K, K), and in each column, summed over the rows."""
        slopes = self.slopes(loadings)
        by_row = np.zeros((len(design), self.rows, latent, latent))
        by_predictor = np.zeros(slopes.shape[:2])
        for rows, family, _, own in self._each():
            predictors, steps = slopes[:, own] @ design[..., rows], slopes[:, own, :latent]
            of_rows, of_predictors = family.curvatures(predictors, auxiliary, steps)
            by_row[:, rows] += of_rows
            by_predictor[:, own] += of_predictors
        return by_row, by_predictor @ np.abs(self._contrasts)

    def _each(self) -> Iterator[tuple[slice, Family, slice, slice]]:
        """Each block's rows with each family's part of it, its items and its predictors."""
        for rows, families in self._blocks:
            for family, items, own in zip(families, self._items, self._predictors, strict=True):
                yield rows, family, items, own


def bounded(slopes: Array) -> Array:
    """Finite, in place. A slope only steers proposals, so any rule for the others is exact."""
    return np.asarray(np.fmin(np.fmax(slopes, -_MAX_SLOPE, out=slopes), _MAX_SLOPE, out=slopes))
