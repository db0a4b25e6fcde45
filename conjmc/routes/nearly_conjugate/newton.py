"""Newton's method on the field, at fixed hyperparameters, from a batch of starts."""

from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.routes.nearly_conjugate.joint import Hyper, Joint

_ITERATIONS, _APPROACHES = 100, 40
_TOLERANCE, _ROUGH_TOLERANCE = 0.02, 0.2  # in log density
_SHRINKS = 0.5 ** np.array([1, 2, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64])
_DOUBLINGS = 10


@dataclass(frozen=True)
class Optimum:
    """Where each start ended, and the quadratic that it last had."""

    x: Array
    logp: Array
    quadratic: Array
    log_volume: Array
    converged: Array


def maximise(
    joint: Joint,
    x: Array,
    hyper: Hyper,
    iterations: int = _ITERATIONS,
    tolerance: float = _TOLERANCE,
) -> Optimum:
    """Under heavy tails its steps are erratic far from a mode, so `approach` comes first."""
    if joint.has_heavy_tails:
        x = approach(joint, x, hyper, min(iterations, _APPROACHES))
    return _newton(joint, x, hyper, iterations, tolerance)


def approach(joint: Joint, x: Array, hyper: Hyper, iterations: int) -> Array:
    """Steps towards a mode, which under heavy tails are those of reweighted least squares."""
    return _newton(joint.minorised(), x, hyper, iterations, _ROUGH_TOLERANCE).x


def _newton(joint: Joint, x: Array, hyper: Hyper, iterations: int, tolerance: float) -> Optimum:
    """A start that can no longer rise, as at a kink, has converged, and leaves the batch."""
    x, logp = x.copy(), joint.logp(x, hyper)
    active, left = np.isfinite(logp), np.arange(len(logp))
    for iteration in range(iterations):
        at = x.take(left, axis=1)
        quadratic = joint.expand(at, hyper)
        gaussian = joint.gaussians(quadratic)(hyper)
        if not iteration:
            quadratics, log_volume = np.empty(quadratic.shape), np.empty(len(logp))
        quadratics[:, left], log_volume[left] = quadratic, gaussian.log_volume
        white = gaussian.whiten(joint.gradient(at, hyper))
        promised = np.sum(white**2, axis=0) / 2
        active[left] &= promised > tolerance
        if not len(kept := np.flatnonzero(active[left])):
            break
        step = gaussian.colour(white).take(kept, axis=1)
        if len(kept) < len(left):
            joint, hyper = joint.take(kept), hyper.take(kept) if hyper.logp.size > 1 else hyper
            left, at = left[kept], at.take(kept, axis=1)
        length, reached = _line_search(joint, at, hyper, step, logp[left], promised[kept])
        active[left] = reached > logp[left] + tolerance / 20
        x[:, left], logp[left] = np.where(length > 0, at + length * step, at), reached
    return Optimum(x, logp, quadratics, log_volume, ~active & np.isfinite(logp))


def _line_search(
    joint: Joint, x: Array, hyper: Hyper, step: Array, logp: Array, promised: Array
) -> tuple[Array, Array]:
    """The multiple of each step to take, and the log density there."""
    trial, length, best = np.ones(len(logp)), np.zeros(len(logp)), logp
    shrinks = iter(_SHRINKS)
    for attempt in range(len(_SHRINKS) + _DOUBLINGS):
        found = joint.logp(x + trial * step, hyper)
        rises = (trial > 0) & (found > best) & (found < np.inf)
        rises &= joint.rounding(x + trial * step) < 1
        length, best = np.where(rises, trial, length), np.where(rises, found, best)
        # On an exponential, a full step gains more than the quadratic says, and is far too short.
        grows = rises & (trial >= 1) & (best - logp > 1.2 * promised) & (promised > 1)
        shorter = trial * next(shrinks, 0) * ((length == 0) & (promised > 0))
        trial = np.where(grows & (attempt < _DOUBLINGS), 2 * trial, shorter)
        if not trial.any():
            break
    return length, best
