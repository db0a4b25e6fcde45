"""Replaces each observed hurdle by its two halves, which may then be solved apart."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt

from conjmc.eliminate import guard, inputs
from conjmc.eliminate.elimination import naming
from conjmc.errors import Refused
from conjmc.families.support import check_support
from conjmc.graph.density.normalised import repeats_data
from conjmc.graph.density.variable import Density
from conjmc.graph.evaluate.interpreter import evaluator
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read import hurdles
from conjmc.numerics.arrays import Array


def split_hurdles(graph: ModelGraph) -> ModelGraph:
    """A model with the same density. A hurdle that cannot be split stays, for PyMC's formula."""
    variables, observations = dict[str, Variable](), dict(graph.observations)
    for variable in graph.variables.values():
        halves = []
        is_new_data = variable.observed and variable.name not in graph.carried.observed
        if is_new_data and hurdles.is_hurdle(variable):
            with contextlib.suppress(Refused), naming(variable):
                halves = _halves(graph, variable)
        variables |= {v.name: v for v in halves or [variable]}
        observations |= {half.symbol: half.value for half in halves}
    if len(observations) == len(graph.observations):
        return graph
    return dataclasses.replace(graph, variables=variables, observations=observations)


def _halves(graph: ModelGraph, variable: Variable) -> list[Variable]:
    y = graph.observed_value(variable)
    if not y.size or not _fits(graph, variable, y):
        return []
    inputs.check_uncast(graph, variable)
    check_support(variable.kind, y, {})
    gate, positive = hurdles.halves(graph, variable)
    if gate.name in graph.variables or gate.name in graph.potentials:
        return []
    halves = [dataclasses.replace(gate, value=pt.constant((y != 0).astype(np.int64)))]
    if y.any():
        halves.append(hurdles.on_rows(graph, positive, y))
    return halves if _same_density(graph, variable, halves, y) else []


def _fits(graph: ModelGraph, variable: Variable, y: Array) -> bool:
    """Whether its shape is that of the data, which PyMC would otherwise repeat."""
    [size] = graph.evaluator()([variable.size])
    declared = () if size is None else tuple(size)
    same = math.prod(np.broadcast_shapes(declared, y.shape)) == y.size
    return same and y.ndim == variable.symbol.ndim and not repeats_data(variable)


def _same_density(
    graph: ModelGraph, variable: Variable, halves: Sequence[Variable], y: Array
) -> bool:
    """Whether the halves give PyMC's density of the whole, with other parameters on each row.

    The guard then holds each half's plan to PyMC's density of that half.
    """
    rng, known = np.random.default_rng(0), dict(graph.data)
    for symbol in variable.parameters.values():
        lengths = zip(symbol.type.broadcastable[::-1], y.shape[::-1], strict=False)
        known[symbol] = rng.uniform(0.2, 0.8, [1 if one else n for one, n in lengths][::-1])
    evaluate = evaluator(known, graph.observations)
    (whole, size), *parts = (
        Density(v, graph).total(evaluate([v.value])[0], evaluate) for v in (variable, *halves)
    )
    return guard.agrees(whole - sum(log_density for log_density, _ in parts), size)
