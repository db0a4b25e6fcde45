"""Adaptive importance sampling, which fits the collapsed sampler's proposal basin by basin."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.eliminate.marginal import Marginal
from conjmc.mcmc.proposal import Adapted, Blend, PoorFit, Proposal, Tilted, kish_ess
from conjmc.mcmc.search.modes import LogDensity, Mode, log_mass_of
from conjmc.mcmc.search.multistart import SearchResult
from conjmc.mcmc.shelves import with_shelves
from conjmc.numerics.arrays import Array
from conjmc.routes.collapsed.tail_coverage import cover_tails

_ROUNDS = 12
_ROUND_WORK = 2e8
_GOOD_EFFICIENCY = 0.6
_MOST_RATIO = 5.0  # of the posterior's density to the proposal's, with no search of the tails
_MOST_FITTED, _LEAST_FITTED_SHARE = 16, 1e-6  # other basins keep their Laplace approximations
_KEPT_SHARE = 0.08  # of the proposals stay with the modes as they were found


@dataclass(frozen=True)
class _Fit:
    """A proposal with a sample from it."""

    proposal: Proposal | Tilted
    points: Array
    logps: Array
    log_ratios: Array
    efficiency: float
    rounds: int = 0

    @property
    def log_mass(self) -> float:
        return float(scipy.special.logsumexp(self.log_ratios) - np.log(len(self.points)))

    @property
    def largest_ratio(self) -> float:
        return float(np.exp(self.log_ratios.max() - self.log_mass))


def adapt(
    marginal: Marginal, result: SearchResult, chains: int, rng: np.random.Generator
) -> Adapted:
    dimension, log_density, count = marginal.dimension, marginal.log_density, _round_size(marginal)
    top = result.modes[0]
    if len(result.modes) > 1:
        blend = _blend_of_basins(log_density, result, count, rng)
        blend = with_shelves(blend, log_density, top, rng)
    else:
        expensive = count * marginal.work > _ROUND_WORK / 2 and count < 1000
        can_tilt = expensive and 5 * dimension * (dimension + 7) < 2 * count
        fit = _fitted(log_density, result.modes, count, rng, can_tilt)
        if fit.efficiency < limits.MIN_PROPOSAL_EFFICIENCY:
            raise PoorFit
        tilted = fit.proposal if isinstance(fit.proposal, Tilted) else None
        plain = Blend.of(fit.proposal.base if isinstance(fit.proposal, Tilted) else fit.proposal)
        if (blend := with_shelves(plain, log_density, top, rng)) is plain:
            nearly_gaussian = not fit.rounds and fit.efficiency > _GOOD_EFFICIENCY
            # A few large weights hardly lower the efficiency, but a chain sticks at their points.
            is_mild = not result.irregular and fit.largest_ratio < _MOST_RATIO
            is_plain = tilted or (nearly_gaussian and (expensive or is_mild))
            # Past a truncation, even a nearly Gaussian mode may trail off into a long ridge.
            if not is_plain or any("Truncated" in v.label for v in marginal.graph.observed):
                return cover_tails(log_density, top, plain, fit.points, fit.logps, chains, rng)
            starts = rng.choice(fit.points, chains, p=scipy.special.softmax(fit.log_ratios))
            return Adapted(tilted or plain, fit.efficiency, math.ceil(1.5 / fit.efficiency), starts)
    points = blend.draw_points(rng, count)
    return cover_tails(log_density, top, blend, points, log_density(points), chains, rng)


def is_promising(marginal: Marginal, modes: Sequence[Mode], rng: np.random.Generator) -> bool:
    """Whether a proposal about these modes gets well clear of the least efficiency."""
    enough, count = 2 * limits.MIN_PROPOSAL_EFFICIENCY, _round_size(marginal)
    return _fitted(marginal.log_density, modes, count, rng, enough=enough).efficiency > enough


def _round_size(marginal: Marginal) -> int:
    dimension = marginal.dimension
    return int(np.clip(_ROUND_WORK / marginal.work, 40 * dimension, 1000 + 250 * dimension))


def _blend_of_basins(
    log_density: LogDensity, result: SearchResult, count: int, rng: np.random.Generator
) -> Blend:
    """Fit and weigh each basin alone, so that a poor first guess cannot starve it."""
    least = _LEAST_FITTED_SHARE * np.exp(-result.doubt)
    fitted = min(int(np.sum(result.shares > least)), _MOST_FITTED)
    everywhere = Proposal.at_modes([mode for basin in result.basins for mode in basin])
    owners = np.repeat(np.arange(len(result.basins)), list(map(len, result.basins)))

    def within(basin: int, points: Array) -> Array:
        logps, mask = np.full(len(points), -np.inf), owners[everywhere.nearest(points)] == basin
        logps[mask] = log_density(points[mask])
        return logps

    members, log_masses, is_poor = [], [], []
    for index, basin in enumerate(result.basins[:fitted]):
        fit = _fitted(functools.partial(within, index), basin, count, rng)
        assert isinstance(fit.proposal, Proposal)
        members.append(fit.proposal)
        is_poor.append(fit.efficiency < limits.MIN_PROPOSAL_EFFICIENCY)
        if is_poor[-1] and result.shares[index] > 10 * limits.MAX_MISSED_MASS:
            raise PoorFit
        # Uneven weights mostly fall short of the mass.
        log_masses.append(max(fit.log_mass, log_mass_of(basin) if is_poor[-1] else -np.inf))
    if rest := [mode for basin in result.basins[fitted:] for mode in basin]:
        members.append(Proposal.at_modes(rest))
        log_masses.append(log_mass_of(rest))
    shares = scipy.special.softmax(log_masses)
    if shares[:fitted] @ is_poor > limits.MAX_MISSED_MASS:
        raise PoorFit
    return Blend(shares, members).joined(Blend.of(everywhere), _KEPT_SHARE)


def _fitted(
    log_density: LogDensity,
    modes: Sequence[Mode],
    count: int,
    rng: np.random.Generator,
    can_tilt: bool = False,
    enough: float = _GOOD_EFFICIENCY,
) -> _Fit:
    """The best of some rounds, each fitted to the one before."""
    proposal, best, stalled = Proposal.at_modes(modes), None, 0
    for done in range(_ROUNDS):
        points, log_proposal = proposal.draw(rng, count)
        logps = log_density(points)
        log_ratios = np.nan_to_num(logps - log_proposal, nan=-np.inf, neginf=-np.inf)
        usable = np.isfinite(log_ratios).sum()
        if usable < 4 * points.shape[1]:
            return best or _Fit(proposal, points, logps, log_ratios, 0.0)
        weights = scipy.special.softmax(log_ratios)
        if can_tilt and usable == count:
            tilted = Tilted.fitted(proposal, modes[0], points, logps, log_proposal)
            tilts = scipy.special.softmax(tilted.tilt(points, log_proposal))
            # The effective share of draws from the tilted proposal, estimated from these.
            if (efficiency := 1 / np.sum(weights**2 / tilts)) > _GOOD_EFFICIENCY:
                return _Fit(tilted, points, logps, log_ratios, efficiency, done)
        efficiency = kish_ess(weights) / count
        stalled = 0 if best is None or efficiency > 1.1 * best.efficiency else stalled + 1
        if best is None or efficiency > best.efficiency:
            best = _Fit(proposal, points, logps, log_ratios, efficiency, done)
        is_usable = best.efficiency > 3 * limits.MIN_PROPOSAL_EFFICIENCY
        if efficiency > enough or (stalled > 1 and is_usable):
            break
        # Flattened weights keep a poor round from fitting its few best points.
        while kish_ess(weights) < min(count / 20, usable / 2):
            log_ratios = 0.8 * log_ratios
            weights = scipy.special.softmax(log_ratios)
        proposal = Proposal.fitted(points, weights, rng)
    assert best is not None
    return best
