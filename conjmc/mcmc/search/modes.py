"""Multi-start Newton optimisation of a batched density, and Laplace approximations at its modes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.numerics.arrays import Array, spans

type LogDensity = Callable[[Array], Array]

_ITERATIONS, _PATIENCE = 100, 25
_BLOCK = 128  # of points, whose distances stay in the cache
_SHAPED = 12  # steps, after which a start has about the local covariance
_NECK = 15.0  # a rise in log density
_LEVEL = 0.05  # a change in log density over half a standard deviation
_LARGEST = np.finfo(float).max
_ABYSS = 1e12  # times the best log density: a path that stalls down there is lost in rounding
_FLAT, _LONGEST_ON_SLOPE = 0.02, 64.0  # a curvature, and a step, in standard deviations
_STRIDES = 4.0 ** np.arange(-3, 4)


@dataclass(frozen=True)
class Mode:
    """A Laplace approximation: a Gaussian at `centre` with covariance `root @ root.T`.

    `searches` numbers the independent searches that reached it. Starts have the same form.
    """

    centre: Array
    root: Array
    logp: float
    searches: frozenset[int] = frozenset()

    @functools.cached_property
    def log_mass(self) -> float:
        constant = len(self.centre) * np.log(2 * np.pi) / 2
        return float(self.logp + (constant + np.linalg.slogdet(self.root).logabsdet))

    @property
    def conditional_sds(self) -> Array:
        """Each coordinate's standard deviation given the others."""
        return np.asarray(1 / np.linalg.norm(np.linalg.inv(self.root), axis=0))

    def upright(self) -> "Mode":
        """With the Cholesky factor as its root, which does not depend on the optimiser's path."""
        triangle = np.linalg.qr(self.root.T, mode="r").T
        return dataclasses.replace(self, root=triangle * np.sign(np.diagonal(triangle)))

    def distance(self, points: Array) -> Array:
        """Mahalanobis distances from the centre."""
        white = (points - self.centre) @ np.linalg.inv(self.root).T
        return np.asarray(np.linalg.norm(white, axis=-1))


def stacked(modes: Sequence[Mode]) -> tuple[Array, ...]:
    """The centres, the roots and the log densities."""
    return tuple(map(np.array, zip(*((m.centre, m.root, m.logp) for m in modes), strict=True)))


def log_mass_of(modes: Sequence[Mode]) -> float:
    return float(np.logaddexp.reduce([mode.log_mass for mode in modes]))


def distances(modes: Sequence[Mode]) -> Array:
    """Mahalanobis distances from each mode (rows), under its covariance, to each other."""
    centres, roots, _ = stacked(modes)
    white = (centres - centres[:, None]) @ np.linalg.inv(roots).mT
    return np.asarray(np.sqrt(np.vecdot(white, white)))


def condition(roots: Array) -> Array:
    """At most a factor d more than the condition number, with each coordinate in its own units."""
    scaled = np.nan_to_num(roots / np.linalg.norm(roots, axis=-1, keepdims=True))
    return np.asarray(np.linalg.cond(scaled, "fro"))


def nearest_better(points: Array, logps: Array) -> tuple[Array, Array, Array]:
    """The points with any density, best first, each one's nearest better, and its squared distance.

    The best is its own neighbour, infinitely far.
    """
    order = np.flatnonzero(np.isfinite(logps))
    order = order[np.argsort(-logps[order])]
    # Ranks make the distances the same whatever the scales and tails of the prior.
    ranks = (points.argsort(0).argsort(0) / len(points))[order].astype(np.float32)
    squares = np.sum(ranks**2, axis=1)
    better, to_better = np.empty_like(order), np.empty(len(order), dtype=np.float32)
    for block in spans(len(order), _BLOCK):
        earlier = slice(block.stop)
        gaps = squares[block, None] + squares[earlier] - 2 * ranks[block] @ ranks[earlier].T
        gaps[:, block][np.tri(len(gaps), dtype=bool).T] = np.inf
        better[block], to_better[block] = gaps.argmin(1), gaps.min(1)
    return order, order[better], to_better


