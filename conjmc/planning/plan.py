"""Chooses what to integrate out, and so the route."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.arrays import Array
from conjmc.errors import Refusal, Refused, quoted
from conjmc.families.priors import GAUSSIAN_PRIORS, IMPROPER_PRIORS, PRIORS
from conjmc.graph import forward
from conjmc.graph.model import ModelGraph, Variable
from conjmc.planning import guard
from conjmc.planning.closed_form import ClosedForm
from conjmc.planning.elimination import Elimination

ROUTES = ("exact", "quadrature", "collapsed", "gibbs", "mcmc")
_TRIAL_DRAWS = 1000
_TRIAL_ELEMENTS = 1_000_000


@dataclass(frozen=True)
class Plan:
    """Either a closed form, with the variables to draw forward from it, or why there is none."""

    graph: ModelGraph
    closed_form: ClosedForm | None
    forward: Sequence[Variable]
    refusals: Sequence[Refusal]

    @property
    def route(self) -> str:
        return "mcmc" if self.closed_form is None else "exact"

    @functools.cached_property
    def any_point(self) -> dict[str, Array]:
        """One value of each free variable."""
        return {name: x[0, ...] for name, x in self.draw(np.random.default_rng(0), 1).items()}

    def draw(self, rng: np.random.Generator, count: int) -> dict[str, Array]:
        """Independent joint draws of the free variables."""
        assert self.closed_form is not None
        draws = self.closed_form.draw(rng, count)
        return draws | forward.draw_forward(self.graph, self.forward, draws, count, rng)


def make_plan(graph: ModelGraph) -> Plan:
    with np.errstate(all="ignore"):  # what is not finite is caught, and named
        needed = _needed(graph)
        optional = _optional(graph, needed)
        refusals = [_potential(name, parents) for name, parents in graph.potentials.items()]
        while True:
            integrated = needed | optional
            drawn = [variable for variable in graph.free if variable.name not in integrated]
            elimination = Elimination(graph, integrated)
            failed = set(elimination.refusals)
            if refusals or failed - optional:
                refusals += _most_telling_first(graph, elimination.refusals, optional)
                return Plan(graph, None, drawn, refusals)
            if not failed:
                try:
                    return _checked(Plan(graph, elimination.finish(), drawn, []))
                except Refused as refused:
                    failed = optional & refused.refusal.variables
                    if not failed:
                        return Plan(graph, None, drawn, [refused.refusal])
            optional -= _with_descendants(graph, failed)


def _checked(plan: Plan) -> Plan:
    assert plan.closed_form is not None
    guard.check(plan.graph, plan.closed_form)
    if not (plan.forward or plan.graph.deterministics):
        return plan
    rng = np.random.default_rng(0)
    draws = plan.draw(rng, 1)
    forward.compute_deterministics(plan.graph, plan.graph.deterministics, draws, 1)
    # PyMC gives no mass to values that make a child's parameters invalid, even an unobserved one's.
    if any(variable.parents for variable in plan.forward):
        size = sum(values.size for values in draws.values())
        plan.draw(rng, min(_TRIAL_DRAWS, math.ceil(_TRIAL_ELEMENTS / max(size, 1))))
    return plan


def _needed(graph: ModelGraph) -> set[str]:
    """The free variables that cannot simply be drawn given their parents."""
    needed = set[str]().union(*graph.potentials.values())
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
                raise ValueError(
                    f"the posterior of `{variable.name}` is improper: its prior is "
                    f"{variable.label}, and no data depends on it"
                )
            needed |= variable.parents | {variable.name}
    return needed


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


def _potential(name: str, parents: frozenset[str]) -> Refusal:
    reason = f"The Potential `{name}` changes the density" + (
        f" of {quoted(parents)}" if parents else ""
    )
    return Refusal(
        parents, reason, "For a closed form, remove it or write it as an observed variable."
    )


def _most_telling_first(
    graph: ModelGraph, refusals: Mapping[str, Refusal], optional: set[str]
) -> list[Refusal]:
    """A child's refusal says what prior its parent would need, so it comes before the parent's.

    Not so where the parent's prior is of a conjugate kind, and was refused for another reason.
    """
    names = [name for name in refusals if name not in optional]
    kinds = (*PRIORS, *GAUSSIAN_PRIORS)
    causes = [
        n
        for n in names
        if graph.variables[n].obstacle
        or (graph.variables[n].kind in kinds and not graph.variables[n].observed)
    ]
    return [refusals[name] for name in [*causes, *(n for n in reversed(names) if n not in causes)]]
