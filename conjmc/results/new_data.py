"""Takes new values for `pm.Data` inputs, as users hold them."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pandas as pd

from conjmc.arrays import Array
from conjmc.errors import quoted
from conjmc.floats import as_floats, unwrap
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.row_inputs import index_levels, integer_uses
from conjmc.graph.row_mixing import check_rowwise
from conjmc.results.tree import Labels
from conjmc.solvers.solution import Solution
from conjmc.updating import alignment


def checked(
    solution: Solution,
    labels: Labels,
    columns: Mapping[str, Any],
    variable: Variable,
    data: Mapping[str, Any],
) -> dict[str, Array]:
    """`data` as arrays, once it is known to mean to `variable` what the old data did."""
    graph = solution.graph
    if isinstance(data, pd.DataFrame):
        data = {name: data[name] for name in data.columns}
    if not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
        raise TypeError(
            "`data` must be a dict from the names of `pm.Data` to their values; the model has "
            f"{quoted(graph.named_data) or 'none'}"
        )
    if unknown := set(data) - set(graph.named_data):
        known = quoted(graph.named_data) or "none"
        raise ValueError(f"{quoted(unknown)} is not `pm.Data` in the model, which has {known}")
    data = {name: unwrap(values) for name, values in data.items()}
    rows = next((x.index for x in data.values() if isinstance(x, pd.Series | pd.DataFrame)), None)
    fixed = {dim for parent in variable.parents for dim in labels.dims.get(parent, ())}
    data = _with_codes(solution, labels, variable, data)
    count = max((len(x) for x in data.values() if np.ndim(x)), default=1)
    arrays = {name: _as_input(graph, labels, name, x, rows, fixed) for name, x in data.items()}
    arrays |= {  # one value serves all rows
        name: np.repeat(x, count) for name, x in arrays.items() if x.ndim > np.ndim(data[name])
    }
    arrays = _in_model_types(graph, variable, arrays)
    if arrays:
        check_rowwise(graph, list(variable.parameters.values()), arrays, solution.any_point)
    return arrays


def _with_codes(
    solution: Solution, labels: Labels, variable: Variable, data: dict[str, Any]
) -> dict[str, Any]:
    """Positions in place of the labels that an index is given by."""
    graph = solution.graph
    labelled = [name for name, values in data.items() if not alignment.is_numeric(values)]
    if not labelled or variable.node is None:
        return data
    levels, coded = index_levels(graph, variable, solution.any_point), dict(data)
    for name in labelled:
        own = levels.get(graph.named_data[name])
        if (coord := alignment.levels_coord(own, labels.coords, labels.dims)) is not None:
            coded[name] = alignment.as_codes(name, data[name], coord, numbers_too=False)
            if isinstance(data[name], pd.Series):
                coded[name] = pd.Series(coded[name], data[name].index)
    return coded


def _as_input(
    graph: ModelGraph, labels: Labels, name: str, values: Any, rows: Any, fixed: Set[str]
) -> Array:
    """`rows` is the order in which to take rows that have those labels.

    The dims in `fixed` are those of free variables, and so can have no new labels.
    """
    old, dims = graph.data[graph.named_data[name]], labels.dims.get(name, ())
    values, axes = alignment.axes_of(values, dims)
    numbers = as_floats(name, values)
    if np.isnan(numbers).any():
        raise ValueError(f"`{name}` has missing values; an input must be complete")
    if numbers.ndim == old.ndim - 1 == 0:
        numbers = numbers[None]
    if numbers.ndim != old.ndim:
        raise ValueError(f"`{name}` has {numbers.ndim} dimensions, but {old.ndim} in the model")
    if isinstance(values, pd.Series | pd.DataFrame) and alignment.is_permutation(axes[0], rows):
        numbers, axes[0] = numbers[axes[0].get_indexer(rows)], rows
    for axis, (own, dim) in enumerate(zip(axes, [*dims, *[None] * old.ndim], strict=False)):
        if own is not None and dim is None:  # text that is a whole coord can mean only that
            named = (
                k for k, x in labels.coords.items() if alignment.is_permutation(own, pd.Index(x))
            )
            dim = next(named, None) if axis and not pd.api.types.is_numeric_dtype(own) else None
        if own is None or dim is None or dim not in labels.coords:
            continue
        coord = pd.Index(labels.coords[dim])
        reordered, numbered = alignment.is_permutation(own, coord), alignment.is_positional(coord)
        # The first axis may instead hold new rows.
        wrong = (axis or dim in fixed) and not numbered and not isinstance(own, pd.RangeIndex)
        if wrong or (reordered and (axis or not numbered)):
            numbers = alignment.in_coord_order(name, numbers, axis, own, dim, coord, True)
    return numbers


def _in_model_types(
    graph: ModelGraph, variable: Variable, arrays: Mapping[str, Array]
) -> dict[str, Array]:
    """Refuse what a cast or an index would turn into something else."""
    indices, whole = integer_uses(graph, variable) if variable.node else ({}, set())
    cast = {}
    for name, numbers in arrays.items():
        old = graph.data[symbol := graph.named_data[name]]
        kind = old.dtype.kind
        if kind == "b" and not np.isin(numbers, (0, 1)).all():
            raise ValueError(f"`{name}` holds only True and False in the model, but not here")
        if (kind != "f" or symbol in whole) and np.any(numbers % 1) and not np.any(old % 1):
            raise ValueError(f"`{name}` holds whole numbers in the model, but not here")
        if symbol in indices and np.any(numbers < 0) and not np.any(old < 0):
            raise ValueError(
                f"`{name}` is an index, but holds {numbers.min():.0f}, which would count from the "
                "end. pandas codes an unknown label as -1."
            )
        cast[name] = numbers if kind == "f" else numbers.astype(bool if kind == "b" else np.int64)
    return cast
