"""One Gibbs sweep: the parameters given the labels, a relabelling, and then new labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from conjmc.families.base import TINY
from conjmc.mcmc.kernels.base import ChainState, Info, Kernel
from conjmc.mcmc.kernels.hmc import StepSize
from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture import remainder as not_conjugate
from conjmc.routes.mixture.labelling import Labelling
from conjmc.routes.mixture.parameters import Parameters, Remainder
from conjmc.routes.mixture.symmetry import Action
from conjmc.routes.mixture.updates import Updates

_MOST_TRADES = 3  # in one sweep


@dataclass(frozen=True)
class MixtureState(ChainState):
    """It has the chains on the last axis, but for `roots`.

    `weights` are those of the features under the labels. `roots` whiten the remainder.
    `chain` says whose search each column comes from.
    """

    values: Array
    remainder: Remainder
    weights: Array
    roots: Array
    log_likelihood: Array
    entropy: Array
    chain: Array
    step_size: StepSize

    def chain_axis(self, field: str) -> int:
        return 0 if field == "roots" else -1

    @property
    def count(self) -> int:
        return len(self.chain)


@dataclass(frozen=True)
class Crossing:
    """Lets components pass each other along an `ordered` variable, the action's `role`."""

    action: Action
    role: int
    reach: float


