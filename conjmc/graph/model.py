"""Reads a PyMC model into plain records. The model itself is never changed."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.scalar import Cast
from pytensor.tensor.elemwise import DimShuffle
from pytensor.xtensor.type import XTensorType

from conjmc.arrays import Array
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
    parents: frozenset[str] = frozenset()

    @property
    def observed(self) -> bool:
        return self.value is not None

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
class ModelGraph:
    """A model's variables, parents first, with its data as it was when it was read."""

    variables: Mapping[str, Variable]
    deterministics: Mapping[str, Symbol]
    potentials: Mapping[str, frozenset[str]]
    observations: Mapping[Symbol, Symbol]
    data: Mapping[Symbol, Any]
    named_data: Mapping[str, Symbol]

    @property
    def free(self) -> list[Variable]:
        return [variable for variable in self.variables.values() if not variable.observed]

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(variable.symbol for variable in self.variables.values())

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

    def with_data(self, data: Mapping[str, Any]) -> "ModelGraph":
        replaced = {self.named_data[name]: values for name, values in data.items()}
        return dataclasses.replace(self, data={**self.data, **replaced})


def read_model(model: Any) -> ModelGraph:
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

    shared = [s for s in graph_inputs(list(plain.values())) if isinstance(s, SharedVariable)]
    return ModelGraph(
        variables={name: variables[name] for name in _parents_first(variables)},
        deterministics={symbol.name: plain[symbol] for symbol in model.deterministics},
        potentials={symbol.name: reach([plain[symbol]])[0] for symbol in model.potentials},
        observations=observations,
        data={symbol: leaf_value(symbol) for symbol in shared},
        named_data={symbol.name: next(graph_inputs([plain[symbol]])) for symbol in model.data_vars},
    )


def _parents_first(variables: Mapping[str, Variable]) -> list[str]:
    """The model's own order where that will do, and one that is the same in every run."""
    place = {name: i for i, name in enumerate(variables)}
    if all(place[p] < place[v.name] for v in variables.values() for p in v.parents):
        return list(variables)
    parents = {name: sorted(variable.parents) for name, variable in variables.items()}
    return list(TopologicalSorter(parents).static_order())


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
    node, obstacle = symbol.owner, ""
    if isinstance(node.op, MinibatchRandomVariable):
        obstacle = "is rescaled by `total_size`"
    elif value is None and not keeps_support(transform, symbol):
        obstacle = f"has the transform `{transform.name}`, which may restrict its support"

    if isinstance(node.op, PartialObservedRV):
        whole, mask = node.inputs
        if value is None:
            size = mask.sum()[None]
            return Variable(name, symbol, None, FLAT, "missing cells", None, size, axes, obstacle)
        blank = pt.zeros(mask.shape, dtype=whole.dtype)
        node, value = whole.owner, blank[mask].set(node.outputs[1])[~mask].set(value)

    distribution = distribution_of(node.op)
    size = node.op.size_param(node) if distribution else None
    return Variable(
        name, symbol, node, distribution, display_name(node.op), value, size, axes, obstacle
    )
