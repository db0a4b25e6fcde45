"""The distribution of a new observation, with its parameters integrated out."""

import dataclasses
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from conjmc.eliminate import inputs
from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.elimination import naming
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.eliminate.slots import Slots
from conjmc.errors import Kind, NotConjugateError, Refused
from conjmc.families.base import Frozen
from conjmc.families.beta import Beta
from conjmc.families.dirichlet import Dirichlet
from conjmc.families.fixed import FIXED, Piecewise, reshaped
from conjmc.families.gamma import Gamma
from conjmc.families.hurdle import Hurdle
from conjmc.families.likelihoods import GAUSSIAN_LIKELIHOODS, LIKELIHOODS, Likelihood, Role
from conjmc.forms import algebra
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Form, Opaque
from conjmc.forms.scaled import Scaled
from conjmc.forms.tape import Columns
from conjmc.gaussian.block import MixedScales
from conjmc.gaussian.cholesky import TooLarge
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read import hurdles
from conjmc.graph.read.givens import Deferred, Givens
from conjmc.graph.read.rules import FormReader
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, Shape
from conjmc.results import gaussian
from conjmc.routes.component import Point


def given(
    graph: ModelGraph, variable: Variable, closed_form: ClosedForm, remainder: Point
) -> tuple[Frozen, Shape, bool]:
    """The predictive at each value of the remainder, its shape, and if it is of vectors."""
    if is_split(variable):
        halves = hurdles.halves(graph, variable)
        gate, positive = (given(graph, half, closed_form, remainder)[:2] for half in halves)
        return *hurdle(gate, positive, closed_form.lead), False
    try:
        with naming(variable), np.errstate(all="ignore"):
            return _Predictive(graph, variable, closed_form, remainder).distribution()
    except (Refused, MixedScales, TooLarge) as error:
        reason = f"It is too large: it {error}." if isinstance(error, TooLarge) else str(error)
        reason = reason or "Its mean and its noise scale with different variables."
        raise NotConjugateError(
            f"`{variable.name}` has no predictive in closed form. {reason}"
        ) from None


def is_split(variable: Variable) -> bool:
    """Whether it is a hurdle whose predictive is made of those of its halves."""
    return hurdles.is_hurdle(variable) and not variable.discrete


def hurdle(
    gate: tuple[Frozen, Shape], positive: tuple[Frozen, Shape], lead: Shape = ()
) -> tuple[Frozen, Shape]:
    """The predictive from those of two independent halves, whose shapes follow `lead`."""
    shape = np.broadcast_shapes(gate[1], positive[1])

    def stretched(frozen: Frozen, half_shape: Shape) -> Frozen:
        padded = lead + (1,) * (len(shape) - len(half_shape)) + half_shape
        return reshaped(
            frozen, lambda x: np.broadcast_to(x.reshape(padded), lead + shape), lead + half_shape
        )

    return Hurdle(np.asarray(stretched(*gate).mean()), stretched(*positive)), shape


def form_reader(
    graph: ModelGraph, closed_form: ClosedForm, slots: Slots, leaves: Mapping[Symbol, Any]
) -> FormReader:
    """Reads expressions in the variables that have a closed form. The others are opaque."""
    forms = {v.name: closed_form.forms.get(v.name, Opaque(frozenset([v.name]))) for v in graph.free}
    known = {**graph.known(forms), **leaves}
    return FormReader(known, graph.observations, lambda: slots.generic_points)


