"""Finds the modes of a density that is evaluated in batches, and its spread about each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conjmc.arrays import Array, spans

type LogDensity = Callable[[Array], Array]

_ITERATIONS, _PATIENCE = 100, 25
_BLOCK = 128  # of points, whose distances stay in the cache
_SHAPED = 12  # steps, after which a start has about the spread of where it is
_NECK = 15.0  # a rise in log density
_STRIDES = 4.0 ** np.arange(-3, 4)


@dataclass(frozen=True)
class Mode:
    """About `centre` the density is like a Gaussian with covariance `root @ root.T`."""

    centre: Array
    root: Array
    height: float

    @property
    def log_mass(self) -> float:
        log_volume = (
            len(self.centre) * np.log(2 * np.pi) / 2 + np.linalg.slogdet(self.root).logabsdet
        )
        return float(self.height + log_volume)

    def distance(self, points: Array) -> Array:
        return np.asarray(
            np.linalg.norm((points - self.centre) @ np.linalg.inv(self.root).T, axis=-1)
        )


def choose_starts(points: Array, heights: Array, most: int) -> list[Mode]:
    """The scattered points that have no better one nearby, best first."""
    keep = np.flatnonzero(np.isfinite(heights))
    keep = keep[np.argsort(-heights[keep])]
    if not len(keep):
        return []
    # Ranks make the distances the same whatever the scales and tails of the prior.
    ranks = (points.argsort(0).argsort(0) / len(points))[keep].astype(np.float32)
    squares = np.sum(ranks**2, axis=1)
    to_better = np.empty(len(keep), dtype=np.float32)
    for own in spans(len(keep), _BLOCK):
        gaps = squares[own, None] + squares[: own.stop] - 2 * ranks[own] @ ranks[: own.stop].T
        gaps[:, own][np.tri(len(gaps), dtype=bool).T] = np.inf
        to_better[own] = gaps.min(1)
    chosen = keep[to_better >= 3 ** (2 / np.sqrt(points.shape[1])) * np.median(to_better) * 2][
        :most
    ]
    quartiles = np.quantile(points[keep], [0.25, 0.75], axis=0)
    spread = np.maximum(quartiles[1] - quartiles[0], 1e-8 * np.abs(quartiles[0]) + 1e-100)
    root = np.diag(spread / len(points) ** (1 / points.shape[1]))
    return [Mode(points[i], root, heights[i]) for i in chosen]


class Funnel(Exception):
    """Every start leads to ever higher densities that hold no more mass."""


def climb(log_density: LogDensity, starts: list[Mode], to_necks: bool = True) -> list[Mode]:
    """Newton's method from all the starts at once. The distinct modes, largest first.

    Unless it is to go `to_necks`, it raises `Funnel` once there is no other way up.
    """
    active, done, history = starts, list[Mode](), list[Array]()
    for iteration in range(_ITERATIONS):
        if done and iteration > _PATIENCE:  # what is still far below has lost its way
            active = [mode for mode in active if mode.height > done[0].height - 30]
        if not active:
            break
        if not (to_necks or done) and iteration >= _SHAPED:
            history.append(np.sort([(mode.height, mode.log_mass) for mode in active], axis=0))
            rises = (history[-1] - own for own in history if len(own) == len(active))
            if any(np.all((rise[:, 0] > _NECK) & (rise[:, 1] < _NECK / 5)) for rise in rises):
                raise Funnel
        moved, settled = _step(log_density, active)
        done = _distinct([*done, *(m for m, s in zip(moved, settled, strict=True) if s)], [])
        active = _distinct([m for m, s in zip(moved, settled, strict=True) if not s], done)
    return sorted(_distinct([*done, *active], []), key=lambda mode: -mode.log_mass)


def _distinct(modes: list[Mode], known: list[Mode]) -> list[Mode]:
    """Drop each mode that is within a standard deviation of a better one, in the spread of both."""
    kept: list[Mode] = []
    for mode in sorted(modes, key=lambda mode: -mode.height):
        if all(
            max(other.distance(mode.centre), mode.distance(other.centre)) > 1
            for other in (*known, *kept)
        ):
            kept.append(mode)
    return kept


def _step(log_density: LogDensity, modes: list[Mode]) -> tuple[list[Mode], Array]:
    centres, roots = np.stack([m.centre for m in modes]), np.stack([m.root for m in modes])
    heights = np.array([mode.height for mode in modes])

    def at(offsets: Array) -> Array:
        points = centres[:, None] + offsets @ roots.mT
        return log_density(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])

    slope, curvature = _differences(at, heights, centres.shape[1])
    sizes, axes = np.linalg.eigh(curvature)
    sizes = np.maximum(np.abs(sizes), 0.02)
    newton = np.matvec(axes, np.vecmat(slope, axes) / sizes)

    trials = np.nan_to_num(at(_STRIDES[:, None] * newton[:, None]), nan=-np.inf, neginf=-np.inf)
    # Stop at the first peak along the line: a higher one further on may be another mode.
    falling = np.diff(trials, append=-np.inf) <= 0
    stride = np.argmax(falling & (trials > heights[:, None]), axis=1)
    # Not as `heights + gain`, which from far below would round to a height of zero.
    reached = np.maximum(trials[np.arange(len(modes)), stride], heights)
    gain = reached - heights
    centres = centres + np.matvec(roots, newton) * (_STRIDES[stride] * (gain > 0))[:, None]

    settled = (gain < 0.05) & np.all(np.abs(np.log(sizes)) < 0.5, axis=1)
    # The full correction would swing for ever on a density that is flatter than a Gaussian.
    power = np.where(settled[:, None] | (sizes > 20), -0.5, -0.4)
    roots = roots @ axes * np.minimum(sizes, 1e3)[:, None] ** power[:, None]
    lost = ~(np.abs(np.linalg.slogdet(roots).logabsdet) < 200 * centres.shape[1])
    moved = [Mode(*parts) for parts in zip(centres, roots, reached, strict=True)]
    return moved, settled | lost


def _differences(
    at: Callable[[Array], Array], heights: Array, dimension: int
) -> tuple[Array, Array]:
    """Slope and negative curvature over half a standard deviation, which smooths over kinks."""
    eye, (first, second) = np.eye(dimension), np.triu_indices(dimension, 1)
    directions = np.concatenate([eye, (eye[first] + eye[second]) / np.sqrt(2)])
    # Far from a mode the density is so low that small steps drown in rounding.
    step = np.maximum(0.5, 1e-6 * np.sqrt(np.abs(heights)))[:, None]
    values = at(step[..., None] * np.concatenate([directions, -directions])) - heights[:, None]
    ahead, behind = np.split(np.clip(values, -1e100, 1e100) + 0 * values, 2, axis=1)
    ahead, behind = (
        np.where(np.isnan(a), -np.abs(b), a) for a, b in ((ahead, behind), (behind, ahead))
    )
    ahead, behind = np.nan_to_num(ahead, nan=-10.0), np.nan_to_num(behind, nan=-10.0)
    bends = -(ahead + behind) / step**2
    curvature = bends[:, :dimension, None] * eye
    mixed = bends[:, dimension:] - (bends[:, first] + bends[:, second]) / 2
    curvature[:, first, second] = curvature[:, second, first] = mixed
    return (ahead - behind)[:, :dimension] / (2 * step), curvature
