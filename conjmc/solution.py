"""Gives each part of a plan its solver, and so the model its route."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conjmc import limits
from conjmc.eliminate.heavy_tails import MixturePart
from conjmc.eliminate.improper import check_algebraically
from conjmc.eliminate.remainder import Part
from conjmc.errors import NotConjugateError, Refusal, Refused, quoted
from conjmc.graph.density import forward
from conjmc.graph.density.sizes import Sizes
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.initvals import start_values
from conjmc.mcmc.search.independent import Found
from conjmc.mcmc.search.locate import at_rival_modes, locate
from conjmc.mcmc.search.tails import check_within_reach
from conjmc.numerics.arrays import Array
from conjmc.numerics.parallel import one_blas_thread
from conjmc.plan import Plan, make_plan
from conjmc.routes.factor import gibbs
from conjmc.routes.factor.read.part import LatentPart
from conjmc.routes.quadrature import rejection
from conjmc.routes.quadrature.integration import Quadrature, integrate
from conjmc.routes.student_t import scale_mixture

ROUTES = ("exact", "quadrature", "collapsed", "gibbs", "mcmc")
_TRIAL_DRAWS = 1000
_TRIAL_ELEMENTS = 1_000_000


@dataclass(frozen=True)
class Solution:
    """A plan with its integrals done.

    Attributes
    ----------
    sampled
        The parts whose remainder is left to the collapsed sampler, with its modes.
    latent
        The Gibbs samplers of the factor models.
    mixtures
        The Student-t models that have a Gibbs sampler, with its start.
    left
        The variables and Potentials that only PyMC can sample.
    handovers
        Why a solver gave up.
    rivals
        For each part with more than one basin of some weight, its variables at their tops.
    """

    plan: Plan
    quadratures: Sequence[Quadrature]
    sampled: Sequence[tuple[Part, Found]]
    latent: Sequence[gibbs.Prepared]
    mixtures: Sequence[scale_mixture.Prepared]
    left: frozenset[str]
    handovers: Sequence[Refusal]
    rivals: Sequence[Sequence[Mapping[str, Array]]] = ()

    @property
    def graph(self) -> ModelGraph:
        return self.plan.graph

    @property
    def runs_chains(self) -> bool:
        return bool(self.sampled or self.latent or self.mixtures or self.left)

    @property
    def route(self) -> str:
        if not self.runs_chains:
            return "quadrature" if self.quadratures else "exact"
        explained = [v.name for v in self.plan.split.variables.values() if v.observed and v.parents]
        solved = self.sampled or self.quadratures or not self.left.issuperset(explained)
        separable = not self.left or any(variable.name in self.left for variable in self.graph.free)
        return (
            ("gibbs" if self.latent or self.mixtures else "collapsed")
            if solved and separable
            else "mcmc"
        )

    @property
    def refusals(self) -> list[Refusal]:
        reasons = [reason for part in self.plan.parts for reason in part.reasons]
        return [*self.handovers, *self.plan.refusals, *reasons]

    @functools.cached_property
    def any_point(self) -> dict[str, Array]:
        """One value of each free variable."""
        return {name: x[0, ...] for name, x in self.draw(np.random.default_rng(0), 1).items()}

    @functools.cached_property
    def sizes(self) -> Sizes:
        if self.runs_chains or not (self.plan.forward or self.graph.deterministics):
            return Sizes.inferred(self.graph, self.plan.shapes)
        return Sizes.at(self.graph, self.any_point)

    def draw(
        self, rng: np.random.Generator, count: int, sampled: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Joint draws of the free variables, given those that a sampler made."""
        draws = {**self.plan.closed_form.draw(rng, count), **(sampled or {})}
        for quadrature in self.quadratures:
            if not quadrature.part.remainder <= draws.keys():
                draws |= rejection.draw(quadrature, rng, count)
        children, known = [], set(draws)
        for variable in self.plan.forward:
            if variable.parents <= known:  # else it hangs on something that nobody asked for
                children.append(variable)
                known.add(variable.name)
        return draws | forward.draw_forward(self.graph, children, draws, count, rng)


