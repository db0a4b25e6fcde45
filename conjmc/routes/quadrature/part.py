"""The `quadrature` route."""

import functools
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc.eliminate.remainder import Marginalised
from conjmc.errors import Refusal
from conjmc.mcmc.stream import Request, Stream
from conjmc.routes.component import Component
from conjmc.routes.protocol import Part
from conjmc.routes.quadrature import rejection
from conjmc.routes.quadrature.integration import Quadrature, integrate


@dataclass(frozen=True)
class QuadraturePart(Part):
    route = "quadrature"
    summary = "a few variables are integrated numerically, and the draws are independent"
    is_sampler = False

    component: Component
    marginalised: Marginalised

    @classmethod
    def match(cls, component: Component) -> Self | None:
        marginalised = component.marginalised()
        is_passed_over = component.context.demanded == "collapsed" and marginalised.is_continuous
        is_taken = component.suits_quadrature() and not is_passed_over
        return cls(component, marginalised) if is_taken else None

    @functools.cached_property
    def quadrature(self) -> Quadrature:
        return integrate(self.marginalised, self.component.modes())

    def check(self) -> None:
        _ = self.quadrature

    def describe(self, name: str) -> str:
        if name in self.integrated:
            return self.marginalised.describe(name)
        return "enumeration." if self.component.graph.variables[name].discrete else "quadrature."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        return Stream(rejection.stream(self.quadrature, request, rng))

    @property
    def refusals(self) -> Sequence[Refusal]:
        return self.marginalised.reasons

    @property
    def integrated(self) -> Set[str]:
        return self.marginalised.integrated
