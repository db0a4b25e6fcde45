"""Finds expressions in which one row of the data changes the value of another."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import ARange
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from conjmc.errors import FAILURES
from conjmc.graph.evaluate.interpreter import leaf_value, op_name, run
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Array


class MixedRows(ValueError):
    """An op lets one row of an array change another. The arguments name the op and the array."""

    def __str__(self) -> str:
        return (
            f"`{self.args[0]}` mixes the rows of `{self.args[1]}`, so new rows would change "
            "what the model means. Compute that step in NumPy, from the fitted data, instead."
        )


@dataclass(frozen=True)
class _ByRow:
    """A value that has the input's rows along `axis`."""

    before: Array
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
        lengths = {n for value in graph.evaluator(point)(symbols) for n in np.shape(value)}
        usable = []
        for name, new in data.items():
            symbol = graph.named_data[name]
            old = graph.data[symbol]
            resized = [axis for axis in range(old.ndim) if old.shape[axis] != new.shape[axis]]
            axes = resized or [axis for axis, length in enumerate(old.shape) if length in lengths]
            if not axes or np.array_equal(old, new):
                continue
            if old.shape[axes[0]] > 2:
                check_input(graph, symbols, name, symbol, axes[0], point)
            elif new.size:  # the model has too few rows to tell by
                with contextlib.suppress(*FAILURES):
                    graph.with_data(data).evaluator(point)(symbols)
                    usable.append((name, symbol, axes[0]))
        for name, symbol, axis in usable:
            check_input(graph.with_data(data), symbols, name, symbol, axis, point)


def check_input(
    graph: ModelGraph,
    symbols: Sequence[Symbol],
    name: str,
    symbol: Symbol,
    axis: int,
    point: Mapping[str, Array],
) -> None:
    """Raise `MixedRows` unless every op keeps apart the rows that an input has along `axis`."""
    known = graph.known(point) | {symbol: _ByRow(graph.data[symbol], axis)}
    Walker(known, functools.partial(_follow, graph, name), leaf_value, graph.observations)(symbols)


def _follow(graph: ModelGraph, name: str, node: Node, inputs: list[Any]) -> Sequence[Any]:
    op, mixing = node.op, MixedRows(op_name(node.op), name)
    values = [x.before if isinstance(x, _ByRow | _Counted) else x for x in inputs]
    before, counted = run(node, values), any(isinstance(x, _Counted) for x in inputs)
    axes = {i: x.axis for i, x in enumerate(inputs) if isinstance(x, _ByRow)}
    if counted and isinstance(op, Elemwise) and (axes or node.outputs[0].dtype.startswith("float")):
        raise mixing
    if not axes:
        return _recount(node, inputs, before) if counted else before
    if isinstance(op, Shape | Shape_i):
        longer = np.add(values[0].shape, np.arange(values[0].ndim) == axes[0])
        [after] = run(node, [np.broadcast_to(0, longer)])
        return before if np.array_equal(before[0], after) else [_Counted(before[0], after)]
    indexed = isinstance(op, AdvancedSubtensor) and 0 in axes and not counted
    if indexed and not set(graph.named_data.values()).isdisjoint(graph_inputs(node.inputs[1:])):
        return before  # a table that other data looks up
    if isinstance(op, Elemwise):
        kept = [list(set(axes.values())) if len(set(axes.values())) == 1 else []] * len(before)
    elif isinstance(op, DimShuffle):
        kept = [[i for i, source in enumerate(op.new_order) if source == axes[0]]]
    else:
        kept = _unmixed_axes(node, values, axes, before)
    if not all(kept):
        raise mixing
    return [_ByRow(result, row_axes[0]) for result, row_axes in zip(before, kept, strict=True)]


def _unmixed_axes(
    node: Node, values: list[Any], axes: Mapping[int, int], results: Sequence[Any]
) -> list[list[int]]:
    """The axes of each result along which a change to one row stays in that row.

    The op is tried alone, on plain values too, so that no threshold above it hides the change.
    """
    count = next(values[i].shape[axis] for i, axis in axes.items())
    kept = [[i for i, n in enumerate(np.shape(x)) if n == count] for x in results]
    plain = [_plain(x) if i in axes else x for i, x in enumerate(values)]
    for base, (row, direction) in itertools.product(
        (values, plain), ((0, 1), (count // 2, -1), (count - 1, 1), (0, -1))
    ):
        nudged = [
            _nudge(x, axes[i], row, direction) if i in axes else x for i, x in enumerate(base)
        ]
        try:
            pairs = zip(run(node, base), run(node, nudged), strict=True)
        except FAILURES:  # the nudge took a value out of range
            continue
        for row_axes, result, (old, new) in zip(kept, results, pairs, strict=True):
            if not np.shape(old) == np.shape(new) == np.shape(result):
                row_axes.clear()
                continue
            same = np.isclose(old, new, rtol=1e-12, atol=0, equal_nan=True)
            row_axes[:] = [axis for axis in row_axes if np.delete(same, row, axis).all()]
    return kept


def _plain(values: Array) -> Array:
    return np.random.default_rng(0).uniform(1, 2, values.shape).astype(values.dtype)


def _nudge(values: Array, axis: int, row: int, direction: int) -> Array:
    """Change one row: reals leave their range, and integers, which may be indices, step by 1."""
    nudged = values.copy()
    rows = np.moveaxis(nudged, axis, 0)
    if values.dtype.kind == "f":
        rows[row] = direction * (1 + 2 * np.abs(values[np.isfinite(values)]).max(initial=0))
    else:
        rows[row] = ~rows[row] if values.dtype.kind == "b" else rows[row].astype(int) + direction
    return nudged


def _recount(node: Node, inputs: list[Any], before: Sequence[Any]) -> Sequence[Any]:
    """Follow the number of rows through an op. It does no harm while it only sets a shape."""
    if isinstance(node.op, ARange) or any(
        isinstance(x, _Counted) and x.before.shape != x.after.shape for x in inputs[:1]
    ):
        return [_Counted(np.asarray(x), np.empty((np.size(x) + 1,))) for x in before]
    try:
        after = run(node, [x.after if isinstance(x, _Counted) else x for x in inputs])
    except FAILURES:
        return before
    return [
        _Counted(np.asarray(old), np.asarray(new))
        if np.shape(old) == np.shape(new) and np.any(old != new)
        else old
        for old, new in zip(before, after, strict=True)
    ]
