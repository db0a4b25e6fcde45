"""Line scans: evaluates a density along straight lines through a mode, to find other peaks."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.eliminate.marginal import Marginal
from conjmc.graph.density.dequantised import Dequantised
from conjmc.mcmc.search.modes import Mode, find_modes
from conjmc.mcmc.search.periods import Periods
from conjmc.numerics.arrays import Array

_FARTHEST, _LEAST_OUTWARDS = 1e8, 48  # in a mode's sds, and the points on the way
_WIDENING, _PROMINENCE = 3.0, 1.0
_PERIODIC_POINTS = 30  # that phases must add to a line for its coordinate to count as a period
_OTHER_FITS, _PROBES, _ALIKE = 10, 64, 0.5


@dataclass(frozen=True)
class _Line:
    """Points on a line through a mode, at sorted multiples of a `direction` one sd long."""

    mode: Mode
    direction: Array
    offsets: Array

    @property
    def points(self) -> Array:
        return np.asarray(self.mode.centre + np.outer(self.offsets, self.direction))

    def start(self, place: int, logp: float) -> Mode:
        """A start at a peak. Along the line, it is known only to the gap between two points."""
        root, gap = self.mode.root, np.diff(self.offsets[max(place - 1, 0) :][:2])[0]
        along = np.linalg.solve(root, self.direction)
        resized = root + np.outer(self.direction * (gap / 2 - 1), along / (along @ along))
        return Mode(self.mode.centre + self.offsets[place] * self.direction, resized, logp)


class LineScan:
    """Finds starts by line scans. Draws from the `prior` set their range and their spacing."""

    def __init__(self, marginal: Marginal, prior: Array, rng: np.random.Generator) -> None:
        self._log_density = functools.partial(marginal.log_density, rough=True)
        self._periods = Periods(marginal)
        self._discrete = {
            axis.span.start: axis.transform
            for axis in marginal.coordinates.axes
            if isinstance(axis.transform, Dequantised)
        }
        self._prior, self._rng, middle = prior, rng, np.median(prior, axis=0)
        # Strong data can put a peak far out in the prior's tail.
        beyond = middle + _WIDENING * (prior[: len(prior) // 8] - middle)
        self._knots = np.sort(np.concatenate([prior, beyond]), axis=0)

    def starts(
        self, mode: Mode, scanned: Sequence[Mode], count: int, most_points: int, most: int
    ) -> list[Mode]:
        """The `most` highest peaks, on lines that miss the modes that were `scanned` from before.

        Each coordinate moves alone, over `count` points from its prior and about `most_points` more
        if it is a period. It also moves with the others following, as they do near the mode.
        """
        centre, covariance = mode.centre, mode.root @ mode.root.T
        marginal_sds = np.sqrt(np.diagonal(covariance))
        moved = [np.abs(centre - other.centre) > 2 * marginal_sds for other in scanned]
        lines, starts = [], []
        for axis in range(len(centre)):
            if not all(np.delete(mask, axis).any() for mask in moved):
                continue
            positions = self._positions(centre, axis, count, most_points)
            outwards = _outwards(max(count, _LEAST_OUTWARDS), self._rng)
            lines.append(_along_axis(mode, axis, positions, outwards))
            if marginal_sds[axis] > 1.5 * lines[-1].direction[axis]:
                lines.append(_Line(mode, covariance[axis] / marginal_sds[axis], outwards))
            if self._periods.is_periodic[axis] and len(positions) > count + _PERIODIC_POINTS:
                for fit in self._other_phases(mode, axis, positions):
                    starts += self._peaks([_along_axis(fit, axis, positions)], max(most // 3, 2))
        return [*starts, *self._peaks(lines, most)]

    def _positions(self, centre: Array, axis: int, count: int, most_points: int) -> Array:
        """Positions that are even in the prior's mass, and in the change of any phase.

        A discrete variable takes all its values, if they are not too many.
        """
        if (discrete := self._discrete.get(axis)) and len(discrete.support) <= most_points:
            return discrete.centres(np.array(discrete.support))
        knots = self._knots[:, axis]
        steps = np.full(len(knots) - 1, count / (len(knots) - 1))
        if self._periods.is_periodic[axis]:
            steps += self._periods.steps(_with(centre, axis, knots), most_points)
        marks = np.cumsum(np.append(0, steps))
        inner = np.interp(np.arange(self._rng.random(), marks[-1]), marks, knots)
        return np.concatenate([knots[:1], inner, knots[-1:]])

    def _other_phases(self, mode: Mode, axis: int, positions: Array) -> list[Mode]:
        """Fits at random periods, whose lines are unlike the mode's and each other's.

        A cycle that is out of phase with the mode's is a trough on its line, or does not show.
        """
        if len(mode.centre) == 1:
            return []
        points = self._rng.choice(self._prior, _OTHER_FITS)
        places = self._rng.integers(1, len(positions) - 1, max(_OTHER_FITS, _PROBES))
        points[:, axis] = positions[places[:_OTHER_FITS]]
        widths = np.tile(mode.conditional_sds, (_OTHER_FITS, 1))
        widths[:, axis] = np.diff(positions)[places[:_OTHER_FITS]] / 2 + 1e-100
        trials = zip(points, widths, self._log_density(points), strict=True)
        starts = [Mode(x, np.diag(width), logp) for x, width, logp in trials if logp > -np.inf]
        fits = [mode, *find_modes(self._log_density, starts)]
        probes = [_with(fit.centre, axis, positions[np.append(places, places + 1)]) for fit in fits]
        logps = self._log_density(np.concatenate(probes))
        here, beside = logps.reshape(len(fits), 2, -1).swapaxes(0, 1)
        ripples = np.sign(np.nan_to_num(beside - here))  # signs, so that no one probe decides
        alike, kept = ripples @ ripples.T / len(places), [0]
        for index in range(1, len(fits)):
            if alike[index, kept].max() < _ALIKE:
                kept.append(index)
        return [fits[index] for index in kept[1:]]

    def _peaks(self, lines: Sequence[_Line], most: int) -> list[Mode]:
        """The highest, other than those of the lines' own modes."""
        if not lines:
            return []
        logps = self._log_density(np.concatenate([line.points for line in lines]))
        cuts = np.cumsum([len(line.offsets) for line in lines])[:-1]
        peaks = [
            (line, place, profile[place])
            for line, profile in zip(lines, np.split(logps, cuts), strict=True)
            for place in _local_maxima(profile)
            if abs(line.offsets[place]) > 1
        ]
        peaks.sort(key=lambda peak: -peak[2])
        return [line.start(place, logp) for line, place, logp in peaks[:most]]


def _with(point: Array, axis: int, positions: Array) -> Array:
    return np.where(np.arange(len(point)) == axis, positions[:, None], point)


def _along_axis(
    mode: Mode, axis: int, positions: Array, more: Sequence[float] | Array = ()
) -> _Line:
    direction = mode.conditional_sds * (np.arange(len(mode.centre)) == axis)
    offsets = (positions - mode.centre[axis]) / direction[axis]
    return _Line(mode, direction, np.union1d(offsets, more))


def _outwards(count: int, rng: np.random.Generator) -> Array:
    """Ever further both ways: a rival may be close by, or far out in a heavy-tailed prior."""
    distances = 2 * (_FARTHEST / 2) ** (((np.arange(count) + rng.random()) / count) ** 1.5)
    return np.concatenate([-distances[::-1], [0], distances])


def _local_maxima(logps: Array) -> Array:
    """A gap where the density cannot be computed is no valley."""
    known = np.flatnonzero(logps < np.inf)
    padded = np.pad(np.maximum(logps[known], -1e300), 1, constant_values=-1e300)
    return np.asarray(known[scipy.signal.find_peaks(padded, prominence=_PROMINENCE)[0] - 1])
