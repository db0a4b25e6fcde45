"""Reads `pm.Mixture` and explicit labels as one thing: cases, one for each value of a label.

The labels of all the variables are numbered in one run. A case is an ordinary observed variable,
as it is if every label has that value. So a label's prior is a case too, with the value as data.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.random import basic
from pytensor.tensor.subtensor import Subtensor

from conjmc import limits
from conjmc.errors import FAILURES, Kind, Refused, quoted
from conjmc.forms.base import Unsupported
from conjmc.graph.density.transforms import is_increasing
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.distributions import display_name, distribution_of, is_builtin
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.evaluate.rearrange import IDENTITIES
from conjmc.graph.model import ModelGraph, Variable, with_parameters
from conjmc.graph.read.rebuild import cloned
from conjmc.graph.read.supports import finite_support
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Array, Shape, flat_indices
from conjmc.routes.mixture.read.owners import NO_ONE, Owned, owner_walker, parameter_owners


@dataclass(frozen=True)
class Case:
    """The density of `variable` if its labels are `value`.

    `owners` has the number of the label of each of its elements, or vectors. One of `NO_ONE`
    counts under value 0 alone.
    """

    variable: Variable
    value: int
    owners: Array
    is_weight: bool = False


@dataclass(frozen=True)
class Penalty:
    """A term of a Potential if its labels are `value`. `owners` is as for a `Case`."""

    symbol: Symbol
    value: int
    owners: Array


@dataclass(frozen=True)
class Labels:
    """`count` labels, each with so many `components` as its values.

    Attributes
    ----------
    explicit
        The numbers of the labels of each variable that holds some.
    rest
        The model without the labels and what depends on them.
    penalties
        What the Potentials that depend on the labels add to the cases.
    """

    count: int
    components: int
    cases: Sequence[Case]
    explicit: Mapping[str, Array]
    rest: ModelGraph
    penalties: Sequence[Penalty] = ()

    @property
    def weights(self) -> set[str]:
        """The variables behind the labels' prior."""
        return set[str]().union(*(x.variable.parents for x in self.cases if x.is_weight))


def has_labels(graph: ModelGraph) -> bool:
    """A first look, at the kinds of the variables alone."""
    variables = graph.variables.values()
    discrete = [variable for variable in graph.free if variable.discrete]
    return (
        (bool(discrete) or any(map(_is_mixture, variables)))
        and all(v.kind in ("Bernoulli", "Categorical") and v.symbol.ndim for v in discrete)
        and all(v.node is not None and (v.transform or not v.obstacle) for v in variables)
    )


