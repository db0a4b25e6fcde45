"""How the latent estimators take one view or two, and give them back."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted, validate_data

from conjmc.cluster import is_lazy
from conjmc.data.containers import axis_labels, unwrap
from conjmc.data.floats import NotNumericError
from conjmc.data.labels import listed
from conjmc.data.output import like
from conjmc.models.estimators import lazy
from conjmc.models.estimators.transformer import ModelTransformer
from conjmc.models.inputs.arrays import as_complete
from conjmc.models.inputs.classes import holds_classes
from conjmc.models.inputs.labels import column_order, in_row_order
from conjmc.models.inputs.views import View, as_view, read_table
from conjmc.numerics.arrays import Array

type Count = int | Literal["auto"]


class ViewReader(ModelTransformer):
    """Checks new input against the labels that `fit` saw."""

    _labels: list[pd.Index]

    def _private_counts(self) -> Sequence[Count]:
        """Return the number of private components that is asked for, view by view."""
        return (0,)

    def _lazy_inputs(self, X: Any, y: Any = None, **others: Any) -> dict[str, Any]:
        """Return the arguments that count, by name, if Dask holds any of them; else nothing."""
        given = {"y": y if len(self._private_counts()) > 1 else None} | others
        inputs = {"X": X} | {name: values for name, values in given.items() if values is not None}
        return inputs if any(map(is_lazy, inputs.values())) else {}

    def _read_dummy_rows(self, inputs: dict[str, Any], reset: bool) -> list[View]:
        """Check the columns of Dask input, and return views that hold none of its rows."""
        y = lazy.dummy_row("y", inputs["y"]) if "y" in inputs else None
        return self._read(lazy.dummy_row("X", inputs["X"]), y, reset)

    def _read(self, X: Any, y: Any, reset: bool) -> list[View]:
        """Check the input, without copying what is float64 already."""
        X = unwrap(X, "X")
        views = [self._view(0, X, read_table("X", X, ensure_2d=True, estimator=self), reset)]
        # scikit-learn keeps the number of columns and their names, and warns if those come or go.
        dummy_row: Any = views[0].table[:1]
        if axis_labels(X, 1) is not None:
            dummy_row = pd.DataFrame(dummy_row, columns=views[0].columns)
        validate_data(self, dummy_row, reset=reset, skip_check_array=True)
        if len(self._private_counts()) == 1 or (y is None and not reset):
            return views
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        y = unwrap(y, "y")
        if reset and holds_classes(y):
            raise NotNumericError(
                f"`y` is Categorical or text, but {type(self).__name__} predicts real numbers. "
                "For classes, use `PLSDA`. If they are amounts, convert `y` to floats."
            )
        floats = read_table("y", y)
        if reset:
            self._y_shape = floats.shape[1:]
        floats = in_row_order("y", y, floats, "X", X, len(views[0].table))
        return [*views, self._view(1, y, floats, reset)]

    def _view(self, place: int, held: Any, floats: Array, reset: bool) -> View:
        """Unless `reset`, the columns are put in the order that `fit` saw."""
        view = as_view(name := "Xy"[place], held, floats)
        if reset:
            return view
        fitted, order = self._labels[place], self._order(place, held)
        if order is not None:
            return View(name, view.table[:, order], fitted)
        if place and len(view.columns) != len(fitted):  # scikit-learn checks `X`
            raise ValueError(
                f"`y` has the columns {listed(view.columns)}, but had {listed(fitted)} in `fit`."
            )
        return view

    def _order(self, place: int, values: Any) -> Array | None:
        return column_order("Xy"[place], axis_labels(values, 1), self._labels[place])

    def _tables(self, X: Any, y: Any) -> list[Array]:
        check_is_fitted(self)
        return [view.table for view in self._read(X, y, reset=False)]

    def _table(self, X: Any, y: Any) -> Array:
        tables = self._tables(X, y)
        return tables[0] if len(tables) == 1 else np.hstack(tables)

    def _like_input(self, X: Any, y: Any, table: Array) -> Any:
        """Return a table of both views in the containers, and the order, that they came in."""
        parts = np.hsplit(table, [self.n_features_in_])
        for place, values in enumerate((X, y) if parts[1].size else (X,)):
            if (order := self._order(place, values)) is not None:
                parts[place] = parts[place][:, np.argsort(order)]
        if not parts[1].size:
            return like(X, parts[0])
        return like(X, parts[0]), like(y, in_row_order("X", X, parts[1], "y", y, len(table)))


def row_weights(sample_weight: Any, X: Any, n_rows: int) -> Array:
    """Return a weight for each row of `X`."""
    if sample_weight is None:
        return np.ones(n_rows)
    weights = np.atleast_1d(as_complete("sample_weight", sample_weight))
    return in_row_order("sample_weight", sample_weight, weights, "X", X, n_rows)
