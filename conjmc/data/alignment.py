"""Puts the labelled axes of an array in a model's order."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.data import codes
from conjmc.data.codes import Reading
from conjmc.data.containers import Index, axes_of
from conjmc.data.labels import Coord, is_default, is_positional, listed, taken, text_of
from conjmc.data.row_order import order_in_doubt
from conjmc.data.tables import TableColumns
from conjmc.numerics.arrays import Array, Shape, is_permutation

# By an array's name and axis, the labels that data gave it where the model has none.
type SeenLabels = Mapping[tuple[str, int], tuple[str, ...]]


@dataclass(frozen=True)
class Aligned:
    """An array in the model's layout.

    Attributes
    ----------
    rows
        The labels of its rows, if it has any.
    matched
        For each dim that went by its labels, its coord and what `Coord.order` gave. The length of
        an axis stands for its dim where it has none.
    """

    array: Array
    rows: Index = None
    matched: Mapping[str | int, tuple[Coord, Array | None]] = field(default_factory=dict)


class Axes:
    """What may label each axis of one of a model's arrays.

    Parameters
    ----------
    key, shape, dims
        The array's name, shape and dims in the model.
    row_axis
        The axis that may have any length. With none, the array has a fixed layout.
    along
        Gives the dims that an unnamed axis may run along. One of the right length binds it.
    coords
        All the model's.
    pinned
        Whether the first axis of a fixed layout holds rows, whose number is written into the model.
    """

    def __init__(
        self,
        key: str,
        shape: Shape,
        dims: Sequence[Any],
        row_axis: int | None,
        along: Callable[[int], Sequence[str]],
        coords: Mapping[str, Any],
        pinned: bool = False,
    ) -> None:
        self.key, self.shape, self.dims, self.row_axis = key, shape, dims, row_axis
        self.pinned = pinned
        self._rows = 0 if pinned else row_axis
        # Labels must match a binding coord. An optional one counts only if it has them all.
        self.binding: list[list[Coord]] = [[] for _ in shape]
        self._optional: list[list[Coord]] = [[] for _ in shape]
        self._names = [*dims, *[""] * len(shape)][: len(shape)]
        for axis, (dim, length) in enumerate(zip(self._names, shape, strict=True)):
            if axis == row_axis:
                continue
            nearby = [dim] if dim in coords else along(axis)
            self._names[axis] = dim or (nearby[0] if len(set(nearby)) == 1 else "")
            fitting = [dim] if dim in coords else [k for k, x in coords.items() if len(x) == length]
            for coord in (Coord(coords[k], k) for k in fitting if length):
                is_near = coord.dim in nearby
                if is_near and (row_axis is None or not coord.is_positional):
                    self.binding[axis].append(coord)
                elif is_near or not (coord.is_positional or coord.has_numbers):
                    self._optional[axis].append(coord)
            if row_axis is None and axis != self._rows:
                self._optional[axis].append(Coord(range(length)))

    def shares(self, dim: str | int) -> bool:
        """Whether one of its axes may be this key of `Aligned.matched`."""
        if self.row_axis is not None:
            return dim in self.dims
        pairs = zip(([x.dim for x in coords] for coords in self.binding), self.shape, strict=True)
        return any(dim in dims if dims else dim == length for dims, length in pairs)

    def columns(self, table: TableColumns, seen: SeenLabels) -> list[Any]:
        """Return the columns of `table` that make up this matrix, if it has them all by name.

        They come before a single column that happens to have the matrix's name.
        """
        if (len(self.shape), self.row_axis) != (2, 0):
            return []
        if self.key in table and getattr(table[self.key], "ndim", 0) > 1:
            return []
        found = list(filter(None, map(table.sources, self.binding[1])))
        if not found and (self.key, 1) in seen:
            return table.sources(Coord(seen[self.key, 1]))
        return found[0] if len(found) == 1 else []

    def turned(self, held: Any) -> Any:
        """Return unwrapped values with their axes in the model's order, as far as they tell it."""
        is_fixed = self._rows is None
        # The rows of other tables may have the labels of their columns, as in a design matrix.
        is_pivot = isinstance(held, pd.DataFrame) and (is_fixed or held.columns.name is not None)
        if not (is_pivot or isinstance(held, xr.DataArray)) or held.ndim < 2:
            return held
        names = [axis.name for axis in held.axes] if is_pivot else held.dims
        extra, order = held.ndim - len(self.shape), dict[int, int]()
        for source, (name, labels) in enumerate(zip(names, axes_of(held), strict=True)):
            if (axis := self._axis_of(name, labels if is_fixed or is_pivot else None)) is None:
                continue
            if axis + extra < 0 or order.setdefault(axis + extra, source) != source:
                return held
        others = (source for source in range(held.ndim) if source not in order.values())
        sources = [order[axis] if axis in order else next(others) for axis in range(held.ndim)]
        if not is_pivot:
            return held.transpose(*(names[source] for source in sources))
        if sources == [0, 1]:
            return held
        return held.iloc[:, 0] if extra and held.shape[1] == 1 else held.T

    def _axis_of(self, name: Any, labels: Index) -> int | None:
        """The one axis that has this name, or else these labels."""
        found = [axis for axis, dim in enumerate(self._names) if dim and dim == name]
        if not found and labels is not None and len(labels):
            found = [
                axis
                for axis, coords in enumerate(self.binding)
                if any(x.has_all(labels) for x in coords if not (x.has_numbers or x.is_positional))
            ]
        return found[0] if len(found) == 1 else None

    def note(
        self,
        name: str,
        labels: Sequence[Index],
        seen: dict[tuple[str, int], tuple[str, ...]],
        beside: Collection[str] = (),
    ) -> None:
        """Add to `seen` the labels of the trailing axes for which there are none yet.

        The arrays named in `beside` have the same first axis, if it has the same labels.
        """
        for axis, index in zip(reversed(range(len(self.shape))), reversed(labels), strict=False):
            if index is None or axis == self._rows or len(index) != self.shape[axis]:
                continue
            earlier = seen.get((self.key, axis), ())
            if is_positional(index) or len(earlier) == len(index) or self._coord(axis, index, {}):
                continue
            # After `extend`, an axis without coords has grown at its end.
            texts = tuple(dict.fromkeys([*earlier, *map(text_of, index)]))
            if len(texts) != len(index):
                continue
            for (key, other_axis), other in seen.items():
                if other != texts and is_permutation(other, texts):
                    if key not in beside or axis or other_axis:
                        raise ValueError(
                            f"`{name}` has the labels {listed(texts)}, and `{key}` has them in the "
                            f"order {listed(other)}. The model has no coords to say which is "
                            "meant: give it dims with these labels, or pass them in one order."
                        )
                    texts = other
            seen[self.key, axis] = texts

    def aligned(
        self,
        name: str,
        array: Array,
        labels: Sequence[Index],
        seen: SeenLabels,
        numbers: Reading | None,
        complete: bool,
    ) -> Aligned:
        """Unless `array` must be `complete`, a label that it lacks gets NaN.

        An extra first axis repeats a fixed layout.
        """
        extra, rows, matched = array.ndim - len(self.shape), None, {}
        for axis, index in enumerate(labels, -extra):
            coord = None if axis in (-1, self.row_axis) else self._coord(axis, index, seen)
            if coord is not None and (
                self.row_axis is not None or _counts(name, index, coord, numbers)
            ):
                order = coord.order(name, index, complete)
                if order is not None and axis + extra == 0 and not coord.dim:
                    _check_not_row_numbers(name, index, numbers)
                array = taken(array, order, axis + extra)
                matched[coord.dim or len(coord)] = coord, order
            elif axis == (-extra if self.row_axis is None else self.row_axis):
                rows = index
        return Aligned(array, rows, matched)

    def _coord(self, axis: int, index: Index, seen: SeenLabels) -> Coord | None:
        """The labels that `index` is matched with; None if the axis goes by position."""
        if index is None:
            return None
        if binding := [coord for coord in self.binding[axis] if coord.reads(index)]:
            return max(binding, key=lambda x: len(binding) > 1 and np.sum(x.locate(index) >= 0))
        if earlier := seen.get((self.key, axis)):
            coord = Coord(earlier, owner="earlier data had")
            # Numbers or dates that are all new are those of later rows of a long table.
            are_rows = self.row_axis is None and not axis and index.inferred_type != "string"
            if coord.reads(index) and not (are_rows and (coord.locate(index) < 0).all()):
                return coord
        if is_positional(index):
            return None
        return next((x for x in self._optional[axis] if x.has_all(index)), None)


