"""The distribution of a new observation, with its parameters integrated out."""

import math
import operator

import numpy as np

from conjmc.arrays import Array
from conjmc.errors import NotConjugateError, Refused, quoted
from conjmc.families.base import Frozen
from conjmc.families.beta import Beta
from conjmc.families.dirichlet import Dirichlet
from conjmc.families.fixed import FIXED, Piecewise, reshaped
from conjmc.families.gamma import Gamma
from conjmc.families.likelihoods import GAUSSIAN_LIKELIHOODS, LIKELIHOODS, Likelihood, Role
from conjmc.families.vectors import student_t
from conjmc.forms import algebra
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Opaque
from conjmc.gaussian.block import MixedScales
from conjmc.graph.evaluate import evaluator
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.rearrange import same_expression
from conjmc.graph.rules import FormReader
from conjmc.planning import inputs
from conjmc.planning.closed_form import ClosedForm
from conjmc.planning.elimination import naming
from conjmc.planning.factor import Factor
from conjmc.planning.links import Link
from conjmc.results import gaussian


def parts_of(graph: ModelGraph, name: str) -> list[Variable]:
    """The variable, or the two that PyMC splits it into when its data has gaps."""
    if name in graph.variables:
        return [graph.variables[name]]
    halves = [f"{name}_observed", f"{name}_unobserved"]
    if name in graph.deterministics and all(half in graph.variables for half in halves):
        parts = [graph.variables[half] for half in halves]
        return [part for part in parts if part.node]
    observed = quoted(variable.name for variable in graph.variables.values() if variable.observed)
    raise KeyError(f"`{name}` is not a random variable of the model, which observes {observed}")


def of_variable(graph: ModelGraph, closed_form: ClosedForm, name: str) -> Frozen:
    parts = parts_of(graph, name)
    variable = parts[0]
    try:
        with naming(variable), np.errstate(all="ignore"):
            factor = _factor(graph, closed_form, name, parts)
            frozen = _distribution(factor, closed_form)
    except (Refused, MixedScales) as error:
        reason = str(error) or "Its mean and its noise scale with different variables."
        raise NotConjugateError(f"`{name}` has no predictive in closed form. {reason}") from None
    shape = factor.batch_shape()
    if not variable.support_ndim and len(shape) == len(variable.axes) > 1:
        return reshaped(frozen, lambda x: x.transpose(variable.axes), shape)
    return frozen


def _factor(graph: ModelGraph, closed_form: ClosedForm, name: str, parts: list[Variable]) -> Factor:
    leaves = {
        v.name: closed_form.forms.get(v.name, Opaque(frozenset([v.name]))) for v in graph.free
    }
    read = FormReader(
        graph.known(leaves), graph.observations, lambda: closed_form.slots.generic_points
    )
    variable, distribution = parts[0], parts[0].distribution
    if distribution is None:
        raise Refused([], f"conjmc cannot read a {variable.label}")
    inputs.check_parameters(Factor.of(graph, variable, read))
    parameters = {}
    for key, core in zip(distribution.parameters, distribution.core_ndims, strict=True):
        symbols = [part.parameters[key] for part in parts]
        values = read(symbols)
        if isinstance(values[0], Opaque):
            raise Factor(graph, variable, {key: values[0]}).refuse(key, "")
        # Leading axes that PyMC added for broadcasting are not rows.
        batch = symbols[0].type.broadcastable[: symbols[0].type.ndim - core]
        added = [*batch, False].index(False)
        if len(parts) == 1 or (added == len(batch) and same_expression(*symbols)):
            parameters[key] = algebra.rearranged(
                values[0], operator.itemgetter((0,) * added + (...,))
            )
        else:
            parameters[key] = _rejoined(graph, read, name, parts, values, core)
    return Factor(graph, variable, parameters)


