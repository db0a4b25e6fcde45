"""Starts for the chains: random clusterings of the rows, and parameters that fit them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conjmc.mcmc.kernels.hmc import StepSize
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.gaps import roughly_filled
from conjmc.routes.mixture.labelling import Labelling
from conjmc.routes.mixture.parameters import IMPOSSIBLE, is_possible
from conjmc.routes.mixture.read.features import Feature
from conjmc.routes.mixture.sweep import State, Sweep

_SAMPLED_ROWS, _MOST_STATISTICS = 2000, 200
_LLOYD_STEPS, _FITS, _CLIMBS = 4, 3, 8


class Starts:
    """The rows are clustered by their statistics, whatever the likelihood."""

    def __init__(self, sweep: Sweep, rng: np.random.Generator) -> None:
        self._sweep, self._rng, labelling = sweep, rng, sweep.labelling
        rows = labelling.row_of[chosen := rng.permutation(len(labelling.row_of))[:_SAMPLED_ROWS]]
        self._statistics = labelling.statistics[rows]
        self._scale = len(labelling.row_of) / len(rows)
        fullest = np.argsort(-np.bincount(self._statistics.indices, minlength=labelling.width))
        table = self._statistics[:, fullest[:_MOST_STATISTICS]].toarray()
        if (cells := sweep.parameters.reading.cells) is not None:  # statistics would show the gaps
            table = roughly_filled(cells[chosen])
        self._table = np.nan_to_num(
            (table - table.mean(0)) / (table.std(0) + 1e-12 * np.abs(table).max(0))
        )
        self._possible = _possible(sweep, labelling, rows)

    def sums(self, count: int) -> Array:
        """Each component's sums of the statistics, for so many starts of all kinds."""
        rng, components = self._rng, self._sweep.labelling.components
        labels = np.stack([self._clustering(kind % 4) for kind in range(count)], axis=1)
        scores = (labels == np.arange(components)[:, None, None]) + rng.random(
            (components, 1, count)
        ) / 2
        labels = np.where(self._possible[..., None], scores, -1).argmax(0)
        members = (1.0 * (labels == k) for k in range(components))
        return np.stack([self._statistics.T @ x * self._scale for x in members])

    def fitted(self, sums: Array, given: Sequence[Mapping[str, Array]] = ()) -> State:
        """Parameters for each column of sums. The last few then take what is `given`."""
        sweep, rng, count = self._sweep, self._rng, sums.shape[2]
        parameters = sweep.parameters
        state = self._from_prior(sweep.labelling.feature_weights(sums))
        for _ in range(_CLIMBS if len(state.remainder.points) else _FITS):
            state = replace(sweep, updates=sweep.updates.unordered()).given_labels(
                state, rng, climb=True
            )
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

    def _from_prior(self, weights: Array) -> State:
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
        roots = np.tile(np.eye(coordinates.dimension), (count, 1, 1))
        return State(
            values, remainder, weights, roots, np.zeros(count), np.zeros(count), StepSize(1.5)
        )

    def _clustering(self, kind: int) -> Array:
        """By k-means++ on all the statistics or on a few; with fewer clusters; or at random."""
        rng, table, components = self._rng, self._table, self._sweep.labelling.components
        if kind == 3:
            return rng.choice(components, len(table), p=rng.dirichlet(np.ones(components)))
        if kind:
            table = table * rng.exponential(size=table.shape[1]) ** 2
        count = components if kind < 2 else int(rng.integers((components + 1) // 2, components + 1))
        centres, nearest = [], np.ones(len(table))
        for _ in range(count):
            odds = nearest + 1e-9 * (nearest.mean() + 1e-100)
            centres.append(
                table[np.searchsorted(odds.cumsum(), rng.random() * odds.sum()) % len(table)]
            )
            gaps = np.sum((table - centres[-1]) ** 2, axis=1)
            nearest = np.minimum(nearest, gaps) if centres[1:] else gaps
        means = np.array(centres)
        for _ in range(1 + _LLOYD_STEPS * (kind < 2)):
            labels = np.argmax(2 * table @ means.T - np.sum(means**2, axis=1), axis=1)
            members = labels == np.arange(count)[:, None]
            means = members @ table / np.maximum(members.sum(1, keepdims=True), 1)
        return np.asarray(rng.permutation(components)[labels])


def _possible(sweep: Sweep, labelling: Labelling, rows: Array) -> Array:
    """(component, row): whether the row has any density under it."""
    marks = np.zeros((len(sweep.parameters.kind), 1))
    marks[sweep.parameters.of_kind[Feature.IMPOSSIBLE]] = IMPOSSIBLE
    logits = labelling.logits(labelling.coefficients(marks), labelling.design(rows))
    return np.asarray(is_possible(logits[..., 0]))
