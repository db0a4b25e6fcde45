"""Moves the parameters that are not conjugate, such as LKJ covariances, given all the others.

Their density costs nothing for a row of data, so gradients come from differences, in one batch.
"""

from collections.abc import Callable

import numpy as np

from conjmc.mcmc.kernels.hmc import HMC, HMCState, StepSize
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.parameters import Parameters, log_density_of
from conjmc.routes.mixture.read.features import Feature

type LogDensity = Callable[[Array], Array]  # from (trial, chain, coordinate) to (trial, chain)

_GRADIENT_STEP, _CURVATURE_STEP = 1e-4, 0.05  # in standard deviations
_LONGEST_STEP = 2.0  # a little over a quarter turn
_LONGEST_STRIDE = 30.0  # in standard deviations
_STRIDES = np.array([0, 0.01, 0.05, 0.2, 0.5, 1, 2, 4])[:, None, None]
_LEAST_CURVATURE = 0.1  # as a share of the last estimate


def conditional(parameters: Parameters, values: Array, weights: Array) -> LogDensity:
    """The log density of the remainder's points, for each chain's other values and labels."""
    spans, reading = parameters.of_kind, parameters.reading
    decays = spans[Feature.DECAY]
    logs = weights[spans[Feature.LOG_GIVEN].start : spans[Feature.IMPOSSIBLE].start]
    terms = parameters.slots(values).take(parameters.slot[decays], axis=0)
    keyed, scales = parameters.keyed_scales(-weights[decays] * terms * parameters.products(values))

    def log_density(points: Array) -> Array:
        trials, chains = points.shape[:2]
        remainder, _, log_jacobian = parameters.remainder_at(points.reshape(trials * chains, -1))
        total = remainder.logp + log_jacobian
        for name in reading.varying:
            x = parameters.layout.of(values, name)
            x = np.broadcast_to(x, (trials, *x.shape)).reshape(-1, *x.shape[1:])
            total += log_density_of(parameters.prior_of(name, remainder.givens), x)
        total = total.reshape(trials, chains)
        for each, factors in (
            (keyed, scales(remainder.givens)),
            (logs, parameters.given_logs(remainder.givens)),
        ):
            total += np.einsum("fs,fts->ts", each, factors.reshape(-1, trials, chains))
        return np.asarray(total)

    return lambda points: np.concatenate(
        [log_density(points[span]) for span in parameters.trial_spans(*points.shape[:2])]
    )


def newton_step(log_density: LogDensity, points: Array, roots: Array) -> tuple[Array, Array]:
    """A better point for each chain, and the root of the covariance about the old one."""
    dimension = points.shape[1]
    eye, (first, second) = np.eye(dimension), np.triu_indices(dimension, 1)
    steps = np.concatenate([np.zeros((1, dimension)), eye, -eye, eye[first] + eye[second]])
    logps = log_density(points + np.einsum("sij,tj->tsi", roots, _CURVATURE_STEP * steps))
    ahead, behind, pairs = np.split(
        np.nan_to_num((logps[1:] - logps[0]).T, neginf=-1), [dimension, 2 * dimension], 1
    )
    curvature = -(ahead + behind)[:, :, None] * eye
    curvature[:, second, first] = ahead[:, first] + ahead[:, second] - pairs
    sizes, axes = np.linalg.eigh(curvature.clip(-1e100, 1e100) / _CURVATURE_STEP**2)
    whitened = axes / np.sqrt(np.maximum(np.abs(sizes), _LEAST_CURVATURE))[:, None]
    slopes = np.vecmat((ahead - behind) / (2 * _CURVATURE_STEP), whitened)
    roots = roots @ whitened
    trials = points + _STRIDES * np.matvec(roots, slopes)
    best = np.fmax(log_density(trials), -np.inf).argmax(0)
    return trials[best, np.arange(len(points))], roots


def move(
    log_density: LogDensity,
    points: Array,
    roots: Array,
    step_size: StepSize,
    tune: bool,
    rng: np.random.Generator,
) -> tuple[Array, StepSize]:
    """A trajectory and a stride. Their order is random, so that the whole is reversible."""
    if stride_first := rng.random() < 0.5:
        points = _stride(log_density, points, roots, rng)
    points, step_size = _trajectory(log_density, points, roots, step_size, tune, rng)
    return points if stride_first else _stride(log_density, points, roots, rng), step_size


def _stride(
    log_density: LogDensity, points: Array, roots: Array, rng: np.random.Generator
) -> Array:
    """A long random step along one axis, for tails such as that of a weight's logit near 0."""
    chains, axes = np.arange(len(points)), rng.integers(points.shape[1], size=len(points))
    lengths = np.linalg.norm(roots[chains, axes], axis=1) * _LONGEST_STRIDE ** rng.random(len(axes))
    moved = points.copy()
    moved[chains, axes] += 2 * lengths * rng.standard_normal(len(axes))
    before, after = log_density(np.stack([points, moved]))
    moves = (after - before > -rng.standard_exponential(len(axes))) & (after < np.inf)
    return np.where(moves[:, None], moved, points)


def _trajectory(
    log_density: LogDensity,
    points: Array,
    roots: Array,
    step_size: StepSize,
    tune: bool,
    rng: np.random.Generator,
) -> tuple[Array, StepSize]:
    """Of Hamiltonian Monte Carlo, in each chain's own whitened coordinates."""
    # A few chains take far shorter steps, in case their component has changed since `roots`.
    roots = roots * np.minimum(1, 0.03 + 5 * rng.random((len(points), 1, 1)))
    offsets = np.concatenate(
        [np.zeros((1, *points.shape)), _GRADIENT_STEP * roots.transpose(2, 0, 1)]
    )

    def at(position: Array) -> Array:
        return np.asarray(points + np.matvec(roots, position))

    def gradient(position: Array) -> Array:
        logps = log_density(at(position) + offsets)
        return np.asarray(np.nan_to_num((logps[1:] - logps[0]).T / _GRADIENT_STEP))

    kernel = HMC(lambda x: log_density(at(x)[None])[0], gradient, steps=1)
    state = HMCState(np.zeros(points.shape), log_density(points[None])[0], step_size)
    is_long = step_size.current > _LONGEST_STEP
    state, info = kernel.tuning_step(state, rng) if tune else kernel.step(state, rng)
    is_kept = is_long and info["acceptance_rate"].mean() > step_size.target_accept
    return at(state.position), step_size if is_kept else state.step_size
