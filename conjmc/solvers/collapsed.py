"""MCMC on the remainder alone: Metropolis-Hastings with a fitted independent proposal.

Proposals do not depend on the chain's state, so all their densities are computed in batches.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.arrays import Array
from conjmc.errors import Refused, quoted
from conjmc.planning.remainder import Part
from conjmc.solvers.modes import Mode
from conjmc.solvers.monitor import progress, warn_unless_converged
from conjmc.solvers.proposal import Proposal, Tilted

_ROUNDS = 12
_ROUND_WORK = 2e8
_GOOD_EFFICIENCY, _LEAST_EFFICIENCY = 0.6, 0.03
_DEAR_WORK = 2e9
_MOST_LOST = 0.02  # the share of proposals that may be rejected for want of a density


@dataclass(frozen=True)
class Chains:
    """Draws of all the part's free variables, chain after chain, and the sampler's statistics."""

    draws: dict[str, Array]
    stats: dict[str, Array]


def sample(
    part: Part,
    modes: Sequence[Mode],
    draws: int,
    chains: int,
    rng: np.random.Generator,
    progressbar: bool,
) -> Chains:
    """Raises `Refused` if no proposal fits well enough for the chains to mix."""
    marginal = part.cases[0].marginal
    proposal, efficiency, starts = _adapt(part, modes, chains, rng)
    # Cheap steps are taken until the chain has likely moved. After a dear one, the other
    # variables are drawn at once, so that nothing is factored twice.
    dear = marginal.work * draws * chains > _DEAR_WORK and efficiency > 0.3
    dear = dear and not marginal.conjugate.priors  # a family cannot be drawn at an invalid point
    thin = 1 if dear else math.ceil(1.5 / efficiency)
    points, log_proposal = (
        np.concatenate(both)
        for both in zip(starts, proposal.draw(rng, chains * draws * thin), strict=True)
    )
    with progress(
        f"Sampling {', '.join(sorted(part.remainder))}", len(points), progressbar
    ) as advance:
        if dear:
            proposed, heights = marginal.draw(points, rng, advance)
        else:
            heights = marginal.log_density(points, advance)

    log_ratios = np.nan_to_num(heights - log_proposal, nan=-np.inf, neginf=-np.inf)
    if np.isnan(heights).mean() > _MOST_LOST:
        raise Refused(
            part.remainder,
            f"Rounding hides the density of {quoted(part.remainder)} where it may have mass",
        )
    if scipy.special.softmax(log_ratios).max() > max(0.01, 20 / (efficiency * len(points))):
        raise _poor_fit(part)
    states = _run_chains(log_ratios, chains, rng).reshape(chains, draws, thin)
    moved = (states == chains + np.arange(states.size).reshape(states.shape)).mean(-1)
    kept = states[..., -1]
    warn_unless_converged(np.moveaxis(points[kept], -1, 0), quoted(part.remainder))
    if dear:
        drawn = {name: proposed.pop(name)[kept.ravel()] for name in list(proposed)}
    elif part.integrated:
        drawn, _ = marginal.draw(points[kept.ravel()], rng)
    else:
        drawn = marginal.coordinates.values(points[kept.ravel()])
    return Chains(drawn, {"lp": heights[kept], "acceptance_rate": moved})


def _adapt(
    part: Part, modes: Sequence[Mode], chains: int, rng: np.random.Generator
) -> tuple[Proposal | Tilted, float, tuple[Array, Array]]:
    """The best proposal, its share of effective draws, and a start for each chain."""
    marginal, dimension = part.cases[0].marginal, part.dimension
    count = int(np.clip(_ROUND_WORK / marginal.work, 40 * dimension, 1000 + 250 * dimension))
    dear = count * marginal.work > _ROUND_WORK / 2 and count < 1000
    proposal, best, stalled = Proposal.at_modes(modes), None, 0
    for _ in range(_ROUNDS):
        points, log_proposal = proposal.draw(rng, count)
        heights = marginal.log_density(points)
        log_ratios = np.nan_to_num(heights - log_proposal, nan=-np.inf, neginf=-np.inf)
        if (
            dear
            and len(modes) == 1
            and np.isfinite(log_ratios).all()
            and 5 * dimension * (dimension + 7) < 2 * count
        ):
            tilted = Tilted.fitted(proposal, modes[0], points, heights, log_proposal)
            tilts = tilted.tilt(points, log_proposal)
            weights = scipy.special.softmax(log_ratios)
            # The effective share of draws from the tilted proposal, estimated from these.
            efficiency = 1 / np.sum(weights**2 / scipy.special.softmax(tilts))
            if efficiency > _GOOD_EFFICIENCY:
                chosen = rng.choice(count, chains, p=weights)
                return tilted, efficiency, (points[chosen], (log_proposal + tilts)[chosen])
        if np.isfinite(log_ratios).sum() < 4 * dimension:
            break
        weights = scipy.special.softmax(log_ratios)
        efficiency = 1 / np.sum(weights**2) / count
        stalled = 0 if best is None or efficiency > 1.1 * best[1] else stalled + 1
        if best is None or efficiency > best[1]:
            chosen = rng.choice(count, chains, p=weights)
            best = proposal, efficiency, (points[chosen], log_proposal[chosen])
        if efficiency > _GOOD_EFFICIENCY or (stalled > 1 and best[1] > 3 * _LEAST_EFFICIENCY):
            break
        # Flattened weights keep a poor round from fitting its few best points.
        while 1 / np.sum(weights**2) < min(count / 20, np.isfinite(log_ratios).sum() / 2):
            log_ratios = 0.8 * log_ratios
            weights = scipy.special.softmax(log_ratios)
        proposal = Proposal.fitted(points, weights, rng)
    if best is None or best[1] < _LEAST_EFFICIENCY:
        raise _poor_fit(part)
    return best


def _run_chains(log_ratios: Array, chains: int, rng: np.random.Generator) -> Array:
    """The state after each proposal. The first `chains` entries are the starts."""
    ratios = log_ratios.tolist()
    states = []
    for state, proposals in enumerate(np.arange(chains, len(ratios)).reshape(chains, -1)):
        for proposal, slack in zip(
            proposals.tolist(), rng.standard_exponential(len(proposals)).tolist(), strict=True
        ):
            if ratios[proposal] + slack > ratios[state]:
                state = proposal
            states.append(state)
    return np.array(states)


def _poor_fit(part: Part) -> Refused:
    return Refused(
        part.remainder, f"The collapsed sampler does not mix on {quoted(part.remainder)}"
    )
