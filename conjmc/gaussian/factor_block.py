"""Integrates out one factor and the border, with the other factors held where they are.

The density is exp(-|rows|**2 / 2), for `Keyed` rows, and all is computed from their Gram matrix.
Arrays have a first axis of states, and then one of tries: the values of g at which each is asked.
"""

import functools
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.gaussian.cholesky import require_memory
from conjmc.gaussian.varying import Keyed
from conjmc.numerics import dense, sparse
from conjmc.numerics.arrays import Array, Sparse, distinct


@dataclass(frozen=True)
class Held:
    """The Gram matrix times what is held, with a sum for each of its keys."""

    on_levels: Array
    on_border: Array
    on_itself: Array


@dataclass(frozen=True)
class BlockConditional:
    """The Gaussian of a block's unknowns.

    Attributes
    ----------
    root, inverse_root, covariance
        Of a level given the border: (width, width, class). The first is the precision's.
    shift
        (width, level): minus the levels' means where the border is 0.
    border_root
        The Cholesky factor for the border and then 1, with the levels integrated out.
    log_volume, log_integral, rounding
        As in `Factors`.
    """

    givens: Array
    root: Array
    inverse_root: Array
    covariance: Array
    shift: Array
    border_root: Array
    log_volume: Array
    log_integral: Array
    rounding: Array

    def pick(self, tries: Array | int = 0) -> "BlockConditional":
        """One try for each state, so without that axis."""
        return BlockConditional(*(x[np.arange(len(x)), tries] for x in vars(self).values()))


