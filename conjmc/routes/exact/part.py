"""Integrates out all the open components at once, and leaves those that are not conjugate."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc.eliminate import causes, guard
from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.elimination import Elimination
from conjmc.errors import Refusal, Refused
from conjmc.families.priors import GAUSSIAN_PRIORS, PRIORS
from conjmc.graph.model import ModelGraph
from conjmc.mcmc.importance import Estimate
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, lengths
from conjmc.routes.component import Component
from conjmc.routes.protocol import Part


@dataclass(frozen=True)
class ExactPart(Part):
    """The wholly conjugate components, of which there may be none.

    `declined` says why the others are not among them.
    """

    route = "exact"
    summary = "the posterior has a closed form, and the draws are independent"
    is_sampler = False
    is_joint = True

    component: Component
    graph: ModelGraph
    closed_form: ClosedForm
    declined: Sequence[Refusal]

    @classmethod
    def match(cls, component: Component) -> Self:
        context, graph = component.context, component.context.split
        in_components = set[str]().union(*context.components)
        needed = {variable.name for variable in graph.free} & in_components
        wanted = needed | _optional(graph, needed)
        rest, declined = _without(graph, graph, in_components - component.names), list[Refusal]()
        while True:
            elimination = Elimination(rest, wanted & rest.variables.keys())
            context.shapes |= elimination.shapes
            found = {name: causes.of_potential(rest, name) for name in rest.potentials}
            found |= elimination.refusals
            if not found:
                try:
                    closed_form = elimination.finish().alone()
                    guard.check_exact(rest, closed_form)
                    return cls(component, rest, closed_form, declined)
                except Refused as refused:
                    blamed = refused.refusal.variables
                    names = blamed & (wanted - needed) or blamed or rest.variables
                    found = dict.fromkeys(sorted(names), refused.refusal)
            # An optional variable that is refused is drawn forward instead, as is all below it.
            removed = set(found)
            for members in context.components:
                if reasons := [refusal for name, refusal in found.items() if name in members]:
                    declined += dict.fromkeys(reasons)
                    removed |= members
            rest = _without(graph, rest, removed)

    def check(self) -> None:
        """`match` has run the guard, as what fails it must leave the closed form."""

    def describe(self, name: str) -> str:
        return f"{self.closed_form.describe(name)}, in closed form."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        chains, steps = request.chains, lengths(request.draws, request.step)
        return Stream(
            Chunk(by_chain(self.closed_form.draw(rng, chains * n), chains)) for n in steps
        )

    def log_evidence(self, rng: np.random.Generator) -> Estimate:
        return Estimate(float(self.closed_form.log_evidence))

    @property
    def names(self) -> Set[str]:
        return self.integrated | (self.component.names & self.graph.variables.keys())

    @property
    def refusals(self) -> Sequence[Refusal]:
        return self.declined

    @property
    def integrated(self) -> Set[str]:
        return self.closed_form.forms.keys()


def _without(graph: ModelGraph, rest: ModelGraph, names: Set[str]) -> ModelGraph:
    """Drop these, and all that depends on them."""
    below = _with_descendants(graph, names)
    kept = {v.name for v in rest.variables.values() if v.parents.isdisjoint(below)}
    return rest.restricted({*kept, *rest.potentials} - below)


def _optional(graph: ModelGraph, needed: set[str]) -> set[str]:
    """Variables with no data below them that are worth trying in closed form all the same.

    A childless variable below the data's parents is a prediction, maybe large, so is left out.
    """
    with_children = set[str]().union(*(variable.parents for variable in graph.variables.values()))
    predicted, optional = _with_descendants(graph, needed), set[str]()
    for variable in graph.free:
        name = variable.name
        conjugate = variable.kind in GAUSSIAN_PRIORS or (
            variable.kind in PRIORS and not variable.parents
        )
        wanted = name not in needed and (name in with_children or name not in predicted)
        if conjugate and wanted and all(p in needed or p in optional for p in variable.parents):
            optional.add(name)
    return optional


def _with_descendants(graph: ModelGraph, names: Iterable[str]) -> set[str]:
    found = set(names)
    for variable in graph.free:
        if not found.isdisjoint(variable.parents):
            found.add(variable.name)
    return found
