"""A mixture's starts and trial runs, for the search in `trials`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.starts import Starts
from conjmc.routes.mixture.sweep import State, Sweep

_STARTS = 4  # of each chain in a round: one of each kind
_WATCHED_ROWS = 200
_MOST_ROUNDING = 1e-4  # in the log likelihood of a row


class Watch:
    """The log densities of some rows, which tell modes apart and which no relabelling changes."""

    def __init__(self, sweep: Sweep, rng: np.random.Generator, rows: Array | None = None) -> None:
        labelling, self._sweep = sweep.labelling, sweep
        self.rows = (
            np.sort(rng.permutation(labelling.rows)[:_WATCHED_ROWS]) if rows is None else rows
        )
        self._design = labelling.design(self.rows)

    def __call__(self, coefficients: Array) -> Array:
        return self._sweep.labelling.log_densities(coefficients, self._design)


def rounding(sweep: Sweep, state: State) -> Array:
    """In the average row's log likelihood. It is large if a component has shrunk to a point."""
    terms = state.weights * sweep.parameters.features(state.values, state.remainder.givens)
    return np.asarray(np.abs(terms).sum(0) * np.finfo(float).eps / len(sweep.labelling.row_of))


def is_lost(sweep: Sweep, state: State) -> Array:
    return ~((rounding(sweep, state) < _MOST_ROUNDING) & np.isfinite(state.log_likelihood))


class MixtureExplorer:
    bias = 1.0  # modes differ in how many relabellings they have

    def __init__(
        self, sweep: Sweep, given: Sequence[Mapping[str, Array]], rng: np.random.Generator
    ) -> None:
        self._sweep, self._given, self._rng = replace(sweep, relabelling=0.4), given, rng
        self._starts, self._watch = Starts(sweep, rng), Watch(sweep, rng)
        self._made: list[list[State]] = []

    def starts(self, chain: int, first: bool) -> list[State]:
        """Those of all the chains are made at once."""
        if not chain:
            given = [x for x in self._given if first and x]
            count = _STARTS * len(self._given)
            state = self._starts.fitted(self._starts.sums(count + len(given)), given)
            each, extra = np.split(np.arange(count), len(self._given)), iter(range(count, 2**31))
            self._made = [
                [state.take(np.array([i])) for i in (*own, *([next(extra)] if first and x else []))]
                for own, x in zip(each, self._given, strict=True)
            ]
        return self._made[chain]

    def run(self, states: Sequence[State], gaps: Sequence[int]) -> tuple[list[State], Array, Array]:
        sweep, rng, state = self._sweep, self._rng, states[0].joined(states[1:])
        measuring, masses, quantities = replace(sweep, measured=True), [], []
        for record, gap in enumerate(gaps):
            for left in reversed(range(gap)):
                if not record and left % 6 == 3 and len(state.remainder.points):
                    state = sweep.with_new_labels(sweep.given_labels(state, rng, climb=True), rng)
                state, _ = (sweep if left else measuring).tuning_step(state, rng)
            log_prior = sweep.log_prior(state.values, state.remainder)
            masses.append(state.log_likelihood + log_prior + state.entropy)
            quantities.append(self._watch(sweep.coefficients(state)))
        log_masses = np.where(is_lost(sweep, state), np.nan, masses).T
        ends = [state.take(np.array([i])) for i in range(len(states))]
        return ends, log_masses, np.moveaxis(np.array(quantities), 2, 0)
