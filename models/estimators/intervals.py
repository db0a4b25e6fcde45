"""Intervals for the estimators' attributes and predictions."""

from collections.abc import Callable, Mapping

import numpy as np
import scipy

from conjmc.numerics.arrays import Array


def credible_interval(
    quantities: Mapping[str, Callable[[], Array]], name: str, probability: float
) -> tuple[Array, Array]:
    """Return the equal-tailed interval of an attribute, given how to compute the draws of each."""
    attribute, tail = str(name).removesuffix("_") + "_", _tail(probability)
    if attribute not in quantities:
        raise ValueError(f"`name` must be one of {sorted(quantities)}, not {name!r}.")
    lower, upper = np.quantile(quantities[attribute](), [tail, 1 - tail], axis=0)
    return lower, upper


def normal_interval(mean: Array, std: Array, probability: float) -> tuple[Array, Array]:
    """Return the central interval of the Normal that has these moments."""
    half_width = -scipy.special.ndtri(_tail(probability)) * std
    return mean - half_width, mean + half_width


def _tail(probability: float) -> float:
    if not (isinstance(probability, float | np.floating) and 0 < probability < 1):
        raise ValueError(f"`probability` must be between 0 and 1, not {probability!r}.")
    return (1 - probability) / 2
