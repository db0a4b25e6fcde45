"""One table in every container that users hold, with every kind of gap."""

from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xarray as xr


def cells(column, gap=None):
    return [gap if pd.isna(x) else x for x in column.tolist()]


def masked(column):
    """What lies under the mask is valid data, so that reading it gives a wrong result."""
    filled = column.fillna(column.dropna().iloc[0]).tolist()
    return np.ma.array(filled, mask=column.isna().to_numpy())


def columns(frame, read):
    return {name: read(column) for name, column in frame.items()}


def records(frame, gap=None):
    lists = columns(frame, lambda column: cells(column, gap))
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def arrow(frame):
    return pa.table(columns(frame, cells))


def encoded(frame):
    """Text as dictionaries, in two chunks that each have their own."""
    halves = [arrow(frame).slice(0, 3), arrow(frame).slice(3)]

    def column(name):
        chunks = [half[name].combine_chunks() for half in halves]
        is_text = pa.types.is_string(chunks[0].type)
        return pa.chunked_array([x.dictionary_encode() if is_text else x for x in chunks])

    return pa.table({name: column(name) for name in frame})


def structured(frame):
    parts = columns(frame, masked)
    table = np.ma.empty(len(frame), [(name, x.dtype) for name, x in parts.items()])
    for name, values in parts.items():
        table[name] = values
    return table


def dataset(frame):
    return xr.Dataset({name: ("row", column.to_numpy()) for name, column in frame.items()})


# Tables that name their columns.
TABLES = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "objects": lambda frame: pd.DataFrame(columns(frame, lambda x: cells(x, pd.NA)), dtype=object),
    "pandas on Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": lambda frame: pl.DataFrame(columns(frame, cells)),
    "polars with NaN": lambda frame: pl.DataFrame(
        columns(frame, lambda x: x.to_numpy() if x.dtype == float else cells(x))
    ),
    "polars categoricals": lambda frame: pl.from_pandas(frame).cast({pl.String: pl.Categorical}),
    "polars lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "Arrow": arrow,
    "Arrow dictionaries": encoded,
    "Arrow batch": lambda frame: arrow(frame).to_batches()[0],
    "records": records,
    "records with NaN": lambda frame: records(frame, np.nan),
    "named tuples": lambda frame: [namedtuple("Row", x)(**x) for x in records(frame)],
    "structured": structured,
    "Dataset": dataset,
}

# These name their columns too, but as a batch they may have no spare ones.
MAPPINGS = {
    "dict of lists": lambda frame: columns(frame, cells),
    "dict of masked": lambda frame: columns(frame, masked),
    "dict of masked cells": lambda frame: columns(frame, lambda x: list(masked(x))),
    "dict of polars": lambda frame: columns(frame, lambda x: pl.Series(cells(x))),
    "dict of Arrow": lambda frame: columns(frame, lambda x: pa.array(cells(x))),
}

MATRICES = {
    "DataArray": lambda frame: xr.DataArray(
        frame.to_numpy(), {"column": list(frame)}, ("row", "column")
    ),
}


def stacked(frame):
    return np.ma.column_stack([masked(column) for _, column in frame.items()])


# These go by position.
ARRAYS = {
    "array": lambda frame: frame.to_numpy(),
    "lists": lambda frame: [list(row.values()) for row in records(frame)],
    "masked": stacked,
    "masked rows": lambda frame: list(stacked(frame)),
    "masked cells": lambda frame: [list(row) for row in stacked(frame)],
}

COLUMNS = {
    "list": cells,
    "list with NaN": lambda column: cells(column, np.nan),
    "Series": lambda column: column,
    "nullable": lambda column: column.convert_dtypes(),
    "Categorical": lambda column: column.astype("category"),
    "masked": masked,
    "masked cells": lambda column: list(masked(column)),
    "polars": lambda column: pl.Series(cells(column)),
    "polars frame": lambda column: pl.DataFrame({"only": cells(column)}),
    "Arrow": lambda column: pa.array(cells(column)),
    "Arrow dictionary": lambda column: pa.array(cells(column)).dictionary_encode(),
    "DataArray": lambda column: xr.DataArray(column.to_numpy()),
}


def as_frame(table, names):
    """Read a result back by each library's own means."""
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    if isinstance(table, xr.Dataset):
        table = table.to_dataframe()
    if isinstance(table, pl.DataFrame | pa.Table | pa.RecordBatch):
        table = table.to_pandas()
    if isinstance(table, np.ndarray | xr.DataArray):
        assert not np.ma.is_masked(table) if not table.dtype.names else True
        table = np.asarray(table)
    frame = pd.DataFrame(table)
    return frame if set(frame) == set(names) else frame.set_axis(names, axis=1)
