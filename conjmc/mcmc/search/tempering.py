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
        logps, targets = np.where(accept, [tried_logps, tried_targets], [logps, targets])
        yield points, logps


def _evaluate(log_density: LogDensity, points: Array) -> Array:
    return computable(log_density(points.reshape(-1, points.shape[-1]))).reshape(points.shape[:-1])


def _differential_evolution(points: Array, rng: np.random.Generator) -> Array:
    """A symmetric proposal for each of (populations, particles, d), in some of its coordinates."""
    populations, count, dimension = points.shape
    lead = (populations, count, 1)
    partners = rng.integers(count, size=(2, populations, count))
    first, second = points[np.arange(populations)[:, None], partners]
    order = rng.random(points.shape)
    moving = order <= np.maximum(2 * rng.random(lead) ** 2, order.min(-1, keepdims=True))
    stride = 10 ** rng.uniform(-0.7, 0.3, lead) / np.sqrt(moving.sum(-1, keepdims=True))
    stride = np.where(rng.random(lead) < _JUMP_SHARE, 1, stride)
    jitter = 1 + rng.standard_normal(points.shape) * (0.02 if dimension > 1 else 0)
    return np.asarray(points + moving * stride * jitter * (first - second))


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

    def log_reference(points: Array) -> Array:
        squares = ((points - centre) / scale) ** 2
        return np.asarray(-(_DEGREES + 1) / 2 * np.log1p(squares / _DEGREES).sum(-1))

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
    usable = np.where(gaps > -1e299, gaps, np.nan)
    # Weights that are about even down to the median are a good first guess.
    steps = np.geomspace(0.1, 100, 16)[:, None, None] / (1e-9 - np.nanmedian(usable, 1)[:, None])
    weights = np.exp(steps * gaps)
    enough = weights.sum(2) ** 2 > (weights**2).sum(2) * np.isfinite(usable).sum(1) / 2
    return np.asarray(np.minimum(np.where(enough[..., None], steps, steps[0]).max(0), left))


def _start_root(population: Array) -> Array:
    """A narrow root, as the population may span several modes. Newton's method soon widens it."""
    return np.diag(population.std(0) / 8 + 1e-12 * np.abs(population[0]) + 1e-100)
