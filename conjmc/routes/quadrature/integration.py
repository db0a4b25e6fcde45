"""Integrates over the remainder, to an error that is estimated and must hold."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.eliminate.remainder import Case, Marginalised
from conjmc.errors import Refused, quoted
from conjmc.mcmc.search.independent import SearchResult
from conjmc.mcmc.search.modes import Mode, log_mass_of
from conjmc.numerics.arrays import Array
from conjmc.routes.quadrature.grid import Grid, OverBudget, ball, fill, to_points, to_stretched

DEPTH = 14.0
_AIMS = {1: 1e-8, 2: 2e-6}  # in few dimensions, far more than the tolerance costs next to nothing
_LEAST_SHARE = 1e-10


@dataclass(frozen=True)
class Region:
    """The mass about some modes of one case, which a deep valley parts from the `others`."""

    case: Case
    modes: Sequence[Mode]
    others: Sequence[Mode]

    def log_density(self, points: Array) -> Array:
        logps = self.case.marginal.log_density(points)
        if not self.others:
            return logps
        own, other = (
            np.max([mode.logp - mode.distance(points) ** 2 / 2 for mode in modes], axis=0)
            for modes in (self.modes, self.others)
        )
        return np.where(own >= other, logps, -np.inf)

    @functools.cached_property
    def log_mass(self) -> float:
        return log_mass_of(self.modes)


@dataclass(frozen=True)
class Quadrature:
    """`error` is the estimated error of `log_evidence`."""

    marginalised: Marginalised
    pieces: Sequence[tuple[Region, Grid]]
    log_evidence: float
    error: float


def integrate(part: Marginalised, located: Sequence[SearchResult]) -> Quadrature:
    """`located` has the modes of each case. Raises `Refused` if the error stays too large."""
    cases = [(case, own) for case, own in zip(part.cases, located, strict=True) if own.basins]
    of_cases = scipy.special.softmax([log_mass_of(found.modes) for _, found in cases])
    unseen = float(of_cases @ [found.unseen + _beyond_the_most(found) for _, found in cases])
    if unseen > limits.QUADRATURE_TOLERANCE:
        raise Refused(
            part.remainder,
            f"{quoted(part.remainder)} may have more modes than quadrature can find and cover",
        )
    regions = [
        r
        for case, found in cases
        for r in _regions(case, found.modes[: limits.MAX_QUADRATURE_MODES])
    ]
    log_masses = np.array([region.log_mass for region in regions])
    shares = scipy.special.softmax(log_masses)
    pieces, errors = [], []
    for region, share in zip(regions, shares, strict=True):
        if share > _LEAST_SHARE or not part.dimension:
            slack = min((1 + 1 / (len(regions) * max(share, _LEAST_SHARE))) / 2, 300)
            try:
                grid, error = _converged(region, slack)
            except OverBudget:
                error = np.inf
            if error < 1:
                pieces.append((region, grid))
                errors.append(error)
            else:  # it is left out, and Laplace's approximation may be short of its mass
                unseen += 10 * share
            if (
                share * min(error, 10) > 100 * limits.QUADRATURE_TOLERANCE
            ):  # the other regions cannot make up for it
                unseen = np.inf
                break
    log_masses = np.array([grid.log_mass for _, grid in pieces])
    error = unseen + (float(scipy.special.softmax(log_masses) @ errors) if pieces else np.inf)
    if not error <= limits.QUADRATURE_TOLERANCE:
        estimate = f": its error is about {error:.1g}" if np.isfinite(error) else ""
        raise Refused(
            part.remainder, f"Quadrature over {quoted(part.remainder)} does not converge{estimate}"
        )
    return Quadrature(part, pieces, float(scipy.special.logsumexp(log_masses)), error)


def _beyond_the_most(found: SearchResult) -> float:
    """The share of the modes that get no lattice."""
    return float(
        scipy.special.softmax([m.log_mass for m in found.modes])[
            limits.MAX_QUADRATURE_MODES :
        ].sum()
    )


def _regions(case: Case, modes: Sequence[Mode]) -> list[Region]:
    sets: list[list[Mode]] = []
    for mode in modes:
        homes = [found for found in sets if any(_joined(case, mode, m) for m in found)]
        if not homes:
            sets.append([mode])
            continue
        homes[0] += [*(m for bridged in homes[1:] for m in bridged), mode]
        sets = [found for found in sets if not any(found is bridged for bridged in homes[1:])]
    return [
        Region(case, own, [m for other in sets if other is not own for m in other]) for own in sets
    ]


def _joined(case: Case, first: Mode, second: Mode) -> bool:
    """Unless the border that `Region` would draw between them lies in a deep valley."""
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
    """Refine until two lattices agree. Their difference is then about the coarser one's error."""
    mode, marginal = region.modes[0], region.case.marginal
    dimension = marginal.dimension
    if not dimension:
        return Grid(
            mode, np.empty(0), np.empty(0), np.empty((1, 0), int), np.array([mode.logp])
        ), 0.0
    aim = slack * _AIMS.get(dimension, limits.QUADRATURE_TOLERANCE / 2)
    depth = DEPTH + 4 * max(3 - dimension, 0)
    budget = float(
        np.clip(
            limits.QUADRATURE_WORK / marginal.work,
            limits.MIN_QUADRATURE_NODES,
            limits.MAX_QUADRATURE_NODES,
        )
    )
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
        ratio = np.where(
            rough >= min(0.05 * rough.max(), 0.003), 0.55 if dimension < 3 else 0.7, 0.9
        )
        seeds = np.concatenate([grid.subdivided(depth + 1, np.full(dimension, 2)), peaks])
        try:
            finer = fill(region.log_density, mode, grid.spacing * ratio, seeds, depth, budget)
        except OverBudget:
            return grid, max(errors[-2:]) + rounding
        at_walls, lost = finer.unresolved()
        errors.append(_difference(grid, finer) + at_walls + lost)
        grid = finer
        floor = max(
            aim, rounding, min(2 * lost, limits.QUADRATURE_TOLERANCE / 10)
        )  # no spacing finds what is lost
        # At a jump the differences are erratic, so one that is small may be so by chance.
        if errors[-1] <= floor and (dimension > 2 or errors[-2] <= 1e-3 * slack):
            return grid, errors[-1] + rounding + np.exp(-depth)


def _first_spacing(region: Region) -> Array:
    """Fine enough not to step over the narrowest of the modes."""
    main, *lesser = region.modes
    spacing = np.full(len(main.centre), 1.0 if len(main.centre) > 2 else 0.8)
    for mode in lesser:
        if mode.log_mass > main.log_mass + np.log(limits.QUADRATURE_TOLERANCE / 100):
            steps = to_points(main, to_stretched(main, mode.centre) + 0.01 * np.eye(len(spacing)))[
                0
            ]
            spacing = np.minimum(spacing, 0.012 / mode.distance(steps))
    return spacing


def _difference(coarse: Grid, fine: Grid) -> float:
    """In the log mass, and in the first two moments, which seldom also agree by chance."""
    mean = fine.weights @ fine.t
    spread = np.sqrt(fine.weights @ (fine.t - mean) ** 2)
    first, second = (
        [grid.weights @ ((grid.t - mean) / spread / 4) ** power for power in (1, 2)]
        for grid in (coarse, fine)
    )
    return float(
        max(abs(coarse.log_mass - fine.log_mass), np.abs(np.subtract(first, second)).max())
    )