@dataclass(frozen=True)
class MixtureSweep(Kernel[MixtureState]):
    """`trades` and `crossings` give each labelling its weight, where the prior tells them apart.

    They are tried in a share `relabelling` of the sweeps. If `measured`, a state has the
    entropy of the parameters given its labels, roughly.
    """

    parameters: Parameters
    labelling: Labelling
    updates: Updates
    trades: Sequence[Action] = ()
    crossings: Sequence[Crossing] = ()
    relabelling: float = 1.0
    measured: bool = False

    def step(self, state: MixtureState, rng: np.random.Generator) -> tuple[MixtureState, Info]:
        return self._sweep(state, rng, False)

    def tuning_step(
        self, state: MixtureState, rng: np.random.Generator
    ) -> tuple[MixtureState, Info]:
        return self._sweep(state, rng, True)

    def given_labels(
        self, state: MixtureState, rng: np.random.Generator, tune: bool = False, climb: bool = False
    ) -> MixtureState:
        """With `climb`, the remainder takes a Newton step instead, which also measures it."""
        parameters, values, remainder = self.parameters, state.values.copy(), state.remainder
        roots, step_size, weights = state.roots, state.step_size, state.weights
        entropy = self.updates.gaussians(values, remainder.givens, weights, rng)
        if climb and parameters.reading.powers and not self.updates.ordered:
            self.updates.climb_powers(values, remainder.givens, weights, rng)
        entropy = entropy + self.updates.slots(
            values, remainder.givens, weights, rng, self.measured
        )
        if len(remainder.points):
            log_density, points = (
                not_conjugate.conditional(parameters, values, weights),
                remainder.points.T,
            )
            if climb:
                points, roots = not_conjugate.newton_step(log_density, points, roots)
            else:
                points, step_size = not_conjugate.move(
                    log_density, points, roots, step_size, tune, rng
                )
            moved, variables, log_jacobian = parameters.remainder_at(points)
            proposed = values.copy()
            parameters.layout.put(proposed, variables)
            valid = self.updates.in_order(proposed) | ~self.updates.in_order(values)
            values, remainder = np.where(valid, proposed, values), moved.where(valid, remainder)
            if self.measured:
                entropy += log_jacobian + np.linalg.slogdet(roots).logabsdet
        log_likelihood, chain = state.log_likelihood, state.chain
        return MixtureState(
            values, remainder, weights, roots, log_likelihood, entropy, chain, step_size
        )

    def with_new_labels(self, state: MixtureState, rng: np.random.Generator) -> MixtureState:
        sums, log_likelihood = self.labelling.draw_sums(self.coefficients(state), rng)
        weights = self.labelling.feature_weights(sums)
        return replace(state, weights=weights, log_likelihood=log_likelihood)

    def coefficients(self, state: MixtureState) -> Array:
        features = self.parameters.features(state.values, state.remainder.givens)
        return self.labelling.coefficients(features)

    def coefficients_of(self, values: Array) -> Array:
        return self.labelling.coefficients(self.parameters.features_of(values))

    def log_prior_of(self, values: Array) -> Array:
        return self.log_prior(values, self.parameters.remainder_of(values))

    def log_prior(self, values: Array, remainder: Remainder) -> Array:
        logp = self.parameters.log_density(values, remainder, self.parameters.fixed)
        return np.where(self.updates.in_order(values), logp, -np.inf)

    def _sweep(
        self, state: MixtureState, rng: np.random.Generator, tune: bool
    ) -> tuple[MixtureState, Info]:
        state = self.given_labels(state, rng, tune)
        relabelled = np.zeros(state.count, dtype=bool)
        if (self.crossings or self.trades) and rng.random() < self.relabelling:
            # The labels are summed out from here on, so only one move may use their weights.
            before = state.values
            if self.crossings:
                state = self._cross(
                    state, self.crossings[int(rng.integers(len(self.crossings)))], rng
                )
            for action in self.trades:
                state = self._trade(state, action, rng)
            relabelled = np.sum(state.values != before, axis=0) > 1
        return self.with_new_labels(state, rng), {"relabelled": relabelled} if tune else {}

    def _cross(
        self, state: MixtureState, crossing: Crossing, rng: np.random.Generator
    ) -> MixtureState:
        """A random walk of one component's element, after which all are sorted again."""
        parameters, action, count = self.parameters, crossing.action, state.count
        places = action.places[rng.integers(len(action.places), size=count), crossing.role]
        moved = state.values.copy()
        steps = rng.standard_normal(count) * crossing.reach * 0.02 ** rng.random(count)
        moved[places, np.arange(count)] += steps
        proposed = action.sorted_by(moved, crossing.role)
        remainder, unsorted = (self.remainder_of(x, state) for x in (proposed, moved))
        gain = self.log_prior(proposed, remainder) - self.log_prior(state.values, state.remainder)
        change = parameters.features(moved, unsorted.givens)
        change -= parameters.features(state.values, state.remainder.givens)
        gain += np.sum((state.weights - parameters.fixed) * change, axis=0)
        return _accepted(state, proposed, remainder, gain, rng)

    def _trade(self, state: MixtureState, action: Action, rng: np.random.Generator) -> MixtureState:
        """Swaps two components, or shuffles them all, which changes the prior alone."""
        count, size = state.count, len(action.places)
        logp = self.log_prior(state.values, state.remainder)
        for _ in range(min(size // 2, _MOST_TRADES)):
            shuffle, chains = rng.random((size, count)).argsort(0), np.arange(count)
            order = np.repeat(np.arange(size)[:, None], count, axis=1)
            near = np.where(rng.random(count) < 0.5, shuffle[1], (shuffle[0] + 1) % size)
            order[shuffle[0], chains], order[near, chains] = near, shuffle[0]
            proposed = action.applied(
                state.values, np.where(rng.random(count) < 0.2, shuffle, order)
            )
            remainder = self.remainder_of(proposed, state)
            new = self.log_prior(proposed, remainder)
            before, state = state, _accepted(state, proposed, remainder, new - logp, rng)
            logp = np.where(np.any(state.values != before.values, axis=0), new, logp)
        return state

    def remainder_of(self, values: Array, state: MixtureState) -> Remainder:
        return (
            self.parameters.remainder_of(values) if len(state.remainder.points) else state.remainder
        )


def _at_edge(values: Array) -> Array:
    return np.asarray((np.abs(values) <= TINY) | (values >= 1 / TINY) | (values == 1))


def _accepted(
    state: MixtureState, values: Array, remainder: Remainder, gain: Array, rng: np.random.Generator
) -> MixtureState:
    moves = accepts(gain, rng)
    # A value that was rounded to the edge of its support stands for a mass, and has no density.
    moves &= ~np.any((values != state.values) & (_at_edge(values) | _at_edge(state.values)), axis=0)
    values = np.where(moves, values, state.values)
    return replace(state, values=values, remainder=remainder.where(moves, state.remainder))
