"""Gives each component of a model to the first route that takes it.

An exact model needs no later route, so those are imported where they are used.
"""

from __future__ import annotations

import functools
import math
import pkgutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from conjmc import limits
from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.improper import check_algebraically
from conjmc.errors import Kind, NotConjugateError, Refusal, Refused
from conjmc.graph.density import forward
from conjmc.graph.density.sizes import Sizes
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.initvals import start_values
from conjmc.numerics.arrays import Array
from conjmc.numerics.collector import collector_paused
from conjmc.numerics.parallel import one_blas_thread
from conjmc.routes import ROUTES
from conjmc.routes.component import Component, Context, Memo, Point, singular
from conjmc.routes.exact.part import ExactPart
from conjmc.routes.protocol import Part
from conjmc.routes.pymc.part import PyMCPart

if TYPE_CHECKING:
    from conjmc.routes.quadrature.integration import Quadrature
    from conjmc.routes.quadrature.part import QuadraturePart

_TRIAL_DRAWS, _TRIAL_ELEMENTS = 1000, 1_000_000
_route = functools.cache(collector_paused()(pkgutil.resolve_name))


def routes() -> Iterator[type[Part]]:
    """Each is imported when it is reached."""
    return map(_route, ROUTES)


@dataclass(frozen=True)
class Plan:
    """How each free variable is drawn.

    Attributes
    ----------
    parts
        In the order of their routes.
    causes
        What decided the route of each component that is sampled, or that a route gave up.
    mismatches
        Why routes declined components for their structure, whether or not that decided.
    denial
        Why the demanded route declined, if that was a near miss.
    """

    context: Context
    parts: Sequence[Part]
    causes: Sequence[Refusal]
    mismatches: Sequence[Refusal]
    denial: Refusal | None = None

    @property
    def graph(self) -> ModelGraph:
        return self.context.whole

    @property
    def split(self) -> ModelGraph:
        return self.context.split

    @property
    def needs_sampler(self) -> bool:
        return any(part.is_sampler for part in self.parts)

    @property
    def route(self) -> str:
        return self._leader.route

    @property
    def summary(self) -> str:
        return self._leader.summary

    @property
    def refusals(self) -> list[Refusal]:
        """All that stands between the model and a closed form, with the `causes` first."""
        # Where only the cost is too high, no prior is to blame.
        costly = [x.variables for x in self.causes if x.kind is Kind.TOO_EXPENSIVE]
        excused = {n for x in self.context.components if any(x & y for y in costly) for n in x}
        others = [*(x for part in self.parts[::-1] for x in part.refusals), *self.mismatches]
        others = [x for x in others if x.variables.isdisjoint(excused)]
        return list(dict.fromkeys([*self.causes, *others]))

    @property
    def reason(self) -> str:
        """Why the model takes no faster route, in words."""
        return " ".join(map(str, self.causes or self.refusals[:1]))

    @functools.cached_property
    def closed_form(self) -> ClosedForm:
        """Of the components that are wholly conjugate."""
        return next(part.closed_form for part in self.parts if isinstance(part, ExactPart))

    @functools.cached_property
    def quadratures(self) -> list[Quadrature]:
        return [cast("QuadraturePart", x).quadrature for x in self.parts if x.route == "quadrature"]

    @property
    def fallback(self) -> PyMCPart | None:
        return last if isinstance(last := self.parts[-1], PyMCPart) else None

    @functools.cached_property
    def forward(self) -> list[Variable]:
        """The variables that no part takes, as no data depends on them."""
        taken = set[str]().union(*(part.names for part in self.parts))
        return [variable for variable in self.split.free if variable.name not in taken]

    @functools.cached_property
    def any_point(self) -> dict[str, Array]:
        """One value of each free variable."""
        return {name: x[0, ...] for name, x in self.draw(np.random.default_rng(0), 1).items()}

    @functools.cached_property
    def sizes(self) -> Sizes:
        if self.needs_sampler or not (self.forward or self.graph.deterministics):
            return Sizes.inferred(self.graph, self.context.shapes)
        return Sizes.at(self.graph, self.any_point)

    def draw(self, rng: np.random.Generator, count: int) -> dict[str, Array]:
        """Joint draws of the free variables, if none needs a sampler."""
        draws = self.closed_form.draw(rng, count)
        for quadrature in self.quadratures:
            if quadrature.marginalised.remainder:
                from conjmc.routes.quadrature import rejection

                draws |= rejection.draw(quadrature, rng, count)
        return self.completed(draws, rng, count)

    def completed(
        self, draws: Mapping[str, Array], rng: np.random.Generator, count: int
    ) -> dict[str, Array]:
        """With draws of the `forward` variables whose parents are there."""
        children, known = [], set(draws)
        for variable in self.forward:
            if variable.parents <= known:
                children.append(variable)
                known.add(variable.name)
        return {**draws, **forward.draw_forward(self.graph, children, draws, count, rng)}

    @functools.cached_property
    def _leader(self) -> Part | type[Part]:
        """What the model's route is named after: its first sampler, or else its last part.

        PyMC on some components, beside others that are solved, counts as collapsed.
        """
        first = next((part for part in self.parts if part.is_sampler), self.parts[-1])
        if first is not self.fallback:
            return first
        from conjmc.routes.collapsed.part import CollapsedPart

        fitted = {v.name for v in self.split.variables.values() if v.observed and v.parents}
        # The closed form is a part even if it is empty.
        is_partly_solved = len(self.parts) > 2 or not fitted <= first.names
        has_unknowns = any(variable.name in first.names for variable in self.graph.free)
        return CollapsedPart if is_partly_solved and has_unknowns else first


