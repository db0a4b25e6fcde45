"""Expressions as affine maps of a model's variables, and ranks that rounding does not change."""

import itertools
import math
from collections.abc import Mapping, Set

import numpy as np

from conjmc import sparse
from conjmc.arrays import Array, Shape, Sparse, flatten
from conjmc.errors import FAILURES
from conjmc.forms.affine import Affine
from conjmc.forms.base import Opaque, Unsupported
from conjmc.forms.monomial import ROUNDING
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.rules import FormReader
from conjmc.graph.walk import Symbol

MOST_ENTRIES, MOST_COLUMNS = 2_000_000, 500


class Linear:
    """Reads expressions as affine maps of the continuous variables, end to end.

    Those in `fixed` are constants.
    """

    def __init__(
        self, graph: ModelGraph, shapes: Mapping[str, Shape], fixed: Mapping[str, Array]
    ) -> None:
        self.graph, self.fixed = graph, fixed
        ends = np.cumsum([0, *(math.prod(shapes[v.name]) for v in graph.free)])
        spans = zip(graph.free, itertools.pairwise(ends), strict=True)
        self.columns, self.width = {v.name: np.arange(*span) for v, span in spans}, int(ends[-1])
        leaves = graph.known(fixed)
        for variable in (v for v in graph.free if v.name not in fixed):
            names, shape = frozenset([variable.name]), shapes[variable.name]
            columns = self.columns[variable.name][:, None]
            rows = sparse.from_rows(np.ones(columns.shape), columns, self.width)
            leaves[variable.symbol] = (
                Opaque(names, None, shape)
                if variable.discrete
                else Affine.of_rows(names, np.zeros(()), rows, shape)
            )
        self._read = FormReader(leaves, graph.observations, lambda: np.empty((2, 0)))

    def form(self, symbol: Symbol) -> Affine | None:
        try:
            [form] = self._read([symbol])
        except FAILURES:  # that is for PyMC to report
            raise Unsupported from None
        if isinstance(form, np.ndarray):
            return Affine.constant(form)
        return form if isinstance(form, Affine) else None

    def rows(self, form: Affine, shape: Shape) -> Sparse:
        return sparse.widen(form.matrix, self.width)[flatten(form.pick, shape)]


def children(graph: ModelGraph, names: Set[str]) -> list[Variable]:
    return [variable for variable in graph.variables.values() if variable.parents & names]


def dense(matrix: Sparse) -> Array:
    if math.prod(matrix.shape) > MOST_ENTRIES or matrix.shape[1] > MOST_COLUMNS:
        raise Unsupported
    if not np.isfinite(matrix.data).all():
        raise Unsupported
    return np.asarray(matrix.toarray())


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
