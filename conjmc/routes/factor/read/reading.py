"""Reads a part's densities as normal terms, whose means are polynomials in normal variables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from conjmc.eliminate import inputs
from conjmc.eliminate.elimination import naming
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.forms import algebra
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Form, Unsupported
from conjmc.forms.linked import Linked
from conjmc.forms.monomial import Monomial
from conjmc.forms.polynomial import Polynomial
from conjmc.graph.density.coordinates import shape_of_variable
from conjmc.graph.density.transforms import is_positive
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.rules import FormReader
from conjmc.numerics.arrays import Array, Shape, compact

_NORMALS = ("Normal", "MvNormal", "Flat")
_COUNTS = ("Bernoulli", "Binomial", "Categorical", "Multinomial")


@dataclass(frozen=True)
class Spread:
    """The standard deviation `factor * x[slot] ** power`, where x[0] = 1."""

    factor: Array
    slot: Array
    power: Array

    def fields(self) -> tuple[Array, Array, Array]:
        return self.factor, self.slot, self.power


@dataclass(frozen=True)
class View:
    """One observed variable; or one level of it, with its counts and its logits."""

    values: Array
    mean: Polynomial
    noise: Spread


@dataclass(frozen=True)
class Question:
    """A categorical variable: the views of its levels, and the counts of one with no logit."""

    views: range
    reference: Array | None


@dataclass(frozen=True)
class Reading:
    """Every element of a free variable has a slot. The scales come first, from 1 on.

    The slot of a scale that may be negative, such as a log sd, holds its exponential.
    """

    spans: Mapping[str, tuple[int, Shape]]
    scales: list[Variable]
    logged: frozenset[str]
    priors: Mapping[str, tuple[Array, Spread]]
    views: list[View]
    questions: list[Question]

    @property
    def first_normal(self) -> int:
        return 1 + sum(math.prod(self.spans[variable.name][1]) for variable in self.scales)

    @property
    def size(self) -> int:
        return 1 + sum(math.prod(shape) for _, shape in self.spans.values())

    def prior_of(self, slots: Array) -> tuple[Array, Spread]:
        """The means and spreads of these normal elements."""
        fields = np.zeros((4, *slots.shape))
        for name, (mean, spread) in self.priors.items():
            start, shape = self.spans[name]
            own = (slots >= start) & (slots < start + math.prod(shape))
            places = np.unravel_index(slots[own] - start, shape or (1,))
            fields[:, own] = [
                np.broadcast_to(x, shape or (1,))[places] for x in (mean, *spread.fields())
            ]
        return fields[0], Spread(fields[1], fields[2].astype(int), fields[3])


def read(graph: ModelGraph) -> Reading:
    """Raises `Unsupported`, with the cause, for anything else."""
    variables = graph.variables.values()
    for name in graph.potentials:
        raise Unsupported(f"the Potential `{name}`")
    for variable in (v for v in variables if v.obstacle or v.node is None):
        raise Unsupported(f"`{variable.name}`, which {variable.obstacle or 'has gaps in vectors'}")
    spreads = [
        symbol
        for v in variables
        for name, symbol in v.parameters.items()
        if name not in ("mu", "p")
    ]
    in_spreads = free_ancestors(graph, spreads)
    scales = [v for v in graph.free if v.kind not in _NORMALS or v.name in in_spreads]
    for variable in (v for v in scales if v.parents or v.discrete or v.support_ndim):
        unknown = " with unknown parameters" if variable.parents else ""
        raise Unsupported(f"the {variable.label} prior of `{variable.name}`{unknown}")

    logged = frozenset(v.name for v in scales if not is_positive(v.symbol))
    shapes: dict[str, Shape] = {}
    for variable in graph.free:
        shapes[variable.name] = shape_of_variable(graph, variable, shapes)
    spans, leaves, start = {}, {}, 1
    for variable in sorted(graph.free, key=lambda v: v not in scales):
        name, size = variable.name, math.prod(shapes[variable.name])
        leaf = Monomial.of_slots(
            name, np.arange(start, start + size, dtype=np.int32).reshape(shapes[name])
        )
        leaves[name] = (
            algebra.log(leaf)
            if name in logged
            else leaf
            if variable in scales
            else Polynomial.of(leaf)
        )
        spans[name], start = (start, shapes[name]), start + size
    bound = 1 + sum(math.prod(shapes[v.name]) for v in scales)
    generic = np.random.default_rng(0).uniform(0.1, 0.9, (2, bound))
    reader = FormReader(graph.known(leaves), graph.observations, lambda: generic)

    priors, views, questions = {}, list[View](), []
    for variable in variables:
        with naming(variable):
            factor = ParsedVariable.of(graph, variable, reader)
            inputs.check_parameters(factor)
            if variable.observed and variable.kind in _COUNTS:
                levels, reference = _levels(factor)
                questions.append(Question(range(len(views), len(views) + len(levels)), reference))
                views += levels
            elif variable.observed:
                views.append(_view(factor))
            elif variable not in scales:
                mean = factor.parameters.get("mu", np.zeros(()))
                if isinstance(mean, Form):
                    raise Unsupported(f"a prior mean of `{variable.name}` that is not fixed")
                priors[variable.name] = compact(mean), _spread(factor)
    if questions and sum(len(question.views) for question in questions) < len(views):
        raise Unsupported("both normal and categorical data")
    return Reading(spans, scales, logged, priors, views, questions)


def _view(factor: ParsedVariable) -> View:
    if factor.variable.kind not in ("Normal", "MvNormal"):
        raise Unsupported(f"the {factor.variable.label} likelihood of `{factor.variable.name}`")
    values = _data(factor)
    return View(values, _as_mean(factor, factor.parameters["mu"], values.shape), _spread(factor))


def _levels(factor: ParsedVariable) -> tuple[list[View], Array | None]:
    kind, values, p = factor.variable.kind, _data(factor), factor.parameters["p"]
    if not isinstance(p, Linked) or isinstance(factor.parameters.get("n"), Form):
        raise Unsupported(f"the link of `{factor.variable.name}`")
    unit = Spread(np.ones(()), np.zeros((), dtype=int), np.zeros(()))
    if kind in ("Bernoulli", "Binomial"):
        if p.level is not None:
            raise Unsupported(f"the link of `{factor.variable.name}`")
        failures = np.broadcast_to(factor.constants.get("n", 1) - values, values.shape)
        return [
            View(values.astype(float), _as_mean(factor, p.logits[0], values.shape), unit)
        ], failures
    views, reference = [], None
    for level, logit in enumerate(p.by_level()):
        counts = (values == level if kind == "Categorical" else values[..., level]).astype(float)
        if reference is None and not logit.live_products():
            reference = counts
        else:
            views.append(View(counts, _as_mean(factor, logit, counts.shape), unit))
    return views, reference


def _data(factor: ParsedVariable) -> Array:
    variable = factor.variable
    if variable.value is not factor.graph.observations[variable.symbol]:
        raise Unsupported(f"the gaps within the vectors of `{variable.name}`")
    values = factor.graph.observed_value(variable)
    inputs.check_data(factor, values, partial=False)
    return values


def _as_mean(factor: ParsedVariable, value: Value, shape: Shape) -> Polynomial:
    mean = algebra.as_polynomial(value)
    if np.broadcast_shapes(shape, mean.shape) != shape:
        raise Unsupported(f"the shape of `{factor.variable.name}`")
    for part in (part for product in mean.products for part in product):
        if not all(np.isfinite(compact(x)).all() for x in (part.offset, part.coefficient)):
            if factor.variable.kind in _COUNTS:
                raise Unsupported("logits that are not finite")
            raise ValueError("invalid `mu`: it is not finite")
    return Polynomial(mean.live_products() or mean.products[:1]).broadcast(shape)


def _spread(factor: ParsedVariable) -> Spread:
    sigma: Value = factor.parameters.get("sigma", np.asarray(np.inf))
    if (cov := factor.parameters.get("cov")) is not None:
        if np.any(algebra.as_monomial(cov).as_product()[0] * (1 - np.eye(shape_of(cov)[-1]))):
            raise Unsupported(f"correlations in `{factor.variable.name}`")
        sigma = algebra.power(
            algebra.rearranged(cov, lambda x: np.diagonal(x, axis1=-2, axis2=-1)), 0.5
        )
    spread = Spread(*algebra.as_monomial(sigma).as_product())
    if not np.all(spread.factor > 0):
        raise ValueError("invalid `sigma`: it is not positive")
    return Spread(spread.factor, spread.slot, np.where(spread.slot.any(), spread.power, 0))
