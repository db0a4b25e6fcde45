"""Looks for a density's modes everywhere: from the prior, a recipe's starts and dense scans."""

import itertools

import numpy as np
from scipy import ndimage

from tests.random_models.integration import Frame, widths

_PRIOR_DRAWS, _WIDE_POINTS = 24, 1000
_FROM_PRIOR, _FROM_WIDE, _FROM_SCAN = 10, 6, 10  # how many points of each are climbed from
_STEP_LENGTHS = 4.0 ** np.arange(-7, 2)


def explore(target, rng):
    """A Student-t as wide as the prior, and points that include every mode that was found."""
    draft, height = target.draft, target.log_density
    known = np.array([target.point(draft.truth | start) for start in [{}, *draft.starts]])
    prior = np.array([target.point(_from_prior(draft, rng)) for _ in range(_PRIOR_DRAWS)])
    low, centre, high = np.nanquantile(prior, [0.1, 0.5, 0.9], axis=0)
    wide = Frame(centre, np.diag(high - low) / 2)
    scattered = wide.propose(rng, _WIDE_POINTS)[0]
    starts = [known, prior[:_FROM_PRIOR], scattered[np.argsort(-height(scattered))[:_FROM_WIDE]]]
    scanned = []
    for scan in draft.scans:
        for grid in _grids(target, scan, known):
            points = grid.reshape(-1, len(centre))
            heights = height(points)
            on_grid = heights.reshape(grid.shape[:-1])
            peaks = np.flatnonzero(on_grid == ndimage.maximum_filter(on_grid, 3, mode="nearest"))
            starts.append(points[peaks[np.argsort(-heights[peaks])[:_FROM_SCAN]]])
            scanned.append(points[heights > heights.max() - 15])
    modes = find_modes(height, np.concatenate(starts), widths(height, target.start))
    # A climb from a poor scale can step off a narrow peak, so scan again at the best mode's scale.
    for scan in draft.scans:
        [grid] = _grids(target, scan, modes[[height(modes).argmax()]])
        heights = height(points := grid.reshape(-1, len(centre)))
        scanned.append(points[heights > heights.max() - 15])
    return wide, np.concatenate([modes, known, *scanned])


def _from_prior(draft, rng):
    values = {}
    for node in draft.free:
        values[node.name] = node.law(values).draw(rng, node.value.shape[:-2])
    return values


def _grids(target, scan, known):
    """The scan's grid through each known point that differs in the other coordinates."""
    ends = itertools.accumulate(node.size for node in target.outer)
    axes = {
        end - 1: node.support.inverse(scan[node.name])
        for node, end in zip(target.outer, ends, strict=True)
        if node.name in scan
    }
    mesh = np.stack(np.meshgrid(*axes.values()), -1)
    known = known.copy()
    known[:, list(axes)] = 0
    for point in np.unique(known, axis=0):
        grid = np.tile(point, (*mesh.shape[:-1], 1))
        grid[..., list(axes)] = mesh
        yield grid


def find_modes(height, points, scales):
    """BFGS from all the points at once, with differences for the gradient."""
    size, eye = len(scales), np.eye(len(scales))

    def around(own, moves):
        return height((own[:, None] + moves * scales).reshape(-1, size)).reshape(len(own), -1)

    def gradient(own, heights):
        slopes = (around(own, 1e-4 * eye) - heights[:, None]) / 1e-4
        return np.where(np.isfinite(slopes), slopes, 0)

    heights = height(points)
    points, heights = points[np.isfinite(heights)], heights[np.isfinite(heights)]
    slopes, moving = gradient(points, heights), np.arange(len(points))
    inverse = eye / np.maximum(np.linalg.norm(slopes, axis=1) / 10, 1)[:, None, None]
    for _ in range(60):
        moves = _STEP_LENGTHS[:, None] * np.matvec(inverse[moving], slopes[moving])[:, None]
        tried = around(points[moving], moves)
        rose = tried.max(1) > heights[moving] + 1e-3
        step, moving = moves[rose, tried[rose].argmax(1)], moving[rose]
        if not len(moving):
            break
        points[moving] += step * scales
        heights[moving] = tried[rose].max(1)
        change = slopes[moving] - gradient(points[moving], heights[moving])
        slopes[moving] -= change
        curvature = np.vecdot(step, change)
        scaled = (step / np.where(curvature > 0, curvature, np.inf)[:, None])[..., None]
        shear = eye - scaled * change[:, None]
        inverse[moving] = shear @ inverse[moving] @ shear.mT + scaled * step[:, None]
    return points
