"""Cuts a log density into sites: sums over rows of a formula in a few linear predictors.

Terms that are linear in the unknowns are summed once, and rows that are alike are pooled.
"""

import dataclasses
import math
import operator
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass

import numpy as np

from conjmc.forms import affine, nonlinear
from conjmc.forms.affine import Affine
from conjmc.forms.base import Unsupported
from conjmc.forms.expression import Expression, addends, call, leaf, nodes, product
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse, flatten

_WORTH_POOLING = 0.8  # of the rows may be left
_MOST_STACKED = 4096  # rows, up to which a site costs more in calls than in arithmetic
_CONVEX = ("abs", "exp", "logsumexp", "softplus")
_CONCAVE = ("is_nonnegative", "is_positive", "log1mexp", "log_ndtr", "log_ndtr_between")


@dataclass(frozen=True)
class Site:
    """The sum over rows and `terms` of `weights` times the term.

    The terms' leaves are places in `predictors` and then `constants`. A predictor is a vector of
    the rows, or a scalar. `products` are the terms' parts in which one has a positive multiplier.
    """

    terms: tuple[Expression, ...]
    predictors: Sequence[Affine]
    constants: Sequence[Array]
    weights: Sequence[Array]
    products: tuple[Expression, ...] = ()

    @property
    def rows(self) -> int:
        return len(self.weights[0])

    @property
    def is_concave(self) -> bool:
        return all(map(_is_concave, self.terms, self.weights))

    @property
    def residual(self) -> int | None:
        """The predictor with heavy tails, if any: its square is under a logarithm."""
        logs = (x for x in nodes(self.terms) if x.op == "log")
        bases = [x.args[0] for x in nodes(logs) if x.op == "power" and x.value == 2]
        places = (y.value for x in bases for y in (x, *x.args) if y.op == "leaf")
        return next((place for place in places if place < len(self.predictors)), None)

    @property
    def is_robust(self) -> bool:
        """Whether a row can be explained away, as an outlier or by another part of a mixture."""

        def is_curved(x: Expression) -> bool:
            if x.op == "sum":
                return any(map(is_curved, x.args))
            return bool(x.args) and x not in self.products

        products = set(nodes(self.products))
        sums = (x for x in nodes(self.terms) if x.op in ("softplus", "logsumexp"))
        inner = (arg for x in sums if x not in products for arg in x.args)
        return self.residual is not None or any(map(is_curved, inner))

    def take(self, rows: Array | slice) -> "Site":
        pick = operator.itemgetter(rows)
        predictors = [x.rearranged(pick) if x.shape else x for x in self.predictors]
        constants, weights = [*map(pick, self.constants)], [*map(pick, self.weights)]
        return Site(self.terms, predictors, constants, weights, self.products)


class Sites:
    """A log density: `constant`, plus `linear` in the forms' columns, plus the sum of `all()`."""

    def __init__(self, multipliers: Set[str] = frozenset()) -> None:
        self.constant, self.linear, self._multipliers = 0.0, np.zeros(0), multipliers
        self._sites: list[Site] = []

    def add(self, formula: Expression, shape: Shape) -> None:
        """Add the sum of a formula over the elements of `shape`."""
        parts = (x.value for x in nodes([formula]) if not x.args)
        shapes = (x.shape if isinstance(x, Affine) else np.shape(x) for x in parts)
        if math.prod(whole := np.broadcast_shapes(shape, *shapes)) != (rows := math.prod(shape)):
            raise Unsupported("parameters that repeat its data")
        if rows:
            self._add_rows(nonlinear.rearranged(formula, whole, np.ravel), rows)

    def add_squares(self, matrix: Sparse) -> None:
        """Add minus half the sum of the squares of these rows."""
        if rows := matrix.shape[0]:
            form = Affine.of_rows(frozenset([""]), np.zeros(()), matrix, (rows,))
            square = Expression("power", [leaf(0)], 2.0)
            self._sites.append(Site((square,), [form], [], [np.full(rows, -0.5)]))

    def all(self) -> list[Site]:
        """Small sites of one formula are stacked."""
        alike, sites = defaultdict[tuple[Expression, ...], list[Site]](list), []
        for site in self._sites:
            if len(site.predictors) == 1 and not site.constants and site.rows <= _MOST_STACKED:
                alike[site.terms].append(site)
            else:
                sites.append(site)
        for terms, group in alike.items():
            weights = list(map(np.concatenate, zip(*(site.weights for site in group), strict=True)))
            stacked = affine.concatenate([site.predictors[0] for site in group])
            sites.append(_pooled(Site(terms, [stacked], [], weights)) if group[1:] else group[0])
        return sites

    def _add_rows(self, formula: Expression, rows: int) -> None:
        switches = (x.args[0] for x in reversed(nodes([formula])) if x.op == "switch")
        if (mask := next((x.value for x in switches if x.is_constant), None)) is not None:
            for chosen in (np.flatnonzero(mask), np.flatnonzero(mask == 0)):
                piece = nonlinear.rearranged(formula, (rows,), operator.itemgetter(chosen))
                self._add_rows(piece, len(chosen))
            return
        if any(map(_has_nan, nonlinear.leaves(formula))):
            raise ValueError(
                "its linear predictor is not finite: look for NaN among the predictors"
            )
        if self._multipliers:
            formula = nonlinear.collected(formula)
        weights = defaultdict[Expression, Array](lambda: np.zeros(()))
        self._expand(formula, np.ones(()), rows, weights)
        for term in list(weights):  # softplus(-x) is softplus(x) - x
            if term.op == "softplus" and (mirrored := call("softplus", -term.args[0])) in weights:
                weights[mirrored] = weights[mirrored] + weights[term]
                self._expand(term.args[0], weights.pop(term), rows, weights)
        groups = defaultdict[object, list[Expression]](list)
        for term in weights:
            parts = _affine_parts([term])
            by_row = frozenset(x for x in parts if any(y.shape for y in nonlinear.leaves(x)))
            is_alone = term.op == "require" or (not by_row and any(map(_has_arrays, parts)))
            groups[term if is_alone else by_row].append(term)
        for terms in groups.values():
            site = _site(terms, [flatten(weights[term], (rows,)) for term in terms])
            site = dataclasses.replace(site, products=_products(site, self._multipliers))
            if not (used := np.any(site.weights, axis=0)).all():
                site = site.take(np.flatnonzero(used))
            self._sites += [_pooled(site)] if site.rows else []

    def _expand(
        self, formula: Expression, weight: Array, rows: int, weights: dict[Expression, Array]
    ) -> None:
        """Sum what is linear, and gather the weights of the other terms."""
        if formula.is_constant:
            self.constant += float(flatten(weight * formula.value, (rows,)).sum())
        elif formula.op == "sum":
            terms, number = addends(formula)
            self.constant += number * float(flatten(weight, (rows,)).sum())
            for term, coefficient in terms:
                self._expand(term, weight * coefficient, rows, weights)
        elif formula.op == "product" and formula.args[0].is_constant:
            self._expand(product(formula.args[1:]), weight * formula.args[0].value, rows, weights)
        elif formula.op == "leaf":
            form, weight = formula.value, flatten(weight, (rows,))
            self.constant += float(weight @ flatten(form.offset, (rows,)))
            totals = np.bincount(flatten(form.pick, (rows,)), weight, form.matrix.shape[0])
            width = max(form.matrix.shape[1], len(self.linear))
            self.linear = np.pad(self.linear, (0, width - len(self.linear)))
            self.linear += totals @ sparse.widen(form.matrix, width)
        else:
            weights[formula] = weights[formula] + weight


