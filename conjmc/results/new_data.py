"""Takes new values for `pm.Data` inputs, as users hold them."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from conjmc.cluster import is_lazy
from conjmc.data import codes, long_form
from conjmc.data.alignment import Aligned, Axes, SeenLabels, check_order, picked_coord
from conjmc.data.containers import axes_of, unwrap
from conjmc.data.floats import as_floats
from conjmc.data.labels import Coord, is_default, listed, taken
from conjmc.data.row_order import lined_up
from conjmc.data.tables import TableColumns, by_name, check_gathered
from conjmc.errors import quoted
from conjmc.graph.model import Variable
from conjmc.graph.rows import inputs as row_inputs
from conjmc.graph.rows.axes import Axis
from conjmc.graph.rows.dims import DataDims, in_every_table
from conjmc.graph.rows.mixing import check_rowwise
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array
from conjmc.plan import Plan
from conjmc.results.tree import Labels


def checked(
    plan: Plan, labels: Labels, columns: SeenLabels, variable: Variable, data: Any, numbers: Any
) -> dict[str, Array]:
    """`data` as arrays, once it is known to mean to `variable` what the old data did."""
    graph = plan.graph
    reader = _Reader(plan, labels, columns, variable, numbers)
    arrays = reader.in_model_types(reader.arrays(reader.select(data)))
    if arrays:
        check_rowwise(graph, list(variable.parameters.values()), arrays, plan.any_point)
    return arrays


def vector_coord(
    plan: Plan, labels: Labels, columns: SeenLabels, variable: Variable, width: int
) -> Coord | None:
    """The labels of a vector's elements: its dim's, its parameters', or those of earlier data."""
    graph, axis = plan.graph, variable.symbol.ndim - 1
    if dim := ("", *labels.dims.get(variable.name, ()))[-1]:
        dims = [dim]
    else:
        data_dims = DataDims(graph, variable, plan.any_point, labels.dims, nearby=())
        dims = data_dims.along(variable.symbol, axis)
    if fitting := [dim for dim in dims if len(labels.coords.get(dim, ())) == width]:
        return Coord(labels.coords[fitting[0]], fitting[0])
    leaves = row_inputs.leaves_by_value(graph, [variable.value] if variable.observed else [])
    keys = [variable.name, *(name for name, x in graph.named_data.items() if x in leaves)]
    seen = (columns[key, axis] for key in keys if (key, axis) in columns)
    return next((Coord(x, owner="earlier data had") for x in seen if len(x) == width), None)


