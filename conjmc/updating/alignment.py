"""Lines labelled data up with a model's coords, and with other data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.arrays import Array
from conjmc.graph.row_inputs import Levels

type Index = Any  # a pandas Index, or None for an axis with no labels


def axes_of(values: Any, dims: Sequence[str | None]) -> tuple[Any, list[Index]]:
    """The values with their named axes in the order of `dims`, and each axis's labels."""
    if isinstance(values, xr.DataArray):
        if set(dims) <= set(values.dims):
            values = values.transpose(..., *dims)
        elif set(dims[1:]) <= set(values.dims):
            values = values.transpose(..., *dims[1:])
        return values, [values.indexes.get(dim) for dim in values.dims]
    return values, list(values.axes) if isinstance(values, pd.Series | pd.DataFrame) else []


def is_labelled(own: Index, coord: Any) -> bool:
    """pandas's default numbering is no labels, unless the coord is those numbers."""
    return own is not None and (not is_positional(own) or is_permutation(own, pd.Index(coord)))


def in_coord_order(
    name: str, array: Array, axis: int, own: Index, dim: str, coord: Any, complete: bool
) -> Array:
    """Unless it must be `complete`, a label that is absent gets NaN."""
    wanted = pd.Index(coord)
    if own.equals(wanted):
        return array
    unknown = own[~own.isin(wanted)]
    if len(unknown) or not own.is_unique or (complete and len(own) != len(wanted)):
        cause = f"; {_listed(unknown)} is unknown" if len(unknown) else ""
        raise ValueError(
            f"`{name}` has the labels {_listed(own)} along `{dim}`, "
            f"where the model has {_listed(wanted)}{cause}"
        )
    padding = [(0, int(i == axis)) for i in range(array.ndim)]
    padded: Array = np.pad(array, padding, constant_values=np.nan)
    return padded.take(np.asarray(own.get_indexer(wanted)), axis)


def levels_coord(levels: Levels | None, coords: Mapping[str, Any], dims: Mapping[str, Any]) -> Any:
    """The labels of what an index picks from, if it has any."""
    length, named = levels or (0, [])
    used = (dims[name][axis] for name, axis in named if axis < len(dims.get(name, ())))
    return next((coords[dim] for dim in used if len(coords.get(dim, ())) == length), None)


def is_numeric(values: Any) -> bool:
    dtype = getattr(values, "dtype", None)
    return dtype is not None and pd.api.types.is_numeric_dtype(dtype)


def as_codes(name: str, values: Any, coord: Any, numbers_too: bool) -> Any:
    """The positions in `coord` of labels. Plain numbers are positions, unless `numbers_too`."""
    cells, wanted = np.asarray(values), pd.Index(coord)
    seen = ~pd.isna(cells)
    present = pd.Index(cells[seen].tolist())
    categorical = isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
    numbers = present.inferred_type in (
        "integer",
        "floating",
        "mixed-integer-float",
        "boolean",
        "empty",
    )
    if numbers and not ((categorical or numbers_too) and pd.api.types.is_numeric_dtype(wanted)):
        return values
    if numbers:  # an index tells True from 1
        present, wanted = present.astype(float), wanted.astype(float)
    if len(unknown := present[~present.isin(wanted)].unique()):
        raise ValueError(
            f"`{name}` holds the unknown label(s) {_listed(unknown)}; "
            f"the model has {_listed(wanted)}"
        )
    codes = np.full(cells.shape, np.nan)
    codes[seen] = wanted.get_indexer(present)
    return codes


def is_permutation(own: Index, other: Index) -> bool:
    return bool(
        own.is_unique and len(own) == len(other) and own.isin(other).all() and other.is_unique
    )


def is_positional(index: Index) -> bool:
    """Whether the labels are 0, 1, 2, ..., as pandas makes them when given none."""
    return bool(index.equals(pd.RangeIndex(len(index))))


def _listed(labels: Index, most: int = 8) -> str:
    return str(labels[:most].tolist()) + (
        f" and {len(labels) - most} more" if len(labels) > most else ""
    )
