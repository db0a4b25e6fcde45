"""A part of a model as a factor model, and the way from the sampler's arrays to its variables."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm

from conjmc.arrays import Array
from conjmc.errors import Refused, quoted
from conjmc.factors.model import FactorModel
from conjmc.factors.precisions import PrecisionPrior
from conjmc.families.gamma import Gamma
from conjmc.families.priors import PRIORS
from conjmc.forms.base import Unsupported
from conjmc.graph.density import runnable
from conjmc.graph.model import ModelGraph
from conjmc.graph.program import Program
from conjmc.planning.latent.layout import find_layout
from conjmc.planning.latent.reading import Reading, read
from conjmc.planning.latent.tables import Places, build


@dataclass(frozen=True)
class LatentPart:
    graph: ModelGraph
    reading: Reading
    model: FactorModel
    places: Places
    prior: PrecisionPrior

    def owners(self, slots: Array) -> set[str]:
        starts, names = [start for start, _ in self.reading.spans.values()], list(self.reading.spans)
        found = np.bincount(np.searchsorted(starts, slots.ravel(order="K"), side="right"))
        return {names[i] for i in np.flatnonzero(found[1:])}

    def variables(self, loadings: Array, u: Array, scores: Array | None, rng: np.random.Generator) -> dict[str, Array]:
        """The free variables at each of some draws; without `scores`, all but those that hold any."""
        reading, places, count = self.reading, self.places, len(u)
        scales = u ** (1 / places.exponents)
        draws = _scale_values(reading, scales[:, 1:])
        free = self.model.free
        factor, slot, power = (x[free] for x in places.multiplier.fields())
        sources = [(places.loadings[free], loadings[:, free] / (factor * scales[:, slot] ** power))]
        if scores is not None:
            sources.append((places.scores.ravel(), scores.reshape(count, -1)))
        for name in (n for n in reading.priors if scores is not None or n not in self.score_names):
            start, shape = reading.spans[name]
            size = math.prod(shape)
            values, unused = np.empty((count, size)), np.ones(size, dtype=bool)
            for slots, drawn in sources:
                own = np.flatnonzero((slots >= start) & (slots < start + size))
                if len(own):
                    values[:, slots[own] - start], unused[slots[own] - start] = drawn[:, own], False
            draws[name] = values.reshape(count, *shape)
            if unused.any():  # no data bears on these
                mean, spread = reading.prior_of(start + np.flatnonzero(unused))
                values[:, unused] = rng.normal(mean, spread.factor * scales[:, spread.slot] ** spread.power)
        return draws

    @functools.cached_property
    def score_names(self) -> set[str]:
        return self.owners(self.places.scores)

    def arrays(self, draws: Mapping[str, Array]) -> tuple[Array, Array]:
        """The loadings and precisions, from draws of the variables."""
        reading, places = self.reading, self.places
        count = len(next(iter(draws.values())))
        values = [np.exp(draws[v.name]) if v.name in reading.logged else draws[v.name] for v in reading.scales]
        scales = np.hstack([np.ones((count, 1)), *(x.reshape(count, -1) for x in values)])
        elements = np.ones((count, *places.loadings.shape))
        for name in self.owners(places.loadings):
            start, shape = reading.spans[name]
            own = (places.loadings >= start) & (places.loadings < start + math.prod(shape))
            elements[:, own] = draws[name].reshape(count, -1)[:, places.loadings[own] - start]
        factor, slot, power = places.multiplier.fields()
        return elements * factor * scales[:, slot] ** power, scales**places.exponents


def plan_latent(graph: ModelGraph) -> LatentPart:
    """Raises `Refused` if the part is not a factor model that the Gibbs sampler can take."""
    try:
        reading = read(graph)
        layout = find_layout(reading)
        # The longer side is tried first as the scores, since a sweep does not grow with that one.
        longer = int(layout.counts[1] > layout.counts[0])
        try:
            model, places = build(reading, layout, longer)
        except Unsupported:
            model, places = build(reading, layout, 1 - longer)
        if any(np.isinf(s.factor).any() for _, s in reading.priors.values()):
            _check_flat_priors(reading, model, places)
        return LatentPart(graph, reading, model, places, _precision_prior(graph, reading, places.exponents[1:]))
    except (Unsupported, NotImplementedError) as error:
        names = [variable.name for variable in graph.free]
        cause = str(error) or "a mean or scale of another form"
        raise Refused(names, f"The Gibbs sampler for factor models cannot take {cause}") from None


def _check_flat_priors(reading: Reading, model: FactorModel, places: Places) -> None:
    """A Flat prior is safe on the one offset of a column that has data."""
    flat = model.free & (model.loading_prior.factor == 0)
    declared = sum(math.prod(reading.spans[name][1]) for name, (_, s) in reading.priors.items() if np.isinf(s.factor).any())
    if flat[:, : model.latent].any() or flat.sum() != declared or flat.sum(1).max() > 1:
        raise Unsupported("a Flat prior on anything but an offset")


def _scale_values(reading: Reading, scales: Array) -> dict[str, Array]:
    """The scale variables, from their slots."""
    values = {}
    for variable in reading.scales:
        start, shape = reading.spans[variable.name]
        own = scales[:, start - 1 : start - 1 + math.prod(shape)].reshape(len(scales), *shape)
        values[variable.name] = np.log(own) if variable.name in reading.logged else own
    return values


def _precision_prior(graph: ModelGraph, reading: Reading, exponents: Array) -> PrecisionPrior:
    gammas = [_as_gamma(graph, reading, variable.name, exponents) for variable in reading.scales]
    if all(gamma is not None for gamma in gammas):
        shape, rate = (np.concatenate([np.empty(0), *(getattr(g, x).ravel() for g in gammas)]) for x in ("alpha", "beta"))
        return PrecisionPrior(shape, rate, None)

    values = [variable.symbol.type() for variable in reading.scales]
    terms, aliases = runnable(graph, [pm.logp(v.symbol, x, warn_rvs=False) for v, x in zip(reading.scales, values, strict=True)])
    trial = _scale_values(reading, np.ones((1, len(exponents))))
    program = Program(dict(zip(values, trial.values(), strict=True)), terms, graph.data, {**graph.observations, **aliases})
    stretched = np.concatenate([np.full(x.size, name not in reading.logged) for name, x in trial.items()])

    def log_density(logs: Array) -> Array:
        logs = logs / exponents
        terms = program(list(_scale_values(reading, np.exp(logs)).values()), len(logs))
        return np.asarray(np.hstack([x.reshape(len(logs), -1) for x in terms]) + stretched * logs)

    return PrecisionPrior(np.zeros(len(exponents)), np.zeros(len(exponents)), log_density)


def _as_gamma(graph: ModelGraph, reading: Reading, name: str, exponents: Array) -> Gamma | None:
    """The prior of a scale's precision, if that is a Gamma."""
    variable, (start, shape) = graph.variables[name], reading.spans[name]
    if variable.kind not in ("Gamma", "Exponential", "InverseGamma"):
        return None
    parameters = dict(zip(variable.parameters, graph.evaluator()(list(variable.parameters.values())), strict=True))
    prior = PRIORS[variable.kind].build(shape, **parameters)
    assert isinstance(prior, Gamma)
    return prior if np.all(exponents[start - 1 : start - 1 + math.prod(shape)] == (-1 if prior.inverse else 1)) else None
