"""Read a table whose columns are of several kinds: labels, ratings, numbers and counts."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from conjmc.data.codes import GAP, declared_levels, factorize
from conjmc.data.floats import as_floats
from conjmc.data.labels import listed
from conjmc.models.inputs.arrays import require_counts
from conjmc.models.inputs.levels import FEW_LEVELS, NUMBERS, Column, read_levels, with_levels
from conjmc.models.inputs.views import View
from conjmc.numerics.arrays import Array, consecutive

type Kind = Literal["categorical", "ordinal", "normal", "count"]
type Kinds = Kind | Mapping[Any, Kind] | None
type Views = Mapping[Any, Sequence[Any]] | None

KINDS: tuple[Kind, ...] = get_args(Kind.__value__)
OTHER_VIEW = "other"

_TIMES = {"datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period"}
# A smaller spread, relative to the mean, is rounding error.
_LEAST_SPREAD = 1e-14
_MOST_PLACEHOLDERS = 3  # ways to write a gap in one column


@dataclass(frozen=True)
class Quantity:
    """A column of numbers or counts, with the moments of the cells that were fitted."""

    name: Hashable
    kind: Literal["normal", "count"]
    mean: float
    sd: float

    @property
    def varies(self) -> bool:
        return self.sd > 0


type AnyColumn = Column | Quantity


def read_columns(frame: pd.DataFrame, kinds: Kinds) -> list[AnyColumn]:
    """Describe each column, as the kind that `kinds` gives it or else as its values suggest."""
    given = _given_kinds(kinds, frame.columns)
    columns = ((name, with_levels(cells)) for name, cells in frame.items())
    return [_read(name, x, given.get(name) or _kind_of(name, x)) for name, x in columns]


def read_cells(
    columns: Sequence[AnyColumn], frame: pd.DataFrame, ignore_unknown: bool = False
) -> Array:
    """Return the codes and numbers of a frame of `columns`, in that order, with NaN in its gaps."""
    cells = np.empty(frame.shape)
    for j, (column, (_, values)) in enumerate(zip(columns, frame.items(), strict=True)):
        if isinstance(column, Column):
            codes = column.encode(values, ignore_unknown)
            cells[:, j] = np.where(codes == GAP, np.nan, codes)
        else:
            cells[:, j] = _numbers(column.name, values, column.kind)
    return cells


def column_views(views: Views, names: pd.Index) -> dict[Hashable, Hashable] | None:
    """Return each column's view, in the order of the views. Those that none names come last."""
    if views is None:
        return None
    if not isinstance(views, Mapping):
        raise ValueError(f"`views` must map each view's name to its columns, not {views!r}.")
    view_of: dict[Hashable, Hashable] = {}
    for view, members in views.items():
        members = list(members) if pd.api.types.is_list_like(members) else [members]
        if not members:
            raise ValueError(f"View {view!r} of `views` has no columns.")
        _require_known("views", members, names)
        for name in members:
            if view_of.setdefault(name, view) != view:
                raise ValueError(f"Column {name!r} is in two views: {[view_of[name], view]}.")
    return view_of | {name: OTHER_VIEW for name in names if name not in view_of}


def predictor_runs(columns: Sequence[AnyColumn]) -> list[slice]:
    """Return where each column's linear predictors lie: one for each label, or one in all."""
    return consecutive([len(x.levels) if x.kind == "categorical" else 1 for x in columns])


def by_predictor(columns: Sequence[AnyColumn], values: Any) -> Array:
    """Repeat the value of each column, along the last axis, for each of its linear predictors."""
    return np.repeat(values, [run.stop - run.start for run in predictor_runs(columns)], axis=-1)


def units(columns: Sequence[AnyColumn]) -> tuple[Array, Array]:
    """Return the centres and scales that standardise the Normal columns, and leave the others."""
    pairs = [(x.mean, x.sd) if x.kind == "normal" else (0.0, 1.0) for x in columns]
    centres, scales = np.transpose(pairs)
    return centres, scales


def level_counts(column: Column, cells: Array) -> Array:
    """Return how many of a column's cells have each level."""
    return np.bincount(cells[~np.isnan(cells)].astype(int), minlength=len(column.levels))


