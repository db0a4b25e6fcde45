"""MCMC on the remainder alone: Metropolis-Hastings with a fitted independent proposal.

Proposals do not depend on the chain's state, so all their densities are computed in batches.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy

from conjmc.arrays import Array
from conjmc.errors import Refused, quoted
from conjmc.planning.remainder import Part
from conjmc.solvers.modes import Mode
from conjmc.solvers.pieces import Piece, Request, Stream, by_chain, lengths
from conjmc.solvers.proposal import Proposal, Tilted
from conjmc.solvers.scouting import scout

_ROUNDS = 12
_ROUND_WORK = 2e8
_GOOD_EFFICIENCY, _LEAST_EFFICIENCY = 0.6, 0.03
_DEAR_WORK = 2e9
_PIECE_WORK, _POINT_WORK = 2e8, 500  # the most that an interrupt loses, and the overhead of a step
_MOST_LOST = 0.02  # the share of proposals that may be rejected for want of a density


def start(part: Part, modes: Sequence[Mode], request: Request, rng: np.random.Generator) -> Stream:
    """Raises `Refused` if no proposal fits well enough for the chains to mix."""
    try:
        chains = _Chains(part, modes, request, rng)
    except np.linalg.LinAlgError:  # a proposal was fitted to too few distinct points
        raise _poor_fit(part) from None
    work = request.chains * chains.thin * (part.cases[0].marginal.work + _POINT_WORK)
    step = int(np.clip(_PIECE_WORK // work, 1, request.step))
    return Stream(map(chains.advance, lengths(request.draws, step)), chains.review)


class _Chains:
    def __init__(
        self, part: Part, modes: Sequence[Mode], request: Request, rng: np.random.Generator
    ) -> None:
        self._part, self._rng = part, rng
        self._marginal = marginal = part.cases[0].marginal
        self._proposal, self._efficiency, starts = _adapt(part, modes, request.chains, rng)
        self._points, self._log_proposal = starts
        # Cheap steps are taken until the chain has likely moved. After a dear one, the other
        # variables are drawn at once, so that nothing is factored twice.
        self._dear = (
            marginal.work * request.draws * request.chains > _DEAR_WORK
            and self._efficiency > 0.3
            and not marginal.conjugate.priors  # a family cannot be drawn at an invalid point
        )
        self.thin = 1 if self._dear else math.ceil(1.5 / self._efficiency)
        self._values, self._heights = self._evaluate(self._points)
        self._tried, self._lost, self._largest, self._log_total = 0, 0, -np.inf, -np.inf

    def advance(self, draws: int) -> Piece:
        chains, rng = len(self._points), self._rng
        points, log_proposal = self._proposal.draw(rng, chains * draws * self.thin)
        values, heights = self._evaluate(points)
        points = np.concatenate([self._points, points])
        log_proposal = np.concatenate([self._log_proposal, log_proposal])
        heights = np.concatenate([self._heights, heights])
        log_ratios = np.nan_to_num(heights - log_proposal, nan=-np.inf, neginf=-np.inf)
        self._tally(heights[chains:], log_ratios[chains:])

        states = _run_chains(log_ratios, chains, rng).reshape(chains, draws, self.thin)
        moved = (states == chains + np.arange(states.size).reshape(states.shape)).mean(-1)
        kept, last = states[..., -1], states[:, -1, -1]
        self._points, self._log_proposal = points[last], log_proposal[last]
        self._heights = heights[last]
        if self._dear:
            drawn = {k: np.concatenate([x, values.pop(k)])[kept] for k, x in self._values.items()}
            self._values = {name: x[:, -1].copy() for name, x in drawn.items()}
        elif self._part.integrated:
            drawn = by_chain(self._marginal.draw(points[kept.ravel()], rng)[0], chains)
        else:
            drawn = by_chain(self._marginal.coordinates.values(points[kept.ravel()]), chains)
        return Piece(drawn, {"lp": heights[kept], "acceptance_rate": moved}, points[kept])

    def review(self, series: Array) -> tuple[Array, str]:
        remainder = self._part.remainder
        if self._lost > _MOST_LOST * self._tried:
            raise Refused(
                remainder,
                f"Rounding hides the density of {quoted(remainder)} where it may have mass",
            )
        share = math.exp(self._largest - self._log_total) if self._log_total > -np.inf else 1.0
        if share > max(0.01, 20 / (self._efficiency * self._tried)):
            raise _poor_fit(self._part)
        return series, quoted(remainder)

    def _evaluate(self, points: Array) -> tuple[dict[str, Array], Array]:
        if self._dear:
            return self._marginal.draw(points, self._rng)
        return {}, self._marginal.log_density(points)

    def _tally(self, heights: Array, log_ratios: Array) -> None:
        self._tried += len(heights)
        self._lost += int(np.isnan(heights).sum())
        self._log_total = float(np.logaddexp.reduce(log_ratios, initial=self._log_total))
        self._largest = max(self._largest, log_ratios.max())


def _adapt(
    part: Part, modes: Sequence[Mode], chains: int, rng: np.random.Generator
) -> tuple[Proposal | Tilted, float, tuple[Array, Array]]:
    """The best proposal, its share of effective draws, and a start for each chain."""
    marginal, dimension = part.cases[0].marginal, part.dimension
    count = int(np.clip(_ROUND_WORK / marginal.work, 40 * dimension, 1000 + 250 * dimension))
    dear = count * marginal.work > _ROUND_WORK / 2 and count < 1000
    first = proposal = Proposal.at_modes(modes)
    best, stalled = None, 0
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
            best = proposal, efficiency, points, heights, rng.choice(count, chains, p=weights)
        if efficiency > _GOOD_EFFICIENCY or (stalled > 1 and best[1] > 3 * _LEAST_EFFICIENCY):
            break
        # Flattened weights keep a poor round from fitting its few best points.
        while 1 / np.sum(weights**2) < min(count / 20, np.isfinite(log_ratios).sum() / 2):
            log_ratios = 0.8 * log_ratios
            weights = scipy.special.softmax(log_ratios)
        proposal = Proposal.fitted(points, weights, rng)
    if best is None or best[1] < _LEAST_EFFICIENCY:
        raise _poor_fit(part)
    fitted, efficiency, points, heights, chosen = best
    if fitted is not first or efficiency <= _GOOD_EFFICIENCY:  # it is far from Gaussian
        found = scout(marginal.log_density, fitted, points, heights, rng)
        fitted, efficiency = found.proposal, found.efficiency
        if efficiency < _LEAST_EFFICIENCY:
            raise _poor_fit(part)
    return fitted, efficiency, (points[chosen], fitted.log_density(points[chosen]))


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
