"""The trapezoid rule on an adaptive grid, which grows to follow the mass.

The rule converges exponentially on a smooth density. Coordinates are whitened at a mode, and
stretched by a sinh, so that a heavy tail takes few nodes.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.search.modes import LogDensity, Mode
from conjmc.numerics.arrays import Array, logsumexp

_STRETCH = 4.0
_REACH = 160.0  # in stretched units: 5e17 standard deviations


class OverBudget(Exception):
    """The grid would take more nodes than it may."""


def to_points(mode: Mode, t: Array) -> tuple[Array, Array]:
    """The points at stretched coordinates t, and the log Jacobian there."""
    points = mode.centre + _STRETCH * np.sinh(t / _STRETCH) @ mode.root.T
    return points, np.log(np.cosh(t / _STRETCH)).sum(-1) + np.linalg.slogdet(mode.root).logabsdet


def to_stretched(mode: Mode, points: Array) -> Array:
    white = (points - mode.centre) @ np.linalg.inv(mode.root).T
    return np.asarray(_STRETCH * np.arcsinh(white / _STRETCH))


@dataclass(frozen=True)
class Grid:
    """A grid's nodes, at `t = (cells + shift) * spacing`, in the order of their codes.

    `logps` is the log density of t, and NaN where that could not be computed. The nodes reach
    `depth` below the highest.
    """

    mode: Mode
    spacing: Array
    shift: Array
    cells: Array
    logps: Array
    depth: float = 0.0

    @property
    def t(self) -> Array:
        return np.asarray((self.cells + self.shift) * self.spacing)

    @functools.cached_property
    def log_weights(self) -> Array:
        return np.where(np.isnan(self.logps), -np.inf, self.logps + np.log(self.spacing).sum())

    @functools.cached_property
    def log_mass(self) -> float:
        return logsumexp(self.log_weights)

    @property
    def weights(self) -> Array:
        return np.asarray(np.exp(self.log_weights - self.log_mass))

    def significant(self, depth: float) -> Array:
        return np.asarray(self.log_weights > self.log_weights.max() - depth)

    def covers(self, points: Array) -> Array:
        """Whether each point is in the cell of a node within its depth."""
        cells = np.rint(to_stretched(self.mode, points) / self.spacing - self.shift)
        cells = cells.clip(self.cells.min(0) - 1, self.cells.max(0) + 1).astype(np.int64)
        return np.isin(_encode(cells), _encode(self.cells[self.significant(self.depth)]))

    @functools.cached_property
    def beside(self) -> Array:
        """The nodes (axis, side, node) one cell behind and ahead; -1 off the grid."""
        codes, strides = _encode(self.cells), _strides(len(self.spacing))
        return _find(codes, codes + strides[:, None, None] * np.array([[-1], [1]]))

    @property
    def neighbours(self) -> Array:
        """The log densities at `beside`."""
        return np.where(self.beside >= 0, self.logps[self.beside], -np.inf)

    def unresolved(self) -> tuple[float, float]:
        """The shares of the mass that may be missed at a jump, and where the density is NaN."""
        beside = self.neighbours
        with np.errstate(invalid="ignore"):
            at_jump = np.any(beside < self.logps - 100, axis=(0, 1))
        by_nan = np.isnan(beside).any((0, 1))
        # What lies beyond a NaN node does not shrink with the spacing.
        beyond = self.weights @ by_nan * 5 / self.spacing.min(initial=1)
        return float(self.weights @ at_jump / 2), float(beyond)

    def roughness(self) -> Array:
        """For each axis, the density's spectrum near the highest frequency resolved."""
        return np.asarray(np.abs(self.weights @ np.exp(0.9j * np.pi * self.cells)))

    def subdivided(self, depth: float, parts: Array) -> Array:
        """Points t that split each significant cell into `parts` along the axes."""
        steps = [(np.arange(count) + 0.5) / count - 0.5 for count in parts]
        offsets = np.array(list(itertools.product(*steps))) * self.spacing
        return np.concatenate(self.t[self.significant(depth)] + offsets[:, None])


def spacing_for(mode: Mode, other: Mode) -> Array:
    """The widest at which a grid about `mode` does not step over the `other`."""
    nudged = to_stretched(mode, other.centre) + 0.01 * np.eye(len(mode.centre))
    return np.asarray(0.012 / other.distance(to_points(mode, nudged)[0]))


def ball(dimension: int, radius: float, spacing: float) -> Array:
    axis = np.arange(-radius, radius + spacing / 2, spacing)
    points = np.array(list(itertools.product(axis, repeat=dimension)))
    return np.asarray(points[np.linalg.norm(points, axis=1) <= radius])


def fill(
    log_density: LogDensity, mode: Mode, spacing: Array, seeds: Array, depth: float, budget: float
) -> Grid:
    """Flood fill from `seeds`, until all nodes within `depth` of the top have neighbours."""
    dimension = len(spacing)
    # Each spacing has its own offset, so that the errors of two grids are unrelated.
    shift = np.modf(1000 * np.sqrt(np.arange(2, 2 + dimension)) * spacing)[0]
    strides = _strides(dimension)
    new = _sorted_set(_encode(np.rint(seeds / spacing - shift).astype(np.int64)))
    codes, logps, top = np.empty(0, dtype=np.int64), np.empty(0), -np.inf
    for round_number in itertools.count():
        if len(codes) + len(new) > budget:
            raise OverBudget
        t = (_decode(new, dimension) + shift) * spacing
        points, log_jacobian = to_points(mode, t)
        in_reach = np.abs(t).max(1, initial=0) < _REACH
        new_logps = np.where(in_reach, log_density(points) + log_jacobian, np.nan)
        places, top = np.searchsorted(codes, new), np.nanmax(new_logps, initial=top)
        codes, logps = np.insert(codes, places, new), np.insert(logps, places, new_logps)
        edge = new[new_logps > top - depth]
        beside = edge[:, None] + np.concatenate([strides, -strides])
        missing = _find(codes, beside) < 0
        if not missing.any():
            break
        # A long tail is followed in longer and longer strides.
        outward = (beside - edge[:, None])[missing]
        reach = np.arange(min(2 ** (round_number // dimension), 64 // dimension**2))
        new = _sorted_set(beside[missing][:, None] + outward[:, None] * reach)
        new = new[_find(codes, new) < 0]
    return Grid(mode, spacing, shift, _decode(codes, dimension), logps, depth)


def _sorted_set(codes: Array) -> Array:
    """`np.unique` hashes integers, which is many times slower on these."""
    codes = np.sort(codes, axis=None)
    return np.delete(codes, np.flatnonzero(codes[1:] == codes[:-1]))


def _find(codes: Array, wanted: Array) -> Array:
    """The places of `wanted` among the sorted `codes`, and -1 for those that are absent."""
    places = np.minimum(np.searchsorted(codes, wanted), len(codes) - 1)
    return np.where(codes[places] == wanted, places, -1)


def _strides(dimension: int) -> Array:
    return np.asarray(1 << 60 // max(dimension, 2) * np.arange(dimension)[::-1])


def _half(dimension: int) -> int:
    return 1 << 60 // max(dimension, 2) - 1


def _encode(cells: Array) -> Array:
    if np.abs(cells).max(initial=0) >= _half(cells.shape[1]) - 64:
        raise OverBudget
    return np.asarray((cells + _half(cells.shape[1])) @ _strides(cells.shape[1]))


def _decode(codes: Array, dimension: int) -> Array:
    half = _half(dimension)
    return np.asarray(codes[:, None] // _strides(dimension) % (2 * half) - half)
