"""Runs a graph for many draws at once, drawing from its random ops on the way."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg import Cholesky, Eigh, MatrixInverse
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from conjmc.graph.evaluate import interpreter, rearrange
from conjmc.graph.evaluate.generators import Generator, generator_of
from conjmc.graph.evaluate.interpreter import broadcasting_function, core_op, run, walk_inside
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics import dense, sparse
from conjmc.numerics.arrays import Array, flat_indices, flatten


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
    """An evaluator of `Batch`es of `count` draws, and of plain arrays where all draws agree."""
    return interpreter.evaluator(known, aliases, functools.partial(run_batch, count, rng))


def per_draw(value: Any, count: int) -> Array:
    if isinstance(value, Batch):
        return value.values
    return np.broadcast_to(value, (count, *np.shape(value)))


def run_batch(
    count: int, rng: np.random.Generator | None, node: Node, inputs: list[Any]
) -> Sequence[Any]:
    op = node.op
    if rng is not None and (generator := generator_of(node)):
        drawn = Batch(_draw(node, generator, inputs, count, rng))
        return [drawn if x is node.default_output() else inputs[0] for x in node.outputs]
    if isinstance(op, OpFromGraph):
        return walk_inside(op, inputs, functools.partial(run_batch, count, rng))
    batched = [isinstance(x, Batch) for x in inputs]
    if not any(batched):
        return run(node, inputs)
    arrays = [x.values if isinstance(x, Batch) else x for x in inputs]
    if isinstance(op, Shape | Shape_i):
        return run(node, [arrays[0][0]])
    return [Batch(x) for x in batched_function(node, arrays, batched)(*arrays)]


def batched_function(
    node: Node, inputs: Sequence[Any], batched: Sequence[bool]
) -> Callable[..., Sequence[Array]]:
    """The node as a function of arrays like `inputs`; `batched` ones start with a draw axis."""
    op, moved = node.op, rearrange.moved_inputs(node)
    shapes = [np.shape(x)[is_batch:] for x, is_batch in zip(inputs, batched, strict=True)]
    first = batched.index(True)
    if isinstance(op, rearrange.IDENTITIES):
        return lambda x: [x]
    if isinstance(op, DimShuffle):
        order = [0, *(axis + 1 for axis in (*op.drop, *op.shuffle))]
        lengths = [1 if axis == "x" else shapes[0][axis] for axis in op.new_order]
        return lambda x: [x.transpose(order).reshape(len(x), *lengths)]
    if isinstance(op, CumOp) and op.axis is not None:
        accumulate = np.cumsum if op.mode == "add" else np.cumprod
        return lambda x: [accumulate(x, axis=op.axis + (op.axis >= 0))]
    if isinstance(op, CheckParameterValue):  # as PyMC compiles it
        trailing = (..., *[None] * len(shapes[0]))

        def check(x: Array, *conditions: Any) -> list[Array]:
            holds = np.asarray(functools.reduce(np.logical_and, conditions))
            if batched[0] and x.dtype == float and holds.all():
                return [x]
            return [np.where(holds[trailing], x, -np.inf)]

        return check
    if (function := broadcasting_function(node, 0 not in shapes[0])) is not None:
        if isinstance(core_op(op), Cholesky | MatrixInverse):
            return lambda x: [dense.or_nan(function, x)]
        return lambda *arrays: [function(*arrays)]

    def as_rows(arrays: Sequence[Any], position: int) -> Array:
        size = math.prod(shapes[position])
        rows = np.reshape(arrays[position], (-1 if size else 1, size))
        return np.broadcast_to(rows, (len(arrays[first]), size))

    if sum(batched[i] for i in moved) == sum(batched):
        places = rearrange.origins(node, inputs, [shapes[i] for i in moved])
        if list(moved) == [first] and len(places) == 1 and _in_order(places[0], shapes[first]):
            return lambda x, *_: [x.reshape(len(x), *places[0].shape)]

        def gather(*arrays: Any) -> list[Array]:
            rows = [as_rows(arrays, i) for i in moved]
            joined = np.concatenate(rows, axis=1) if len(rows) > 1 else rows[0]
            if len(joined) > max(place.size for place in places):  # as `Program` lays them out
                return [joined.T.take(place.T, axis=0).T for place in places]
            return [joined.take(place, axis=1) for place in places]

        return gather
    if isinstance(op, SortOp | ArgSortOp) and getattr(op, "axis", None) is not None:
        order_by, axis = np.sort if isinstance(op, SortOp) else np.argsort, op.axis % len(shapes[0])
        return lambda x: [order_by(x, axis + 1, op.kind)]
    is_index = isinstance(op, Subtensor | AdvancedSubtensor) and list(op.idx_list) == [0]
    if is_index and np.asarray(inputs[1]).dtype.kind in "iu":  # such as `mu[label]`
        return lambda x, index: [
            x[np.arange(len(x)).reshape(-1, *[1] * len(shapes[1])), index]
            if batched[0]
            else x[index]
        ]
    if rearrange.adds_at(node) and not any(batched[2:]):
        targets = rearrange.update_targets(node, shapes[0], inputs[2:])
        sources = flatten(flat_indices(shapes[1]), targets.shape)
        add = sparse.summing(targets.ravel(), math.prod(shapes[0]))

        def increment(*arrays: Any) -> list[Array]:
            total = as_rows(arrays, 0) + (add @ as_rows(arrays, 1).T[sources]).T
            return [total.reshape(len(total), *shapes[0]).astype(np.result_type(*arrays[:2]))]

        return increment
    if type(op) is Blockwise and not op.batch_ndim(node):  # or each draw would make this node anew
        node = op.core_op.make_node(*node.inputs)
    return (_FiniteLoop if type(core_op(op)) is Eigh else Loop)(node, batched)


@dataclass(frozen=True)
class Loop:
    """Runs a node that has no batched form on each draw in turn."""

    node: Node
    batched: Sequence[bool]

    def __call__(self, *arrays: Any) -> list[Array]:
        pairs = list(zip(arrays, self.batched, strict=True))
        draws = range(len(arrays[self.batched.index(True)]))
        results = [run(self.node, [x[i, ...] if y else x for x, y in pairs]) for i in draws]
        return [np.stack(values) for values in zip(*results, strict=True)]


class _FiniteLoop(Loop):
    """For an op that raises an error unless its matrices are finite. Those draws get NaN."""

    def __call__(self, *arrays: Any) -> list[Array]:
        pairs = list(zip(arrays, self.batched, strict=True))
        finite = np.all([np.isfinite(x).reshape(len(x), -1).all(1) for x, y in pairs if y], axis=0)
        safe = [np.where(finite, x.T, 0).T if y else x for x, y in pairs]
        return [np.where(finite, x.T, np.nan).T for x in super().__call__(*safe)]


def _in_order(places: Array, shape: tuple[int, ...]) -> bool:
    return np.array_equal(places.ravel(), np.arange(math.prod(shape)))


def _draw(
    node: Node, generator: Generator, inputs: list[Any], count: int, rng: np.random.Generator
) -> Array:
    op = getattr(node.op, "base_rv_op", node.op)
    _, size, *parameters = inputs[: 2 + len(op.ndims_params)]
    parameters = [p.toarray() if hasattr(p, "toarray") else p for p in parameters]  # if sparse
    parameters = [p.values if isinstance(p, Batch) else np.asarray(p)[None] for p in parameters]
    if size is None:
        cores = zip(parameters, op.ndims_params, strict=True)
        size = np.broadcast_shapes(*(p.shape[1 : p.ndim - core] for p, core in cores))
    parameters = [p if len(p) > 1 else p[0] for p in parameters]
    draws = generator(rng, *parameters, (count, *map(int, size)))
    return np.asarray(draws, dtype=float if op.dtype.startswith("float") else op.dtype)
