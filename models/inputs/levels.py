"""Read a table of labels as codes, and write labels back into its gaps."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from conjmc.cluster import is_lazy
from conjmc.data.codes import GAP, declared_levels, factorize, levels_of
from conjmc.data.containers import axes_of, is_sparse, unwrap
from conjmc.data.labels import Coord
from conjmc.data.output import rewrap

type Codes = NDArray[np.intp]

# So few distinct values can be levels, whatever they are and however short the table is.
_FEW_LEVELS = 10
# More distinct whole numbers than this are likelier to be ages or amounts than codes.
_MOST_INTEGER_CODES = 50


@dataclass(frozen=True)
class Column:
    """A categorical column. A cell's code is the position of its label among the `levels`."""

    name: Hashable
    levels: pd.Index

    def encode(self, cells: pd.Series, ignore_unknown: bool = False) -> Codes:
        """Return the codes of the cells, with `GAP` for the missing ones."""
        (codes, labels), coord = factorize(f"Column {self.name!r}", cells), Coord(self.levels)
        if ((places := coord.locate(labels)) < 0).any() and not ignore_unknown:
            unknown = labels[places.argmin()]
            raise ValueError(
                f"Column {self.name!r} holds {unknown!r}, which is not among the levels seen in "
                f"`fit`: {self.levels.tolist()}{coord.hint([unknown])}. Declare it there in a "
                "pandas Categorical, or pass handle_unknown='ignore' to treat it as missing."
            )
        # The last entry is the one that a missing cell's -1 selects.
        return np.append(places, GAP)[codes]

    def decode(self, codes: Codes) -> pd.Categorical:
        """Return the cells that have these codes."""
        return pd.Categorical.from_codes(codes, self.levels)


def as_frame(name: str, values: Any) -> pd.DataFrame:
    """Return any table of labels as a DataFrame."""
    if is_lazy(values):
        raise ValueError(
            f"`{name}` is held by Dask, but a table of labels must have all its rows in memory. "
            "Call its `compute()`, on a sample of the rows if they are too many."
        )
    if is_sparse(values):
        raise TypeError(
            f"`{name}` is sparse, but a table of labels must be dense: call its `toarray()`."
        )
    held = unwrap(values, name)
    if isinstance(held, pd.DataFrame):
        frame = held.rename_axis(index=None) if axes_of(held)[0] is None else held
    else:
        # As objects, so that NumPy does not turn a NaN among strings into the label "nan".
        cells = np.array(held, dtype=object)
        if cells.ndim != 2:
            raise ValueError(
                f"`{name}` must be a table of rows by columns, but has shape {cells.shape}. "
                "Reshape your data: one row of D cells has shape (1, D)."
            )
        rows, columns = axes_of(held) or (None, None)
        frame = pd.DataFrame(cells, rows, columns, dtype=object)
    if frame.empty:
        lacking = "feature" if len(frame) else "sample"
        raise ValueError(
            f"`{name}` must have rows and columns, but has 0 {lacking}(s) (shape={frame.shape}) "
            "while a minimum of 1 is required."
        )
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()].tolist()
        raise ValueError(f"The columns of `{name}` have repeated labels: {repeated}.")
    return frame


def read_columns(frame: pd.DataFrame) -> list[Column]:
    """Find each column's levels: those that a Categorical declares, or else its sorted labels."""
    return [Column(name, _levels(name, cells)) for name, cells in frame.items()]


def encode_table(
    columns: Sequence[Column], frame: pd.DataFrame, ignore_unknown: bool = False
) -> Codes:
    """Return the codes of a frame whose columns are `columns`, in that order."""
    pairs = zip(columns, frame.items(), strict=True)
    return np.column_stack([column.encode(cells, ignore_unknown) for column, (_, cells) in pairs])


def level_runs(columns: Sequence[Column]) -> list[slice]:
    """Return where each column's levels lie among those of all the columns."""
    sizes = [len(column.levels) for column in columns]
    return [slice(end - n, end) for end, n in zip(np.cumsum(sizes).tolist(), sizes, strict=True)]


