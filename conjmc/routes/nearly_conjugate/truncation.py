"""Declines a TruncatedNormal whose mean may lie far past a bound, with a scale to match.

Along that ridge its density tends to an Exponential's. The ridge is bent, so no line from the mode
follows it, and short chains may never enter it.
"""

import numpy as np

from conjmc.graph.density.variable import Density
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array
from conjmc.routes.component import Point
from conjmc.routes.nearly_conjugate.guide import PoorGuide

_LEAST_LEAD = 50.0  # in log likelihood, which no prior's width makes up


def require_far_from_bounds(graph: ModelGraph, mode: Point) -> None:
    """At a distance d from the nearer bound, no Exponential has a density over 1 / d.

    Rows whose scale moves apart from the others' have a ridge of their own, so are judged alone.
    """
    evaluate = graph.evaluator(mode)
    for variable in graph.variables.values():
        if not (variable.observed and variable.label == "TruncatedNormal"):
            continue
        _, sigma, *bounds = variable.op.dist_params(variable.node)
        if free_ancestors(graph, [sigma]):
            y, (lower, upper) = graph.observed_value(variable), evaluate(bounds)
            fits = Density(variable, graph).terms(y, evaluate)
            leads = fits + np.log(np.minimum(y - lower, upper - y))
            groups = np.broadcast_to(_moving_together(graph, sigma, mode), leads.shape)
            if not np.all(np.bincount(groups.ravel(), leads.ravel()) > _LEAST_LEAD):
                raise PoorGuide("Data near a truncation may give {} a long bent ridge")


def _moving_together(graph: ModelGraph, scales: Symbol, point: Point) -> Array:
    """A number for each scale, shared by those that keep their ratios as the unknowns change."""
    rng = np.random.default_rng(0)
    nudged = {name: x * rng.uniform(0.99, 1, np.shape(x)) for name, x in point.items()}
    [before], [after] = (graph.evaluator(x)([scales]) for x in (point, nudged))
    return np.unique(np.round(after / before, 10), return_inverse=True)[1]
