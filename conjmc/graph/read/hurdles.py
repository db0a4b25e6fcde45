"""A hurdle as two variables: a Bernoulli on y > 0, and the positive part on those rows."""

import dataclasses
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor.random import basic

from conjmc.graph.density.transforms import is_positive
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.distributions import distribution_of
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.evaluate.rearrange import IDENTITIES, moved_inputs
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.ops.hurdle import HurdleRV
from conjmc.graph.read.rebuild import at_rows, with_node
from conjmc.graph.walk import Symbol

_ALWAYS_POSITIVE = (ps.Abs, ps.Exp, ps.Sigmoid, ps.Softplus, ps.Sqr)
_KEEPING_SIGN = (ps.Add, ps.Mul, ps.TrueDiv, ps.Reciprocal, ps.Sqrt, ps.Sign, *IDENTITIES)


def is_hurdle(variable: Variable) -> bool:
    return isinstance(variable.op, HurdleRV)


def halves(graph: ModelGraph, variable: Variable) -> tuple[Variable, Variable]:
    """The Bernoulli and the positive part, both on all rows. The second has 1 in place of 0.

    Counts are truncated at 0, so their positive part is a hurdle that is always passed.
    """
    op, y = variable.op, variable.value
    psi, *parameters = variable.parameters.values()
    values = (None, None)
    if y is not None:
        values = pt.neq(y, 0).astype("int64"), pt.switch(pt.eq(y, 0), pt.ones_like(y), y)
    gate = _half(graph, variable, basic.bernoulli, [psi], values[0])
    op, parameters = (op, [1.0, *parameters]) if variable.discrete else (op.positive, parameters)
    positive = _half(graph, variable, op, parameters, values[1])
    return dataclasses.replace(gate, name=f"{variable.name} > 0", label="Bernoulli"), positive


def on_rows(graph: ModelGraph, positive: Variable, y: Any) -> Variable:
    """The positive part on the rows where the observations `y` are not 0."""
    y, parameters = np.atleast_1d(y), dict(positive.parameters)
    if not y.all():
        # PyMC gives no mass to parameters that are invalid on any row, even one that is 0.
        for name, limit in doubtful_limits(graph, positive):
            parameters[name] = pt.switch(pt.all(limit > 0), parameters[name], -1)
    rows = y.nonzero()
    picked = at_rows(parameters.values(), y.shape, rows)
    return _half(graph, positive, positive.op, picked, pt.constant(y[rows]))


def doubtful_limits(graph: ModelGraph, positive: Variable) -> list[tuple[str, Symbol]]:
    """What must be above 0 for each parameter to be valid, but may be so on some rows only."""
    limits = [(name, x) for name, x in positive.parameters.items() if name != "psi"]
    limits = [(name, x) for name, x in limits if (positive.kind, name) != ("LogNormal", "mu")]
    limits += [(name, 1 - x) for name, x in limits if name == "p"]
    return [
        (name, x) for name, x in limits if not (all(x.type.broadcastable) or _is_positive(graph, x))
    ]


def _half(
    graph: ModelGraph, whole: Variable, op: Any, parameters: list[Any], value: Symbol
) -> Variable:
    assert whole.node is not None
    node = op.make_node(whole.node.inputs[0], None, *parameters)
    return dataclasses.replace(
        with_node(whole, node, value),
        distribution=distribution_of(op),
        parents=frozenset(free_ancestors(graph, node.inputs)),
    )


def _is_positive(graph: ModelGraph, symbol: Symbol) -> bool:
    """Whether its ops show it to be above 0 wherever the priors have mass."""
    pending, free = [symbol], {variable.symbol for variable in graph.free}
    while pending:
        symbol = pending.pop()
        is_data = not free_ancestors(graph, [symbol])
        if is_data or symbol in free:
            try:
                holds = (
                    np.all(graph.evaluator()([symbol])[0] > 0) if is_data else is_positive(symbol)
                )
            except NotImplementedError:
                holds = is_data  # the rows of a batch, which are checked when they come
            if not holds:
                return False
            continue
        node, op = symbol.owner, core_op(symbol.owner.op)
        if moved := moved_inputs(node):
            pending += [node.inputs[i] for i in moved]
        elif isinstance(op, ps.Pow) or (isinstance(op, ps.Cast) and symbol.dtype[0] == "f"):
            pending.append(node.inputs[0])
        elif isinstance(op, _KEEPING_SIGN):
            pending += node.inputs
        elif not isinstance(op, _ALWAYS_POSITIVE):
            return False
    return True
