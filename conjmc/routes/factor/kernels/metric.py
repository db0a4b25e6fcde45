"""The mass matrices of the items' parameters and of the scores, as the warm-up learns them.

An item's curvature is far from the same in all directions, and the components turn as a chain runs.
So it is kept for a reference orientation, and turned to suit the scores, which are fixed meanwhile.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.likelihoods.table import TableLikelihood, bounded
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array, Sparse
from conjmc.numerics.sparse import quickest
from conjmc.routes.factor.kernels.auxiliary import Auxiliary
from conjmc.routes.factor.kernels.model import FactorModel

_MAX_BLOCK = 200  # parameters of an item, beyond which each level has a matrix of its own
_ROWS, _ROWS_PER_PARAMETER = 1000, 10  # that an update looks at, in all chains together
_OUTLYING = 10  # times the least information of any chain: this one is far from converged


@dataclass(frozen=True)
class Metric:
    """For the flattened loadings of the items' columns, and then the auxiliary parameters.

    Attributes
    ----------
    reference
        Scores (K, n) of about unit size.
    information, by_column
        Sums over the rows of the gradient's outer products, which estimate the curvature: in the
        blocks of parameters, and in each column's predictor.
    root, variance
        A matrix whose transpose takes unit steps to the parameters', and their variances then.
    """

    reference: Array
    information: list[Array]
    by_column: Array
    root: Sparse
    root_transposed: Sparse
    variance: Array


class MetricLearner:
    """`item_of` has the one item that each auxiliary parameter is tied to, or -1."""

    def __init__(
        self,
        model: FactorModel,
        columns: Array,
        likelihood: TableLikelihood,
        auxiliary: Auxiliary,
        item_of: Array,
    ) -> None:
        self._model, self._auxiliary = model, auxiliary
        free, items, width = model.free[columns], likelihood.item_of, model.free.shape[1]
        none = np.full(len(auxiliary), -1)
        self._column = np.append(np.repeat(np.arange(len(columns)), width), none)
        self._component = np.append(np.tile(np.arange(width), len(columns)), none)
        is_large = np.bincount(items, free.sum(1))[items] > _MAX_BLOCK
        of_columns = np.where(is_large, likelihood.count + np.arange(len(columns)), items)
        of_others = np.where(item_of < 0, -1 - auxiliary.sets, item_of)
        live = np.flatnonzero(np.append(free, np.ones(len(auxiliary), dtype=bool)))
        labels = np.append(of_columns.repeat(width), of_others)[live]
        _, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        order = np.argsort(which, kind="stable")
        self._blocks = [
            live[order[sizes[which[order]] == size]].reshape(-1, size) for size in np.unique(sizes)
        ]
        # Another move draws what all of an item's levels share, which only the prior holds.
        is_fixed = np.eye(likelihood.count)[items].T @ ~free > 0
        self.shiftable = ~is_fixed & likelihood.shifts[:, None]
        self._is_shiftable = np.append(self.shiftable[items] & ~is_large[:, None], none > 0)
        # The priors that neither turn nor change are part of the metric.
        prior = model.loading_prior
        is_steady = (prior.index[columns] == 0) & (np.arange(width) >= model.latent)
        self.steady_prior = prior.factor[columns] * is_steady

    def frame(self, design: Array, reference: Array) -> Array:
        """Matrices A for which `A.T @ design` is near the reference. A maps its loadings too."""
        latent, scores = self._model.latent, design[:, : self._model.latent]
        frame = np.tile(np.eye(design.shape[1]), (len(design), 1, 1))
        units = np.sqrt(scores.shape[2] / np.vecdot(scores, scores))
        frame[:, np.arange(latent), np.arange(latent)] = units
        overlap = bounded(units[..., None] * (scores @ reference.T))
        for block in self._model.blocks:
            turn = dense.nearest_rotation(overlap[:, block[:, None], block])
            frame[:, block[:, None], block] = units[:, block, None] * turn
        return frame

    def updated(
        self,
        last: Metric | None,
        weight: float,
        likelihood: TableLikelihood,
        point: tuple[Array, Array, Array],
        curvatures: Array,
        rng: np.random.Generator,
    ) -> Metric:
        """With this `weight` on a `point` of the items' loadings, the design, and the unconstrained
        auxiliary parameters, whose priors have these `curvatures`."""
        most = max([_ROWS, *(_ROWS_PER_PARAMETER * x.shape[1] for x in self._blocks)])
        stride, chains = max(likelihood.rows // most, 1), max(most // likelihood.rows, 1)
        chosen, rows = (
            rng.permutation(len(point[0]))[:chains],
            slice(rng.integers(stride), None, stride),
        )
        loadings, design, free = (x[chosen] for x in point)
        latent, logs = self._model.latent, self._auxiliary.constrained(free)
        frame = self.frame(design, design[0, :latent] if last is None else last.reference)
        aligned = np.nan_to_num(frame.mT @ design)
        by_column, by_others = likelihood.residuals(loadings, design, logs, rows)
        slopes = by_column[:, :, None].astype(np.float32) * aligned[:, None, :, rows].astype(
            np.float32
        )
        slopes = slopes.reshape(len(design), -1, slopes.shape[-1])
        if len(self._auxiliary):
            pairs = zip(by_others[:, 1:].mT, free[:, None], strict=True)
            others = np.stack([self._auxiliary.pulled(*pair).T for pair in pairs])
            slopes = np.concatenate([slopes, others], axis=1, dtype=slopes.dtype)
        sums = [stride * ((own := slopes[:, x]) @ own.mT).astype(float) for x in self._blocks]
        squares = stride * np.vecdot(by_column, by_column)
        found = [
            aligned[:, :latent].mean(0),
            _typical(squares[..., None, None])[:, 0, 0],
            *map(_typical, sums),
        ]
        if last is not None:
            both = zip([last.reference, last.by_column, *last.information], found, strict=True)
            found = [old + weight * (new - old) for old, new in both]
        reference, by_column, *information = found
        moments = np.mean(aligned @ aligned.mT, axis=0, dtype=float) / aligned.shape[2]
        root = self._root(information, moments, curvatures)
        variance = (root * root).sum(0)[: loadings[0].size].reshape(loadings.shape[1:])
        for block in self._model.blocks:
            variance[:, block] = variance[:, block].mean(1, keepdims=True)
        return Metric(reference, information, by_column, quickest(root), quickest(root.T), variance)

    def _root(self, information: list[Array], moments: Array, curvatures: Array) -> Sparse:
        """Each parameter gets one more row's worth, as a rare level's gradients are mostly 0."""
        diagonal, size = np.append(self.steady_prior, 1 + curvatures), len(self._column)
        entries, rows, columns = [np.empty(0)], [np.empty(0, dtype=int)], [np.empty(0, dtype=int)]
        for block, matrices in zip(self._blocks, information, strict=True):
            column, component = self._column[block, None], self._component[block, None]
            sizes = np.einsum("bii->bi", matrices)
            is_level = (component == component.mT) & self._is_shiftable[block, None]
            whole = matrices + is_level * (is_level @ sizes[..., None] + 1)
            whole += (column == column.mT) * (column >= 0) * moments[component, component.mT]
            np.einsum("bii->bi", whole)[...] += diagonal[block] + 1e-5 * sizes + 1e-12
            below, across = np.tril_indices(block.shape[1])
            entries.append(dense.inverse_cholesky(whole)[:, below, across].ravel())
            rows.append(block[:, below].ravel())
            columns.append(block[:, across].ravel())
        cells = np.concatenate(rows), np.concatenate(columns)
        return scipy.sparse.csr_array((np.concatenate(entries), cells), shape=(size, size))


def _typical(matrices: Array) -> Array:
    """The mean of (chains, blocks, size, size) over the chains that are not outlying."""
    traces = np.fmin(np.einsum("cbii->cb", matrices), np.inf)
    is_kept = (traces <= _OUTLYING * traces.min(0) + 1) & np.isfinite(traces)
    total = np.sum(matrices, axis=0, where=is_kept[..., None, None])
    return np.asarray(total / np.maximum(is_kept.sum(0), 1)[:, None, None])
