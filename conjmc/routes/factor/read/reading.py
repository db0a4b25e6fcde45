"""Reads a component as normal terms, whose means are polynomials in normal variables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pytensor.scalar import Exp

from conjmc.eliminate import inputs
from conjmc.eliminate.elimination import naming
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.forms import algebra
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Form, Opaque, Unsupported
from conjmc.forms.linked import Linked
from conjmc.forms.monomial import Monomial
from conjmc.forms.polynomial import Polynomial
from conjmc.graph.density.coordinates import shape_of_variable
from conjmc.graph.density.transforms import is_positive
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.rules import FormReader
from conjmc.graph.walk import nodes_between
from conjmc.numerics.arrays import Array, Shape, compact
from conjmc.routes.factor.read.recentring import Recentred, find_recentred

_NORMALS = ("Normal", "MvNormal", "Flat")
_COUNTS = ("Bernoulli", "Binomial", "Categorical", "Multinomial")


class Sd(NamedTuple):
    """The standard deviation `factor * x[slot] ** power`, where x[0] = 1."""

    factor: Array
    slot: Array
    power: Array


@dataclass(frozen=True)
class View:
    """One observed variable; or one level of it, with its counts and its logits."""

    values: Array
    mean: Polynomial
    noise: Sd


@dataclass(frozen=True)
class Question:
    """A categorical variable: the views of its levels, and the counts of one with no logit."""

    views: range
    reference: Array | None


@dataclass(frozen=True)
class Reading:
    """A component's priors and data, in terms of numbered elements.

    Every element of a free variable has a number, its slot. The scales come first, from 1 on.
    The slot of a scale that may be negative, such as a log sd, holds its exponential. The slots
    of one that is `recentred` hold an expression in it, and those of a normal variable with one of
    the unknown `means` hold its difference from that.
    """

    spans: Mapping[str, tuple[int, Shape]]
    scales: list[Variable]
    logged: frozenset[str]
    priors: Mapping[str, tuple[Array, Sd]]
    recentred: Mapping[str, Recentred]
    means: Mapping[str, Polynomial]
    views: list[View]
    questions: list[Question]

    @property
    def first_normal(self) -> int:
        return 1 + sum(math.prod(self.spans[variable.name][1]) for variable in self.scales)

    @property
    def size(self) -> int:
        return 1 + sum(math.prod(shape) for _, shape in self.spans.values())

    def find(self, name: str, slots: Array) -> tuple[Array, Array]:
        """Which of the slots are this variable's, and their flat positions in it."""
        start, shape = self.spans[name]
        mask = (slots >= start) & (slots < start + math.prod(shape))
        return mask, slots[mask] - start

    def prior_of(self, slots: Array) -> tuple[Array, Sd]:
        """The prior means and standard deviations of these normal elements."""
        fields = np.zeros((4, *slots.shape))
        for name, (mean, sd) in self.priors.items():
            (mask, positions), shape = self.find(name, slots), self.spans[name][1] or (1,)
            places = np.unravel_index(positions, shape)
            fields[:, mask] = [np.broadcast_to(x, shape)[places] for x in (mean, *sd)]
        return fields[0], Sd(fields[1], fields[2].astype(int), fields[3])


def read(graph: ModelGraph) -> Reading:
    """Raises `Unsupported`, with the cause, for anything else."""
    variables = graph.variables.values()
    for name in graph.potentials:
        raise Unsupported(f"the Potential `{name}`")
    for variable in (v for v in variables if v.obstacle or v.node is None):
        raise Unsupported(f"`{variable.name}`, which {variable.obstacle or 'has gaps in vectors'}")
    sds = [x for v in variables for name, x in v.parameters.items() if name not in ("mu", "p")]
    in_sds = free_ancestors(graph, sds)
    scales = _scales(graph, in_sds)

    logged = frozenset(v.name for v in scales if not is_positive(v.symbol))
    shapes: dict[str, Shape] = {}
    for variable in graph.free:
        shapes[variable.name] = shape_of_variable(graph, variable, shapes)
    spans, leaves, start = {}, dict[str, Value](), 1
    for variable in sorted(graph.free, key=lambda v: v not in scales):
        name, shape = variable.name, shapes[variable.name]
        slots = np.arange(start, start + math.prod(shape), dtype=np.int32).reshape(shape)
        leaf = Monomial.of_slots(name, slots)
        if variable in scales:
            leaves[name] = algebra.log(leaf) if name in logged else leaf
        else:
            leaves[name] = Polynomial.of(leaf)
        spans[name], start = (start, shape), start + slots.size
    bound = 1 + sum(math.prod(shapes[v.name]) for v in scales)
    generic = np.random.default_rng(0).uniform(0.1, 0.9, (2, bound))
    reader = FormReader(graph.known(leaves), graph.observations, lambda: generic)
    if recentred := find_recentred(graph, {v.name: leaves[v.name] for v in scales}, logged, reader):
        hidden = {name: Opaque(frozenset([name]), "", shapes[name]) for name in recentred}
        known = graph.known(leaves | hidden) | {x.symbol: leaves[n] for n, x in recentred.items()}
        reader = FormReader(known, graph.observations, lambda: generic)

    priors, means, views, questions = {}, {}, list[View](), []
    for variable in variables:
        with naming(variable):
            parsed = ParsedVariable.of(graph, variable, reader)
            inputs.check_parameters(parsed)
            if variable.observed and variable.kind in _COUNTS:
                levels, reference = _levels(parsed)
                questions.append(Question(range(len(views), len(views) + len(levels)), reference))
                views += levels
            elif variable.observed:
                views.append(_view(parsed))
            elif variable not in scales:
                mean = parsed.parameters.get("mu", np.zeros(()))
                if isinstance(mean, Form):
                    means[variable.name] = _as_mean(parsed, mean, shapes[variable.name])
                    reader.define(variable.symbol, algebra.add(leaves[variable.name], mean))
                    mean = np.zeros(())
                priors[variable.name] = compact(mean), _sd(parsed)
    if questions and sum(len(question.views) for question in questions) < len(views):
        raise Unsupported("both normal and categorical data")
    return Reading(spans, scales, logged, priors, recentred, means, views, questions)