def read_labels(graph: ModelGraph, shapes: Mapping[str, Shape]) -> Labels:
    explicit, count = dict[str, Array](), 0
    for variable in (v for v in graph.free if v.discrete):
        explicit[variable.name] = count + flat_indices(shapes[variable.name])
        count += explicit[variable.name].size
    children = [v for v in graph.variables.values() if v.parents & explicit.keys()]
    if others := [v.name for v in children if not v.observed]:
        reason = f"{quoted(others)} depends on the labels {quoted(explicit)}, and is not data"
        raise Refused(explicit, reason, kind=Kind.UNSUPPORTED)
    mixtures = [v for v in graph.variables.values() if _is_mixture(v) and v not in children]
    point = {v.name: np.full(shapes[v.name], 0.5) for v in graph.free if not v.discrete}
    trial = {name: Owned(np.zeros(x.shape, dtype=int), x) for name, x in explicit.items()}
    walk = owner_walker(graph, point | trial)

    supports = {len(finite_support(graph, graph.variables[name]) or ()) for name in explicit}
    supports |= {walk([v.inputs[1]])[0].shape[-1] for v in mixtures}
    names = [*explicit, *(v.name for v in mixtures)]
    if len(supports) > 1 or not 2 <= (components := min(supports)) <= limits.MAX_COMPONENTS:
        raise Refused(
            names,
            f"There are {' and '.join(map(str, sorted(supports)))} components in {quoted(names)}, "
            f"where one number from 2 to {limits.MAX_COMPONENTS} is needed",
            kind=Kind.UNSUPPORTED,
        )
    owners = {variable.name: _owners(graph, walk, variable) for variable in children} | explicit
    potentials = [name for name, x in graph.potentials.items() if x.parents & explicit.keys()]
    terms = [term for name in potentials for term in _owned_terms(graph, walk, name)]
    cases, penalties = [], []
    for value in range(components if explicit else 0):
        fixed = {name: pt.constant(np.full(x.shape, value)) for name, x in explicit.items()}
        known = {symbol: symbol for symbol in graph.symbols}
        known |= {graph.variables[name].symbol: x for name, x in fixed.items()}
        clone = Walker(known, _clone, lambda symbol: symbol)
        penalties += [Penalty(clone([term])[0], value, whose) for term, whose in terms]
        for variable in (graph.variables[name] for name in owners):
            assert variable.node is not None
            node = _clone(variable.node, clone(variable.node.inputs))[0].owner
            data = fixed.get(variable.name, variable.value)
            if variable.name in explicit and (pair := _of_pair(graph, variable, shapes)):
                node, data = (
                    pair[0],
                    pt.constant(np.full(explicit[variable.name].shape, int(value == pair[1]))),
                )
            case = _observing(graph, variable, node, data)
            cases.append(Case(case, value, owners[variable.name], variable.name in explicit))
    for variable in mixtures:
        y = graph.observed_value(variable)
        numbers = count + flat_indices(y.shape[: y.ndim - variable.support_ndim])
        cases += _of_mixture(graph, variable, numbers, components)
        count += numbers.size
    left = {*graph.variables, *graph.potentials} - {case.variable.name for case in cases}
    rest = graph.restricted(left.difference(potentials))
    return Labels(count, components, cases, explicit, rest, penalties)


def _owned_terms(graph: ModelGraph, walk: Walker, name: str) -> Iterator[tuple[Symbol, Array]]:
    """Arrays whose elements add up to a Potential, and the label that each depends on."""
    pending = [graph.potentials[name].symbol]
    while pending:
        term = pending.pop()
        op = term.owner and core_op(term.owner.op)
        if isinstance(op, (Sum, *IDENTITIES)):
            pending.append(term.owner.inputs[0])
        elif isinstance(op, ps.Add) and not term.ndim:
            pending += term.owner.inputs
        else:
            try:
                [x] = walk([term])
            except (Unsupported, NotImplementedError, *FAILURES) as error:
                labels = graph.potentials[name].parents & {v.name for v in graph.free if v.discrete}
                reason = f"Each term of `{name}` must depend on one label of {quoted(labels)}"
                reason += f", and they reach it through {error}"
                raise Refused(labels, reason, kind=Kind.UNSUPPORTED) from None
            yield term, x.owners if isinstance(x, Owned) else np.full(np.shape(x), NO_ONE)


def _of_pair(
    graph: ModelGraph, label: Variable, shapes: Mapping[str, Shape]
) -> tuple[Node, int] | None:
    """`Bernoulli(w[i])` on a Dirichlet pair, as the Categorical that is conjugate to it; and i."""
    if label.kind != "Bernoulli" or len(label.parents) != 1:
        return None
    [parent], node = (graph.variables[x] for x in label.parents), label.parameters["p"].owner
    while node and type(node.op) is DimShuffle:
        node = node.inputs[0].owner
    is_element = node and type(node.op) is Subtensor and not node.outputs[0].ndim
    if not (is_element and parent.kind == "Dirichlet" and shapes[parent.name] == (2,)):
        return None
    if node.inputs[0] is not parent.symbol or not isinstance(node.inputs[1], Constant):
        return None
    categorical = basic.categorical.make_node(label.op.rng_param(label.node), None, parent.symbol)
    return categorical, int(node.inputs[1].data) % 2


