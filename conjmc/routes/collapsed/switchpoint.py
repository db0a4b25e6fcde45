"""The `collapsed` route of a switchpoint whose values are too many to enumerate."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import marginalise, unmarginalised
from conjmc.errors import Refused, numerical_refusal
from conjmc.graph.read.supports import finite_support
from conjmc.graph.read.switchpoints import switchpoint_of
from conjmc.mcmc.stream import Request, Stream
from conjmc.routes.collapsed import sampler
from conjmc.routes.collapsed.part import CollapsedPart
from conjmc.routes.collapsed.proposal import Adapted
from conjmc.routes.component import Component

_STARTS = 256  # to choose from, once the number of chains is known


@dataclass(frozen=True)
class SwitchpointPart(CollapsedPart):
    """Proposes the switchpoint as one more coordinate. It takes what quadrature has left."""

    summary = "a sampler proposes the switchpoint and the other unknowns at once"

    @classmethod
    def match(cls, component: Component) -> Self | None:
        graph = component.graph
        if (switch := switchpoint_of(graph)) and finite_support(graph, switch):
            whole = unmarginalised(graph, component.context.shapes, dequantise=True)
            return cls(component, whole) if whole else None
        return None

    def check(self) -> None:
        """The proposal is fitted here, so that enumeration can still take over if none fits."""
        super().check()
        if self.component.context.rng is not None:
            _ = self._proposal

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        fit = replace(self._proposal, starts=rng.choice(self._proposal.starts, request.chains))
        return sampler.run(self.marginalised, [fit], request, rng)

    @functools.cached_property
    def _proposal(self) -> Adapted:
        whole, context = self.marginalised, self.component.context
        if not self.found.settled:
            reason = "Independent searches found different modes of {}"
            raise numerical_refusal(whole.remainder, reason)
        return sampler.adapted(whole, self.found, _STARTS, context.search_rng)


@dataclass(frozen=True)
class LongSwitchpointPart(SwitchpointPart):
    """Comes before quadrature where that would be the slower, unless a `Posterior` is wanted."""

    @classmethod
    def match(cls, component: Component) -> Self | None:
        context = component.context
        is_wanted = context.demanded == cls.route or (
            context.is_for_draws and context.demanded is None and _is_slow_to_enumerate(component)
        )
        return super().match(component) if is_wanted else None


def _is_slow_to_enumerate(component: Component) -> bool:
    graph = component.graph
    if not (switch := switchpoint_of(graph)) or not (values := finite_support(graph, switch)):
        return False
    if limits.MAX_QUADRATURES_FOR_DRAWS < len(values) <= limits.MAX_CLOSED_FORMS_FOR_DRAWS:
        given = graph.observing({switch.name: np.array(values[len(values) // 2])})
        with contextlib.suppress(Refused, ValueError):  # the data may rule this value out
            return marginalise(given, component.context.shapes).dimension > 0
    return len(values) > limits.MAX_QUADRATURES_FOR_DRAWS
