"""Finds a scale whose tail the guide does not fit, and a looser guide that does.

Under a huge spread, a group with no events has an effect as wide as its prior. The guide keeps it
narrow, so its noise lies far out, where the chains seldom go.
"""

from dataclasses import replace

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.routes.nearly_conjugate.guide import Guide, PoorGuide
from conjmc.routes.nearly_conjugate.newton import maximise

CLOSED = "The posterior of {} may have a tail that the chains cannot enter"
_OUTER_SHARE, _LEAST_OUTER = 0.02, 80  # of the draws
_LEAST_REACH = 1.5  # about the largest of five standard normals
_SUSPECT_REACH = 1.15  # times the usual
_BEYOND = 5.0  # in an unconstrained coordinate, such as a log scale
_LEAST_FALL = 6.0  # in log density, from the mode to there
_LEAST_FURTHER_FALL = 1.5  # over as far again; one group with events gives 2.5 or more


def outer_draws(points: Array) -> Array:
    """The places (side, draw, axis) of the lowest and of the highest points on each axis."""
    count, order = max(round(_OUTER_SHARE * len(points)), _LEAST_OUTER), points.argsort(0)
    return np.stack([order[:count], order[-count:]])


def outer_reach(points: Array, reach: Array) -> Array:
    """The largest noise at each (side, axis) of the points, as a multiple of the usual."""
    return np.asarray(
        np.median(reach[outer_draws(points)], 1) / max(np.median(reach), _LEAST_REACH)
    )


def loose_guide(guide: Guide, points: Array, reach: Array) -> Guide | None:
    """One that is fitted far beyond those ends of the points at which the noise is large."""
    ratios = outer_reach(points, reach)
    if not (is_suspect := ratios.max(0) > _SUSPECT_REACH).any():
        return None
    ends = np.where(ratios[1] > ratios[0], points.max(0) + _BEYOND, points.min(0) - _BEYOND)
    joint = guide.joint.clipped()
    further = ends + _BEYOND * np.sign(ends - (centre := guide.mode.centre))
    hyper = joint.hyper(np.where(is_suspect, [centre, ends, further], centre))
    gaussian = guide.given(hyper)  # the mode's own field, times a huge scale, would overflow
    found = maximise(joint, gaussian.colour(gaussian.centre), hyper)
    # Laplace's method misjudges the height of a shelf, but not that it is flat.
    # A row that an effect outruns loses its curvature only at the very top.
    top = maximise(joint, found.x, hyper, tolerance=1e-13)
    _, far, beyond = top.logp + top.log_volume
    if beyond > far - _LEAST_FURTHER_FALL:
        raise PoorGuide(CLOSED)
    # Twice as far, the rows that an effect outruns have next to no curvature left.
    quadratic = joint.expand_at(joint.z(found.x, hyper) @ np.array([[-1.0], [2.0], [0.0]]))
    if not np.isfinite(quadratic).all():
        return None
    near, far, _ = (loose := replace(guide, quadratic=quadratic)).log_marginal(hyper.points.T)
    if far > near - _LEAST_FALL:  # the mass goes on beyond what this guide fits
        raise PoorGuide(CLOSED)
    return loose
