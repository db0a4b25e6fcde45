"""The `collapsed` route of a small model with nothing to integrate out."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Self

from conjmc import limits
from conjmc.eliminate.heavy_tails import subset_fits
from conjmc.eliminate.remainder import unmarginalised
from conjmc.errors import Refused
from conjmc.routes.collapsed.cost import require_affordable, require_no_mirror_images
from conjmc.routes.collapsed.part import CollapsedPart
from conjmc.routes.component import Component


@dataclass(frozen=True)
class SmallPart(CollapsedPart):
    """Any continuous density of a few dozen unknowns, such as a growth curve's."""

    summary = "the model is small, so a sampler proposes all its unknowns at once"

    @classmethod
    def match(cls, component: Component) -> Self | None:
        graph, shapes = component.graph, component.context.shapes
        with contextlib.suppress(Refused):
            marginalised = component.marginalised()
            is_left = marginalised.is_continuous and not marginalised.integrated
            return cls(component, marginalised) if is_left else None
        if (whole := unmarginalised(graph, shapes)) is None:
            return None
        if component.context.demanded != cls.route:
            require_affordable(whole)
            if component.context.is_for_draws and whole.dimension > limits.MAX_UNSCREENED:
                require_no_mirror_images(whole)
        return cls(component, dataclasses.replace(whole, guess=subset_fits(graph, shapes)))

    @property
    def is_screened(self) -> bool:
        return self.marginalised.dimension > limits.MAX_UNSCREENED
