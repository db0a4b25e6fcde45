"""Estimates a log evidence by importance sampling, or refuses. It knows no model."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from conjmc import limits
from conjmc.errors import numerical_refusal
from conjmc.numerics.arrays import Array, spans

_FIRST, _BATCH = 4000, 4000
_AIM = 0.004  # a standard error, past which more draws are not worth their time
_AIM_WORK, _MOST_WORK = 2e8, 3e10  # on the way to that, and to the limit
_POINT_WORK = 1000  # of a proposal and its density
_FEWEST_MOST, _MOST = 16 * _FIRST, 1_000_000
_LARGER = np.linspace(0, math.log(1000), 50)  # logs of the samples that the tail is followed to


class Estimate(NamedTuple):
    """A log evidence with its error: a standard error, or quadrature's estimate of its own."""

    value: float
    error: float = 0.0


def log_mean_weight(
    log_weights: Callable[[int], Array],
    names: Collection[str],
    work: float = 0,
    other_error: float = 0,
) -> Estimate:
    """The log of the mean importance weight, from a sample that grows until its error is small.

    Parameters
    ----------
    log_weights
        Given a count of up to 4,000, those of so many new independent proposals: the log joint
        density less the proposal's, each with every constant. NaN where it cannot be computed.
    names
        The variables, for a refusal.
    work
        The array elements that one weight takes, which limits the sample.
    other_error
        An independent error in the log evidence, which the result includes.

    Raises
    ------
    Refused
        If the error stays above `limits.MAX_EVIDENCE_ERROR`. Mass that is never proposed, such as
        another mode's, does not show.
    """
    work += _POINT_WORK
    most = int(np.clip(_MOST_WORK / work, _FEWEST_MOST, _MOST))
    sample, wanted = np.empty(0), _FIRST
    while True:
        with np.errstate(all="ignore"):
            more = [log_weights(x.stop - x.start) for x in spans(wanted - len(sample), _BATCH)]
        sample = np.concatenate([sample, *more])
        known = sample < np.inf
        if np.mean(~known) > limits.MAX_UNDEFINED_SHARE:
            raise numerical_refusal(
                names, "Rounding hides the density of {} where it may have mass"
            )
        value, error = _estimate(np.where(known, sample, -np.inf))
        estimate = Estimate(value, math.hypot(error, other_error))
        holds = estimate.error <= limits.MAX_EVIDENCE_ERROR
        if holds and (error <= _AIM or min(most, _AIM_WORK / work) < 2 * wanted):
            return estimate
        # The error of uneven weights is itself rough, so only a large sample is given up on.
        needed = wanted * (estimate.error / limits.MAX_EVIDENCE_ERROR) ** 2
        if wanted == most or (wanted >= _FEWEST_MOST and needed > 10 * most):
            raise numerical_refusal(
                names,
                "Importance sampling over {} leaves an error of "
                f"{estimate.error:.2g} in the log evidence after {wanted:,} draws, and the limit "
                f"is {limits.MAX_EVIDENCE_ERROR}",
            )
        wanted = min(2 * wanted, most)


def _estimate(log_weights: Array) -> Estimate:
    """The error includes what a Pareto tail of the weights would add to a far larger sample."""
    count = len(log_weights)
    top = np.sort(log_weights)[-math.isqrt(count) :]
    if top[0] == -np.inf:
        return Estimate(-np.inf, np.inf)
    weights = np.exp(log_weights - top[-1])
    # Hill's estimate of Pareto k. The largest weight's share goes as the count to the k - 1.
    shape = min(float(np.mean(top[1:] - top[0])), 3)
    unseen = np.trapezoid(np.exp((shape - 1) * _LARGER), _LARGER) / weights.sum()
    error = math.hypot(weights.std() / weights.mean() / math.sqrt(count), unseen)
    return Estimate(float(top[-1] + np.log(weights.mean())), error)
