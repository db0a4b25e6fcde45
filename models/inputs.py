"""Turn what users hold into checked float64 arrays, before PyMC can cast it."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type Values = ArrayLike | pd.DataFrame | xr.Dataset | Mapping[Any, Any] | list[Any]

# From here on float64, which carries the counts, skips whole numbers.
_COUNT_LIMIT = 2.0**53


def unwrap(values: Values) -> Any:
    """Return mappings and datasets as pandas objects, and anything else as it is."""
    if isinstance(values, xr.Dataset):
        return pd.DataFrame({name: column.to_pandas() for name, column in values.items()})
    if isinstance(values, Mapping):
        entries: dict[Hashable, Any] = dict(values)
        is_flat = all(map(pd.api.types.is_scalar, entries.values()))
        return pd.Series(entries) if is_flat else pd.DataFrame(entries)
    return values


def as_floats(name: str, values: Values) -> Array:
    """Return a float64 copy of `values`, with NaN for every kind of missing entry."""
    values = unwrap(values)
    try:
        cells = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"`{name}` must be rectangular: its rows differ in length.") from error
    if cells.dtype.kind in "biuf" and not np.ma.isMaskedArray(values):
        floats = np.array(cells, dtype=np.float64, order="C")  # a large table is copied only once
    else:
        floats = _parse(name, values, cells)
    if np.isinf(floats).any():
        raise ValueError(f"`{name}` holds an infinite value.")
    return floats


def _parse(name: str, values: Any, cells: NDArray[Any]) -> Array:
    present = ~np.asarray(pd.isna(cells))
    if np.ma.isMaskedArray(values):
        present = present & ~np.ma.getmaskarray(values)
    entries = cells[present]

    # NumPy would parse text, count the days of a date and drop an imaginary part.
    has_text = entries.dtype == object and any(isinstance(entry, str) for entry in entries)
    if has_text or entries.dtype.kind not in "biufO":
        raise ValueError(f"`{name}` must hold real numbers, not text, dates or complex numbers.")
    floats = np.full(cells.shape, np.nan)
    try:
        floats[present] = entries
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"`{name}` must hold real numbers: {error}.") from error
    return floats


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


def observed_column(y: Values) -> Array:
    """Return the entries of a one-dimensional `y` that are not missing."""
    column = as_column("y", as_floats("y", y))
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


def require(name: str, floats: Array, valid: Mask, rule: str) -> Array:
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


def as_scalar(name: str, value: Values) -> Array:
    """Return one finite number as a 0-d array, since PyTensor narrows Python floats to float32."""
    scalar = as_complete(name, value)
    if scalar.ndim:
        raise ValueError(f"`{name}` must be a single number, but has shape {scalar.shape}.")
    return scalar


def as_positive(name: str, value: Values) -> Array:
    """Return one finite number above zero."""
    return require_positive(name, as_scalar(name, value))
