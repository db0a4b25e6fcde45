"""Slice sampling along a line, with all of a step's densities in one call."""

from collections.abc import Callable

import numpy as np

from conjmc.numerics.arrays import Array, Shape

_TRIES = 16  # they shrink the interval some 3,000 times


def slice_step(
    log_density: Callable[[Array], Array], width: float, shape: Shape, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Steps from 0 along independent lines, and what each adds to its log density.

    `log_density` maps steps (tries, *shape) to the same shape. The points of the shrinkage
    procedure (Neal, Annals of Statistics 31, 2003) do not depend on the density until one is taken,
    so they are made beforehand. If none is in the slice, the step is 0.
    """
    points = rng.random((_TRIES + 1, *shape))
    low = -width * points[0]
    high, points[0] = low + width, 0
    for point in points[1:]:
        point *= high - low
        point += low
        np.copyto(low, point, where=point < 0)
        np.copyto(high, point, where=point > 0)
    with np.errstate(all="ignore"):
        logp = log_density(points)
        gains = logp - logp[0]
    gains[0] = -np.inf
    first = np.argmax((gains > -rng.standard_exponential(shape)) & (logp < np.inf), axis=0)[None]
    gains[0] = 0
    return np.take_along_axis(points, first, 0)[0], np.take_along_axis(gains, first, 0)[0]
