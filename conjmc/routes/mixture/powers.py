"""Moves of a positive variable whose likelihood has a Gamma's shape, but whose prior has not.

Such is a HalfNormal sd. They work on t, the log of its slot, given the labels' `Message`.
"""

import numpy as np

from conjmc.families.base import Message
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.read.reading import Power

_LEAST_SHAPE = 1.0  # of a Gamma proposal, below which the prior matters more than the rows
_PRIOR_INFORMATION = 0.3  # roughly, in t. It is all that an empty component has.
_STRIDES = np.linspace(0, 1, 17)
_EDGES = 1.5 * np.sinh(np.linspace(-2.8, 2.8, 25))  # of the cells, in standard deviations


def information(message: Message) -> Array:
    """About the inverse of the variance of t."""
    return message.log + _PRIOR_INFORMATION


def metropolis(
    power: Power, values: Array, message: Message, is_ordered: bool, rng: np.random.Generator
) -> Array:
    """Two steps for each element.

    The first proposes from the posterior under a flat prior, where the rows are enough for that.
    The second is a random walk, which also serves a component that is empty. A step that breaks
    the order is rejected by itself: that keeps the target only if the step is reversible, which
    the two together are not.
    """

    def in_order(moves: Array, proposed: Array, now: Array) -> Array:
        if not is_ordered:
            return moves
        rises = np.diff(np.where(moves, proposed, now) / power.exponent) > 0
        return np.asarray(moves & rises.all(-1, keepdims=True))

    now, decay = power.exponent * np.log(values), message.decay
    logp = _log_density(power, message, now)
    shape = np.maximum(message.log + 1 / power.exponent, _LEAST_SHAPE)
    proposed = np.log(rng.standard_gamma(shape) / decay)
    proposed_logp = _log_density(power, message, proposed)
    gain = (
        proposed_logp - logp - shape * (proposed - now) + decay * (np.exp(proposed) - np.exp(now))
    )
    slack = rng.standard_exponential((2, *now.shape))
    # From a start that has no density, any step is taken.
    moves = (gain + slack[0] > 0) | (np.isneginf(logp) & np.isfinite(proposed_logp))
    moves = in_order(moves, proposed, now)
    now, logp = np.where(moves, proposed, now), np.where(moves, proposed_logp, logp)
    proposed = now + rng.standard_normal(now.shape) * (2.4 / np.sqrt(information(message)))
    moves = in_order(_log_density(power, message, proposed) - logp + slack[1] > 0, proposed, now)
    return np.asarray(np.exp(np.where(moves, proposed, now) / power.exponent))


def climbed(power: Power, values: Array, message: Message) -> Array:
    """The best of some points on the way to the likelihood's mode, which may be far off."""
    now = power.exponent * np.log(values)
    gap = np.nan_to_num(np.log(information(message) / message.decay) - now, posinf=0)
    t = now + _STRIDES.reshape(-1, *[1] * now.ndim) * gap
    best = np.fmax(_log_density(power, message, t), -np.inf).argmax(0)
    return np.asarray(np.exp(np.take_along_axis(t, best[None], 0)[0] / power.exponent))


def propose(
    power: Power, near: Array, message: Message, rng: np.random.Generator, given: Array | None
) -> tuple[Array, Array]:
    """New values, or the `given` ones, and their log density under the conditional of t, which is
    taken as constant on cells about the values `near`."""
    origin, unit = power.exponent * np.log(near), 1 / np.sqrt(information(message))
    edges = _EDGES.reshape(-1, *[1] * near.ndim)
    t, widths = origin + unit * (edges[1:] + edges[:-1]) / 2, unit * np.diff(edges, axis=0)
    logps = np.fmax(_log_density(power, message, t), -np.inf)
    logps -= logps.max(0)
    masses = np.cumsum(np.exp(logps) * widths, axis=0)
    if given is None:
        cell = np.sum(masses[:-1] < masses[-1] * rng.random(near.shape), axis=0)
        place = rng.uniform(_EDGES[cell], _EDGES[cell + 1])
        given = np.exp((origin + unit * place) / power.exponent)
    else:
        place = (power.exponent * np.log(given) - origin) / unit
        cell = np.searchsorted(_EDGES[1:-1], place)
    logq = np.take_along_axis(logps, cell[None], 0)[0] - np.log(masses[-1])
    logq += np.log(abs(power.exponent) / given)
    return given, np.where(np.abs(place) <= _EDGES[-1], logq, -np.inf)


def _log_density(power: Power, message: Message, t: Array) -> Array:
    return np.asarray(message.log * t - message.decay * np.exp(t) + power.log_prior([t])[0])
