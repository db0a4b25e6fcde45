"""Copies of expressions and observed variables that read other symbols."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor.einsum import Einsum

from conjmc.graph.model import ModelGraph, Variable, with_parameters
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Shape


def substituted(
    symbols: Sequence[Symbol],
    new: Mapping[Symbol, Symbol],
    aliases: Mapping[Symbol, Symbol] | None = None,
) -> list[Symbol]:
    """Copies that read the `new` symbols. Nothing above those is visited."""
    return Walker(new, cloned, _itself, aliases)(symbols)


def cloned(node: Node, inputs: list[Symbol]) -> list[Symbol]:
    """The outputs of the node on other inputs. They keep their names, which mark variables."""
    outputs = node.outputs
    if any(a is not b for a, b in zip(inputs, node.inputs, strict=True)):
        outputs = node.clone_with_new_inputs(inputs, strict=False).outputs
        for symbol, old in zip(outputs, node.outputs, strict=True):
            symbol.name = old.name
    return list(outputs)


def rebuilt(graph: ModelGraph, variable: Variable, new: Mapping[Symbol, Symbol]) -> Variable:
    """The variable with `new` symbols for some inputs, and the shape that they give it.

    An einsum is replaced by its steps.
    """
    assert variable.node is not None
    known = {v.symbol: v.symbol for v in graph.free} | dict(new)
    rebuild = Walker(known, _rebuild, _itself, graph.observations)
    uses = variable.parameters.values() if variable.distribution else variable.node.inputs
    value, *inputs = rebuild([variable.value, *uses])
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


def _itself(symbol: Symbol) -> Symbol:
    return symbol


def _rebuild(node: Node, inputs: list[Symbol]) -> list[Symbol]:
    if not isinstance(node.op, Einsum):
        return cloned(node, inputs)
    known = dict(zip(node.op.inner_inputs, inputs, strict=True))
    remake = Walker(known, lambda step, x: step.op.make_node(*x).outputs, _itself)
    return remake(node.op.inner_outputs)
