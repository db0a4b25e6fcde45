"""Metropolis-Hastings jumps between a mixture's modes, with the labels summed out.

Gibbs sweeps move one label at a time, so they seldom empty a component, fill one, or share the
clusters out anew. A jump proposes from one of its chain's anchors, chosen uniformly. The way back
is by an anchor that is chosen for how well it explains the present values. A chain has only the
anchors that it found itself, so the chains stay independent evidence.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from conjmc.mcmc.kernels.base import Info, Kernel
from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.anchors import NEGLIGIBLE, Anchors, propose
from conjmc.routes.mixture.labelling import draw_labels
from conjmc.routes.mixture.sweep import MixtureState, MixtureSweep
from conjmc.routes.mixture.symmetry import Action, reordered

_MOST_ANCHORS, _FEWEST_ANCHORS, _PAIRS = 48, 8, 1000  # of a chain; and pairs of their components
_CROWDING = 10.0  # how much log mass a candidate loses for each anchor that already covers it
_HUGE = 1e250


class Matcher:
    """Pairs the components of one chain's anchors with those of any values, the largest first."""

    def __init__(self, anchors: Anchors, alike: Sequence[Action]) -> None:
        sizes = np.abs(anchors.sums) / (np.abs(anchors.sums).sum(0) + 1 / _HUGE)
        self._order = np.argsort(-sizes.sum(1).T, axis=1)
        self._sums = np.take_along_axis(anchors.sums.transpose(2, 0, 1), self._order[..., None], 1)
        self.is_empty, kinds = ~anchors.sums.any(1).T, np.arange(len(sizes))
        self.log_ties = np.zeros(len(self._sums))  # empty components can be paired in any order
        for action in alike:
            kinds[list(action.components)] = action.components[0]
            self.log_ties += scipy.special.gammaln(1 + self.is_empty[:, action.components].sum(1))
        self._barred = np.where(kinds[self._order][..., None] == kinds, 0, -np.inf)
        self._offsets = self.log_ties - anchors.log_evidence

    def __call__(self, coefficients: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """(anchor, chain) log odds, and each component's partner (anchor, component, chain)."""
        count, components, width = self._sums.shape
        flat = np.fmin(np.fmax(coefficients, -_HUGE), _HUGE).transpose(1, 0, 2).reshape(width, -1)
        scores = (self._sums.reshape(-1, width) @ flat).reshape(count, components, components, -1)
        scores += self._barred[..., None]
        free = np.tile(rng.random(scores.shape[2:]) / _HUGE, (count, 1, 1))  # which breaks ties
        total, partners = self._offsets[:, None], np.empty(free.shape, dtype=int)
        for rank, own in enumerate(self._order.T):
            options = scores[:, rank] + free
            partners[np.arange(count), own] = best = options.argmax(1)
            total = total + options.max(1)
            np.put_along_axis(free, best[:, None], -np.inf, 1)
        return np.fmax(total, -np.inf), partners


class Jumps(Kernel[MixtureState]):
    """A jump and then a sweep. The anchors are chosen among the `candidates`."""

    def __init__(
        self,
        sweep: MixtureSweep,
        alike: Sequence[Action],
        candidates: Anchors,
        rng: np.random.Generator,
    ) -> None:
        self._sweep, self._alike, chains = sweep, alike, candidates.state.chain
        self._count = min(max(_PAIRS // len(candidates.sums) ** 2, _FEWEST_ANCHORS), _MOST_ANCHORS)
        own = (np.flatnonzero(chains == chain) for chain in range(chains.max() + 1))
        chosen = [x[self._covering(candidates.take(x), rng)] for x in own]
        self.anchors = candidates.take(np.concatenate(chosen))
        self._matchers = [Matcher(candidates.take(x), alike) for x in chosen]
        self._log_ties = np.concatenate([x.log_ties for x in self._matchers])
        self._is_empty = np.concatenate([x.is_empty for x in self._matchers]).T

    def step(self, state: MixtureState, rng: np.random.Generator) -> tuple[MixtureState, Info]:
        return self._sweep.step(self.jump(state, rng)[0], rng)

    def tuning_step(
        self, state: MixtureState, rng: np.random.Generator
    ) -> tuple[MixtureState, Info]:
        state, jumped = self.jump(state, rng)
        state, info = self._sweep.tuning_step(state, rng)
        return state, {**info, "jumped": 1.0 * jumped}

    def jump(self, state: MixtureState, rng: np.random.Generator) -> tuple[MixtureState, Array]:
        sweep, anchors, first = self._sweep, self.anchors.state, state.chain * self._count
        columns, ahead = np.arange(len(first)), rng.integers(self._count, size=len(first))
        values, remainder, logq = propose(sweep, anchors.take(first + ahead), rng)
        new = replace(state, values=values, remainder=remainder)
        coefficients = sweep.coefficients(new)
        sums, log_likelihood = sweep.labelling.draw_sums(coefficients, rng)
        both = np.concatenate([sweep.coefficients(state), coefficients], axis=2)
        shares, partners = self._matched(both, np.tile(state.chain, 2), rng)
        back = draw_labels(shares[:, columns], rng)

        gain = sweep.log_prior(values, remainder) + log_likelihood - logq
        gain += shares[ahead, len(first) + columns] - self._log_ties[first + ahead]
        # The way back must pair the components as the proposal has them.
        is_paired = partners[ahead, :, len(first) + columns] == np.arange(len(sums))
        gain[~np.all(is_paired.T | self._is_empty[:, first + ahead], axis=0)] = -np.inf

        old = reordered(self._alike, state.values, partners[back, :, columns].T)
        given = old, sweep.remainder_of(old, state)
        gain -= sweep.log_prior(*given) + state.log_likelihood
        gain += propose(sweep, anchors.take(first + back), rng, given)[2]
        gain -= shares[back, columns] - self._log_ties[first + back]

        moves = accepts(gain, rng)
        return replace(
            state,
            values=np.where(moves, values, state.values),
            remainder=remainder.where(moves, state.remainder),
            weights=np.where(moves, sweep.labelling.feature_weights(sums), state.weights),
            log_likelihood=np.where(moves, log_likelihood, state.log_likelihood),
        ), moves

    def _matched(
        self, coefficients: Array, chains: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """As from a `Matcher`, with the odds as shares."""
        odds = np.empty((self._count, len(chains)))
        partners = np.empty((self._count, len(coefficients), len(chains)), dtype=int)
        for chain, matcher in enumerate(self._matchers):
            if len(own := np.flatnonzero(chains == chain)):
                odds[:, own], partners[..., own] = matcher(coefficients[..., own], rng)
        odds -= odds.max(0)
        return odds - np.log(np.exp(odds).sum(0)), partners

    def _covering(self, candidates: Anchors, rng: np.random.Generator) -> Array:
        """In turn, one for a mode that has none, and one for wherever the most mass is."""
        odds, _ = Matcher(candidates, self._alike)(self._sweep.coefficients(candidates.state), rng)
        covers = np.exp(np.fmin(odds - odds.diagonal(), 0))
        gaps = np.fmax(candidates.log_mass - candidates.log_mass.max(), -np.inf)
        merits, chosen = np.where(gaps > -NEGLIGIBLE, gaps, -np.inf), []
        covered = np.zeros(len(merits))
        for turn in range(self._count):
            crowding = 2 * np.log1p(covered) if turn % 2 else _CROWDING * covered
            chosen.append(int(np.argmax(merits - crowding)))
            covered += covers[chosen[-1]]
        return np.array(chosen)
