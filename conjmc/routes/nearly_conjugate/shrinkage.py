"""Takes a lasso from the collapsed sampler, which would propose all its coefficients at once."""

import contextlib
from dataclasses import dataclass
from typing import Self

from conjmc import limits
from conjmc.eliminate.remainder import all_shapes
from conjmc.errors import Refused
from conjmc.graph.read.multimodality import is_regular
from conjmc.routes.component import Component
from conjmc.routes.nearly_conjugate.part import NearlyConjugatePart
from conjmc.routes.nearly_conjugate.read import model

_PRIORS = ("Laplace", "Logistic", "Gumbel")


@dataclass(frozen=True)
class ShrinkagePart(NearlyConjugatePart):
    """A linear model with Normal noise, many of whose coefficients have light-tailed other priors.

    Heavy tails are left to the collapsed sampler, which searches harder for modes.
    """

    @classmethod
    def match(cls, component: Component) -> Self | None:
        graph, context = component.graph, component.context
        if not context.is_for_draws or context.demanded is not None:
            return None
        with contextlib.suppress(Refused):
            found = component.marginalised()
            shrunk = {v.name for v in graph.free if v.label in _PRIORS} & found.remainder
            is_large = shrunk and found.dimension >= limits.MIN_GUIDED_COEFFICIENTS
            if not (is_large and model.is_candidate(graph) and is_regular(graph)):
                return None
            shapes = all_shapes(graph, context.shapes)
            roles = model.field_of(graph, shapes)
            if roles is None or model.has_link(graph, roles.field):
                return None
            if roles.size(roles.field & shrunk) < limits.MIN_GUIDED_COEFFICIENTS:
                return None
            # An exact fit is the neck of a funnel, which would pass for a rival mode.
            if sum(graph.observed_value(v).size for v in graph.observed) <= roles.size(roles.field):
                return None
            joint = model.read(graph, shapes, roles)
            return cls(component, roles.field, joint) if joint else None
        return None
