"""Writes a parameter as a sum of terms, each some data times an element of a *feature*.

A feature is an expression of the free variables alone, such as `mu + tau * z`. The rows then bear
on the variables only through sums of their weights, whatever route the model takes.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg import MatrixInverse
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.special import Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from conjmc.forms.base import Unsupported
from conjmc.graph.evaluate.interpreter import core_op, reduced_axes
from conjmc.graph.evaluate.rearrange import IDENTITIES, moved_inputs
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.givens import POWERS
from conjmc.graph.rows.terms import (
    Feature,
    FeatureTerm,
    applied,
    combined,
    expanded,
    joined,
    leaf,
    mapped,
    multiplied,
    scalar_weight,
)
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Array


class _Uses(NamedTuple):
    free: bool
    data: bool


class FeatureReader:
    """Reads expressions of the free variables and the `inputs`, or raises `Unsupported`.

    `core` is the number of last axes that a feature holds whole: 1 for a vector, 2 for a matrix.
    """

    def __init__(
        self, graph: ModelGraph, inputs: Iterable[Symbol], point: Mapping[str, Array]
    ) -> None:
        known = dict.fromkeys(inputs, _Uses(False, True))
        known |= {variable.symbol: _Uses(True, False) for variable in graph.free}
        self._uses = Walker(known, _combined_uses, lambda _: _Uses(False, False))
        self._evaluate = graph.evaluator(point)
        self._elements: dict[tuple[Symbol, int], FeatureTerm | None] = {}

    def is_data(self, symbol: Symbol) -> bool:
        return not self._uses([symbol])[0].free

    def terms(self, symbol: Symbol, core: int) -> list[FeatureTerm]:
        """The expression as a sum of terms."""
        if not all(self._uses([symbol])[0]):
            return [self.product(symbol, core)]
        node = symbol.owner
        op, inputs = core_op(node.op), node.inputs
        if passed := _passed_on(node, core):
            return passed.of(self.terms(passed.symbol, passed.core))
        if isinstance(op, ps.Add):
            return [term for x in inputs for term in self.terms(x, core)]
        if isinstance(op, ps.Sub | ps.Neg):
            kept = self.terms(inputs[0], core) if len(inputs) > 1 else []
            return kept + expanded(self.terms(inputs[-1], core), [FeatureTerm(pt.constant(-1.0))])
        if isinstance(op, ps.Mul):
            return functools.reduce(expanded, (self.terms(x, core) for x in inputs))
        if isinstance(op, ps.TrueDiv):
            below = applied(pt.reciprocal, self.product(inputs[1], core))
            return expanded(self.terms(inputs[0], core), [below])
        if isinstance(op, ps.Switch) and self.is_data(inputs[0]):
            masks = (FeatureTerm(test(inputs[0], 0).astype("float64")) for test in (pt.neq, pt.eq))
            pairs = zip(inputs[1:], masks, strict=True)
            return [term for x, mask in pairs for term in expanded(self.terms(x, core), [mask])]
        if type(op) is Sum and op.axis is not None and len(reduced_axes(node)) == 1:
            return self._summed(inputs[0], reduced_axes(node)[0], core)
        if type(op) is Dot and core < 2 and (not core or self.is_data(inputs[0])):
            rows = [t.moved(lambda x: x[..., None]) for t in self._summed(inputs[0], -1, 0)]
            columns = [
                t.moved(lambda x: x[..., None, :]) for t in self._summed(inputs[1], -2, core)
            ]
            return expanded(rows, columns, along_one_sum=True)
        return [self.product(symbol, core)]

    def product(self, symbol: Symbol, core: int) -> FeatureTerm:
        """The expression as one term."""
        uses = self._uses([symbol])[0]
        if not uses.free and (uses.data or core < 2):
            return FeatureTerm(symbol.astype("float64"))
        with contextlib.suppress(Unsupported):
            return self.element(symbol, core)
        node = symbol.owner
        op, (first, *others) = core_op(node.op), node.inputs
        if passed := _passed_on(node, core):
            return passed.of([self.product(passed.symbol, passed.core)])[0]
        if isinstance(op, ps.Mul):
            return functools.reduce(multiplied, (self.product(x, core) for x in node.inputs))
        if isinstance(op, ps.TrueDiv):
            return self.product(first * pt.reciprocal(others[0]), core)
        if isinstance(op, ps.Exp) and first.owner and isinstance(core_op(first.owner.op), ps.Add):
            return self.product(pt.mul(*map(pt.exp, first.owner.inputs)), core)
        if isinstance(op, POWERS) and not any(any(self._uses([x])[0]) for x in others):
            exponents = [np.unique(x) for x in self._evaluate(others)]
            if all(len(x) == 1 for x in exponents):
                scalars = [pt.constant(float(x[0]), dtype="float64") for x in exponents]
                return applied(lambda x: node.op(x, *scalars), self.product(first, core))
        if type(op) is MatrixInverse and core == 2:
            term = self.product(first, core)
            inverse = applied(pt.linalg.inv, dataclasses.replace(term, weight=None))
            weight = applied(pt.reciprocal, FeatureTerm(scalar_weight(term, core)))
            return multiplied(inverse, weight)
        raise Unsupported

    def element(self, symbol: Symbol, core: int) -> FeatureTerm:
        """The expression as one term with no weight."""
        if (symbol, core) not in self._elements:
            try:
                self._elements[symbol, core] = self._element(symbol, core)
            except Unsupported:
                self._elements[symbol, core] = None
        if (found := self._elements[symbol, core]) is None:
            raise Unsupported
        return found

    def _element(self, symbol: Symbol, core: int) -> FeatureTerm:
        if not self._uses([symbol])[0].data:
            return leaf(symbol, np.shape(self._evaluate([symbol])[0]), core)
        if (node := symbol.owner) is None:
            raise Unsupported
        op, moved = node.op, moved_inputs(node)
        if passed := _passed_on(node, core):
            return passed.of([self.element(passed.symbol, passed.core)])[0]
        if moved:
            if not (_keeps_core(node, core) and len(node.outputs) == 1):
                raise Unsupported
            return self._moved(node, moved, core)
        if isinstance(op, Softmax) and core == 1 and op.axis in (-1, (-1,), (symbol.ndim - 1,)):
            function = functools.partial(pt.special.softmax, axis=-1)
            return combined(function, [self.element(node.inputs[0], core)])
        whole = isinstance(op, Blockwise) and {*map(len, op.inputs_sig + op.outputs_sig)} == {core}
        if (isinstance(op, Elemwise) or whole) and len(node.outputs) == 1:
            return combined(op, [self.element(x, core) for x in node.inputs])
        raise Unsupported

    def _moved(self, node: Node, moved: range, core: int) -> FeatureTerm:
        """An op that moves elements moves their codes alike."""
        inputs, features = list(node.inputs), list[Feature]()
        if not all(self.is_data(x) for i, x in enumerate(inputs) if i not in moved):
            raise Unsupported
        for i in moved:
            term = self.element(inputs[i], core)
            assert term.feature is not None
            start = sum(feature.size for feature in features)
            inputs[i] = _filling(inputs[i], term.code + start if start else term.code, core)
            features.append(term.feature)
        return FeatureTerm(None, joined(features, core), node.op(*inputs))

    def _summed(self, symbol: Symbol, axis: int, core: int) -> list[FeatureTerm]:
        terms, axis = self.terms(symbol, core), axis % symbol.ndim
        if axis >= symbol.ndim - core or any(term.summed for term in terms):
            raise Unsupported

        def first(x: Symbol) -> Symbol:
            x = pt.shape_padleft(x, symbol.ndim - x.ndim)
            if x.type.broadcastable[axis]:  # it counts once for each element of the sum
                length = [symbol.shape[axis] if i == axis else 1 for i in range(symbol.ndim)]
                x = pt.second(pt.zeros(length), x)
            return pt.moveaxis(x, axis, 0)

        return [term.moved(first, summed=True) for term in terms]


def _combined_uses(node: Node, inputs: list[_Uses]) -> list[_Uses]:
    by_value = inputs[1:] if isinstance(core_op(node.op), ps.Second | Shape | Shape_i) else inputs
    uses = _Uses(any(x.free for x in by_value), any(x.data for x in inputs))
    return [uses] * len(node.outputs)


@dataclass(frozen=True)
class _Passed:
    """An op that hands on one input, perhaps with its axes in a new `order`."""

    symbol: Symbol
    core: int
    order: Sequence[Any] | None = None
    added: int = 0

    def of(self, terms: list[FeatureTerm]) -> list[FeatureTerm]:
        return terms if self.order is None else list(map(self._shuffled, terms))

    def _shuffled(self, term: FeatureTerm) -> FeatureTerm:
        assert self.order is not None
        order = [*[0][: term.summed], *(i if i == "x" else i + term.summed for i in self.order)]
        ndim = self.symbol.ndim + term.summed
        term = term.moved(lambda x: pt.shape_padleft(x, ndim - x.ndim).dimshuffle(order))
        if term.feature is None or not self.added:
            return term
        widened = mapped(functools.partial(pt.shape_padright, n_ones=self.added), [term.feature])
        return dataclasses.replace(term, feature=widened)


def _passed_on(node: Node, core: int) -> _Passed | None:
    op, first = core_op(node.op), node.inputs[0]
    floats = isinstance(op, ps.Cast) and node.outputs[0].dtype == "float64"
    if floats or isinstance(op, (*IDENTITIES, ps.Identity, SpecifyShape, CheckAndRaise)):
        return _Passed(first, core)
    if isinstance(op, ps.Second):
        return _Passed(node.inputs[1], core)
    if isinstance(op, Alloc):
        order = [*"x" * (node.outputs[0].ndim - first.ndim), *range(first.ndim)]
    elif isinstance(op, DimShuffle):
        order = list(op.new_order)
    else:
        return None
    last = order[len(order) - core :]
    if last == ["x"] * core:
        return _Passed(first, 0, order, core)
    if last != list(range(first.ndim - core, first.ndim)):
        raise Unsupported
    return _Passed(first, core, order)


def _keeps_core(node: Node, core: int) -> bool:
    if isinstance(node.op, Subtensor | AdvancedSubtensor):
        entries = node.op.idx_list[node.inputs[0].ndim - core :]
        return all(entry == slice(None) for entry in entries)
    is_switch = isinstance(core_op(node.op), ps.Switch)
    return not core or (is_switch and all(node.inputs[0].type.broadcastable[-core:]))


def _filling(symbol: Symbol, code: Symbol, core: int) -> Symbol:
    batch = tuple(symbol.shape)[: symbol.ndim - core]
    return pt.second(pt.zeros((*batch, *[1] * core)) if core else symbol, code)
