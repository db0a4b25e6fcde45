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
from conjmc.graph.density.transforms import is_increasing, is_positive
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.ordinal import find_ordinal
from conjmc.graph.walk import nodes_between
from conjmc.numerics.arrays import Array, Shape, compact
from conjmc.routes.factor.read.curves import (
    COUNTS,
    Curve,
    CurveReader,
    Cutpoints,
    plain_logit,
    read_curve,
)
from conjmc.routes.factor.read.recentring import Recentred, find_recentred

_NORMALS = ("Normal", "MvNormal", "Flat")
_LEVELS = ("Categorical", "Multinomial")


class Sd(NamedTuple):
    """The standard deviation `factor * x[slot] ** power`, where x[0] = 1."""

    factor: Array
    slot: Array
    power: Array


_NO_NOISE = Sd(np.ones(()), np.zeros((), dtype=int), np.zeros(()))


@dataclass(frozen=True)
class View:
    """One observed variable with its mean or predictor; or one level of it, with its logits."""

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
    the unknown `means` hold its difference from that. A view is Normal, unless it is in one of the
    `questions` or has one of the `curves`.
    """

    spans: Mapping[str, tuple[int, Shape]]
    scales: list[Variable]
    logged: frozenset[str]
    priors: Mapping[str, tuple[Array, Sd]]
    recentred: Mapping[str, Recentred]
    means: Mapping[str, Polynomial]
    views: list[View]
    questions: list[Question]
    curves: Mapping[int, Curve]
    cutpoints: list[Cutpoints]

    @property
    def is_normal(self) -> bool:
        """Whether all the data is."""
        return not (self.questions or self.curves)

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
    ordinals = {v.name: x for v in variables if v.observed and (x := find_ordinal(graph, v))}
    of_ratings = [symbol for x in ordinals.values() for symbol in (x.cutpoints, x.sigma)]
    in_ratings = free_ancestors(graph, of_ratings)
    for v in (v for v in variables if v.obstacle or v.node is None):
        if not (v.name in in_ratings and is_increasing(v)):
            raise Unsupported(f"`{v.name}`, which {v.obstacle or 'has gaps in vectors'}")
    sds = [x for v in variables for name, x in v.parameters.items() if name not in ("mu", "p")]
    in_sds = free_ancestors(graph, sds) | in_ratings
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
    reader = CurveReader(graph.known(leaves), graph.observations, lambda: generic)
    if recentred := find_recentred(graph, {v.name: leaves[v.name] for v in scales}, logged, reader):
        hidden = {name: Opaque(frozenset([name]), "", shapes[name]) for name in recentred}
        known = graph.known(leaves | hidden) | {x.symbol: leaves[n] for n, x in recentred.items()}
        reader = CurveReader(known, graph.observations, lambda: generic)

    priors, means, views, questions = {}, {}, list[View](), []
    curves, cutpoints = dict[int, Curve](), list[Cutpoints]()
    for variable in variables:
        with naming(variable):
            if (ordinal := ordinals.get(variable.name)) and (own := reader.define_ordinal(ordinal)):
                cutpoints.append(own)
            parsed = ParsedVariable.of(graph, variable, reader)
            inputs.check_parameters(parsed)
            if variable.observed and (levels := _levels(parsed)):
                questions.append(
                    Question(range(len(views), len(views) + len(levels[0])), levels[1])
                )
                views += levels[0]
            elif variable.observed and (variable.kind in COUNTS or ordinal):
                eta, curves[len(views)] = read_curve(parsed, y := _data(parsed))
                views.append(View(y.astype(float), _as_mean(parsed, eta, y.shape), _NO_NOISE))
            elif variable.observed:
                views.append(_view(parsed))
            elif variable not in scales:
                mean = parsed.parameters.get("mu", np.zeros(()))
                if isinstance(mean, Form):
                    means[variable.name] = _as_mean(parsed, mean, shapes[variable.name])
                    reader.define(variable.symbol, algebra.add(leaves[variable.name], mean))
                    mean = np.zeros(())
                priors[variable.name] = compact(mean), _sd(parsed)
    return Reading(
        spans, scales, logged, priors, recentred, means, views, questions, curves, cutpoints
    )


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
    if parsed.variable.kind in _LEVELS:
        raise Unsupported(f"the link of `{parsed.variable.name}`")
    if parsed.variable.kind not in ("Normal", "MvNormal"):
        raise Unsupported(f"the {parsed.variable.label} likelihood of `{parsed.variable.name}`")
    values = _data(parsed)
    return View(values, _as_mean(parsed, parsed.parameters["mu"], values.shape), _sd(parsed))


def _levels(parsed: ParsedVariable) -> tuple[list[View], Array | None] | None:
    """Those of a variable under a sigmoid or a softmax, and the counts of one with no logit."""
    kind, p = parsed.variable.kind, parsed.parameters.get("p")
    if isinstance(parsed.parameters.get("n"), Form):
        return None
    if kind in ("Bernoulli", "Binomial") and (mean := plain_logit(p)):
        values = _data(parsed)
        failures = np.broadcast_to(parsed.constants.get("n", 1) - values, values.shape)
        view = View(values.astype(float), _as_mean(parsed, mean, values.shape), _NO_NOISE)
        return [view], failures
    if kind not in _LEVELS or not isinstance(p, Linked):
        return None
    values = _data(parsed)
    views, reference = [], None
    for level, logit in enumerate(p.by_level()):
        counts = (values == level if kind == "Categorical" else values[..., level]).astype(float)
        if reference is None and not logit.live_products():
            reference = counts
        else:
            views.append(View(counts, _as_mean(parsed, logit, counts.shape), _NO_NOISE))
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
            if parsed.variable.kind not in _NORMALS:
                raise Unsupported("a predictor that is not finite")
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
