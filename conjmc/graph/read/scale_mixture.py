"""Writes Student-t observations as normal ones, each with a precision of its own."""

import dataclasses
from collections.abc import Sequence

import pymc as pm
import pytensor.tensor as pt

from conjmc.graph.dependence import free_ancestors
from conjmc.graph.distributions import FLAT, distribution_of
from conjmc.graph.model import ModelGraph, Variable


def given_scales(graph: ModelGraph, heavy: Sequence[Variable]) -> tuple[ModelGraph, list[str]]:
    """The model given the standard deviation of each `heavy` observation, and the names of those.

    They are free variables with no density, after all others. What only the scale and the degrees
    of freedom depended on is left in, with nothing below it.
    """
    scales, normals = {}, {}
    for variable in heavy:
        shape, mu = graph.observed_value(variable).shape, variable.parameters["mu"]
        name, symbol = f"scales of {variable.name}", pt.tensor(dtype="float64", shape=shape)
        axes = tuple(range(len(shape)))
        scales[name] = Variable(name, symbol, None, FLAT, "scales", None, None, axes)
        node = pm.Normal.dist(mu, symbol).owner
        normals[variable.name] = dataclasses.replace(
            variable,
            node=node,
            distribution=distribution_of(node.op),
            size=node.op.size_param(node),
            parents=frozenset([name, *free_ancestors(graph, [mu])]),
        )
    free = {variable.name: variable for variable in graph.free}
    variables = free | scales | dict(graph.variables) | normals
    return dataclasses.replace(graph, variables=variables), list(scales)
