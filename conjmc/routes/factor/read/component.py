"""A component as a factor model, and the map from the sampler's arrays to its variables."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pymc.distributions.continuous import TruncatedNormalRV

from conjmc.errors import Kind, Refused
from conjmc.families.gamma import Gamma
from conjmc.families.priors import PRIORS
from conjmc.forms.base import Unsupported
from conjmc.graph.density.logp import runnable
from conjmc.graph.evaluate.program import Program
from conjmc.graph.model import ModelGraph
from conjmc.likelihoods.softmax import Softmax
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import NormalScales, PrecisionPrior
from conjmc.routes.factor.read.filling import Places, build
from conjmc.routes.factor.read.layout import Layout, find_layout
from conjmc.routes.factor.read.near_miss import is_nearly_a_factor_model
from conjmc.routes.factor.read.questions import gather_items
from conjmc.routes.factor.read.reading import Reading, read


@dataclass(frozen=True)
class FactorComponent:
    graph: ModelGraph
    reading: Reading
    model: FactorModel
    places: Places
    prior: PrecisionPrior
    softmax: Softmax | None  # the likelihood, if the data is categorical

    def owners(self, slots: Array) -> set[str]:
        names, starts = list(self.reading.spans), [x for x, _ in self.reading.spans.values()]
        found = np.bincount(np.searchsorted(starts, slots.ravel(order="K"), side="right"))
        return {names[i] for i in np.flatnonzero(found[1:])}

    def variables(
        self, loadings: Array, tau: Array, scores: Array | None, rng: np.random.Generator
    ) -> dict[str, Array]:
        """The free variables at some draws; without `scores`, all but those that hold any."""
        reading, places, count = self.reading, self.places, len(tau)
        scales = tau ** (1 / places.exponents)
        draws = _scale_values(reading, scales[:, 1:])
        free = self.model.free
        factor, slot, power = (x[free] for x in places.multiplier)
        if slot.any():
            factor = factor * scales[:, slot] ** power
        elements = loadings[:, free] / factor
        for name, sources in self._sources.items():
            drawn = scores if name in self.score_names else elements
            if drawn is None:
                continue
            drawn, (start, shape) = drawn.reshape(count, -1), reading.spans[name]
            size = drawn.shape[1]
            is_whole = len(sources) == size and np.array_equal(sources, np.arange(size))
            values = drawn if is_whole else drawn.take(sources, axis=1)
            if len(unused := np.flatnonzero(sources < 0)):  # no data bears on these
                mean, sd = reading.prior_of(start + unused)
                values[:, unused] = rng.normal(mean, sd.factor * scales[:, sd.slot] ** sd.power)
            draws[name] = values.reshape(count, *shape)
        return draws

    def log_correction(self, tau: Array, scores: Array) -> float:
        """The sampler's log density less PyMC's, at one state, up to a constant.

        The sampler has log precisions, loadings with their multipliers in, a score for every row
        and component, and no element that no data bears on.
        """
        reading, places = self.reading, self.places
        logs = np.log(tau) / places.exponents
        by_scale = _by_scale(reading, logs[None, 1:])
        correction = sum(x.sum() for name, x in by_scale.items() if name not in reading.logged)
        correction -= np.sum(places.multiplier.power * logs[places.multiplier.slot])
        for name, sources in self._sources.items():
            _, sd = reading.prior_of(reading.spans[name][0] + np.flatnonzero(sources < 0))
            correction += np.sum(sd.power * logs[sd.slot])
        row, component = np.nonzero(places.scores == 0)
        precision = self.model.score_prior.at(tau[None])[0, component]
        correction += np.sum(np.log(precision) - precision * scores[row, component] ** 2) / 2
        return float(correction)

    @functools.cached_property
    def _sources(self) -> dict[str, Array]:
        """For each normal element, its place among the scores or the free loadings, or -1."""
        place = np.full(self.reading.size, -1, dtype=np.int32)
        for slots in (self.places.scores.ravel(), self.places.loadings[self.model.free]):
            place[slots] = np.arange(len(slots), dtype=np.int32)
        spans = ((name, *self.reading.spans[name]) for name in self.reading.priors)
        return {name: place[start : start + math.prod(shape)] for name, start, shape in spans}

    @functools.cached_property
    def score_names(self) -> set[str]:
        return self.owners(self.places.scores)

    def scores(self, values: Mapping[str, Array], others: Array) -> Array:
        """The scores (n, K) at these values of some variables, with `others` for the rest."""
        scores = others.copy()
        for name in self.score_names & values.keys():
            mask, positions = self.reading.find(name, self.places.scores)
            scores[mask] = values[name].ravel()[positions]
        return scores

    def arrays(self, draws: Mapping[str, Array]) -> tuple[Array, Array]:
        """The loadings and precisions, from draws of the variables."""
        reading, places = self.reading, self.places
        count = len(next(iter(draws.values())))
        values = [
            np.exp(draws[v.name]) if v.name in reading.logged else draws[v.name]
            for v in reading.scales
        ]
        scales = np.hstack([np.ones((count, 1)), *(x.reshape(count, -1) for x in values)])
        elements = np.ones((count, *places.loadings.shape))
        for name in self.owners(places.loadings):
            mask, positions = reading.find(name, places.loadings)
            elements[:, mask] = draws[name].reshape(count, -1)[:, positions]
        factor, slot, power = places.multiplier
        return elements * factor * scales[:, slot] ** power, scales**places.exponents


def read_factor_model(graph: ModelGraph) -> FactorComponent:
    """Raises `Refused` if the component is not a factor model that the Gibbs sampler can take."""
    try:
        reading = read(graph)
        layout = functools.cache(functools.partial(find_layout, reading))
        # The longer side is tried first as the scores, since a sweep does not grow with that one.
        longer = int(layout(0).counts[1] > layout(0).counts[0])
        try:
            return _part(graph, reading, layout(longer), longer)
        except Unsupported:
            return _part(graph, reading, layout(1 - longer), 1 - longer)
    except (Unsupported, NotImplementedError) as error:
        names = [variable.name for variable in graph.free]
        if not is_nearly_a_factor_model(graph):
            raise Refused(names, "The model is not linear in its Normal variables") from None
        cause = str(error) or "a mean or scale of this form"
        reason = f"This is nearly a factor model, but the sampler for those cannot take {cause}"
        raise Refused(names, reason, kind=Kind.UNSUPPORTED) from None


def _part(graph: ModelGraph, reading: Reading, layout: Layout, side: int) -> FactorComponent:
    model, places = build(reading, layout, side)
    if flat := [name for name, (_, sd) in reading.priors.items() if np.isinf(sd.factor).any()]:
        _check_flat_priors(reading, model, flat)
    softmax = gather_items(reading, layout, side, model.table) if reading.questions else None
    prior = _precision_prior(graph, reading, places.exponents[1:])
    return FactorComponent(graph, reading, model, places, prior, softmax)


def _check_flat_priors(reading: Reading, model: FactorModel, names: list[str]) -> None:
    """A Flat prior is safe on the one offset of a normal column that has data."""
    flat = model.free & (model.loading_prior.factor == 0)
    declared = sum(math.prod(reading.spans[name][1]) for name in names)
    are_offsets = not flat[:, : model.latent].any() and flat.sum(1).max() <= 1
    if reading.questions or not are_offsets or flat.sum() != declared:
        raise Unsupported("a Flat prior on anything but an offset")


def _by_scale(reading: Reading, values: Array) -> dict[str, Array]:
    """Split rows that have one value for each scale's slot."""
    spans = ((variable.name, *reading.spans[variable.name]) for variable in reading.scales)
    return {
        name: values[:, start - 1 : start - 1 + math.prod(shape)].reshape(len(values), *shape)
        for name, start, shape in spans
    }


