"""The marginals of the variables that quadrature runs over."""

import numpy as np
import scipy

from conjmc.families.base import Frozen
from conjmc.families.mixture import Mixture, Nodes, moments
from conjmc.families.tabulated import CdfTable, Tabulated
from conjmc.mcmc.search.modes import Mode
from conjmc.numerics.arrays import Array
from conjmc.results.grid_mixtures import QuadratureRule
from conjmc.routes.quadrature.grid import Grid, OverBudget, fill, to_points, to_stretched
from conjmc.routes.quadrature.integration import Region
from conjmc.routes.quadrature.rejection import Proposals

_DEPTH = 20.0
_MOST_NODES = 400_000
_REFINEMENTS, _MOST_GAP = 3, 1e-3
_CLOUD_POWER, _MOST_KNOTS = 16, 40  # that are added


def of_variable(rule: QuadratureRule, name: str) -> Frozen:
    if name in rule.grids[0][0].case.values:
        values = np.stack([region.case.values[name] for region, _ in rule.grids])
        nodes = Nodes(np.maximum(rule.shares, np.finfo(float).tiny), np.zeros(len(values)))
        point_masses = scipy.stats.binom(0, 0.5, loc=values)
        return Mixture([(nodes, point_masses)], values.shape[1:])
    at_nodes = [(nodes, state.values[name]) for nodes, _, state, _, _ in rule.states(1)]
    mean, variance = map(np.asarray, moments([(nodes, x, 0 * x) for nodes, x in at_nodes]))
    tables = np.empty(mean.size, dtype=object)
    cloud = None
    for element in range(mean.size):
        tables[element] = _along_its_axis(rule, name, element)
        if tables[element] is None:
            cloud = cloud or _cloud(rule, name)
            tables[element] = _from_cloud(cloud[0][:, element], cloud[1])
    return Tabulated(tables.reshape(mean.shape), mean, variance)


def _values(region: Region, points: Array, name: str) -> Array:
    return region.case.marginal.coordinates.values(points)[name].reshape(len(points), -1)


