"""Adaptive integrals of H dF that need no density, and so cannot step over a narrow peak."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from conjmc import limits
from conjmc.numerics.arrays import Array, spans

_DEGREE = 20
_TOLERANCE = 1e-10
_MOST_PANELS = 400  # beyond this, what looks rough is the rounding error of H and F
_ROUNDS = 60


# Takes points (panels, nodes) and each panel's segment. Gives H and F, (integrals, panels, nodes).
type Curves = Callable[[Array, Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Panels:
    """Intervals, with their `ends` (panels, 2) and the `segment` that each belongs to."""

    ends: Array
    segment: Array

    @classmethod
    def between(cls, edges: Array) -> "Panels":
        """From a row of edges for each segment."""
        edges = np.sort(edges)
        ends = np.stack([edges[:, :-1].ravel(), edges[:, 1:].ravel()], axis=1)
        return cls(ends, np.repeat(np.arange(len(edges)), edges.shape[1] - 1)).within(np.inf)

    @classmethod
    def joined(cls, parts: Sequence["Panels"]) -> "Panels":
        ends, segments = zip(*((x.ends, x.segment) for x in parts), strict=True)
        return cls(np.concatenate(ends), np.concatenate(segments))

    def __getitem__(self, chosen: Array | slice) -> "Panels":
        return Panels(self.ends[chosen], self.segment[chosen])

    def within(self, limit: float) -> "Panels":
        ends = np.clip(self.ends, -limit, limit)
        return Panels(ends, self.segment)[ends[:, 0] < ends[:, 1]]

    def halved(self) -> "Panels":
        low, high = self.ends.T
        # Halving the inverse sinh crosses many orders of magnitude quickly.
        middle = np.where(high - low > 8, np.sinh(np.arcsinh(self.ends).mean(1)), (low + high) / 2)
        ends = np.stack([low, middle, middle, high], axis=1).reshape(-1, 2)
        return Panels(ends, np.repeat(self.segment, 2))


@dataclass(frozen=True)
class Integral:
    """`values` (segments, integrals), each segment's `error`, and the final `panels`."""

    values: Array
    error: Array
    panels: Panels


def integrate(curves: Curves, panels: Panels, width: int = 1, unit: float = 0.0) -> Integral:
    """Integrate H >= 0 against a monotone F. Each segment has its own curves and panels.

    The tolerance is relative to the sum of a segment's integrals plus `unit`. `width` is how many
    numbers `curves` needs for a point.
    """
    count = panels.segment.max() + 1
    error, size, kept, values = np.zeros(count), np.full(count, unit), [], []
    step = max(limits.CHUNK_POINTS // (width * _DEGREE), 1)
    for remaining in reversed(range(_ROUNDS)):
        last, rough = np.bincount(panels.segment) > (_MOST_PANELS if remaining else 0), []
        for span in spans(len(panels.segment), step):
            chunk = panels[span]
            estimates, errors, lower = _on_panels(curves, chunk)
            allowed = _TOLERANCE * (size + np.bincount(chunk.segment, lower, count))
            done = last[chunk.segment] | (errors <= allowed[chunk.segment])
            error += np.bincount(chunk.segment[done], errors[done], count)
            size += np.bincount(chunk.segment[done], lower[done], count)
            values.append(estimates.T[done])
            kept.append(chunk[done])
            rough.append(chunk[~done])
        panels = Panels.joined(rough).halved()
        if not len(panels.segment):
            break
    final, totals = Panels.joined(kept), np.zeros((count, values[0].shape[1]))
    np.add.at(totals, final.segment, np.concatenate(values))
    return Integral(totals, error, final[np.argsort(final.segment, kind="stable")])


def _on_panels(curves: Curves, panels: Panels) -> tuple[Array, Array, Array]:
    """The integrals, and for their sum an error estimate and a lower Riemann sum."""
    nodes, pairing, highest = _rule()
    points = panels.ends[:, :1] * (1 - nodes) + panels.ends[:, 1:] * nodes
    h, f = (np.reshape(x, (-1, *points.shape)) for x in curves(points, panels.segment))
    f = f - f[..., :1]
    rough_h, rough_f = (np.abs(x @ highest).sum(-1) for x in (h, f))
    errors = rough_h * np.abs(f[..., -1]) + rough_f * np.ptp(h, axis=-1)
    lower = np.minimum(h[..., 1:], h[..., :-1]) * np.abs(np.diff(f))
    return np.vecdot(h @ pairing, f), errors.sum(0), lower.sum((0, 2))


@functools.cache
def _rule() -> tuple[Array, Array, Array]:
    """Chebyshev nodes on [0, 1], the matrix that integrates one interpolant against another, and
    the one that gives an interpolant's highest coefficients."""
    nodes = chebyshev.chebpts2(_DEGREE + 1)
    coefficients = np.linalg.inv(chebyshev.chebvander(nodes, _DEGREE))
    x, weights = np.polynomial.legendre.leggauss(_DEGREE)
    values, slopes = (
        chebyshev.chebval(x, c) for c in (coefficients, chebyshev.chebder(coefficients))
    )
    return (nodes + 1) / 2, (values * weights) @ slopes.T, coefficients[-3:].T
