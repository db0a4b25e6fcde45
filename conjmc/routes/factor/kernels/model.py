"""The model that the Gibbs sampler works on."""

import functools
from dataclasses import dataclass, field

import numpy as np

from conjmc import limits
from conjmc.numerics.arrays import Array, spans

# Each normal draw goes past its mean by this share of the last one's distance from it
# (Adler, Physical Review D 23, 1981). That speeds the slow components several times over.
OVERRELAXATION = 0.6
_FEW_GROUPS = 8  # few enough to loop over


@dataclass(frozen=True)
class Precisions:
    """Some precisions, `factor * tau[index]`. tau holds the unknown ones after tau[0] = 1."""

    factor: Array
    index: Array

    def at(self, tau: Array) -> Array:
        """For each row of tau."""
        return np.asarray(self.factor * tau[:, self.index])


@dataclass(frozen=True)
class Table:
    """The data: `values` (n, D), zero in gaps, beside the known scores `fixed` (n, F).

    Row i has `counts[pattern[i], d]` observations of column d, and `values` holds their mean.
    `scatter` is each column's sum of squares about those means. Each row counts as `copies` rows
    with scores of their own; a table with more than 1 can be swept only once it is compressed.
    """

    values: Array
    fixed: Array
    pattern: Array
    counts: Array
    scatter: Array
    copies: float = 1

    @property
    def rows(self) -> float:
        return len(self.pattern) * self.copies

    @functools.cached_property
    def sizes(self) -> Array:
        """How many rows have each pattern."""
        return np.asarray(np.bincount(self.pattern, minlength=self.counts.shape[0]) * self.copies)

    @functools.cached_property
    def weights(self) -> Array | None:
        """The counts for each cell; None if all are 1."""
        return None if np.all(self.counts == 1) else self.counts[self.pattern]

    @functools.cached_property
    def weighted(self) -> Array:
        return self.values if np.all(self.counts <= 1) else self.values * self.weights

    @functools.cached_property
    def squares(self) -> Array:
        """Each column's sum of squares, without the `scatter`."""
        return np.asarray(np.einsum("nd,nd->d", self.values, self.weighted))

    def by_pattern(self, values: Array) -> Array:
        """Sum (chains, n) over the rows that have each pattern."""
        if len(self.sizes) == 1:
            return np.asarray(values.sum(1, keepdims=True))
        return np.array([np.bincount(self.pattern, x, len(self.sizes)) for x in values])

    def column(self, column: int) -> tuple[Array, Array]:
        """Its values by row, and its counts by pattern."""
        return self.values[:, column], self.counts[:, column]

    def column_sds(self) -> Array:
        """Rough ones, from some of the rows."""
        rows = slice(None, None, max(len(self.pattern) // 200, 1))
        values, seen = self.values[rows], self.counts[self.pattern[rows]] > 0
        cells = np.maximum(seen.sum(0), 1)
        squares = np.sum((values - values.sum(0) / cells) ** 2, axis=0, where=seen)
        return np.asarray(np.sqrt(squares / cells))

    def misfit(self, design: Array, loadings: Array, columns: Array | slice) -> Array:
        """The squared residuals of these columns, summed cell by cell and without the `scatter`."""
        chosen = loadings[:, columns].mT
        cells = np.zeros((len(chosen), chosen.shape[-1]))
        for rows in spans(len(self.pattern), max(limits.CHUNK_ROWS // chosen.shape[-1], 1)):
            residual = design[:, rows] @ chosen - self.values[rows, columns]
            weighted = residual if self.weights is None else residual * self.weights[rows, columns]
            cells += np.einsum("cnd,cnd->cd", residual, weighted)
        return cells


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


def first_seen(items: Array, axis: int | None = 0) -> tuple[Array, Array]:
    """Where each distinct item first appears, in order, and which of those each item is."""
    _, first, which = np.unique(items, axis=axis, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[which]


def first_in_column(mask: Array) -> Array:
    return np.asarray(mask & (mask.cumsum(0) == 1))


def grouped(components: Array, traits: Array) -> list[Array]:
    """These components, in sets that have the same column of `traits`."""
    _, which = np.unique(traits[:, components], axis=1, return_inverse=True)
    return [components[which == index] for index in range(which.max(initial=-1) + 1)]


def few_members(which: Array) -> list[Array | slice] | None:
    """The places that have each number, if the numbers are few."""
    if (count := which.max() + 1) > _FEW_GROUPS:
        return None
    found = [np.flatnonzero(which == group) for group in range(count)]
    return [slice(x[0], x[-1] + 1) if len(x) and np.ptp(x) < len(x) else x for x in found]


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
    def mixture(self) -> Array:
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
