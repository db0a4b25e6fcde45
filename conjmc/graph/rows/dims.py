"""Finds the dims that the axes of data run along, where the model does not say."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytensor.graph.traversal import applys_between
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import Dot

from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.rows.axes import Axis, Tracer, indexed_axes
from conjmc.graph.rows.inputs import Levels, leaves_by_value, parameters_of
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array


class DataDims:
    """The dims of one variable's data. Lengths alone would confuse two arms with two segments.

    Parameters
    ----------
    dims
        Those of the model's named arrays.
    nearby
        The dims that an axis may have if it leads to none.
    """

    def __init__(
        self,
        graph: ModelGraph,
        variable: Variable,
        point: Mapping[str, Array],
        dims: Mapping[str, Any],
        nearby: Sequence[str],
    ) -> None:
        self._graph, self._variable, self._point = graph, variable, point
        self._dims, self._nearby = dims, nearby

    def along(self, symbol: Symbol, axis: int) -> list[str]:
        """Return the dims that this axis of an array may run along."""
        if (found := self._traced.get((symbol, axis))) is None:
            return list(self._nearby)
        taken = {dim for dims in self._traced.values() for dim in dims}
        return found or [dim for dim in self._nearby if dim not in taken]

    def meets(self, symbol: Symbol, axis: int, dims: Sequence[str]) -> bool:
        """Return whether this axis of an array is known to run along one of `dims`."""
        return not set(dims).isdisjoint(self._traced.get((symbol, axis), ()))

    @functools.cached_property
    def _traced(self) -> dict[Axis, list[str]]:
        """The dims of each axis of the variable or its data that meets a dim or a free variable."""
        graph, variable = self._graph, self._variable
        if variable.node is None or not any(self._dims.values()):
            return {}
        values = [variable.value] if variable.observed else []
        symbols = [*values, *parameters_of(variable)]
        tracer, traced = Tracer(graph, symbols, self._point), dict[Axis, list[str]]()
        named = {**graph.named_data, **graph.deterministics}
        dims = {symbol: self._dims.get(name, ()) for name, symbol in named.items()}
        dims |= {v.symbol: self._of_symbol(v) for v in (*graph.free, variable)}
        dims |= dict.fromkeys(values, dims[variable.symbol])
        by_data = {(symbol,) for symbol in graph.named_data.values()}
        picks = _tables_by_index(graph, symbols).items()
        inner = [*_summed_axes(graph, symbols), *(x for index, x in picks if index in by_data)]
        for starts, outer in (*_outer_axes(variable), *((axes, []) for axes in inner)):
            starts = [(symbol, axis) for symbol, axis in starts if axis >= 0]
            length = max((tracer.shape(symbol)[axis] for symbol, axis in starts), default=0)
            trace = tracer.trace(starts, length)
            met = (dim for x, i in (*outer, *trace.passed) for dim in dims.get(x, ())[i : i + 1])
            if (found := list(filter(None, met))) or trace.tied:
                for axis in (*outer, *trace.arrays.items()):
                    traced[axis] = list(dict.fromkeys([*traced.get(axis, ()), *found]))
        return traced

    def _of_symbol(self, variable: Variable) -> list[str | None]:
        """Its dims, in the order of its symbol's axes."""
        dims = dict(zip(variable.axes, self._dims.get(variable.name, ()), strict=False))
        return [dims.get(axis) for axis in range(variable.symbol.ndim)]


def in_every_table(
    graph: ModelGraph,
    variable: Variable,
    point: Mapping[str, Array],
    index: Symbol,
    levels: Levels | None,
) -> Levels | None:
    """Add to an index's `levels` all the named arrays that it picks from; any may have dims."""
    if levels is None:
        return None
    parameters = parameters_of(variable)
    tables = _tables_by_index(graph, parameters).get((index,), [])
    if len(tables) < 2:
        return levels
    named = Tracer(graph, parameters, point).named_axes(tables, levels[0])
    return levels[0], [*levels[1], *named]


def _tables_by_index(
    graph: ModelGraph, symbols: Sequence[Symbol]
) -> dict[tuple[Symbol, ...], list[Axis]]:
    """The axes that are picked from, by the data and constants that their index is made of."""
    tables: dict[tuple[Symbol, ...], list[Axis]] = {}
    for node in applys_between(graph.symbols, symbols):
        for index, axis in indexed_axes(node):
            tables.setdefault(tuple(leaves_by_value(graph, [index])), []).append(axis)
    return tables


def _outer_axes(variable: Variable) -> Iterator[tuple[list[Axis], list[Axis]]]:
    """The axes of the value and parameters that meet in each of the variable's, and that one."""
    core = variable.support_ndim
    cores: list[tuple[Symbol, int]] = [(variable.value, core)] if variable.observed else []
    if variable.distribution:
        cores += zip(variable.parameters.values(), variable.distribution.core_ndims, strict=True)
    elif not core:
        cores += [(parameter, 0) for parameter in parameters_of(variable)]
    ndim = variable.symbol.ndim - core
    for axis in range(ndim):
        yield [(x, axis - ndim + x.type.ndim - n) for x, n in cores], [(variable.symbol, axis)]
    if core == 1:
        yield [(x, x.type.ndim - 1) for x, n in cores if n], [(variable.symbol, ndim)]


def _summed_axes(graph: ModelGraph, symbols: Sequence[Symbol]) -> Iterator[list[Axis]]:
    """The axes that meet in a product of matrices or in a sum, and so in none of the variable's."""
    for node in applys_between(graph.symbols, symbols):
        if type(core_op(node.op)) is Dot:
            left, right = node.inputs
            yield [(left, left.type.ndim - 1), (right, right.type.ndim - 2)]
        elif isinstance(node.op, CAReduce):
            [terms] = node.inputs
            yield from ([(terms, axis % terms.type.ndim)] for axis in node.op.axis or ())