def _along_its_axis(rule: QuadratureRule, name: str, element: int) -> CdfTable | None:
    """The table of an element that rises with one coordinate alone, as most do."""
    curves, grids = [], rule.quadrature.region_grids
    shares = scipy.special.softmax([grid.log_mass for _, grid in grids])
    for (region, grid), share in zip(grids, shares, strict=True):
        if share < 1e-9:
            continue
        mode = grid.mode
        steps = np.linalg.norm(mode.root, axis=1) * np.eye(len(mode.centre))
        points = mode.centre + np.vstack([0 * steps[0], steps])
        centre, *moved = _values(region, points, name)[:, element]
        moving = np.flatnonzero(moved != centre)
        if len(moving) != 1 or moved[moving[0]] < centre:
            return None
        # A bound such as `maximum(1, a)` is flat about the mode, and moves further out.
        nodes = to_points(mode, grid.t[grid.significant(_DEPTH)])[0]
        pinned = np.where(np.arange(len(steps)) == moving[0], nodes, mode.centre)
        found, alone = (_values(region, x, name)[:, element] for x in (nodes, pinned))
        if not np.allclose(found, alone, rtol=0, atol=1e-9 * (moved[moving[0]] - centre)):
            return None
        try:
            points, cdf = _coordinate_cdf(region, grid, moving[0])
        except OverBudget:
            return None
        curves.append((share, CdfTable(x := _values(region, points, name)[:, element], cdf), x))
    x = np.unique(np.concatenate([x[:: 1 + len(curves) // 8] for _, _, x in curves]))
    return CdfTable(x, np.sum([share * table.cdf(x) for share, table, _ in curves], axis=0))


def _coordinate_cdf(region: Region, grid: Grid, coordinate: int) -> tuple[Array, Array]:
    """Sum a grid whose first axis alone moves the coordinate, and interpolate along it."""
    mode, dimension = grid.mode, len(grid.spacing)
    order = np.roll(np.arange(dimension), -coordinate)
    triangle = Mode(mode.centre, mode.root[order], mode.logp).upright().root
    frame = Mode(mode.centre, triangle[np.argsort(order)], mode.logp)
    turn = np.linalg.solve(mode.root, frame.root)
    spacing = 1 / np.linalg.norm(turn / grid.spacing[:, None], axis=0)
    spacing[0] = min(spacing[0], 0.4)
    seeds = to_stretched(frame, to_points(mode, grid.subdivided(_DEPTH, np.full(dimension, 2)))[0])
    # A second mode may lie far off this frame's axes, where nodes are sparse. Two must agree.
    coarse = None
    for _ in range(_REFINEMENTS):
        turned = fill(region.log_density, frame, spacing, seeds, _DEPTH, _MOST_NODES)
        points, cdf = _first_axis_cdf(turned)
        x, cdf = points[:, coordinate], cdf * np.exp(turned.log_mass - grid.log_mass)
        agrees = coarse is not None and np.abs(np.interp(x, *coarse) - cdf).max() < _MOST_GAP
        if abs(cdf[-1] - 1) < _MOST_GAP and (agrees or len(region.modes) == 1):
            return points, cdf
        coarse, spacing = (x, cdf), 0.6 * spacing
    raise OverBudget


def _first_axis_cdf(turned: Grid) -> tuple[Array, Array]:
    spacing, dimension = turned.spacing, len(turned.spacing)
    first = turned.cells[:, 0].min()
    masses = np.bincount(turned.cells[:, 0] - first, turned.weights)
    knots = (first + np.arange(len(masses)) + turned.shift[0]) * spacing[0]
    t = np.zeros((min(64 * len(knots), max(4000, 2 * len(knots))), dimension))
    t[:, 0] = np.linspace(knots[0], knots[-1], len(t))
    # The floor, and the ceiling on the spline, keep it from ringing at a cliff.
    log_masses = np.log(masses + masses.max() * np.exp(-_DEPTH - 5))
    ceiling = np.interp(t[:, 0], knots, scipy.ndimage.maximum_filter1d(log_masses, 3)) + 0.05
    density = np.exp(np.minimum(scipy.interpolate.CubicSpline(knots, log_masses)(t[:, 0]), ceiling))
    step = (t[1, 0] - t[0, 0]) / spacing[0]
    cdf = scipy.integrate.cumulative_simpson(density, dx=step, initial=0)
    return to_points(turned.mode, t)[0], cdf


def _cloud(rule: QuadratureRule, name: str) -> tuple[Array, Array]:
    """Quasi-random values of the variable, with their weights."""
    quadrature = rule.quadrature
    sobol = scipy.stats.qmc.Sobol(quadrature.marginalised.dimension + 1, rng=0)
    which, points, ratios = Proposals(quadrature)(sobol.random_base2(_CLOUD_POWER))
    regions = [(quadrature.region_grids[i][0], which == i) for i in np.unique(which)]
    values = np.concatenate([_values(region, points[rows], name) for region, rows in regions])
    return values, np.concatenate([ratios[rows] for _, rows in regions])


def _from_cloud(values: Array, weights: Array) -> CdfTable:
    """Few knots keep the density smooth. More go where it misses, as between two modes."""
    order = np.argsort(values)
    order = order[weights[order] > 0]
    values, cdf = values[order], np.cumsum(weights[order]) / weights.sum()
    levels = scipy.special.ndtr(np.linspace(-3.6, 3.6, 49))
    knots = np.union1d([0, len(cdf) - 1], np.searchsorted(cdf, levels))
    for _ in range(_MOST_KNOTS):
        table = CdfTable(values[knots], cdf[knots])
        gaps = np.abs(table.cdf(values) - cdf)
        if gaps.max() < _MOST_GAP or gaps.argmax() in knots:
            break
        knots = np.union1d(knots, [gaps.argmax()])
    return table
