"""The labels given the parameters: they are independent, so are summed out or drawn at once.

`coefficients` are (component, statistic, chain).
"""

from collections.abc import Iterator

import numpy as np

from conjmc import limits
from conjmc.forms.affine import Affine
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, spans
from conjmc.routes.mixture.read.features import FeatureTable
from conjmc.routes.nearly_conjugate.design import Design

_ROWS = 1024
_LEAST_COPIES = 12  # of the average row, from which a multinomial is quicker than a draw for each


class Labelling:
    """Labels whose statistics are equal are pooled as one row, where there are many such."""

    def __init__(self, table: FeatureTable, components: int) -> None:
        self.components, self._weights = components, table.weights
        self._transposed, self._fixed = table.weights.T.tocsr(), table.fixed[:, None]
        self.statistics, self.row_of, self.copies = _pooled(table.statistics)
        self.rows, self.width = self.statistics.shape
        self._spans = list(spans(self.rows, _ROWS))
        self._designs = [self.design(span) for span in self._spans]
        each = 6 * self.rows if self.copies is None else 6 * _LEAST_COPIES * self.rows
        self.work = components * (each + 2 * sum(design.work for design in self._designs))

    def design(self, rows: Array | slice) -> Design:
        matrix = self.statistics[rows]
        form = Affine.of_rows(frozenset(), np.zeros(()), matrix, matrix.shape[:1])
        return Design(form, np.arange(self.width), 0)

    def coefficients(self, features: Array) -> Array:
        return np.asarray(self._weights @ features).reshape(self.components, self.width, -1)

    def uses(self) -> Sparse:
        """(component, feature): positive where the one has the other."""
        owners = np.repeat(np.arange(self.components), self.width)
        return sparse.summing(owners, self.components) @ abs(self._weights.sign())

    def logits(self, coefficients: Array, design: Design) -> Array:
        """(component, row, chain), with the rows contiguous, as they are more than the chains."""
        components, width, chains = coefficients.shape
        stacked = coefficients.mT.reshape(-1, width)
        logits = stacked[:, design.full] @ design.dense.T
        if len(design.rest):
            logits += (design.thin @ stacked.T[design.rest]).T
        return np.asarray(logits.reshape(components, chains, -1).mT)

    def feature_weights(self, sums: Array) -> Array:
        """From each component's sums of the statistics."""
        return np.asarray(self._transposed @ sums.reshape(-1, sums.shape[-1]) + self._fixed)

    def sums(self, shares: Array) -> Array:
        """From each row's (component, row, chain) shares."""
        copies = 1 if self.copies is None else self.copies[:, None]
        return np.stack([self.statistics.T @ (share * copies) for share in shares])

    def draw_sums(self, coefficients: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Each component's sums under new labels, and the log likelihood with them summed out."""
        components, width, chains = coefficients.shape
        sums, total = np.zeros((width, components * chains)), np.zeros(chains)
        coefficients = np.ascontiguousarray(coefficients.mT).mT
        for span, design in zip(self._spans, self._designs, strict=True):
            odds, logps = _odds(self.logits(coefficients, design))
            if self.copies is None:
                total += logps.sum(0)
                for each, mask in zip(odds, list(_one_hot(odds, rng)), strict=True):
                    each[...] = mask
            else:
                total += self.copies[span] @ logps
                shares = np.nan_to_num(np.moveaxis(odds / odds.sum(0), 0, -1))
                odds[...] = np.moveaxis(rng.multinomial(self.copies[span, None], shares), -1, 0)
            design.add_transposed(odds.mT.reshape(components * chains, -1).T, sums)
        return sums.reshape(width, components, chains).swapaxes(0, 1), total

    def log_densities(self, coefficients: Array, design: Design) -> Array:
        """Of each row of a design, with its label summed out."""
        return _odds(self.logits(coefficients, design))[1]

    def all_logits(self, coefficients: Array) -> Array:
        """(component, label, chain)."""
        logits = np.concatenate([self.logits(coefficients, x) for x in self._designs], axis=1)
        return logits if self.copies is None else logits[:, self.row_of]

    def draw_labels(self, coefficients: Array, rng: np.random.Generator) -> Array:
        """(chain, label)."""
        count, step = (
            coefficients.shape[2],
            limits.CHUNK_STACK // (len(self.row_of) * self.components),
        )
        labels = np.empty((count, len(self.row_of)), dtype=np.int64)
        for span in spans(count, max(step, 1)):
            some = np.ascontiguousarray(coefficients[..., span])
            labels[span] = draw_labels(self.all_logits(some), rng).T
        return labels


def draw_labels(logits: Array, rng: np.random.Generator) -> Array:
    """From logits along a first axis, which are overwritten."""
    return np.sum(list(_beyond(_odds(logits)[0], rng)), axis=0, dtype=np.int16)


def _odds(logits: Array) -> tuple[Array, Array]:
    """In place, the odds of each component against the likeliest; and the log of their total."""
    top = logits.max(0)
    logits -= top
    np.exp(logits, out=logits)
    top += np.log(logits.sum(0))
    return logits, top


def _beyond(odds: Array, rng: np.random.Generator) -> Iterator[Array]:
    """For each component but the last, whether a new label is past it."""
    left = rng.random(odds.shape[:0:-1]).T
    left *= odds.sum(0)
    for each in odds[:-1]:
        left -= each
        yield left >= 0


def _one_hot(odds: Array, rng: np.random.Generator) -> Iterator[Array]:
    reached: Array | bool = True
    for beyond in _beyond(odds, rng):
        yield reached ^ beyond
        reached = beyond
    yield np.asarray(reached)


def _pooled(statistics: Sparse) -> tuple[Sparse, Array, Array | None]:
    marks = statistics @ np.random.default_rng(0).uniform(1, 2, statistics.shape[1])
    _, first, which, copies = np.unique(marks, True, True, True)
    if _LEAST_COPIES * len(first) > len(marks) or (statistics != statistics[first[which]]).nnz:
        return statistics, np.arange(len(marks)), None
    return statistics[first], which, copies
