"""Diagnostics for branches: short runs that advance together, and are put end to end as a chain."""

import math

import numpy as np

from conjmc.numerics.arrays import Array

WINDOW = 16  # the least steps of a window of the warm-up, and the most that are recorded
WINDOW_TIMES = 4  # how many autocorrelation times a window must span to measure one
_OUTLYING = 14.0  # standard deviations of the branches' medians
_LEAST_DRAWS = 16  # of a branch that can be told from the others


def autocorrelation_times(series: Array) -> Array:
    """Of each quantity, in draws, from how much the means of a chain's branches differ.

    `series` is (chain, branch, draw, quantity). A single branch is cut in two.
    """
    if series.shape[1] == 1:
        series = series.reshape(len(series), 2, -1, series.shape[3])
    between = series.mean(2).var(1, ddof=1).mean(0)
    return np.asarray(np.nan_to_num(between / series.var((1, 2)).mean(0)) * series.shape[2])


def largest_time(times: Array, dof: int) -> float:
    """Less what the largest of so many estimates owes to chance, if each has these degrees."""
    return float(times.max() / (1 + math.sqrt(4 * math.log(len(times)) / dof)))


def has_outlier(series: Array, branch_of: Array) -> bool:
    """Whether some branch is nearly all far from the others, as if it were stuck in a mode.

    `series` is (quantity, chain, draw), and `branch_of` numbers each draw's branch.
    """
    counts = np.bincount(branch_of)
    length = int(np.median(counts))
    if length < _LEAST_DRAWS or len(counts) < 2:
        return False
    places = [np.flatnonzero(branch_of == x)[:length] for x in np.flatnonzero(counts >= length)]
    stretches = series[..., places].reshape(len(series), -1, length)
    low, centres, high = np.quantile(stretches, [0.1, 0.5, 0.9], axis=2)
    middle = np.median(centres, axis=1, keepdims=True)
    gaps = np.maximum(low - middle, middle - high)
    lower, upper = np.quantile(stretches, [0.25, 0.75], axis=(1, 2))[..., None]
    usual = 1.5 * np.median(np.abs(centres - middle), axis=1, keepdims=True)
    return bool(np.any(gaps > np.maximum(_OUTLYING * usual, 3 * (upper - lower)) + 1e-9))
