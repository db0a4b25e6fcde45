"""Recognises a switchpoint: an integer that does nothing but cut one series in two."""

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape, Shape_i

from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.numerics.arrays import Array


def switchpoint_of(graph: ModelGraph) -> Variable | None:
    """The only discrete unknown, if it is a scalar that is only ever compared with one array.

    Then each step of it moves a few rows to the other side, so that near values fit about alike.
    An index, a period or a window may instead fit at one value and at none beside it.
    """
    discrete = [variable for variable in graph.free if variable.discrete]
    if len(discrete) != 1 or (variable := discrete[0]).symbol.ndim:
        return None
    return variable if len(series_of(graph, variable)) > 2 else None


def series_of(graph: ModelGraph, variable: Variable) -> Array:
    """The sorted, distinct times that it is compared with. Empty if it is used in any other way."""
    copies, times = {variable.symbol}, []
    for node in toposort(graph.density_inputs, blockers=graph.symbols):
        others = [x for x in node.inputs if x not in copies]
        if len(others) == len(node.inputs) or isinstance(node.op, Shape | Shape_i):
            continue
        if isinstance(node.op, DimShuffle):
            copies.add(node.outputs[0])
        elif isinstance(core_op(node.op), ps.LT | ps.LE | ps.GT | ps.GE):
            times += others
        else:
            return np.empty(0)
    if not times or not copies.isdisjoint(graph.density_inputs) or free_ancestors(graph, times):
        return np.empty(0)
    first, *rest = map(np.unique, graph.evaluator()(times))
    return first if all(np.array_equal(first, x) for x in rest) else np.empty(0)
