"""The `nearly_conjugate` route."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc import limits
from conjmc.eliminate import causes, guard
from conjmc.eliminate.remainder import all_shapes, unmarginalised
from conjmc.errors import Kind, Refusal, Refused, numerical_refusal, quoted
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.likelihoods import likelihood_of, probabilities_of
from conjmc.mcmc.importance import Estimate
from conjmc.mcmc.stream import Request, Stream
from conjmc.numerics.arrays import Array
from conjmc.routes.component import Component, Point
from conjmc.routes.nearly_conjugate import bilinear, evidence, rivals, sampler, tails
from conjmc.routes.nearly_conjugate.guide import (
    Guide,
    PoorGuide,
    averaged,
    defined_throughout,
    require_near,
)
from conjmc.routes.nearly_conjugate.joint import Hyper, Joint
from conjmc.routes.nearly_conjugate.kernel import State
from conjmc.routes.nearly_conjugate.read import model, near_miss
from conjmc.routes.nearly_conjugate.truncation import require_far_from_bounds
from conjmc.routes.nearly_conjugate.warm_up import Tuned, warm_up
from conjmc.routes.protocol import Part

_CLIFF = 1e6  # in log density
_ROUNDING = 1e-14  # of a value


@dataclass(frozen=True)
class NearlyConjugatePart(Part):
    route = "nearly_conjugate"
    summary = "the nearest Gaussian model guides a sampler, which corrects it exactly"

    component: Component
    field: frozenset[str]
    joint: Joint

    @classmethod
    def match(cls, component: Component) -> Self | None:
        graph, shapes = component.graph, component.context.shapes
        try:
            part = cls._read(component)
        except Refused as refused:
            if refused.refusal.kind is Kind.NOT_CONJUGATE:
                near_miss.refuse(graph, shapes, refused.refusal)
            raise
        if part is None:
            near_miss.refuse(graph, shapes)
        return part

    @classmethod
    def _read(cls, component: Component) -> Self | None:
        graph, context = component.graph, component.context
        if not model.is_candidate(graph):
            return None
        shapes = all_shapes(graph, context.shapes)
        if (roles := model.field_of(graph, shapes)) is None:
            return None
        if context.demanded != cls.route:
            with contextlib.suppress(Refused):
                component.marginalised()
                if context.demanded == "collapsed" or not model.has_link(graph, roles.field):
                    return None
        if context.demanded == "collapsed" and unmarginalised(graph, shapes):
            return None
        joint = model.read(graph, shapes, roles)
        return cls(component, roles.field, joint) if joint else None

    def check(self) -> None:
        _ = self._guide if self.component.context.rng is None else self._tuned

    def describe(self, name: str) -> str:
        if name in self.field:
            return "MCMC, along the paths of the nearest Gaussian model."
        return "MCMC, with the nearest Gaussian model moving the other variables to suit."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        return sampler.start(self._tuned, self._free, request, rng)

    def log_evidence(self, rng: np.random.Generator) -> Estimate:
        with self._handing_over():
            return evidence.log_evidence(self._tuned, self._free, rng)

    @property
    def refusals(self) -> list[Refusal]:
        return list(causes.of_links(self.component.graph))

    @property
    def _free(self) -> set[str]:
        return {variable.name for variable in self.component.graph.free}

    @functools.cached_property
    def _tuned(self) -> Tuned:
        with self._handing_over():
            return warm_up(self._guide, self._found.jumps, self.component.context.search_rng)

    @functools.cached_property
    def _guide(self) -> Guide:
        rng = self.component.context.search_rng
        with self._handing_over():
            guide = self._found.guide
            require_far_from_bounds(self.component.graph, self._point(*self._found.modes[0])[0])
            if not self.joint.is_bilinear:
                guide = defined_throughout(averaged(guide, rng), self._found.modes[0][0], rng)
                require_near(guide, *self._found.modes[0])
            if not guide.given(guide.centre).condition[0] < limits.MAX_CONDITION:
                raise np.linalg.LinAlgError("a ridge with no end")
            self._check_density(guide, rng)
            if self.joint.dimension:
                tails.require_bounded_scales(guide)
                rivals.require_one_mode_of_scales(guide, self._found.modes[0][0], rng)
        return guide

    @functools.cached_property
    def _found(self) -> rivals.Found:
        joint, context = self.joint, self.component.context
        starts = [joint.start({}), *(joint.start(dict(x)) for x in context.starts if x)]
        x, hyper = _first_valid(joint, starts, context.search_rng)
        search = bilinear.search if joint.is_bilinear else rivals.search
        found = search(joint, x, hyper, starts, context.search_rng)
        if found.modes[1:]:  # for the next route, should this one give up
            free = {v.name: v for v in self.component.graph.free}
            points = [self._point(*mode)[0] for mode in found.modes]
            points = [x for x in points if not _fits_exactly(self.component.graph, x)]
            if points[1:]:
                context.rivals.append([{k: free[k].to_user_axes(x[k]) for k in x} for x in points])
        if not found.is_joined:
            raise PoorGuide("The posterior of {} has several modes")
        return found

    def _check_density(self, guide: Guide, rng: np.random.Generator) -> None:
        """With every constant, as the evidence rests on those."""
        joint, graph, checked = self.joint, self.component.graph, 0
        scores = rng.standard_normal((4, joint.dimension)) * [[0.5], [0.5], [0.1], [0]]
        hyper = joint.hyper(guide.mode.centre + scores @ guide.mode.root.T)
        state = State.at(guide, hyper, rng.standard_normal((joint.size, 4)) * [0.7, 0.7, 0.1, 0])
        # Far over a cliff, PyMC's own formulas overflow.
        floor = np.max(state.logp, where=np.isfinite(state.logp), initial=-np.inf) - _CLIFF
        usable = (state.logp > floor) & (state.logp < np.inf)
        for index in np.flatnonzero(usable)[: guard.points_for(graph)]:
            point, log_jacobian = self._point(
                state.x[:, [index]], hyper.take(slice(index, index + 1))
            )
            subject = f"The density of {quoted(point)}"
            guard.check_joint(graph, point, state.logp[index] - log_jacobian, subject)
            _require_sums_of_one(graph, point)
            checked += 1
        if not checked:
            raise PoorGuide("Draws of {} from the nearest Gaussian model have no density")

    def _point(self, x: Array, hyper: Hyper) -> tuple[dict[str, Array], float]:
        """The variables at one column of the field, and the log Jacobian."""
        values, log_jacobian = self.joint.variables(x)
        values |= self.joint.marginal.coordinates.values(hyper.points.T)
        return {k: x[0, ...] for k, x in values.items()}, log_jacobian[0] + hyper.log_jacobian[0]

    @contextlib.contextmanager
    def _handing_over(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except PoorGuide as poor:
            raise numerical_refusal(self._free, str(poor)) from None


def _require_sums_of_one(graph: ModelGraph, point: Point) -> None:
    """The densities that the guard compares leave PyMC's conditions out."""
    for variable in graph.observed:
        p = probabilities_of(variable.node) if variable.node else None
        if p is not None and not np.allclose(graph.evaluator(point)([p])[0].sum(-1), 1):
            reason = f"The probabilities of `{variable.name}` do not sum to 1"
            raise Refused(variable.parents, reason, kind=Kind.GUARD)


