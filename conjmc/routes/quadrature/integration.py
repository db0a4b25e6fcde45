"""Adaptive quadrature over the remainder: refines each region's grid until its error is small."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.eliminate.remainder import Case, Marginalised
from conjmc.errors import numerical_refusal
from conjmc.graph.read.multimodality import may_have_kinks
from conjmc.mcmc.search.modes import Mode, log_mass_of
from conjmc.mcmc.search.multistart import SearchResult
from conjmc.numerics.arrays import Array
from conjmc.routes.quadrature.grid import Grid, OverBudget, ball, fill, spacing_for, to_stretched

DEPTH = 14.0
_AIMS = {1: 1e-8, 2: 2e-6}  # in few dimensions, far more than the tolerance costs next to nothing
_LEAST_SHARE = 1e-10


@dataclass(frozen=True)
class Region:
    """The mass about some modes of one case, which a deep valley separates from the `others`."""

    case: Case
    modes: Sequence[Mode]
    others: Sequence[Mode]

    def log_density(self, points: Array) -> Array:
        logps = self.case.marginal.log_density(points)
        if not self.others:
            return logps
        inside, outside = (
            np.max([mode.logp - mode.distance(points) ** 2 / 2 for mode in modes], axis=0)
            for modes in (self.modes, self.others)
        )
        return np.where(inside >= outside, logps, -np.inf)


@dataclass(frozen=True)
class Quadrature:
    """The converged grid of each region, with the log evidence and its estimated `error`.

    `found` has each case's modes, with those too small for a grid.
    """

    marginalised: Marginalised
    region_grids: Sequence[tuple[Region, Grid]]
    log_evidence: float
    error: float
    found: Sequence[tuple[Case, SearchResult]]


def integrate(marginalised: Marginalised, results: Sequence[SearchResult]) -> Quadrature:
    """`results` has the modes of each case. Raises `Refused` if the error stays too large."""
    remainder = marginalised.remainder
    cases = [(case, x) for case, x in zip(marginalised.cases, results, strict=True) if x.basins]
    of_cases = scipy.special.softmax([log_mass_of(result.modes) for _, result in cases])
    unseen = float(of_cases @ [result.unseen + _share_without_grid(result) for _, result in cases])
    if unseen > limits.QUADRATURE_TOLERANCE:
        reason = "{} may have more modes than quadrature can find and cover"
        raise numerical_refusal(remainder, reason)
    regions = [region for case, result in cases for region in _regions(case, result)]
    shares = scipy.special.softmax([log_mass_of(region.modes) for region in regions])
    region_grids, errors = [], []
    for region, share in zip(regions, shares, strict=True):
        if share > _LEAST_SHARE or not marginalised.dimension:
            slack = min((1 + 1 / (len(regions) * max(share, _LEAST_SHARE))) / 2, 300)
            try:
                grid, error = _converged(region, slack)
            except OverBudget:
                error = np.inf
            if error < 1:
                region_grids.append((region, grid))
                errors.append(error)
            else:  # it is left out, and the Laplace approximation may be short of its mass
                unseen += 10 * share
            # The other regions cannot make up for such an error.
            if share * min(error, 10) > 100 * limits.QUADRATURE_TOLERANCE:
                unseen = np.inf
                break
    log_masses = np.array([grid.log_mass for _, grid in region_grids])
    error = unseen + (float(scipy.special.softmax(log_masses) @ errors) if region_grids else np.inf)
    if not error <= limits.QUADRATURE_TOLERANCE:
        estimate = f": its error is about {error:.1g}" if np.isfinite(error) else ""
        raise numerical_refusal(remainder, "Quadrature over {} does not converge" + estimate)
    log_evidence = float(scipy.special.logsumexp(log_masses))
    return Quadrature(marginalised, region_grids, log_evidence, error, cases)


def _share_without_grid(result: SearchResult) -> float:
    shares = scipy.special.softmax([mode.log_mass for mode in result.modes])
    return float(shares[limits.MAX_QUADRATURE_MODES :].sum())


def _regions(case: Case, result: SearchResult) -> list[Region]:
    groups: list[list[Mode]] = []
    for mode in result.modes[: limits.MAX_QUADRATURE_MODES]:
        homes = [group for group in groups if any(_joined(case, mode, m) for m in group)]
        if not homes:
            groups.append([mode])
            continue
        homes[0] += [*(m for bridged in homes[1:] for m in bridged), mode]
        groups = [group for group in groups if not any(group is bridged for bridged in homes[1:])]
    return [Region(case, a, [mode for b in groups if b is not a for mode in b]) for a in groups]


def _joined(case: Case, first: Mode, second: Mode) -> bool:
    """Whether two modes share a region: the border between them would be in no deep valley."""
    out, back = first.distance(second.centre) ** 2 / 2, second.distance(first.centre) ** 2 / 2
    lead = first.logp - second.logp
    if not -back < lead < out:  # one would take the other's very peak
        return True
    # The share of the way at which their two Gaussians are equally high.
    share = (lead + back) / (back + np.sqrt(out * back + lead * (out - back)))
    shares = np.array([[share / 2], [share], [(1 + share) / 2]])
    logps = case.marginal.log_density(first.centre + shares * (second.centre - first.centre))
    before, border, after = logps > min(first.logp, second.logp) - DEPTH
    return bool(border and (before or after))  # or else a third peak lies on the border


def _converged(region: Region, slack: float) -> tuple[Grid, float]:
    """Refine until two grids agree. Their difference is then about the coarser one's error."""
    mode, marginal = region.modes[0], region.case.marginal
    dimension = marginal.dimension
    if not dimension:
        empty = np.empty(0)
        return Grid(mode, empty, empty, np.empty((1, 0), int), np.array([mode.logp])), 0.0
    aim = slack * _AIMS.get(dimension, limits.QUADRATURE_TOLERANCE / 2)
    depth = DEPTH + 4 * max(3 - dimension, 0)
    affordable = limits.QUADRATURE_WORK / marginal.work
    budget = float(np.clip(affordable, limits.MIN_QUADRATURE_NODES, limits.MAX_QUADRATURE_NODES))
    is_kinked = may_have_kinks(marginal.graph)
    rounding = float(marginal.at(mode.centre[None]).rounding[0])

    spacing = _first_spacing(region)
    peaks = to_stretched(mode, np.stack([peak.centre for peak in region.modes]))
    seeds = np.concatenate([ball(dimension, 5, 0.8), peaks])
    grid, errors = fill(region.log_density, mode, spacing, seeds, depth, budget), [np.inf]
    while True:
        if not np.isfinite(grid.log_mass):  # it has nowhere to grow from
            raise OverBudget
        budget -= len(grid.cells)
        rough = grid.roughness()
        is_rough = rough >= min(0.05 * rough.max(), 0.003)
        # An axis that is resolved only gets a new offset, which leaves the nodes to the others.
        ratio = np.select([is_rough, rough > aim / 5], [0.55 if dimension < 3 else 0.7, 0.9], 0.99)
        seeds = np.concatenate([grid.subdivided(depth + 1, np.full(dimension, 2)), peaks])
        try:
            finer = fill(region.log_density, mode, grid.spacing * ratio, seeds, depth, budget)
        except OverBudget:
            # Where two of the last three grids agree, the finest has about half the other's error.
            last = errors[-2:]
            return grid, (float(np.mean(last)) if min(last) <= aim else max(last)) + rounding
        at_jumps, lost = finer.unresolved()
        errors.append(_difference(grid, finer) + at_jumps + lost)
        grid = finer
        # No spacing recovers the mass where the density is NaN.
        floor = max(aim, rounding, min(2 * lost, limits.QUADRATURE_TOLERANCE / 10))
        # At a kink the differences fall slowly and erratically, so one may be small by chance.
        is_kinked |= any(later > earlier / 4 for earlier, later in itertools.pairwise(errors))
        if is_kinked:
            is_settled = errors[-2] <= max(floor, slack * limits.QUADRATURE_TOLERANCE / 2)
        else:
            is_settled = dimension > 2 or errors[-2] <= 1e-3 * slack
        if errors[-1] <= floor and is_settled:
            return grid, errors[-1] + rounding + np.exp(-depth)


def _first_spacing(region: Region) -> Array:
    """A spacing fine enough not to step over the narrowest of the modes."""
    main, *lesser = region.modes
    spacing = np.full(len(main.centre), 1.0 if len(main.centre) > 2 else 0.8)
    for mode in lesser:
        if mode.log_mass > main.log_mass + np.log(limits.QUADRATURE_TOLERANCE / 100):
            spacing = np.minimum(spacing, spacing_for(main, mode))
    return spacing


def _difference(coarse: Grid, fine: Grid) -> float:
    """The gap in log mass, or in the first two moments, which seldom also agree by chance."""
    mean = fine.weights @ fine.t
    sd = np.sqrt(fine.weights @ (fine.t - mean) ** 2)
    first, second = (
        [grid.weights @ ((grid.t - mean) / sd / 4) ** power for power in (1, 2)]
        for grid in (coarse, fine)
    )
    in_moments = np.abs(np.subtract(first, second)).max()
    return float(max(abs(coarse.log_mass - fine.log_mass), in_moments))
