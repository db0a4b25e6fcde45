"""The normal conditionals of the scores and of the loadings, for many chains at once."""

import functools
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.factor.kernels.grams import times_each, weighted_grams
from conjmc.routes.factor.kernels.grouping import few_members, first_seen
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.sparse import SparseTable
from conjmc.routes.factor.kernels.table import Table

_MANY_MATRICES = 200
_MIN_RESIDUAL = 1e-5  # as a share of the squares that it is the difference of


@dataclass(frozen=True)
class ScoreTerms:
    """The scores' conditional: the data's `precision` (chains, patterns, K, K), the `prior`
    precisions (chains, K), and each row's whole precision times its mean."""

    precision: Array
    prior: Array
    shift: Array

    @functools.cached_property
    def whole(self) -> Array:
        whole, steps = self.precision.copy("K"), np.arange(self.prior.shape[1])
        whole[..., steps, steps] += self.prior[:, None]
        return whole


@dataclass(frozen=True)
class Moments:
    """What the loadings see of the design: its products with the data (chains, D, M), and its
    Gram matrices (chains, patterns, M, M), of which column d has number `which[d]`."""

    cross: Array
    grams: Array
    which: Array

    def fitted(self, loadings: Array) -> Array:
        """What `cross` would be if these loadings fitted the data exactly."""
        return products(self.grams, self.which, loadings)


def products(matrices: Array, which: Array, vectors: Array) -> Array:
    """Vector i of (chains, n, M) times matrix `which[i]` of (chains, groups, L, M)."""
    if matrices.shape[1] == 1:
        return np.asarray(vectors @ matrices[:, 0].mT)
    return np.asarray(np.einsum("cnlm,cnm->cnl", _taken(matrices, which), vectors))


@dataclass(frozen=True)
class Groups:
    """Vectors that share a precision matrix: vector i has matrix `which[i]`."""

    which: Array
    members: list[Array | slice] | None

    @classmethod
    def of(cls, which: Array) -> "Groups":
        return cls(which, few_members(which))

    def solve(self, precision: Array, shift: Array, noise: Array) -> Array:
        """`inv(precision) @ shift`, plus `noise` coloured to have that precision.

        `precision` is (chains, groups, M, M), and the others are (chains, vectors, M).
        """
        if self.members is None and shift[..., 0].size > _MANY_MATRICES:
            return dense.normal_draws_of_many(precision, self.which, shift, noise)
        inverse = dense.inverse_cholesky(precision)
        if self.members is None:
            inverse = inverse[:, self.which]
            return np.asarray(np.vecmat(np.matvec(inverse, shift) + noise, inverse))
        solved = np.empty(shift.shape)
        for group, members in enumerate(self.members):
            white = shift[:, members] @ inverse[:, group].mT + noise[:, members]
            solved[:, members] = white @ inverse[:, group]
        return solved