def _scales(graph: ModelGraph, in_sds: set[str]) -> list[Variable]:
    """All but the normal variables that the means are linear in."""
    means = [v.parameters["mu"] for v in graph.observed if v.kind in _NORMALS]
    nodes = nodes_between(graph.symbols, means)
    exponents = [node.inputs[0] for node in nodes if isinstance(core_op(node.op), Exp)]
    names = in_sds | free_ancestors(graph, exponents)
    for variable in reversed(graph.free):
        if variable.kind not in _NORMALS or variable.name in names:
            names |= {variable.name, *variable.parents}
    scales = [v for v in graph.free if v.name in names]
    for variable in (v for v in scales if v.discrete or v.support_ndim):
        raise Unsupported(f"the {variable.label} prior of `{variable.name}`")
    return scales


def _view(parsed: ParsedVariable) -> View:
    if parsed.variable.kind not in ("Normal", "MvNormal"):
        raise Unsupported(f"the {parsed.variable.label} likelihood of `{parsed.variable.name}`")
    values = _data(parsed)
    return View(values, _as_mean(parsed, parsed.parameters["mu"], values.shape), _sd(parsed))


def _levels(parsed: ParsedVariable) -> tuple[list[View], Array | None]:
    kind, values, p = parsed.variable.kind, _data(parsed), parsed.parameters["p"]
    if not isinstance(p, Linked) or isinstance(parsed.parameters.get("n"), Form):
        raise Unsupported(f"the link of `{parsed.variable.name}`")
    unit = Sd(np.ones(()), np.zeros((), dtype=int), np.zeros(()))
    if kind in ("Bernoulli", "Binomial"):
        if p.level is not None:
            raise Unsupported(f"the link of `{parsed.variable.name}`")
        failures = np.broadcast_to(parsed.constants.get("n", 1) - values, values.shape)
        mean = _as_mean(parsed, p.logits[0], values.shape)
        return [View(values.astype(float), mean, unit)], failures
    views, reference = [], None
    for level, logit in enumerate(p.by_level()):
        counts = (values == level if kind == "Categorical" else values[..., level]).astype(float)
        if reference is None and not logit.live_products():
            reference = counts
        else:
            views.append(View(counts, _as_mean(parsed, logit, counts.shape), unit))
    return views, reference


def _data(parsed: ParsedVariable) -> Array:
    variable = parsed.variable
    if variable.value is not parsed.graph.observations[variable.symbol]:
        raise Unsupported(f"the gaps within the vectors of `{variable.name}`")
    values = parsed.graph.observed_value(variable)
    inputs.check_data(parsed, values, partial=False)
    return values


def _as_mean(parsed: ParsedVariable, value: Value, shape: Shape) -> Polynomial:
    mean = algebra.as_polynomial(value)
    if np.broadcast_shapes(shape, mean.shape) != shape:
        raise Unsupported(f"the shape of `{parsed.variable.name}`")
    for part in (part for product in mean.products for part in product):
        if not all(np.isfinite(compact(x)).all() for x in (part.offset, part.coefficient)):
            if parsed.variable.kind in _COUNTS:
                raise Unsupported("logits that are not finite")
            raise ValueError("invalid `mu`: it is not finite")
    return Polynomial(mean.live_products() or mean.products[:1]).broadcast(shape)


def _sd(parsed: ParsedVariable) -> Sd:
    sigma: Value = parsed.parameters.get("sigma", np.asarray(np.inf))
    if (cov := parsed.parameters.get("cov")) is not None:
        if np.any(algebra.as_monomial(cov).as_product()[0] * (1 - np.eye(shape_of(cov)[-1]))):
            raise Unsupported(f"correlations in `{parsed.variable.name}`")
        variances = algebra.rearranged(cov, lambda x: np.diagonal(x, axis1=-2, axis2=-1))
        sigma = algebra.power(variances, 0.5)
    sd = Sd(*algebra.as_monomial(sigma).as_product())
    if not np.all(sd.factor > 0):
        raise ValueError("invalid `sigma`: it is not positive")
    return Sd(sd.factor, sd.slot, np.where(sd.slot.any(), sd.power, 0))
