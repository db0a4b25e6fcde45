"""The Metropolis-Hastings rule."""

import numpy as np

from conjmc.numerics.arrays import Array


def accepts(log_ratio: Array, rng: np.random.Generator) -> Array:
    """Which proposals are taken. A ratio that is NaN or infinite is from an overflow, and loses."""
    slack = rng.standard_exponential(log_ratio.shape)
    return np.asarray((log_ratio > -slack) & (log_ratio < np.inf))