class FactorBlock:
    """The unknowns of a factor's `levels`, as in `Partition`, and those of the `border`.

    A term is a position within a level with a key. Levels whose terms have the same Gram matrix,
    as do groups of equal size, form a class, and are factored once. `work` is that of one try, and
    `held_work` that of holding and drawing, for one state.
    """

    def __init__(self, rows: Keyed, gram: Sparse, levels: Array, border: Array) -> None:
        (self._width, self._count), self._levels, self._border = levels.shape, levels, border
        self._present = np.flatnonzero(levels >= 0)
        self.unknowns = np.concatenate([levels.ravel()[self._present], border])
        self.noise_size = levels.size + len(border)
        place = np.full(rows.size + 1, -1)
        place[self.unknowns] = np.append(self._present, levels.size + np.arange(len(border)))
        place = place[rows.unknown]
        own, bordering = (place >= 0) & (place < levels.size), np.flatnonzero(place >= levels.size)

        position, level = np.divmod(place[own], self._count)
        (self._position, self._key), term = distinct(position, rows.key[own])
        terms = len(self._key)
        require_memory(terms**2 * self._count + len(bordering) ** 2, limits.MAX_FACTOR_ENTRIES)
        by_term = sparse.summing(term * self._count + level, terms * self._count) @ gram[own]
        within, grams = by_term[:, own].tocoo(), np.zeros((self._count, terms, terms))
        grams[level[within.col], within.row // self._count, term[within.col]] = within.data
        described = np.hstack([grams.reshape(self._count, -1), levels.T < 0])
        kinds, self._class, self._sizes = np.unique(
            described, axis=0, return_inverse=True, return_counts=True
        )
        self._grams = np.ascontiguousarray(kinds[:, : terms**2].T)
        self._padding = np.eye(self._width)[..., None] * kinds[:, terms**2 :].T

        # The border's columns that are linked to the levels come first.
        is_linked = np.isin(bordering, by_term.indices)
        self._linked, bordering = is_linked.sum(), bordering[np.argsort(~is_linked, kind="stable")]
        self._border_key = rows.key[bordering]
        self._border_owner = np.eye(len(border))[place[bordering] - levels.size]
        self._border_gram = gram[bordering][:, bordering].toarray()
        self._link_border(by_term[:, bordering[: self._linked]])
        self._link_held(rows, gram, by_term, bordering, np.flatnonzero(place < 0))
        per_level = 3 * self._width**2 + len(self._pulled) + len(self._coupling) * self._linked / 8
        per_class = 10 * self._width**3 + terms**2 + len(self._pairs[0]) * self._linked**2 / 8
        self.work = int(per_level * self._count + per_class * len(kinds) + 10 * len(bordering) ** 2)
        self.held_work = self._by_key.nnz // 2 + 30 * self._width * self.noise_size

    def hold(self, x: Array) -> Held:
        """For states x, whose last column is the number 1."""
        columns, keys = np.ascontiguousarray(x.T), len(self._held_key)
        on_levels, on_border, on_held = np.split(self._by_key @ columns, self._cuts)
        on_itself = self._by_pair @ (on_held * columns[self._held_unknown])
        return Held(
            np.ascontiguousarray(on_levels.T).reshape(len(x), -1, self._count),
            on_border.T.reshape(len(x), keys, -1),
            on_itself.T.reshape(len(x), keys, keys),
        )

    def at(self, held: Held, givens: Array) -> BlockConditional:
        """For `givens` of shape (states, tries, keys)."""
        lead, width, size = givens.shape[:2], self._width, len(self._border)
        scales, held_scales = givens[..., self._key], givens[..., self._held_key]
        weights = scales[..., None, :] * (self._position == np.arange(width)[:, None])
        products = weights[..., :, None, :, None] * weights[..., None, :, None, :]
        precision = products.reshape(-1, len(self._grams)) @ self._grams
        precision = precision.reshape(*lead, width, width, -1) + self._padding
        root, inverse_root = _roots(precision)
        covariance = np.einsum("...kac,...kbc->...abc", inverse_root, inverse_root)
        pulls = weights[..., self._pulled] * held_scales[..., None, self._pulling]
        pull = pulls.reshape(lead[0], lead[1] * width, -1) @ held.on_levels
        pull = pull.reshape(*lead, width, self._count)
        shift = self._times(covariance, pull)

        linear, linked = held_scales @ held.on_border, slice(self._linked)
        for term, coupling in self._coupling.items():
            through = shift[..., self._position[term], :].reshape(-1, self._count) @ coupling
            linear[..., linked] -= scales[..., term, None] * through.reshape(*lead, -1)
        first, second = self._pairs
        shares = covariance[..., self._position[first], self._position[second], :]
        shares *= (scales[..., first] * scales[..., second])[..., None]
        explained = shares.reshape(lead[0] * lead[1], -1) @ self._products
        gram = np.tile(self._border_gram, (*lead, 1, 1))
        gram[..., linked, linked] -= explained.reshape(*lead, self._linked, self._linked)
        fold, matrix = self._fold(givens), np.zeros((*lead, size + 1, size + 1))
        matrix[..., :-1, :-1] = fold.mT @ gram @ fold
        matrix[..., -1, :-1] = np.vecmat(linear, fold)
        # The 1 keeps the last pivot positive when the fit is perfect.
        total = np.vecdot(held_scales @ held.on_itself, held_scales) + 1
        matrix[..., -1, -1] = total - np.vecdot(pull, shift).sum(-1)
        border_root = dense.or_nan(np.linalg.cholesky, matrix.reshape(-1, size + 1, size + 1))
        border_root = border_root.reshape(matrix.shape)

        roots, pivots = _diagonal(root), np.diagonal(border_root, axis1=-2, axis2=-1)
        log_roots = np.log(roots).sum(-2) @ self._sizes + np.log(pivots[..., :-1]).sum(-1)
        log_volume = len(self.unknowns) * np.log(2 * np.pi) / 2 - log_roots
        cancelled = (_diagonal(precision) / roots**2).sum(-2) @ self._sizes
        cancelled += np.sum(np.diagonal(self._border_gram) @ fold**2 / pivots[..., :-1] ** 2, -1)
        cancelled += np.matvec(held_scales**2, np.diagonal(held.on_itself, axis1=1, axis2=2))
        log_integral = log_volume - (pivots[..., -1] ** 2 - 1) / 2
        totals = log_volume, log_integral, np.finfo(float).eps * cancelled
        return BlockConditional(givens, root, inverse_root, covariance, shift, border_root, *totals)

    def colour(self, picked: BlockConditional, noise: Array) -> Array:
        """The `unknowns`, from standard noise of shape (states, `noise_size`)."""
        root, (white, border) = picked.border_root, np.split(noise, [self._levels.size], axis=1)
        target = border - root[:, -1, :-1]
        border = np.linalg.solve(root[:, :-1, :-1].mT, target[..., None])[..., 0]
        white = white.reshape(len(noise), *self._levels.shape)
        levels = self._times(picked.inverse_root.swapaxes(1, 2), white) - self._shift(
            picked, border
        )
        return np.hstack([levels.reshape(len(noise), -1).take(self._present, axis=1), border])

    def uncolour(self, picked: BlockConditional, x: Array) -> Array:
        """The noise that gives these states. That of the padding has no meaning, and no effect."""
        root, border = picked.border_root, x[:, self._border]
        gaps = x.take(self._levels, axis=1) + self._shift(picked, border)
        levels = self._times(picked.root.swapaxes(1, 2), gaps).reshape(len(x), -1)
        return np.hstack([levels, np.vecmat(border, root[:, :-1, :-1]) + root[:, -1, :-1]])

    def log_density(self, picked: BlockConditional, noise: Array) -> Array:
        """That of the unknowns which this noise gives."""
        padding = noise[:, np.flatnonzero(self._levels < 0)]
        squares = np.vecdot(noise, noise) - np.vecdot(padding, padding)
        return np.asarray(-squares / 2 - picked.log_volume)

    def _link_border(self, coupling: Sparse) -> None:
        """Sum, by class, what each pair of terms takes from the border's Gram matrix."""
        terms, linked = np.unique(coupling.nonzero()[0] // self._count), self._linked
        self._pairs = tuple(terms[x] for x in np.triu_indices(len(terms)))
        entries = len(self._pairs[0]) * len(self._sizes) * linked**2
        require_memory(entries + len(terms) * self._count * linked, limits.MAX_FACTOR_ENTRIES)
        self._coupling = {
            term: coupling[term * self._count : (term + 1) * self._count].toarray()
            for term in terms
        }
        products = np.empty((len(self._pairs[0]), len(self._sizes), linked, linked))
        by_class = sparse.summing(self._class, len(self._sizes))
        for sums, first, second in zip(products, *self._pairs, strict=True):
            for index, column in enumerate(self._coupling[first].T):
                sums[:, index] = by_class @ (column[:, None] * self._coupling[second])
            if first != second:
                sums += sums.mT
        self._products = products.reshape(len(products) * len(self._sizes), linked**2)

    def _link_held(
        self, rows: Keyed, gram: Sparse, by_term: Sparse, bordering: Array, held: Array
    ) -> None:
        """Make the one sparse matrix whose product with the states gives all of `Held`."""
        [self._held_key], key = distinct(rows.key[held])
        keys, count = len(self._held_key), self._count
        on_levels, on_border, on_held = (
            x[:, held].tocoo() for x in (by_term, gram[bordering], gram[held])
        )
        term, level = np.divmod(on_levels.row, count)
        (self._pulled, self._pulling), pair = distinct(term, key[on_levels.col])
        require_memory(
            len(self._pulled) * count + keys * (keys + len(bordering)), limits.MAX_FACTOR_ENTRIES
        )
        (column, other), entry = distinct(on_held.row, key[on_held.col])
        self._held_unknown = rows.unknown[held[column]]
        self._by_pair = sparse.summing(key[column] * keys + other, keys**2)
        on_keys = key[on_border.col] * len(bordering) + on_border.row
        parts = [
            scipy.sparse.csr_array(
                (x.data, (row.astype(np.int32), rows.unknown[held[x.col]].astype(np.int32))),
                shape=(height, rows.size + 1),
            )
            for x, row, height in [
                (on_levels, pair * count + level, len(self._pulled) * count),
                (on_border, on_keys, keys * len(bordering)),
                (on_held, entry, len(column)),
            ]
        ]
        self._by_key, self._cuts = sparse.stack(parts), np.cumsum([x.shape[0] for x in parts[:2]])

    def _fold(self, givens: Array) -> Array:
        """The border's columns in terms of its unknowns."""
        return np.asarray(givens[..., self._border_key, None] * self._border_owner)

    def _shift(self, picked: BlockConditional, border: Array) -> Array:
        """Minus the levels' means, given the border."""
        columns = np.matvec(self._fold(picked.givens), border)[:, : self._linked]
        pull = np.zeros(picked.shift.shape)
        for term, coupling in self._coupling.items():
            scaled = columns * picked.givens[:, self._key[term], None]
            pull[:, self._position[term]] += scaled @ coupling.T
        return np.asarray(picked.shift + self._times(picked.covariance, pull))

    def _times(self, matrices: Array, vectors: Array) -> Array:
        """Each level's vector times the matrix of its class."""
        products = matrices.take(self._class, axis=-1)
        products *= vectors[..., None, :, :]
        return np.asarray(functools.reduce(np.add, np.moveaxis(products, -2, 0)))


def _diagonal(matrices: Array) -> Array:
    return np.diagonal(matrices, axis1=-3, axis2=-2).mT


def _roots(matrices: Array) -> tuple[Array, Array]:
    """Cholesky factors of (..., width, width, count), and their inverses. LAPACK would loop."""
    root, inverse = np.zeros(matrices.shape), np.zeros(matrices.shape)
    for j in range(matrices.shape[-2]):
        column, inverse[..., j, j, :] = matrices[..., j:, j, :], 1
        for k in range(j):
            column = column - root[..., j:, k, :] * root[..., j, None, k, :]
            inverse[..., j, :j, :] -= root[..., j, None, k, :] * inverse[..., k, :j, :]
        pivot = np.sqrt(column[..., :1, :])
        root[..., j:, j, :] = column / pivot
        inverse[..., j, : j + 1, :] /= pivot
    return root, inverse
