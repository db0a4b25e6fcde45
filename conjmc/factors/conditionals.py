"""The normal conditionals of the scores and of the loadings, for many chains at once."""

from dataclasses import dataclass

import numpy as np

from conjmc.arrays import Array, spans
from conjmc.factors.model import FactorModel, Table

_FEW_GROUPS = 8
_MANY_MATRICES = 400


@dataclass(frozen=True)
class Groups:
    """Vectors that share a precision matrix: vector i has matrix `which[i]`."""

    which: Array
    members: list[Array | slice] | None

    @classmethod
    def of(cls, which: Array) -> "Groups":
        count = which.max() + 1
        if count > _FEW_GROUPS:
            return cls(which, None)
        return cls(
            which,
            [np.flatnonzero(which == g) for g in range(count)] if count > 1 else [slice(None)],
        )

    def solve(self, precision: Array, shift: Array, noise: Array) -> Array:
        """`inv(precision) @ shift`, plus `noise` coloured to have that precision.

        `precision` is (chains, groups, M, M), and the others are (chains, vectors, M).
        """
        if self.members is None and shift[..., 0].size > _MANY_MATRICES:
            return _solve_many(precision, self.which, shift, noise)
        inverse = np.linalg.inv(np.linalg.cholesky(precision))
        if self.members is None:
            inverse = inverse[:, self.which]
            return np.asarray(np.vecmat(np.matvec(inverse, shift) + noise, inverse))
        solved = np.empty(shift.shape)
        for group, own in enumerate(self.members):
            solved[:, own] = (shift[:, own] @ inverse[:, group].mT + noise[:, own]) @ inverse[
                :, group
            ]
        return solved


def _solve_many(precision: Array, which: Array, shift: Array, noise: Array) -> Array:
    """LAPACK's cost for each call outweighs a small matrix's, so run down all of them together."""
    root, solved = (
        np.ascontiguousarray(precision.transpose(2, 3, 0, 1)),
        shift.transpose(2, 0, 1).copy(),
    )
    for k in range(len(root)):
        root[k:, k] -= np.einsum("ijcn,jcn->icn", root[k:, :k], root[k, :k])
        root[k:, k] /= np.sqrt(root[k, k])
    if not np.array_equal(which, np.arange(root.shape[-1])):
        root = root.take(which, axis=-1)
    for k in range(len(root)):
        solved[k] = (solved[k] - np.einsum("jcn,jcn->cn", root[k, :k], solved[:k])) / root[k, k]
    solved += noise.transpose(2, 0, 1)
    for k in reversed(range(len(root))):
        solved[k] = (
            solved[k] - np.einsum("jcn,jcn->cn", root[k + 1 :, k], solved[k + 1 :])
        ) / root[k, k]
    return np.ascontiguousarray(solved.transpose(1, 2, 0))


