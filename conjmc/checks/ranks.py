"""Draws as rank scores, which are bounded whatever the tails and blind to offset and scale.

Arrays of draws and of scores are laid out as (element, chain, draw).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Draws = NDArray[Any]
type Scores = NDArray[np.float32]

# Two ways of computing one Deterministic may differ by this many units in the last place.
ROUNDING_ULPS = 64
# Below this, values that keep repeating are what is left of a sum that cancels.
CANCELLATION_RESIDUE = 1e-9


def pooled_ranks(samples: Sequence[Draws]) -> list[Scores]:
    """Rank each element over all the samples together, onto (-1/2, 1/2).

    Tied draws share their mean rank, so a constant element scores 0. NaN ranks with infinity.
    """
    tolerance = rounding_error(samples)
    ranks = [np.empty(sample.shape, dtype=np.float32) for sample in samples]
    boundaries = np.cumsum([sample.shape[1] * sample.shape[2] for sample in samples])[:-1]
    for element in range(len(samples[0])):
        values = np.concatenate([sample[element].ravel() for sample in samples], dtype=float)
        pooled = _centred_ranks(values, tolerance)
        for target, part in zip(ranks, np.split(pooled, boundaries), strict=True):
            target[element] = part.reshape(target.shape[1:])
    return ranks


def spread_scores(ranks: Scores) -> Scores:
    """Score how far each draw lies from the median (Mood's scores)."""
    return np.square(ranks)


def rounding_error(samples: Sequence[Draws]) -> float:
    """The relative difference that the coarsest of the samples' types could leave by rounding."""
    types = (sample.dtype if sample.dtype.kind == "f" else float for sample in samples)
    return ROUNDING_ULPS * max(float(np.finfo(dtype).eps) for dtype in types)


def comparable(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Make NaN and infinity large numbers, whose differences do not overflow."""
    largest = np.finfo(float).max / 2
    return np.where(np.isnan(values), largest, values.clip(-largest, largest))


def _centred_ranks(values: NDArray[np.float64], tolerance: float) -> NDArray[np.float64]:
    distinct, codes = np.unique(comparable(values), return_inverse=True)
    if np.abs(distinct).max() < CANCELLATION_RESIDUE and distinct.size < values.size / 4:
        return np.zeros(values.size)
    codes = _merge_rounding_errors(distinct, tolerance)[codes]
    counts = np.bincount(codes)
    centred: NDArray[np.float64] = (counts.cumsum() - (counts + values.size) / 2) / values.size
    return centred[codes]


def _merge_rounding_errors(distinct: NDArray[np.float64], tolerance: float) -> NDArray[np.intp]:
    """Number sorted values, giving one number to those that differ only by rounding."""
    slack = tolerance * np.abs(distinct)
    apart = np.diff(distinct) > slack[1:]
    is_first, is_last = np.r_[True, apart], np.r_[apart, True]
    # Continuous draws at a large offset are also close, but in runs far wider than rounding.
    if np.any(distinct[is_last] - distinct[is_first] > slack[is_last]):
        return np.arange(distinct.size)
    return np.cumsum(is_first, dtype=np.intp) - 1
