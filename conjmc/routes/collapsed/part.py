"""The `collapsed` route."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import Marginalised
from conjmc.graph.read.multimodality import is_regular
from conjmc.mcmc.importance import Estimate
from conjmc.mcmc.search.multistart import SearchResult
from conjmc.mcmc.search.tails import check_within_reach
from conjmc.mcmc.stream import Request, Stream
from conjmc.routes.collapsed import sampler
from conjmc.routes.collapsed.cost import require_affordable, require_no_mirror_images
from conjmc.routes.component import Component
from conjmc.routes.protocol import Part


@dataclass(frozen=True)
class CollapsedPart(Part):
    route = "collapsed"
    summary = "a sampler runs on what is not conjugate, and the rest is drawn exactly"

    component: Component
    marginalised: Marginalised

    @classmethod
    def match(cls, component: Component) -> Self | None:
        marginalised = component.marginalised()
        has_failed = component.suits_quadrature() and component.context.demanded != cls.route
        # With one mode and nothing integrated out, what quadrature failed on is for later routes.
        is_taken = marginalised.is_continuous and (
            not has_failed or marginalised.integrated or component.modes(marginalised)[0].several
        )
        if not is_taken:
            return None
        if (part := cls(component, marginalised)).is_screened:
            require_no_mirror_images(marginalised)
            require_affordable(marginalised)
        return part

    @property
    def is_screened(self) -> bool:
        """Whether the search for modes is so long that it must first be shown to be worthwhile."""
        context = self.component.context
        return (
            context.is_for_draws
            and context.demanded != self.route
            and self.marginalised.dimension > limits.MAX_UNSCREENED
            and not is_regular(self.marginalised.graph)
        )

    @property
    def found(self) -> SearchResult:
        return self.component.modes(self.marginalised, self.screen if self.is_screened else None)[0]

    def screen(self, found: SearchResult) -> None:
        """Sees the first modes, and may refuse before the search gets expensive."""
        sampler.screen(self.marginalised, self.component.context.search_rng, found)

    def check(self) -> None:
        check_within_reach(self.marginalised.cases[0].marginal, self.found.modes[0])

    def describe(self, name: str) -> str:
        if name in self.integrated:
            return self.marginalised.describe(name)
        return "MCMC."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        return sampler.start(self.marginalised, self.found, request, rng)

    def log_evidence(self, rng: np.random.Generator) -> Estimate:
        return sampler.log_evidence(self.marginalised, self.found, rng)

    @property
    def integrated(self) -> Set[str]:
        return self.marginalised.integrated
