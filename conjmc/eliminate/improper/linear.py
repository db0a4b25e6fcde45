"""Expressions as affine maps of a model's variables, and ranks that rounding does not change."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np
from pytensor.graph.traversal import walk
from pytensor.scalar import Second

from conjmc.errors import FAILURES
from conjmc.forms.affine import Affine
from conjmc.forms.algebra import Value, broadcast
from conjmc.forms.base import Opaque, Unsupported
from conjmc.forms.monomial import ROUNDING
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.rules import FormReader
from conjmc.graph.walk import Symbol
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse, consecutive, flatten, runs

MOST_ENTRIES, MOST_COLUMNS = 2_000_000, 500


class Linear:
    """Reads expressions as affine maps of the continuous variables, ravelled into one vector.

    Those in `fixed` are constants.
    """

    def __init__(
        self, graph: ModelGraph, shapes: Mapping[str, Shape], fixed: Mapping[str, Array]
    ) -> None:
        self.graph, self.shapes, self.fixed = graph, shapes, fixed
        sizes = [math.prod(shapes[v.name]) for v in graph.free]
        spans, self.width = zip(graph.free, consecutive(sizes), strict=True), sum(sizes)
        self.columns = {v.name: np.arange(span.start, span.stop) for v, span in spans}
        self._leaves = {v.name: self._leaf(v) for v in graph.free if v.name not in fixed}
        leaves = graph.known({**fixed, **self._leaves})
        self._read = FormReader(leaves, graph.observations, lambda: np.empty((2, 0)))

    def values(self, points: Array) -> dict[str, Array]:
        """The continuous variables that are not fixed, at each row of `points`."""
        return {
            name: (leaf.rows() @ points.T).T.reshape(len(points), *leaf.shape)
            for name, leaf in self._leaves.items()
            if isinstance(leaf, Affine)
        }

    def form(self, symbol: Symbol) -> Affine | None:
        if isinstance(form := self._value(symbol), np.ndarray):
            return Affine.constant(form)
        return form if isinstance(form, Affine) else None

    def hold(self, symbol: Symbol) -> None:
        """From now on, read an expression that is not affine as an unknown with no column."""
        if isinstance(form := self._value(symbol), Opaque) and form.known_shape is not None:
            zeros = Affine.constant(np.broadcast_to(0.0, form.shape))
            self._read.define(symbol, dataclasses.replace(zeros, names=form.names))

    def tie(self, variable: Variable, location: Affine) -> None:
        """From now on, read a variable as its location plus noise that is held."""
        self._read.define(variable.symbol, broadcast(location, self.shapes[variable.name]))

    def design(self, form: Affine, shape: Shape, columns: Array) -> Array:
        return dense(sparse.widen(form.matrix, self.width), flatten(form.pick, shape), columns)

    def _value(self, symbol: Symbol) -> Value:
        try:
            return self._read([symbol])[0]
        except FAILURES:  # that is for PyMC to report
            raise Unsupported from None

    def _leaf(self, variable: Variable) -> Affine | Opaque:
        names, shape = frozenset([variable.name]), self.shapes[variable.name]
        if variable.discrete:
            return Opaque(names, None, shape)
        columns = self.columns[variable.name][:, None]
        rows = sparse.from_rows(1.0, columns, self.width)
        for axis in range(-variable.support_ndim if variable.kind == "ZeroSumNormal" else 0, 0):
            # Cyclic differences reach every array that sums to zero, and no other.
            rows = rows - rows[np.roll(np.arange(len(columns)).reshape(shape), 1, axis).ravel()]
        return Affine.of_rows(names, np.zeros(()), rows, shape)


def children(graph: ModelGraph, names: Set[str]) -> list[Variable]:
    return [variable for variable in graph.variables.values() if variable.parents & names]


def value_ancestors(graph: ModelGraph, symbols: Iterable[Symbol]) -> set[str]:
    """The free variables that these use, other than as a shape to broadcast to.

    PyMC broadcasts an MvNormal's mean against its covariance.
    """

    def expand(symbol: Symbol) -> Sequence[Symbol]:
        if symbol.owner is None or symbol in graph.symbols:
            return ()
        return list(symbol.owner.inputs[isinstance(core_op(symbol.owner.op), Second) :])

    used = set(walk(symbols, expand))
    return {variable.name for variable in graph.free if variable.symbol in used}


def dense(matrix: Sparse, rows: Array, columns: Array) -> Array:
    """`matrix[rows][:, columns]`, without the cost of sparse indexing."""
    if len(rows) * len(columns) > MOST_ENTRIES or len(columns) > MOST_COLUMNS:
        raise Unsupported
    row, entry = entries(matrix, rows)
    place = np.full(matrix.shape[1], len(columns))  # one more column takes all the others
    place[columns] = np.arange(len(columns))
    cells, size = row * (len(columns) + 1) + place[matrix.indices[entry]], len(columns) + 1
    values = np.bincount(cells, matrix.data[entry], len(rows) * size).reshape(-1, size)[:, :-1]
    if not np.isfinite(values).all():
        raise Unsupported
    return values


def entries(matrix: Sparse, rows: Array) -> tuple[Array, Array]:
    """For each entry of these rows, which of them it is in and where it is stored."""
    starts = matrix.indptr[rows]
    return runs(starts, matrix.indptr[rows + 1] - starts)


def largest(design: Array, axis: int) -> Array:
    sizes = np.abs(design).max(axis, initial=0, keepdims=True)
    return np.where(sizes > 0, sizes, 1)


def balanced(design: Array) -> Array:
    """In units that make the largest entry of each column and row about 1."""
    design = design / largest(design, axis=0)
    return np.asarray(design / largest(design, axis=1))


def null_direction(design: Array) -> Array | None:
    """A direction that the design maps to zero, in the units of its balanced columns."""
    _, values, axes = np.linalg.svd(np.linalg.qr(balanced(design), mode="r"))
    rank = np.sum(values > ROUNDING * values.max(initial=0))
    return np.asarray(axes[-1]) if rank < design.shape[1] else None
