"""Turns what users hold into float64 arrays, before PyMC can cast it."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from conjmc.arrays import Array

_NOT_REAL = (str, bytes, np.datetime64, np.timedelta64, np.complexfloating)


def unwrap(values: Any) -> Any:
    """Return mappings, datasets and lists of labelled rows as pandas objects.

    A list of masked rows becomes one masked array, and anything else stays as it is.
    """
    if isinstance(values, list | tuple) and values:
        if isinstance(values[0], pd.Series | Mapping):
            return pd.DataFrame([pd.Series(row) for row in values]).reset_index(drop=True)
        if isinstance(values[0], np.ndarray) and any(map(np.ma.isMaskedArray, values)):
            return np.ma.stack(values)
    if isinstance(values, xr.Dataset):
        return pd.DataFrame({name: column.to_pandas() for name, column in values.items()})
    if isinstance(values, Mapping):
        entries: dict[Hashable, Any] = dict(values)
        is_flat = all(map(pd.api.types.is_scalar, entries.values()))
        return pd.Series(entries) if is_flat else pd.DataFrame(entries)
    return values


def as_floats(name: str, values: Any, copy: bool = True) -> Array:
    """Return `values` in float64, with NaN for every kind of missing entry."""
    values = unwrap(values)
    if hasattr(values, "toarray"):
        raise ValueError(f"`{name}` is a sparse matrix: pass its `.toarray()`.")
    try:
        cells = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"`{name}` must be rectangular: its rows differ in length.") from error
    if cells.dtype.kind in "biuf" and not np.ma.isMaskedArray(values):
        # A large table is copied once at most.
        floats = cells.astype(np.float64, order="C" if copy else "K", copy=copy)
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
    has_text = entries.dtype == object and any(isinstance(x, _NOT_REAL) for x in entries)
    if has_text or entries.dtype.kind not in "biufO":
        raise ValueError(f"`{name}` must hold real numbers, not text, dates or complex numbers.")
    floats = np.full(cells.shape, np.nan)
    try:
        floats[present] = entries
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"`{name}` must hold real numbers: {error}.") from error
    return floats