def _is_mixture(variable: Variable) -> bool:
    op = variable.op
    return (
        variable.observed
        and bool(variable.parents)
        and is_builtin(op)
        and display_name(op) == "Mixture"
    )


def _clone(node: Node, inputs: list[Symbol]) -> list[Symbol]:
    """Labels are held as int64, whatever their own dtype."""
    pairs = zip(inputs, node.inputs, strict=True)
    return cloned(
        node, [x if x is old or x.dtype == old.dtype else x.astype(old.dtype) for x, old in pairs]
    )


def _owners(graph: ModelGraph, walk: Walker, variable: Variable) -> Array:
    y, op = graph.observed_value(variable), variable.op
    batch = y.shape[: y.ndim - variable.support_ndim]
    try:
        if variable.distribution:
            core_ndims = variable.distribution.core_ndims
        elif is_builtin(op) and not variable.support_ndim and display_name(op) not in _COMPOSITE:
            core_ndims = (0,) * len(op.dist_params(variable.node))
        else:
            raise Unsupported("its distribution")
        return np.broadcast_to(
            parameter_owners(walk, op.dist_params(variable.node), core_ndims), batch
        )
    except (Unsupported, NotImplementedError, *FAILURES) as error:
        labels = variable.parents & {v.name for v in graph.free if v.discrete}
        raise Refused(
            labels,
            f"Each row of `{variable.name}` must depend on one label of {quoted(labels)}, and they "
            f"reach it through {error}",
            kind=Kind.UNSUPPORTED,
        ) from None


_COMPOSITE = ("Censored", "Hurdle", "Mixture", "Truncated")


def _of_mixture(
    graph: ModelGraph, variable: Variable, owners: Array, components: int
) -> list[Case]:
    assert variable.node is not None
    rng, weights, *parts = variable.node.inputs
    nodes = [part.owner for part in parts]
    if len(nodes) == 1:
        nodes = [_component(variable, nodes[0], value) for value in range(components)]
    prior, cases = basic.categorical.make_node(rng, None, weights), []
    for value, node in enumerate(nodes):
        label = pt.constant(np.full(owners.shape, value))
        cases.append(Case(_observing(graph, variable, prior, label), value, owners, True))
        cases.append(Case(_observing(graph, variable, node, variable.value), value, owners))
    return cases


def _component(mixture: Variable, node: Node, value: int) -> Node:
    """One of a batch, whose last axis runs over the components."""
    op, parameters = node.op, []
    known = distribution_of(op)
    if known is None and (op.ndim_supp or not is_builtin(op) or display_name(op) in _COMPOSITE):
        reason = f"The components of `{mixture.name}` are a batch of {display_name(op)}"
        raise Refused(mixture.parents, reason, kind=Kind.UNSUPPORTED)
    for index, symbol in enumerate(op.dist_params(node)):
        core = known.core_ndims[index] if known else 0
        if symbol.ndim > core:
            place = 0 if symbol.type.broadcastable[-1 - core] else value
            symbol = symbol[(..., place, *[slice(None)] * core)]
        parameters.append(symbol)
    return with_parameters(node, parameters)


def _observing(graph: ModelGraph, variable: Variable, node: Node, value: Symbol) -> Variable:
    distribution = distribution_of(node.op)
    uses = node.op.dist_params(node) if distribution else node.inputs
    return dataclasses.replace(
        variable,
        symbol=node.default_output(),
        node=node,
        distribution=distribution,
        label=display_name(node.op),
        value=value,
        size=None,
        parents=frozenset(free_ancestors(graph, uses)),
    )


def without_order(graph: ModelGraph) -> tuple[ModelGraph, list[str]]:
    """The model without its `ordered` transforms, and the variables that had one."""
    ordered = [variable.name for variable in graph.free if is_increasing(variable)]
    plain = {
        n: dataclasses.replace(graph.variables[n], obstacle="", transform=None) for n in ordered
    }
    return dataclasses.replace(graph, variables={**graph.variables, **plain}), ordered
