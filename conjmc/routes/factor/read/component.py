"""A component as a factor model, and the map from the sampler's arrays to its variables."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from conjmc.errors import Kind, Refused
from conjmc.forms.base import Unsupported
from conjmc.forms.monomial import Monomial
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.hierarchy import HierarchicalPrior
from conjmc.routes.factor.kernels.items import ItemColumns
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import PrecisionPrior
from conjmc.routes.factor.read.filling import Places, build
from conjmc.routes.factor.read.items import gather_items
from conjmc.routes.factor.read.layout import Layout, find_layout
from conjmc.routes.factor.read.near_miss import is_nearly_a_factor_model
from conjmc.routes.factor.read.reading import Reading, read
from conjmc.routes.factor.read.scales import Scales


@dataclass(frozen=True)
class FactorComponent:
    graph: ModelGraph
    reading: Reading
    model: FactorModel
    places: Places
    scales: Scales
    prior: PrecisionPrior
    items: ItemColumns | None  # if any column is not Normal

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
        draws = self.scales.variables(scales[:, 1:])
        free, (_, slot, power) = self.model.normal, places.score_multiplier
        if scores is not None and slot.any():
            scores = scores / scales[:, None, slot] ** power
        factor, slot, power = (x[free] for x in places.multiplier)
        if slot.any():
            factor = factor * scales[:, slot] ** power
        elements = loadings[:, free] / factor
        for name, sources in self._sources.items():
            drawn = scores if name in self.score_names else elements
            if drawn is None:
                continue
            if name in self._score_blocks:
                draws[name] = drawn[..., self._score_blocks[name]]
                continue
            drawn, (start, shape) = drawn.reshape(count, -1), reading.spans[name]
            size = drawn.shape[1]
            is_whole = len(sources) == size and np.array_equal(sources, np.arange(size))
            values = drawn if is_whole else drawn.take(sources, axis=1)
            if len(unused := np.flatnonzero(sources < 0)):  # no data bears on these
                mean, sd = reading.prior_of(start + unused)
                values[:, unused] = rng.normal(mean, sd.factor * scales[:, sd.slot] ** sd.power)
            draws[name] = values.reshape(count, *shape)
        means = {name: self._mean(name, draws) for name in reading.means if name in draws}
        return draws | {name: draws[name] + mean for name, mean in means.items()}

    def _mean(self, name: str, differences: Mapping[str, Array]) -> Array:
        """A variable's unknown prior mean, given the others' differences from their own."""

        def value(factor: Monomial) -> Array:
            offset, coefficient, slot, _ = factor.fields()
            slot = slot.reshape((1,) * (len(factor.shape) - slot.ndim) + slot.shape)
            elements = np.zeros((count, *slot.shape))
            for owner in factor.names:
                mask, positions = self.reading.find(owner, slot)
                elements[:, mask] = differences[owner].reshape(count, -1)[:, positions]
            return np.asarray(offset + coefficient * elements)

        count, products = len(differences[name]), self.reading.means[name].products
        return np.asarray(sum(math.prod(map(value, product)) for product in products))

    def log_correction(self, tau: Array, scores: Array) -> float:
        """The sampler's log density less PyMC's, at one state, up to a constant.

        The sampler has log precisions, loadings with their multipliers in, a score for every row
        and component, and no element that no data bears on.
        """
        reading, places = self.reading, self.places
        logs = np.log(tau) / places.exponents
        correction = self.scales.log_jacobian(np.exp(logs[1:]))
        multipliers = places.multiplier, places.score_multiplier
        for (_, slot, power), mask in zip(
            multipliers, (self.model.normal, places.scores > 0), strict=True
        ):
            correction -= np.sum(power * logs[slot] * mask)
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
        for slots in (self.places.scores.ravel(), self.places.loadings[self.model.normal]):
            place[slots] = np.arange(len(slots), dtype=np.int32)
        spans = ((name, *self.reading.spans[name]) for name in self.reading.priors)
        return {name: place[start : start + math.prod(shape)] for name, start, shape in spans}

    @functools.cached_property
    def _score_blocks(self) -> dict[str, slice]:
        """The components of each variable that is some adjacent ones, and so needs no copy."""
        blocks, slots = {}, self.places.scores
        for name in self.score_names:
            start, shape = self.reading.spans[name]
            if len(shape) == 2:
                block = slice(first := int(np.argmax(slots[0] == start)), first + shape[1])
                if np.array_equal(
                    slots[:, block], start + np.arange(math.prod(shape)).reshape(shape)
                ):
                    blocks[name] = block
        return blocks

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
        scales, draws = (
            np.hstack([np.ones((count, 1)), self.scales.slots(draws, count)]),
            dict(draws),
        )
        for name in (name for name in reading.means if name not in self.score_names):
            draws[name] = draws[name] - self._mean(name, draws)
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
        try:
            return _either_way(graph, reading, sharing=False)
        except Unsupported:
            return _either_way(graph, reading, sharing=True)
    except (Unsupported, NotImplementedError) as error:
        names = [variable.name for variable in graph.free]
        if not is_nearly_a_factor_model(graph):
            raise Refused(names, "The model is not linear in its Normal variables") from None
        cause = str(error) or "a mean or scale of this form"
        reason = f"This is nearly a factor model, but the sampler for those cannot take {cause}"
        raise Refused(names, reason, kind=Kind.UNSUPPORTED) from None


def _either_way(graph: ModelGraph, reading: Reading, sharing: bool) -> FactorComponent:
    layout = functools.cache(lambda side: find_layout(reading, side, sharing))
    # The longer side is tried first as the scores, since a sweep does not grow with that one.
    longer = int(layout(0).counts[1] > layout(0).counts[0])
    try:
        return _part(graph, reading, layout(longer), longer)
    except Unsupported as error:
        try:
            return _part(graph, reading, layout(1 - longer), 1 - longer)
        except Unsupported:
            raise error from None


def _part(graph: ModelGraph, reading: Reading, layout: Layout, side: int) -> FactorComponent:
    model, places = build(reading, layout, side)
    items = gather_items(reading, layout, side, model.table)
    if flat := [name for name, (_, sd) in reading.priors.items() if np.isinf(sd.factor).any()]:
        _check_flat_priors(reading, model, items, flat)
    scales, held = Scales(graph, reading), model.diagonal.unknowns if model.diagonal else ()
    prior = scales.prior(
        places.exponents[1:], np.array(items.auxiliary.places if items else held, dtype=int)
    )
    if items:
        _check_items(model, prior, items)
    part = FactorComponent(graph, reading, model, places, scales, prior, items)
    for name, mean in reading.means.items():
        if not mean.names <= reading.priors.keys() - part.score_names:
            raise Unsupported(f"a prior mean of `{name}` that depends on scores or scales")
    return part


def _check_items(model: FactorModel, prior: PrecisionPrior, items: ItemColumns) -> None:
    if model.diagonal:
        raise Unsupported("positive loadings, unless the data is Normal")
    parents = prior.parents if isinstance(prior, HierarchicalPrior) else ()
    if (
        model.n_terms[items.auxiliary.places].any()
        or np.isin(parents, items.auxiliary.places).any()
    ):
        raise Unsupported("a cutpoint or dispersion that something else depends on")


def _check_flat_priors(
    reading: Reading, model: FactorModel, items: ItemColumns | None, names: list[str]
) -> None:
    """A Flat prior is safe on the one offset of a normal column that has data."""
    flat = model.normal & (model.loading_prior.factor == 0)
    declared = sum(math.prod(reading.spans[name][1]) for name in names)
    are_offsets = not flat[:, : model.latent].any() and flat.sum(1).max() <= 1
    are_offsets &= declared == 1 or not np.any(flat & ~model.free)
    if (items and flat[items.columns].any()) or not are_offsets or flat.sum() != declared:
        raise Unsupported("a Flat prior on anything but an offset")
