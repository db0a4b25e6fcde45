"""The likelihood of counts of levels, whose logits are scores times loadings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.arrays import Array, spans

_PIECE_ELEMENTS = 2**17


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
    """Loadings are (chains, columns, M), and the design, scores over known ones, is (chains, M, n).

    Gradients only steer proposals, so they are in single precision. The likelihood is not.
    """

    def __init__(self, items: Sequence[Items], width: int) -> None:
        self._items = items
        self._single = [(x.counts.astype(np.float32), x.totals.astype(np.float32)) for x in items]
        self.shifts = np.concatenate([own.columns[0] >= 0 for own in items])
        self.rows, self.count = items[0].totals.shape[1], len(self.shifts)
        item_of, self._spans = np.zeros(width + 1, dtype=int), list[slice]()
        for own in items:
            item_of[own.columns] = item_of.max() + 1 + np.arange(own.columns.shape[1])
            start = self._spans[-1].stop if self._spans else 0
            self._spans.append(slice(start, start + own.columns[1:].size))
        self.item_of = item_of[:-1] - 1
        eye = np.eye(width + 1, width)
        self._contrasts = np.concatenate(
            [(eye[own.columns[1:]] - eye[own.columns[:1]]).reshape(-1, width) for own in items]
        )

    def log_likelihood(self, loadings: Array, design: Array) -> Array:
        """For each chain, up to a constant."""
        slopes, total = self._contrasts @ loadings, np.zeros(len(design))
        for own, span in zip(self._items, self._spans, strict=True):
            for rows in self._pieces(own, len(design)):
                logits = (slopes[:, span] @ design[..., rows]).reshape(
                    len(design), *own.counts.shape[:2], -1
                )
                total += np.einsum("clin,lin->c", logits, own.counts[..., rows])
                log_sums = np.log(_one_plus_sum(np.exp(logits, out=logits)))
                total -= np.einsum("cin,in->c", log_sums, own.totals[:, rows])
        return total

    def gradients(self, loadings: Array, design: Array) -> tuple[Array, Array]:
        """With respect to the loadings and to the design."""
        slopes, design = (self._contrasts @ loadings).astype(np.float32), design.astype(np.float32)
        by_slopes, by_design = np.zeros_like(slopes), np.zeros_like(design)
        for own, (counts, totals), span in zip(self._items, self._single, self._spans, strict=True):
            for rows in self._pieces(own, len(design)):
                flat = slopes[:, span] @ design[..., rows]
                odds = np.exp(flat, out=flat).reshape(len(design), *counts.shape[:2], -1)
                scale = _one_plus_sum(odds)
                odds *= np.divide(totals[:, rows], scale, out=scale)[:, None]
                np.subtract(counts[..., rows], odds, out=odds)
                by_design[..., rows] += slopes[:, span].mT @ flat
                by_slopes[:, span] += flat @ design[..., rows].mT
        return self._contrasts.T @ by_slopes, by_design

    def curvatures(self, loadings: Array, design: Array, latent: int) -> tuple[Array, Array]:
        """In each row's scores (chains, n, K, K), and in each column's logit, summed over rows."""
        slopes = self._contrasts @ loadings
        by_row = np.zeros((len(design), self.rows, latent, latent))
        by_slope = np.zeros(slopes.shape[:2])
        for own, span in zip(self._items, self._spans, strict=True):
            steps = slopes[:, span, :latent]
            products = (steps[..., None] * steps[..., None, :]).reshape(*steps.shape[:2], -1)
            steps = steps.reshape(len(design), *own.counts.shape[:2], latent).swapaxes(1, 2)
            for rows in self._pieces(own, len(design)):
                odds = np.exp(slopes[:, span] @ design[..., rows])
                odds = odds.reshape(len(design), *own.counts.shape[:2], -1)
                shares = odds / _one_plus_sum(odds)[:, None]
                expected = shares * own.totals[:, rows]
                means = (shares.transpose(0, 2, 3, 1) @ steps).swapaxes(1, 2)
                squares = expected.reshape(*products.shape[:2], -1).mT @ products
                by_row[:, rows] += squares.reshape(by_row[:, rows].shape)
                by_row[:, rows] -= (means * own.totals[:, rows].T[..., None]).mT @ means
                by_slope[:, span] += np.vecdot(expected, 1 - shares).reshape(len(design), -1)
        return by_row, by_slope @ np.abs(self._contrasts)

    def _pieces(self, items: Items, chains: int) -> list[slice]:
        step = max(_PIECE_ELEMENTS // (chains * items.counts[..., 0].size), 64)
        return list(spans(self.rows, step))


def _one_plus_sum(odds: Array) -> Array:
    total = odds[:, 0] + 1
    for level in range(1, odds.shape[1]):
        total += odds[:, level]
    return np.asarray(total)
