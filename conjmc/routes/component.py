"""A model's components, which share no free variable, and the analyses that routes share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import Marginalised, marginalise
from conjmc.eliminate.splitting import split_hurdles
from conjmc.errors import ImproperError, Refusal, Refused, numerical_refusal
from conjmc.families.priors import IMPROPER_PRIORS
from conjmc.graph.density import forward
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.multimodality import kinked
from conjmc.numerics.arrays import Array, Shape
from conjmc.numerics.linking import connected

if TYPE_CHECKING:
    from conjmc.mcmc.search.multistart import Screen, SearchResult

type Point = Mapping[str, Array]


@dataclass
class Context:
    """What all the components of a model share while it is planned.

    Attributes
    ----------
    whole, split
        The model as it was read, and with each hurdle in its two halves. Components are of `split`.
    components
        The names of each one's variables and Potentials. What no data depends on is in none.
    demanded
        The route that the user asked for, which decides where two could take a component.
    is_for_draws
        Whether only draws are wanted, so that a sampler may stand in for a slower quadrature.
    shapes
        Of the free variables, as far as routes have found them.
    rng, starts
        For the searches for modes. With no `rng` nothing will be sampled, so they may be brief.
    rivals
        For each component that has several modes of some weight, its variables at each.
    """

    whole: ModelGraph
    split: ModelGraph
    components: Sequence[Set[str]]
    demanded: str | None = None
    is_for_draws: bool = False
    shapes: dict[str, Shape] = field(default_factory=dict)
    rng: np.random.Generator | None = None
    starts: Sequence[Point] = ()
    rivals: list[Sequence[Point]] = field(default_factory=list)

    @classmethod
    def of(cls, graph: ModelGraph, demanded: str | None) -> Self:
        if graph.unreadable:
            return cls(graph, graph, [{*graph.variables, *graph.potentials}], demanded)
        split = split_hurdles(graph)
        needed = _needed(split)
        links = [{name, *potential.parents} for name, potential in split.potentials.items()]
        for variable in split.variables.values():
            if variable.name in needed or (variable.observed and split.has_data(variable)):
                links.append({variable.name, *variable.parents})
        return cls(graph, split, connected(links), demanded)

    @property
    def halves(self) -> list[Variable]:
        """The variables of `split` that the model itself does not have."""
        unsplit = self.whole.variables
        return [v for v in self.split.variables.values() if v is not unsplit.get(v.name)]

    @functools.cached_property
    def search_rng(self) -> np.random.Generator:
        return self.rng or np.random.default_rng(0)


class Memo:
    """Keeps results and refusals, so that no work is done twice."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, Any] = {}

    def __call__[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._outcomes:
            try:
                self._outcomes[key] = compute()
            except Refused as refused:
                self._outcomes[key] = refused.refusal  # a traceback would hold its frames' arrays
        outcome: T | Refusal = self._outcomes[key]
        if isinstance(outcome, Refusal):
            raise Refused.of(outcome)
        return outcome


@dataclass(frozen=True, eq=False)
class Component:
    """Variables, with their data and Potentials, that are independent of the rest a posteriori.

    A route may make one of its own, with a `rewritten` graph, to pass to another route.
    """

    context: Context
    names: frozenset[str]
    rewritten: ModelGraph | None = None
    _once: Memo = field(default_factory=Memo)

    @functools.cached_property
    def graph(self) -> ModelGraph:
        return self.rewritten or self.context.split.restricted(self.names)

    def marginalised(self) -> Marginalised:
        """The component with all that is conjugate integrated out. Refuses if too much remains."""
        arguments = self.graph, self.context.shapes, self.quadrature_limit
        return self._once("marginalised", lambda: marginalise(*arguments))

    def modes(self, marginalised: Marginalised, screen: Screen | None = None) -> list[SearchResult]:
        """The modes of each of its cases, with the guard run at them. May refuse."""
        key = "modes", marginalised.remainder, marginalised.dimension
        return self._once(key, lambda: self._locate(marginalised, screen))

    @property
    def quadrature_limit(self) -> int:
        return limits.MAX_QUADRATURE + (self.context.demanded == "quadrature")

    def suits_quadrature(self) -> bool:
        return self.marginalised().dimension <= self.quadrature_limit

    def _rivals(self) -> list[Point]:
        """The modes that an earlier route found, with their axes as they are here."""
        free = {variable.name: variable for variable in self.graph.free}
        points = (x for modes in self.context.rivals for x in modes if x.keys() <= free.keys())
        return [
            {name: free[name].from_user_axes(x) for name, x in point.items()} for point in points
        ]

    def _locate(self, marginalised: Marginalised, screen: Screen | None) -> list[SearchResult]:
        # An exact model needs no search.
        from conjmc.mcmc.search.checked_modes import at_rival_modes, locate

        context, rng = self.context, self.context.search_rng
        thorough = context.rng is not None or marginalised.dimension <= self.quadrature_limit
        given = self._rivals()
        if given and kinked(self.graph) and marginalised.dimension > self.quadrature_limit:
            reason = "The posterior of {} has several modes, and kinks hide their weights"
            raise numerical_refusal(marginalised.remainder, reason)
        try:
            located = locate(marginalised, [*context.starts, *given], rng, thorough, screen)
            if len(marginalised.cases) == 1 and len(located[0].shares) > 1:
                rivals = at_rival_modes(marginalised.cases[0].marginal, located[0], rng)
                context.rivals += [rivals] if len(rivals) > 1 else []
        except np.linalg.LinAlgError:
            raise singular(marginalised.remainder) from None
        return located


def singular(names: Set[str]) -> Refused:
    return numerical_refusal(names, "The posterior of {} is too near to singular")


def _needed(graph: ModelGraph) -> set[str]:
    """The free variables that cannot simply be drawn given their parents."""
    needed = set[str]().union(*(potential.parents for potential in graph.potentials.values()))
    for variable in reversed(list(graph.variables.values())):
        if variable.observed:
            if graph.has_data(variable):
                needed |= variable.parents
        elif variable.name in needed or not forward.can_draw(variable, graph):
            if (
                variable.name not in needed
                and variable.kind in IMPROPER_PRIORS
                and not variable.obstacle
            ):
                raise ImproperError(
                    f"the posterior of `{variable.name}` is improper: its prior is "
                    f"{variable.label}, and no data depends on it"
                )
            needed |= variable.parents | {variable.name}
    return needed
