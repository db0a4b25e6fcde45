"""Recognises a switchpoint: an integer that does nothing but cut one series in two."""

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape, Shape_i

from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable


def switchpoint_of(graph: ModelGraph) -> Variable | None:
    """The only discrete unknown, if it is a scalar that is only ever compared with one array.

    Then each step of it moves a few rows to the other side, so that near values fit about alike.
    An index, a period or a window may instead fit at one value and at none beside it.
    """
    discrete = [variable for variable in graph.free if variable.discrete]
    if len(discrete) != 1 or (variable := discrete[0]).symbol.ndim:
        return None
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
            return None
    if not times or not copies.isdisjoint(graph.density_inputs) or free_ancestors(graph, times):
        return None
    first, *rest = map(np.unique, graph.evaluator()(times))
    is_one_series = len(first) > 2 and all(np.array_equal(first, x) for x in rest)
    return variable if is_one_series else None