def _scale_values(reading: Reading, scales: Array) -> dict[str, Array]:
    by_name = _by_scale(reading, scales)
    return {name: np.log(x) if name in reading.logged else x for name, x in by_name.items()}


def _precision_prior(graph: ModelGraph, reading: Reading, exponents: Array) -> PrecisionPrior:
    gammas = [_as_gamma(graph, reading, variable.name, exponents) for variable in reading.scales]
    if all(gamma is not None for gamma in gammas):
        shape, rate = (
            np.concatenate([np.empty(0), *(getattr(g, x).ravel() for g in gammas)])
            for x in ("alpha", "beta")
        )
        return PrecisionPrior(shape, rate, None)

    unshaped = np.zeros(len(exponents))
    normals = [_as_normal(graph, reading, variable.name) for variable in reading.scales]
    if len(found := [x for x in normals if x is not None]) == len(normals):
        return PrecisionPrior(unshaped, unshaped, NormalScales(1 / exponents, *np.hstack(found)))

    scales, values = reading.scales, [variable.symbol.type() for variable in reading.scales]
    logps = [pm.logp(v.symbol, x, warn_rvs=False) for v, x in zip(scales, values, strict=True)]
    terms, aliases = runnable(graph, logps)
    trial = _scale_values(reading, np.ones((1, len(exponents))))
    inputs = dict(zip(values, trial.values(), strict=True))
    program = Program(inputs, terms, graph.data, {**graph.observations, **aliases})
    stretched = np.concatenate(
        [np.full(x.size, name not in reading.logged) for name, x in trial.items()]
    )

    def log_density(logs: Array) -> Array:
        shape, logs = logs.shape, logs.reshape(-1, len(exponents)) / exponents
        terms = program(list(_scale_values(reading, np.exp(logs)).values()), len(logs))
        logp = np.hstack([x.reshape(len(logs), -1) for x in terms]) + stretched * logs
        return np.asarray(logp.reshape(shape))

    return PrecisionPrior(unshaped, unshaped, log_density)


def _as_normal(graph: ModelGraph, reading: Reading, name: str) -> Array | None:
    """The mean, sd and bounds (4, elements) of a positive scale's prior, if it is such a one."""
    variable, shape = graph.variables[name], reading.spans[name][1]
    assert variable.node is not None
    op = variable.node.op
    is_normal = variable.kind == "HalfNormal" or type(op) is TruncatedNormalRV
    if name in reading.logged or not is_normal:
        return None
    mean, sd, *bounds = graph.evaluator()(list(op.dist_params(variable.node)))
    fields = mean, sd, *(bounds or (mean, np.inf))
    found = np.array([np.broadcast_to(x, shape).ravel() for x in fields], dtype=float)
    # PyMC's own density is the one to judge invalid parameters.
    is_valid = np.isfinite(found[:2]).all() and np.all((found[1] > 0) & (found[2] < found[3]))
    return found if is_valid else None


def _as_gamma(graph: ModelGraph, reading: Reading, name: str, exponents: Array) -> Gamma | None:
    """The prior of a scale's precision, if that is a Gamma."""
    variable = graph.variables[name]
    if variable.kind not in ("Gamma", "Exponential", "InverseGamma"):
        return None
    values = graph.evaluator()(list(variable.parameters.values()))
    parameters = dict(zip(variable.parameters, values, strict=True))
    prior = PRIORS[variable.kind].build(reading.spans[name][1], **parameters)
    assert isinstance(prior, Gamma)
    powers = _by_scale(reading, exponents[None])[name]
    return prior if np.all(powers == (-1 if prior.inverse else 1)) else None
