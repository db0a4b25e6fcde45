"""Scans a density along straight lines through a mode, for other peaks."""

from collections.abc import Sequence

import numpy as np
import scipy

from conjmc.arrays import Array, spans
from conjmc.errors import Refused, quoted
from conjmc.graph.multimodality import phases
from conjmc.graph.products import free_ancestors
from conjmc.graph.program import Program
from conjmc.planning.marginal import Marginal
from conjmc.solvers.modes import Mode

type Line = tuple[Array, Array]  # a direction of one standard deviation, and multiples of it

_PHASE_STEP = 1.5  # radians, in the row whose phase moves fastest
_FARTHEST, _LEAST_OUTWARDS = 1e8, 48  # in a mode's spread, and the points on the way
_WIDENING, _PROMINENCE = 3.0, 1.0
_MOST_SCAN_WORK = 3e10  # array elements: some minutes, for all the searches
_CHUNK_ELEMENTS = 2**20


class Lines:
    """`prior` holds points from the prior, which set the range and where a line is dense."""

    def __init__(self, marginal: Marginal, prior: Array) -> None:
        self._marginal, middle = marginal, np.median(prior, axis=0)
        # Strong data can put a peak far out in the prior's tail.
        beyond = middle + _WIDENING * (prior[: len(prior) // 8] - middle)
        self._knots = np.sort(np.concatenate([prior, beyond]), axis=0)
        graph, coordinates = marginal.graph, marginal.coordinates
        angles = [angle for angle in phases(graph) if free_ancestors(graph, [angle])]
        self._names = free_ancestors(graph, angles)
        self._turning = np.zeros(marginal.dimension, dtype=bool)
        for axis in coordinates.axes:
            self._turning[axis.span] = axis.variable.name in self._names
        aliases = {**graph.observations, **coordinates.aliases()}
        trial = coordinates.split(coordinates.any_point)
        self._phases = Program(trial, angles, graph.data, aliases)

    def through(
        self,
        mode: Mode,
        scanned: Sequence[Mode],
        count: int,
        most_points: int,
        rng: np.random.Generator,
    ) -> list[Line]:
        """The lines that do not also pass through a mode that was `scanned` from before.

        Each coordinate moves alone, over `count` points from its prior and up to `most_points` more
        where it moves a phase. It also moves with the others following, as they do near the mode.
        """
        centre, covariance, eye = mode.centre, mode.root @ mode.root.T, np.eye(len(mode.centre))
        alone = 1 / np.linalg.norm(np.linalg.inv(mode.root), axis=0)
        followed = np.sqrt(np.diagonal(covariance))
        moved = [np.abs(centre - other.centre) > 2 * followed for other in scanned]
        lines = []
        for axis in range(len(centre)):
            if not all(np.delete(own, axis).any() for own in moved):
                continue
            offsets = self._over_prior(centre, axis, count, most_points, rng) / alone[axis]
            outwards = _outwards(max(count, _LEAST_OUTWARDS), rng)
            lines.append((eye[axis] * alone[axis], np.union1d(offsets, outwards)))
            if followed[axis] > 1.5 * alone[axis]:
                lines.append((covariance[axis] / followed[axis], outwards))
        return lines

    def peaks(self, mode: Mode, lines: Sequence[Line], most: int) -> list[Mode]:
        """The `most` highest on lines through the mode, other than its own."""
        if not lines:
            return []
        centre, root = mode.centre, mode.root
        points = [centre + np.outer(offsets, direction) for direction, offsets in lines]
        heights = self._marginal.log_density(np.concatenate(points))
        cuts = np.cumsum(list(map(len, points)))[:-1]
        peaks = [
            (own[place], direction, offsets[place], np.diff(offsets[max(place - 1, 0) :][:2])[0])
            for (direction, offsets), own in zip(lines, np.split(heights, cuts), strict=True)
            for place in _peaks(own)
            if abs(offsets[place]) > 1
        ]
        starts = []
        for height, direction, offset, gap in sorted(peaks, key=lambda peak: -peak[0])[:most]:
            # Along the line, the peak is known no better than to the gap between two points.
            along = np.linalg.solve(root, direction)
            resized = root + np.outer(direction * (gap / 2 - 1), along / (along @ along))
            starts.append(Mode(centre + offset * direction, resized, height))
        return starts

    def _over_prior(
        self, centre: Array, axis: int, count: int, most_points: int, rng: np.random.Generator
    ) -> Array:
        """Offsets, spread evenly over the prior's mass and over the way that a phase travels."""
        knots = self._knots[:, axis]
        steps = np.zeros(len(knots) - 1)
        if self._turning[axis]:
            points = np.where(np.arange(len(centre)) == axis, knots[:, None], centre)
            steps = np.minimum(self._travel(points) / _PHASE_STEP, 1e9)
            most_points = max(most_points, self._needed(steps.sum()))
        # A period near zero turns without end, but its peaks hold ever less of the prior.
        ordered = np.sort(steps)
        totals = np.cumsum(ordered) + ordered * np.arange(len(ordered))[::-1]
        ceiling = np.interp(most_points, np.append(0, totals), np.append(0, ordered))
        marks = np.cumsum(np.append(0, np.minimum(steps, ceiling) + count / len(steps)))
        positions = np.interp(np.arange(rng.random(), marks[-1]), marks, knots)
        return np.asarray(np.append(positions, knots[[0, -1]]) - centre[axis])

    def _needed(self, points: float) -> int:
        """Whatever it costs, a scan resolves all that evenly spaced rows could tell apart."""
        needed = int(min(points, np.pi / _PHASE_STEP * self._phases.peak))
        if needed > (most := int(_MOST_SCAN_WORK / self._marginal.work)):
            raise Refused(
                self._names,
                f"The density is periodic in {quoted(self._names)}, and a scan for its peaks would "
                f"take {needed:,} points, where {most:,} can be afforded on this much data",
                "For conjmc to find the right peak, narrow the prior of the period.",
            )
        return needed

    def _travel(self, points: Array) -> Array:
        """The most that any phase changes from each point to the next."""
        travel = np.zeros(len(points) - 1)
        for span in spans(len(travel), max(_CHUNK_ELEMENTS // self._phases.peak, 1)):
            own = points[span.start : span.stop + 1]
            inputs = list(self._marginal.coordinates.split(own).values())
            for angles in self._phases(inputs, len(own)):
                changes = np.abs(np.diff(angles, axis=0)).reshape(len(own) - 1, -1)
                travel[span] = np.fmax(travel[span], changes.max(1, initial=0))
        return travel


def _outwards(count: int, rng: np.random.Generator) -> Array:
    """Ever further both ways: a rival may be close by, or far out in a heavy-tailed prior."""
    distances = 2 * (_FARTHEST / 2) ** (((np.arange(count) + rng.random()) / count) ** 1.5)
    return np.concatenate([-distances[::-1], [0], distances])


def _peaks(heights: Array) -> Array:
    """A gap where the density cannot be computed is no valley."""
    known = np.flatnonzero(heights < np.inf)
    padded = np.pad(np.maximum(heights[known], -1e300), 1, constant_values=-1e300)
    return np.asarray(known[scipy.signal.find_peaks(padded, prominence=_PROMINENCE)[0] - 1])
