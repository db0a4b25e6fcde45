"""The estimators' work on Dask input, block by block. No function here collects its rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.cluster import map_rows, reduce_rows
from conjmc.data.labels import taken
from conjmc.models.estimators.algebra.row_stats import RowStats
from conjmc.models.inputs.arrays import as_column, as_complete
from conjmc.models.inputs.views import View, read_table
from conjmc.numerics.arrays import Array


def dummy_row(name: str, values: Any) -> Any:
    """Return one row of zeros with the columns of `values`, for the checks that need no data."""
    if isinstance(values, xr.Dataset) or not (ndim := np.ndim(values)):
        raise ValueError(f"`{name}` must be an array, a Series, a DataFrame or a DataArray.")
    if isinstance(values, xr.DataArray):
        coords = {dim: values.indexes[dim] for dim in values.dims[1:] if dim in values.indexes}
        return xr.DataArray(np.zeros((1, *values.shape[1:])), coords, values.dims, values.name)
    if hasattr(values, "index") and not isinstance(values, Sequence):
        if ndim == 1:
            return pd.Series([0.0], name=values.name)
        return pd.DataFrame(0.0, [0], values.columns)
    shape = values.shape[1:] if hasattr(values, "shape") else np.shape(values)[1:]
    if np.isnan(shape).any():
        raise ValueError(f"`{name}` has rows of unknown size. Call its `compute_chunk_sizes()`.")
    return np.zeros((1, *shape))


def summarise(inputs: Mapping[str, Any], views: Sequence[View]) -> RowStats:
    """Reduce complete rows. `views` are those of the inputs' dummy rows."""

    def of_block(block: Mapping[str, Any]) -> RowStats:
        tables = [_table(view.name, block[view.name]) for view in views]
        for view, table in zip(views, tables, strict=True):
            if table.shape[1] != len(view.columns):
                raise ValueError(
                    f"A block of `{view.name}` has {table.shape[1]} columns, "
                    f"where {len(view.columns)} were expected."
                )
            if np.isnan(table).any():
                gappy = view.columns[np.isnan(table).any(axis=0)].tolist()
                raise ValueError(
                    f"`{view.name}` has missing cells in column(s) {gappy}, but a fit to Dask data "
                    "needs complete rows. Drop those rows, or fit the data in memory."
                )
        return RowStats.of(tables)

    stats = reduce_rows(inputs, of_block, RowStats.merge)
    if not stats.count:
        raise ValueError("`X` has no rows.")
    return stats


def by_blocks(method: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """Return what `method` does, an array with a row for each row or a tuple of them, lazily."""
    example = method(*(dummy_row(name, values) for name, values in inputs.items()))
    several = isinstance(example, tuple)
    examples = example if several else (example,)
    if not all(isinstance(each, np.ndarray) for each in examples):
        raise ValueError(
            "`set_output` would collect all the rows of Dask input in one DataFrame. "
            'Use `set_output(transform="default")`.'
        )

    def of_block(block: Mapping[str, Any]) -> Sequence[Array]:
        if not len(block["X"]):
            return [each[:0] for each in examples]
        result = method(*block.values())
        return list(result) if several else [result]

    results = map_rows(inputs, of_block, [each.shape[1:] for each in examples])
    return tuple(results) if several else results[0]


def r_squared(
    predict: Callable[[Any], Array], inputs: Mapping[str, Any], order: Array | None
) -> float:
    """Return `r2_score` over the observed cells of `y`, averaged over its columns.

    `order` puts those in the order of the predictions.
    """

    def of_block(block: Mapping[str, Any]) -> Array:
        actual = taken(_table("y", block["y"]), order, 1)
        if not len(actual):
            return np.zeros((5, actual.shape[1]))
        seen = ~np.isnan(actual)
        by_row = as_complete("sample_weight", block.get("sample_weight", np.ones(len(seen))))
        weights = seen * as_column("sample_weight", by_row)[:, None]
        errors = np.where(seen, actual - predict(block["X"]).reshape(actual.shape), 0)
        return _pool(
            np.stack([seen, weights, np.nan_to_num(actual), 0 * errors, weights * errors**2], 1)
        )

    count, weight, _, scatter, errors = reduce_rows(inputs, of_block, lambda p: _pool(np.stack(p)))
    if not count.any():
        raise ValueError("`y` has no observed value to score.")
    if not weight[count > 0].all():
        raise ValueError("`sample_weight` must be non-zero for some observed value of each target.")
    # As in scikit-learn, a constant target scores 1 or 0, and a single cell nothing.
    scores = 1 - np.divide(errors, scatter, out=np.sign(errors), where=scatter > 0)
    return float(np.mean(np.where(count > 1, scores, np.nan)[count > 0]))


def _pool(groups: Array) -> Array:
    """Join groups of cells, each with its count, weight, mean, scatter and squared error."""
    count, weight, mean, scatter, errors = groups.swapaxes(0, 1)
    origin, total = np.take_along_axis(mean, weight.argmax(0)[None], 0)[0], weight.sum(0)
    centre = origin + np.sum(weight * (mean - origin), 0) / np.where(total > 0, total, 1)
    scatter = scatter + weight * (mean - centre) ** 2
    return np.stack([count.sum(0), total, centre, scatter.sum(0), errors.sum(0)])


def _table(name: str, block: Any) -> Array:
    floats = read_table(name, block, ensure_min_samples=0)
    return floats[:, None] if floats.ndim == 1 else floats
