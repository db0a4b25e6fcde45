"""Finds mass that lies far out along one coordinate, with no mode to draw a search to it.

Under a wide prior on the log of a scale, the likelihood levels off as the scale goes to 0 or to
infinity. That shelf may be a thousand times lower than the peak, and a thousand times as long.
"""

import numpy as np

from conjmc import limits
from conjmc.mcmc.proposal import Blend, Proposal
from conjmc.mcmc.search.modes import LogDensity, Mode

_EDGES = 6 * 1.7 ** np.arange(15)  # in standard deviations
_SHARES = 0.05, 0.5  # of the proposals
_POINTS = 200


def with_shelves(
    proposal: Blend, log_density: LogDensity, mode: Mode, rng: np.random.Generator
) -> Blend:
    """The proposal with a member on each shelf of some weight, or itself if there is none."""
    dimension, sds = len(mode.centre), np.linalg.norm(mode.root, axis=1)
    moves = np.concatenate([np.diag(sds), -np.diag(sds)])
    points = mode.centre + moves[:, None] * np.sqrt(_EDGES[1:] * _EDGES[:-1])[:, None]
    logps = log_density(points.reshape(-1, dimension)).reshape(len(moves), -1) - mode.logp
    # As shares of the mode's mass, with the other coordinates spread as they are there.
    widths = np.outer(np.tile(sds / mode.conditional_sds, 2), np.diff(_EDGES)) / np.sqrt(2 * np.pi)
    masses = np.exp(np.where(logps < 0, logps, -np.inf)) * widths
    members, totals = [], masses.sum(1)
    for index in (found := np.flatnonzero(totals > limits.MAX_MISSED_MASS / 2)):
        cell = rng.choice(masses.shape[1], _POINTS, p=masses[index] / totals[index])
        distances = rng.uniform(np.append(3, _EDGES[1:])[cell], _EDGES[cell + 1])
        far = rng.standard_normal((_POINTS, dimension)) @ mode.root.T
        far[:, index % dimension] = distances * moves[index, index % dimension]
        members.append(Proposal.fitted(mode.centre + far, np.full(_POINTS, 1 / _POINTS), rng, 0))
    if not members:
        return proposal
    total = totals[found].sum()
    return proposal.joined(Blend(totals[found] / total, members), np.clip(total, *_SHARES))
