"""Puts the labelled axes of an array in a model's order."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conjmc.arrays import Array, Shape
from conjmc.data import codes
from conjmc.data.codes import Reading
from conjmc.data.containers import Index
from conjmc.data.labels import Coord, is_default, is_positional, listed, taken, text_of
from conjmc.data.rows import order_in_doubt
from conjmc.data.tables import TableColumns

# By an array's name and axis, the labels that data gave it where the model has none.
type SeenLabels = Mapping[tuple[str, int], tuple[str, ...]]


@dataclass(frozen=True)
class Aligned:
    """An array in the model's layout.

    Attributes
    ----------
    rows
        The labels of its rows, if it has any.
    moved
        For each dim that went by its labels, whether they were in another order. The length of an
        axis stands for its dim where it has none.
    """

    array: Array
    rows: Index = None
    moved: Mapping[str | int, bool] = field(default_factory=dict)


class Axes:
    """What may label each axis of one of a model's arrays.

    Parameters
    ----------
    key, shape, dims
        The array's name, shape and dims in the model.
    row_axis
        The axis that may have any length. With none, the array has a fixed layout.
    nearby
        The dims of the variables that it meets, but for those that an index picks from. One of the
        right length binds an unnamed axis.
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
        nearby: Sequence[str],
        coords: Mapping[str, Any],
        pinned: bool = False,
    ) -> None:
        self.key, self.shape, self.dims, self.row_axis = key, shape, dims, row_axis
        self.pinned = pinned
        self._rows = 0 if pinned else row_axis
        # Labels must match a binding coord. An optional one counts only if it has them all.
        self.binding: list[list[Coord]] = [[] for _ in shape]
        self._optional: list[list[Coord]] = [[] for _ in shape]
        for axis, (dim, length) in enumerate(zip([*dims, *[""] * len(shape)], shape, strict=False)):
            if axis == row_axis:
                continue
            fitting = [dim] if dim in coords else [k for k, x in coords.items() if len(x) == length]
            for coord in (Coord(coords[k], k) for k in fitting if length):
                is_near = coord.dim == dim or coord.dim in nearby
                if is_near and (row_axis is None or not coord.is_positional):
                    self.binding[axis].append(coord)
                elif is_near or not (coord.is_positional or coord.has_numbers):
                    self._optional[axis].append(coord)
            if row_axis is None and axis != self._rows:
                self._optional[axis].append(Coord(range(length)))

    def shares(self, dim: str | int) -> bool:
        """Whether one of its axes may be this key of `Aligned.moved`."""
        if self.row_axis is not None:
            return dim in self.dims
        pairs = zip(self.binding, self.shape, strict=True)
        return any(dim in [x.dim for x in own] if own else dim == length for own, length in pairs)

    def columns(self, table: TableColumns, seen: SeenLabels) -> list[Any]:
        """Return the columns of `table` that make up this matrix, if it has them all by name."""
        if (len(self.shape), self.row_axis) != (2, 0):
            return []
        earlier = [Coord(seen[self.key, 1])] if (self.key, 1) in seen else []
        return next(filter(None, map(table.sources, [*self.binding[1], *earlier])), [])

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
        for axis, own in zip(reversed(range(len(self.shape))), reversed(labels), strict=False):
            if own is None or axis == self._rows or len(own) != self.shape[axis]:
                continue
            earlier = seen.get((self.key, axis), ())
            if is_positional(own) or len(earlier) == len(own) or self._coord(axis, own, {}):
                continue
            # After `extend`, an axis without coords has grown at its end.
            texts = tuple(dict.fromkeys([*earlier, *map(text_of, own)]))
            if len(texts) != len(own):
                continue
            for (key, other_axis), other in seen.items():
                if other != texts and set(other) == set(texts):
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
        extra, rows, moved = array.ndim - len(self.shape), None, {}
        for axis, own in enumerate(labels, -extra):
            coord = None if axis in (-1, self.row_axis) else self._coord(axis, own, seen)
            if coord is not None and (
                self.row_axis is not None or _counts(name, own, coord, numbers)
            ):
                order = coord.order(name, own, complete)
                array, moved[coord.dim or len(coord)] = (
                    taken(array, order, axis + extra),
                    order is not None,
                )
            elif axis == (-extra if self.row_axis is None else self.row_axis):
                rows = own
        return Aligned(array, rows, moved)

    def _coord(self, axis: int, own: Index, seen: SeenLabels) -> Coord | None:
        """The labels that `own` is matched with; None if the axis goes by position."""
        if own is None:
            return None
        if binding := [coord for coord in self.binding[axis] if coord.reads(own)]:
            return max(binding, key=lambda x: len(binding) > 1 and np.sum(x.locate(own) >= 0))
        if earlier := seen.get((self.key, axis)):
            coord = Coord(earlier, owner="earlier data had")
            # Numbers or dates that are all new are those of later rows of a long table.
            are_rows = self.row_axis is None and not axis and own.inferred_type != "string"
            if coord.reads(own) and not (are_rows and (coord.locate(own) < 0).all()):
                return coord
        if is_positional(own):
            return None
        return next((x for x in self._optional[axis] if x.has_all(own)), None)


def check_order(names: Sequence[str], axes: Sequence[Axes], arrays: Sequence[Aligned]) -> None:
    """Raise if an array with no labels may be in the model's order, or in a labelled one's."""
    for name, labelled in zip(names, arrays, strict=True):
        for dim in (dim for dim, moved in labelled.moved.items() if moved):
            for other, own, plain in zip(names, axes, arrays, strict=True):
                if plain.array.ndim and dim not in plain.moved and own.shares(dim):
                    raise order_in_doubt(other, name)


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


def _counts(name: str, own: Index, coord: Coord, numbers: Reading | None) -> bool:
    """Whether the labels of a fixed layout count. pandas' default numbers may be positions."""
    if not (is_default(own) and coord.has_numbers):
        return True
    return codes.reading_of(name, own, own.tolist(), coord, numbers) == "labels"


def picked_coord(
    levels: tuple[int, Sequence[tuple[str, int]]] | None,
    coords: Mapping[str, Any],
    dims: Mapping[str, Any],
) -> Coord | None:
    """Return the labels of an axis, given its length and the named arrays that have it."""
    length, named = levels or (0, [])
    used = (dims[name][axis] for name, axis in named if axis < len(dims.get(name, ())))
    return next((Coord(coords[k], k) for k in used if len(coords.get(k, ())) == length > 0), None)
