"""PyMC's log densities as graphs that can be run without compiling."""

import dataclasses
from collections.abc import Set

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from conjmc.graph.evaluate.stable import rewritten
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Symbol
from conjmc.numerics.collector import collector_paused

type Aliases = dict[Symbol, Symbol]

_WORTH_POOLING = 0.8  # of the observations may be left


@collector_paused()
def logp_of(graph: ModelGraph, variable: Variable, value: Symbol) -> tuple[Symbol, Aliases]:
    """The elementwise log density at `value`, and the aliases that it needs."""
    distributed, aliases = variable.distributed, dict[Symbol, Symbol]()
    if variable.distribution is None:
        # PyMC rewrites a composite distribution, and would make random copies of its parents.
        others = graph.symbols - {variable.symbol}
        [distributed], aliases = _with_placeholders([distributed], others)
    [term], more = runnable(graph, [pm.logp(distributed, value, warn_rvs=False)])
    return term, aliases | more


def total_logp(graph: ModelGraph, variable: Variable) -> tuple[Symbol, Aliases]:
    """The sum of `own_logp`."""
    term, aliases = own_logp(graph, variable)
    return term.sum(), aliases


def pooled_logp(graph: ModelGraph, variable: Variable) -> tuple[Symbol, Aliases]:
    """`total_logp`, with one term for tied observations if they all have the same parameters."""
    if (
        variable.value is not None
        and variable.distribution
        and not (variable.obstacle or variable.support_ndim)
        and isinstance(variable.op, RandomVariable)
        and all(all(x.type.broadcastable) for x in variable.parameters.values())
        and graph.symbols.isdisjoint(ancestors([variable.value]))
    ):
        values, counts = np.unique(graph.observed_value(variable), return_counts=True)
        if len(values) < _WORTH_POOLING * counts.sum():
            shape = len(values), *(1,) * (variable.symbol.ndim - 1)
            rng = variable.op.rng_param(variable.node)
            node = variable.op.make_node(rng, shape, *variable.parameters.values())
            value = node.default_output().type()
            term, aliases = logp_of(graph, dataclasses.replace(variable, node=node), value)
            aliases[value] = pt.constant(values.reshape(shape), dtype=value.dtype)
            return (term * counts.reshape(shape)).sum(), aliases
    return total_logp(graph, variable)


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
    terms, aliases = _with_placeholders(terms, graph.symbols)
    terms = rewrite_graph(terms, include=("ShapeOpt", "canonicalize", "stabilize"), clone=True)
    return terms, aliases


def as_compiled(graph: ModelGraph, terms: list[Symbol]) -> tuple[list[Symbol], Aliases]:
    """The terms after all the rewrites that can change a result, and the aliases that they need."""
    terms, aliases = _with_placeholders(terms, graph.symbols.union(graph.data))
    return rewritten(terms), aliases


def _with_placeholders(outputs: list[Symbol], symbols: Set[Symbol]) -> tuple[list[Symbol], Aliases]:
    placeholders = {symbol: symbol.type() for symbol in symbols}
    outputs = graph_replace(outputs, placeholders, strict=False)
    return outputs, {placeholder: symbol for symbol, placeholder in placeholders.items()}
