"""A PyMC model as plain records."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RNGConsumerOp

from conjmc.errors import quoted
from conjmc.graph.compat import STORES_OBSERVED_INPUTS
from conjmc.graph.distributions import Distribution, distribution_of
from conjmc.graph.evaluate.interpreter import casts_to_integer, evaluator
from conjmc.graph.evaluate.rearrange import IDENTITIES
from conjmc.graph.ops.hurdle import as_plain
from conjmc.graph.walk import Node, Symbol, Walker, nodes_between
from conjmc.numerics.arrays import Array


@dataclass(frozen=True)
class Variable:
    """A free or observed variable.

    Attributes
    ----------
    symbol
        What the rest of the graph refers to.
    node
        The distribution and its parameters. None for the missing cells of a multivariate
        observation, whose density is part of that observation's.
    value
        For an observed variable, the value that its density is taken at.
    axes
        The transposition from `symbol` to the variable as the user sees it.
    obstacle
        What makes the density differ from that of `node`, if anything does.
    transform
        The user's own transform, if it may restrict the support.
    parents
        The free variables that its density depends on.
    initval
        The model's start value or strategy, as the user gave it.
    built
        Where `Density` keeps a graph that is slow to build. A changed copy starts without it.
    """

    name: str
    symbol: Symbol
    node: Node | None
    distribution: Distribution | None
    label: str
    value: Symbol | None
    size: Symbol | None
    axes: tuple[int, ...]
    obstacle: str = ""
    transform: Any = None
    parents: frozenset[str] = frozenset()
    initval: Any = dataclasses.field(default=None, compare=False)
    built: list[Any] = dataclasses.field(default_factory=list, init=False, compare=False)

    @property
    def observed(self) -> bool:
        return self.value is not None

    @property
    def op(self) -> Any:
        """The op of `node`, or None."""
        return self.node and self.node.op

    @property
    def inputs(self) -> list[Symbol]:
        """What its density is computed from, other than a free variable's own value."""
        uses = list(self.node.inputs) if self.node else []
        return [*uses, self.value] if self.observed else uses

    @property
    def distributed(self) -> Symbol:
        """The output of `node` that has its density."""
        assert self.node is not None
        return self.symbol if self.symbol.owner is self.node else self.node.default_output()

    @property
    def discrete(self) -> bool:
        return not self.symbol.dtype.startswith("float")

    @property
    def kind(self) -> str | None:
        """The distribution's name, if it is one that conjmc can read."""
        return self.distribution.name if self.distribution else None

    @property
    def trials(self) -> Symbol | None:
        """The number of trials, if it counts successes among them."""
        has_trials = self.kind in ("Binomial", "BetaBinomial", "Multinomial")
        return self.parameters["n"] if has_trials else None

    @functools.cached_property
    def parameters(self) -> Mapping[str, Symbol]:
        if self.node is None or self.distribution is None:
            return {}
        symbols = self.node.op.dist_params(self.node)
        return dict(zip(self.distribution.parameters, symbols, strict=True))

    @property
    def support_ndim(self) -> int:
        return int(getattr(self.op, "ndim_supp", 0) or 0)

    def to_user_axes(self, values: Array) -> Array:
        """From the order of axes of `symbol`. Leading axes, as of draws, stay where they are."""
        lead = values.ndim - len(self.axes)
        return values.transpose((*range(lead), *(lead + axis for axis in self.axes)))

    def from_user_axes(self, values: Array) -> Array:
        """The inverse of `to_user_axes`."""
        lead = values.ndim - len(self.axes)
        return values.transpose((*range(lead), *(lead + np.argsort(self.axes))))


@dataclass(frozen=True)
class Potential:
    symbol: Symbol
    parents: frozenset[str]


