"""Draws the conjugate parameters given the labels, which come as the `weights` of the features."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import scipy

from conjmc.families.base import TINY, Message
from conjmc.gaussian.pattern import Pattern
from conjmc.gaussian.whitening import Whitener, Whitening
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture import powers
from conjmc.routes.mixture.parameters import Parameters, log_density_of
from conjmc.routes.mixture.read.features import Feature


class Updates:
    """A draw of the `ordered` variables that is out of order is rejected.

    Each update works in place, and returns the entropy of what it drew from, if asked.
    """

    def __init__(self, parameters: Parameters, ordered: Sequence[str] = ()) -> None:
        self._parameters, self.ordered = parameters, ordered
        decays, count = parameters.of_kind[Feature.DECAY], len(parameters.reading.recorder.accepts)
        kinds = Feature.LOG, Feature.LOG_COMPLEMENT, Feature.DECAY
        self._to_slots = [
            (span := parameters.of_kind[k], sparse.summing(parameters.slot[span], count))
            for k in kinds
        ]
        self._decays, size = decays, len(parameters.centres)
        first, second = parameters.first, parameters.second
        if size:
            cells = np.ones(len(first)), (first, second)
            links = scipy.sparse.csr_array(cells, shape=(size + 1, size + 1))
            self._whitener = Whitener(pattern := Pattern((links + links.T)[:-1, :-1]))
            entries = pattern.entries(first, second)
            self._to_entries = sparse.summing(entries, pattern.stored, 1.0 + (first == second))

    def unordered(self) -> "Updates":
        other = copy.copy(self)
        other.ordered = ()
        return other

    def gaussian(self, values: Array, givens: Array, weights: Array) -> Whitening:
        parameters, decays = self._parameters, self._decays
        precisions = parameters.slots(values).take(parameters.slot[decays], axis=0)
        precisions *= weights[decays] * parameters.scales(givens)
        return self._whitener.factor(self._to_entries @ precisions)

    def gaussians(
        self, values: Array, givens: Array, weights: Array, rng: np.random.Generator
    ) -> Array:
        parameters = self._parameters
        if not len(parameters.centres):
            return np.zeros(values.shape[1])
        gaussian = self.gaussian(values, givens, weights)
        before, noise = values.copy(), rng.standard_normal(gaussian.centre.shape)
        values[parameters.unknown_places] = (
            gaussian.colour(gaussian.centre + noise) + parameters.centres
        )
        values[:, np.isinf(gaussian.condition)] = np.nan
        if names := [name for name in self.ordered if name in parameters.reading.gaussians]:
            np.copyto(values, before, where=~self.in_order(values, names))
        return np.asarray(gaussian.log_volume + len(noise) / 2)

    def messages(
        self, values: Array, givens: Array, weights: Array, rng: np.random.Generator
    ) -> Iterator[tuple[str, Message]]:
        """No term has two slots, so given the rest they are all independent."""
        parameters, count = self._parameters, values.shape[1]
        reading, layout = parameters.reading, parameters.layout
        terms = [weights[span] for span, _ in self._to_slots]
        terms[-1] = terms[-1] * parameters.products(values) * parameters.scales(givens)
        sums = [(to_slots @ x).T for x, (_, to_slots) in zip(terms, self._to_slots, strict=True)]
        for gaps in parameters.gaps:
            gaps.complete(parameters.own_slots(values), sums[0].T, sums[-1].T, rng)
        for name in reading.exponents:
            span, shape = reading.recorder.span(name), (count, *layout.shapes[name])
            log, complement, decay = (x[:, span].reshape(shape) for x in sums)
            if reading.recorder.width[span].any():  # only one triangle was summed
                decay = (decay + decay.mT) / 2
            yield name, Message(log, complement, decay)

    def slots(
        self, values: Array, givens: Array, weights: Array, rng: np.random.Generator, measured: bool
    ) -> Array:
        parameters, count = self._parameters, values.shape[1]
        reading, layout, entropy = parameters.reading, parameters.layout, np.zeros(count)
        for name, message in self.messages(values, givens, weights, rng):
            before, is_ordered = layout.of(values, name), name in self.ordered
            if name in reading.powers:
                drawn = powers.metropolis(reading.powers[name], before, message, is_ordered, rng)
                if measured:
                    sds = drawn / np.sqrt(powers.information(message))
                    entropy += np.log(sds).reshape(count, -1).sum(1)
            else:
                family = parameters.prior_of(name, givens).update(message)
                drawn = family.draw(rng, 1)[0]
                if not reading.recorder.width[reading.recorder.span(name)].any():
                    drawn = np.maximum(drawn, TINY)
                if measured:
                    entropy -= log_density_of(family, drawn)
                if is_ordered:
                    drawn = np.where(np.all(np.diff(drawn) > 0, -1, keepdims=True), drawn, before)
            layout.put(values, {name: drawn})
        return entropy

    def climb_powers(
        self, values: Array, givens: Array, weights: Array, rng: np.random.Generator
    ) -> None:
        layout = self._parameters.layout
        for name, message in list(self.messages(values, givens, weights, rng)):
            if power := self._parameters.reading.powers.get(name):
                layout.put(values, {name: powers.climbed(power, layout.of(values, name), message)})

    def in_order(self, values: Array, names: Sequence[str] | None = None) -> Array:
        holds = np.ones(values.shape[1], dtype=bool)
        for name in self.ordered if names is None else names:
            rises = np.diff(self._parameters.layout.of(values, name)) > 0
            holds &= rises.reshape(len(holds), -1).all(1)
        return holds
