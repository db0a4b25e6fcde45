"""Reads a table, such as a day's log, as values by name."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.cluster import is_lazy
from conjmc.data.containers import as_narwhals, axes_of, from_narwhals, unwrap
from conjmc.data.labels import Coord, folded, listed


class TableColumns(Mapping[Any, Any]):
    """A table's columns, and the named levels of its index. Each is read when it is first used.

    `read` takes a name, or a list of them.
    """

    def __init__(self, names: Iterable[Hashable], read: Callable[[Any], Any]) -> None:
        self._names, self._read = dict.fromkeys(names), read
        self._columns: dict[Hashable, Any] = {}

    def __getitem__(self, name: Hashable) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._columns:
            self._columns[name] = self._read(name)
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def sources(self, coord: Coord) -> list[Any]:
        """Return the names of the columns that `coord` labels, if the table has them all."""
        names = list(self._names)
        places = Coord(pd.Index(names, dtype=object, tupleize_cols=False)).locate(coord.labels)
        return [] if coord.is_positional or (places < 0).any() else [names[i] for i in places]

    def matrix(self, names: Sequence[Any]) -> Any:
        """Return several columns as one table."""
        return unwrap(self._read(list(names)))

    def check_spelling(self, keys: Collection[str]) -> None:
        """Raise if a column that would be left out is nearly one of the absent `keys`."""
        absent = {folded(key): key for key in keys if key not in self._names}
        for name in self._names:
            if isinstance(name, str) and name not in keys and folded(name) in absent:
                raise ValueError(
                    f"the column {name!r} differs from `{absent[folded(name)]}` only in case or "
                    "outer spaces. Rename it, or drop it."
                )


def check_gathered(sources: Mapping[str, Sequence[Any]], observations: Collection[str]) -> None:
    """Raise if the columns that each matrix is gathered from may be meant for another array."""
    users: dict[frozenset[Any], str] = {}
    for name, columns in sources.items():
        if shared := [column for column in columns if column in observations]:
            raise ValueError(
                f"the column {shared[0]!r} is a covariate in `{name}`, and has the name of the "
                f"observations too. Pass a dict with the keys `{name}` and `{shared[0]}`."
            )
        if (first := users.setdefault(frozenset(columns), name)) != name:
            raise ValueError(
                f"the columns {listed(columns)} could be those of `{first}` or of `{name}`. Pass "
                "a dict with a table for each."
            )


def by_name(data: Any) -> Mapping[Any, Any] | None:
    """Return a dict as it is, any table as its columns, and None for anything else."""
    if isinstance(data, xr.Dataset):
        return TableColumns(data.variables, data.__getitem__)
    if isinstance(data, Mapping):
        return data
    if isinstance(data, pd.Series):
        return _of_row(data) if data.index.dtype.kind == "O" else None
    if isinstance(data, list | tuple | np.ndarray):
        data = unwrap(data, "batch")
    if isinstance(data, pd.DataFrame) or (is_lazy(data) and hasattr(data, "columns")):
        return _of_frame(data)
    if not is_lazy(data) and hasattr(frame := as_narwhals(data), "get_column"):
        return TableColumns(frame.columns, lambda names: from_narwhals(frame[names]))
    return None


def _of_row(row: pd.Series) -> TableColumns:
    def read(name: Any) -> Any:
        return [row[name]] if isinstance(name, list) else row[name]

    return TableColumns(row.index, read)


def _of_frame(frame: Any) -> TableColumns:
    lazy = is_lazy(frame)
    index: Any = None if lazy else axes_of(frame)[0]
    levels = [frame.index.name] if lazy else [] if index is None else index.names
    columns = frame.columns.tolist()

    def read(name: Any) -> Any:
        if isinstance(name, list):
            return frame[name] if set(name) <= set(columns) else {x: read(x) for x in name}
        if name in columns:
            return frame[name]
        return frame.index.to_series() if lazy else pd.Series(index.get_level_values(name), index)

    return TableColumns([*columns, *(name for name in levels if name is not None)], read)
