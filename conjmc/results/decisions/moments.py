"""Which moments exist, and how far a figure from draws can be trusted."""

import math

import numpy as np

from conjmc.families.base import Frozen
from conjmc.numerics.arrays import Array

# Where a moment is infinite, the largest draw keeps a share of the sum however many there are.
LARGEST_SHARE = 0.01


def mean_of(frozen: Frozen) -> Array:
    """SciPy calls the mean of a t with heavy tails on both sides infinite; it is undefined."""
    mean = frozen.mean()
    if not isinstance(getattr(frozen, "args", None), tuple):  # it is not SciPy's
        return np.asarray(mean)
    return np.where(np.isinf(mean) & np.isinf(frozen.support()).all(0), np.nan, mean)


def infinite_losses(means: Array) -> Array:
    """From the means (segments, arms) of what is to be largest.

    An arm whose lower tail has no mean has an infinite loss. One whose upper tail has none makes
    its rivals' infinite, and gets the same, or it would win by its tail alone.
    """
    return np.asarray((means == -np.inf) | ~(means < np.inf).all(1, keepdims=True))


def standard_error(probability: Array, count: int) -> float:
    return math.sqrt(max(np.max(probability * (1 - probability)), 1 / count) / count)
