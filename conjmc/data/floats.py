"""Turns what users hold into float64 arrays, before PyMC can cast it."""

from typing import Any

import numpy as np
import pandas as pd

from conjmc.data.containers import axes_of, is_sparse, unwrap
from conjmc.data.labels import listed
from conjmc.numerics.arrays import Array

_NOT_REAL = (str, bytes, np.datetime64, np.timedelta64, np.complexfloating)


class NotNumericError(ValueError, TypeError):
    """A cell is no number. scikit-learn expects a TypeError for that, and all else a ValueError."""


def as_floats(name: str, values: Any, copy: bool = True) -> Array:
    """Return `values` in float64, with NaN for every kind of missing entry."""
    held = unwrap(values, name)
    if is_sparse(held):
        raise ValueError(f"`{name}` is a sparse matrix: pass its `.toarray()`.")
    if isinstance(held, pd.DataFrame) and not all(x.kind in "biuf" for x in set(held.dtypes)):
        floats = np.empty(held.shape)
        for place, (label, column) in enumerate(held.items()):
            floats[:, place] = _floats(f"Column {label!r} of `{name}`", column, copy=False)
    else:
        floats = _floats(f"`{name}`", held, copy)
    if (infinite := np.isinf(floats)).any():
        raise ValueError(f"`{name}` holds an infinite value{in_columns(held, infinite)}.")
    return floats


def in_columns(held: Any, faulty: Array) -> str:
    """Return words that name the columns with faulty cells, if unwrapped values label them."""
    columns = axes_of(held)[1] if faulty.ndim == len(axes_of(held)) == 2 else None
    return "" if columns is None else f" in column(s) {listed(columns[faulty.any(axis=0)])}"


def is_numeric(held: Any) -> bool:
    """Whether the type alone shows that unwrapped values are numbers or booleans."""
    return getattr(getattr(held, "dtype", None), "kind", "O") in "biuf"


def _floats(subject: str, held: Any, copy: bool) -> Array:
    if isinstance(held, pd.DataFrame) or (isinstance(held, pd.Series) and is_numeric(held)):
        plain = isinstance(held, pd.Series) and isinstance(held.dtype, np.dtype)
        cells = held.to_numpy() if plain else _numbers_of(held)
    else:
        try:
            cells = np.asarray(held)
        except ValueError as error:
            message = f"{subject} must be rectangular: its rows differ in length."
            raise ValueError(message) from error
    if cells.dtype.kind in "biuf":  # a large table is copied once at most
        return cells.astype(np.float64, order="C" if copy else "K", copy=copy)
    # NumPy spells a list's numbers as text if any entry is text.
    return _parsed(subject, np.array(held, object) if cells.dtype.kind in "SU" else cells)


def _numbers_of(held: pd.Series | pd.DataFrame) -> Array:
    try:
        return held.to_numpy(np.float64)
    except (TypeError, ValueError):  # asking for NaN at once would copy every table
        return held.to_numpy(np.float64, na_value=np.nan)


def _parsed(subject: str, cells: Array) -> Array:
    present = ~np.asarray(pd.isna(cells))
    entries = cells[present]
    # NumPy would parse text, count the days of a date and drop an imaginary part.
    for entry in entries if entries.dtype == object else entries[:1]:
        if isinstance(entry, _NOT_REAL):
            shown = repr(str(entry)[:40]) if isinstance(entry, str | bytes) else str(entry)
            raise NotNumericError(
                f"{subject} must hold real numbers, not text, dates or complex numbers, "
                f"but holds {shown}."
            )
    floats = np.full(cells.shape, np.nan)
    try:
        floats[present] = entries
    except (TypeError, ValueError, OverflowError) as error:
        raise NotNumericError(f"{subject} must hold real numbers: {error}.") from error
    return floats