class _Predictive:
    """Reads the parameters afresh, with their own given values, since the inputs may be new."""

    def __init__(
        self, graph: ModelGraph, variable: Variable, closed_form: ClosedForm, remainder: Point
    ) -> None:
        if variable.distribution is None:
            raise Refused([], f"conjmc cannot read a {variable.label}", kind=Kind.UNSUPPORTED)
        if hurdles.is_hurdle(variable):
            raise Refused([], "conjmc has none for a hurdle of counts", kind=Kind.UNSUPPORTED)
        self._closed_form, self._lead = closed_form, closed_form.lead
        self._kind = variable.kind or ""
        self._cores = dict(zip(variable.parameters, variable.distribution.core_ndims, strict=True))
        self._slots = closed_form.slots.with_columns(Columns(len(closed_form.slots.columns)))
        known = graph.known({name: Batch(x) for name, x in remainder.items()})
        self._evaluate = batch_evaluator(known, math.prod(self._lead), None, graph.observations)

        givens = Givens(graph, {name: x[:1] for name, x in remainder.items()}, self._slots.columns)
        read = form_reader(graph, closed_form, self._slots, givens.leaves)
        factor = ParsedVariable.of(graph, variable, read)
        inputs.check_parameters(factor)
        parameters = {}
        for name, value in factor.parameters.items():
            if isinstance(value, Opaque):
                raise factor.refuse(name, "")
            parameters[name] = givens.cut(value) if isinstance(value, Deferred) else value
        first = operator.itemgetter((0,) * _added_axes(variable) + (...,))
        parameters = {name: algebra.rearranged(x, first) for name, x in parameters.items()}
        self._factor = dataclasses.replace(factor, parameters=parameters)
        self._batch = self._factor.batch_shape()

    def distribution(self) -> tuple[Frozen, Shape, bool]:
        factor, kind = self._factor, self._kind
        shape, vector = self._batch + factor.support_shape()[-1:], factor.variable.support_ndim > 0
        if kind in GAUSSIAN_LIKELIHOODS and kind != "ZeroSumNormal":
            frozen = self._gaussian(shape)
        elif all(self._is_known(value) for value in factor.parameters.values()):
            if kind not in FIXED:
                raise Refused([], f"SciPy has no {factor.variable.label}", kind=Kind.UNSUPPORTED)
            frozen = FIXED[kind](**{name: self._values(name) for name in factor.parameters})
        elif kind in LIKELIHOODS:
            frozen = self._conjugate(LIKELIHOODS[kind])
        else:
            factor.require_constant()
        return reshaped(frozen, np.asarray, self._lead + self._batch), shape, vector

    def _givens(self) -> Array:
        tape, count = self._slots.columns.tape, math.prod(self._lead)
        return tape.run([per_draw(x, count) for x in self._evaluate(tape.sources)], count)

    @staticmethod
    def _is_known(value: Value) -> bool:
        return not (value.base.names if isinstance(value, Scaled) else isinstance(value, Form))

    def _values(self, name: str) -> Array:
        """A parameter that depends on the remainder at most."""
        value = self._factor.parameters[name]
        values = np.asarray(
            value.values(self._givens()) if isinstance(value, Scaled) else value, dtype=float
        )
        core = values.shape[values.ndim - self._cores[name] :]
        return np.broadcast_to(values, self._lead + self._batch + core)

    def _conjugate(self, likelihood: Likelihood) -> Frozen:
        link, others = self._factor.link(likelihood, self._slots)
        parameter = self._factor.parameters[likelihood.parameter]
        shape = self._batch + shape_of(parameter)[len(self._batch) :]
        slot, live = np.broadcast_to(link.slot, shape), link.slot != 0
        first, second = self._hyperparameters(slot)
        first, second = (np.where(link.complement, *x) for x in ((second, first), (first, second)))
        if likelihood.by_category:
            return likelihood.predictive(link.factor * np.where(live, first / (first + second), 1))
        if likelihood.role is Role.SIMPLEX:
            if not (live.all() and np.allclose(link.factor, 1)):
                raise Refused([], "Its probabilities are not a Dirichlet variable as it stands")
            return likelihood.predictive(first, **others)
        givens = self._givens().T[:, np.broadcast_to(link.key, shape)]
        factor = link.factor * givens.reshape(self._lead + shape)
        if likelihood.role is Role.POSITIVE:
            second = second / np.where(live, factor, 1)
        frozen = likelihood.predictive(first, second, **others)
        if live.all():
            return frozen
        constant = np.where(live, 0.5, factor ** (1 / likelihood.exponent(**others)))
        fixed = FIXED[self._kind](**{likelihood.parameter: constant}, **others)
        return Piecewise(live, frozen, fixed)

    def _hyperparameters(self, slot: Array) -> Array:
        """The two of the Beta or Gamma that each slot follows."""
        pairs = {}
        for name in self._slots.owners(slot):
            family = self._closed_form.families[name]
            if isinstance(family, Dirichlet):
                pairs[name] = np.stack([family.a, family.a.sum(-1, keepdims=True) - family.a])
            elif isinstance(family, Beta | Gamma):
                pairs[name] = np.stack([family.alpha, family.beta])
        return self._slots.look_up(slot, pairs, (2, *self._lead))

    def _gaussian(self, shape: Shape) -> Frozen:
        factor, vector = self._factor, self._kind == "MvNormal"
        form, cov = factor.mean(), factor.parameters.get("cov")
        given_cov = isinstance(cov, Scaled) and self._is_known(cov)
        noise = self._values("cov") if given_cov else factor.noise(shape, self._slots)
        mean = gaussian.Mean(form, shape, vector, self._slots.columns, self._givens())
        joint = gaussian.distribution(self._closed_form, mean, noise)
        if not np.isfinite(joint.loc).all():
            raise ValueError("invalid `mu`: it is not finite")
        if self._kind != "LogNormal":
            return joint if vector else joint.elementwise()
        from conjmc.families.extra import log_t

        return log_t(joint.df, np.sqrt(joint.shape[..., 0, 0]), scale=np.exp(joint.loc[..., 0]))


def _added_axes(variable: Variable) -> int:
    """How many leading axes PyMC added to every parameter for broadcasting. They are not rows."""
    assert variable.distribution is not None
    pairs = zip(variable.parameters.values(), variable.distribution.core_ndims, strict=True)
    patterns = [symbol.type.broadcastable[: symbol.type.ndim - core] for symbol, core in pairs]
    added = min(([*pattern, False].index(False) for pattern in patterns), default=0)
    in_order = variable.axes == tuple(sorted(variable.axes))
    return added if in_order or all(map(all, patterns)) else 0
