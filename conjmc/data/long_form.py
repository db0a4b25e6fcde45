"""Pivots a table with a row for each day and arm to a layout with a place for each arm."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from conjmc.data import codes
from conjmc.data.alignment import Axes
from conjmc.data.codes import Reading
from conjmc.data.containers import Index, axes_of, unwrap
from conjmc.data.floats import as_floats, is_numeric
from conjmc.data.labels import Coord
from conjmc.data.row_order import lined_up
from conjmc.data.tables import TableColumns
from conjmc.errors import quoted
from conjmc.numerics.arrays import Array

type Locator = tuple[Hashable, Any, Coord]  # a column's name and values, and the coord they label


def laid_out(
    chosen: Mapping[str, Any],
    axes: Mapping[str, Axes],
    name: str,
    named: Mapping[Any, Any],
    spare: Sequence[Hashable],
    numbers: Reading | None,
) -> dict[str, Any]:
    """Return `chosen`, with the values that are in long form as stacks of `name`'s fixed layout.

    They come from the batch `named`, which has the `spare` columns besides. None of those may be
    left to say unheard which element a row is for. If `name` has rows, they are the stack.
    """
    layout, is_column = axes[name], as_floats(name, chosen[name], copy=False).ndim <= 1
    binding = layout.binding if layout.row_axis is None else layout.binding[1:]
    dims = {coord.dim for coords in binding for coord in coords}
    index = next(iter(axes_of(chosen[name])), None)
    if index is not None and index.nlevels == 1 and index.is_unique and len(binding) == 1:
        spare = [key for key in spare if key != index.name]
        if index.name in dims:
            return dict(chosen)  # it is in the layout already, and has its labels
    if not (found := _locators(index, binding, named, spare) if is_column else []):
        if not isinstance(named, TableColumns) and (keys := dims & named.keys()):
            raise ValueError(
                f"with {quoted(keys)}, the batch needs a key for every dim of `{name}`, and one "
                "value of each for each row"
            )
        # Numbers in an index could as well be days, or the rows of a longer table.
        has_names = index is not None and index.inferred_type == "string"
        if spare and is_column and not (layout.pinned or has_names):
            remedy = f"Name that column after {quoted(dims)}" if dims else "Give the model dims"
            raise ValueError(
                f"`{name}` has one value for each element, but the table does not say which "
                f"element a row is for. {remedy}, or pass only {quoted(chosen)}, in the model's "
                "order."
            )
        return dict(chosen)
    columns = {key: values for key, values in chosen.items() if axes[key].shape == layout.shape}
    for key in (key for key in chosen if key not in columns and np.ndim(chosen[key])):
        raise ValueError(
            f"`{key}` has the shape {axes[key].shape} in the model and `{name}` {layout.shape}, so "
            "they cannot be columns of one table: pass them as arrays"
        )
    return {**chosen, **_stacked(columns, found, name, numbers)}


def _locators(
    index: Index,
    layout: Sequence[Sequence[Coord]],
    named: Mapping[Any, Any],
    spare: Sequence[Hashable],
) -> list[Locator]:
    """Return a column that says each row's place along each axis, or none if any is lacking.

    A key of the batch `named`, or a level of the observations' `index`, counts if it has a dim's
    name. Failing that, so does a level or a `spare` column of text that holds its labels.
    """
    levels = {}
    if index is not None and (
        index.nlevels > 1 or (index.name is not None and not index.is_unique)
    ):
        for place, name in enumerate(index.names):
            level = pd.Series(index.get_level_values(place), index)
            levels[f"level {place}" if name is None else name] = level
    found: list[Locator] = []
    for coords in layout:
        candidates: list[Locator] = [
            (x.dim, levels[x.dim] if x.dim in levels else unwrap(named[x.dim], x.dim), x)
            for x in coords
            if x.dim in levels or x.dim in named
        ]
        if not candidates:
            others = {name: named[name] for name in spare} | levels
            taken = [name for name, _, _ in found]
            candidates = [
                (name, values, coord)
                for coord in coords
                for name, values in others.items()
                if name not in taken and _holds_text_of(name, values, coord)
            ]
        if len(candidates) > 1:
            raise ValueError(
                f"{quoted(str(name) for name, _, _ in candidates)} could each say which "
                f"`{candidates[0][2].dim}` a row is for: keep one, and name it after the dim"
            )
        if not candidates:
            return []
        found += candidates
    return found


def _stacked(
    columns: Mapping[str, Any], found: Sequence[Locator], observed: str, numbers: Reading | None
) -> dict[str, Array]:
    """Return each column as a stack of layouts, with NaN where a place has had all its rows."""
    held = {**columns, **{str(name): values for name, values, _ in found}}
    arrays = {name: as_floats(name, values, copy=False) for name, values in columns.items()}
    arrays |= {str(k): codes.as_positions(str(k), x, coord, numbers) for k, x, coord in found}
    shapes = {name: x.shape for name, x in arrays.items() if x.ndim or name == observed}
    if len(set(shapes.values())) > 1:
        counts = ", ".join(f"`{name}` has the shape {shape}" for name, shape in shapes.items())
        raise ValueError(f"the numbers of rows differ: {counts}")
    arrays = lined_up(arrays, {k: next(iter(axes_of(held[k])), None) for k in shapes}, {})
    kept = ~np.isnan(np.atleast_1d(arrays[observed]))
    arrays = {name: np.broadcast_to(x, kept.shape)[kept] for name, x in arrays.items()}
    for name, _, coord in found:
        if np.isnan(places := arrays[str(name)]).any():
            raise ValueError(f"`{name}` has missing values; only observations may be missing")
        if (invalid := (places < 0) | (places >= len(coord)) | (places % 1 > 0)).any():
            raise ValueError(
                f"`{name}` must hold labels of `{coord.dim}`, or positions from 0 to "
                f"{len(coord) - 1}, but holds {places[invalid][0]:g}"
            )
    shape = tuple(len(coord) for _, _, coord in found)
    cells = np.ravel_multi_index([arrays[str(name)].astype(int) for name, _, _ in found], shape)
    copies = occurrences(cells)
    stacks = {}
    for name in columns:
        stack = np.full((copies.max(initial=-1) + 1, np.prod(shape)), np.nan)
        stack[copies, cells] = arrays[name]
        stacks[name] = stack.reshape(-1, *shape)
    return stacks


def _holds_text_of(name: Hashable, values: Any, coord: Coord) -> bool:
    """A number could as well be the day."""
    if is_numeric(values) or np.ndim(values) > 1:
        return False
    try:
        labels = codes.factorize(f"`{name}`", values)[1]
    except ValueError:  # a spare column may hold anything
        return False
    return bool((coord.locate(x for x in labels if isinstance(x, str)) >= 0).any())


def occurrences(cells: Array) -> Array:
    """How many earlier rows have the same cell as each."""
    order = np.argsort(cells, kind="stable")
    counts = np.empty(len(cells), int)
    counts[order] = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])
    return counts
