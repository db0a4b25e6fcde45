"""A factor model's starts and trial runs, for the search in `trials`."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks
from conjmc.routes.factor.kernels.conditionals import Conditionals
from conjmc.routes.factor.kernels.invariants import profiles
from conjmc.routes.factor.kernels.start import Starts, prior_precisions, small_start
from conjmc.routes.factor.kernels.sweep import FactorState
from conjmc.routes.factor.read.component import FactorComponent

_LIGHT_WORK = 10_000
_LIGHT_STARTS, _HEAVY_STARTS = 6, 3  # for each chain, in each round
_BATCH_WORK, _PATH_BATCH_WORK = 2_200_000, 200_000  # of the runs that share each NumPy call
_BIAS_PER_ROW = 0.02  # from taking the scores of categorical data as Gaussian


class FactorExplorer:
    """`sweep` is a Sweep, with its `starts`, or else a HamiltonianSweep."""

    def __init__(
        self,
        part: FactorComponent,
        sweep: Any,
        starts: Starts | None,
        given: Sequence[Mapping[str, Array]],
        rng: np.random.Generator,
    ) -> None:
        self._part, self._sweep, self._starts, self._rng = part, sweep, starts, rng
        names = part.reading.spans.keys()
        self._given = [{name: own[name] for name in own.keys() & names} for own in given]
        self.bias = 0.0 if starts else _BIAS_PER_ROW * part.model.table.rows

    def starts(self, chain: int, first: bool) -> list[FactorState]:
        given = self._given[chain] if first else {}
        with np.errstate(all="ignore"):
            state = self._normal(self._starts, given) if self._starts else self._categorical(given)
        return _split(state)

    def run(
        self, states: Sequence[FactorState], gaps: Sequence[int]
    ) -> tuple[list[FactorState], Array, Array]:
        size = (_BATCH_WORK if self._starts else _PATH_BATCH_WORK) // self._sweep.work
        batches = [states[own] for own in spans(len(states), max(size, 1))]
        joined, rngs = [own[0].joined(own[1:]) for own in batches], self._rng.spawn(len(batches))

        def advance(task: tuple[int, int]) -> tuple[Array, Array]:
            index, sweeps = task
            with np.errstate(all="ignore"):
                for _ in range(sweeps):
                    joined[index] = state = self._sweep(joined[index], rngs[index], True)
                found = profiles(self._part.model, state.loadings, state.u, slice(None))
                return self._sweep.log_mass(state), found.reshape(len(found), -1)

        records = []
        for gap in gaps:
            results = in_chunks(advance, [(index, gap) for index in range(len(joined))])
            records.append([np.concatenate(x) for x in zip(*results, strict=True)])
        masses, quantities = (np.stack(x, axis=1) for x in zip(*records, strict=True))
        return [one for state in joined for one in _split(state)], masses, quantities

    def _normal(self, starts: Starts, given: Mapping[str, Array]) -> Any:
        part, rng = self._part, self._rng
        count = _LIGHT_STARTS if self._sweep.work <= _LIGHT_WORK else _HEAVY_STARTS
        spectral = starts.spectral(rng)
        loadings, u = starts.pivoted(count - 1 + bool(given), spectral[1], rng)
        if not part.score_names.isdisjoint(given):
            whole = Conditionals(part.model, part.model.table)
            scores = part.scores(given, rng.standard_normal(part.places.scores.shape))
            design = whole.with_fixed(scores[None])
            [loadings[0]] = whole.loadings(design, u[0][None], 0 * loadings[0][None])
        if given:
            loadings[0], u[0] = self._at(given, loadings[0], u[0])
        return self._sweep.start(
            np.stack([*loadings, spectral[0]]), np.stack([*u, spectral[1]]), rng
        )

    def _categorical(self, given: Mapping[str, Array]) -> Any:
        part, u = self._part, prior_precisions(self._part.model, self._part.prior)
        points = [
            (*small_start(part.model, u, index > 0, self._rng), u) for index in range(_HEAVY_STARTS)
        ]
        if given:
            loadings, scores = small_start(part.model, u, False, self._rng)
            loadings, own = self._at(given, loadings, u)
            # Scores at random would wear the user's loadings down before they came to fit them.
            points.append((loadings, part.scores(given, 0 * scores), own))
        loadings, scores, u = (np.stack(x) for x in zip(*points, strict=True))
        return self._sweep.start(loadings, u, scores)

    def _at(self, given: Mapping[str, Array], loadings: Array, u: Array) -> tuple[Array, Array]:
        """The user's values in place of these."""
        values = self._part.variables(loadings[None], u[None], None, self._rng)
        [loadings], [u] = self._part.arrays(values | {name: x[None] for name, x in given.items()})
        return loadings, u


def _split(state: FactorState) -> list[FactorState]:
    return [state.map(operator.itemgetter(own)) for own in spans(len(state.u), 1)]
