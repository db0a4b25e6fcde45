"""Finds expressions in which one row of the data changes the value of another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.tensor.shape import Shape, Shape_i

from conjmc.arrays import Array
from conjmc.errors import quoted
from conjmc.graph.evaluate import leaf_value, op_name, run
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Node, Symbol, Walker


@dataclass(frozen=True)
class _Versions:
    """A value under the old data, the new data, and both joined; `names` are the inputs in it."""

    old: Any
    new: Any
    joined: Any
    names: frozenset[str]


_UNTESTED = object()


def check_rowwise(
    graph: ModelGraph,
    symbols: Sequence[Symbol],
    data: Mapping[str, Array],
    point: Mapping[str, Array],
) -> None:
    """Raise unless each row gets the same value whether its batch is alone or joined to the other.

    `point` gives the free variables any values.
    """
    known = graph.known(point)
    for name, new in data.items():
        symbol = graph.named_data[name]
        old = graph.data[symbol]
        if new.ndim and new.shape[1:] == old.shape[1:] and not np.array_equal(old, new):
            known[symbol] = _Versions(old, new, np.concatenate([old, new]), frozenset([name]))
    with np.errstate(all="ignore"):
        Walker(known, _run_versions, leaf_value, graph.observations)(symbols)


def _run_versions(node: Node, inputs: list[Any]) -> Sequence[Any]:
    versions = [x for x in inputs if isinstance(x, _Versions)]
    untested = [_UNTESTED] * len(node.outputs)
    if any(x is _UNTESTED for x in inputs):
        return untested
    try:
        if not versions:
            return run(node, inputs)
        results = [
            run(node, [getattr(x, version) if isinstance(x, _Versions) else x for x in inputs])
            for version in ("old", "new", "joined")
        ]
    except (ValueError, IndexError, NotImplementedError):
        # The input's length is fixed by something else, so it does not hold rows.
        return untested
    names = frozenset[str]().union(*(x.names for x in versions))
    if isinstance(node.op, Shape | Shape_i):
        names = frozenset()
    outputs = [
        _Versions(old, new, joined, names) for old, new, joined in zip(*results, strict=True)
    ]
    if names and not all(map(_is_joined, outputs)):
        raise ValueError(
            f"`{op_name(node.op)}` mixes the rows of {quoted(names)}, so new rows would change "
            "what the model means. Compute that step in NumPy, from the fitted data, instead."
        )
    return outputs


def _is_joined(value: _Versions) -> bool:
    old, new, joined = map(np.asarray, (value.old, value.new, value.joined))
    grown = [
        axis
        for axis in range(joined.ndim)
        if joined.shape[axis] == old.shape[axis] + new.shape[axis]
    ]
    for axis in grown:
        others = [
            shape[:axis] + shape[axis + 1 :] for shape in (old.shape, new.shape, joined.shape)
        ]
        if len(set(others)) == 1:
            parts = np.concatenate([old, new], axis).astype(float)
            scale = np.abs(parts[np.isfinite(parts)]).max(initial=0)
            if np.allclose(parts, joined, rtol=1e-9, atol=1e-12 * scale, equal_nan=True):
                return True
    return False