@dataclass(frozen=True)
class Carried:
    """The free variables, observations and Potentials that stand for an earlier posterior.

    Together they are a prior, whose density integrates to `exp(log_normalizer)`. `sources` has the
    statistics or the rows that each observed variable was made from.
    """

    names: frozenset[str] = frozenset()
    observed: frozenset[str] = frozenset()
    log_normalizer: float = 0.0
    sources: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class ModelGraph:
    """A model's variables, parents first, with its data as it was when it was read.

    `unreadable` says why the graph cannot be trusted to mean what it seems to, if so.
    """

    variables: Mapping[str, Variable]
    deterministics: Mapping[str, Symbol]
    potentials: Mapping[str, Potential]
    observations: Mapping[Symbol, Symbol]
    data: Mapping[Symbol, Any]
    named_data: Mapping[str, Symbol]
    unreadable: str = ""
    carried: Carried = Carried()

    @property
    def free(self) -> list[Variable]:
        return [variable for variable in self.variables.values() if not variable.observed]

    @property
    def observed(self) -> list[Variable]:
        """The model's own observed variables."""
        earlier = self.carried.observed
        return [v for v in self.variables.values() if v.observed and v.name not in earlier]

    @property
    def earlier(self) -> list[Variable]:
        """The observed variables that are part of a carried prior."""
        return [v for v in self.variables.values() if v.name in self.carried.observed]

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        """Every variable's symbol, and those of observations that statistics have replaced."""
        return frozenset([*(v.symbol for v in self.variables.values()), *self.observations])

    @property
    def density_inputs(self) -> list[Symbol]:
        """What the joint density is computed from: parameters, observations and Potentials."""
        uses = [symbol for variable in self.variables.values() for symbol in variable.inputs]
        return [*uses, *(potential.symbol for potential in self.potentials.values())]

    @functools.cached_property
    def input_size(self) -> int:
        """How many numbers the density reads: its data, covariates and other constants."""
        leaves = graph_inputs(self.density_inputs)
        return sum(np.size(self.data.get(leaf, getattr(leaf, "data", 0))) for leaf in leaves)

    def evaluator(self, point: Mapping[str, Any] | None = None) -> Walker:
        """Evaluates expressions, given values for the free variables that they use."""
        return evaluator(self.known(point or {}), self.observations)

    def known(self, point: Mapping[str, Any]) -> dict[Symbol, Any]:
        return {**self.data, **{self.variables[name].symbol: x for name, x in point.items()}}

    def observed_value(self, variable: Variable) -> Array:
        return np.asarray(self.evaluator()([variable.symbol])[0])

    def has_data(self, variable: Variable) -> bool:
        try:
            return bool(self.observed_value(variable).size)
        except NotImplementedError:  # a minibatch
            return True

    def uncast_data(self, variable: Variable) -> Array | None:
        """The real numbers that PyMC truncates to get a discrete variable's data, if it does."""
        value = self.observations[variable.symbol]
        while value.owner and isinstance(value.owner.op, (DimShuffle, *IDENTITIES)):
            value = value.owner.inputs[0]
        if value.owner and casts_to_integer(value.owner):
            [source] = self.evaluator()(value.owner.inputs)
            return np.asarray(source) if source.dtype.kind == "f" else None
        return None

    def observed_data(self) -> dict[str, Array]:
        return {v.name: np.array(v.to_user_axes(self.observed_value(v))) for v in self.observed}

    def constant_data(self) -> dict[str, Array]:
        """The `pm.Data` that is not observed."""
        values = self.observations.values()
        observed = set(values if STORES_OBSERVED_INPUTS else graph_inputs(values))
        named = {name: symbol for name, symbol in self.named_data.items() if symbol not in observed}
        stored = zip(named.items(), self.evaluator()(list(named.values())), strict=True)
        # The evaluator widens floats, and PyMC's predictive refuses data wider than the model's.
        return {
            name: np.array(x, np.float32 if symbol.dtype == "float32" else None)
            for (name, symbol), x in stored
        }

    def random_nodes(self, symbols: Iterable[Symbol]) -> list[Node]:
        """The random nodes behind `symbols` that are not variables of the model."""
        nodes = nodes_between(self.symbols, symbols)
        return [node for node in nodes if isinstance(node.op, RNGConsumerOp)]

    def whole(self, name: str) -> Variable:
        """A variable with its own parameters, though it be a hurdle or split at its gaps."""
        if (variable := self.variables.get(name)) is not None:
            if variable.node is None or (plain := as_plain(variable.node)) is variable.node:
                return variable
            return dataclasses.replace(variable, node=plain, distribution=distribution_of(plain.op))
        seen, unseen = (self.variables.get(f"{name}_{half}") for half in ("observed", "unobserved"))
        if name not in self.deterministics or seen is None or unseen is None:
            observed = quoted(v.name for v in self.observed)
            raise KeyError(
                f"`{name}` is not a random variable of the model, which observes {observed}"
            )
        node, parents = seen.node, seen.parents - {unseen.name}
        if node is not None and unseen.node is not None and seen.distribution is not None:
            pairs = zip(seen.parameters.values(), unseen.parameters.values(), strict=True)
            node = with_parameters(node, [_common_source(*pair) for pair in pairs])
        axes = tuple(range(self.deterministics[name].type.ndim))
        return dataclasses.replace(seen, name=name, node=node, parents=parents, axes=axes)

    def restricted(self, names: Set[str]) -> "ModelGraph":
        """These variables and Potentials alone. They must include their own parents."""
        variables = {name: v for name, v in self.variables.items() if name in names}
        potentials = {name: p for name, p in self.potentials.items() if name in names}
        return dataclasses.replace(
            self, variables=variables, potentials=potentials, deterministics={}
        )

    def observing(self, values: Mapping[str, Array]) -> "ModelGraph":
        """The model in which these free variables were seen to have these values."""
        variables = {
            name: dataclasses.replace(
                v,
                parents=v.parents.difference(values),
                value=v.symbol if name in values else v.value,
            )
            for name, v in self.variables.items()
        }
        seen = {variables[name].symbol: variables[name].symbol for name in values}
        observations = {**self.observations, **seen}
        return dataclasses.replace(
            self, variables=variables, observations=observations, data=self.known(values)
        )

    def with_data(self, data: Mapping[str, Any]) -> "ModelGraph":
        replaced = {self.named_data[name]: values for name, values in data.items()}
        return dataclasses.replace(self, data={**self.data, **replaced})


def with_parameters(node: Node, parameters: Iterable[Symbol]) -> Node:
    """The same distribution, with the shape of these parameters."""
    if hasattr(node.op, "rv_op"):
        return node.op.rv_op(*parameters).owner
    return node.op.make_node(node.inputs[0], None, *parameters)


def _common_source(first: Symbol, second: Symbol) -> Symbol:
    """The expression that both were indexed from."""
    sources = {first}
    while first.owner:
        sources.add(first := first.owner.inputs[0])
    while second not in sources and second.owner:
        second = second.owner.inputs[0]
    return second
