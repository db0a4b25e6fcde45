"""Starts for the chains: parameters that fit random clusterings of the rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conjmc.families.base import TINY
from conjmc.mcmc.kernels.hmc import StepSize
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.clustering import USUAL, Clustering, cluster
from conjmc.routes.mixture.gaps import roughly_filled
from conjmc.routes.mixture.labelling import Labelling
from conjmc.routes.mixture.parameters import IMPOSSIBLE, is_possible
from conjmc.routes.mixture.read.features import Feature
from conjmc.routes.mixture.sweep import MixtureState, MixtureSweep

_SAMPLED_ROWS, _EXTREME_ROWS, _MOST_STATISTICS = 2000, 8, 200
_FITS, _CLIMBS = 2, 8
_LOGS = np.linspace(-100, 100, 101)  # among which a power's prior has its mode


class Starts:
    """The rows are clustered by their statistics, whatever the likelihood."""

    def __init__(self, sweep: MixtureSweep, rng: np.random.Generator) -> None:
        self._sweep, self._rng, labelling = sweep, rng, sweep.labelling
        count = len(labelling.row_of)
        chosen = rng.permutation(count)[:_SAMPLED_ROWS]
        self._scale = np.full((len(chosen), 1), count / len(chosen))
        if len(chosen) < count:  # outliers may have a component of their own
            sizes = abs(labelling.statistics)
            extremity = (sizes @ (1 / (sizes.sum(0) + TINY)))[labelling.row_of]
            chosen = np.append(chosen, np.argsort(extremity)[-_EXTREME_ROWS:])
            self._scale = np.vstack([self._scale, np.ones((_EXTREME_ROWS, 1))])
        rows = labelling.row_of[chosen]
        self._statistics = labelling.statistics[rows]
        fullest = np.argsort(-np.bincount(self._statistics.indices, minlength=labelling.width))
        table = self._statistics[:, fullest[:_MOST_STATISTICS]].toarray()
        if (cells := sweep.parameters.reading.cells) is not None:  # statistics would show the gaps
            table = roughly_filled(cells[chosen])
        self._table = np.nan_to_num(
            (table - table.mean(0)) / (table.std(0) + 1e-12 * np.abs(table).max(0))
        )
        self._possible = _possible(sweep, labelling, rows)

    def sums(self, count: int, kinds: Sequence[Clustering] = USUAL) -> Array:
        """Each component's sums of the statistics, for so many starts of these kinds in turn."""
        rng, components = self._rng, self._sweep.labelling.components
        in_turn = (kinds[i % len(kinds)] for i in range(count))
        labels = np.stack([cluster(self._table, components, x, rng) for x in in_turn], axis=1)
        scores = (labels == np.arange(components)[:, None, None]) + rng.random(
            (components, 1, count)
        ) / 2
        labels = np.where(self._possible[..., None], scores, -1).argmax(0)
        members = (1.0 * (labels == k) for k in range(components))
        return np.stack([self._statistics.T @ (x * self._scale) for x in members])

    def fitted(self, sums: Array, given: Sequence[Mapping[str, Array]] = ()) -> MixtureState:
        """Parameters for each column of sums. The last few then take what is `given`."""
        sweep, rng, count = self._sweep, self._rng, sums.shape[2]
        parameters = sweep.parameters
        state = self._from_prior(sweep.labelling.feature_weights(sums))
        unordered = replace(sweep, updates=sweep.updates.unordered())
        if len(parameters.centres):  # a draw would be far off where the data's unit is small
            arguments = state.values, state.remainder.givens, state.weights
            gaussian = sweep.updates.gaussian(*arguments)
            means = gaussian.colour(gaussian.centre) + parameters.centres
            state.values[parameters.unknown_places] = means
            unordered.updates.slots(*arguments, rng, False)
        for _ in range(_CLIMBS if len(state.remainder.points) else _FITS):
            state = unordered.given_labels(state, rng, climb=True)
        values = state.values
        for crossing in sweep.crossings:
            values = crossing.action.sorted_by(values, crossing.role)
        for name in sweep.updates.ordered:
            parameters.layout.put(values, {name: np.sort(parameters.layout.of(values, name))})
        for column, start in enumerate(given, count - len(given)):
            some = {
                k: np.asarray(x)[None] for k, x in start.items() if k in parameters.layout.spans
            }
            parameters.layout.put(values[:, column : column + 1], some)
        state = replace(state, values=values, remainder=parameters.remainder_of(values))
        return sweep.with_new_labels(state, rng)

    def _from_prior(self, weights: Array) -> MixtureState:
        parameters, rng, count = self._sweep.parameters, self._rng, weights.shape[1]
        layout, coordinates = parameters.layout, parameters.marginal.coordinates
        points = coordinates.any_point + rng.uniform(-0.5, 0.5, (count, coordinates.dimension))
        remainder, variables, _ = parameters.remainder_at(points)
        values = np.ones((layout.size, count))
        layout.put(values, variables)
        values[parameters.unknown_places] = parameters.centres
        for name in parameters.reading.families:  # precise, so that the first means fit the rows
            prior = parameters.prior_of(name, remainder.givens)
            drawn = (
                prior.draw(rng, 1)[0]
                if name in parameters.reading.varying
                else prior.draw(rng, count)
            )
            is_number = not parameters.marginal.graph.variables[name].support_ndim
            layout.put(values, {name: np.full(drawn.shape, 0.5) if is_number else drawn})
        for name, power in parameters.reading.powers.items():  # a walk from 1 could be long
            logs = _LOGS.reshape(-1, *[1] * len(shape := layout.shapes[name]))
            modes = _LOGS[np.fmax(power.log_prior([logs])[0], -np.inf).argmax(0)]
            layout.put(
                values, {name: np.broadcast_to(np.exp(modes / power.exponent), (count, *shape))}
            )
        roots = np.tile(np.eye(coordinates.dimension), (count, 1, 1))
        zeros, chain = np.zeros(count), np.zeros(count, dtype=int)
        return MixtureState(values, remainder, weights, roots, zeros, zeros, chain, StepSize(1.5))


def _possible(sweep: MixtureSweep, labelling: Labelling, rows: Array) -> Array:
    """(component, row): whether the row has any density under it."""
    marks = np.zeros((len(sweep.parameters.kind), 1))
    marks[sweep.parameters.of_kind[Feature.IMPOSSIBLE]] = IMPOSSIBLE
    logits = labelling.logits(labelling.coefficients(marks), labelling.design(rows))
    return np.asarray(is_possible(logits[..., 0]))
