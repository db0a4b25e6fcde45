"""Computes a site on a block of its rows that fits the cache, at a batch of points.

A point is a column of z, whose elements are unknowns times given values, and the number 1.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy

from conjmc.forms.affine import Affine, take_rows
from conjmc.forms.calculus import Function, derivative
from conjmc.forms.expression import combination, leaf
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, distinct, flatten, runs, spans
from conjmc.routes.nearly_conjugate.dense_gram import DenseGram, DenseMap, is_worth_a_product
from conjmc.routes.nearly_conjugate.read.sites import Site

_ROWS = 4096
_DENSE_SHARE = 1 / 10  # of the rows, from which a column is quicker left to BLAS


class Design:
    """A linear predictor on some rows: `dense @ z[full] + thin @ z[rest]`."""

    def __init__(self, form: Affine, place: Array, one: int) -> None:
        """`place` has the element of z for each of the form's columns, and `one` that for 1."""
        matrix, offset = take_rows(form.matrix, form.pick.ravel()), flatten(form.offset, form.shape)
        self.rows = rows = matrix.shape[0]
        row, column, data = sparse.entry_rows(matrix), place[matrix.indices], matrix.data
        if offset.any() or not matrix.nnz:
            row, data = np.append(row, np.arange(rows)), np.append(data, offset)
            column = np.append(column, np.full(rows, one))
        [used], which = distinct(column)
        is_full = np.bincount(which) > _DENSE_SHARE * rows
        self.full, self.rest, width = used[is_full], used[~is_full], int(is_full.sum())
        local, mask = (
            np.where(is_full, is_full.cumsum(), (~is_full).cumsum())[which] - 1,
            is_full[which],
        )
        cells = (row * width + local)[mask]
        self.dense = np.bincount(cells, data[mask], rows * width).reshape(rows, width)
        self.work = self.dense.size // 12 + int(np.sum(~mask)) + rows
        if len(self.rest):
            entries = data[~mask], (row[~mask], local[~mask])
            self.thin = scipy.sparse.csr_array(entries, shape=(rows, len(self.rest)))
            self.thin_transposed = self.thin.T.tocsr()

    def entries(self) -> tuple[Array, Array, Array]:
        """The row, the element of z and the value of each."""
        parts = [scipy.sparse.coo_array(self.dense), *([self.thin] if len(self.rest) else [])]
        whole = scipy.sparse.hstack(parts, format="coo")
        return whole.row, np.append(self.full, self.rest)[whole.col], whole.data

    def __call__(self, z: Array) -> Array:
        if not len(self.rest):
            return np.asarray(self.dense @ z.take(self.full, axis=0))
        values: Array = self.thin @ z.take(self.rest, axis=0)
        if len(self.full):
            values += self.dense @ z.take(self.full, axis=0)
        return values

    def add_transposed(self, values: Array, total: Array) -> None:
        values = self._fitted(values)
        if len(self.full):
            total[self.full] += self.dense.T @ values
        if len(self.rest):
            total[self.rest] += self.thin_transposed @ values

    def _fitted(self, values: Array) -> Array:
        """A scalar predictor is on all the rows."""
        return values if len(values) == self.rows else values.sum(0, keepdims=True)


class Gram:
    """The entries of `left.T @ diag(h) @ right`, which join the elements `pairs` of z."""

    def __init__(self, left: Design, right: Design) -> None:
        self._left, self._right = left, right
        grids = (left.full, right.full), (left.rest, right.full), (right.rest, left.full)
        pairs = [np.stack([np.repeat(a, len(b)), np.tile(b, len(a))]) for a, b in grids]
        self._both = None
        if len(left.rest) and len(right.rest):
            row = sparse.entry_rows(left.thin)
            i, j = runs(right.thin.indptr[row], np.diff(right.thin.indptr)[row])
            (a, b), which = distinct(left.thin.indices[i], right.thin.indices[j])
            entries = left.thin.data[i] * right.thin.data[j], (which, row[i])
            self._both = scipy.sparse.csr_array(entries, shape=(len(a), left.rows))
            pairs.append(np.stack([left.rest[a], right.rest[b]]))
        self.pairs = np.concatenate(pairs, axis=1)

    def __call__(self, h: Array) -> Iterator[Array]:
        left, right, count = self._left, self._right, h.shape[1]
        weighted = (right.dense[:, :, None] * h[:, None]).reshape(len(h), -1)
        yield (left.dense.T @ left._fitted(weighted)).reshape(-1, count)
        if len(left.rest):
            yield (cross := (left.thin_transposed @ weighted).reshape(-1, count))
        if len(right.rest):
            if right is not left:
                weighted = (left.dense[:, :, None] * h[:, None]).reshape(len(h), -1)
                cross = (right.thin_transposed @ weighted).reshape(-1, count)
            yield cross
        if self._both is not None:
            yield self._both @ h


