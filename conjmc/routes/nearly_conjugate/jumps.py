"""Finds the unknowns that have several modes given the rest, and moves them from one to another.

The effect of a group whose rows form two clusters is one. Hundreds of groups may each have two
modes, which is more combinations than any search could try.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.nearly_conjugate.joint import Hyper
from conjmc.routes.nearly_conjugate.lines import Lines, Profiles

_QUANTILES = np.linspace(0, 1, 10)  # of an unknown's anchors, which its scan starts from
_FAR = np.array([-1000.0, -20, 20, 1000])  # more starts, in standard deviations
_CLIMBS, _TRIES = 14, 3
_SHARES = np.array([0.1, 0.4, 0.6, 0.9])  # of the way to a peak, where a valley is looked for
_VALLEY = 0.5
_LEAST = -20.0  # log mass of a mode that is jumped to: other values of the scales may favour it
_LEAST_UNEVEN = np.log(limits.MAX_MISSED_MASS) - 1
_UNEVEN = 8.0  # a ratio of two modes' widths at which jumps between them are too seldom accepted


@dataclass(frozen=True)
class Peaks:
    """The other modes on some `lines`, as `steps` from one point, with a column for each start.

    `gains` is the rise in log density, and -inf where a start found none that matters.
    """

    lines: Lines
    steps: Array
    gains: Array
    is_uneven: bool

    def best(self, x: Array, least: float) -> Array:
        """With each unknown at its highest other mode, if that gains enough."""
        steps = np.take_along_axis(self.steps, self.gains.argmax(1)[:, None], axis=1)
        moved = x.copy()
        moved[self.lines.unknowns] += np.where(self.gains.max(1)[:, None] > least, steps, 0)
        return moved


def scan(lines: Lines, x: Array, hyper: Hyper, sds: Array) -> Peaks | None:
    """From the mode `x`, at which the unknowns have these `sds` given each other."""
    profiles, sds = lines.through(x, hyper), sds[lines.unknowns]
    anchors = np.nan_to_num(profiles.anchors[:, 0], posinf=0, neginf=0)
    places = lines.firsts[:, None] + np.rint(np.outer(lines.counts - 1, _QUANTILES)).astype(int)
    starts = np.hstack([anchors[np.lexsort((anchors, lines.owner))][places], sds * _FAR])
    strides = sds * np.append(np.full(len(_QUANTILES), 2), np.abs(_FAR) / 2)
    pieces = spans(starts.shape[1], max(limits.CHUNK_STACK // len(anchors), 1))
    found = [_climb(profiles, starts[:, some], strides[:, some]) for some in pieces]
    steps, gains = map(np.hstack, zip(*found, strict=True))
    if not len(some := np.flatnonzero(gains.max(1) > 2 * _LEAST)):
        return None

    lines, sds = Lines(lines.joint, lines.unknowns[some]), sds[some]
    profiles = lines.through(x, hyper)
    # A climb that came from afar ended on a slope, where a width means nothing.
    steps, gains = _climb(profiles, steps[some], sds + np.abs(steps[some]) / 50)
    ratios = np.log(_widths(profiles, steps, sds) / _widths(profiles, 0 * sds, sds))
    gains = np.where(gains + np.maximum(ratios, 0) > _LEAST, gains, -np.inf)
    is_uneven = (np.abs(ratios) > np.log(_UNEVEN)) & (gains + ratios > _LEAST_UNEVEN)
    if not len(some := np.flatnonzero(gains.max(1) > -np.inf)):
        return None
    lines = Lines(lines.joint, lines.unknowns[some])
    return Peaks(lines, steps[some], gains[some], bool(is_uneven.any()))


class Jump:
    """Metropolis steps, forwards or back, by the gap between two of an unknown's modes.

    A gap is measured by the anchors that are nearest to the two, and so follows the scales and the
    other unknowns. No step changes it, so the proposal is symmetric.
    """

    def __init__(self, peaks: Peaks, x: Array, hyper: Hyper) -> None:
        self.lines = lines = peaks.lines
        anchors = lines.through(x, hyper).anchors[:, 0]
        is_peak = peaks.gains > -np.inf
        self._counts = is_peak.sum(1, keepdims=True)
        self._firsts = self._counts.cumsum(0) - self._counts

        def ends() -> Iterator[Array]:
            for step in peaks.steps[lines.owner].T:
                # A Normal prior's centre may lie among some rows, but does not move with them.
                handicap = np.abs(step) / 4 * ~lines.is_robust
                yield np.stack([lines.nearest(np.abs(anchors - y) + handicap) for y in (0, step)])

        self._near, self._far = np.stack(list(ends()), axis=2)[:, is_peak]
        self._steps = peaks.steps[is_peak]
        self._spans = anchors[self._far] - anchors[self._near]
        self._is_anchored = np.abs(self._spans / self._steps - 1) < 0.5

    def __call__(self, x: Array, hyper: Hyper, rng: np.random.Generator) -> tuple[Array, Array]:
        """The change in the field, and that in its log density."""
        profiles, columns = self.lines.through(x, hyper), np.arange(x.shape[1])
        steps, anchors = np.zeros((len(self._counts), x.shape[1])), profiles.anchors
        logps = before = profiles.logp(steps)
        for _ in range(_TRIES):
            share, side = rng.random((2, *steps.shape))
            peak = self._firsts + (share * self._counts).astype(int)
            spans = anchors[self._far[peak], columns] - anchors[self._near[peak], columns]
            gaps = self._steps[peak] * np.where(
                self._is_anchored[peak], spans / self._spans[peak], 1
            )
            found = profiles.logp(tried := steps + np.where(side < 0.5, gaps, -gaps))
            accepted = accepts(found - logps, rng)
            steps, logps = np.where(accepted, tried, steps), np.where(accepted, found, logps)
        change = np.zeros(x.shape)
        change[self.lines.unknowns] = steps
        return change, np.sum(logps - before, axis=0)


def _climb(profiles: Profiles, steps: Array, strides: Array) -> tuple[Array, Array]:
    """A pattern search from each of the `steps`. An end gains only if a valley lies before it."""
    logps, own = profiles.logp(steps), profiles.logp(np.zeros((len(steps), 1)))
    strides = strides * np.where(steps > 0, -1, 1)
    for _ in range(_CLIMBS):
        rises = (found := profiles.logp(steps + strides)) > logps
        steps, logps = np.where(rises, steps + strides, steps), np.maximum(found, logps)
        strides = strides * np.where(rises, 1.5, -0.5)
    lowest = np.min([profiles.logp(share * steps) for share in _SHARES], axis=0)
    return steps, np.where(lowest < np.minimum(logps, own) - _VALLEY, logps - own, -np.inf)


def _widths(profiles: Profiles, steps: Array, widths: Array) -> Array:
    """About the standard deviation at each peak, from a guess."""
    top = profiles.logp(steps)
    for _ in range(5):
        drop = top - (profiles.logp(steps + widths) + profiles.logp(steps - widths)) / 2
        widths = widths / np.sqrt(2 * np.fmin(np.fmax(drop, 0.005), 50))
    return widths
