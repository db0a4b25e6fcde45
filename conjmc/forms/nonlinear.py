"""Elementwise formulas in affine forms, such as the inverse link of a linear predictor."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conjmc.forms import affine, expression, scaled
from conjmc.forms.affine import Affine
from conjmc.forms.base import Form, Unsupported
from conjmc.forms.expression import Expression, addends, call, nodes
from conjmc.forms.scaled import Scaled
from conjmc.numerics.arrays import Array, Shape, compact, moved

_MONOTONE = (
    *("constant", "leaf", "sum", "product", "exp", "log"),
    *("log1mexp", "log_ndtr", "logsumexp", "softplus"),
)


@dataclass(frozen=True, eq=False)
class Nonlinear(Form):
    """A `formula` whose leaves are `Affine`. They and its constants broadcast to `full_shape`."""

    formula: Expression
    full_shape: Shape

    @functools.cached_property
    def names(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset[str]().union(*(x.names for x in leaves(self.formula)))

    @property
    def shape(self) -> Shape:
        return self.full_shape

    def rearranged(self, move: Callable[[Array], Array]) -> "Nonlinear":
        shape = np.shape(move(np.broadcast_to(False, self.shape)))
        return Nonlinear(rearranged(self.formula, self.shape, move), shape)


class Bilinear(Nonlinear):
    """One in which a predictor has positive multipliers, as in item response models."""


def leaves(formula: Expression) -> list[Affine]:
    return [node.value for node in nodes([formula]) if node.op == "leaf"]


def rearranged(formula: Expression, shape: Shape, move: Callable[[Array], Array]) -> Expression:
    def replace(node: Expression) -> Expression:
        if node.is_constant:
            return expression.of(moved(node.value, shape, move))
        if not node.value.shape:
            return node
        return formula_of(node.value.rearranged(lambda x: move(np.broadcast_to(x, shape))))

    return expression.mapped(formula, replace)


def formula_of(value: Any) -> Expression:
    """Of a constant or a form. A leaf that is the same in all elements becomes a scalar."""
    if isinstance(value, Nonlinear):
        return value.formula
    if not isinstance(value, Form):
        return expression.of(value)
    form = scaled.as_affine(value) if isinstance(value, Scaled) else value
    if not isinstance(form, Affine):
        raise Unsupported
    pick, offset = compact(form.pick), compact(form.offset)
    if form.shape and pick.size and np.ptp(pick) == 0 == np.ptp(offset):
        form = Affine(form.names, np.asarray(offset.flat[0]), form.matrix, np.asarray(pick.flat[0]))
    is_live = np.diff(form.matrix.indptr)[pick].any()
    return expression.leaf(form) if is_live else expression.of(offset)


def form_of(formula: Expression, shape: Shape) -> Any:
    """The simplest kind of value that it is."""
    if formula.is_constant:
        return np.broadcast_to(formula.value, shape)
    if is_affine(formula):
        return as_affine(formula).rearranged(lambda x: np.broadcast_to(x, shape))
    return Nonlinear(formula, shape)


def is_affine(formula: Expression) -> bool:
    if formula.op == "product":
        return len(live := _live(formula)) == 1 and is_affine(live[0])
    return not formula.args or (formula.op == "sum" and all(map(is_affine, formula.args)))


def as_affine(formula: Expression) -> Affine:
    if not formula.args:
        return Affine.constant(formula.value) if formula.is_constant else formula.value
    if formula.op == "product":
        return affine.scale(as_affine(formula.args[1]), formula.args[0].value)
    terms, number = addends(formula)
    forms = (as_affine(x) if c == 1 else affine.scale(as_affine(x), np.array(c)) for x, c in terms)
    return functools.reduce(affine.add, forms, Affine.constant(np.array(number)))


def affine_parts(formula: Expression, replace: Callable[[Expression], Expression]) -> Expression:
    """With each largest part that is affine replaced, and each array of constants."""

    @functools.cache
    def visit(node: Expression) -> Expression:
        if is_affine(node):
            return node if node.number is not None else replace(node)
        if node.op != "sum":
            return Expression(node.op, list(map(visit, node.args)), node.value)
        terms, number = addends(node)
        if not (
            linear := expression.combination([x for x in terms if is_affine(x[0])], number)
        ).is_constant:
            terms, number = [(linear, 1.0), *(x for x in terms if not is_affine(x[0]))], 0.0
        return expression.combination([(visit(x), c) for x, c in terms], number)

    return visit(formula)


def factors(node: Expression) -> tuple[Expression, Expression] | None:
    """The multiplier and the affine part of a product that has just one of each."""
    if node.op != "product" or is_affine(node):
        return None
    linear = [x for x in node.args if is_affine(x)]
    if sum(not x.is_constant for x in linear) != 1:
        return None
    return expression.product(x for x in node.args if x not in linear), expression.product(linear)


def collected(formula: Expression) -> Expression:
    """With equal leaves made one, and a multiplier that terms share taken out: a (x - y)."""
    seen: dict[object, Expression] = {}

    def first_alike(node: Expression) -> Expression:
        if node.number is not None:
            return node
        form = node.value
        arrays = [form] if node.is_constant else [form.pick, form.offset]
        key = [(np.shape(x), compact(x).shape, compact(x).tobytes()) for x in arrays]
        return seen.setdefault((node.is_constant or id(form.matrix), *key), node)

    @functools.cache
    def visit(node: Expression) -> Expression:
        if not node.args:
            return first_alike(node)
        terms, number = addends(expression.rebuilt(node, list(map(visit, node.args))))
        groups: dict[Expression | None, list[expression.Weighted]] = {}
        for term, coefficient in terms:
            multiplier, rest = factors(term) or (None, term)
            groups.setdefault(multiplier, []).append((rest, coefficient))
        sums = ((key, expression.combination(group)) for key, group in groups.items())
        return expression.combination([(key * x if key else x, 1.0) for key, x in sums], number)

    return visit(formula)


def count_predictors(formulas: Sequence[Expression]) -> int:
    """At most how many linear predictors the formulas are functions of."""
    parts: dict[Expression, Expression] = {}
    for formula in formulas:
        affine_parts(formula, lambda part: parts.setdefault(part, part))
    live = [part for part in parts if not part.is_constant]
    return min(len(live), sum(node.op == "leaf" for node in nodes(live)))


def is_monotone(formula: Expression) -> bool:
    """Whether it is made of monotone functions and their sums and products, row by row."""
    steps = (x for x in nodes([formula]) if not (x.op == "switch" and x.args[0].is_constant))
    return all(x.op in _MONOTONE for x in steps)


def slices(form: Any, shape: Shape, axis: int) -> list[Expression]:
    """The formula of each place along an axis, which is kept with length 1."""
    formula, before = formula_of(form), (slice(None),) * (axis % len(shape))
    picks = (operator.itemgetter((*before, slice(k, k + 1))) for k in range(shape[axis]))
    return [rearranged(formula, shape, pick) for pick in picks]


def gather(values: Sequence[Any], shapes: Sequence[Shape], places: Array) -> Nonlinear:
    """Index the values, ravelled end to end."""
    result, start = None, 0
    for value, shape in zip(values, shapes, strict=True):
        size = math.prod(shape)
        if (inside := (start <= places) & (places < start + size)).any():
            index = np.where(inside, places - start, 0)
            picked = rearranged(formula_of(value), shape, functools.partial(np.take, indices=index))
            result = picked if result is None else call("switch", inside, picked, result)
        start += size
    return Nonlinear(expression.of(0.0) if result is None else result, places.shape)


def _live(formula: Expression) -> list[Expression]:
    return [x for x in formula.args if not x.is_constant]
