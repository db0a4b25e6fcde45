"""Grids for modes with next to no mass, which are far enough away to sway a mean or a variance."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.search.modes import Mode
from conjmc.numerics.arrays import Array
from conjmc.routes.quadrature.grid import Grid, OverBudget, ball, fill
from conjmc.routes.quadrature.integration import Quadrature, Region

_LEAST_SWAY = np.log(1e-6)
_MOST_GRIDS, _MOST_NODES, _SPACING = 8, 60_000, 0.5


@dataclass(frozen=True)
class _Uncovered(Region):
    """The mass that the case's other `grids` leave out, when they are summed to `depth`."""

    grids: Sequence[Grid]
    depth: float

    def is_covered(self, points: Array) -> Array:
        return np.asarray(np.any([grid.covers(points, self.depth) for grid in self.grids], axis=0))

    def log_density(self, points: Array) -> Array:
        return np.where(self.is_covered(points), -np.inf, self.case.marginal.log_density(points))


def with_far_modes(
    quadrature: Quadrature, grids: Sequence[tuple[Region, Grid]], depth: float
) -> list[tuple[Region, Grid]]:
    """`grids`, which reach `depth` below their peaks, and then one for each such mode."""
    grids, dimension = list(grids), quadrature.marginalised.dimension
    if not dimension:
        return grids
    top, most = grids[0][1].mode, len(grids) + _MOST_GRIDS
    modes = [
        (_log_sway(mode, top), case, mode)
        for case, result in quadrature.found
        for mode in (*result.modes, *result.faint)
    ]
    for sway, case, mode in sorted(modes, key=lambda entry: -entry[0]):
        if sway < _LEAST_SWAY or len(grids) == most:
            break
        region = _Uncovered(case, [mode], [], [x for own, x in grids if own.case is case], depth)
        if not region.is_covered(mode.centre[None]).any():
            spacing, seeds = np.full(dimension, _SPACING), ball(dimension, 2, _SPACING)
            with contextlib.suppress(OverBudget):  # a ridge, or the noise of rounding
                grid = fill(region.log_density, mode, spacing, seeds, depth, _MOST_NODES)
                grids += [(region, grid)] if np.isfinite(grid.log_mass) else []
    return grids


def _log_sway(mode: Mode, top: Mode) -> float:
    """A generous guess at the mode's share of a variance. Any coordinate may be a logarithm."""
    reach = np.abs(mode.centre - top.centre) + 3 * np.linalg.norm(mode.root, axis=1)
    log_distance = np.maximum(np.log1p(top.distance(mode.centre)), reach.max())
    return float(mode.log_mass - top.log_mass + 2 * log_distance)
