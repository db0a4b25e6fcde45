"""Turn what users hold into checked float64 arrays, before PyMC can cast it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from conjmc.data.floats import as_floats
from conjmc.numerics.arrays import Array

type Values = ArrayLike | pd.DataFrame | xr.Dataset | Mapping[Any, Any] | list[Any]

# From here on float64, which carries the counts, skips whole numbers.
_COUNT_LIMIT = 2.0**53


def as_complete(name: str, values: Values) -> Array:
    """Return a covariate or a hyperparameter, which may have no missing entry."""
    floats = as_floats(name, values)
    if np.isnan(floats).any():
        raise ValueError(f"`{name}` has a missing value; only `y` may have those.")
    return floats


def as_column(name: str, floats: Array) -> Array:
    """Return one value per row, from a scalar, a vector or a table with one column."""
    if floats.shape[1:] not in {(), (1,)}:
        raise ValueError(f"`{name}` must be one-dimensional, but has shape {floats.shape}.")
    return floats.reshape(-1)


def only_column(held: Any) -> Any:
    """Return a table of one column as that column, which knows its categories."""
    return held.iloc[:, 0] if isinstance(held, pd.DataFrame) and held.shape[1] == 1 else held


def given(y: Values | None) -> Values:
    """Return `y`, unless it is None, which would pass for one missing observation."""
    if y is None:
        raise ValueError("`y` is None. For a model with no data yet, pass an empty list.")
    return y


def observed_column(y: Values) -> Array:
    """Return the entries of a one-dimensional `y` that are not missing."""
    column = as_column("y", as_floats("y", given(y)))
    return column[~np.isnan(column)]


def complete_rows(table: Array, reason: str) -> Array:
    """Leave out wholly missing rows, and refuse partly missing ones for the given reason."""
    missing = np.isnan(table)
    kept = ~missing.all(axis=1)
    partial = np.flatnonzero(kept & missing.any(axis=1))
    if partial.size:
        raise ValueError(
            f"`y` has {partial.size} partly missing row(s), the first at position {partial[0]}: "
            f"{reason}. Drop or complete those rows."
        )
    rows: Array = table[kept]
    return rows


def require(name: str, floats: Array, valid: Array, rule: str) -> Array:
    """Return `floats` if every entry is `valid`, or quote the first one that breaks the rule."""
    if not valid.all():
        raise ValueError(f"`{name}` must be {rule}, but holds {floats[~valid][0]:.16g}.")
    return floats


def require_counts(name: str, floats: Array) -> Array:
    """Return `floats` if they are whole, non-negative and exact in float64."""
    require(name, floats, (floats >= 0) & (floats % 1 == 0), "whole and non-negative")
    return require(name, floats, floats < _COUNT_LIMIT, "below 2**53")


def require_positive(name: str, floats: Array) -> Array:
    """Return `floats` if they are all above zero."""
    return require(name, floats, floats > 0, "positive")


def as_count(name: str, value: object, least: int) -> int:
    """Return a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def as_flag(name: str, value: object) -> bool:
    """Return True or False. Any text, "no" too, would pass for True."""
    if not (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        raise ValueError(f"`{name}` must be True or False, not {value!r}.")
    return bool(value)


def as_scalar(name: str, value: Values) -> Array:
    """Return one finite number as a 0-d array, since PyTensor narrows Python floats to float32."""
    scalar = as_complete(name, value)
    if scalar.ndim:
        raise ValueError(f"`{name}` must be a single number, but has shape {scalar.shape}.")
    return scalar


def as_positive(name: str, value: Values) -> Array:
    """Return one finite number above zero."""
    return require_positive(name, as_scalar(name, value))
