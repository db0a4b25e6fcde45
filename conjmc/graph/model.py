"""Reads a PyMC model into plain records. The model itself is never changed."""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, applys_between, graph_inputs
from pytensor.scalar import Cast
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.xtensor.type import XTensorType

from conjmc.arrays import Array
from conjmc.errors import quoted
from conjmc.graph.distributions import FLAT, Distribution, display_name, distribution_of
from conjmc.graph.evaluate import core_op, evaluator, leaf_value
from conjmc.graph.rearrange import IDENTITIES
from conjmc.graph.transforms import keeps_support
from conjmc.graph.walk import Node, Symbol, Walker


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

    @property
    def observed(self) -> bool:
        return self.value is not None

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
    def parameters(self) -> dict[str, Symbol]:
        if self.node is None or self.distribution is None:
            return {}
        symbols = self.node.op.dist_params(self.node)
        return dict(zip(self.distribution.parameters, symbols, strict=True))

    @property
    def support_ndim(self) -> int:
        return int(getattr(self.node.op, "ndim_supp", 0) or 0) if self.node else 0


@dataclass(frozen=True)
class Potential:
    symbol: Symbol
    parents: frozenset[str]


@dataclass(frozen=True)
class ModelGraph:
    """A model's variables, parents first, with its data as it was when it was read."""

    variables: Mapping[str, Variable]
    deterministics: Mapping[str, Symbol]
    potentials: Mapping[str, Potential]
    observations: Mapping[Symbol, Symbol]
    data: Mapping[Symbol, Any]
    named_data: Mapping[str, Symbol]

    @property
    def free(self) -> list[Variable]:
        return [variable for variable in self.variables.values() if not variable.observed]

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(variable.symbol for variable in self.variables.values())

    @functools.cached_property
    def input_size(self) -> int:
        """How many numbers the density reads: its data, covariates and other constants."""
        uses = [
            symbol for variable in self.variables.values() for symbol in _dependencies(variable)
        ]
        leaves = graph_inputs(
            [*uses, *(potential.symbol for potential in self.potentials.values())]
        )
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
        if value.owner and isinstance(core_op(value.owner.op), Cast) and value.dtype[0] in "iu":
            [source] = self.evaluator()(value.owner.inputs)
            return np.asarray(source) if source.dtype.kind == "f" else None
        return None

    def observed_data(self) -> dict[str, Array]:
        observed = (variable for variable in self.variables.values() if variable.observed)
        return {v.name: np.array(self.observed_value(v).transpose(v.axes)) for v in observed}

    def constant_data(self) -> dict[str, Array]:
        """The `pm.Data` that is not observed."""
        observed = set(graph_inputs(self.observations.values()))
        named = {name: symbol for name, symbol in self.named_data.items() if symbol not in observed}
        return dict(zip(named, map(np.array, self.evaluator()(list(named.values()))), strict=True))

    def random_ops(self, symbols: Iterable[Symbol]) -> list[Any]:
        """The random ops behind `symbols` that are not variables of the model."""
        nodes = applys_between(self.symbols, [s for s in symbols if s not in self.symbols])
        own = (node for node in nodes if self.symbols.isdisjoint(node.outputs))
        return [node.op for node in own if isinstance(node.op, RNGConsumerOp)]

    def whole(self, name: str) -> Variable:
        """A variable; if PyMC split it in two for the gaps in its data, as it was before."""
        if name in self.variables:
            return self.variables[name]
        seen, unseen = (self.variables.get(f"{name}_{half}") for half in ("observed", "unobserved"))
        if name not in self.deterministics or seen is None or unseen is None:
            observed = quoted(v.name for v in self.variables.values() if v.observed)
            raise KeyError(
                f"`{name}` is not a random variable of the model, which observes {observed}"
            )
        node, parents = seen.node, seen.parents - {unseen.name}
        if node is not None and unseen.node is not None and seen.distribution is not None:
            pairs = zip(seen.parameters.values(), unseen.parameters.values(), strict=True)
            parameters = [_common_source(*pair) for pair in pairs]
            symbolic = hasattr(node.op, "rv_op")
            node = (
                node.op.rv_op(*parameters).owner
                if symbolic
                else node.op.make_node(node.inputs[0], None, *parameters)
            )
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


