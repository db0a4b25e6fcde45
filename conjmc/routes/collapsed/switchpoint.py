"""The `collapsed` route of a switchpoint whose values are too many to enumerate."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import marginalise, unmarginalised
from conjmc.errors import Kind, Refused, numerical_refusal
from conjmc.graph.read.supports import finite_support
from conjmc.graph.read.switchpoints import series_of, switchpoint_of
from conjmc.mcmc.proposal import Adapted
from conjmc.mcmc.search.multistart import SearchResult
from conjmc.mcmc.stream import Request, Stream
from conjmc.numerics.arrays import Array
from conjmc.routes.collapsed import sampler
from conjmc.routes.collapsed.part import CollapsedPart
from conjmc.routes.component import Component

_TWO_A_SIDE = 5  # unknowns, with the switchpoint
_CLEAR = 15.0  # a fall in log density
_STARTS = 256  # to choose from, once the number of chains is known


@dataclass(frozen=True)
class SwitchpointPart(CollapsedPart):
    """Proposes the switchpoint as one more coordinate. It takes what quadrature has left."""

    summary = "a sampler proposes the switchpoint and the other unknowns at once"

    @classmethod
    def match(cls, component: Component) -> Self | None:
        return None if _comes_first(component) else cls.of(component)

    @classmethod
    def of(cls, component: Component) -> Self | None:
        graph = component.graph
        if (switch := switchpoint_of(graph)) and (values := finite_support(graph, switch)):
            _require_even(switch.name, values, series_of(graph, switch))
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
        return cls.of(component) if _comes_first(component) else None

    @property
    def is_screened(self) -> bool:
        return self.component.context.demanded is None

    def screen(self, found: SearchResult) -> None:
        """Leave a switchpoint that may be at an end of the series to enumeration, if it can be.

        A side with a row or two makes a funnel of its location and scale, which chains stick in.
        """
        marginal, mode = self.marginalised.cases[0].marginal, found.modes[0]
        if marginal.dimension > limits.MAX_UNSCREENED:
            super().screen(found)
        [axis] = [x for x in marginal.coordinates.axes if x.variable.discrete]
        points = np.tile(mode.centre, (3, 1))
        points[:2, axis.span.start] = axis.transform.centres(np.array([-np.inf, np.inf]))
        state = marginal.at(points)
        *at_ends, at_mode = state.log_density - state.log_jacobian
        if (
            marginal.dimension >= _TWO_A_SIDE
            and max(at_ends) > at_mode - _CLEAR
            and _can_enumerate(self.component)
        ):
            raise numerical_refusal([axis.variable.name], "{} may lie at an end of its range")


def _require_even(name: str, values: range, times: Array) -> None:
    """The density is level between two times, so no slope leads to a peak in a burst of rows."""
    first, last = values.start - 1, values.stop - 1
    cuts = np.floor(times[~np.isnan(times)].astype(float)).clip(first, last)
    gaps = np.diff(np.union1d(cuts, [first, last]))
    # A short gap at an end is only how the range was written.
    if (ratio := gaps.max() / gaps[1:-1].min(initial=np.inf)) > limits.MAX_GAP_RATIO:
        raise Refused(
            [name],
            f"The longest gap between the times that `{name}` is compared with is {ratio:,.0f} "
            f"times the shortest, which may hide a narrow peak, and the limit is "
            f"{limits.MAX_GAP_RATIO} times",
            kind=Kind.UNSUPPORTED,
        )


def _can_enumerate(component: Component) -> bool:
    try:
        component.marginalised()
    except Refused:
        return False
    return True


def _comes_first(component: Component) -> bool:
    """Whether the sampler is asked for, or only draws are, which enumeration is slow to give."""
    graph, context = component.graph, component.context
    if context.demanded or not context.is_for_draws:
        return context.demanded == SwitchpointPart.route
    if not (switch := switchpoint_of(graph)) or not (values := finite_support(graph, switch)):
        return False
    if limits.MAX_QUADRATURES_FOR_DRAWS < len(values) <= limits.MAX_CLOSED_FORMS_FOR_DRAWS:
        given = graph.observing({switch.name: np.array(values[len(values) // 2])})
        with contextlib.suppress(Refused, ValueError):  # the data may rule this value out
            return marginalise(given, context.shapes).dimension > 0
    return len(values) > limits.MAX_QUADRATURES_FOR_DRAWS
