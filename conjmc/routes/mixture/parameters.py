"""The parameters of a mixture as one vector, with their features and their prior.

Arrays have a last axis of chains.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.eliminate.marginal import Marginal
from conjmc.families.base import TINY
from conjmc.families.beta import Beta
from conjmc.families.stick_breaking import GibbsFamily
from conjmc.graph.evaluate.program import Program
from conjmc.graph.model import ModelGraph
from conjmc.mcmc.kernels.base import ChainsLast
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse, consecutive, spans
from conjmc.routes.mixture.gaps import Gaps
from conjmc.routes.mixture.read.features import Feature, FeatureTable
from conjmc.routes.mixture.read.reading import Reading

IMPOSSIBLE = -1e200
_LEAST_LOG = -745.0  # of a value that has underflowed


class Layout:
    """The continuous variables, ravelled end to end."""

    def __init__(self, graph: ModelGraph, shapes: Mapping[str, Shape]) -> None:
        self.shapes = {variable.name: shapes[variable.name] for variable in graph.free}
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.spans, self.size = dict(zip(self.shapes, consecutive(sizes), strict=True)), sum(sizes)

    def places(self, name: str) -> Array:
        return np.arange(self.spans[name].start, self.spans[name].stop)

    def of(self, values: Array, name: str) -> Array:
        """One variable, with a first axis of chains."""
        return values[self.spans[name]].T.reshape(values.shape[1], *self.shapes[name])

    def split(self, values: Array) -> dict[str, Array]:
        return {name: self.of(values, name) for name in self.shapes}

    def joined(self, variables: Mapping[str, Array]) -> Array:
        values = np.empty((self.size, len(next(iter(variables.values())))))
        self.put(values, {name: variables[name] for name in self.shapes})
        return values

    def put(self, values: Array, variables: Mapping[str, Array]) -> None:
        for name, x in variables.items():
            values[self.spans[name]] = x.reshape(len(x), -1).T


@dataclass(frozen=True)
class Remainder(ChainsLast):
    """What is not conjugate: its unconstrained points, the given values, and its own log prior."""

    points: Array
    givens: Array
    logp: Array


class Parameters:
    """Computes the features of a `FeatureTable`, and the prior, from the variables' values.

    A feature of `Feature.DECAY` is `-u[slot] * scale * x[first] * x[second]`, where `scale` is a
    product of three given values, and x ends with the number 1.
    """

    def __init__(
        self, reading: Reading, marginal: Marginal, table: FeatureTable, layout: Layout
    ) -> None:
        self.reading, self.marginal, self.layout = reading, marginal, layout
        slots, columns = reading.recorder, reading.recorder.columns
        self.fixed = table.fixed[:, None]
        self.kind, self.slot, key, *pair = table.features
        self.of_kind = [slice(*np.searchsorted(self.kind, [k, k + 1])) for k in Feature]

        self._slot_places = np.zeros(len(slots.accepts), dtype=int)
        for name in reading.exponents:
            self._slot_places[slots.span(name)] = layout.places(name)
        self._matrices = [name for name in reading.families if slots.width[slots.span(name)].any()]
        forms = reading.gaussians
        self.unknown_places = np.concatenate([np.empty(0, int), *map(layout.places, forms)])
        offsets = (np.broadcast_to(form.offset, form.shape).ravel() for form in forms.values())
        self.centres = np.concatenate([[], *offsets])[:, None]
        own, unknown = columns.numbered()
        decays = self.of_kind[Feature.DECAY]
        self.first, self.second = (np.append(len(own), unknown)[x[decays]] for x in pair)
        self._keys = [key[decays], *(np.append(0, columns.key)[x[decays]] for x in pair)]
        self._log_keys = [
            key[self.of_kind[k]] for k in (Feature.LOG_GIVEN, Feature.LOG_GIVEN_COMPLEMENT)
        ]
        margins = [x for x in reading.margins if len(x.starts)]
        widths = sorted({x.seen.shape[1] for x in margins})
        self.gaps = [Gaps([x for x in margins if x.seen.shape[1] == width]) for width in widths]
        logged = self.slot[self.of_kind[Feature.LOG]]  # sorted, and with each margin once
        self._margin_logs = [np.searchsorted(logged, x.starts) for x in self.gaps]
        self._fixed_priors = {
            name: prior(None)
            for name, prior in reading.families.items()
            if name not in reading.varying
        }

    def remainder_at(self, points: Array) -> tuple[Remainder, dict[str, Array], Array]:
        """With its variables and its log Jacobian. `points` has a first axis of chains."""
        found = self.marginal.at(points)
        logp = found.log_density - found.log_jacobian
        return Remainder(points.T, found.closed_form.givens, logp), found.values, found.log_jacobian

    def remainder_of(self, values: Array) -> Remainder:
        count = values.shape[1]
        inputs = [self.layout.of(values, x.variable.name) for x in self.marginal.coordinates.axes]
        free = [x.reshape(count, -1) for x in self._forward(inputs, count)] if inputs else []
        return self.remainder_at(np.hstack([np.empty((count, 0)), *free]))[0]

    def givens_of(self, values: Array) -> Array:
        """Even for values that no point has, such as weights that do not sum to 1."""
        inputs = [self.layout.of(values, x.variable.name) for x in self.marginal.coordinates.axes]
        sources = self._sources(inputs, values.shape[1]) if inputs else []
        return self.reading.tape.run(sources, values.shape[1])

    def slots(self, values: Array) -> Array:
        u = self.own_slots(values)
        for gaps in self.gaps:
            gaps.fill(u)
        return u

    def own_slots(self, values: Array) -> Array:
        """Without the margins."""
        u = values.take(self._slot_places, axis=0)
        u[0] = 1
        for name, exponent in self.reading.exponents.items():
            if exponent != 1:
                u[self.reading.recorder.span(name)] **= exponent
        return u

    def unknowns(self, values: Array) -> Array:
        x = np.ones((len(self.centres) + 1, values.shape[1]))
        np.subtract(values.take(self.unknown_places, axis=0), self.centres, out=x[:-1])
        return x

    def scales(self, givens: Array) -> Array | float:
        used = [givens.take(key, axis=0) for key in self._keys if len(givens) > 1 and key.any()]
        return functools.reduce(np.multiply, used) if used else 1.0

    def keyed_scales(self, terms: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The sums of the decays' `terms` for each product of given values, and those products."""
        keys, to_keys = self._by_keys
        return to_keys @ terms, lambda g: g[keys[0]] * g[keys[1]] * g[keys[2]]

    def trial_spans(self, trials: int, chains: int) -> Iterator[slice]:
        """Batches of the remainder's points, with one for each chain, that fit the cache."""
        size = chains * (self.reading.tape.count + self._by_keys[1].shape[0])
        return spans(trials, max(limits.CHUNK_STACK // size, 1))

    def products(self, values: Array) -> Array:
        x = self.unknowns(values)
        return np.asarray(x.take(self.first, axis=0) * x.take(self.second, axis=0))

    def given_logs(self, givens: Array) -> Array:
        """The features of `LOG_GIVEN` and then of `LOG_GIVEN_COMPLEMENT`."""
        plain, complement = (givens.take(key, axis=0) for key in self._log_keys)
        return np.asarray(np.maximum(np.log(np.concatenate([plain, 1 - complement])), _LEAST_LOG))

    def features(self, values: Array, givens: Array) -> Array:
        u, of_kind = self.own_slots(values), self.of_kind
        margins = [gaps.fill(u) for gaps in self.gaps]
        features = u.take(self.slot, axis=0)
        features[of_kind[Feature.DECAY]] *= -self.products(values) * self.scales(givens)
        logs = features[of_kind[Feature.LOG].start : of_kind[Feature.LOG_COMPLEMENT].stop]
        if (complements := features[of_kind[Feature.LOG_COMPLEMENT]]).size:
            np.subtract(1, complements, out=complements)
        np.maximum(np.log(logs), _LEAST_LOG, out=logs)
        for rows, log_dets in zip(self._margin_logs, margins, strict=True):
            logs[rows] = log_dets
        for name in self._matrices:
            matrices, span = self.layout.of(values, name), self.reading.recorder.span(name)
            log_dets = np.linalg.slogdet(matrices).logabsdet.reshape(len(matrices), -1).T
            slot = self.slot[of_kind[Feature.LOG]] - span.start
            rows = np.flatnonzero((slot >= 0) & (slot < span.stop - span.start))
            logs[rows] = log_dets[slot[rows] // matrices.shape[-1] ** 2]
        if (start := of_kind[Feature.LOG_GIVEN].start) < (
            stop := of_kind[Feature.IMPOSSIBLE].start
        ):
            features[start:stop] = self.given_logs(givens)
        features[stop:] = IMPOSSIBLE
        return np.asarray(features)

    def features_of(self, values: Array) -> Array:
        return self.features(values, self.givens_of(values))

    def prior_of(self, name: str, givens: Array) -> GibbsFamily:
        prior = self._fixed_priors.get(name) or self.reading.families[name](givens)
        assert prior is not None
        return prior

    def log_density(self, values: Array, remainder: Remainder, weights: Array) -> Array:
        """The prior, plus the features times their `weights`. With `fixed`, it is the prior."""
        total = remainder.logp + np.sum(weights * self.features(values, remainder.givens), axis=0)
        for name in self.reading.families:
            total += log_density_of(
                self.prior_of(name, remainder.givens), self.layout.of(values, name)
            )
        for name, power in self.reading.powers.items():
            logs = np.log(self.layout.of(values, name))
            terms = power.log_prior([power.exponent * logs])[0] - logs + np.log(abs(power.exponent))
            total += terms.reshape(len(terms), -1).sum(1)
        return np.asarray(total)

    @functools.cached_property
    def _by_keys(self) -> tuple[Array, Sparse]:
        keys, which = np.unique(np.sort(self._keys, axis=0), axis=1, return_inverse=True)
        is_keyed = keys.any(0)  # the rest would only add rounding
        return keys[:, is_keyed], sparse.summing(which, keys.shape[1])[is_keyed]

    def _program(self, outputs: list[object]) -> Program:
        coordinates, graph = self.marginal.coordinates, self.marginal.graph
        trial = {
            graph.variables[k].symbol: x
            for k, x in coordinates.values(coordinates.any_point).items()
        }
        return Program(trial, outputs, graph.data, graph.observations)

    @functools.cached_property
    def _forward(self) -> Program:
        return self._program([axis.forward for axis in self.marginal.coordinates.axes])

    @functools.cached_property
    def _sources(self) -> Program:
        return self._program(self.reading.tape.sources)


def is_possible(logps: Array) -> Array:
    return logps > IMPOSSIBLE * 1e-20


def log_density_of(family: GibbsFamily, values: Array) -> Array:
    """For each of a first axis of values."""
    if isinstance(family, Beta):  # a draw may round to 1
        values = np.where(values == 1, np.nextafter(1, 0), np.where(values == 0, TINY, values))
    terms = family.log_kernel(values) - family.log_normalizer()
    return np.asarray(terms.reshape(len(values), -1).sum(1))
