"""The `collapsed` route of a small model with nothing to integrate out."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass
from typing import Self

from conjmc import limits
from conjmc.eliminate.heavy_tails import subset_fits
from conjmc.eliminate.remainder import Marginalised, unmarginalised
from conjmc.errors import Kind, Refused, quoted
from conjmc.mcmc.search.multistart import SearchResult
from conjmc.routes.collapsed import sampler
from conjmc.routes.collapsed.part import CollapsedPart
from conjmc.routes.component import Component

_SCREENED = 12  # unknowns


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
            _require_affordable(whole)
        return cls(component, dataclasses.replace(whole, guess=subset_fits(graph, shapes)))

    @property
    def found(self) -> SearchResult:
        """A search in many dimensions is expensive, so it stops early if no proposal will fit."""
        whole, rng = self.marginalised, self.component.context.search_rng
        screen = functools.partial(sampler.screen, whole, rng)
        return self.component.modes(whole, screen if whole.dimension > _SCREENED else None)[0]


def _require_affordable(whole: Marginalised) -> None:
    """NUTS has gradients, so with many rows and many unknowns it is the quicker."""
    marginal = whole.cases[0].marginal
    evaluations = limits.SMALL_EVALUATIONS + limits.SMALL_EVALUATIONS_PER_PAIR * whole.dimension**2
    work = evaluations * (marginal.work + limits.LOOP_WORK * marginal.loops)
    times = work / (limits.NUTS_START_WORK + limits.NUTS_EVALUATIONS * marginal.work)
    if times > limits.INDEPENDENCE_GAIN:
        raise Refused(
            whole.remainder,
            f"Proposing the {whole.dimension} unknowns of {quoted(whole.remainder)} at once would "
            f"take about {times:,.1f} times the work of NUTS on this much data, and the limit is "
            f"{limits.INDEPENDENCE_GAIN} times",
            kind=Kind.TOO_EXPENSIVE,
        )
