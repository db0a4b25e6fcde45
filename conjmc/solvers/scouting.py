"""Looks for mass where a proposal seldom goes, as along a curved ridge, and refits it there.

A chain of independent proposals cannot show such mass: it mixes well on all the rest.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.arrays import Array
from conjmc.solvers.modes import LogDensity
from conjmc.solvers.proposal import Proposal

_ROUNDS = 6
_SELDOM = 10.0  # the posterior's density over the proposal's
_LITTLE = 0.002  # of the mass


@dataclass(frozen=True)
class Scouted:
    """`efficiency` is the share of effective draws, and `hidden` the mass that is seldom tried."""

    proposal: Proposal
    efficiency: float
    hidden: float


def scout(
    log_density: LogDensity,
    proposal: Proposal,
    points: Array,
    heights: Array,
    rng: np.random.Generator,
) -> Scouted:
    """`points` are from the proposal. All rounds' points are pooled, and weighted as one sample."""
    count, dimension = points.shape
    sources, candidates = [proposal], [proposal]
    known: dict[int, Array] = {}

    def at_points(own: Proposal) -> Array:
        done = known.get(id(own), np.empty(0))
        if len(done) < len(points):
            known[id(own)] = np.append(done, own.log_density(points[len(done) :]))
        return known[id(own)]

    for attempt in range(_ROUNDS):
        sources.append(candidates[-1].widened(1 + 2.5 / np.sqrt(dimension)))
        more, _ = sources[-1].draw(rng, count)
        points, heights = np.concatenate([points, more]), np.append(heights, log_density(more))
        heights = np.nan_to_num(heights, nan=-np.inf, neginf=-np.inf)
        log_weights = heights - scipy.special.logsumexp(list(map(at_points, sources)), axis=0)
        weights = scipy.special.softmax(log_weights)
        level = scipy.special.logsumexp(log_weights) - np.log(count)
        ratios = [np.exp(np.minimum(heights - level - at_points(x), 50)) for x in candidates]
        judged = [
            Scouted(x, min(1 / (weights @ own), 1), weights[own > _SELDOM].sum())
            for x, own in zip(candidates, ratios, strict=True)
        ]
        covering = [own for own in judged if own.hidden < _LITTLE]
        # A fit flatters itself on its own points, so each is judged after a further round.
        if judged[-1].hidden < _LITTLE or attempt == _ROUNDS - 1:
            break
        emphasis = weights * np.sqrt(np.clip(ratios[-1], 1, 100))
        candidates.append(Proposal.fitted(points, emphasis / emphasis.sum(), rng))
    return max(covering or judged, key=lambda own: own.efficiency)
