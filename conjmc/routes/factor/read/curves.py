"""Reads counts, ratings and other data whose log density is a formula in one predictor."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.tensor.elemwise import Elemwise

from conjmc.eliminate.parsed import ParsedVariable
from conjmc.forms import algebra, nonlinear
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Form, Opaque, Unsupported
from conjmc.forms.calculus import derivative
from conjmc.forms.curved import Curved, curve_of
from conjmc.forms.expression import (
    Expression,
    addends,
    call,
    leaf,
    logit_of,
    mapped,
    nodes,
    normal_cdf,
    of,
    sigmoid,
)
from conjmc.forms.monomial import Monomial, Ratio
from conjmc.forms.polynomial import Polynomial
from conjmc.graph.evaluate import interpreter
from conjmc.graph.read.likelihoods import log_density
from conjmc.graph.read.nonlinear import elementwise
from conjmc.graph.read.ordinal import Ordinal
from conjmc.graph.read.rules import FormReader
from conjmc.graph.walk import Node
from conjmc.numerics.arrays import Array, compact

# Under a plain link these are log-concave in the predictor, so a row's scores have one mode.
COUNTS = ("Bernoulli", "Binomial", "Geometric", "NegativeBinomial", "Poisson")
_ENDLESS = 1e30  # beyond the last cutpoint; an infinity would leave NaN in the derivatives
# Past a dispersion of this times the total count, the log likelihood gains under 1 / 400.
_POISSON_PER_COUNT = 200
_POISSON_FROM = 1e7, 1e10  # the range of that; PyMC has a Poisson's density from the second on
_UNLIMITED = -math.inf, math.inf


@dataclass(frozen=True)
class Curve:
    """The log density of each cell of a view, in the leaves that `Elementwise` takes."""

    logp: Expression
    slots: Sequence[Array]
    constants: Sequence[Array]
    limits: tuple[float, float]


@dataclass(frozen=True)
class Cutpoints:
    """Sets (sets, levels - 1) of slots that must increase, and whether they add to a predictor."""

    slots: Array
    are_additive: bool


class CurveReader(FormReader):
    """Also reads elementwise functions of polynomials."""

    def _forms(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        try:
            return super()._forms(node, inputs)
        except Unsupported:
            is_curved = any(isinstance(x, Polynomial | Curved) for x in inputs)
            is_known = not any(isinstance(x, Opaque) for x in inputs)
            if not (is_curved and is_known and type(node.op) is Elemwise):
                raise
        shapes = list(map(shape_of, inputs))
        interpreter.check_broadcast(node.inputs, [np.broadcast_to(0, shape) for shape in shapes])
        return [
            Curved(elementwise(node, list(map(curve_of, inputs))), np.broadcast_shapes(*shapes))
        ]

    def define_ordinal(self, ordinal: Ordinal) -> Cutpoints | None:
        """Each level's probability, in a form whose logarithm keeps its digits."""
        eta, cutpoints, sigma = self._walker([ordinal.eta, ordinal.cutpoints, ordinal.sigma])
        if not isinstance(eta, Polynomial):
            return None
        count = shape_of(cutpoints)[-1]
        eta, sigma = (
            algebra.rearranged(x, lambda a: np.asarray(a)[..., None]) for x in (eta, sigma)
        )
        cdf, edges = normal_cdf if ordinal.is_probit else sigmoid, list[Expression]()
        for places in (np.arange(-1, count), np.arange(count + 1)):
            inside = places.clip(0, count - 1)
            edge = algebra.rearranged(cutpoints, operator.itemgetter((..., inside)))
            edge = curve_of(edge) + _ENDLESS * (places - inside)
            edges.append(cdf((edge - leaf(eta)) / curve_of(sigma)))
        shape = np.broadcast_shapes(
            eta.shape, shape_of(sigma), (*shape_of(cutpoints)[:-1], count + 1)
        )
        self.define(ordinal.p, Curved(call("exp", call("log", edges[1] - edges[0])), shape))
        return _cutpoints(cutpoints) if isinstance(cutpoints, Form) else None


def plain_logit(p: Value) -> Polynomial | None:
    """The polynomial that `p` is the sigmoid of, if it has no constant term."""
    if isinstance(p, Curved) and (logit := logit_of(call("log", p.formula))) is not None:
        [(term, coefficient), *others], number = addends(logit)
        if not others and not number and isinstance(term.value, Polynomial):
            mean, constant = _without_constant(term.value)
            if constant.number == 0:
                return mean if coefficient == 1 else algebra.multiply(mean, coefficient)
    return None


