"""Tells by its rounding error that a component has shrunk onto a few rows, or is on its way."""

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.sweep import MixtureState, MixtureSweep

_MOST_ROUNDING, _SHRINKING = 1e-4, 1e-10  # in the log likelihood of a row


def rounding(sweep: MixtureSweep, state: MixtureState) -> Array:
    """In the average row's log likelihood. It is large if a component has shrunk to a point."""
    terms = state.weights * sweep.parameters.features(state.values, state.remainder.givens)
    return np.asarray(np.abs(terms).sum(0) * np.finfo(float).eps / len(sweep.labelling.row_of))


def is_lost(sweep: MixtureSweep, state: MixtureState) -> Array:
    return ~((rounding(sweep, state) < _MOST_ROUNDING) & np.isfinite(state.log_likelihood))


def is_shrinking(sweep: MixtureSweep, state: MixtureState) -> Array:
    """Which columns, unlike most, have a component on its way to a point, as on rounded data."""
    errors = np.nan_to_num(rounding(sweep, state), nan=np.inf)
    return np.asarray(errors > max(_SHRINKING, 1e3 * np.median(errors)))
