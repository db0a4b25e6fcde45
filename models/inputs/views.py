"""The tables of a latent model: one view or two, with a row for each of the same things."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc import limits
from conjmc.data.containers import is_sparse, unwrap
from conjmc.data.floats import as_floats
from conjmc.models.inputs.arrays import Values
from conjmc.models.inputs.labels import column_labels, in_row_order, rows_first
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks


@dataclass(frozen=True)
class View:
    """A table of rows by columns, with NaN in its gaps."""

    name: str
    table: Array
    columns: pd.Index

    def moments(self) -> tuple[Array, Array]:
        """Return the mean and standard deviation of each column's observed cells."""
        # Offsets from an observed value keep the digits of distant data, and a constant exact.
        origin = np.fmin.reduce(self.table, axis=0, initial=np.nan)
        if np.isnan(origin).any():
            empty = self.columns[np.isnan(origin)].tolist()
            raise ValueError(f"`{self.name}` is all missing (NaN) in column(s) {empty}: drop them.")
        step = max(limits.CHUNK_MATRIX // len(origin), 1)
        chunks = [self.table[rows] for rows in spans(len(self.table), step)]

        def sums_about(centre: Array, chunk: Array) -> Array:
            offsets = chunk - centre
            gaps = np.isnan(offsets)
            offsets[gaps] = 0
            count = len(chunk) - gaps.sum(axis=0) if gaps.any() else len(chunk) + 0 * centre
            return np.stack([count, offsets.sum(axis=0), np.einsum("nd,nd->d", offsets, offsets)])

        count, total, _ = np.sum(in_chunks(partial(sums_about, origin), chunks), axis=0)
        mean = origin + total / count
        _, _, squares = np.sum(in_chunks(partial(sums_about, mean), chunks), axis=0)
        return mean, np.sqrt(squares / count)


def pooled(sd: Array) -> Array:
    """Return the one standard deviation that has the same total variance, for each column."""
    return np.full(len(sd), np.sqrt(np.mean(sd**2)))


def read_table(name: str, values: Any, **options: Any) -> Array:
    """Read a vector or a table as scikit-learn does, without copying what is float64 already."""
    from sklearn.utils import check_array  # slow to import, and the builders do without

    # scikit-learn must refuse sparse or complex data in its own words.
    is_complex = isinstance(values, np.ndarray) and values.dtype.kind == "c"
    table = values if is_complex or is_sparse(values) else as_floats(name, values, False)
    if isinstance(table, np.ndarray) and table.dtype == float and table.ndim == 2 and table.size:
        return table  # scikit-learn would take longer to find no fault than a prediction does
    options = {"ensure_2d": False, "ensure_all_finite": False} | options
    return np.asarray(check_array(table, input_name=name, **options))


def as_view(name: str, values: Values, floats: Array) -> View:
    """Label the `floats` that were read from `values`. A vector is one column."""
    table = floats[:, None] if floats.ndim == 1 else floats
    if table.ndim != 2 or table.shape[1] == 0:
        raise ValueError(
            f"`{name}` must be a table of rows by columns, but has shape {floats.shape}."
        )
    held = unwrap(values)
    if floats.ndim == 1 and isinstance(held, pd.Series | xr.DataArray) and held.name is not None:
        return View(name, table, pd.Index([held.name]))
    return View(name, table, column_labels(name, held, table.shape[1]))


def read_views(x: Values, *others: Values) -> list[View]:
    """Return `x`, and `y` if given, row for row, without the rows that have no observed cell."""
    x = unwrap(rows_first(x, others[0]) if others else x, "x")
    views = [as_view("x", x, as_floats("x", x))]
    for y in (unwrap(other, "y") for other in others):
        view = as_view("y", y, as_floats("y", y))
        table = in_row_order("y", y, view.table, "x", x, len(views[0].table))
        views.append(replace(view, table=table))
    empty = np.all([np.isnan(view.table).all(axis=1) for view in views], axis=0)
    return [replace(view, table=view.table[~empty]) for view in views] if empty.any() else views
