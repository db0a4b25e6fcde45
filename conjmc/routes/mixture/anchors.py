"""Proposals for all the parameters at once: roughly their posterior under some fixed labels."""

from dataclasses import dataclass, replace

import numpy as np

from conjmc.families.base import TINY
from conjmc.mcmc.kernels.base import ChainsLast
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture import powers
from conjmc.routes.mixture.parameters import Remainder, log_density_of
from conjmc.routes.mixture.shrinking import is_shrinking
from conjmc.routes.mixture.sweep import MixtureState, MixtureSweep

NEGLIGIBLE = 16.0  # this much less log mass
_TRIES = 4  # importance samples of each anchor
_WIDENING = 1.15  # of the remainder's normal approximation


@dataclass(frozen=True)
class Anchors(ChainsLast):
    """Labels, as (component, statistic, anchor) `sums`, and a `state` that fits them.

    `log_evidence` is that of the labels and the data, and `log_mass` that of the mode about them.
    Both are rough, lack a constant, and only guide choices.
    """

    sums: Array
    state: MixtureState
    log_evidence: Array
    log_mass: Array

    @classmethod
    def near(cls, sweep: MixtureSweep, state: MixtureState, rng: np.random.Generator) -> "Anchors":
        sums, _ = sweep.labelling.draw_sums(sweep.coefficients(state), rng)
        state = replace(state, weights=sweep.labelling.feature_weights(sums))
        unordered = replace(sweep, updates=sweep.updates.unordered())
        for _ in range(3 if len(state.remainder.points) else 1):
            state = unordered.given_labels(state, rng, climb=True)
        count = state.count
        tries = state.take(np.tile(np.arange(count), _TRIES))
        values, remainder, logq = propose(sweep, tries, rng)
        coefficients = sweep.coefficients(replace(tries, values=values, remainder=remainder))
        tiled = np.tile(sums, _TRIES)
        given_labels = np.sum(tiled * coefficients, axis=(0, 1), where=tiled != 0)
        logps = np.stack([given_labels, sweep.labelling.draw_sums(coefficients, rng)[1]])
        logps = np.fmax(logps + sweep.log_prior(values, remainder) - logq, -np.inf)
        # Too low an evidence would draw every way back, and too high a mass every anchor.
        ranked = np.sort(logps.reshape(2, _TRIES, count), axis=1)
        log_evidence, log_mass = ranked[0, -1], ranked[1, -2]
        is_usable = np.isfinite(log_mass + log_evidence) & ~is_shrinking(sweep, state)
        log_mass = np.where(is_usable, log_mass, -np.inf)
        return cls(np.nan_to_num(sums), state, np.where(is_usable, log_evidence, np.inf), log_mass)

    def visited(self, count: int) -> "Anchors":
        """The first so many are where chains are, and these need a way out however light."""
        is_raised = (np.arange(len(self.log_mass)) < count) & np.isfinite(self.log_mass)
        floor = np.where(is_raised, self.log_mass.max() - NEGLIGIBLE / 2, -np.inf)
        return replace(self, log_mass=np.maximum(self.log_mass, floor))


def propose(
    sweep: MixtureSweep,
    anchor: MixtureState,
    rng: np.random.Generator,
    given: tuple[Array, Remainder] | None = None,
) -> tuple[Array, Remainder, Array]:
    """New values, or the `given` ones, and their log density under each anchor's proposal.

    The remainder is normal about the anchor's. Then comes a Gibbs scan from the anchor's values.
    """
    parameters, layout = sweep.parameters, sweep.parameters.layout
    values, remainder, weights = anchor.values.copy(), anchor.remainder, anchor.weights
    logq = np.zeros(values.shape[1])
    if len(centres := remainder.points):
        roots = _WIDENING * anchor.roots
        if given:
            noise = np.linalg.solve(roots, (given[1].points - centres).T[..., None])[..., 0]
        else:
            noise = rng.standard_normal(centres.T.shape)
        remainder, variables, jacobian = parameters.remainder_at(
            centres.T + np.matvec(roots, noise)
        )
        layout.put(values, variables)
        logq -= np.sum(noise**2, axis=1) / 2 + np.linalg.slogdet(roots).logabsdet + jacobian
    if len(places := parameters.unknown_places):
        gaussian = sweep.updates.gaussian(values, remainder.givens, weights)
        if given:
            values[places] = given[0][places]
            noise = gaussian.uncolour(values[places] - parameters.centres) - gaussian.centre
        else:
            noise = rng.standard_normal(gaussian.centre.shape)
            values[places] = gaussian.colour(gaussian.centre + noise) + parameters.centres
        logq -= np.sum(noise**2, axis=0) / 2 + gaussian.log_volume
        logq[np.isinf(gaussian.condition)] = np.nan
    for name, message in list(sweep.updates.messages(values, remainder.givens, weights, rng)):
        x = layout.of(given[0], name) if given else None
        if power := parameters.reading.powers.get(name):
            x, terms = powers.propose(power, layout.of(anchor.values, name), message, rng, x)
        else:
            family = parameters.prior_of(name, remainder.givens).update(message)
            if x is None:
                x = family.draw(rng, 1)[0]
                x = np.where(x == 0, TINY, x)
            terms = log_density_of(family, x)
        layout.put(values, {name: x})
        logq += terms.reshape(len(logq), -1).sum(1)
    return values, remainder, logq