def _fits_exactly(graph: ModelGraph, point: Point) -> bool:
    """Whether a Normal noise is lost in the data's rounding. No chain could leave such a start."""
    evaluate = graph.evaluator(point)
    return any(
        np.any(evaluate([v.parameters["sigma"]])[0] < _ROUNDING * np.abs(graph.observed_value(v)))
        for v in graph.observed
        if v.kind == "Normal"
    )


def _first_valid(
    joint: Joint, starts: list[Array], rng: np.random.Generator
) -> tuple[Array, Hyper]:
    coordinates = joint.marginal.coordinates
    for attempt in range(8):
        hyper = joint.hyper(coordinates.scatter(rng, 1) if attempt else coordinates.any_point)
        for x in starts:
            if np.isfinite(joint.logp(x, hyper)).all():
                return x, hyper
        if not attempt:  # a scale with a Normal prior is not valid at zero
            values = coordinates.values(hyper.points.T)
            starts = [*starts, joint.start(_prior_locations(joint.marginal.graph, values))]
    raise PoorGuide("No start was found at which {} has any density")


def _prior_locations(graph: ModelGraph, hyper: Point) -> dict[str, Array]:
    """Of the field's variables whose priors have a location that follows from earlier ones."""
    point, shapes = {name: x[0, ...] for name, x in hyper.items()}, all_shapes(graph, {})
    for variable in graph.free:
        likelihood = likelihood_of(variable.op)
        if variable.name in point or not likelihood or likelihood.location is None:
            continue
        if not variable.parents - point.keys():
            location = variable.op.dist_params(variable.node)[likelihood.location]
            [value] = graph.evaluator(point)([location])
            point[variable.name] = np.broadcast_to(value, shapes[variable.name])
    return point
