"""Finds the scales that are written in terms of several variables, such as `s * raw`.

The sampler takes the whole expression as its unknown, in the place of `raw`.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort
from pytensor.scalar import Add, Mul, TrueDiv
from pytensor.tensor.extra_ops import CumOp

from conjmc.forms import algebra
from conjmc.forms.algebra import Value
from conjmc.forms.base import Unsupported
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.evaluate.rearrange import IDENTITIES
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.rules import FormReader
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Shape


@dataclass(frozen=True)
class Recentred:
    """An expression that is one-to-one in a variable, given the `parents`, and has its shape.

    `inverse` maps the expression's value to the variable's, and has the Jacobian 1 / `stretch`.
    """

    symbol: Symbol
    inverse: Callable[[Symbol], Symbol] = lambda x: x
    stretch: Symbol | float = 1.0
    parents: frozenset[str] = frozenset()


def find_recentred(
    graph: ModelGraph, leaves: Mapping[str, Value], logged: Set[str], reader: FormReader
) -> dict[str, Recentred]:
    """Among the scales, which have these `leaves`. It changes the `reader`.

    The expression of a positive variable is positive too.
    """
    if not leaves:
        return {}
    ends = {name: Recentred(graph.variables[name].symbol) for name in leaves}
    found, frozen = dict[str, Recentred](), set[str]()
    users = (variable for name, variable in graph.variables.items() if name not in leaves)
    outputs = [x for variable in users for x in variable.parameters.values()]
    for node in toposort(outputs, graph.symbols):
        for name in [
            n for n in reversed(ends) if n not in frozen and ends[n].symbol in node.inputs
        ]:
            others = list(node.inputs)
            others.remove(ends[name].symbol)
            parents = free_ancestors(graph, others)
            if not parents <= leaves.keys() - {name}:
                continue
            try:
                longer = _extended(ends[name], node, others, parents, name, name in logged)
                _check_operands(reader(others), leaves[name].shape, name not in logged)
            except Unsupported:
                continue
            ends[name] = longer
            frozen |= parents  # or else two expressions could each depend on the other
            if ends[name].parents:
                found[name] = ends[name]
                reader.define(ends[name].symbol, leaves[name])
            break
    return found


def _check_operands(operands: Sequence[Value], shape: Shape, is_positive: bool) -> None:
    if np.broadcast_shapes(shape, *map(algebra.shape_of, operands)) != shape:
        raise Unsupported
    for operand in operands:
        if is_positive and not np.all(algebra.as_monomial(operand).as_product()[0] > 0):
            raise Unsupported


def _extended(
    inner: Recentred, node: Node, others: list[Symbol], parents: set[str], name: str, is_real: bool
) -> Recentred:
    op, symbol, known = core_op(node.op), node.outputs[0], inner.parents | parents
    if isinstance(op, IDENTITIES):
        return Recentred(symbol, inner.inverse, inner.stretch, known)
    if type(op) is Mul or (type(op) is TrueDiv and node.inputs[0] is inner.symbol):
        factor = pt.mul(*others) if type(op) is Mul else 1 / others[0].astype("float64")
        return Recentred(symbol, lambda x: inner.inverse(x / factor), inner.stretch * factor, known)
    if type(op) is Add and is_real:
        return Recentred(symbol, lambda x: inner.inverse(x - pt.add(*others)), inner.stretch, known)
    if type(op) is CumOp and op.mode == "add" and symbol.ndim == inner.symbol.ndim == 1:

        def inverse(x: Symbol) -> Symbol:
            return inner.inverse(pt.concatenate([x[:1], x[1:] - x[:-1]]))

        return Recentred(symbol, inverse, inner.stretch, known | {name})
    raise Unsupported