def choose_starts(points: Array, logps: Array, most: int) -> list[Mode]:
    """The points with no better one nearby, best first (nearest-better clustering)."""
    order, _, to_better = nearest_better(points, logps)
    if not len(order):
        return []
    usual = np.sort(to_better)[len(order) // 2]
    chosen = order[to_better >= 3 ** (2 / np.sqrt(points.shape[1])) * usual * 2][:most]
    lower, upper = np.sort(points[order], axis=0)[[len(order) // 4, 3 * len(order) // 4]]
    scales = np.maximum(upper - lower, 1e-8 * np.abs(lower) + 1e-100)
    root = np.diag(scales / len(points) ** (1 / points.shape[1]))
    return [Mode(points[i], root, logps[i]) for i in chosen]


class Funnel(Exception):
    """Every start leads to ever higher densities that hold no more mass."""


def find_modes(
    log_density: LogDensity,
    starts: Sequence[Mode],
    allow_funnel: bool = True,
    known: Sequence[Mode] = (),
) -> list[Mode]:
    """Newton's method from all the starts at once. The distinct modes, largest first.

    They include those already `known`. Without `allow_funnel`, it raises `Funnel` once every start
    is heading into the neck of one.
    """
    active, done, history = list(starts), list(known), list[Array]()
    for iteration in range(_ITERATIONS):
        if done and iteration > _PATIENCE:  # what is still far below has lost its way
            largest = max(done, key=lambda mode: mode.log_mass)  # a funnel's neck is higher
            active = [mode for mode in active if mode.logp > largest.logp - 30]
        if not active:
            break
        may_be_funnel = not (allow_funnel or done)
        if may_be_funnel and iteration >= _SHAPED:
            history.append(np.sort([(mode.logp, mode.log_mass) for mode in active], axis=0))
            rises = (history[-1] - past for past in history if len(past) == len(active))
            if any(np.all((rise[:, 0] > _NECK) & (rise[:, 1] < _NECK / 5)) for rise in rises):
                raise Funnel
        moved, converged = _step(log_density, active, iteration > _PATIENCE and not may_be_funnel)
        floor = max((m.logp - _ABYSS * (1 + abs(m.logp)) for m in done), default=-np.inf)
        paths = list(zip(active, moved, converged, strict=True))
        done, active = _distinct(
            [*done, *(new for _, new, stops in paths if stops)],
            [new for old, new, stops in paths if not stops and not new.logp == old.logp < floor],
        )
    return largest_first([*done, *active])


def held_modes(log_density: LogDensity, start: Array, sds: Array, is_held: Array) -> list[Mode]:
    """The modes of the other coordinates, with those that `is_held` marks fixed at `start`.

    The fixed ones keep their `sds`. There is no mode if `start` has no density.
    """

    def held(points: Array) -> Array:
        pull = np.sum(((points - start) / sds)[:, is_held] ** 2, axis=1) / 2
        return np.asarray(log_density(np.where(is_held, start, points)) - pull)

    if not (np.all(sds > 0) and np.isfinite(logp := held(start[None])[0])):
        return []
    return find_modes(held, [Mode(start, np.diag(sds), logp)])


def largest_first(modes: Sequence[Mode]) -> list[Mode]:
    return sorted(modes, key=lambda mode: -mode.log_mass)


def highest_first(modes: Sequence[Mode]) -> list[Mode]:
    return sorted(modes, key=lambda mode: -mode.logp)


def _distinct(done: list[Mode], active: list[Mode]) -> tuple[list[Mode], list[Mode]]:
    """Merge a mode into a finished or higher one, within a standard deviation of both."""
    modes = [*highest_first(done), *highest_first(active)]
    apart = distances(modes)
    near, kept = np.tril(np.maximum(apart, apart.T) <= 1, -1), np.ones(len(modes), dtype=bool)
    logps = np.array([mode.logp for mode in modes])
    near &= logps > logps[:, None] - 1  # a covariance that is too wide reaches lower modes
    for index in np.flatnonzero(near.any(1)):
        if len(homes := np.flatnonzero(near[index] & kept)):
            home, kept[index] = modes[homes[0]], False
            searches = home.searches | modes[index].searches
            modes[homes[0]] = dataclasses.replace(home, searches=searches)
    places = np.flatnonzero(kept)
    return [modes[i] for i in places if i < len(done)], [modes[i] for i in places if i >= len(done)]


def _step(log_density: LogDensity, modes: list[Mode], late: bool) -> tuple[list[Mode], Array]:
    """One Newton step with a line search: the new modes, and which of them have converged.

    If it is `late`, the covariance need not converge: on a ridge or among jumps it never does.
    """
    centres, roots, logps = stacked(modes)

    def at(offsets: Array) -> Array:
        points = centres[:, None] + offsets @ roots.mT
        return log_density(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])

    gradient, curvature = _finite_differences(at, logps, centres.shape[1])
    sizes, axes = np.linalg.eigh(curvature)
    # On a straight slope a step has no length of its own, and even the shortest stride overshoots.
    longest = np.where(np.abs(sizes) < _FLAT, _LONGEST_ON_SLOPE, np.inf)
    sizes = np.maximum(np.abs(sizes), _FLAT)
    newton = np.matvec(axes, (np.vecmat(gradient, axes) / sizes).clip(-longest, longest))

    trials = np.fmax(np.minimum(at(_STRIDES[:, None] * newton[:, None]), _LARGEST), -np.inf)
    # Stop at the first peak along the line: a higher one further on may be another mode.
    falling = np.diff(trials, append=-np.inf) <= 0
    stride = np.argmax(falling & (trials > logps[:, None]), axis=1)
    # Not as `logps + gain`, which from far below would round to a logp of zero.
    reached = np.maximum(trials[np.arange(len(modes)), stride], logps)
    gain = reached - logps
    centres = centres + np.matvec(roots, newton) * (_STRIDES[stride] * (gain > 0))[:, None]

    converged = (gain < 0.05) & np.all(np.abs(np.log(sizes)) < 0.5, axis=1)
    # The full correction would swing for ever on a density that is flatter than a Gaussian.
    power = np.where(converged[:, None] | (sizes > 20), -0.5, -0.4)
    updated = roots @ axes * np.minimum(sizes, 1e3)[:, None] ** power[:, None]
    lost = ~(np.abs(np.linalg.slogdet(updated).logabsdet) < 200 * centres.shape[1])
    lost |= ~(condition(updated) < 100 * limits.MAX_CONDITION)
    roots = np.where(lost[:, None, None], roots, updated)
    searches = (mode.searches for mode in modes)
    moved = [Mode(*parts) for parts in zip(centres, roots, reached, searches, strict=True)]
    return moved, converged | lost | (late & (gain < 0.05))


def _finite_differences(
    at: Callable[[Array], Array], logps: Array, dimension: int
) -> tuple[Array, Array]:
    """Gradient and negative Hessian over half a standard deviation, which smooths over kinks."""
    first, second, stencil = _stencil(dimension)
    # Far from a mode the density is so low that small steps drown in rounding.
    step = np.maximum(0.5, 1e-6 * np.sqrt(np.abs(logps)))[:, None]
    values = at(step[..., None] * stencil) - logps[:, None]
    # The two sides of each direction are on the middle axis.
    sides = (values.clip(-1e100, 1e100) + 0 * values).reshape(len(logps), 2, -1)
    if (unknown := np.isnan(sides)).any():
        sides = np.nan_to_num(np.where(unknown, -np.abs(sides[:, ::-1]), sides), nan=-10.0)
    # Beside a jump, the scale is that of the level side. The other would shrink it without end.
    other = np.abs(sides[:, ::-1])
    ahead, behind = np.where(other < _LEVEL, np.maximum(sides, -10 * other), sides).swapaxes(0, 1)
    bends = -(ahead + behind) / step**2
    curvature = bends[:, :dimension, None] * stencil[:dimension]
    mixed = bends[:, dimension:] - (bends[:, first] + bends[:, second]) / 2
    curvature[:, first, second] = curvature[:, second, first] = mixed
    return (ahead - behind)[:, :dimension] / (2 * step), curvature


@functools.lru_cache(maxsize=8)
def _stencil(dimension: int) -> tuple[Array, Array, Array]:
    """The pairs of coordinates, and unit steps along each coordinate and pair, ahead then back."""
    eye, (first, second) = np.eye(dimension), np.triu_indices(dimension, 1)
    directions = np.concatenate([eye, (eye[first] + eye[second]) / np.sqrt(2)])
    return first, second, np.concatenate([directions, -directions])
