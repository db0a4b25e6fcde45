"""Takes new values for `pm.Data` inputs, as users hold them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.arrays import Array
from conjmc.errors import quoted
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.row_mixing import check_rowwise
from conjmc.results.tree import Labels
from conjmc.solvers.solution import Solution


def checked(
    solution: Solution, labels: Labels, variable: Variable, data: Mapping[str, Any]
) -> dict[str, Array]:
    """`data` as arrays, once it is known to mean to `variable` what the old data did."""
    graph = solution.graph
    if unknown := set(data) - set(graph.named_data):
        known = quoted(graph.named_data) or "none"
        raise ValueError(f"{quoted(unknown)} is not `pm.Data` in the model, which has {known}")
    arrays = {
        name: _as_input(graph, labels, name, values) for name, values in _same_rows(data).items()
    }
    check_rowwise(graph, list(variable.parameters.values()), arrays, solution.any_point)
    return arrays


def _same_rows(data: Mapping[str, Any]) -> dict[str, Any]:
    """Give pandas inputs that hold the same rows in different orders the order of the first."""
    indexes = [x.index for x in data.values() if isinstance(x, pd.Series | pd.DataFrame)]
    rows: Any = indexes[0] if indexes else None
    return {
        name: x.loc[rows]
        if isinstance(x, pd.Series | pd.DataFrame) and _is_permutation(x.index, rows)
        else x
        for name, x in data.items()
    }


def _is_permutation(own: Any, other: Any) -> bool:
    return bool(own.is_unique and len(own) == len(other) and own.isin(other).all())


def _as_input(graph: ModelGraph, labels: Labels, name: str, values: Any) -> Array:
    old = graph.data[graph.named_data[name]]
    array = _aligned(name, values, labels.dims.get(name, ()), labels.coords)
    missing = np.ma.getmaskarray(array) | pd.isna(np.asarray(array))
    if np.any(missing):
        raise ValueError(f"`{name}` has missing values; an input must be complete")
    try:
        numbers = np.asarray(array, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must hold numbers: {error}") from None
    if numbers.ndim == old.ndim - 1 == 0:
        numbers = numbers[None]
    if numbers.ndim != old.ndim:
        raise ValueError(f"`{name}` has {numbers.ndim} dimensions, but {old.ndim} in the model")
    if not np.isfinite(numbers).all():
        raise ValueError(f"`{name}` holds an infinite value")
    if old.dtype.kind == "f":
        return numbers.copy()
    if np.any(numbers != np.round(numbers)):
        raise ValueError(f"`{name}` holds whole numbers in the model, but not here")
    return numbers.astype(old.dtype if old.dtype.kind == "b" else np.int64)


def _aligned(name: str, values: Any, dims: Sequence[str], coords: Mapping[str, Any]) -> Any:
    """Order labelled axes as the model's coords. The first may instead hold new rows."""
    if isinstance(values, xr.DataArray):
        if set(dims[1:]) <= set(values.dims):
            values = values.transpose(..., *dims[1:])
        axes = [values.indexes.get(dim) for dim in values.dims]
    elif isinstance(values, pd.Series | pd.DataFrame):
        axes = list(values.axes)
    else:
        return values
    array = values.to_numpy()
    for axis, (own, dim) in enumerate(zip(axes, dims, strict=False)):
        if own is None or dim not in coords:
            continue
        wanted = pd.Index(coords[dim])
        positional = wanted.equals(pd.RangeIndex(len(wanted)))
        if _is_permutation(own, wanted) and not (positional and axis == 0):
            array = array.take(own.get_indexer(wanted), axis)
        elif axis > 0 and not positional and not isinstance(own, pd.RangeIndex):
            raise ValueError(
                f"`{name}` has the labels {list(own)} along `{dim}`, "
                f"where the model has {list(wanted)}"
            )
    return array
