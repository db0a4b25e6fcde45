"""Reads a classifier's target: one label for each row."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from conjmc.data.codes import GAP, declared_levels, factorize, levels_of
from conjmc.data.containers import is_sparse, unwrap
from conjmc.data.floats import is_numeric
from conjmc.models.inputs.arrays import only_column
from conjmc.models.inputs.labels import in_row_order
from conjmc.numerics.arrays import Array

_FEW_CLASSES = 20  # so many may have a row each


def holds_classes(y: Any) -> bool:
    """Whether an unwrapped target is one column, of a Categorical or of text."""
    column = only_column(y)
    if is_numeric(column) or is_sparse(column):
        return False
    cells = np.asarray(column, dtype=object)
    if cells.shape[1:] not in {(), (1,)}:
        return False
    is_text = pd.api.types.infer_dtype(cells.ravel(), skipna=True) in ("string", "bytes")
    return is_text or declared_levels(column) is not None


def read_labels(y: Any, X: Any, n_rows: int) -> tuple[Array, list[Any]]:
    """Return the distinct labels of `y`, after each row of `X`'s place among them, or `GAP`."""
    from sklearn.exceptions import DataConversionWarning  # slow to import

    if is_sparse(held := unwrap(y, "y")):
        raise ValueError("`y` is sparse, but must have one label for each row.")
    codes, labels = factorize("`y`", only_column(held))
    if codes.shape[1:] == (1,):
        message = "A column-vector y was passed when a 1d array was expected."
        warnings.warn(message, DataConversionWarning, stacklevel=2)
    elif codes.ndim != 1:
        raise ValueError(f"`y` must have one label for each row, but has shape {codes.shape}.")
    return in_row_order("y", held, codes.ravel(), "X", unwrap(X, "X"), n_rows), labels


def read_classes(y: Any, X: Any, n_rows: int) -> tuple[Array, Array]:
    """Return each row's place among the classes, or `GAP`, and the classes that occur, sorted."""
    codes, labels = read_labels(y, X, n_rows)
    is_declared = declared_levels(only_column(unwrap(y, "y"))) is not None
    if not is_declared:
        levels_of("`y`", labels)  # which refuses infinities, and one label spelt in two ways
        if amounts := [x for x in labels if isinstance(x, float | complex) and x != x.real // 1]:
            raise ValueError(
                f"Unknown label type: `y` looks continuous, as it holds {amounts[0]}. For amounts, "
                "use `PLS`. If they are classes, make `y` a pandas Categorical."
            )
    if len(labels) > max(_FEW_CLASSES, (n_cells := np.sum(codes != GAP)) / 2):
        raise ValueError(
            f"`y` has {len(labels):,} distinct values in {n_cells:,} rows, like an identifier or "
            "an amount. Merge them into fewer classes, or for amounts use `PLS`."
        )
    if len(labels) < 2:
        raise ValueError(f"`y` must have two classes or more, but has {len(labels)} class(es).")
    # scikit-learn's metrics take the columns of probabilities to be in sorted order.
    try:
        order = sorted(range(len(labels)), key=labels.__getitem__)
    except TypeError:
        order = sorted(range(len(labels)), key=lambda place: repr(labels[place]))
    classes = pd.Index([labels[place] for place in order], tupleize_cols=False).to_numpy()
    return np.append(np.argsort(order), GAP)[codes], classes
