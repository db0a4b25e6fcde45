"""Decide the categories of a categorical outcome, and code its values."""

import numpy as np
import pandas as pd

from conjmc.models.inputs import (
    Array,
    Values,
    as_complete,
    as_floats,
    given,
    require,
    require_counts,
)
from conjmc.models.labels import Labels, axis_labels, is_positional

# A code this large is an identifier, and counting up to it would exhaust memory.
_CODE_LIMIT = 1_000_000


def encode(y: Values, alpha: Values) -> tuple[Array, Labels]:
    """Return the position of each observed value among the categories, and the categories."""
    if isinstance(y := given(y), pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]  # the column knows its categories
    # As objects, so that NumPy does not turn a NaN among strings into the label "nan".
    cells = np.ma.asarray(y, dtype=object)
    if cells.shape[1:] not in {(), (1,)}:
        raise ValueError(f"`y` must be one-dimensional, but has shape {cells.shape}.")
    values = pd.Index(cells.compressed()).dropna().infer_objects()
    if not all(map(pd.api.types.is_hashable, values.array[:1])):
        raise ValueError("`y` must hold one label per row.")

    categories = _categories(values, getattr(y, "dtype", None), alpha)
    if not categories.is_unique:
        raise ValueError(f"`alpha` has repeated labels: {list(categories)}.")
    # A dictionary, unlike an index, takes True, 1 and 1.0 for the same label.
    positions = {label: position for position, label in enumerate(categories)}
    if unknown := [label for label in values.unique().tolist() if label not in positions]:
        raise ValueError(
            f"`y` holds {unknown[0]!r}, which is not among the categories of `alpha`: "
            f"{list(categories)}."
        )
    return np.asarray(values.map(positions), dtype=float), categories


def _categories(values: Labels, dtype: object, alpha: Values) -> Labels:
    declared = dtype.categories if isinstance(dtype, pd.CategoricalDtype) else None
    named = axis_labels(alpha, 0)
    if named is not None and not is_positional(named):
        return declared if declared is not None and set(declared) == set(named) else named
    if declared is not None:
        return declared
    if values.inferred_type == "boolean":
        return pd.Index([False, True])
    if len(values) and not pd.api.types.is_numeric_dtype(values):
        return pd.Categorical(values).categories

    codes = require_counts("y", as_floats("y", values))
    concentrations = as_complete("alpha", alpha)
    if concentrations.ndim:
        return pd.RangeIndex(len(concentrations))
    require("y", codes, codes < _CODE_LIMIT, "small codes, or else a pandas Categorical")
    return pd.RangeIndex(int(codes.max(initial=-1)) + 1)
