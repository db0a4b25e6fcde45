"""Continues each chain from its warm-up along several branches, whose draws are put end to end.

A sweep of a small model is mostly overhead, and costs little more for 32 states than for 4.
"""

import math
from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array

_MOST, LEAST_TUNE = 8, 200
_LENGTH, _GAP = 20, 2  # in autocorrelation times


@dataclass(frozen=True)
class Branches:
    """`count` for each chain, which part ways for `gap` draws before any are kept."""

    count: int = 1
    gap: int = 0

    @classmethod
    def of(cls, draws: int, tune: int, time: float, room: int, thin: int = 1) -> "Branches":
        """`time` is the autocorrelation time in sweeps; at most `room` branches would pay."""
        # The estimate of the time holds only if the warm-up was many times as long.
        if tune < max(16 * time, LEAST_TUNE):
            return cls()
        time = max(time / thin, 1)
        count = min(_MOST, int(draws / (_LENGTH * time)), room)
        return cls(count, math.ceil(_GAP * time)) if count > 1 else cls()

    def split(self, by_chain: Array) -> Array:
        return np.repeat(by_chain, self.count, axis=0)

    def step(self, length: int) -> int:
        """The draws of each chain in a piece, if `length` of each branch keep their runs long."""
        return self.count * max(length, self.gap * _LENGTH // _GAP)

    def length(self, draws: int) -> int:
        return math.ceil(draws / self.count)

    def join(self, by_branch: Array, draws: int) -> Array:
        """From (branches, length, ...) to (chains, draws, ...)."""
        branches, length, *rest = by_branch.shape
        return by_branch.reshape(branches // self.count, self.count * length, *rest)[:, :draws]


def slowest_time(series: Array) -> float:
    """The longest autocorrelation time of (quantity, chain, draw), by Geyer's initial sequence.

    Of many quick series, the worst by batch means would mostly be the unluckiest.
    """
    from arviz_stats.base import array_stats  # slow to import

    series = series[np.ptp(series, axis=(1, 2)) > 0]
    if series.shape[-1] < 40 or not len(series):
        return autocorrelation_time(series)
    return float(series[0].size / array_stats.ess(series, method="mean").min())


def autocorrelation_time(series: Array) -> float:
    """The worst of (quantity, chain, draw), by batch means; a typical one if they are too short."""
    length = series.shape[-1] // 4
    if length < 10:
        return 4.0
    means = series[..., : 4 * length].reshape(len(series), -1, length).mean(-1)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(length * means.var(1, ddof=1) / series.var((1, 2))).max())
