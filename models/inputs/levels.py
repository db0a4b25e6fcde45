"""Read a table, and its labels as codes, and write values back into its gaps."""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from conjmc.cluster import is_lazy
from conjmc.data.codes import GAP, declared_levels, factorize, levels_of
from conjmc.data.containers import axes_of, is_sparse, unwrap
from conjmc.data.floats import as_floats
from conjmc.data.labels import Coord
from conjmc.data.output import rewrap
from conjmc.numerics.arrays import Array

type Codes = NDArray[np.intp]

# So few distinct values can be levels, whatever they are and however short the table is.
FEW_LEVELS = 10
# More distinct whole numbers than this are likelier to be ages or amounts than codes.
_MOST_INTEGER_CODES = 50

# What `pandas.api.types.infer_dtype` calls them.
NUMBERS = {"integer", "integer-na", "floating", "mixed-integer-float", "decimal"}


@dataclass(frozen=True)
class Column:
    """A column of labels or ratings. A cell's code is its label's position among the `levels`."""

    name: Hashable
    levels: pd.Index
    kind: Literal["categorical", "ordinal"] = "categorical"

    @property
    def varies(self) -> bool:
        return len(self.levels) > 1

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
    """Return any table as a DataFrame."""
    if is_lazy(values):
        raise ValueError(
            f"`{name}` is held by Dask, but this model must have all its rows in memory. "
            "Call its `compute()`, on a sample of the rows if they are too many."
        )
    if is_sparse(values):
        raise TypeError(
            f"`{name}` is sparse, but this model needs a dense table: call its `toarray()`."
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


def fill_gaps(original: Any, guesses: Mapping[int, pd.Categorical | Array]) -> Any:
    """Return `original`, in its own container, with the guesses in the gaps of their columns."""
    frame = as_frame("X", original).copy()
    for position, (_, cells) in enumerate(list(frame.items())):
        if len(gaps := np.flatnonzero(cells.isna())):
            if isinstance(guess := guesses[position], pd.Categorical):
                frame.isetitem(position, _with_labels(cells, gaps, guess.tolist()))
            else:
                frame.isetitem(position, _with_numbers(cells, gaps, guess))
    if isinstance(held := unwrap(original), pd.DataFrame):
        return rewrap(original, frame)
    table = frame.to_numpy(object)
    return rewrap(original, table if isinstance(held, list | tuple) else _narrowed(table, original))


def with_levels(cells: pd.Series) -> pd.Series:
    """Return an Arrow dictionary that pandas holds as a Categorical, with its levels and order."""
    if cells.dtype.type is pd.CategoricalDtype.type and isinstance(cells.dtype, pd.ArrowDtype):
        return pd.Series(unwrap(cells.array.__arrow_array__()))
    return cells


def _with_numbers(cells: pd.Series, gaps: Codes, guesses: Array) -> Any:
    numbers = as_floats("X", cells)
    numbers[gaps] = guesses
    filled = pd.Series(numbers, cells.index)
    if cells.dtype.kind in "iu" and not np.any(guesses % 1):
        with contextlib.suppress(TypeError, ValueError):  # a guess may be too large
            return filled.astype(cells.dtype)
    return filled.astype(cells.dtype) if cells.dtype.kind == "f" else filled


def _with_labels(cells: pd.Series, gaps: Codes, labels: list[Any]) -> Any:
    # pandas 2 would lose the order of an Arrow dictionary.
    if isinstance(cells.dtype, pd.ArrowDtype) and (levelled := with_levels(cells)) is not cells:
        dictionary = pa.array(_with_labels(levelled, gaps, labels)).cast(cells.dtype.pyarrow_dtype)
        return pd.arrays.ArrowExtensionArray(dictionary)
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
    """Return objects in the dtype of `original`, unless that would change a label or a fraction."""
    dtype = np.asarray(original).dtype
    are_numbers = pd.api.types.infer_dtype(cells.ravel()) in NUMBERS
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        cast = cells.astype(dtype)
        if (are_numbers and dtype.kind == "f") or (cast == cells).all():
            return cast
    return cells.astype(float) if are_numbers else cells


def read_levels(name: Hashable, cells: pd.Series) -> pd.Index:
    """Return the levels that a Categorical declares, or else a column's sorted labels."""
    labels, n_cells = factorize(f"Column {name!r}", cells)[1], cells.count()
    if any(isinstance(label, complex) for label in labels):
        raise ValueError(f"Complex data not supported: column {name!r} holds complex numbers.")
    found = f"Column {name!r} has {len(labels)} distinct values in {n_cells} cells"
    if len(labels) > max(FEW_LEVELS, n_cells / 2):
        raise ValueError(f"{found}, like an identifier or a continuous quantity: drop or bin it.")
    declared: pd.Index | None = declared_levels(cells)
    if declared is not None:
        return declared
    levels: pd.Index = levels_of(f"Column {name!r}", labels)
    most = {"f": FEW_LEVELS, "i": _MOST_INTEGER_CODES, "u": _MOST_INTEGER_CODES}
    if len(levels) > most.get(levels.dtype.kind, len(levels)):
        raise ValueError(
            f"{found}, like a continuous quantity: drop or bin it. If they are levels, make it "
            "a pandas Categorical."
        )
    return levels
