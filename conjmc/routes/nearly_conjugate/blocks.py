"""Computes a site on a block of its rows that fits the cache, at a batch of points.

A point is a column of z, whose elements are unknowns times given values, and the number 1.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from conjmc.forms.calculus import Function, derivative
from conjmc.forms.expression import combination, leaf
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.nearly_conjugate.dense_gram import DenseGram, DenseMap, is_worth_a_product
from conjmc.routes.nearly_conjugate.design import DENSE_SHARE, Design, Gram
from conjmc.routes.nearly_conjugate.product_rows import ProductFormulas, ProductRows
from conjmc.routes.nearly_conjugate.read.sites import Site

_ROWS = 4096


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
        self.of_products = ProductFormulas(site) if site.products else None
        self.terms, self.slopes = Function(site.terms), Function(list(slopes.values()))
        self.both: Callable[[Sequence[Array]], list[Array]]
        self.both = self._gauss_newton = Function([*slopes.values(), *curvatures.values()])
        for part in site.products:
            terms = enumerate(site.terms, start)
            pull = combination((derivative(x, part) * leaf(i), 1.0) for i, x in terms)
            for i, j in curvatures:
                curvatures[i, j] += pull * derivative(derivative(part, leaf(i)), leaf(j))
        if site.products:
            self._gauss_newton = Function([*slopes.values(), *curvatures.values()])

    def minorised(self, residual: int | None) -> "Derivatives":
        """With a curvature that stays positive.

        It is Gauss and Newton's through a product, and that of reweighted least squares in a
        `residual`.
        """

        def both(arguments: Sequence[Array]) -> list[Array]:
            values = self._gauss_newton(arguments)
            if residual is None:
                return values
            at = arguments[residual]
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
        self.residual, self._is_clipped = site.residual, False
        formulas = derivatives.of_products
        self._products = formulas and ProductRows(site, formulas, place, one)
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
        other._weights, other._products = [x * factors for x in self._weights], None
        return other

    def take(self, points: Array) -> "Block":
        other = copy.copy(self)
        other._weights = [x.take(points, axis=1) if x.shape[1] > 1 else x for x in self._weights]
        return other

    def minorised(self) -> "Block":
        other = copy.copy(self)
        other._derivatives = self._derivatives.minorised(self.residual)
        return other

    def clipped(self) -> "Block":
        other = copy.copy(self)
        other._is_clipped = not self.is_concave
        return other

    def logp(self, z: Array) -> Array:
        if self._products:
            return self._products.logp(z)
        pairs = zip(self._weights, self._derivatives.terms(self._arguments(z)), strict=True)
        sums = (w[:, 0] @ x if w.shape[1] == 1 else np.sum(w * x, axis=0) for w, x in pairs)
        return functools.reduce(np.add, sums)

    def add_gradient(self, z: Array, total: Array) -> None:
        if self._products:
            self._products.add_gradient(z, total)
        elif sloped := self._derivatives.sloped:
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
        if self._is_clipped and curvatures:
            curvatures = _semidefinite(derivatives.curved, curvatures)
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


def _semidefinite(pairs: Sequence[tuple[int, int]], curvatures: Sequence[Array]) -> list[Array]:
    """Each row's matrix of curvatures, with no negative eigenvalue."""
    width = np.max(pairs) + 1
    matrices = np.zeros((*curvatures[0].shape, width, width))
    for (i, j), values in zip(pairs, curvatures, strict=True):
        matrices[..., i, j] = matrices[..., j, i] = np.nan_to_num(values)
    values, vectors = np.linalg.eigh(matrices)
    matrices = vectors * np.maximum(values, 0)[..., None, :] @ vectors.mT
    return [matrices[..., i, j] for i, j in pairs]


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
    if not form.shape or np.all((counts == 0) | (counts > DENSE_SHARE * rows)):
        return np.zeros(site.rows, dtype=np.int8)
    rarity = np.append(counts.argsort(kind="stable").argsort()[matrix.indices], 0)
    return np.asarray(np.minimum.reduceat(rarity, matrix.indptr[:-1])[form.pick])
