"""The `gibbs` route of a model with Student-t noise."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc.errors import Refused
from conjmc.mcmc.stream import Request, Stream
from conjmc.routes.component import Component
from conjmc.routes.protocol import Part
from conjmc.routes.student_t import sampler
from conjmc.routes.student_t.mixture import ScaleMixture, read_mixture


@dataclass(frozen=True)
class StudentTPart(Part):
    route = "gibbs"
    summary = "blocks of variables are updated in turn, each given the others"

    component: Component
    mixture: ScaleMixture

    @classmethod
    def match(cls, component: Component) -> Self | None:
        with contextlib.suppress(Refused):
            component.marginalised()  # then the later routes do without the Gamma weights
            return None
        mixture = read_mixture(component.graph, component.context.shapes)
        return cls(component, mixture) if mixture else None

    @functools.cached_property
    def prepared(self) -> sampler.Prepared:
        return sampler.prepare(self.mixture)

    def check(self) -> None:
        _ = self.prepared

    def describe(self, name: str) -> str:
        if name in self.mixture.given.integrated:
            return "Normal, given the scales and a Gamma weight for each Student-t observation."
        return "Metropolis steps, with the coefficients or the Gamma weights integrated out."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        return sampler.start(self.prepared, request, rng)
