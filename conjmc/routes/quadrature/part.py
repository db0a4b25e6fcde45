"""The `quadrature` route."""

import functools
from collections.abc import Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc.eliminate.causes import having
from conjmc.eliminate.remainder import Marginalised
from conjmc.errors import Kind, Refused
from conjmc.mcmc.importance import Estimate
from conjmc.mcmc.stream import Request, Stream
from conjmc.routes.component import Component
from conjmc.routes.protocol import Part
from conjmc.routes.quadrature import rejection
from conjmc.routes.quadrature.integration import Quadrature, integrate

_SAMPLERS = ("collapsed", "nearly_conjugate")  # that a user may ask for in its place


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
        if not component.suits_quadrature():
            reason = (
                f"{having(marginalised.remainder)} {marginalised.dimension} unknowns with no "
                f"closed form, and the limit for quadrature is {component.quadrature_limit}"
            )
            raise Refused(marginalised.remainder, reason, kind=Kind.TOO_MANY_UNKNOWNS)
        is_passed_over = component.context.demanded in _SAMPLERS and marginalised.is_continuous
        return None if is_passed_over else cls(component, marginalised)

    @functools.cached_property
    def quadrature(self) -> Quadrature:
        return integrate(self.marginalised, self.component.modes(self.marginalised))

    def check(self) -> None:
        _ = self.quadrature

    def describe(self, name: str) -> str:
        if name in self.integrated:
            return self.marginalised.describe(name)
        return "enumeration." if self.component.graph.variables[name].discrete else "quadrature."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        return Stream(rejection.stream(self.quadrature, request, rng))

    def log_evidence(self, rng: np.random.Generator) -> Estimate:
        return Estimate(self.quadrature.log_evidence, self.quadrature.error)

    @property
    def integrated(self) -> Set[str]:
        return self.marginalised.integrated
