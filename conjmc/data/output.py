"""Hands a result back in the container that the input came in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.data.containers import as_narwhals, unwrap
from conjmc.data.floats import as_floats
from conjmc.numerics.arrays import Array


def like(original: Any, table: Array) -> Any:
    """Return a table of floats with the container, shape and labels of `original`."""
    held = unwrap(original)
    if isinstance(held, pd.DataFrame):
        result: Any = pd.DataFrame(table, held.index, held.columns)
        for place in range(table.shape[1]):
            result.isetitem(place, _like_column(held.iloc[:, place], table[:, place]).array)
    elif isinstance(held, pd.Series):
        result = _like_column(held, table.reshape(-1))
    else:
        dtype = getattr(original, "dtype", table.dtype)
        dtype = dtype if isinstance(dtype, np.dtype) and dtype.kind == "f" else table.dtype
        result = table.reshape(np.shape(held)).astype(dtype, copy=False)
    return rewrap(original, result)


def rewrap(original: Any, held: Any) -> Any:
    """Undo `unwrap`: return `held`, a changed copy of what it gave, in `original`'s container."""
    if isinstance(original, pd.Series | pd.DataFrame):
        return held
    if isinstance(original, xr.DataArray):
        return original.copy(data=held)
    if isinstance(original, xr.Dataset):
        return original.copy(data={name: np.asarray(held[name]) for name in original.data_vars})
    if isinstance(original, Mapping):
        return held.to_dict("list") if held.ndim == 2 else held.to_dict()
    if isinstance(original, list | tuple):
        rows = _rows_like(original[0], held) if isinstance(held, pd.DataFrame) else held.tolist()
        return rows if isinstance(original, list) else tuple(rows)
    if isinstance(original, np.ndarray):
        cells = np.asarray(held.to_records(index=False)) if original.dtype.names else held
        return np.ma.array(cells) if np.ma.isMaskedArray(original) else cells
    return held if (frame := as_narwhals(original)) is None else _like_frame(original, frame, held)


def _like_column(original: pd.Series, values: Array) -> pd.Series:
    if np.array_equal(as_floats("X", original, copy=False), values):
        return original.copy()  # an untouched column of integers stays one
    series = pd.Series(values, original.index, name=original.name)
    return series.astype(original.dtype) if original.dtype.kind == "f" else series


def _rows_like(first: Any, frame: pd.DataFrame) -> list[Any]:
    records = frame.to_dict("records")
    if hasattr(first, "_fields"):
        return [type(first)(*record.values()) for record in records]
    return list(map(pd.Series, records)) if isinstance(first, pd.Series) else records


def _like_frame(original: Any, frame: Any, held: pd.Series | pd.DataFrame) -> Any:
    """`frame` is `original` in narwhals."""
    import narwhals.stable.v2 as nw
    import pyarrow as pa

    is_column = isinstance(held, pd.Series)
    before = frame.to_frame() if is_column else frame
    table = pa.Table.from_pandas(pd.DataFrame(held), preserve_index=False)
    table = table.rename_columns(before.columns).replace_schema_metadata()
    after = nw.from_arrow(table, backend=before.implementation)
    for name, old in before.schema.items():  # pandas has no types of its own for these
        new = after.get_column(name)
        fits = old == nw.Enum and new.cast(nw.String).is_in(old.categories).all()
        if fits or (old in (nw.Categorical, nw.Date) and new.dtype != old):
            after = after.with_columns((new.cast(nw.String) if fits else new).cast(old))
    native = (after.get_column(before.columns[0]) if is_column else after).to_native()
    if isinstance(original, pa.Array):
        return native.combine_chunks()
    if isinstance(original, pa.RecordBatch):
        return native.combine_chunks().to_batches()[0]
    return native.lazy() if nw.dependencies.is_polars_lazyframe(original) else native