def canonical_order(columns: Sequence[AnyColumn], cells: Array) -> list[AnyColumn]:
    """Order the columns by kind and content, and unordered levels from the commonest down.

    Labels, positions and units play no part.
    """
    keys, arranged = [], []
    for column, values in zip(columns, cells.T, strict=True):
        rows, ranks, counts = np.flatnonzero(~np.isnan(values)), np.full(len(values), GAP), []
        if column.kind == "categorical":
            codes, tally = values[rows].astype(int), level_counts(column, values)
            first_row = np.full(len(tally), len(values))
            np.minimum.at(first_row, codes, rows)
            order = np.lexsort((column.levels.map(str).to_numpy(str), first_row, -tally))
            ranks[rows], counts = np.argsort(order)[codes], tally[order].tolist()
            column = replace(column, levels=column.levels[order])
        else:
            ranks[rows] = np.unique(values[rows], return_inverse=True)[1]
        # Labels only settle ties between levels, or columns, that the data cannot tell apart.
        keys.append((KINDS.index(column.kind), counts, ranks.tobytes(), str(column.name)))
        arranged.append(column)
    return [arranged[j] for j in sorted(range(len(keys)), key=keys.__getitem__)]


def _given_kinds(kinds: Kinds, names: pd.Index) -> Mapping[Any, Kind]:
    given = dict.fromkeys(names, kinds) if isinstance(kinds, str) else kinds
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ValueError(f"`kinds` must be one kind, or map columns to kinds, not {kinds!r}.")
    _require_known("kinds", list(given), names)
    for name, kind in given.items():
        if not isinstance(kind, str) or kind not in KINDS:
            raise ValueError(f"`kinds` must be among {KINDS}, not {kind!r} for column {name!r}.")
    return given


def _require_known(argument: str, given: Sequence[Any], names: pd.Index) -> None:
    known = set(names)
    if unknown := [x for x in given if not pd.api.types.is_hashable(x) or x not in known]:
        raise ValueError(
            f"`{argument}` names {unknown}, but the table's columns are {listed(names)}."
        )


def _kind_of(name: Hashable, cells: pd.Series) -> Kind:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "ordinal" if cells.dtype.ordered else "categorical"
    if (found := _content(cells)) in _TIMES:
        raise ValueError(
            f"Column {name!r} holds dates or times: drop it, or turn it into a number, such as "
            "days since the first. If they are a few labels, give it the kind 'categorical'."
        )
    if found in NUMBERS:
        return "normal"
    _refuse_numbers_with_text(name, cells)
    return "categorical"


def _refuse_numbers_with_text(name: Hashable, cells: pd.Series) -> None:
    """One "?" for a gap makes text of a column of ages, whose values would be unrelated labels."""
    labels = pd.Series(factorize(f"Column {name!r}", cells)[1], dtype=object)
    words = labels[pd.to_numeric(labels.map(str), errors="coerce").isna()].tolist()
    if 0 < len(words) <= _MOST_PLACEHOLDERS and len(labels) - len(words) > FEW_LEVELS:
        raise ValueError(
            f"Column {name!r} holds numbers, but also {words}. If those are gaps, convert it with "
            "`pd.to_numeric(column, errors='coerce')`. If all are labels, give it the kind "
            "'categorical'."
        )


def _content(cells: pd.Series) -> str:
    return pd.api.types.infer_dtype(cells.dropna())


def _read(name: Hashable, cells: pd.Series, kind: Kind) -> AnyColumn:
    if not cells.count():
        raise ValueError(f"Column {name!r} is all missing: drop it.")
    if kind in ("normal", "count"):
        table = View("X", _numbers(name, cells, kind)[:, None], pd.RangeIndex(1))
        mean, sd = (moment.item() for moment in table.moments())
        return Quantity(name, kind, mean, sd if sd > _LEAST_SPREAD * abs(mean) else 0.0)
    has_order = declared_levels(cells) is not None or _content(cells) in {"boolean", *NUMBERS}
    if kind == "ordinal" and not has_order:
        raise ValueError(
            f"Column {name!r} is to be ordinal, but its labels have no order: make it an ordered "
            "pandas Categorical."
        )
    return Column(name, read_levels(name, cells), kind)


def _numbers(name: Hashable, cells: pd.Series, kind: Kind) -> Array:
    numbers = as_floats(str(name), cells, copy=False)
    if kind == "count":
        require_counts(str(name), numbers[~np.isnan(numbers)])
    return numbers
