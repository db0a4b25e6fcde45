"""The spacing of a line scan along a period, from how fast the model's phases change."""

import numpy as np

from conjmc import limits
from conjmc.eliminate.marginal import Marginal
from conjmc.errors import Kind, Refused, quoted
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.program import Program
from conjmc.graph.read.multimodality import phases
from conjmc.numerics.arrays import Array, spans

_PHASE_STEP = 1.5  # radians, in the row whose phase moves fastest


class Periods:
    """The arguments of a model's periodic functions. `is_periodic` marks their coordinates."""

    def __init__(self, marginal: Marginal) -> None:
        self._marginal, graph, coordinates = marginal, marginal.graph, marginal.coordinates
        angles = [angle for angle in phases(graph) if free_ancestors(graph, [angle])]
        self._names = free_ancestors(graph, angles)
        self.is_periodic = np.zeros(marginal.dimension, dtype=bool)
        for axis in coordinates.axes:
            self.is_periodic[axis.span] = axis.variable.name in self._names
        aliases = {**graph.observations, **coordinates.aliases()}
        trial = coordinates.split(coordinates.any_point)
        self._phases = Program(trial, angles, graph.data, aliases)

    def steps(self, knots: Array, most: int) -> Array:
        """How many points to put between each two `knots`, which lie on a line in their order.

        They are about `most` in all, or else enough for all that evenly spaced rows can tell apart.
        """
        steps = np.minimum(self._phase_changes(knots) / _PHASE_STEP, 1e9)
        needed = int(min(steps.sum(), np.pi / _PHASE_STEP * self._phases.peak))
        if needed > (limit := int(limits.MAX_SCAN_WORK / self._marginal.work)):
            raise Refused(
                self._names,
                f"The density is periodic in {quoted(self._names)}, and a scan for its peaks would "
                f"take {needed:,} points, and the limit on this much data is {limit:,}",
                kind=Kind.TOO_EXPENSIVE,
            )
        # A period near zero turns without end, but its peaks hold ever less of the prior.
        ordered = np.sort(steps)
        totals = np.cumsum(ordered) + ordered * np.arange(len(ordered))[::-1]
        ceiling = np.interp(max(most, needed), np.append(0, totals), np.append(0, ordered))
        return np.asarray(np.minimum(steps, ceiling))

    def _phase_changes(self, points: Array) -> Array:
        """The most that any phase changes from each point to the next."""
        largest = np.zeros(len(points) - 1)
        for span in spans(len(largest), max(limits.CHUNK_STACK // self._phases.peak, 1)):
            chunk = points[span.start : span.stop + 1]
            inputs = list(self._marginal.coordinates.split(chunk).values())
            for angles in self._phases(inputs, len(chunk)):
                changes = np.abs(np.diff(angles, axis=0)).reshape(len(chunk) - 1, -1)
                largest[span] = np.fmax(largest[span], changes.max(1, initial=0))
        return largest
