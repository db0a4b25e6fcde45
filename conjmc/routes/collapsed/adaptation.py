"""Fits the collapsed sampler's proposal by importance sampling, with a part for each basin."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.eliminate.marginal import Marginal
from conjmc.mcmc.search.independent import MOST_MISSED, SearchResult
from conjmc.mcmc.search.modes import LogDensity, Mode, log_mass_of
from conjmc.numerics.arrays import Array
from conjmc.routes.collapsed.proposal import Blend, Proposal, Tilted
from conjmc.routes.collapsed.scouting import MUCH, scout

_ROUNDS = 12
_ROUND_WORK = 2e8
_GOOD_EFFICIENCY = 0.6
_MOST_FITTED, _LEAST_FITTED_SHARE = 16, 1e-6  # other basins keep their Laplace approximations
_KEPT_SHARE = 0.08  # of the proposals stay with the modes as they were found
_MOST_STEPS = 64


class PoorFit(Exception):
    """No proposal fits well enough for the chains to mix."""


@dataclass(frozen=True)
class Adapted:
    """`steps` between two draws let a chain move on, from a tail too. `starts` has one a chain."""

    proposal: Blend | Tilted
    efficiency: float
    steps: int
    starts: Array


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


def adapt(
    marginal: Marginal, found: SearchResult, chains: int, rng: np.random.Generator
) -> Adapted:
    dimension, log_density = marginal.dimension, marginal.log_density
    count = int(np.clip(_ROUND_WORK / marginal.work, 40 * dimension, 1000 + 250 * dimension))
    if len(found.modes) > 1:
        blend = _blend_of_basins(log_density, found, count, rng)
        points = blend.draw_points(rng, count)
        logps = log_density(points)
    else:
        dear = count * marginal.work > _ROUND_WORK / 2 and count < 1000
        can_tilt = dear and 5 * dimension * (dimension + 7) < 2 * count
        fit = _fitted(log_density, found.modes, count, rng, can_tilt)
        if fit.efficiency < limits.MIN_PROPOSAL_EFFICIENCY:
            raise PoorFit
        proposal = fit.proposal if isinstance(fit.proposal, Tilted) else Blend.of(fit.proposal)
        nearly_gaussian = not fit.rounds and fit.efficiency > _GOOD_EFFICIENCY
        if isinstance(proposal, Tilted) or (nearly_gaussian and (dear or not found.irregular)):
            starts = rng.choice(fit.points, chains, p=scipy.special.softmax(fit.log_ratios))
            return Adapted(proposal, fit.efficiency, math.ceil(1.5 / fit.efficiency), starts)
        blend, points, logps = proposal, fit.points, fit.logps
    scouted = scout(log_density, blend, points, logps, rng)
    steps = math.ceil(max(1.5 / scouted.efficiency, scouted.worst_ratio / 2))
    # While the scouts still find much, there is more that they have not found.
    if (
        scouted.efficiency < limits.MIN_PROPOSAL_EFFICIENCY
        or scouted.hidden > MUCH
        or steps > 3 * _MOST_STEPS
    ):
        raise PoorFit
    starts = rng.choice(scouted.points, chains, p=scouted.weights)
    return Adapted(scouted.proposal, scouted.efficiency, min(steps, _MOST_STEPS), starts)


def _blend_of_basins(
    log_density: LogDensity, found: SearchResult, count: int, rng: np.random.Generator
) -> Blend:
    """Each basin is fitted and weighed alone, so that a poor first guess cannot starve it."""
    fitted = min(int(np.sum(found.shares > _LEAST_FITTED_SHARE)), _MOST_FITTED)
    everywhere = Proposal.at_modes([mode for basin in found.basins for mode in basin])
    owners = np.repeat(np.arange(len(found.basins)), list(map(len, found.basins)))

    def within(basin: int, points: Array) -> Array:
        logps, own = np.full(len(points), -np.inf), owners[everywhere.nearest(points)] == basin
        logps[own] = log_density(points[own])
        return logps

    parts, log_masses, efficiencies = [], [], []
    for index, basin in enumerate(found.basins[:fitted]):
        fit = _fitted(functools.partial(within, index), basin, count, rng)
        assert isinstance(fit.proposal, Proposal)
        parts.append(fit.proposal)
        efficiencies.append(fit.efficiency)
        # Uneven weights mostly fall short of the mass.
        poor = fit.efficiency < limits.MIN_PROPOSAL_EFFICIENCY
        if poor and found.shares[index] > 10 * MOST_MISSED:
            raise PoorFit
        log_masses.append(max(fit.log_mass, log_mass_of(basin) if poor else -np.inf))
    if rest := [mode for basin in found.basins[fitted:] for mode in basin]:
        parts.append(Proposal.at_modes(rest))
        log_masses.append(log_mass_of(rest))
    shares = scipy.special.softmax(log_masses)
    if shares[:fitted] @ (np.array(efficiencies) < limits.MIN_PROPOSAL_EFFICIENCY) > MOST_MISSED:
        raise PoorFit
    return Blend(shares, parts).joined(Blend.of(everywhere), _KEPT_SHARE)


def _fitted(
    log_density: LogDensity,
    modes: Sequence[Mode],
    count: int,
    rng: np.random.Generator,
    can_tilt: bool = False,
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
        efficiency = 1 / np.sum(weights**2) / count
        stalled = 0 if best is None or efficiency > 1.1 * best.efficiency else stalled + 1
        if best is None or efficiency > best.efficiency:
            best = _Fit(proposal, points, logps, log_ratios, efficiency, done)
        if efficiency > _GOOD_EFFICIENCY or (
            stalled > 1 and best.efficiency > 3 * limits.MIN_PROPOSAL_EFFICIENCY
        ):
            break
        # Flattened weights keep a poor round from fitting its few best points.
        while 1 / np.sum(weights**2) < min(count / 20, usable / 2):
            log_ratios = 0.8 * log_ratios
            weights = scipy.special.softmax(log_ratios)
        proposal = Proposal.fitted(points, weights, rng)
    assert best is not None
    return best
