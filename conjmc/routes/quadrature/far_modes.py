"""Grids for modes with next to no mass, which are far enough away to sway a mean or a variance."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.search.modes import Mode
from conjmc.numerics.arrays import Array
from conjmc.routes.quadrature.grid import (
    Grid,
    OverBudget,
    ball,
    fill,
    spacing_for,
    to_points,
    to_stretched,
)
from conjmc.routes.quadrature.integration import Quadrature, Region

_LEAST_SWAY = np.log(1e-6)
_MOST_MODES, _MOST_NODES = 8, 60_000
_MOST_SHORTFALL = 3.0  # of a grid's depth below one of its modes


@dataclass(frozen=True)
class FarRegion(Region):
    """The mass that the case's other `grids` leave out."""

    grids: Sequence[Grid]

    def log_density(self, points: Array) -> Array:
        is_covered = np.any([grid.covers(points) for grid in self.grids], axis=0)
        return np.where(is_covered, -np.inf, self.case.marginal.log_density(points))


def with_far_modes(
    quadrature: Quadrature, grids: Sequence[tuple[Region, Grid]], depth: float
) -> list[tuple[Region, Grid]]:
    """`grids`, which reach `depth` below their peaks, extended as far below each such mode."""
    grids, dimension = list(grids), quadrature.marginalised.dimension
    if not dimension:
        return grids
    sways = [
        (_log_sway(mode, grids[0][1].mode), case, mode)
        for case, result in quadrature.found
        for mode in (*result.modes, *result.faint)
    ]
    sways.sort(key=lambda entry: -entry[0])
    modes = [(case, mode) for sway, case, mode in sways if sway >= _LEAST_SWAY]
    # A grid must have its final depth before another takes what it leaves out.
    for index, (region, grid) in enumerate(grids):
        own = [mode for case, mode in modes if case is region.case]
        grids[index] = region, _deepened(region, grid, own, depth)
    step = 0.5 if dimension < 3 else 0.8
    spacing, seeds, tried = np.full(dimension, step), ball(dimension, 2, step), 0
    for case, mode in modes:
        others = [grid for region, grid in grids if region.case is case]
        if any(grid.covers(mode.centre[None])[0] for grid in others):
            continue
        region = FarRegion(case, [mode], [], others)
        with contextlib.suppress(OverBudget):  # a ridge, or the noise of rounding
            grid = fill(region.log_density, mode, spacing, seeds, depth, _MOST_NODES)
            if np.isfinite(grid.log_mass):
                own = [mode for its_case, mode in modes if its_case is case]
                grids.append((region, _deepened(region, grid, own, depth)))
        if (tried := tried + 1) == _MOST_MODES:
            break
    return grids


def _deepened(region: Region, grid: Grid, modes: Sequence[Mode], depth: float) -> Grid:
    """The grid to `depth` below those of the modes that it runs into, if it can be had.

    A mode near a grid's rim would be cut short, and would look like a tail that diverges.
    """
    if not modes:
        return grid
    centres = np.stack([mode.centre for mode in modes])
    peaks, is_own = to_stretched(grid.mode, centres), [mode is grid.mode for mode in modes]
    logps = region.log_density(centres) + to_points(grid.mode, peaks)[1]
    for _ in range(_MOST_MODES):
        wanted = np.nanmax(grid.logps) - logps + depth
        is_near = np.isfinite(wanted) & (grid.covers(centres) | is_own)
        if not (short := np.flatnonzero(is_near & (wanted > grid.depth + _MOST_SHORTFALL))).size:
            break
        widest = np.min([spacing_for(grid.mode, modes[int(i)]) for i in short], axis=0)
        # A skewed mode needs closer nodes, which are cheap in few dimensions.
        spacing = np.minimum(grid.spacing, widest * min(len(widest) / 3, 1))
        parts, budget = np.ceil(grid.spacing / spacing), _MOST_NODES + 2 * len(grid.cells)
        if parts.prod() * grid.significant(grid.depth).sum() > budget:
            break
        seeds = np.concatenate([grid.subdivided(grid.depth, parts.astype(int)), peaks[short]])
        try:
            deeper = fill(region.log_density, grid.mode, spacing, seeds, max(wanted[short]), budget)
        except OverBudget:
            break
        # A tail that cannot be followed to the new rim would seem to have ended.
        if np.isnan(deeper.neighbours[..., deeper.significant(deeper.depth)]).any():
            break
        grid = deeper
    return grid


def _log_sway(mode: Mode, top: Mode) -> float:
    """A generous guess at the mode's share of a variance. Any coordinate may be a logarithm."""
    reach = np.abs(mode.centre - top.centre) + 3 * np.linalg.norm(mode.root, axis=1)
    log_distance = np.maximum(np.log1p(top.distance(mode.centre)), reach.max())
    return float(mode.log_mass - top.log_mass + 2 * log_distance)
