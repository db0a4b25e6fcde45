"""Finds expressions in which one row of the data changes the value of another."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import ARange
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from conjmc.arrays import Array
from conjmc.graph.evaluate import leaf_value, op_name, run
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Node, Symbol, Walker


class MixedRows(ValueError):
    """Its arguments name the op and the array."""

    def __str__(self) -> str:
        return (
            f"`{self.args[0]}` mixes the rows of `{self.args[1]}`, so new rows would change "
            "what the model means. Compute that step in NumPy, from the fitted data, instead."
        )


@dataclass(frozen=True)
class _Nudged:
    """A value before and after one row of the input changed, and the axis that holds its rows."""

    before: Array
    after: Array
    axis: int


@dataclass(frozen=True)
class _Counted:
    """A value that follows from the number of rows, and what it would be with one more."""

    before: Array
    after: Array


def check_rowwise(
    graph: ModelGraph,
    symbols: Sequence[Symbol],
    data: Mapping[str, Array],
    point: Mapping[str, Array],
) -> None:
    """Raise unless changing one row of an input changes that row of the expressions alone.

    `data` holds the new inputs, and `point` gives the free variables any values.
    """
    with np.errstate(all="ignore"):
        lengths = {
            length for value in graph.evaluator(point)(symbols) for length in np.shape(value)
        }
        for name, new in data.items():
            symbol = graph.named_data[name]
            old = graph.data[symbol]
            resized = [axis for axis in range(old.ndim) if old.shape[axis] != new.shape[axis]]
            axes = resized or [axis for axis, length in enumerate(old.shape) if length in lengths]
            if not axes or not old.size or np.array_equal(old, new):
                continue
            check_input(graph, symbols, name, symbol, axes[0], point)


def check_input(
    graph: ModelGraph,
    symbols: Sequence[Symbol],
    name: str,
    symbol: Symbol,
    axis: int,
    point: Mapping[str, Array],
) -> None:
    """Raise `MixedRows` if the expressions mix the rows that an input has along `axis`."""
    values = graph.data[symbol]
    count = values.shape[axis]
    for row, direction in ((0, 1), (count // 2, -1)):
        nudged = _Nudged(values, _nudge(values, axis, row, direction), axis)
        apply = functools.partial(_run_both, graph, name, row, count)
        Walker(graph.known(point) | {symbol: nudged}, apply, leaf_value, graph.observations)(
            symbols
        )


def _nudge(values: Array, axis: int, row: int, direction: int) -> Array:
    """Real numbers leave their range; whole numbers, which may be indices, go to its end."""
    nudged, end = values.copy(), values.max() if direction > 0 else values.min()
    if values.dtype.kind == "f":
        end += direction * (np.ptp(values) + 1)
    np.moveaxis(nudged, axis, 0)[row] = end
    return nudged


def _run_both(
    graph: ModelGraph, name: str, row: int, count: int, node: Node, inputs: list[Any]
) -> Sequence[Any]:
    before = run(node, [x.before if isinstance(x, _Nudged | _Counted) else x for x in inputs])
    counted = any(isinstance(x, _Counted) for x in inputs)
    mixing = MixedRows(op_name(node.op), name)
    if counted and isinstance(node.op, Elemwise) and node.outputs[0].dtype.startswith("float"):
        raise mixing
    if not any(isinstance(x, _Nudged) for x in inputs):
        return _recount(node, inputs, before) if counted else before
    if isinstance(node.op, Shape | Shape_i):
        longer = np.add(inputs[0].before.shape, np.arange(inputs[0].before.ndim) == inputs[0].axis)
        [after] = run(node, [np.broadcast_to(0, longer)])
        return before if np.array_equal(before[0], after) else [_Counted(before[0], after)]
    indexed = (
        isinstance(node.op, AdvancedSubtensor) and isinstance(inputs[0], _Nudged) and not counted
    )
    if indexed and not set(graph.named_data.values()).isdisjoint(graph_inputs(node.inputs[1:])):
        return before  # a table that other data looks up
    try:
        after = run(
            node, [x.after if isinstance(x, _Nudged) else getattr(x, "before", x) for x in inputs]
        )
    except (ValueError, IndexError):  # the nudge took a value out of range
        return before
    results = []
    for old, new in zip(before, after, strict=True):
        same = (
            np.isclose(old, new, rtol=1e-12, atol=0, equal_nan=True)
            if old.shape == new.shape
            else None
        )
        if same is not None and same.all():
            results.append(old)
            continue
        axes = [
            a
            for a in range(old.ndim)
            if old.shape[a] == count and same is not None and np.delete(same, row, a).all()
        ]
        if not axes:
            raise mixing
        results.append(_Nudged(old, new, axes[0]))
    return results


def _recount(node: Node, inputs: list[Any], before: Sequence[Any]) -> Sequence[Any]:
    """A count that only sets a shape does no harm; one that becomes a value may."""
    if isinstance(node.op, ARange) or any(
        isinstance(x, _Counted) and x.before.shape != x.after.shape for x in inputs[:1]
    ):
        return [_Counted(np.asarray(x), np.empty((np.size(x) + 1,))) for x in before]
    try:
        after = run(node, [x.after if isinstance(x, _Counted) else x for x in inputs])
    except (ValueError, IndexError, AssertionError):
        return before
    return [
        _Counted(np.asarray(old), np.asarray(new))
        if np.shape(old) == np.shape(new) and np.any(old != new)
        else old
        for old, new in zip(before, after, strict=True)
    ]
