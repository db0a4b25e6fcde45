"""Reads a PyMC model into plain records. The model itself is never changed."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.model.core import BaseModel, modelcontext
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.elemwise import DimShuffle
from pytensor.xtensor.type import XTensorType

from conjmc.graph.density.transforms import keeps_support
from conjmc.graph.distributions import FLAT, display_name, distribution_of
from conjmc.graph.evaluate.familiar import require_familiar
from conjmc.graph.evaluate.interpreter import leaf_value
from conjmc.graph.model import ModelGraph, Potential, Variable, with_parameters
from conjmc.graph.ops.hurdle import as_plain
from conjmc.graph.read.carried import unfold
from conjmc.graph.read.rebuild import substituted
from conjmc.graph.walk import Node, Symbol, Walker


def model_in_context(model: Any) -> Any:
    """`model`, or with None the one on this thread's context stack."""
    if model is not None and not isinstance(model, BaseModel):
        raise TypeError(f"`model` must be a `pm.Model`, not a {type(model).__name__}")
    return modelcontext(model)


def read_model(model: Any, copy_constants: bool = False) -> ModelGraph:
    """The model as records. Constants share the user's memory, unless `copy_constants`."""
    named = [*model.basic_RVs, *model.deterministics, *model.potentials, *model.data_vars]
    values = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    plain = without_dims([*named, *values])
    random = {rv.name: _untransposed(plain[rv])[0] for rv in model.basic_RVs}
    old = unfold(random, model.named_vars)
    if priors := {random[name]: variable.symbol for name, variable in old.priors.items()}:
        plain = dict(zip(plain, substituted(list(plain.values()), priors), strict=True))

    variables, observations, observed = {}, {}, set(model.observed_RVs)
    for rv in model.basic_RVs:
        symbol, axes = _untransposed(plain[rv])
        value = None
        if rv in observed:
            value = plain[model.rvs_to_values[rv]]
            value = value if axes == tuple(sorted(axes)) else value.transpose(*np.argsort(axes))
            observations[symbol] = value
        transform, initval = model.rvs_to_transforms[rv], model.rvs_to_initial_values.get(rv)
        if prior := old.priors.get(rv.name):
            transform, initval = prior.transform, prior.initval if initval is None else initval
        variable = _variable(rv.name, symbol, axes, value, transform)
        variables[rv.name] = dataclasses.replace(variable, initval=initval)
    variables |= old.observed
    observations |= {variable.symbol: variable.value for variable in old.observed.values()}

    free = {v.symbol: frozenset([v.name]) for v in variables.values() if not v.observed}
    reach = Walker(free, _union, lambda _: frozenset(), observations)
    for name, variable in variables.items():
        parents = frozenset[str]().union(*reach(variable.inputs))
        variables[name] = dataclasses.replace(variable, parents=parents)

    symbols = list(ancestors(plain.values()))
    leaves = [symbol for symbol in symbols if symbol.owner is None]
    data = {leaf: leaf_value(leaf) for leaf in leaves if isinstance(leaf, SharedVariable)}
    if copy_constants:
        data |= {leaf: copy.copy(leaf_value(leaf)) for leaf in leaves if isinstance(leaf, Constant)}
    potentials = {p.name: Potential(plain[p], reach([plain[p]])[0]) for p in model.potentials}
    return ModelGraph(
        variables={name: variables[name] for name in _parents_first(variables)},
        deterministics={symbol.name: plain[symbol] for symbol in model.deterministics},
        potentials=potentials | old.potentials,
        observations=observations,
        data=data,
        named_data={symbol.name: next(graph_inputs([plain[symbol]])) for symbol in model.data_vars},
        unreadable=_why_unreadable(symbols),
        carried=old.carried,
    )


def _why_unreadable(symbols: Sequence[Symbol]) -> str:
    try:
        require_familiar(symbol.owner for symbol in symbols if symbol.owner)
    except NotImplementedError as error:
        return str(error)
    return ""


def _parents_first(variables: Mapping[str, Variable]) -> list[str]:
    """The model's own order where that will do, and one that is the same in every run."""
    place = {name: i for i, name in enumerate(variables)}
    if all(place[p] < place[v.name] for v in variables.values() for p in v.parents):
        return list(variables)
    parents = {name: sorted(variable.parents) for name, variable in variables.items()}
    return list(TopologicalSorter(parents).static_order())


def _union(node: Node, inputs: list[frozenset[str]]) -> list[frozenset[str]]:
    return [frozenset[str]().union(*inputs)] * len(node.outputs)


def without_dims(symbols: Sequence[Symbol]) -> dict[Symbol, Symbol]:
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
    node, obstacle, restricting = symbol.owner, "", None
    if isinstance(node.op, MinibatchRandomVariable):
        obstacle = "is rescaled by `total_size`"
    elif value is None and not keeps_support(transform, symbol):
        obstacle = f"has the transform `{transform.name}`, which may restrict its support"
        restricting = transform
    made = functools.partial(
        Variable, name, symbol, axes=axes, obstacle=obstacle, transform=restricting
    )

    if isinstance(node.op, PartialObservedRV) and len(node.inputs) == 2:
        whole, mask = node.inputs
        plain = as_plain(whole.owner)
        if not node.op.ndim_supp and distribution_of(plain.op):
            # PyMC splits most scalar distributions like this itself.
            cells, symbols = mask if value is None else ~mask, plain.op.dist_params(plain)
            parameters = [pt.broadcast_to(p, mask.shape)[cells] for p in symbols]
            node = with_parameters(plain, parameters)
        elif value is None:
            return made(None, FLAT, "missing cells", None, mask.sum()[None])
        else:
            blank = pt.zeros(mask.shape, dtype=whole.dtype)
            node, value = whole.owner, blank[mask].set(node.outputs[1])[~mask].set(value)
    elif value is not None:
        node = as_plain(node)

    distribution = distribution_of(node.op)
    size = node.op.size_param(node) if distribution else None
    return made(node, distribution, display_name(node.op), value, size)