class Derivatives:
    """A site's terms, and its slopes and curvatures in the predictors, as functions."""

    def __init__(self, site: Site) -> None:
        count, start = len(site.predictors), len(site.predictors) + len(site.constants)
        total = combination((x * leaf(start + i), 1.0) for i, x in enumerate(site.terms))
        slopes = {i: x for i in range(count) if (x := derivative(total, leaf(i))).number != 0}
        pairs = itertools.combinations_with_replacement(slopes, 2)
        curvatures = {(i, j): -derivative(slopes[i], leaf(j)) for i, j in pairs}
        curvatures = {pair: x for pair, x in curvatures.items() if x.number != 0}
        self.sloped, self.curved = list(slopes), list(curvatures)
        self.terms, self.slopes = Function(site.terms), Function(list(slopes.values()))
        self.both: Callable[[Sequence[Array]], list[Array]]
        self.both = Function([*slopes.values(), *curvatures.values()])

    def minorised(self, residual: int) -> "Derivatives":
        """With the curvature of reweighted least squares, which stays positive at an outlier."""

        def both(arguments: Sequence[Array]) -> list[Array]:
            values, at = self.both(arguments), arguments[residual]
            secant = -values[self.sloped.index(residual)] / at
            for place, pair in enumerate(self.curved, len(self.sloped)):
                if residual in pair:
                    values[place] = np.where(at, secant, values[place]) * (pair[0] == pair[1])
            return values

        other = copy.copy(self)
        other.both = both
        return other


class Block:
    def __init__(
        self, site: Site, derivatives: Derivatives, place: Array, one: int, unknowns: Array
    ) -> None:
        """`unknowns` has the unknown of each element of z. The rest is as for `Design`."""
        self._unknowns = unknowns
        self.rows, self.is_concave, self._derivatives = site.rows, site.is_concave, derivatives
        self.designs = [Design(form, place, one) for form in site.predictors]
        self.residual = site.residual
        self.is_by_row = any(form.shape for form in site.predictors)
        self._constants = [x[:, None] for x in site.constants]
        self._weights = [np.array(x[:, None]) for x in site.weights]
        self.work = sum(x.work for x in self.designs) + 2 * site.rows * len(derivatives.terms)

    @functools.cached_property
    def grams(self) -> list[Gram | DenseGram]:
        designs, unknowns = self.designs, self._unknowns
        is_dense = [
            len(x.rest) and is_worth_a_product(x.rows, x.thin.nnz, unknowns[x.rest])
            for x in designs
        ]
        dense = functools.cache(lambda i: DenseMap(designs[i].rows, designs[i].entries(), unknowns))
        return [
            DenseGram(dense(i), dense(j))
            if is_dense[i] or is_dense[j]
            else Gram(designs[i], designs[j])
            for i, j in self._derivatives.curved
        ]

    def reweighted(self, factors: Array) -> "Block":
        """With each row's weight, at each point, times its factor."""
        other = copy.copy(self)
        other._weights = [x * factors for x in self._weights]
        return other

    def minorised(self) -> "Block":
        other = copy.copy(self)
        if self.residual is not None:
            other._derivatives = self._derivatives.minorised(self.residual)
        return other

    def logp(self, z: Array) -> Array:
        pairs = zip(self._weights, self._derivatives.terms(self._arguments(z)), strict=True)
        sums = (w[:, 0] @ x if w.shape[1] == 1 else np.sum(w * x, axis=0) for w, x in pairs)
        return functools.reduce(np.add, sums)

    def add_gradient(self, z: Array, total: Array) -> None:
        if sloped := self._derivatives.sloped:
            for i, slope in zip(sloped, self._derivatives.slopes(self._arguments(z)), strict=True):
                self.designs[i].add_transposed(slope, total)

    def expand(self, z: Array, linear: Array, kept: list[Array]) -> Iterator[Array]:
        """The quadratic with the slope and curvature at each point, or the mean of those.

        It yields the terms of `z @ H @ z` for the pairs of `grams`, and adds to `linear`, whose
        single column asks for the mean. The curvatures for each `DenseGram` are added to `kept`.
        """
        derivatives, arguments = self._derivatives, self._arguments(z)
        values = [np.broadcast_to(x, (self.rows, z.shape[1])) for x in derivatives.both(arguments)]
        predictors = arguments[: len(self.designs)]
        if linear.shape[1] < z.shape[1]:
            values, predictors = ([x.mean(1)[:, None] for x in y] for y in (values, predictors))
        slopes = dict(zip(derivatives.sloped, values, strict=False))
        curvatures = values[len(slopes) :]
        for (i, j), h, gram in zip(derivatives.curved, curvatures, self.grams, strict=True):
            for a, b in {(i, j), (j, i)}:
                slopes[a] = slopes[a] + h * predictors[b]
            if isinstance(gram, Gram):
                yield from gram(h * (1 + (i != j)))
            else:
                kept.append(gram.fitted(h) * (1 + (i != j)))
        for i, slope in slopes.items():
            self.designs[i].add_transposed(slope, linear)

    def _arguments(self, z: Array) -> list[Array]:
        return [*(design(z) for design in self.designs), *self._constants, *self._weights]


def blocks_of(sites: Sequence[Site], place: Array, one: int, unknowns: Array) -> Iterator[Block]:
    for site in sites:
        derivatives = Derivatives(site)
        if site.rows > _ROWS:
            site = site.take(np.argsort(_rarest_columns(site), kind="stable"))
        for rows in spans(site.rows, -(site.rows // (site.rows // -_ROWS))):
            yield Block(site.take(rows), derivatives, place, one, unknowns)


def _rarest_columns(site: Site) -> Array:
    """Each row's group, so that a block of rows in that order touches few unknowns."""
    form = max(site.predictors, key=lambda x: (len(x.shape), x.matrix.nnz))
    matrix, (rows, width) = form.matrix, form.matrix.shape
    counts = np.bincount(matrix.indices, minlength=width)
    if not form.shape or np.all((counts == 0) | (counts > _DENSE_SHARE * rows)):
        return np.zeros(site.rows, dtype=np.int8)
    rarity = np.append(counts.argsort(kind="stable").argsort()[matrix.indices], 0)
    return np.asarray(np.minimum.reduceat(rarity, matrix.indptr[:-1])[form.pick])
