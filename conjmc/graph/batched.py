"""Runs a graph for many draws at once, drawing from its random ops on the way."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i

from conjmc.arrays import Array
from conjmc.graph.evaluate import broadcasting_function, leaf_value, run
from conjmc.graph.rearrange import IDENTITIES, moved_inputs, origins
from conjmc.graph.walk import Node, Symbol, Walker


@dataclass(frozen=True)
class Batch:
    """A value for each draw, along the first axis."""

    values: Array

    @property
    def size(self) -> int:
        return self.values.size


def batch_evaluator(
    known: Mapping[Symbol, Any],
    count: int,
    rng: np.random.Generator | None = None,
    aliases: Mapping[Symbol, Symbol] | None = None,
) -> Walker:
    """Values in and out are `Batch`es of `count` draws, or plain arrays where all draws agree."""
    return Walker(known, functools.partial(_run_batch, count, rng), leaf_value, aliases)


def per_draw(value: Any, count: int) -> Array:
    if isinstance(value, Batch):
        return value.values
    return np.broadcast_to(value, (count, *np.shape(value)))


def _run_batch(
    count: int, rng: np.random.Generator | None, node: Node, inputs: list[Any]
) -> Sequence[Any]:
    op = node.op
    batched = [isinstance(x, Batch) for x in inputs]
    arrays = [x.values if isinstance(x, Batch) else x for x in inputs]
    if isinstance(op, OpFromGraph):
        known = dict(zip(op.inner_inputs, inputs, strict=True))
        return batch_evaluator(known, count, rng)(op.inner_outputs)
    if isinstance(op, RandomVariable) and rng is not None:
        return [inputs[0], Batch(_draw(node, inputs, count, rng))]
    if not any(batched):
        return run(node, inputs)
    if isinstance(op, IDENTITIES):
        return inputs[:1]
    if isinstance(op, Shape | Shape_i):
        return run(node, [arrays[0][0]])
    if isinstance(op, DimShuffle):
        kept = np.moveaxis(arrays[0], [axis + 1 for axis in op.shuffle], range(-len(op.shuffle), 0))
        lengths = [1 if axis == "x" else arrays[0].shape[axis + 1] for axis in op.new_order]
        return [Batch(kept.reshape(count, *lengths))]
    if isinstance(op, CumOp) and op.axis is not None:
        accumulate = np.cumsum if op.mode == "add" else np.cumprod
        return [Batch(accumulate(arrays[0], axis=op.axis + (op.axis >= 0)))]
    if (function := broadcasting_function(node)) is not None:
        return [Batch(function(*arrays))]
    moved = moved_inputs(node)
    if sum(batched[i] for i in moved) == sum(batched):
        sources = [per_draw(inputs[i], count) for i in moved]
        rows = [source.reshape(count, source[0].size) for source in sources]
        joined = np.concatenate(rows, axis=1) if len(rows) > 1 else rows[0]
        shapes = [source.shape[1:] for source in sources]
        return [Batch(joined.take(places, axis=1)) for places in origins(node, arrays, shapes)]
    results = [
        run(node, [x.values[draw, ...] if isinstance(x, Batch) else x for x in inputs])
        for draw in range(count)
    ]
    return [Batch(np.stack(draws)) for draws in zip(*results, strict=True)]


def _draw(node: Node, inputs: list[Any], count: int, rng: np.random.Generator) -> Array:
    op, (_, size, *parameters) = node.op, inputs
    parameters = [p.values if isinstance(p, Batch) else np.asarray(p)[None] for p in parameters]
    if size is None:
        cores = zip(parameters, op.ndims_params, strict=True)
        size = np.broadcast_shapes(*(p.shape[1 : p.ndim - core] for p, core in cores))
    parameters = [p if len(p) > 1 else p[0] for p in parameters]
    draws = op.rng_fn(rng, *parameters, (count, *map(int, size)))
    return np.asarray(draws, dtype=float if op.dtype.startswith("float") else op.dtype)
