"""Decide the categories of a categorical outcome, and code its values."""

from typing import Any

import numpy as np
import pandas as pd

from conjmc.data import codes
from conjmc.data.containers import axis_labels, unwrap
from conjmc.data.labels import Coord, flattened, is_positional, listed
from conjmc.models.inputs.arrays import Values, as_complete, given, only_column
from conjmc.numerics.arrays import Array, is_permutation


def encode(y: Values, alpha: Values) -> tuple[Array, pd.Index]:
    """Return the position of each observed value among the categories, and the categories."""
    held = only_column(unwrap(given(y), "y"))
    cells, labels = codes.factorize("`y`", held)
    if cells.shape[1:] not in {(), (1,)}:
        raise ValueError(f"`y` must be one-dimensional, but has shape {cells.shape}.")

    categories = flattened(_categories(labels, codes.declared_levels(held), alpha))
    if not categories.is_unique:
        raise ValueError(f"`alpha` has repeated labels: {listed(categories)}.")
    coord = Coord(categories)
    if ((places := coord.locate(labels)) < 0).any():
        unknown = labels[places.argmin()]
        remedy = ". To name them, pass a dict as `alpha`" if coord.is_positional else ""
        raise ValueError(
            f"`y` holds {unknown!r}, which is not among the categories of `alpha`: "
            f"{listed(categories)}{coord.hint([unknown])}{remedy}."
        )
    return places[cells[cells != codes.GAP]].astype(float), categories


def _categories(labels: list[Any], declared: pd.Index | None, alpha: Values) -> pd.Index:
    named: pd.Index | None = axis_labels(alpha, 0)
    if named is not None and not is_positional(named):
        return declared if declared is not None and is_permutation(declared, named) else named
    if declared is not None:
        return declared
    if labels and all(isinstance(label, bool | np.bool_) for label in labels):
        return pd.Index([False, True])
    concentrations = as_complete("alpha", alpha)
    if concentrations.ndim and all(map(pd.api.types.is_number, labels)):
        return pd.RangeIndex(len(concentrations))
    levels: pd.Index = codes.levels_of("`y`", labels)
    return levels
