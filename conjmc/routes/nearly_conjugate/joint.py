"""The joint log density of the field and the hyperparameters, and its Gaussian approximations.

Arrays have a last axis of points.
"""

import copy
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.eliminate.groups import Group
from conjmc.eliminate.marginal import Marginal
from conjmc.forms.calculus import Function
from conjmc.forms.expression import leaf
from conjmc.gaussian.pattern import Pattern
from conjmc.gaussian.whitening import Whitener, Whitening
from conjmc.mcmc.kernels.base import ChainsLast
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, distinct
from conjmc.routes.nearly_conjugate.blocks import Block, blocks_of
from conjmc.routes.nearly_conjugate.dense_gram import DenseGram
from conjmc.routes.nearly_conjugate.design import Gram
from conjmc.routes.nearly_conjugate.read.field import Field
from conjmc.routes.nearly_conjugate.read.priors import constrained
from conjmc.routes.nearly_conjugate.traits import Trait


@dataclass(frozen=True)
class Hyper(ChainsLast):
    """Values of the hyperparameters: unconstrained `points`, and all that follows from them.

    `logp` has the terms that the field is not in, of which `log_jacobian` is one.
    """

    points: Array
    givens: Array
    logp: Array
    log_jacobian: Array


class Joint:
    """The density as a function of z: the `size` unknowns x, then 1, then those times givens.

    A quadratic in z is held as its coefficient for each entry of the precision and each product
    of two given values, so one value of the hyperparameters costs nothing for a row of data.
    After those come the curvatures of the rows of any `DenseGram`.
    """

    def __init__(self, field: Field, marginal: Marginal) -> None:
        self.marginal, self.dimension = marginal, marginal.dimension
        columns, sites = field.columns, field.sites.all()
        own, unknown = columns.numbered()
        self.size = size = len(own)
        linear = np.pad(field.sites.linear, (0, len(columns) - len(field.sites.linear)))
        keyed = linear != 0
        for form in (form for site in sites for form in site.predictors):
            keyed[form.matrix.indices] = True
        keyed &= columns.key != 0
        (self._key, self._unknown), which = distinct(columns.key[keyed], unknown[keyed])
        place = unknown.copy()
        place[keyed] = size + 1 + which
        self._width = size + 1 + len(self._key)
        self._to_unknowns = sparse.summing(self._unknown, size + 1)[:size]
        self._linear = np.bincount(place, linear, self._width)[:, None]
        self._linear[size] += field.sites.constant

        unknowns = np.concatenate([np.arange(size + 1), self._unknown])
        # Only robust sites call for a second look at the rows.
        self.sites = sites if any(site.is_robust for site in sites) else []
        self.place, self.unknowns = place, unknowns
        self.blocks, self._given_blocks = list[Block](), list[Block]()
        for block in blocks_of(sites, place, size, unknowns):
            used = np.concatenate(
                [x for design in block.designs for x in (design.full, design.rest)]
            )
            (self.blocks if np.any(unknowns[used] < size) else self._given_blocks).append(block)
        self.is_concave = all(block.is_concave for block in self.blocks)
        self.work = sum(block.work for block in self.blocks) + 3 * self._width

        self._group = Group(field.unconstrained, own, field.log_jacobian)
        self._transforms = {
            name: Function(constrained(leaf(0), transform))
            for name, transform in field.transforms.items()
            if transform
        }
        self.units, self.is_bilinear = field.units, bool(field.multipliers)
        self._ordered, self._damping = field.ordered, list[tuple[Array, float]]()
        self.multipliers, self.scores = map(self._unknowns_of, (field.multipliers, field.scores))
        self.log_scales = self._unknowns_of({k for k, x in field.transforms.items() if x == "log"})
        self.traits = Trait(self.scores, self.multipliers).split(sites, place, unknowns)
        self._analyse(unknowns, np.concatenate([np.zeros(size + 1, dtype=int), self._key]))

    def _unknowns_of(self, names: Set[str]) -> Array:
        forms = (self._group.local(self._group.forms[name].matrix) for name in names)
        return np.unique(np.concatenate([np.empty(0, dtype=int), *(x.indices for x in forms)]))

    def _analyse(self, unknowns: Array, keys: Array) -> None:
        with_one = np.stack([np.arange(self._width), np.full(self._width, self.size)])
        grams = [gram for block in self.blocks for gram in block.grams]
        pairs = np.hstack([*(x.pairs for x in grams if isinstance(x, Gram)), with_one])
        dense = [x for x in grams if isinstance(x, DenseGram)]
        (first, second), linked = (
            unknowns[pairs],
            np.hstack([unknowns[pairs], *(x.pairs for x in dense)]),
        )
        shape = self.size + 1, self.size + 1
        links = scipy.sparse.csr_array((np.ones(linked.shape[1]), tuple(linked)), shape=shape)
        links = (links + links.T)[:-1, :-1]
        self.whitener = Whitener(pattern := Pattern(links, True, self._border(links)))
        self._products, product = distinct(keys[pairs].min(0), keys[pairs].max(0))
        (self._entry, self._product), term = distinct(pattern.entries(first, second), product)
        self._to_terms = sparse.summing(term, len(self._entry), np.where(first == second, 1, 0.5))
        self._to_entries = sparse.summing(self._entry, pattern.stored)
        self.factor_work = pattern.work + pattern.width**3 // 100 + 2 * len(self._entry)
        self.factor_work += sum(x.work for x in dense)
        self.peak = max(pattern.peak, len(self._product), self._width * bool(dense))
        self._dense, stop = list[tuple[DenseGram, slice, Sparse]](), len(self._entry)
        for gram in dense:
            shares = np.where(np.equal(*gram.pairs), 1, 0.5)
            to_entries = sparse.summing(pattern.entries(*gram.pairs), pattern.stored, shares)
            self._dense.append((gram, slice(stop, stop := stop + gram.rows), to_entries))

    def _border(self, links: Sparse) -> Array | None:
        """The unknowns of the items, if they are fewer than the scores and each meets many."""
        counts, is_score = np.diff(links.indptr), np.isin(np.arange(self.size), self.scores)
        border = np.flatnonzero(counts > np.where(is_score, 0.9 * self.size, len(self.scores) / 8))
        return border if 0 < len(border) < len(self.scores) else None

    def hyper(self, points: Array) -> Hyper:
        """At points that have a first axis of their own, as everywhere else."""
        found = self.marginal.at(points)
        givens, logp = found.closed_form.givens, found.log_density
        if self._given_blocks:
            z = self._z(np.zeros((self.size, len(points))), givens[self._key])
            logp = sum((block.logp(z) for block in self._given_blocks), logp)
        return Hyper(points.T, givens, logp, found.log_jacobian)

    def with_blocks(self, blocks: Sequence[Block]) -> "Joint":
        other = copy.copy(self)
        other.blocks = list(blocks)
        return other

    def take(self, points: Array) -> "Joint":
        """For some of the points, where each has weights of its own for the rows."""
        return self.with_blocks([block.take(points) for block in self.blocks])

    def damped(self, unknowns: Array, precision: float) -> "Joint":
        """The same density, whose Gaussians give these unknowns more precision."""
        other, pattern = copy.copy(self), self.whitener.pattern
        other._damping = [*self._damping, (pattern.diagonal[pattern.place[unknowns]], precision)]
        return other

    @property
    def has_heavy_tails(self) -> bool:
        return any(block.residual is not None for block in self.blocks)

    def minorised(self) -> "Joint":
        """The same density, whose `expand` gives heavy tails and products a positive curvature."""
        return self.with_blocks([block.minorised() for block in self.blocks])

    def clipped(self) -> "Joint":
        """The same density, whose `expand` gives no row a negative curvature."""
        return self.with_blocks([block.clipped() for block in self.blocks])

    def logp(self, x: Array, hyper: Hyper) -> Array:
        z = self._z(x, hyper.givens[self._key])
        total = hyper.logp + self._linear[:, 0] @ z
        for block in self.blocks:
            total += block.logp(z)
        return np.asarray(total)

    def rounding(self, x: Array) -> Array:
        """Of `logp`, at least: far out, its linear terms cancel against others."""
        return np.asarray(np.abs(self._linear[: self.size, 0]) @ np.abs(x) * np.finfo(float).eps)

    def gradient(self, x: Array, hyper: Hyper) -> Array:
        """In the field."""
        z = self._z(x, factors := hyper.givens[self._key])
        total = np.repeat(self._linear, z.shape[1], axis=1)
        for block in self.blocks:
            block.add_gradient(z, total)
        if len(factors):
            total[: self.size] += self._to_unknowns @ (total[self.size + 1 :] * factors)
        return total[: self.size]

    def expand(self, x: Array, hyper: Hyper, averaged: bool = False) -> Array:
        """The quadratic with each row's slope and curvature at each point, or with their means."""
        return self.expand_at(self.z(x, hyper), averaged)

    def expand_at(self, z: Array, averaged: bool = False) -> Array:
        linear = np.repeat(self._linear, 1 if averaged else z.shape[1], axis=1)
        kept = list[Array]()
        parts = [part for block in self.blocks for part in block.expand(z, linear, kept)]
        return np.concatenate([self._to_terms @ np.concatenate([*parts, -2 * linear]), *kept])

    def gaussians(self, quadratic: Array) -> Callable[[Hyper], Whitening]:
        """The field's Gaussian given the hyperparameters, under one quadratic or one for each."""
        entries = self._entries(quadratic)
        return lambda hyper: self.whitener.factor(entries(hyper))

    def precisions(self, quadratic: Array, hyper: Hyper) -> Array:
        """Of each unknown given the others, by size."""
        pattern = self.whitener.pattern
        diagonal = pattern.diagonal[pattern.place[:-1]]
        return np.asarray(np.abs(self._entries(quadratic)(hyper)[diagonal]))

    def _entries(self, quadratic: Array) -> Callable[[Hyper], Array]:
        """Those that the pattern stores of the precision."""
        (first, second), assemble = self._products, self._to_entries
        coefficients = quadratic[: len(self._entry)]
        if is_shared := quadratic.shape[1] == 1:
            parts = coefficients[:, 0], self._product, assemble.indptr
            assemble = scipy.sparse.csr_array(parts, shape=(assemble.shape[0], len(first)))

        def given(hyper: Hyper) -> Array:
            products = hyper.givens[first] * hyper.givens[second]
            values: Array = assemble @ (
                products if is_shared else coefficients * products[self._product]
            )
            if self._dense:
                factors = self._z(np.ones((self.size, values.shape[1])), hyper.givens[self._key])
                for gram, rows, to_entries in self._dense:
                    values += to_entries @ gram(quadratic[rows], factors)
            for diagonal, precision in self._damping:
                values[diagonal] += precision
            return values

        return given

    def variables(self, x: Array) -> tuple[dict[str, Array], Array]:
        """The field's variables, with a first axis of points, and their log Jacobian."""
        values, log_jacobian = (
            self._group.variables(x),
            np.full(x.shape[1], self._group.log_jacobian, float),
        )
        for name, transform in self._transforms.items():
            values[name], terms = transform([values[name]])
            log_jacobian += terms.reshape(len(terms), -1).sum(1)
        return values, log_jacobian

    def is_out_of_order(self, x: Array) -> Array:
        """Whether cutpoints cross. There is no mass there, though `logp` may be NaN."""
        values, found = self._group.variables(x), np.zeros(x.shape[1], dtype=bool)
        for name in self._ordered:
            found |= (np.diff(values[name]) <= 0).reshape(len(found), -1).any(1)
        return found

    def start(self, given: dict[str, Array]) -> Array:
        """Zeros where no value is `given`, but for elements that must increase."""
        x, group = np.zeros((self.size, 1)), self._group
        for name, form in group.forms.items():
            value = given.get(name)
            if value is None and name in self._ordered:
                value = np.linspace(-1, 1, form.shape[-1])
            if value is not None and name not in self._transforms and form.matrix.nnz == form.size:
                x[:, 0] += group.local(form.matrix).T @ np.broadcast_to(value, form.shape).ravel()
        return x

    def z(self, x: Array, hyper: Hyper, one: float = 1) -> Array:
        """With `one` zero, it is the change that a step of x makes."""
        return self._z(x, hyper.givens[self._key], one)

    def _z(self, x: Array, factors: Array, one: float = 1) -> Array:
        z = np.empty((self._width, x.shape[1]))
        z[: self.size], z[self.size] = x, one
        if len(factors):
            np.multiply(z.take(self._unknown, axis=0), factors, out=z[self.size + 1 :])
        return z