class Planner:
    """Plans a model, in two steps: `draft` reads only its structure, and `checked` its numbers."""

    # What is not finite is caught, and named. Rounding must not depend on the number of cores.
    @np.errstate(all="ignore")
    @one_blas_thread()
    def __init__(
        self, graph: ModelGraph, demanded: str | None = None, is_for_draws: bool = False
    ) -> None:
        self._context, self._once = Context.of(graph, demanded), Memo()
        self._context.is_for_draws = is_for_draws
        self._components = [self._component(names) for names in self._context.components]
        if graph.unreadable:
            names = self._components[0].names
            self.draft = self._given_up(Refusal(names, graph.unreadable, kind=Kind.UNSUPPORTED))
        else:
            self.draft = self._assign(is_checked=False)

    @one_blas_thread()
    def checked(self, rng: np.random.Generator | None = None, starts: Sequence[Point] = ()) -> Plan:
        """`rng` and `starts` are as in `Context`."""
        context, draft = self._context, self.draft
        if context.whole.unreadable:
            return draft
        context.rng, context.starts = rng, starts or [start_values(context.whole, context.shapes)]
        self.check_proper()
        with np.errstate(all="ignore"):
            plan = self._assign(is_checked=True)
        try:
            _try_forward(plan)
        except Refused as refused:
            return self._given_up(refused.refusal, plan.refusals)
        return plan

    def check_proper(self) -> None:
        """Raise `ImproperError` if algebra shows the posterior to be improper."""
        draft = self.draft
        integrated = set[str]().union(*(part.integrated for part in draft.parts))
        conjugate = set[str]().union(*(part.conjugate for part in draft.parts))
        drawn = {variable.name for variable in draft.forward}
        check_algebraically(draft.split, draft.context.shapes, integrated, conjugate, drawn)

    def _assign(self, is_checked: bool) -> Plan:
        parts, unsolved, denial = list[Part](), self._components, None
        # By component: the refusals of `match`, and those of `check`.
        mismatches, failures = (defaultdict[Set[str], list[Refusal]](list) for _ in range(2))
        for route in routes():
            offers, taken = unsolved, set[str]()
            if route.is_joint:
                offers = [self._component(set[str]().union(*(x.names for x in unsolved)))]
            for component in offers:
                part, match = None, functools.partial(route.match, component)
                try:
                    if (part := self._once((route, component.names), match)) is not None:
                        if is_checked:
                            _check(part)
                        parts.append(part)
                        taken |= part.names
                except Refused as refused:
                    (failures if part else mismatches)[component.names].append(refused.refusal)
                    is_near = refused.refusal.kind is not Kind.NOT_CONJUGATE
                    if is_near and route.route == self._context.demanded:
                        denial = refused.refusal if part else denial or refused.refusal
            unsolved = [x for x in unsolved if not x.names <= taken]
            if route.is_joint and not unsolved:  # the closed form is a part even if it is empty
                break
        causes = [refusal for refusals in failures.values() for refusal in refusals]
        for names, refusals in mismatches.items():
            sampler = next((x for x in parts if x.is_sampler and x.names & names), None)
            if sampler and names not in failures:
                causes += _deciding(refusals, sampler)
        declined = [refusal for refusals in mismatches.values() for refusal in refusals]
        return Plan(self._context, parts, list(dict.fromkeys(causes)), declined, denial)

    def _given_up(self, cause: Refusal, others: Sequence[Refusal] = ()) -> Plan:
        graph = self._context.split
        everything = self._component({*graph.variables, *graph.potentials})
        return Plan(self._context, [PyMCPart(everything)], [cause], others)

    def _component(self, names: Set[str]) -> Component:
        return Component(self._context, frozenset(names))


