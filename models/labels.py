"""Match rows and hyperparameters by label wherever both sides have labels."""

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.models.inputs import (
    Array,
    Values,
    as_column,
    as_complete,
    as_floats,
    given,
    require_positive,
    unwrap,
)
from conjmc.updating.alignment import is_positional as is_positional

type Labels = pd.Index


def axis_labels(values: Values | None, axis: int) -> Labels | None:
    """Return the labels along one axis of a pandas or xarray object, if it has any."""
    held = None if values is None else unwrap(values)
    if isinstance(held, pd.DataFrame) and not axis and _has_bare_rows(values):
        return None
    if isinstance(held, pd.Series | pd.DataFrame) and axis < held.ndim:
        return held.axes[axis]
    if isinstance(held, xr.DataArray) and axis < held.ndim:
        return held.indexes.get(held.dims[axis])
    return None


def _has_bare_rows(values: object) -> bool:
    """Tell whether a table's row numbers are only pandas' own making."""
    if isinstance(values, dict):
        return all(isinstance(column, list | tuple | np.ndarray) for column in values.values())
    return isinstance(values, list | tuple)


def _order(labels: Labels, target: Labels) -> list[int] | None:
    """Return the positions that rearrange `labels` into `target`, if there are such."""
    if labels.equals(target):
        return list(range(len(target)))
    if len(labels) != len(target) or not (labels.is_unique and target.is_unique):
        return None
    positions = labels.get_indexer(target)
    return list(positions) if (positions >= 0).all() else None


def rows_first(covariate: Values, y: Values) -> Values:
    """Move the dim that an xarray covariate shares with `y` to the front."""
    if isinstance(covariate, xr.DataArray) and isinstance(y, xr.DataArray):
        return covariate.transpose(*y.dims[:1], ..., missing_dims="ignore")
    return covariate


def paired_rows(name: str, covariate: Values, y: Values) -> tuple[Array, Array]:
    """Return a covariate and `y`, row for row in `y`'s order, without the rows that lack `y`.

    A scalar covariate stays a scalar.
    """
    covariate = rows_first(covariate, y)
    inputs, outcomes = as_complete(name, covariate), as_column("y", as_floats("y", given(y)))
    observed = ~np.isnan(outcomes)
    if inputs.ndim == 0:
        return inputs, outcomes[observed]
    inputs = in_row_order(name, covariate, inputs, "y", y, len(outcomes))
    return inputs[observed], outcomes[observed]


def in_row_order(
    name: str, values: Values, floats: Array, other_name: str, other: Values, n_rows: int
) -> Array:
    """Return `floats`, which were read from `values`, row for row with the `n_rows` of `other`."""
    if len(floats) != n_rows:
        raise ValueError(f"`{name}` has {len(floats)} rows, but `{other_name}` has {n_rows}.")
    own_labels, other_labels = axis_labels(values, 0), axis_labels(other, 0)
    if own_labels is None or other_labels is None or own_labels.equals(other_labels):
        return floats
    order = _order(own_labels, other_labels)
    if order is None:
        raise ValueError(
            f"`{name}` and `{other_name}` have indexes that cannot be matched one to one. "
            "Align them, or pass plain arrays to pair the rows by position."
        )
    return floats[order]


def column_labels(name: str, table: Values, width: int, *hyperparameters: Values | None) -> Labels:
    """Return the table's column labels, else those of a hyperparameter, else positions."""
    candidates = [axis_labels(table, 1), *(axis_labels(value, 0) for value in hyperparameters)]
    for labels in candidates:
        if labels is not None and len(labels) == width and not is_positional(labels):
            if not labels.is_unique:
                raise ValueError(f"The columns of `{name}` have repeated labels: {list(labels)}.")
            return labels
    return pd.RangeIndex(width)


def implied_width(**hyperparameters: Values | None) -> int:
    """Return the length of the first hyperparameter that has one, as an empty list has no width."""
    known = (as_floats(name, value) for name, value in hyperparameters.items() if value is not None)
    return next((len(value) for value in known if value.ndim), 0)


def labelled_table(y: Values, **hyperparameters: Values | None) -> tuple[Array, Labels]:
    """Return `y` as rows by columns, and its column labels."""
    table = as_floats("y", y)
    if table.size == 0 and table.shape[1:] in {(), (0,)}:
        table = np.empty((0, implied_width(**hyperparameters)))
    if table.ndim != 2 or table.shape[1] == 0:
        raise ValueError(f"`y` must be a table of rows by columns, but has shape {table.shape}.")
    return table, column_labels("y", y, table.shape[1], *hyperparameters.values())


def _aligned(name: str, value: Values, floats: Array, labels: Labels, ndim: int) -> Array:
    """Return `floats` with each of its `ndim` axes in the order of `labels`."""
    shape = (len(labels),) * ndim
    if floats.shape != shape:
        raise ValueError(
            f"`{name}` must have shape {shape} to match {list(labels)}, not {floats.shape}."
        )
    for axis in range(ndim):
        own = axis_labels(value, axis)
        if own is None:
            continue
        if (order := _order(own, labels)) is not None:
            floats = floats.take(order, axis=axis)
        elif not is_positional(own):
            raise ValueError(f"`{name}` is labelled {list(own)}, but must match {list(labels)}.")
    return floats


def as_vector(name: str, value: Values, labels: Labels) -> Array:
    """Return one number per label; a scalar serves them all."""
    floats = as_complete(name, value)
    if floats.ndim == 0:
        return np.full(len(labels), floats)
    return _aligned(name, value, floats, labels, ndim=1)


def as_positive_definite(name: str, value: Values, labels: Labels) -> Array:
    """Return a symmetric positive definite matrix; a scalar or a vector gives its diagonal."""
    floats = as_complete(name, value)
    if floats.ndim < 2:
        return np.diag(require_positive(name, as_vector(name, value, labels)))
    matrix = _aligned(name, value, floats, labels, ndim=2)
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError as error:
        raise ValueError(f"`{name}` must be symmetric and positive definite.") from error
    # Each cell is judged in the units of its own row and column.
    scales = np.sqrt(np.diag(matrix))
    if (np.abs(matrix - matrix.T) > 1e-6 * np.outer(scales, scales)).any():
        raise ValueError(f"`{name}` must be symmetric.")
    return (matrix + matrix.T) / 2
