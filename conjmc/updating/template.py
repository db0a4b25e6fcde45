"""An observed variable, rewritten to read any rows."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import pytensor.tensor as pt

from conjmc.errors import FAILURES
from conjmc.graph.density.logp import logp_of
from conjmc.graph.evaluate.interpreter import evaluator
from conjmc.graph.model import ModelGraph, Variable, with_parameters
from conjmc.graph.read.rebuild import rebuilt, with_node
from conjmc.graph.rows.inputs import Input, find_inputs, parameters_of
from conjmc.graph.rows.mixing import MixedRows, check_input
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array
from conjmc.updating.statistics import Rows

type Observed = tuple[Variable, dict[Symbol, Array]]  # a variable, and the data that it reads

_PROBE_ROWS = 7


class Template:
    """An observed variable as a function of its inputs.

    `point` gives the free variables any values, and `of_priors` is the data that priors read.

    Attributes
    ----------
    variable
        Reads `symbols`, one for each of the `inputs`. `original` reads the model's own arrays.
    mixing
        Why the rows cannot be taken in separate batches, if they cannot.
    probe
        Rows that it can be evaluated on: made up, if it can be on any but its own.
    pinned
        Whether the number of rows is written into the model, as in `pt.ones(100)`.
    """

    def __init__(
        self,
        graph: ModelGraph,
        variable: Variable,
        with_gaps: Array | None,
        point: Mapping[str, Array],
        of_priors: Set[Symbol],
    ) -> None:
        self.graph, self.point, self.name = graph, point, variable.name
        self.aliases: dict[Symbol, Symbol] = {}
        self.original = rebuilt(graph, variable, {}) if variable.distribution else variable
        self.inputs, made_by = find_inputs(graph, self.original, with_gaps, point, of_priors)
        self.symbols = [_fresh(input_, as_float=not input_.whole) for input_ in self.inputs]
        try:
            self.variable = self._on(self.symbols)
        except (TypeError, IndexError):  # some step needs integers
            self.symbols = [_fresh(input_, as_float=False) for input_ in self.inputs]
            self.variable = self._on(self.symbols)
        self.inputs = [
            dataclasses.replace(input_, whole=input_.whole or symbol.dtype[0] != "f")
            for input_, symbol in zip(self.inputs, self.symbols, strict=True)
        ]
        axes = [input_.axis for input_ in self.inputs]
        self.pinned = not (made_by or self._takes_any_length())
        if self.pinned:
            self.inputs = [dataclasses.replace(input_, axis=None) for input_ in self.inputs]
        self.mixing = str(MixedRows(made_by, self.name)) if made_by else self._find_mixing(axes)
        self.model_rows = tuple(input_.data for input_ in self.inputs)
        self.probe = self.model_rows if self.mixing else self._made_up()
        self.log_density, self.aliases = logp_of(graph, self.variable, self.variable.value)

    def probes(self) -> list[Rows]:
        """Rows of many sizes and both signs, on which two models can be compared."""
        if self.mixing:
            return [self.model_rows]
        rng, probes = np.random.default_rng(0), [self.probe]
        for sign, largest in ((1, 2), (1, 6), (-1, 6)):
            rows = (
                x if input_.whole else sign * 10 ** rng.uniform(0, largest, x.shape)
                for input_, x in zip(self.inputs, self.probe, strict=True)
            )
            probes.append(tuple(rows))
        return probes

    def evaluate(
        self, symbols: Sequence[Symbol], rows: Rows, point: Mapping[str, Array]
    ) -> list[Array]:
        with np.errstate(all="ignore"):
            graph = self._holding(rows)
            return evaluator(graph.known(point), {**graph.observations, **self.aliases})(symbols)

    def cells(self, rows: Rows) -> tuple[list[Array], Array | None]:
        """The values of `symbols`, with gaps filled; if there are any, which cells are seen."""
        arrays, seen = self._typed(rows), None
        for i, (input_, values) in enumerate(zip(self.inputs, rows, strict=True)):
            if input_.holds_observations and (gaps := np.isnan(values)).any():
                marks = (*arrays[:i], gaps, *arrays[i + 1 :])
                seen = self.evaluate([self.variable.value], marks, {})[0] == 0
                seen = seen.all(tuple(range(-self.variable.support_ndim, 0)))
        return arrays, seen

    def observing(self, rows: Rows, name: str) -> Observed:
        """A variable of its own for these rows."""
        symbols = [symbol.type() for symbol in self.symbols]
        arrays, seen = self.cells(rows)
        variable = dataclasses.replace(self._on(symbols), name=name)
        if seen is not None:
            assert variable.distribution is not None
            cores = zip(variable.parameters.values(), variable.distribution.core_ndims, strict=True)
            parameters = [
                pt.broadcast_to(p, (*seen.shape, *tuple(p.shape)[p.ndim - core :]))[seen.nonzero()]
                for p, core in cores
            ]
            value: Symbol = variable.value
            node = with_parameters(variable.node, parameters)
            variable = with_node(variable, node, value[seen.nonzero()])
        return variable, dict(zip(symbols, arrays, strict=True))

    def _on(self, symbols: Sequence[Symbol]) -> Variable:
        new = {input_.symbol: symbol for input_, symbol in zip(self.inputs, symbols, strict=True)}
        return rebuilt(self.graph, self.original, new)

    def _typed(self, rows: Rows) -> list[Array]:
        return [
            np.asarray(filled(values) if input_.holds_observations else values, symbol.dtype)
            for symbol, input_, values in zip(self.symbols, self.inputs, rows, strict=True)
        ]

    def _holding(self, rows: Rows) -> ModelGraph:
        data = {**self.graph.data, **dict(zip(self.symbols, self._typed(rows), strict=True))}
        return dataclasses.replace(self.graph, data=data, named_data={})

    def _takes_any_length(self) -> bool:
        variable = self.variable
        symbols = [variable.value, *parameters_of(variable)]
        try:
            values = self.evaluate(symbols, self._made_up(), self.point)
            if variable.distribution:
                cores = (variable.support_ndim, *variable.distribution.core_ndims)
                pairs = zip(values, cores, strict=True)
                np.broadcast_shapes(*(x.shape[: x.ndim - core] for x, core in pairs))
        except FAILURES:
            return False
        return True

    def _find_mixing(self, axes: Sequence[int | None]) -> str:
        """In a fixed layout, the rows are along the first axis."""
        variable = self.variable
        symbols = [variable.value, *parameters_of(variable)]
        if variable.symbol.ndim == variable.support_ndim:
            return ""
        graph = self._holding(self._made_up())
        for input_, symbol, axis in zip(self.inputs, self.symbols, axes, strict=True):
            if not (input_.data.ndim and graph.data[symbol].shape[axis or 0] > 1):
                continue
            try:
                with np.errstate(all="ignore"):
                    check_input(graph, symbols, input_.name, symbol, axis or 0, self.point)
            except MixedRows as error:
                return str(error)
            except FAILURES as error:
                return f"`{self.name}` cannot be computed from other rows: {error}"
        return ""

    def _made_up(self) -> Rows:
        """Small values, which suit an index, a count or a scale."""
        rng, rows = np.random.default_rng(0), []
        for input_ in self.inputs:
            values = rng.uniform(0.2, 0.8, resized(input_, _PROBE_ROWS))
            top = min(input_.levels[0] - 1, 1) if input_.levels else 1
            rows.append(np.asarray(np.round(values) * top) if input_.whole else values)
        return tuple(rows)


def with_observed(graph: ModelGraph, observed: Sequence[Observed]) -> ModelGraph:
    """The model with these observed variables in place of its own."""
    kept = [*graph.free, *graph.earlier]
    variables = {v.name: v for v in (*kept, *(variable for variable, _ in observed))}
    return dataclasses.replace(
        graph,
        variables=variables,
        observations={**graph.observations, **{v.symbol: v.value for v, _ in observed}},
        data={**graph.data, **{s: x for _, data in observed for s, x in data.items()}},
    )


def resized[T](input_: Input, rows: T) -> list[T | int]:
    """An input's shape, with this in place of its number of rows."""
    return [rows if axis == input_.axis else n for axis, n in enumerate(input_.data.shape)]


def dims_of(input_: Input, dims: Mapping[str, Any]) -> Any:
    return next((dims[key] for key in input_.keys[::-1] if key in dims), ())


def filled(values: Array) -> Array:
    """With a value that is there in place of each gap."""
    gaps = np.isnan(values)
    return np.where(gaps, np.append(values[~gaps], 1)[0], values) if gaps.any() else values


def _fresh(input_: Input, as_float: bool) -> Symbol:
    dtype = input_.symbol.dtype
    dtype = "float64" if as_float or dtype[0] == "f" else dtype if dtype == "bool" else "int64"
    shape = [None if axis == input_.axis else n for axis, n in enumerate(input_.symbol.type.shape)]
    return input_.symbol.type.clone(dtype=dtype, shape=shape)()
