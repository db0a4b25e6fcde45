"""Groups modes into basins, by the depth of the valleys between them."""

from collections.abc import Sequence

import numpy as np

from conjmc.mcmc.search.modes import LogDensity, Mode, distances, highest_first, stacked
from conjmc.numerics.arrays import Array

# Closer together at the ends, where the valley beside a narrow peak lies.
_ALONG = np.array([0.04, 0.2, 0.4, 0.6, 0.8, 0.96])
_NEIGHBOURS = 4
DEPTH = 5.0  # of a valley that separates two basins, in log density


def rims(logps: Array) -> Array:
    """The level that water would stand at over each point of a line, along the first axis."""
    return np.asarray(np.minimum(np.fmax.accumulate(logps), np.fmax.accumulate(logps[::-1])[::-1]))


def depths(log_density: LogDensity, ends: Array, logps: Array) -> Array:
    """The depth of the valley on each segment. `ends` is (2, lines, d), and `logps` (2, lines)."""
    points = ends[0] + _ALONG[:, None, None] * (ends[1] - ends[0])
    inner = log_density(points.reshape(-1, ends.shape[-1])).reshape(points.shape[:2])
    path = np.vstack([logps[0], np.where(np.isnan(inner), -np.inf, inner), logps[1]])
    return np.asarray((rims(path) - path).max(0))


def basins(log_density: LogDensity, modes: Sequence[Mode]) -> list[list[Mode]]:
    """The modes in sets that only deep valleys separate, each with its highest first."""
    modes = highest_first(modes)
    if len(modes) < 2:
        return [modes] if modes else []
    apart = distances(modes)
    nearest = np.minimum(apart, apart.T)
    pairs = np.array(
        [(i, j) for i in range(len(modes)) for j in np.argsort(nearest[i, :i])[:_NEIGHBOURS]]
    )
    centres, _, logps = stacked(modes)
    saddles = logps[pairs[:, 0]] - depths(log_density, centres[pairs.T], logps[pairs.T])
    tops = np.arange(len(modes))
    for index in np.argsort(-saddles):  # single linkage, from the highest saddle down
        higher, lower = np.sort(tops[pairs[index]])
        if saddles[index] > logps[lower] - DEPTH:
            tops[tops == lower] = higher
    return [[modes[i] for i in np.flatnonzero(tops == top)] for top in np.unique(tops)]