class Conditionals:
    """The conditionals on the model's `table`, or on a compressed one.

    Loadings are (chains, D, K + F), scores (chains, n, K), and precisions tau (chains, unknowns).
    """

    def __init__(self, model: FactorModel, table: Table) -> None:
        self._model, self._table, self._rows = model, table, Groups.of(table.pattern)
        # In the order of the columns, so that those that all differ need no look-up.
        if isinstance(table, SparseTable):
            self._seen, self._seen_weights = np.arange(len(model.free)), table.counts.T.tocsr()
        else:
            first, self._seen = first_seen(seen := table.counts.T)
            self._seen_weights = None if table.weights is None else seen[first][:, table.pattern]
        self._by_column = table.weighted.T
        # Known scores that are equal, as those of a shared offset and the others are, count once.
        latent = np.arange(model.latent)
        first, which = first_seen(table.fixed.T) if table.weights is not None else (latent[:0],) * 2
        self._distinct, self._alias = (np.append(latent, model.latent + x) for x in (first, which))
        self._centre = model.centre[None] if model.centre.any() else None
        self._held = held if (held := model.varying & ~model.free).any() else None
        kinds, noise = model.kinds, model.noise
        traits = self._seen, kinds.which, kinds.weights, noise.factor, noise.index
        self._first, which = first_seen(np.column_stack(traits))
        self._columns, free = Groups.of(which), model.free[self._first]
        self._coupled, self._identity = free[:, :, None] & free[:, None, :], np.eye(free.shape[1])
        self._pencils = None
        if self._columns.members is None:
            self._pencils = few_members(first_seen(np.column_stack([self._seen, kinds.which]))[1])

    def scores(self, loadings: Array, tau: Array, noise: Array, out: Array | None = None) -> Array:
        """With no gaps they are a linear map of the rows and the noise, and so need two passes."""
        model, table, out = self._model, self._table, np.empty(noise.shape) if out is None else out
        if table.weights is not None:
            out[...] = self.scores_from(self.score_terms(loadings, tau), noise)
            return out
        scaled = loadings[..., : model.latent] * model.noise.at(tau)[..., None]
        precision, pulls = np.split(loadings.mT @ scaled, [model.latent], axis=1)
        precision = precision + model.score_prior.at(tau)[..., None] * np.eye(model.latent)
        inverse = dense.inverse_cholesky(precision)
        gain = np.concatenate([scaled, -pulls], axis=1) @ inverse.mT @ inverse
        for rows in spans(len(table.pattern), max(limits.CHUNK_ROWS // gain.shape[1], 1)):
            cells = np.hstack([table.values[rows], table.fixed[rows]])
            for some in spans(len(tau), max(limits.CHUNK_ELEMENTWISE // noise[0, rows].size, 1)):
                block = np.matmul(cells, gain[some], out=out[some, rows])
                block += noise[some, rows] @ inverse[some]
        return out

    def scores_from(self, terms: ScoreTerms, noise: Array) -> Array:
        return self._rows.solve(terms.whole, terms.shift, noise)

    def integrated(self, loadings: Array, tau: Array) -> tuple[Array, Array, Array]:
        """The mean scores; the log likelihood there plus their log volume; and for each column,
        the precision with which the others predict it, summed over the rows."""
        model, sizes = self._model, self._model.table.sizes
        terms, counts = self.score_terms(loadings, tau), sizes @ self._table.counts
        log_volume = -np.linalg.slogdet(terms.whole).logabsdet @ sizes / 2
        noise_tau, covariance = model.noise.at(tau), np.linalg.inv(terms.whole)
        fitted_variances = self.fitted_variances(loadings, covariance)
        information = noise_tau * counts - noise_tau**2 * fitted_variances
        scores = self.scores_from(terms, np.zeros(terms.shift.shape))
        design = self.with_fixed(scores)
        cells = self.residual_squares(design, loadings, self.moments(design))
        log_likelihood = np.sum(counts * np.log(noise_tau) - noise_tau * cells, axis=1) / 2
        return scores, log_likelihood + log_volume, np.maximum(information, 0)

    def fitted_variances(self, loadings: Array, covariance: Array) -> Array:
        """For each column, the summed variances of its fitted cells, if the scores of each pattern
        have this `covariance`."""
        slopes = loadings[..., : self._model.latent]
        weights = self._table.counts.T**2 * self._model.table.sizes
        if len(self._table.sizes) == 1:
            return np.asarray(np.vecdot(slopes, slopes @ covariance[:, 0]) * weights[:, 0])
        summed = times_each(weights, covariance.reshape(*covariance.shape[:2], -1))
        return np.asarray(np.vecdot(slopes, np.matvec(summed.reshape(*slopes.shape, -1), slopes)))

    def score_terms(self, loadings: Array, tau: Array) -> ScoreTerms:
        model, table, latent = self._model, self._table, self._model.latent
        slopes, known = loadings[..., :latent], loadings[..., latent:]
        noise_tau = model.noise.at(tau)[..., None]
        scaled = slopes * noise_tau
        if table.weights is None:
            precision = (slopes.mT @ scaled)[:, None]
            shift = table.values @ scaled - table.fixed @ (known.mT @ scaled)
        else:
            merged = loadings @ np.eye(len(self._distinct))[self._alias]
            grams = weighted_grams(table.counts, merged * np.sqrt(noise_tau))
            precision, pulls = grams[..., :latent, :latent], grams[..., latent:, :latent]
            shift, fixed = (
                times_each(table.weighted, scaled),
                table.fixed[:, self._distinct[latent:] - latent],
            )
            shift -= np.einsum("nf,cnfk->cnk", fixed, _taken(pulls, table.pattern))
        return ScoreTerms(precision, model.score_prior.at(tau), shift)

    def with_fixed(self, scores: Array) -> Array:
        design = np.empty((*scores.shape[:2], len(self._identity)))
        design[..., : scores.shape[2]], design[..., scores.shape[2] :] = scores, self._table.fixed
        return design

    def moments(self, design: Array) -> Moments:
        """`design` is the scores with the fixed ones."""
        if (seen := self._seen_weights) is None:
            return Moments(self._by_column @ design, (design.mT @ design)[:, None], self._seen)
        distinct = design[..., self._distinct]
        cross = times_each(self._by_column, distinct)[..., self._alias]
        return Moments(cross, weighted_grams(seen, distinct, self._alias), self._seen)

    def loadings(self, design: Array, tau: Array, noise: Array, last: Array | float = 0) -> Array:
        return self.loadings_from(self.moments(design), tau, noise, last)

    def loadings_from(
        self, moments: Moments, tau: Array, noise: Array, last: Array | float = 0
    ) -> Array:
        """Those that vary but are not free stay as they are in `last`."""
        model, first, noise_tau = self._model, self._first, self._model.noise.at(tau)
        centre = self._centre if self._held is None else np.where(self._held, last, model.centre)
        shift = moments.cross - (0 if centre is None else moments.fitted(centre))
        shift *= noise_tau[..., None]
        if self._pencils is not None:
            kinds, drawn = model.kinds, np.zeros(shift.shape)
            for columns in self._pencils:
                kind, seen = kinds.which[columns][0], self._seen[columns][0]
                if (mask := kinds.free[kind]).any():
                    free = slice(None) if mask.all() else np.flatnonzero(mask)
                    cells = (slice(None), *_outer(columns, free))
                    drawn[cells] = _solve_pencil(
                        (moments.grams[:, seen][:, free][..., free], noise_tau[:, columns]),
                        (kinds.prior.at(tau)[:, kind][:, free], kinds.weights[columns]),
                        shift[cells],
                        noise[cells],
                    )
            return drawn if centre is None else np.asarray(centre + drawn)
        # A loading that is not free gets a unit precision and no pull, and so stays at its centre.
        factor, index = model.loading_prior.factor[first], model.loading_prior.index[first]
        prior = np.where(model.free[first], factor * tau[:, index], 1)
        grams, steps = _taken(moments.grams, self._seen[first]), np.arange(prior.shape[-1])
        precision = grams * noise_tau[:, first, None, None]
        if not model.free.all():
            precision *= self._coupled
        precision[..., steps, steps] += prior
        drawn = self._columns.solve(precision, shift * model.free, noise * model.free)
        return drawn if centre is None else np.asarray(centre + drawn)

    def pinned_log_likelihood(self, design: Array, loadings: Array, tau: Array) -> Array:
        """Of the columns that have a fixed loading, up to what depends on tau alone."""
        model, latent = self._model, self._model.latent
        pinned = np.flatnonzero(np.any(model.pinned & model.free[:, :latent].any(0), axis=1))
        squares = self._table.misfit(design, loadings, pinned)
        return np.asarray(-np.vecdot(squares, model.noise.at(tau)[:, pinned]) / 2)

    def squares(self, design: Array, loadings: Array) -> Array:
        """For each precision in tau, the sum of squares that it multiplies."""
        cells = self.residual_squares(design, loadings, self.moments(design))
        return self._model.squares(design[..., : self._model.latent], loadings, cells)

    def residual_squares(self, design: Array, loadings: Array, moments: Moments) -> Array:
        """For each column. They come from the `moments`, unless that would lose too many digits."""
        table = self._table
        cells = table.squares + np.vecdot(loadings, moments.fitted(loadings) - 2 * moments.cross)
        lengths = np.einsum("cgkk->cgk", moments.grams)[:, :, None]
        sizes = table.squares + products(lengths, moments.which, loadings**2)[..., 0]
        if len(close := np.flatnonzero(np.any(cells < _MIN_RESIDUAL * sizes, axis=0))):
            columns = slice(None) if 2 * len(close) > len(table.squares) else close
            cells[:, columns] = table.misfit(design, loadings, columns)
        return np.asarray(cells + table.scatter)


def _outer(rows: Array | slice, columns: Array | slice) -> tuple[Array | slice, Array | slice]:
    """An index of every row's columns."""
    if isinstance(rows, slice) or isinstance(columns, slice):
        return rows, columns
    return rows[:, None], columns


def _taken(matrices: Array, which: Array) -> Array:
    """`matrices[:, which]`, without a copy if that is all of them."""
    is_all = len(which) == matrices.shape[1] and np.array_equal(which, np.arange(len(which)))
    return matrices if is_all else matrices[:, which]


def _solve_pencil(
    data: tuple[Array, Array], prior: tuple[Array, Array], shift: Array, noise: Array
) -> Array:
    """`Groups.solve` for precisions that are each a weighted sum of the same two matrices.

    `data` is a matrix (chains, M, M) with its weights (chains, vectors), and `prior` a diagonal
    (chains, M) with its own. One basis makes both diagonal.
    """
    (gram, noise_tau), (diagonal, weights) = data, prior
    # Rounding is least about the middle of the weights' ratios.
    ratios = noise_tau / weights
    middle = np.sqrt(ratios.min(1) * ratios.max(1))[:, None, None]
    precision = middle * gram + diagonal[..., None] * np.eye(gram.shape[-1])
    inverse = dense.inverse_cholesky(precision)
    basis = inverse.mT @ np.linalg.eigh((inverse * diagonal[:, None]) @ inverse.mT)[1]
    of_data = np.maximum(np.sum(basis * (gram @ basis), axis=1), 0)[:, None]
    of_prior = diagonal[:, None] @ basis**2
    sd = 1 / np.sqrt(noise_tau[..., None] * of_data + weights[:, None] * of_prior)
    return np.asarray((shift @ basis * sd + noise) * sd @ basis.mT)
