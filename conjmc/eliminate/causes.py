"""What the graph alone shows to have no closed form, and the words for it."""

from collections.abc import Container, Iterator, Set
from itertools import islice

import pytensor.scalar as ps
from pytensor.graph.traversal import ancestors
from pytensor.tensor.special import Softmax

from conjmc.errors import Kind, Refusal, quoted
from conjmc.families.likelihoods import GAUSSIAN_LIKELIHOODS, LIKELIHOODS
from conjmc.families.priors import GAUSSIAN_PRIORS, PRIORS
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.composites import is_composite, is_gaussian_composite

_LINKS = {
    ps.Sigmoid: "a logistic link",
    Softmax: "a softmax link",
    ps.Erfc: "a probit link",
    ps.Exp: "`exp`",
}
_MOST_LINKS = 16  # that are looked under, as an unrolled loop may have thousands


def is_gaussian(variable: Variable) -> bool:
    """Whether its prior can join a Gaussian block."""
    return variable.kind in GAUSSIAN_PRIORS or is_gaussian_composite(variable)


def of_structure(graph: ModelGraph) -> Iterator[Refusal]:
    """The likelihoods, Potentials, transforms and priors that are never conjugate."""
    for variable in graph.variables.values():
        is_known = variable.kind in (*LIKELIHOODS, *GAUSSIAN_LIKELIHOODS) or is_composite(variable)
        if variable.observed and not is_known:
            yield of_likelihood(variable)
    yield from (of_potential(graph, name) for name in graph.potentials)
    for variable in graph.free:
        if variable.obstacle:
            yield of_obstacle(variable)
        elif not (variable.kind in PRIORS or is_gaussian(variable)):
            yield of_prior(variable)


def of_links(graph: ModelGraph, among: Container[str | None] | None = None) -> Iterator[Refusal]:
    """For each likelihood, or those `among` some kinds, the link over the most Normal variables."""
    normal = {variable.name for variable in graph.free if is_gaussian(variable)}
    outcomes = (v for v in graph.variables.values() if v.observed and v.parents & normal)
    for variable in (v for v in outcomes if among is None or v.kind in among):
        symbols = (x for x in ancestors(variable.inputs, graph.symbols) if x.owner)
        links = ((x, link) for x in symbols if (link := _LINKS.get(type(core_op(x.owner.op)))))
        under = [(free_ancestors(graph, [x]), link) for x, link in islice(links, _MOST_LINKS)]
        # Of equals, the innermost is the user's: PyMC adds its own as it converts parameters.
        names, link = max(under[::-1], key=lambda x: len(x[0] & normal), default=(set[str](), ""))
        if names & normal:
            target = f"`{variable.name}` ({variable.label})"
            yield Refusal(frozenset(names), f"{reaching(names)} {target} through {link}")


def of_likelihood(variable: Variable) -> Refusal:
    reason = f"The {variable.label} likelihood of `{variable.name}` has no conjugate prior"
    return Refusal(variable.parents, reason)


def of_potential(graph: ModelGraph, name: str) -> Refusal:
    parents = graph.potentials[name].parents
    whose = f" of {quoted(parents)}" if parents else ""
    return Refusal(parents, f"The Potential `{name}` changes the density{whose}")


def of_obstacle(variable: Variable) -> Refusal:
    names = variable.parents if variable.observed else frozenset([variable.name])
    return Refusal(names, f"`{variable.name}` {variable.obstacle}", kind=Kind.UNSUPPORTED)


def of_prior(variable: Variable) -> Refusal:
    reason = f"The {variable.label} prior of `{variable.name}` is not conjugate"
    return Refusal(frozenset([variable.name]), reason)


def reaching(names: Set[str]) -> str:
    return f"{quoted(names) or 'A value'} {'reach' if len(names) > 1 else 'reaches'}"


def having(names: Set[str]) -> str:
    return f"{quoted(names)} {'have' if len(names) > 1 else 'has'}"
