"""Reads one observed variable's share of a batch, as users hold it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.arrays import Array
from conjmc.errors import quoted
from conjmc.floats import as_floats, unwrap
from conjmc.graph.row_inputs import Input, is_held_as_it_is
from conjmc.updating import alignment
from conjmc.updating.alignment import Index
from conjmc.updating.tally import Rows
from conjmc.updating.template import Template, filled


@dataclass(frozen=True)
class _Read:
    """In the model's layout. `moved` says of each labelled dim whether it was put in order."""

    array: Array
    rows: Index = None
    moved: Mapping[str, bool] = field(default_factory=dict)


class BatchReader:
    """`dims` are those of the model's named arrays."""

    def __init__(
        self, template: Template, coords: Mapping[str, Any], dims: Mapping[str, Any]
    ) -> None:
        self._template, self._inputs, self._coords = template, template.inputs, coords
        graph = template.graph
        self._dims = [next((dims[k] for k in x.keys[::-1] if k in dims), ()) for x in self._inputs]
        self._levels = [alignment.levels_coord(x.levels, coords, dims) for x in self._inputs]
        nearby = (template.name, *sorted(template.original.parents))
        others = list(dict.fromkeys(dim for name in nearby for dim in dims.get(name, ())))
        pairs = zip(self._inputs, self._dims, strict=True)
        self._candidates = [_candidates(own, named, others, coords) for own, named in pairs]
        self._as_it_is = is_held_as_it_is(graph, template.original)
        self._counts_back = [bool(x.levels and np.any(x.own < 0)) for x in self._inputs]

    def select(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the inputs, by the names that the batch uses."""
        chosen: dict[str, Any] = {}
        for own in self._inputs:
            if not own.keys:
                raise ValueError(
                    f"`{self._template.name}` depends on {own.name} that varies by row. "
                    "Wrap it in `pm.Data`, and give it with each batch."
                )
            given = [key for key in own.keys if key in batch]
            if len(given) > 1:
                raise ValueError(f"{quoted(given)} are one array: give only one of them")
            if not given and not own.optional:
                raise ValueError(
                    f"the batch has no `{own.name}`, which varies with the rows of "
                    f"`{self._template.name}`, so must come with each batch"
                )
            chosen |= {key: batch[key] for key in given}
        if self._template.mixing:
            raise ValueError(self._template.mixing)
        return chosen

    def read(self, chosen: Mapping[str, Any]) -> Iterator[Rows]:
        """One set of rows, or several where a fixed layout is repeated along a new first axis."""
        names = [next((key for key in x.keys if key in chosen), x.name) for x in self._inputs]
        read = [
            self._array(i, name, chosen[name]) if name in chosen else _Read(self._inputs[i].own)
            for i, name in enumerate(names)
        ]
        self._check_order(names, read)
        arrays = [x.array for x in read]
        by_row = {
            i: 0 if own.axis is None else own.axis
            for i, own in enumerate(self._inputs)
            if arrays[i].ndim > own.own.ndim or (own.axis is not None and arrays[i].ndim)
        }
        _line_up(names, arrays, [x.rows for x in read], by_row)
        stacked = [i for i in by_row if self._inputs[i].axis is None]
        if not stacked:
            yield self._complete(names, arrays, by_row)
        for copy in range(len(arrays[stacked[0]]) if stacked else 0):
            own = [x[copy, ...] if i in stacked else x for i, x in enumerate(arrays)]
            yield self._complete(names, own, {i: by_row[i] for i in by_row if i not in stacked})

    def in_model_order(self, key: str, values: xr.DataArray) -> Any:
        place = next(i for i, own in enumerate(self._inputs) if key in own.keys)
        return alignment.axes_of(values, self._dims[place])[0]

    def _array(self, place: int, name: str, values: Any) -> _Read:
        own, shape = self._inputs[place], self._inputs[place].own.shape
        values, axes = alignment.axes_of(unwrap(values), self._dims[place])
        # A builder's observations are labels, though the data behind them holds positions.
        labels_only = name == self._template.name and getattr(own.symbol.tag, "of_labels", False)
        if self._levels[place] is not None and (labels_only or not alignment.is_numeric(values)):
            values = alignment.as_codes(name, values, self._levels[place], labels_only)
        array = as_floats(name, values, copy=False)
        if not array.size:
            empty = [0 if i == own.axis else n for i, n in enumerate(shape)]
            return _Read(np.empty([0, *shape] if own.axis is None else empty))
        if own.axis is not None and len(shape) == 1 and array.shape[1:] == (1,):
            array, axes = array[:, 0], axes[:1]  # a table of one column
        elif not (array.ndim or own.holds_observations):
            return _Read(array)  # one value for all rows
        elif own.axis is not None and array.ndim == len(shape) - 1:
            at = own.axis if shape[1:] != (1,) or own.axis else 1  # one row, or the one column
            array, axes = np.expand_dims(array, at), axes and [*axes[:at], None, *axes[at:]]

        extra = int(own.axis is None and array.ndim == len(shape) + 1)
        read = _Read(array)
        if axes and array.ndim == len(shape) + extra:
            read = self._aligned(place, name, array, axes)
        pairs = enumerate(zip(read.array.shape[extra:], shape, strict=False))
        if array.ndim != len(shape) + extra or any(a != b and i != own.axis for i, (a, b) in pairs):
            wanted = ", ".join("rows" if i == own.axis else str(n) for i, n in enumerate(shape))
            cause = "; its number of rows is written into it" if self._template.pinned else ""
            raise ValueError(
                f"`{name}` has the shape {array.shape}, where the model needs ({wanted}){cause}"
            )
        return read

    def _aligned(self, place: int, name: str, array: Array, axes: Sequence[Index]) -> _Read:
        own, rows, moved = self._inputs[place], None, {}
        extra = array.ndim - own.own.ndim
        # Observations may be absent, and so may what goes with them in a fixed layout.
        complete = not (own.holds_observations or own.axis is None)
        for axis, labels in enumerate(axes, -extra):
            dims = [] if axis in (-1, own.axis) else self._candidates[place][axis]
            if dims := [dim for dim in dims if alignment.is_labelled(labels, self._coords[dim])]:
                dim = max(dims, key=lambda dim: labels.isin(self._coords[dim]).sum())
                coord = self._coords[dim]
                moved[dim] = not labels.equals(pd.Index(coord))
                array = alignment.in_coord_order(
                    name, array, axis + extra, labels, dim, coord, complete
                )
            elif axis == (-extra if own.axis is None else own.axis):
                rows = labels
        return _Read(array, rows, moved)

    def _check_order(self, names: Sequence[str], read: Sequence[_Read]) -> None:
        """An array with no labels may be in the model's order, or in that of a labelled one."""
        for name, dim in (
            (n, d) for n, x in zip(names, read, strict=True) for d in x.moved if x.moved[d]
        ):
            for i, other in enumerate(read):
                shares = self._inputs[i].axis is None and any(dim in x for x in self._candidates[i])
                if shares and other.array.ndim and dim not in other.moved:
                    raise _unlabelled(names[i], name)

    def _complete(
        self, names: Sequence[str], arrays: list[Array], by_row: Mapping[int, int]
    ) -> Rows:
        """Spread single values, drop the rows with no observation, and check what is left."""
        count = next((arrays[i].shape[axis] for i, axis in by_row.items()), 1)
        gaps = None
        for i, own in enumerate(self._inputs):
            if arrays[i].ndim < own.own.ndim:
                shape = [count if axis == own.axis else n for axis, n in enumerate(own.own.shape)]
                arrays[i] = np.broadcast_to(arrays[i], shape)
            if own.holds_observations and np.isnan(arrays[i]).any():
                gaps = i
        if gaps is not None:
            arrays = self._without_gaps(names[gaps], gaps, arrays)
        for i, (own, name, array) in enumerate(zip(self._inputs, names, arrays, strict=True)):
            if not own.holds_observations and np.isnan(array).any():
                raise ValueError(f"`{name}` has missing values; only observations may be missing")
            if own.whole and (fractions := array % 1 > 0).any():
                raise ValueError(
                    f"`{name}` must hold whole numbers, but holds {array[fractions][0]}"
                )
            if own.levels:
                least = -own.levels[0] if self._counts_back[i] else 0
                if (unknown := (array < least) | (array >= own.levels[0])).any():
                    raise ValueError(
                        f"`{name}` must be from 0 to {own.levels[0] - 1}, "
                        f"but holds {array[unknown][0]:.0f}"
                    )
        return tuple(arrays)

    def _without_gaps(self, name: str, place: int, arrays: list[Array]) -> list[Array]:
        variable, axis = self._template.variable, self._inputs[place].axis
        missing = np.isnan(arrays[place])
        empty = missing.all(tuple(i for i in range(missing.ndim) if i != (axis or 0)))
        for i, own in enumerate(self._inputs):
            if axis is not None and own.axis is not None:
                arrays[i] = arrays[i].compress(~empty, own.axis)
            elif i != place and axis is None and arrays[i].shape[:1] == missing.shape[:1]:
                unused = missing if arrays[i].shape == missing.shape else empty
                unused = unused.reshape(unused.shape + (1,) * (arrays[i].ndim - unused.ndim))
                arrays[i] = np.where(unused, filled(arrays[i]), arrays[i])
        missing = np.isnan(arrays[place])
        if variable.support_ndim and np.any(missing.any(-1) != missing.all(-1)):
            raise ValueError(f"`{name}` has a partly missing vector: drop or complete it")
        if missing.any() and not (self._as_it_is and variable.distribution):
            raise ValueError(f"`{name}` has gaps that are not whole rows: drop or complete those")
        return arrays


def _line_up(
    names: Sequence[str], arrays: list[Array], labels: Sequence[Index], by_row: Mapping[int, int]
) -> None:
    """Put rows that have the same labels in one order."""
    lengths = {names[i]: arrays[i].shape[axis] for i, axis in by_row.items()}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
        raise ValueError(f"the numbers of rows differ: {counts}")
    first, *others = [i for i, own in enumerate(labels) if own is not None] or [0]
    for i in (i for i in others if not labels[i].equals(labels[first])):
        if not alignment.is_permutation(labels[i], labels[first]):
            raise ValueError(f"the rows of `{names[first]}` and `{names[i]}` have different labels")
        if plain := [own for own in by_row if labels[own] is None]:
            raise _unlabelled(names[plain[0]], names[i])
        arrays[i] = arrays[i].take(labels[i].get_indexer(labels[first]), by_row.get(i, 0))


def _unlabelled(name: str, other: str) -> ValueError:
    return ValueError(
        f"`{other}` has labels in another order, and `{name}` has none, so its order is in doubt. "
        "Label both, or neither."
    )


def _candidates(
    own: Input, named: Sequence[Any], others: Sequence[str], coords: Mapping[str, Any]
) -> list[list[str]]:
    """The coords that may label each axis: its dim's, or those of its length among `others`."""
    return [
        [dim] if dim in coords else [k for k in others if len(coords.get(k, ())) == length > 0]
        for dim, length in zip([*named, *[""] * own.own.ndim], own.own.shape, strict=False)
    ]
