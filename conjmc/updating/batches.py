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
from conjmc.graph.rows.inputs import Input
from conjmc.numerics.arrays import Array
from conjmc.updating.completion import Completer
from conjmc.updating.statistics import Rows
from conjmc.updating.template import Template, dims_of, resized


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
    """Reads one observed variable's inputs. `dims` are those of the model's named arrays."""

    def __init__(
        self, template: Template, coords: Mapping[str, Any], dims: Mapping[str, Any]
    ) -> None:
        self._template, self._inputs = template, template.inputs
        model = template.graph, template.original, template.point
        levels = (in_every_table(*model, x.symbol, x.levels) for x in self._inputs)
        self._levels = [picked_coord(x, coords, dims) for x in levels]
        neighbours = (template.name, *sorted(template.original.parents))
        self.picked_dims = picked = {coord.dim for coord in self._levels if coord}
        nearby = [dim for name in neighbours for dim in dims.get(name, ()) if dim not in picked]
        data_dims = DataDims(*model, dims, nearby)
        self._axes = [
            Axes(
                input_.keys[-1] if input_.keys else "",
                input_.data.shape,
                dims_of(input_, dims),
                input_.axis,
                functools.partial(data_dims.along, input_.symbol),
                coords,
                template.pinned,
            )
            for input_ in self._inputs
        ]
        self._keys = [axes.key for axes in self._axes if axes.row_axis is None]
        self._completer = Completer(template)
        # The observations, if they have a place for each element of a free variable.
        self._layout = next((i for i, x in enumerate(self._inputs) if _has_elements(x)), None)
        # The dims of those elements, which may be keys of a batch in long form.
        binding = [] if self._layout is None else self._axes[self._layout].binding
        self.layout_dims = {coord.dim for coords in binding for coord in coords}

    def select(
        self, batch: Mapping[Any, Any], conventions: Conventions
    ) -> tuple[dict[str, Any], set[Hashable]]:
        """The inputs' values, by the names that the batch uses, and the keys that gave them."""
        chosen: dict[str, Any] = {}
        gathered: dict[str, list[Any]] = {}
        used: set[Hashable] = set()
        for input_, axes in zip(self._inputs, self._axes, strict=True):
            if not input_.keys:
                raise ValueError(
                    f"`{self._template.name}` depends on {input_.name} that varies by row. "
                    "Wrap it in `pm.Data`, and give it with each batch."
                )
            given = [key for key in input_.keys if key in batch]
            if len(given) > 1:
                raise ValueError(f"{quoted(given)} are one array: give only one of them")
            if sources := _sources(input_, axes, batch, conventions):
                assert isinstance(batch, TableColumns)
                chosen[input_.name], gathered[input_.name] = batch.matrix(sources), sources
            elif given:
                chosen[given[0]] = axes.turned(unwrap(batch[given[0]], given[0]))
            elif not input_.optional:
                raise ValueError(
                    f"the batch has no `{input_.name}`, which varies with the rows of "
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
        """`chosen`, pivoted to a fixed layout if the batch says which element each row is for."""
        if self._layout is None or any(map(cluster.is_lazy, chosen.values())):
            return chosen
        names = self._names(chosen)
        axes = dict(zip(names, self._axes, strict=True))
        name = names[self._layout]
        stacks = long_form.laid_out(chosen, axes, name, batch, spare, numbers)
        is_stack = stacks[name] is not chosen[name] and len(stacks[name]) > 1
        if is_stack and self._template.variable.support_ndim:
            raise ValueError(
                f"a value of `{name}` is a vector, and the table does not say which of its rows "
                "make one. Pivot it, to a row for each vector."
            )
        return stacks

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
                readings[name] = codes.reading_of(
                    name, values, labels, coord, None, self._completer.least[i]
                )
        return replace(conventions, settled=readings)

    def read(self, chosen: Mapping[str, Any], conventions: Conventions) -> Iterator[Rows]:
        """One set of rows, or several where a fixed layout is repeated along a new first axis."""
        names = self._names(chosen)
        read = [
            self._array(i, name, chosen[name], conventions) if name in chosen else Aligned(x.data)
            for i, (name, x) in enumerate(zip(names, self._inputs, strict=True))
        ]
        check_order(names, self._axes, read)
        if self._layout is not None and self._template.variable.discrete:
            check_no_count_is_absent(names, read, self._layout)
        by_row = {
            i: 0 if input_.axis is None else input_.axis
            for i, (input_, x) in enumerate(zip(self._inputs, read, strict=True))
            if x.array.ndim > input_.data.ndim or (input_.axis is not None and x.array.ndim)
        }
        return self._completer.rows(names, _paired(names, read, by_row), by_row)

    def _names(self, chosen: Mapping[str, Any]) -> list[str]:
        return [next((key for key in x.keys if key in chosen), x.name) for x in self._inputs]

    def _numbers(self, place: int, name: str, conventions: Conventions) -> Reading | None:
        # A builder's observations are labels, though the data behind them holds positions.
        if getattr(self._inputs[place].symbol.tag, "of_labels", False):
            return "labels" if name == self._template.name else "positions"
        return conventions.settled.get(name, conventions.numbers)

    def _array(self, place: int, name: str, values: Any, conventions: Conventions) -> Aligned:
        input_, shape, axes = self._inputs[place], self._inputs[place].data.shape, axes_of(values)
        if (coord := self._levels[place]) is None:
            array = as_floats(name, values, copy=False)
        else:
            numbers = self._numbers(place, name, conventions)
            array = codes.as_positions(name, values, coord, numbers, self._completer.least[place])
        if not array.size:
            return Aligned(np.empty([0, *shape] if input_.axis is None else resized(input_, 0)))
        if input_.axis is not None and len(shape) == 1 and array.shape[1:] == (1,):
            array, axes = array[:, 0], axes[:1]  # a table of one column
        elif not (array.ndim or input_.holds_observations):
            return Aligned(array)  # one value for all rows
        elif input_.axis is not None and array.ndim == len(shape) - 1:
            # It is one row, or the one column.
            at = input_.axis if shape[1:] != (1,) or input_.axis else 1
            array, axes = np.expand_dims(array, at), axes and [*axes[:at], None, *axes[at:]]

        extra = int(input_.axis is None and array.ndim == len(shape) + 1)
        read = Aligned(array)
        if axes and array.ndim == len(shape) + extra:
            # Observations may be absent, and so may what goes with them in a fixed layout.
            complete = not (input_.holds_observations or input_.axis is None)
            self._axes[place].note(name, axes, conventions.seen, self._keys)
            read = self._axes[place].aligned(
                name, array, axes, conventions.seen, conventions.numbers, complete
            )
        pairs = zip(read.array.shape[extra:], resized(input_, None), strict=False)
        if array.ndim != len(shape) + extra or any(n not in (None, found) for found, n in pairs):
            wanted = ", ".join(map(str, resized(input_, "rows")))
            cause = "; its number of rows is written into it" if self._template.pinned else ""
            raise ValueError(
                f"`{name}` has the shape {array.shape}, where the model needs ({wanted}){cause}"
            )
        return read


def _has_elements(input_: Input) -> bool:
    """Whether it holds observations in a fixed layout, or in rows of one."""
    if input_.axis is None:
        return input_.holds_observations and input_.data.ndim > 0
    return input_.holds_observations and input_.axis == 0 and math.prod(input_.data.shape[1:]) > 1


def _sources(
    input_: Input, axes: Axes, batch: Mapping[Any, Any], conventions: Conventions
) -> list[Any]:
    """The columns that make up a matrix of covariates. One of observations could lose a new arm."""
    if input_.holds_observations or not isinstance(batch, TableColumns):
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
