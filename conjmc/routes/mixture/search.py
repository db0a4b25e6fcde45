"""A mixture's starts and trial runs, for the search in `trials`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy

from conjmc.mcmc.trials import Found
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.clustering import RARE, USUAL, Clustering
from conjmc.routes.mixture.shrinking import is_lost, is_shrinking
from conjmc.routes.mixture.starts import Starts
from conjmc.routes.mixture.sweep import MixtureState, MixtureSweep

_WATCHED_ROWS = 200
_SCOUT_SWEEPS, _PROBE_SWEEPS = 12, 6
_FEW_LABELS, _FEW_MEMBERS = 30, 6  # which make for many small modes; and of a small component
_RIVAL, _SMALL_RIVAL = 10.0, 7.0  # this much less log mass
_APART = 8.0  # standard deviations, of a single draw


class Watch:
    """The log densities of some rows, which tell modes apart and which no relabelling changes."""

    def __init__(
        self, sweep: MixtureSweep, rng: np.random.Generator, rows: Array | None = None
    ) -> None:
        labelling, self._sweep = sweep.labelling, sweep
        self.rows = (
            np.sort(rng.permutation(labelling.rows)[:_WATCHED_ROWS]) if rows is None else rows
        )
        self._design = labelling.design(self.rows)

    def __call__(self, coefficients: Array) -> Array:
        return self._sweep.labelling.log_densities(coefficients, self._design)


class MixtureExplorer:
    bias = 1.0  # modes differ in how many relabellings they have

    def __init__(
        self,
        sweep: MixtureSweep,
        invariants: Callable[[Array], Array],
        given: Sequence[Mapping[str, Array]],
        rng: np.random.Generator,
    ) -> None:
        """The `invariants` tell labellings apart that no known symmetry makes equal."""
        self._invariants = invariants
        self._sweep, self._given, self._rng = replace(sweep, relabelling=0.4), given, rng
        self._starts, self._watch = Starts(sweep, rng), Watch(sweep, rng)
        self._made: list[list[MixtureState]] = []

    def starts(self, chain: int, first: bool) -> list[MixtureState]:
        """Those of all the chains are made at once."""
        if not chain:
            given = [x for x in self._given if first and x]
            count = len(USUAL) * len(self._given)
            state = self._starts.fitted(self._starts.sums(count + len(given)), given)
            each, extra = np.split(np.arange(count), len(self._given)), iter(range(count, 2**31))
            self._made = [
                [state.take(np.array([i])) for i in (*own, *([next(extra)] if first and x else []))]
                for own, x in zip(each, self._given, strict=True)
            ]
        return [replace(x, chain=np.array([chain])) for x in self._made[chain]]

    def has_modes(self, found: Found[MixtureState]) -> bool:
        """Whether there may be mass in a second mode that is more than a relabelling.

        Rarer starts are tried briefly. A trial may also have left a mode with a small component.
        """
        sweep, least = replace(self._sweep, measured=True), found.log_mass - _RIVAL
        if len(sweep.labelling.row_of) <= _FEW_LABELS:
            return True
        if found.next_log_mass(slice(len(self._watch.rows))) > least:
            return True
        state, _ = sweep.step(self._fresh(len(RARE), RARE), self._rng)
        state = state.take(~is_shrinking(sweep, state))
        state = self._elsewhere(state, found, least - 2 * _RIVAL, 0)
        if not state.count:
            return False
        logits = sweep.labelling.all_logits(sweep.coefficients(state))
        is_small = scipy.special.softmax(logits, axis=0).sum(1).min(0) < _FEW_MEMBERS
        if np.any(is_small & (self._log_mass(state) > found.log_mass - _SMALL_RIVAL)):
            return True
        state = state.take(~is_small)
        for _ in range(_PROBE_SWEEPS):
            if not (state := self._elsewhere(state, found, -np.inf, _APART)).count:
                return False
            state, _ = sweep.step(state, self._rng)
        return self._elsewhere(state, found, least, _APART).count > 0

    def scouts(self, count: int) -> MixtureState:
        """So many new starts for each chain, and the same a few sweeps on."""
        state = first = self._fresh(count, (*RARE, *USUAL))
        for _ in range(_SCOUT_SWEEPS):
            state, _ = self._sweep.tuning_step(state, self._rng)
        return first.joined([state])

    def run(
        self, states: Sequence[MixtureState], gaps: Sequence[int]
    ) -> tuple[list[MixtureState], Array, Array]:
        sweep, rng, state = self._sweep, self._rng, states[0].joined(states[1:])
        measuring, masses, quantities = replace(sweep, measured=True), [], []
        for record, gap in enumerate(gaps):
            for left in reversed(range(gap)):
                if not record and left % 6 == 3 and len(state.remainder.points):
                    state = sweep.with_new_labels(sweep.given_labels(state, rng, climb=True), rng)
                state, _ = (sweep if left else measuring).tuning_step(state, rng)
            masses.append(self._log_mass(state))
            stable = np.arcsinh(self._invariants(state.values))
            quantities.append(np.vstack([self._watch(sweep.coefficients(state)), stable]))
        log_masses = np.where(is_lost(sweep, state), np.nan, masses).T
        ends = [state.take(np.array([i])) for i in range(len(states))]
        return ends, log_masses, np.moveaxis(np.array(quantities), 2, 0)

    def _elsewhere(
        self, state: MixtureState, found: Found[MixtureState], log_mass: float, gap: float
    ) -> MixtureState:
        """The columns with more than this log mass that are so far from the best run."""
        if not state.count:
            return state
        distances = found.distances(self._watch(self._sweep.coefficients(state)).T)
        return state.take((self._log_mass(state) > log_mass) & (distances >= gap))

    def _fresh(self, count: int, kinds: Sequence[Clustering]) -> MixtureState:
        chain = np.repeat(np.arange(len(self._given)), count)
        return replace(self._starts.fitted(self._starts.sums(len(chain), kinds)), chain=chain)

    def _log_mass(self, state: MixtureState) -> Array:
        log_prior = self._sweep.log_prior(state.values, state.remainder)
        return np.asarray(state.log_likelihood + log_prior + state.entropy)
