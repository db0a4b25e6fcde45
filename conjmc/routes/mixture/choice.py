"""Decides whether a component with labels is better left to the routes that follow."""

import contextlib
import math

from conjmc.eliminate.causes import is_gaussian
from conjmc.eliminate.remainder import all_shapes
from conjmc.errors import Refused
from conjmc.graph.model import ModelGraph
from conjmc.routes.component import Component
from conjmc.routes.mixture.read.labels import has_labels
from conjmc.routes.nearly_conjugate.read.model import is_candidate

_MOST_ENUMERATED = 4  # labels


def suits(component: Component, route: str) -> bool:
    """Quadrature takes what it can, but for the draws of labels that are slow to enumerate."""
    graph, context = component.graph, component.context
    if not has_labels(graph):
        return False
    if context.demanded is not None:
        return context.demanded in (route, "mixture")
    if _is_regression(graph):
        return False
    shapes = all_shapes(graph, context.shapes)
    labels = sum(math.prod(shapes[v.name]) for v in graph.free if v.discrete)
    with contextlib.suppress(Refused):
        return (
            labels > _MOST_ENUMERATED and context.is_for_draws
        ) or not component.suits_quadrature()
    return True


def was_left_to_quadrature(component: Component) -> bool:
    graph = component.graph
    is_open = component.context.demanded is None and has_labels(graph) and not _is_regression(graph)
    return is_open and not suits(component, "mixture")


def _is_regression(graph: ModelGraph) -> bool:
    """Such as a zero-inflated one."""
    return is_candidate(graph) and any(map(is_gaussian, graph.free))