class Conditionals:
    """On the rows of `table`, which are the model's own or stand in for them.

    Loadings are (chains, D, K + F), scores (chains, n, K), and precisions u (chains, unknowns).
    """

    def __init__(self, model: FactorModel, table: Table) -> None:
        self._model, self._table, self._rows = model, table, Groups.of(table.pattern)
        seen, self._seen = np.unique(table.counts, axis=1, return_inverse=True)
        self._seen_weights = None if table.weights is None else seen.T[:, table.pattern]
        prior, noise = model.loading_prior, model.noise
        traits = [self._seen, noise.factor, noise.index, model.free, prior.factor, prior.index]
        _, self._first, which = np.unique(
            np.column_stack(traits), axis=0, return_index=True, return_inverse=True
        )
        self._columns, free = Groups.of(which), model.free[self._first]
        self._coupled, self._identity = free[:, :, None] & free[:, None, :], np.eye(free.shape[1])

    def scores(self, loadings: Array, u: Array, noise: Array) -> Array:
        return self._rows.solve(*self._score_terms(loadings, u), noise)

    def integrated(self, loadings: Array, u: Array) -> tuple[Array, Array, Array]:
        """The mean scores; the log likelihood there plus their log volume; and for each column,
        the precision with which the others predict it, summed over the rows."""
        model, counts, sizes = self._model, self._table.counts, self._model.table.sizes
        precision, shift = self._score_terms(loadings, u)
        own, tau = loadings[..., : model.latent], model.noise.at(u)
        log_volume = -np.linalg.slogdet(precision).logabsdet @ sizes / 2
        covariance = np.linalg.inv(precision).reshape(*precision.shape[:2], -1)
        doubts = ((sizes * counts.T**2) @ covariance).reshape(*own.shape, -1)
        information = tau * (sizes @ counts) - tau**2 * np.vecdot(own, np.matvec(doubts, own))
        scores = self._rows.solve(precision, shift, np.zeros(shift.shape))
        cells = self._residual_squares(self.with_fixed(scores), loadings)
        log_likelihood = np.sum((sizes @ counts) * np.log(tau) - tau * cells, axis=1) / 2
        return scores, log_likelihood + log_volume, np.maximum(information, 0)

    def _score_terms(self, loadings: Array, u: Array) -> tuple[Array, Array]:
        """The precision for each pattern of gaps, and each row's precision times its mean."""
        model, table, latent = self._model, self._table, self._model.latent
        own, known = loadings[..., :latent], loadings[..., latent:]
        scaled = own * model.noise.at(u)[..., None]
        if table.weights is None:
            precision = (own.mT @ scaled)[:, None]
            shift = table.values @ scaled - table.fixed @ (known.mT @ scaled)
        else:
            precision = _weighted_products(table.counts, own, scaled)
            pulls = _weighted_products(table.counts, known, scaled)[:, table.pattern]
            shift = table.weighted @ scaled - np.einsum("nf,cnfk->cnk", table.fixed, pulls)
        precision = (
            precision + model.score_prior.at(u)[:, None, None] * self._identity[:latent, :latent]
        )
        return precision, shift

    def with_fixed(self, scores: Array) -> Array:
        design = np.empty((*scores.shape[:2], len(self._identity)))
        design[..., : scores.shape[2]], design[..., scores.shape[2] :] = scores, self._table.fixed
        return design

    def loadings(self, design: Array, u: Array, noise: Array) -> Array:
        """`design` is the scores with the fixed ones."""
        model, first, seen = self._model, self._first, self._seen_weights
        tau = model.noise.at(u)[..., None]
        if seen is None:
            grams = (design.mT @ design)[:, None]
            fitted = model.centre @ grams[:, 0]
        else:
            grams = _weighted_products(seen, design, design)
            fitted, grams = (
                np.matvec(grams[:, self._seen], model.centre),
                grams[:, self._seen[first]],
            )
        # A loading that is not free gets a unit precision and no pull, and so stays at its centre.
        prior = np.where(
            model.free[first],
            model.loading_prior.factor[first] * u[:, model.loading_prior.index[first]],
            1,
        )
        precision = grams * tau[:, first, None] * self._coupled + prior[..., None] * self._identity
        shift = (self._table.weighted.T @ design - fitted) * tau * model.free
        return np.asarray(model.centre + self._columns.solve(precision, shift, noise * model.free))

    def pinned_log_likelihood(self, design: Array, loadings: Array, u: Array) -> Array:
        """Of the columns that have a fixed loading, up to what depends on u alone."""
        table, own = self._table, self._model.pinned.any(1)
        squares = (design @ loadings[:, own].mT - table.values[:, own]) ** 2
        if table.weights is not None:
            squares *= table.weights[:, own]
        return np.asarray(-np.vecdot(squares.sum(1), self._model.noise.at(u)[:, own]) / 2)

    def squares(self, design: Array, loadings: Array) -> Array:
        """For each precision in u, the sum of squares that it multiplies."""
        cells = self._residual_squares(design, loadings)
        return self._model.squares(design[..., : self._model.latent], loadings, cells)

    def _residual_squares(self, design: Array, loadings: Array) -> Array:
        table = self._table
        cells = np.tile(table.scatter, (len(design), 1))
        step = max(2**17 // table.values.shape[1], 1)
        for rows in spans(len(table.values), step):
            residual = design[:, rows] @ loadings.mT - table.values[rows]
            weighted = residual if table.weights is None else residual * table.weights[rows]
            cells += np.einsum("cnd,cnd->cd", residual, weighted)
        return cells


def _weighted_products(weights: Array, left: Array, right: Array) -> Array:
    """For each row of `weights` (G, n), a weighted sum of outer products of (chains, n, M)s."""
    products = (left[..., None] * right[..., None, :]).reshape(*left.shape[:2], -1)
    return np.asarray(
        (weights @ products).reshape(len(left), len(weights), left.shape[2], right.shape[2])
    )