def level_index(categories: Mapping[Hashable, pd.Index]) -> pd.MultiIndex:
    """Return the pairs of column and level."""
    labels = [label for labels in categories.values() for label in labels]
    owners = [j for j, labels in enumerate(categories.values()) for _ in labels]
    # An index cannot hold both True and 1. Either finds the other, and the number reads better.
    distinct = dict.fromkeys(sorted(labels, key=pd.api.types.is_bool))
    positions = {label: position for position, label in enumerate(distinct)}
    tiers: list[Any] = [
        pd.Index(list(entries), dtype=object, tupleize_cols=False)
        for entries in (categories, distinct)
    ]
    return pd.MultiIndex(tiers, [owners, [positions[x] for x in labels]], names=["column", "level"])


def level_counts(column: Column, codes: Codes) -> Codes:
    """Return how many of a column's cells have each level."""
    return np.bincount(codes[codes != GAP], minlength=len(column.levels))


def canonical_order(columns: Sequence[Column], codes: Codes) -> list[tuple[int, Codes]]:
    """Order the columns, and each one's levels, by content: labels and positions play no part.

    Returns
    -------
    list of (int, ndarray)
        The position of each column in turn, and those of its levels, the commonest first.
    """
    keys, level_orders = [], []
    for column, cells in zip(columns, codes.T, strict=True):
        counts, rows = level_counts(column, cells), np.flatnonzero(cells != GAP)
        first_row = np.full(len(counts), len(cells))
        np.minimum.at(first_row, cells[rows], rows)
        order = np.lexsort((column.levels.map(str).to_numpy(str), first_row, -counts))
        ranks = np.append(np.argsort(order), GAP)[cells]
        # Labels only settle ties between levels, or columns, that the data cannot tell apart.
        keys.append((counts[order].tolist(), ranks.tobytes(), str(column.name)))
        level_orders.append(order)
    return [(j, level_orders[j]) for j in sorted(range(len(keys)), key=keys.__getitem__)]


def fill_gaps(original: Any, guesses: Mapping[int, pd.Categorical]) -> Any:
    """Return `original`, in its own container, with its gaps filled from the column's guesses."""
    frame = as_frame("X", original).copy()
    for position, (_, cells) in enumerate(list(frame.items())):
        if len(gaps := np.flatnonzero(cells.isna())):
            frame.isetitem(position, _filled(cells, gaps, guesses[position][gaps].tolist()))
    if isinstance(held := unwrap(original), pd.DataFrame):
        return rewrap(original, frame)
    is_list = isinstance(held, list | tuple)
    return rewrap(original, frame.to_numpy() if is_list else _narrowed(frame.to_numpy(), original))


def _filled(cells: pd.Series, gaps: Codes, labels: list[Any]) -> Any:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        declared = set(cells.cat.categories)
        cells = cells.cat.add_categories([x for x in dict.fromkeys(labels) if x not in declared])
    filled = cells.copy()
    try:
        filled.iloc[gaps] = labels
    except (TypeError, ValueError):  # pandas takes a column with no label in it for floats
        filled = cells.astype(object)
        filled.iloc[gaps] = labels
    return filled


def _narrowed(cells: NDArray[Any], original: Any) -> NDArray[Any]:
    """Return objects in the dtype of `original`, unless that would change one of them."""
    try:
        cast = cells.astype(np.asarray(original).dtype)
    except (TypeError, ValueError, OverflowError):
        return cells
    return cast if (cast == cells).all() else cells


def _levels(name: Hashable, cells: pd.Series) -> pd.Index:
    labels, n_cells = factorize(f"Column {name!r}", cells)[1], cells.count()
    if not n_cells:
        raise ValueError(f"Column {name!r} is all missing: drop it.")
    if any(isinstance(label, complex) for label in labels):
        raise ValueError(f"Complex data not supported: column {name!r} holds complex numbers.")
    found = f"Column {name!r} has {len(labels)} distinct values in {n_cells} cells"
    if len(labels) > max(_FEW_LEVELS, n_cells / 2):
        raise ValueError(f"{found}, like an identifier or a continuous quantity: drop or bin it.")
    declared: pd.Index | None = declared_levels(cells)
    if declared is not None:
        return declared
    levels: pd.Index = levels_of(f"Column {name!r}", labels)
    most = {"f": _FEW_LEVELS, "i": _MOST_INTEGER_CODES, "u": _MOST_INTEGER_CODES}
    if len(levels) > most.get(levels.dtype.kind, len(levels)):
        raise ValueError(
            f"{found}, like a continuous quantity: drop or bin it. If they are levels, make it "
            "a pandas Categorical."
        )
    return levels
