"""The `mcmc` route."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc.mcmc.memory import fitted_to_memory
from conjmc.mcmc.stream import Request, Stream
from conjmc.routes.component import Component
from conjmc.routes.protocol import Part
from conjmc.routes.pymc.fallback import sample_some, started_apart


@dataclass(frozen=True)
class PyMCPart(Part):
    route = "mcmc"
    summary = "PyMC samples this model"
    is_joint = True

    component: Component

    @classmethod
    def match(cls, component: Component) -> Self | None:
        return cls(component) if component.names else None

    def check(self) -> None:
        """PyMC's density is the one that the others are held to."""

    def describe(self, name: str) -> str:
        return "sampled by PyMC."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        """One chunk, which is made at once. After an interrupt it has fewer chains or draws."""
        context, sizes = self.component.context, request.sizes
        free = [variable for variable in context.whole.free if variable.name in self.names]
        kept = [variable for variable in free if variable.name in request.needed]
        kept = kept or [min(free, key=lambda variable: sizes[variable.name])]
        options = fitted_to_memory(
            request.options, sizes, (v.name for v in kept), (v.name for v in free)
        )
        rivals = [modes for modes in context.rivals if modes[0].keys() <= self.names]
        options = started_apart(options, rivals, request.chains)
        options["random_seed"] = rng.integers(2**30)
        chunk, tuning_steps = sample_some(request.names.model, self.component, kept, options)
        return Stream(iter([chunk]), tuning_steps=tuning_steps)
