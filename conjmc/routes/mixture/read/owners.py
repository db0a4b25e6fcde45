"""Proves, op by op, that each element of an expression depends on at most one label."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i

from conjmc.forms.base import Unsupported
from conjmc.graph.evaluate import interpreter, rearrange
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Array, compact

NO_ONE = -1


@dataclass(frozen=True)
class Owned:
    """A value, and for each element the number of the label that it depends on, or `NO_ONE`."""

    value: Array
    owners: Array

    @property
    def size(self) -> int:
        return self.value.size


def owner_walker(graph: ModelGraph, point: Mapping[str, Any]) -> Walker:
    """Evaluates at a `point`, in which the labels are `Owned`. Raises `Unsupported`."""
    return Walker(graph.known(point), _apply, interpreter.leaf_value, graph.observations)


def merged(*owners: Array) -> Array:
    def both(first: Array, second: Array) -> Array:
        if np.any((first != second) & (first != NO_ONE) & (second != NO_ONE)):
            raise Unsupported("several labels at once")
        return np.asarray(np.maximum(first, second))

    return functools.reduce(both, map(compact, owners), np.array(NO_ONE))


def along(owners: Array, axes: Sequence[int]) -> Array:
    """The one owner along these axes, which are kept with length 1."""
    top = compact(owners).max(tuple(axes), keepdims=True, initial=NO_ONE)
    merged(top, owners)
    return np.asarray(top)


def _apply(node: Node, inputs: list[Any]) -> Sequence[Any]:
    values = [x.value if isinstance(x, Owned) else x for x in inputs]
    owners = {i: x.owners for i, x in enumerate(inputs) if isinstance(x, Owned)}
    if isinstance(interpreter.core_op(node.op), ps.Second):
        owners.pop(0, None)
    if owners and isinstance(node.op, OpFromGraph):
        known = dict(zip(node.op.inner_inputs, inputs, strict=True))
        return Walker(known, _apply, interpreter.leaf_value)(node.op.inner_outputs)
    results = _run(node, values)
    if not owners or isinstance(node.op, Shape | Shape_i):
        return results
    if len(results) > 1:
        raise Unsupported(f"`{interpreter.op_name(node.op)}`")
    result = np.asarray(results[0])
    return [Owned(result, np.broadcast_to(_owners(node, values, owners), result.shape))]


def _run(node: Node, values: list[Any]) -> Sequence[Any]:
    """Only shapes matter, and the trial point need not be a valid one."""
    if isinstance(node.op, CheckAndRaise):
        return values[:1]
    try:
        return interpreter.run(node, values)
    except np.linalg.LinAlgError:
        identity = np.broadcast_to(np.eye(values[0].shape[-1]), values[0].shape)
        return interpreter.run(node, [identity, *values[1:]])


def _owners(node: Node, values: list[Any], owners: Mapping[int, Array]) -> Array:
    op, moved = node.op, rearrange.moved_inputs(node)
    if isinstance(op, (Elemwise, *rearrange.IDENTITIES)):
        return merged(*owners.values())
    if isinstance(op, subtensor.AdvancedSubtensor):
        return _of_index(node, values, owners)
    if moved and owners.keys() <= set(moved):
        shapes = [np.shape(values[i]) for i in moved]
        sources = [owners.get(i, np.full(np.shape(values[i]), NO_ONE)).ravel() for i in moved]
        return np.asarray(np.concatenate(sources)[rearrange.origins(node, values, shapes)[0]])
    if isinstance(op, CAReduce):
        return along(owners[0], axes := interpreter.reduced_axes(node)).squeeze(axes)
    if type(interpreter.core_op(op)) is Dot:
        return merged(*(along(x, [-1 - i]) for i, x in owners.items()))
    if isinstance(op, Blockwise):
        batch, ndim = op.batch_ndim(node), node.outputs[0].ndim
        wholes = (along(x, range(batch, x.ndim)) for x in owners.values())
        return merged(*(x.reshape(*x.shape[:batch], *[1] * (ndim - batch)) for x in wholes))
    raise Unsupported(f"`{interpreter.op_name(op)}`")


def _of_index(node: Node, values: list[Any], owners: Mapping[int, Array]) -> Array:
    """An element has the owners of its source and of each of its indices."""
    shape, found = np.shape(values[0]), []
    index = list(subtensor.unflatten_index_variables(values[1:], node.op.idx_list))
    if any(np.asarray(values[i]).dtype == bool for i in range(1, len(values))) and owners.keys() - {
        0
    }:
        raise Unsupported("a mask")
    for i, owned in owners.items():
        if not i:
            found.append(owned[tuple(index)])
            continue
        numbers = np.arange(NO_ONE, owned.max() + 1)
        for axis in (axis for axis, x in enumerate(index) if x is values[i]):
            lengths = (*shape[:axis], len(numbers), *shape[axis + 1 :])
            table = np.broadcast_to(numbers.reshape(-1, *[1] * (len(shape) - axis - 1)), lengths)
            found.append(table[(*index[:axis], owned - NO_ONE, *index[axis + 1 :])])
    if len(found) < len(owners):
        raise Unsupported("a slice")
    return merged(*found)


def parameter_owners(walk: Walker, symbols: Sequence[Symbol], core_ndims: Sequence[int]) -> Array:
    """For each distribution of a batch, from its parameters."""
    found = []
    for value, core in zip(walk(symbols), core_ndims, strict=True):
        if isinstance(value, Owned):
            axes = tuple(range(value.owners.ndim - core, value.owners.ndim))
            found.append(along(value.owners, axes).squeeze(axes))
    return merged(*found)
