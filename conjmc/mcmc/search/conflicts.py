"""Starts for modes in which the data overrules a prior.

A prior may hold a scale where the likelihood is level, while the noise takes up what that scale
would explain. The other mode then lies on no straight line, but the likelihood alone peaks near it.
"""

import dataclasses

import numpy as np

from conjmc import limits
from conjmc.eliminate.marginal import Marginal
from conjmc.mcmc.search.modes import LogDensity, Mode, held_modes
from conjmc.numerics.arrays import Array

_DISTANCES = np.geomspace(1, 200, 32)  # in conditional sds
_OFFSETS = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES])
_NEAR, _MOST_STARTS = 4.0, 4
_LEAST_RISE = 2 * limits.MAX_ROUNDING


def without_top_priors(marginal: Marginal, points: Array) -> Array:
    """The log likelihood of the variables that have no parents."""
    tops = {axis.variable.name for axis in marginal.coordinates.axes if not axis.variable.parents}
    return marginal.without_priors(tops, points, with_jacobians=False)


def top_priors(marginal: Marginal, points: Array) -> Array:
    """The log prior of the variables that have no parents, with the Jacobians."""
    return np.asarray(marginal.log_density(points) - without_top_priors(marginal, points))


def overruling_starts(
    log_density: LogDensity, log_likelihood: LogDensity, mode: Mode
) -> list[Mode]:
    """For each coordinate whose likelihood peaks far from the mode, the best fit of the others."""
    size, sds = len(mode.centre), mode.conditional_sds
    points = mode.centre + _OFFSETS[:, None] * np.diag(sds)[:, None]
    found = log_likelihood(points.reshape(-1, size))
    peaks = []
    for axis, profile in enumerate(found.reshape(size, -1)):
        known = np.flatnonzero(np.isfinite(profile))
        if len(known) < 3:
            continue
        place = profile[known].argmax()
        best, rise = known[place], profile[known[place]] - profile[len(_DISTANCES)]
        # A level end is no peak, but one that still climbs where it is cut off may lead to one.
        outer = profile[known[[0, 1] if _OFFSETS[best] < 0 else [-1, -2]]]
        is_peak = max(profile[best] - outer[0], outer[0] - outer[1]) > _LEAST_RISE
        if is_peak and abs(_OFFSETS[best]) > _NEAR and rise > _LEAST_RISE:
            peaks.append((rise, axis, best))
    starts = []
    for _, axis, best in sorted(peaks, reverse=True)[:_MOST_STARTS]:
        # The others adapt first, or the prior would pull the coordinate back to the known mode.
        fits = held_modes(log_density, points[axis, best], sds, np.arange(size) == axis)
        starts += [dataclasses.replace(fit, root=np.diag(fit.conditional_sds)) for fit in fits]
    return starts
