"""Takes a regression from quadrature, which would pass over its rows ten times as often or more."""

import contextlib
from dataclasses import dataclass
from typing import Self

from conjmc import limits
from conjmc.errors import Refused
from conjmc.graph.read.multimodality import PEAKED
from conjmc.routes.component import Component
from conjmc.routes.nearly_conjugate.part import NearlyConjugatePart


@dataclass(frozen=True)
class ManyRowsPart(NearlyConjugatePart):
    """Only for draws: a `Posterior` needs the grid. What fails here is still left to quadrature."""

    @classmethod
    def match(cls, component: Component) -> Self | None:
        if component.context.is_for_draws and component.context.demanded is None:
            with contextlib.suppress(Refused):
                found = component.marginalised()
                is_plain = found.is_continuous and not found.integrated
                is_slow = found.cases[0].marginal.work > limits.MAX_QUADRATURE_WORK_FOR_DRAWS
                # Kinks take a grid in three dimensions to its limit of nodes.
                is_slow |= found.dimension > 2 and any(
                    v.label in PEAKED for v in component.graph.observed
                )
                if is_plain and is_slow and component.suits_quadrature():
                    return super().match(component)
        return None
