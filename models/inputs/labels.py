"""Match rows and hyperparameters by label wherever both sides have labels."""

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.data.containers import axis_labels, unwrap
from conjmc.data.floats import as_floats, in_columns
from conjmc.data.labels import Coord, flattened, is_positional, listed, taken
from conjmc.data.row_order import row_order
from conjmc.models.inputs.arrays import Values, as_column, as_complete, given, require_positive
from conjmc.numerics.arrays import Array


def rows_first(covariate: Values, y: Values) -> Values:
    """Move the dim that an xarray covariate shares with `y` to the front."""
    if isinstance(covariate, xr.DataArray) and isinstance(y, xr.DataArray):
        return covariate.transpose(*y.dims[:1], ..., missing_dims="ignore")
    return covariate


def paired_rows(name: str, covariate: Values, y: Values) -> tuple[Array, Array]:
    """Return a covariate and `y`, row for row in `y`'s order, without the rows that lack `y`.

    A scalar covariate stays a scalar.
    """
    covariate, y = unwrap(rows_first(covariate, y), name), unwrap(given(y), "y")
    inputs, outcomes = as_floats(name, covariate), as_column("y", as_floats("y", y))
    observed = ~np.isnan(outcomes)
    if inputs.ndim:
        inputs = in_row_order(name, covariate, inputs, "y", y, len(outcomes))
        inputs = inputs if observed.all() else inputs[observed]
    if (gaps := np.isnan(inputs)).any():
        where = in_columns(covariate, gaps)
        raise ValueError(f"`{name}` has a missing value{where}; only `y` may have those.")
    return inputs, outcomes[observed]


def in_row_order(
    name: str, values: Values, floats: Array, other_name: str, other: Values, n_rows: int
) -> Array:
    """Return `floats`, which were read from `values`, row for row with the `n_rows` of `other`."""
    if len(floats) != n_rows:
        raise ValueError(f"`{name}` has {len(floats)} rows, but `{other_name}` has {n_rows}.")
    order = row_order(name, axis_labels(values, 0), other_name, axis_labels(other, 0))
    return taken(floats, order, 0)


def column_labels(
    name: str, table: Values, width: int, *hyperparameters: Values | None
) -> pd.Index:
    """Return the table's column labels, else those of a hyperparameter, else positions."""
    candidates = [axis_labels(table, 1), *(axis_labels(value, 0) for value in hyperparameters)]
    for labels in candidates:
        if labels is not None and len(labels) == width and not is_positional(labels):
            flat: pd.Index = flattened(labels)
            if not flat.is_unique:
                repeated = listed(flat[flat.duplicated()])
                raise ValueError(f"The columns of `{name}` have repeated labels: {repeated}.")
            return flat
    return pd.RangeIndex(width)


def column_order(name: str, labels: pd.Index | None, fitted: pd.Index) -> Array | None:
    """Return where an estimator finds the columns that `fit` saw; None if they go by position.

    They do if either table has no labels.
    """
    coord = Coord(fitted, owner="`fit` had")
    if not coord.reads(labels) or (coord.is_positional and not coord.has_all(labels)):
        return None
    return coord.order(name, labels)


def implied_width(**hyperparameters: Values | None) -> int:
    """Return the length of the first hyperparameter that has one, as an empty list has no width."""
    known = (as_floats(name, value) for name, value in hyperparameters.items() if value is not None)
    return next((len(value) for value in known if value.ndim), 0)


def labelled_table(y: Values, **hyperparameters: Values | None) -> tuple[Array, pd.Index]:
    """Return `y` as rows by columns, and its column labels."""
    table = as_floats("y", y := unwrap(y, "y"))
    if table.size == 0 and table.shape[1:] in {(), (0,)}:
        table = np.empty((0, implied_width(**hyperparameters)))
    if table.ndim != 2 or table.shape[1] == 0:
        raise ValueError(f"`y` must be a table of rows by columns, but has shape {table.shape}.")
    return table, column_labels("y", y, table.shape[1], *hyperparameters.values())


def _aligned(name: str, value: Values, floats: Array, labels: pd.Index, ndim: int) -> Array:
    """Return `floats` with each of its `ndim` axes in the order of `labels`."""
    shape, coord = (len(labels),) * ndim, Coord(labels, owner="it must have")
    if floats.shape != shape:
        raise ValueError(
            f"`{name}` must have shape {shape} to match {listed(labels)}, not {floats.shape}."
        )
    for axis in range(ndim):
        floats = coord.arrange(name, floats, axis, axis_labels(value, axis))
    return floats


def as_vector(name: str, value: Values, labels: pd.Index) -> Array:
    """Return one number per label; a scalar serves them all."""
    floats = as_complete(name, value)
    if floats.ndim == 0:
        return np.full(len(labels), floats)
    return _aligned(name, value, floats, labels, ndim=1)


def as_positive_definite(name: str, value: Values, labels: pd.Index) -> Array:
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
    return np.asarray((matrix + matrix.T) / 2)
