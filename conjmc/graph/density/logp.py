"""PyMC's log densities as graphs that can be run without compiling."""

import pymc as pm
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph

from conjmc.graph.evaluate.stable import rewritten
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
    """The sum of `own_logp`."""
    term, aliases = own_logp(graph, variable)
    return term.sum(), aliases


def own_logp(graph: ModelGraph, variable: Variable) -> tuple[Symbol, Aliases]:
    """The elementwise log density at the variable's own value, and the aliases that it needs."""
    source = variable.symbol if variable.value is None else variable.value
    value = source.type()
    term, aliases = logp_of(graph, variable, value)
    return term, {value: source, **aliases}


def runnable(graph: ModelGraph, terms: list[Symbol]) -> tuple[list[Symbol], Aliases]:
    """Rid log densities of the component distributions whose shapes they take, if any.

    Also returns the aliases of the result.
    """
    if not graph.random_nodes(terms):
        return terms, {}
    terms, aliases = _with_stand_ins(terms, graph.symbols)
    terms = rewrite_graph(terms, include=("ShapeOpt", "canonicalize", "stabilize"), clone=True)
    return terms, aliases


def as_compiled(graph: ModelGraph, terms: list[Symbol]) -> tuple[list[Symbol], Aliases]:
    """The terms after all the rewrites that can change a result, and the aliases that they need."""
    terms, aliases = _with_stand_ins(terms, graph.symbols.union(graph.data))
    return rewritten(terms), aliases


def _with_stand_ins(
    outputs: list[Symbol], symbols: frozenset[Symbol]
) -> tuple[list[Symbol], Aliases]:
    pseudo_rows = {symbol: symbol.type() for symbol in symbols}
    outputs = graph_replace(outputs, pseudo_rows, strict=False)
    return outputs, {pseudo_data: symbol for symbol, pseudo_data in pseudo_rows.items()}