def _has_nan(form: Affine) -> bool:
    by_row = np.isnan(form.matrix @ np.ones(form.matrix.shape[1]))
    return bool(by_row[form.pick].any() or np.isnan(form.offset).any())


def _affine_parts(terms: Sequence[Expression]) -> list[Expression]:
    parts: dict[Expression, Expression] = {}
    for term in terms:
        nonlinear.affine_parts(term, lambda part: parts.setdefault(part, part))
    return list(parts)


def _has_arrays(part: Expression) -> bool:
    return any(x.is_constant and x.number is None for x in nodes([part]))


def _site(terms: Sequence[Expression], weights: Sequence[Array]) -> Site:
    parts = sorted(_affine_parts(terms), key=lambda part: part.is_constant)
    slots = {part: leaf(index) for index, part in enumerate(parts)}
    return Site(
        tuple(nonlinear.affine_parts(term, slots.__getitem__) for term in terms),
        [nonlinear.as_affine(part) for part in parts if not part.is_constant],
        [part.value for part in parts if part.is_constant],
        weights,
    )


def _products(site: Site, multipliers: Set[str]) -> tuple[Expression, ...]:
    own = {leaf(i): bool(x.names & multipliers) for i, x in enumerate(site.predictors)}
    return tuple(
        x
        for x in nodes(site.terms)
        if x.op == "product"
        and any(arg in own for arg in x.args)
        and any(map(own.get, nodes(arg for arg in x.args if arg.args)))
    )


def _pooled(site: Site) -> Site:
    """Rows are matched by a random projection, and then compared."""
    vectors = [x for x in site.predictors if x.shape]
    columns = [*site.constants, *(flatten(x.offset, x.shape) for x in vectors)]
    rng = np.random.default_rng(0)
    projections = [(x.matrix @ rng.uniform(1, 2, x.matrix.shape[1]))[x.pick] for x in vectors]
    marks = sum((x * rng.uniform(1, 2) for x in (*columns, *projections)), np.zeros(site.rows))
    _, first, which = np.unique(marks, return_index=True, return_inverse=True)
    if len(first) > _WORTH_POOLING * site.rows:
        return site
    twin = first[which]
    if not all(np.array_equal(x, x[twin]) for x in columns) or any(
        (x.matrix[x.pick] != x.matrix[x.pick[twin]]).nnz for x in vectors
    ):
        return site
    return dataclasses.replace(
        site.take(first), weights=[np.bincount(which, x) for x in site.weights]
    )


def _is_concave(term: Expression, weights: Array) -> bool:
    term = term.args[0] if term.op == "require" else term
    if any(arg.args for arg in term.args):
        return False
    if term.op in _CONVEX or (term.op == "power" and term.value == 2):
        return bool(np.all(weights <= 0))
    return term.op in _CONCAVE and bool(np.all(weights >= 0))
