"""Which elements of the free variables an expression's elements are computed from."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.scalar as ps
import scipy
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape as ShapeOp
from pytensor.tensor.shape import Shape_i

from conjmc.graph.evaluate import interpreter, rearrange
from conjmc.graph.evaluate.interpreter import core_op, leaf_value
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse, flat_indices, flatten

# By free variable: a row for each element of a result, with ones at those that it is made of.
type Sources = Mapping[str, Sparse]

_NEGLIGIBLE = 1e-100  # as a weight; the statistics of no exposure hold one that is not quite 0
_MOST_LINKS = 10_000_000


@dataclass(eq=False)
class _Step:
    """An array that depends on the variables. Each of `sources` comes with the matrices whose
    product links this array's elements to that source's."""

    size: int
    sources: list[tuple["_Step", Sequence[Sparse]]] = field(default_factory=list)


@dataclass(frozen=True)
class _Traced:
    value: Array
    step: _Step

    @property
    def size(self) -> int:
        return self.step.size


class Dependence:
    """Follows expressions op by op, at one `point`. Indexing and weights of zero cut links.

    An op with no rule links each element of its result to all of its inputs.
    """

    def __init__(self, graph: ModelGraph, point: Mapping[str, Array]) -> None:
        self._steps: list[_Step] = []
        self._free = {name: self._traced(x, []) for name, x in point.items()}
        self._walker = Walker(graph.known(self._free), self._apply, leaf_value, graph.observations)

    def value(self, symbol: Symbol) -> Any:
        return _plain(self._walker([symbol])[0])

    def sources(self, selections: Iterable[tuple[Symbol, Sparse]]) -> dict[str, Sparse]:
        """Each matrix has a column for each element of its expression, and rows that select some.

        Returns the elements of the free variables behind each row, in matrices of the same kind.
        """
        reached: dict[_Step, Sparse] = {}
        for symbol, rows in selections:
            if isinstance(found := self._walker([symbol])[0], _Traced):
                reached[found.step] = reached.get(found.step, 0) + rows
        for step in reversed(self._steps):
            for source, links in step.sources if step in reached else ():
                with contextlib.suppress(_SharedByAll):
                    reached[source] = reached.get(source, 0) + _followed(reached[step], links)
        return {k: reached[x.step].sign() for k, x in self._free.items() if x.step in reached}

    def _traced(self, value: Array, sources: list[tuple[_Step, Sequence[Sparse]]]) -> _Traced:
        self._steps.append(_Step(math.prod(np.shape(value)), sources))
        return _Traced(value, self._steps[-1])

    def _apply(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        op, varying = node.op, [i for i, x in enumerate(inputs) if isinstance(x, _Traced)]
        if varying and isinstance(op, OpFromGraph):
            leaves = dict(zip(op.inner_inputs, inputs, strict=True))
            return Walker(leaves, self._apply, leaf_value)(op.inner_outputs)
        values = list(map(_plain, inputs))
        results = interpreter.run(node, values)
        if isinstance(core_op(op), ps.Second | ShapeOp | Shape_i):  # the first gives only a shape
            varying = [i for i in varying if i]
        if not varying:
            return results
        traced = []
        for output, result in enumerate(results):
            links = _links(node, values, varying, output, np.shape(result))
            sources = [(inputs[i].step, x) for i, x in zip(varying, links, strict=True)]
            traced.append(self._traced(result, sources))
        return traced


class _SharedByAll(Exception):
    """Thousands of rows reach the same thousands of elements, as through a grand mean. Those
    tell no row from another, and listing them would take memory in the square of their number."""


def _followed(rows: Sparse, links: Sequence[Sparse]) -> Sparse:
    for link in links:
        count = np.diff(link.indptr)[rows.indices].sum()
        if count > max(_MOST_LINKS, 8 * (rows.nnz + link.nnz)):
            raise _SharedByAll
        rows = (rows @ link).sign()
    return rows


def _plain(x: Any) -> Any:
    return x.value if isinstance(x, _Traced) else x


def _links(
    node: Node, values: list[Any], varying: list[int], output: int, shape: Shape
) -> Iterator[Sequence[Sparse]]:
    """For each varying input, from the elements of one output to its own."""
    op, core, moved = node.op, core_op(node.op), rearrange.moved_inputs(node)
    shapes = [np.shape(x) for x in values]
    for i in varying:
        size = math.prod(shapes[i])
        places = flat_indices(shapes[i])
        if isinstance(op, rearrange.IDENTITIES) or (rearrange.adds_at(node) and i == 0):
            yield [_picking(places, size)]
        elif set(varying) <= set(moved):
            origins = rearrange.origins(node, values, [shapes[j] for j in moved])[output]
            origins = origins - sum(math.prod(shapes[j]) for j in moved if j < i)
            yield [_picking(origins, size, (origins >= 0) & (origins < size))]
        elif isinstance(op, Elemwise):
            weights = np.ones(shape, dtype=bool)
            if isinstance(core, ps.Mul) or (isinstance(core, ps.TrueDiv) and i == 1):
                for j in set(range(len(values))).difference(varying):
                    weights &= abs(values[j]) > _NEGLIGIBLE
            elif isinstance(core, ps.Pow) and 1 not in varying:
                weights &= values[1] != 0
            yield [_picking(np.broadcast_to(places, shape), size, weights)]
        elif rearrange.adds_at(node) and i == 1:
            targets = rearrange.update_targets(node, shapes[0], values[2:])
            added = _picking(np.broadcast_to(places, targets.shape), size)
            yield [sparse.summing(targets.ravel(), math.prod(shape)), added]
        elif isinstance(op, CAReduce):
            axes = interpreter.reduced_axes(node) if places.ndim else ()
            totals = np.expand_dims(flat_indices(shape), axes)
            yield [sparse.summing(flatten(totals, shapes[i]), math.prod(shape))]
        elif isinstance(op, CumOp) and op.axis is not None:
            yield _running(places, op.axis)
        elif type(core) is Dot and min(map(len, shapes)) > 1:
            yield _of_product(values[1 - i], len(varying) == 1, places, shape, left=i == 0)
        elif i == 1 and scipy.sparse.issparse(values[0]) and type(op).__name__.endswith("Dot"):
            columns = sparse.diagonal(np.ones(math.prod(shape[1:])))
            yield [scipy.sparse.kron(scipy.sparse.csr_array(values[0] != 0), columns, "csr")]
        else:
            batch = op.batch_ndim(node) if isinstance(op, Blockwise) else 0
            yield by_batch(shape, len(shape) - batch, shapes[i], len(shapes[i]) - batch)


def by_batch(shape: Shape, core: int, source: Shape, source_core: int) -> list[Sparse]:
    """Links from each element to a whole core, such as a vector, of a source that broadcasts."""
    batch, source_batch = shape[: len(shape) - core], source[: len(source) - source_core]
    count, cores = math.prod(source_batch), flat_indices(source_batch)
    paired = np.broadcast_to(cores, batch).reshape(batch + (1,) * core)
    members = flatten(cores.reshape(source_batch + (1,) * source_core), source)
    return [_picking(np.broadcast_to(paired, shape), count), sparse.summing(members, count)]


def _of_product(other: Array, known: bool, places: Array, shape: Shape, left: bool) -> list[Sparse]:
    """From a matrix product to one of its factors, through the `other`'s weights if `known`."""
    weights = abs(other) > _NEGLIGIBLE if known else np.ones(other.shape, dtype=bool)
    if left:
        picked, weights = places[..., :, None, :], weights.mT[..., None, :, :]
    else:
        picked, weights = places.mT[..., None, :, :], weights[..., :, None, :]
    terms = (*shape, picked.shape[-1])
    weights = np.broadcast_to(weights, terms)
    starts = np.append(0, np.cumsum(weights.sum(-1)))
    entries = np.ones(starts[-1], np.float32), np.broadcast_to(picked, terms)[weights], starts
    return [scipy.sparse.csr_array(entries, shape=(math.prod(shape), places.size))]


def _running(places: Array, axis: int) -> list[Sparse]:
    """From each element to all before it along an axis, in steps that double."""
    links, steps, stay = [], np.arange(places.shape[axis]), _picking(places, places.size)
    for power in range(len(steps).bit_length()):
        earlier = places.take(np.maximum(steps - 2**power, 0), axis)
        links.append(stay + _picking(earlier, places.size))
    return links


def _picking(places: Array, size: int, kept: Array | bool = True) -> Sparse:
    kept = flatten(kept, places.shape)
    entries = np.ones(kept.sum(), np.float32), places.ravel()[kept], np.append(0, np.cumsum(kept))
    return scipy.sparse.csr_array(entries, shape=(places.size, size))
