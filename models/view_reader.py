"""How the latent estimators take one view or two, and give them back."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted, validate_data

from conjmc.cluster import is_lazy
from conjmc.models import lazy
from conjmc.models.containers import like
from conjmc.models.inputs import Array
from conjmc.models.labels import Labels, axis_labels, in_row_order, is_positional
from conjmc.models.transformer import ModelTransformer
from conjmc.models.views import GAPS_ALLOWED, View, as_view, read_table, readable

type Count = int | Literal["auto"]


class ViewReader(ModelTransformer):
    """Checks new input against the labels that `fit` saw."""

    _labels: list[Labels]

    def _private_counts(self) -> Sequence[Count]:
        """Return the number of private components that is asked for, view by view."""
        raise NotImplementedError

    def _lazy_inputs(self, X: Any, y: Any = None, **others: Any) -> dict[str, Any]:
        """Return the arguments that count, by name, if Dask holds any of them; else nothing."""
        given = {"y": y if len(self._private_counts()) > 1 else None} | others
        inputs = {"X": X} | {name: values for name, values in given.items() if values is not None}
        return inputs if any(map(is_lazy, inputs.values())) else {}

    def _read_specimens(self, inputs: dict[str, Any], reset: bool) -> list[View]:
        """Check the columns of Dask input, and return views that hold none of its rows."""
        y = lazy.specimen("y", inputs["y"]) if "y" in inputs else None
        return self._read(lazy.specimen("X", inputs["X"]), y, reset)

    def _read(self, X: Any, y: Any, reset: bool) -> list[View]:
        """Check the input, without copying what is float64 already."""
        views = [
            as_view("X", X, validate_data(self, readable("X", X), reset=reset, **GAPS_ALLOWED))
        ]
        if not reset:  # scikit-learn checks only a DataFrame's columns, and only if they are text
            _check_columns("X", views[0].columns, self._labels[0])
        if len(self._private_counts()) == 1 or (y is None and not reset):
            return views
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        floats = read_table("y", y)
        if reset:
            self._y_shape = floats.shape[1:]
        view = as_view("y", y, in_row_order("y", y, floats, "X", X, len(views[0].table)))
        if not reset:
            fitted = self._labels[1]
            named = axis_labels(y, 1) is not None  # a Series may have any name
            _check_columns("y", view.columns if named else pd.RangeIndex(len(view.columns)), fitted)
        return [*views, view]

    def _tables(self, X: Any, y: Any) -> list[Array]:
        check_is_fitted(self)
        return [view.table for view in self._read(X, y, reset=False)]

    def _table(self, X: Any, y: Any) -> Array:
        tables = self._tables(X, y)
        return tables[0] if len(tables) == 1 else np.hstack(tables)

    def _like_input(self, X: Any, y: Any, table: Array) -> Any:
        x_part, y_part = np.hsplit(table, [self.n_features_in_])
        if not y_part.size:
            return like(X, x_part)
        return like(X, x_part), like(y, in_row_order("X", X, y_part, "y", y, len(table)))


def _check_columns(name: str, own: Labels, fitted: Labels) -> None:
    """Columns with no labels, here or in `fit`, go by position."""
    by_position = is_positional(own) or (is_positional(fitted) and set(own) != set(fitted))
    if len(own) != len(fitted) or not (by_position or own.equals(fitted)):
        raise ValueError(f"`{name}` has the columns {list(own)}, but had {list(fitted)} in `fit`.")
