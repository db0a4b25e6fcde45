"""Where predictions and their data lie: along a covariate, by group, or all in one place."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from conjmc.data.codes import Reading
from conjmc.data.containers import unwrap
from conjmc.data.labels import is_positional, text_of
from conjmc.errors import quoted
from conjmc.numerics.arrays import Array, is_permutation
from conjmc.plots.covariates import Axis, Covariate, Rows, positions


def candidates(
    found: Mapping[Hashable, Covariate], x: Any, new: Mapping[str, Array], rows: Rows
) -> dict[Hashable, Covariate]:
    """A number of trials is a covariate only if it is asked for, by name or by a range of it."""
    ranged = {name for name, values in new.items() if len(np.unique(values)) > 1}
    asked = {x} if isinstance(x, str) else ranged if ranged <= rows.trials else set()
    return {k: c for k, c in found.items() if c.source not in rows.trials - asked}


def choose(
    x: Any, choices: Mapping[Hashable, Covariate], new: Mapping[str, Array], rows: Rows
) -> Hashable | None:
    """The covariate that lies along the axis, if one does."""
    if isinstance(x, str):
        if x not in choices:
            known = quoted(map(str, choices), 20) or "none"
            raise ValueError(f"`x` is {x!r}, but the inputs that vary by row are: {known}")
        return x
    options = _varying(choices, {**rows.inputs, **new}) or list(choices)
    return options[0] if x is None and len(options) == 1 else None


def _varying(choices: Mapping[Hashable, Covariate], inputs: Mapping[str, Array]) -> list[Hashable]:
    return [label for label, own in choices.items() if len(np.unique(own.read(inputs))) > 1]


def of_groups(
    x: Any,
    choices: Mapping[Hashable, Covariate],
    label: Hashable | None,
    new: Mapping[str, Array],
    rows: Rows,
    count: int,
) -> Axis | None:
    """The groups, if the axis is an index, or if nothing but indexes varies."""
    inputs = {**rows.inputs, **new}
    keys = _varying(choices, inputs) if label is None else [label]
    if (x is not None and label is None) or any(choices[key].levels is None for key in keys):
        return None
    if not keys:
        if count > 1 and _has_labelled_rows(rows, new):
            return None
        held = 0 if rows.outcomes is None else len(rows.outcomes)
        return Axis("", np.zeros(count, int), np.zeros(held, int), pd.RangeIndex(1))
    indexes = [choices[key] for key in keys]
    shape = [len(index.levels) for index in indexes]
    predicted, observed = (
        np.ravel_multi_index([c.read(own).astype(int) for c in indexes], shape, mode="wrap")
        for own in (inputs, rows.inputs)
    )
    names = [str(index.levels.name or key) for key, index in zip(keys, indexes, strict=True)]
    if len(keys) == 1:
        return Axis(names[0], predicted, observed, indexes[0].levels)
    # Only the cells that occur, since their product may be huge.
    cells, places = np.unique(np.concatenate([predicted, observed]), return_inverse=True)
    parts = [c.levels[at] for c, at in zip(indexes, np.unravel_index(cells, shape), strict=True)]
    levels = pd.Index([text_of(cell) for cell in zip(*parts, strict=True)])
    return Axis(", ".join(names), places[: len(predicted)], places[len(predicted) :], levels)


def along(
    x: Any,
    choices: Mapping[Hashable, Covariate],
    label: Hashable | None,
    new: Mapping[str, Array],
    rows: Rows,
) -> Axis | None:
    """A covariate, the positions in `x`, or the rows' coords."""
    if label is not None:
        read = choices[label].read
        return Axis(str(label), read({**rows.inputs, **new}), read(rows.inputs))
    if x is not None:
        places = _in_row_order(x, None if new else rows.index)
        return Axis(str(getattr(x, "name", None) or "x"), places, None if new else places)
    if _has_labelled_rows(rows, new):
        return Axis(str(rows.index.name), np.asarray(rows.index), np.asarray(rows.index))
    return None


def _has_labelled_rows(rows: Rows, new: Mapping[str, Array]) -> bool:
    return not new and rows.index is not None and not is_positional(rows.index)


