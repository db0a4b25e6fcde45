"""The likelihood of counts of levels, whose logits are scores times loadings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.arrays import Array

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
        self._items, self._single = (
            items,
            [(x.counts.astype(np.float32), x.totals.astype(np.float32)) for x in items],
        )
        self.rows, self.count = items[0].totals.shape[1], sum(len(x.totals) for x in items)
        self.item_of = np.zeros(width + 1, dtype=int)
        contrasts, self._spans, first_item = [], [], 0
        for own in items:
            levels, count = own.counts.shape[:2]
            self.item_of[own.columns] = first_item + np.arange(count)
            start = self._spans[-1][0].stop if self._spans else 0
            self._spans.append(
                (slice(start, start + levels * count), slice(first_item, first_item + count))
            )
            eye = np.eye(width + 1, width)
            contrasts.append((eye[own.columns[1:]] - eye[own.columns[:1]]).reshape(-1, width))
            first_item += count
        self.item_of, self._contrasts = self.item_of[:-1], np.concatenate(contrasts)
        self._single_contrasts = self._contrasts.astype(np.float32)

    def log_likelihood(self, loadings: Array, design: Array) -> Array:
        """Of each cell, (chains, items, n)."""
        slopes, cells = self._contrasts @ loadings, np.empty((len(design), self.count, self.rows))
        for own, (span, items) in zip(self._items, self._spans, strict=True):
            for rows in self._pieces(own, len(design)):
                logits = (slopes[:, span] @ design[..., rows]).reshape(
                    len(design), *own.counts.shape[:2], -1
                )
                gain = np.einsum("clin,lin->cin", logits, own.counts[..., rows])
                cells[:, items, rows] = gain - own.totals[:, rows] * np.log(
                    _one_plus_sum(np.exp(logits, out=logits))
                )
        return cells

    def gradients(self, loadings: Array, design: Array) -> tuple[Array, Array]:
        """With respect to both, which are in single precision."""
        slopes = self._single_contrasts @ loadings
        by_slopes, by_design = np.zeros_like(slopes), np.zeros_like(design)
        for own, (counts, totals), (span, _) in zip(self._items, self._single, self._spans, strict=True):
            for rows in self._pieces(own, len(design)):
                flat = slopes[:, span] @ design[..., rows]
                odds = np.exp(flat, out=flat).reshape(len(design), *counts.shape[:2], -1)
                scale = _one_plus_sum(odds)
                odds *= np.divide(totals[:, rows], scale, out=scale)[:, None]
                np.subtract(counts[..., rows], odds, out=odds)
                by_design[..., rows] += slopes[:, span].mT @ flat
                by_slopes[:, span] += flat @ design[..., rows].mT
        return self._single_contrasts.T @ by_slopes, by_design

    def _pieces(self, items: Items, chains: int) -> list[slice]:
        step = max(_PIECE_ELEMENTS // (chains * items.counts[..., 0].size), 64)
        return [slice(start, start + step) for start in range(0, self.rows, step)]


def _one_plus_sum(odds: Array) -> Array:
    total = odds[:, 0] + 1
    for level in range(1, odds.shape[1]):
        total += odds[:, level]
    return np.asarray(total)
