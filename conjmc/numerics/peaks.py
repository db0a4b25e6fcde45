"""Finds a sequence's prominent peaks, without the half second that `scipy.signal` takes to load."""

import numpy as np

from conjmc.numerics.arrays import Array


def prominent_peaks(values: Array, prominence: float) -> Array:
    """The inner peaks from which the values fall this far, on each side, before any is higher.

    A level top counts once, at its middle.
    """
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    ends, levels = np.append(starts[1:], len(values)), values[starts]
    rises = levels[1:] > levels[:-1]
    peaks = np.flatnonzero(rises[:-1] & ~rises[1:]) + 1
    heights, valleys = levels[peaks], np.minimum.reduceat(levels, np.append(0, peaks))
    left, right = _bases(heights, valleys[:-1]), _bases(heights[::-1], valleys[:0:-1])[::-1]
    peaks = peaks[heights - np.maximum(left, right) >= prominence]
    return np.asarray((starts[peaks] + ends[peaks] - 1) // 2)


def _bases(heights: Array, valleys: Array) -> Array:
    """The lowest of the `valleys`, one before each peak, since the last higher peak."""
    bases, unpassed = [], list[tuple[float, float]]()
    for height, valley in zip(heights.tolist(), valleys.tolist(), strict=True):
        base = valley
        while unpassed and unpassed[-1][0] <= height:
            base = min(base, unpassed.pop()[1])
        unpassed.append((height, base))
        bases.append(base)
    return np.array(bases)
