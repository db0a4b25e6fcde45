"""Adaptive integrals of H dF that need no density, and so cannot step over a narrow peak."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from conjmc.arrays import Array, spans

_DEGREE = 20
_TOLERANCE = 1e-10
_MOST_PANELS = 400  # beyond this, what looks rough is the rounding error of H and F
_ROUNDS = 60
_CHUNK_ELEMENTS = 2**21


@dataclass(frozen=True)
class Integral:
    """One of `values` for each row of H and F. `edges` are those of the final panels."""

    values: Array
    error: float
    edges: Array


def integrate(
    curves: Callable[[Array], tuple[Array, Array]], edges: Array, width: int = 1, unit: float = 0.0
) -> Integral:
    """`curves` gives H >= 0 and a monotone F at some points, each with a row for every integral.

    The tolerance is relative to the sum of the integrals plus `unit`. `width` is how many numbers
    `curves` needs for a point.
    """
    edges = np.unique(edges)
    panels, kept = np.stack([edges[:-1], edges[1:]], axis=1), [edges]
    values, error, size = np.zeros(1), 0.0, unit
    step = max(_CHUNK_ELEMENTS // (width * _DEGREE), 1)
    for remaining in reversed(range(_ROUNDS)):
        last, rough = not remaining or len(panels) > _MOST_PANELS, []
        for span in spans(len(panels), step):
            own = panels[span]
            estimates, errors, lower = _on_panels(curves, own)
            done = last | (errors <= _TOLERANCE * (size + lower.sum()))
            values, error = values + estimates[:, done].sum(1), error + errors[done].sum()
            size += lower[done].sum()
            rough.append(own[~done])
        low, high = np.concatenate(rough).T
        if not len(low):
            break
        # Halving the inverse sinh crosses many orders of magnitude quickly.
        middle = np.where(
            high - low > 8, np.sinh(np.arcsinh([low, high]).mean(0)), (low + high) / 2
        )
        panels = np.stack([np.append(low, middle), np.append(middle, high)], axis=1)
        kept.append(middle)
    return Integral(values, float(error), np.unique(np.concatenate(kept)))


def _on_panels(
    curves: Callable[[Array], tuple[Array, Array]], panels: Array
) -> tuple[Array, Array, Array]:
    """The integrals, and for their sum an error estimate and a lower Riemann sum."""
    nodes, pairing, highest = _rule()
    points = panels[:, :1] * (1 - nodes) + panels[:, 1:] * nodes
    height, level = (np.reshape(x, (-1, *points.shape)) for x in curves(points.ravel()))
    level = level - level[..., :1]
    rough_height, rough_level = (np.abs(x @ highest).sum(-1) for x in (height, level))
    errors = rough_height * np.abs(level[..., -1]) + rough_level * np.ptp(height, axis=-1)
    lower = np.minimum(height[..., 1:], height[..., :-1]) * np.abs(np.diff(level))
    return np.vecdot(height @ pairing, level), errors.sum(0), lower.sum((0, 2))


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