def _in_row_order(x: Any, index: Any) -> Any:
    if np.ndim(x) != 1:
        raise ValueError(f"`x` must be a name or a vector, but has shape {np.shape(x)}")
    labelled = isinstance(x, pd.Series) and index is not None and not is_positional(index)
    if labelled and is_permutation(x.index, index.unique()):
        x = x.loc[index]
    if pd.isna(np.asarray(x)).any():
        raise ValueError("`x` has missing values")
    return np.asarray(x)


def by_prediction(name: str, rows: Rows, centre: Array, word: str, is_new: bool) -> Axis:
    if len(np.unique(centre)) > 1:
        return Axis(f"predicted {word} of {name}", centre, None if is_new else centre)
    places = np.arange(centre.size if is_new or rows.outcomes is None else len(rows.outcomes))
    return Axis("row", places, None if is_new else places)


def by_probability(table: Array, is_new: bool) -> Axis:
    """One of two categories' probability; more categories have no order, so all rows are pooled."""
    if table.shape[1] == 2:
        return Axis("predicted probability", table[:, 1], None if is_new else table[:, 1])
    pooled = np.zeros(len(table), int)
    return Axis("", pooled, None if is_new else pooled, pd.RangeIndex(1))


def check_length(name: str, axis: Axis, predictions: int) -> None:
    count = len(axis.predicted)
    if not count:
        raise ValueError(f"the model has no rows of `{name}`: pass the inputs to draw as `data`")
    if predictions not in (1, count):
        raise ValueError(
            f"`{name}` has {predictions} predictions, but the axis `{axis.label}` has {count} "
            "positions. Pass `data`, or an `x` with one position for each."
        )


def matching(others: Iterable[Covariate], new: Mapping[str, Array], rows: Rows) -> Any:
    """Which of the model's rows have the values at which `new` holds these covariates."""
    alike: Any = True
    for covariate in others:
        if covariate.source in new and len(held := np.unique(covariate.read(new))) == 1:
            own = covariate.read(rows.inputs)
            # A decimal may have been rounded on its way into the model's data.
            slack = 4 * np.finfo(own.dtype).eps * abs(held[0]) if own.dtype.kind == "f" else 0
            alike = alike & np.isclose(own, held[0], rtol=0, atol=slack)
    return alike


def points(
    observed: Any, axis: Axis, rows: Rows, alike: Any, numbers: Reading | None
) -> tuple[Any, Any] | None:
    """The data's places on the axis, and its values."""
    if not isinstance(observed, bool | np.bool_):
        return _given_points(observed, axis, numbers)
    if not (observed and rows.complete) or rows.outcomes is None or axis.observed is None:
        return None
    if len(axis.observed) != len(rows.outcomes):
        raise ValueError(f"`x` has {len(axis.observed)} positions, for {len(rows.outcomes)} rows")
    shown = np.broadcast_to(alike, len(rows.outcomes))
    return axis.observed[shown], rows.outcomes[shown]


def _given_points(observed: Any, axis: Axis, numbers: Reading | None) -> tuple[Any, Any]:
    is_pair = (
        isinstance(observed, Collection) and len(observed) == 2 and all(map(np.ndim, observed))
    )
    if not axis.label and not (is_pair and isinstance(observed, tuple)):
        observed = np.atleast_1d(observed) if np.ndim(observed) == 0 else unwrap(observed)
        return np.zeros(len(observed), int), observed
    if not is_pair or len({len(part) for part in observed}) > 1:
        raise ValueError("`observed` must be True, False, or an `x` and a `y` of one length")
    x, y = map(unwrap, observed)
    if isinstance(x, pd.Series) and isinstance(y, pd.Series | pd.DataFrame):
        y, x = y.align(x, join="inner", axis=0)
    if not axis.label:
        return np.zeros(len(y), int), y
    if axis.levels is None:
        return np.asarray(x), y
    if (places := positions(axis.label, x, axis.levels, numbers)).min(initial=0) < 0:
        raise ValueError(f"`observed` has missing values of `{axis.label}`")
    return places, y