def check_order(names: Sequence[str], axes: Sequence[Axes], arrays: Sequence[Aligned]) -> None:
    """Raise if an array with no labels may be in the model's order, or in a labelled one's."""
    for name, labelled in zip(names, arrays, strict=True):
        for dim in (dim for dim, (_, order) in labelled.matched.items() if order is not None):
            for other, layout, plain in zip(names, axes, arrays, strict=True):
                if plain.array.ndim and dim not in plain.matched and layout.shares(dim):
                    raise order_in_doubt(other, name)


def check_no_count_is_absent(names: Sequence[str], arrays: Sequence[Aligned], counts: int) -> None:
    """Raise if the array at `counts` lacks a label that another has, as an arm with no success."""
    for dim, (coord, order) in arrays[counts].matched.items():
        for name, other in zip(names, arrays, strict=True):
            if order is None or dim not in other.matched:
                continue
            given = other.matched[dim][1]
            if (absent := (order < 0) & (given is None or given >= 0)).any():
                raise ValueError(
                    f"`{name}` has the labels {listed(coord.index[absent])}, which "
                    f"`{names[counts]}` lacks. Give it 0 there if nothing was counted, as "
                    "`reindex(labels, fill_value=0)` does, or NaN if the count is missing."
                )


def joined(shards: Sequence[SeenLabels]) -> SeenLabels:
    """Return the labels that several posteriors have seen, which must agree."""
    seen: dict[tuple[str, int], tuple[str, ...]] = {}
    for place, shard in enumerate(shards):
        for (key, axis), labels in shard.items():
            if (first := seen.setdefault((key, axis), labels)) != labels:
                raise ValueError(
                    f"posterior {place} has seen `{key}` with the labels {listed(labels)}, and an "
                    f"earlier one with {listed(first)}. Each took them by position: give the "
                    "model dims with these labels, or pass them to every shard in one order."
                )
    return seen


