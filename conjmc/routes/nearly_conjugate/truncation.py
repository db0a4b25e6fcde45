"""Declines a TruncatedNormal whose mean may lie far past a bound, with a scale to match.

Along that ridge its density tends to an Exponential's. The ridge is bent, so no line from the mode
follows it, and short chains may never enter it.
"""

import numpy as np

from conjmc.graph.density.variable import Density
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph
from conjmc.routes.component import Point
from conjmc.routes.nearly_conjugate.guide import PoorGuide

_LEAST_LEAD = 50.0  # in log likelihood, which no prior's width makes up


def require_far_from_bounds(graph: ModelGraph, mode: Point) -> None:
    """At a distance d from the nearer bound, no Exponential has a density over 1 / d."""
    evaluate = graph.evaluator(mode)
    for variable in graph.variables.values():
        if not (variable.observed and variable.label == "TruncatedNormal"):
            continue
        _, sigma, *bounds = variable.op.dist_params(variable.node)
        if free_ancestors(graph, [sigma]):
            y, (lower, upper) = graph.observed_value(variable), evaluate(bounds)
            fit, _ = Density(variable, graph).total(y, evaluate)
            if not fit + np.log(np.minimum(y - lower, upper - y)).sum() > _LEAST_LEAD:
                raise PoorGuide("Data near a truncation may give {} a long bent ridge")
