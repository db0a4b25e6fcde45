"""A model, read for the data that it can take."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors

from conjmc import cluster
from conjmc.data.containers import unwrap
from conjmc.data.floats import as_floats
from conjmc.data.labels import listed
from conjmc.data.tables import TableColumns, by_name
from conjmc.eliminate.remainder import all_shapes
from conjmc.errors import FAILURES, quoted
from conjmc.graph.density.coordinates import Coordinates
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.supports import finite_support
from conjmc.graph.rows import inputs as row_inputs
from conjmc.numerics.arrays import Array
from conjmc.updating.batches import BatchReader, Conventions
from conjmc.updating.statistics import SufficientStats, total
from conjmc.updating.summariser import Summariser
from conjmc.updating.template import Template


class UpdatableModel:
    """A model that takes batches. A posterior shares it with all that are updated from it.

    Attributes
    ----------
    structure
        The free variables, but for predictions, which may follow the model's own rows.
    point
        An unremarkable value of each, whatever the data.
    solvable
        The sets of observed variables whose data is known to leave the model a closed form.
    """

    def __init__(
        self, graph: ModelGraph, coords: Mapping[str, Any], dims: Mapping[str, Any]
    ) -> None:
        self.graph, self.coords, self.dims = graph, coords, dims
        self.structure = _structure(graph)
        self.point = _generic_point(graph, self.structure)
        self.solvable: set[frozenset[str]] = set()
        self._uses = {v.name: row_inputs.parameters_of(v) for v in self.structure if v.node}
        self._uses |= {name: [potential.symbol] for name, potential in graph.potentials.items()}
        self._priors = {
            leaf: name
            for name, symbols in self._uses.items()
            for leaf in row_inputs.leaves_by_value(graph, symbols)
        }
        self.summarisers = {
            variable.name: Summariser(
                Template(graph, variable, with_gaps, self.point, self._priors.keys())
            )
            for variable, with_gaps in row_inputs.observed_variables(graph, self.point)
        }
        templates = {name: x.template for name, x in self.summarisers.items()}
        self._readers = {name: BatchReader(x, coords, dims) for name, x in templates.items()}
        self._keys = {key for t in templates.values() for x in t.inputs for key in x.keys}
        self._counting = {name: self._counts_rows(x) for name, x in templates.items()}
        self._observed_by = {name: _observed_keys(x) for name, x in templates.items()}

    @property
    def picked_dims(self) -> set[str]:
        """The dims whose labels an index may be given by."""
        return {dim for reader in self._readers.values() for dim in reader.picked_dims}

    def check_separable(self, name: str) -> None:
        """Raise unless batches of this variable mean apart what they would together."""
        if mixing := self.summarisers[name].template.mixing:
            raise ValueError(mixing)
        for input_ in self.summarisers[name].inputs:
            if input_.symbol in self._priors:
                raise ValueError(
                    f"`{self._priors[input_.symbol]}` is computed from the rows of "
                    f"`{input_.name}`, so new rows would change the prior. Compute it in NumPy, "
                    "once, instead."
                )
        if self._counting[name]:
            raise ValueError(
                f"`{self._counting[name]}` depends on the number of rows of `{name}`, which would "
                "change from batch to batch. Write that number as a constant instead."
            )

    def _counts_rows(self, template: Template) -> str:
        """The variable whose density changes with the number of this one's rows, if one does."""
        resized = {
            x.symbol: np.broadcast_to(0, np.add(x.data.shape, np.arange(x.data.ndim) == x.axis))
            for x in template.inputs
            if x.axis is not None
        }
        dims = {
            dim
            for input_ in template.inputs
            for key in input_.keys
            for axis, dim in enumerate(self.dims.get(key, ()))
            if dim and axis == input_.axis
        }
        uses = {**self._uses, template.name: row_inputs.parameters_of(template.original)}
        for name, symbols in uses.items():
            leaves = row_inputs.leaves_by_value(self.graph, symbols)
            if any(x.name in dims and x not in self.graph.named_data.values() for x in leaves):
                return name  # PyMC names a dim's length for the dim
            upstream = ancestors(symbols, self.graph.symbols)
            if name == template.name or resized.keys().isdisjoint(upstream):
                continue
            longer = dataclasses.replace(self.graph, data={**self.graph.data, **resized})
            with np.errstate(all="ignore"), contextlib.suppress(*FAILURES):
                before, after = (g.evaluator(self.point)(symbols) for g in (self.graph, longer))
                if all(map(np.array_equal, before, after)):
                    continue
            return name
        return ""

    def absorb(
        self, batch: Any, conventions: Conventions
    ) -> tuple[dict[str, SufficientStats], bool]:
        """The statistics of each observed variable in the batch, and if all are surely valid."""
        statistics, sure = {}, True
        for name, values in self._selected(batch, conventions).items():
            self.check_separable(name)
            summariser, reader = self.summarisers[name], self._readers[name]
            if any(map(cluster.is_lazy, values.values())):
                statistics[name] = _absorb_lazily(summariser, reader, values, conventions)
            else:
                statistics[name], possible = _absorb(summariser, reader, values, conventions)
                sure &= possible
        return statistics, sure

    def _selected(self, batch: Any, conventions: Conventions) -> dict[str, dict[str, Any]]:
        """The values of each observed variable's inputs. Only a table may have others too."""
        if (named := by_name(batch)) is None:
            raise TypeError(
                "a batch is a table, or maps names to values, as in {'y': y}; it is not a "
                f"{type(batch).__name__}"
            )
        if isinstance(named, TableColumns):
            named.check_spelling(self._keys)
        chosen, used = {}, set()
        for name, keys in self._observed_by.items():
            if any(key in named for key in keys):
                chosen[name], given = self._readers[name].select(named, conventions)
                used |= given
        dims = {dim for name in chosen for dim in self._readers[name].layout_dims}
        spare = []
        for key in (key for key in named if key not in used):
            is_known = key in self._keys or key in self.graph.named_data or key in self.summarisers
            if isinstance(named, TableColumns) and chosen and not is_known:
                spare.append(key)
            elif is_known or key not in dims:
                self._check_unused(key, named)
        return {
            name: self._readers[name].laid_out(values, named, spare, conventions.numbers)
            for name, values in chosen.items()
        }

    def _check_unused(self, key: str, batch: Mapping[Any, Any]) -> None:
        keys = {name: [k for x in s.inputs for k in x.keys] for name, s in self.summarisers.items()}
        if users := [name for name, names in keys.items() if key in names]:
            raise ValueError(f"the batch has `{key}`, but no observations of {quoted(users)}")
        for template in (x.template for x in self.summarisers.values()):
            if template.mixing and (key == template.name or key in self.graph.named_data):
                raise ValueError(template.mixing)
        if key in keys:
            raise ValueError(
                f"`{key}` is computed from {quoted(self._observed_by[key])}: give that"
            )
        if key not in self.graph.named_data:
            known = quoted(self._keys, 12) or "nothing"
            if isinstance(batch, TableColumns):
                raise ValueError(
                    f"the table has no observations among its columns {listed(list(batch))}; "
                    f"the model takes {known}"
                )
            raise ValueError(f"the batch has the unknown key `{key}`; the model takes {known}")
        fixed, values = self.graph.data[self.graph.named_data[key]], batch[key]
        if cluster.is_lazy(values) or not np.array_equal(as_floats(key, values), fixed):
            raise ValueError(
                f"`{key}` does not vary with the rows of an observed variable. It is part of the "
                "model, so a batch cannot change it"
            )


