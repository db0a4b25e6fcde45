"""The `collapsed` route."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc.eliminate.remainder import Marginalised
from conjmc.mcmc.importance import Estimate
from conjmc.mcmc.search.multistart import SearchResult
from conjmc.mcmc.search.tails import check_within_reach
from conjmc.mcmc.stream import Request, Stream
from conjmc.routes.collapsed import sampler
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
        return cls(component, marginalised) if is_taken else None

    @property
    def found(self) -> SearchResult:
        return self.component.modes(self.marginalised)[0]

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
