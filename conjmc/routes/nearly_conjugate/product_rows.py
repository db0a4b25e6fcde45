"""The density and gradient of rows with multipliers, whose paths are long and so worth some care.

A function of a predictor with few values, such as the exponential that makes a discrimination, is
computed before it is spread over the rows. The gradient is in single precision. It is still a fixed
function of the point, so paths are reversible and draws are exact.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from conjmc.forms.affine import Affine
from conjmc.forms.calculus import Function, derivative
from conjmc.forms.expression import Expression, combination, leaf, nodes, of
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, distinct
from conjmc.routes.nearly_conjugate.design import Design
from conjmc.routes.nearly_conjugate.read.sites import Site

_REPEATS = 3  # rows for each value of a predictor that has few
_DENSE_SHARE = 0.7
_ROUGH = ("betainc", "digamma", "gammainc", "gammaincc")  # differences of which need every digit
_LIGHT = 1e3  # a weight under which an absolute error of 1e-16 in a term is of no account


class ProductFormulas:
    """A site's terms and slopes. Their last arguments are the rows' picks of the `few`."""

    def __init__(self, site: Site) -> None:
        count, start = len(site.predictors), len(site.predictors) + len(site.constants)
        self.few = [i for i, x in enumerate(site.predictors) if _has_few_values(x)]
        picks = {leaf(i): leaf(k) for k, i in enumerate(self.few, start + len(site.terms))}
        weights = [x if x.number else leaf(i) for i, x in enumerate(map(of, site.weights), start)]
        total = combination((x * w, 1.0) for x, w in zip(site.terms, weights, strict=True))
        slopes = {i: x for i in range(count) if (x := derivative(total, leaf(i))).number != 0}
        self.sloped, self.slopes = list(slopes), Function(_gathered([*slopes.values()], picks))
        self.dtype = float if any(x.op in _ROUGH for x in nodes(slopes.values())) else np.float32
        terms = [
            Expression("log1pexp", x.args) if x.op == "softplus" and abs(w).max() < _LIGHT else x
            for x, w in zip(site.terms, site.weights, strict=True)
        ]
        self.terms = Function(_gathered(terms, picks))


class ProductRows:
    """Some rows of the site. The other arguments are as for `Design`."""

    def __init__(self, site: Site, formulas: ProductFormulas, place: Array, one: int) -> None:
        self._formulas, self._weights, forms = formulas, site.weights, list(site.predictors)
        picks, self._sums, dtype = [], {}, formulas.dtype
        for i in formulas.few:
            [values], pick = distinct(forms[i].pick)
            forms[i] = dataclasses.replace(forms[i], pick=values)
            self._sums[i] = sparse.summing(pick, len(values)).astype(dtype)
            picks.append(pick)
        self._designs = [Design(form, place, one, _DENSE_SHARE) for form in forms]
        self._rough_designs = [design.astype(dtype) for design in self._designs]
        numbers = [np.array(x[:, None]) for x in (*site.constants, *site.weights)]
        self._rest = [*numbers, *picks]
        self._rough_rest = [*(x.astype(dtype) for x in numbers), *picks]

    def logp(self, z: Array) -> Array:
        terms = self._formulas.terms([*(design(z) for design in self._designs), *self._rest])
        return functools.reduce(np.add, map(np.matmul, self._weights, terms))

    def add_gradient(self, z: Array, total: Array) -> None:
        formulas, designs = self._formulas, self._rough_designs
        slopes = formulas.slopes([*(design(z) for design in designs), *self._rough_rest])
        for i, slope in zip(formulas.sloped, slopes, strict=True):
            designs[i].add_transposed(self._sums[i] @ slope if i in self._sums else slope, total)


def _has_few_values(form: Affine) -> bool:
    is_few = _REPEATS * len(distinct(form.pick)[0][0]) <= form.size
    return is_few and not np.ndim(form.offset)


def _gathered(
    outputs: Sequence[Expression], picks: dict[Expression, Expression]
) -> list[Expression]:
    """With each largest part in just one of some leaves followed by its pick of the rows."""
    short: dict[Expression, Expression] = {}  # the pick that each such part awaits
    done: dict[Expression, Expression] = {}

    def long(node: Expression) -> Expression:
        return Expression("take", [node, short[node]]) if node in short else done[node]

    for node in nodes(outputs):
        awaited = {short.get(x) for x in node.args if not x.is_constant} or {picks.get(node)}
        if len(awaited) == 1 and (pick := awaited.pop()):
            short[node] = pick
        else:
            done[node] = Expression(node.op, list(map(long, node.args)), node.value)
    return list(map(long, outputs))
