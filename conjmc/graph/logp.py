"""PyMC's log densities as graphs that can be run without compiling."""

import pymc as pm
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import applys_between
from pytensor.scalar import Sigmoid
from pytensor.tensor.special import Softmax

from conjmc.graph.evaluate import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Symbol

type Aliases = dict[Symbol, Symbol]


def logp_of(graph: ModelGraph, variable: Variable, value: Symbol) -> tuple[Symbol, Aliases]:
    """The elementwise log density at `value`, and the aliases that it needs."""
    distributed, aliases = variable.distributed, dict[Symbol, Symbol]()
    if variable.distribution is None:
        # PyMC rewrites a composite distribution, and would make random copies of its parents.
        [distributed], aliases = _with_stand_ins([distributed], graph.symbols - {variable.symbol})
    [term], more = runnable(graph, [pm.logp(distributed, value, warn_rvs=False)])
    return term, aliases | more


def total_logp(graph: ModelGraph, variable: Variable) -> tuple[Symbol, Aliases]:
    """The summed log density at the variable's own value, and the aliases that it needs."""
    source = variable.symbol if variable.value is None else variable.value
    value = source.type()
    term, aliases = logp_of(graph, variable, value)
    return term.sum(), {value: source, **aliases}


def runnable(graph: ModelGraph, terms: list[Symbol]) -> tuple[list[Symbol], Aliases]:
    """Rewrite log densities as PyMC would before running them, if they need it.

    They do if they take the shape of a component distribution, or hold a sigmoid: unless it is
    rewritten, log(1 - sigmoid(x)) is -inf from x = 37 on. Also returns the aliases of the result.
    """
    ops = (core_op(node.op) for node in applys_between(graph.symbols, terms))
    if not (graph.random_ops(terms) or any(isinstance(op, Sigmoid | Softmax) for op in ops)):
        return terms, {}
    terms, aliases = _with_stand_ins(terms, graph.symbols)
    terms = rewrite_graph(terms, include=("ShapeOpt", "canonicalize", "stabilize"), clone=True)
    return terms, aliases


def _with_stand_ins(
    outputs: list[Symbol], symbols: frozenset[Symbol]
) -> tuple[list[Symbol], Aliases]:
    stand_ins = {symbol: symbol.type() for symbol in symbols}
    outputs = graph_replace(outputs, stand_ins, strict=False)
    return outputs, {stand_in: symbol for symbol, stand_in in stand_ins.items()}
