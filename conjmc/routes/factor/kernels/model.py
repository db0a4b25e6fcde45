"""The model that the Gibbs sampler works on."""

import functools
from dataclasses import dataclass, field

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.grouping import few_members, first_in_column, grouped
from conjmc.routes.factor.kernels.table import Table


@dataclass(frozen=True)
class Precisions:
    """Some precisions, `factor * tau[index]`. tau holds the unknown ones after tau[0] = 1."""

    factor: Array
    index: Array

    def at(self, tau: Array) -> Array:
        """For each row of tau."""
        return np.asarray(self.factor * tau[:, self.index])


@dataclass(frozen=True)
class Kinds:
    """Sets of columns whose loadings have the same priors, up to a weight for each column.

    Column d is of kind `which[d]`, and its loadings' precisions are `weights[d]` times that row of
    `prior`. Unless the kinds are few enough to list their `members`, each column is one.
    """

    which: Array
    members: list[Array | slice] | None
    weights: Array
    free: Array
    prior: Precisions

    @classmethod
    def of(cls, free: Array, prior: Precisions) -> "Kinds":
        weights = np.where(prior.factor.any(1), prior.factor.max(1), 1)
        factor = prior.factor / weights[:, None]
        # The ratios of a kind differ by rounding.
        digits, powers = np.frexp(factor * np.pi)
        traits = np.hstack([free, prior.index, digits.round(12), powers])
        _, first, which = np.unique(traits, axis=0, return_index=True, return_inverse=True)
        if (members := few_members(which)) is None:
            first = which = np.arange(len(free))
        prior = Precisions(factor[first], prior.index[first])
        return cls(which, members, weights, free[first], prior)

    def products(self, left: Array, right: Array) -> Array:
        """For each kind, the weighted sum of the outer products of (chains, D, M)s."""
        right = right * self.weights[:, None]
        if self.members is None:
            return np.asarray(left[..., None] * right[..., None, :])
        return np.stack([left[:, x].mT @ right[:, x] for x in self.members], axis=1)


@dataclass(frozen=True)
class Diagonal:
    """Loadings whose sign is fixed: `factor * tau[unknowns] ** power`, one at most in a component
    or a column."""

    columns: Array
    components: Array
    unknowns: Array
    factor: Array
    power: Array

    def at(self, tau: Array) -> Array:
        return np.asarray(self.factor * tau[..., self.unknowns] ** self.power)


@dataclass(frozen=True)
class FactorModel:
    """Cell (n, d) is normal about `scores[n] @ loadings[d]`, with precision `noise[d]`.

    The first K scores of a row are independent normals of mean 0 and precision `score_prior`;
    the others are known. Loadings (D, K + F) that are `free` are independent normals about
    `centre`, of precision `loading_prior`; the others equal `centre`, with two exceptions.

    The loadings on a known score may be one coefficient times their column of `shared` (D, K + F).
    The first that is not zero has the prior. Those on the `diagonal` follow tau.
    """

    table: Table
    free: Array
    centre: Array
    loading_prior: Precisions
    score_prior: Precisions
    noise: Precisions
    unknowns: int
    shared: Array = field(default_factory=lambda: np.zeros((1, 1)))
    diagonal: Diagonal | None = None

    @property
    def latent(self) -> int:
        return len(self.score_prior.factor)

    @functools.cached_property
    def kinds(self) -> Kinds:
        return Kinds.of(self.free, self.loading_prior)

    @functools.cached_property
    def scalable(self) -> Array:
        """Which components can be rescaled or flipped: those whose loadings are all about zero."""
        return np.asarray(~np.any(self.centre[:, : self.latent] != 0, axis=0))

    @functools.cached_property
    def blocks(self) -> list[Array]:
        """Sets of such components that load on the same columns, and so can be rotated."""
        return grouped(np.flatnonzero(self.scalable), self.used)

    @functools.cached_property
    def in_block(self) -> Array:
        """1 where a component is in a block, as (K, blocks)."""
        members = [np.isin(np.arange(self.latent), block) for block in self.blocks]
        return np.reshape(members, (len(members), self.latent)).T * 1.0

    @functools.cached_property
    def probe_weights(self) -> Array:
        """Weights with no pattern, for a sum of the columns in which units do not matter."""
        sd = self.table.column_sds()
        weights = np.sin(np.arange(1, len(sd) + 1) ** 2)
        return np.asarray(weights / np.where(sd > 0, sd, np.inf))

    @functools.cached_property
    def pinned(self) -> Array:
        """Which loadings (D, K) are fixed at something other than zero."""
        return np.asarray(~self.free & (self.centre != 0))[:, : self.latent]

    @functools.cached_property
    def used(self) -> Array:
        """Which loadings (D, K + F) are not fixed at zero."""
        return np.asarray(self.varying | (self.centre != 0))

    @functools.cached_property
    def varying(self) -> Array:
        """Which loadings are not fixed."""
        varying = self.free | (self.shared != 0)
        if self.diagonal:
            varying[self.diagonal.columns, self.diagonal.components] = True
        return np.asarray(varying)

    @functools.cached_property
    def normal(self) -> Array:
        """Which loadings have a normal prior of their own."""
        return np.asarray(self.free | first_in_column(self.shared != 0))

    @functools.cached_property
    def n_terms(self) -> Array:
        """How many normal terms each precision has."""
        cells, rows = self.table.sizes @ self.table.counts, np.full(self.latent, self.table.rows)
        [counts] = self.by_unknown(cells[None], rows[None], self.normal[None], scaled=False)
        return np.asarray(counts)

    def squares(self, scores: Array, loadings: Array, cells: Array | None = None) -> Array:
        """For each precision in tau, the sum of squares that it multiplies; `cells` by column."""
        cells = np.zeros(loadings.shape[:2]) if cells is None else cells
        of_scores = np.einsum("cnk,cnk->ck", scores, scores)
        return self.by_unknown(cells, of_scores, (loadings - self.centre) ** 2)

    def by_unknown(
        self, cells: Array, scores: Array, loadings: Array, scaled: bool = True
    ) -> Array:
        """Sum each chain's terms of each precision in tau, times its factor if `scaled`."""
        chains, sums = len(cells), np.zeros(len(cells) * self.unknowns)
        offsets = self.unknowns * np.arange(chains)[:, None]
        terms = (cells, self.noise), (scores, self.score_prior), (loadings, self.loading_prior)
        for values, precisions in terms:
            if precisions.index.any():
                weights = values * precisions.factor if scaled else values
                places = offsets + precisions.index.ravel()
                sums += np.bincount(places.ravel(), weights.ravel(), len(sums))
        return sums.reshape(chains, self.unknowns)