def make_plan(graph: ModelGraph) -> Plan:
    return Planner(graph).checked()


def plan_without_sampling(graph: ModelGraph) -> Plan:
    if (plan := make_plan(graph)).needs_sampler:
        route = f"the model takes the {plan.route} route. {plan.reason}".strip()
        raise NotConjugateError(
            f"{route}\nA `Posterior` and its `update` need the exact or quadrature route, with at "
            f"most {limits.MAX_QUADRATURE} continuous unknowns that have no closed form, so call "
            "`conjmc.sample` on a model that holds all the rows."
        )
    return plan


def _deciding(refusals: Sequence[Refusal], sampler: Part) -> list[Refusal]:
    """What left a component to its sampler. One that is made for its structure needs no cause.

    For PyMC it is the first near miss, or else the last refusal. A limit on the unknowns does not
    decide if a later route would have taken that many. What keeps a link from its route is added.
    """
    from conjmc.routes.collapsed.part import CollapsedPart

    of_links = [x for x in refusals if x.kind is Kind.NOT_LINEAR]
    others = [x for x in refusals if x not in of_links]
    near = [x for x in others if x.kind is not Kind.NOT_CONJUGATE]
    if isinstance(sampler, PyMCPart):
        near.sort(key=lambda x: x.kind is Kind.TOO_MANY_UNKNOWNS)
        return [*(near[:1] or others[-1:]), *of_links]
    return (near or others)[-1:] if isinstance(sampler, CollapsedPart) else []


def _check(part: Part) -> None:
    try:
        part.check()
    except np.linalg.LinAlgError:
        raise singular({v.name for v in part.component.graph.free} - part.integrated) from None


def _try_forward(plan: Plan) -> None:
    """Raise `Refused` if the Deterministics or the unobserved children cannot be had from draws."""
    if plan.needs_sampler or not (plan.forward or plan.graph.deterministics):
        return
    sizes = plan.sizes
    # PyMC gives no mass to values that make even an unobserved child invalid.
    if any(variable.parents for variable in plan.forward):
        size = sum(sizes.of[variable.name] for variable in plan.graph.free) // 8
        count = min(_TRIAL_DRAWS, math.ceil(_TRIAL_ELEMENTS / max(size, 1)))
        plan.draw(np.random.default_rng(0), count)
