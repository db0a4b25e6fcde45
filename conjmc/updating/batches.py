"""Reads one observed variable's share of a batch, as users hold it."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conjmc import cluster
from conjmc.data import codes, long_form
from conjmc.data.alignment import Aligned, Axes, check_no_count_is_absent, check_order, picked_coord
from conjmc.data.codes import Reading
from conjmc.data.containers import axes_of, unwrap
from conjmc.data.floats import as_floats
from conjmc.data.row_order import lined_up
from conjmc.data.tables import TableColumns, check_gathered
from conjmc.errors import quoted
from conjmc.graph.rows.dims import DataDims, in_every_table
from conjmc.graph.rows.inputs import Input, is_held_as_it_is
from conjmc.numerics.arrays import Array
from conjmc.updating.statistics import Rows
from conjmc.updating.template import Template, filled


@dataclass(frozen=True)
class Conventions:
    """How one batch is read.

    Attributes
    ----------
    seen
        The labels that data has given to axes for which the model has none. Reading adds to them.
    numbers
        Whether plain numbers are labels or positions, if the user said.
    settled
        The same by key, for values that are read in blocks, of which none shows it alone.
    """

    seen: dict[tuple[str, int], tuple[str, ...]]
    numbers: Reading | None
    settled: Mapping[str, Reading] = field(default_factory=dict)


class BatchReader:
    """`dims` are those of the model's named arrays."""

    def __init__(
        self, template: Template, coords: Mapping[str, Any], dims: Mapping[str, Any]
    ) -> None:
        self._template, self._inputs = template, template.inputs
        model = template.graph, template.original, template.point
        levels = (in_every_table(*model, x.symbol, x.levels) for x in self._inputs)
        self._levels = [picked_coord(own, coords, dims) for own in levels]
        neighbours = (template.name, *sorted(template.original.parents))
        self.picked_dims = picked = {coord.dim for coord in self._levels if coord}
        nearby = [dim for name in neighbours for dim in dims.get(name, ()) if dim not in picked]
        data_dims = DataDims(*model, dims, nearby)
        self._axes = [
            Axes(
                own.keys[-1] if own.keys else "",
                own.own.shape,
                next((dims[key] for key in own.keys[::-1] if key in dims), ()),
                own.axis,
                functools.partial(data_dims.along, own.symbol),
                coords,
                template.pinned,
            )
            for own in self._inputs
        ]
        self._as_it_is = is_held_as_it_is(template.graph, template.original)
        self._least = [-x.levels[0] if x.levels and np.any(x.own < 0) else 0 for x in self._inputs]
        # The observations, if they have a place for each element of a free variable.
        self._layout = next((i for i, x in enumerate(self._inputs) if _has_elements(x)), None)

    @property
    def layout_dims(self) -> set[str]:
        """The dims of the observations' elements, which may be keys of a batch in long form."""
        binding = [] if self._layout is None else self._axes[self._layout].binding
        return {coord.dim for own in binding for coord in own}

    def select(
        self, batch: Mapping[Any, Any], conventions: Conventions
    ) -> tuple[dict[str, Any], set[Hashable]]:
        """The inputs' values, by the names that the batch uses, and the keys that gave them."""
        chosen: dict[str, Any] = {}
        gathered: dict[str, list[Any]] = {}
        used: set[Hashable] = set()
        for own, axes in zip(self._inputs, self._axes, strict=True):
            if not own.keys:
                raise ValueError(
                    f"`{self._template.name}` depends on {own.name} that varies by row. "
                    "Wrap it in `pm.Data`, and give it with each batch."
                )
            given = [key for key in own.keys if key in batch]
            if len(given) > 1:
                raise ValueError(f"{quoted(given)} are one array: give only one of them")
            if sources := _sources(own, axes, batch, conventions):
                assert isinstance(batch, TableColumns)
                chosen[own.name], gathered[own.name] = batch.matrix(sources), sources
            elif given:
                chosen[given[0]] = axes.turned(unwrap(batch[given[0]], given[0]))
            elif not own.optional:
                raise ValueError(
                    f"the batch has no `{own.name}`, which varies with the rows of "
                    f"`{self._template.name}`, so must come with each batch"
                )
            used.update(given, sources)
        check_gathered(gathered, [k for x in self._inputs if x.holds_observations for k in x.keys])
        if self._template.mixing:
            raise ValueError(self._template.mixing)
        return chosen, used

    def laid_out(
        self,
        chosen: dict[str, Any],
        batch: Mapping[Any, Any],
        spare: Sequence[Hashable],
        numbers: Reading | None,
    ) -> dict[str, Any]:
        """`chosen`, spread over a fixed layout if the batch says which element each row is for."""
        if self._layout is None or any(map(cluster.is_lazy, chosen.values())):
            return chosen
        names = self._names(chosen)
        axes = dict(zip(names, self._axes, strict=True))
        name = names[self._layout]
        spread = long_form.laid_out(chosen, axes, name, batch, spare, numbers)
        is_stack = spread[name] is not chosen[name] and len(spread[name]) > 1
        if is_stack and self._template.variable.support_ndim:
            raise ValueError(
                f"a value of `{name}` is a vector, and the table does not say which of its rows "
                "make one. Pivot it, to a row for each vector."
            )
        return spread

    def settled(self, chosen: Mapping[str, Any], conventions: Conventions) -> Conventions:
        """Decide what all the blocks of Dask values must be read by."""
        readings = {}
        for i, name in enumerate(self._names(chosen)):
            if name not in chosen:
                continue
            values, coord = chosen[name], self._levels[i]
            if len(axes_of(values)) >= len(self._axes[i].shape):
                self._axes[i].note(name, axes_of(values), conventions.seen, self._keys)
            if coord and coord.has_numbers and self._numbers(i, name, conventions) is None:
                labels = codes.distinct(name, values)
                readings[name] = codes.reading_of(name, values, labels, coord, None, self._least[i])
        return replace(conventions, settled=readings)

    def read(self, chosen: Mapping[str, Any], conventions: Conventions) -> Iterator[Rows]:
        """One set of rows, or several where a fixed layout is repeated along a new first axis."""
        names = self._names(chosen)
        read = [
            self._array(i, name, chosen[name], conventions) if name in chosen else Aligned(own.own)
            for i, (name, own) in enumerate(zip(names, self._inputs, strict=True))
        ]
        check_order(names, self._axes, read)
        if self._layout is not None and self._template.variable.discrete:
            check_no_count_is_absent(names, read, self._layout)
        by_row = {
            i: 0 if own.axis is None else own.axis
            for i, (own, x) in enumerate(zip(self._inputs, read, strict=True))
            if x.array.ndim > own.own.ndim or (own.axis is not None and x.array.ndim)
        }
        arrays = _paired(names, read, by_row)
        stacked = [i for i in by_row if self._inputs[i].axis is None]
        if not stacked:
            yield self._complete(names, arrays, by_row)
        elif rowwise := {i: axis for i, axis in by_row.items() if i not in stacked}:
            for own in self._by_single_values(arrays, stacked, rowwise):
                yield self._complete(names, own, rowwise)
        else:
            self._check_observations_repeat(names, stacked)
            for copy in range(len(arrays[stacked[0]])):
                own = [x[copy, ...] if i in stacked else x for i, x in enumerate(arrays)]
                yield self._complete(names, own, {})

    def _by_single_values(
        self, arrays: Sequence[Array], stacked: Sequence[int], rowwise: Mapping[int, int]
    ) -> Iterator[list[Array]]:
        """Rows that agree in each column that is one value in the model, as a known `sigma`."""
        used = np.ones(len(arrays[stacked[0]]), bool)
        for i in (i for i in rowwise if self._inputs[i].holds_observations):
            gaps = np.moveaxis(np.isnan(arrays[i]), rowwise[i], 0)
            used = ~gaps.all(tuple(range(1, gaps.ndim)))
        if not len(rows := np.flatnonzero(used)):
            return
        values = np.hstack([arrays[i][rows].reshape(len(rows), -1) for i in stacked])
        order = np.lexsort(values.T)
        for alike in np.split(rows[order], 1 + np.flatnonzero(np.diff(values[order].T).any(0))):
            own = [x.take(alike, rowwise[i]) if i in rowwise else x for i, x in enumerate(arrays)]
            yield [x[alike[0], ...] if i in stacked else x for i, x in enumerate(own)]

    def _check_observations_repeat(self, names: Sequence[str], stacked: Sequence[int]) -> None:
        """Or else they would count once for each copy of another array."""
        holders = [i for i, x in enumerate(self._inputs) if x.holds_observations]
        required = holders or [i for i, x in enumerate(self._inputs) if not x.optional]
        if set(required).isdisjoint(stacked):
            raise ValueError(
                f"`{names[stacked[0]]}` has one more axis than in the model, where its shape is "
                f"{self._inputs[stacked[0]].own.shape}, but `{self._template.name}` does not"
            )

    @property
    def _keys(self) -> list[str]:
        return [axes.key for axes in self._axes if axes.row_axis is None]

    def _names(self, chosen: Mapping[str, Any]) -> list[str]:
        return [next((key for key in x.keys if key in chosen), x.name) for x in self._inputs]

    def _numbers(self, place: int, name: str, conventions: Conventions) -> Reading | None:
        # A builder's observations are labels, though the data behind them holds positions.
        if getattr(self._inputs[place].symbol.tag, "of_labels", False):
            return "labels" if name == self._template.name else "positions"
        return conventions.settled.get(name, conventions.numbers)

    def _array(self, place: int, name: str, values: Any, conventions: Conventions) -> Aligned:
        own, shape, axes = self._inputs[place], self._inputs[place].own.shape, axes_of(values)
        if (coord := self._levels[place]) is None:
            array = as_floats(name, values, copy=False)
        else:
            numbers = self._numbers(place, name, conventions)
            array = codes.as_positions(name, values, coord, numbers, self._least[place])
        if not array.size:
            empty = [0 if i == own.axis else n for i, n in enumerate(shape)]
            return Aligned(np.empty([0, *shape] if own.axis is None else empty))
        if own.axis is not None and len(shape) == 1 and array.shape[1:] == (1,):
            array, axes = array[:, 0], axes[:1]  # a table of one column
        elif not (array.ndim or own.holds_observations):
            return Aligned(array)  # one value for all rows
        elif own.axis is not None and array.ndim == len(shape) - 1:
            at = own.axis if shape[1:] != (1,) or own.axis else 1  # one row, or the one column
            array, axes = np.expand_dims(array, at), axes and [*axes[:at], None, *axes[at:]]

        extra = int(own.axis is None and array.ndim == len(shape) + 1)
        read = Aligned(array)
        if axes and array.ndim == len(shape) + extra:
            # Observations may be absent, and so may what goes with them in a fixed layout.
            complete = not (own.holds_observations or own.axis is None)
            self._axes[place].note(name, axes, conventions.seen, self._keys)
            read = self._axes[place].aligned(
                name, array, axes, conventions.seen, conventions.numbers, complete
            )
        pairs = enumerate(zip(read.array.shape[extra:], shape, strict=False))
        if array.ndim != len(shape) + extra or any(a != b and i != own.axis for i, (a, b) in pairs):
            wanted = ", ".join("rows" if i == own.axis else str(n) for i, n in enumerate(shape))
            cause = "; its number of rows is written into it" if self._template.pinned else ""
            raise ValueError(
                f"`{name}` has the shape {array.shape}, where the model needs ({wanted}){cause}"
            )
        return read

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
            if (
                own.levels
                and (unknown := (array < self._least[i]) | (array >= own.levels[0])).any()
            ):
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
                if i != place and arrays[i].shape == missing.shape:
                    arrays[i] = np.where(missing, filled(arrays[i]), arrays[i])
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


def _has_elements(own: Input) -> bool:
    """Whether it holds observations in a fixed layout, or in rows of one."""
    if own.axis is None:
        return own.holds_observations and own.own.ndim > 0
    return own.holds_observations and own.axis == 0 and math.prod(own.own.shape[1:]) > 1


def _sources(
    own: Input, axes: Axes, batch: Mapping[Any, Any], conventions: Conventions
) -> list[Any]:
    """The columns that make up a matrix of covariates. One of observations could lose a new arm."""
    if own.holds_observations or not isinstance(batch, TableColumns):
        return []
    return axes.columns(batch, conventions.seen)


def _paired(
    names: Sequence[str], read: Sequence[Aligned], by_row: Mapping[int, int]
) -> list[Array]:
    """The arrays, with rows that have the same labels in one order."""
    lengths = {names[i]: read[i].array.shape[axis] for i, axis in by_row.items()}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
        raise ValueError(f"the numbers of rows differ: {counts}")
    rows = {names[i]: x.rows for i, x in enumerate(read) if i in by_row or x.rows is not None}
    arrays = {name: x.array for name, x in zip(names, read, strict=True)}
    return list(lined_up(arrays, rows, {names[i]: axis for i, axis in by_row.items()}).values())