class _Reader:
    """Reads the inputs of one variable. What takes a pass over the model's data waits for need."""

    def __init__(
        self, plan: Plan, labels: Labels, seen: SeenLabels, variable: Variable, numbers: Any
    ) -> None:
        self._graph, self._point, self._labels = plan.graph, plan.any_point, labels
        self._seen, self._variable = dict(seen), variable
        self._numbers = codes.checked_reading(numbers)
        self._fixed = [dim for parent in variable.parents for dim in labels.dims.get(parent, ())]

    def select(self, data: Any) -> dict[str, Any]:
        """The unwrapped values of `pm.Data`, by name."""
        known, named = self._graph.named_data, by_name(_computed(data))
        if isinstance(named, TableColumns):
            return self._of_table(named)
        if named is None or not all(isinstance(key, str) for key in named):
            raise TypeError(
                "`data` must be a dict from the names of `pm.Data` to their values, or a table; "
                f"the model has {quoted(known) or 'none'}"
            )
        if unknown := set(named) - set(known):
            raise ValueError(
                f"{quoted(unknown)} is not `pm.Data` in the model, which has "
                f"{quoted(known) or 'none'}"
            )
        return {name: unwrap(_computed(values), name) for name, values in named.items()}

    def arrays(self, data: Mapping[str, Any]) -> dict[str, Array]:
        """In the model's layout, with rows paired by their labels."""
        held = {name: self._turned(name, x) for name, x in data.items()}
        # Without labels, it does not matter what the first axis runs along.
        has_labels = any(rows is not None for x in held.values() for rows in axes_of(x)[:1])
        axes = {name: self._axes(name, has_labels and self._has_elements(name)) for name in held}
        read = {name: self._array(axes[name], x) for name, x in held.items()}
        check_order(list(read), list(axes.values()), list(read.values()))
        arrays = {name: x.array for name, x in read.items()}
        # Inputs may have rows of several kinds, such as those of houses and of counties.
        kinds: dict[Any, dict[str, Any]] = {}
        for name, aligned in read.items():
            if aligned.array.ndim and axes[name].row_axis == 0:
                kinds.setdefault((len(aligned.array), axes[name].shape[0]), {})[name] = aligned.rows
        for rows in kinds.values():
            arrays = self._by_coords(lined_up(arrays, rows, {}), rows)
        count = max((len(x) for x in arrays.values() if x.ndim), default=1)
        return {  # one value serves all rows
            name: np.repeat(x, count) if x.ndim < len(axes[name].shape) else x
            for name, x in arrays.items()
        }

    def in_model_types(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Refuse what a cast or an index would turn into something else."""
        indices, whole = self._integer_uses
        graph, cast = self._graph, {}
        for name, values in arrays.items():
            old = graph.data[symbol := graph.named_data[name]]
            kind = old.dtype.kind
            if kind == "b" and not np.isin(values, (0, 1)).all():
                raise ValueError(f"`{name}` holds only True and False in the model, but not here")
            if (kind != "f" or symbol in whole) and np.any(values % 1) and not np.any(old % 1):
                raise ValueError(f"`{name}` holds whole numbers in the model, but not here")
            if symbol in indices and np.any(values < 0) and not np.any(old < 0):
                raise ValueError(
                    f"`{name}` is an index, but holds {values.min():.0f}, which would count from "
                    "the end. pandas codes an unknown label as -1."
                )
            cast[name] = values.astype({"f": float, "b": bool}.get(kind, np.int64), copy=False)
        return cast

    def _of_table(self, table: TableColumns) -> dict[str, Any]:
        known = self._graph.named_data
        table.check_spelling(known)
        data = {name: unwrap(table[name], name) for name in known if name in table}
        gathered = {
            name: sources
            for name in self._inputs
            if (sources := self._axes(name, has_elements=False).columns(table, self._seen))
        }
        check_gathered(gathered, ())
        used = set(data).union(*gathered.values())
        data |= {name: table.matrix(sources) for name, sources in gathered.items()}
        if not (spare := [name for name in table if name not in used]):
            return data
        # A spare column must not hide a mistyped name, nor the labels of the rows.
        lengths = {self._model_value(name).shape[:1] for name in data if name in self._inputs}
        lacking = [
            name
            for name in self._inputs
            if name not in data and self._model_value(name).ndim
            if not lengths or self._model_value(name).shape[:1] in lengths
        ]
        if lacking:
            raise ValueError(
                f"the table has no {quoted(lacking)}, which `{self._variable.name}` depends on, "
                f"but has the spare columns {listed(spare)}. Add it or, to keep the model's own "
                "values, drop those."
            )
        for name in filter(self._has_elements, list(data)):
            axes = {name: self._axes(name, has_elements=True)}
            values = long_form.laid_out({name: data[name]}, axes, name, table, spare, self._numbers)
            if (stack := values[name]) is not data[name]:
                if len(stack) != 1 or np.isnan(stack).any():
                    raise ValueError(f"the table must have one row for each element of `{name}`")
                data[name] = stack[0]
        return data

    def _turned(self, name: str, held: Any) -> Any:
        is_matrix = len(axes_of(held)) > 1
        return self._axes(name, self._has_elements(name)).turned(held) if is_matrix else held

    def _array(self, axes: Axes, held: Any) -> Aligned:
        name, ndim = axes.key, len(axes.shape)
        if (coord := self._picked(name)) is None:
            array = as_floats(name, held)
        else:
            least = -len(coord) if np.any(self._model_value(name) < 0) else 0
            is_coded = getattr(self._graph.named_data[name].tag, "of_labels", False)
            numbers = "positions" if is_coded else self._numbers
            array = np.array(codes.as_positions(name, held, coord, numbers, least))
        if np.isnan(array).any():
            raise ValueError(f"`{name}` has missing values; an input must be complete")
        labels = axes_of(held)
        if ndim == 1 and array.shape[1:] == (1,):
            array, labels = array[:, 0], labels[:1]  # a table of one column
        if array.ndim != ndim and (array.ndim, ndim) != (0, 1):
            raise ValueError(f"`{name}` has {array.ndim} dimensions, but {ndim} in the model")
        axes.note(name, labels, self._seen, beside=[key for key, _ in self._seen])
        return axes.aligned(name, array, labels, self._seen, self._numbers, complete=True)

    def _by_coords(self, arrays: dict[str, Array], rows: Mapping[str, Any]) -> dict[str, Array]:
        """Rows that have the model's own labels go in its order, as do the inputs not given."""
        first = next((name for name, index in rows.items() if index is not None), "")
        dims = (next(iter(self._labels.dims.get(name, ())), None) for name in rows)
        dim = next((dim for dim in dims if dim in self._labels.coords), None)
        if not first or dim is None or len(self._labels.coords[dim]) != len(rows[first]):
            return arrays
        coord, index = Coord(self._labels.coords[dim], dim), rows[first]
        if coord.is_positional or not (index.is_unique and coord.index.is_unique):
            return arrays
        if ((order := index.get_indexer(coord.index)) < 0).any() or is_default(index):
            return arrays
        return arrays | {k: taken(arrays[k], order, 0) for k, x in rows.items() if x is not None}

    def _axes(self, name: str, has_elements: bool) -> Axes:
        dims, values = self._labels.dims, self._model_value(name)
        along = functools.partial(self._data_dims.along, self._graph.named_data[name])
        row_axis = 0 if values.ndim and not has_elements else None
        return Axes(name, values.shape, dims.get(name, ()), row_axis, along, self._labels.coords)

    def _has_elements(self, name: str) -> bool:
        """Whether the first axis is a free variable's, and so can have no new labels."""
        dim = next(iter(self._labels.dims.get(name, ())), None)
        if dim in self._fixed or (symbol := self._graph.named_data[name], 0) in self._tied:
            return True
        coords, length = self._labels.coords, self._model_value(name).shape[:1]
        fitting = [x for x in self._fixed if x in coords and (len(coords[x]),) == length]
        return bool(fitting) and self._data_dims.meets(symbol, 0, fitting)  # as a table of prices

    def _model_value(self, name: str) -> Array:
        return np.asarray(self._graph.data[self._graph.named_data[name]])

    def _picked(self, name: str) -> Coord | None:
        """The labels of what an index picks from."""
        symbol = self._graph.named_data[name]
        if not (self._labels.coords and symbol in self._integer_uses[0]):
            return None
        return picked_coord(self._levels[symbol], self._labels.coords, self._labels.dims)

    @functools.cached_property
    def _data_dims(self) -> DataDims:
        graph, variable, dims = self._graph, self._variable, self._labels.dims
        picked = {coord.dim for coord in map(self._picked, graph.named_data) if coord}
        nearby = [x for x in (*dims.get(variable.name, ()), *self._fixed) if x not in picked]
        return DataDims(graph, variable, self._point, dims, nearby)

    @functools.cached_property
    def _inputs(self) -> list[str]:
        """The `pm.Data` that the variable's parameters read."""
        parameters = row_inputs.parameters_of(self._variable) if self._variable.node else []
        leaves = set(row_inputs.leaves_by_value(self._graph, parameters))
        return [name for name, symbol in self._graph.named_data.items() if symbol in leaves]

    @functools.cached_property
    def _integer_uses(self) -> tuple[Mapping[Symbol, Any], set[Symbol]]:
        variable = self._variable
        return row_inputs.integer_uses(self._graph, variable) if variable.node else ({}, set())

    @functools.cached_property
    def _levels(self) -> Mapping[Symbol, row_inputs.Levels | None]:
        model = self._graph, self._variable, self._point
        return {k: in_every_table(*model, k, x) for k, x in row_inputs.index_levels(*model).items()}

    @functools.cached_property
    def _tied(self) -> set[Axis]:
        if self._variable.node is None:
            return set()
        return row_inputs.tied_axes(self._graph, self._variable, self._point)


def _computed(values: Any) -> Any:
    """A prediction is held in memory, so its inputs can be."""
    return values.compute() if is_lazy(values) else values
