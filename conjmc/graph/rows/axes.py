"""Traces the rows of an observed variable back to the arrays that vary along them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from conjmc.graph.evaluate.interpreter import core_op, leaf_value, op_name, reduced_axes, run
from conjmc.graph.evaluate.rearrange import SELECTIONS
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Array, Shape

type Axis = tuple[Symbol, int]


@dataclass
class Trace:
    """Where one axis comes from.

    Attributes
    ----------
    arrays
        The data and constants that have it, with its place in each.
    tied
        Whether a free variable has it, which fixes its length.
    passed
        Every array on the way that has it.
    made_by
        An op that makes the axis out of data of some other length, as a lag does.
    """

    arrays: dict[Symbol, int] = field(default_factory=dict)
    tied: bool = False
    passed: list[Axis] = field(default_factory=list)
    made_by: str = ""


class Tracer:
    """Follows axes through `symbols`, whose shapes are read at `point`."""

    def __init__(
        self, graph: ModelGraph, symbols: Sequence[Symbol], point: Mapping[str, Array]
    ) -> None:
        self._graph, self._free = graph, {variable.symbol for variable in graph.free}
        self._shapes: dict[Symbol, Shape] = {}
        walker = Walker(graph.known(point), self._run, leaf_value, graph.observations)
        with np.errstate(all="ignore"):
            self._shapes |= zip(symbols, map(np.shape, walker(symbols)), strict=True)

    def shape(self, symbol: Symbol) -> Shape:
        return self._shapes[symbol]

    def axis_like(self, symbol: Symbol, axis: int, length: int) -> list[Axis]:
        """Where nothing better is known: an axis of that length, by preference the same one."""
        found = [i for i, n in enumerate(self._shapes[symbol]) if n == length]
        return [(symbol, axis if axis in found else found[0])] if found else []

    def trace(self, starts: Iterable[Axis], length: int) -> Trace:
        trace, pending, seen = Trace(), list(starts)[::-1], set[Axis]()
        while pending:
            symbol, axis = entry = pending.pop()
            if entry in seen or axis < 0 or self._shapes[symbol][axis] != length:
                continue
            seen.add(entry)
            trace.passed.append(entry)
            symbol = self._graph.observations.get(symbol, symbol)
            if symbol in self._free:
                trace.tied |= not symbol.type.broadcastable[axis]
            elif symbol.owner is None:
                trace.arrays.setdefault(symbol, axis)
            elif (sources := self._sources(symbol.owner, axis, length)) is not None:
                pending += sources[::-1]
            elif self._has_only_free_arrays(symbol):
                trace.tied = True
            else:
                trace.made_by = op_name(symbol.owner.op)
        return trace

    def named_axes(self, starts: Iterable[Axis], length: int) -> list[tuple[str, int]]:
        """The named arrays that these axes pass through, each with its axis as the user sees it."""
        graph, passed = self._graph, self.trace(starts, length).passed
        names = {x: name for name, x in {**graph.named_data, **graph.deterministics}.items()}
        free = {v.symbol: v for v in graph.free}
        named = [(names[x], axis) for x, axis in passed if x in names]
        return named + [(free[x].name, free[x].axes.index(axis)) for x, axis in passed if x in free]

    def _run(self, node: Node, inputs: list[Array]) -> Sequence[Array]:
        results = run(node, inputs)
        pairs = zip([*node.inputs, *node.outputs], [*inputs, *results], strict=True)
        self._shapes |= {symbol: np.shape(value) for symbol, value in pairs}
        return results

    def _has_only_free_arrays(self, symbol: Symbol) -> bool:
        leaves = [s for s in ancestors([symbol], self._free) if s in self._free or not s.owner]
        others = (s for s in leaves if s not in self._free and s.dtype.startswith("float"))
        return (
            not self._free.isdisjoint(leaves)
            and self._graph.data.keys().isdisjoint(s for s in leaves if not hasattr(s, "data"))
            and all(np.prod(self._shapes.get(s, ())) == 1 for s in others)
        )

    def _sources(self, node: Node, axis: int, length: int) -> list[Axis] | None:
        """The axes of the inputs that become this one of the output; None if the op makes it."""
        op, first, ndim = node.op, node.inputs[0], node.outputs[0].type.ndim
        if isinstance(op, DimShuffle):
            return [] if op.new_order[axis] == "x" else [(first, op.new_order[axis])]
        if isinstance(op, Alloc):
            return [(first, axis - ndim + first.type.ndim)]
        if type(core_op(op)) is Dot and axis >= ndim - 2:
            return [(node.inputs[axis - ndim + 2], axis)]
        if isinstance(op, Elemwise) or (isinstance(op, Blockwise) and axis < op.batch_ndim(node)):
            return [(symbol, axis) for symbol in node.inputs]
        if isinstance(op, CAReduce) and op.axis is not None:
            kept = [i for i in range(first.type.ndim) if i not in reduced_axes(node)]
            return [(first, kept[axis])]
        if isinstance(op, Subtensor | AdvancedSubtensor):
            sources = _through_index(node, axis)
        else:
            inputs = node.inputs[:1] if isinstance(op, SELECTIONS) else node.inputs
            sources = [found for s in inputs for found in self.axis_like(s, axis, length)]
        return [(s, i) for s, i in sources if i >= 0 and self._shapes[s][i] == length] or None


def indexed_axes(node: Node) -> list[tuple[Symbol, Axis]]:
    """Each index of a subtensor, and the axis that it picks from. None for any other op."""
    if not isinstance(node.op, Subtensor | AdvancedSubtensor):
        return []
    (table, *indices), entries = node.inputs, enumerate(node.op.idx_list)
    return [(indices[x], (table, axis)) for axis, x in entries if not isinstance(x, slice)]


def _through_index(node: Node, axis: int) -> list[Axis]:
    table, *indices = node.inputs
    if any(index.dtype == "bool" for index in indices):
        return []
    entries = [*node.op.idx_list, *[slice(None)] * table.type.ndim][: table.type.ndim]
    sliced = [i for i, entry in enumerate(entries) if isinstance(entry, slice)]
    picked = [i for i in range(len(entries)) if i not in sliced]
    # NumPy puts the indices' axes where they stand if they are together, and otherwise first.
    start = picked[0] if picked and picked[-1] - picked[0] < len(picked) else 0
    stop = start + node.outputs[0].type.ndim - len(sliced)
    if start <= axis < stop:
        return [(index, axis - stop + index.type.ndim) for index in indices]
    return [(table, sliced[axis if axis < start else axis - stop + start])]
