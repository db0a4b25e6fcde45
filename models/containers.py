"""Hand results back in the container that the input came in."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.models.inputs import Array


def like(original: Any, table: Array) -> Any:
    """Return `table` with the type, shape and labels of `original`."""
    if isinstance(original, pd.DataFrame):
        frame = pd.DataFrame(table, original.index, original.columns)
        for position in range(table.shape[1]):
            frame.isetitem(position, like(original.iloc[:, position], table[:, position]).array)
        return frame
    values = table.reshape(np.asarray(original).shape)
    if isinstance(original, pd.Series):
        if original.notna().all() and np.array_equal(original.to_numpy(float), values):
            return original.copy()  # an untouched column of integers stays one
        series = pd.Series(values, original.index, name=original.name)
        return series.astype(original.dtype) if original.dtype.kind == "f" else series
    if isinstance(original, list):
        return values.tolist()
    if isinstance(original, np.ndarray | xr.DataArray) and original.dtype.kind == "f":
        values = values.astype(original.dtype, copy=False)
    if isinstance(original, xr.DataArray):
        return original.copy(data=values)
    return np.ma.array(values) if np.ma.isMaskedArray(original) else values