def _counts(name: str, index: Index, coord: Coord, numbers: Reading | None) -> bool:
    """Whether the labels of a fixed layout count. pandas' default numbers may be positions."""
    if not (is_default(index) and coord.has_numbers):
        return True
    return codes.reading_of(name, index, index.tolist(), coord, numbers) == "labels"


def _check_not_row_numbers(name: str, index: Index, numbers: Reading | None) -> None:
    """Sorting a table's rows leaves the same index as counting integer labels does."""
    if index.name is None and index.inferred_type == "integer" and numbers != "labels":
        raise ValueError(
            f"`{name}` has the unnamed index {listed(index)}, which may be labels, or the old row "
            'numbers of a sorted table. Pass numbers="labels", or go by position with '
            "`reset_index(drop=True)`."
        )


def picked_coord(
    levels: tuple[int, Sequence[tuple[str, int]]] | None,
    coords: Mapping[str, Any],
    dims: Mapping[str, Any],
) -> Coord | None:
    """Return the labels of an axis, given its length and the named arrays that have it."""
    length, named = levels or (0, [])
    used = (dims[name][axis] for name, axis in named if axis < len(dims.get(name, ())))
    fitting = {dim: Coord(x, dim) for dim, x in coords.items() if len(x) == length > 0}
    # An axis that the model makes, as of a baseline and its contrasts, has no dim. Numbers that
    # are the labels of one of its length must not pass for positions unasked.
    numbered = (coord for coord in fitting.values() if coord.has_numbers)
    return next((fitting[dim] for dim in used if dim in fitting), None) or next(numbered, None)
