"""The likelihood of each kind of column, given its linear predictors `eta`.

A family holds some rows' cells of all the columns of its kind, in any precision. `eta` is
(predictor, row), or (predictor, row, point) where the scores take several values. `extra` is one
value of the family's own parameters, and `free` the same without constraints. Every likelihood is
log-concave in `eta`.
"""

from abc import ABC, abstractmethod
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import scipy

from conjmc.numerics.arrays import Array

# Of the largest exponent that a precision holds, which leaves room for sums.
_HEADROOM = 0.85
_LARGEST_LOG_MEAN = 300.0  # its square must not overflow


class Family(ABC):
    """`cells` is (column, row), with NaN in gaps. `sizes` are the columns' numbers of levels."""

    def __init__(self, sizes: tuple[int, ...], cells: Array) -> None:
        self.sizes, self.cells, gaps = sizes, cells, np.isnan(cells)
        self.seen, self.y = (~gaps).astype(cells.dtype), np.where(gaps, 0, cells)

    @property
    def n_predictors(self) -> int:
        return len(self.sizes)

    @abstractmethod
    def log_likelihood(self, eta: Array, extra: Array) -> Array:
        """Summed over the columns: (row, point)."""

    @abstractmethod
    def derivatives(self, eta: Array, extra: Array) -> tuple[Array, Array]:
        """Return the gradient in `eta`, and what `curvature` needs."""

    @abstractmethod
    def moments(self, eta: Array, extra: Array, weights: Array) -> tuple[Array, Array]:
        """Return the mean and mean square, over weighted points, of a new cell: (outcome, row).

        The outcomes of a column with levels are their indicators.
        """

    @abstractmethod
    def start(self) -> tuple[Array, Array, Array]:
        """Return rough offsets, their precisions, and `free`, for independent columns."""

    def curvature(self, weights: Array, loadings: Array) -> Array:
        """The negative Hessian in the scores: (row, component, component)."""
        squares = (loadings[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
        return np.asarray(weights.T @ squares).reshape(-1, *2 * loadings.shape[1:])

    def constrained(self, free: Array) -> Array:
        return np.exp(free)

    def free_gradient(self, eta: Array, extra: Array, gradient: Array) -> Array:
        """Return the gradient in `free`, over all rows, given that in `eta`."""
        return np.zeros(0)

    def _by_column(self, extra: Array) -> Array:
        return extra.astype(self.y.dtype)[:, None]


class Softmax(Family):
    """Labels. Each column's logits must be centred, so that they cannot all underflow."""

    @property
    def n_predictors(self) -> int:
        return sum(self.sizes)

    @cached_property
    def _chosen(self) -> Array:
        owners, codes, _ = _level_layout(self.sizes)
        return np.asarray(self.cells[owners] == codes[:, None], dtype=self.y.dtype)

    def log_likelihood(self, eta: Array, extra: Array) -> Array:
        eta = self._shifted(eta)
        chosen = self._chosen.T[:, None] @ eta.transpose(1, 0, 2)
        return np.asarray(chosen[:, 0] - _sum_seen(self.seen, np.log(self._totals(np.exp(eta)))))

    def derivatives(self, eta: Array, extra: Array) -> tuple[Array, Array]:
        expected = np.exp(self._shifted(eta))
        expected *= (self.seen / self._totals(expected))[_level_layout(self.sizes)[0]]
        return self._chosen - expected, expected

    def curvature(self, weights: Array, loadings: Array) -> Array:
        means = np.array([self._totals(weights * w[:, None]) for w in loadings.T])
        means = np.ascontiguousarray(means.transpose(2, 0, 1))
        return np.asarray(super().curvature(weights, loadings) - means @ means.mT)

    def moments(self, eta: Array, extra: Array, weights: Array) -> tuple[Array, Array]:
        odds = np.exp(self._shifted(eta))
        pairs = zip(
            np.split(odds, np.cumsum(self.sizes)), weights / self._totals(odds), strict=False
        )
        shares = np.vstack([np.vecdot(own, share) for own, share in pairs])
        return shares, shares

    def start(self) -> tuple[Array, Array, Array]:
        counts = self._chosen.sum(axis=1) + 0.5
        return np.log(counts), counts, np.zeros(0)

    def _shifted(self, eta: Array) -> Array:
        if eta.max() <= (limit := _HEADROOM * np.log(np.finfo(eta.dtype).max)):
            return eta  # the shift is costly, and seldom needed
        owners, codes, _ = _level_layout(self.sizes)
        largest = np.maximum.reduceat(eta, np.flatnonzero(codes == 0), axis=0)
        return np.asarray(eta - np.maximum(largest - limit, 0)[owners])

    def _totals(self, values: Array) -> Array:
        totals = _level_layout(self.sizes)[2] @ values.reshape(len(values), -1)
        return np.asarray(totals).reshape(-1, *values.shape[1:])


class Ordinal(Family):
    """Cumulative logits. `extra` is (column, cutpoint), filled up with infinity."""

    def log_likelihood(self, eta: Array, extra: Array) -> Array:
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which cannot cancel.
        lower, upper = self._bounds(extra)
        tails = _softplus(lower[..., None] - eta) + _softplus(eta - upper[..., None])
        return np.asarray(np.log(-np.expm1(lower - upper)).sum(axis=0)[:, None] - tails.sum(axis=0))

    def derivatives(self, eta: Array, extra: Array) -> tuple[Array, Array]:
        below, above = self._tails(eta, extra)
        return below - above, below * (1 - below) + above * (1 - above)

    def moments(self, eta: Array, extra: Array, weights: Array) -> tuple[Array, Array]:
        steps = []
        for cutpoints, size, predictor in zip(extra, self.sizes, eta, strict=True):
            at_most = np.vecdot(_sigmoid(cutpoints[: size - 1, None, None] - predictor), weights)
            steps.append(np.maximum(np.diff(at_most, axis=0, prepend=0, append=1), 0))
        return (shares := np.vstack(steps)), shares

    def start(self) -> tuple[Array, Array, Array]:
        levels = np.arange(max(self.sizes))[:, None]
        counts = np.cumsum(np.sum(self.cells[:, None] == levels, axis=2) + 0.5, axis=1)
        cutpoints = scipy.special.logit(counts[:, :-1] / counts[:, -1:])
        free = np.hstack([cutpoints[:, :1], np.log(np.diff(cutpoints))])
        return np.zeros(len(free)), counts[:, -1] / 3, free

    def constrained(self, free: Array) -> Array:
        cutpoints = np.hstack([free[:, :1], np.exp(free[:, 1:])]).cumsum(axis=1)
        return np.where(np.arange(free.shape[1]) + 1 < np.c_[list(self.sizes)], cutpoints, np.inf)

    def free_gradient(self, eta: Array, extra: Array, gradient: Array) -> Array:
        # The first cutpoint carries all, and a step between two carries those above it.
        codes, size = self._places[1].ravel(), extra.size + 2 * len(extra)
        by_level, inside, counts = (
            np.bincount(codes, x.ravel(), size).reshape(len(extra), -1)[:, 1:]
            for x in (-gradient, self._tails(eta, extra)[1], self.seen)
        )
        from_level = by_level[:, ::-1].cumsum(axis=1)[:, ::-1]
        is_step = np.isfinite(extra[:, 1:])
        steps = np.subtract(extra[:, 1:], extra[:, :-1], np.ones(is_step.shape), where=is_step)
        by_step = from_level[:, 2:] + inside[:, 1:-1] + counts[:, 1:-1] / np.expm1(steps)
        return np.hstack([from_level[:, :1], by_step * steps * is_step])

    @cached_property
    def _places(self) -> tuple[Array, Array]:
        """Where each cell's bounds are among the padded cutpoints. A gap has none."""
        width = max(self.sizes) + 1
        first, codes = width * np.arange(len(self.y))[:, None], self.y.astype(int)
        return first + codes, first + np.where(self.seen, codes + 1, width - 1)

    def _bounds(self, extra: Array) -> tuple[Array, Array]:
        ends = np.full((len(extra), 1), np.inf)
        padded = np.hstack([-ends, extra, ends]).astype(self.y.dtype).ravel()
        return padded[self._places[0]], padded[self._places[1]]

    def _tails(self, eta: Array, extra: Array) -> tuple[Array, Array]:
        """The probabilities of a lower level than the cell's, and of a higher one."""
        lower, upper = self._bounds(extra)
        return _sigmoid(lower - eta), _sigmoid(eta - upper)


class Normal(Family):
    """Standardised numbers. `extra` has the standard deviations of their noise."""

    def log_likelihood(self, eta: Array, extra: Array) -> Array:
        sd = self._by_column(extra)
        constant = np.log(np.sqrt(2 * np.pi) * sd).T @ self.seen
        squares = np.square(eta - self.y[..., None])
        return np.asarray(-_sum_seen(self.seen / (2 * sd**2), squares) - constant.T)

    def derivatives(self, eta: Array, extra: Array) -> tuple[Array, Array]:
        precision = self.seen / self._by_column(extra) ** 2
        return precision * (self.y - eta), precision

    def moments(self, eta: Array, extra: Array, weights: Array) -> tuple[Array, Array]:
        return np.vecdot(eta, weights), np.vecdot(eta**2, weights) + self._by_column(extra) ** 2

    def start(self) -> tuple[Array, Array, Array]:
        return np.zeros(len(self.y)), self.seen.sum(axis=1) + 1, np.zeros(len(self.y))

    def free_gradient(self, eta: Array, extra: Array, gradient: Array) -> Array:
        return np.asarray(np.vecdot(gradient, gradient) * extra**2 - self.seen.sum(axis=1))


class Count(Family):
    """Negative binomial counts, with log mean `eta`. `extra` has their shapes, `alpha`."""

    def log_likelihood(self, eta: Array, extra: Array) -> Array:
        alpha = self._by_column(extra)
        log_odds, totals = eta - np.log(alpha)[..., None], self.seen * (self.y + alpha)
        values, places = self._distinct
        ways = -scipy.special.betaln(values + 1, extra[:, None]) - np.log(values + extra[:, None])
        constant = np.sum(self.seen * ways.ravel()[places], axis=0)[:, None]
        kernel = _sum_seen(self.y, log_odds) - _sum_seen(totals, _softplus(log_odds))
        return np.asarray(constant + kernel)

    def derivatives(self, eta: Array, extra: Array) -> tuple[Array, Array]:
        alpha = self._by_column(extra)
        log_odds, totals = eta - np.log(alpha), self.seen * (self.y + alpha)
        # Large counts would lose their digits in y - totals * p.
        p, q = np.exp(-_softplus(-log_odds)), np.exp(-_softplus(log_odds))
        return self.y * q - self.seen * alpha * p, totals * p * q

    def moments(self, eta: Array, extra: Array, weights: Array) -> tuple[Array, Array]:
        rate = np.exp(np.minimum(eta, _LARGEST_LOG_MEAN))
        mean = np.vecdot(rate, weights)
        return mean, mean + np.vecdot(rate**2, weights) * (1 + 1 / self._by_column(extra))

    def start(self) -> tuple[Array, Array, Array]:
        count = self.seen.sum(axis=1) + 1
        mean = (self.y.sum(axis=1) + 0.5) / count
        return np.log(mean), count * mean / (1 + mean), np.zeros(len(mean))

    def free_gradient(self, eta: Array, extra: Array, gradient: Array) -> Array:
        (values, places), alpha = self._distinct, extra[:, None]
        by_ways = scipy.special.digamma(values + alpha) - scipy.special.digamma(alpha)
        by_alpha = by_ways.ravel()[places] - _softplus(eta - np.log(self._by_column(extra)))
        return np.asarray(extra * np.vecdot(self.seen, by_alpha) - gradient.sum(axis=1))

    @cached_property
    def _distinct(self) -> tuple[Array, Array]:
        """The distinct counts, and each cell's place in a table of the columns by those."""
        values, places = np.unique(self.y, return_inverse=True)
        return values.astype(float), places + len(values) * np.arange(len(self.y))[:, None]


FAMILIES: dict[str, type[Family]] = {
    "categorical": Softmax,
    "ordinal": Ordinal,
    "normal": Normal,
    "count": Count,
}


@lru_cache(maxsize=8)
def _level_layout(sizes: tuple[int, ...]) -> tuple[Array, Array, Any]:
    """Each level's column and code, and the sparse matrix that sums over each column's levels."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    ones = np.ones(len(owners), np.float32)
    codes = np.concatenate([np.arange(size, dtype=np.float32) for size in sizes])
    return owners, codes, scipy.sparse.csr_array((ones, (owners, np.arange(len(owners)))))


def _sum_seen(weights: Array, terms: Array) -> Array:
    """Sum (column, row, point) over the columns, with a weight for each cell."""
    return np.asarray(np.einsum("cr,crp->rp", weights, terms))


def _sigmoid(x: Array) -> Array:
    """To an absolute error of rounding, several times faster than SciPy's."""
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


def _softplus(x: Array) -> Array:
    """To an absolute error of rounding, several times faster than `logaddexp`."""
    return np.asarray(np.maximum(x, 0) + np.log(1 + np.exp(-np.abs(x))))
