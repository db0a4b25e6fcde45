"""Tempered sequential Monte Carlo, from a wide Student-t to the posterior, to find its basins.

The populations share NumPy calls and nothing else. Their weights for the modes would be too rough
to use, so they only say where to start the optimiser.
"""

from collections.abc import Callable, Iterator

import numpy as np

from conjmc.mcmc.search import valleys
from conjmc.mcmc.search.modes import LogDensity, Mode, nearest_better
from conjmc.numerics.arrays import Array

_DEGREES = 3.0  # of freedom, of the Student-t
_MOST_STAGES, _MOVES = 80, 4
_JUMP_SHARE = 0.1  # of the moves, which go a whole difference and so from mode to mode
_JITTER = 0.035  # of each step, so that it leaves the lines between the particles
_STEPS = np.geomspace(0.1, 100, 16)[:, None, None]
_VALLEY = 1.0  # in tempered log density


def metropolis_moves(
    log_density: LogDensity,
    log_target: Callable[[Array, Array], Array],
    points: Array,
    logps: Array,
    count: int,
    rng: np.random.Generator,
) -> Iterator[tuple[Array, Array]]:
    """The particles and their logps after each move. The target is a function of both."""
    targets = log_target(points, logps)
    for _ in range(count):
        tried = _differential_evolution(points, rng)
        tried_logps = _evaluate(log_density, tried)
        tried_targets = log_target(tried, tried_logps)
        accept = tried_targets - targets > -rng.standard_exponential(logps.shape)
        points = np.where(accept[..., None], tried, points)
        logps = np.where(accept, tried_logps, logps)
        targets = np.where(accept, tried_targets, targets)
        yield points, logps


def _evaluate(log_density: LogDensity, points: Array) -> Array:
    return computable(log_density(points.reshape(-1, points.shape[-1]))).reshape(points.shape[:-1])


def _differential_evolution(points: Array, rng: np.random.Generator) -> Array:
    """A symmetric proposal for each of (populations, particles, d), in some of its coordinates."""
    populations, count, dimension = points.shape
    # A row for each coordinate, as NumPy is slow along a short last axis.
    rows = np.ascontiguousarray(points.reshape(-1, dimension).T)
    partners = rng.integers(count, size=(2, populations, count))
    partners = (partners + count * np.arange(populations)[:, None]).reshape(2, -1)
    order, (share, size, jump) = rng.random(rows.shape), rng.random((3, rows.shape[1]))
    moving = order <= np.maximum(2 * share**2, order.min(0))
    stride = np.exp(np.log(10) * (size - 0.7)) / np.sqrt(moving.sum(0))
    steps = rows.take(partners[0], axis=1) - rows.take(partners[1], axis=1)
    steps *= moving * np.where(jump < _JUMP_SHARE, 1, stride)
    if dimension > 1:
        steps *= rng.uniform(1 - _JITTER, 1 + _JITTER, rows.shape)
    return np.asarray((rows + steps).T.reshape(points.shape))


def computable(log_densities: Array) -> Array:
    """With -inf for NaN and +inf, so that no particle goes where the density fails."""
    return np.where(log_densities < np.inf, log_densities, -np.inf)


def resampled(log_weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Indices, by systematic resampling."""
    totals = np.cumsum(np.exp(log_weights - log_weights.max()))
    marks = (rng.random() + np.arange(count)) / count * totals[-1]
    return np.asarray(np.searchsorted(totals, marks))


def tempered_starts(
    log_density: LogDensity,
    centre: Array,
    scale: Array,
    searches: int,
    particles: int,
    most: int,
    rng: np.random.Generator,
) -> list[Mode]:
    """For each search, up to `most` points that a valley separates from the nearest better one.

    They come from every stage, as a population may lose a narrow mode before it has grown.
    """
    width = np.sqrt(_DEGREES) * scale[:, None]

    def log_reference(points: Array) -> Array:
        scores = (np.ascontiguousarray(points.reshape(-1, len(centre)).T) - centre[:, None]) / width
        total = np.log1p(scores * scores).sum(0).reshape(points.shape[:-1])
        return np.asarray(-(_DEGREES + 1) / 2 * total)

    initial = centre + scale * rng.standard_t(_DEGREES, (searches, particles, len(centre)))
    stages = _temper(log_density, log_reference, initial, rng)
    points, logps, betas = (np.stack(x, axis=1) for x in zip(*stages, strict=True))
    shares = np.append(np.full(len(stages) - 1, min(2 / len(stages), 1)), 0.5)
    starts = []
    for search in range(searches):
        stage, particle = np.nonzero(rng.random(logps.shape[1:]) < shares[:, None])
        pool, pool_logps = points[search, stage, particle], logps[search, stage, particle]
        order, better, _ = nearest_better(pool, pool_logps)
        pairs = np.stack([order, better])
        depths = valleys.depths(log_density, pool[pairs], pool_logps[pairs])
        apart = (depths * betas[search, stage[order]] > _VALLEY) | (order == better)
        starts += [
            Mode(pool[i], _start_root(points[search, stage[i]]), pool_logps[i], frozenset([search]))
            for i in order[apart][:most]
        ]
    return starts


def _temper(
    log_density: LogDensity, log_reference: LogDensity, points: Array, rng: np.random.Generator
) -> list[tuple[Array, Array, Array]]:
    """The particles after each stage, their log densities, and each population's exponent."""

    def tempered(points: Array, logps: Array) -> Array:
        return np.asarray(beta * logps + (1 - beta) * log_reference(points))

    logps, beta = _evaluate(log_density, points), np.zeros((len(points), 1))
    stages: list[tuple[Array, Array, Array]] = []
    rows = np.arange(len(points))[:, None]
    while len(stages) < _MOST_STAGES and beta.min() < 1:
        log_ratios = np.maximum(logps - log_reference(points), -1e300)
        step = _halving_step(log_ratios, 1 - beta)
        chosen = np.stack([resampled(row, len(row), rng) for row in step * log_ratios])
        points, logps, beta = points[rows, chosen], logps[rows, chosen], beta + step
        *_, (points, logps) = metropolis_moves(log_density, tempered, points, logps, _MOVES, rng)
        stages.append((points, logps, beta[:, 0]))
    return stages


def _halving_step(log_ratios: Array, left: Array) -> Array:
    """The rise in the exponent that keeps half of the particles with any density effective."""
    gaps = log_ratios - log_ratios.max(1, keepdims=True)
    usable = (gaps > -1e299).sum(1)
    medians = np.sort(gaps)[np.arange(len(gaps)), -1 - usable // 2]
    # Weights that are about even down to the median are a good first guess.
    steps = _STEPS / (1e-9 - medians[:, None])
    weights = np.exp(np.maximum(steps * gaps, -50))
    enough = weights.sum(2) ** 2 > np.vecdot(weights, weights) * usable / 2
    return np.asarray(np.minimum(np.where(enough[..., None], steps, steps[0]).max(0), left))


def _start_root(population: Array) -> Array:
    """A narrow root, as the population may span several modes. Newton's method soon widens it."""
    return np.diag(population.std(0) / 8 + 1e-12 * np.abs(population[0]) + 1e-100)
