"""Finds the directions of `y` that `x` predicts too well to share one ridge penalty with the rest.

Given some scores of `y`, the others are again a conjugate regression, so the evidence splits into
a term for each strong direction, at its own scale, and one for the rest.
"""

from dataclasses import replace

import numpy as np
import scipy

from conjmc.models.estimators.full.covariance import InverseWishart, Scatter
from conjmc.models.estimators.full.regression import (
    LOG_RANGE,
    Ridge,
    log_volume,
    residual_scatter,
    separate_ridges,
)
from conjmc.numerics.arrays import Array

_MOST_STRONG = 20
_SCALES, _FINER = 61, 30
_AHEAD = 3  # how many steps of the grid above the common scale the search for a direction starts
_SCALE_COST, _HOPELESS = 2.0, 16.0  # in log evidence
# With less evidence for any, a chain would pass slowly between having a strong direction and none.
_DECISIVE = 6.0
_PRIOR_SHARE = 0.1  # the most that the noise's prior adds to the scatter along a strong direction


def count_strong(ridge: Ridge, scatter: Scatter) -> int:
    """Return the number of directions with scales of their own that has the most evidence."""
    # A prior that was fitted under one scale would pass strong directions off as noise.
    scatter, prior = scatter.in_units(np.sqrt(ridge.levels)), ridge.prior.weakened(1, scatter.dof)
    n_targets, dof = scatter.cross.shape[2], prior.dof + scatter.dof
    logs = np.linspace(*LOG_RANGE, _SCALES) - np.log(scatter.width)
    matrices = np.stack([residual_scatter(scatter, x[None, None])[0, 0] for x in logs])
    matrices += replace(ridge, prior=prior).prior_matrix / ridge.levels
    volume, log_det = log_volume(scatter, logs[None])[0], np.zeros(_SCALES)
    rest = n_targets * volume - (dof + n_targets - 1) / 2 * np.linalg.slogdet(matrices).logabsdet
    totals, gained = [_peak(rest)], -_DECISIVE
    for k in range(min(n_targets - 1, scatter.values.shape[1], _MOST_STRONG)):
        common = int(rest.argmax())
        best = min(common + _AHEAD, _SCALES - 1)
        for _ in range(3):
            ratios, directions = scipy.linalg.eigh(matrices[best], matrices[common])
            products = matrices @ directions[:, 0]
            squares = products @ directions[:, 0]
            evidence = volume - ((dof + k) * np.log(squares) + log_det) / 2
            best = common + int(evidence[common:].argmax())
        gained += _peak(evidence[common:]) + _log_chance(ratios, dof) - _SCALE_COST
        rest, log_det = rest - evidence, log_det + np.log(squares)
        totals.append(gained + _peak(rest))
        if best == common or totals[-1] < max(totals) - _HOPELESS:
            break
        # What that score leaves of the others, less a column that it makes redundant.
        kept = np.delete(np.arange(len(ratios)), np.abs(directions[:, 0]).argmax())
        products = products[:, kept] / np.sqrt(squares)[:, None]
        matrices = matrices[:, kept[:, None], kept] - products[..., None] * products[:, None]
    return int(np.argmax(totals))


def with_noise_refitted(ridge: Ridge, scatter: Scatter, count: int) -> Ridge:
    """Return it with the noise's prior that suits `count` leading directions of their own."""
    n_targets = scatter.cross.shape[2]
    slopes, whitener = (x[0] for x in ridge.whitened_fit(scatter))
    basis = whitener @ np.linalg.svd(np.sqrt(scatter.values[0, :, None]) * slopes)[2].T
    unit = np.sqrt(ridge.levels)
    scatter, basis = scatter.in_units(unit), basis * unit[:, None]
    scales = np.full(n_targets, ridge.log_variance)
    scales[:count] = separate_ridges(scatter, basis[:, :count])[0]
    left = scatter.cross[0] @ basis / np.sqrt(1 + np.exp(scales) * scatter.values[0, :, None])
    left = np.linalg.solve(basis.T, left.T)
    residuals = scatter.rest[0] + left @ left.T
    values = np.maximum(np.linalg.eigvalsh(residuals), 0)
    prior = InverseWishart.of_most_evidence(values, scatter.dof, n_targets)
    if 2 * n_targets < scatter.dof:  # then the rows need little help, and one level would harm
        strong = basis[:, :count] / np.linalg.norm(basis[:, :count], axis=0)
        least = np.sum(residuals @ strong * strong, axis=0).min()
        prior = prior.weakened(_PRIOR_SHARE * least, scatter.dof)
    return replace(ridge, prior=prior)


def _peak(values: Array) -> float:
    """The maximum of a smooth function, from evenly spaced values."""
    if len(values) < 2:
        return float(values[0])
    steps = np.arange(len(values))
    finer = np.linspace(0, steps[-1], _FINER * steps[-1] + 1)
    return float(scipy.interpolate.CubicSpline(steps, values)(finer).max())


def _log_chance(ratios: Array, dof: float) -> float:
    """The likelihood's mean over all directions, relative to its peak, by a saddle point."""
    size, curvatures = len(ratios), dof * np.maximum(ratios / ratios[0] - 1, 0)
    points = np.geomspace(1, size, 20)[:, None]
    bounds = points[:, 0] - size - np.log((points + curvatures) / size).sum(axis=1)
    return float(bounds.min() / 2)
