"""Chooses a predictive plot's horizontal axis, and places the observed data on it."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from conjmc.data.codes import Reading
from conjmc.data.containers import unwrap
from conjmc.data.labels import is_positional, text_of
from conjmc.errors import quoted
from conjmc.numerics.arrays import Array, is_permutation
from conjmc.plots.covariates import Axis, ModelRows, positions


class Placement:
    """The choice of an axis, for the user's `x` and `new` inputs.

    `choices` are the covariates that could lie along it, and `label` names the one that does.
    """

    def __init__(self, rows: ModelRows, x: Any, new: Mapping[str, Array]) -> None:
        self._rows, self._x, self.new = rows, x, new
        # A number of trials is a covariate only if it is asked for, by name or by a range of it.
        ranged = {name for name, values in new.items() if len(np.unique(values)) > 1}
        asked = {x} if isinstance(x, str) else ranged if ranged <= rows.trial_inputs else set()
        hidden = rows.trial_inputs - asked
        self.choices = {k: c for k, c in rows.covariates().items() if c.source not in hidden}
        self.label = self._choose()

    def of_groups(self, count: int) -> Axis | None:
        """The groups, if the axis is an index, or if nothing but indexes varies."""
        rows, keys = self._rows, self._varying() if self.label is None else [self.label]
        indexes = [self.choices[key] for key in keys]
        if (self._x is not None and self.label is None) or any(c.levels is None for c in indexes):
            return None
        if not keys:
            if count > 1 and self._has_labelled_rows():
                return None
            held = 0 if rows.outcomes is None else len(rows.outcomes)
            return Axis("", np.zeros(count, int), np.zeros(held, int), pd.RangeIndex(1))
        shape = [len(index.levels) for index in indexes]
        predicted, observed = (
            np.ravel_multi_index([c.read(inputs).astype(int) for c in indexes], shape, mode="wrap")
            for inputs in (self._inputs, rows.inputs)
        )
        names = [str(index.levels.name or key) for key, index in zip(keys, indexes, strict=True)]
        if len(keys) == 1:
            return Axis(names[0], predicted, observed, indexes[0].levels)
        # Only the cells that occur, since their product may be huge.
        cells, places = np.unique(np.concatenate([predicted, observed]), return_inverse=True)
        parts = [c.levels[i] for c, i in zip(indexes, np.unravel_index(cells, shape), strict=True)]
        levels = pd.Index([text_of(cell) for cell in zip(*parts, strict=True)])
        return Axis(", ".join(names), places[: len(predicted)], places[len(predicted) :], levels)

    def along(self) -> Axis | None:
        """A covariate, the positions in `x`, or the rows' coords."""
        rows, x = self._rows, self._x
        if self.label is not None:
            read = self.choices[self.label].read
            return Axis(str(self.label), read(self._inputs), read(rows.inputs))
        if x is not None:
            places = _in_row_order(x, None if self.new else rows.index)
            return self._axis(str(getattr(x, "name", None) or "x"), places)
        if self._has_labelled_rows():
            return self._axis(str(rows.index.name), np.asarray(rows.index))
        return None

    def by_prediction(self, name: str, centre: Array, word: str) -> Axis:
        if len(np.unique(centre)) > 1:
            return self._axis(f"predicted {word} of {name}", centre)
        y = self._rows.outcomes
        return self._axis("row", np.arange(centre.size if self.new or y is None else len(y)))

    def by_probability(self, table: Array) -> Axis:
        """The probability of one of two categories. More have no order, so all rows are pooled."""
        if table.shape[1] == 2:
            return self._axis("predicted probability", table[:, 1])
        return self._axis("", np.zeros(len(table), int), pd.RangeIndex(1))

    def points(self, observed: Any, axis: Axis, numbers: Reading | None) -> tuple[Any, Any] | None:
        """The data's places on the axis, and its values."""
        if not isinstance(observed, bool | np.bool_):
            return _given_points(observed, axis, numbers)
        y = self._rows.outcomes
        if not (observed and self._rows.complete) or y is None or axis.observed is None:
            return None
        if len(axis.observed) != len(y):
            raise ValueError(f"`x` has {len(axis.observed)} positions, for {len(y)} rows")
        shown = np.broadcast_to(self._matching(), len(y))
        return axis.observed[shown], y[shown]

    @property
    def _inputs(self) -> dict[str, Array]:
        return {**self._rows.inputs, **self.new}

    def _axis(self, label: str, places: Any, levels: Any = None) -> Axis:
        """An axis on which the model's rows lie only if they are the ones predicted."""
        return Axis(label, places, None if self.new else places, levels)

    def _choose(self) -> Hashable | None:
        if isinstance(x := self._x, str):
            if x not in self.choices:
                known = quoted(map(str, self.choices), 20) or "none"
                raise ValueError(f"`x` is {x!r}, but the inputs that vary by row are: {known}")
            return x
        options = self._varying() or list(self.choices)
        return options[0] if x is None and len(options) == 1 else None

    def _varying(self) -> list[Hashable]:
        return [key for key, c in self.choices.items() if len(np.unique(c.read(self._inputs))) > 1]

    def _has_labelled_rows(self) -> bool:
        return not self.new and self._rows.index is not None and not is_positional(self._rows.index)

    def _matching(self) -> Any:
        """Which of the model's rows have the values at which `new` holds the other covariates."""
        alike: Any = True
        for other in (c for key, c in self._rows.covariates().items() if key != self.label):
            if other.source in self.new and len(held := np.unique(other.read(self.new))) == 1:
                x = other.read(self._rows.inputs)
                # A decimal may have been rounded on its way into the model's data.
                slack = 4 * np.finfo(x.dtype).eps * abs(held[0]) if x.dtype.kind == "f" else 0
                alike = alike & np.isclose(x, held[0], rtol=0, atol=slack)
        return alike


def _in_row_order(x: Any, index: Any) -> Any:
    if np.ndim(x) != 1:
        raise ValueError(f"`x` must be a name or a vector, but has shape {np.shape(x)}")
    labelled = isinstance(x, pd.Series) and index is not None and not is_positional(index)
    if labelled and is_permutation(x.index, index.unique()):
        x = x.loc[index]
    if pd.isna(np.asarray(x)).any():
        raise ValueError("`x` has missing values")
    return np.asarray(x)


def check_length(name: str, axis: Axis, predictions: int) -> None:
    count = len(axis.predicted)
    if not count:
        raise ValueError(f"the model has no rows of `{name}`: pass the inputs to draw as `data`")
    if predictions not in (1, count):
        raise ValueError(
            f"`{name}` has {predictions} predictions, but the axis `{axis.label}` has {count} "
            "positions. Pass `data`, or an `x` with one position for each."
        )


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
