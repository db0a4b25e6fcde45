"""Draws the slopes of a softmax regression, and tests its probabilities on rows left out.

The `nearly_conjugate` route samples the same model, but factorises the slopes of all classes
together, which is far slower for many classes. Here a gradient is two products with the table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from conjmc.mcmc.convergence import (
    MAX_R_HAT,
    MIN_CHECKED_DRAWS,
    Quantity,
    rank_diagnostics,
    warn_unless_converged,
)
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.kernels.hmc import HMC, HMCState, StepSize
from conjmc.models.estimators.discriminant.softmax import SoftmaxPosterior, Whitener
from conjmc.models.estimators.full.sampler import Settings
from conjmc.numerics.arrays import Array, evenly_spaced

_TUNE, _CURVATURE_DRAWS = 90, 40
_PATH, _MOST_STEPS = 2.4, 32  # the length of a trajectory, in standard deviations
_MONITORED = 8
_DOUBLINGS, _LEAST_WORTH = 3, 0.25  # of a draw, in independent ones
_FOLDS, _FOLD_TUNE, _FOLD_DRAWS = 6, 20, 100
# An exponent is as likely as not to be 1, and otherwise has a half-Normal logarithm.
_EXPONENTS, _LOG_EXPONENT_SD = np.geomspace(1, 10, 25), 0.7


@dataclass(frozen=True)
class Sampler:
    """HMC on whitened noise about each chain's `start`.

    The map loses the noise that would shift all classes alike. That part drifts freely, at no cost
    in energy, and the slopes are a Markov chain of their own.
    """

    posterior: SoftmaxPosterior
    whitener: Whitener
    start: Array
    step_size: float = 1.0

    def run(self, draws: int, rng: np.random.Generator, thin: int = 1, tune: bool = False) -> "Run":
        posterior, whitener, start = self.posterior, self.whitener, self.start
        quick, origin = Whitener(whitener.roots.astype(np.float32)), start.astype(np.float32)

        def slopes(noise: Array) -> Array:
            return np.asarray(start + whitener.slopes(noise))

        def gradient(noise: Array) -> Array:
            at = origin + quick.slopes(noise)
            return quick.pulled_back(posterior.single.gradient(at))

        steps = min(math.ceil(_PATH / self.step_size), _MOST_STEPS)
        kernel = HMC(lambda x: posterior.logp(slopes(x)), gradient, steps, np.float32)
        step_size = StepSize(min(self.step_size, _PATH / steps))
        state = HMCState(np.zeros(start.shape), posterior.logp(start), step_size)
        chains = Chains(kernel, [state], rng, draws * thin, thin=thin)
        [chunk] = chains.chunks(draws, lambda x: {"w": slopes(x.position), "lp": x.logp}, tune=tune)
        found, size = chunk.draws["w"], chains.groups[0].step_size.average
        after = replace(self, start=found[:, -1], step_size=size if tune else self.step_size)
        return Run(found, {"lp": chunk.draws["lp"], **chunk.stats}, after)


@dataclass(frozen=True)
class Run:
    """Draws of the `slopes`, as (chain, draw, class, axis), and the sampler that goes on."""

    slopes: Array
    stats: dict[str, Array]
    sampler: Sampler


def draw(
    posterior: SoftmaxPosterior,
    mode: Array,
    settings: Settings,
    names: Sequence[object],
    rng: np.random.Generator,
) -> Run:
    """Warm up and sample, and warn if the logits of the classes with these `names` mix badly."""
    whitener = posterior.whitener(mode)
    noise = rng.standard_normal((settings.chains, *mode.shape[1:]))
    sampler = Sampler(posterior, whitener, mode + whitener.slopes(noise))
    tune = _TUNE if settings.tune is None else settings.tune
    for stage, length in enumerate(filter(None, map(len, np.array_split(range(tune), 3)))):
        run = sampler.run(length, rng, tune=True)
        sampler = run.sampler
        if not stage:  # the mode is a poor guide to classes that are rare or far apart
            late = run.slopes[:, length // 2 :].reshape(-1, *mode.shape[1:])
            late = late[evenly_spaced(len(late), _CURVATURE_DRAWS)]
            sampler = replace(sampler, whitener=posterior.whitener(late))

    # A row of each of the rarest classes, and of the others in turn.
    by_size = np.argsort(posterior.classes.sum(axis=1), kind="stable")
    watched = np.resize(by_size, _MONITORED).tolist()
    rows = [rng.choice(np.flatnonzero(posterior.classes[k])) for k in watched]
    quantities = [Quantity(f"a logit of the class {names[k]!r}", True) for k in watched]
    for doubling in range(_DOUBLINGS + 1):
        run = sampler.run(settings.draws, rng, thin=2**doubling)
        logits = np.einsum("sdqa,aq->qsd", run.slopes[:, :, watched], posterior.design[:, rows])
        if settings.draws < MIN_CHECKED_DRAWS:
            break
        r_hat, ess = rank_diagnostics(logits)
        if np.all(r_hat <= MAX_R_HAT) and np.all(ess > _LEAST_WORTH * logits[0].size):
            break
        sampler = run.sampler
    warn_unless_converged(logits, quantities)
    return run


def sharpening(run: Run, rng: np.random.Generator) -> float:
    """Return the exponent of the probabilities that rows left out call for; 1 unless they do.

    A regression gives no credit for a gap between the classes, and averages over every boundary
    that fits in it. So where they lie far apart, it is less sure of new rows than it could be.
    """
    posterior, codes = run.sampler.posterior, run.sampler.posterior.classes.argmax(axis=0)
    folds = np.empty(len(codes), int)
    folds[np.lexsort((rng.random(len(codes)), codes))] = np.arange(len(codes)) % _FOLDS
    pooled = run.slopes.reshape(-1, *run.slopes.shape[2:])
    partial = replace(posterior, weights=folds != np.arange(_FOLDS)[:, None])
    sampler = replace(run.sampler, posterior=partial, start=rng.choice(pooled, _FOLDS))
    draws = sampler.run(_FOLD_TUNE + _FOLD_DRAWS, rng).slopes[:, _FOLD_TUNE:]
    chances = np.empty(posterior.classes.shape)
    for fold in np.unique(folds):
        held_out = replace(posterior, design=posterior.design[:, folds == fold])
        chances[:, folds == fold] = sum(held_out.by_draw(draws[fold])) / _FOLD_DRAWS
    # A class's only row says nothing of how well the others are predicted.
    kept = np.bincount(codes)[codes] > 1
    logs, classes = np.log(chances[:, kept] + np.finfo(float).tiny), posterior.classes[:, kept]
    fits = [np.vdot(scipy.special.log_softmax(x * logs, axis=0), classes) for x in _EXPONENTS]
    weights = fits + scipy.special.log_softmax(-((np.log(_EXPONENTS) / _LOG_EXPONENT_SD) ** 2) / 2)
    if scipy.special.logsumexp(weights) <= fits[0]:
        return 1.0
    return float(np.exp(scipy.special.softmax(weights) @ np.log(_EXPONENTS)))
