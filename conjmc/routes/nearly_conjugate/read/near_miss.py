"""Says why a model that has a link is not a regression or hierarchy that this route takes."""

from collections.abc import Iterator, Mapping

from conjmc.eliminate import causes
from conjmc.eliminate.remainder import all_shapes
from conjmc.errors import Kind, Refusal, Refused, quoted
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.likelihoods import likelihood_of
from conjmc.graph.read.multimodality import phases
from conjmc.numerics.arrays import Shape
from conjmc.routes.nearly_conjugate.read.roles import Roles, is_linear_gaussian


def refuse(graph: ModelGraph, shapes: Mapping[str, Shape], met: Refusal | None = None) -> None:
    """Raise `Refused` if the model has a link. `met` is what reading it ran into, if anything."""
    if any(causes.of_links(graph)) and (cause := met or next(_obstacles(graph, shapes), None)):
        clause = cause.reason[0].lower() + cause.reason[1:]
        reason = f"The nearly_conjugate route takes a linear predictor under a link, but {clause}"
        raise Refused(cause.variables, reason, kind=Kind.NOT_LINEAR)


def _obstacles(graph: ModelGraph, shapes: Mapping[str, Shape]) -> Iterator[Refusal]:
    """In an order in which each may assume that there is none before it."""
    yield from (causes.of_potential(graph, k) for k, x in graph.potentials.items() if x.parents)
    for variable in graph.variables.values():
        name, label = variable.name, variable.label
        if not variable.observed and (variable.discrete or variable.node is None):
            kind = "discrete" if variable.discrete else "not a distribution of PyMC's"
            yield Refusal(frozenset([name]), f"`{name}` is {kind}")
        is_known = is_linear_gaussian(variable) or likelihood_of(variable.op)
        if variable.observed and variable.parents and not is_known:
            yield Refusal(variable.parents, f"it does not know the {label} likelihood of `{name}`")
    if names := Roles(graph, all_shapes(graph, shapes)).bilinear:
        reason = f"this one is a product of {quoted(names)} and other unknowns of either sign"
        yield Refusal(frozenset(names), reason)
    if periodic := free_ancestors(graph, phases(graph)):
        yield Refusal(frozenset(periodic), f"this one is periodic in {quoted(periodic)}")
