"""Copies of an observed variable that read other arrays."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor.einsum import Einsum

from conjmc.graph.model import ModelGraph, Variable, with_parameters
from conjmc.graph.read.carried import cloned
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Shape

type Boxed = list[Symbol]  # the walker would take a symbol's `size` for a number


def rebuilt(graph: ModelGraph, variable: Variable, new: Mapping[Symbol, Symbol]) -> Variable:
    """The variable with `new` symbols for some inputs, and the shape that they give it.

    An einsum is replaced by its steps.
    """
    assert variable.node is not None
    known = {v.symbol: [v.symbol] for v in graph.free} | {old: [x] for old, x in new.items()}
    rebuild = Walker(known, _rebuild, _boxed, graph.observations)
    uses = variable.parameters.values() if variable.distribution else variable.node.inputs
    value, *inputs = (symbol for [symbol] in rebuild([variable.value, *uses]))
    if variable.distribution:
        return with_node(variable, with_parameters(variable.node, inputs), value)
    inputs = list(map(_at_width_of, variable.node.inputs, inputs))
    node = variable.node.clone_with_new_inputs(inputs, strict=False)
    symbol = node.outputs[variable.distributed.index]
    with contextlib.suppress(NotImplementedError):  # it then takes the model's own shape only
        symbol = change_dist_size(symbol, tuple(value.shape)[: value.ndim - variable.support_ndim])
    return dataclasses.replace(variable, symbol=symbol, node=symbol.owner, value=value)


def with_node(variable: Variable, node: Node, value: Symbol) -> Variable:
    symbol, size = node.default_output(), node.op.size_param(node)
    return dataclasses.replace(variable, symbol=symbol, node=node, value=value, size=size)


def at_rows(parameters: Iterable[Symbol], shape: Shape, rows: Any) -> list[Symbol]:
    """Each parameter at some `rows` of data of this shape. One that all rows share is a scalar."""
    return [
        x.squeeze() if all(x.type.broadcastable) else pt.broadcast_to(x, shape)[rows]
        for x in parameters
    ]


def _at_width_of(old: Symbol, new: Symbol) -> Symbol:
    """A symbolic distribution takes only the dtypes that it was built for."""
    before, after = (getattr(symbol.type, "dtype", "") for symbol in (old, new))
    return new.astype(before) if before != after and before[0] == after[0] else new


def _boxed(symbol: Symbol) -> Boxed:
    return [symbol]


def _remake(node: Node, inputs: list[Boxed]) -> list[Boxed]:
    return list(map(_boxed, node.op.make_node(*(symbol for [symbol] in inputs)).outputs))


def _rebuild(node: Node, inputs: list[Boxed]) -> list[Boxed]:
    if isinstance(node.op, Einsum):
        known = dict(zip(node.op.inner_inputs, inputs, strict=True))
        return Walker(known, _remake, _boxed)(node.op.inner_outputs)
    return cloned(node, inputs)
