"""Splits a model into parts that share no variable, and plans each."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from conjmc.eliminate import guard
from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.composites import is_gaussian
from conjmc.eliminate.elimination import Elimination
from conjmc.eliminate.heavy_tails import MixturePart, plan_heavy_tails
from conjmc.eliminate.remainder import Part, plan_part
from conjmc.eliminate.splitting import split_hurdles
from conjmc.errors import ImproperError, Refusal, Refused, TooExpensive, quoted
from conjmc.families.priors import GAUSSIAN_PRIORS, IMPROPER_PRIORS, PRIORS
from conjmc.graph.density import forward
from conjmc.graph.dependence import has_normal_product
from conjmc.graph.model import ModelGraph, Variable
from conjmc.numerics.arrays import Shape
from conjmc.numerics.linking import connected
from conjmc.numerics.parallel import one_blas_thread
from conjmc.routes.factor.read.part import LatentPart, plan_latent


@dataclass(frozen=True)
class Plan:
    """What is to be done with each free variable.

    Attributes
    ----------
    split
        The model with each hurdle in its two halves. The parts, and `left`, are of this one.
    closed_form
        Of the parts that are wholly conjugate.
    parts
        Those that are conjugate once a small remainder is given.
    latent
        The factor models.
    mixtures
        The linear models with Student-t noise that need its Gamma weights.
    left
        The other parts' variables and Potentials, which only PyMC can sample.
    forward
        The variables that no data depends on.
    refusals
        Why the model is not wholly conjugate, and why `left` is left.
    shapes
        Of the free variables, as far as planning has found them.
    """

    graph: ModelGraph
    split: ModelGraph
    closed_form: ClosedForm
    parts: Sequence[Part]
    latent: Sequence[LatentPart]
    mixtures: Sequence[MixturePart]
    left: frozenset[str]
    forward: Sequence[Variable]
    refusals: Sequence[Refusal]
    shapes: Mapping[str, Shape]

    @property
    def halves(self) -> list[Variable]:
        """The variables of `split` that the model itself does not have."""
        own = self.graph.variables
        return [v for v in self.split.variables.values() if v is not own.get(v.name)]


def make_plan(graph: ModelGraph) -> Plan:
    if graph.unreadable:
        nothing = Elimination(graph.restricted(set()), set()).finish().alone()
        left = frozenset([*graph.variables, *graph.potentials])
        refusals = [Refusal(left, graph.unreadable)]
        return Plan(graph, graph, nothing, [], [], [], left, [], refusals, {})
    # What is not finite is caught, and named. Rounding must not depend on the number of cores.
    with np.errstate(all="ignore"), one_blas_thread():
        return _make_plan(graph)


def _make_plan(whole: ModelGraph) -> Plan:
    graph = split_hurdles(whole)
    needed = _needed(graph)
    optional = _optional(graph, needed)
    parts, mixtures, left, refusals = [], [], set[str](), list[Refusal]()
    components = _components(graph, needed)
    latent, near_misses = _factor_models(graph, components)
    taken = {name for part in latent for name in part.graph.variables}
    rest = _without(graph, graph, taken)
    optional &= rest.variables.keys()
    shapes = {name: shape for part in latent for name, (_, shape) in part.reading.spans.items()}
    while True:
        integrated = (needed | optional) & rest.variables.keys()
        elimination = Elimination(rest, integrated)
        shapes |= elimination.shapes
        found = {name: _potential(name, p.parents) for name, p in rest.potentials.items()}
        found |= _most_telling_first(graph, elimination.refusals)
        if not found:
            try:
                closed_form = elimination.finish().alone()
                guard.check_exact(rest, closed_form)
                break
            except Refused as refused:
                blamed = refused.refusal.variables
                found = dict.fromkeys(
                    sorted(blamed & optional or blamed or rest.variables), refused.refusal
                )
        # An optional variable that is refused is drawn forward instead, as is all below it.
        removed = set[str]()
        for names in components:
            if own := [refusal for name, refusal in found.items() if name in names]:
                refusals += dict.fromkeys(own)
                removed |= names
                try:
                    parts.append(plan_part(graph.restricted(names), elimination.shapes))
                except Refused as refused:
                    robust = plan_heavy_tails(graph.restricted(names), elimination.shapes)
                    if isinstance(robust, Part):
                        parts.append(robust)
                    elif robust is not None:
                        mixtures.append(robust)
                    else:
                        if isinstance(refused, TooExpensive):  # then no prior is to blame
                            refusals = [refusal for refusal in refusals if refusal not in own]
                        refusals.append(refused.refusal)
                        left |= names
        rest = _without(graph, rest, removed | found.keys())
        optional &= rest.variables.keys()
    solved = needed | closed_form.forms.keys()
    drawn = [variable for variable in graph.free if variable.name not in solved]
    refusals += near_misses
    return Plan(
        whole, graph, closed_form, parts, latent, mixtures, frozenset(left), drawn, refusals, shapes
    )


def _factor_models(
    graph: ModelGraph, components: Iterable[Set[str]]
) -> tuple[list[LatentPart], list[Refusal]]:
    """These are looked for first, as reading a large one as a linear model would be wasted."""
    found, near_misses = [], []
    for names in components if has_normal_product(graph) else ():
        if has_normal_product(part := graph.restricted(names)):
            try:
                found.append(plan_latent(part))
            except Refused as refused:
                near_misses.append(refused.refusal)
    return found, near_misses


def _without(graph: ModelGraph, rest: ModelGraph, names: Set[str]) -> ModelGraph:
    """Drop these, and all that depends on them."""
    below = _with_descendants(graph, names)
    kept = {v.name for v in rest.variables.values() if v.parents.isdisjoint(below)}
    return rest.restricted({*kept, *rest.potentials} - below)


def _components(graph: ModelGraph, needed: Set[str]) -> list[set[str]]:
    """The needed variables, data and Potentials, in sets that share no free variable."""
    links = [{name, *potential.parents} for name, potential in graph.potentials.items()]
    for variable in graph.variables.values():
        if variable.name in needed or (variable.observed and graph.has_data(variable)):
            links.append({variable.name, *variable.parents})
    return connected(links)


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


def _most_telling_first(graph: ModelGraph, refusals: Mapping[str, Refusal]) -> dict[str, Refusal]:
    """A child's refusal says what prior its parent would need, so it comes before the parent's.

    Not so where the parent's prior is of a conjugate kind, and was refused for another reason.
    """

    def is_cause(name: str) -> bool:
        variable = graph.variables[name]
        conjugate = (variable.kind in PRIORS or is_gaussian(variable)) and not variable.observed
        return conjugate or bool(variable.obstacle)

    return {
        name: refusals[name] for name in [*filter(is_cause, refusals), *reversed(list(refusals))]
    }
