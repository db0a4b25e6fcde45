"""The likelihood of a table whose predictors are scores times loadings, by row and by item."""

import functools
from collections.abc import Sequence

import numpy as np

from conjmc import limits
from conjmc.likelihoods.base import ItemFamily, Pass
from conjmc.numerics.arrays import Array, consecutive, spans

_MIN_ROWS = 128  # of a block
_MAX_SLOPE = 1e15  # so that one item's overflow does not reach the others through a product


class TableLikelihood:
    """The items of some families, end to end, up to a constant.

    Loadings are (chains, columns, M), the design, scores over known ones, is (chains, M, n), and
    `auxiliary` is as for an `ItemFamily`. If it `is_rounded`, families that have a compiled pass
    use that, in single precision. The design must then be in that `dtype`, and in C order.

    Attributes
    ----------
    item_of
        Each column's item.
    shifts
        Whether adding the same to all of an item's columns changes nothing.
    links
        Pairs of an item and an auxiliary parameter that it uses.
    """

    def __init__(self, families: Sequence[ItemFamily], rows: int, is_rounded: bool = False) -> None:
        self.families, self.rows, self._is_rounded = families, rows, is_rounded
        self.dtype = np.dtype(np.float32 if is_rounded else float)
        self._items = consecutive([x.count for x in families])
        self._predictors = consecutive([len(x.owners) for x in families])
        pairs = list(zip(families, self._items, strict=True))
        owners = np.concatenate([family.owners + items.start for family, items in pairs])
        self._contrasts = np.concatenate([x.contrasts for x in families], dtype=float)
        self.count, self.size = int(self._items[-1].stop), rows * len(owners)
        self.item_of = owners[(self._contrasts != 0).argmax(0)]
        self.shifts = np.bincount(owners, np.abs(self._contrasts.sum(1))) == 0
        self.links: list[tuple[int, int]] = [
            (int(x.start + item), slot) for family, x in pairs for item, slot in family.links()
        ]

    def slopes(self, loadings: Array) -> list[Array]:
        """The loadings of each family's predictors."""
        whole = self._contrasts @ loadings
        return [whole[:, own].astype(self.dtype, order="C") for own in self._predictors]

    def by_row(
        self, slopes: Sequence[Array], design: Array, auxiliary: Array, latent: int, with_logp: bool
    ) -> tuple[Array, Array]:
        """Each row's log likelihood, if it is asked for, and its gradient in the scores."""
        logp = np.zeros((len(design), self.rows * with_logp))
        gradient = np.zeros((len(design), latent, self.rows), self.dtype)
        auxiliary = auxiliary.astype(self.dtype, order="C")
        for add, own in zip(self._passes, slopes, strict=True):
            add(own, design, True, logp, gradient, auxiliary, np.empty((len(design), 0)))
        return logp, gradient

    def by_item(
        self, loadings: Array, design: Array, auxiliary: Array, with_logp: bool
    ) -> tuple[Array, Array, Array]:
        """The same for each item, with the gradients in the loadings and in `auxiliary`."""
        logps, gradients, by_auxiliary = [], [], np.zeros(auxiliary.shape)
        auxiliary = auxiliary.astype(self.dtype, order="C")
        for family, add, own in zip(
            self.families, self._passes, self.slopes(loadings), strict=True
        ):
            logps.append(np.zeros((len(design), family.count * with_logp)))
            gradients.append(np.zeros(own.shape, self.dtype))
            add(own, design, False, logps[-1], gradients[-1], auxiliary, by_auxiliary)
            family.add_rest(auxiliary.astype(float), logps[-1], by_auxiliary)
        gradient = self._contrasts.T @ bounded(np.concatenate(gradients, axis=1))
        return np.concatenate(logps, axis=1), gradient, bounded(by_auxiliary)

    def residuals(
        self, loadings: Array, design: Array, auxiliary: Array, rows: slice
    ) -> tuple[Array, Array]:
        """The gradients of some rows, in each column's predictor and in `auxiliary`."""
        design, found = design[..., rows], []
        by_auxiliary = np.zeros((*auxiliary.shape, design.shape[2]))
        for family, own in zip(self.families, self.slopes(loadings), strict=True):
            block, predictors = family.block(rows), own @ design
            if (more := block.auxiliary_by_row(predictors.copy(), auxiliary)) is not None:
                by_auxiliary += more
            found.append(block.terms(predictors, auxiliary, False, False).slopes)
        return self._contrasts.T @ bounded(np.concatenate(found, axis=1)), bounded(by_auxiliary)

    def curvatures(
        self, loadings: Array, design: Array, auxiliary: Array, latent: int, rows: slice
    ) -> tuple[Array, Array]:
        """Of some rows: in each one's scores (chains, rows, K, K), and summed, in each column."""
        found = [
            family.block(rows).curvatures(own @ design[..., rows], auxiliary, own[..., :latent])
            for family, own in zip(self.families, self.slopes(loadings), strict=True)
        ]
        by_row, by_predictor = zip(*found, strict=True)
        return functools.reduce(np.add, by_row), np.hstack(by_predictor) @ np.abs(self._contrasts)

    @functools.cached_property
    def _passes(self) -> list[Pass]:
        return [(self._is_rounded and x.compiled()) or self._in_numpy(x) for x in self.families]

    def _in_numpy(self, family: ItemFamily) -> Pass:
        step = max(limits.CHUNK_ELEMENTWISE // len(family.owners), _MIN_ROWS)
        blocks = [(rows, family.block(rows)) for rows in spans(self.rows, step)]

        def add(
            slopes: Array,
            design: Array,
            by_row: bool,
            logp: Array,
            gradient: Array,
            auxiliary: Array,
            by_auxiliary: Array,
        ) -> None:
            slopes, auxiliary = slopes.astype(float), auxiliary.astype(float)
            for rows, block in blocks:
                terms = block.terms(
                    slopes @ design[..., rows], auxiliary, logp.size > 0, not by_row
                )
                if by_row:
                    gradient[..., rows] += slopes[..., : gradient.shape[1]].mT @ terms.slopes
                else:
                    gradient += terms.slopes @ design[..., rows].mT
                if terms.logp is not None:
                    logp[:, rows if by_row else slice(None)] += terms.logp.sum(2 - by_row)
                if terms.by_auxiliary is not None:
                    by_auxiliary += terms.by_auxiliary

        return add


def bounded(slopes: Array) -> Array:
    """Finite, in place. A slope only steers proposals, so any rule for the others is exact."""
    return np.asarray(np.fmin(np.fmax(slopes, -_MAX_SLOPE, out=slopes), _MAX_SLOPE, out=slopes))
