"""Proves that a mean is a Kronecker product times one variable, as on the grid of `LatentKron`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i

from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Form, Opaque, Unsupported
from conjmc.forms.tape import Columns
from conjmc.graph.evaluate import rearrange
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.givens import Givens
from conjmc.graph.read.rules import FormReader
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics import arrays
from conjmc.numerics.arrays import Array, flat_indices


@dataclass(frozen=True)
class Kronecker:
    """`mean.ravel()[rows] == offset + kron(*factors) @ z.ravel()[columns]`, with square factors.

    `shape` is that of the mean.
    """

    offset: Symbol
    factors: Sequence[Symbol]
    rows: Array
    columns: Array
    shape: arrays.Shape


def read_kronecker(
    graph: ModelGraph, mean: Symbol, z: Variable, shape: arrays.Shape, others: Mapping[str, Array]
) -> Kronecker | None:
    """`others` holds a batch of one value of each other free variable."""
    leaves = {**graph.data, **Givens(graph, others, Columns()).leaves}
    leaves[z.symbol] = _Cells(frozenset([z.name]), flat_indices(shape))
    [form] = _Reader(leaves, graph.observations, lambda: np.empty(0))([mean])
    if not isinstance(form, _Cells) or (columns := _grid(form, math.prod(shape))) is None:
        return None
    first, *rest = (matrix for matrix, _ in form.steps)
    rows = np.argsort(form.cell.ravel())[columns]
    symbols = [mean.ravel()[rows], math.prod(form.scales, start=first), *rest]
    # The factors may use the shape of z. Unless they are named, the other variables may be copied.
    zeros = {z.symbol: pt.zeros(shape, z.symbol.dtype)}
    offset, *factors = graph_replace(symbols, {x: x for x in graph.symbols} | zeros, strict=False)
    return Kronecker(offset, factors, rows, columns, form.shape)


@dataclass(frozen=True, eq=False)
class _Cells(Form):
    """Each element has the number of a `cell` of z, which keeps it through all that is done to it.

    That is to add what is free of z, to multiply by `scales`, and the `steps`, in each of which a
    square matrix multiplies a table of cells from the left.
    """

    names: frozenset[str]
    cell: Array
    steps: Sequence[tuple[Symbol, Array]] = ()
    scales: Sequence[Symbol] = ()

    @property
    def shape(self) -> arrays.Shape:
        return self.cell.shape

    def rearranged(self, move: Callable[[Array], Array]) -> "_Cells":
        return replace(self, cell=np.asarray(move(self.cell)))


class _Reader(FormReader):
    def _resolved(self, node: Node, inputs: list[Value]) -> list[Value]:
        """Expressions in the other variables stay whole."""
        return inputs

    def _forms(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(node.op, (Shape, Shape_i, *rearrange.IDENTITIES, *rearrange.SELECTIONS)):
            return super()._forms(node, inputs)
        places = [i for i, x in enumerate(inputs) if isinstance(x, _Cells | Opaque)]
        if len(places) != 1 or not isinstance(form := inputs[places[0]], _Cells):
            raise Unsupported
        op, [place] = type(core_op(node.op)), places
        others = [i for i in range(len(inputs)) if i != place]
        symbols, shapes = [node.inputs[i] for i in others], [shape_of(inputs[i]) for i in others]
        if op is ps.Add and np.broadcast_shapes(form.shape, *shapes) == form.shape:
            return [form]
        if op is ps.Mul and all(math.prod(shape) == 1 for shape in shapes):
            return [replace(form, scales=[*form.scales, *(x.sum() for x in symbols)])]
        if op is Dot and form.cell.ndim == 2:
            matrix, table = (symbols[0], form.cell) if place else (symbols[0].T, form.cell.T)
            if shapes[0] == (len(table), len(table)):
                return [replace(form, steps=[*form.steps, (matrix, table)])]
        raise Unsupported


def _grid(form: _Cells, size: int) -> Array | None:
    """The cells in the order of a grid, if there is one on which each step runs along one axis."""
    tables = [table for _, table in form.steps]
    lengths = list(map(len, tables))
    is_whole = all(np.array_equal(np.sort(x, None), range(size)) for x in [form.cell, *tables])
    if len(tables) < 2 or math.prod(lengths) != size or not is_whole:
        return None
    # A cell's place along each axis is its row in that step.
    places = np.array([np.argsort(table, None) // table.shape[1] for table in tables])
    for axis, table in enumerate(tables):
        if np.ptp(np.delete(places, axis, 0)[:, table], axis=1).any():
            return None
    order = np.ravel_multi_index(tuple(places), lengths)
    return np.argsort(order) if len(np.unique(order)) == size else None