def read_curve(parsed: ParsedVariable, y: Array) -> tuple[Polynomial, Curve]:
    """The predictor and the log density of one of the `COUNTS`, or of an ordinal variable."""
    variable = parsed.variable
    linked = parsed.parameters["mu" if variable.kind == "Poisson" else "p"]
    is_rating = variable.kind == "Categorical"
    if variable.kind == "Multinomial":
        raise Unsupported(f"the counts of ratings in `{variable.name}`")
    if not isinstance(linked, Curved) or not (is_rating or _is_plain(linked.formula)):
        raise Unsupported(f"the link of `{variable.name}`")
    if is_rating:
        shape = (*np.broadcast_shapes(y.shape, linked.shape[:-1]), linked.shape[-1])
        cells = (*np.indices(shape[:-1], sparse=True), y)
        logp = call("log", linked.rearranged(lambda x: np.broadcast_to(x, shape)[cells]).formula)
    else:
        if variable.kind == "Binomial" and isinstance(parsed.parameters["n"], Form):
            raise Unsupported(f"the unknown `n` of `{variable.name}`")
        forms = [Curved(curve_of(x), shape_of(x)) for x in parsed.parameters.values()]
        logp = log_density(lambda _: list(forms), variable.node, y.astype(float))
        if any(x.op == "require" and _predictors(x) for x in nodes([logp])):
            raise Unsupported(f"a probability that may pass 1 in `{variable.name}`")
    found = _predictors(logp)
    if len(found) != 1:
        raise Unsupported(f"several predictors in `{variable.name}`")
    mean, constant = _without_constant(found[0])
    logp = mapped(logp, lambda x: leaf(mean) + constant if x.value is found[0] else x)
    if any(np.broadcast_shapes(y.shape, shape_of(x.value)) != y.shape for x in _ends(logp)):
        raise Unsupported(f"the shape of `{variable.name}`")
    is_dispersed = variable.kind == "NegativeBinomial"
    limits = _poisson_limits(parsed.parameters["n"], linked, y) if is_dispersed else _UNLIMITED
    return mean, _numbered(logp, limits)


def _poisson_limits(n: Value, p: Curved, y: Array) -> tuple[float, float]:
    """Where the log of a dispersion's slot stops mattering, if the mean does not depend on it.

    Further out, the terms that cancel would have no digits left. Whole numbers are not rounded.
    """
    if not isinstance(n, Monomial) or (odds := logit_of(call("log", p.formula))) is None:
        return _UNLIMITED
    log_mean = _numbered(call("log", curve_of(n)) - odds, _UNLIMITED)
    slopes = (derivative(log_mean.logp, leaf(1 + index)) for index in range(len(log_mean.slots)))
    if any(x.number != 0 for x in slopes) or not np.all(n.live):
        return _UNLIMITED
    _, coefficient, _, power = n.fields()
    large = np.clip(_POISSON_PER_COUNT * np.sum(y + 1.0), *_POISSON_FROM)
    far = math.ceil(np.max(np.log(large / coefficient) / np.abs(power), initial=0))
    return -far if np.all(power < 0) else -math.inf, far if np.all(power > 0) else math.inf


def _predictors(formula: Expression) -> list[Polynomial]:
    return [x.value for x in _ends(formula) if isinstance(x.value, Polynomial)]


def _cutpoints(form: Form) -> Cutpoints:
    values = algebra.exp(form) if isinstance(form, Ratio) else form
    if isinstance(values, Monomial):
        offset, coefficient, slot, power = values.fields()
        is_alike = not any(np.ptp(x) for x in (offset, coefficient, power))
        if is_alike and coefficient.min() > 0 < power.min() and slot.shape[-1] == form.shape[-1]:
            are_additive = isinstance(form, Ratio) and not offset.any() and power.max() == 1
            return Cutpoints(
                np.unique(slot.reshape(-1, slot.shape[-1]), axis=0), bool(are_additive)
            )
    raise Unsupported("cutpoints that are not the elements of a variable")


def _is_plain(formula: Expression) -> bool:
    """Whether it is a product of exponentials, sigmoids, normal CDFs and constants."""
    [(term, _), *others], number = addends(formula)
    factors = term.args if term.op == "product" else [term]
    is_product = all(x.op in ("exp", "constant") for x in factors)
    return is_product and not others and not number and nonlinear.is_monotone(formula)


def _without_constant(mean: Polynomial) -> tuple[Polynomial, Expression]:
    """Such as the log of an exposure."""
    products, constant = [], of(0.0)
    for product in mean.products:
        if any(factor.names for factor in product):
            products.append(product)
        else:
            constant += functools.reduce(np.multiply, (compact(x.offset) for x in product))
    return Polynomial(products), constant


def _ends(formula: Expression) -> list[Expression]:
    return [x for x in nodes([formula]) if not x.args and x.number is None]


def _numbered(logp: Expression, limits: tuple[float, float]) -> Curve:
    """With leaves for its arrays too, so that views of the same kind have equal formulas."""
    slots, constants, numbers = list[Array](), list[Array](), dict[Expression, int]()
    for end in sorted(_ends(logp), key=lambda x: x.is_constant):
        if isinstance(end.value, Polynomial):
            numbers[end] = 0
            continue
        arrays, value = (
            (constants, end.value) if end.is_constant else (slots, compact(end.value.slot))
        )
        place = next((i for i, x in enumerate(arrays) if np.array_equal(x, value)), len(arrays))
        arrays += [value] * (place == len(arrays))
        numbers[end] = 1 + place + len(slots) * end.is_constant

    @functools.cache
    def visit(node: Expression) -> Expression:
        if node in numbers:
            return leaf(numbers[node])
        return Expression(node.op, list(map(visit, node.args)), node.value)

    return Curve(visit(logp), slots, constants, limits)