def read_model(model: Any, copy_constants: bool = False) -> ModelGraph:
    """A constant shares its memory with the array it was made from, unless `copy_constants`."""
    named = [*model.basic_RVs, *model.deterministics, *model.potentials, *model.data_vars]
    values = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    plain = _without_dims([*named, *values])

    variables, observations, observed = {}, {}, set(model.observed_RVs)
    for rv in model.basic_RVs:
        symbol, axes = _untransposed(plain[rv])
        value = None
        if rv in observed:
            value = plain[model.rvs_to_values[rv]]
            value = value if axes == tuple(sorted(axes)) else value.transpose(*np.argsort(axes))
            observations[symbol] = value
        variables[rv.name] = _variable(rv.name, symbol, axes, value, model.rvs_to_transforms[rv])

    own_names = {v.symbol: frozenset([v.name]) for v in variables.values() if not v.observed}
    reach = Walker(own_names, _union, lambda _: frozenset(), observations)
    for name, variable in variables.items():
        uses = _dependencies(variable)
        variables[name] = dataclasses.replace(variable, parents=frozenset().union(*reach(uses)))

    leaves = list(graph_inputs(list(plain.values())))
    data = {leaf: leaf_value(leaf) for leaf in leaves if isinstance(leaf, SharedVariable)}
    if copy_constants:
        data |= {leaf: copy.copy(leaf_value(leaf)) for leaf in leaves if isinstance(leaf, Constant)}
    return ModelGraph(
        variables={name: variables[name] for name in _parents_first(variables)},
        deterministics={symbol.name: plain[symbol] for symbol in model.deterministics},
        potentials={p.name: Potential(plain[p], reach([plain[p]])[0]) for p in model.potentials},
        observations=observations,
        data=data,
        named_data={symbol.name: next(graph_inputs([plain[symbol]])) for symbol in model.data_vars},
    )


def _parents_first(variables: Mapping[str, Variable]) -> list[str]:
    """The model's own order where that will do, and one that is the same in every run."""
    place = {name: i for i, name in enumerate(variables)}
    if all(place[p] < place[v.name] for v in variables.values() for p in v.parents):
        return list(variables)
    parents = {name: sorted(variable.parents) for name, variable in variables.items()}
    return list(TopologicalSorter(parents).static_order())


def _common_source(first: Symbol, second: Symbol) -> Symbol:
    """The expression that both were indexed from."""
    sources = {first}
    while first.owner:
        sources.add(first := first.owner.inputs[0])
    while second not in sources and second.owner:
        second = second.owner.inputs[0]
    return second


def _union(node: Node, inputs: list[frozenset[str]]) -> list[frozenset[str]]:
    return [frozenset[str]().union(*inputs)] * len(node.outputs)


def _dependencies(variable: Variable) -> list[Symbol]:
    uses = list(variable.node.inputs) if variable.node else []
    return [*uses, variable.value] if variable.observed else uses


def _without_dims(symbols: Sequence[Symbol]) -> dict[Symbol, Symbol]:
    """Map each symbol to its equal in a graph of plain tensors, cloned if it uses `pymc.dims`."""
    if not any(isinstance(s.type, XTensorType) for s in ancestors(symbols)):
        return {symbol: symbol for symbol in symbols}
    tensors = [s.values if isinstance(s.type, XTensorType) else s for s in symbols]
    lowered = rewrite_graph(tensors, include=("lower_xtensor",), clone=True)
    return dict(zip(symbols, lowered, strict=True))


def _untransposed(symbol: Symbol) -> tuple[Symbol, tuple[int, ...]]:
    axes = tuple(range(symbol.type.ndim))
    while isinstance(op := symbol.owner.op, DimShuffle) and not (op.drop or op.augment):
        symbol, axes = symbol.owner.inputs[0], tuple(op.new_order[axis] for axis in axes)
    return symbol, axes


def _variable(
    name: str, symbol: Symbol, axes: tuple[int, ...], value: Symbol | None, transform: Any
) -> Variable:
    node, obstacle, own_transform = symbol.owner, "", None
    if isinstance(node.op, MinibatchRandomVariable):
        obstacle = "is rescaled by `total_size`"
    elif value is None and not keeps_support(transform, symbol):
        obstacle = f"has the transform `{transform.name}`, which may restrict its support"
        own_transform = transform

    if isinstance(node.op, PartialObservedRV):
        whole, mask = node.inputs
        if not node.op.ndim_supp and distribution_of(whole.owner.op):
            # PyMC splits most scalar distributions like this itself.
            op, own = whole.owner.op, mask if value is None else ~mask
            parameters = [pt.broadcast_to(p, mask.shape)[own] for p in op.dist_params(whole.owner)]
            node = op.rv_op(*parameters).owner
        elif value is None:
            size = mask.sum()[None]
            return Variable(
                name, symbol, None, FLAT, "missing cells", None, size, axes, obstacle, own_transform
            )
        else:
            blank = pt.zeros(mask.shape, dtype=whole.dtype)
            node, value = whole.owner, blank[mask].set(node.outputs[1])[~mask].set(value)

    distribution = distribution_of(node.op)
    size = node.op.size_param(node) if distribution else None
    return Variable(
        name,
        symbol,
        node,
        distribution,
        display_name(node.op),
        value,
        size,
        axes,
        obstacle,
        own_transform,
    )