def _observed_keys(template: Template) -> set[str]:
    """The names that a batch may give the observations by."""
    leaves = row_inputs.leaves_by_value(template.graph, [template.original.value])
    return {key for x in template.inputs if x.symbol in leaves for key in x.keys}


def _absorb(
    summariser: Summariser, reader: BatchReader, values: Mapping[str, Any], conventions: Conventions
) -> tuple[SufficientStats, bool]:
    stats, sure = SufficientStats(), True
    for rows in reader.read(values, conventions):
        added, possible = summariser.stats(rows)
        if not possible:
            summariser.check(rows)
        stats, sure = stats + added, sure and possible
    return stats, sure


def _absorb_lazily(
    summariser: Summariser, reader: BatchReader, values: Mapping[str, Any], conventions: Conventions
) -> SufficientStats:
    if not summariser.reducers:
        raise _no_statistics(summariser)
    columns = {}
    for input_ in summariser.inputs:
        for key in values.keys() & input_.keys:
            ndim = values[key].ndim if cluster.is_lazy(values[key]) else np.ndim(values[key])
            if ndim and (input_.axis == 0 or ndim > input_.data.ndim):
                columns[key] = values[key]
            elif cluster.is_lazy(values[key]):
                raise ValueError(
                    f"`{key}` has no rows along its first axis for Dask to split: compute it"
                )
    shared = {key: x for key, x in values.items() if key not in columns}
    settled = reader.settled(values, conventions)
    reduce = functools.partial(_reduce, summariser, reader, settled, shared)
    return cluster.reduce_rows(columns, reduce, total)


def _reduce(
    summariser: Summariser,
    reader: BatchReader,
    conventions: Conventions,
    shared: dict[str, Any],
    block: dict[str, Any],
) -> SufficientStats:
    values = shared | {key: unwrap(x, key) for key, x in block.items()}
    copy = dataclasses.replace(conventions, seen=dict(conventions.seen))  # threads run this at once
    stats, _ = _absorb(summariser, reader, values, copy)
    if stats.kept:
        raise _no_statistics(summariser)
    return stats.folded()


def _no_statistics(summariser: Summariser) -> ValueError:
    return ValueError(
        f"the rows of `{summariser.name}` ({summariser.template.original.label}) have no "
        "statistics of fixed size in this model, so Dask cannot reduce them. Pass them in memory."
    )


def _structure(graph: ModelGraph) -> list[Variable]:
    needed = set[str]().union(*(potential.parents for potential in graph.potentials.values()))
    for variable in reversed(list(graph.variables.values())):
        if variable.observed or variable.name in needed:
            needed |= variable.parents
    data = set(graph.named_data.values())
    return [
        variable
        for variable in graph.free
        if variable.name in needed
        or not (
            variable.parents
            or variable.name.endswith("_unobserved")
            or data.intersection(row_inputs.leaves_by_value(graph, variable.inputs))
        )
    ]


def _generic_point(graph: ModelGraph, variables: list[Variable]) -> dict[str, Array]:
    graph = graph.restricted({variable.name for variable in variables})
    shapes, discrete = all_shapes(graph, {}), {}
    for variable in (variable for variable in variables if variable.discrete):
        support = finite_support(graph, variable) or [1]
        discrete[variable.name] = np.full(shapes[variable.name], support[len(support) // 2])
    continuous = [variable.name for variable in variables if not variable.discrete]
    with np.errstate(all="ignore"):
        coordinates = Coordinates(graph.observing(discrete), continuous, shapes)
        point = np.random.default_rng(0).uniform(0.2, 0.8, (1, coordinates.dimension))
        return discrete | {name: x[0, ...] for name, x in coordinates.values(point).items()}