def _rejoined(
    graph: ModelGraph,
    read: FormReader,
    name: str,
    parts: list[Variable],
    values: list[Value],
    core: int,
) -> Value:
    """Put a parameter of the observed and the missing rows back in the order of the data."""
    sizes = [int(size[0]) for size in read([part.size for part in parts])]
    support = graph.observed_value(parts[0]).shape[1:]
    numbers = np.split(np.arange(sum(sizes)), sizes[:1])
    known = {
        part.symbol: np.broadcast_to(rows.reshape(-1, *[1] * len(support)), (len(rows), *support))
        for part, rows in zip(parts, numbers, strict=True)
    }
    [order] = evaluator({**graph.data, **known})([graph.deterministics[name]])
    order = order[(..., *[0] * len(support))].astype(int)
    core_shape = shape_of(values[0])[len(shape_of(values[0])) - core :]
    values = [
        algebra.broadcast(x, (size, *core_shape)) for x, size in zip(values, sizes, strict=True)
    ]
    places = np.arange(sum(sizes) * math.prod(core_shape)).reshape(-1, *core_shape)
    return algebra.gather(values, places[order])


def _distribution(factor: Factor, closed_form: ClosedForm) -> Frozen:
    kind = factor.variable.kind or ""
    if kind in GAUSSIAN_LIKELIHOODS and kind != "ZeroSumNormal":
        return _gaussian(factor, closed_form)
    if kind in FIXED and len(factor.constants) == len(factor.parameters):
        return FIXED[kind](**factor.constants)
    if kind not in LIKELIHOODS:
        factor.require_constant()
        raise Refused([], f"SciPy has no {factor.variable.label}")
    likelihood = LIKELIHOODS[kind]
    link, others = factor.link(likelihood, closed_form.slots)
    if likelihood.role is Role.SIMPLEX:
        return _of_simplex(factor, likelihood, link, others, closed_form)
    first, second = _hyperparameters(link, closed_form)
    live = link.slot != 0
    if likelihood.role is Role.POSITIVE:
        second = second / np.where(live, link.factor, 1)
    shape = factor.batch_shape()
    frozen = reshaped(likelihood.predictive(first, second, **others), np.asarray, shape)
    if live.all():
        return frozen
    constant = np.where(live, 0.5, link.factor ** (1 / likelihood.exponent(**others)))
    fixed = reshaped(FIXED[kind](**{likelihood.parameter: constant}, **others), np.asarray, shape)
    return Piecewise(np.broadcast_to(live, shape), frozen, fixed)


def _hyperparameters(link: Link, closed_form: ClosedForm) -> tuple[Array, Array]:
    """Of the Beta or Gamma that each linked element follows."""
    pairs = {}
    for name in closed_form.slots.owners(link.slot):
        family = closed_form.families[name]
        if isinstance(family, Dirichlet):
            pairs[name] = np.stack([family.a, family.a.sum(-1, keepdims=True) - family.a])
        elif isinstance(family, Beta | Gamma):
            pairs[name] = np.stack([family.alpha, family.beta])
    first, second = closed_form.slots.look_up(link.slot, pairs, (2,))
    return np.where(link.complement, second, first), np.where(link.complement, first, second)


def _of_simplex(
    factor: Factor,
    likelihood: Likelihood,
    link: Link,
    others: dict[str, Array],
    closed_form: ClosedForm,
) -> Frozen:
    shape = shape_of(factor.parameters[likelihood.parameter])
    own, rest = _hyperparameters(link, closed_form)
    if likelihood.by_category:
        own = link.factor * np.where(link.slot == 0, 1, own / (own + rest))
    elif not (link.slot.all() and np.allclose(link.factor, 1)):
        raise Refused([], "Its probabilities are not a Dirichlet variable as it stands")
    return likelihood.predictive(np.broadcast_to(own, shape), **others)


def _gaussian(factor: Factor, closed_form: ClosedForm) -> Frozen:
    kind, mean, shape = factor.variable.kind, factor.mean(), factor.batch_shape()
    if kind == "MvNormal":
        shape += shape_of(factor.parameters["cov"])[-1:]
    noise = factor.noise(shape, closed_form.slots)
    joint = gaussian.distribution(closed_form, mean, shape, kind == "MvNormal", noise)
    if not np.isfinite(joint.loc).all():
        raise ValueError("invalid `mu`: it is not finite")
    if kind == "MvNormal":
        return joint
    loc, scale = joint.loc[..., 0], np.sqrt(joint.shape[..., 0, 0])
    if kind == "Normal":
        return student_t(joint.df, loc, scale)
    from conjmc.families.extra import log_t

    return log_t(joint.df, scale, scale=np.exp(loc))
