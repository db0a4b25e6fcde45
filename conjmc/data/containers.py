"""Reduces every container to a list, a NumPy array, a pandas object or a DataArray."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.cluster import is_lazy
from conjmc.numerics.arrays import Array

type Index = Any  # a pandas Index, or None for an axis with no labels

# pandas numbers rows that come with no labels. This name says that the numbers mean nothing.
_UNLABELLED = "(no labels)"
_PLAIN = (pd.Series, pd.DataFrame, pd.Index, pd.api.extensions.ExtensionArray, xr.DataArray)


def unwrap(values: Any, name: str = "data") -> Any:
    """Return `values` with its labels in pandas or xarray, and with NaN or None in its gaps.

    Arrays, scalars and Dask collections stay as they are. Unwrapping twice changes nothing.
    """
    if isinstance(values, np.ndarray):
        if values.dtype.names:
            return _from_columns(name, {column: values[column] for column in values.dtype.names})
        return _unmasked(values) if isinstance(values, np.ma.MaskedArray) else values
    if isinstance(values, _PLAIN) or np.isscalar(values) or values is None:
        return values
    if isinstance(values, list | tuple):
        return _from_rows(name, values)
    if isinstance(values, Mapping) and not is_sparse(values):
        return _from_columns(name, values)
    if is_lazy(values):
        return values
    if (frame := as_narwhals(values)) is None:
        return values
    return from_narwhals(frame)


def is_sparse(values: Any) -> bool:
    return hasattr(type(values), "toarray")


def as_narwhals(values: Any) -> Any:
    """Return a polars or Arrow table or column, or another that narwhals knows; else None."""
    import narwhals.stable.v2 as nw  # slow to import, and arrays do without

    if hasattr(type(values), "__arrow_c_array__"):  # narwhals takes them only in chunks
        import pyarrow as pa

        values = pa.table(values) if hasattr(values, "schema") else pa.chunked_array([values])
    frame = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def from_narwhals(data: Any) -> pd.Series | pd.DataFrame:
    """Return a narwhals column or table in pandas, with the same values, gaps and categories."""
    import narwhals.stable.v2 as nw

    rows = _unlabelled_rows(len(data))
    if isinstance(data, nw.Series):
        column: pd.Series = pd.Series(_pandas_array(data), rows, name=data.name or None, copy=False)
        return column
    if set(data.schema.values()) == {nw.Float64()}:  # the usual matrix, in one step
        return pd.DataFrame(data.to_numpy(), rows, data.columns, copy=False)
    return pd.DataFrame({x.name: _pandas_array(x) for x in data.iter_columns()}, rows, copy=False)


def _pandas_array(column: Any) -> Any:
    import narwhals.stable.v2 as nw
    import pyarrow as pa

    dtype = column.dtype
    if dtype.is_float() or ((dtype.is_integer() or dtype.is_boolean()) and not column.null_count()):
        return column.to_numpy()
    if dtype.is_integer() or dtype.is_boolean():
        filled = column.fill_null(False if dtype.is_boolean() else 0).to_numpy()
        nullable = pd.arrays.BooleanArray if dtype.is_boolean() else pd.arrays.IntegerArray
        return nullable(filled, column.is_null().to_numpy(), copy=True)
    if dtype == nw.Categorical and column.implementation.is_polars():
        column = column.cast(nw.String)  # only an Enum declares its categories
    # By way of NumPy, which narwhals' own `to_pandas` takes, a dictionary loses its gaps.
    cells = column.to_arrow()
    if pa.types.is_dictionary(kind := cells.type):  # older pyarrow refuses polars' unsigned codes
        cells = cells.cast(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    return cells.to_pandas().array


def _unlabelled_rows(count: int) -> pd.RangeIndex:
    return pd.RangeIndex(count, name=_UNLABELLED)


def axes_of(held: Any) -> list[Index]:
    """Return the labels along each axis of unwrapped values; nothing for an array or a list."""
    if isinstance(held, xr.DataArray):
        return [held.indexes.get(dim) for dim in held.dims]
    if isinstance(held, pd.Series | pd.DataFrame):
        return [None if axis.name == _UNLABELLED else axis for axis in held.axes]
    if is_lazy(held) and hasattr(type(held), "columns") and held.ndim == 2:
        return [None, held.columns]
    return []


def axis_labels(values: Any, axis: int) -> Index:
    """Return the labels along one axis of any container."""
    axes = axes_of(unwrap(values))
    return axes[axis] if axis < len(axes) else None


def cells_of(subject: str, held: Any) -> Array:
    """Return unwrapped labels as an array. NumPy alone would spell a NaN among text as "nan"."""
    cells = np.array(held, object) if isinstance(held, list | tuple) else np.asarray(held)
    if cells.dtype == object and not all(map(pd.api.types.is_hashable, cells.flat[:1])):
        raise ValueError(f"{subject} must be rectangular, with one label in each cell.")
    return cells


def _unmasked(values: np.ma.MaskedArray[Any, Any]) -> Array:
    cells, gaps = np.ma.getdata(values), np.ma.getmaskarray(values)
    if not gaps.any():
        return cells
    if cells.dtype.kind in "iuf" and np.abs(cells[~gaps]).max(initial=0) < 2**53:
        return np.where(gaps, np.nan, cells)
    objects = np.array(list(cells.flat) if cells.dtype.kind in "mM" else cells, object)
    return np.where(gaps, np.array(None), objects.reshape(cells.shape))


def _from_rows(name: str, rows: Sequence[Any]) -> Any:
    if rows and (isinstance(rows[0], pd.Series | Mapping) or hasattr(rows[0], "_fields")):
        try:
            return pd.DataFrame(list(rows)).set_axis(_unlabelled_rows(len(rows)))
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"`{name}` must have labels in all its rows, or in none.") from error
    if not _holds_a_mask(rows):
        return rows
    return [None if row is np.ma.masked else _as_list(unwrap(row, name)) for row in rows]


def _holds_a_mask(rows: Sequence[Any]) -> bool:
    kinds = set(map(type, rows))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return True
    if kinds.isdisjoint((list, tuple)):
        return False
    nested = (row for row in rows if isinstance(row, list | tuple))
    return _holds_a_mask(list(itertools.chain.from_iterable(nested)))


def _as_list(row: Any) -> Any:
    return row.tolist() if isinstance(row, np.ndarray) else row


def _from_columns(name: str, entries: Mapping[Any, Any]) -> pd.Series | pd.DataFrame:
    """A mapping of single values is a Series."""
    columns = {label: _as_column(unwrap(column, name)) for label, column in entries.items()}
    if all(map(pd.api.types.is_scalar, columns.values())):
        return pd.Series(list(columns.values()), _keys(columns))
    try:
        frame = pd.DataFrame(columns)
    except ValueError as error:
        raise ValueError(f"`{name}` must be columns of one length: {error}.") from error
    has_labels = any(isinstance(column, pd.Series) for column in columns.values())
    return frame if has_labels else frame.set_axis(_unlabelled_rows(len(frame)))


def _keys(columns: Mapping[Any, Any]) -> Index:
    """The name tells integer keys from the numbers that pandas gives to rows."""
    keys = pd.Index(list(columns))
    return keys.rename("key") if keys.inferred_type == "integer" else keys


def _as_column(held: Any) -> Any:
    """A Series if its rows have labels, and otherwise the values alone."""
    if isinstance(held, np.ndarray | xr.DataArray) and not held.ndim:
        return held.item()
    if isinstance(held, xr.DataArray):
        return held.to_series() if held.ndim == 1 and held.indexes else held.to_numpy()
    return held.array if isinstance(held, pd.Series) and axes_of(held)[0] is None else held