@one_blas_thread()
def solve(
    plan: Plan,
    route: str | None = None,
    rng: np.random.Generator | None = None,
    starts: Sequence[Mapping[str, Array]] | None = None,
) -> Solution:
    """`route` is the one that the user demands, which decides where a part could take either.

    The searches for modes draw from `rng`, and also set out from the user's `starts`. With no `rng`
    the collapsed sampler is not to run, so a remainder that needs it gets only a first look.
    """
    to_sample, rng = rng is not None, rng or np.random.default_rng(0)
    starts = starts or [start_values(plan.graph, plan.shapes)]
    check_algebraically(replace(plan, graph=plan.split))
    quadratures, sampled, left, handovers = [], [], set(plan.left), []
    rivals = []
    for part in plan.parts:
        try:
            with np.errstate(all="ignore"):
                most = limits.MAX_QUADRATURE + (route == "quadrature")
                located = locate(part, starts, rng, thorough=to_sample or part.dimension <= most)
                if len(part.cases) == 1 and len(located[0].shares) > 1:
                    rivals.append(at_rival_modes(part.cases[0].marginal, located[0], rng))
                can_sample = part.dimension > 0 and not part.cases[0].values
                if part.dimension <= most and not (route == "collapsed" and can_sample):
                    try:
                        quadratures.append(integrate(part, located))
                        continue
                    except Refused as refused:
                        # With nothing integrated out, NUTS is better, unless it could miss a mode.
                        if not (can_sample and (part.integrated or located[0].several)):
                            raise
                        handovers.append(refused.refusal)
                check_within_reach(part.cases[0].marginal, located[0].modes[0])
            sampled.append((part, located[0]))
        except (Refused, np.linalg.LinAlgError) as error:
            degenerate = Refusal(
                part.remainder, f"The posterior of {quoted(part.remainder)} is too near to singular"
            )
            handovers.append(error.refusal if isinstance(error, Refused) else degenerate)
            left |= {*part.graph.variables, *part.graph.potentials}
    latent, mixtures = [], []
    blocked: list[LatentPart | MixturePart] = [*plan.latent, *plan.mixtures]
    for own in blocked:
        try:
            with np.errstate(all="ignore"):
                if isinstance(own, LatentPart):
                    latent.append(gibbs.prepare(own))
                else:
                    mixtures.append(scale_mixture.prepare(own))
        except Refused as refused:
            handovers.append(refused.refusal)
            left |= {*own.graph.variables, *own.graph.potentials}
    rivals = [own for own in rivals if len(own) > 1]
    solution = Solution(
        plan, quadratures, sampled, latent, mixtures, frozenset(left), handovers, rivals
    )
    try:
        _try_forward(solution)
    except Refused as refused:
        everything = frozenset([*plan.split.variables, *plan.split.potentials])
        return Solution(plan, [], [], [], [], everything, [refused.refusal, *handovers], rivals)
    return solution


def needs_sampler(plan: Plan) -> bool:
    """Whether the plan alone rules out the `exact` and `quadrature` routes."""
    return bool(plan.left or sampled_variables(plan))


def sampled_variables(plan: Plan) -> set[str]:
    """The free variables that the plan alone leaves to a sampler."""
    large = (part.remainder for part in plan.parts if part.dimension > limits.MAX_QUADRATURE)
    blocked: list[LatentPart | MixturePart] = [*plan.latent, *plan.mixtures]
    names = plan.left.union(*large, *(part.graph.variables for part in blocked))
    return {variable.name for variable in plan.graph.free if variable.name in names}


def solve_without_sampling(graph: ModelGraph) -> Solution:
    solution = solve(make_plan(graph))
    if solution.route not in ("exact", "quadrature"):
        reasons = dict.fromkeys(map(str, solution.refusals))
        route = (
            f"the model takes the {solution.route} route. A `Posterior` and its `update` need the "
            "exact or quadrature route, so call `conjmc.sample` on a model that holds all the rows."
        )
        raise NotConjugateError("\n".join([route, *reasons]))
    return solution


def _try_forward(solution: Solution) -> None:
    """Raise `Refused` if the Deterministics or the unobserved children cannot be had from draws."""
    graph, children = solution.graph, [v for v in solution.plan.forward if v.parents]
    if solution.runs_chains or not (solution.plan.forward or graph.deterministics):
        return
    sizes = solution.sizes
    if children:  # PyMC gives no mass to values that make even an unobserved child invalid
        size = sum(sizes.of[variable.name] for variable in graph.free) // 8
        solution.draw(
            np.random.default_rng(0), min(_TRIAL_DRAWS, math.ceil(_TRIAL_ELEMENTS / max(size, 1)))
        )
